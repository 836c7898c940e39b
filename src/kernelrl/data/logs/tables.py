"""What every kind of source offers: named columns, read as `Rows`."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any

import numpy as np

from kernelrl.checks import Array
from kernelrl.data.logs import cells
from kernelrl.data.logs.names import find, listed
from kernelrl.data.logs.rows import Field, Rows
from kernelrl.errors import InputError, suggestion

__all__ = ["SAMPLE", "Table"]

#: How many of a table's first rows decide what its columns hold.
SAMPLE = 500


class Table(ABC):
    """Named columns of records. `unit` is what a user calls a record, such as "line".

    A source that describes itself has `defaults` for the options, and in `observations` the way
    in which its structured observations were flattened (see `data.spaces`).
    """

    name: str
    columns: list[str]
    unit = "row"
    notes: Sequence[str] = ()
    defaults: Mapping[str, Any] = MappingProxyType({})
    observations: dict[str, Any] | None = None

    @abstractmethod
    def sample(self, column: str) -> list[str]:
        """Return the column's first cells as text."""

    @abstractmethod
    def cell(self, column: str, record: int) -> str:
        """Return one cell as text."""

    @abstractmethod
    def read(self, fields: Sequence[Field], decimal: str) -> Rows:
        """Return the fields of every record that is not blank."""

    def blocks(self, fields: Sequence[Field], decimal: str, size: int) -> Iterator[Rows]:
        """Yield what `read` returns, up to `size` records at a time, whatever their `row`."""
        rows = self.read(fields, decimal)
        return (rows.take(slice(start, start + size)) for start in range(0, len(rows), size))

    @abstractmethod
    def length(self, column: str) -> int:
        """Return roughly how many cells the column has."""

    def width(self, column: str, decimal: str) -> int:
        """Return how many numbers the column's cells hold as a vector, or 0 for plain numbers."""
        return cells.width(self.sample(column), decimal)

    def is_empty(self) -> bool:
        """Tell whether there are no records, as in a shard that got none."""
        return False

    def numbers(self, records: Array) -> Array:
        """Return the numbers by which a user finds these records."""
        return records

    def place(self, record: int) -> str:
        """Say where a record is."""
        return f"{self.name}, {self.unit} {self.numbers(np.array([record]))[0]}"

    def position(self, column: str) -> int:
        """Return where a column is, which another file of the same log may spell differently."""
        found = find(column, self.columns)
        if found is None:
            only = f"only {listed(self.columns)}.{suggestion(column, self.columns)}"
            raise InputError(f"{self.name} has no column {column!r}, {only}")
        return self.columns.index(found)

    def _rows(self, values: dict[Field, Array], first: int = 0) -> Rows:
        """Return these values as the records from `first` on, numbered as records."""
        records = np.arange(first, first + len(next(iter(values.values()))))
        none = np.zeros(len(records), dtype=bool)
        return Rows(values, records, records, none.view(np.uint8), none, [self])

    def _numbered(self, rows: Rows) -> Rows:
        return replace(rows, row=self.numbers(rows.record))
