"""Definitions 1 and 2 and Lemma 1 of the supplement that `bounds` describes.

Distances are those that a kernel is radial in. With one width they are Euclidean. With several,
each dimension is divided by its width over the widths' geometric mean.
"""

import math
from dataclasses import dataclass
from numbers import Real

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import brentq
from scipy.spatial.distance import cdist

from kernelrl.checks import Floats, as_floats, as_rows
from kernelrl.compute.sums import kernel_matrix
from kernelrl.errors import InputError
from kernelrl.kernels import Kernel
from kernelrl.smoothing.base import as_kernel

__all__ = [
    "Lemma",
    "Staircase",
    "alpha_radius",
    "beta_dissimilarity",
    "weight_rows",
    "width_unit",
    "widths_apart",
]


def alpha_radius(kernel: Kernel, state: ArrayLike, other: ArrayLike, alpha: float) -> float:
    """Return the distance at which the kernel is `alpha` times k(state, other): Definition 1."""
    pair = _as_pair(state, other)
    unit = width_unit(as_kernel(kernel, "kernel"), pair.shape[1])
    widths = widths_apart(kernel, pair[:1], pair[1:]).item()
    return unit * _radius(kernel, widths, math.log(_as_alpha(alpha)))


def beta_dissimilarity(
    kernel: Kernel, samples: ArrayLike, state: ArrayLike, other: ArrayLike, beta: float = math.inf
) -> float:
    """Return the L1 distance between two states' weights on `samples` (n, d): Definition 2.

    It lies in [0, 2], and is 0 by definition when the states are more than `beta` apart.
    """
    pair = _as_pair(state, other)
    if not (isinstance(beta, Real) and beta > 0):
        raise InputError(f"beta must be a positive distance, not {beta!r}.")
    unit = width_unit(as_kernel(kernel, "kernel"), pair.shape[1])
    weights = weight_rows(kernel, pair, as_rows(samples, "samples", pair.shape[1]))
    near = unit * widths_apart(kernel, pair[:1], pair[1:]).item() <= beta
    return float(np.abs(weights[0] - weights[1]).sum()) if near else 0.0


@dataclass(frozen=True)
class Lemma:
    """Lemma 1 for one action: |P - D K| <= `bound` = (near + alpha worst) / (1 + alpha).

    `radius` is the alpha / (m - 1)-radius of kbar at d*. `near` is the largest dissimilarity of an
    end state and a representative within that radius, and `worst` the largest of any.
    """

    alpha: float
    radius: float
    near: float
    worst: float
    bound: float


@dataclass(frozen=True, eq=False)
class Staircase:
    """One action's largest dissimilarity within a distance. Lengths are in kbar's widths."""

    kernel: Kernel
    unit: float
    reach: float  # d*
    rivals: int  # the lemma's t
    distances: Floats
    levels: Floats

    def lemma(self, alpha: float) -> Lemma:
        alpha = _as_alpha(alpha)
        radius = _radius(self.kernel, self.reach, math.log(alpha) - math.log(self.rivals))
        near = float(self.levels[np.searchsorted(self.distances, radius, "right") - 1])
        worst = float(self.levels[-1])
        return Lemma(alpha, self.unit * radius, near, worst, (near + alpha * worst) / (1 + alpha))

    def best(self) -> Lemma:
        """Between steps the bound falls with alpha, so the best radius stops just short of one."""
        radii = np.maximum(self.distances * (1 - 1e-9), self.reach)
        falls = np.array([_log_kernel(self.kernel, radius) for radius in radii])
        alphas = self.rivals * np.exp(falls - _log_kernel(self.kernel, self.reach))
        alphas = alphas.clip(1e-300, 1.0)
        below = np.concatenate([[0.0], self.levels[:-1]])
        bounds = np.where(alphas < 1, (below + alphas * self.levels[-1]) / (1 + alphas), np.inf)
        candidates = self.lemma(1.0), self.lemma(float(alphas[bounds.argmin()]))
        return min(candidates, key=lambda lemma: lemma.bound)


def weight_rows(kernel: Kernel, X: Floats, Y: Floats) -> Floats:
    """Return the kernel's matrix, with rows that sum to 1."""
    weights = kernel_matrix(type(kernel).formula, kernel.embed(X), kernel.embed(Y), normalise=True)
    return np.ascontiguousarray(weights)


def widths_apart(kernel: Kernel, X: Floats, Y: Floats) -> Floats:
    """Return the distances (n, m), in widths."""
    return cdist(kernel.embed(X), kernel.embed(Y))


def width_unit(kernel: Kernel, dimensions: int) -> float:
    """Return the length of one width."""
    widths = kernel.scales(dimensions)[0]
    return float(widths[0] * np.exp(np.log(widths / widths[0]).mean()))


def _log_kernel(kernel: Kernel, widths: float) -> float:
    factor, exponent = type(kernel).formula(widths * widths)
    return math.log(factor) + exponent


def _radius(kernel: Kernel, widths: float, log_ratio: float) -> float:
    """Return how many widths out the kernel is exp(log_ratio) times its value at `widths`."""
    target = _log_kernel(kernel, widths) + log_ratio
    beyond = widths + 1.0
    while _log_kernel(kernel, beyond) > target:
        beyond *= 2
    return brentq(lambda radius: _log_kernel(kernel, radius) - target, widths, beyond, xtol=1e-15)


def _as_alpha(alpha: float) -> float:
    if not (isinstance(alpha, Real) and 0 < alpha <= 1):
        raise InputError(f"alpha must be above 0 and at most 1, not {alpha!r}.")
    return float(alpha)


def _as_pair(state: ArrayLike, other: ArrayLike) -> Floats:
    first = as_floats(state, "state").reshape(1, -1)
    second = as_rows(as_floats(other, "other").reshape(1, -1), "other", first.shape[1])
    return np.vstack([first, second])
