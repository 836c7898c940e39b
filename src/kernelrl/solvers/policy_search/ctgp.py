"""Policy iteration by CTGP on a learnt model (Ohnishi et al., 2018), with one step as unit time.

The model's increments Δ give the diffusion with the same first two moments: the drift h = E Δ and
the covariance A = E Δ Δ'. With w the discount times the chance of going on, a policy's value obeys

    (1 - w) V - w h·∇V - w tr(A ∇²V) / 2 = r,

and the update (C.2) prefers the actions with a greater r + w (V + h·∇V). V and ∇V are taken
where the policy's own step ends, since a step is not short.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.compute.placement import mixed_centres
from kernelrl.kernels import Gaussian
from kernelrl.models.regression.choices import Examples
from kernelrl.models.regression.ensemble import Assessment, Ensemble, Rollouts
from kernelrl.models.regression.expansion import Expansion
from kernelrl.rkhs.collocation import Multilevel, collocate
from kernelrl.rkhs.functionals import Functionals
from kernelrl.rkhs.gaussian_process import ExactGP
from kernelrl.rkhs.learning import Batch
from kernelrl.solvers.policy_search.policy_iteration import fit_actor, rebuilt

__all__ = ["improve_by_ctgp", "value_functions"]

_PROCESS = ExactGP(noise=0.03)
_WIDTHS = 4.0, 2.0, 1.0, 0.5  # in standard deviations of the states
_SAMPLES, _STATES = 900, 3000  # for the value function, and for the update
_DRAWS = 8  # of a step's noise
_MOST_LISTED, _TRIED = 16, 8  # actions that are all tried; or else how many are
_NUDGES = 0.05, 0.5  # of a continuous action, whose range is 2
_STRIDES, _PATIENCE = (1.0, 0.3), 2


class _Steps(NamedTuple):
    """The means of one step from n states under B actions: (B, n), and (B, n, d) for `drift`."""

    rewards: Floats
    weights: Floats
    drift: Floats
    covariance: Floats


def improve_by_ctgp(ensemble: Ensemble, first: Assessment, rounds: int, centres: int) -> Assessment:
    """Return the best of the rounds' actors, as judged on the model."""
    history: list[Assessment] = []
    for _ in range(rounds):
        current = history[-1] if history else first
        history.append(max(_updates(ensemble, current, centres), key=lambda new: new.score))
        scores = [assessment.score for assessment in history]
        if len(scores) - np.argmax(scores) > _PATIENCE:
            break
    return history[int(np.argmax(scores))]


def value_functions(
    ensemble: Ensemble, actor: Expansion, points: Array, mean: float
) -> Iterator[Multilevel]:
    """Yield the actor's value less the prior `mean`, learnt at these points, after each width."""
    steps = _steps(ensemble, points, ensemble.action_set.picked(actor(points))[None])
    rewards, weights, drift, covariance = (part[0] for part in steps)
    motion = np.hstack([drift, covariance.reshape(len(points), -1) / 2])
    factors = np.column_stack([1 - weights, -weights[:, None] * motion])
    equations = Functionals(points.astype(float)[:, None], factors[:, None])
    batch = Batch(equations, rewards - (1 - weights) * mean)
    return collocate(map(Gaussian, _WIDTHS), _PROCESS, batch)


def _updates(ensemble: Ensemble, current: Assessment, centres: int) -> Iterator[Assessment]:
    """Yield actors that move towards the greedy policy of each estimate of the value."""
    actor, points = current.actor, ensemble.states_of(current, _STATES)
    mean, tried = float(current.values.mean()), _actions_to_try(ensemble, actor(points))
    rows = np.unique(mixed_centres(points, _SAMPLES, _SAMPLES // 2, ensemble.rng))
    steps, origin = _steps(ensemble, points, tried), None
    ends, moves = points + steps.drift[0], steps.drift - steps.drift[0]
    for value in value_functions(ensemble, actor, points[rows], mean):
        ahead = mean + value.values(ends) + (moves * value.gradients(ends)).sum(axis=2)
        returns = steps.rewards + steps.weights * ahead
        stakes = np.sqrt(np.ptp(returns, axis=0)) + 1e-9
        best = tried[returns.argmax(axis=0), np.arange(len(points))]
        examples = Examples(points, best, stakes / stakes.mean())
        origin = origin or rebuilt(ensemble, actor, examples, centres)
        step = fit_actor(origin, ensemble.action_set.table, examples, 2).weights - origin.weights
        for stride in _STRIDES:
            yield ensemble.assess(origin.with_weights(origin.weights + stride * step))


def _actions_to_try(ensemble: Ensemble, scores: Array) -> Array:
    """Return (B, n, k): the actor's own actions, and then all others or some near its own."""
    action_set, rng, (n, k) = ensemble.action_set, ensemble.rng, scores.shape
    own = action_set.picked(scores)[None]
    if action_set.is_list and k <= _MOST_LISTED:
        return np.concatenate([own, np.broadcast_to(np.eye(k)[:, None], (k, n, k))])
    sizes = np.geomspace(*_NUDGES, _TRIED // 2)[:, None, None]
    nudges = sizes * rng.choice([-1, 1], (_TRIED // 2, n, k))
    nudged, others = own + np.concatenate([nudges, -nudges]), action_set.random(_TRIED * n, rng)
    tried = np.where(action_set.ranged, nudged, others.reshape(nudged.shape))
    return np.concatenate([own, action_set.picked(tried.reshape(-1, k)).reshape(tried.shape)])


def _steps(ensemble: Ensemble, points: Array, actions: Array) -> _Steps:
    """Every action meets the same draws of the noise."""
    starts, held = np.tile(points, (_DRAWS, 1)), np.tile(actions, (1, _DRAWS, 1))
    rollouts = Rollouts(ensemble, starts, held=held, holds=1).run(ensemble.idle, 1)
    shape = len(actions), _DRAWS, len(points)
    moves = (rollouts.states - starts).reshape(*shape, -1).astype(float)
    rewards, weights = (
        part.reshape(shape).mean(axis=1, dtype=float) for part in (rollouts.earned, rollouts.weight)
    )
    squares = np.einsum("bkni,bknj->bnij", moves[:1], moves[:1]) / _DRAWS
    return _Steps(rewards, weights, moves.mean(axis=1), squares)
