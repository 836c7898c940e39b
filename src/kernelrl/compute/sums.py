"""Fused kernel sums: the kernel matrix is computed in registers and never stored.

Points are already divided by the kernel's widths. A kernel is a `formula` that maps a squared
distance to (factor, exponent), meaning k = factor * exp(exponent), with an exponent that falls
with distance. Normalised weights subtract the nearest centre's exponent, so they stay finite
however far the query is.
"""

import math

import numpy as np

from kernelrl.checks import Floats
from kernelrl.compute.jit import Loop, scalar, specialised
from kernelrl.compute.simd import (
    LANES,
    exp,
    lesser,
    load,
    packed,
    smallest,
    splat,
    store,
    total,
)
from kernelrl.compute.threads import over_rows

__all__ = [
    "FAR",
    "block_distances",
    "kernel_matrix",
    "kernel_sums",
    "normalised_weights",
    "shifted_matrix",
]

#: Where padding lies: further than any point, yet with a finite squared distance.
FAR = 1e150
_TILE_BYTES = 24_576  # of centres, to stay in the first-level cache while the rows pass by


def kernel_sums(
    formula: Loop, points: Floats, centres: Floats, weights: Floats, normalise: bool = False
) -> Floats:
    """Return K @ weights for weights (m, c). With `normalise`, each row of K sums to 1."""
    blocks = packed(centres, FAR)
    if normalise:
        weights = np.column_stack([weights, np.ones(len(weights))])
    out = np.zeros((len(points), weights.shape[1]))
    shifts = _shifts(formula, points, blocks, normalise)
    cost = _row_cost(centres) + 0.1 * weights.size
    arguments = points, blocks, packed(weights, 0.0), shifts, out
    over_rows(_sum_rows(formula), len(points), cost, *arguments)
    return out[:, :-1] / out[:, -1:] if normalise else out


def kernel_matrix(
    formula: Loop, points: Floats, centres: Floats, normalise: bool = False
) -> Floats:
    """Return K (n, m). With `normalise`, each row sums to 1."""
    out = shifted_matrix(formula, points, centres, normalise)[1]
    if normalise:
        out /= out.sum(axis=1, keepdims=True)
    return out


def shifted_matrix(
    formula: Loop, points: Floats, centres: Floats, shift: bool = True
) -> tuple[Floats, Floats]:
    """Return each row's largest exponent e (or 0, without `shift`), and K / exp(e)."""
    blocks = packed(centres, FAR)
    out = np.empty((len(points), len(centres)))
    shifts = _shifts(formula, points, blocks, shift)
    over_rows(_matrix_rows(formula), len(points), _row_cost(centres), points, blocks, shifts, out)
    return shifts, out


def normalised_weights(formula: Loop, squared: Floats) -> Floats:
    """Return weights that sum to 1 along each row of sorted squared distances (n, k)."""
    out = np.empty_like(squared)
    over_rows(_weight_rows(formula), len(out), 5.0 * out.shape[1], squared, out)
    return out


def _row_cost(centres: Floats) -> float:
    return len(centres) * (0.3 + 0.03 * centres.shape[1])


def _shifts(formula: Loop, points: Floats, blocks: Floats, normalise: bool) -> Floats:
    shifts = np.zeros(len(points))
    if normalise:
        over_rows(_shift_rows(formula), len(points), 0.03 * blocks.size, points, blocks, shifts)
    return shifts


@scalar
def block_distances(points: Floats, i: int, blocks: Floats, block: int) -> Floats:
    """Return the pack of squared distances from points[i] to one block of `packed` centres."""
    d = points.shape[1]
    gap = load(blocks, block * d * LANES) - points[i, 0]
    squared = gap * gap
    for k in range(1, d):
        gap = load(blocks, (block * d + k) * LANES) - points[i, k]
        squared += gap * gap
    return squared


@scalar
def _two_distances(
    points: Floats, i: int, j: int, blocks: Floats, block: int
) -> tuple[Floats, Floats]:
    """Return `block_distances` for two points, which share loads and hide each other's latency."""
    d = points.shape[1]
    column = load(blocks, block * d * LANES)
    gap, other = column - points[i, 0], column - points[j, 0]
    first, second = gap * gap, other * other
    for k in range(1, d):
        column = load(blocks, (block * d + k) * LANES)
        gap, other = column - points[i, k], column - points[j, k]
        first += gap * gap
        second += other * other
    return first, second


@specialised
def _shift_rows(formula: Loop) -> Loop:
    def loop(start: int, stop: int, points: Floats, blocks: Floats, out: Floats) -> None:
        for i in range(start, stop):
            nearest = splat(np.inf)
            for block in range(len(blocks)):
                nearest = lesser(block_distances(points, i, blocks, block), nearest)
            out[i] = formula(smallest(nearest))[1]

    return loop


@specialised
def _sum_rows(formula: Loop) -> Loop:
    def loop(
        start: int,
        stop: int,
        points: Floats,
        blocks: Floats,
        weights: Floats,
        shifts: Floats,
        out: Floats,
    ) -> None:
        columns = out.shape[1]
        tile = max(8, _TILE_BYTES // (8 * LANES * (points.shape[1] + 1)))
        values = np.empty(2 * tile * LANES)
        for first in range(0, len(blocks), tile):
            count = min(tile, len(blocks) - first)
            for pair in range(start, stop, 2):
                last = min(pair + 1, stop - 1)
                for b in range(count):
                    one, two = _two_distances(points, pair, last, blocks, first + b)
                    store(values, b * LANES, one)
                    store(values, (tile + b) * LANES, two)
                for i in range(pair, last + 1):
                    row = (i - pair) * tile
                    for b in range(row, row + count):
                        factor, exponent = formula(load(values, b * LANES))
                        store(values, b * LANES, factor * exp(exponent - shifts[i]))
                    for c in range(columns):
                        partial = splat(0.0)
                        for b in range(count):
                            weight = load(weights, ((first + b) * columns + c) * LANES)
                            partial += load(values, (row + b) * LANES) * weight
                        out[i, c] += total(partial)

    return loop


@specialised
def _matrix_rows(formula: Loop) -> Loop:
    def loop(
        start: int, stop: int, points: Floats, blocks: Floats, shifts: Floats, out: Floats
    ) -> None:
        m = out.shape[1]
        last = np.empty(LANES)
        for i in range(start, stop):
            for block in range(len(blocks)):
                factor, exponent = formula(block_distances(points, i, blocks, block))
                values = factor * exp(exponent - shifts[i])
                if (block + 1) * LANES <= m:
                    store(out, i * m + block * LANES, values)
                else:
                    store(last, 0, values)
                    for j in range(block * LANES, m):
                        out[i, j] = last[j - block * LANES]

    return loop


@specialised
def _weight_rows(formula: Loop) -> Loop:
    def loop(start: int, stop: int, squared: Floats, out: Floats) -> None:
        for i in range(start, stop):
            shift, mass = formula(squared[i, 0])[1], 0.0
            for j in range(out.shape[1]):
                factor, exponent = formula(min(squared[i, j], FAR * FAR))
                out[i, j] = factor * math.exp(exponent - shift)
                mass += out[i, j]
            for j in range(out.shape[1]):
                out[i, j] /= mass

    return loop
