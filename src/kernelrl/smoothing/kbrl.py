"""Kernel-based reinforcement learning (Ormoneit and Sen 2002)."""

from typing import Any, Self

import numpy as np

from kernelrl.checks import Array, Floats, as_count, as_discount
from kernelrl.compute.sums import kernel_sums
from kernelrl.compute.sweeps import SparseRows
from kernelrl.data.fingerprints import fingerprints
from kernelrl.data.transitions import Transitions, as_transitions
from kernelrl.errors import InputError
from kernelrl.kernels import Kernel
from kernelrl.mdp import Matrix, solve_mdp
from kernelrl.policy.smoother import Smoother
from kernelrl.smoothing.base import SmoothingEstimator, as_kernel, by_action, without_forbidden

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
    ) -> None:
        self.kernel, self.discount, self.neighbors = kernel, discount, neighbors
        self.tol, self.max_iter = tol, max_iter

    def fit(self, data: Transitions, y: None = None) -> Self:
        data, kernel = as_transitions(data), as_kernel(self.kernel, "kernel")
        discount, max_iter = as_discount(self.discount), as_count(self.max_iter, "max_iter")
        count = None if self.neighbors is None else as_count(self.neighbors, "neighbors")
        if count is None and len(data) > MAX_DENSE_SAMPLES:
            raise InputError(
                f"Exact KBRL takes at most {MAX_DENSE_SAMPLES:,} samples, not {len(data):,}. "
                "Pass neighbors=, or use KBSF."
            )
        actions, rows = by_action(data.actions)
        pay = sample_smoothers(kernel, data, rows, data.rewards, count)
        rewards = np.hstack([smoother(data.next_states) for smoother in pay])
        rewards = without_forbidden(rewards, data.next_states, actions, data)
        transitions = (_sparse if count else _dense)(pay, data, rows)
        solution = solve_mdp(transitions, rewards, discount, tol=self.tol, max_iter=max_iter)
        self.values_ = solution.values
        targets = data.rewards + discount * np.where(data.terminated, 0.0, self.values_)
        scores = sample_smoothers(kernel, data, rows, targets, count)
        self._publish(solution, scores, data.states, actions, data, fingerprints(data))
        return self


def sample_smoothers(
    kernel: Kernel, data: Transitions, rows: list[Array], targets: Floats, neighbors: int | None
) -> tuple[Smoother, ...]:
    """Return, for each action, the average of `targets` over its samples: KBRL's formula."""
    return tuple(Smoother.of(kernel, data.states[r], targets[r, None], neighbors) for r in rows)


def _sparse(smoothers: tuple[Smoother, ...], data: Transitions, rows: list[Array]) -> Matrix:
    weights, indices = zip(*(s.weights(data.next_states) for s in smoothers), strict=True)
    columns = np.hstack([samples[i] for samples, i in zip(rows, indices, strict=True)])
    sizes = np.tile([w.shape[1] for w in weights], len(data))
    starts = np.concatenate([[0], np.cumsum(sizes)])
    return SparseRows(starts, columns, np.hstack(weights) * ~data.terminated[columns])


def _dense(smoothers: tuple[Smoother, ...], data: Transitions, rows: list[Array]) -> Matrix:
    ends = smoothers[0].projection(data.next_states)

    class Chain:
        """Some rows of the transition matrix, computed whenever they are applied."""

        def __init__(self, pairs: Array) -> None:
            self.states, self.actions = np.divmod(pairs, len(rows))

        def __getitem__(self, pairs: Array) -> Any:
            return Chain(pairs)

        def __matmul__(self, values: Floats) -> Floats:
            ahead, out = values * ~data.terminated, np.empty(len(self.states))
            for action, (smoother, samples) in enumerate(zip(smoothers, rows, strict=True)):
                taken = self.actions == action
                arguments = ends[self.states[taken]], smoother.centres, ahead[samples, None]
                out[taken] = kernel_sums(smoother.kernel.formula, *arguments, normalise=True)[:, 0]
            return out

    return Chain(np.arange(len(data) * len(rows)))
