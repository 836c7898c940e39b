"""Off-policy evaluation: run a policy on many models that a log allows.

Four models are learnt apart from any that a plan was made on, each on centres of its own,
and each gives four draws from its posterior. So they disagree wherever the data leave room. If the
plant drifts, each is learnt from one quarter of the log's time.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from kernelrl.checks import Array, Floats
from kernelrl.compute.neighbors import Neighbors
from kernelrl.compute.simd import LANES32
from kernelrl.compute.threads import parallel_map
from kernelrl.data.episodes import first_rows, pieces
from kernelrl.data.transitions import Transitions
from kernelrl.kernels import Gaussian
from kernelrl.laws.actions import ActionSet
from kernelrl.laws.kernel_law import KernelLaw
from kernelrl.laws.rules import Forbid, Rules
from kernelrl.laws.smoother import Smoother
from kernelrl.models.regression.actors import as_actor
from kernelrl.models.regression.diagnostics import Diagnosis, diagnose
from kernelrl.models.regression.divergence import non_divergent
from kernelrl.models.regression.ensemble import Actor, Ensemble, Rollouts
from kernelrl.models.regression.expansion import draw
from kernelrl.models.regression.lags import with_lags
from kernelrl.models.regression.model import Pessimism, RegressionModel, learn_model
from kernelrl.models.regression.samples import Samples, Whitening, at_most
from kernelrl.models.regression.termination import losses
from kernelrl.models.table import TableModel
from kernelrl.solvers.tabular import TablePlanner

__all__ = ["MEMBERS", "PESSIMISM", "Evaluator", "Trial", "ValueDraws"]

PESSIMISM = Pessimism(0.02, harmless_variance=0.02)
_LEAST_GAIN = 0.01  # of a typical reward, each step
_WITNESSES, _LOOKS = 24, 12  # logged steps near a state, and steps of a run that are checked
_NEAR, _ARRIVING = 3.0, 0.8  # typical steps from a logged goal, and the share of runs that end so
MEMBERS, _DRAWS = 4, 4
_MODELS = MEMBERS * _DRAWS
_MOST_ROWS = 10_000  # for the increments of one member


class ValueDraws(NamedTuple):
    """A policy's value from the log's starts, in the user's units.

    Attributes:
        values: on each model, if that is believed everywhere.
        by_start: from each start that was tried, over all the models.
        floor: if it earns the worst once it gets lost, and no pay that the log never saw.
        lost: the discounted share of its trajectories that get lost.
    """

    values: Floats
    by_start: Floats
    floor: float
    lost: float


class Trial(NamedTuple):
    """How an actor fared, in the user's units. All meet the same starts and noise.

    Attributes:
        value: from the log's starts, if the models are believed everywhere.
        scores: the same from all the trials, on each model.
        floor: the mean score if it earns the worst once lost, and no pay that the log never saw.
    """

    value: float
    scores: Floats
    floor: float


class Evaluator:
    """The tests and the models of one log. The same seed gives the same of both.

    `weights` are for a sample of a long log; its rows are not in order, so it needs a `diagnosis`.
    `surging` is as in `data.outliers.Outliers`, for the rows that were set aside.
    """

    def __init__(
        self,
        data: Transitions,
        action_set: ActionSet,
        discount: float,
        seed: int,
        weights: Floats | None = None,
        diagnosis: Diagnosis | None = None,
        *,
        surging: str | None = None,
    ) -> None:
        self.action_set, self.discount, self._seed = action_set, discount, seed
        self._starts = data.states[first_rows(data)]
        kept = non_divergent(data) if weights is None else np.arange(len(data))
        self.data, self.diverges = data[kept], len(kept) < len(data)
        self.whitening = Whitening.of(self.data, action_set)
        #: A difference in value that a plan can find in the models' errors alone.
        self.resolution = _LEAST_GAIN * self.whitening.reward_unit / (1 - discount)
        self._samples = self.whitening.samples(self.data, weights)
        rows = self.data.rows  # They tell the time across interleaved episodes, unless they repeat.
        self._times = rows if len(np.unique(rows)) == len(rows) else np.arange(len(rows))
        #: How many episodes end in a gain.
        self.goals = int((self._samples.terminated & ~losses(self._samples)).sum())
        table = TableModel.of(self.data, action_set, discount, weights)
        if diagnosis is None:
            predict = table.mean_of if table else self._predictions
            diagnosis = diagnose(
                self._samples, action_set, predict, self._rng("tests"), self._times
            )._replace(surging=surging)
        self.diagnosis = diagnosis
        #: Evaluates on the log as an empirical MDP, if its states repeat and are complete.
        self.table = TablePlanner(table) if table and not diagnosis.depth else None

    def evaluate(self, policy: KernelLaw, in_sample: bool) -> ValueDraws:
        """Run the policy from the log's starts. `in_sample` says that it was fitted to this log."""
        rng = self._rng("starts")
        if self.table:
            groups = pieces(self.data, _MODELS)
            return ValueDraws(*self.table.evaluate(policy, groups, self._starts, in_sample, rng))
        ensemble = self._ensemble
        actor = self._actor_of(policy.scores, policy.forbid, policy.names)
        order = np.resize(rng.permutation(len(self._starts)), 2 * LANES32 * _MODELS)
        points = self.whitening.projection(self._starts[order])
        trusting = Rollouts(ensemble, points, seed=0)
        wary = Rollouts(ensemble.with_pessimism(PESSIMISM), points[: len(points) // 2], seed=0)
        values, floors = (
            self.whitening.values(rollouts.finish(actor, ensemble.horizon)[0], self.discount)
            for rollouts in (trusting, wary)
        )
        by_start = np.bincount(order, values)[np.unique(order)] / np.unique_counts(order).counts
        floor = floors.mean() + values.mean() - values[: len(floors)].mean()
        floor -= self._unwitnessed(actor)
        return ValueDraws(_by_model(values), by_start, float(floor), float(wary.lost.mean()))

    def trial(self, scores: Smoother, forbid: Forbid) -> Trial:
        """Run an actor from the log's starts and, with a quarter of the weight, from its states."""
        ensemble, actor = self._ensemble, self._actor_of([scores], forbid, self.data.names)
        trusting, wary = (
            Rollouts(each, ensemble.trials, seed=0).finish(actor, ensemble.horizon)[0]
            for each in (ensemble, ensemble.with_pessimism(PESSIMISM))
        )
        value, trusting, wary = (
            self.whitening.values(_by_model(returns), self.discount)
            for returns in (
                np.split(trusting, 2)[0],
                trusting * ensemble.shares,
                wary * ensemble.shares,
            )
        )
        return Trial(float(value.mean()), trusting, float(wary.mean()) - self._unwitnessed(actor))

    def ends_as_logged(self, policy: KernelLaw) -> bool:
        """Tell whether nearly all its runs end within a few steps of a goal that the log reached.

        Then its value does not rest on the shape that the models give to that goal.
        """
        ensemble, samples = self._ensemble, self._samples
        actor = self._actor_of(policy.scores, policy.forbid, policy.names)
        ends = (samples.points + samples.increments)[samples.terminated & ~losses(samples)]
        rollouts, arrived = Rollouts(ensemble, np.split(ensemble.trials, 2)[0], seed=0), 0.0
        going = rollouts.weight[0]
        while rollouts.step < ensemble.horizon and going.mean() > 0.01:
            left = rollouts.run(actor, 1).weight[0] / max(self.discount**rollouts.step, 1e-30)
            near = cdist(rollouts.states[0], ends).min(axis=1) < _NEAR * ensemble.pace
            arrived, going = arrived + ((going - left) * near).mean(), left
        return arrived > _ARRIVING

    def _unwitnessed(self, actor: Actor) -> float:
        """Return how much of an actor's value is pay beyond any that the log saw in such states.

        Where an action was only ever taken in other states, every smooth model may credit it here
        with what it paid there.
        """
        ensemble, (index, rewards) = self._ensemble, self._witnesses
        rollouts, total = Rollouts(ensemble, np.split(ensemble.trials, 2)[0], seed=0), 0.0
        for gap in np.diff(np.geomspace(1, ensemble.horizon + 1, _LOOKS).astype(int)):
            if gap:
                states, earned, weight = (
                    a[0] for a in (rollouts.states, rollouts.earned, rollouts.weight)
                )
                best = rewards[index.query(states.astype(float), _WITNESSES)[1]].max(axis=1)
                excess = rollouts.run(actor, 1).earned[0] - earned - weight * best
                going = rollouts.weight[0] >= 0.999 * self.discount * weight
                total += (going * excess.clip(0)).mean() * (self.discount ** np.arange(gap)).sum()
                rollouts.run(actor, gap - 1)
        return total * self.whitening.reward_unit

    @cached_property
    def _witnesses(self) -> tuple[Neighbors, Array]:
        rows = at_most(_MOST_ROWS, np.arange(len(self._samples)), self._rng("witnesses"))
        return Neighbors(self._samples.points[rows].astype(float)), self._samples.rewards[rows]

    def _rng(self, purpose: str) -> np.random.Generator:
        return np.random.default_rng([self._seed, *purpose.encode()])

    def _predictions(self, outcomes: Array, rows: Array) -> Array:
        return self._first_member.expected(self._samples[rows].regressors())

    def _member(self, samples: Samples, index: int, drifts: bool) -> RegressionModel:
        rng, n = self._rng(f"member {index}"), len(samples)
        own = np.array_split(self._times.argsort(), MEMBERS)[index] if drifts else np.arange(n)
        return learn_model(samples, rng, _DRAWS, at_most(_MOST_ROWS, own, rng))

    @cached_property
    def _first_member(self) -> RegressionModel:
        return self._member(self._samples, 0, drifts=False)

    @cached_property
    def _ensemble(self) -> Ensemble:
        depth, drifts = self.diagnosis.depth, self.diagnosis.drifts
        samples, members = with_lags(self._samples, depth), []
        if not (depth or drifts):
            members.append(self._first_member)
        others = range(len(members), MEMBERS)
        members += parallel_map(lambda index: self._member(samples, index, drifts), others)
        models = [model for member in members for model in member.draws()]
        task = self.action_set, self.discount, Pessimism(0.0), self._rng("trials")
        return Ensemble(models, samples, *task, trials=LANES32 * _MODELS)

    def _actor_of(self, parts: Sequence[Smoother], forbid: Forbid, names: Sequence[str]) -> Actor:
        """Return a policy as a function of points; compiled, if that gives the same actions."""
        action_set, first = self.action_set, parts[0]
        rules = Rules(forbid, names, action_set.width)

        def exact(points: Array) -> Array:
            states = self.whitening.states(points)
            scores = np.hstack([part(states) for part in parts])
            return action_set.encode(
                action_set.decode(np.where(rules.mask(states), -np.inf, scores))
            )

        smooth = first.kernel is Gaussian and first.linear is not None and not first.neighbors
        alike = np.array_equal(first.projection.periods, self.data.periods)
        if smooth and alike and len(parts) == 1 and not forbid:
            actor = as_actor(first, self.whitening)
            points = draw(self._samples.points, 1000, self._rng("check"))
            if (np.abs(action_set.picked(actor(points)) - exact(points)) > 1e-3).mean() < 0.002:
                return actor
        return exact


def _by_model(results: Array) -> Floats:
    """Average over each model's trajectories. Blocks of them go to the models in turn."""
    return results.reshape(-1, _MODELS, LANES32).mean(axis=(0, 2), dtype=float)
