"""A trajectory library: turn optimal trajectories into local models of the feedback law."""

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.compute.placement import one_per_cell
from kernelrl.safety.backup_barrier import SIZE
from kernelrl.solvers.optimal_control.cost import rounded_cost
from kernelrl.solvers.optimal_control.equilibrium import states_that_matter
from kernelrl.solvers.optimal_control.ilqr import ILQR, Plans
from kernelrl.solvers.optimal_control.laws import LocalModels, embed
from kernelrl.solvers.optimal_control.problem import Problem

__all__ = ["local_models"]

_BREACH = 0.01  # of a barrier's size; steps that lead further beyond it are left out
_AGREED = 0.02  # of a control's range
_CORNER = 0.03  # of the ranges
_ASTRAY = 10  # ranges away
_GUESSED = 0.2  # a step is left out if more of its cost-to-go than this is a guess


def local_models(ilqr: ILQR, plans: Plans, most: int) -> LocalModels:
    """Return up to `most` evenly spread models; none if no plan is of any use.

    A held control stands for the middle of its step, so that is where its model is centred.
    """
    problem, system, d = ilqr.problem, ilqr.problem.system, ilqr.d
    local, states = ilqr.quadratics(plans), plans.states
    fading = np.exp(-problem.rate * ilqr.step * np.arange(ilqr.length - 1))
    with np.errstate(all="ignore"):
        guessed = np.nan_to_num(plans.discounts * ilqr.terminal.guessed(plans.ends), nan=np.inf)
        sizes = np.abs(local.values[:, :-1] - problem.floor)
        useful = guessed[:, None] / fading <= _GUESSED * sizes
        useful &= local.finite[:, :-1] & np.isfinite(plans.costs)[:, None]
        offsets = np.abs(system.wrap(states[:, :-1]) - system.low)
        useful &= (offsets < _ASTRAY * system.span).all(axis=2)
    if system.constraints:
        barriers = system.barriers(np.nan_to_num(states).reshape(-1, d))
        broken = ~(barriers >= -_BREACH * problem.guard.tables.barriers[SIZE]).all(axis=1)
        ahead = np.logical_or.accumulate(broken.reshape(states.shape[:2])[:, ::-1], axis=1)
        useful &= ~ahead[:, :0:-1]
    plan, step = np.nonzero(useful)
    going = local.values[plan, step] != problem.goal_cost if system.has_goal else slice(None)
    plan, step = plan[going], step[going]
    centres = system.wrap((states[plan, step] + states[plan, step + 1]) / 2)
    kept = ~_in_corner(problem, centres)
    plan, step, centres = plan[kept], step[kept], centres[kept]
    chosen = one_per_cell(embed(system, centres), problem.rng.permutation(len(plan)), most)
    plan, step, centres = plan[chosen], step[chosen], centres[chosen]
    values, gradients, triangles = (
        (part[plan, step] + part[plan, step + 1]) / 2
        for part in (local.values, local.gradients, local.hessians)
    )
    hessians, upper = np.empty((len(plan), d, d)), np.triu_indices(d)
    hessians[:, upper[0], upper[1]] = hessians[:, upper[1], upper[0]] = triangles
    # A plan that has not quite converged still knows its own controls best.
    held, wanted = plans.controls[plan, step], local.controls[plan, step]
    agreed = (
        np.abs(wanted.clip(system.control_low, system.control_high) - held)
        < _AGREED * system.control_span
    )
    gains = local.gains[plan, step]
    if not problem.seeks_goal:  # The back-off around a goal would hold a run that is bound for it.
        ending = plans.discounts[plan] == 0
        gains[ending], hessians[ending] = 0.0, 0.0
    return LocalModels(centres, values, gradients, hessians, np.where(agreed, wanted, held), gains)


def _in_corner(problem: Problem, states: Floats) -> Array:
    """Return which states to leave to the regulator: plans stall near a corner of the cost."""
    system, schedule = problem.system, problem.regulator and problem.schedule
    if not schedule or rounded_cost(system) is system.equations.cost:
        return np.zeros(len(states), bool)
    gaps = system.difference(states, schedule.at(states)[:, : len(system.low)]) / system.span
    return np.linalg.norm(gaps[:, states_that_matter(system)], axis=1) < _CORNER
