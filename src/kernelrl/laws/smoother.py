"""The one function that policies are made of: a kernel-weighted average plus a polynomial."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from kernelrl import kernels
from kernelrl.checks import Array, Floats
from kernelrl.compute.averages import dense_averages, nearest_averages, project
from kernelrl.compute.jit import compiled
from kernelrl.compute.neighbors import Neighbors
from kernelrl.compute.simd import packed
from kernelrl.compute.sums import FAR, kernel_matrix, normalised_weights
from kernelrl.compute.threads import over_rows
from kernelrl.errors import InputError
from kernelrl.laws.network import Network

__all__ = ["Projection", "Smoother"]


@dataclass(frozen=True, eq=False)
class Projection:
    """The map from a state (d,) to the point (x - offset) @ matrix.

    x is the state, except that a dimension with a period holds its angle's cosine, and the sines
    follow the d original entries.
    """

    periods: Floats
    offset: Floats
    matrix: Floats

    def __post_init__(self) -> None:
        inputs = len(self.periods) + np.count_nonzero(self.periods)
        shapes = self.periods.ndim, self.offset.shape, self.matrix.shape[:-1]
        if shapes != (1, (inputs,), (inputs,)) or not self.matrix.size:
            raise InputError("The arrays of a projection do not fit together.")

    @classmethod
    def of(cls, kernel: kernels.Kernel, dimensions: int) -> "Projection":
        """Return the projection under which the kernel has width 1."""
        widths, periods = kernel.scales(dimensions)
        scales = np.where(periods > 0, periods / (2 * np.pi), 1.0) / widths
        diagonal = np.concatenate([scales, scales[periods > 0]])
        return cls(periods, np.zeros(len(diagonal)), np.diag(diagonal))

    @classmethod
    def plain(cls, periods: Floats) -> "Projection":
        """Return the projection whose point is x itself."""
        inputs = len(periods) + int(np.count_nonzero(periods))
        return cls(periods, np.zeros(inputs), np.eye(inputs))

    @classmethod
    def standard(cls, periods: Floats, states: Floats) -> "Projection":
        """Return the projection under which each column of these states has variance 1."""
        points = cls.plain(periods)(states)
        spread = np.where(np.ptp(points, axis=0) > 0, points.std(axis=0), 1.0)
        return cls(periods, points.mean(axis=0), np.diag(1 / spread))

    def __call__(self, states: Floats) -> Floats:
        return project(states, self.periods, self.offset, self.matrix)

    def then(self, matrix: Floats) -> "Projection":
        """Return this projection followed by a linear map."""
        return Projection(self.periods, self.offset, self.matrix @ matrix)


@dataclass(frozen=True, eq=False)
class Smoother:
    """f(s) = p @ linear + q @ quadratic + Σ_j w_j table[j], at the point p = projection(s).

    q holds the products p[i] p[j] for j ≤ i, in the order of `np.tril_indices`.
    The weights w_j are the kernel's values at |p - centres[j]|, scaled to sum to 1: over all
    centres, or over the nearest `neighbors` of them. A `network` of p may be added.
    """

    kernel: type[kernels.Kernel]
    projection: Projection
    centres: Floats
    table: Floats
    linear: Floats | None = None
    neighbors: int | None = None
    quadratic: Floats | None = None
    network: Network | None = None

    def __post_init__(self) -> None:
        (m, outputs), width = self.table.shape, self.projection.matrix.shape[1]
        terms = (self.linear, width), (self.quadratic, width * (width + 1) // 2)
        terms_fit = all(term is None or term.shape == (rows, outputs) for term, rows in terms)
        if self.network:
            terms_fit &= (len(self.network.first) - 1, self.network.readout.shape[1]) == (
                width,
                outputs,
            )
        count_fits = self.neighbors is None or 0 < self.neighbors <= m
        if not (m and self.centres.shape == (m, width) and terms_fit and count_fits):
            raise InputError("The arrays of a smoother do not fit together.")

    @classmethod
    def of(
        cls, kernel: kernels.Kernel, states: Floats, table: Floats, neighbors: int | None = None
    ) -> "Smoother":
        """Return the kernel's average of a table with one row for each of `states`."""
        projection = Projection.of(kernel, states.shape[1])
        count = neighbors and min(neighbors, len(states))
        table = np.ascontiguousarray(table)
        return cls(type(kernel), projection, projection(states), table, None, count)

    @classmethod
    def of_network(cls, projection: Projection, network: Network) -> "Smoother":
        """Return the function that is just a network of the point."""
        d, k = projection.matrix.shape[1], network.readout.shape[1]
        nothing = np.zeros((1, d)), np.zeros((1, k)), np.zeros((d, k))
        return cls(kernels.Gaussian, projection, *nothing, network=network)

    def __call__(self, states: Floats) -> Floats:
        points = self.projection(states)
        if self.linear is None:
            out = np.zeros((len(points), self.table.shape[1]))
        else:
            out = points.dot(self.linear)
        if self.quadratic is not None:
            _add_quadratic(points, self.quadratic, out)
        if self.network:
            out += self.network(points)
        loop, cost, arguments = self._prepared
        over_rows(loop, len(points), cost, points, *arguments, out)
        return out

    def weights(self, states: Floats) -> tuple[Floats, Array]:
        """Return the weights (n, k) and the centres (n, k) that they belong to."""
        points = self.projection(states)
        if self.neighbors is None:
            weights = kernel_matrix(self.kernel.formula, points, self.centres, normalise=True)
            return weights, np.broadcast_to(np.arange(len(self.centres)), weights.shape)
        squared, indices = self._index.query(points, self.neighbors)
        return normalised_weights(self.kernel.formula, squared), indices

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in self.__dataclass_fields__}

    @cached_property
    def _index(self) -> Neighbors:
        return Neighbors(self.centres)

    @cached_property
    def _prepared(self) -> tuple[Callable[..., None], float, tuple[Any, ...]]:
        if self.neighbors is None:
            cost = 0.05 * (self.centres.size + self.table.size) + 0.3 * len(self.table)
            arrays = packed(self.centres, FAR), packed(self.table, 0.0)
            return dense_averages(self.kernel.formula), cost, arrays
        arguments = self._index.tree, self.neighbors, self.table
        return nearest_averages(self.kernel.formula), 100.0 * self.neighbors, arguments


@compiled
def _add_quadratic(points: Floats, weights: Floats, out: Floats) -> None:
    for n in range(len(points)):
        for output in range(out.shape[1]):
            total, pair = 0.0, 0
            for i in range(points.shape[1]):
                for j in range(i + 1):
                    total += points[n, i] * points[n, j] * weights[pair, output]
                    pair += 1
            out[n, output] += total
