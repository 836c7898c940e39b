"""Closed-loop validation of a controller on the user's system, from held-out starts."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.models.symbolic.simulation import Simulation, mean_rates, simulate
from kernelrl.safety.backup_barrier import SIZE
from kernelrl.safety.selection import allowed_states
from kernelrl.solvers.optimal_control.filtered import FilteredLaw
from kernelrl.solvers.optimal_control.ilqr import Feedback
from kernelrl.solvers.optimal_control.problem import Problem
from kernelrl.solvers.optimal_control.scenarios import MOST_SAMPLES, Scenarios
from kernelrl.solvers.optimal_control.suboptimality import reference_costs

__all__ = ["Validation", "validate"]

_GAP, _NOISY_GAP = 0.05, 0.25  # a controller that is wary of noise pays for it in calm runs
_UNSETTLED = 0.2  # of the cost at the starts
_FAILURES = 0.1  # the share of runs that may miss the goal or the equilibrium
_MISJUDGED = 0.25  # of the cost: how far `cost_to_go` may be from it
_STEADY = 0.005  # of the cost
_EXTENSIONS = 6  # each makes the runs half as long again


@dataclass(frozen=True)
class Validation:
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


def validate(
    controller: FilteredLaw, scenarios: Scenarios, guesses: Sequence[Feedback]
) -> Validation:
    """Run the controller on the scenarios' starts, which must have had no part in choosing it."""
    system, problem, starts = controller.system, scenarios.problem, scenarios.starts
    runs = calm = _until_steady(controller, scenarios)
    duration, steady = float(calm.times[-1]), problem.steady_rate + problem.excess_rates(starts)
    if system.noisy:
        runs = simulate(system, controller, starts, duration, seed=scenarios.seed)
    references = reference_costs(scenarios.ilqr, calm, controller.laws, guesses)
    gap = _gap(scenarios, calm, references, steady)
    offset = (steady + problem.rate * problem.floor * system.noisy) * (not system.discount_rate)
    offset *= np.abs(offset).max() * duration > scenarios.negligible  # rounding
    costs, expected = _whole_costs(problem, runs, offset), controller.cost_to_go(starts)
    diverged = float((np.isinf(costs) | _strays(problem, calm)).mean())
    certified = float(controller.certifies(allowed_states(system, 512, problem.rng)).mean())
    rounding = 1e-9 * controller.guard.tables.barriers[SIZE].max(initial=0.0)
    violating, failing = float((runs.violations > rounding).mean()), _failures(scenarios, calm)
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
    if not diverged and _misjudges(scenarios, costs, expected):
        window = f" in {duration:.4g} units of time" * (not system.discount_rate)
        problems.append(
            f"cost_to_go expects a mean cost of {expected.mean():.4g}, but the runs cost "
            f"{costs.mean():.4g}{window}."
        )
    return Validation(
        verdict="poor" if problems else "good",
        problems=problems,
        cost=None if diverged else float(costs.mean()),
        resting_rate=float(offset.mean()),
        expected_cost=float(expected.mean()),
        gap=gap,
        violation=runs.violation if runs.violation < np.inf else None,
        violating_runs=violating,
        failing_runs=failing,
        certified=certified,
        runs=len(costs),
        duration=duration,
    )


def _until_steady(controller: FilteredLaw, scenarios: Scenarios) -> Simulation:
    """Run without noise until the cost rate is steady, however short iLQR's horizon is."""
    system, problem = controller.system, scenarios.problem
    runs = simulate(system, controller, scenarios.starts, scenarios.duration, noise=False)
    steady = problem.steady_rate + problem.excess_rates(scenarios.starts)
    for _ in range(_EXTENSIONS):
        duration, sound = runs.times[-1], np.isfinite(runs.costs) & ~_strays(problem, runs)
        more = min(duration / 2, MOST_SAMPLES * system.sample_time - duration)
        earlier, later = (mean_rates(system, runs, block) for block in (-2, -1))
        change = np.abs(later - earlier)[sound].sum() * _future(problem, duration)
        size = np.abs(runs.costs - steady * problem.weight(duration))[sound].sum()
        late = problem.seeks_goal and not runs.reached[sound].all()
        changing = change > _STEADY * size + scenarios.negligible
        if more < system.sample_time or not (late or changing):
            break
        sequel = simulate(system, controller, runs.states[:, -1], more, noise=False)
        runs = runs.followed_by(sequel, system.discount_rate)
    return runs


