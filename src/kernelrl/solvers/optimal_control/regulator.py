"""The LQR about each equilibrium, where the dynamics are linear and the cost is quadratic."""

import numpy as np

from kernelrl.checks import Floats
from kernelrl.compute.lqr import lqr
from kernelrl.models.symbolic.equilibria import linearise
from kernelrl.models.symbolic.plant import steps_per_sample
from kernelrl.models.symbolic.system import System
from kernelrl.solvers.optimal_control.cost import quadratic_cost
from kernelrl.solvers.optimal_control.equilibrium import states_that_matter
from kernelrl.solvers.optimal_control.laws import LocalLaws
from kernelrl.solvers.optimal_control.schedule import Schedule

__all__ = ["regulators"]

_ROUNDS = 30
_ASTRAY = 1e-3  # of a range


def regulators(schedule: Schedule, rate: float) -> tuple[Schedule, LocalLaws | None]:
    """Return the equilibria that can be held, and the regulator of each; or all of them, and None.

    The cost-to-go is discounted at `rate`, and counts from the steady-state cost.
    """
    system, points = schedule.system, schedule.points
    d, span = len(system.low), np.diff(system.equations.ranges)[:, 0]
    steps = np.concatenate(linearise(system, points, steps_per_sample(system)), axis=2)
    steps *= span / span[:d, None]
    steps[:, ~states_that_matter(system)] = 0.0  # there is no need to hold them
    rows = zip(points, schedule.tangents, steps, *quadratic_cost(system, points), strict=True)
    models = [_regulator(schedule, rate, *row) for row in rows]
    if not (found := [model for model in models if model is not None]):
        return schedule, None
    centres, values, *others = map(np.array, zip(*found, strict=True))
    if not system.discount_rate:  # what noise adds for ever is part of the steady-state cost
        values[:] = values[-1]
    held = np.array([model is not None for model in models])
    return schedule.only(held), LocalLaws(system, centres, values, *others)


def _regulator(
    schedule: Schedule,
    rate: float,
    point: Floats,
    tangent: Floats,
    step: Floats,
    gradient: Floats,
    hessian: Floats,
) -> tuple[Floats, ...] | None:
    """Solve the sampled problem about a row (x, u); return the parts of a local model, or None.

    In units of the ranges, and measured from the equilibrium that the invariants θ pick,
    z = (x, u) costs w·z + z·W z / 2 a sample, the cost-to-go is value + p·x + x·P x / 2, and the
    control is k + K x. Of w, p and k, the first column is constant and the others multiply θ.
    """
    system, invariants = schedule.system, schedule.invariants
    d, dt, span = len(system.low), system.sample_time, np.diff(system.equations.ranges)[:, 0]
    shift, away = tangent @ invariants, np.eye(len(span))
    away[:d, :d] -= shift[:d]
    step, discount = step @ away, np.exp(-rate * dt)
    middle = np.vstack([(away[:d] + step) / 2, away[d:]])
    weight, A, B = dt * np.sqrt(discount), step[:, :d], step[:, d:]
    W = weight * middle.T @ hessian @ middle
    w = weight * middle.T @ np.column_stack([gradient, hessian @ tangent])
    shakes = _noise_slopes(system, point[:d]) * span[:d] / span[:d, None] * np.sqrt(dt * discount)
    P = np.zeros((d, d))
    for _ in range(_ROUNDS if shakes.any() else 1):  # noise that grows with x adds to its cost
        weights = (W + W.T) / 2
        weights[:d, :d] += (shakes.mT @ P @ shakes).sum(axis=0)
        if (solution := _reduced(np.sqrt(discount) * step, weights, invariants, away)) is None:
            return None
        P, K = solution
    for linear in w, 0 * w:  # the cost's slope is left out if it pulls towards a forbidden state
        p = np.linalg.solve(np.eye(d) - discount * (A + B @ K).T, linear[:d] + K.T @ linear[d:])
        pull = linear[d:] + discount * B.T @ p
        k = -np.linalg.solve(W[d:, d:] + discount * B.T @ P @ B, pull)
        x = np.linalg.lstsq(np.eye(d) - A - B @ K, B @ k[:, 0])[0]
        # Undiscounted, nowhere is better to rest: only a rounded corner can make it seem so.
        misled = not system.discount_rate and np.abs(x).max() > _ASTRAY
        if not misled and schedule.allows(point + span * np.r_[x, k[:, 0] + K @ x]):
            break
    scales, forever = np.outer(span[:d], span[:d]), 1 / -np.expm1(-rate * dt)
    saving = forever * pull.T @ k  # of resting a little elsewhere, as a quadratic in (1, θ)
    value = (saving[0, 0] + forever * dt * np.sum(system.covariance(point[:d]) * P / scales)) / 2
    saving *= system.discount_rate > 0
    cross = (p[:, 1:] + invariants.T @ saving[1:, 1:] / 2) @ invariants
    slope, gain = p[:, 0] + saving[0, 1:] @ invariants, K + shift[d:] + k[:, 1:] @ invariants
    law = point[d:] + k[:, 0] * span[d:], gain * span[d:, None] / span[:d]
    return point[:d], value, slope / span[:d], (P + cross + cross.T) / scales, *law


def _reduced(
    step: Floats, weights: Floats, invariants: Floats, away: Floats
) -> tuple[Floats, Floats] | None:
    """Return P and K, found without the invariants, which would make the equation singular."""
    from scipy.linalg import block_diag, null_space

    (d, size), q = step.shape, len(invariants)
    if q == d:
        return np.zeros((d, d)), np.zeros((size - d, d))
    basis = null_space(invariants) if q else np.eye(d)
    lift, drop = block_diag(basis, np.eye(size - d)), basis.T @ away[:d, :d]
    solution = lqr(basis.T @ step @ lift, lift.T @ weights @ lift)
    return solution and (drop.T @ solution.cost_to_go @ drop, solution.gain @ drop)


def _noise_slopes(system: System, state: Floats) -> Floats:
    """Return the derivative (processes, d, d) of each Wiener process's coefficients."""
    nudges = np.diag(1e-6 * system.span)
    change = system.diffusion(state + nudges) - system.diffusion(state - nudges)
    return np.nan_to_num(change.T / (2e-6 * system.span))
