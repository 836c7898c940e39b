"""From equations to a controller.

1. The safety filter finds its backup policies.
2. Kernel smoothing gives a rough but global solution, and the Riccati equation an exact local one.
3. Trajectory optimisation from their paths gives many local models of the optimal law.
4. Under noise, to which paths are blind, the paper's policy iteration refines the best law so far.

Each stage's result is kept only if closed-loop runs show that it helps. Runs from other starts
then judge the winner.
"""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict
from functools import cache

import numpy as np
from numpy.typing import ArrayLike

from kernelrl.archive import PathLike
from kernelrl.checks import as_count, as_floats
from kernelrl.control.controller import Controller
from kernelrl.control.laws import LocalLaws
from kernelrl.control.paths import Planner, Policy
from kernelrl.control.problem import Problem
from kernelrl.control.refinement import refined
from kernelrl.control.search import best_paths, fitted_planner, search
from kernelrl.control.smoothing import Smoothing
from kernelrl.control.verdict import Trial, judge
from kernelrl.errors import ConvergenceWarning, InputError
from kernelrl.safety.filter import SafetyFilter
from kernelrl.systems.system import System, as_system

__all__ = ["solve"]

MAX_EFFORT = 16
_CLOSE = 0.005  # a gap to the best paths below which nothing more is tried
_CANDOUR = 0.1  # the weight of an error in a controller's cost-to-go, which breaks near ties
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

    If the result is poor, a `ConvergenceWarning` and `controller.info` say why.

    Args:
        system: a `System`, or the path of a system file.
        effort: scales the numbers of representatives, paths and local models, and so the time.
        disturbance: bounds that the `SafetyFilter` must withstand.
        progress: called with the fraction done.
    """
    system, rng = as_system(system), np.random.default_rng(as_count(seed, "seed", 0))
    if np.ndim(effort) or not 0 < as_floats(effort, "effort") <= MAX_EFFORT:
        raise InputError(f"effort must be above 0 and at most {MAX_EFFORT}, not {effort!r}.")
    report = progress or (lambda _: None)
    problem = Problem(SafetyFilter(system, disturbance), rng)
    d = len(system.low)
    smoothing = Smoothing(
        problem, int(effort * (400_000 if system.noisy else 15_000 if d < 3 else 100_000))
    )
    guesses: list[Policy] = [smoothing, *filter(None, [problem.regulator])]
    planner = fitted_planner(problem, guesses)
    report(0.2)
    contest = _Contest(planner, guesses)
    for method, laws in _stages(contest, smoothing, effort, lambda done: report(0.2 + 0.6 * done)):
        if laws is not None:
            contest.enter(method, Controller(laws, problem.guard))
    report(0.9)
    controller = contest.winner
    verdict = judge(controller, Trial(planner), guesses)
    controller.info = {**asdict(verdict), "method": contest.method, "seed": int(seed)}
    controller.info |= {"models": len(controller.laws), "stages": contest.costs}
    if verdict.problems:
        warnings.warn(
            f"This controller is poor: {'; '.join(verdict.problems)}. Check that the task can be "
            "done within the limits and that the ranges cover the motion, or raise effort.",
            ConvergenceWarning,
            stacklevel=2,
        )
    report(1.0)
    return controller


class _Contest:
    """Keeps the controller that costs least on one set of starts."""

    winner: Controller

    def __init__(self, planner: Planner, guesses: list[Policy]) -> None:
        self.planner, self.guesses, self.trial = planner, guesses, Trial(planner)
        self.method, self.least = "", np.inf
        self.costs: dict[str, float | None] = {}
        self._best = cache(lambda controller: self.trial.best_cost([controller.laws, *guesses]))

    def enter(self, method: str, controller: Controller) -> bool:
        """Run a controller, and return whether it is the best so far."""
        mean = float(self.trial.run(controller)[1].mean())
        self.costs[method] = mean if np.isfinite(mean) else None
        misjudged = abs(controller.cost_to_go(self.trial.starts).mean() - mean)
        cost = (
            mean - self.planner.problem.floor + min(_CANDOUR * misjudged, _CANDOUR / 10 * abs(mean))
        )
        if wins := bool(not self.method or cost < self.least):
            self.winner, self.method, self.least = controller, method, cost
        return wins

    def open(self, gap: float = _CLOSE) -> bool:
        """Return whether more than this may be left to gain. Under noise the paths cannot tell."""
        if not self.method or self.planner.problem.system.noisy:
            return True
        best = self._best(self.winner)
        return not self.least <= best + gap * abs(best)


def _stages(
    contest: _Contest, smoothing: Smoothing, effort: float, progress: Callable[[float], None]
) -> Iterator[tuple[str, LocalLaws | None]]:
    """Yield candidate laws, the simplest first, for as long as there is something to gain."""
    planner, problem = contest.planner, contest.planner.problem
    d, m = planner.d, planner.m
    yield "regulator", problem.regulator
    size = (d + 1) * (d + m + 1)  # numbers in one model
    paths = min(600 if d < 3 else 2000, _PATH_NUMBERS // (planner.length * size))
    models = min(4000 if d < 3 else 20_000, _MODEL_NUMBERS // size)
    paths, models = (max(int(effort * count), 16) for count in (paths, models))
    if contest.open(_CLOSE / 2):
        yield "paths", search(planner, contest.guesses, paths, models, progress)
    if contest.open():
        yield "smoothing", smoothing.laws(models)
    if problem.system.constraints and contest.open():
        _make_way(contest)
    if problem.system.noisy and np.isfinite(contest.least):
        with suppress(InputError):  # it may find no safe state to learn on, or no finite value
            yield "policy iteration", refined(problem, contest.winner.laws)


def _make_way(contest: _Contest) -> None:
    """Give the filter more backups, in case it stands in the way of the best paths."""
    planner, problem, laws = contest.planner, contest.planner.problem, contest.winner.laws
    rows = best_paths(planner, problem.starts(512), [laws]).rows[:, :, : planner.d]
    states = problem.rng.permutation(rows.reshape(-1, planner.d))[:8192]
    guard = problem.guard.extended(states[np.isfinite(states).all(axis=1)])
    method = f"{contest.method}, more backups"
    if guard is not problem.guard and contest.enter(method, Controller(laws, guard)):
        problem.guard = guard
