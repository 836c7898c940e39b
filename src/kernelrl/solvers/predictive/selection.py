"""Choose the look-ahead by paired closed-loop runs: the least work that is as good as any."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from kernelrl.checks import Floats
from kernelrl.solvers.predictive.draft import Choice, Draft
from kernelrl.solvers.predictive.operations import usual_operations
from kernelrl.solvers.predictive.runs import Bench
from kernelrl.solvers.predictive.step import INFEASIBLE

__all__ = ["Selection"]

_AS_GOOD = 0.004  # a regret, as a share of the cost
_BREACH, _ALARM = 1.0, 0.2  # the regret if every run breaks a limit, or every sample is infeasible
_WORST, _SMALL = 0.2, 0.1  # the worst run's weight; the share of the mean cost added to each run's
_FEWEST_STAGES = 5
_LONGEST = 32  # response times
_OVERHEAD = 15_000  # the operations that simulating a run's sample is worth


@dataclass(frozen=True, eq=False)
class _Trial:
    costs: Floats
    breaches: float
    alarms: float
    operations: int


class Selection:
    """Tries choices for as long as its budget of operations lasts, and keeps their results."""

    def __init__(
        self, draft: Draft, bench: Bench, budget: float, progress: Callable[[float], None]
    ) -> None:
        self.draft, self.bench, self.budget, self.progress = draft, bench, budget, progress
        self.trials: dict[Choice, _Trial] = {}
        self.spent = 0.0

    @property
    def best(self) -> Choice:
        """The choice of least regret."""
        regrets = self.regrets()
        return min(regrets, key=regrets.__getitem__)

    @property
    def winner(self) -> Choice:
        """The choice of least work among those that are as good as the best."""
        regrets = self.regrets()
        good = [choice for choice in regrets if regrets[choice] <= min(regrets.values()) + _AS_GOOD]
        return min(good, key=lambda c: self.trials[c].operations * (1 + c.iterations / 20))

    def regrets(self) -> dict[Choice, float]:
        """Return each choice's excess over each run's least cost, with a price on its failures."""
        costs = np.array([trial.costs for trial in self.trials.values()])
        least = costs.min(axis=0)
        costs, least = costs[:, np.isfinite(least)], least[np.isfinite(least)]
        sizes = np.abs(least) + _SMALL * np.abs(least).mean() if len(least) else least
        shares = ((costs - least) / (sizes + 1e-300)).clip(max=10.0)
        excess = shares.sum(axis=1) / max(len(least), 1) + _WORST * shares.max(axis=1, initial=0.0)
        return {
            choice: float(share + _BREACH * trial.breaches + _ALARM * trial.alarms)
            for (choice, trial), share in zip(self.trials.items(), excess, strict=True)
        }

    def search(self) -> None:
        """Lengthen the look-ahead, add what the system may need, and then take work away."""
        draft, system = self.draft, self.draft.law.system
        self._try(choice := draft.choice)
        whole = system.horizon / system.sample_time
        while choice.length < min(_LONGEST * draft.pace, whole):
            if not self._helps(choice := replace(choice, length=min(2 * choice.length, whole))):
                break
        if not draft.is_tracking:
            self._helps(replace(self.winner, exact=not self.winner.exact))
        if system.periods.any() or system.has_goal or self._struggles():
            self._helps(replace(self.winner, explores=True))
            self._helps(replace(self.winner, explores=True, kernel=True))
            if draft.gridder.longest_stage * self.winner.stages < self.winner.length:
                self._helps(replace(self.winner, explores=True, bold=True))
            self._helps(replace(self.winner, even=True))
            self._helps(replace(self.winner, iterations=2 * self.winner.iterations))
        if whole < np.inf:
            self._helps(replace(self.winner, even=True))
        if draft.law.settings.look_ahead.window:
            self._helps(replace(self.winner, rounds=2 * self.winner.rounds))
        while self._helps(replace(self.winner, stages=round(1.5 * self.winner.stages))):
            pass
        least = draft.pace / (1 if system.constraints else 2)
        for _ in range(4):
            winner = self.winner
            self._try(replace(winner, stages=max(round(winner.stages / 1.35), _FEWEST_STAGES)))
            if winner.length / 2 >= least and winner.length < whole:
                self._try(replace(self.winner, length=self.winner.length / 2))
            if self.winner == winner:
                break

    def _struggles(self) -> bool:
        trial = self.trials[self.winner]
        unsettled = max(self.regrets().values()) - self.regrets()[self.best] > 0.5
        return bool(trial.breaches or trial.alarms > 0.02 or unsettled or not self.draft.at.rests)

    def _helps(self, choice: Choice) -> bool:
        self._try(choice)
        return self.winner == choice

    def _try(self, choice: Choice) -> None:
        if choice in self.trials or not self.draft.allows(choice):
            return
        law = self.draft.built(self.draft.settings(choice))
        operations = usual_operations(law)
        work = self.bench.size * (operations + _OVERHEAD)
        if self.trials and self.spent + work > self.budget:
            return
        runs, self.spent = self.bench.run(law), self.spent + work
        broken = (runs.depths > 1e-9 * law.settings.scales.barriers).any(axis=1)
        alarms = (runs.statuses == INFEASIBLE).mean()
        self.trials[choice] = _Trial(runs.costs, broken.mean(), alarms, operations)
        self.progress(min(self.spent / self.budget, 1.0))
