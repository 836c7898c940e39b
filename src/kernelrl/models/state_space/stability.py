"""A penalty that keeps a model's free runs from growing.

A free-run fit can use an unstable pole to explain the present by the future: it tunes the first
state until the growth cancels on that one record. Such a model is useless on any other. The penalty
is Σ softplus(L log|λ|)² over the poles λ of the mean Jacobian along the records, which have L
rows, and over those of the linear part, which rules far from them. It costs a stable pole nothing,
and an integrator little.
"""

import numpy as np
from scipy.special import expit

from kernelrl.checks import Floats
from kernelrl.compute.jit import compiled
from kernelrl.models.state_space.loops import Dynamics
from kernelrl.models.state_space.structure import flatten, unflatten

__all__ = ["growth", "growth_gradient", "mean_jacobian", "poles"]

_WEIGHT, _NEGLIGIBLE = 2.0, 0.05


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
    if _dies_away(dynamics, kernels, order, rows):
        return 0.0
    each = [poles(dynamics, share * kernels, order) for share in _shares(kernels)]
    return float(((_WEIGHT * np.logaddexp(0, rows * np.log(np.abs(each)))) ** 2).sum())


def growth_gradient(
    dynamics: Dynamics, kernels: Floats, order: int, rows: int
) -> tuple[Floats, Floats]:
    """Return the terms whose squares make the penalty, and their gradients in the flat parameters.

    The steps' centres and sharpness hardly change the mean slope, and are left out.
    """
    parts = [_gradient(dynamics, share * kernels, order, rows) for share in _shares(kernels)]
    terms, gradients = map(np.concatenate, zip(*parts, strict=True))
    return terms, gradients


@compiled
def _dies_away(dynamics: Dynamics, kernels: Floats, order: int, rows: int) -> bool:
    """Tell quickly, by repeated squaring, that the penalty is negligible."""
    G, P, bounds = dynamics.matrix, dynamics.projections, dynamics.bounds
    for share in (0.0, 1.0):
        power = G[:order, :order].copy()
        for k in range(len(P)):
            for step in range(bounds[k], bounds[k + 1]):
                slope = share * dynamics.weights[step] * kernels[step]
                for i in range(order):
                    for j in range(order):
                        power[i, j] += G[i, P.shape[1] + 1 + k] * slope * P[k, j]
        reached, size = 1, np.abs(power).sum()
        while 2 * reached <= rows and size > _NEGLIGIBLE:
            power = power @ power
            reached, size = 2 * reached, np.abs(power).sum()
        if not size <= _NEGLIGIBLE:
            return False
    return True


def _shares(kernels: Floats) -> tuple[int, ...]:
    """Return how much of the kernels is felt: all along the records, and none far from them."""
    return (1, 0) if len(kernels) else (1,)


def _gradient(dynamics: Dynamics, kernels: Floats, order: int, rows: int) -> tuple[Floats, Floats]:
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
