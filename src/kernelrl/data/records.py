"""A log as unbroken time series, which is how a plant is identified."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.data.episodes import in_sequence
from kernelrl.data.outliers import find_outliers
from kernelrl.data.transitions import Holes, Transitions
from kernelrl.errors import InputError

__all__ = ["Record", "records_of"]


class Record(NamedTuple):
    """Rows that follow one another at a fixed step. A row's input moves the next row.

    Attributes:
        readings: (n, p), with NaN where one is missing, held or wild. The first row has them all.
        inputs: (n, m), the actions and then the signals. One that is missing or wild is held from
            the row before, and so are the last row's.
    """

    readings: Floats
    inputs: Floats


def records_of(data: Transitions) -> list[Record]:
    """Return the log's records. A gap in time or a reset parts two; a missing reading does not."""
    if data.actions.dtype.kind == "U":
        raise InputError("A plant's inputs must be numbers, but the actions are text.")
    data = in_sequence(data)
    inputs = np.column_stack([data.actions.reshape(len(data), -1), data.signals]).astype(float)
    steps = [data.states, data.next_states, inputs]
    if len(wild := find_outliers(data).rows):
        readings = np.vstack([np.delete(each, wild, axis=0) for each in steps[:2]])
        sound = readings, readings, np.delete(inputs, wild, axis=0)
        steps = [_within(each, bounds) for each, bounds in zip(steps, sound, strict=True)]
    linked = (data.next_states[:-1] == data.states[1:]).all(axis=1) & ~data.terminated[:-1]
    linked &= data.episodes[:-1] == data.episodes[1:]
    bounds = [0, *(np.flatnonzero(~linked) + 1), len(data)]
    runs = [np.arange(first, stop) for first, stop in pairwise(bounds)]
    if holes := data.holes:
        runs = _bridged(runs, data.rows, holes)
        known = holes.states, holes.next_states, holes.inputs
        steps = [np.vstack(pair) for pair in zip(steps, known, strict=True)]
    records = (_record(*(each[run] for each in steps)) for run in runs)
    paces = [data.reading.get("slow", {}).get(name, 1) for name in data.names]
    return [_as_sampled(record, paces) for record in records if len(record.readings) > 1]


def _as_sampled(record: Record, paces: list[int]) -> Record:
    """Blank the values that the reader held over, for sensors logged every so many rows."""
    index = np.arange(len(record.readings))[:, None]
    changed = np.diff(record.readings, axis=0, prepend=np.nan) != 0
    age = index - np.maximum.accumulate(index * changed, axis=0)
    return record._replace(readings=np.where(age % paces, np.nan, record.readings))


def _within(values: Floats, sound: Floats) -> Floats:
    """Blank the values that lie further from the sound ones than those are wide."""
    low, high = sound.min(axis=0), sound.max(axis=0)
    return np.where(np.abs(values - values.clip(low, high)) > high - low, np.nan, values)


def _bridged(runs: list[Array], rows: Array, holes: Holes) -> list[Array]:
    """Join the runs that only holes part. Holes are numbered on from the transitions."""
    following = {before: i for i, before in enumerate(holes.before.tolist())}
    joined: list[list[Array]] = []
    expected = -1
    for run in runs:
        if rows[run[0]] != expected:
            joined.append([])
        row, bridge, expected = rows[run[-1]], [], -1
        while (hole := following.get(row)) is not None:
            bridge.append(len(rows) + hole)
            row, expected = holes.rows[hole], holes.after[hole]
        joined[-1] += [run, np.array(bridge, dtype=int)]
    return [np.concatenate(parts) for parts in joined]


def _record(states: Floats, next_states: Floats, inputs: Floats) -> Record:
    readings, inputs = np.vstack([states, next_states[-1]]), np.vstack([inputs, inputs[-1]])
    whole = np.isfinite(readings).all(axis=1) & np.isfinite(inputs).all(axis=1)
    first = whole.argmax() if whole.any() else len(readings)
    readings, inputs = readings[first:], inputs[first:]
    latest = np.maximum.accumulate(np.isfinite(inputs) * np.arange(len(inputs))[:, None], axis=0)
    return Record(readings, np.take_along_axis(inputs, latest, axis=0))
