"""Judge a controller by simulating it, on its own system or on another."""

from typing import Any

import numpy as np

from kernelrl.checks import Floats
from kernelrl.errors import InputError
from kernelrl.laws.explanation import THIN_SUPPORT, shown
from kernelrl.models.symbolic.simulation import Simulation, divergences, mean_rates, simulate
from kernelrl.models.symbolic.system import System
from kernelrl.reporting import curves
from kernelrl.reporting.coordinates import thinned
from kernelrl.reporting.planes import as_runs
from kernelrl.reporting.subject import Subject
from kernelrl.reporting.verdict import (
    FAILURES,
    RUNS,
    Findings,
    Grade,
    Judgement,
    disagree,
    ranges,
    region,
    run_figures,
    share,
)
from kernelrl.safety.selection import allowed_states
from kernelrl.solvers.optimal_control.equilibrium import destination

__all__ = ["on_system"]

_DURATION = 10.0  # if the controller does not say how long it needs
_CHECKED = 1024


def on_system(
    subject: Subject, system: System, count: int | None, duration: float | None, seed: int
) -> Findings:
    """Run from random allowed states: from those that the filter certifies, if there are enough."""
    controller, count = subject.source, count or RUNS
    if system.state_names != controller.system.state_names:
        raise InputError(f"The controller is for {controller.system!r}, not for {system!r}.")
    states = allowed_states(controller.system, max(_CHECKED, 8 * count), seed)
    certified = controller.certifies(states)
    unfit = system.at_goal(states) | ~system.allows(states)
    chosen = np.argsort(2 * unfit + ~certified, kind="stable")[:count]
    duration = controller.info.get("duration", _DURATION) if duration is None else duration
    runs = simulate(system, controller, states[chosen], duration, seed=seed)
    own = system.to_json() == controller.system.to_json()
    verdict = _graded(runs, system, controller.info if own else None)
    verdict.how_sure = _confidence(runs, system, own, int(certified[chosen].sum()))
    verdict.cautions = _cautions(subject, states, certified, runs)
    verdict.figures["certified"] = float(certified.mean())
    first, last = map(controller.cost_to_go, (runs.states[:, 0], runs.states[:, -1]))
    expected, incurred = first - np.exp(-system.discount_rate * runs.times[-1]) * last, runs.costs
    if controller.info.get("resting_rate"):  # which the cost-to-go leaves out
        expected += runs.times[-1] * mean_rates(system, runs)
    if disagree(expected, incurred):
        verdict.cautions.append(
            f"Its cost-to-go is off: it expects {shown(expected.mean())} over these runs, and pays "
            f"{shown(incurred.mean())}."
        )
    plot = {"Costs, expected and paid": lambda ax: curves.calibration(expected, incurred, ax)}
    subject.system = system  # so that the plots show the constraints that the runs were held to
    sample = as_runs(subject, runs, len(chosen))
    worst = np.lexsort([runs.costs, runs.violations])[-1]
    sample = [sample.pop(worst), *sample[:5]]
    return Findings(verdict, sample, "simulated runs, including the worst", plot)


def _graded(runs: Simulation, system: System, solved: dict[str, Any] | None) -> Judgement:
    """`solved` is what the solve found, if that was about this system."""
    figures = run_figures(runs)
    count, broke = figures["runs"], figures["violating_runs"]
    diverged = divergences(system, runs)
    seeks_goal = system.has_goal and destination(system).seeks_goal
    missed, excused = int((~runs.reached).sum()) * seeks_goal, FAILURES * count
    faults = [  # how many runs did what, and how many may
        (broke, f"{broke} of {count} runs broke a constraint.", excused * system.noisy),
        (missed, f"{missed} of {count} runs did not reach the goal in time.", excused),
    ]
    problems = diverged + [text for number, text, allowed in faults if number > allowed]
    slips = [text for number, text, _ in faults if number]
    kept = " and kept the constraints" * bool(system.constraints)
    clean = f"No run diverged{' or broke a constraint' * bool(kept)}"
    checked = solved is not None and "expected_cost" in solved
    grade: Grade
    if problems:
        grade, headline = "poor", " ".join(problems)
    elif solved is None or not checked or solved["problems"]:
        grade, headline = "unrated", " ".join(slips) or f"{clean}."
        if not checked:
            headline += " There is no trusted best cost to compare it with."
            headline += " Solve it again to get one." * (solved is not None)
    elif slips:
        grade, headline = "fair", " ".join(slips)
    elif seeks_goal:
        grade, headline = "good", f"It reached the goal{kept} in all {count} simulated runs."
    else:
        held = kept or " and stayed bounded"
        grade, headline = "good", f"It passed the solve's checks{held} in {count} new runs."
    cost = figures["cost"] = None if diverged else runs.cost
    good = []
    if cost is not None:
        good.append(f"Its mean cost over {shown(runs.times[-1])} time units is {shown(cost)}.")
    if solved and checked and solved["gap"] is not None:
        gap, calm = max(solved["gap"], 0.001), ", without noise" * system.noisy
        good.append(f"The solve's runs came within {gap:.1%} of the best paths found{calm}.")
    if broke:
        good.append(f"The worst run went {shown(runs.violation)} beyond a constraint.")
    good = good or ["It has no finite cost."]
    return Judgement(grade, headline, good, figures=figures, problems=problems)


def _confidence(runs: Simulation, system: System, own: bool, certified: int) -> list[str]:
    count = len(runs.costs)
    starts = "random states within the ranges"
    if system.constraints:
        which = "all" if certified == count else f"only {certified}"
        starts = f"random allowed states, {which} of them certified by the safety filter"
    lines = [f"The {count} runs began in {starts}."]
    if not own:
        lines.append(
            "This system is not the one that it was made for. The filter's guarantee and the "
            "cost-to-go are for the original."
        )
    elif system.constraints and system.noisy:
        lines.append("Under noise the filter makes a violation unlikely, not impossible.")
    lines.append("All of this holds for the equations. Nothing here was measured on a plant.")
    return lines


def _cautions(subject: Subject, states: Floats, certified: Any, runs: Simulation) -> list[str]:
    controller, cautions = subject.source, []
    if not certified.all():
        cautions.append(
            f"The filter cannot promise to keep the constraints from {share(1 - certified.mean())} "
            "of the allowed states." + region(subject, states, ~certified)
        )
    if infeasible := (runs.infeasible > 0).sum():
        cautions.append(f"The filter was infeasible at some point in {infeasible} of the runs.")
    visited = thinned(runs.states.swapaxes(0, 1), 100).reshape(-1, states.shape[1])
    if (strays := (controller.support(visited) < THIN_SUPPORT).mean()) >= 0.05:
        cautions.append(f"The runs spent {share(strays)} of their time far from its local models.")
    return [*cautions, f"Outside the ranges that it was solved for{ranges(subject)}."]
