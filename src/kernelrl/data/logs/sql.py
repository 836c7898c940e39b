"""Tables that DuckDB reads: one query parses the fields that a layout needs."""

import glob
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import duckdb
import numpy as np

from kernelrl.checks import Array
from kernelrl.data.logs import cells
from kernelrl.data.logs.clocks import time_sql
from kernelrl.data.logs.options import option
from kernelrl.data.logs.rows import Field, Rows
from kernelrl.data.logs.tables import SAMPLE, Table
from kernelrl.errors import InputError

__all__ = ["Database", "SqlTable", "connect", "identifier", "path_sql"]

Database = duckdb.DuckDBPyConnection

_SETTINGS = {
    "autoinstall_known_extensions": "false",
    "autoload_known_extensions": "false",
    "temp_directory": "",
    # This optimiser would compute, for every cell, what only unusual cells need.
    "disabled_optimizers": "common_subexpressions",
    # Each file is read once, so hand its memory back instead of keeping it for another query.
    "enable_external_file_cache": "false",
    "allocator_flush_threshold": "4MB",
    "allocator_bulk_deallocation_flush_threshold": "4MB",
}
_NUMERIC = {"boolean", "float", "double", "decimal"} | {
    sign + size for sign in ("", "u") for size in ("tinyint", "smallint", "integer", "bigint")
}


def connect(**settings: Any) -> Database:
    """Open a database in memory that downloads nothing and leaves no files."""
    database = duckdb.connect(config=_SETTINGS | settings)
    database.execute("SET enable_progress_bar = false; SET GLOBAL TimeZone = 'UTC'")
    return database


def identifier(name: str) -> str:
    """Quote a column's name for SQL."""
    return '"' + name.replace('"', '""') + '"'


def path_sql(path: Path) -> str:
    """Quote a path so that DuckDB takes it for one local file, not a pattern or an address."""
    return cells.literal(glob.escape(str(path.resolve())))


