"""Plan by counting, where the same few states come again and again.

This is KBSF with a representative at every state and a vanishing width. A smooth model would lead
trajectories between such states, to places that do not exist.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.compute.mdp import solve_mdp
from kernelrl.compute.sweeps import SparseRows
from kernelrl.data.transitions import Transitions
from kernelrl.kernels import Gaussian
from kernelrl.laws.actions import ActionSet
from kernelrl.laws.evidence import Evidence
from kernelrl.laws.kernel_law import KernelLaw
from kernelrl.laws.rules import Rules, positions_of
from kernelrl.laws.smoother import Projection, Smoother
from kernelrl.models.regression.samples import Whitening

__all__ = ["TableModel"]

_MOST_STATES = 1000
# A table needs this many samples for each state: fewer of whole numbers, which have no in-between.
_VISITS, _VISITS_TO_WHOLE_NUMBERS = 50, 10
_MARKDOWN = 0.5  # standard errors
_RESAMPLES = 16


class _Counted(NamedTuple):
    """An empirical MDP; all but the matrix have the shape (S, A). Untried pairs are all zero."""

    counts: Floats
    rewards: Floats
    transitions: SparseRows


class TableModel:
    """The distinct states of a log. `weights` are what each row counts for."""

    _labels = False

    def __init__(
        self, data: Transitions, action_set: ActionSet, discount: float, weights: Floats | None
    ) -> None:
        self.data, self.action_set, self.discount = data, action_set, discount
        ends = np.where(data.terminated[:, None], data.states, data.next_states)
        self.states, places = np.unique(np.vstack([data.states, ends]), axis=0, return_inverse=True)
        self._from, self._to = np.split(places.ravel(), 2)
        self._pairs = self._from * action_set.width + action_set.encode(data.actions).argmax(axis=1)
        self._weights = np.ones(len(data)) if weights is None else weights
        self._forbid = positions_of(data.forbid, action_set)
        self._barred = Rules(self._forbid, data.names, action_set.width).mask(self.states)
        self._barred &= ~self._barred.all(axis=1, keepdims=True)
        self._projection = Whitening.of(data, action_set).projection
        self._counted = self._count(self._weights)
        self._worst = min(data.rewards.min(), 0.0) / (1 - discount)

    @classmethod
    def of(
        cls,
        data: Transitions,
        action_set: ActionSet,
        discount: float,
        weights: Floats | None = None,
    ) -> "TableModel | None":
        """Return the table of the data, or None if their states do not repeat enough."""
        if not action_set.is_list:
            return None
        whole = (data.states[:1000] % 1 == 0).all()
        most = min(len(data) / (_VISITS_TO_WHOLE_NUMBERS if whole else _VISITS), _MOST_STATES)
        for rows in data.states[: 2 * _MOST_STATES], data.states:  # the first is a quick way out
            if len(np.unique(rows, axis=0)) > most:
                return None
        return cls(data, action_set, discount, weights)

    @classmethod
    def of_labels(cls, data: Transitions, action_set: ActionSet, discount: float) -> "TableModel":
        """Return the table of states that are labels: whole numbers with no order among them."""
        table, width = cls(data, action_set, discount, None), len(data.names)
        # So far apart that a label which was never seen has no support from its neighbours.
        table._projection = Projection(np.zeros(width), np.zeros(width), 8.0 * np.eye(width))
        table._labels = True
        return table

    def cautious(self) -> Smoother:
        """Return the action values of the policy that is best if each pair is a little unlucky."""
        choices = self._cautious_choices(self._counted, self._weights)
        q_values = self._evaluate(self._counted, choices, self._worst)
        chosen = np.take_along_axis(q_values, choices[:, None], axis=1)
        q_values = np.minimum(q_values, chosen - 4 * np.spacing(np.abs(chosen) + 1))
        np.put_along_axis(q_values, choices[:, None], chosen, axis=1)
        return self._scores(q_values)

    def departs(self, scores: Smoother) -> bool:
        """Return whether a policy departs from the log's commonest action in any state."""
        counts = self._counted.counts
        taken = counts[np.arange(len(counts)), scores.table.argmax(axis=1)]
        return bool((taken < 0.9 * counts.sum(axis=1)).any())

    def explorers(self) -> list[Callable[[Floats], Floats]]:
        """Return a policy that seeks what has seldom been tried."""
        novelty = 1 / np.sqrt(1 + self._counted.counts)
        return [self._scores(self._solve(self._counted, novelty, 1 / (1 - self.discount)))]

    def policy(self, scores: Smoother, **fields: Any) -> KernelLaw:
        rows = np.unique(self._pairs, return_index=True)[1]
        data, projection = self.data[rows], self._projection
        if not self._labels:
            projection = Evidence.spaced(self.states, projection)
        actions = self.action_set.encode(data.actions)
        return KernelLaw(
            scores=(scores,),
            action_set=self.action_set,
            evidence=Evidence(data.states, projection, data.rows, actions, data.rewards),
            discount=self.discount,
            names=data.names,
            action_names=data.action_names,
            forbid=self._forbid,
            **fields,
        )

    def mean_of(self, outcomes: Array, rows: Array) -> Floats:
        """Return for each of these rows the mean of the outcomes (n, c) of those with its pair."""
        _, pairs, counts = np.unique(self._pairs[rows], return_inverse=True, return_counts=True)
        return np.transpose([np.bincount(pairs, column) / counts for column in outcomes.T])[pairs]

    def evaluate(
        self,
        policy: KernelLaw,
        groups: list[Array],
        starts: Floats,
        in_sample: bool,
        rng: np.random.Generator,
    ) -> tuple[Floats, Floats, float, float]:
        """Return the fields of `off_policy.ValueDraws`, by resampling the groups of rows.

        A policy that was fitted to these rows has picked their lucky actions. How much that
        flatters it is measured by fitting one to each resample, and taken off (Efron's optimism).
        """
        choices = policy.allowed_scores(self.states, strict=False).argmax(axis=1)
        firsts = self._scores(np.zeros((len(self.states), 1))).weights(starts)[1][:, 0]

        def values(model: _Counted, choices: Array) -> tuple[Floats, Floats, Floats]:
            unpaid, at = model._replace(rewards=0 * model.rewards), (firsts, choices[firsts])
            lost = self._evaluate(unpaid, choices, 1.0)[at]
            floors = self._evaluate(model, choices, self._worst)[at]
            return (floors - lost * self._worst) / max(1 - lost.mean(), 1e-9), floors, lost

        results, optimism = [], np.zeros(_RESAMPLES)
        for i in range(_RESAMPLES):
            rows = np.concatenate([groups[g] for g in rng.integers(len(groups), size=len(groups))])
            weights = self._weights * np.bincount(rows, minlength=len(self.data))
            counted = self._count(weights)
            results.append(values(counted, choices))
            if in_sample:
                own = self._cautious_choices(counted, weights)
                optimism[i] = (values(counted, own)[0] - values(self._counted, own)[0]).mean()
        means, floors, lost = np.swapaxes(results, 0, 1)
        bias = max(optimism.mean(), 0.0)
        means, floors = means - bias, floors - bias
        return means.mean(axis=1), means.mean(axis=0), float(floors.mean()), float(lost.mean())

    def _cautious_choices(self, counted: _Counted, weights: Floats) -> Array:
        counts, rewards, _ = counted
        plain = self._solve(counted, rewards, self._worst).max(axis=1)
        outcomes = self.data.rewards + self.discount * plain[self._to] * ~self.data.terminated
        means, squares = (self._sum(weights * outcomes**power) for power in (1, 2))
        scatter = np.maximum(squares - means**2 / np.maximum(counts, 1e-9), 0)
        # Every pair is given one sample's worth of the spread of all outcomes.
        errors = np.sqrt(scatter + outcomes.var()) / np.maximum(counts, 1)
        return self._solve(counted, rewards - _MARKDOWN * errors, self._worst).argmax(axis=1)

    def _sum(self, values: Floats) -> Floats:
        sums: Array = np.bincount(self._pairs, values, self._barred.size)
        return sums.reshape(self._barred.shape)

    def _count(self, weights: Floats) -> _Counted:
        counts, size = self._sum(weights), len(self.states)
        shares = weights / np.maximum(counts.ravel()[self._pairs], 1e-9)
        links, which = np.unique(self._pairs * size + self._to, return_inverse=True)
        chances: Array = np.bincount(which, shares * ~self.data.terminated)
        starts = np.searchsorted(links // size, np.arange(counts.size + 1))
        transitions = SparseRows(starts, links % size, chances)
        return _Counted(counts, self._sum(shares * self.data.rewards), transitions)

    def _solve(self, counted: _Counted, rewards: Floats, untried: float) -> Floats:
        rewards = np.where(counted.counts > 0, rewards, untried)
        allowed = np.where(self._barred, -np.inf, rewards)
        solution = solve_mdp(counted.transitions, allowed, self.discount, tol=1e-8, warn=False)
        return np.where(self._barred, solution.q_values[~self._barred].min() - 1, solution.q_values)

    def _evaluate(self, counted: _Counted, choices: Array, untried: float) -> Floats:
        rewards = np.where(counted.counts > 0, counted.rewards, untried)
        rows = np.arange(len(choices)) * rewards.shape[1] + choices
        chain, pay = counted.transitions[rows], rewards.reshape(-1, 1)[rows]
        values = solve_mdp(chain, pay, self.discount, tol=1e-8, warn=False).values
        return rewards + self.discount * (counted.transitions @ values).reshape(rewards.shape)

    def _scores(self, table: Floats) -> Smoother:
        return Smoother(Gaussian, self._projection, self._projection(self.states), table, None, 1)
