"""Learn what a step pays on average.

A reward often depends on where a step ends, and on few directions of the state. So the model's
mean increment joins the inputs, and the fit has a metric of its own. Every sample counts in full: a
rare large loss is no outlier.
"""

from dataclasses import replace

import numpy as np
from scipy.linalg import block_diag

from kernelrl.checks import Array, Floats
from kernelrl.compute.rollouts import REWARD_PROBES
from kernelrl.models.regression.expansion import Expansion, products
from kernelrl.models.regression.metrics import Units, learn_metric
from kernelrl.models.regression.peaks import peak_directions
from kernelrl.models.regression.ridge import Regression, Ridge
from kernelrl.models.regression.samples import Samples

__all__ = ["learn_reward"]

_CENTRES_PER_ROOT, _CENTRES = 3.0, (16, 200)
_OVERLAP = 0.9
_GOOD_ENOUGH = 0.003  # of the rewards' standard deviation
_FAVOURED = 1.2  # a factor on the squared error, which flatters a fit to all the columns
_INCREMENT_LENGTH = 0.2  # in the first metric, where the state has length 1


def learn_reward(
    samples: Samples, increments: Array, rng: np.random.Generator, draws: int = 0
) -> tuple[Expansion, Floats]:
    """Return the reward as a function of the regressors (n, p) beside the mean increments (n, d).

    It has the further outputs that `compute.rollouts.ModelArrays` describes. With it come
    posterior draws of its weights, less their mean.
    """
    regressors, rewards, present = samples.regressors(), samples.rewards, samples.present
    p, d = regressors.shape[1], increments.shape[1]
    inputs, outputs = np.hstack([regressors, increments]), rewards[:, None]
    units, pairs = Units.of(outputs, np.eye(1)), products(d if np.ptp(rewards) else 0, present)
    targets = units.standard(outputs)

    def fitted(points: Array, metric: Floats, pairs: Array) -> Ridge:
        found = learn_metric(points, outputs, metric, rng, overlap=_OVERLAP, pairs=pairs)
        count = int(np.clip(_CENTRES_PER_ROOT * len(points) ** 0.5, *_CENTRES))
        return Regression(found.basis(points, count, rng), points, targets).ridge()

    points, narrowing = inputs, None
    polynomial = Expansion.over(inputs, np.ones((p + d, 1)), 2, rng, overlap=1.0, pairs=pairs)
    ridge = Regression(polynomial, inputs, targets).ridge()
    if ridge.errors[0] > _GOOD_ENOUGH**2:
        # The metric starts from the next state, and from the increment a little.
        metric = np.zeros((p + d, present + d))
        metric[:present, :present], metric[p:, :d] = np.eye(present), np.eye(d)
        metric[p:, present:] = np.eye(d) * _INCREMENT_LENGTH / (increments.std() + 1e-6)
        ridge = fitted(inputs, metric, pairs)
        if (readers := peak_directions(samples, samples.points + increments, rng)) is not None:
            matrix = np.zeros((p + d, len(readers)))
            matrix[:d] = matrix[p:] = readers.T
            peak = fitted(inputs @ matrix, np.eye(len(readers)), pairs[:0])
            if peak.errors[0] < _FAVOURED * ridge.errors[0]:
                ridge, points, narrowing = peak, inputs @ matrix, matrix
    mean, probes = units.restored(ridge.function()), ridge.probes(REWARD_PROBES, rng)
    # The ridge's own errors discount large misses, and a few large losses are just that.
    errors = np.maximum(ridge.errors, (units.standard(mean(points)) - targets).var(axis=0))
    deviations = ridge.deviations(draws, errors, rng) * units.scale
    function = mean.with_weights(np.hstack([mean.weights, probes * units.scale]))
    return (
        (function, deviations) if narrowing is None else _widened(function, deviations, narrowing)
    )


def _widened(function: Expansion, deviations: Floats, matrix: Floats) -> tuple[Expansion, Floats]:
    """Turn a function of x @ matrix that has no products, and its draws, into those of x."""
    lift = block_diag(1.0, matrix, np.eye(len(function.centres)))
    offset, metric = function.offset @ np.linalg.pinv(matrix), matrix @ function.metric
    wide = replace(function, offset=offset, metric=metric, weights=lift @ function.weights)
    return wide, lift @ deviations
