"""Sort points into the leaves of the neighbour index, by median splits of the widest dimension."""

from typing import Any

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.compute.jit import compiled, scalar
from kernelrl.compute.simd import LANES, aligned, at_most, count_bits, load, smallest
from kernelrl.compute.sums import FAR
from kernelrl.compute.threads import over_rows, parallel_map

__all__ = ["group_boxes", "split_into_leaves"]

_PARALLEL_SPAN = 16_384  # larger spans are split once and their halves shared among the threads


def split_into_leaves(points: Floats) -> tuple[Array, Floats, Floats]:
    """Return the points' order, their `packed` leaves, and each leaf's box (low, then high).

    Each leaf's points are close together and in the order of their indices. Each run of LANES
    leaves is close together too.
    """
    n, d = points.shape
    order, keys = np.arange(n), np.empty(n)
    spans = [(0, n)]
    while spans[0][1] > _PARALLEL_SPAN and len(spans) < 8:
        middles = parallel_map(lambda span: _halve(*span, points, order, keys), spans)
        pairs = zip(spans, middles, strict=True)
        spans = [half for (a, c), b in pairs for half in ((a, b), (b, c))]
    parallel_map(lambda span: _split(*span, points, order, keys), spans)
    count = -(-n // LANES)
    leaves, boxes = aligned((count, d, LANES)), np.empty((count, 2 * d))
    over_rows(_fill_leaves, count, 100.0 * d, points, order, leaves, boxes)
    return order, leaves, boxes


def group_boxes(boxes: Floats) -> Floats:
    """Return the box around each run of LANES boxes."""
    starts, (low, high) = np.arange(0, len(boxes), LANES), np.hsplit(boxes, 2)
    return np.hstack([np.minimum.reduceat(low, starts), np.maximum.reduceat(high, starts)])


@scalar
def _select(start: Any, stop: Any, middle: int, keys: Floats, order: Array) -> None:
    """Quickselect without branches: no key before `middle` ends up above one from there on."""
    while start < middle < stop:
        step = (stop - start) // 4
        a, b, c = keys[start + step], keys[start + 2 * step], keys[start + 3 * step]
        pivot = max(min(a, b), min(max(a, b), c))
        for ties in (False, True):
            low = np.uint64(start)
            for j in range(np.uint64(start), np.uint64(stop)):
                key, index = keys[j], order[j]
                keys[j], order[j] = keys[low], order[low]
                keys[low], order[low] = key, index
                low += np.uint64((key < pivot) | (ties & (key == pivot)))
            if low > start:
                break
        if middle >= low:
            start = np.int64(low)
        else:
            stop = start if ties else np.int64(low)


@compiled
def _halve(start: int, stop: int, points: Floats, order: Array, keys: Floats) -> int:
    unit = LANES * LANES if stop - start > LANES * LANES else LANES
    middle = start + (stop - start + unit - 1) // unit // 2 * unit
    widest, width = 0, -1.0
    for k in range(points.shape[1]):
        low, high = np.inf, -np.inf
        for j in range(start, stop, 1 + (stop - start) // (24 if len(points) > 50_000 else 200)):
            low, high = min(low, points[order[j], k]), max(high, points[order[j], k])
        if high - low > width:
            widest, width = k, high - low
    for j in range(start, stop):
        keys[j] = points[order[j], widest]
    _select(start, stop, middle, keys, order)
    return middle


@compiled
def _split(start: int, stop: int, points: Floats, order: Array, keys: Floats) -> None:
    stops, depth = np.empty(64, np.int64), 0
    stops[0] = stop
    while depth >= 0:
        if stops[depth] - start > LANES:
            stops[depth + 1] = _halve(start, stops[depth], points, order, keys)
            depth += 1
        else:
            start, depth = stops[depth], depth - 1


@compiled
def _fill_leaves(
    start: int, stop: int, points: Floats, order: Array, leaves: Floats, boxes: Floats
) -> None:
    d = points.shape[1]
    members = np.empty(LANES)
    for leaf in range(start, stop):
        first, count = leaf * LANES, min(LANES, len(order) - leaf * LANES)
        for j in range(LANES):
            members[j] = order[first + j] if j < count else np.inf
        for j in range(count):
            order[first + count_bits(at_most(load(members, 0), members[j])) - 1] = members[j]
        for j in range(LANES):
            row = order[first + min(j, count - 1)]
            for k in range(d):
                leaves[leaf, k, j] = points[row, k]
        for k in range(d):
            column = load(leaves, (leaf * d + k) * LANES)
            boxes[leaf, k], boxes[leaf, d + k] = smallest(column), -smallest(0.0 - column)
            for j in range(count, LANES):
                leaves[leaf, k, j] = FAR
