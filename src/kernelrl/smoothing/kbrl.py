"""Kernel-based reinforcement learning (Ormoneit and Sen 2002)."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from kernelrl.checks import Array, Floats, as_count, as_discount, as_positive
from kernelrl.compute.devices import Device, engine_for
from kernelrl.compute.engine import Engine
from kernelrl.compute.mdp import Matrix, solve_mdp
from kernelrl.compute.sums import normalised_weights
from kernelrl.compute.sweeps import SparseRows
from kernelrl.data.fingerprints import fingerprints
from kernelrl.data.transitions import Transitions, as_transitions
from kernelrl.errors import InputError
from kernelrl.kernels import Kernel
from kernelrl.laws.actions import ActionSet
from kernelrl.laws.evidence import Evidence
from kernelrl.laws.smoother import Smoother
from kernelrl.smoothing.base import (
    SmoothingEstimator,
    as_kernel,
    by_action,
    check_entries,
    check_periods,
    without_forbidden,
)

__all__ = ["KBRL", "sample_smoothers"]

MAX_DENSE_SAMPLES = 50_000


class KBRL(SmoothingEstimator):
    """Solve the finite MDP whose states are the samples' end states.

    With w_t(s) = k(s, s_t) / Σ_u k(s, s_u) over the samples of action a,

        Q(s, a) = Σ_t w_t(s) [r_t + γ V(s'_t)],    V = max_a Q,

    and V(s'_t) = 0 for a terminated sample. A sweep costs n² kernel values and stores none.

    Args:
        neighbors: keep only this many of an action's samples, the nearest, in each sum.
        tol, max_iter: as in `mdp.solve_mdp`.
        device: "cpu" or "cuda", for the search and the sweeps. The policy acts on the CPU.

    After fitting, `values_` holds V at each sample's end state.
    """

    def __init__(
        self,
        kernel: Kernel,
        discount: float = 0.99,
        *,
        neighbors: int | None = None,
        tol: float = 1e-10,
        max_iter: int = 2000,
        device: Device = "cpu",
    ) -> None:
        self.kernel, self.discount, self.neighbors = kernel, discount, neighbors
        self.tol, self.max_iter, self.device = tol, max_iter, device

    def fit(self, data: Transitions, y: None = None) -> Self:
        data = as_transitions(data).require_rewards().with_signals_as_states()
        kernel = as_kernel(self.kernel, "kernel")
        discount, tol = as_discount(self.discount), as_positive(self.tol, "tol")
        max_iter = as_count(self.max_iter, "max_iter")
        count = None if self.neighbors is None else as_count(self.neighbors, "neighbors")
        if count is None and len(data) > MAX_DENSE_SAMPLES:
            raise InputError(
                f"Exact KBRL takes at most {MAX_DENSE_SAMPLES:,} samples, not {len(data):,}. "
                "Pass neighbors=, or use KBSF."
            )
        engine = engine_for(self.device)
        check_periods(kernel, data)
        actions, rows = by_action(data.actions)
        weights: Matrix
        if count is None:
            weights = _AllWeights(engine, kernel, data, rows, np.arange(len(data) * len(rows)))
        else:
            kept = sum(min(count, len(samples)) for samples in rows)
            check_entries(len(data) * kept, "Keep fewer neighbors, or use KBSF.")
            weights = _nearest_weights(engine, kernel, data, rows, count)
        rewards = (weights @ data.rewards).reshape(len(data), -1)
        rewards = without_forbidden(rewards, data.next_states, actions, data)
        transitions = _Continuing(weights, ~data.terminated)
        solution = solve_mdp(transitions, rewards, discount, tol=tol, max_iter=max_iter)
        self.values_ = solution.values
        targets = data.rewards + discount * np.where(data.terminated, 0.0, self.values_)
        scores = sample_smoothers(kernel, data, rows, targets, count)
        taken = ActionSet.listing(actions).encode(data.actions)
        evidence = Evidence(data.states, scores[0].projection, data.rows, taken, data.rewards)
        self._publish(solution, scores, evidence, actions, data, fingerprints(data))
        return self


def sample_smoothers(
    kernel: Kernel, data: Transitions, rows: list[Array], targets: Floats, neighbors: int | None
) -> tuple[Smoother, ...]:
    """Return, for each action, the average of `targets` over its samples: KBRL's formula."""
    return tuple(Smoother.of(kernel, data.states[r], targets[r, None], neighbors) for r in rows)


def _nearest_weights(
    engine: Engine, kernel: Kernel, data: Transitions, rows: list[Array], count: int
) -> Matrix:
    """Return in row t * A + a the weights of action a's nearest samples at end state t."""
    ends = kernel.embed(data.next_states)
    found = [engine.nearest(kernel.points(data.states, samples), ends, count) for samples in rows]
    weights = np.hstack([normalised_weights(type(kernel).formula, gaps) for gaps, _ in found])
    columns = np.hstack([samples[i] for samples, (_, i) in zip(rows, found, strict=True)])
    sizes = np.tile([min(count, len(samples)) for samples in rows], len(data))
    starts = np.concatenate([[0], np.cumsum(sizes)])
    return engine.matrix(SparseRows(starts, columns, weights))


@dataclass(frozen=True, eq=False)
class _AllWeights:
    """Some rows t * A + a of exact KBRL's weights, computed whenever they are applied."""

    engine: Engine
    kernel: Kernel
    data: Transitions
    rows: list[Array]  # each action's samples
    pairs: Array

    def __getitem__(self, chosen: Array) -> "_AllWeights":
        return replace(self, pairs=self.pairs[chosen])

    def __matmul__(self, values: Floats) -> Floats:
        kernel, out = self.kernel, np.empty(len(self.pairs))
        states, actions = np.divmod(self.pairs, len(self.rows))
        for action, samples in enumerate(self.rows):
            taken = actions == action
            ends = kernel.points(self.data.next_states, states[taken])
            arguments = ends, kernel.points(self.data.states, samples), values[samples, None]
            out[taken] = self.engine.kernel_sums(type(kernel).formula, *arguments, True)[:, 0]
        return out


@dataclass(frozen=True, eq=False)
class _Continuing:
    """Weights over the samples, of which only those that did not terminate lead anywhere."""

    weights: Matrix
    alive: Array

    def __getitem__(self, pairs: Array) -> "_Continuing":
        return _Continuing(self.weights[pairs], self.alive)

    def __matmul__(self, values: Floats) -> Floats:
        return self.weights @ (values * self.alive)
