"""Kernel expansions in single precision, on one pack of 64 points at a time.

A point x is centred, z = x - affine[0], and goes to p = affine[1:] @ z. Its features are 1, then z,
then the products z[i] z[j] for the rows (i, j) of `pairs`, then one Gaussian
exp(centre @ (p, |p|², 1)) for each row of `centres`. If `normalised`, the Gaussians are scaled to
sum to 1. The outputs are features @ weights, whose columns come in fours. Arrays of points have one
pack in each row.
"""

from typing import NamedTuple

import numpy as np

from kernelrl.checks import Array
from kernelrl.compute.jit import compiled, scalar
from kernelrl.compute.simd import LANES32, exp, greater, lesser, load, splat, store

__all__ = [
    "ExpansionArrays",
    "evaluate",
    "evaluate_blocks",
    "feature_blocks",
    "largest_exponent",
    "room",
    "row",
    "set_row",
    "workspace",
]

ZERO, ONE = np.float32(0), np.float32(1)


class ExpansionArrays(NamedTuple):
    affine: Array
    pairs: Array
    centres: Array
    normalised: bool
    weights: Array


@scalar
def row(array: Array, i: int) -> Array:
    return load(array, i * LANES32)


@scalar
def set_row(array: Array, i: int, pack: Array) -> None:
    store(array, i * LANES32, pack)


@scalar
def workspace(rows: int) -> Array:
    """Return zeros for this many packs, starting on a cache line."""
    raw = np.zeros(rows * LANES32 + 16, np.float32)
    start = (16 - np.int64(raw.ctypes.data) // 4 % 16) % 16
    return raw[start : start + rows * LANES32]


@scalar
def room(expansion: ExpansionArrays) -> int:
    """Return how many rows of workspace an evaluation needs."""
    return len(expansion.weights) + len(expansion.affine)


@compiled
def _exponents(expansion: ExpansionArrays, x: Array, out: Array) -> None:
    """Write the polynomial's features, the Gaussians' exponents, and then the largest of those."""
    affine, pairs, centres, _, weights = expansion
    n, d, spare = affine.shape[1], len(affine) - 1, len(weights) + 1
    set_row(out, 0, splat(ONE))
    for k in range(n):
        set_row(out, 1 + k, row(x, k) - affine[0, k])
    for j in range(len(pairs)):
        set_row(out, 1 + n + j, row(out, 1 + pairs[j, 0]) * row(out, 1 + pairs[j, 1]))
    square = splat(ZERO)
    for i in range(d):
        p = splat(ZERO)
        for k in range(n):
            p += row(out, 1 + k) * affine[1 + i, k]
        set_row(out, spare + i, p)
        square += p * p
    first, largest = 1 + n + len(pairs), splat(np.float32(-1e30))
    for j in range(0, len(centres), 2):
        a = square * centres[j, d] + centres[j, d + 1]
        b = square * centres[j + 1, d] + centres[j + 1, d + 1]
        for k in range(d):
            p = row(out, spare + k)
            a += p * centres[j, k]
            b += p * centres[j + 1, k]
        largest = greater(greater(a, b), largest)
        set_row(out, first + j, a)
        set_row(out, first + j + 1, b)
    set_row(out, len(weights), largest)


@scalar
def largest_exponent(expansion: ExpansionArrays, x: Array, work: Array) -> Array:
    _exponents(expansion, x, work)
    return row(work, len(expansion.weights))


@compiled
def _features(expansion: ExpansionArrays, x: Array, out: Array) -> None:
    """Write the features, and after them the largest exponent of a Gaussian."""
    largest, (_, _, centres, normalised, weights) = largest_exponent(expansion, x, out), expansion
    first = len(weights) - len(centres)
    shift, mass = largest if normalised else splat(ZERO), splat(ZERO)
    for j in range(first, first + len(centres)):
        gaussian = exp(lesser(row(out, j) - shift, ZERO))  # rounding can make it positive
        mass += gaussian
        set_row(out, j, gaussian)
    if normalised:
        scale = 1.0 / mass
        for j in range(first, first + len(centres)):
            set_row(out, j, row(out, j) * scale)


@compiled
def evaluate(expansion: ExpansionArrays, x: Array, work: Array, out: Array) -> None:
    """Write the outputs at x."""
    _features(expansion, x, work)
    weights = expansion.weights
    for column in range(0, weights.shape[1], 4):
        a = b = c = d = splat(ZERO)
        for j in range(len(weights)):
            feature = row(work, j)
            a += feature * weights[j, column]
            b += feature * weights[j, column + 1]
            c += feature * weights[j, column + 2]
            d += feature * weights[j, column + 3]
        set_row(out, column, a)
        set_row(out, column + 1, b)
        set_row(out, column + 2, c)
        set_row(out, column + 3, d)


@compiled
def evaluate_blocks(
    start: int, stop: int, expansion: ExpansionArrays, points: Array, out: Array
) -> None:
    """Write the outputs of `packed` points (blocks, inputs * 64) to (blocks, outputs * 64)."""
    work = workspace(room(expansion))
    for block in range(start, stop):
        evaluate(expansion, points[block], work, out[block])


@compiled
def feature_blocks(
    start: int, stop: int, expansion: ExpansionArrays, points: Array, out: Array
) -> None:
    """Write the features of `packed` points, and the largest exponents, to (F + 1, blocks * 64)."""
    work = workspace(room(expansion))
    for block in range(start, stop):
        _features(expansion, points[block], work)
        for j in range(len(out)):
            set_row(out, j * len(points) + block, row(work, j))
