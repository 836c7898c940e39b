"""A test for a hidden confounder: an operator who offsets a load that is not in the log.

The load then passes for the action's effect, which it cancels or reverses. No fit shows that, for
the wrong model predicts the log as well as the right one. What gives it away is the operator's own
feedback, which by the wrong model does nothing, or pushes the wrong way.
"""

from typing import NamedTuple

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.models.regression.samples import Samples

__all__ = ["futile_feedback"]

_REACTS, _SHOWS = 3.3, 3.0  # standard errors, of a feedback gain and of an effect
_DRAWS, _LEAST_STAGES = 100, 4
_ROWS, _ROWS_A_STAGE = 10, 10  # of a step response


class _Posterior(NamedTuple):
    """Least-squares weights (columns, targets), with roots of their two covariances."""

    mean: Floats
    columns: Floats
    targets: Floats

    @classmethod
    def of(cls, columns: Array, targets: Array) -> "_Posterior":
        columns, targets = (a - a.mean(axis=0, dtype=float) for a in (columns, targets))
        inverse = np.linalg.inv(columns.T @ columns + 1e-6 * len(columns) * np.eye(len(columns.T)))
        mean = inverse @ columns.T @ targets
        misses = targets - columns @ mean
        noise = misses.T @ misses / len(misses) + 1e-12 * np.eye(len(mean.T))
        return cls(mean, np.linalg.cholesky(inverse), np.linalg.cholesky(noise))

    @property
    def scores(self) -> Floats:
        """Each weight's size in standard errors."""
        errors = np.outer(*(np.linalg.norm(root, axis=1) for root in (self.columns, self.targets)))
        return np.abs(self.mean) / errors

    def draws(self, rng: np.random.Generator) -> Floats:
        normal = rng.normal(size=(_DRAWS, *self.mean.shape))
        return self.mean + self.columns @ normal @ self.targets.T


def futile_feedback(samples: Samples, depth: int, rng: np.random.Generator) -> Array:
    """Return which of the actions' scores react to the state, to no effect or to the wrong one.

    The feedback K and the plant are linear regressions. The plant's takes at least `depth` of the
    samples' stages of lags. With S its mean step response, negative feedback has K S < 0.
    """
    d, width = samples.increments.shape[1], samples.inputs.shape[1]

    def plant(stages: int) -> _Posterior:
        regressors = np.hstack([samples.inputs, samples.lags[:, : stages * width]])
        return _Posterior.of(regressors, samples.increments)

    law = _Posterior.of(np.hstack([samples.points, samples.lags]), samples.actions)
    gains = np.where(law.scores > _REACTS, law.mean, 0)[:d]
    poles = samples.delay_line.poles[: max(depth, _LEAST_STAGES)]
    responses = _mean_step_responses(plant(len(poles)).draws(rng), poles, width)
    low, middle = np.quantile((responses * gains.T).sum(axis=2), [0.16, 0.5], axis=0)
    idle = (plant(0).scores[d:width] < _SHOWS).all(axis=1) & (depth == 0)
    return gains.any(axis=0) & (idle | (middle > _SHOWS * (middle - low)))


def _mean_step_responses(weights: Floats, poles: Array, width: int) -> Floats:
    """Return each draw's mean state after a unit step in each action, (draws, actions, d)."""
    d, rows = weights.shape[2], _ROWS + _ROWS_A_STAGE * len(poles)
    line = np.zeros((len(weights), width - d, 1 + len(poles), width))
    line[:, :, 0, d:] = np.eye(width - d)
    total = np.zeros((*line.shape[:2], d))
    for _ in range(rows):
        increments = line.reshape(*line.shape[:2], -1) @ weights
        line[:, :, 1:] += (1 - poles[:, None]) * (line[:, :, :-1] - line[:, :, 1:])
        line[:, :, 0, :d] = (line[:, :, 0, :d] + increments).clip(-1e9, 1e9)
        total += line[:, :, 0, :d]
    return total / rows
