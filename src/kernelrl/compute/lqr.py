"""The discrete-time linear-quadratic regulator (LQR).

Under x ← F z, with z = (x, u) and F = [A B], it minimises Σ γ^t z·W z. The cost-to-go is x·P x and
the control u = K x, where P is the fixed point of the Riccati recursion

    H = W + γ Fᵀ P F,        K = -H_uu⁻¹ H_ux,        P ← H_xx + H_xu K.
"""

from typing import NamedTuple

import numpy as np

from kernelrl.checks import Floats

__all__ = ["LQR", "finite_horizon_lqr", "lqr"]


class LQR(NamedTuple):
    """The cost-to-go's matrix P, the gain K, and H_uu, the curvature of the cost in the control."""

    cost_to_go: Floats
    gain: Floats
    curvature: Floats


def lqr(step: Floats, weights: Floats) -> LQR | None:
    """Solve the algebraic Riccati equation for F and W; None if no control stabilises the system.

    For a discount, multiply F by √γ.
    """
    from scipy.linalg import solve_discrete_are

    d = len(step)
    A, B, Q, S, R = step[:, :d], step[:, d:], weights[:d, :d], weights[:d, d:], weights[d:, d:]
    try:
        P = solve_discrete_are(A, B, Q, R, s=S)
        curvature = R + B.T @ P @ B
        K = -np.linalg.solve(curvature, B.T @ P @ A + S.T)
        stable = np.abs(np.linalg.eigvals(A + B @ K)).max() < 1
    except ValueError:  # LinAlgError is one
        return None
    return LQR(P, K, curvature) if stable else None


def finite_horizon_lqr(step: Floats, weights: Floats, discount: float, horizon: int) -> LQR:
    """Run the recursion from P = W_xx for each of a stack of W; return the first step's LQR.

    This has an answer even if part of the state cannot be steered: it stops where P blows up.
    """
    d = len(step)
    P = weights[:, :d, :d]
    for _ in range(horizon):
        H = weights + discount * step.T @ P @ step
        curvature = H[:, d:, d:]
        ridge = 1e-12 * np.abs(curvature).max() * np.eye(len(curvature[0]))
        K = -np.linalg.solve(curvature + ridge, H[:, d:, :d])
        P = H[:, :d, :d] + H[:, :d, d:] @ K
        P = (P + P.mT) / 2
        if np.abs(P).max() > 1e12:
            break
    return LQR(P, K, curvature)
