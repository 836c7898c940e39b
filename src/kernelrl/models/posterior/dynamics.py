"""Fit the dynamics with their noise, and draw widened models from the posterior.

The noise's size σ(z) is a regression of the squared residuals. It is then raised wherever the
residuals show that independent Gaussian noise would promise too much: if their tails are heavy, and
if those of neighbouring steps add up, as they do where the model or the observation misses
something. The posterior is widened too, if it fails to predict the samples nearest to the limits
from the others.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.compute.points import wrapped
from kernelrl.models.posterior.basis import Basis, best_basis
from kernelrl.models.posterior.draws import DRAWS, Draws
from kernelrl.models.posterior.evidence import Prior, regress
from kernelrl.models.regression.dynamics import find_surfaces

__all__ = ["WIDENING", "Dynamics", "learn_dynamics"]

#: The draws' noise has this many times the plant's deviation, and their weights a quarter more.
WIDENING = 2.0
_WIDENING_OF_WEIGHTS = 1.25 * WIDENING
_LEAST_NOISE = 1e-3  # of the increments' size
_WORST = 4.0  # deviations: no residual near a limit may be larger
_FRONTIER = 50  # rows at most, nearest to the limits, that the others must predict
_SAMPLES_PER_STATE, _THINNEST = 10, 1e-5  # for an identity to be believed
_RUN = 16  # steps over which residuals are summed


@dataclass(frozen=True, eq=False)
class Dynamics:
    """A posterior over the increments, in the user's units.

    Attributes:
        means, factors: (d, F) the weights, and (d, F, F) a root of their covariance.
        log_noise, surfaces: as in `Draws`.
        correlation: (d, d) a root of the correlation between the states' noise.
        periods: (d,) of the states that are angles, or 0.
    """

    basis: Basis
    means: Floats
    factors: Floats
    log_noise: Floats
    correlation: Floats
    periods: Floats
    surfaces: Floats

    def increments(self, inputs: Floats) -> Floats:
        """Return the mean increments (n, d) for states and actions side by side."""
        return self.basis.features(inputs) @ self.means.T

    def surprise(self, inputs: Floats, following: Floats) -> float:
        """Return the largest miss of these steps, in deviations of the noise alone.

        `following` may hold just the first states.
        """
        features, d = self.basis.features(inputs), following.shape[1]
        weights, ends = np.hsplit(self.log_noise[:d], [-2])
        deviations = np.exp(np.clip(features @ weights.T, *ends.T))
        increments = wrapped(following - inputs[:, :d], self.periods[:d])
        return float(np.max(np.abs(increments - features @ self.means[:d].T) / deviations))

    def draws(self, steps: int, widened: bool = True) -> Draws:
        """Return draws for rollouts of up to `steps` steps. Unless `widened`, all are the mean."""
        d, size = self.means.shape
        spread = self.factors @ _normals(d * size, 0).reshape(d, size, DRAWS)
        weights = self.means[:, :, None] + widened * _WIDENING_OF_WEIGHTS * spread
        normals = _normals(steps * d, 1).reshape(steps, d, DRAWS)
        noise = widened * WIDENING * self.correlation @ normals
        basis, noise = self.basis, noise.astype(np.float32).astype(float)  # which halves its C
        scaling = np.vstack([basis.scaling, np.pad(self.periods, (0, len(basis.scale) - d))])
        parts = scaling, basis.pairs, basis.centres, weights, self.log_noise, noise
        return Draws._make(map(np.ascontiguousarray, (*parts, self.surfaces)))


def learn_dynamics(
    inputs: Floats,
    following: Floats,
    periods: Floats,
    room: Floats,
    earlier: Dynamics | None,
    rng: np.random.Generator,
) -> Dynamics:
    """Fit rows that are in the order of time, and calibrate on those with the least `room`."""
    (n, d), nearest = following.shape, np.argsort(room)
    increments = wrapped(following - inputs[:, :d], periods)
    critical = nearest[: max(n // 2, 100)]
    unit = np.sqrt(np.mean(increments**2, axis=0))
    unit = np.maximum(unit, 1e-9 * np.abs(inputs[:, :d]).max(axis=0) + 1e-30)
    targets = increments / unit
    basis = best_basis(inputs, targets, earlier.basis if earlier else None, rng)
    whitening = basis.whitening()
    features = basis.features(inputs) @ whitening
    posterior = regress(features, targets, basis.prior)
    for _ in range(2):
        # Residuals understate the noise by what was fitted, and a few may be small by luck.
        left = np.maximum(n - posterior.determined, 1)
        misses = (targets - features @ posterior.means.T) * np.sqrt((n + 20) / left)
        log_weights = _log_deviations(features, misses, basis.prior)
        logs = features @ log_weights.T
        deviations = np.exp(logs)
        outlying = np.maximum(np.abs(misses) / deviations / _WORST, 1)
        precisions = (deviations * outlying) ** -2
        posterior = regress(features, targets, basis.prior, precisions)
    scaled = misses / deviations
    typical = np.sqrt(np.mean(scaled[critical] ** 2, axis=0))
    tails = np.abs(scaled[critical]).max(axis=0) / _WORST
    excess = np.maximum(np.maximum(typical * _persistence(scaled), tails), 1.0)
    shift = np.log(excess * unit)
    log_noise = np.column_stack([log_weights @ whitening.T, logs.min(axis=0), logs.max(axis=0)])
    log_noise[:, [0, -2, -1]] += shift[:, None]
    # What no sample informs keeps its prior, so only the rest is widened by the excess.
    factors = _roots(posterior.covariances)
    frontier = nearest[: min(n // 10, _FRONTIER)]
    reach = _overconfidence(features, targets, basis.prior, precisions, frontier, excess)
    factors[:, :-1] *= (excess * reach)[:, None, None]
    products = scaled.T @ scaled + np.eye(d)
    sizes = np.sqrt(products.diagonal())
    return Dynamics(
        basis,
        unit[:, None] * posterior.means @ whitening.T,
        unit[:, None, None] * (whitening @ factors),
        log_noise,
        np.linalg.cholesky(products / np.outer(sizes, sizes)),
        periods,
        _surfaces((following - basis.middle[:d]) * basis.scale[:d]),
    )


def _surfaces(points: Floats) -> Floats:
    """Return the linear and the quadratic identities among the columns with several values."""
    n, d = points.shape
    free = np.flatnonzero([len(np.unique(column)) > 2 for column in points.T])
    if n < _SAMPLES_PER_STATE * d or not len(free):
        return np.zeros((0, d + 1, d + 1))
    middle = points[:, free].mean(axis=0)
    _, lengths, axes = np.linalg.svd(points[:, free] - middle, full_matrices=False)
    thin = lengths < _THINNEST * lengths[0]
    readers = np.zeros((len(free) + 1, d + 1))  # of (z, 1): along each axis, and then 1
    readers[:-1, free], readers[:, -1] = axes, [*-axes @ middle, 1]
    flats = readers[:-1][thin, :, None] * readers[-1]
    whitening = readers[[*~thin, True]] / np.append(lengths[~thin] / n**0.5, 1)[:, None]
    curved = find_surfaces(points @ whitening[:-1, :-1].T + whitening[:-1, -1])
    return np.concatenate([flats + flats.mT, whitening.T @ curved @ whitening])


def _overconfidence(
    features: Floats, targets: Floats, prior: Prior, precisions: Floats, held: Array, excess: Floats
) -> Floats:
    """Return by what the posterior must widen to predict the `held` rows from the others."""
    kept, new = np.delete(np.arange(len(features)), held), features[held]
    rest = regress(features[kept], targets[kept], prior, precisions[kept])
    misses = (targets[held] - new @ rest.means.T) / excess
    variances = ((new @ rest.covariances) * new).sum(axis=2).T
    unexplained = (misses / _WORST) ** 2 - 1 / precisions[held]
    return np.sqrt(np.max(unexplained / variances, axis=0, initial=1.0))


def _log_deviations(features: Floats, misses: Floats, prior: Prior) -> Floats:
    """Return weights (d, F) of log σ, by a few steps of Fisher scoring on the squared misses."""
    squares = misses**2 + _LEAST_NOISE**2
    overall = np.log(squares.mean(axis=0))
    prior, logs = prior._replace(floors=np.full(len(prior.floors), 0.01)), np.zeros(misses.shape)
    for _ in range(3):
        working = logs + np.minimum(squares / np.exp(overall + logs) - 1, 10)
        weights = regress(features, working, prior, np.full(misses.shape, 0.25)).means
        logs = features @ weights.T
    weights[:, 0] += overall
    return weights / 2


def _persistence(scaled: Floats) -> Floats:
    """Return the deviation of sums over runs of steps, against that of independent residuals."""
    run = min(_RUN, max(len(scaled) // 8, 1))
    totals = np.cumsum(np.vstack([0 * scaled[0], scaled]), axis=0)
    ratios = np.mean((totals[run:] - totals[:-run]) ** 2, axis=0) / run
    ratios /= np.mean(scaled**2, axis=0) + 1e-12
    return np.sqrt(np.maximum(ratios - np.sqrt(run / len(scaled)), 1))  # less a standard error


def _roots(covariances: Floats) -> Floats:
    values, vectors = np.linalg.eigh(covariances)
    return vectors * np.sqrt(np.maximum(values, 0))[:, None]


@lru_cache(maxsize=16)
def _normals(count: int, seed: int) -> Floats:
    """Return rows (count, DRAWS) like Gaussian noise, with 0 for the first draw.

    Each row has mean 0 and variance 1 exactly, and those of each block of DRAWS - 2 are orthogonal.
    So the spread of a short rollout has no sampling error, and that of a long one little.
    """
    rng, size = np.random.default_rng(seed), DRAWS - 1
    blocks = rng.standard_normal((count // (size - 1) + 1, size, size))
    blocks[:, :, 0] = 1
    rows = np.linalg.qr(blocks)[0].mT[:, 1:].reshape(-1, size)[:count]
    return np.column_stack([np.zeros(count), np.sqrt(DRAWS) * rows])
