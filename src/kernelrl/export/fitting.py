"""Fit a small Gaussian smoother to examples of what to choose, with every one of its numbers free.

Newton's method finds the table for centres that are placed among the examples. Adam (Kingma and Ba
2015) then moves the centres and the metric too, which is what lets a few centres do the work.
"""

from typing import NamedTuple

import numpy as np

from kernelrl.checks import Array
from kernelrl.models.regression.choices import Examples, expected, fit_choices
from kernelrl.models.regression.expansion import Expansion

__all__ = ["Parts", "fit_smoother"]

_OVERLAP, _PENALTY, _ROUNDS = 0.6, 1e-6, 3
_STEPS, _BATCH, _RATE = 5000, 256, 0.1
_MEMORIES = 0.9, 0.99  # of the gradient, and of its square
_PAST = 1.05  # a continuous score that is safely past its limit
_GRAVE = 0.1  # a miss beyond which its loss grows only linearly


class Parts(NamedTuple):
    """The arrays of a `Smoother` whose point is x @ metric."""

    metric: Array
    centres: Array
    table: Array
    linear: Array


def fit_smoother(examples: Examples, spans: Array, count: int, rng: np.random.Generator) -> Parts:
    """Return a smoother with up to `count` centres, for standardised points."""
    parts = _placed(examples, spans, count, rng)
    points, targets, mass = (np.asarray(array, np.float32) for array in examples)
    scales = [np.abs(parts.metric).max() / 10, 1.0, parts.table.std(), parts.table.std() / 10]
    means, squares = ([np.zeros_like(part) for part in parts] for _ in range(2))
    for step in range(_STEPS):
        rows = rng.integers(len(points), size=_BATCH)
        slopes = _gradients(parts, spans, Examples(points[rows], targets[rows], mass[rows]))
        rate = _RATE * min(step / 100, 1 - step / _STEPS)
        for part, slope, mean, square, scale in zip(
            parts, slopes, means, squares, scales, strict=True
        ):
            mean += (1 - _MEMORIES[0]) * (slope - mean)
            square += (1 - _MEMORIES[1]) * (slope**2 - square)
            part -= rate * scale * mean / (np.sqrt(square) + 1e-4)
    return Parts(*(np.ascontiguousarray(part, float) for part in parts))


def _placed(examples: Examples, spans: Array, count: int, rng: np.random.Generator) -> Parts:
    points, targets, mass = examples
    d = points.shape[1]
    basis = Expansion.over(
        points, np.eye(d), count, rng, overlap=_OVERLAP, normalised=True, chances=mass
    )
    start = basis.with_weights(np.zeros((len(basis.weights), targets.shape[1])))
    few = Examples(*(array[: 2000 + 12 * count] for array in examples))
    penalties = _PENALTY * few.mass.sum() * start.penalties(0.1)
    weights, width = fit_choices(start, spans, few, penalties, _ROUNDS).weights, basis.widths[0]
    linear = weights[1 : 1 + d]
    table = weights[1 + d :] + weights[0] - basis.offset @ linear
    parts = np.eye(d) / width, (basis.centres + basis.offset) / width, table, linear * width
    return Parts(*(part.astype(np.float32) for part in parts))


def _gradients(parts: Parts, spans: Array, batch: Examples) -> Parts:
    """Return the gradients of the loss, summed over a batch."""
    metric, centres, table, linear = parts
    points = batch.points @ metric
    exponents = centres @ points.T - (centres**2).sum(axis=1, keepdims=True) / 2
    weights = np.exp(np.maximum(exponents - exponents.max(axis=0), -30))
    weights /= weights.sum(axis=0)
    averages = table.T @ weights
    misses = _misses(averages + (points @ linear).T, batch.targets.T, spans) * batch.mass
    pulls = weights * (table @ misses - (averages * misses).sum(axis=0))
    return Parts(
        metric=batch.points.T @ (pulls.T @ centres + (linear @ misses).T),
        centres=pulls @ points - pulls.sum(axis=1, keepdims=True) * centres,
        table=weights @ misses.T,
        linear=points.T @ misses.T,
    )


def _misses(scores: Array, targets: Array, spans: Array) -> Array:
    """Return the loss's slopes. A continuous score may lie anywhere past a limit that it should."""
    misses = expected(scores, spans) - targets
    for row in spans[spans[:, 2] > 0, 0]:
        miss = scores[row] - targets[row].clip(-_PAST, _PAST)
        beyond = (np.abs(targets[row]) >= _PAST) & (miss * targets[row] > 0)
        misses[row] = miss.clip(-_GRAVE, _GRAVE) / _GRAVE * ~beyond
    return misses
