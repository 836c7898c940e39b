"""Search among linear policies on the model: for return, or for what the model does not know."""

import numpy as np

from kernelrl.checks import Floats
from kernelrl.planning.expansion import Expansion, draw
from kernelrl.planning.model import Caution
from kernelrl.planning.regulators import regulators
from kernelrl.planning.simulation import Batch, Simulation

__all__ = ["explorers", "linear_actor"]

_POPULATION = 64
_STARTS = 8
_GENERATIONS = 6
_EXPLORING_CAUTION = Caution(5e-4)


def linear_actor(simulation: Simulation, centres: int, effort: float) -> Expansion:
    """Refine the best of the regulators and some random policies by natural evolution strategies.

    The search distribution is a Gaussian with a full covariance (Glasmachers et al. 2010).
    `effort` multiplies both the generations and the starts from which each policy is tried.
    """
    rng = simulation.rng
    starts, generations = round(_STARTS * effort), round(_GENERATIONS * effort)
    first = np.vstack([regulators(simulation), _random(simulation, _POPULATION)])[:_POPULATION]
    means = [first[_returns(simulation, first, 2 * starts).argmax()]]
    size = means[0].size
    # Among very many gains, a few dozen samples can only search a subspace.
    factor = rng.standard_normal((size, 256)) / 16 if size > 256 else np.eye(size)
    factor *= 0.4 * np.sqrt((means[0] ** 2).mean())
    utilities = np.maximum(np.log((_POPULATION / 2 + 1) / np.arange(1, _POPULATION + 1)), 0)
    utilities = utilities / utilities.sum() - 1 / _POPULATION
    for _ in range(generations):
        half = rng.standard_normal((_POPULATION // 2, factor.shape[1]))
        draws = np.vstack([half, -half])
        population = means[-1] + (draws @ factor.T).reshape(-1, *means[0].shape)
        ranked = draws[np.argsort(-_returns(simulation, population, starts), kind="stable")]
        means.append(means[-1] + (factor @ (utilities @ ranked)).reshape(means[0].shape))
        values, vectors = np.linalg.eigh((ranked.T * utilities) @ ranked)
        factor = (
            0.9 ** (1 / effort)
            * factor
            @ (vectors * np.exp(values * min(0.5, 7.5 / size)))
            @ vectors.T
        )
    gains = means[_returns(simulation, np.array(means), 8 * _STARTS).argmax()]
    actor = simulation.blank(centres)
    weights = np.zeros_like(actor.weights)
    weights[0], weights[1 : gains.shape[1]] = gains @ np.append(actor.offset, 1), gains[:, :-1].T
    return actor.with_weights(weights)


def explorers(simulation: Simulation, count: int = 16) -> Floats:
    """Return the random linear policies (count, k, d + 1) that go furthest beyond the data.

    Feedback, unlike random actions, can pump energy into a system or hold it far from rest.
    """
    population = 1.3 * _random(simulation, 2 * _POPULATION)
    batch = _batch(simulation.with_caution(_EXPLORING_CAUTION), population, simulation.trials[:2])
    lost = batch.run(simulation.idle, simulation.horizon // 2).lost.reshape(2, -1).mean(axis=0)
    return population[np.argsort(-lost, kind="stable")[:count]]


def _random(simulation: Simulation, count: int) -> Floats:
    shape = count, simulation.action_set.width, simulation.trials.shape[1] + 1
    return simulation.rng.standard_normal(shape) * np.append(np.full(shape[2] - 1, 1.5), 0.5)


def _batch(simulation: Simulation, population: Floats, starts: Floats) -> Batch:
    linear = np.tile(population.astype(np.float32), (len(starts), 1, 1))
    return Batch(simulation, np.repeat(starts, len(population), axis=0), linear=linear)


def _returns(simulation: Simulation, population: Floats, count: int) -> Floats:
    firsts, others = np.split(simulation.trials, 2)
    rng = simulation.rng
    starts = np.vstack([draw(firsts, count - count // 4, rng), draw(others, count // 4, rng)])
    batch = _batch(simulation, population, starts)
    returns = batch.finish(simulation.idle, int(0.8 * simulation.horizon))
    return returns.reshape(count, -1).mean(axis=0)
