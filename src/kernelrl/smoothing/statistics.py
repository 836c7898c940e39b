"""KBSF's sufficient statistics for one action. They merge, so chunks may be of any size.

With representatives c_i, samples (s_t, r_t, s'_t), k_it = k(c_i, s_t) and D[t, j] the normalised
weight of c_j at s'_t (0 for a terminated sample), the small MDP is

    rbar_i = Σ_t k_it r_t / Σ_t k_it,        Pbar_ij = Σ_t k_it D[t, j] / Σ_t k_it.

The three forms differ in which t enter row i: all of them; those that count c_i among their mu
nearest representatives (additive); or the mu nearest to c_i (the paper's sparse form).
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from typing import Any

import numpy as np
from scipy import sparse

from kernelrl.checks import Array, Floats
from kernelrl.compute.devices import Device, engine_for
from kernelrl.compute.engine import Engine, SampleArrays, Side
from kernelrl.compute.sums import normalised_weights
from kernelrl.compute.threads import parallel_map
from kernelrl.data.transitions import Transitions
from kernelrl.kernels import Kernel
from kernelrl.solvers.kbsf import transition_matrix

__all__ = ["Basis", "Nearest", "Sums"]

_EMPTY = 1e290  # the squared distance of a place that holds no sample yet


@dataclass(frozen=True, eq=False)
class Basis:
    """The representatives, the two kernels, which form of the statistics to keep, and where."""

    representatives: Floats
    kernel: Kernel
    representative_kernel: Kernel
    neighbors: tuple[int, int] | None = None
    additive: bool = False
    device: Device = "cpu"

    def __len__(self) -> int:
        return len(self.representatives)

    def summarise(self, data: Transitions, groups: list[Array]) -> list[Any]:
        """Return the statistics of each group of rows, which share an action."""
        engine = engine_for(self.device)
        summary, row_bytes, workers = self._form(engine)

        def of_group(rows: Array) -> Any:
            count = -(-len(rows) * row_bytes // engine.chunk_bytes)
            chunks = np.array_split(rows, min(count, len(rows)))
            known: list[Any] = []
            for first in range(0, len(chunks), workers):
                batch = chunks[first : first + workers]
                known = [_merged(known + parallel_map(partial(summary, engine, data), batch))]
            return known[0]

        return parallel_map(of_group, groups) if workers > 1 else list(map(of_group, groups))

    @cached_property
    def centres(self) -> Floats:
        """The representatives as `kernel` sees them."""
        return self.kernel.embed(self.representatives)

    def _form(self, engine: Engine) -> tuple[Callable[..., Any], int, int]:
        """Return what summarises a chunk, its bytes for each sample, and how many run at a time."""
        point = 8 * self.centres.shape[1]
        if self.neighbors is None:
            return self._dense, 16 * len(self) + 2 * point, 1  # BLAS brings its own threads
        if self.additive:
            return self._additive, 24 * sum(self.neighbors) + point, engine.workers
        return self._nearest, 16 + 2 * point, engine.workers

    def _steps(self, data: Transitions, rows: Array) -> SampleArrays:
        pairs = (self.kernel, data.states), (self.representative_kernel, data.next_states)
        starts, ends = (
            Side(type(kernel).formula, kernel.points(at, rows), kernel.embed(self.representatives))
            for kernel, at in pairs
        )
        return SampleArrays(starts, ends, data.rewards, data.terminated)

    def _dense(self, engine: Engine, data: Transitions, rows: Array) -> "Sums":
        (shift, mass, reward), flow = engine.dense_flows(self._steps(data, rows))
        return Sums(shift, mass, reward, flow)

    def _additive(self, engine: Engine, data: Transitions, rows: Array) -> "Sums":
        assert self.neighbors is not None
        (shift, mass, reward), flow = engine.additive_flows(
            self._steps(data, rows), *self.neighbors
        )
        return Sums(shift, mass, reward, sparse.csr_array(flow, shape=(len(self), len(self))))

    def _nearest(self, engine: Engine, data: Transitions, rows: Array) -> "Nearest":
        assert self.neighbors is not None
        mu = self.neighbors[0]
        squared, indices = engine.nearest(self.kernel.points(data.states, rows), self.centres, mu)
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
        assert basis.neighbors is not None
        m, mu = self.squared.shape
        weights = normalised_weights(type(basis.kernel).formula, self.squared)
        kernel, search = basis.representative_kernel, engine_for(basis.device).nearest
        centres, ends = kernel.points(basis.representatives), self.next_states.reshape(m * mu, -1)
        nearest = search(centres, kernel.embed(ends), basis.neighbors[1])
        rows = transition_matrix(weights * ~self.terminated, type(kernel).formula, *nearest)
        flow = sparse.csr_array(rows.compressed(), shape=(m, m))
        flow = (flow.T.tocsr()).T.tocsr()  # sorts each row in linear time
        flow.sum_duplicates()
        return self.squared[:, 0] < _EMPTY, (weights * self.rewards).sum(axis=1), flow

    def _arrays(self) -> tuple[Array, ...]:
        return self.squared, self.rewards, self.next_states, self.terminated


def _merged(parts: list[Any]) -> Any:
    """Merge statistics in their order, pair by pair on all threads."""
    while len(parts) > 1:
        pairs = [parts[i : i + 2] for i in range(0, len(parts), 2)]
        parts = parallel_map(partial(reduce, lambda a, b: a.merge(b)), pairs)
    return parts[0]


def _scale_rows(matrix: Any, scale: Floats) -> Any:
    if not sparse.issparse(matrix):
        return matrix * scale[:, None]
    entries = matrix.data * np.repeat(scale, np.diff(matrix.indptr))
    return sparse.csr_array((entries, matrix.indices, matrix.indptr), shape=matrix.shape)
