"""Quadratic models of the cost rate."""

import numpy as np

from kernelrl.checks import Floats
from kernelrl.models.symbolic.calculus import jacobian
from kernelrl.models.symbolic.native import compile_terms
from kernelrl.models.symbolic.system import System
from kernelrl.models.symbolic.terms import Term, rewrite

__all__ = ["quadratic_cost", "rounded_cost"]

_ROUNDING = 0.1  # of the spread of what is inside abs()


def rounded_cost(system: System) -> Term:
    """Return the cost rate with the corner of each abs() rounded, so that it has a curvature."""
    e, points = system.equations, (system.sample(256), system.sample_controls(256, seed=1))

    def rounded(inside: Term) -> Term:
        spread = np.nanstd(compile_terms([*e.x, *e.u], [inside])(*points))
        return (inside**2 + (_ROUNDING * spread) ** 2) ** 0.5

    return rewrite([e.cost], {"abs": rounded})[0]


def quadratic_cost(system: System, points: Floats) -> tuple[Floats, Floats]:
    """Return gradients and positive definite Hessians at rows (x, u), in units of the ranges."""
    e, span = system.equations, np.diff(system.equations.ranges)[:, 0]
    z = [*e.x, *e.u]
    [slope] = jacobian([rounded_cost(system)], z)
    terms = [*slope, *(entry for row in jacobian(slope, z) for entry in row)]
    values = np.nan_to_num(compile_terms(z, terms)(points), posinf=0.0, neginf=0.0)
    rows = values.reshape(len(points), -1, len(z)) * span
    levels, axes = np.linalg.eigh(rows[:, 1:] * span[:, None])
    least = 1e-8 * (system.cost_terms(system.sample(256))[0].std() or 1.0)
    return rows[:, 0], axes * np.maximum(levels, least)[:, None] @ axes.mT
