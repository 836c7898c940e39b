"""Multi-start trajectory optimisation: the best plan from each of many starts, and a law of them.

iLQR finds the optimum nearest to its first guess. The guesses come from KBSF and the LQR, and then
from the law made so far, so that a better route found from one start spreads to its neighbours.
Random detours look for routes that none has tried.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from kernelrl.checks import Floats
from kernelrl.solvers.optimal_control.ilqr import ILQR, Feedback, Plans
from kernelrl.solvers.optimal_control.laws import LocalLaws, LocalModels
from kernelrl.solvers.optimal_control.library import local_models
from kernelrl.solvers.optimal_control.problem import Problem
from kernelrl.solvers.optimal_control.terminal import terminal_cost

__all__ = ["best_plans", "refined", "search", "sized_ilqr"]

_ITERATIONS = 16
_PILOTS = 48
_SHORTEST, _TRIAL, _LONGEST = 64, 128, 512  # steps of a plan
_STEPS_PER_CROSSING = 15  # of the fastest state's range
_SETTLED = 2e-3  # of the cost still to come
_FADING = 0.9  # a plan is still on its way if that falls to this share in its second half
_MISTAKEN = 0.02  # of the cost: how wrong the terminal cost may be
_DETOURS = 0, 4, 0, 8, 0  # steps, in each round
_CLEAR = 0.01  # a gain that is more than rounding and convergence explain
_NEWS = 0.02  # rounds end when fewer plans than this share gain clearly
_BACK_OFF = 0.002  # of a barrier's size; about as far as a fast plan sinks into its penalty
_JITTER = 0.02  # of the ranges


def best_plans(ilqr: ILQR, starts: Floats, guesses: Sequence[Feedback]) -> Plans:
    """Return, for each start, the best of the optima nearest to these policies' plans."""
    return ilqr.best((ilqr.rollout(starts, guess) for guess in guesses), _ITERATIONS)


