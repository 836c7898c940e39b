"""Penalties that keep a model's free runs, and its filter, from growing.

A fit can use an unstable pole to explain the present by the future: it tunes the first state until
the growth cancels on that one record. Such a model is useless on any other. The penalties are on
the poles λ of the mean Jacobian along the records. Their gradients leave out the steps' centres and
sharpness, which hardly change a mean slope.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import expit

from kernelrl.checks import Array, Floats
from kernelrl.compute.jit import compiled
from kernelrl.models.state_space.loops import Dynamics
from kernelrl.models.state_space.structure import flatten, unflatten

__all__ = ["FilterBarrier", "Growth", "mean_jacobian", "poles"]

_WEIGHT, _NEGLIGIBLE = 2.0, 0.05


def mean_jacobian(dynamics: Dynamics, kernels: Floats) -> Floats:
    """Return the mean of ∂(x', ŷ)/∂(x, u), given the steps' mean kernel values."""
    G, P = dynamics.matrix, dynamics.projections
    return G[:, : P.shape[1]] + G[:, P.shape[1] + 1 :] * _slopes(dynamics, kernels) @ P


def poles(dynamics: Dynamics, kernels: Floats, order: int) -> Array:
    """Return the poles of the mean Jacobian's first states."""
    return np.linalg.eigvals(mean_jacobian(dynamics, kernels)[:order, :order])


class Growth(NamedTuple):
    """Σ softplus(L log|λ|)² for a plant's free runs of L rows.

    A stable pole costs nothing, and an integrator little. The poles of the linear part count too,
    since it rules far from the records.
    """

    order: int
    rows: int

    def penalty(self, dynamics: Dynamics, kernels: Floats) -> float:
        """Return its value."""
        if _dies_away(dynamics, kernels, self.order, self.rows):
            return 0.0
        moduli = np.abs([poles(dynamics, felt, self.order) for felt in _near_and_far(kernels)])
        return float(((_WEIGHT * np.logaddexp(0, self.rows * np.log(moduli + 1e-9))) ** 2).sum())

    def residuals(self, dynamics: Dynamics, kernels: Floats) -> list[tuple[float, Floats]]:
        """Return pairs (r, g), such that it changes like Σ (r + g · δ)² for a step δ."""
        n, pairs = self.order, []
        for felt in _near_and_far(kernels):
            values, right = np.linalg.eig(mean_jacobian(dynamics, felt)[:n, :n])
            exponents = self.rows * np.log(np.abs(values) + 1e-9)
            for i in np.flatnonzero(exponents > -10):
                change = np.outer(np.linalg.pinv(right)[i], right[:, i] / values[i]).real
                change *= _WEIGHT * self.rows * expit(exponents[i])
                gradient = flatten(_through_jacobian(dynamics, felt, change))
                pairs.append((_WEIGHT * np.logaddexp(0, exponents[i]), gradient))
        return pairs


class FilterBarrier(NamedTuple):
    """-Σ_ij log(1 - λ_i λ_j) over the filter's poles, once for each of so many records.

    This is the term of the exact likelihood that is lost by fitting each record's first state.
    Without it, the filter's poles are drawn to the unit circle.
    """

    records: int

    def penalty(self, dynamics: Dynamics, kernels: Floats) -> float:
        """Return its value, which is infinite for an unstable filter."""
        values = poles(_closed(dynamics), kernels, len(dynamics.gain))
        if np.abs(values).max() >= 1:
            return np.inf
        return -self.records * float(np.log(np.abs(1 - np.outer(values, values))).sum())

    def residuals(self, dynamics: Dynamics, kernels: Floats) -> list[tuple[float, Floats]]:
        """Return the same as `Growth.residuals`."""
        closed, n = _closed(dynamics), len(dynamics.gain)
        values, right = np.linalg.eig(mean_jacobian(closed, kernels)[:n, :n])
        slopes = 2 * (values / (1 - np.outer(values, values))).sum(axis=1)
        change = np.linalg.lstsq(right.T, (right * slopes).T)[0].real
        parts = _through_jacobian(closed, kernels, change)
        parts.matrix[n:] = -dynamics.gain.T @ parts.matrix[:n]
        parts.gain[:] = -parts.matrix[:n] @ dynamics.matrix[n:].T
        size = np.sqrt(self.records / 2)
        return [(size, size * flatten(parts))]


def _closed(dynamics: Dynamics) -> Dynamics:
    """Fold the filter's feedback into the matrix."""
    G, n = dynamics.matrix.copy(), len(dynamics.gain)
    G[:n] -= dynamics.gain @ G[n:]
    return dynamics._replace(matrix=G)


def _slopes(dynamics: Dynamics, kernels: Floats) -> Floats:
    """Return each ridge function's mean slope."""
    each = dynamics.weights * kernels
    return np.add.reduceat(each, dynamics.bounds[:-1]) if len(each) else each


def _near_and_far(kernels: Floats) -> list[Floats]:
    return [kernels, 0 * kernels] if len(kernels) else [kernels]


def _through_jacobian(dynamics: Dynamics, kernels: Floats, change: Floats) -> Dynamics:
    """Turn a gradient in the mean Jacobian's first states into one in the parameters."""
    n, first, slopes = len(change), dynamics.projections.shape[1] + 1, _slopes(dynamics, kernels)
    outlets, projections = dynamics.matrix[:n, first:], dynamics.projections[:, :n]
    parts = unflatten(0 * flatten(dynamics), dynamics)
    parts.matrix[:n, :n] = change
    parts.matrix[:n, first:] = change @ projections.T * slopes
    parts.projections[:, :n] = slopes[:, None] * outlets.T @ change
    of_slopes = np.einsum("ik,ij,kj->k", outlets, change, projections)
    parts.weights[:] = np.repeat(of_slopes, np.diff(dynamics.bounds)) * kernels
    return parts


@compiled
def _dies_away(dynamics: Dynamics, kernels: Floats, order: int, rows: int) -> bool:
    """Tell quickly, by repeated squaring, that the penalty is negligible."""
    G, P, bounds = dynamics.matrix, dynamics.projections, dynamics.bounds
    power, square = np.empty((order, order)), np.empty((order, order))
    for felt in (0.0, 1.0):
        for i in range(order):
            for j in range(order):
                power[i, j] = G[i, j]
                for k in range(len(P)):
                    for step in range(bounds[k], bounds[k + 1]):
                        slope = felt * dynamics.weights[step] * kernels[step]
                        power[i, j] += G[i, P.shape[1] + 1 + k] * slope * P[k, j]
        reached, size = 1, np.inf
        while 2 * reached <= rows and size > _NEGLIGIBLE:
            reached, size = 2 * reached, 0.0
            for i in range(order):
                for j in range(order):
                    square[i, j] = 0.0
                    for k in range(order):
                        square[i, j] += power[i, k] * power[k, j]
                    size += abs(square[i, j])
            power, square = square, power
        if not size <= _NEGLIGIBLE:
            return False
    return True
