"""The columns that a layout needs, as arrays, with the way back to each cell for messages."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Literal, NamedTuple, Protocol

import numpy as np

from kernelrl.checks import Array
from kernelrl.data.logs.options import option
from kernelrl.errors import InputError

__all__ = ["Field", "Rows", "refusing_totals"]

_TOTAL = re.compile(r"(?i)(grand )?(totals?|sum|summe|gesamt|mean|average)\b")


class Field(NamedTuple):
    """One value a row: a column, or the number at `at` among the `width` that its cells hold."""

    column: str
    kind: Literal["number", "flag", "label", "time"] = "number"
    at: int = 0
    width: int = 0


class Origin(Protocol):
    """What rows need of their table, to quote it in a message."""

    columns: list[str]

    def cell(self, column: str, record: int) -> str: ...

    def place(self, record: int) -> str: ...


@dataclass(frozen=True)
class Rows:
    """Rows of one or more tables.

    Numbers and times are floats, NaN if missing and infinite if unreadable. Labels are Python
    texts, "" if missing. Row i is record `record[i]` of `tables[table[i]]`, and `row[i]` is the
    number by which a user finds it. `short` marks lines with fewer fields than the header.

    In a window on a long log, `span` is the range of `row` that the window answers for. Its other
    rows only give context, and faults in them are left to the windows that own them.
    """

    values: Mapping[Field, Array]
    record: Array
    row: Array
    table: Array
    short: Array
    tables: Sequence[Origin]
    span: tuple[int, int] | None = None

    def __len__(self) -> int:
        return len(self.record)

    def __getitem__(self, field: Field) -> Array:
        return self.values[field]

    def take(self, index: Array | slice) -> "Rows":
        """Return the rows that a slice, a mask or an array of positions selects."""
        values = {field: array[index] for field, array in self.values.items()}
        marks = (array[index] for array in (self.record, self.row, self.table, self.short))
        return Rows(values, *marks, self.tables, self.span)  # type: ignore[call-arg, arg-type]

    @staticmethod
    def concatenate(parts: Sequence["Rows"]) -> "Rows":
        """Copy rows that share their `tables` end to end."""
        values = {f: np.concatenate([part[f] for part in parts]) for f in parts[0].values}
        marks = zip(*((p.record, p.row, p.table, p.short) for p in parts), strict=True)
        return Rows(values, *map(np.concatenate, marks), parts[0].tables)  # type: ignore[call-arg, arg-type]

    def owned(self, marked: Array) -> Array:
        """Return the mask without the rows that only give context."""
        if self.span is None:
            return marked
        return marked & (self.span[0] <= self.row) & (self.row < self.span[1])

    def missing(self, fields: Iterable[Field]) -> Array:
        """Mark the rows in which all the fields are empty."""
        marks = [self[f] == "" if f.kind == "label" else np.isnan(self[f]) for f in fields]
        return np.logical_and.reduce(marks)

    def holed(self, fields: Iterable[Field]) -> Array:
        """Mark the rows in which any of the fields is empty."""
        return reduce(np.logical_or, (self.missing([f]) for f in fields), np.zeros(len(self), bool))

    def place(self, i: int | np.integer) -> str:
        """Say where row i is, such as "log.csv, line 12"."""
        return self.tables[self.table[i]].place(int(self.record[i]))

    def refuse(self, wrong: Array, cause: str) -> None:
        """Raise an error at the first row that `wrong` marks, if there is one."""
        if (wrong := self.owned(wrong)).any():
            raise InputError(f"{self.place(self._first(wrong))}: {cause}")

    def require(
        self, fields: Iterable[Field], needed: Array, remedy: str = "", blanks: bool = False
    ) -> None:
        """Report the first cell of the `needed` rows that is unreadable, or an unwanted blank."""
        faults, needed = [], self.owned(needed)
        for field in fields:
            sound = self[field] != "" if field.kind == "label" else np.isfinite(self[field])
            if (wrong := needed & ~(sound | self.missing([field]) if blanks else sound)).any():
                faults.append((self._first(wrong), field, int(wrong.sum())))
        if faults:
            i, field, count = min(faults, key=lambda fault: self.row[fault[0]])
            text = self.tables[self.table[i]].cell(field.column, int(self.record[i])).strip()
            others = f" The column has {count:,} such rows." if count > 1 else ""
            cause = _cause(field, text, field.kind == "label" or bool(np.isnan(self[field][i])))
            raise InputError(
                f"{self.place(i)}, column {field.column!r}: {cause}{others} "
                f"{remedy or 'Correct the value, or end the episode before it.'}"
            )

    def _first(self, marked: Array) -> int:
        found = np.flatnonzero(marked)
        return int(found[self.row[found].argmin()])


def refusing_totals(blocks: Iterable[Rows], fields: Collection[Field]) -> Iterator[Rows]:
    """Pass on a table's rows, but refuse a last one that sums up the others, as in spreadsheets."""
    sums, counts = np.zeros((2, len(fields)))
    for rows in filter(len, blocks):
        with np.errstate(all="ignore"):
            sums += [np.nansum(rows[field]) for field in fields]
        counts += [np.count_nonzero(~np.isnan(rows[field])) for field in fields]
        yield rows
    if counts.min() < 2:
        return
    last = np.array([rows[field][-1] for field in fields])
    with np.errstate(all="ignore"):
        alike = np.isclose(last, [sums - last, (sums - last) / (counts - 1)], 0.01, 0.01)
    table, record = rows.tables[0], int(rows.record[-1])
    for column in dict.fromkeys(table.columns[:3]) if alike.any(axis=0).all() else ():
        if _TOTAL.match(text := table.cell(column, record).strip()):
            raise InputError(f"{table.place(record)}: {text!r} is not a step; remove it.")


def _cause(field: Field, text: str, missing: bool) -> str:
    shown = repr(text if len(text) <= 120 else text[:120] + "...")
    if missing:
        return f"a value is missing{f' or NaN ({shown})' if text else ''}."
    if text.startswith("BCJNG"):  # LZ4's magic number, in base 64
        return "RLlib packed it as a pickle, which is never loaded; set output_compress_columns=[]."
    if field.kind == "flag":
        return f"{shown} is neither true nor false."
    if field.kind == "time":
        return f"{shown} is not a time. Write a number, or a date like 2024-01-31 08:00:00."
    if re.search(r"(?i)\binf(inity)?\b", text):
        return f"{shown} is infinite."
    if field.width:
        return f"{shown} is not a vector of {field.width} number(s), as the other cells are."
    if re.fullmatch(r"[-+]?[\d\s]*[.,\s][\d.,\s]+", text):
        return (
            f"{shown} is not a number, or its decimal mark is in doubt. Remove any thousands "
            f"separators, and state the mark with {option('decimal')}."
        )
    return f"{shown} is not a number."
