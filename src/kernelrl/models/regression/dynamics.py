"""Learn how the state moves, how noisy that is, and how sure.

The mean increment is a ridge regression on a quadratic and Gaussians, under a learnt metric. It
is refitted with less emphasis on the regions where it misses most, such as a hard stop,
whose errors would otherwise ripple everywhere. The emphasis depends on where a step starts and not
on how it turned out, so a rare jump still counts in full.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from kernelrl.checks import Array, Floats
from kernelrl.compute.rollouts import PROBES
from kernelrl.models.regression.descent import fit_network
from kernelrl.models.regression.expansion import Expansion, products
from kernelrl.models.regression.metrics import Units, learn_metric
from kernelrl.models.regression.ridge import Regression, least_squares
from kernelrl.models.regression.samples import Samples, at_most

__all__ = [
    "LOG_SPREADS",
    "Dynamics",
    "LearnDynamics",
    "find_surfaces",
    "learn_deep_dynamics",
    "learn_dynamics",
]

LOG_SPREADS = np.log(0.01), 0.0
_CENTRES_PER_ROOT, _CENTRES = 5.0, (16, 600)
_CENTRES_IF_EXACT = 48
_OVERLAP = 1.5
_REFITS, _SAMPLES_PER_REFIT = 2, 1500
_OUTLYING = 1.5  # times the median of the expected misses
_NOISE_POOL = 4096
_LARGEST_SURPRISE = 4.0  # times the predicted size: more would fling a trajectory off the data
_MOST_SURFACE_DIMENSIONS = 24


class Dynamics(NamedTuple):
    """The function and the noise that `compute.rollouts.ModelArrays` describes.

    `error` is the variance at a point that the data pin down as well as one sample would.
    `deviations` are posterior draws of the increments' weights, less their mean.
    """

    function: Expansion
    noise: Array
    error: float
    deviations: Floats

    def increments(self, regressors: Array) -> Array:
        """Return the mean increments (n, d)."""
        return self.function.with_weights(self.function.weights[:, : len(self.noise) - 1])(
            regressors
        )

    def extended(self, regressors: Array) -> Array:
        """Return the inputs of the reward's model: the regressors, and then the mean increments."""
        return np.hstack([regressors, self.increments(regressors)])

    def variances(self, regressors: Array) -> Array:
        """Return the posterior variance of the increments (n,), against their own."""
        return (self.function(regressors)[:, -PROBES:] ** 2).sum(axis=1)


#: Learns dynamics with so many posterior draws.
LearnDynamics = Callable[[Samples, np.random.Generator, int], Dynamics]


