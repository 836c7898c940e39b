"""Functions that are linear in their weights: a quadratic plus Gaussians, under a learnt metric."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.compute.expansions import ExpansionArrays, evaluate_blocks, feature_blocks
from kernelrl.compute.neighbors import Neighbors
from kernelrl.compute.placement import k_centres
from kernelrl.compute.simd import LANES32, aligned, packed
from kernelrl.compute.threads import over_rows
from kernelrl.laws.network import Network

__all__ = ["Expansion", "draw", "from_blocks", "metric_from", "products", "to_blocks"]

_MOST_PAIRS, _FEW_OTHERS = 300, 8
_CANDIDATES_PER_CENTRE = 8
_NO_PAIRS = np.zeros((0, 2), int)


def to_blocks(rows: Array) -> Array:
    """Turn (n, d) rows into single-precision blocks (blocks, d * 64), padded with zeros."""
    return packed(rows.astype(np.float32, copy=False), 0.0).reshape(-1, rows.shape[1] * LANES32)


def from_blocks(blocks: Array, count: int) -> Array:
    """Undo `to_blocks`."""
    columns = blocks.shape[1] // LANES32
    return blocks.reshape(-1, columns, LANES32).transpose(0, 2, 1).reshape(-1, columns)[:count]


def draw(rows: Array, count: int, rng: np.random.Generator, chances: Array | None = None) -> Array:
    """Return `count` rows at random, with replacement, in proportion to `chances` if given."""
    if chances is None:
        return rows[rng.integers(len(rows), size=count)]
    totals = np.cumsum(chances, dtype=float)
    return rows[np.searchsorted(totals, rng.random(count) * totals[-1])]


@dataclass(frozen=True, eq=False)
class Expansion:
    """f(x) = features(z) @ weights at z = x - offset.

    The features are 1, z, the products that `pairs` lists, and exp(-|z @ metric - c|² / (2 w²))
    for each of `centres` and `widths`. If `normalised`, those Gaussians are scaled to sum to 1.
    With `layers`, the units of that `Network` come before the Gaussians.
    """

    offset: Floats
    metric: Floats
    pairs: Array
    centres: Floats
    widths: Floats
    normalised: bool
    weights: Array
    layers: tuple[Array, ...] = ()

    @classmethod
    def of(cls, network: Network) -> "Expansion":
        """Return the expansion that is just this network."""
        d = len(network.first) - 1
        gaussians = np.zeros((0, 0)), np.zeros(0), False
        layers = network.first, network.second
        return cls(np.zeros(d), np.zeros((d, 0)), _NO_PAIRS, *gaussians, network.readout, layers)

    @property
    def network(self) -> Network:
        """What `of` was given."""
        return Network(self.layers[0], self.layers[1], self.weights)

    @classmethod
    def over(
        cls,
        points: Array,
        metric: Floats,
        count: int,
        rng: np.random.Generator,
        *,
        overlap: float,
        pairs: Array = _NO_PAIRS,
        normalised: bool = False,
        chances: Array | None = None,
    ) -> "Expansion":
        """Return the zero function, with up to `count` centres among the points.

        Half the centres cover the points evenly, and half follow their density, weighted by
        `chances`. A Gaussian's width is `overlap` times the distance to the centres around it;
        normalised ones share one width.
        """
        drawn = draw(points, _CANDIDATES_PER_CENTRE * count, rng, chances)
        offset = drawn.mean(axis=0, dtype=float)
        candidates = (drawn - offset) @ metric
        even = k_centres(candidates, count // 2)
        dense = k_centres(candidates[::-11].copy(), count // 2)
        chosen = np.unique(np.concatenate([even, len(candidates) - 1 - 11 * dense]))
        centres = candidates[np.resize(chosen, max(2, len(chosen) // 2 * 2))]
        gaps = np.sqrt(Neighbors(centres).query(centres, 5)[0][:, 1:].mean(axis=1))
        typical = np.median(gaps) or 1.0
        local = np.sqrt(np.maximum(gaps, typical / 100) * typical)
        widths = overlap * (np.full(len(gaps), typical) if normalised else local)
        weights = np.zeros((1 + len(metric) + len(pairs) + len(centres), 1))
        return cls(offset, metric, pairs, centres, widths, normalised, weights)

    def __call__(self, points: Array) -> Array:
        """Return the outputs (n, c)."""
        blocks = to_blocks(points)
        out = aligned((len(blocks), self.arrays.weights.shape[1] * LANES32), np.float32)
        over_rows(evaluate_blocks, len(blocks), self.cost, self.arrays, blocks, out)
        return from_blocks(out, len(points))[:, : self.weights.shape[1]]

    def features(self, points: Array) -> Array:
        """Return the features (F, n), with one column for each point."""
        return self._features_and_exponents(points)[:-1]

    def distance(self, points: Array) -> Array:
        """Return half the squared distance, in widths, to the nearest centre."""
        return -self._features_and_exponents(points)[-1]

    def with_weights(self, weights: Array) -> "Expansion":
        return replace(self, weights=weights)

    def shifted(self, change: Floats) -> "Expansion":
        """Add to the weights of the first outputs."""
        weights = self.weights.copy()
        weights[:, : change.shape[1]] += change
        return self.with_weights(weights)

    def gradients(self, points: Array, step: float = 0.02) -> Array:
        """Return the outputs' gradients (n, c, d), by central differences."""
        n, d = points.shape
        increments = step * np.stack([np.eye(d), -np.eye(d)])
        values = self((points[:, None, None] + increments).reshape(-1, d)).reshape(n, 2, d, -1)
        return (values[:, 0] - values[:, 1]).transpose(0, 2, 1) / (2 * step)

    def penalties(self, linear: float, quadratic: float = 1.0) -> Floats:
        """Return each weight's ridge penalty, which is 1 for a Gaussian or a unit."""
        counts = 1 + len(self.metric), len(self.pairs)
        return np.repeat([linear, quadratic, 1.0], [*counts, len(self.weights) - sum(counts)])

    @property
    def cost(self) -> float:
        """Roughly the nanoseconds that one block takes."""
        each = 5.0 + 0.6 * (self.metric.shape[1] + self.weights.shape[1])
        return len(self.weights) * each + 0.6 * sum(layer.size for layer in self.layers)

    @cached_property
    def arrays(self) -> ExpansionArrays:
        """The form that `compute.expansions` takes."""
        affine = np.vstack([self.offset, self.metric.T])
        ones = np.ones(len(self.centres))
        terms = np.column_stack([self.centres, -ones / 2, -(self.centres**2).sum(axis=1) / 2])
        weights = np.zeros((len(self.weights), -(-self.weights.shape[1] // 4) * 4), np.float32)
        weights[:, : self.weights.shape[1]] = self.weights
        centres = (terms / self.widths[:, None] ** 2).astype(np.float32, order="C")
        affine = affine.astype(np.float32, order="C")
        layers = (w.astype(np.float32, order="C") for w in self.layers or [weights[:0, :0]] * 2)
        return ExpansionArrays(affine, self.pairs, centres, self.normalised, weights, *layers)

    def _features_and_exponents(self, points: Array) -> Array:
        blocks = to_blocks(points)
        out = np.empty((len(self.weights) + 1, len(blocks) * LANES32), np.float32)
        over_rows(feature_blocks, len(blocks), self.cost, self.arrays, blocks, out)
        return out[:, : len(points)]


def metric_from(gradients: Array, floor: float, power: float) -> Floats:
    """Return a metric that stretches the directions in which these gradients (..., d) are large.

    It is a power of their mean outer product (Radhakrishnan et al. 2024), with no direction
    shorter than `floor` times the longest.
    """
    rows = gradients.reshape(-1, gradients.shape[-1]).astype(float)
    values, vectors = np.linalg.eigh(rows.T @ rows)
    if not values[-1] > 0:
        return np.eye(len(values))
    lengths = np.maximum((np.maximum(values, 0) / values[-1]) ** power, floor)
    return (vectors * lengths) @ vectors.T


def products(quadratic: int, dimensions: int) -> Array:
    """Return the first coordinates' products with all, or as many as are affordable."""
    if quadratic and dimensions - quadratic <= _FEW_OTHERS:  # such as a price on an action's square
        quadratic = dimensions if dimensions * (dimensions + 1) <= 2 * _MOST_PAIRS else quadratic
    for pattern in np.tri(dimensions, quadratic), np.tri(quadratic), np.eye(quadratic):
        if pattern.sum() <= _MOST_PAIRS:
            break
    return np.ascontiguousarray(np.argwhere(pattern))
