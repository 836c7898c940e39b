"""How `train` acts while it gathers data.

Each episode has one mood. Most follow the latest policy, with random actions mixed in at one of
a few rates; the rest follow an explorer, which the model expects to reach new states.
 A random action is held for a heavy-tailed number of steps, since brief ones cancel out.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from kernelrl.checks import Floats
from kernelrl.policy.actions import ActionSet

__all__ = ["Behaviour"]

Scores = Callable[[Floats], Floats]

_RATES = 0.0, 0.02, 0.1, 0.3
_LONGEST_HOLD = 50
_LONGEST_EXCURSION = 200
_LONGEST_MOOD = 1000  # for tasks whose episodes never end


@dataclass
class _Mood:
    """`rate` is the chance that a random action starts at a step."""

    rate: float
    explorer: Scores | None
    steps_left: int = _LONGEST_MOOD
    held: Floats | None = None
    hold_left: int = 0


class Behaviour:
    """Chooses action scores for `count` copies of a task."""

    def __init__(self, action_set: ActionSet, count: int, rng: np.random.Generator) -> None:
        self._action_set, self._rng = action_set, rng
        self._policy: Scores | None = None
        self._share = 0.0
        self._explorers: Sequence[Scores] = ()
        self._moods = [self._mood() for _ in range(count)]

    def adopt(
        self, policy: Scores | None, explorers: Sequence[Scores] = (), share: float = 0.0
    ) -> None:
        """Switch to a new policy, and to explorers that get this share of the episodes."""
        self._policy, self._explorers, self._share = policy, explorers, share
        self._moods = [self._mood() for _ in self._moods]

    def restart(self, copy: int) -> None:
        self._moods[copy] = self._mood()

    def __call__(self, states: Floats) -> Floats:
        rng, width = self._rng, self._action_set.width
        scores = self._policy(states) if self._policy else np.zeros((len(states), width))
        for copy, mood in enumerate(self._moods):
            if not mood.hold_left and rng.random() < mood.rate:
                mood.held = self._action_set.random(1, rng)[0]
                mood.hold_left = min(rng.zipf(1.6 if mood.rate == 1 else 2.5), _LONGEST_HOLD)
            if mood.hold_left:
                scores[copy], mood.hold_left = mood.held, mood.hold_left - 1
            elif mood.explorer:
                scores[copy] = mood.explorer(states[copy : copy + 1])[0]
            elif not self._action_set.is_list:  # or the model could not tell action from state
                scores[copy] += self._action_set.ranged * rng.normal(0, mood.rate + 0.05, width)
            mood.steps_left -= 1
            if not mood.steps_left:
                self.restart(copy)
        return scores

    def _mood(self) -> _Mood:
        rng = self._rng
        if self._explorers and rng.random() < self._share:
            return _Mood(
                _RATES[1],
                self._explorers[int(rng.integers(len(self._explorers)))],
                _LONGEST_EXCURSION,
            )
        return _Mood(_RATES[rng.integers(len(_RATES))] if self._policy else 1.0, None)
