"""The learnt models of a task as solvers use them: rollouts, trials and the model interface."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.compute.adjoints import backpropagate
from kernelrl.compute.jit import Loop
from kernelrl.compute.neighbors import Neighbors
from kernelrl.compute.rollouts import Taped, Trajectories, advance
from kernelrl.compute.simd import LANES32, aligned
from kernelrl.compute.threads import over_rows
from kernelrl.laws.actions import ActionSet
from kernelrl.models.interface import Outcomes
from kernelrl.models.regression.actors import actor_basis
from kernelrl.models.regression.choices import Examples
from kernelrl.models.regression.expansion import Expansion, draw, from_blocks, to_blocks
from kernelrl.models.regression.model import Pessimism, RegressionModel
from kernelrl.models.regression.samples import Samples, at_most

__all__ = ["Actor", "Assessment", "Ensemble", "LearntSteps", "Rollouts", "at_each"]

#: Maps points (n, d) to action scores (n, k). An `Expansion` runs inside the compiled loop.
Actor = Callable[[Array], Array]

_HORIZONS = 2.5  # in units of 1 / (1 - discount); the rest is extrapolated
_LONGEST = 1500
_WEIGHT_OF_STARTS = 0.75
_SHARES = 0.7, 0.2  # of the states to improve at: those that the actor visits, and starts
_SHAKE, _SHAKE_OF_STARTS = 0.04, 0.3  # of the gap between two states, or two starts
_MOST_LOGGED, _NEIGHBOR = 20_000, 6  # the distance from the data is to this nearest sample


@dataclass(frozen=True, eq=False)
class Assessment:
    """How an actor fared from the trial starts, and where it went.

    Attributes:
        worth: each trial's return, weighted so that the mean is the actor's score.
        lost: the discounted share of the trials from episodes' starts that got lost.
        visited, chances, values: states on the way, how much each counts, and the return from it.
    """

    actor: Expansion
    worth: Array
    lost: float
    visited: Array
    chances: Array
    values: Array

    @property
    def score(self) -> float:
        return float(self.worth.mean(dtype=float))

    def lead(self, other: "Assessment") -> tuple[float, float]:
        """Return by how much this score is above the other, and the standard error of that."""
        gaps = (self.worth - other.worth).astype(float)
        return float(gaps.mean()), float(gaps.std() / len(gaps) ** 0.5)


class Gradients(NamedTuple):
    """For each (block, lane, step): the state, its weight, ∂V/∂scores and the value V."""

    points: Array
    weights: Array
    pushes: Array
    values: Array


class Ensemble:
    """Models of one task, which share the trajectories among them.

    `barred` maps points to the mask of forbidden actions, where there are rules. `trials` start
    where episodes do, and as many from any logged state.
    """

    def __init__(
        self,
        models: Sequence[RegressionModel],
        samples: Samples,
        action_set: ActionSet,
        discount: float,
        pessimism: Pessimism,
        rng: np.random.Generator,
        barred: Callable[[Array], Array] | None = None,
        time_limit: float = np.inf,
        trials: int = 128,
    ) -> None:
        self.models, self.samples, self.action_set = models, samples, action_set
        self.discount, self.rng, self.barred = discount, rng, barred
        self.arrays = [model.arrays(discount, pessimism) for model in models]
        self.horizon = int(np.clip(_HORIZONS / (1 - discount), 4, _LONGEST))
        #: How far trials run. Beyond a task's time limit the model's errors would only pile up.
        self.span = int(np.clip(time_limit, self.horizon // 5 + 4, self.horizon))
        firsts = draw(samples.points[samples.firsts], trials, rng)
        self.trials = np.vstack([firsts, draw(samples.points, trials, rng)])
        #: What each trial counts for.
        self.shares = np.repeat([2 * _WEIGHT_OF_STARTS, 2 - 2 * _WEIGHT_OF_STARTS], trials)
        self._trial_seed = int(rng.integers(2**30))
        #: Amends the examples that any actor is taught.
        self.anchored: Callable[[Examples], Examples] = lambda examples: examples
        self.idle = self.blank(2)
        #: The typical length of a step, in whitened units.
        self.pace = (
            float(np.median(np.linalg.norm(draw(samples.increments, 1000, rng), axis=1))) + 1e-9
        )

    def with_pessimism(self, pessimism: Pessimism) -> "Ensemble":
        other = copy(self)
        other.arrays = [model.arrays(self.discount, pessimism) for model in self.models]
        return other

    def member(self, turn: int) -> "Ensemble":
        """Return the model alone whose turn it is."""
        other, i = copy(self), turn % len(self.models)
        other.models, other.arrays = [self.models[i]], [self.arrays[i]]
        return other

    def trusting(self, model: RegressionModel) -> "Ensemble":
        """Return another model of the task, alone and with no pessimism."""
        other = copy(self)
        other.models = [model]
        return other.with_pessimism(Pessimism(0.0))

    def undiscounted(self) -> "Ensemble":
        """Return the models whose returns are plain sums, with no pessimism."""
        other = self.with_pessimism(Pessimism(0.0))
        other.discount = 1.0
        return other

    def without_noise(self) -> "Ensemble":
        other = copy(self)
        other.arrays = [arrays._replace(noise=0 * arrays.noise) for arrays in self.arrays]
        return other

    def blank(self, count: int, points: Array | None = None) -> Expansion:
        """Return an actor with up to `count` centres, whose scores are all 0."""
        points = self.samples.points if points is None else points
        return actor_basis(points, np.eye(points.shape[1]), count, self.action_set.width, self.rng)

    def states_of(self, assessment: Assessment, count: int) -> Array:
        """Draw states that matter to an actor: most that it visits, some starts, some logged ones.

        All are shaken, or an actor would learn the few trajectories of the trials by heart.
        """
        rng, logged = self.rng, self.samples.points
        own, starts = (int(share * count) for share in _SHARES)

        def shaken(points: Array, pool: Array, size: float) -> Array:
            return points + size * (draw(pool, len(points), rng) - draw(pool, len(points), rng))

        firsts = logged[self.samples.firsts]
        parts = [
            draw(assessment.visited, own, rng, assessment.chances),
            shaken(draw(firsts, starts, rng), firsts, _SHAKE_OF_STARTS),
            draw(logged, count - own - starts, rng),
        ]
        return shaken(np.vstack(parts), logged, _SHAKE)

    def assess(self, actor: Expansion) -> Assessment:
        """Run the trials, which have the same starts and noise for every actor."""
        rollouts, stages = Rollouts(self, self.trials, seed=self._trial_seed), []
        half = len(self.trials) // 2
        while rollouts.step < 0.8 * self.span:
            gap = int(self.rng.integers(1, 3 + rollouts.step // 4 + self.span // 60))
            gap = min(gap, int(np.ceil(0.8 * self.span)) - rollouts.step)
            # Late states count for more than their discount says, since the task goes on.
            chance = gap * self.discount ** (-0.5 * rollouts.step) if self.discount else 1.0
            stages.append((rollouts.states[0], rollouts.earned[0], rollouts.weight[0], chance))
            rollouts.run(actor, gap)
        returns = rollouts.finish(actor, self.span)[0]
        visited, earned, weights, chances = map(np.array, zip(*stages, strict=True))
        alive, shares = weights > 0.01, self.shares
        return Assessment(
            actor,
            returns * shares,
            float(rollouts.lost[0, :half].mean()),
            visited[alive],
            (weights * chances[:, None] * shares)[alive],
            (returns - earned)[alive] / weights[alive],
        )


class Rollouts:
    """Trajectories from n starts, in one or more branches that meet the same noise.

    Branch b holds the action `held[b]` (n, k) for the first `holds` steps. `linear` (n, k, d + 1)
    adds a linear policy of its own to each start's actor. Results have the shape (branches, n).
    """

    def __init__(
        self,
        ensemble: Ensemble,
        starts: Array,
        *,
        held: Array | None = None,
        holds: Array | int = 0,
        linear: Array | None = None,
        seed: int | None = None,
        nudged: int = 0,
        replayed: int = 0,
        taped: int = 0,
    ) -> None:
        self._ensemble, self._size, self.step = ensemble, len(starts), 0
        n, k = len(starts), ensemble.action_set.width
        firsts = np.zeros((1, n, k)) if held is None else held
        self._branches, blocks = len(firsts), -(-n // LANES32)
        rng = ensemble.rng if seed is None else np.random.default_rng(seed)
        seeds = rng.integers(2**20, size=blocks) * len(ensemble.models) + np.arange(blocks)

        def each_branch(rows: Array) -> Array:
            return np.tile(to_blocks(rows.reshape(n, -1)), (self._branches, 1))

        def zeros(columns: int) -> Array:
            return np.zeros((self._branches * blocks, columns * LANES32), np.float32)

        def each_step(steps: int, columns: int) -> Array:
            return aligned((self._branches * blocks, steps, columns * LANES32), np.float32)

        recorded = Taped.INPUTS + len(ensemble.models[0].reward_model.offset)
        self._arrays = Trajectories(
            states=each_branch(starts),
            earned=zeros(1),
            weight=each_branch(np.ones(n)),
            lost=zeros(1),
            held=np.vstack([to_blocks(first) for first in firsts]),
            holds=each_branch(np.zeros(n) + holds),
            barred=zeros(k),
            gains=zeros(0) if linear is None else each_branch(linear),
            seeds=np.tile(seeds, self._branches),
            lags=zeros(ensemble.samples.lags.shape[1]),
            nudges=each_step(nudged, k),
            replayed=each_step(replayed, k + starts.shape[1] + 1),
            tape=each_step(taped, recorded),
        )

    @property
    def states(self) -> Array:
        return self._unpack(self._arrays.states)

    @property
    def earned(self) -> Array:
        return self._unpack(self._arrays.earned)[..., 0]

    @property
    def weight(self) -> Array:
        return self._unpack(self._arrays.weight)[..., 0]

    @property
    def lost(self) -> Array:
        return self._unpack(self._arrays.lost)[..., 0]

    def restart(
        self, starts: Array, nudges: Array | None = None, replayed: Array | None = None
    ) -> "Rollouts":
        """Begin again in one branch, with `Trajectories`' arrays as (blocks, steps, ..., 64)."""
        arrays, self.step = self._arrays, 0
        for room, given in (arrays.nudges, nudges), (arrays.replayed, replayed):
            room[:] = 0 if given is None else given.reshape(room.shape)
        arrays.states[:], arrays.tape[:] = to_blocks(starts), 0
        arrays.earned[:], arrays.lost[:], arrays.weight[:] = 0, 0, 1
        return self

    def run(self, actor: Actor, steps: int) -> "Rollouts":
        """Take more steps."""
        ensemble, arrays = self._ensemble, self._arrays
        if isinstance(actor, Expansion) and ensemble.barred is None:
            self._advance(actor, steps)
            return self
        for _ in range(steps):
            points = from_blocks(arrays.states, len(arrays.states) * LANES32)
            if ensemble.barred is not None:
                arrays.barred[:] = to_blocks(ensemble.barred(points))
            if not isinstance(actor, Expansion):
                arrays.held[:], arrays.holds[:] = to_blocks(actor(points)), np.inf
            self._advance(actor if isinstance(actor, Expansion) else ensemble.idle, 1)
        return self

    def finish(self, actor: Actor, horizon: int) -> Array:
        """Run to the horizon, and return the returns as if the last stretch repeated for ever."""
        self.run(actor, max(0, int(0.8 * horizon) - self.step))
        earned, weight, stretch = self.earned, self.weight, max(1, horizon - self.step)
        self.run(actor, stretch)
        spent = np.maximum(weight - self.weight, weight * (1 - self._ensemble.discount**stretch))
        return self.earned + self.weight * (self.earned - earned) / (spent + 1e-12)

    def gradients(self, actor: Expansion, values: Array, slopes: Array) -> Gradients:
        """Backpropagate through the taped steps, from the values and slopes where they ended."""
        ensemble, tape, (_, d) = self._ensemble, self._arrays.tape, slopes.shape
        blocks, steps, k = len(tape), tape.shape[1], ensemble.action_set.width
        out = aligned((blocks, steps, k + 1, LANES32), np.float32)
        beyond = to_blocks(np.column_stack([slopes, values]))
        task = actor.arrays, ensemble.discount, self._arrays, beyond
        self._share(backpropagate, 2 * steps, actor, *task, float(ensemble.horizon), out)
        records = tape.reshape(blocks, steps, -1, LANES32).transpose(0, 3, 1, 2)
        found = out.transpose(0, 3, 1, 2)
        points = records[..., Taped.INPUTS : Taped.INPUTS + d]
        return Gradients(points, records[..., Taped.WEIGHT], found[..., :k], found[..., k])

    def _advance(self, actor: Expansion, steps: int) -> None:
        ensemble, span = self._ensemble, (self.step, self.step + steps)
        task = actor.arrays, ensemble.action_set.table, ensemble.discount, self._arrays, span
        self._share(advance, steps, actor, *task)
        self.step += steps

    def _share(self, loop: Loop, steps: int, actor: Expansion, *task: Any) -> None:
        """Run a loop over the blocks, each on its own model."""
        ensemble = self._ensemble

        def run(start: int, stop: int) -> None:
            for member, model in enumerate(ensemble.arrays):
                loop(start, stop, model, (member, len(ensemble.arrays)), *task)

        cost = steps * (actor.cost + ensemble.models[0].dynamics.function.cost)
        over_rows(run, len(self._arrays.seeds), cost)

    def _unpack(self, blocks: Array) -> Array:
        rows = from_blocks(blocks, len(blocks) * LANES32).copy()
        return rows.reshape(self._branches, -1, rows.shape[1])[:, : self._size]


