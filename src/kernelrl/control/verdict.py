"""Judge a controller by what it does on the user's system, beside rivals from the same starts."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.control.filtered import FilteredLaw
from kernelrl.control.laws import COST
from kernelrl.control.paths import Policy
from kernelrl.control.problem import Problem
from kernelrl.control.rivals import rival_costs
from kernelrl.control.trial import MOST_SAMPLES, Trial
from kernelrl.safety.judging import SIZE
from kernelrl.safety.selection import allowed_states
from kernelrl.systems.simulation import Simulation, mean_rates, simulate

__all__ = ["Verdict", "judge"]

_GAP, _NOISY_GAP = 0.05, 0.25  # a controller that is wary of noise pays for it in calm runs
_RESTLESS = 0.2  # of the cost at the starts
_FAILURES = 0.1  # the share of runs that may miss the goal or the rest point
_MISJUDGED = 0.25  # of the cost: how far `cost_to_go` may be from it
_STEADY = 0.005  # of the cost
_EXTENSIONS = 6  # each makes the runs half as long again


@dataclass(frozen=True)
class Verdict:
    """How a controller did. docs/equations.md explains the fields, as the keys of `info`."""

    verdict: str
    problems: list[str]
    cost: float | None
    resting_rate: float
    expected_cost: float
    gap: float | None
    violation: float | None
    violating_runs: float
    failing_runs: float
    certified: float
    runs: int
    duration: float


def judge(controller: FilteredLaw, trial: Trial, guesses: Sequence[Policy]) -> Verdict:
    """Run the controller on the trial's starts, which must have had no part in choosing it."""
    system, problem, starts = controller.system, trial.problem, trial.starts
    runs = calm = _until_steady(controller, trial)
    duration, prices = float(calm.times[-1]), problem.resting + problem.surcharges(starts)
    if system.noisy:
        runs = simulate(system, controller, starts, duration, seed=trial.seed)
    gap = _gap(trial, calm, rival_costs(trial.planner, calm, controller.laws, guesses), prices)
    resting = (prices + problem.rate * problem.floor * system.noisy) * (not system.discount_rate)
    resting *= np.abs(resting).max() * duration > trial.trifle  # not a price, but rounding
    costs, expected = _whole_costs(problem, runs, resting), controller.cost_to_go(starts)
    diverged = float((np.isinf(costs) | _strays(problem, calm)).mean())
    certified = float(controller.certifies(allowed_states(system, 512, problem.rng)).mean())
    rounding = 1e-9 * controller.guard.tables.barriers[SIZE].max(initial=0.0)
    violating, failing = float((runs.violations > rounding).mean()), _failures(trial, calm)
    aim = "reach the goal" if problem.seeks_goal else "come to rest where the cost is least"
    most_gap, most_violating = (_NOISY_GAP, _FAILURES) if system.noisy else (_GAP, 0.0)
    problems = []
    if violating > most_violating:
        problems.append(f"{violating:.1%} of the runs break a constraint.")
    if certified < 0.1:
        problems.append(f"The safety filter certifies only {certified:.1%} of the allowed states.")
    if diverged:
        problems.append(
            f"{diverged:.1%} of the runs diverge or end far outside the ranges. Narrow the ranges "
            "to states that the controls can save."
        )
    if failing > _FAILURES:
        problems.append(
            f"{failing:.1%} of the runs do not {aim}. Check that it can be done within the limits."
        )
    if gap is not None and gap > most_gap:
        problems.append(
            f"The controller costs {gap:.1%} more than the best paths found. Raise effort, or "
            "fit the ranges to the motion."
        )
    if not diverged and _misjudges(trial, costs, expected):
        window = f" in {duration:.4g} units of time" * (not system.discount_rate)
        problems.append(
            f"cost_to_go expects a mean cost of {expected.mean():.4g}, but the runs cost "
            f"{costs.mean():.4g}{window}."
        )
    return Verdict(
        verdict="poor" if problems else "good",
        problems=problems,
        cost=None if diverged else float(costs.mean()),
        resting_rate=float(resting.mean()),
        expected_cost=float(expected.mean()),
        gap=gap,
        violation=runs.violation if runs.violation < np.inf else None,
        violating_runs=violating,
        failing_runs=failing,
        certified=certified,
        runs=len(costs),
        duration=duration,
    )


