"""What the smoothing estimators share: checks, and acting through their policy."""

from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from kernelrl.agents.policy import Policy
from kernelrl.checks import Array, Floats, as_discount
from kernelrl.compute.mdp import Solution
from kernelrl.compute.threads import parallel_map
from kernelrl.data.transitions import Transitions, as_transitions
from kernelrl.errors import InputError
from kernelrl.kernels import Kernel
from kernelrl.laws.actions import MAX_SCORES, ActionSet
from kernelrl.laws.evidence import Evidence
from kernelrl.laws.rules import Rules, positions_of
from kernelrl.laws.smoother import Smoother

__all__ = [
    "SmoothingEstimator",
    "as_kernel",
    "by_action",
    "check_entries",
    "check_periods",
    "without_forbidden",
]

MAX_ENTRIES = 2 * 10**8  # of an MDP's transition matrix
_PIECE = 2**19


class SmoothingEstimator(BaseEstimator):
    """After fitting, `policy_` acts, and its finite MDP was solved to within `bound_`."""

    discount: float

    def q_values(self, states: Any) -> Floats:
        """Return the action values (n, A). The columns are `actions_`, which are sorted."""
        return self._policy().q_values(states)

    def predict(self, states: Any) -> Any:
        """Return the greedy action in each state."""
        return self._policy()(states)

    def score(self, data: Transitions, y: None = None) -> float:
        """Return minus the mean squared temporal-difference error on held-out transitions."""
        data, policy = as_transitions(data).with_signals_as_states(), self._policy()
        taken = policy.action_set.encode(data.actions) > 0
        ahead = np.where(data.terminated, 0.0, policy.value(data.next_states))
        errors = policy.q_values(data.states) - (data.rewards + self.discount * ahead)[:, None]
        scored = errors[taken & np.isfinite(errors)]
        if not len(scored):
            raise InputError(f"These data take none of the actions {self.actions_.tolist()}.")
        return -float(np.mean(scored**2))

    def _policy(self) -> Policy:
        check_is_fitted(self, "policy_")
        return self.policy_

    def _publish(
        self,
        solution: Solution,
        scores: tuple[Smoother, ...],
        evidence: Evidence,
        actions: Array,
        like: Transitions,
        fingerprints: Array,
    ) -> None:
        self.actions_ = actions
        self.bound_, self.converged_ = solution.bound, solution.converged
        action_set = ActionSet.listing(actions)
        self.policy_ = Policy(
            scores=scores,
            action_set=action_set,
            evidence=evidence,
            discount=as_discount(self.discount),
            names=like.names,
            action_names=like.action_names,
            forbid=positions_of(like.forbid, action_set),
            fingerprints=fingerprints,
            info={
                "method": type(self).__name__,
                "error_bound": solution.bound,
                "reading": like.reading,
            },
        )


def as_kernel(kernel: object, name: str) -> Kernel:
    if not isinstance(kernel, Kernel):
        raise InputError(f"{name} must be a kernel such as kernels.Gaussian(0.1), not {kernel!r}.")
    return kernel


def check_periods(kernel: Kernel, data: Transitions) -> None:
    """Refuse a kernel that would take the data's angles for plain numbers."""
    if (kernel.scales(len(data.periods))[1] != data.periods)[data.periods > 0].any():
        raise InputError(f"The data have angles; give the kernel periods={data.periods.tolist()}.")


def check_entries(count: int, remedy: str) -> None:
    """Refuse a transition matrix with too many entries to store."""
    if count > MAX_ENTRIES:
        raise InputError(
            f"The model would hold {count:.1e} numbers, and the limit is {MAX_ENTRIES:.0e}. "
            + remedy
        )


def by_action(actions: Array) -> tuple[Array, list[Array]]:
    """Return the different actions, sorted, and the rows that took each."""
    axis = None if actions.ndim == 1 else 0

    def rows_of(action: Array) -> Array:
        def matches(piece: Array) -> Array:
            same = piece == action
            return same if axis is None else same.reshape(len(piece), -1).all(1)

        return _positions(matches, actions)

    for searched in actions[:1000], actions:  # The first rows usually hold every action.
        distinct = np.unique(searched, axis=axis)
        if len(distinct) > MAX_SCORES:
            raise InputError(
                f"The data have more than {MAX_SCORES} different actions, and each is smoothed "
                "alone. Round them to a few values, or use kernelrl.fit."
            )
        rows = parallel_map(rows_of, distinct)
        if sum(map(len, rows)) == len(actions):
            break
    return distinct, rows


def _positions(test: Callable[[Array], Array], values: Array) -> Array:
    """Return np.flatnonzero(test(values)), on all threads."""
    firsts = range(0, len(values), _PIECE)
    masks = parallel_map(lambda first: test(values[first : first + _PIECE]), firsts)
    stops = np.cumsum([np.count_nonzero(mask) for mask in masks])
    out = np.empty(stops[-1], np.int64)
    jobs = zip(masks, firsts, np.split(out, stops[:-1]), strict=True)
    parallel_map(lambda job: np.add(np.flatnonzero(job[0]), job[1], out=job[2]), jobs)
    return out


def without_forbidden(rewards: Floats, states: Floats, actions: Array, like: Transitions) -> Floats:
    """Return an MDP's rewards (S, A) with -inf where the data's rules forbid the action."""
    pairs = positions_of(like.forbid, ActionSet.listing(actions))
    return np.where(Rules(pairs, like.names, len(actions)).forbidden(states), -np.inf, rewards)
