"""Parquet files, whose cells DuckDB reads and whose names and units Arrow does."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from kernelrl.data.logs.cells import literal
from kernelrl.data.logs.sql import Database, SqlTable, path_sql

__all__ = ["parquet_table"]

_PER_SECOND = {f"duration[{unit}]": 1000**i for i, unit in enumerate(("s", "ms", "us", "ns"))}


def parquet_table(path: Path, database: Database) -> SqlTable:
    """Open a Parquet file. The folders of a partitioned one, such as run=3, are columns too."""
    import pyarrow.parquet

    source = f"read_parquet({path_sql(path)}, hive_partitioning = false)"
    table = SqlTable(str(path), source, database)
    columns = list(zip(table.columns, table.sql, strict=True))
    with suppress(pyarrow.ArrowException, OSError, ValueError):  # DuckDB's names serve otherwise.
        fields = zip(_leaves(pyarrow.parquet.read_schema(path)), table.sql, strict=True)
        columns = [_column(field.name.strip(), str(field.type), sql) for field, sql in fields]
    folders = takewhile(lambda name: "=" in name, reversed(path.absolute().parent.parts))
    parts = [unquote(folder).split("=", 1) for folder in folders]
    table.select(columns + [(n, literal(value)) for n, value in parts if n not in table.columns])
    table.unroll()
    return table


def _leaves(fields: Any) -> Iterator[Any]:
    for field in fields:
        yield from _leaves(field.flatten()) if str(field.type).startswith("struct") else [field]


def _column(name: str, kind: str, sql: str) -> tuple[str, str]:
    index = name == "__index_level_0__" and kind.startswith(("duration", "timestamp"))  # pandas'
    return "time" if index else name, f"{sql} / {_PER_SECOND[kind]}" if kind in _PER_SECOND else sql