def _until_steady(controller: FilteredLaw, trial: Trial) -> Simulation:
    """Run without noise until the cost rate is steady, however short the planner's horizon is."""
    system, problem = controller.system, trial.problem
    runs = simulate(system, controller, trial.starts, trial.duration, noise=False)
    prices = problem.resting + problem.surcharges(trial.starts)
    for _ in range(_EXTENSIONS):
        duration, sound = runs.times[-1], np.isfinite(runs.costs) & ~_strays(problem, runs)
        more = min(duration / 2, MOST_SAMPLES * system.sample_time - duration)
        earlier, later = (mean_rates(system, runs, block) for block in (-2, -1))
        change = np.abs(later - earlier)[sound].sum() * _future(problem, duration)
        size = np.abs(runs.costs - prices * problem.weight(duration))[sound].sum()
        late = problem.seeks_goal and not runs.reached[sound].all()
        if more < system.sample_time or not (late or change > _STEADY * size + trial.trifle):
            break
        sequel = simulate(system, controller, runs.states[:, -1], more, noise=False)
        runs = runs.followed_by(sequel, system.discount_rate)
    return runs


def _future(problem: Problem, duration: float) -> float:
    """Return the weight of a cost rate that stays after a run; undiscounted, for as long again."""
    rate = problem.system.discount_rate
    return np.exp(-rate * duration) / rate if rate else duration


def _whole_costs(problem: Problem, runs: Simulation, resting: Floats) -> Floats:
    """Return the costs with their last rates kept up for ever; undiscounted, those beyond rest."""
    if not problem.system.discount_rate:
        return runs.costs - resting * runs.times[-1]
    return runs.costs + mean_rates(problem.guard.system, runs) * _future(problem, runs.times[-1])


def _gap(trial: Trial, runs: Simulation, rivals: Floats, prices: Floats) -> float | None:
    """Return the runs' excess, as a share of what the best cost beyond resting.

    A run that diverges, or that misses a sought goal, is counted as such and not here.
    """
    counted = np.isfinite(runs.costs) & ~_strays(trial.problem, runs)
    counted &= runs.reached | (not trial.problem.seeks_goal)
    if not counted.any():
        return None
    costs, best = runs.costs[counted], np.minimum(rivals, runs.costs)[counted]
    size = np.abs(best - prices[counted] * trial.problem.weight(runs.times[-1])).mean()
    return float((costs - best).mean() / max(size, trial.trifle))


def _misjudges(trial: Trial, costs: Floats, expected: Floats) -> bool:
    """Return whether the mean cost-to-go is further from the mean cost than chance explains."""
    errors = expected - costs
    chance = 2 * errors.std() / np.sqrt(len(errors)) * trial.problem.system.noisy
    return abs(errors.mean()) > _MISJUDGED * np.abs(costs).mean() + chance + trial.trifle


def _failures(trial: Trial, runs: Simulation) -> float:
    """Return the share of runs that miss the goal, or end at a cost rate well above the least.

    A run is excused if it has little left to pay, or if it costs what the regulator foretold:
    discounting can make it best to drift.
    """
    problem, system, starts = trial.problem, trial.problem.system, trial.starts
    if problem.schedule is None or system.has_goal:  # an avoided goal may be some starts' fate
        return float((~runs.reached).mean()) if problem.seeks_goal else 0.0
    surcharges, idle = problem.surcharges(starts), problem.schedule.at(starts)[:, len(system.low) :]
    rates = system.cost(runs.states[:, -1], runs.controls[:, -1]) - surcharges
    usual = np.abs(system.cost(starts, idle) - surcharges).mean()
    restless = rates > _RESTLESS * usual + 1e-6 * problem.cost_scale
    if problem.regulator is not None:
        first, last = (trial.planner.final(runs.states[:, k]) for k in (0, -1))
        restless &= last[:, -1] > _RESTLESS * first[:, -1].mean()
        duration, foretold = runs.times[-1], problem.regulator.blend(starts)[:, COST]
        costs = runs.costs - (problem.resting + surcharges) * problem.weight(duration)
        costs += np.exp(-problem.rate * duration) * last[:, 0]
        restless &= np.abs(costs - foretold) > _GAP * np.abs(foretold - problem.floor)
    return float(restless.mean())


def _strays(problem: Problem, runs: Simulation) -> Array:
    """Return which runs end more than a range's width outside it, in a costly state."""
    system = problem.system
    ends, inside = runs.states[:, -1], runs.states[:, -1].clip(system.low, system.high)
    far = (np.abs(ends - inside) > system.span).any(axis=1) & ~runs.reached
    controls = runs.controls[:, -1]
    return far & (system.cost(ends, controls) != system.cost(inside, controls))
