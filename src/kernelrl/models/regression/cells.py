"""Exact sums of the models' errors around representatives: how every sample of a long log counts.

A sample belongs to the cell of its nearest representative and, where the actions are few, of its
action. Each cell sums its samples' coordinates, their squares, and each model's residuals. The
sums are of fixed-point integers, so they do not depend on the order, however the log is shared out.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.compute.averages import project
from kernelrl.compute.jit import compiled, scalar
from kernelrl.compute.neighbors import Neighbors
from kernelrl.compute.placement import mixed_centres
from kernelrl.data.transitions import Transitions
from kernelrl.models.regression.expansion import draw
from kernelrl.models.regression.model import RegressionModel
from kernelrl.models.regression.samples import Samples, Whitening, at_most

__all__ = ["Cells", "Means"]

_UNIT = 2.0**16
_LARGEST = 256.0  # standard deviations; with the unit, 2e9 such samples fit in one cell
_METRIC_FLOOR = 0.25  # cells must also tell apart points between which the dynamics are linear
_MOST_SUMS = 4 * 10**6
_MOST_CLASSES = 12
_CANDIDATES = 4
_BLOCK = 2**14


class Means(NamedTuple):
    """The cells that have samples, and their means.

    Attributes:
        inputs: the mean of `Samples.regressors` (n, p).
        deviations: the standard deviation (n, q) along each of the `directions` (q, p).
        residuals: for each model, the mean residual (n, d + 1) in its `Cells.units`.
        variances: for each model, the residuals' variance (n,), averaged over the increments.
    """

    counts: Floats
    inputs: Floats
    deviations: Floats
    directions: Floats
    residuals: Floats
    variances: Floats


@dataclass(frozen=True, eq=False)
class Cells:
    """Representatives at `centres`, in coordinates regressors @ axes, with `classes` cells each.

    `units` are the sizes of the models' residuals (models, d + 1).
    """

    whitening: Whitening
    axes: Floats
    centres: Floats
    classes: int
    models: Sequence[RegressionModel]
    units: Floats

    @classmethod
    def among(
        cls,
        whitening: Whitening,
        samples: Samples,
        models: Sequence[RegressionModel],
        representatives: int | Floats,
        rng: np.random.Generator,
    ) -> "Cells":
        """Place a number of representatives among the samples, or take the states given."""
        d, k = samples.increments.shape[1], whitening.action_set.width
        count = representatives if isinstance(representatives, int) else len(representatives)
        sums = count * k * (1 + 2 * d + len(models) * (d + 2))
        apart = whitening.action_set.is_list and k <= _MOST_CLASSES and sums <= _MOST_SUMS
        regressors = samples.regressors()
        searched = np.delete(np.arange(regressors.shape[1]), slice(d, d + k * apart))
        metric = models[0].dynamics.function.metric[searched]
        squares, turn = np.linalg.eigh(metric @ metric.T)
        lengths = np.sqrt(np.maximum(squares, 0))
        axes = np.zeros((regressors.shape[1], len(searched)))
        axes[searched] = turn * (lengths / (lengths[-1] or 1.0) + _METRIC_FLOOR)
        if isinstance(representatives, int):
            points = np.unique(at_most(_CANDIDATES * count, regressors, rng) @ axes, axis=0)
            centres = points[np.unique(mixed_centres(points, count, (count + 1) // 2, rng))]
        else:  # Each state gets the action of the sample nearest to it.
            points = whitening.projection(representatives)
            nearest = Neighbors(samples.points.astype(float)).query(points, 1)[1][:, 0]
            centres = np.hstack([points, regressors[nearest, d:]]) @ axes
        some = samples[draw(np.flatnonzero(~samples.terminated), _BLOCK, rng)]
        units = np.maximum(_residuals(models, some).std(axis=0, dtype=float), 1e-6)
        return cls(whitening, axes, centres, k if apart else 1, models, units)

    def summarise(self, data: Transitions, rows: Array) -> Array:
        """Return the sums over these rows, which add to those of other rows."""
        width = 1 + 2 * self.axes.shape[1] + self.units.size + len(self.units)
        sums = np.zeros((len(self.centres) * self.classes, width), np.int64)
        rows = rows[~data.terminated[rows]]
        for start in range(0, len(rows), _BLOCK):
            samples = self.whitening.samples(data[rows[start : start + _BLOCK]])
            zeros = np.zeros(len(self.axes))
            points = project(samples.regressors().astype(float), zeros, zeros, self.axes)
            cells = self._index.query(points, 1)[1][:, 0] * self.classes
            if self.classes > 1:
                cells += samples.actions.argmax(axis=1)
            _add(sums, cells, points, _residuals(self.models, samples) / self.units)
        return sums

    def means(self, sums: Array) -> Means:
        filled, q = np.flatnonzero(sums[:, 0]), self.axes.shape[1]
        counts = sums[filled, 0].astype(float)
        points, squares, rest = np.split(
            sums[filled, 1:] / (_UNIT * counts[:, None]), [q, 2 * q], 1
        )
        back: Array = np.linalg.pinv(self.axes)
        inputs = points @ back
        if self.classes > 1:
            d = self.units.shape[1] - 1
            inputs[:, d : d + self.classes] = np.eye(self.classes)[filled % self.classes]
        errors = rest.reshape(len(filled), len(self.units), -1).transpose(1, 0, 2)
        residuals = errors[..., :-1]
        variances = np.maximum(errors[..., -1] - (residuals[..., :-1] ** 2).mean(axis=2), 0)
        deviations = np.sqrt(np.maximum(squares - points**2, 0))
        return Means(counts, inputs, deviations, back, residuals, variances)

    @cached_property
    def _index(self) -> Neighbors:
        return Neighbors(self.centres)


def _residuals(models: Sequence[RegressionModel], samples: Samples) -> Array:
    """Return each sample's residuals (n, models, d + 1)."""
    regressors = samples.regressors()
    outcomes = np.column_stack([samples.increments, samples.rewards])
    return np.stack([outcomes - model.expected(regressors) for model in models], axis=1)


@scalar
def _clipped(value: float) -> float:
    return min(value, _LARGEST) if value > -_LARGEST else -_LARGEST


@compiled
def _add(sums: Array, cells: Array, points: Floats, residuals: Floats) -> None:
    q, (_, models, outputs) = points.shape[1], residuals.shape
    for i in range(len(cells)):
        row = sums[cells[i]]
        row[0] += 1
        for j in range(q):
            x = _clipped(points[i, j])
            row[1 + j] += np.int64(np.rint(_UNIT * x))
            row[1 + q + j] += np.int64(np.rint(_UNIT * x * x))
        for model in range(models):
            first, square = 1 + 2 * q + model * (outputs + 1), 0.0
            for j in range(outputs):
                r = _clipped(residuals[i, model, j])
                row[first + j] += np.int64(np.rint(_UNIT * r))
                square += r * r * (j < outputs - 1)
            row[first + outputs] += np.int64(np.rint(_UNIT * square / (outputs - 1)))
