"""KBSF's sums on the GPU.

In the additive form many threads add to the same entries, in no fixed order. They add whole
numbers, so the result is the same in every run. A row of c samples counts in units of
c / 2^62 times its largest term, which cannot overflow.
"""

import math

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.compute.cuda.neighbors import search
from kernelrl.compute.cuda.runtime import (
    SIMULATED,
    OnDevice,
    cuda,
    distance,
    full,
    kernel,
    kernels,
    launch,
    upload,
    upload_points,
    upload_rows,
)
from kernelrl.compute.cuda.sums import largest_exponents, shifted_sums
from kernelrl.compute.engine import SampleArrays
from kernelrl.compute.jit import Loop

__all__ = ["additive_flows", "dense_flows"]

_BAND_ENTRIES = 32 if SIMULATED else 2**26  # of the m × m table that are held at a time
_SEGMENTS = 2 if SIMULATED else 32  # threads that share the packing of one row
_RANGE = 2.0**62


def dense_flows(steps: SampleArrays) -> tuple[tuple[Floats, ...], Floats]:
    """Return the sums as one kernel sum over the samples, whose weights are the rows (D, 1, r)."""
    starts, ends, rows = steps.starts, steps.ends, steps.starts.points.rows
    (m, d), n = ends.centres.shape, len(rows)
    points, centres = upload_points(ends.points), upload(ends.centres)
    shifts = largest_exponents(ends.formula, points, centres)
    masses = shifted_sums(ends.formula, points, centres, full((m, 1), 1.0), shifts)
    outcomes = upload_rows(steps.rewards, rows), upload_rows(steps.terminated, rows)
    weights = cuda.device_array((n, m + 2))
    arguments = points, centres, shifts, masses, *outcomes, weights
    launch(_dense_shares(ends.formula, d), weights.size, *arguments)
    points, centres = upload_points(starts.points), upload(starts.centres)
    shifts = largest_exponents(starts.formula, centres, points)
    sums = shifted_sums(starts.formula, centres, points, weights, shifts).copy_to_host()
    return (shifts.copy_to_host(), sums[:, m], sums[:, m + 1]), sums[:, :m]


