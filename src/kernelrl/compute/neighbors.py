"""Exact nearest-neighbour search on vector instructions.

Median splits put the points into leaves of one pack each, and the leaves into groups of one pack
of leaves. One pass of vector arithmetic gives the distances to all of a leaf's points, or to all
of a group's boxes. Among equally near points the lower index wins, so a result does not depend on
the order of the search.
"""

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.compute.jit import compiled, scalar
from kernelrl.compute.leaves import group_boxes, split_into_leaves
from kernelrl.compute.simd import (
    LANES,
    at_most,
    count_bits,
    greater,
    lesser,
    load,
    lowest_bit,
    packed,
    smallest,
    splat,
    store,
)
from kernelrl.compute.sums import FAR, block_distances
from kernelrl.compute.threads import over_rows

__all__ = ["Neighbors", "insert", "search"]

Tree = tuple[Floats, Array, Floats, Floats]
_NONE = np.iinfo(np.int64).max
_BEYOND = 1e290  # a squared distance past every real point, and short of the padding


class Neighbors:
    """An index over points (m, d), whose coordinates are at most 1e100 in size."""

    def __init__(self, points: Floats) -> None:
        self.size, self.dimensions = points.shape
        order, leaves, boxes = split_into_leaves(points)
        self.tree: Tree = leaves, order, packed(boxes, FAR), packed(group_boxes(boxes), FAR)

    def query(self, queries: Floats, k: int) -> tuple[Floats, Array]:
        """Return the squared distances and the indices (n, min(k, m)) of the nearest, in order."""
        shape = len(queries), min(k, self.size)
        squared, indices = np.empty(shape), np.empty(shape, np.int64)
        cost = 3.0 * (self.dimensions + k) * self.size**0.3
        over_rows(search, len(queries), cost, self.tree, queries, squared, indices)
        return squared, indices


@scalar
def _box_distances(queries: Floats, i: int, boxes: Floats, block: int) -> Floats:
    d = queries.shape[1]
    squared = splat(0.0)
    for k in range(d):
        low = load(boxes, (2 * block * d + k) * LANES)
        high = load(boxes, ((2 * block + 1) * d + k) * LANES)
        gap = lesser(greater(low, queries[i, k]), high) - queries[i, k]
        squared += gap * gap
    return squared * (1 - 1e-14)  # so that rounding never puts a box behind a point inside it


@scalar
def insert(squared: Floats, indices: Array, row: int, distance: float, index: int) -> None:
    """Put a point into a row that is sorted by (distance, index), if it belongs there."""
    for j in range(squared.shape[1]):
        held, held_index = squared[row, j], indices[row, j]
        swap = (distance < held) | ((distance == held) & (index < held_index))
        squared[row, j], distance = min(held, distance), max(held, distance)
        change = (index ^ held_index) * swap  # a branch here would often be mispredicted
        indices[row, j], index = held_index ^ change, index ^ change


@scalar
def _take_nearest(distances: Floats, first: int, packs: int, bound: float) -> int:
    """Strike out the least of these packs of distances and return its place, or -1 past `bound`."""
    least = load(distances, first * LANES)
    for block in range(first + 1, first + packs):
        least = lesser(load(distances, block * LANES), least)
    nearest = smallest(least)
    if nearest <= bound:
        for block in range(first, first + packs):
            bits = at_most(load(distances, block * LANES), nearest)
            if bits:
                distances[block * LANES + lowest_bit(bits)] = np.inf
                return (block - first) * LANES + lowest_bit(bits)
    return -1


@compiled
def search(
    start: int, stop: int, tree: Tree, queries: Floats, squared: Floats, indices: Array
) -> None:
    """Fill these rows of `squared` and `indices`. Other compiled loops may call this."""
    leaves, order, leaf_boxes, groups = tree
    last = squared.shape[1] - 1
    work = np.empty((2 + len(groups)) * LANES)  # distances to points, leaves, then groups
    ranked = np.empty(LANES, np.uint64)
    for i in range(start, stop):
        for j in range(last + 1):
            squared[i, j], indices[i, j] = _BEYOND, _NONE
        for block in range(len(groups)):
            store(work, (2 + block) * LANES, _box_distances(queries, i, groups, block))
        for _ in range(len(groups) * LANES):
            group = _take_nearest(work, 2, len(groups), squared[i, last])
            if group < 0:
                break
            boxes = _box_distances(queries, i, leaf_boxes, group)
            waiting = at_most(boxes, squared[i, last])
            place = lowest_bit(at_most(boxes, smallest(boxes)))
            while waiting:
                leaf = group * LANES + place
                distances = block_distances(queries, i, leaves, leaf)
                bits = at_most(distances, squared[i, last])
                if bits:
                    store(work, 0, distances)
                    if indices[i, 0] == _NONE:  # the first leaf: sort it without branches
                        for j in range(LANES):
                            ties_from_j = at_most(work[j], distances) & (-1 << j)
                            ranked[count_bits(at_most(distances, work[j]) & ~ties_from_j)] = j
                        for j in range(min(last + 1, count_bits(bits))):
                            squared[i, j] = work[ranked[j]]
                            indices[i, j] = order[leaf * LANES + ranked[j]]
                        bits = 0
                    while bits:
                        j = lowest_bit(bits)
                        insert(squared, indices, i, work[j], order[leaf * LANES + j])
                        bits &= (bits - 1) & at_most(distances, squared[i, last])
                    waiting &= at_most(boxes, squared[i, last])
                waiting &= ~(1 << place)
                place = lowest_bit(waiting | 1 << LANES)
