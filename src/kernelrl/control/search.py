"""Search for the best path from each of many starts, and make a feedback law of them.

Trajectory optimisation finds the optimum nearest to its first guess. The guesses come from the
smoothing solution and the regulator, and then from the law made so far, so that a better route
found from one start spreads to its neighbours. Random detours look for routes that none has tried.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from kernelrl.checks import Floats
from kernelrl.control.laws import COST, LocalLaws
from kernelrl.control.library import models
from kernelrl.control.paths import Paths, Planner, Policy
from kernelrl.control.problem import Problem

__all__ = ["best_paths", "fitted_planner", "search"]

_ITERATIONS = 16
_PILOTS = 48
_SHORTEST, _TRIAL, _LONGEST = 64, 128, 512  # steps of a path
_STEPS_PER_CROSSING = 15  # of the fastest state's range
_SETTLED = 2e-3  # of the cost still to come
_FADING = 0.9  # a path is still on its way if that falls to this share in its second half
_MISTAKEN = 0.02  # of the cost: how wrong the terminal cost may be
_DETOURS = 0, 4, 0, 8, 0  # steps, in each round
_CLEAR = 0.01  # a gain that is more than rounding and convergence explain
_NEWS = 0.02  # rounds end when fewer paths than this share gain clearly
_JITTER = 0.02  # of the ranges


def best_paths(planner: Planner, starts: Floats, guesses: Sequence[Policy]) -> Paths:
    """Return, for each start, the best of the optima nearest to these policies' paths."""
    best, *others = (planner.improve(planner.follow(starts, g), _ITERATIONS) for g in guesses)
    for paths in others:
        best.take(paths, paths.costs < best.costs)
    return best


