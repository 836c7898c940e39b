"""Plan on a table model, and evaluate a policy on it.

This is KBSF with a representative at every state and a vanishing width.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.compute.mdp import solve_mdp
from kernelrl.kernels import Gaussian
from kernelrl.laws.evidence import Evidence
from kernelrl.laws.kernel_law import KernelLaw
from kernelrl.laws.smoother import Smoother
from kernelrl.models.table import Counted, TableModel

__all__ = ["TablePlanner"]

_MARKDOWN = 0.5  # standard errors
_RESAMPLES = 16


class TablePlanner:
    """Dynamic programming on counts. An untried pair is worth the least that any can be."""

    def __init__(self, model: TableModel) -> None:
        self.model, self.data, self.discount = model, model.data, model.discount
        self._worst = min(model.data.rewards.min(), 0.0) / (1 - model.discount)

    def cautious(self) -> Smoother:
        """Return the action values of the policy that is best if each pair is a little unlucky."""
        return self._taking(self._cautious_choices(self.model.counted, self.model.weights))

    def commonest(self) -> Smoother:
        """Return the action values of the policy that takes each state's commonest action."""
        return self._taking(self._commonest())

    def _commonest(self) -> Array:
        return np.where(self.model.barred, -1, self.model.counted.counts).argmax(axis=1)

    def _taking(self, choices: Array) -> Smoother:
        q_values = self._evaluate(self.model.counted, choices, self._worst)
        chosen = np.take_along_axis(q_values, choices[:, None], axis=1)
        q_values = np.minimum(q_values, chosen - 4 * np.spacing(np.abs(chosen) + 1))
        np.put_along_axis(q_values, choices[:, None], chosen, axis=1)
        return self._scores(q_values)

    def explorers(self) -> list[Callable[[Floats], Floats]]:
        """Return a policy that seeks what has seldom been tried."""
        novelty = 1 / np.sqrt(1 + self.model.counted.counts)
        return [self._scores(self._solve(self.model.counted, novelty, 1 / (1 - self.discount)))]

    def policy(self, scores: Smoother, **fields: Any) -> KernelLaw:
        rows = np.unique(self.model.pairs, return_index=True)[1]
        data, projection = self.data[rows], self.model.projection
        if not self.model.labels:
            projection = Evidence.spaced(self.model.states, projection)
        actions = self.model.action_set.encode(data.actions)
        return KernelLaw(
            scores=(scores,),
            action_set=self.model.action_set,
            evidence=Evidence(data.states, projection, data.rows, actions, data.rewards),
            discount=self.discount,
            names=data.names,
            action_names=data.action_names,
            forbid=self.model.forbid,
            **fields,
        )

    def evaluate(
        self,
        policy: KernelLaw,
        groups: list[Array],
        starts: Floats,
        in_sample: bool,
        rng: np.random.Generator,
    ) -> tuple[Floats, Floats, float, float]:
        """Return the fields of `ValueDraws`, by resampling the groups of rows.

        A policy that was fitted to these rows has picked their lucky actions. How much that
        flatters it is measured by fitting one to each resample and trying it on the rows left out,
        and taken off, as in the .632 bootstrap.
        """
        choices = policy.allowed_scores(self.model.states, strict=False).argmax(axis=1)
        firsts = self._scores(np.zeros((len(self.model.states), 1))).weights(starts)[1][:, 0]

        def values(counted: Counted, choices: Array) -> tuple[Floats, Floats, Floats]:
            unpaid, at = counted._replace(rewards=0 * counted.rewards), (firsts, choices[firsts])
            lost = self._evaluate(unpaid, choices, 1.0)[at]
            floors = self._evaluate(counted, choices, self._worst)[at]
            return (floors - lost * self._worst) / max(1 - lost.mean(), 1e-9), floors, lost

        picked = in_sample and (choices != self._commonest()).any()
        model, results, optimism = self.model, [], np.zeros(_RESAMPLES)
        for i in range(_RESAMPLES):
            rows = np.concatenate([groups[g] for g in rng.integers(len(groups), size=len(groups))])
            weights = model.weights * np.bincount(rows, minlength=len(self.data))
            counted = model.count(weights)
            results.append(values(counted, choices))
            if picked:
                own = self._cautious_choices(counted, weights)
                # A pair that no row left out has tried keeps the whole log's figures.
                others = model.count(model.weights * np.where(weights > 0, 1e-6, 1.0))
                optimism[i] = (values(counted, own)[0] - values(others, own)[0]).mean()
        means, floors, lost = np.swapaxes(results, 0, 1)
        gap = max(optimism.mean(), 0.0)
        means, floors = means - 0.632 * gap, floors - gap
        return means.mean(axis=1), means.mean(axis=0), float(floors.mean()), float(lost.mean())

    def _cautious_choices(self, counted: Counted, weights: Floats) -> Array:
        counts, rewards, _ = counted
        ahead = self._solve(counted, rewards, self._worst).max(axis=1)[self.model.successors]
        outcomes = self.data.rewards + self.discount * ahead * ~self.data.terminated
        means, squares = (self.model.sum(weights * outcomes**power) for power in (1, 2))
        scatter = np.maximum(squares - means**2 / np.maximum(counts, 1e-9), 0)
        # Every pair is given one sample's worth of the spread of all outcomes.
        errors = np.sqrt(scatter + outcomes.var()) / np.maximum(counts, 1)
        return self._solve(counted, rewards - _MARKDOWN * errors, self._worst).argmax(axis=1)

    def _solve(self, counted: Counted, rewards: Floats, untried: float) -> Floats:
        rewards = np.where(counted.counts > 0, rewards, untried)
        barred = self.model.barred
        allowed = np.where(barred, -np.inf, rewards)
        solution = solve_mdp(counted.transitions, allowed, self.discount, tol=1e-8, warn=False)
        return np.where(barred, solution.q_values[~barred].min() - 1, solution.q_values)

    def _evaluate(self, counted: Counted, choices: Array, untried: float) -> Floats:
        rewards = np.where(counted.counts > 0, counted.rewards, untried)
        rows = np.arange(len(choices)) * rewards.shape[1] + choices
        chain, pay = counted.transitions[rows], rewards.reshape(-1, 1)[rows]
        values = solve_mdp(chain, pay, self.discount, tol=1e-8, warn=False).values
        return rewards + self.discount * (counted.transitions @ values).reshape(rewards.shape)

    def _scores(self, table: Floats) -> Smoother:
        projection = self.model.projection
        return Smoother(Gaussian, projection, projection(self.model.states), table, None, 1)
