"""Learn the metric under which Gaussians fit a function best, by gradient descent on small fits."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.linalg import cho_factor, cho_solve

from kernelrl.checks import Array, Floats
from kernelrl.models.regression.expansion import Expansion
from kernelrl.models.regression.samples import at_most

__all__ = ["MetricFit", "Units", "learn_metric"]

_SAMPLES, _CENTRES = 2500, 96
_SAMPLES_PER_CENTRE, _SAMPLES_PER_DESCENT, _MOST_DESCENTS = 6, 600, 3
_STEPS, _STEP = 4, 0.6
_PENALTY = 1e-8
_GOOD_ENOUGH = 0.002  # of an output's standard deviation
_THINNEST = 0.03  # an output's unit, against the widest
_SHORTEST = 0.01  # a direction of the metric that is shorter, against the longest, is dropped


class Units(NamedTuple):
    """outputs = standard @ scale + mean, where each standard output has variance 1 at most."""

    mean: Floats
    scale: Floats

    @classmethod
    def of(cls, outputs: Array, axes: Floats) -> "Units":
        """Measure the outputs along these axes, which are orthonormal columns."""
        sizes = (outputs @ axes).std(axis=0)
        sizes = np.maximum(sizes, max(_THINNEST * sizes.max(), 1e-6))
        return cls(outputs.mean(axis=0, dtype=float), (axes * sizes).T)

    def standard(self, outputs: Array) -> Floats:
        return (outputs - self.mean) @ np.linalg.inv(self.scale)

    def restored(self, function: Expansion) -> Expansion:
        """Turn a fit to the standard outputs into one to the outputs."""
        weights = function.weights @ self.scale
        weights[0] += self.mean
        return function.with_weights(weights)


class MetricFit(NamedTuple):
    """What the pilot fits found.

    Attributes:
        units: along the principal axes of the misses, so that noise in one direction of the state
            does not blur the fit in the others.
        chances: for each sample to get a centre, greater where the misses are.
        exact: a small basis is enough.
        overlap, pairs: as in `Expansion.over`.
    """

    metric: Floats
    units: Units
    chances: Floats | None
    exact: bool
    overlap: float
    pairs: Array

    def basis(self, inputs: Array, count: int, rng: np.random.Generator) -> Expansion:
        """Return the zero function of the pilot's kind, with up to `count` centres."""
        return Expansion.over(
            inputs,
            self.metric,
            count,
            rng,
            overlap=self.overlap,
            pairs=self.pairs,
            chances=self.chances,
        )


class _Fit(NamedTuple):
    function: Expansion
    features: Floats
    misses: Floats
    errors: Floats  # mean squares, with the penalty


def learn_metric(
    inputs: Array,
    outputs: Array,
    metric: Floats,
    rng: np.random.Generator,
    *,
    overlap: float,
    pairs: Array,
) -> MetricFit:
    """Improve a first metric, for a basis with the `overlap` and `pairs` of `Expansion.over`."""
    rows = at_most(_SAMPLES, np.arange(len(inputs)), rng)
    points, units = inputs[rows], Units.of(outputs, np.eye(outputs.shape[1]))
    count = int(np.clip(len(rows) // _SAMPLES_PER_CENTRE, 2, _CENTRES))
    for _ in range(min(1 + len(rows) // _SAMPLES_PER_DESCENT, _MOST_DESCENTS)):
        basis = Expansion.over(points, metric, count, rng, overlap=overlap, pairs=pairs)
        misses = _fit(basis, points, units.standard(outputs[rows])).misses
        if (misses**2).mean(axis=0).max() < _GOOD_ENOUGH**2:
            return MetricFit(metric, units, None, True, overlap, pairs)
        misses = misses @ units.scale
        units = Units.of(outputs, np.linalg.eigh(misses.T @ misses)[1])
        fit = _descend(basis, points, units.standard(outputs[rows]))
        metric = fit.function.metric
    squares = (fit.function(inputs) - units.standard(outputs)) ** 2 / (fit.errors + 1e-4)
    sizes = np.sqrt(np.minimum(squares.mean(axis=1), 100.0))
    axes, lengths, _ = np.linalg.svd(metric, full_matrices=False)
    lengths /= lengths[0]
    metric = (axes * lengths)[:, lengths > _SHORTEST]
    return MetricFit(metric, units, sizes + 0.5 * sizes.mean() + 1e-12, False, overlap, pairs)


def _fit(basis: Expansion, points: Array, targets: Floats) -> _Fit:
    features = basis.features(points).astype(float)
    penalties = _PENALTY * basis.penalties(1e-2, 1e-2)
    gram = features @ features.T / len(points)
    gram[np.diag_indices(len(gram))] += penalties + 1e-12 * gram.diagonal()
    weights = cho_solve(cho_factor(gram, check_finite=False), features @ targets / len(points))
    misses = targets - features.T @ weights
    errors = (misses**2).mean(axis=0) + penalties @ weights**2 + 1e-5
    return _Fit(basis.with_weights(weights), features, misses, errors)


def _descend(basis: Expansion, points: Array, targets: Floats) -> _Fit:
    """Reshape the metric to lower the sum of the outputs' log errors. The centres move with it."""
    fit = _fit(basis, points, targets)
    step, (rates, axes) = _STEP, _slope(fit, points)
    for _ in range(_STEPS if basis.centres.any() else 0):
        basis, turn = fit.function, (axes * np.exp(-step * rates)) @ axes.T
        turn *= basis.centres.std() / (basis.centres @ turn).std()
        turned = replace(basis, metric=basis.metric @ turn, centres=basis.centres @ turn)
        trial = _fit(turned, points, targets)
        if np.log(trial.errors / fit.errors).sum() < 0:
            fit, step, (rates, axes) = trial, min(1.2 * step, 2 * _STEP), _slope(trial, points)
        else:
            step /= 2
    return fit


def _slope(fit: _Fit, points: Array) -> tuple[Floats, Floats]:
    """Return the axes of the loss's gradient in the metric, and rates from -1 to 1 along them.

    The gradient is Σ pull (p - c)(p - c)' over points p and centres c. The weights are optimal,
    so their own change adds nothing.
    """
    basis = fit.function
    p, c = (points - basis.offset) @ basis.metric, basis.centres
    weights = basis.weights[-len(c) :] / basis.widths[:, None] ** 2
    pulls = weights @ (fit.misses / fit.errors).T * fit.features[-len(c) :]
    cross = c.T @ (pulls @ p)
    gradient = (p.T * pulls.sum(axis=0)) @ p + (c.T * pulls.sum(axis=1)) @ c - cross - cross.T
    values, axes = np.linalg.eigh(gradient)
    values -= values.mean()
    return np.sign(values) * np.sqrt(np.abs(values) / (np.abs(values).max() + 1e-30)), axes
