"""Find the steps in which the state ran away.

An unstable or drifting system can go a million times further out than a good policy ever would.
Those steps would set the scales of the state and of the reward, and blur all that matters. A task
that terminates has limits of its own, so nothing in it counts as running away.
"""

import numpy as np

from kernelrl.checks import Array
from kernelrl.data.transitions import Transitions

__all__ = ["lowest_decent_reward", "within_reach"]

_REACH = 1.5  # times the range of the states with a decent reward
_JUMP = 3.0  # times the reach


def lowest_decent_reward(data: Transitions) -> float:
    """Return the reward that is as far below a poor start as the best reward is above it."""
    if data.terminated.any():
        return -np.inf
    poor = min(np.quantile(data.rewards[_firsts(data)], 0.1), np.quantile(data.rewards, 0.75))
    return float(2 * poor - data.rewards.max())


def within_reach(data: Transitions) -> Array:
    """Return all rows but those that have a very poor reward and drifted far from the others."""
    decent = data.rewards >= lowest_decent_reward(data)
    decent[_firsts(data)] = True
    if decent.all():
        return np.arange(len(data))
    low, high = np.quantile(data.states[decent], [0.002, 0.998], axis=0)
    reach = np.where((high > low) & (data.periods == 0), _REACH * (high - low) / 2, np.inf)
    distances = (np.abs(data.states - (low + high) / 2) / reach).max(axis=1)
    away = (distances > 1) & ~decent
    # A sudden jump, as into a breakdown, is something that the model has to learn.
    entries = np.maximum.accumulate(np.where(away & ~np.roll(away, 1), np.arange(len(data)), 0))
    return np.flatnonzero(~away | (distances[entries] > _JUMP))


def _firsts(data: Transitions) -> Array:
    return np.unique(data.episodes, return_index=True)[1]
