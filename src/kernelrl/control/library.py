"""Turn optimal paths into local models of the feedback law."""

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.control.cost import rounded_cost
from kernelrl.control.laws import embed, spread
from kernelrl.control.paths import Paths, Planner
from kernelrl.control.problem import Problem
from kernelrl.control.rest import states_that_matter
from kernelrl.safety.judging import SIZE

__all__ = ["models"]

_BREACH = 0.01  # of a barrier's size; steps that lead further beyond it are left out
_AGREED = 0.02  # of a control's range
_CORNER = 0.03  # of the ranges
_ASTRAY = 10  # ranges away
_DOUBT = 0.2  # a step is left out if more of its cost-to-go than this is a guess


def models(planner: Planner, paths: Paths, most: int) -> tuple[Floats, ...]:
    """Return the parts of up to `most` evenly spread models; none if no path is of any use.

    A held control stands for the middle of its step, so that is where its model is centred.
    """
    problem, system, d, m = planner.problem, planner.problem.system, planner.d, planner.m
    table, states = planner.expansions(paths), paths.rows[:, :, :d]
    first = m + m * d
    fading = np.exp(-problem.rate * planner.step * np.arange(planner.length - 1))
    with np.errstate(all="ignore"):
        doubts = planner.doubts(paths)[:, None] / fading
        useful = doubts <= _DOUBT * np.abs(table[:, :-1, first] - problem.floor)
        useful &= np.isfinite(table.sum(axis=2))[:, :-1] & np.isfinite(paths.costs)[:, None]
        offsets = np.abs(system.wrap(states[:, :-1]) - system.low)
        useful &= (offsets < _ASTRAY * system.span).all(axis=2)
    if system.constraints:
        barriers = system.barriers(np.nan_to_num(states).reshape(-1, d))
        broken = ~(barriers >= -_BREACH * problem.guard.tables.barriers[SIZE]).all(axis=1)
        ahead = np.logical_or.accumulate(broken.reshape(states.shape[:2])[:, ::-1], axis=1)
        useful &= ~ahead[:, :0:-1]
    path, step = np.nonzero(useful)
    going = table[path, step, first] != problem.forfeit if system.has_goal else slice(None)
    path, step = path[going], step[going]
    centres = system.wrap((states[path, step] + states[path, step + 1]) / 2)
    kept = ~_in_corner(problem, centres)
    path, step, centres = path[kept], step[kept], centres[kept]
    chosen = spread(embed(system, centres), problem.rng.permutation(len(path)), most)
    path, step, centres = path[chosen], step[chosen], centres[chosen]
    here, value = table[path, step], (table[path, step, first:] + table[path, step + 1, first:]) / 2
    hessians, upper = np.empty((len(path), d, d)), np.triu_indices(d)
    hessians[:, upper[0], upper[1]] = hessians[:, upper[1], upper[0]] = value[:, 1 + d :]
    # A path that has not quite converged still knows its own controls best.
    held, wanted = paths.rows[path, step, d:], here[:, :m]
    agreed = (
        np.abs(wanted.clip(system.control_low, system.control_high) - held)
        < _AGREED * system.control_span
    )
    law = np.where(agreed, wanted, held), here[:, m:first].reshape(-1, m, d)
    return centres, value[:, 0], value[:, 1 : 1 + d], hessians, *law


def _in_corner(problem: Problem, states: Floats) -> Array:
    """Return which states to leave to the regulator: paths stall near a corner of the cost."""
    system, schedule = problem.system, problem.regulator and problem.schedule
    if not schedule or rounded_cost(system) is system.equations.cost:
        return np.zeros(len(states), bool)
    gaps = system.difference(states, schedule.at(states)[:, : len(system.low)]) / system.span
    return np.linalg.norm(gaps[:, states_that_matter(system)], axis=1) < _CORNER
