"""The steps that `train` spends on trying out its policy, and random actions beside it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from kernelrl.api.returns import ENOUGH, is_whole, trial
from kernelrl.data.simulator import Simulator
from kernelrl.data.transitions import Transitions
from kernelrl.laws.kernel_law import KernelLaw
from kernelrl.solvers.online.exploration import Scores

__all__ = ["Trials"]

_TRIAL, _BASELINE = 0.04, 0.03  # of the steps: for the final policy, and for random actions
_MOST_RESERVED = 0.08  # of the steps; a longer trial comes before the last plan
_EPISODES = 30  # that are enough for either
_LEAST_BASELINE = 400  # steps, if no random episode is known


class Trials:
    """`episodes` returns new ones of an actor, until so many steps of the run are taken.

    Attributes:
        baseline: episodes of random actions.
        figures, problems: what the last trial found.
    """

    def __init__(
        self, simulator: Simulator, episodes: Callable[[Scores, int], list[Transitions]]
    ) -> None:
        self._simulator, self._episodes = simulator, episodes
        self.baseline: list[Transitions] = []
        self.figures: dict[str, Any] | None = None
        self.problems: list[str] = []
        self._held = True  # whether the baseline is the first round

    def measure_chance(self, mark: int, random: Callable[[int], Any]) -> None:
        """Draw every action afresh for some episodes, if they are short or none is known.

        Otherwise the first round's serve, whose random actions were held for random times.
        """
        simulator, before = self._simulator, len(self._simulator.finished)
        length = simulator.count * (
            np.mean(list(map(len, self.baseline))) if self.baseline else np.inf
        )
        steps, known = min(_BASELINE * mark, _EPISODES * length), any(map(is_whole, self.baseline))
        if not self.baseline:
            steps = min((mark - simulator.taken) / 2, max(steps, _LEAST_BASELINE))
        elif steps < (ENOUGH if known else 1) * length:
            return
        draw = partial(random, simulator.count)
        episodes = self._episodes(lambda _: draw(), simulator.taken + int(steps))
        del simulator.finished[before:]  # they are no part of the learning curve
        if episodes and (not known or all(map(is_whole, episodes))):
            self.baseline, self._held = episodes, False

    def reserve(self, steps: int) -> tuple[int, bool]:
        """Return how many of the last steps are for the trial: whole episodes, if there is room.

        With that comes whether they are too many not to learn from.
        """
        simulator, count = self._simulator, self._simulator.count
        recent = [length for *_, length in simulator.finished[-_EPISODES:]]
        length = max(*recent, *simulator.lengths, *map(len, self.baseline))
        usual = min(_TRIAL * steps / count, _EPISODES * length)
        wanted = length * int(
            max(1, usual / length, min(ENOUGH, _MOST_RESERVED * steps / count / length))
        )
        reserved = count * min(wanted, (steps - simulator.taken) // count)
        return reserved, reserved > _MOST_RESERVED * steps

    def run(
        self, law: KernelLaw, steps: int, final: bool, states: Callable[[Transitions], Transitions]
    ) -> None:
        """Try out a law. `states` turns an episode's readings into the states that it takes."""
        d = len(law.names)  # It may do without the run's history.
        if own := self._episodes(lambda states: law.allowed_scores(states[:, :d].copy()), steps):
            mark = getattr(self._simulator.env.spec, "reward_threshold", None)
            figures, self.problems = trial(law, list(map(states, own)), self.baseline, mark)
            self.figures = figures | {"final": final, "held": self._held}
