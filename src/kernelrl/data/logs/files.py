"""The files that DuckDB parses: delimited text, JSON Lines and Parquet."""

import csv
import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain, islice, repeat
from pathlib import Path
from typing import IO, Any

import duckdb
import numpy as np

from kernelrl.checks import Array
from kernelrl.data.logs.cells import literal
from kernelrl.data.logs.headers import HEAD_ROWS, find_header
from kernelrl.data.logs.names import key
from kernelrl.data.logs.options import option
from kernelrl.data.logs.rows import Rows
from kernelrl.data.logs.sql import SqlTable, identifier, path_sql
from kernelrl.errors import InputError

__all__ = ["DelimitedTable", "JsonTable", "parquet_table"]

_DELIMITERS = "\t;,| "
_GZIP_RATIO = 4
_MAX_LINE = 2**20
_WHOLE, _BLANK, _SHORT, _LONG = range(4)


@contextmanager
def _opened(path: Path, encoding: str | None) -> Iterator[IO[Any]]:
    """Open a file, compressed or not, as text or (with no encoding) as bytes."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    codec = "utf-8-sig" if encoding == "utf-8" else encoding
    try:
        with opener(path, "rt" if codec else "rb", encoding=codec) as file:
            yield file
    except UnicodeError:
        raise InputError(
            f"{path} is not {encoding} text. Save it as UTF-8, or name its encoding (utf-16 or "
            f"latin-1) with {option('encoding')}."
        ) from None
    except (OSError, EOFError, zlib.error, csv.Error) as error:
        raise InputError(f"{path} cannot be read: {error}.") from None


def _count_lines(path: Path) -> int:
    """Count the lines up to the last that is not empty."""
    count, last = 0, b""
    with _opened(path, None) as file:
        for block in iter(partial(file.read, 2**20), b""):
            count, last = count + int(np.count_nonzero(np.frombuffer(block, np.uint8) == 10)), block
    return count - last[len(last.rstrip(b"\r\n")) :].count(b"\n") + 1


def _estimate_lines(path: Path, line_length: float) -> int:
    packing = _GZIP_RATIO if path.suffix.lower() == ".gz" else 1
    return int(packing * path.stat().st_size / line_length)


def _picked(lines: Iterator[int], records: Array) -> Array:
    """Return the lines of some records, holding no more of them than lie between those."""
    first, last = (records.min(), records.max()) if len(records) else (0, -1)
    return np.fromiter(islice(chain(lines, repeat(0)), first, last + 1), np.int64)[records - first]


def _compression(path: Path) -> str:
    return "'gzip'" if path.suffix.lower() == ".gz" else "'uncompressed'"


class DelimitedTable(SqlTable):
    """CSV and its relatives. Every cell is read as text, so that no type is guessed."""

    unit = "line"

    def __init__(self, path: Path, encoding: str, database: duckdb.DuckDBPyConnection) -> None:
        self.path, self.encoding = path, encoding
        with _opened(path, encoding) as file:
            lines = list(islice(iter(partial(file.readline, _MAX_LINE), ""), HEAD_ROWS))
            lines = [line.removeprefix("# ") for line in lines]
            grids = {
                d: list(csv.reader(lines, delimiter=d, skipinitialspace=True)) for d in _DELIMITERS
            }
        headers = {d: header for d, grid in grids.items() if (header := find_header(grid))}
        if not headers:
            start = f" It starts {''.join(lines)[:100]!r}." if lines else ""
            cause = "has no header of names above rows of numbers"
            raise InputError(f"{path} {cause if lines[1:] else 'is empty: it has no rows'}.{start}")
        self.delimiter = max(headers, key=lambda d: headers[d].score if d != " " else 1.5)
        header, grid = headers[self.delimiter], grids[self.delimiter]
        reader = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True)
        self.above = [reader.line_num for _ in islice(reader, header.body)][-1]
        self.notes = header.notes(grid)
        # Spare columns show lines that are too long. An empty cell stays empty text, so NULL shows
        # lines that are too short.
        self.fields = max(len(grid[header.at]), len(header.names)) + 2
        types = ", ".join(f"'c{j}': 'VARCHAR'" for j in range(self.fields))
        source = (
            f"read_csv({path_sql(path)}, auto_detect = false, header = false, "
            f"columns = {{{types}}}, skip = {self.above}, "
            f"delim = {literal(self.delimiter)}, quote = '\"', escape = '\"', "
            f"nullstr = chr(1), null_padding = true, strict_mode = false, parallel = true, "
            f"encoding = {literal(encoding)}, compression = {_compression(path)}, "
            f"hive_partitioning = false, buffer_size = {4 * _MAX_LINE})"
        )
        super().__init__(str(path), source, database)
        self.columns = header.names
        self.shape = self._shape()
        self._line_length = sum(map(len, lines)) / len(lines)
        self._one_line_each = False

    def length(self, column: str) -> int:
        return _estimate_lines(self.path, self._line_length)

    def numbers(self, records: Array) -> Array:
        if self._one_line_each:
            return records + self.above + 1
        return _picked(self._first_lines(), records)

    def _shape(self) -> str:
        count = len(self.columns)
        empty = [f"coalesce(trim(c{j}), '') = ''" for j in range(self.fields)]
        fits = " AND ".join([f"c{self.fields - 1} IS NULL", *empty[count:]])
        return (
            f"CASE WHEN {' AND '.join(empty)} THEN {_BLANK} WHEN c{count - 1} IS NULL THEN "
            f"{_SHORT} WHEN c{count} IS NULL THEN {_WHOLE} WHEN {fits} THEN {_WHOLE} "
            f"ELSE {_LONG} END"
        )

    def _shaped(self, rows: Rows, shapes: Array) -> Rows:
        rows = replace(rows, short=shapes == _SHORT)
        rows.refuse(
            shapes == _LONG,
            f"there are more fields than the header's {len(self.columns)}. Put quotes around any "
            f"cell that holds {self.delimiter!r}.",
        )
        return rows.take(shapes != _BLANK) if (shapes == _BLANK).any() else rows

    def _confirm(self, records: int) -> None:
        if self.encoding != "utf-16" and _count_lines(self.path) == self.above + records:
            self._one_line_each = True
        elif (found := sum(1 for _ in self._first_lines())) != records:
            raise InputError(
                f"{self.name} has {found:,} records or {records:,}, depending on how its quotes "
                "and line ends are read. Save it again as plain CSV."
            )

    def _first_lines(self) -> Iterator[int]:
        """Yield each record's line. DuckDB passes over empty lines, and a cell may span several."""
        line = self.above + 1
        with _opened(self.path, self.encoding) as file:
            body = islice(file, self.above, None)
            reader = csv.reader(body, delimiter=self.delimiter, skipinitialspace=True, strict=True)
            try:
                for record in reader:
                    if record:
                        yield line
                    line = self.above + reader.line_num + 1
            except csv.Error as error:
                raise InputError(f"{self.name}, line {line}: a quote is amiss ({error}).") from None

    def _fetch(self, query: str, method: str) -> Any:
        try:
            return super()._fetch(query, method)
        except InputError as error:
            return super()._fetch(self._on_one_thread(query, error), method)

    def _batches(self, query: str, size: int) -> Iterator[dict[str, Array]]:
        count = 0
        try:
            for arrays in super()._batches(query, size):
                count += len(arrays["shape"])
                yield arrays
        except InputError as error:
            yield from super()._batches(f"{self._on_one_thread(query, error)} OFFSET {count}", size)

    def _on_one_thread(self, query: str, error: InputError) -> str:
        """DuckDB cannot share out a file among threads when its cells hold line ends."""
        if "quoted new lines" not in str(error):
            raise error
        shared = self.source
        self.source = "parallel = false".join(shared.rsplit("parallel = true", 1))
        return query.replace(shared, self.source)


