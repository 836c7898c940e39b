"""One look at the data: learn models, find the best actor on them, and make it a policy."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.compute.placement import mixed_centres
from kernelrl.data.transitions import Transitions
from kernelrl.kernels import Gaussian
from kernelrl.laws.actions import ActionSet
from kernelrl.laws.evidence import Evidence
from kernelrl.laws.kernel_law import KernelLaw
from kernelrl.laws.rules import Rules, positions_of
from kernelrl.laws.smoother import Projection, Smoother
from kernelrl.models.regression.actors import as_scores
from kernelrl.models.regression.divergence import non_divergent
from kernelrl.models.regression.dynamics import LearnDynamics, learn_dynamics
from kernelrl.models.regression.ensemble import Assessment, Ensemble, Rollouts
from kernelrl.models.regression.expansion import Expansion
from kernelrl.models.regression.lags import with_lags
from kernelrl.models.regression.limits import Barriers, with_limits
from kernelrl.models.regression.model import Pessimism, RegressionModel, learn_model
from kernelrl.models.regression.relevance import without_noise
from kernelrl.models.regression.samples import Samples, Whitening, at_most
from kernelrl.solvers.policy_search.effort import Effort
from kernelrl.solvers.policy_search.evolution import explorers, linear_actor
from kernelrl.solvers.policy_search.policy_iteration import improve
from kernelrl.solvers.policy_search.value_iteration import kbsf_actor

__all__ = ["Learn", "Planner"]

#: Learns so many models, each with so many posterior draws.
Learn = Callable[[Whitening, Samples, np.random.Generator, int, int], list[RegressionModel]]

_LEAST_TRIES = 4
_HEATS = 4  # iterations
_EXPLORER_CENTRES = 48
_EVIDENCE = 1024  # states
_CRITIC_NEIGHBORS = 8
_score = attrgetter("score")


class Planner:
    """Models of the data, and the work that is done on them.

    `time_limit` is the longest that an episode can be, and `depth` the stages of the models'
    delay line. `learn` and `weights` are for data that are a sample of a longer log. `barriers` are
    the limits that a safety filter will keep.
    """

    def __init__(
        self,
        data: Transitions,
        action_set: ActionSet,
        discount: float,
        pessimism: Pessimism,
        effort: Effort,
        rng: np.random.Generator,
        *,
        learn: Learn | None = None,
        weights: Floats | None = None,
        depth: int = 0,
        time_limit: float = np.inf,
        dynamics: LearnDynamics = learn_dynamics,
        barriers: Barriers | None = None,
    ) -> None:
        data = data if learn else data[non_divergent(data)]
        whitening = Whitening.of(data, action_set)  # With lags, a direction may matter only later.
        self.data, self._pessimism, self._dynamics = data, pessimism, copy(dynamics)
        self.whitening = whitening if depth else without_noise(whitening, data, rng)
        self.forbid = positions_of(data.forbid, action_set)
        rules = Rules(self.forbid, data.names, action_set.width)
        barred = (lambda points: rules.mask(self.whitening.states(points))) if self.forbid else None
        samples = _without_flukes(
            with_lags(self.whitening.samples(data, weights), depth), action_set
        )
        if learn is None:
            members = [
                learn_model(samples, rng, effort.draws, learn=dynamics)
                for _ in range(effort.members)
            ]
        else:
            members = learn(self.whitening, samples, rng, effort.members, effort.draws)
        if barriers:
            known = barriers, self.whitening, samples.points, rng
            members = [with_limits(member, *known) for member in members]
        models = [
            model for turn in zip(*(m.draws() for m in members), strict=True) for model in turn
        ]
        self.effort, span = effort, min(time_limit, effort.look / (1 - discount))
        self.ensemble = Ensemble(
            models, samples, action_set, discount, pessimism, rng, barred, span, effort.trials
        )

    def judge(self, rng: np.random.Generator) -> Ensemble:
        """Return a model fitted afresh, without barriers. No plan has sought out its errors."""
        model = learn_model(self.ensemble.samples, rng, learn=copy(self._dynamics))
        return self.ensemble.trusting(model).with_pessimism(self._pessimism)

    def proposals(self, known: Sequence[Assessment], search: bool = True) -> list[Assessment]:
        """Return the known actors, a smoothed one and perhaps a linear one, the best first."""
        ensemble, best = self.ensemble, max(known, key=_score, default=None)
        fresh = [kbsf_actor(ensemble, best, 2 * self.effort.states, self.effort.centres)]
        if search:
            fresh.append(linear_actor(ensemble, self.effort.centres, self.effort.search))
        return sorted([*known, *map(ensemble.assess, fresh)], key=_score, reverse=True)

    def improved(self, starts: Sequence[Assessment]) -> Assessment:
        """Improve the most promising start, judged after a few iterations on each."""
        ensemble, sizes = self.ensemble, (self.effort.states, self.effort.centres)
        if len(starts) > 1:
            starts = [improve(ensemble, start, _HEATS, *sizes) for start in starts]
        return improve(ensemble, max(starts, key=_score), self.effort.iterations, *sizes)

    def explorers(self) -> list[Callable[[Floats], Floats]]:
        """Return policies that should reach new states. Half of the list is one planned actor."""
        projection = self.whitening.projection
        linear: list[Callable[[Floats], Floats]] = [
            partial(_linear_scores, projection, gains) for gains in explorers(self.ensemble)
        ]
        curious = kbsf_actor(
            self.ensemble, None, self.effort.states, _EXPLORER_CENTRES, curious=True
        )
        return linear + [as_scores(curious, self.whitening)] * len(linear)

    def policy(self, actor: Expansion, **fields: Any) -> KernelLaw:
        """Return the policy of an actor, with the values that the models give it."""
        data, samples = self.data, self.ensemble.samples
        rng = np.random.default_rng(0)  # of its own, so that asking for a policy changes nothing
        drawn = at_most(8 * _EVIDENCE, np.arange(len(data)), rng)
        rows = drawn[
            np.unique(mixed_centres(samples.points[drawn], _EVIDENCE, _EVIDENCE // 2, rng))
        ]
        states = data.states[rows]
        projection = Evidence.spaced(states, self.whitening.projection)
        actions = self.whitening.action_set.encode(data.actions[rows])
        sharper: Projection = projection.then(6 * np.eye(samples.points.shape[1]))
        judged = at_most(self.effort.anchors, np.arange(len(rows)), rng)
        table = self._critique(actor, samples.points[rows[judged]])
        count = min(_CRITIC_NEIGHBORS, len(judged))
        return KernelLaw(
            scores=(as_scores(actor, self.whitening),),
            critic=Smoother(Gaussian, sharper, sharper(states[judged]), table, None, count),
            action_set=self.whitening.action_set,
            evidence=Evidence(states, projection, data.rows[rows], actions, data.rewards[rows]),
            discount=self.ensemble.discount,
            names=data.names,
            action_names=data.action_names,
            forbid=self.forbid,
            **fields,
        )

    def _critique(self, actor: Expansion, points: Array) -> Array:
        """Return the value at each point, and the gain of each value of each action component."""
        ensemble = self.ensemble.with_pessimism(Pessimism(0.0))
        action_set = self.whitening.action_set
        scores = actor(points)
        if ensemble.barred is not None:
            scores = np.where(ensemble.barred(points), -np.inf, scores)
        tried = [action_set.picked(scores)]
        for component, span in zip(action_set.components, action_set.spans, strict=True):
            for encoded in component.encode(component.values):
                tried.append(tried[0].copy())
                tried[-1][:, span] = encoded
        # Where the actions are one list, the actor's own is among the others.
        held = np.array(tried[action_set.is_list :])
        returns = Rollouts(ensemble, points, held=held, holds=1, seed=0).finish(
            actor, ensemble.horizon
        )
        if action_set.is_list:
            returns = np.vstack([(returns * tried[0].T).sum(axis=0), returns])
        values = self.whitening.values(returns.T, ensemble.discount)
        values[:, 1:] -= values[:, :1]
        return np.ascontiguousarray(values)


def _without_flukes(samples: Samples, action_set: ActionSet) -> Samples:
    """Credit a discrete action that was hardly ever taken with the worst reward."""
    counts = samples.actions.sum(axis=0)
    rare = ~action_set.ranged & (counts < _LEAST_TRIES) & (counts < 0.02 * len(samples))
    flukes = samples.actions[:, rare].any(axis=1)
    return replace(samples, rewards=np.where(flukes, samples.rewards.min(), samples.rewards))


def _linear_scores(projection: Projection, gains: Floats, states: Floats) -> Floats:
    return projection(states) @ gains[:, :-1].T + gains[:, -1]
