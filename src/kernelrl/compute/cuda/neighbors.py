"""Exact nearest-neighbour search on the GPU, with the CPU's results, ties included.

Each thread holds one query and its nearest points so far. Many queries walk the CPU's leaves and
groups, after being sorted by a point close to them, so that the threads of a warp want the same
leaves. Few queries do not pay for an index, and share out a scan of all the points.
"""

from typing import Any

import numpy as np

from kernelrl.checks import Floats
from kernelrl.compute.cuda.runtime import (
    BUSY,
    OnDevice,
    cuda,
    device_function,
    distance,
    full,
    kernel,
    kernels,
    launch,
    upload,
)
from kernelrl.compute.jit import Loop
from kernelrl.compute.leaves import group_boxes, split_into_leaves
from kernelrl.compute.simd import LANES

__all__ = ["scan", "search"]

_NONE = np.iinfo(np.int32).max
_MOST_SLICES = 256


def search(points: Floats, queries: OnDevice, k: int) -> tuple[OnDevice, OnDevice, OnDevice]:
    """Return squared distances, indices, and an order of the queries that keeps near ones close."""
    (m, d), n, k = points.shape, len(queries), min(k, len(points))
    labels, _, boxes = split_into_leaves(points)
    arrays = points[labels], _centred(boxes), _centred(group_boxes(boxes)), labels.astype(np.int32)
    *tree, labels = (upload(array) for array in arrays)
    homes, ranks, order = (cuda.device_array(n, np.int32) for _ in range(3))
    squared, indices = cuda.device_array((n, k)), cuda.device_array((n, k), np.int32)
    counts = full((m + 1,), 0, np.int32)
    launch(_find_homes(d), n, *tree, queries, homes, ranks, counts)
    launch(_reserve, m, counts)
    launch(_place, n, homes, ranks, counts, order)
    launch(_walk(d, k), n, *tree, labels, queries, homes, order, squared, indices)
    return squared, indices, order