def fitted_planner(problem: Problem, guesses: Sequence[Policy]) -> Planner:
    """Return a planner whose paths last until nearly all pilot paths have settled."""
    sample, starts = problem.system.sample_time, problem.starts(_PILOTS)
    step = max(problem.fastest / _STEPS_PER_CROSSING, sample)
    planner = Planner(problem, step, _TRIAL)
    for longer, coarser in (1, 1), (2, 1), (4, 1), (4, 3):
        planner.resize(coarser * step, longer * _TRIAL)
        horizon = _settling_time(planner, planner.improve(best_paths(planner, starts, guesses), 40))
        if horizon < math.inf:
            step = max(min(planner.step, horizon / _SHORTEST), sample)
            planner.resize(step, int(np.clip(1.1 * horizon / step, _SHORTEST // 4, _LONGEST)))
            return planner
    planner.resize(step, _LONGEST // 2)
    return planner


def _settling_time(planner: Planner, paths: Paths) -> float:
    system, (n, length, _) = planner.problem.system, paths.rows.shape
    states = np.nan_to_num(paths.rows[:, :, : planner.d].reshape(-1, planner.d))
    times = planner.step * np.arange(length)
    with np.errstate(all="ignore"):
        left = planner.final(states)[:, -1] * ~system.at_goal(states)
        left = left.reshape(n, length) * np.exp(-planner.problem.rate * times)
        size = np.abs(paths.costs - planner.problem.floor)
        usual = np.median(size) if np.isfinite(size).all() else 0.0
        negligible = _SETTLED * np.minimum(np.maximum(size, usual), planner.problem.ceiling)
        unsettled = ~(left <= negligible[:, None])
    ends = np.where(unsettled[:, -1] | ~np.isfinite(size), np.inf, (unsettled * times).max(axis=1))
    settled = ends[ends < np.inf]  # the others may only have had a bad first guess
    if system.has_goal and not planner.problem.seeks_goal:  # a slow path may yet end at the goal
        return float(2 * ends.max() + planner.step)
    if len(settled) < n / 2:
        return math.inf
    usual_end = min(np.quantile(settled, 0.95), 4 * np.median(settled))
    fading = (ends < np.inf) | (left[:, -1] < _FADING * left[:, length // 2])
    return float(max(usual_end, _trust_time(planner, paths[fading])) + planner.step)


def _trust_time(planner: Planner, paths: Paths) -> float:
    """Return from when on the terminal cost foretells what the paths go on to pay.

    A regulator knows no limits, so it can seem to have little left to do on a slow approach.
    """
    problem, (n, length, _), d, m = planner.problem, paths.rows.shape, planner.d, planner.m
    if problem.regulator is None or problem.system.has_goal:
        return 0.0
    times = planner.step * np.arange(length)
    with np.errstate(all="ignore"):
        foretold = planner.final(paths.rows[:, :, :d].reshape(-1, d))[:, 0].reshape(n, length)
        errors = np.abs(planner.expansions(paths)[:, :, m + m * d] - foretold)
    sound = np.isfinite(errors).all(axis=1) & np.isfinite(paths.costs)
    allowed = _MISTAKEN * np.abs(paths.costs[sound] - problem.floor).sum()
    late = errors[sound].sum(axis=0) * np.exp(-problem.rate * times) > allowed
    return math.inf if late[-length // 4 :].any() else (late * times).max()


def search(
    planner: Planner,
    guesses: Sequence[Policy],
    count: int,
    most: int,
    drills: int,
    progress: Callable[[float], None],
) -> LocalLaws | None:
    """Return up to `most` local models from `count` paths, or None if no path is of any use.

    Each of the `drills` adds paths from where the law does worst, such as between two routes.
    """
    problem, planner = planner.problem, planner.wary()
    paths = best_paths(planner, problem.starts(count // 2), guesses)
    usual = models(planner, paths, most // 2)
    if not len(usual[0]):
        return None
    for round_, steps in enumerate(_DETOURS):
        progress(0.6 * (round_ + 1) / len(_DETOURS))
        news = _challenge(planner, paths, _joined(problem, usual), steps)
        usual = models(planner, paths, most // 2)
        if round_ and news < _NEWS:
            break
    laws, hard = _joined(problem, usual), paths[:0]
    for round_ in range(drills):
        progress(0.6 + 0.4 * round_ / drills)
        hard += _stumbles(planner, laws, hard, count // 2)
        laws = _joined(problem, usual, models(planner, hard, most // 2))
    return laws


def _joined(problem: Problem, *groups: Sequence[Floats]) -> LocalLaws:
    regulator = [] if problem.regulator is None else [problem.regulator.parts]
    return LocalLaws.joined(problem.system, [*groups, *regulator]).pruned()


def _challenge(planner: Planner, paths: Paths, laws: LocalLaws, steps: int) -> float:
    """Try the law from each path's start, after a detour. Return the share that gain clearly."""
    problem, starts = planner.problem, paths.rows[:, 0, : planner.d]
    detour = problem.controls(len(starts))
    rivals = planner.improve(planner.follow(starts, laws, detour, steps), _ITERATIONS)
    news = _excess(problem, paths.costs, rivals.costs) > _CLEAR
    paths.take(rivals, rivals.costs < paths.costs)
    return float(news.mean())


def _stumbles(planner: Planner, laws: LocalLaws, earlier: Paths, count: int) -> Paths:
    """Return optimal paths from the new starts at which the law does worst.

    Half of the starts lie near the early steps of such paths from before.
    """
    problem, system, rng = planner.problem, planner.problem.system, planner.problem.rng
    starts = problem.starts(count)
    if len(earlier.costs):
        path = rng.integers(len(earlier.costs), size=count)
        step = rng.integers(planner.length // 8, size=count)
        near = earlier.rows[path, step, : planner.d]
        near += _JITTER * system.span * rng.normal(size=near.shape)
        near = near[np.isfinite(near).all(axis=1)]
        starts = np.vstack([near[problem.guard.certifies(near)][: count // 2], starts])[:count]
    paths = planner.follow(starts, laws)
    followed = paths.costs.copy()
    planner.improve(paths, _ITERATIONS)
    predicted = laws.blend(starts)[:, COST]
    wasteful = _excess(problem, followed, paths.costs) > _CLEAR
    deluded = _excess(problem, paths.costs, predicted) > _CLEAR
    suspects = np.flatnonzero(wasteful | deluded)
    hard = paths[suspects]
    if len(suspects):
        _challenge(planner, hard, laws, _DETOURS[1])
    return hard


def _excess(problem: Problem, costs: Floats, others: Floats) -> Floats:
    """Return by what share the costs exceed the others, without magnifying small ones."""
    with np.errstate(invalid="ignore"):
        sizes = np.abs(others - problem.floor)
        return np.nan_to_num((costs - others) / (sizes + np.median(sizes) + 1e-300))
