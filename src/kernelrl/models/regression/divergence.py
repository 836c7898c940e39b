"""Find divergent samples: the steps in which the state ran away.

An unstable or drifting system can go a million times further out than a good policy ever would.
Those steps would set the scales of the state and of the reward, and blur all that matters. A task
that terminates has limits of its own, so nothing in it counts as running away.
"""

import numpy as np

from kernelrl.checks import Array
from kernelrl.data.episodes import first_rows
from kernelrl.data.transitions import Transitions

__all__ = ["lowest_decent_reward", "non_divergent"]

_REACH = 1.5  # times the range of the states with a decent reward
_FAR = 3.0  # times the reach: an excursion's furthest point
_JUMP = 0.7  # times the reach: its step across the edge


def lowest_decent_reward(data: Transitions) -> float:
    """Return the reward that is as far below a poor start as the best reward is above it."""
    if data.terminated.any():
        return -np.inf
    poor = min(np.quantile(data.rewards[first_rows(data)], 0.1), np.quantile(data.rewards, 0.75))
    return float(2 * poor - data.rewards.max())


def non_divergent(data: Transitions) -> Array:
    """Return all rows but those that have a very poor reward and drifted far from the others."""
    decent = data.rewards >= lowest_decent_reward(data)
    decent[first_rows(data)] = True
    if decent.all():
        return np.arange(len(data))
    low, high = np.quantile(data.states[decent], [0.002, 0.998], axis=0)
    reach = np.where((high > low) & (data.periods == 0), _REACH * (high - low) / 2, np.inf)
    distances = (np.abs(data.states - (low + high) / 2) / reach).max(axis=1)
    away = (distances > 1) & ~decent
    entries = away & ~np.roll(away, 1)
    excursions, peaks = np.cumsum(entries), np.zeros(entries.sum() + 1)
    np.maximum.at(peaks, excursions[away], distances[away])
    # A sudden jump, as into a breakdown, is something that the model has to learn.
    leaps = (np.abs(data.states - np.roll(data.states, 1, axis=0)) / reach).max(axis=1)[entries]
    divergent = (peaks > _FAR) & np.append(False, leaps < _JUMP)
    return np.flatnonzero(~(away & divergent[excursions]))