def scan(points: OnDevice, queries: OnDevice, k: int) -> tuple[OnDevice, OnDevice]:
    """Return squared distances and indices, from all the pairs."""
    (m, d), n, k = points.shape, len(queries), min(k, len(points))
    slices = max(1, min(BUSY // n, m // k**2, _MOST_SLICES))
    found = cuda.device_array((slices * n, k)), cuda.device_array((slices * n, k), np.int32)
    squared, indices = cuda.device_array((n, k)), cuda.device_array((n, k), np.int32)
    launch(_scan_slices(d, k), (n, slices), points, queries, *found)
    launch(_join_slices(k), n, *found, squared, indices)
    return squared, indices


def _centred(boxes: Floats) -> Floats:
    """Turn (low, high) into (middle, half width), widened to cover the rounding."""
    low, high = np.hsplit(boxes, 2)
    return np.hstack([(low + high) / 2, (high - low) / 2 + 1e-15 * (abs(low) + abs(high))])


@device_function
def _box_distance(point: Any, boxes: OnDevice, j: int, d: int) -> float:
    squared = 0.0
    for k in range(d):
        outside = abs(point[k] - boxes[j, k]) - boxes[j, d + k]
        twice = outside + abs(outside)  # cheaper than a maximum in float64
        squared = cuda.fma(twice, twice, squared)
    return squared * (0.25 - 1e-14)


@device_function
def _nearest_box(point: Any, boxes: OnDevice, start: int, stop: int, d: int) -> int:
    least, nearest = np.inf, start
    for j in range(start, min(stop, len(boxes))):
        squared = _box_distance(point, boxes, np.uint64(j), d)
        if squared < least:
            least, nearest = squared, j
    return nearest


@device_function
def _clear(best: Any, labels: Any, k: int) -> None:
    for j in range(k):
        best[j], labels[j] = np.inf, _NONE


@device_function
def _insert(best: Any, labels: Any, k: int, squared: float, label: int) -> None:
    """Put a point into a list that is sorted by (distance, label), if it belongs there."""
    for j in range(k):
        held, held_label = best[j], labels[j]
        swap = (squared < held) | ((squared == held) & (label < held_label))
        best[j], squared = cuda.selp(swap, squared, held), cuda.selp(swap, held, squared)
        labels[j], label = cuda.selp(swap, label, held_label), cuda.selp(swap, held_label, label)


@kernels
def _find_homes(d: int) -> Loop:
    def loop(
        points: OnDevice,
        leaves: OnDevice,
        groups: OnDevice,
        queries: OnDevice,
        homes: OnDevice,
        ranks: OnDevice,
        counts: OnDevice,
    ) -> None:
        i = cuda.grid(1)
        if i >= len(queries):
            return
        query = cuda.local.array(d, np.float64)
        for j in range(d):
            query[j] = queries[i, j]
        group = _nearest_box(query, groups, 0, len(groups), d)
        leaf = _nearest_box(query, leaves, group * LANES, (group + 1) * LANES, d)
        least, home = np.inf, leaf * LANES
        for j in range(leaf * LANES, min((leaf + 1) * LANES, len(points))):
            squared = distance(query, points, np.uint64(j), d)
            if squared < least:
                least, home = squared, j
        homes[i], ranks[i] = home, cuda.atomic.add(counts, home, 1)

    return loop


@kernel
def _reserve(counts: OnDevice) -> None:
    """Replace each count by the start of a range that long. The last entry is the running total."""
    i, last = cuda.grid(1), len(counts) - 1
    if i < last:
        counts[i] = cuda.atomic.add(counts, last, counts[i])


@kernel
def _place(homes: OnDevice, ranks: OnDevice, starts: OnDevice, order: OnDevice) -> None:
    i = cuda.grid(1)
    if i < len(homes):
        order[starts[homes[i]] + ranks[i]] = i


@kernels
def _walk(d: int, k: int) -> Loop:
    def loop(
        points: OnDevice,
        leaves: OnDevice,
        groups: OnDevice,
        labels: OnDevice,
        queries: OnDevice,
        homes: OnDevice,
        order: OnDevice,
        squared: OnDevice,
        indices: OnDevice,
    ) -> None:
        if cuda.grid(1) >= len(queries):
            return
        i = order[cuda.grid(1)]
        query = cuda.local.array(d, np.float64)
        best, found = cuda.local.array(k, np.float64), cuda.local.array(k, np.int32)
        for j in range(d):
            query[j] = queries[i, j]
        _clear(best, found, k)
        home = homes[i] // LANES
        # Leaves with close numbers are close in space, so counting by exclusive or works outwards.
        for turn in range(2 * len(groups)):
            group = np.uint64(turn ^ (home // LANES))
            if group >= len(groups) or _box_distance(query, groups, group, d) > best[k - 1]:
                continue
            for place in range(LANES):
                leaf = np.int64(group) * LANES + (place ^ (home % LANES))
                if leaf >= len(leaves) or _box_distance(query, leaves, leaf, d) > best[k - 1]:
                    continue
                for j in range(leaf * LANES, min((leaf + 1) * LANES, len(points))):
                    gap = distance(query, points, np.uint64(j), d)
                    if gap <= best[k - 1]:
                        _insert(best, found, k, gap, labels[np.uint64(j)])
        for j in range(k):
            squared[i, j], indices[i, j] = best[j], found[j]

    return loop


@kernels
def _scan_slices(d: int, k: int) -> Loop:
    def loop(points: OnDevice, queries: OnDevice, squared: OnDevice, indices: OnDevice) -> None:
        i, part, m = cuda.grid(1), cuda.blockIdx.y, len(points)
        if i >= len(queries):
            return
        query = cuda.local.array(d, np.float64)
        best, found = cuda.local.array(k, np.float64), cuda.local.array(k, np.int32)
        for j in range(d):
            query[j] = queries[i, j]
        _clear(best, found, k)
        for j in range(m * part // cuda.gridDim.y, m * (part + 1) // cuda.gridDim.y):
            gap = distance(query, points, np.uint64(j), d)
            if gap < best[k - 1]:
                _insert(best, found, k, gap, np.int32(j))
        row = part * len(queries) + i
        for j in range(k):
            squared[row, j], indices[row, j] = best[j], found[j]

    return loop


@kernels
def _join_slices(k: int) -> Loop:
    def loop(gaps: OnDevice, labels: OnDevice, squared: OnDevice, indices: OnDevice) -> None:
        i = cuda.grid(1)
        if i >= len(squared):
            return
        best, found = cuda.local.array(k, np.float64), cuda.local.array(k, np.int32)
        _clear(best, found, k)
        for row in range(i, len(gaps), len(squared)):
            for j in range(k):
                if gaps[row, j] < best[k - 1]:
                    _insert(best, found, k, gaps[row, j], labels[row, j])
        for j in range(k):
            squared[i, j], indices[i, j] = best[j], found[j]

    return loop
