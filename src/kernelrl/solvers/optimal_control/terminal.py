"""The terminal cost of iLQR: what is expected to follow the end of a trajectory."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.models.symbolic.calculus import jacobian
from kernelrl.models.symbolic.native import compile_terms
from kernelrl.models.symbolic.stepping import difference
from kernelrl.models.symbolic.system import System
from kernelrl.models.symbolic.terms import Term, apply, variables
from kernelrl.solvers.optimal_control.equilibrium import states_that_matter
from kernelrl.solvers.optimal_control.problem import Problem

__all__ = ["TerminalCost", "free_end", "terminal_cost"]

_FLAT = 1e-3  # a regulator that foresees less than this share of the usual cost tells nothing


@dataclass(frozen=True)
class TerminalCost:
    """`rows` maps states to V, Vx, the upper triangle of Vxx, and how much of V is a guess."""

    rows: Callable[[Floats], Floats]

    def __call__(self, states: Floats) -> Floats:
        return self.rows(states)[:, 0]

    def quadratic(self, states: Floats) -> Floats:
        """Return the rows from which the backward pass starts."""
        return self.rows(states)[:, :-1].copy()

    def guessed(self, states: Floats) -> Floats:
        """Return the part of V that only the ends of longer plans could confirm."""
        return self.rows(states)[:, -1]


def terminal_cost(problem: Problem) -> TerminalCost:
    """Plans end with their own regulator's cost-to-go, levelled off far away, if there is one."""
    regulator, schedule = problem.regulator, problem.schedule
    if regulator is None or schedule is None:
        return free_end(problem)
    x, n = problem.system.equations.x, len(regulator)
    parts = regulator.centres, regulator.values, regulator.gradients, regulator.hessians
    table = np.column_stack([part.reshape(n, -1) for part in parts])
    if n == 1:
        return TerminalCost(compile_terms(x, _levelled(problem, table[0])))
    model = variables(table.shape[1])
    program = compile_terms([*x, *model], _levelled(problem, np.array(model, object)))
    return TerminalCost(lambda states: program(states, table[schedule.nearest(states)]))


def free_end(problem: Problem) -> TerminalCost:
    """Plans may end anywhere at one cost, unless they seek a goal.

    One that misses it pays the ceiling, and more for the distance, which draws it in.
    """
    system, x, ceiling = problem.system, problem.system.equations.x, problem.ceiling
    for margin in problem.aim() if problem.seeks_goal else []:
        miss = apply("min", margin, 0) / system.goal_margins(system.sample(512)).std()
        [slope] = np.array(jacobian([miss], x), object)
        hessian = np.outer(slope * (2 * ceiling), slope)[np.triu_indices(len(x))]
        value = ceiling * (1 + miss * (miss - 1))
        return TerminalCost(compile_terms(x, [value, *jacobian([value], x)[0], *hessian, value]))
    slopes = [0] * (len(x) * (len(x) + 3) // 2)
    return TerminalCost(compile_terms(x, [problem.floor, *slopes, ceiling]))


def _levelled(problem: Problem, model: Array) -> list[Term]:
    """`model` holds a regulator's centre, value, gradient and Hessian, as numbers or variables."""
    system, x = problem.system, problem.system.equations.x
    centre, [least], gradient, square = np.split(model, np.cumsum([len(x), 1, len(x)]))
    gap, P = np.array(difference(system, x, list(centre)), object), square.reshape(len(x), -1)
    bowl = gap @ (P @ gap) / 2
    level = 1 / (1 + abs(bowl) / problem.ceiling)
    value, guessed = least + gradient @ gap + bowl * level, abs(bowl) * level
    usual = problem.cost_scale * problem.fastest
    flat = system.span**2 @ P.diagonal() < _FLAT * usual  # as under a cost that is linear
    moving = gap / system.span
    if problem.schedule is not None:
        moving -= problem.schedule.invariants.T @ (problem.schedule.invariants @ moving)
    guessed += sum(moving[states_that_matter(system)] ** 2) * flat * usual
    if system.has_goal:  # the LQR knows nothing of the cost of ending, which may be far ahead
        guessed += problem.goal_cost * _nearness(system, centre)
    return [value, *jacobian([value], x)[0], *(P[np.triu_indices(len(x))] * level**2), guessed]


def _nearness(system: System, equilibrium: Floats) -> Term:
    """Return 0 up to halfway from the equilibrium to the goal, and from there rise to 1."""
    [margin], [at_equilibrium] = system.equations.goal, system.goal_margins(equilibrium)
    return apply("clip", 1 - 2 * margin / at_equilibrium, 0, 1)
