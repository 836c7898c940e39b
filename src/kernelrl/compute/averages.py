"""The whole map from a raw state to a kernel-weighted average, in one compiled call."""

import math

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.compute.jit import Loop, compiled, specialised
from kernelrl.compute.neighbors import Tree, search
from kernelrl.compute.points import LARGEST
from kernelrl.compute.simd import LANES, exp, lesser, load, smallest, splat, store, total
from kernelrl.compute.sums import block_distances

__all__ = ["dense_averages", "nearest_averages", "project"]


@compiled
def project(states: Floats, periods: Floats, offset: Floats, matrix: Floats) -> Floats:
    """Return (x - offset) @ matrix, where x has each angle as a cosine and, at its end, a sine."""
    points = np.zeros((len(states), matrix.shape[1]))
    x = np.empty(len(offset))
    for i in range(len(states)):
        extra = len(periods)
        for k in range(len(periods)):
            x[k] = min(max(states[i, k], -LARGEST), LARGEST)
            if periods[k]:
                angle = np.fmod(x[k], periods[k]) * (2 * math.pi / periods[k])
                x[k], x[extra] = math.cos(angle), math.sin(angle)
                extra += 1
        for k in range(len(x)):
            for j in range(points.shape[1]):
                points[i, j] += (x[k] - offset[k]) * matrix[k, j]
        for j in range(points.shape[1]):
            points[i, j] = min(max(points[i, j], -LARGEST), LARGEST)
    return points


@specialised
def dense_averages(formula: Loop) -> Loop:
    """Add to `out` the average of the `packed` table over all the `packed` centres."""

    def loop(
        start: int, stop: int, points: Floats, blocks: Floats, table: Floats, out: Floats
    ) -> None:
        work = np.empty(len(blocks) * LANES)
        for i in range(start, stop):
            nearest, mass = splat(np.inf), splat(0.0)
            for b in range(len(blocks)):
                squared = block_distances(points, i, blocks, b)
                store(work, b * LANES, squared)
                nearest = lesser(squared, nearest)
            shift = formula(smallest(nearest))[1]
            for b in range(len(blocks)):
                factor, exponent = formula(load(work, b * LANES))
                weights = factor * exp(exponent - shift)
                store(work, b * LANES, weights)
                mass += weights
            for c in range(out.shape[1]):
                partial = splat(0.0)
                for b in range(len(blocks)):
                    partial += load(work, b * LANES) * load(table, (b * out.shape[1] + c) * LANES)
                out[i, c] += total(partial) / total(mass)

    return loop


@specialised
def nearest_averages(formula: Loop) -> Loop:
    """Add to `out` the average of the table over the k nearest centres."""

    def loop(
        start: int, stop: int, points: Floats, tree: Tree, k: int, table: Floats, out: Floats
    ) -> None:
        weights = np.empty((stop - start, k))
        indices: Array = np.empty((stop - start, k), np.int64)
        search(0, stop - start, tree, points[start:stop], weights, indices)
        for i in range(stop - start):
            shift, mass = formula(weights[i, 0])[1], 0.0
            for j in range(k):
                factor, exponent = formula(weights[i, j])
                weights[i, j] = factor * math.exp(exponent - shift)
                mass += weights[i, j]
            for j in range(k):
                for c in range(out.shape[1]):
                    out[start + i, c] += weights[i, j] / mass * table[indices[i, j], c]

    return loop
