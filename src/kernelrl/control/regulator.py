"""The optimal law near a rest point, where the dynamics are linear and the cost is quadratic."""

import numpy as np

from kernelrl.checks import Floats
from kernelrl.control.laws import LocalLaws
from kernelrl.control.rest import states_that_matter
from kernelrl.systems.calculus import jacobian
from kernelrl.systems.equilibria import linearise, riccati
from kernelrl.systems.native import compile_terms
from kernelrl.systems.plant import steps_per_sample
from kernelrl.systems.system import System
from kernelrl.systems.terms import Term, rewrite

__all__ = ["regulator", "rounded_cost"]

_ROUNDS = 30
_ROUNDING = 0.1  # of the spread of what is inside abs()


def regulator(system: System, point: Floats, rate: float) -> LocalLaws | None:
    """Solve the sampled problem about a row (x, u), discounted at `rate`; None if that fails.

    In units of the ranges, z = (x, u) costs c + w·z + z·W z / 2 a sample, the cost-to-go is
    value + p·x + x·P x / 2, and the control is k + K x.
    """
    d, dt, span = len(system.low), system.sample_time, np.diff(system.equations.ranges)[:, 0]
    cost, gradient, hessian = _quadratic_cost(system, point, span)
    step = np.eye(len(span))
    step[:d] = np.hstack(linearise(system, point, steps_per_sample(system))) * span / span[:d, None]
    step[:d][~states_that_matter(system)] = 0.0  # there is no need to hold them
    middle, discount = (np.eye(len(span)) + step) / 2, np.exp(-rate * dt)
    weight, A, B = dt * np.sqrt(discount), step[:d, :d], step[:d, d:]
    W, w = weight * middle.T @ hessian @ middle, weight * middle.T @ gradient
    shakes = _noise_slopes(system, point[:d]) * span[:d] / span[:d, None] * np.sqrt(dt * discount)
    P = np.zeros((d, d))
    for _ in range(_ROUNDS if shakes.any() else 1):  # noise that grows with x adds to its cost
        weights = (W + W.T) / 2
        weights[:d, :d] += (shakes.mT @ P @ shakes).sum(axis=0)
        if (solution := riccati(np.sqrt(discount) * A, np.sqrt(discount) * B, weights)) is None:
            return None
        P, K = solution
    for linear in w, 0 * w:  # the cost's slope is left out if it pulls towards a forbidden state
        p = np.linalg.solve(np.eye(d) - discount * (A + B @ K).T, linear[:d] + K.T @ linear[d:])
        pull = linear[d:] + discount * B.T @ p
        k = -np.linalg.solve(W[d:, d:] + discount * B.T @ P @ B, pull)
        x = np.linalg.lstsq(np.eye(d) - A - B @ K, B @ k)[0]
        if _is_allowed(system, point + span * np.r_[x, k + K @ x]):
            break
    P, p = P / np.outer(span[:d], span[:d]), p / span[:d]
    shaking = dt * np.sum(system.covariance(point[:d]) * P) / 2
    value = (weight * cost + pull @ k / 2 + shaking) / -np.expm1(-rate * dt)
    law = point[d:] + k * span[d:], K * span[d:, None] / span[:d]
    return LocalLaws(system, *(np.array([part]) for part in (point[:d], value, p, P, *law)))


def rounded_cost(system: System) -> Term:
    """Return the cost rate with the corner of each abs() rounded, so that it has a curvature."""
    e, points = system.equations, (system.sample(256), system.sample_controls(256, seed=1))

    def rounded(inside: Term) -> Term:
        spread = np.nanstd(compile_terms([*e.x, *e.u], [inside])(*points))
        return (inside**2 + (_ROUNDING * spread) ** 2) ** 0.5

    return rewrite([e.cost], {"abs": rounded})[0]


def _noise_slopes(system: System, state: Floats) -> Floats:
    """Return the derivative (processes, d, d) of each Wiener process's coefficients."""
    nudges = np.diag(1e-6 * system.span)
    change = system.diffusion(state + nudges) - system.diffusion(state - nudges)
    return np.nan_to_num(change.T / (2e-6 * system.span))


def _is_allowed(system: System, row: Floats) -> bool:
    d, (low, high) = len(system.low), system.equations.ranges.T
    row = np.r_[system.wrap(row[:d]), row[d:]]
    return bool(((low <= row) & (row <= high)).all() and system.allows(row[:d]))


def _quadratic_cost(system: System, point: Floats, span: Floats) -> tuple[float, Floats, Floats]:
    """Return the cost rate's value, gradient and a positive definite Hessian."""
    e = system.equations
    z = [*e.x, *e.u]
    [slope] = jacobian([rounded_cost(system)], z)
    terms = [e.cost, *slope, *(entry for row in jacobian(slope, z) for entry in row)]
    values = np.nan_to_num(compile_terms(z, terms)(point[None])[0], posinf=0.0, neginf=0.0)
    gradient, hessian = values[1 : 1 + len(z)], values[1 + len(z) :].reshape(len(z), -1)
    levels, axes = np.linalg.eigh(hessian * np.outer(span, span))
    least = 1e-8 * (system.cost_terms(system.sample(256))[0].std() or 1.0)
    return values[0], gradient * span, axes * np.maximum(levels, least) @ axes.T
