"""The stages from a plain system to a feedback law.

1. The safety filter finds its backup policies.
2. KBSF value iteration gives a rough but global solution, and LQR an exact local one.
3. iLQR, started from their trajectories, gives many local models of the optimal law.
4. Under noise, to which iLQR is blind, policy iteration with CTGP refines the best law so far.

Each stage's result is kept only if paired closed-loop runs show that it helps. Runs from other
starts then validate the winner.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace

import numpy as np
from numpy.typing import ArrayLike

from kernelrl.compute.threads import serial_blas
from kernelrl.errors import InputError
from kernelrl.models.symbolic.system import System
from kernelrl.safety.filter import SafetyFilter
from kernelrl.solvers.optimal_control.coarse import CoarseSolution
from kernelrl.solvers.optimal_control.filtered import FilteredLaw
from kernelrl.solvers.optimal_control.ilqr import ILQR, Feedback
from kernelrl.solvers.optimal_control.laws import LocalLaws
from kernelrl.solvers.optimal_control.multistart import best_plans, refined, search, sized_ilqr
from kernelrl.solvers.optimal_control.offsets import OffsetObserver
from kernelrl.solvers.optimal_control.policy_iteration import Iteration, policy_iteration
from kernelrl.solvers.optimal_control.problem import Problem
from kernelrl.solvers.optimal_control.scenarios import Scenarios
from kernelrl.solvers.optimal_control.selection import PairedSelection
from kernelrl.solvers.optimal_control.validation import validate

__all__ = ["design"]

_CLOSE = 0.003  # a gap to the best plans below which nothing more is tried
_FAR = 0.03  # one above which the law is refined further
_THOROUGH = 0.5  # the least effort at which the filter gets further backups
_ROUNDS, _MANY_PLANS = 3, 1000  # a first search with more plans has twice the rounds
_MOST_SMOOTHED = 6  # states
_ROUGH_MODELS = 8000  # of a first policy
_MODEL_NUMBERS = 800_000  # in all local models together
_PLAN_NUMBERS = 12_000_000  # in one table of all plans' steps


@serial_blas()
def design(
    system: System,
    disturbance: Mapping[str, float] | ArrayLike | None,
    effort: float,
    method: str | None,
    rng: np.random.Generator,
    report: Callable[[float], None],
) -> tuple[FilteredLaw, OffsetObserver]:
    """Return the best law behind its filter, with its validation in `info`, and its observer."""
    problem = Problem(SafetyFilter(system, disturbance), rng)
    coarse = _coarse_solution(problem, effort)
    guesses: list[Feedback] = [guess for guess in (coarse, problem.regulator) if guess is not None]
    ilqr = sized_ilqr(problem, guesses)
    report(0.2)
    selection = PairedSelection(ilqr, guesses, effort)
    staged, iteration = lambda done: report(0.2 + 0.7 * done), None
    if method is None:
        _run_stages(selection, coarse, effort, staged)
    else:
        iteration = _run_method(method, selection, coarse, effort, staged)
    ilqr = replace(ilqr, problem=problem.behind(selection.winner.guard))
    report(0.9)
    laws = selection.winner.laws
    laws = laws.raised(system, *problem.base_models(laws.centres))
    controller = FilteredLaw(laws, selection.winner.guard)
    validation = validate(controller, Scenarios(ilqr), guesses)
    controller.info = {**asdict(validation), "method": selection.method}
    controller.info |= {"models": len(controller.laws), "stages": selection.costs}
    if iteration:
        problems = validation.problems + iteration.problems
        controller.info |= {"rounds": iteration.costs, "problems": problems}
        controller.info["verdict"] = "poor" if problems else "good"
    report(1.0)
    return controller, OffsetObserver.of(problem)


def _coarse_solution(problem: Problem, effort: float) -> CoarseSolution | None:
    """In many dimensions no affordable number of representatives beats the regulator as a guess."""
    system = problem.system
    if len(system.low) > _MOST_SMOOTHED and problem.regulator is not None:
        return None
    decisive = system.noisy or system.has_goal  # where plans may fail, KBSF must be fine
    work = 400_000 if decisive else 15_000 if len(system.low) < 3 else 100_000
    return CoarseSolution(problem, int(max(effort * work, work if decisive else 15_000)))


def _run_stages(
    selection: PairedSelection,
    coarse: CoarseSolution | None,
    effort: float,
    progress: Callable[[float], None],
) -> None:
    """Enter candidates, the simplest first, for as long as there is something to gain."""
    ilqr, problem = selection.ilqr, selection.ilqr.problem
    system, size = problem.system, (ilqr.d + 1) * (ilqr.d + ilqr.m + 1)  # of one model
    plans = min(600 if ilqr.d < 3 else 2000, _PLAN_NUMBERS // (ilqr.length * size))
    models = min(4000 if ilqr.d < 3 else 20_000, _MODEL_NUMBERS // size)
    plans, models = (max(int(effort * count), 16) for count in (plans, models))
    guard = problem.guard

    def enter(method: str, laws: LocalLaws | None) -> None:
        if laws is not None:
            selection.enter(method, FilteredLaw(laws, guard))

    enter("regulator", problem.regulator)
    if system.constraints and effort >= _THOROUGH:  # first, so that plans start wherever it allows
        ilqr = replace(ilqr, problem=problem.behind(_wider_guard(ilqr, selection.guesses)))
    if selection.gap > _CLOSE:
        rounds = _ROUNDS * (2 if plans > _MANY_PLANS else 1)
        laws = search(ilqr, selection.guesses, plans, models, rounds, lambda x: progress(x / 2))
        enter("paths", laws)
    if selection.gap > 2 * _CLOSE / np.clip(effort, 0.1, 1) ** 2 and coarse is not None:
        enter("smoothing", coarse.laws(models * (1 + 3 * system.has_goal)))
    if ilqr.problem.guard is not guard:
        widened = FilteredLaw(selection.winner.laws, ilqr.problem.guard)
        selection.enter(f"{selection.method}, more backups", widened, _CLOSE)
        guard = selection.winner.guard
        ilqr = replace(ilqr, problem=problem.behind(guard))
    if _FAR < selection.gap < np.inf and effort >= 1:
        best = selection.winner.laws.parts
        laws = refined(
            ilqr, best, plans // 2, models // 2, _ROUNDS, lambda x: progress((1 + x) / 2)
        )
        enter("more paths", laws)
    if system.noisy:
        with suppress(InputError):  # it may find no safe state to learn on, or no finite value
            iteration = policy_iteration(
                "ctgp", ilqr, [selection.winner.laws], effort / 2, patience=1
            )
            enter("policy iteration", iteration.laws)


def _run_method(
    method: str,
    selection: PairedSelection,
    coarse: CoarseSolution | None,
    effort: float,
    progress: Callable[[float], None],
) -> Iteration:
    """Enter the paper's policy iteration alone, from the LQR or from KBSF's solution."""
    ilqr, problem = selection.ilqr, selection.ilqr.problem
    if problem.system.constraints and effort >= _THOROUGH:
        ilqr = replace(ilqr, problem=problem.behind(_wider_guard(ilqr, selection.guesses)))
    rough = None if coarse is None else coarse.laws(_ROUGH_MODELS)
    firsts = [laws for laws in (problem.regulator, rough) if laws is not None]
    iteration = policy_iteration(method, ilqr, firsts, effort, progress=progress)
    selection.enter(method, FilteredLaw(iteration.laws, ilqr.problem.guard))
    return iteration


def _wider_guard(ilqr: ILQR, guesses: Sequence[Feedback]) -> SafetyFilter:
    """Return the filter, with more backups if it stands in the way of the best plans."""
    problem = ilqr.problem
    visited = best_plans(ilqr, problem.starts(512), guesses).states
    states = problem.rng.permutation(visited.reshape(-1, ilqr.d))[:8192]
    states = states[np.isfinite(states).all(axis=1)]
    blocked = states[problem.system.allows(states) & ~problem.guard.certifies(states)]
    if len(blocked) <= _CLOSE * len(states):
        return problem.guard
    guard = problem.guard.extended(blocked)
    return guard if guard.certifies(blocked).sum() > _CLOSE * len(states) else problem.guard