class SqlTable(Table):
    """The result of the SQL table expression `source`. Fields of structs become columns a.b."""

    #: SQL for a small number that says whether a record is well formed; see `_shaped`.
    shape = "0"

    def __init__(self, name: str, source: str, database: Database) -> None:
        self.name, self.database = name, database
        self._bind(source)

    def select(self, columns: Sequence[tuple[str, str]]) -> None:
        """Make these names and SQL the columns. SQL's own names would not tell t from T."""
        values = ", ".join(f"{sql} AS c{j}" for j, (_, sql) in enumerate(columns))
        self._bind(f"(SELECT {values} FROM {self.source})")
        self.columns = [name for name, _ in columns]

    def unroll(self) -> bool:
        """Give each step a row if records hold many steps, as RLlib's batches do, and say so."""
        lists = {n: str(k) for n, k in zip(self.columns, self.kinds, strict=True) if k.id == "list"}
        vectors = any(kind.endswith("[][]") for kind in lists.values())
        if batched := "rewards" in lists and bool(vectors or {"dones", "terminateds"} & set(lists)):
            pairs = zip(self.columns, self.sql, strict=True)
            self.select([(name, f"unnest({sql})" if name in lists else sql) for name, sql in pairs])
        return batched

    def _bind(self, source: str) -> None:
        try:
            relation = self.database.sql(f"FROM {source}")
        except duckdb.Error as error:
            raise self._unreadable(error) from None
        self.source, self.types = source, dict(zip(relation.columns, relation.types, strict=True))
        leaves = zip(*_leaves(self.types.items()), strict=True)
        self.columns, self.sql, self.kinds = map(list, leaves)

    def sample(self, column: str) -> list[str]:
        at = self.position(column)
        return [record[at] or "" for record in self._head]

    def cell(self, column: str, record: int) -> str:
        text = self._text(self.position(column))
        query = f"SELECT {text} FROM {self.source} LIMIT 1 OFFSET {record}"
        return self._fetch(query, "fetchall")[0][0] or ""

    def is_empty(self) -> bool:
        return not self._head

    def length(self, column: str) -> int:
        return int(self._fetch(f"SELECT count(*) FROM {self.source}", "fetchall")[0][0])

    def read(self, fields: Sequence[Field], decimal: str) -> Rows:
        arrays = self._fetch(self._query(fields, decimal), "fetchnumpy")
        self._confirm(len(arrays["shape"]))
        return self._numbered(self._shaped(self._rows(_values(arrays, fields)), arrays["shape"]))

    def blocks(self, fields: Sequence[Field], decimal: str, size: int) -> Iterator[Rows]:
        count = 0
        for arrays in self._batches(self._query(fields, decimal), size):
            yield self._shaped(self._rows(_values(arrays, fields), count), arrays["shape"])
            count += len(arrays["shape"])
        self._confirm(count)

    def _shaped(self, rows: Rows, shapes: Array) -> Rows:
        """Return the rows whose records are well formed."""
        return rows

    def _confirm(self, records: int) -> None:
        """Check that this many records account for the whole source."""

    def _query(self, fields: Sequence[Field], decimal: str) -> str:
        whole = list(dict.fromkeys(field._replace(at=0) for field in fields))
        inner = [f"{self._parse(field, decimal)} AS v{i}" for i, field in enumerate(whole)]
        outer = []
        for i, field in enumerate(fields):
            value = f"v{whole.index(field._replace(at=0))}"
            if field.width:
                value = (
                    f"CASE WHEN len({value}) <> {field.width} THEN {cells.BAD} "
                    f"ELSE coalesce({value}[{field.at + 1}], {cells.MISSING}) END"
                )
            if field.kind == "label":
                # Ids are mostly whole numbers, which need not each become a Python object.
                number = f"TRY_CAST({value} AS BIGINT)"
                outer.append(f"coalesce({number}, 0) AS n{i}")
                value = f"CASE WHEN {number}::VARCHAR = {value} THEN '0' ELSE {value} END"
            outer.append(f"{value} AS f{i}")
        parsed = f"SELECT {', '.join(inner)}, ({self.shape})::TINYINT AS shape FROM {self.source}"
        return f"SELECT {', '.join(outer)}, shape FROM ({parsed})"

    @cached_property
    def _head(self) -> list[tuple[str | None, ...]]:
        texts = ", ".join(self._text(at) for at in range(len(self.columns)))
        return self._fetch(f"SELECT {texts} FROM {self.source} LIMIT {SAMPLE}", "fetchall")

    def _text(self, at: int) -> str:
        sql = self.sql[at]
        return f"({sql} ->> '$')" if str(self.kinds[at]) == "JSON" else f"{sql}::VARCHAR"

    def _parse(self, field: Field, decimal: str) -> str:
        at = self.position(field.column)
        sql, kind, text = self.sql[at], self.kinds[at], self._text(at)
        if field.kind == "label":
            return f"coalesce({text}, '')"
        if field.width:
            typed = kind.id in ("list", "array") and kind.children[0][1].id in _NUMERIC
            first = "".join(self.sample(field.column)[:1])
            return f"{sql}::DOUBLE[]" if typed else cells.vector_sql(text, decimal, first)
        if kind.id in _NUMERIC:
            return f"coalesce({sql}::DOUBLE, {cells.MISSING})"
        if field.kind == "time":
            return time_sql(text, self._date_order(field.column, text))
        number = cells.number_sql(text, decimal, self.sample(field.column))
        flag = f"coalesce(TRY_CAST({text} AS BOOLEAN)::DOUBLE, {number})"  # It knows t and y too.
        return flag if field.kind == "flag" else number

    def _date_order(self, column: str, text: str) -> str:
        """Choose day or month first: the order that reads more dates, then the shorter log."""

        def misfit(order: str) -> tuple[float, ...]:
            days = f"(SELECT DISTINCT split_part(trim({text}), ' ', 1) AS d FROM {self.source})"
            times = f"(SELECT {time_sql('d', order)} AS t FROM {days})"
            query = f"SELECT -count(t), coalesce(max(t) - min(t), 0) FROM {times} WHERE isfinite(t)"
            return self._fetch(query, "fetchall")[0]

        doubt = any(re.match(r" *\d\d?[-/]\d", cell) for cell in self.sample(column))
        return min("%d %m", "%m %d", key=misfit) if doubt else "%d %m"

    def _fetch(self, query: str, method: str) -> Any:
        try:
            return getattr(self.database.execute(query), method)()
        except duckdb.Error as error:
            return self._fetch(self._again(query, error), method)

    def _batches(self, query: str, size: int, done: int = 0) -> Iterator[dict[str, Array]]:
        """Yield a query's result in order. It has its own cursor, so `cell` may run meanwhile."""
        import pyarrow

        offset = f" OFFSET {done}" if done else ""
        try:
            with self.database.cursor() as cursor:
                for batch in cursor.sql(query + offset).to_arrow_reader(size):
                    done += len(batch)
                    yield {name: _from_arrow(batch[name]) for name in batch.schema.names}
        except (duckdb.Error, pyarrow.ArrowException, OSError) as error:
            yield from self._batches(self._again(query, error), size, done)

    def _again(self, query: str, error: Exception) -> str:
        """Return a query for one thread, which cells with line ends need, or raise the error."""
        shared, self.source = self.source, re.sub(r"= true\)$", "= false)", self.source)
        if "quoted new lines" not in str(error) or shared == self.source:
            raise self._unreadable(error) from None
        return query.replace(shared, self.source)

    def _unreadable(self, error: Exception) -> InputError:
        cause = str(error).split("\n\n")[0].split("Possible ")[0].split("Try ")[0]
        cause = " ".join(cause.split(" Error: ", 1)[-1].split())[:400]
        remedy = f" Name the encoding with {option('encoding')}." if "unicode" in cause else ""
        return InputError(f"{self.name} cannot be read: {cause}{remedy}")


def _from_arrow(column: Any) -> Array:
    """Convert a column that has no nulls. Arrow's own `to_numpy` would import pandas."""
    if column.type == "string":
        coded = column.dictionary_encode()
        return np.array(coded.dictionary.to_pylist(), dtype=object)[_from_arrow(coded.indices)]
    return np.from_dlpack(column)


def _values(arrays: dict[str, Array], fields: Sequence[Field]) -> dict[Field, Array]:
    """Take the fields out of the result of `SqlTable._query`."""
    values = {field: np.asarray(arrays.pop(f"f{i}")) for i, field in enumerate(fields)}
    for i, field in enumerate(fields):
        if field.kind == "label":
            texts, numbered = values[field], values[field] == "0"
            texts[numbered] = cells.as_labels(np.asarray(arrays.pop(f"n{i}"))[numbered])
            texts[~numbered] = cells.as_labels(texts[~numbered])
    return values


def _leaves(columns: Any, name: str = "", sql: str = "") -> Iterator[tuple[str, str, Any]]:
    for child, kind in columns:
        leaf = name + child.strip(), sql + identifier(child), kind
        nested = kind.id == "struct"
        yield from _leaves(kind.children, f"{leaf[0]}.", f"{leaf[1]}.") if nested else [leaf]
