"""Reference runs, which bound a controller's suboptimality from below.

They owe nothing to what may have misled the solve. They are optimised with no terminal cost, so
without its equilibrium and LQR, over a horizon that follows from the controller's own runs. Some
start cold, and some take finer steps. Each is then played on the simulator and scored as the
controller is, so one that gains only by an error of the optimiser counts for nothing.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import count

import numpy as np

from kernelrl.checks import Floats
from kernelrl.models.symbolic.simulation import Simulation, simulate
from kernelrl.safety.backup_barrier import SIZE
from kernelrl.solvers.optimal_control.ilqr import ILQR, Feedback, Plans
from kernelrl.solvers.optimal_control.terminal import free_end

__all__ = ["reference_costs"]

_ITERATIONS = 20
_BEYOND = 2  # the horizon, in runs: a plan with a free end lets go before it ends
_FINER = 3  # than iLQR's steps
_DETOUR = 6  # steps
_MOST_STEPS, _MOST_NUMBERS = 2048, 12_000_000  # of a plan, and in all plans' corrections
_BREACH = 0.005  # of a barrier's size: a plan may sink this far into its penalty


def reference_costs(
    ilqr: ILQR, runs: Simulation, law: Feedback, guesses: Sequence[Feedback]
) -> Floats:
    """Return the least cost of a reference from each run's start, in the same time; or inf."""
    problem, starts = ilqr.problem, runs.states[:, 0]
    coarse, fine = (_free_ended(ilqr, runs, ilqr.step / parts) for parts in (1, _FINER))
    middle = np.tile(problem.useful.mean(axis=0), (len(starts), 1))
    firsts = [coarse.rollout(starts, guess) for guess in (*guesses, lambda _: middle)]
    firsts.append(coarse.rollout(starts, law, problem.controls(len(starts)), _DETOUR))
    polished = fine.optimise(fine.track(_rows(fine, runs)), _ITERATIONS)
    return _played([(coarse, coarse.best(firsts, _ITERATIONS)), (fine, polished)], runs)


def _free_ended(ilqr: ILQR, runs: Simulation, step: float) -> ILQR:
    """Return an optimiser for references, whose steps are whole samples and about this long."""
    problem, (n, samples, m) = ilqr.problem, runs.controls.shape
    sample, horizon = problem.system.sample_time, samples * _BEYOND
    if problem.seeks_goal:
        going = (np.diff(runs.states, axis=1) != 0).any(axis=(0, 2)).sum()
        horizon = min(horizon, (going + 1) * _BEYOND) if runs.reached.all() else horizon
    most = min(_MOST_STEPS, _MOST_NUMBERS // (n * (ilqr.d + 2) * (m + 1)))
    stride = max(round(step / sample), math.ceil(horizon / most))
    length = math.ceil(horizon / stride) + 1
    return replace(ilqr, terminal=free_end(problem), step=stride * sample, length=length)


def _rows(ilqr: ILQR, runs: Simulation) -> Floats:
    """Return the runs as rows of a plan, which stays where they end."""
    system = ilqr.problem.system
    stride, last = round(ilqr.step / system.sample_time), runs.controls.shape[1] - 1
    samples = np.minimum(np.arange(ilqr.length * stride), last).reshape(-1, stride)
    turns = system.difference(runs.states[:, 1:], runs.states[:, :-1])
    unwrapped = np.concatenate([runs.states[:, :1], turns], axis=1).cumsum(axis=1)
    controls = runs.controls[:, samples].mean(axis=2)
    return np.concatenate([unwrapped[:, samples[:, 0]], controls], axis=2)


def _played(candidates: Sequence[tuple[ILQR, Plans]], runs: Simulation) -> Floats:
    """Hold the simulator to each plan by its gains; return the least cost of a fair run."""
    problem, (n, _, m) = candidates[0][0].problem, runs.controls.shape
    system, d = problem.guard.system, runs.states.shape[2]
    strides = [round(ilqr.step / system.sample_time) for ilqr, _ in candidates]
    laws = [
        [np.nan_to_num(part) for part in (plans.states, plans.controls, ilqr.gains(plans))]
        for ilqr, plans in candidates
    ]
    clock, held = count(), np.zeros((len(candidates), n, m))

    def play(states: Floats) -> Floats:
        sample = next(clock)
        for x, u, law, stride in zip(states.reshape(-1, n, d), held, laws, strides, strict=True):
            if sample % stride == 0:
                aims, controls, K = (a[:, min(sample // stride, a.shape[1] - 1)] for a in law)
                gaps = system.difference(x, aims)
                u[:] = np.nan_to_num(controls + (K @ gaps[:, :, None])[:, :, 0])
        return held

    starts = np.tile(runs.states[:, 0], (len(candidates), 1))
    with np.errstate(all="ignore"):
        played = simulate(system, play, starts, runs.times[-1], noise=False, batched=True)
    barriers = system.barriers(played.states.reshape(-1, d)).reshape(*played.states.shape[:2], -1)
    fair = (barriers >= -_BREACH * problem.guard.tables.barriers[SIZE]).all(axis=(1, 2))
    if problem.seeks_goal:
        fair &= played.reached
    return np.where(fair, played.costs, np.inf).reshape(-1, n).min(axis=0)
