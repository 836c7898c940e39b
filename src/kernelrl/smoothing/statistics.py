"""KBSF's sufficient statistics for one action. They merge, so chunks may be of any size.

With representatives c_i, samples (s_t, r_t, s'_t), k_it = k(c_i, s_t) and D[t, j] the normalised
weight of c_j at s'_t (0 for a terminated sample), the small MDP is

    rbar_i = Σ_t k_it r_t / Σ_t k_it,        Pbar_ij = Σ_t k_it D[t, j] / Σ_t k_it.

The three forms differ in which t enter row i: all of them; those that count c_i among their mu
nearest representatives (additive); or the mu nearest to c_i (the paper's sparse form).
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from kernelrl.checks import Array, Floats
from kernelrl.compute.flows import sparse_flows
from kernelrl.compute.neighbors import Neighbors
from kernelrl.compute.sums import kernel_matrix, normalised_weights, shifted_matrix
from kernelrl.data.transitions import Transitions
from kernelrl.kernels import Kernel

__all__ = ["Basis", "Nearest", "Sums"]

_DENSE_CHUNK_ENTRIES = 2**21
_ADDITIVE_CHUNK = 2**16
_NEAREST_CHUNK = 2**20
_EMPTY = 1e290  # the squared distance of a place that holds no sample yet


@dataclass(frozen=True, eq=False)
class Basis:
    """The representatives, the two kernels, and which form of the statistics to keep."""

    representatives: Floats
    kernel: Kernel
    representative_kernel: Kernel
    neighbors: tuple[int, int] | None = None
    additive: bool = False

    def __len__(self) -> int:
        return len(self.representatives)

    def summarise(self, data: Transitions, rows: Array, known: Any = None) -> Any:
        """Return the statistics of these rows, which share an action, merged into `known`."""
        summary: Callable[[Transitions, Array], Any]
        if self.neighbors is None:
            summary, size = self._dense, max(256, _DENSE_CHUNK_ENTRIES // len(self))
        elif self.additive:
            summary, size = self._additive, _ADDITIVE_CHUNK
        else:
            summary, size = self._nearest, _NEAREST_CHUNK
        for start in range(0, len(rows), size):
            part = summary(data, rows[start : start + size])
            known = part if known is None else known.merge(part)
        return known

    def destinations(self, next_states: Floats, terminated: Array) -> tuple[Floats, Array]:
        """Return the sparse rows of D, as weights and representatives (n, mu_bar)."""
        assert self.neighbors is not None
        points = self.representative_kernel.embed(next_states)
        squared, indices = self._end_index.query(points, self.neighbors[1])
        weights = normalised_weights(type(self.representative_kernel).formula, squared)
        weights[terminated] = 0.0
        return weights, indices

    @cached_property
    def centres(self) -> Floats:
        """The representatives as `kernel` sees them."""
        return self.kernel.embed(self.representatives)

    @cached_property
    def _start_index(self) -> Neighbors:
        return Neighbors(self.centres)

    @cached_property
    def _end_index(self) -> Neighbors:
        return Neighbors(self.representative_kernel.embed(self.representatives))

    def _starts(self, data: Transitions, rows: Array) -> Floats:
        return self.kernel.embed(data.states.take(rows, axis=0))

    def _dense(self, data: Transitions, rows: Array) -> "Sums":
        formula, end_kernel = type(self.kernel).formula, self.representative_kernel
        shift, weights = shifted_matrix(formula, self.centres, self._starts(data, rows))
        ends = end_kernel.embed(data.next_states[rows]), end_kernel.embed(self.representatives)
        shares = kernel_matrix(type(end_kernel).formula, *ends, normalise=True)
        shares[data.terminated[rows]] = 0.0
        return Sums(shift, weights.sum(axis=1), weights @ data.rewards[rows], weights @ shares)

    def _additive(self, data: Transitions, rows: Array) -> "Sums":
        assert self.neighbors is not None
        sources = self._start_index.query(self._starts(data, rows), self.neighbors[0])
        targets = self.destinations(data.next_states.take(rows, axis=0), data.terminated[rows])
        formula = type(self.kernel).formula
        sums, flows = sparse_flows(formula, sources, data.rewards[rows], targets, len(self))
        flow = sparse.csr_array(flows, shape=(len(self), len(self)))
        flow.eliminate_zeros()
        return Sums(sums[0], sums[1], sums[2], flow)

    def _nearest(self, data: Transitions, rows: Array) -> "Nearest":
        assert self.neighbors is not None
        mu = self.neighbors[0]
        squared, indices = Neighbors(self._starts(data, rows)).query(self.centres, mu)
        missing = (0, 0), (0, mu - squared.shape[1])
        kept = rows[np.pad(indices, missing)]
        squared = np.pad(squared, missing, constant_values=_EMPTY)
        return Nearest(squared, data.rewards[kept], data.next_states[kept], data.terminated[kept])


@dataclass(frozen=True, eq=False)
class Sums:
    """Σ k, Σ k r and Σ k D for each representative, all divided by exp(shift).

    The shift is the exponent of the row's nearest sample, so no row underflows; it is -inf in a
    row without samples. `flow` is an array in the dense form, and sparse in the additive one.
    """

    shift: Floats
    mass: Floats
    reward: Floats
    flow: Any

    def merge(self, other: "Sums") -> "Sums":
        shift = np.maximum(self.shift, other.shift)
        mine, theirs = self._at(shift), other._at(shift)
        return Sums(shift, *(a + b for a, b in zip(mine, theirs, strict=True)))

    def grown(self, size: int) -> "Sums":
        """Return these sums with zeros for new representatives."""
        extra = 0, size - len(self.shift)
        if sparse.issparse(self.flow):
            flow = self.flow.copy()
            flow.resize((size, size))
        else:
            flow = np.pad(self.flow, extra)
        shift = np.pad(self.shift, extra, constant_values=-np.inf)
        return Sums(shift, np.pad(self.mass, extra), np.pad(self.reward, extra), flow)

    def model(self, basis: Basis) -> tuple[Array, Floats, Any]:
        """Return which rows have samples, rbar and Pbar."""
        filled = self.mass > 0
        scale = 1 / np.where(filled, self.mass, 1.0)
        return filled, self.reward * scale, _scale_rows(self.flow, scale)

    def _at(self, shift: Floats) -> tuple[Floats, Floats, Any]:
        scale = np.exp(self.shift - np.where(np.isfinite(shift), shift, 0.0))
        return self.mass * scale, self.reward * scale, _scale_rows(self.flow, scale)


@dataclass(frozen=True, eq=False)
class Nearest:
    """The mu nearest samples of each representative, as arrays (m, mu, ...), nearest first.

    Of equally near samples the earlier stays, so the result does not depend on the chunking.
    """

    squared: Floats
    rewards: Floats
    next_states: Floats
    terminated: Array

    def merge(self, later: "Nearest") -> "Nearest":
        joined = [np.hstack(pair) for pair in zip(self._arrays(), later._arrays(), strict=True)]
        best = np.argsort(joined[0], axis=1, kind="stable")[:, : self.squared.shape[1]]
        return Nearest(*(array[np.arange(len(best))[:, None], best] for array in joined))

    def grown(self, size: int) -> "Nearest":
        """Return these samples with empty places for new representatives."""
        known = len(self.squared)
        arrays = [np.resize(array, (size, *array.shape[1:])) for array in self._arrays()]
        arrays[0][known:] = _EMPTY
        return Nearest(*arrays)

    def model(self, basis: Basis) -> tuple[Array, Floats, Any]:
        """Return which rows have samples, rbar and Pbar."""
        m, mu = self.squared.shape
        weights = normalised_weights(type(basis.kernel).formula, self.squared)
        shares, ends = basis.destinations(
            self.next_states.reshape(m * mu, -1), self.terminated.ravel()
        )
        entries = (weights.reshape(-1, 1) * shares).ravel()
        starts = np.arange(0, ends.size + 1, ends.size // m)
        flow = sparse.csr_array((entries, ends.ravel(), starts), shape=(m, m))
        flow = (flow.T.tocsr()).T.tocsr()  # sorts each row in linear time
        flow.sum_duplicates()
        return self.squared[:, 0] < _EMPTY, (weights * self.rewards).sum(axis=1), flow

    def _arrays(self) -> tuple[Array, ...]:
        return self.squared, self.rewards, self.next_states, self.terminated


def _scale_rows(matrix: Any, scale: Floats) -> Any:
    if not sparse.issparse(matrix):
        return matrix * scale[:, None]
    entries = matrix.data * np.repeat(scale, np.diff(matrix.indptr))
    return sparse.csr_array((entries, matrix.indices, matrix.indptr), shape=matrix.shape)
