"""What a controller would have earned in the log's place, on draws of an identified model."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from kernelrl.checks import Floats
from kernelrl.compute.student import half_width
from kernelrl.data.episodes import logged_value
from kernelrl.data.transitions import Transitions
from kernelrl.models.state_space.model import StateSpaceModel
from kernelrl.solvers.offline.estimate import Estimate
from kernelrl.solvers.offline.replay import Control, Replay, Runs, Windows
from kernelrl.solvers.offline.robust_control import DRAWS

__all__ = ["Counterfactual", "Outcome"]

_LONGEST, _ROWS = 400, 4000  # of one window, and of all of them on one draw
_MODEL_ERROR = 0.1  # of the value's distance from the best: error that all the draws share
_REACH = 0.25  # of a column's logged range: how far beyond it the log still counts as covering
_LEAST_LEAD, _MOST_LOSSES = 0.02, 0.15  # over the log, and the share of draws that may show less
_LEAST_COVERAGE = 0.5


class Outcome(NamedTuple):
    """A controller's values (windows, draws), and the share of its steps that the log covers."""

    values: Floats
    coverage: float

    @property
    def value(self) -> float:
        return float(self.values.mean())


class Counterfactual:
    """Replays of a log on those draws of its model that no controller was tuned on.

    With many episodes, a value is the discounted return from their starts. With a few long
    records, every row counts as a start: it is the mean reward over 1 - discount.

    Attributes:
        logged: the outcome of the logged actions in the same windows.
        best: the value of the log's best step, kept up for ever.
    """

    def __init__(self, model: StateSpaceModel, formula: str, discount: float) -> None:
        self.model, self.formula, self.discount = model, formula, discount
        windows, draws = Windows.of(model.records, _LONGEST, _ROWS), model.plausible[DRAWS:]
        self._draws, steps = len(draws), windows.steps
        every = windows._replace(firsts=windows.firsts.repeat(len(draws)))
        self._replay = Replay.of(model, draws, every)
        self._weights = np.full(steps, 1 / steps / (1 - discount))
        if windows.episodic:  # An episode is taken to go on as its last quarter went.
            self._weights, late = discount ** np.arange(steps), 3 * steps // 4
            self._weights[late:] += discount**steps / (1 - discount) / (steps - late)
        self.logged = self._outcome(self._replay.logged)
        self.best = float(self._replay.logged.rewards(formula, model).max() / (1 - discount))

    def run(self, start: Callable[[int], Control]) -> Outcome:
        """Return the outcome of the controller that `start` puts to work on so many plants."""
        return self._outcome(self._replay.run(start(len(self._replay.gains))))

    def lead(self, outcome: Outcome, rival: Outcome) -> Floats:
        """Return the share of a rival's distance from the best that it makes up, on each draw."""
        gains = (outcome.values - rival.values).mean(axis=0)
        return gains / max(self.best - rival.value, 1e-300)

    def beats_the_log(self, outcome: Outcome) -> bool:
        """Tell whether an outcome is better than the log's on nearly all the draws."""
        return bool(np.quantile(self.lead(outcome, self.logged), _MOST_LOSSES) > _LEAST_LEAD)

    def estimate(self, outcome: Outcome, data: Transitions, in_sample: bool) -> Estimate:
        """Return the estimate, beside the value of the log itself, which is in sequence.

        The errors of the draws, of the sample of windows and of the model's form add in squares.
        The uncovered share of the gain over the log is added to that.
        """
        episodic = self._replay.windows.episodic
        logged = data.rewards.mean() / (1 - self.discount)
        logged = logged_value(data, self.discount) if episodic else float(logged)
        coverage, discount = outcome.coverage, self.discount
        if coverage < _LEAST_COVERAGE or not np.isfinite(outcome.value):
            reason = f"the log covers only {coverage:.0%} of what the policy does."
            return Estimate(None, None, logged, coverage, discount, in_sample, reason)
        # The windows are corrected for how they differ from the whole log, as a ratio estimator is.
        ratio = (self.best - outcome.value) / max(self.best - self.logged.value, 1e-300)
        value = outcome.value + min(max(ratio, 0.0), 1.0) * (logged - self.logged.value)
        by_window, by_draw = outcome.values.mean(axis=1), outcome.values.mean(axis=0)
        errors = [half_width(by_draw), half_width(by_window) / len(by_window) ** 0.5]
        half = float(np.linalg.norm([*errors, _MODEL_ERROR * abs(self.best - value)]))
        at_risk = (1 - coverage) * max(value - logged, 0.0)
        interval = value - half - at_risk, min(value + half, max(self.best, value))
        return Estimate(value, interval, logged, coverage, discount, in_sample)

    def _outcome(self, runs: Runs) -> Outcome:
        values = self._weights @ np.nan_to_num(runs.rewards(self.formula, self.model), nan=-np.inf)
        records, covered = self.model.records, np.ones(runs.readings.shape[:2], bool)
        for met, seen in (runs.readings, records.filled), (runs.inputs, records.inputs):
            low, high = seen.min(axis=0), seen.max(axis=0)
            covered &= (np.abs(met - met.clip(low, high)) <= _REACH * (high - low)).all(axis=2)
        return Outcome(values.reshape(-1, self._draws), float(covered.mean()))
