"""Score controllers quickly under common random numbers: the same starts and the same noise."""

from collections.abc import Sequence

import numpy as np

from kernelrl.checks import Floats
from kernelrl.models.symbolic.simulation import simulate
from kernelrl.solvers.optimal_control.filtered import FilteredLaw
from kernelrl.solvers.optimal_control.ilqr import ILQR, Feedback
from kernelrl.solvers.optimal_control.multistart import best_plans

__all__ = ["MOST_SAMPLES", "Scenarios"]

MOST_SAMPLES = 20_000  # in a run
_STARTS, _NOISY_STARTS = 64, 256
_LOST = 30  # times the cost of never getting anywhere
_NEGLIGIBLE = 1e-4  # of the cost of crossing the ranges


class Scenarios:
    """Fresh starts, on which controllers are compared under the same noise.

    `share` scales their number.
    """

    def __init__(self, ilqr: ILQR, share: float = 1.0) -> None:
        self.ilqr, self.problem = ilqr, ilqr.problem
        system = self.problem.system
        self.starts = self.problem.starts(int(share * (_NOISY_STARTS if system.noisy else _STARTS)))
        self.seed = int(self.problem.rng.integers(2**32))
        self.lost = self.problem.floor + self.problem.goal_cost + _LOST * self.problem.ceiling
        #: A cost too small to count.
        self.negligible = _NEGLIGIBLE * self.problem.cost_scale * self.problem.fastest
        longest = MOST_SAMPLES * system.sample_time
        self.duration = min((1 + system.has_goal) * ilqr.step * ilqr.length, longest)

    def run(self, controller: FilteredLaw) -> Floats:
        """Return the runs' costs, with an estimate of what comes after their ends.

        The costs stop at that of a lost run, so that a start which nothing saves decides nothing.
        """
        system = self.problem.system
        runs = simulate(system, controller, self.starts, self.duration, seed=self.seed)
        after = self.ilqr.terminal(runs.states[:, -1])
        ends = np.full(len(after), runs.times[-1])
        for run in np.flatnonzero(runs.reached):
            after[run] = self.problem.goal_cost
            ends[run] = runs.times[system.at_goal(runs.states[run]).argmax()]
        costs = runs.costs + np.exp(-self.problem.rate * ends) * after
        costs -= self.problem.excess_rates(self.starts) * self.problem.weight(runs.times[-1])
        return np.fmin(costs, self.lost)

    def gap(self, costs: Floats, guesses: Sequence[Feedback]) -> float:
        """Return how much more the runs cost than these policies' best plans."""
        best = np.minimum(best_plans(self.ilqr, self.starts, guesses).costs, costs)
        saved = best < self.lost
        if not saved.any():
            return 0.0
        floor, discounted = self.problem.floor, self.problem.system.discount_rate > 0
        size = max(np.abs(best[saved] - floor).mean(), abs(best[saved].mean()) * discounted)
        return float((costs - best)[saved].mean() / max(size, self.negligible))
