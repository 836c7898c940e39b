"""Judge a controller by running it, beside the best paths known from the same starts."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kernelrl.checks import Floats
from kernelrl.control.controller import Controller
from kernelrl.control.laws import COST
from kernelrl.control.paths import Planner, Policy
from kernelrl.control.search import best_paths
from kernelrl.safety.judging import SIZE
from kernelrl.safety.selection import allowed_states
from kernelrl.systems.simulation import Simulation, simulate

__all__ = ["Trial", "Verdict", "judge"]

_STARTS, _NOISY_STARTS = 64, 256
_MOST_SAMPLES = 20_000
_GAP, _NOISY_GAP = 0.05, 0.25  # a controller that is wary of noise pays for it in calm runs
_LOST = 30  # times the cost of never getting anywhere
_TRIFLE = 1e-4  # of the cost of crossing the ranges
_RESTLESS = 0.2  # of the cost at the starts
_FAILURES = 0.1  # the share of runs that may miss the goal or the rest point


class Trial:
    """Fresh starts, on which controllers are compared under the same noise.

    `share` scales their number.
    """

    def __init__(self, planner: Planner, share: float = 1.0) -> None:
        self.planner, self.problem = planner, planner.problem
        system = self.problem.system
        self.starts = self.problem.starts(int(share * (_NOISY_STARTS if system.noisy else _STARTS)))
        self.seed = int(self.problem.rng.integers(2**32))
        self.lost = self.problem.floor + self.problem.forfeit + _LOST * self.problem.ceiling
        longest = _MOST_SAMPLES * system.sample_time
        self.duration = min((1 + system.has_goal) * planner.step * planner.length, longest)

    def run(self, controller: Controller, noise: bool = True) -> tuple[Simulation, Floats]:
        """Return the runs, and their costs with an estimate of what comes after their ends.

        The costs stop at that of a lost run, so that a start which nothing saves decides nothing.
        """
        system = self.problem.system
        runs = simulate(system, controller, self.starts, self.duration, seed=self.seed, noise=noise)
        after = self.planner.passes.final(runs.states[:, -1])[:, 0]
        ends = np.full(len(after), runs.times[-1])
        for run in np.flatnonzero(runs.reached):
            after[run] = self.problem.forfeit
            ends[run] = runs.times[system.at_goal(runs.states[run]).argmax()]
        costs = runs.costs + np.exp(-self.problem.rate * ends) * after
        return runs, np.fmin(costs, self.lost)

    def gap(self, costs: Floats, guesses: Sequence[Policy]) -> tuple[float, float]:
        """Return how much more the runs cost than these policies' best paths, and its error."""
        best = np.minimum(best_paths(self.planner, self.starts, guesses).costs, costs)
        saved = best < self.lost
        if not saved.any():
            return 0.0, 0.0
        floor, discounted = self.problem.floor, self.problem.system.discount_rate > 0
        least = _TRIFLE * self.problem.cost_scale * self.problem.fastest
        size = max(np.abs(best[saved] - floor).mean(), abs(best[saved].mean()) * discounted, least)
        excess = (costs - best)[saved] / size
        return float(excess.mean()), float(excess.std() / np.sqrt(len(excess)))


@dataclass(frozen=True)
class Verdict:
    """How a controller did. docs/equations.md explains the fields, as the keys of `info`."""

    verdict: str
    problems: list[str]
    cost: float | None
    gap: float
    violation: float | None
    violating_runs: float
    certified: float
    runs: int
    duration: float


def judge(controller: Controller, trial: Trial, guesses: Sequence[Policy]) -> Verdict:
    """Run the controller on the trial's starts, which must have had no part in choosing it."""
    system, problem = controller.system, trial.problem
    runs, costs = trial.run(controller)
    calm, calm_costs = trial.run(controller, noise=False) if system.noisy else (runs, costs)
    gap, error = trial.gap(calm_costs, [controller.laws, *guesses])
    certified = float(controller.certifies(allowed_states(system, 512, problem.rng)).mean())
    rounding = 1e-9 * controller.guard.tables.barriers[SIZE].max(initial=0.0)
    violating = float((runs.violations > rounding).mean())
    failures, strays = _failures(trial, calm, calm_costs), _strays(trial, calm)
    aim = "reach the goal" if problem.seeks_goal else "come to rest where the cost is least"
    most_gap, most_violating = (_NOISY_GAP, _FAILURES) if system.noisy else (_GAP, 0.0)
    checks = {
        f"{violating:.0%} of runs break a constraint": violating > most_violating,
        f"the safety filter certifies only {certified:.0%} of the allowed states": certified < 0.1,
        f"{failures:.0%} of runs do not {aim}": failures > _FAILURES,
        f"{strays:.0%} of runs diverge or end far outside the ranges": strays > _FAILURES,
        f"the cost is {gap:.1%} above that of the best paths found": gap - error > most_gap,
    }
    problems = [text for text, failed in checks.items() if failed]
    return Verdict(
        verdict="poor" if problems else "good",
        problems=problems,
        cost=float(costs.mean() + problem.base) if costs.max() < trial.lost else None,
        gap=gap,
        violation=runs.violation if runs.violation < np.inf else None,
        violating_runs=violating,
        certified=certified,
        runs=len(costs),
        duration=float(trial.duration),
    )


def _failures(trial: Trial, runs: Simulation, costs: Floats) -> float:
    """Return the share of runs that miss the goal, or end at a cost rate well above the least.

    A run is excused if it has little left to pay, or if it costs what the regulator foretold:
    discounting can make it best to drift.
    """
    problem, system, rest = trial.problem, trial.problem.system, trial.problem.rest
    if rest is None or system.has_goal:  # a goal that is avoided may be some starts' fate
        return float((~runs.reached).mean()) if problem.seeks_goal else 0.0
    d = len(system.low)
    rates = system.cost(runs.states[:, -1], runs.controls[:, -1])
    usual = np.abs(system.cost(trial.starts, np.tile(rest[d:], (len(rates), 1)))).mean()
    restless = rates > _RESTLESS * usual + 1e-6 * problem.cost_scale
    if problem.regulator is not None:
        first, last = (trial.planner.passes.final(runs.states[:, k])[:, -1] for k in (0, -1))
        restless &= last > _RESTLESS * first.mean()
        foretold = problem.regulator.blend(trial.starts)[:, COST]
        restless &= np.abs(costs - foretold) > _GAP * np.abs(foretold - problem.floor)
    return float(restless.mean())


def _strays(trial: Trial, runs: Simulation) -> float:
    """Return the share of runs that end more than a range's width outside it, in a costly state."""
    system = trial.problem.system
    ends, inside = runs.states[:, -1], runs.states[:, -1].clip(system.low, system.high)
    far = (np.abs(ends - inside) > system.span).any(axis=1)
    controls = runs.controls[:, -1]
    return float((far & (system.cost(ends, controls) != system.cost(inside, controls))).mean())
