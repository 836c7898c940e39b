"""Find a system's equilibria, and linearise it about them."""

from collections.abc import Sequence

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.models.symbolic.calculus import jacobian
from kernelrl.models.symbolic.native import compile_terms
from kernelrl.models.symbolic.stepping import advance
from kernelrl.models.symbolic.system import System
from kernelrl.models.symbolic.terms import Term

__all__ = ["equilibria", "linearise", "settle"]

_STARTS = 32
_PENALTIES = np.repeat([1e0, 1e2, 1e4, 1e6, 1e8], 10)
_DISTINCT = 0.05  # share of a range


def equilibria(
    system: System, objective: Term, resting: Array | None = None, limits: Sequence[Term] = ()
) -> Floats:
    """Return distinct rows (x, u) that locally minimise a term among the allowed equilibria.

    The best comes first, and there may be none. Only the states marked `resting` have to stand
    still. `limits` are further terms that must be at least 0.
    """
    d = len(system.low)
    points = np.hstack([system.sample(_STARTS), system.sample_controls(_STARTS, seed=1)])
    points[0] = system.equations.ranges.mean(axis=1)
    points, values = settle(system, objective, points, resting, limits)
    found: list[Floats] = []
    for i in np.argsort(values.round(9), kind="stable")[: np.isfinite(values).sum()]:
        gaps = [np.abs(system.difference(points[i, :d], p[:d])) / system.span for p in found]
        if all(gap.max() > _DISTINCT for gap in gaps):
            found.append(points[i])
    return np.reshape(found, (-1, points.shape[1]))


@np.errstate(all="ignore")
def settle(
    system: System,
    objective: Term,
    starts: Floats,
    resting: Array | None = None,
    limits: Sequence[Term] = (),
    free: Floats | None = None,
    bounds: Floats | None = None,
) -> tuple[Floats, Floats]:
    """Move each row (x, u) to an equilibrium; return those, with their scaled objectives.

    The objective is infinite where none was found. `free` projects each move, in units of the
    ranges. `bounds` stand in for the ranges as limits.
    The method is Levenberg-Marquardt on a rising penalty.
    """
    e, (low, high) = system.equations, system.equations.ranges.T
    z, span, d = [*e.x, *e.u], high - low, len(e.x)
    rates = [rate for i, rate in enumerate(e.rates) if resting is None or resting[i]]
    limits, periodic_flags = [*limits, *e.barriers], [*e.periodic, *[False] * len(e.u)]
    bounds = e.ranges if bounds is None else bounds
    for variable, ends, periodic in zip(z, bounds, periodic_flags, strict=True):
        limits += [] if periodic else [variable - ends[0], ends[1] - variable]
    terms = [objective, *rates, *limits]
    slopes = jacobian(terms, z)
    matrices = [*slopes, *jacobian(slopes[0], z)]
    evaluate = compile_terms(z, [*terms, *(entry for row in matrices for entry in row)])
    points = np.hstack([system.sample(8 * _STARTS), system.sample_controls(8 * _STARTS, seed=1)])
    sizes = evaluate(points)[:, : len(terms)].std(axis=0)
    sizes[sizes == 0] = 1.0
    free = np.eye(len(z)) if free is None else free

    def expand(points: Floats) -> tuple[Floats, ...]:
        """Return the objective, the misses, their slopes and the curvature, all without units."""
        out = np.nan_to_num(evaluate(points), nan=1e50, posinf=1e50, neginf=-1e50)
        values = out[:, : len(terms)] / sizes
        rows = out[:, len(terms) :].reshape(len(points), -1, len(z)) * span
        slope, curvature = rows[:, : len(terms)] / sizes[:, None], rows[:, len(terms) :]
        counted = (np.arange(len(terms)) <= len(rates)) | (values < 0)
        values, slope = values * counted, (slope * counted[:, :, None]) @ free
        curvature = free @ (curvature * span[:, None] / sizes[0]) @ free
        return values[:, 0], values[:, 1:], slope[:, 0], slope[:, 1:], curvature

    points, damping = starts.copy(), np.ones(len(starts))
    for penalty in _PENALTIES:
        value, miss, gradient, slope, curvature = expand(points)
        across = slope.transpose(0, 2, 1)
        levels, axes = np.linalg.eigh(curvature + penalty * across @ slope)
        descent = -gradient[:, :, None] - penalty * across @ miss[:, :, None]
        levels = (np.abs(levels) + damping[:, None])[:, :, None]
        trial = points + span * (axes @ (axes.transpose(0, 2, 1) @ descent / levels))[:, :, 0]
        new_value, new_miss, *_ = expand(trial)
        better = new_value - value <= 0.5 * penalty * (miss**2 - new_miss**2).sum(axis=1)
        points[better] = trial[better]
        damping = np.clip(np.where(better, damping / 4, damping * 10), 1e-6, 1e12)
    for _ in range(4):
        _, miss, _, slope, _ = expand(points)
        points -= span * (np.linalg.pinv(slope, rcond=1e-8) @ miss[:, :, None])[:, :, 0]
    value, miss, *_ = expand(points)
    points[:, :d] = system.wrap(points[:, :d])
    return points, np.where(np.abs(miss).max(axis=1) < 1e-9, value, np.inf)


def linearise(system: System, point: Floats, steps: int) -> tuple[Floats, Floats]:
    """Return A and B, the derivatives of one sample's step at a row (x, u), or at each of many."""
    e, d = system.equations, len(system.low)
    z = [*e.x, *e.u]
    moved, _ = advance(system, e.x, e.u, system.sample_time / steps)
    slopes = compile_terms(z, [entry for row in jacobian(moved, z) for entry in row])
    step = np.tile(np.eye(len(z)), (*point.shape[:-1], 1, 1))
    step[..., :d, :] = slopes(np.atleast_2d(point)).reshape(*point.shape[:-1], d, -1)
    whole = np.linalg.matrix_power(step, steps)
    return whole[..., :d, :d], whole[..., :d, d:]
