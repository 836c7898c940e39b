"""Learn models from a pilot sample, then correct them with every sample of the log.

A model is linear in its weights, so the mean residual of a cell is the mean of the features over
the cell times the error in the weights. A ridge regression over the cells finds that error.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy.linalg import eigh

from kernelrl.checks import Array, Floats
from kernelrl.compute.threads import parallel_map
from kernelrl.models.regression.cells import Cells, Means
from kernelrl.models.regression.expansion import Expansion, draw
from kernelrl.models.regression.model import RegressionModel, learn_model
from kernelrl.models.regression.samples import Samples, Whitening

__all__ = ["corrected_models"]

Features = Callable[[Array], Array]  # from regressors (n, p) to features (F, n)

_PENALTIES = np.logspace(-4, 12, 33)
_LINEAR_PENALTY = 1e-3
_ANCHORS = 4096
_TRUST_IN_PILOT, _LEAST_TRUST = 0.15, 1e-3
_ROBUSTNESS = 0.2
_BLOCK = 2048


def corrected_models(
    whitening: Whitening,
    samples: Samples,
    rng: np.random.Generator,
    members: int,
    draws: int = 0,
    *,
    representatives: int | Floats,
    fold: Callable[[Any], Array],
) -> list[RegressionModel]:
    """Return models of the pilot's samples, corrected by one `fold` over the whole log."""
    models = [learn_model(samples, rng, draws) for _ in range(members)]
    if samples.terminated.all():
        return models
    cells = Cells.among(whitening, samples, models, representatives, rng)
    means, anchors = cells.means(fold(cells.summarise)), draw(samples.regressors(), _ANCHORS, rng)
    trust = max(_TRUST_IN_PILOT * len(samples) / means.counts.sum(), _LEAST_TRUST)

    def corrected(i: int) -> RegressionModel:
        model, residuals, units = models[i], means.residuals[i], cells.units[i]
        moving, paying, variances = model.dynamics.function, model.reward_model, means.variances[i]
        extended = model.dynamics.extended
        # For increments, noisier cells count for less. For rewards that would hide rare losses.
        noisiness = np.minimum(variances / (np.median(variances) + 1e-3), 100)
        steady = means.counts / (1 + _ROBUSTNESS * noisiness)
        fit = partial(_correction, means=means, anchors=anchors, trust=trust)
        move = fit(moving, moving.features, residuals[:, :-1], steady) * units[:-1]
        pay = fit(paying, lambda x: paying.features(extended(x)), residuals[:, -1:], means.counts)
        dynamics = model.dynamics._replace(function=moving.shifted(move))
        return replace(model, dynamics=dynamics, reward_model=paying.shifted(pay * units[-1]))

    return parallel_map(corrected, range(members))


def _correction(
    basis: Expansion,
    features_at: Features,
    residuals: Floats,
    emphasis: Floats,
    *,
    means: Means,
    anchors: Array,
    trust: float,
) -> Floats:
    """Return the change of weights, with a penalty for each output by generalised cross-validation.

    Means say nothing of what varies within the cells, so the change is also held small at the
    `anchors`, which stand for the pilot and weigh `trust` times all the cells.
    """
    size = len(basis.weights)
    products = np.zeros((size + residuals.shape[1],) * 2)
    for start in range(0, len(emphasis), _BLOCK):
        rows = slice(start, start + _BLOCK)
        both = np.vstack([_mean_features(features_at, means, rows), residuals[rows].T])
        both *= np.sqrt(emphasis[rows])
        products += both @ both.T
    features = features_at(anchors).astype(float)
    gram = products[:size, :size]
    held = gram + trust * emphasis.sum() / len(anchors) * (features @ features.T)
    values, vectors = eigh(held, np.diag(basis.penalties(_LINEAR_PENALTY)))
    values = np.maximum(values, 0) + 1e-13 * values[-1]
    seen, along = vectors.T @ gram @ vectors, vectors.T @ products[:size, size:]
    trials, losses = [], []
    for penalty in _PENALTIES:
        trials.append(step := along / (values + penalty)[:, None])
        misfit = products.diagonal()[size:] - (step * (2 * along - seen @ step)).sum(axis=0)
        freedom = (seen.diagonal() / (values + penalty)).sum()
        losses.append(misfit / max(1 - freedom / len(emphasis), 1e-3) ** 2)
    best = np.argmin(losses, axis=0)
    return vectors @ np.column_stack([trials[i][:, output] for output, i in enumerate(best)])


def _mean_features(features_at: Features, means: Means, rows: slice) -> Floats:
    """Return the features' means (F, n) over some cells, to second order in the cells' size."""
    centres = means.inputs[rows]
    total = (1.0 - len(means.directions)) * features_at(centres).astype(float)
    for deviations, direction in zip(means.deviations[rows].T, means.directions, strict=True):
        step = deviations[:, None] * direction
        total += (features_at(centres + step) + features_at(centres - step)) / 2
    return total
