"""How `train` acts while it gathers data.

Each episode has one mood. Most follow the latest policy, with random actions mixed in at one of
a few rates; the rest follow an explorer, a linear policy that the model expects to reach new
states. A random action is held for a heavy-tailed number of steps, since brief ones cancel out.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from kernelrl.checks import Floats
from kernelrl.policy.actions import ActionSet
from kernelrl.policy.smoother import Projection

__all__ = ["Behaviour"]

Scores = Callable[[Floats], Floats]

_RATES = 0.0, 0.02, 0.1, 0.3
_EXPLORING, _EXPLORING_WITHOUT_A_POLICY = 0.1, 0.9
_LONGEST_HOLD = 50
_LONGEST_MOOD = 1000  # for tasks whose episodes never end


@dataclass
class _Mood:
    """`gains` are an explorer's; without them or a policy, every action is random."""

    rate: float
    gains: Floats | None
    steps_left: int = _LONGEST_MOOD
    held: Floats | None = None
    hold_left: int = 0


class Behaviour:
    """Chooses action scores for `count` copies of a task."""

    def __init__(self, action_set: ActionSet, count: int, rng: np.random.Generator) -> None:
        self._action_set, self._rng = action_set, rng
        self._continuous = np.repeat(action_set.table[:, 2], np.diff(action_set.table[:, :2])[:, 0])
        self._policy: Scores | None = None
        self._explorers: tuple[Projection, Floats] | None = None
        self._moods = [self._mood() for _ in range(count)]

    def adopt(self, policy: Scores | None, explorers: tuple[Projection, Floats] | None) -> None:
        """Switch to a new policy, and to explorers: a projection, and gains (n, k, d + 1) on it."""
        self._policy, self._explorers = policy, explorers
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
            elif mood.gains is not None and self._explorers:
                point = self._explorers[0](states[copy : copy + 1])[0]
                scores[copy] = mood.gains[:, :-1] @ point + mood.gains[:, -1]
            elif not self._action_set.is_list:  # or the model could not tell action from state
                scores[copy] += self._continuous * rng.normal(0, mood.rate + 0.05, width)
            mood.steps_left -= 1
            if not mood.steps_left:
                self.restart(copy)
        return scores

    def _mood(self) -> _Mood:
        rng, share = self._rng, _EXPLORING if self._policy else _EXPLORING_WITHOUT_A_POLICY
        if self._explorers and rng.random() < share:
            return _Mood(_RATES[1], rng.choice(self._explorers[1]))
        return _Mood(_RATES[rng.integers(len(_RATES))] if self._policy else 1.0, None)
