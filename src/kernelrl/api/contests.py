"""The steps that `train` spends on choosing among its policies."""

from collections.abc import Callable
from functools import partial

import numpy as np

from kernelrl.checks import Floats
from kernelrl.compute.threads import serial_blas
from kernelrl.data.simulator import Simulator
from kernelrl.laws.smoother import Smoother
from kernelrl.solvers.online.contest import Standings, contest
from kernelrl.solvers.online.exploration import Scores
from kernelrl.solvers.online.portfolio import Portfolio
from kernelrl.solvers.policy_search.planner import Planner

__all__ = ["Contests"]

_EPISODES, _EPISODES_OF_LONG_RUN = 24, 6  # that are worth more than a last plan
_SHARE, _SHARE_OF_ONE = 0.3, 0.2  # of a round's steps
_LONGEST, _SHORTEST = 2.0, 100  # the first is in units of 1 / (1 - discount)


class Contests:
    """`restart` resets from a seed and returns the states; `step` returns the copies that ended.

    Attributes:
        chosen: the final policy, once real episodes have chosen it.
    """

    def __init__(
        self,
        simulator: Simulator,
        portfolio: Portfolio,
        restart: Callable[[int], Floats],
        step: Callable[[Scores], list[int]],
    ) -> None:
        self._simulator, self._portfolio = simulator, portfolio
        self._restart, self._step = restart, step
        self.chosen: Smoother | None = None

    def hold(self, planner: Planner, until: int) -> None:
        """Choose what to follow up to so many steps of the run."""
        taken, entrants = self._simulator.taken, self._portfolio.entrants
        share = _SHARE if len(entrants) > 1 else _SHARE_OF_ONE
        longest = self._longest_episode()
        if not planner.data.terminated.any():  # A fall may come late, but a poor reward shows soon.
            longest = min(longest, _LONGEST / (1 - planner.ensemble.discount))
        stop = taken + int(share * (until - taken))
        if standings := self._contest(entrants, longest, stop, planner):
            with serial_blas():
                self._portfolio.settle(standings, planner)

    def hold_final(self, planner: Planner, until: int) -> None:
        """Choose what to return, if the plans are in doubt or there is room for whole episodes."""
        simulator, portfolio = self._simulator, self._portfolio
        lengths = [length for *_, length in simulator.finished[-_EPISODES:]]
        turns = self._room(until) / np.median(lengths) if lengths else 0
        finalists = portfolio.finalists
        least = _EPISODES_OF_LONG_RUN if portfolio.is_long else _EPISODES
        roomy = turns >= len(finalists) > 1 and turns * simulator.count >= least
        if portfolio.contested or roomy:
            standings = self._contest(finalists, self._longest_episode(), until, planner)
            self.chosen = finalists[standings.winner if standings else 0]

    def _contest(
        self, policies: list[Smoother], longest: float, until: int, planner: Planner
    ) -> Standings | None:
        """Let the first policies compete, as many as there is room for."""
        room = self._room(until)
        if not (policies := policies[: int(room / min(_SHORTEST, longest))]):
            return None
        length = int(min(room // len(policies), longest))
        return contest(policies, self._play, length, partial(self._room, until), planner)

    def _longest_episode(self) -> float:
        """Return how long a good policy's episode may be."""
        seen = max((length for *_, length in self._simulator.finished), default=np.inf)
        return min(self._simulator.time_limit or seen, 2 * seen)

    def _room(self, until: int) -> int:
        return (until - self._simulator.taken) // self._simulator.count

    def _play(self, actor: Scores, seed: int, length: int) -> tuple[Floats, Floats]:
        simulator, starts = self._simulator, self._restart(seed).copy()
        returns, running = np.zeros(simulator.count), np.ones(simulator.count, bool)
        for _ in range(length):
            ended = self._step(actor)
            returns += running * np.ravel(simulator.rewards)
            running[ended] = False
            if not running.any():
                break
        return starts, returns
