"""Place representative points: by k-means or k-centres, at random, evenly, or by growing a set."""

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.compute.jit import compiled
from kernelrl.compute.neighbors import Neighbors
from kernelrl.compute.simd import LANES, at_most, lesser, load, lowest_bit, packed, smallest, store
from kernelrl.compute.sums import block_distances

__all__ = ["even_points", "far_from_all", "k_centres", "k_means", "mixed_centres", "one_per_cell"]
__all__ += ["random_distinct"]

_ROUNDS = 12
_SAMPLES_PER_MEAN = 100  # more than these barely move a mean


def random_distinct(points: Floats, count: int, rng: np.random.Generator) -> Array:
    """Return the positions of up to `count` different points, drawn at random."""
    order = rng.permutation(len(points))
    for drawn in (order[: 2 * count], order):
        firsts = np.sort(np.unique(points[drawn], axis=0, return_index=True)[1])
        if len(firsts) >= count:
            break
    return drawn[firsts[:count]]


def k_centres(points: Floats, count: int, first: int = 0) -> Array:
    """Return the positions of up to `count` points, each the furthest from those before it.

    The largest distance to a centre is then within twice the least possible (Gonzalez 1985).
    """
    blocks = packed(points, 0.0)
    gaps = np.zeros(len(blocks) * LANES)
    gaps[: len(points)] = np.inf
    return _traverse(points, blocks, gaps, count, first)


def mixed_centres(points: Array, count: int, even: int, rng: np.random.Generator) -> Array:
    """Return `count` positions: up to `even` cover the points, and the rest follow their density.

    The rest are drawn with replacement.
    """
    covering = k_centres(points.astype(float), even)
    return np.concatenate([covering, rng.integers(len(points), size=count - len(covering))])


def k_means(points: Floats, count: int, rng: np.random.Generator) -> Floats:
    """Return up to `count` different means, by Lloyd's algorithm from a random draw."""
    if len(points) > _SAMPLES_PER_MEAN * count:
        points = points[rng.choice(len(points), _SAMPLES_PER_MEAN * count, replace=False)]
    means = points[random_distinct(points, count, rng)]
    for _ in range(_ROUNDS):
        labels = Neighbors(means).query(points, 1)[1][:, 0]
        sizes = np.bincount(labels, minlength=len(means))[:, None]
        sums = np.column_stack([np.bincount(labels, column, len(means)) for column in points.T])
        means = np.where(sizes > 0, sums / np.maximum(sizes, 1), means)
    return means


def far_from_all(points: Floats, centres: Floats, distance: float, most: int) -> Array:
    """Return the points that, taken in order, are beyond `distance` from every centre so far."""
    waiting = np.flatnonzero(Neighbors(centres).query(points, 1)[0][:, 0] > distance**2)
    taken: list[int] = []
    while len(waiting) and len(taken) < most:
        batch, waiting = waiting[:256], waiting[256:]
        known = len(taken)
        while len(batch) and len(taken) < most:
            taken.append(batch[0])
            batch = batch[((points[batch] - points[batch[0]]) ** 2).sum(axis=1) > distance**2]
        gaps = Neighbors(points[taken[known:]]).query(points[waiting], 1)[0][:, 0]
        waiting = waiting[gaps > distance**2]
    return np.array(taken, dtype=int)


def even_points(count: int, d: int, rng: np.random.Generator) -> Floats:
    """Return a shifted Kronecker sequence in the unit cube, which leaves no large holes."""
    root = 2.0
    for _ in range(50):
        root = (1 + root) ** (1 / (d + 1))
    return (rng.random(d) + np.outer(np.arange(count), root ** -np.arange(1.0, d + 1))) % 1


def one_per_cell(points: Floats, order: Array, most: int) -> Array:
    """Keep the first in `order` from each cell, of the finest grid that keeps at most `most`."""
    shifted, cell = points - points.min(axis=0, initial=0.0), 2e-3
    mix = np.random.default_rng(0).integers(2**62, size=points.shape[1])
    while True:
        cells = (shifted[order] / cell).astype(np.int64) @ mix
        order = order[np.sort(np.unique(cells, return_index=True)[1])]
        if len(order) <= most:
            return order
        cell *= max(1.1, (len(order) / most) ** (1 / points.shape[1]))


@compiled
def _traverse(points: Floats, blocks: Floats, gaps: Floats, count: int, first: int) -> Array:
    chosen = np.empty(count, np.int64)
    for size in range(count):
        chosen[size], widest = first, 0.0
        for block in range(len(blocks)):
            squared = block_distances(points, chosen[size], blocks, block)
            squared = lesser(squared, load(gaps, block * LANES))
            store(gaps, block * LANES, squared)
            if at_most(squared, widest) != (1 << LANES) - 1:
                widest = -smallest(0.0 - squared)
                first = block * LANES + lowest_bit(at_most(widest, squared))
        if widest == 0.0:
            return chosen[: size + 1]
    return chosen
