"""A model of the whole task, which knows where it should not be believed.

Two things make a simulated step doubtful: the posterior variance of the dynamics, against the
variance of a move; and the distance from the logged states. Past what nearly all the samples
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
from kernelrl.planning.dynamics import LOG_SPREADS, Dynamics, find_surfaces, learn_dynamics
from kernelrl.planning.events import Endings, extent, learn_endings, learn_switching
from kernelrl.planning.expansion import Expansion, draw
from kernelrl.planning.rewards import learn_payment
from kernelrl.planning.samples import Samples, at_most

__all__ = ["Caution", "Model", "learn_model"]

_MOST_SAMPLES = 60_000
_WARINESS = 1.0
_POOREST = 200
_LEVERAGE = 15.0
_DOUBT_MARGIN, _LEAST_REMOTENESS = 6.0, 0.5


class Caution(NamedTuple):
    """A step's odds of getting lost at twice the usual doubt, and a doubt that never counts."""

    slope: float
    harmless_doubt: float = 0.05


@dataclass(frozen=True, eq=False)
class Model:
    """The parts of `compute.rollouts.ModelArrays`, and the worst reward that a step may pay."""

    dynamics: Dynamics
    payment: Expansion
    endings: tuple[Endings, ...]
    extent: Expansion
    switching: Expansion
    limits: Limits
    switches: Array
    bounds: Array
    surfaces: Array
    usual_doubt: float
    usual_remoteness: float
    usual_unsureness: float
    worst_reward: float
    delay_line: DelayLine
    payment_deviations: Floats

    def draws(self) -> list["Model"]:
        """Return the draws from the posterior, or if none was asked for, the model itself."""
        moving = self.dynamics
        return [
            replace(
                self,
                dynamics=moving._replace(function=moving.function.shifted(moving.deviations[i])),
                payment=self.payment.shifted(self.payment_deviations[i]),
                endings=tuple(
                    kind._replace(function=kind.function.shifted(kind.deviations[i]))
                    for kind in self.endings
                ),
            )
            for i in range(len(moving.deviations))
        ] or [self]

    def extended(self, causes: Array) -> Array:
        """Return the inputs of `payment`: the causes, and then the mean moves."""
        return np.hstack([causes, self.dynamics.moves(causes)])

    def expected(self, causes: Array) -> Array:
        """Return the mean move and the mean reward (n, d + 1)."""
        inputs = self.extended(causes)
        return np.hstack([inputs[:, causes.shape[1] :], self.payment(inputs)[:, :1]])

    def arrays(self, discount: float, caution: Caution) -> ModelArrays:
        doubt = max(self.usual_doubt, caution.harmless_doubt)
        worst_ending = self.limits.final_reward.min()
        penalties = [
            *(doubt, caution.slope / doubt),
            *(self.usual_remoteness, caution.slope / self.usual_remoteness),
            min(self.worst_reward / (1 - discount), worst_ending),
            *(self.usual_unsureness, _WARINESS * (caution.slope > 0)),
        ]
        return ModelArrays(
            self.dynamics.function.arrays,
            self.payment.arrays,
            (self.endings[0].function.arrays, self.endings[-1].function.arrays),
            (self.endings[0].cliffs, self.endings[-1].cliffs),
            len(self.endings),
            self.extent.arrays,
            self.switching.arrays,
            self.limits,
            self.dynamics.noise,
            self.switches,
            self.bounds,
            self.surfaces,
            Penalties(*np.array(penalties, np.float32)),
            self.delay_line,
        )


def learn_model(
    samples: Samples, rng: np.random.Generator, draws: int = 0, among: Array | None = None
) -> Model:
    """Learn a model. Its centres are drawn at random, so two models err in different ways.

    `draws` is even. The moves and rewards are fitted to the rows `among`, if any of them goes on.
    """
    ended, d = samples.terminated, samples.moves.shape[1]
    going = np.flatnonzero(ended if ended.all() else ~ended)
    chosen = going if among is None else np.intersect1d(going, among)
    rows = at_most(_MOST_SAMPLES, chosen if len(chosen) else going, rng)
    causes = samples[rows].causes()
    surfaces = find_surfaces(at_most(4000, samples.points, rng))
    dynamics = learn_dynamics(samples[rows], rng, draws)
    payment, deviations = learn_payment(samples[rows], dynamics.moves(causes), rng, draws)
    endings = learn_endings(samples, dynamics, rng, draws)
    seen = np.vstack([kind.seen for kind in endings])
    covered = extent(seen, d, rng)
    some = draw(causes, 4096, rng)
    doubts, probes = dynamics.doubts(some), payment(np.hstack([some, dynamics.moves(some)]))[:, 1:]

    rewards = samples.rewards[going]
    reward_limits, worst = (rewards.min(), rewards.max()), np.quantile(rewards, 0.05)
    if draws:  # Getting lost must be no way out of any state, since no later step will tell.
        poorest = samples[going[np.argsort(rewards)[:_POOREST]]].causes()
        expected = payment(np.hstack([poorest, dynamics.moves(poorest)]))[:, 0]
        reward_limits, worst = reward_range(rewards), np.clip(expected.min(), rewards.min(), worst)

    limits = (
        1.2 * _extremes(np.vstack([samples.moves[rows], np.zeros(d, np.float32)])),
        1.25 * _extremes(np.vstack([samples.points, seen[:, :d]])),
        reward_limits,
        _extremes(samples.rewards[ended] if ended.any() else np.zeros(1)),
        LOG_SPREADS,
    )
    return Model(
        dynamics,
        payment,
        endings,
        covered,
        learn_switching(samples[going], rng) if len(samples.switches) else covered,
        Limits(*(np.array(pair, np.float32).reshape(2, -1) for pair in limits)),
        samples.switches,
        samples.bounds,
        surfaces,
        max(_DOUBT_MARGIN * float(np.quantile(doubts, 0.99)), _LEVERAGE * dynamics.error),
        max(float(np.quantile(covered.remoteness(seen), 0.99)), _LEAST_REMOTENESS),
        float(np.quantile(np.abs(probes).sum(axis=1), 0.9)),
        min(float(worst), 0.0),
        samples.delay_line,
        deviations,
    )


def _extremes(values: Array) -> Array:
    return np.array([values.min(axis=0), values.max(axis=0)])
