"""Search among linear policies on the model: for return, or for what the model does not know.

A linear policy is a matrix of gains (k, d + 1), whose scores are gains @ (point, 1).
"""

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.models.regression.ensemble import Ensemble, Rollouts
from kernelrl.models.regression.expansion import Expansion, draw
from kernelrl.models.regression.model import Pessimism
from kernelrl.solvers.policy_search.regulators import regulators

__all__ = ["explorers", "linear_actor", "with_gains"]

_POPULATION, _EXPLORERS = 64, 16
_STARTS = 8
_GENERATIONS = 6
_EXPLORING_PESSIMISM = Pessimism(5e-4)


def linear_actor(ensemble: Ensemble, centres: int, effort: float) -> Expansion:
    """Refine the best of the regulators and some random policies."""
    first = np.vstack([regulators(ensemble), _random(ensemble, _POPULATION)])[:_POPULATION]
    gains = first[_returns(ensemble, first, round(2 * _STARTS * effort)).argmax()]
    return with_gains(ensemble.blank(centres), _evolved(ensemble, gains, effort))


def explorers(ensemble: Ensemble) -> Floats:
    """Return the random linear policies (n, k, d + 1) that go furthest beyond the data.

    Feedback, unlike random actions, can pump energy into a system or hold it far from rest.
    """
    population = 1.3 * _random(ensemble, 2 * _POPULATION)
    rollouts = _rollouts(
        ensemble.with_pessimism(_EXPLORING_PESSIMISM), population, ensemble.trials[:2]
    )
    lost = rollouts.run(ensemble.idle, ensemble.span // 2).lost.reshape(2, -1).mean(axis=0)
    return population[np.argsort(-lost, kind="stable")[:_EXPLORERS]]


def _evolved(ensemble: Ensemble, gains: Floats, effort: float) -> Floats:
    """Improve a linear policy's gains by natural evolution strategies.

    The search distribution is a Gaussian with a full covariance (Glasmachers et al. 2010).
    `effort` multiplies both the generations and the starts from which each policy is tried.
    """
    rng, means, size = ensemble.rng, [gains], gains.size
    spread = 0.4 * np.sqrt((gains**2).mean())
    # Among very many gains, a few dozen samples can only search a subspace.
    factor = spread * (rng.standard_normal((size, 256)) / 16 if size > 256 else np.eye(size))
    utilities = np.maximum(np.log((_POPULATION / 2 + 1) / np.arange(1, _POPULATION + 1)), 0)
    utilities = utilities / utilities.sum() - 1 / _POPULATION
    for _ in range(round(_GENERATIONS * effort)):
        half = rng.standard_normal((_POPULATION // 2, factor.shape[1]))
        draws = np.vstack([half, -half])
        population = means[-1] + (draws @ factor.T).reshape(-1, *gains.shape)
        returns = _returns(ensemble, population, round(_STARTS * effort))
        ranked = draws[np.argsort(-returns, kind="stable")]
        means.append(means[-1] + (factor @ (utilities @ ranked)).reshape(gains.shape))
        values, vectors = np.linalg.eigh((ranked.T * utilities) @ ranked)
        stretches = 0.9 ** (1 / effort) * np.exp(values * min(0.5, 7.5 / size))
        factor = factor @ (vectors * stretches) @ vectors.T
    return means[_returns(ensemble, np.array(means), 8 * _STARTS).argmax()]


def with_gains(actor: Expansion, gains: Floats) -> Expansion:
    """Return the actor plus a linear policy."""
    weights = actor.weights.copy()
    weights[0] += gains @ np.append(actor.offset, 1)
    weights[1 : gains.shape[1]] += gains[:, :-1].T
    return actor.with_weights(weights)


def _random(ensemble: Ensemble, count: int) -> Floats:
    shape = count, ensemble.action_set.width, ensemble.trials.shape[1] + 1
    return ensemble.rng.standard_normal(shape) * np.append(np.full(shape[2] - 1, 1.5), 0.5)


def _rollouts(ensemble: Ensemble, population: Floats, starts: Floats) -> Rollouts:
    linear = np.tile(population.astype(np.float32), (len(starts), 1, 1))
    return Rollouts(ensemble, np.repeat(starts, len(population), axis=0), linear=linear)


def _returns(ensemble: Ensemble, population: Floats, count: int) -> Array:
    """Return each member's mean return from the same `count` starts."""
    firsts, others = np.split(ensemble.trials, 2)
    rng = ensemble.rng
    starts = np.vstack([draw(firsts, count - count // 4, rng), draw(others, count // 4, rng)])
    rollouts = _rollouts(ensemble, population, starts)
    returns = rollouts.finish(ensemble.idle, int(0.8 * ensemble.span))
    return returns.reshape(count, -1).mean(axis=0)
