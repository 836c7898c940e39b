"""The backward and forward pass of iLQR, as programs for one step of a trajectory.

This is control-limited iLQR (Tassa, Mansard and Todorov, 2014). A step lasts h, its cost is taken
at its middle, and constraints enter as quadratic penalties. The backward pass carries a quadratic
cost-to-go (V, Vx, Vxx) and leaves a correction u + k + K (x' - x) at each step; the forward pass
applies it. Both are written on terms, so zeros in the model cost nothing.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from kernelrl.checks import Array
from kernelrl.models.symbolic.calculus import jacobian
from kernelrl.models.symbolic.native import Native, compile_terms
from kernelrl.models.symbolic.stepping import advance, at
from kernelrl.models.symbolic.terms import Term, apply, as_term, substitute, variables
from kernelrl.solvers.optimal_control.cost import rounded_cost
from kernelrl.solvers.optimal_control.problem import Problem

__all__ = ["Passes", "compile_passes"]

_SWEEPS = 8  # of coordinate descent on the limited controls, if there are several
_RIDGE = 1e-5  # on the controls' curvature, relative to the cost's scale


@dataclass(frozen=True)
class Passes:
    """Programs whose inputs are (carried, settings, one step's row), and outputs (carried, row).

    The settings are the step's length, the penalty's weight, and the back-off given to constraints.

    forward: carries (x, cost, discount, share of k); (x, u, k, K) -> (x, u).
    backward: carries (V, Vx, upper triangle of Vxx); (x, u) -> (x, u, k, K, free law, V, Vx, Vxx).
    """

    forward: Native
    backward: Native


def compile_passes(problem: Problem, steps: int) -> Passes:
    """Return the passes, with this many Runge-Kutta steps in each step of a plan."""
    system, e = problem.system, problem.system.equations
    settings = h, _, _ = variables(3)
    moved = advance(system, e.x, e.u, h, steps)[0]
    cost, curvature = _stage_cost(problem, moved, *settings)
    onward = 1 / (1 + problem.rate * h * (1 + problem.rate * h / 2))  # the discount of a step
    for before in problem.aim():
        [after] = at(system, [before], moved)
        over = (before >= 0) | (after >= 0)
        share = apply("max", before / apply("min", before - after, -1e-300), 0)  # before the goal
        ending = share * cost + problem.goal_cost * (1 - problem.rate * h * share)
        cost, onward = apply("where", over, ending, cost), onward * ~over
    forward = _forward(problem, settings, moved, cost, onward)
    backward = _backward(problem, settings, moved, cost, curvature, onward)
    return Passes(forward, backward)


def _array(terms: Any) -> Array:
    return np.array(terms, object)


def _stage_cost(
    problem: Problem, moved: list[Term], h: Term, weight: Term, back_off: Term
) -> tuple[Term, Array]:
    """Return a step's cost, and a positive semi-definite model of its curvature in (x, u)."""
    system, e = problem.system, problem.system.equations
    z = [*e.x, *e.u]
    middle = [x + h / 2 * rate for x, rate in zip(e.x, e.rates, strict=True)]
    to_middle = _array(jacobian([*middle, *e.u], z))
    hessian = _convex(_array(jacobian(jacobian([rounded_cost(system)], z)[0], z)))
    hessian = _array(at(system, list(hessian.flat), middle)).reshape(hessian.shape)
    cost, curvature = at(system, [e.cost], middle)[0], to_middle.T @ hessian @ to_middle
    intrusions = problem.intrusions(at(system, e.barriers, moved), back_off)
    for intrusion in [*intrusions, *at(system, problem.goal_intrusions(), moved)]:
        [slope] = jacobian([intrusion], z)
        cost += weight * problem.cost_scale * intrusion**2
        curvature += np.outer(_array(slope) * (2 * weight * problem.cost_scale), _array(slope))
    length = h / (1 + problem.rate * h / 2)
    return length * cost, curvature * length


def _convex(matrix: Array) -> Array:
    """Return the matrix if it is positive semi-definite; else drop the rest from its LDLᵀ form."""
    kept = np.full(matrix.shape, as_term(0))
    for i in range(len(matrix)):
        pivot = matrix[i, i]
        part = np.outer(matrix[i] * apply("where", pivot > 0, 1 / (pivot + 1e-300), 0), matrix[i])
        kept, matrix = kept + part, matrix - part
        matrix[i, :] = matrix[:, i] = as_term(0)
    return kept


def _forward(
    problem: Problem, settings: list[Term], moved: list[Term], cost: Term, onward: Term
) -> Native:
    system, e = problem.system, problem.system.equations
    d, m = len(e.x), len(e.u)
    (total, discount, share), old = variables(3), variables(d + 2 * m + m * d)
    gap, gain = _array(e.x) - old[:d], _array(old[d + 2 * m :]).reshape(m, d)
    wanted = old[d : d + m] + _array(old[d + m : d + 2 * m]) * share + gain @ gap
    u = [
        apply("clip", *row)
        for row in zip(wanted, system.control_low, system.control_high, strict=True)
    ]
    cost, onward, *moved = substitute([cost, onward, *moved], dict(zip(e.u, u, strict=True)))
    moved = [apply("where", discount, new, x) for new, x in zip(moved, e.x, strict=True)]
    carried = [*moved, total + discount * cost, discount * onward, share]
    return compile_terms([*e.x, total, discount, share, *settings, *old], [*carried, *e.x, *u])


def _backward(
    problem: Problem,
    settings: list[Term],
    moved: list[Term],
    cost: Term,
    curvature: Array,
    onward: Term,
) -> Native:
    """F is the step's Jacobian in z = (x, u), and Q the Hessian of its cost with what follows."""
    system, e = problem.system, problem.system.equations
    d, z, upper = len(e.x), [*e.x, *e.u], np.triu_indices(len(e.x))
    carried = variables(1 + d + len(upper[0]))
    later = _array(carried) * onward
    Vx, Vxx = later[1 : 1 + d], np.empty((d, d), object)
    Vxx[upper] = Vxx.T[upper] = later[1 + d :]
    F = _array(jacobian(moved, z))
    slope, Q = jacobian([cost], z)[0] + F.T @ Vx, curvature + F.T @ (Vxx @ F)
    Q.T[np.triu_indices(len(z))] = Q[np.triu_indices(len(z))]
    h, reach = settings[0], np.ptp(problem.useful, axis=0)
    Q[d:, d:] += np.diag(_RIDGE * problem.cost_scale / reach**2) * h
    Qu, Quu, Qux = slope[d:], Q[d:, d:], Q[d:, :d]
    down, up = system.control_low - _array(e.u), system.control_high - _array(e.u)
    k, K, free_k, free_K = _limited_step(Qu, Quu, Qux, down, up)
    noise = _array(e.noise).reshape(d, -1)
    value = cost + later[0] + h / 2 * sum((noise * (Vxx @ noise)).flat)
    new = [value, *(slope[:d] + Qux.T @ k + K.T @ (Qu + Quu @ k)), *(Q[:d, :d] + Qux.T @ K)[upper]]
    row = [*z, *k, *K.flat, *(e.u + free_k), *free_K.flat, *new]
    return compile_terms([*carried, *settings, *z], [*new, *row])


def _limited_step(Qu: Array, Quu: Array, Qux: Array, low: Array, high: Array) -> tuple[Array, ...]:
    """Minimise the quadratic in the change of control, within limits. Return k and K.

    A control at its limit has no gain. The second pair is the law by which it would leave it.
    """
    m = len(Qu)
    k, wanted, inverse = np.full(m, as_term(0)), np.empty(m, object), 1 / Quu.diagonal()
    for _ in range(_SWEEPS if m > 1 else 1):
        for i in range(m):
            wanted[i] = k[i] - (Qu[i] + Quu[i] @ k) * inverse[i]
            k[i] = apply("clip", wanted[i], low[i], high[i])
    free = _array([apply("equal", a, b) for a, b in zip(wanted, k, strict=True)])
    table = np.hstack([Quu * free[:, None] * free, -Qux * free[:, None]])
    np.fill_diagonal(table, Quu.diagonal())
    for i in range(m):
        table[i] *= 1 / table[i, i]
        for j in set(range(m)) - {i}:
            table[j] -= table[i] * table[j, i]
    K = table[:, m:]
    return k, K, wanted, K - (Qux + Quu @ K) * inverse[:, None]
