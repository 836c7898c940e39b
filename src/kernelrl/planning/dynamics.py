"""Learn how the state moves, what a step pays, how noisy it is, and how sure all that is.

The mean is a ridge regression on a quadratic and Gaussians. Small pilot fits first learn the
metric, in which the Gaussians vary only along the directions where the dynamics bend, and show
where the errors are large, so that more centres go there.
"""

from typing import NamedTuple

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.compute.rollouts import PROBES
from kernelrl.planning.expansion import Expansion, metric_from
from kernelrl.planning.regression import Ridge, least_squares
from kernelrl.planning.samples import at_most

__all__ = ["LOG_SPREADS", "Dynamics", "find_surfaces", "learn_dynamics"]

LOG_SPREADS = np.log(0.01), 0.0
_CENTRES_PER_ROOT = 5.0
_MOST_CENTRES = 600
_OVERLAP = 1.6
_PILOT_SAMPLES, _PILOT_CENTRES, _PILOT_PASSES = 2500, 96, 3
_METRIC_FLOOR, _METRIC_POWER = 0.05, 0.35
_GOOD_ENOUGH = 0.002  # of an output's standard deviation
_NOISE_POOL = 4096
_LARGEST_SURPRISE = 4.0  # times the predicted size: more would fling a trajectory off the data
_MOST_SURFACE_DIMENSIONS = 24


class Dynamics(NamedTuple):
    """The function and the noise that `compute.rollouts.ModelArrays` describes.

    `error` is the doubt at a point that the data pin down as well as one sample would.
    """

    function: Expansion
    noise: Array
    error: float


def learn_dynamics(
    inputs: Array, outputs: Array, surfaces: Array, rng: np.random.Generator
) -> Dynamics:
    """Regress outputs (n, d + 1), the moves and the reward, on inputs led by the state."""
    d = outputs.shape[1] - 1
    mean, unit = outputs.mean(axis=0, dtype=float), outputs.std(axis=0, dtype=float)
    unit = np.maximum(unit, 1e-6)
    targets = (outputs - mean) / unit
    count = int(np.clip(_CENTRES_PER_ROOT * len(inputs) ** 0.5, 16, _MOST_CENTRES))
    metric, surprise, error = _pilot(inputs, targets, min(count, _PILOT_CENTRES), surfaces, rng)
    count = min(count, _PILOT_CENTRES) if error < _GOOD_ENOUGH else count
    chances = surprise**0.5 + 0.5 * (surprise**0.5).mean() + 1e-12
    basis = Expansion.over(
        inputs, metric, count, rng, overlap=_OVERLAP, quadratic=d, chances=chances
    )
    # Surprising samples count in full: a rare large loss is no outlier.
    ridge = Ridge.of(basis, inputs, targets)
    weights = ridge.function().weights * unit
    weights[0] += mean
    rows = at_most(2 * _NOISE_POOL, np.arange(len(inputs)), rng)
    residuals = (outputs[rows] - basis.with_weights(weights)(inputs[rows]))[:, :d]
    spread, noise = _noise(basis, inputs[rows], residuals, rng)
    weights = np.hstack([weights, spread, ridge.probes(PROBES, rng)])
    return Dynamics(basis.with_weights(weights), noise, float(ridge.errors.mean()))


def find_surfaces(points: Array) -> Array:
    """Return the quadratic forms in (point, 1) that vanish at every point, such as cos² + sin² - 1.

    A model knows nothing off these surfaces, so its trajectories are kept on them.
    """
    d = points.shape[1]
    i, j = np.triu_indices(d + 1)
    if len(points) < 4 * len(i) or d > _MOST_SURFACE_DIMENSIONS:
        return np.zeros((0, d + 1, d + 1), np.float32)
    x = np.column_stack([points, np.ones(len(points))])
    products = x[:, i] * x[:, j]
    values, vectors = np.linalg.eigh(products.T @ products / len(x))
    forms = np.zeros((int((values < 1e-9).sum()), d + 1, d + 1), np.float32)
    forms[:, i, j] = vectors[:, : len(forms)].T / 2
    return forms + forms.transpose(0, 2, 1)


def _pilot(
    inputs: Array, targets: Floats, count: int, surfaces: Array, rng: np.random.Generator
) -> tuple[Floats, Floats, float]:
    """Return a metric, each sample's relative squared error, and the worst output's error."""
    d, rows = targets.shape[1] - 1, at_most(_PILOT_SAMPLES, np.arange(len(inputs)), rng)
    metric = np.eye(inputs.shape[1])
    for _ in range(_PILOT_PASSES):
        basis = Expansion.over(inputs[rows], metric, count, rng, overlap=_OVERLAP, quadratic=d)
        ridge = Ridge.of(basis, inputs[rows], targets[rows])
        fitted, where = ridge.function(), inputs[at_most(256, rows, rng)]
        slopes = fitted.gradients(where)
        if len(surfaces):  # the slope across a surface is arbitrary
            x = np.column_stack([where[:, :d], np.ones(len(where))])
            across = np.linalg.qr(np.einsum("sij,nj->nis", surfaces[:, :d], x))[0]
            slopes[..., :d] -= slopes[..., :d] @ across @ across.transpose(0, 2, 1)
        bends = slopes - slopes.mean(axis=0)
        sizes = np.sqrt((bends**2).mean(axis=(0, 2)) + ridge.errors + 1e-3)
        metric = metric_from(bends / sizes[:, None], _METRIC_FLOOR, _METRIC_POWER)
    surprise = ((fitted(inputs) - targets) ** 2 / (ridge.errors + 1e-4)).mean(axis=1)
    return metric, np.minimum(surprise, 100.0), float(ridge.errors.max()) ** 0.5


def _noise(
    basis: Expansion, inputs: Array, residuals: Array, rng: np.random.Generator
) -> tuple[Floats, Array]:
    """Return weights for the residuals' log size, and the pool of noise."""
    sizes = np.sqrt(((residuals / (np.abs(residuals).mean(axis=0) + 1e-12)) ** 2).mean(axis=1))
    sizes = (sizes + 1e-9) / (np.quantile(sizes, 0.98) + 1e-9)
    logs = np.clip(np.log(sizes), *LOG_SPREADS)[:, None]
    spread = least_squares(basis, inputs, logs, 0.1 / len(inputs))
    predicted = np.exp(np.clip(spread(inputs)[:, 0], *LOG_SPREADS))
    scaled = residuals / np.maximum(predicted, sizes / _LARGEST_SURPRISE)[:, None]
    pool = scaled[rng.integers(len(scaled), size=_NOISE_POOL)]
    pool = np.column_stack([pool - pool.mean(axis=0), rng.logistic(size=_NOISE_POOL)])
    return spread.weights, np.ascontiguousarray(pool.T, np.float32)