def learn_dynamics(samples: Samples, rng: np.random.Generator, draws: int = 0) -> Dynamics:
    """Regress the increments on their regressors."""
    regressors, increments = samples.regressors(), samples.increments
    pairs = products(increments.shape[1], samples.present)
    metric = np.eye(regressors.shape[1], samples.present)
    found = learn_metric(regressors, increments, metric, rng, overlap=_OVERLAP, pairs=pairs)
    count = int(np.clip(_CENTRES_PER_ROOT * len(regressors) ** 0.5, *_CENTRES))
    basis = found.basis(regressors, min(count, _CENTRES_IF_EXACT) if found.exact else count, rng)
    regression = Regression(basis, regressors, found.units.standard(increments))
    ridge = regression.ridge()
    mean = found.units.restored(ridge.function())
    for _ in range(0 if found.exact else min(_REFITS, len(regressors) // _SAMPLES_PER_REFIT)):
        some, _, sizes = _misses(mean, regressors, increments, rng)
        logs = np.log(sizes).clip(*LOG_SPREADS)[:, None]
        spread = least_squares(mean, some, logs, 0.1 / len(some))
        emphasis = _emphasis(np.exp(spread(regressors)[:, 0].clip(*LOG_SPREADS)), samples.regimes())
        mean = found.units.restored(regression.ridge(emphasis).function())
    spread, noise = _spread(mean, regressors, increments, rng)
    weights = np.hstack([mean.weights, spread.weights, ridge.probes(PROBES, rng)])
    deviations = ridge.deviations(draws, ridge.errors, rng) @ found.units.scale
    return Dynamics(basis.with_weights(weights), noise, float(ridge.errors.mean()), deviations)


def learn_deep_dynamics(
    samples: Samples, width: int, steps: int, rng: np.random.Generator
) -> Dynamics:
    """Regress the increments on learnt features, which also give the posterior variance."""
    regressors, increments = samples.regressors(), samples.increments
    mean = Expansion.of(fit_network(regressors, increments, width, steps, rng))
    rows = at_most(2 * _NOISE_POOL, np.arange(len(samples)), rng)
    standard = Units.of(increments, np.eye(increments.shape[1])).standard(increments[rows])
    ridge = Regression(mean, regressors[rows], standard).ridge()
    spread, noise = _spread(mean, regressors, increments, rng)
    weights = np.hstack([mean.weights, spread.weights, ridge.probes(PROBES, rng)])
    return Dynamics(mean.with_weights(weights), noise, float(ridge.errors.mean()), np.zeros(0))


def find_surfaces(points: Array) -> Array:
    """Return the quadratic forms in (point, 1) that vanish at every point, such as cos² + sin² - 1.

    A model knows nothing off these surfaces, so its trajectories are kept on them.
    """
    d = points.shape[1]
    i, j = np.triu_indices(d + 1)
    if len(points) < 4 * len(i) or d > _MOST_SURFACE_DIMENSIONS:
        return np.zeros((0, d + 1, d + 1), np.float32)
    x = np.column_stack([points, np.ones(len(points))])
    terms = x[:, i] * x[:, j]
    values, vectors = np.linalg.eigh(terms.T @ terms / len(x))
    forms = np.zeros((int((values < 1e-9).sum()), d + 1, d + 1), np.float32)
    forms[:, i, j] = vectors[:, : len(forms)].T / 2
    return forms + forms.transpose(0, 2, 1)


def _emphasis(sizes: Array, regimes: Array) -> Floats:
    """Return what each step counts for, from the size of miss to expect there.

    Each regime sets its own standard: steps in contact are hard to predict, but they matter.
    """
    usual = np.array(ndimage.median(sizes, regimes, np.arange(regimes.max() + 1)), float)
    return np.minimum(_OUTLYING * np.maximum(usual[regimes], np.median(sizes)) / sizes, 1.0) ** 2


def _misses(
    mean: Expansion, regressors: Array, increments: Array, rng: np.random.Generator
) -> tuple[Array, Array, Array]:
    """Return some regressors, the residuals there, and their sizes, of which few are above 1."""
    rows = at_most(2 * _NOISE_POOL, np.arange(len(regressors)), rng)
    regressors, residuals = regressors[rows], increments[rows] - mean(regressors[rows])
    sizes = np.sqrt(((residuals / (np.abs(residuals).mean(axis=0) + 1e-12)) ** 2).mean(axis=1))
    return regressors, residuals, (sizes + 1e-9) / (np.quantile(sizes, 0.98) + 1e-9)


def _spread(
    mean: Expansion, regressors: Array, increments: Array, rng: np.random.Generator
) -> tuple[Expansion, Array]:
    """Return the residuals' log size as a function, and the pool of noise.

    The fit's penalty is chosen on held-out rows, lest a plan seek out quiet spots
    that are accidents of the sample, and the tails are kept whole where the noise is large.
    """
    regressors, residuals, sizes = _misses(mean, regressors, increments, rng)
    logs = np.clip(np.log(sizes), *LOG_SPREADS)[:, None]
    units = Units.of(logs, np.eye(1))
    spread = units.restored(Regression(mean, regressors, units.standard(logs)).ridge().function())
    predicted = np.exp(np.clip(spread(regressors)[:, 0], *LOG_SPREADS))
    least = np.minimum(sizes / _LARGEST_SURPRISE, np.quantile(predicted, 0.95))
    scaled = residuals / np.maximum(predicted, least)[:, None]
    pool = scaled[rng.integers(len(scaled), size=_NOISE_POOL)]
    pool = np.column_stack([pool - pool.mean(axis=0), rng.logistic(size=_NOISE_POOL)])
    return spread, np.ascontiguousarray(pool.T, np.float32)
