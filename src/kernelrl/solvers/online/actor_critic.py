"""An actor-critic that learns while it acts, by stochastic value gradients (Heess et al. 2015).

Each update runs the actor, with noise, for four steps of `replay` from real states. The critic
regresses on their returns, which end in a lagging copy of itself, and the actor climbs those
returns' gradients. So both rest on real steps, and not on a long simulation.
"""

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.compute.simd import LANES32
from kernelrl.data.transitions import Transitions
from kernelrl.laws.smoother import Smoother
from kernelrl.models.regression.actors import as_actor
from kernelrl.models.regression.descent import Descent, random_network
from kernelrl.models.regression.ensemble import Rollouts
from kernelrl.models.regression.expansion import Expansion, draw
from kernelrl.solvers.online.replay import Replay, smooth_model
from kernelrl.solvers.policy_search.planner import Planner
from kernelrl.solvers.policy_search.policy_gradient import IMITATED, imitation

__all__ = ["ActorCritic"]

_STRETCH, _STARTS = 4, 2 * LANES32
_WIDTH, _CRITIC_WIDTH = 48, 64
_RATE, _DECAY = 0.003, 0.01
_LAG, _AVERAGING = 0.05, 0.02  # how fast the critic's copy follows it, and the actor's average
_NOISE, _PERSISTENCE = 0.4, 0.5  # of the scores; the second is between real steps
_UNIT = 0.1  # of the critic's output, in values of a typical reward
_UNCLIPPED = 0.9  # the share of the gradients that count in full
_RESTRAINT = 0.01  # on large scores, where the noise would no longer change the action


class ActorCritic:
    """Gives noisy scores for the copies of a task. `scores` are those without the noise."""

    def __init__(self, planner: Planner) -> None:
        ensemble, whitening = planner.ensemble, planner.whitening
        self._rng, self._noise, d = ensemble.rng, np.zeros(1), ensemble.trials.shape[1]
        actor = random_network(d, _WIDTH, ensemble.action_set.width, self._rng)
        critic = random_network(d, _CRITIC_WIDTH, 1, self._rng)
        mean = whitening.reward_offset / (1 - ensemble.discount)
        self.scores = Smoother.of_network(whitening.projection, actor)
        self._values = Smoother.of_network(whitening.projection, critic.plus(mean))

    def __call__(self, states: Floats) -> Floats:
        scores = self.scores(states)
        fresh = self._rng.standard_normal(scores.shape)
        self._noise = _PERSISTENCE * self._noise + (1 - _PERSISTENCE**2) ** 0.5 * fresh
        return scores + _NOISE * self._noise

    def imitate(self, scores: Smoother, planner: Planner) -> None:
        """Go on from another policy."""
        ensemble, whitening = planner.ensemble, planner.whitening
        known = ensemble.assess(as_actor(scores, whitening))
        logged = draw(ensemble.samples.points, IMITATED, self._rng)
        points = np.vstack([ensemble.states_of(known, IMITATED), logged])
        pupil = imitation(points, known.actor(points), self._rng, _WIDTH)
        self.scores = Smoother.of_network(whitening.projection, pupil.network)

    def adopt(self, planner: Planner) -> None:
        """Switch to a new model, and to its units. This comes before `learn`."""
        ensemble, whitening = planner.ensemble, planner.whitening
        model = smooth_model(ensemble.models[0], ensemble.samples, whitening, self._rng)
        self._ensemble, self._whitening = ensemble.trusting(model), whitening
        steps, limits = 1 / (1 - ensemble.discount), model.limits
        self._unit = _UNIT * steps * (float(np.sqrt((ensemble.samples.rewards**2).mean())) or 1.0)
        self._scale = self._unit * whitening.reward_unit
        self._offset = steps * whitening.reward_offset
        extremes = np.add.outer(
            np.append(steps * limits.reward, 0), np.append(limits.final_reward, 0)
        )
        self._range = extremes.min(), extremes.max()
        actor, critic = (as_actor(f, whitening).network for f in (self.scores, self._values))
        critic = critic.plus(-self._offset).times(1 / self._scale)
        self._actor, self._average, self._critic, self._copy = (
            Descent(network, np.inf, _RATE, _DECAY) for network in (actor, actor, critic, critic)
        )

    def learn(self, data: Transitions, updates: int) -> None:
        """Update the critic and the actor so many times."""
        ensemble, whitening, unit = self._ensemble, self._whitening, self._unit
        replay = Replay(whitening.samples(data), ensemble.models[0], self._rng)
        starts = np.zeros((_STARTS, ensemble.trials.shape[1]))
        rollouts = Rollouts(ensemble, starts, replayed=_STRETCH, taped=_STRETCH)
        for _ in range(updates):
            actor = Expansion.of(self._actor.network)
            starts, replayed = replay.draw(_STARTS, _STRETCH, _NOISE)
            rollouts.restart(starts, replayed=replayed).run(actor, _STRETCH)
            values, slopes = self._copy.slopes(rollouts.states[0])
            found = rollouts.gradients(actor, (unit * values).clip(*self._range), unit * slopes)
            self._update(*(part.reshape(_STARTS * _STRETCH, -1) for part in found))
        critic = self._critic.network.times(self._scale).plus(self._offset)
        self.scores = Smoother.of_network(whitening.projection, self._average.network)
        self._values = Smoother.of_network(whitening.projection, critic)

    def _update(self, points: Array, weights: Array, pushes: Array, values: Array) -> None:
        lengths, rank = np.linalg.norm(pushes, axis=1), int(_UNCLIPPED * len(pushes))
        pushes = pushes / np.maximum(lengths, np.partition(lengths, rank)[rank] + 1e-9)[:, None]
        batch = self._actor.forward(points)
        restraint = _RESTRAINT * batch.outputs * np.abs(batch.outputs)
        self._actor.step(batch, weights * (restraint - pushes))
        self._average.follow(self._actor, _AVERAGING)
        batch = self._critic.forward(points)
        self._critic.step(batch, weights * (batch.outputs - values / self._unit))
        self._copy.follow(self._critic, _LAG)
