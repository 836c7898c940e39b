"""Recover the PID controller that made a log.

Between saturations its action is  u_t = z + P r_t + D (r_t - r_{t-1}) + I Σ_{s≤t} (r_s, 1),  so the
gains follow from a regression in which each stretch of rows has a z of its own. Differencing would
remove z too, but would let a dither bias the gains.
"""

from typing import NamedTuple

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.data.records import Record
from kernelrl.laws.pid import PidLaw

__all__ = ["clone_pid"]

_LONGEST, _SHORTEST = 200, 12  # rows in a stretch; a manual spell spoils only its own
_LEAST_ROWS, _MOST_ROWS = 60, 20_000
_REWEIGHTINGS, _CAUCHY = 6, 5.0  # The scale is in median misses.
_NEEDLESS = 1.02  # Gains go if without them the misses grow by no more than this factor.
_ROUNDING = 1e-7  # of an action's variance
_WORTH_MEMORY = 0.8  # of what a law without memory misses
_ORDER = 4  # of the autoregression that stands for an operator who looks at nothing
_MANY_STARTS = 5


class _Rows(NamedTuple):
    """Unsaturated rows of one action, in stretches. `earlier` holds its last few values."""

    stretch: Array
    actions: Floats
    earlier: Floats
    readings: Floats
    changes: Floats
    sums: Floats


def clone_pid(records: list[Record], limits: Floats, sensors: int) -> PidLaw | None:
    """Return the law that set the actions, if memory clearly explains some of them.

    `limits` are the ranges (m, 2) of the actions, which come first among the records' inputs.
    """
    m, laws, remembers = len(limits), [], False
    for j in range(m):
        rows = _rows(records, j, m)
        if rows is None:
            return None
        gains, misses = _simplest_law(rows, sensors)
        ones = np.ones((len(rows.actions), 1))
        static, blind = (
            _regress(np.hstack([columns, ones]), rows.actions)[1]
            for columns in (rows.readings, rows.earlier)
        )
        floor = _ROUNDING * rows.actions.var()
        if misses > blind + floor:  # The readings follow such an action, and do not set it.
            return None
        d = rows.readings.shape[1]
        remembers |= bool(gains[d:-1].any()) and misses + floor < _WORTH_MEMORY * static
        laws.append(gains)
    if not remembers:
        return None
    proportional, derivative, integral = np.split(np.array(laws), [d, 2 * d], axis=1)
    initial = _initial(records, proportional, integral, sensors)
    return PidLaw(proportional, derivative, integral, initial, limits)


def _readings(record: Record, m: int) -> Floats:
    return np.hstack([record.readings, record.inputs[:, m:]])[:-1]


def _saturations(records: list[Record], j: int) -> list[float]:
    every = np.concatenate([record.inputs[:-1, j] for record in records])
    return [end for end in (every.min(), every.max()) if (every == end).sum() > 2]


