"""Choose between Gaussians and learnt features for the dynamics, on held-out steps.

Gaussians are quick, and calm under noise. Learnt features are several times as accurate where
there are contacts or many dimensions. Once they have clearly won, they are kept without a test.
"""

import numpy as np

from kernelrl.checks import Array
from kernelrl.models.regression.dynamics import Dynamics, learn_deep_dynamics, learn_dynamics
from kernelrl.models.regression.samples import Samples

__all__ = ["DynamicsSelection"]

_RUN, _RUNS_PER_HELD = 10, 10
_GOOD_ENOUGH = 0.01  # of the increments' mean length
_RETRY = 2  # times the samples of a test that the features lost
_CLEARLY = 0.9  # of the Gaussians' mean miss, on steps that they were fitted to


class DynamicsSelection:
    """Learns dynamics as `learn_dynamics` does."""

    def __init__(self) -> None:
        self._deep, self._width, self._steps = False, 0, 0
        self._lost_at = 0  # samples

    def prepare(self, width: int, steps: int) -> None:
        """Set the size of this round's networks and their steps of descent, or 0 for no test."""
        self._width, self._steps = width, steps

    def __call__(self, samples: Samples, rng: np.random.Generator, draws: int = 0) -> Dynamics:
        if self._deep:
            return learn_deep_dynamics(samples, self._width, self._steps, rng)
        shallow = learn_dynamics(samples, rng, draws)
        held = np.arange(len(samples)) // _RUN % _RUNS_PER_HELD == 1
        if not (self._steps and held.any()) or len(samples) < _RETRY * self._lost_at:
            return shallow
        checked = samples[np.flatnonzero(held)]
        miss = _mean_miss(shallow, checked)
        if miss > _GOOD_ENOUGH * _mean_length(checked.increments):
            deep = learn_deep_dynamics(
                samples[np.flatnonzero(~held)], self._width, self._steps, rng
            )
            if _mean_miss(deep, checked) < _CLEARLY * miss:
                self._deep = True
                return deep
        self._lost_at = len(samples)
        return shallow


def _mean_miss(dynamics: Dynamics, samples: Samples) -> float:
    return _mean_length(dynamics.increments(samples.regressors()) - samples.increments)


def _mean_length(rows: Array) -> float:
    return float(np.linalg.norm(rows, axis=1).mean())
