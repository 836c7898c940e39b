"""A penalty that keeps a model's free runs from growing.

A free-run fit can use an unstable pole to explain the present by the future: it tunes the first
state until the growth cancels on that one record. Such a model is useless on any other. The penalty
is Σ softplus(L log|λ|)² over the poles λ of the mean Jacobian along a run, for runs of L rows. It
costs a stable pole nothing, and an integrator little.
"""

import numpy as np
from scipy.special import expit

from kernelrl.checks import Floats
from kernelrl.models.state_space.loops import Dynamics
from kernelrl.models.state_space.structure import flatten, unflatten

__all__ = ["growth", "growth_gradient", "mean_jacobian", "poles"]

_WEIGHT = 2.0


def _slopes(dynamics: Dynamics, kernels: Floats) -> Floats:
    """Return each ridge function's mean slope."""
    each = dynamics.weights * kernels
    return np.add.reduceat(each, dynamics.bounds[:-1]) if len(each) else each


def mean_jacobian(dynamics: Dynamics, kernels: Floats) -> Floats:
    """Return the mean of ∂(x', ŷ)/∂(x, u) along a run."""
    G, P = dynamics.matrix, dynamics.projections
    return G[:, : P.shape[1]] + G[:, P.shape[1] + 1 :] * _slopes(dynamics, kernels) @ P


def poles(dynamics: Dynamics, kernels: Floats, order: int) -> Floats:
    """Return the poles of the plant's mean Jacobian."""
    return np.linalg.eigvals(mean_jacobian(dynamics, kernels)[:order, :order])


def growth(dynamics: Dynamics, kernels: Floats, order: int, rows: int) -> float:
    """Return the penalty."""
    exponents = rows * np.log(np.abs(poles(dynamics, kernels, order)))
    return float(((_WEIGHT * np.logaddexp(0, exponents)) ** 2).sum())


def growth_gradient(
    dynamics: Dynamics, kernels: Floats, order: int, rows: int
) -> tuple[Floats, Floats]:
    """Return the terms whose squares make the penalty, and their gradients in the flat parameters.

    The steps' centres and sharpness hardly change the mean slope, and are left out.
    """
    values, right = np.linalg.eig(mean_jacobian(dynamics, kernels)[:order, :order])
    exponents, slopes = rows * np.log(np.abs(values)), _slopes(dynamics, kernels)
    felt, first = np.flatnonzero(exponents > -10), dynamics.projections.shape[1] + 1
    outlets, projections = dynamics.matrix[:order, first:], dynamics.projections[:, :order]
    gradients = np.zeros((len(felt), len(flatten(dynamics))))
    for gradient, i in zip(gradients, felt, strict=True):
        change = np.outer(np.linalg.pinv(right)[i], right[:, i] / values[i]).real
        change *= _WEIGHT * rows * expit(exponents[i])
        parts = unflatten(gradient, dynamics)
        parts.matrix[:order, :order] = change
        parts.matrix[:order, first:] = change @ projections.T * slopes
        parts.projections[:, :order] = slopes[:, None] * outlets.T @ change
        of_slopes = np.einsum("ik,ij,kj->k", outlets, change, projections)
        parts.weights[:] = np.repeat(of_slopes, np.diff(dynamics.bounds)) * kernels
    return _WEIGHT * np.logaddexp(0, exponents[felt]), gradients