@dataclass(frozen=True)
class LearntSteps:
    """The regression models behind the model interface. A step is `hold` of the task's.

    If `curious`, the reward is not the task's but the distance from the data.
    """

    ensemble: Ensemble
    hold: int
    curious: bool = False

    @property
    def discount(self) -> float:
        return self.ensemble.discount**self.hold

    def step(self, states: Array, actions: Array) -> Outcomes:
        ensemble = self.ensemble
        rollouts = Rollouts(ensemble, states, held=at_each(states, actions), holds=self.hold)
        ends = rollouts.run(ensemble.idle, self.hold).states.transpose(1, 0, 2)
        rewards = (
            self._distance_from_data(ends) if self.curious else rollouts.earned.T.astype(float)
        )
        continuation = np.minimum(rollouts.weight.T / (self.discount or 1.0), 1)
        return Outcomes(rewards, continuation, ends[:, :, None])

    def embed(self, states: Array) -> Floats:
        return states.astype(float)  # they are whitened already

    def _distance_from_data(self, states: Array) -> Floats:
        logged = at_most(_MOST_LOGGED, self.ensemble.samples.points, self.ensemble.rng)
        points = self.embed(states.reshape(-1, states.shape[-1]))
        squared = Neighbors(self.embed(logged)).query(points, _NEIGHBOR)[0]
        return np.sqrt(squared[:, -1]).reshape(states.shape[:-1])


def at_each(states: Array, actions: Array) -> Array:
    """Return each of the actions (A, k) at each of n states, as `Rollouts` holds them."""
    return np.broadcast_to(actions[:, None], (len(actions), len(states), actions.shape[1]))
