"""The states that `train` learns on: the readings, with their angles and any history."""

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.data.transitions import Transitions
from kernelrl.laws.actions import ActionSet
from kernelrl.laws.history import History, ages_in
from kernelrl.models.regression.angles import find_periods
from kernelrl.models.regression.memory import find_history

__all__ = ["Representation"]

_NEAR_LIMIT, _PILE = 0.8, 3  # far more episodes must end at a limit than just short of it
_CLOCK = 0.02  # the share of the time's variance that a state with a clock leaves unexplained


class Representation:
    """What has been found out about the readings, and the memory of `count` copies of the task.

    Attributes:
        declared, periods: of the angles that the user named, and of all.
        history: what joins a reading. It stays empty unless `remembers` is true.
        needed: the least history that `revise` may choose, for a safety filter's sake.
        time_limit: the length at which a termination only means that time is up, or 0.
    """

    def __init__(self, action_set: ActionSet, d: int, count: int) -> None:
        self._action_set, self._count = action_set, count
        self.declared, self.periods, self.remembers = np.zeros(d), np.zeros(d), True
        self.needed, self.time_limit = History(), 0
        self.adopt(History())

    def adopt(self, history: History) -> None:
        self.history, self._fresh = history, history.fresh(len(self.periods), self._action_set)
        self._memory = np.tile(self._fresh, (self._count, 1))

    def find_time_limit(self, data: Transitions) -> None:
        self.time_limit = _time_limit(data)

    def timed(self, data: Transitions) -> Transitions:
        """Return the same steps, with a truncation for each termination at the time limit."""
        data = data[:]
        if self.time_limit:
            late = data.terminated & (ages_in(data) + 1 == self.time_limit)
            data.terminated, data.truncated = data.terminated & ~late, data.truncated | late
        return data

    def revise(self, data: Transitions, rng: np.random.Generator) -> bool:
        """Look for angles and hidden state, and return whether the representation changed."""
        before, data = (tuple(self.periods), self.history), data[:]
        data.periods = self.periods = find_periods(data, self._action_set, self.periods, rng)
        if self.remembers:
            history = find_history(data, self._action_set, self.history | self.needed, rng)
            if history != self.history:
                self.adopt(history)
        return before != (tuple(self.periods), self.history)

    def of(self, data: Transitions) -> Transitions:
        """Return the same steps between such states."""
        data = self.timed(data)
        data.periods = self.periods
        return self.history.of(data, self._action_set)

    def states(self, readings: Floats, lengths: list[int]) -> Floats:
        """Return each copy's state, given its reading and the steps of its episode so far."""
        if not self.history:
            return readings
        self._memory[np.equal(lengths, 0)] = self._fresh
        return self.history.stacked(readings, self._memory)

    def remember(self, states: Floats, actions: Array) -> None:
        """Take in the actions that were taken in those states."""
        if self.history:
            self._memory = self.history.shifted(states, self._action_set.encode(actions))


def _time_limit(data: Transitions) -> int:
    """Return the length at which a time limit is reported as a termination, or 0.

    That is so if the longest episodes pile up at one length, and the last step pays as others do.
    Where the state tells the time, the ending is a true part of the task.
    """
    if data.truncated.any() or data.terminated.all() or not data.terminated.any():
        return 0
    lengths = ages_in(data) + 1
    last = lengths == lengths.max()
    near = data.terminated & ~last & (lengths >= _NEAR_LIMIT * lengths.max())
    if last.all() or not data.terminated[last].all() or last.sum() < max(2, _PILE * near.sum()):
        return 0
    low, high = data.rewards[~last].min(), data.rewards[~last].max()
    if np.abs(data.rewards[last] - (low + high) / 2).max() > high - low:
        return 0
    terms = np.column_stack([data.states, np.ones(len(data))])
    unexplained = lengths - terms @ np.linalg.lstsq(terms, lengths)[0]
    return int(lengths.max()) if unexplained.var() > _CLOCK * lengths.var() else 0
