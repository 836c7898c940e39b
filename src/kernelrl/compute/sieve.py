"""Exact nearest neighbours for few queries among many points, without indexing the points.

Every sixteenth point gives each query a first list, and so a radius. Each dimension is cut into
bins, and each bin has a bit for every query whose radius reaches it. The AND of a point's bins
leaves the few queries that it may be near. Radii shrink as the points go by.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from kernelrl.checks import Array, Floats
from kernelrl.compute.jit import compiled, scalar
from kernelrl.compute.neighbors import Neighbors, insert
from kernelrl.compute.simd import LANES, aligned, intrinsic, load, lowest_bit, store
from kernelrl.compute.threads import parallel_map

__all__ = ["nearest"]

_STRIDE, _BINS, _ROUNDS = 16, 64, 12
_BATCH = 64 * LANES  # queries, whose bits fill one pack
_POINTS_PER_QUERY, _MOST_QUERIES = 40, 4 * _BATCH
_MOST_CANDIDATES = 50  # for each point and batch; past this an index is faster


def nearest(points: Floats, queries: Floats, k: int) -> tuple[Floats, Array]:
    """Return `Neighbors(points).query(queries, k)`, by the sieve where that is faster."""
    few = 0 < len(queries) <= min(_MOST_QUERIES, len(points) / _POINTS_PER_QUERY)
    if few and len(points) >= _STRIDE * k:
        seeds = points[::_STRIDE].copy()
        squared, indices = Neighbors(seeds).query(queries, k)
        indices *= _STRIDE
        low, high = np.sort(seeds[:: 1 + len(seeds) // 200], axis=0)[[0, -1]]
        grid = np.array([low, _BINS / np.maximum(high - low, 1e-100)])

        def sift(first: int) -> bool:
            masks, batch = aligned((len(low), _BINS, LANES), np.int64), slice(first, first + _BATCH)
            return _sift(points, grid, masks, queries[batch], squared[batch], indices[batch])

        if all(parallel_map(sift, range(0, len(queries), _BATCH))):
            return squared, indices
    return Neighbors(points).query(queries, k)


@intrinsic
def _both(_: Any, a: Any, b: Any) -> Any:
    """Return the AND of two packs of integers."""
    return a(a, b), lambda _, builder, __, packs: builder.and_(*packs)


@intrinsic
def _occupied(_: Any, pack: Any) -> Any:
    """Return an integer whose bit i is set where lane i is not zero."""

    def generate(context: Any, builder: Any, signature: Any, packs: Any) -> Any:
        flags = builder.icmp_unsigned("!=", packs[0], packs[0].type(None))
        return builder.zext(builder.bitcast(flags, ir.IntType(LANES)), ir.IntType(64))

    return types.int64(pack), generate


@scalar
def _bin(x: float, grid: Floats, k: int) -> int:
    return int(min(max((x - grid[0, k]) * grid[1, k], 0.0), _BINS - 1.0))


@scalar
def _mark(masks: Array, grid: Floats, queries: Floats, squared: Floats) -> None:
    masks[:] = 0
    for i in range(len(queries)):
        radius = math.sqrt(squared[i, -1]) * (1 + 1e-12) + 1e-150  # past all rounding
        for k in range(queries.shape[1]):
            first, last = (
                _bin(queries[i, k] - radius, grid, k),
                _bin(queries[i, k] + radius, grid, k),
            )
            for place in range(first, last + 1):
                masks[k, place, i >> 6] |= 1 << (i & 63)


@scalar
def _distance(points: Floats, j: int, queries: Floats, i: int) -> float:
    squared = 0.0
    for k in range(points.shape[1]):
        gap = points[np.uint64(j), k] - queries[np.uint64(i), k]
        squared += gap * gap
    return squared


@compiled
def _sift(
    points: Floats, grid: Floats, masks: Array, queries: Floats, squared: Floats, indices: Array
) -> bool:
    """Improve the lists with all the other points, or give up and return False."""
    (n, d), last, candidates = points.shape, squared.shape[1] - 1, 0
    words = np.empty(LANES, np.int64)
    for turn in range(_ROUNDS):
        _mark(masks, grid, queries, squared)
        for j in range(n * turn // _ROUNDS, n * (turn + 1) // _ROUNDS):
            if j % _STRIDE == 0:
                continue
            reach = load(masks, _bin(points[np.uint64(j), 0], grid, 0) * LANES)
            for k in range(1, d):
                place = k * _BINS + _bin(points[np.uint64(j), k], grid, k)
                reach = _both(reach, load(masks, place * LANES))
            store(words, 0, reach)
            waiting = _occupied(reach)
            while waiting:
                w = lowest_bit(waiting)
                i = 64 * w + lowest_bit(words[w])
                words[w] &= words[w] - 1
                waiting &= waiting - (words[w] == 0)
                gap = _distance(points, j, queries, i)
                if gap <= squared[i, last]:
                    insert(squared, indices, i, gap, j)
                candidates += 1
            if candidates > _MOST_CANDIDATES * (j + 1000):
                return False
    return True
