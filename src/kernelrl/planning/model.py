"""A model of the whole task, which knows where it should not be believed.

Two things make a simulated step doubtful: the posterior variance of the dynamics, against the
variance of a move; and the distance from the logged states. Past what nearly all the samples
show, each gives a trajectory a chance to get lost, and a lost one earns the worst from then on.
`caution` is how fast that chance grows.
"""

from dataclasses import dataclass

import numpy as np

from kernelrl.checks import Array
from kernelrl.compute.rollouts import ModelArrays
from kernelrl.planning.dynamics import LOG_SPREADS, Dynamics, find_surfaces, learn_dynamics
from kernelrl.planning.endings import learn_endings
from kernelrl.planning.expansion import Expansion, draw
from kernelrl.planning.samples import Samples, at_most

__all__ = ["Model", "learn_model"]

_MOST_SAMPLES = 60_000
_LEAST_DOUBT, _LEAST_REMOTENESS = 0.05, 0.5


@dataclass(frozen=True, eq=False)
class Model:
    """The parts of `compute.rollouts.ModelArrays`, and the worst reward that a step may pay."""

    dynamics: Dynamics
    ending: Expansion
    limits: Array
    surfaces: Array
    usual_doubt: float
    usual_remoteness: float
    worst_reward: float

    def arrays(self, discount: float, caution: float) -> ModelArrays:
        worst_ending = self.limits[0, len(self.dynamics.noise) + 2]
        hazards = [
            *(self.usual_doubt, caution / self.usual_doubt),
            *(self.usual_remoteness, caution / self.usual_remoteness),
            min(self.worst_reward / (1 - discount), worst_ending),
        ]
        return ModelArrays(
            self.dynamics.function.arrays,
            self.ending.arrays,
            self.limits,
            self.dynamics.noise,
            self.surfaces,
            np.array(hazards, np.float32),
        )


def learn_model(samples: Samples, rng: np.random.Generator) -> Model:
    """Learn a model. Its centres are drawn at random, so two models err in different ways."""
    ended, d = samples.terminated, samples.moves.shape[1]
    going = np.flatnonzero(ended if ended.all() else ~ended)
    rows = at_most(_MOST_SAMPLES, going, rng)
    outputs = np.column_stack([samples.moves[rows], samples.rewards[rows]])
    surfaces = find_surfaces(at_most(4000, samples.points, rng))
    dynamics = learn_dynamics(samples.inputs[rows], outputs, surfaces, rng)
    ending, seen = learn_endings(samples, dynamics.function, rng)
    doubts = (dynamics.function(draw(samples.inputs[rows], 4096, rng))[:, d + 2 :] ** 2).sum(axis=1)

    def extremes(pick: np.ufunc, side: int) -> list[float]:
        moves = 1.2 * pick(pick.reduce(samples.moves), 0)
        reach = pick(pick.reduce(samples.points), pick.reduce(samples.points + samples.moves))
        reward = pick.reduce(samples.rewards[going])
        final = pick.reduce(samples.rewards[ended]) if ended.any() else 0.0
        return [*moves, reward, LOG_SPREADS[side], final, *(1.25 * reach)]

    return Model(
        dynamics,
        ending,
        np.array([extremes(np.minimum, 0), extremes(np.maximum, 1)], np.float32),
        surfaces,
        max(float(np.quantile(doubts, 0.98)), _LEAST_DOUBT),
        max(float(np.quantile(ending.remoteness(seen), 0.99)), _LEAST_REMOTENESS),
        min(float(np.quantile(samples.rewards[going], 0.05)), 0.0),
    )
