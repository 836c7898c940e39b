"""A model of the whole task, which knows where it should not be believed.

Pessimism rests on two signs: the epistemic (posterior) variance of the dynamics, against the
variance of an increment; and the distance from the logged states. Past what nearly all the samples
show, each gives a trajectory a chance to get lost, and a lost one earns the worst from then on.
A reward is also marked down where its own posterior spread is unusually wide.

A model can also carry draws from its posterior: other models that the data allow as well.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.compute.rollouts import DelayLine, Limits, ModelArrays, Penalties
from kernelrl.data.episodes import reward_range
from kernelrl.models.regression.dynamics import (
    LOG_SPREADS,
    Dynamics,
    LearnDynamics,
    find_surfaces,
    learn_dynamics,
)
from kernelrl.models.regression.expansion import Expansion, draw
from kernelrl.models.regression.rewards import learn_reward
from kernelrl.models.regression.samples import Samples, at_most
from kernelrl.models.regression.termination import (
    Termination,
    extent,
    learn_switching,
    learn_termination,
)

__all__ = ["Pessimism", "RegressionModel", "learn_model"]

_MOST_SAMPLES = 60_000
_MARKDOWN = 1.0
_POOREST = 200
_TAIL = 0.12  # of the noise's size
_LEVERAGE = 15.0
_VARIANCE_MARGIN, _LEAST_DISTANCE = 6.0, 0.5


class Pessimism(NamedTuple):
    """A step's odds of getting lost at twice the usual variance, and one that never counts.

    If `lenient`, getting lost is worth a poor reward and not the worst. Sensor noise loses many
    trajectories that no plan can save, and a simulator's next steps show up a plan that flees.
    """

    slope: float
    harmless_variance: float = 0.05
    lenient: bool = False


@dataclass(frozen=True, eq=False)
class RegressionModel:
    """The parts of `compute.rollouts.ModelArrays`, and the worst reward that a step may pay."""

    dynamics: Dynamics
    reward_model: Expansion
    terminations: tuple[Termination, ...]
    extent: Expansion
    switching: Expansion
    limits: Limits
    switches: Array
    bounds: Array
    surfaces: Array
    usual_variance: float
    usual_distance: float
    usual_reward_spread: float
    worst_reward: float
    poor_reward: float
    delay_line: DelayLine
    reward_deviations: Floats
    fines: Expansion | None = None

    def draws(self) -> list["RegressionModel"]:
        """Return the draws from the posterior, or if none was asked for, the model itself.

        The chance of a costly ending hangs on the noise's far tail and on where a threshold lies in
        its gap. No log pins either down, so the draws also run from lucky to unlucky in both.
        """
        dynamics, count = self.dynamics, len(self.reward_deviations)
        lucks = np.linspace(-1, 1, count, dtype=np.float32)
        lucks *= any(kind.costly for kind in self.terminations)

        def drawn(i: int) -> RegressionModel:
            function = dynamics.function.shifted(dynamics.deviations[i])
            noise = dynamics.noise * (1 - _TAIL * lucks[i])
            return replace(
                self,
                dynamics=dynamics._replace(function=function, noise=noise),
                reward_model=self.reward_model.shifted(self.reward_deviations[i]),
                terminations=tuple(kind.drawn(i, lucks[i]) for kind in self.terminations),
            )

        return list(map(drawn, range(count))) or [self]

    def expected(self, regressors: Array) -> Array:
        """Return the mean increment and the mean reward (n, d + 1)."""
        inputs = self.dynamics.extended(regressors)
        return np.hstack([inputs[:, regressors.shape[1] :], self.reward_model(inputs)[:, :1]])

    def arrays(self, discount: float, pessimism: Pessimism) -> ModelArrays:
        variance = max(self.usual_variance, pessimism.harmless_variance)
        lost_reward = self.poor_reward if pessimism.lenient else self.worst_reward
        worst_ending = self.limits.final_reward.min()
        penalties = [
            *(variance, pessimism.slope / variance),
            *(self.usual_distance, pessimism.slope / self.usual_distance),
            min(lost_reward / (1 - discount), worst_ending),
            *(self.usual_reward_spread, _MARKDOWN * (pessimism.slope > 0)),
        ]
        return ModelArrays(
            self.dynamics.function.arrays,
            self.reward_model.arrays,
            (self.terminations[0].function.arrays, self.terminations[-1].function.arrays),
            (self.terminations[0].thresholds, self.terminations[-1].thresholds),
            len(self.terminations),
            self.extent.arrays,
            self.switching.arrays,
            self.limits,
            self.dynamics.noise,
            self.switches,
            self.bounds,
            self.surfaces,
            Penalties(*np.array(penalties, np.float32)),
            self.delay_line,
            (self.fines or self.extent).arrays,
            self.fines.weights.shape[1] if self.fines else 0,
        )


def learn_model(
    samples: Samples,
    rng: np.random.Generator,
    draws: int = 0,
    among: Array | None = None,
    learn: LearnDynamics = learn_dynamics,
) -> RegressionModel:
    """Learn a model. Its centres are drawn at random, so two models err in different ways.

    `draws` is even. Increments and rewards are fitted to the rows `among`, if any of them goes on.
    """
    ended, d = samples.terminated, samples.increments.shape[1]
    going = np.flatnonzero(ended if ended.all() else ~ended)
    chosen = going if among is None else np.intersect1d(going, among)
    rows = at_most(_MOST_SAMPLES, chosen if len(chosen) else going, rng)
    regressors = samples[rows].regressors()
    surfaces = find_surfaces(at_most(4000, samples.points, rng))
    dynamics = learn(samples[rows], rng, draws)
    reward_model, deviations = learn_reward(
        samples[rows], dynamics.increments(regressors), rng, draws
    )
    terminations = learn_termination(samples, dynamics, rng, draws)
    seen = np.vstack([kind.seen for kind in terminations])
    covered = extent(seen, d, rng)
    some = draw(regressors, 4096, rng)
    variances, probes = dynamics.variances(some), reward_model(dynamics.extended(some))[:, 1:]

    rewards = samples.rewards[going]
    poorest = samples[going[np.argsort(rewards)[:_POOREST]]].regressors()
    expected = reward_model(dynamics.extended(poorest))[:, 0]
    poor = np.quantile(rewards, 0.05)
    worst = np.clip(expected.min(), rewards.min(), poor)

    limits = (
        1.2 * _extremes(np.vstack([samples.increments[rows], np.zeros(d, np.float32)])),
        1.25 * _extremes(np.vstack([samples.points, seen[:, :d]])),
        reward_range(rewards),
        _extremes(samples.rewards[ended] if ended.any() else np.zeros(1)),
        LOG_SPREADS,
    )
    return RegressionModel(
        dynamics,
        reward_model,
        terminations,
        covered,
        learn_switching(samples[going], rng) if len(samples.switches) else covered,
        Limits(*(np.array(pair, np.float32).reshape(2, -1) for pair in limits)),
        samples.switches,
        samples.bounds,
        surfaces,
        max(_VARIANCE_MARGIN * float(np.quantile(variances, 0.99)), _LEVERAGE * dynamics.error),
        max(float(np.quantile(covered.distance(seen), 0.99)), _LEAST_DISTANCE),
        float(np.quantile(np.abs(probes).sum(axis=1), 0.9)),
        min(float(worst), 0.0),
        min(float(poor), 0.0),
        samples.delay_line,
        deviations,
    )


def _extremes(values: Array) -> Array:
    return np.array([values.min(axis=0), values.max(axis=0)])