def additive_flows(
    steps: SampleArrays, mu: int, mu_bar: int
) -> tuple[tuple[Floats, ...], tuple[Array, ...]]:
    """Return the rows (shift, Σ k, Σ k r), and Σ k D as (weights, columns, row starts)."""
    starts, ends, rows = steps.starts, steps.ends, steps.starts.points.rows
    n, m = len(rows), len(starts.centres)
    logs, sources, order = search(starts.centres, upload_points(starts.points), mu)
    shares, targets, _ = search(ends.centres, upload_points(ends.points), mu_bar)
    rewards = upload_rows(steps.rewards, rows)
    launch(_sparse_shares(ends.formula), n, upload_rows(steps.terminated, rows), shares)
    peaks, counts = full((2, m), -np.inf), full((m,), 0, np.int32)
    launch(_survey(starts.formula), logs.size, logs, sources, rewards, peaks, counts)
    totals, band, packed = full((2, m), 0, np.int64), max(1, _BAND_ENTRIES // m), []
    for first in range(0, m, band):
        table = full((min(band, m - first), m), 0, np.int64)
        samples = order, logs, sources, rewards, shares, targets
        launch(_add, logs.size, *samples, peaks, counts, first, totals, table)
        packed.append(_pack(table, counts[first:]))
    weights, columns, sizes = (
        np.concatenate(parts) if len(parts) > 1 else parts[0] for parts in zip(*packed, strict=True)
    )
    shift, largest = peaks.copy_to_host()
    mass, reward = totals.copy_to_host() * (counts.copy_to_host() / _RANGE)
    row_starts = np.cumsum(np.append(0, sizes), dtype=np.int32 if len(weights) < 2**31 else None)
    return (shift, mass, reward * np.maximum(largest, 0)), (weights, columns, row_starts)


def _pack(table: OnDevice, counts: OnDevice) -> tuple[Floats, Array, Array]:
    """Return the table's entries that are not zero, their columns, and how many each row has."""
    pieces = len(table) * _SEGMENTS
    sizes = cuda.device_array(pieces, np.int64)
    launch(_count_entries, pieces, table, sizes)
    sizes = sizes.copy_to_host()
    stops = np.cumsum(sizes)
    room = max(1, int(stops[-1]))
    out = cuda.device_array(room), cuda.device_array(room, np.int32)
    launch(_copy_entries, pieces, table, counts, upload(stops - sizes), *out)
    weights, columns = (array.copy_to_host()[: stops[-1]] for array in out)
    return weights, columns, sizes.reshape(-1, _SEGMENTS).sum(axis=1)


@kernels
def _dense_shares(formula: Loop, d: int) -> Loop:
    def loop(
        points: OnDevice,
        centres: OnDevice,
        shifts: OnDevice,
        masses: OnDevice,
        rewards: OnDevice,
        terminated: OnDevice,
        out: OnDevice,
    ) -> None:
        m = len(centres)
        t, j = divmod(cuda.grid(1), m + 2)
        if t >= len(points):
            return
        if j >= m:
            out[t, j] = 1.0 if j == m else rewards[t]
        else:
            factor, exponent = formula(distance(points[t], centres, j, d))
            share = factor * math.exp(exponent - shifts[t]) / masses[t, 0]
            out[t, j] = 0.0 if terminated[t] else share

    return loop


@kernels
def _sparse_shares(formula: Loop) -> Loop:
    """Turn sorted squared distances into rows of D, in place."""

    def loop(terminated: OnDevice, rows: OnDevice) -> None:
        t = cuda.grid(1)
        if t < len(rows):
            shift, mass = formula(rows[t, 0])[1], 0.0
            for j in range(rows.shape[1]):
                factor, exponent = formula(rows[t, j])
                rows[t, j] = factor * math.exp(exponent - shift)
                mass += rows[t, j]
            for j in range(rows.shape[1]):
                rows[t, j] = 0.0 if terminated[t] else rows[t, j] / mass

    return loop


@kernels
def _survey(formula: Loop) -> Loop:
    """Turn squared distances into log k in place. Find each row's largest log k and |r|, and c."""

    def loop(
        logs: OnDevice, sources: OnDevice, rewards: OnDevice, peaks: OnDevice, counts: OnDevice
    ) -> None:
        t, j = divmod(cuda.grid(1), logs.shape[1])
        if t < len(logs):
            factor, exponent = formula(logs[t, j])
            i, log, size = sources[t, j], exponent + math.log(factor), abs(rewards[t])
            logs[t, j] = log
            cuda.atomic.add(counts, i, 1)
            if log > peaks[0, i]:
                cuda.atomic.max(peaks, (0, i), log)
            if size > peaks[1, i]:
                cuda.atomic.max(peaks, (1, i), size)

    return loop


@kernel
def _add(
    order: OnDevice,
    logs: OnDevice,
    sources: OnDevice,
    rewards: OnDevice,
    shares: OnDevice,
    targets: OnDevice,
    peaks: OnDevice,
    counts: OnDevice,
    first: int,
    totals: OnDevice,
    table: OnDevice,
) -> None:
    place, j = divmod(cuda.grid(1), logs.shape[1])
    if place >= len(order):
        return
    t = order[place]
    i = sources[t, j]
    if first <= i < first + len(table):
        weight = math.exp(logs[t, j] - peaks[0, i]) * (_RANGE / counts[i])
        cuda.atomic.add(totals, (0, i), round(weight))
        if rewards[t]:
            cuda.atomic.add(totals, (1, i), round(weight * (rewards[t] / peaks[1, i])))
        for k in range(shares.shape[1]):
            cuda.atomic.add(table, (i - first, targets[t, k]), round(weight * shares[t, k]))


@kernel
def _count_entries(table: OnDevice, sizes: OnDevice) -> None:
    (i, segment), m = divmod(cuda.grid(1), _SEGMENTS), table.shape[1]
    if i < len(table):
        size = 0
        for j in range(m * segment // _SEGMENTS, m * (segment + 1) // _SEGMENTS):
            size += table[i, j] != 0
        sizes[cuda.grid(1)] = size


@kernel
def _copy_entries(
    table: OnDevice, counts: OnDevice, starts: OnDevice, weights: OnDevice, columns: OnDevice
) -> None:
    (i, segment), m = divmod(cuda.grid(1), _SEGMENTS), table.shape[1]
    if i < len(table):
        place = starts[cuda.grid(1)]
        for j in range(m * segment // _SEGMENTS, m * (segment + 1) // _SEGMENTS):
            if table[i, j]:
                weights[place], columns[place] = table[i, j] * (counts[i] / _RANGE), j
                place += 1