def sized_ilqr(problem: Problem, guesses: Sequence[Feedback]) -> ILQR:
    """Return an optimiser whose plans last until nearly all pilot plans have settled."""
    sample, starts = problem.system.sample_time, problem.starts(_PILOTS)
    step = max(problem.fastest / _STEPS_PER_CROSSING, sample)
    ilqr = ILQR(problem, terminal_cost(problem), step, _TRIAL)
    for longer, coarser in (1, 1), (2, 1), (4, 1), (4, 3):
        ilqr = replace(ilqr, step=coarser * step, length=longer * _TRIAL)
        horizon = _settling_time(ilqr, ilqr.optimise(best_plans(ilqr, starts, guesses), 40))
        if horizon < math.inf:
            step = max(min(ilqr.step, horizon / _SHORTEST), sample)
            length = int(np.clip(1.1 * horizon / step, _SHORTEST // 4, _LONGEST))
            return replace(ilqr, step=step, length=length)
    return replace(ilqr, step=step, length=_LONGEST // 2)


def _settling_time(ilqr: ILQR, plans: Plans) -> float:
    system, (n, length, _) = ilqr.problem.system, plans.rows.shape
    states = np.nan_to_num(plans.states.reshape(-1, ilqr.d))
    times = ilqr.step * np.arange(length)
    with np.errstate(all="ignore"):
        left = ilqr.terminal.guessed(states) * ~system.at_goal(states)
        left = left.reshape(n, length) * np.exp(-ilqr.problem.rate * times)
        size = np.abs(plans.costs - ilqr.problem.floor)
        usual = np.median(size) if np.isfinite(size).all() else 0.0
        negligible = _SETTLED * np.minimum(np.maximum(size, usual), ilqr.problem.ceiling)
        unsettled = ~(left <= negligible[:, None])
    ends = np.where(unsettled[:, -1] | ~np.isfinite(size), np.inf, (unsettled * times).max(axis=1))
    settled = ends[ends < np.inf]  # the others may only have had a bad first guess
    if system.has_goal and not ilqr.problem.seeks_goal:  # a slow plan may yet end at the goal
        return float(2 * ends.max() + ilqr.step)
    if len(settled) < n / 2:
        return math.inf
    usual_end = min(np.quantile(settled, 0.95), 4 * np.median(settled))
    fading = (ends < np.inf) | (left[:, -1] < _FADING * left[:, length // 2])
    return float(max(usual_end, _trust_time(ilqr, plans[fading])) + ilqr.step)


def _trust_time(ilqr: ILQR, plans: Plans) -> float:
    """Return from when on the terminal cost foretells what the plans go on to pay.

    A regulator knows no limits, so it can seem to have little left to do on a slow approach.
    """
    problem, (n, length, _) = ilqr.problem, plans.rows.shape
    if problem.regulator is None or problem.system.has_goal:
        return 0.0
    times = ilqr.step * np.arange(length)
    with np.errstate(all="ignore"):
        foretold = ilqr.terminal(plans.states.reshape(-1, ilqr.d)).reshape(n, length)
        errors = np.abs(ilqr.quadratics(plans).values - foretold)
    sound = np.isfinite(errors).all(axis=1) & np.isfinite(plans.costs)
    allowed = _MISTAKEN * np.abs(plans.costs[sound] - problem.floor).sum()
    late = errors[sound].sum(axis=0) * np.exp(-problem.rate * times) > allowed
    return math.inf if late[-length // 4 :].any() else (late * times).max()


def search(
    ilqr: ILQR,
    guesses: Sequence[Feedback],
    count: int,
    most: int,
    rounds: int,
    progress: Callable[[float], None],
) -> LocalLaws | None:
    """Return up to `most` local models from `count` plans, or None if no plan is of any use.

    Half are from random starts, and half from the `rounds` of `refined`. The plans back off
    from the constraints: where a law cuts a corner, the filter brakes hard.
    """
    problem, ilqr = ilqr.problem, replace(ilqr, back_off=_BACK_OFF)
    plans = best_plans(ilqr, problem.starts(count // 2), guesses)
    usual = local_models(ilqr, plans, most // 2)
    if not len(usual.centres):
        return None
    for round_, steps in enumerate(_DETOURS):
        progress(0.6 * (round_ + 1) / len(_DETOURS))
        news = _restart(ilqr, plans, _joined(problem, usual), steps)
        usual = local_models(ilqr, plans, most // 2)
        if round_ and news < _NEWS:
            break
    return refined(ilqr, usual, count // 2, most // 2, rounds, lambda x: progress(0.6 + 0.4 * x))


def refined(
    ilqr: ILQR,
    usual: LocalModels,
    count: int,
    most: int,
    rounds: int,
    progress: Callable[[float], None],
) -> LocalLaws:
    """Return the law of these models and up to `most` more, from where it does worst.

    Each of the `rounds` tries `count` starts. The worst lie between two routes, for example.
    """
    problem, ilqr = ilqr.problem, replace(ilqr, back_off=_BACK_OFF)
    laws, hard = _joined(problem, usual), None
    for round_ in range(rounds):
        progress(round_ / rounds)
        worst = _worst_cases(ilqr, laws, hard, count)
        hard = worst if hard is None else hard + worst
        laws = _joined(problem, usual, local_models(ilqr, hard, most))
    return laws


def _joined(problem: Problem, *groups: LocalModels) -> LocalLaws:
    regulator = [] if problem.regulator is None else [problem.regulator.parts]
    return LocalLaws.joined(problem.system, [*groups, *regulator]).pruned()


def _restart(ilqr: ILQR, plans: Plans, laws: LocalLaws, steps: int) -> float:
    """Try the law from each plan's start, after a detour. Return the share that gain clearly."""
    problem, starts = ilqr.problem, plans.states[:, 0]
    detour = problem.controls(len(starts))
    others = ilqr.optimise(ilqr.rollout(starts, laws, detour, steps), _ITERATIONS)
    news = _excess(problem, plans.costs, others.costs) > _CLEAR
    plans.take(others, others.costs < plans.costs)
    return float(news.mean())


def _worst_cases(ilqr: ILQR, laws: LocalLaws, earlier: Plans | None, count: int) -> Plans:
    """Return optimal plans from the new starts at which the law does worst.

    Half of the starts lie near the early steps of such plans from before.
    """
    problem, system, rng = ilqr.problem, ilqr.problem.system, ilqr.problem.rng
    starts = problem.starts(count)
    if earlier is not None and len(earlier.costs):
        plan = rng.integers(len(earlier.costs), size=count)
        step = rng.integers(ilqr.length // 8, size=count)
        near = earlier.states[plan, step]
        near += _JITTER * system.span * rng.normal(size=near.shape)
        near = near[np.isfinite(near).all(axis=1)]
        starts = np.vstack([near[problem.guard.certifies(near)][: count // 2], starts])[:count]
    plans = ilqr.rollout(starts, laws)
    followed = plans.costs.copy()
    ilqr.optimise(plans, _ITERATIONS)
    predicted = laws.blend(starts).cost_to_go
    wasteful = _excess(problem, followed, plans.costs) > _CLEAR
    deluded = _excess(problem, plans.costs, predicted) > _CLEAR
    suspects = np.flatnonzero(wasteful | deluded)
    hard = plans[suspects]
    if len(suspects):
        _restart(ilqr, hard, laws, _DETOURS[1])
    return hard


def _excess(problem: Problem, costs: Floats, others: Floats) -> Floats:
    """Return by what share the costs exceed the others, without magnifying small ones."""
    with np.errstate(invalid="ignore"):
        sizes = np.abs(others - problem.floor)
        return np.nan_to_num((costs - others) / (sizes + np.median(sizes) + 1e-300))