def _rows(records: list[Record], j: int, m: int) -> _Rows | None:
    parts: list[_Rows] = []
    saturated = _saturations(records, j)
    for record in records:
        readings, actions = _readings(record, m), record.inputs[:-1, j]
        changes = np.diff(readings, axis=0, prepend=np.nan)
        free = np.isfinite(changes).all(axis=1) & ~np.isin(actions, saturated)
        free[:_ORDER] = False
        at = np.flatnonzero(free)
        for run in np.split(at, np.flatnonzero(np.diff(at) > 1) + 1):
            for rows in np.array_split(run, 1 + len(run) // _LONGEST) * (len(run) >= _SHORTEST):
                sums = np.cumsum(np.column_stack([readings[rows], np.ones(len(rows))]), axis=0)
                earlier = actions[rows[:, None] - 1 - np.arange(_ORDER)]
                own = actions[rows], earlier, readings[rows], changes[rows], sums
                parts.append(_Rows(np.full(len(rows), len(parts)), *own))
    if sum(len(part.stretch) for part in parts) < _LEAST_ROWS:
        return None
    return _Rows(*(np.concatenate(columns)[:_MOST_ROWS] for columns in zip(*parts, strict=True)))


def _simplest_law(rows: _Rows, sensors: int) -> tuple[Floats, float]:
    """Return the gains (P, D, I) side by side, and the misses' mean square.

    Each column of `basis` is one free gain. Tying a sensor's gains to a signal's makes the law one
    of their difference, whose integral rests exactly at the set-point.
    """
    columns, d = np.hstack([rows.readings, rows.changes, rows.sums]), rows.readings.shape[1]
    table, counts = np.column_stack([columns, rows.actions]), np.bincount(rows.stretch)
    table -= (np.add.reduceat(table, np.cumsum(counts) - counts) / counts[:, None])[rows.stretch]
    columns, actions = table[:, :-1], table[:, -1]
    moves = np.append(np.tile(np.ptp(rows.readings, axis=0) > 0, 3), True)
    basis, floor = np.eye(3 * d + 1)[:, moves], _ROUNDING * rows.actions.var()
    gains, misses = _regress(columns, actions)
    weights = np.sqrt(_weights(actions - columns @ gains))[:, None]
    factor = np.asarray(np.linalg.qr(weights * table, mode="r"))

    def loss(basis: Floats) -> float:
        solution = np.linalg.lstsq(factor[:, :-1] @ basis, factor[:, -1])[0]
        return float(np.sum((factor[:, -1] - factor[:, :-1] @ basis @ solution) ** 2))

    bar = _NEEDLESS * loss(basis) + floor * len(actions)
    ties = [
        (k * d + i, k * d + s) for k in (2, 0) for i in range(sensors) for s in range(sensors, d)
    ]
    while basis.shape[1] > 1:
        trials = [np.delete(basis, k, axis=1) for k in range(basis.shape[1])]
        trials += [tied for pair in ties if (tied := _tied(basis, *pair)) is not None]
        if loss(best := min(trials, key=loss)) > bar:
            break
        basis = best
    gains, misses = _regress(columns @ basis, actions)
    return basis @ gains, misses


def _tied(basis: Floats, first: int, second: int) -> Floats | None:
    """Return the basis in which two gains that were each free are opposite."""
    alone = np.abs(basis).sum(axis=0) == 1
    a, b = (np.flatnonzero(basis[gain] * alone) for gain in (first, second))
    if not (len(a) and len(b)):
        return None
    tied = basis.copy()
    tied[second, a] = -1
    return np.delete(tied, b, axis=1)


def _regress(columns: Floats, targets: Floats) -> tuple[Floats, float]:
    """Return Cauchy-weighted least squares, and the weighted mean square of its misses."""
    scale, weights = np.abs(columns).max(axis=0) + 1e-300, np.ones(len(targets))
    for _ in range(_REWEIGHTINGS):
        root = np.sqrt(weights)
        gains = np.linalg.lstsq(root[:, None] * columns / scale, root * targets, 1e-10)[0] / scale
        weights = _weights(misses := targets - columns @ gains)
    return gains, float(weights @ misses**2 / weights.sum())


def _weights(misses: Floats) -> Floats:
    scale = _CAUCHY * max(np.median(np.abs(misses)), 0.1 * np.abs(misses).mean()) + 1e-150
    return 1 / (1 + (misses / scale) ** 2)


def _initial(records: list[Record], proportional: Floats, integral: Floats, sensors: int) -> Floats:
    """Return the gains that give the first integral from the first reading.

    Many records show how the controller was started. A few show only the integral that goes with
    the sensors' values, once the set-points are reached.
    """
    m, some = len(proportional), slice(1 if len(records) >= _MANY_STARTS else None)
    readings = np.vstack([_readings(record, m)[some] for record in records])
    actions = np.vstack([record.inputs[:-1, :m][some] for record in records])
    known = np.isfinite(readings).all(axis=1)
    free = known & ~np.any([np.isin(actions[:, j], _saturations(records, j)) for j in range(m)], 0)
    known = free if free.any() else known
    affine = np.column_stack([readings, np.ones(len(readings))])[known]
    totals = actions[known] - readings[known] @ proportional.T - affine @ integral.T
    gains, used = np.zeros_like(integral), [*range(sensors), -1]
    centre = affine[:, used[:-1]].mean(axis=0)
    slopes = np.linalg.lstsq(affine[:, :sensors] - centre, totals - totals.mean(axis=0), 1e-6)[0].T
    gains[:, used] = np.column_stack([slopes, totals.mean(axis=0) - slopes @ centre])
    return gains