class JsonTable(SqlTable):
    """One JSON object a line, or an array of them. Types are taken from the whole file."""

    def __init__(self, path: Path, database: duckdb.DuckDBPyConnection) -> None:
        with _opened(path, "utf-8") as file:
            text = file.read(_MAX_LINE).lstrip()
        if text[:1] not in ("{", "["):
            start = f"starts {text[:60]!r}" if text else "is empty"
            raise InputError(f"{path} should hold a JSON object on each line, but it {start}.")
        self.path = path
        # Dates stay text, or DuckDB would guess whether the day or the month comes first.
        call = (
            f"read_json({path_sql(path)}, compression = {_compression(path)}, "
            "hive_partitioning = false, dateformat = '-', timestampformat = '-', "
        )
        detection = "sample_size = -1, map_inference_threshold = -1, field_appearance_threshold = 0"
        super().__init__(str(path), f"{call}{detection})", database)
        # Detection reads the whole file, and each query would repeat it. But a column that DuckDB
        # renamed, as it makes T_1 of a T beside a t, cannot be asked for by name.
        names = {name.casefold() for name in self.types}
        if not any(name.rpartition("_")[0] in names for name in names):
            types = (f"{literal(name)}: {literal(str(kind))}" for name, kind in self.types.items())
            self.source = f"{call}columns = {{{', '.join(types)}}})"
        self._line_length, self._one_line_each = len(text) / max(text.count("\n"), 1), False
        self.unit = "line" if text.startswith("{") else "row"
        if (steps := _one_step_a_row(self)) is not None:
            super().__init__(str(path), steps, database)
            self.unit = "row"

    def length(self, column: str) -> int:
        if self.unit != "line":
            return super().length(column)
        return _estimate_lines(self.path, self._line_length)

    def _confirm(self, records: int) -> None:
        self._one_line_each = self.unit == "line" and _count_lines(self.path) == records

    def numbers(self, records: Array) -> Array:
        if self.unit != "line":
            return records
        if self._one_line_each:
            return records + 1
        with _opened(self.path, "utf-8") as file:
            return _picked((n for n, line in enumerate(file, 1) if not line.isspace()), records)


def parquet_table(path: Path, database: duckdb.DuckDBPyConnection) -> SqlTable:
    """Open a Parquet file."""
    source = f"read_parquet({path_sql(path)}, hive_partitioning = false)"
    table = SqlTable(str(path), source, database)
    steps = _one_step_a_row(table)
    return table if steps is None else SqlTable(str(path), steps, database)


def _one_step_a_row(table: SqlTable) -> str | None:
    """Return SQL that unrolls records which each hold many steps, as RLlib's batches do."""
    types = {name: str(kind) for name, kind in table.types.items()}
    rewards = any(key(name) == "rewards" and kind.endswith("[]") for name, kind in types.items())
    if not rewards or not any(kind.endswith("[][]") for kind in types.values()):
        return None
    columns = [
        f"{'unnest' if kind.endswith('[]') else ''}({identifier(name)}) AS {identifier(name)}"
        for name, kind in types.items()
    ]
    return f"(SELECT {', '.join(columns)} FROM {table.source})"
