"""Tables that are already in memory: arrays, data frames and sheets."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from kernelrl.checks import Array
from kernelrl.data.logs.cells import as_labels
from kernelrl.data.logs.rows import Field, Rows
from kernelrl.data.logs.sql import SqlTable, connect
from kernelrl.data.logs.tables import SAMPLE, Table
from kernelrl.errors import InputError

__all__ = ["ArrayTable", "as_text", "flatten"]


class ArrayTable(Table):
    """Columns that `arrays[key]` gives on demand, so that those not used may be anything.

    `numbers` says what a user calls each row.
    """

    def __init__(
        self, name: str, arrays: Any, keys: Iterable[Any], numbers: Array | None = None
    ) -> None:
        self.name, self._arrays, self._keys, self._numbers = name, arrays, list(keys), numbers
        self.columns = [str(key).strip() for key in self._keys]
        self._loaded: dict[int, Array] = {}

    def sample(self, column: str) -> list[str]:
        return [as_text(value) for value in self._array(column)[:SAMPLE]]

    def cell(self, column: str, record: int) -> str:
        array = self._array(column)
        return as_text(array[record]) if record < len(array) else ""

    def width(self, column: str, decimal: str) -> int:
        array = self._array(column)
        return array.shape[1] if array.ndim == 2 else super().width(column, decimal)

    def length(self, column: str) -> int:
        return len(self._array(column))

    def numbers(self, records: Array) -> Array:
        return records if self._numbers is None else self._numbers[records]

    def read(self, fields: Sequence[Field], decimal: str) -> Rows:
        lengths = {field.column: len(self._array(field.column)) for field in fields}
        longest, first = max(lengths.values()), fields[0].column
        if not longest:
            raise InputError(f"{self.name} is empty: it has no rows.")
        # The state comes first, and may have one row more: the state that the last action led to.
        closed = lengths[first] == longest and list(lengths.values()).count(longest - 1) > 1
        if longest - min(lengths.values()) > closed:
            listed = ", ".join(f"{name} has {length}" for name, length in lengths.items())
            raise InputError(f"{self.name}: the arrays' lengths differ: {listed}.")
        values = {}
        for column in lengths:
            for field, array in self._convert([f for f in fields if f.column == column], decimal):
                gap = np.array(["" if field.kind == "label" else np.nan], dtype=array.dtype)
                values[field] = array if len(array) == longest else np.concatenate([array, gap])
        return self._numbered(self._rows(values))

    def _convert(self, fields: list[Field], decimal: str) -> Iterator[tuple[Field, Array]]:
        array = self._array(fields[0].column)
        if array.dtype.kind not in "biuf" and any(field.kind != "label" for field in fields):
            database = connect()
            database.register("cells", {"text": np.array([*map(as_text, array)], dtype=object)})
            parser = SqlTable(self.name, "cells", database)
            parsed = parser.read([f._replace(column="text") for f in fields], decimal).values
            yield from zip(fields, parsed.values(), strict=True)
            return
        columns = array.reshape(len(array), -1)
        for field in fields:
            if columns.shape[1] != max(field.width, 1):
                raise InputError(
                    f"{self.name}: {field.column!r} has {columns.shape[1]} values a row, where "
                    f"{max(field.width, 1)} were expected."
                )
            values = columns[:, field.at]
            if field.kind == "label" and values.dtype == object:
                values = np.frompyfunc(as_text, 1, 1)(values)  # pandas' NA cannot be compared.
            yield field, as_labels(values) if field.kind == "label" else values.astype(np.float64)

    def _array(self, column: str) -> Array:
        at = self.position(column)
        if at not in self._loaded:
            try:
                array = _plain(self._arrays[self._keys[at]])
            except ValueError as error:
                raise InputError(
                    f"{self.name}: {column!r} is damaged, or is not a plain array of numbers or "
                    f"text ({error}). Pickled objects are never loaded."
                ) from None
            if array.ndim > 3:
                raise InputError(
                    f"{self.name}: {column!r} has shape {array.shape}, like images. Reduce each "
                    "to a few numbers first."
                )
            self._loaded[at] = (
                array.reshape(len(array), -1) if array.ndim > 2 and array.size else array
            )
        return self._loaded[at]


def _plain(values: Any) -> Array:
    """Return a column as numbers where it holds them, with times in seconds."""
    if isinstance(values, list | tuple):
        values = np.fromiter(values, dtype=object, count=len(values))
    array = np.atleast_1d(values.to_numpy() if hasattr(values, "to_numpy") else values)
    if array.dtype.kind in "mM":
        return (array - np.zeros((), array.dtype)) / np.timedelta64(1, "s")
    if array.dtype == object and not any(isinstance(value, str) for value in array[:SAMPLE]):
        with suppress(ValueError):  # Vectors of different lengths are reported cell by cell.
            numbers = np.array(array.tolist())
            return numbers if numbers.dtype.kind in "biuf" else array
    return array.astype(str) if array.dtype.kind == "S" else array


def as_text(value: Any) -> str:
    """Return a cell as a spreadsheet shows it: nothing for None, and 12 for 12.0."""
    if isinstance(value, float):
        return str(value).removesuffix(".0")
    return "" if value is None else str(value.tolist() if isinstance(value, np.ndarray) else value)


def flatten(name: str, value: Any, nests: type[Sequence[Any]] = tuple) -> dict[str, Any]:
    """Return the arrays in nested mappings and tuples as name.key, with inner keys sorted."""
    if isinstance(value, Mapping):
        parts = [(key, value[key]) for key in (sorted(value, key=str) if name else value)]
    elif isinstance(value, nests) and all(isinstance(v, Mapping) or np.ndim(v) for v in value):
        parts = list(enumerate(value))
    else:
        return {name: value}
    found = (flatten(f"{name}.{key}" if name else str(key), part, nests) for key, part in parts)
    return {column: array for each in found for column, array in each.items()}