def _future(problem: Problem, duration: float) -> float:
    """Return the weight of a cost rate that stays after a run; undiscounted, for as long again."""
    rate = problem.system.discount_rate
    return np.exp(-rate * duration) / rate if rate else duration


def _whole_costs(problem: Problem, runs: Simulation, offset: Floats) -> Floats:
    """Return the costs with their last rates kept up for ever; undiscounted, less `offset`."""
    if not problem.system.discount_rate:
        return runs.costs - offset * runs.times[-1]
    return runs.costs + mean_rates(problem.guard.system, runs) * _future(problem, runs.times[-1])


def _gap(scenarios: Scenarios, runs: Simulation, others: Floats, steady: Floats) -> float | None:
    """Return the runs' excess, as a share of what the best cost beyond the steady state.

    A run that diverges, or that misses a sought goal, is counted as such and not here.
    """
    counted = np.isfinite(runs.costs) & ~_strays(scenarios.problem, runs)
    counted &= runs.reached | (not scenarios.problem.seeks_goal)
    if not counted.any():
        return None
    costs, best = runs.costs[counted], np.minimum(others, runs.costs)[counted]
    size = np.abs(best - steady[counted] * scenarios.problem.weight(runs.times[-1])).mean()
    return float((costs - best).mean() / max(size, scenarios.negligible))


def _misjudges(scenarios: Scenarios, costs: Floats, expected: Floats) -> bool:
    """Return whether the mean cost-to-go is further from the mean cost than chance explains."""
    errors = expected - costs
    chance = 2 * errors.std() / np.sqrt(len(errors)) * scenarios.problem.system.noisy
    return abs(errors.mean()) > _MISJUDGED * np.abs(costs).mean() + chance + scenarios.negligible


def _failures(scenarios: Scenarios, runs: Simulation) -> float:
    """Return the share of runs that miss the goal, or end at a cost rate well above the least.

    A run is excused if it has little left to pay, or if it costs what the regulator foretold:
    discounting can make it best to drift.
    """
    problem, system, starts = scenarios.problem, scenarios.problem.system, scenarios.starts
    if problem.schedule is None or system.has_goal:  # an avoided goal may be some starts' fate
        return float((~runs.reached).mean()) if problem.seeks_goal else 0.0
    excess, idle = problem.excess_rates(starts), problem.schedule.at(starts)[:, len(system.low) :]
    rates = system.cost(runs.states[:, -1], runs.controls[:, -1]) - excess
    usual = np.abs(system.cost(starts, idle) - excess).mean()
    unsettled = rates > _UNSETTLED * usual + 1e-6 * problem.cost_scale
    if problem.regulator is not None:
        terminal, ends = scenarios.ilqr.terminal, runs.states[:, -1]
        unsettled &= terminal.guessed(ends) > _UNSETTLED * terminal.guessed(starts).mean()
        duration, foretold = runs.times[-1], problem.regulator.blend(starts).cost_to_go
        costs = runs.costs - (problem.steady_rate + excess) * problem.weight(duration)
        costs += np.exp(-problem.rate * duration) * terminal(ends)
        unsettled &= np.abs(costs - foretold) > _GAP * np.abs(foretold - problem.floor)
    return float(unsettled.mean())


def _strays(problem: Problem, runs: Simulation) -> Array:
    """Return which runs end more than a range's width outside it, in a costly state."""
    system = problem.system
    ends, inside = runs.states[:, -1], runs.states[:, -1].clip(system.low, system.high)
    far = (np.abs(ends - inside) > system.span).any(axis=1) & ~runs.reached
    controls = runs.controls[:, -1]
    return far & (system.cost(ends, controls) != system.cost(inside, controls))
