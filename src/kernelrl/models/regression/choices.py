"""Fit an expansion's scores to weighted examples of what to choose.

The loss is the negative log-likelihood of a softmax for a discrete component, and a squared error
for a continuous one, except that it stops growing well past the limits, so that a score is free
to saturate. Both are convex, and Newton's method minimises them.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import cho_solve

from kernelrl.checks import Array, Floats
from kernelrl.models.regression.expansion import Expansion
from kernelrl.models.regression.ridge import rough_factor

__all__ = ["SATURATION", "Examples", "expected", "fit_choices"]

SATURATION = 1.5
_STEP_SIZES = [0.3**i for i in range(8)]  # a rare class makes the first steps far too long


class Examples(NamedTuple):
    """Points (n, d), the mean scores (n, k) to choose at each, and how much each matters."""

    points: Array
    targets: Array
    mass: Array

    @classmethod
    def joined(cls, *parts: "Examples") -> "Examples":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


def expected(scores: Array, spans: Array) -> Array:
    """Return the mean choice under scores (k, n): probabilities, or a saturated score."""
    return _mean_and_potential(scores, spans)[0]


def fit_choices(
    start: Expansion, spans: Array, examples: Examples, penalties: Floats, rounds: int
) -> Expansion:
    """Improve the weights, factorising up to `rounds` times a Hessian that the outputs share."""
    features, weights = start.features(examples.points), start.weights
    targets, mass = examples.targets.T.astype(np.float32), examples.mass.astype(np.float32)

    def state_at(weights: Floats, scores: Array) -> tuple[float, Array]:
        mean, potential = _mean_and_potential(scores, spans)
        misfit = np.dot(mass, potential - (targets * scores).sum(axis=0))
        return float(misfit) + penalties @ (weights**2).sum(axis=1) / 2, mean

    scores = weights.T.astype(np.float32) @ features
    loss, mean = state_at(weights, scores)
    for _ in range(rounds):
        before, factor = loss, rough_factor(features, mass * _curvature(mean, spans), penalties)
        for _ in range(3):
            descent = features @ (mass * (targets - mean)).T - penalties[:, None] * weights
            step = cho_solve(factor, descent, check_finite=False)
            move = step.T.astype(np.float32) @ features
            for size in _STEP_SIZES:
                trial = state_at(weights + size * step, scores + size * move)
                if trial[0] < loss:
                    weights, scores = weights + size * step, scores + size * move
                    loss, mean = trial
                    break
        if before - loss < 0.01 * abs(loss) and (size > 0.1 or before == loss):
            break
    return start.with_weights(weights)


def _mean_and_potential(scores: Array, spans: Array) -> tuple[Array, Array]:
    """Return the convex potential whose gradient is the mean choice, and that gradient."""
    mean, potential = np.empty_like(scores), np.zeros(scores.shape[1], scores.dtype)
    for first, stop, continuous in spans:
        if continuous:
            mean[first] = np.clip(scores[first], -SATURATION, SATURATION)
            potential += mean[first] * (scores[first] - mean[first] / 2)
        else:
            top = scores[first:stop].max(axis=0)
            odds = np.exp(np.maximum(scores[first:stop] - top, -30))
            total = odds.sum(axis=0)
            mean[first:stop] = odds / total
            potential += top + np.log(total)
    return mean, potential


def _curvature(mean: Array, spans: Array) -> Array:
    """Return a bound on each example's curvature, with a floor that keeps the steps short."""
    each = [
        np.abs(mean[first]) < SATURATION if continuous else 1 - (mean[first:stop] ** 2).sum(axis=0)
        for first, stop, continuous in spans
    ]
    curvature = np.maximum(np.mean(each, axis=0), 0)
    return curvature + 0.03 * curvature.mean() + 1e-6
