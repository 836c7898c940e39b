"""Kernel expansions in single precision, on one pack of 64 points at a time.

A point x is centred, z = x - affine[0], and goes to p = affine[1:] @ z. Its features are 1, then z,
then the products z[i] z[j] for the rows (i, j) of `pairs`, then the units of a network's second
layer, then one Gaussian exp(centre @ (p, |p|², 1)) for each row of `centres`. If `normalised`, the
Gaussians are scaled to sum to 1. The outputs are features @ weights. The columns of all weights
come in fours. Arrays of points have one pack in each row.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from kernelrl.checks import Array
from kernelrl.compute.jit import compiled, scalar
from kernelrl.compute.simd import LANES32, exp, greater, lesser, load, splat, store

__all__ = [
    "ExpansionArrays",
    "evaluate",
    "evaluate_blocks",
    "feature_blocks",
    "features",
    "largest_exponent",
    "pull_back",
    "ramp",
    "room",
    "row",
    "set_row",
    "workspace",
]

ZERO, ONE = np.float32(0), np.float32(1)
_HALF, _TWO, _FOUR = np.float32(0.5), np.float32(2), np.float32(4)


class ExpansionArrays(NamedTuple):
    affine: Array
    pairs: Array
    centres: Array
    normalised: bool
    weights: Array
    first_layer: Array
    second_layer: Array


@scalar
def ramp(a: Any) -> tuple[Any, Any]:
    """Return a (1 + a / √(a² + 4)) / 2, which rises smoothly from 0 to a, and its slope."""
    inverse = ONE / math.sqrt(a * a + _FOUR)
    gate = _HALF + _HALF * a * inverse
    return a * gate, gate + _TWO * a * inverse * inverse * inverse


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
    return _hidden(expansion) + 3 * len(expansion.second_layer)


@scalar
def _hidden(expansion: ExpansionArrays) -> int:
    """Return the row of the workspace from which (1, first layer) and both layers' slopes lie."""
    return len(expansion.weights) + len(expansion.affine)


@compiled
def _exponents(expansion: ExpansionArrays, x: Array, out: Array) -> None:
    """Write the polynomial's features, the Gaussians' exponents, and then the largest of those."""
    affine, pairs, centres, _, weights, _, _ = expansion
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
    first, largest = len(weights) - len(centres), splat(np.float32(-1e30))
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
def features(expansion: ExpansionArrays, x: Array, out: Array) -> None:
    """Write the features, and after them the largest exponent of a Gaussian."""
    _, _, centres, normalised, weights, first_layer, second_layer = expansion
    largest, first = largest_exponent(expansion, x, out), len(weights) - len(centres)
    hidden, width = _hidden(expansion), second_layer.shape[1]
    if width:
        set_row(out, hidden, splat(ONE))
        _layer(first_layer, out, 0, hidden + 1, hidden + 1 + width)
        _layer(second_layer, out, hidden, first - width, hidden + 1 + 2 * width)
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
    features(expansion, x, work)
    _product(expansion.weights, work, 0, out, 0)


@compiled
def _product(weights: Array, inputs: Array, first: int, out: Array, place: int) -> None:
    """Write inputs @ weights, reading from the row `first` on and writing from `place` on."""
    for column in range(0, weights.shape[1], 4):
        a = b = c = d = splat(ZERO)
        for j in range(len(weights)):
            feature = row(inputs, first + j)
            a += feature * weights[j, column]
            b += feature * weights[j, column + 1]
            c += feature * weights[j, column + 2]
            d += feature * weights[j, column + 3]
        set_row(out, place + column, a)
        set_row(out, place + column + 1, b)
        set_row(out, place + column + 2, c)
        set_row(out, place + column + 3, d)


@compiled
def _layer(weights: Array, work: Array, inputs: int, units: int, slopes: int) -> None:
    _product(weights, work, inputs, work, units)
    for j in range(weights.shape[1]):
        unit, slope = ramp(row(work, units + j))
        set_row(work, units + j, unit)
        set_row(work, slopes + j, slope)


@compiled
def pull_back(expansion: ExpansionArrays, work: Array, slopes: Array, out: Array) -> None:
    """Add the gradient of Σ_c slopes[c] outputs[c] to `out`, and spoil the workspace.

    That must hold the features of the point, as `evaluate` and `features` leave them.
    """
    affine, pairs, centres, normalised, weights, first_layer, second_layer = expansion
    n, d, spare = affine.shape[1], len(affine) - 1, len(weights) + 1
    first, level, pull = len(weights) - len(centres), splat(ZERO), splat(ZERO)
    width = second_layer.shape[1]
    inner, outer = _hidden(expansion) + 1 + width, _hidden(expansion) + 1 + 2 * width
    for j in range(width):
        slope = _weighted(weights, first - width + j, slopes, 0)
        set_row(work, outer + j, row(work, outer + j) * slope)
    for j in range(width):
        set_row(work, inner + j, row(work, inner + j) * _weighted(second_layer, 1 + j, work, outer))
    for k in range(n):
        slope = _weighted(weights, 1 + k, slopes, 0) + _weighted(first_layer, 1 + k, work, inner)
        set_row(out, k, row(out, k) + slope)
    for j in range(len(pairs)):
        slope, a, b = _weighted(weights, 1 + n + j, slopes, 0), pairs[j, 0], pairs[j, 1]
        set_row(out, a, row(out, a) + slope * row(work, 1 + b))
        set_row(out, b, row(out, b) + slope * row(work, 1 + a))
    for j in range(first, len(weights) if normalised else 0):
        level += row(work, j) * _weighted(weights, j, slopes, 0)
    for j in range(len(centres)):  # Each Gaussian gives way to the slope in its exponent.
        slope = row(work, first + j) * (_weighted(weights, first + j, slopes, 0) - level)
        pull += slope * centres[j, d]
        set_row(work, first + j, slope)
    for i in range(d):
        even, odd = 2.0 * pull * row(work, spare + i), splat(ZERO)
        for j in range(0, len(centres), 2):
            even += row(work, first + j) * centres[j, i]
            odd += row(work, first + j + 1) * centres[j + 1, i]
        for k in range(n):
            set_row(out, k, row(out, k) + (even + odd) * affine[1 + i, k])


@scalar
def _weighted(weights: Array, j: int, slopes: Array, first: int) -> Array:
    even = odd = splat(ZERO)
    for column in range(0, weights.shape[1], 2):
        even += row(slopes, first + column) * weights[j, column]
        odd += row(slopes, first + column + 1) * weights[j, column + 1]
    return even + odd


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
        features(expansion, points[block], work)
        for j in range(len(out)):
            set_row(out, j * len(points) + block, row(work, j))
