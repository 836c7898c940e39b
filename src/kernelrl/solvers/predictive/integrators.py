"""One step of a system as terms, explicit or linearly implicit, and how long a step may be."""

from collections.abc import Sequence

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.models.symbolic.calculus import jacobian
from kernelrl.models.symbolic.definition import Equations
from kernelrl.models.symbolic.native import compile_terms
from kernelrl.models.symbolic.stepping import runge_kutta
from kernelrl.models.symbolic.terms import Term, as_term, dot, substitute, variables
from kernelrl.solvers.predictive.smoothing import smooth_rates

__all__ = ["integration_step", "longest_step"]

_POINTS = 96
_TRANSIENT = 10
_STABLE = 2.4  # |λ h| up to which the classical Runge-Kutta method damps a mode


def integration_step(
    x: Sequence[Term], rates: Sequence[Term], h: Term, stiff: bool
) -> tuple[list[Term], list[Term]]:
    """Return x after a step, and the integrals of any rates beyond those of x."""
    n = len(x)
    y = [*x, *[as_term(0)] * (len(rates) - n)]

    def at(point: Sequence[Term], _: Term | None = None) -> list[Term]:
        return substitute(rates, dict(zip(x, point, strict=False)))

    if not stiff:
        moved = runge_kutta(at, y, h)[0]
        return moved[:n], moved[n:]
    # RODAS3 (Sandu et al. 1997): a stiffly accurate, L-stable Rosenbrock method of order 3.
    J = [[*row, *[as_term(0)] * (len(y) - n)] for row in jacobian(rates, x)]
    pace = 1 / h
    lu = _factorised([[2 * pace * (i == j) - a for j, a in enumerate(r)] for i, r in enumerate(J)])
    k1 = _solved(lu, rates)
    k2 = _solved(lu, [f + 4 * pace * a for f, a in zip(rates, k1, strict=True)])
    third = [a + 2 * b for a, b in zip(y, k1, strict=True)]
    kept = [pace * (a - b) for a, b in zip(k1, k2, strict=True)]
    k3 = _solved(lu, [f + a for f, a in zip(at(third), kept, strict=True)])
    fourth = [a + b for a, b in zip(third, k3, strict=True)]
    k4 = _solved(
        lu, [f + a - 8 / 3 * pace * b for f, a, b in zip(at(fourth), kept, k3, strict=True)]
    )
    moved = [a + b for a, b in zip(fourth, k4, strict=True)]
    return moved[:n], moved[n:]


def longest_step(e: Equations, rest: Floats, stiff: bool, tolerances: Sequence[float]) -> Floats:
    """Return, in samples, the longest steps whose errors are within these shares of the ranges.

    Errors are judged by halving, at nine in ten points, half of which lie about `rest`, a row
    (x, u). An explicit step must also be stable. An implicit one is judged after fast modes died.
    """
    n, [h] = len(e.x), variables(1)
    rates = smooth_rates(e, h)
    native = compile_terms([*e.variables, h], integration_step(e.x, rates, h, stiff)[0])
    points, span = e.draw(_POINTS), np.diff(e.ranges[:n]).ravel()
    near = points[::2, : len(rest)]
    near += (rest - near) * np.linspace(0.7, 1, len(near))[:, None]
    lengths = 2.0 ** np.arange(-6, 20, 0.5)
    others = np.tile(points[:, n:], (len(lengths), 1))
    steps = np.repeat(lengths * e.sample_time, _POINTS)[:, None]
    x = np.tile(points[:, :n], (len(lengths), 1))
    with np.errstate(all="ignore"):
        x = native(native(x, others, steps / 4), others, steps / 4) if stiff else x
        halved = native(native(x, others, steps / 2), others, steps / 2)
        errors = np.abs(native(x, others, steps) - halved) / span
        errors = np.nan_to_num(errors.max(axis=1), nan=np.inf, posinf=np.inf).reshape(-1, _POINTS)
        errors = np.sort(errors, axis=1)[:, int(0.9 * _POINTS)]
        if not stiff:
            flat = [entry for row in jacobian(rates, e.x) for entry in row]
            J = compile_terms([*e.variables, h], flat)(x, others, steps).reshape(-1, n, n)
            errors[_too_fast(np.nan_to_num(J) * steps[:, :, None])] = np.inf
        # A fast mode's transient is misjudged by steps of about its own length, but not for long.
        errors = np.maximum(errors, np.maximum.accumulate(errors) / (_TRANSIENT if stiff else 1))
    return np.array([lengths[errors <= limit].max(initial=lengths[0]) for limit in tolerances])


def _too_fast(steps: Floats) -> Array:
    """Return, for each length, whether h J has too large an eigenvalue at many of the points."""
    blocks = steps.reshape(-1, _POINTS, *steps.shape[1:])
    low, high = 0, len(blocks)
    while low < high:
        middle = (low + high) // 2
        radii = np.abs(np.linalg.eigvals(blocks[middle].clip(-1e100, 1e100))).max(axis=1)
        low, high = (low, middle) if np.quantile(radii, 0.95) > _STABLE else (middle + 1, high)
    return np.arange(len(blocks)) >= low


def _factorised(matrix: list[list[Term]]) -> list[list[Term]]:
    """Return L below the diagonal, U above it, and the pivots' reciprocals on it."""
    for k, pivots in enumerate(matrix):
        pivots[k] = 1 / pivots[k]
        for row in matrix[k + 1 :]:
            row[k] = row[k] * pivots[k]
            row[k + 1 :] = [
                a - row[k] * b for a, b in zip(row[k + 1 :], pivots[k + 1 :], strict=True)
            ]
    return matrix


def _solved(lu: list[list[Term]], right: Sequence[Term]) -> list[Term]:
    y = list(right)
    for i, row in enumerate(lu):
        y[i] = y[i] - dot(row[:i], y[:i])
    for i in reversed(range(len(y))):
        y[i] = (y[i] - dot(lu[i][i + 1 :], y[i + 1 :])) * lu[i][i]
    return y
