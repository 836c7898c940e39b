"""Count-based exploration of states that are labels, by real-time dynamic programming.

A label says nothing of its neighbours, so each pair of a state and an action must be tried, and a
plan that is a round old only repeats what it has found. This explorer learns at every step. With
n visits to a pair, it maximises the discounted sum of the novelty 1 / (1 + n)², on the counted
transitions. An untried pair is worth the most that any can be, as in R-max.
"""

from collections import Counter

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.data.transitions import Transitions
from kernelrl.laws.actions import ActionSet

__all__ = ["CountingExplorer"]

_DISCOUNT = 0.95
_UNTRIED = 1 / (1 - _DISCOUNT)
_SWEEPS = 30
_LINKS_PER_STEP = 50  # Sweeps over the whole table are spread out as it grows.
_ENDED = 0  # stands for the state after termination, which is worth an average one


class CountingExplorer:
    """Gives scores for the actions of a list."""

    def __init__(self, action_set: ActionSet, rng: np.random.Generator) -> None:
        self._actions = {action.item(): i for i, action in enumerate(action_set.listed())}
        self._rng, self._until_sweep = rng, 0
        self._places: dict[bytes, int] = {b"": _ENDED}
        self._values = [_UNTRIED]
        self._successors: dict[tuple[int, int], Counter[int]] = {}

    @property
    def has_untried(self) -> bool:
        """Whether an action has not been taken in some state that was seen."""
        return len(self._successors) < (len(self._places) - 1) * len(self._actions)

    def learn(self, state: Floats, action: Array, next_state: Floats, terminated: bool) -> None:
        """Count one transition, whoever chose its action."""
        pair = self._place(state), self._actions[action.item()]
        after = _ENDED if terminated else self._place(next_state)
        self._successors.setdefault(pair, Counter())[after] += 1
        self._until_sweep -= 1

    def learn_all(self, data: Transitions) -> None:
        for step in zip(data.states, data.actions, data.next_states, data.terminated, strict=True):
            self.learn(*step)

    def __call__(self, states: Floats) -> Floats:
        if self._until_sweep <= 0 and self._successors:
            self._sweep()
        scores = np.array([self._backup(self._place(state)) for state in states])
        return scores * (1 + 1e-9 * self._rng.random(scores.shape))  # Ties fall at random.

    def _place(self, state: Floats) -> int:
        place = self._places.setdefault(state.tobytes(), len(self._places))
        if place == len(self._values):
            self._values.append(_UNTRIED)
        return place

    def _backup(self, place: int) -> list[float]:
        scores = [_UNTRIED] * len(self._actions)
        for action in range(len(scores)):
            if counts := self._successors.get((place, action)):
                n = counts.total()
                ahead = sum(self._values[after] * count for after, count in counts.items())
                scores[action] = (1 + n) ** -2 + _DISCOUNT * ahead / n
        self._values[place] = max(scores)
        return scores

    def _sweep(self) -> None:
        width, values = len(self._actions), np.array(self._values)
        links = [
            (place * width + action, after, count)
            for (place, action), counts in self._successors.items()
            for after, count in counts.items()
        ]
        pairs, afters, counts = np.array(links).T
        visits = np.bincount(pairs, counts, len(values) * width)
        novelty, chances = np.where(visits, (1 + visits) ** -2, _UNTRIED), counts / visits[pairs]
        for _ in range(_SWEEPS):
            ahead = np.bincount(pairs, chances * values[afters], len(visits))
            values = (novelty + _DISCOUNT * ahead).reshape(-1, width).max(axis=1)
            values[_ENDED] = values[1:].mean()
        self._values, self._until_sweep = values.tolist(), 20 + len(links) // _LINKS_PER_STEP
