"""Target selection: whether to end at the cheapest equilibrium, or at the goal."""

from typing import NamedTuple

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.models.symbolic.calculus import depends
from kernelrl.models.symbolic.equilibria import equilibria
from kernelrl.models.symbolic.system import System
from kernelrl.models.symbolic.terms import Term

__all__ = ["GOAL_BACK_OFF", "destination", "goal_depths", "states_that_matter"]

GOAL_BACK_OFF = 0.01  # how far to keep from a goal that is avoided, in the units of `goal_depths`
_ZERO = 1e-12  # of the cost rate's spread


class Target(NamedTuple):
    """The best equilibrium (x, u) or None, its cost rate, and whether to seek the goal instead."""

    equilibrium: Floats | None
    steady_rate: float
    seeks_goal: bool


def goal_depths(system: System) -> list[Term]:
    """Return the goal's margin, if there is one, as a share of its spread over the ranges."""
    spreads = system.goal_margins(system.sample(512)).std(axis=0)
    return [margin / (s or 1.0) for margin, s in zip(system.equations.goal, spreads, strict=True)]


def states_that_matter(system: System) -> Array:
    """Return which states must stand still at equilibrium. Others, like a mileage, may drift."""
    e = system.equations
    return system.affecting([e.cost, *e.barriers, *e.goal])


def destination(system: System) -> Target:
    """Return where the controller should end up.

    A goal only ends the cost. It is sought unless going on is better: where an equilibrium earns
    something, where the cost itself draws the state to a free equilibrium elsewhere, or where there
    is none but the cost rate can be negative.
    """
    e, d = system.equations, len(system.low)
    costs = system.cost(system.sample(512), system.sample_controls(512, seed=1))
    clear = [-depth - GOAL_BACK_OFF for depth in goal_depths(system)]
    points = equilibria(system, e.cost, states_that_matter(system), clear)
    if not len(points):
        return Target(None, 0.0, system.has_goal and not (system.discount_rate and costs.min() < 0))
    best, rate = points[0], float(system.cost(points[0, :d], points[0, d:]))
    rate *= abs(rate) > _ZERO * costs.std()
    if system.has_goal and not (rate < 0 or (rate == 0 and _is_drawn_away(system, best[:d]))):
        return Target(None, 0.0, True)
    return Target(best, rate, False)


def _is_drawn_away(system: System, state: Floats) -> bool:
    """Return whether the cost names the goal's states, and this one is well clear of the goal."""
    e = system.equations
    named = np.array(depends([e.cost], e.x))[depends(e.goal, e.x)].all()
    spread = system.goal_margins(system.sample(512)).std()
    return bool(named and system.goal_margins(state)[0] < -2 * GOAL_BACK_OFF * spread)
