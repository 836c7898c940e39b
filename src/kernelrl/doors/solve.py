"""From equations to a controller.

1. The safety filter finds its backup policies.
2. Kernel smoothing gives a rough but global solution, and the Riccati equation an exact local one.
3. Trajectory optimisation from their paths gives many local models of the optimal law.
4. Under noise, to which paths are blind, the paper's policy iteration refines the best law so far.

Each stage's result is kept only if closed-loop runs show that it helps. Runs from other starts
then judge the winner.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict

import numpy as np
from numpy.typing import ArrayLike

from kernelrl.agents.controller import Controller
from kernelrl.archive import PathLike
from kernelrl.checks import as_count, as_floats
from kernelrl.compute.threads import serial_blas
from kernelrl.control.coarse import CoarseSolution
from kernelrl.control.contest import Contest
from kernelrl.control.filtered import FilteredLaw
from kernelrl.control.laws import LocalLaws
from kernelrl.control.paths import Planner, Policy
from kernelrl.control.problem import Problem
from kernelrl.control.refinement import refined
from kernelrl.control.search import best_paths, fitted_planner, search
from kernelrl.control.trial import Trial
from kernelrl.control.verdict import judge
from kernelrl.errors import InputError, warn_of
from kernelrl.safety.filter import SafetyFilter
from kernelrl.systems.system import System, as_system

__all__ = ["solve"]

MAX_EFFORT = 16
_CLOSE = 0.003  # a gap to the best paths below which nothing more is tried
_FAR = 0.03  # one above which the search is repeated, twice as wide
_THOROUGH = 0.5  # the least effort at which the filter gets further backups
_DRILLS, _MANY_PATHS = 3, 1000  # a first search with more paths drills twice as often
_MOST_SMOOTHED = 6  # states
_MODEL_NUMBERS = 800_000  # in all local models together
_PATH_NUMBERS = 12_000_000  # in one table of all paths' steps


def solve(
    system: System | PathLike,
    *,
    seed: int = 0,
    effort: float = 1.0,
    disturbance: Mapping[str, float] | ArrayLike | None = None,
    progress: Callable[[float], None] | None = None,
) -> Controller:
    """Return a near-optimal controller that keeps the system's constraints.

    If the result is poor, a `ProblemWarning` and `controller.info["problems"]` say why.

    Args:
        system: a `System`, or the path of a system file.
        effort: scales the numbers of paths, local models and representatives. Below 1, stages
            that gain little are left out; the constraints are kept and checked all the same.
        disturbance: bounds that the `SafetyFilter` must withstand.
        progress: called with the fraction done.
    """
    system, rng = as_system(system), np.random.default_rng(as_count(seed, "seed", 0))
    if np.ndim(effort) or not 0 < as_floats(effort, "effort") <= MAX_EFFORT:
        raise InputError(f"effort must be above 0 and at most {MAX_EFFORT}, not {effort!r}.")
    controller = _solved(system, disturbance, effort, rng, progress or (lambda _: None))
    controller.info["seed"] = int(seed)
    warn_of(controller.info["problems"])
    return controller


@serial_blas()
def _solved(
    system: System,
    disturbance: Mapping[str, float] | ArrayLike | None,
    effort: float,
    rng: np.random.Generator,
    report: Callable[[float], None],
) -> Controller:
    problem = Problem(SafetyFilter(system, disturbance), rng)
    smoothing = _smoothing(problem, effort)
    guesses: list[Policy] = [guess for guess in (smoothing, problem.regulator) if guess is not None]
    planner = fitted_planner(problem, guesses)
    report(0.2)
    contest = Contest(planner, guesses, effort)
    _run_stages(contest, smoothing, effort, lambda done: report(0.2 + 0.7 * done))
    report(0.9)
    laws = contest.winner.laws
    laws = laws.raised(system, *problem.base_models(laws.centres))
    controller = Controller(laws, contest.winner.guard)
    verdict = judge(controller, Trial(planner), guesses)
    controller.info = {**asdict(verdict), "method": contest.method}
    controller.info |= {"models": len(controller.laws), "stages": contest.costs}
    report(1.0)
    return controller


def _smoothing(problem: Problem, effort: float) -> CoarseSolution | None:
    """In many dimensions no affordable number of representatives beats the regulator as a guess."""
    system = problem.system
    if len(system.low) > _MOST_SMOOTHED and problem.regulator is not None:
        return None
    decisive = system.noisy or system.has_goal  # where paths may fail, smoothing must be fine
    work = 400_000 if decisive else 15_000 if len(system.low) < 3 else 100_000
    return CoarseSolution(problem, int(max(effort * work, work if decisive else 15_000)))


def _run_stages(
    contest: Contest,
    smoothing: CoarseSolution | None,
    effort: float,
    progress: Callable[[float], None],
) -> None:
    """Enter candidates, the simplest first, for as long as there is something to gain."""
    planner, problem = contest.planner, contest.planner.problem
    system, size = problem.system, (planner.d + 1) * (planner.d + planner.m + 1)  # of one model
    paths = min(600 if planner.d < 3 else 2000, _PATH_NUMBERS // (planner.length * size))
    models = min(4000 if planner.d < 3 else 20_000, _MODEL_NUMBERS // size)
    paths, models = (max(int(effort * count), 16) for count in (paths, models))
    guard = problem.guard

    def enter(method: str, laws: LocalLaws | None) -> None:
        if laws is not None:
            contest.enter(method, FilteredLaw(laws, guard))

    enter("regulator", problem.regulator)
    if system.constraints and effort >= _THOROUGH:  # first, so that paths start wherever it allows
        problem.guard = _wider_guard(planner, contest.guesses)
    if contest.gap > _CLOSE:
        drills = _DRILLS * (2 if paths > _MANY_PATHS else 1)
        laws = search(planner, contest.guesses, paths, models, drills, lambda x: progress(x / 2))
        enter("paths", laws)
    if contest.gap > 2 * _CLOSE / np.clip(effort, 0.1, 1) ** 2 and smoothing is not None:
        enter("smoothing", smoothing.laws(models * (1 + 3 * system.has_goal)))
    if problem.guard is not guard:
        rival = FilteredLaw(contest.winner.laws, problem.guard)
        contest.enter(f"{contest.method}, more backups", rival, _CLOSE)
        guard = problem.guard = contest.winner.guard
    if _FAR < contest.gap < np.inf and effort >= 1:
        guesses: list[Policy] = [contest.winner.laws, contest.guesses[0]]
        laws = search(
            planner, guesses, 2 * paths, 2 * models, _DRILLS, lambda x: progress((1 + x) / 2)
        )
        enter("more paths", laws)
    if system.noisy:
        with suppress(InputError):  # it may find no safe state to learn on, or no finite value
            enter("policy iteration", refined(problem, contest.winner.laws))


def _wider_guard(planner: Planner, guesses: Sequence[Policy]) -> SafetyFilter:
    """Return the filter, with more backups if it stands in the way of the best paths."""
    problem = planner.problem
    rows = best_paths(planner, problem.starts(512), guesses).rows[:, :, : planner.d]
    states = problem.rng.permutation(rows.reshape(-1, planner.d))[:8192]
    states = states[np.isfinite(states).all(axis=1)]
    blocked = states[problem.system.allows(states) & ~problem.guard.certifies(states)]
    if len(blocked) <= _CLOSE * len(states):
        return problem.guard
    guard = problem.guard.extended(blocked)
    return guard if guard.certifies(blocked).sum() > _CLOSE * len(states) else problem.guard
