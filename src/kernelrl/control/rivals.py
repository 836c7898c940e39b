"""Rival runs, which show how much less a controller could have paid.

They owe nothing to what may have misled the solve. They are optimised with no terminal cost, so
without its rest point and regulator, over a horizon that follows from the controller's own runs.
Some start cold, and some take finer steps. Each is then played on the simulator and scored as the
controller is, so a rival that gains only by an error of the optimiser counts for nothing.
"""

import math
from collections.abc import Sequence
from itertools import count

import numpy as np

from kernelrl.checks import Floats
from kernelrl.control.paths import Paths, Planner, Policy
from kernelrl.safety.judging import SIZE
from kernelrl.systems.simulation import Simulation, simulate

__all__ = ["rival_costs"]

_ITERATIONS = 20
_BEYOND = 2  # the horizon, in runs: a path with a free end lets go before it ends
_FINER = 3  # than the planner's steps
_DETOUR = 6  # steps
_MOST_STEPS, _MOST_NUMBERS = 2048, 12_000_000  # of a path, and in all paths' corrections
_BREACH = 0.005  # of a barrier's size: a path may sink this far into its penalty


def rival_costs(
    planner: Planner, runs: Simulation, law: Policy, guesses: Sequence[Policy]
) -> Floats:
    """Return the least cost of any rival from each run's start, in the same time; or infinity."""
    problem, starts = planner.problem, runs.states[:, 0]
    coarse, fine = (_planner(planner, runs, planner.step / parts) for parts in (1, _FINER))
    middle = np.tile(problem.useful.mean(axis=0), (len(starts), 1))
    firsts = [coarse.follow(starts, guess) for guess in (*guesses, lambda _: middle)]
    firsts.append(coarse.follow(starts, law, problem.controls(len(starts)), _DETOUR))
    best, *others = (coarse.improve(paths, _ITERATIONS) for paths in firsts)
    for paths in others:
        best.take(paths, paths.costs < best.costs)
    polished = fine.improve(fine.track(_rows(fine, runs)), _ITERATIONS)
    return _played([(coarse, best), (fine, polished)], runs)


def _planner(planner: Planner, runs: Simulation, step: float) -> Planner:
    """Return a planner for rivals, whose steps are whole samples and about this long."""
    problem, (n, samples, m) = planner.problem, runs.controls.shape
    sample, horizon = problem.system.sample_time, samples * _BEYOND
    if problem.seeks_goal:
        going = (np.diff(runs.states, axis=1) != 0).any(axis=(0, 2)).sum()
        horizon = min(horizon, (going + 1) * _BEYOND) if runs.reached.all() else horizon
    most = min(_MOST_STEPS, _MOST_NUMBERS // (n * (planner.d + 2) * (m + 1)))
    stride = max(round(step / sample), math.ceil(horizon / most))
    return planner.free_ended(stride * sample, math.ceil(horizon / stride) + 1)


def _rows(planner: Planner, runs: Simulation) -> Floats:
    """Return the runs as rows of a path, which stays where they end."""
    system = planner.problem.system
    stride, last = round(planner.step / system.sample_time), runs.controls.shape[1] - 1
    samples = np.minimum(np.arange(planner.length * stride), last).reshape(-1, stride)
    turns = system.difference(runs.states[:, 1:], runs.states[:, :-1])
    unwrapped = np.concatenate([runs.states[:, :1], turns], axis=1).cumsum(axis=1)
    controls = runs.controls[:, samples].mean(axis=2)
    return np.concatenate([unwrapped[:, samples[:, 0]], controls], axis=2)


def _played(plans: Sequence[tuple[Planner, Paths]], runs: Simulation) -> Floats:
    """Hold the simulator to each plan by its gains; return the least cost of a fair run."""
    problem, (n, _, m) = plans[0][0].problem, runs.controls.shape
    system, d = problem.guard.system, runs.states.shape[2]
    tables = [np.nan_to_num(planner.corrections(paths)) for planner, paths in plans]
    strides = [round(planner.step / system.sample_time) for planner, _ in plans]
    clock, held = count(), np.zeros((len(plans), n, m))

    def play(states: Floats) -> Floats:
        sample = next(clock)
        for x, u, table, stride in zip(
            states.reshape(-1, n, d), held, tables, strides, strict=True
        ):
            if sample % stride == 0:
                row = table[:, min(sample // stride, table.shape[1] - 1)]
                gains, gaps = row[:, d + 2 * m :].reshape(n, m, d), system.difference(x, row[:, :d])
                u[:] = np.nan_to_num(row[:, d : d + m] + (gains @ gaps[:, :, None])[:, :, 0])
        return held

    starts = np.tile(runs.states[:, 0], (len(plans), 1))
    with np.errstate(all="ignore"):
        rivals = simulate(system, play, starts, runs.times[-1], noise=False, batched=True)
    barriers = system.barriers(rivals.states.reshape(-1, d)).reshape(*rivals.states.shape[:2], -1)
    fair = (barriers >= -_BREACH * problem.guard.tables.barriers[SIZE]).all(axis=(1, 2))
    if problem.seeks_goal:
        fair &= rivals.reached
    return np.where(fair, rivals.costs, np.inf).reshape(-1, n).min(axis=0)
