"""How `train` acts while it gathers data.

A copy of the task keeps one mode for an episode or a few hundred steps. Most modes follow the
latest policy, with random actions mixed in at one of a few rates; the rest follow an explorer,
which the model expects to reach new states. A random action is held for a heavy-tailed number of
steps, since brief ones cancel out.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from kernelrl.checks import Floats
from kernelrl.data.transitions import Transitions
from kernelrl.laws.actions import ActionSet

__all__ = ["Behaviour", "EarlyResets", "Scores"]

Scores = Callable[[Floats], Floats]

_RATES = 0.0, 0.02, 0.1, 0.3
_LEAST_NOISE_SCALE = 0.1
_LONGEST_HOLD = 50
_LONGEST_MODE = 200
_SHORTEST_EPISODE, _LONG_EPISODE = 0.5, 2.5  # in units of 1 / (1 - discount)
_ENOUGH_STARTS = 150


@dataclass
class _Mode:
    """`rate` is the chance that a random action starts at a step.

    A continuous action goes the share `noise_scale` of the way from the policy's to the exploring
    one, since the useful actions may be far smaller than their bounds.
    """

    rate: float
    explorer: Scores | None = None
    noise_scale: float = _LEAST_NOISE_SCALE
    steps_left: int = _LONGEST_MODE
    held: Floats | None = None
    hold_left: int = 0


class Behaviour:
    """Chooses action scores for `count` copies of a task."""

    def __init__(self, action_set: ActionSet, count: int, rng: np.random.Generator) -> None:
        self._action_set, self._rng = action_set, rng
        self._ranged = action_set.ranged.any()  # A space has one kind of component.
        self._policy: Scores | None = None
        self._share, self._floor = 0.0, -np.inf
        self._explorers: Callable[[], Sequence[Scores]] = list
        self._modes = [self._mode() for _ in range(count)]

    @property
    def has_policy(self) -> bool:
        return self._policy is not None

    def adopt(
        self,
        policy: Scores | None,
        explorers: Callable[[], Sequence[Scores]] = list,
        share: float = 0.0,
        floor: float = -np.inf,
    ) -> None:
        """Switch to a new policy, and to explorers that get this share of the modes.

        Once a reward falls below `floor`, exploring stops and the policy takes over.
        """
        self._policy, self._explorers, self._share = policy, explorers, share
        self._floor = floor if policy else -np.inf
        self._modes = [self._mode() for _ in self._modes]

    def notice(self, rewards: Floats, ended: Sequence[int]) -> None:
        """Take in what a step paid each copy, and which copies' episodes it ended."""
        for copy, mode in enumerate(self._modes):
            mode.steps_left -= 1
            if copy in ended or not mode.steps_left:
                self._modes[copy] = self._mode()
            elif rewards[copy] < self._floor:
                self._modes[copy] = _Mode(0.0)

    def __call__(self, states: Floats) -> Floats:
        rng, width, ranged = self._rng, self._action_set.width, self._ranged
        scores = self._policy(states) if self._policy else np.zeros((len(states), width))
        for copy, mode in enumerate(self._modes):
            wish = self._wish(mode, states[copy : copy + 1])
            if wish is not None and ranged:
                own = scores[copy].clip(-1, 1)
                scores[copy] = own + mode.noise_scale * (wish.clip(-1, 1) - own)
            elif wish is not None:
                scores[copy] = wish
            elif ranged:  # or the model could not tell the action from the state
                scores[copy] += rng.normal(0, mode.noise_scale * (mode.rate + 0.05), width)
        return scores

    def _wish(self, mode: _Mode, state: Floats) -> Floats | None:
        """Return the scores of an exploring action, if one is due."""
        if not mode.hold_left and self._rng.random() < mode.rate:
            mode.held = self._action_set.random(1, self._rng)[0]
            mode.hold_left = min(self._rng.zipf(1.6 if mode.rate == 1 else 2.5), _LONGEST_HOLD)
        if mode.hold_left:
            mode.hold_left -= 1
            return mode.held
        return mode.explorer(state)[0] if mode.explorer else None

    def _mode(self) -> _Mode:
        rng = self._rng
        noise_scale = min(1.0, _LEAST_NOISE_SCALE ** rng.uniform(-0.3, 1)) if self._policy else 1.0
        if rng.random() < self._share:
            explorers = self._explorers()
            return _Mode(_RATES[1], explorers[int(rng.integers(len(explorers)))], noise_scale)
        return _Mode(_RATES[rng.integers(len(_RATES))] if self._policy else 1.0, None, noise_scale)


class EarlyResets:
    """Cuts long episodes short, since a few starts say little of the others, or of their targets.

    An episode outlasts n steps with a chance in proportion to 1 / n, so some still run to the end.
    """

    def __init__(self, discount: float, rng: np.random.Generator) -> None:
        self._unit, self._rng, self._shortest = 1 / (1 - discount), rng, np.inf

    def consider(self, data: Transitions, limit: int | None, possible: bool) -> None:
        """Cut from now on if episodes are long and few, and only a time limit ends them."""
        lengths = np.unique(data.episodes, return_counts=True)[1]
        length = lengths.max() if data.truncated.any() else limit or np.inf
        few = length > _LONG_EPISODE * self._unit and len(lengths) < _ENOUGH_STARTS
        cuts = possible and few and not data.terminated.any()
        self._shortest = max(_SHORTEST_EPISODE * self._unit, _LONGEST_HOLD) if cuts else np.inf

    def due(self, length: int) -> bool:
        """Return whether to cut an episode that has reached this length."""
        return length >= self._shortest and self._rng.random() * length < 1
