"""A log as records: stretches of evenly spaced rows, each with its readings and inputs."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
from scipy.ndimage import median_filter

from kernelrl.checks import Array, Floats
from kernelrl.data.records import records_of
from kernelrl.data.transitions import Transitions

__all__ = ["Records", "Scaling", "without_spikes"]

BLOCKS = 8  # for cross-validation
OPENING = 20  # rows that set a record's state, and are never held out
CHUNK = 1024  # rows whose Jacobian stays in the cache
_JITTER = 3e-4
_SPIKE = 5.0  # times a large change from one row to the next


class Piece(NamedTuple):
    """Rows of one record that lie in one block."""

    rows: slice
    block: int


@dataclass(frozen=True, eq=False)
class Records:
    """Records end to end. A row's input moves the next row's reading.

    Attributes:
        readings: (rows, p), with NaN where one is missing.
        inputs: (rows, m), the actions and then the signals.
        starts: each record's first row, and then the number of rows.
    """

    readings: Floats
    inputs: Floats
    starts: Array

    @classmethod
    def of(cls, data: Transitions) -> Self:
        """Return a log's records, with angles unwrapped."""
        parts = records_of(data)
        readings = np.vstack([np.empty((0, len(data.names))), *(part.readings for part in parts)])
        inputs = np.vstack([part.inputs for part in parts]) if parts else np.empty((0, 1))
        starts = np.cumsum([0, *(len(part.inputs) for part in parts)])
        return cls(readings, inputs, starts).unwrapped(data.periods)

    def __len__(self) -> int:
        return len(self.readings)

    @cached_property
    def lengths(self) -> Array:
        """The number of rows in each record."""
        return np.diff(self.starts)

    @cached_property
    def ages(self) -> Array:
        """How many rows of its record come before each row."""
        return np.arange(len(self)) - np.repeat(self.starts[:-1], self.lengths)

    @cached_property
    def whole(self) -> list[list[Piece]]:
        """Each record in pieces of at most `CHUNK` rows, all in block 0."""
        return self._pieces(np.zeros(len(self), int))

    @cached_property
    def blocks(self) -> list[list[Piece]]:
        """The same in blocks for cross-validation. The records' openings are block 0."""
        return self._pieces(
            np.where(self.past(OPENING), 1 + np.arange(len(self)) * BLOCKS // len(self), 0)
        )

    def _pieces(self, blocks: Array) -> list[list[Piece]]:
        cuts = np.flatnonzero((self.ages % CHUNK == 0) | (np.diff(blocks, prepend=0) != 0)).tolist()
        pieces = [Piece(slice(a, b), int(blocks[a])) for a, b in pairwise([*cuts, len(self)])]
        return [pieces[a:b] for a, b in pairwise(np.searchsorted(cuts, self.starts))]

    def past(self, rows: int) -> Array:
        """Return which rows lie past so many of their record, or past its first quarter."""
        return self.ages >= np.minimum(rows, np.repeat(self.lengths, self.lengths) // 4)

    def scored(self, delay: int) -> Floats:
        """Return 1 for the rows whose errors count under this dead time, and else 0.

        The inputs before a record are unknown. A slow plant's first state makes up for them, but a
        fast one forgets that state while they arrive, and would trade its dead time for states.
        """
        return self.past(1 + delay + min(2 * delay, OPENING)).astype(float)

    def earlier(self, rows: int) -> Array:
        """Return the row that lies so many before each one, or else its record's first."""
        return np.arange(len(self)) - np.minimum(self.ages, rows)

    def delayed(self, delays: tuple[int, ...]) -> Floats:
        """Return the inputs that reach each row's reading, after these dead times."""
        columns = [self.inputs[self.earlier(delay + 1), j] for j, delay in enumerate(delays)]
        return np.column_stack(columns) if columns else self.inputs

    def select(self, spans: Array) -> Self:
        """Return a record for each pair (first row, end)."""
        rows = np.concatenate([np.arange(first, end) for first, end in spans])
        starts = np.append(0, np.cumsum(np.diff(spans)))
        return type(self)(self.readings[rows], self.inputs[rows], starts)

    def free_run(self, first: int, free: int, end: int) -> Self:
        """Return these rows as a record, without the readings from the row `free` on."""
        record = self.select(np.array([[first, end]]))
        record.readings[free - first :] = np.nan
        return record

    def spans(self, longest: int) -> Array:
        """Return pairs (first row, end) that cut each record evenly into parts no longer."""
        cuts = [
            np.linspace(first, end, 1 + -(-(end - first) // longest)).astype(int)
            for first, end in pairwise(self.starts)
        ]
        return np.array([pair for each in cuts for pair in pairwise(each)], int).reshape(-1, 2)

    def sample(self, rows: int, count: int) -> Self:
        """Return at most so many rows in so many records: long stretches, spread over the log."""
        if len(self) <= rows and len(self.lengths) <= count:
            return self
        spans = self.spans(rows // 4)
        lengths = np.diff(spans)[:, 0]
        spans = spans[lengths >= min(np.median(lengths), np.sort(lengths)[-count:][0])]
        kept = int(np.clip(rows / np.diff(spans).mean(), 1, min(count, len(spans))))
        return self.select(spans[((np.arange(kept) + 0.5) * len(spans) / kept).astype(int)])

    def unwrapped(self, periods: Floats) -> Self:
        """Return these records with angles that run on past their periods."""
        readings = self.readings.copy()
        for j in np.flatnonzero(periods):
            for part in np.split(readings[:, j], self.starts[1:-1]):
                known = ~np.isnan(part)
                part[known] = np.unwrap(part[known], period=periods[j])
        return replace(self, readings=readings)

    @cached_property
    def jittered(self) -> Self:
        """Standardised records with a trace of noise, which is the same each time.

        A filter that is fitted to exact readings heeds nothing but the fastest motion.
        """
        noise = np.random.default_rng(0).normal(size=self.readings.shape)
        return replace(self, readings=self.readings + _JITTER * noise)

    @cached_property
    def filled(self) -> Floats:
        """The readings, with the missing ones interpolated."""
        return _interpolated(self.readings)


class Scaling(NamedTuple):
    """The means and standard deviations that standardise some columns."""

    centre: Floats
    spread: Floats

    @classmethod
    def of(cls, values: Floats) -> "Scaling":
        """Measure columns that may have NaN. One that never moves has its size as spread."""
        centre, size = np.nanmean(values, axis=0), np.nanmax(np.abs(values), axis=0)
        size = np.where(size > 0, size, 1.0)
        spread = size * np.nanstd(values / size, axis=0)
        return cls(centre, np.where(spread > 1e-13 * size, spread, size))

    def inward(self, values: Floats) -> Floats:
        """Standardise values."""
        return (values - self.centre) / self.spread

    def outward(self, values: Floats) -> Floats:
        """Undo `inward`."""
        return self.centre + self.spread * values


def without_spikes(records: Records) -> Records:
    """Return the records with spikes missing, even those that stay within a sensor's range.

    A spike leaves its neighbours for a row or two, by far more than readings usually change, when
    no input has just leapt.
    """
    readings, moves = (
        records.readings.copy(),
        np.abs(records.inputs - records.inputs[records.earlier(1)]),
    )
    leaps = (moves > _SPIKE * np.quantile(moves, 0.9, axis=0)).any(axis=1)
    explained = np.any([leaps[records.earlier(lag)] for lag in range(1, 4)], axis=0)
    inner = (records.ages > 1) & (np.repeat(records.lengths, records.lengths) - records.ages > 2)
    for column in readings.T:
        rows = np.flatnonzero(~np.isnan(column))
        values = column[rows]
        changes = np.abs(np.diff(values))
        if changes.any():
            usual = max(np.quantile(changes, 0.9), np.quantile(changes[changes > 0], 0.25))
            spikes = np.abs(values - median_filter(values, 5, mode="mirror")) > _SPIKE * usual
            column[rows[spikes & (inner & ~explained)[rows]]] = np.nan
    return replace(records, readings=readings)


def _interpolated(values: Floats) -> Floats:
    result, rows = values.copy(), np.arange(len(values))
    for column in result.T:
        if (missing := np.isnan(column)).any() and not missing.all():
            column[missing] = np.interp(rows[missing], rows[~missing], column[~missing])
    return result
