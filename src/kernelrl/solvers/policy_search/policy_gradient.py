"""Improve a network actor by the model's derivatives (short-horizon actor-critic, Xu et al. 2022).

Each step runs the actor for a stretch from states that matter to it, and backpropagates the return
through the model. A critic, trained on the same rollouts, stands in for what follows the stretch.
One pass gives the gradient in every action at every step, where a comparison gives one direction.
"""

import numpy as np

from kernelrl.checks import Array
from kernelrl.compute.simd import LANES32
from kernelrl.laws.network import Network
from kernelrl.models.regression.choices import SATURATION
from kernelrl.models.regression.descent import Descent, fit_network
from kernelrl.models.regression.ensemble import Assessment, Ensemble, Gradients, Rollouts
from kernelrl.models.regression.expansion import Expansion, draw

__all__ = ["IMITATED", "ascend", "critic_of", "imitation"]

_WIDTH = 32
IMITATED = 4096  # states, for an actor or a critic
_IMITATING_STEPS, _CRITICISING_STEPS = 200, 100
_STRETCH, _LONGEST_STRETCH = 0.25, 128  # the first is of the horizon
_RATE, _CRITIC_RATE = 0.025, 0.01
_BATCH = 512
_STEPS_PER_ASSESSMENT = 40
_UNCLIPPED = 0.75  # the share of the trajectories whose gradients count in full


def imitation(
    points: Array, scores: Array, rng: np.random.Generator, width: int = _WIDTH
) -> Expansion:
    """Return a network actor that gives about these scores."""
    targets = scores.clip(-SATURATION, SATURATION)
    return Expansion.of(fit_network(points, targets, width, _IMITATING_STEPS, rng))


def critic_of(assessment: Assessment, rng: np.random.Generator) -> Network:
    """Return the value function of an assessed actor."""
    rows = draw(np.arange(len(assessment.values)), IMITATED, rng, assessment.chances)
    points, values = assessment.visited[rows], assessment.values[rows, None]
    return fit_network(points, values, _WIDTH, _CRITICISING_STEPS, rng)


def ascend(ensemble: Ensemble, start: Assessment, steps: int) -> Assessment:
    """Return the best actor met in so many steps from a network."""
    rng, best, current, actor = ensemble.rng, start, start, start.actor
    stretch = int(np.clip(_STRETCH * ensemble.horizon, 2, min(ensemble.span, _LONGEST_STRETCH)))
    unit = 1 / (1 - ensemble.discount)
    critic = Descent(critic_of(start, rng).times(1 / unit), 2 * steps, _CRITIC_RATE)
    descent = Descent(actor.network, steps, _RATE)
    for step in range(steps - 1, -1, -1):
        starts = ensemble.states_of(current, LANES32)
        rollouts = Rollouts(ensemble.member(step), starts, taped=stretch)
        values, slopes = critic.slopes(rollouts.run(actor, stretch).states[0])
        found = rollouts.gradients(actor, unit * values, unit * slopes)
        points, pushes = _sampled(found, rng)
        if not len(points):
            break
        descent.step(descent.forward(points), -pushes)
        early = _drawn(found.weights[..., : stretch // 2], _BATCH // 2, rng)
        batch = critic.forward(found.points[early])
        critic.step(batch, batch.outputs - found.values[early][:, None] / unit)
        actor = Expansion.of(descent.network)
        if step % _STEPS_PER_ASSESSMENT == 0:
            current = ensemble.assess(actor)
            best = current if current.score > best.score else best
    return best


def _sampled(found: Gradients, rng: np.random.Generator) -> tuple[Array, Array]:
    """Draw steps by the size of their gradients, and return their states and unit gradients.

    A trajectory on a knife's edge has a huge one, which says little of its neighbours.
    """
    lengths = np.nan_to_num(np.abs(found.pushes).sum(axis=-1), posinf=0.0)
    sizes = lengths * found.weights
    totals = sizes.sum(axis=-1, keepdims=True) + 1e-20
    sizes *= np.minimum(1, np.quantile(totals, _UNCLIPPED) / totals)
    where = _drawn(sizes, _BATCH * sizes.any(), rng)
    return found.points[where], found.pushes[where] / lengths[where][:, None]


def _drawn(chances: Array, count: int, rng: np.random.Generator) -> tuple[Array, ...]:
    places = draw(np.arange(chances.size), count, rng, chances.ravel())
    return np.unravel_index(places, chances.shape)
