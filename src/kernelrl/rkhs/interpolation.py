"""Estimate an operator at new states from nearby samples, for scoring without the dynamics."""

import numpy as np
from scipy.spatial import KDTree

from kernelrl.checks import Floats
from kernelrl.compute.points import wrapped
from kernelrl.kernels import Kernel
from kernelrl.rkhs.functionals import Functionals

__all__ = ["interpolated"]


def interpolated(kernel: Kernel, samples: Functionals, states: Floats) -> Functionals:
    """Return functionals at `states`, by a linear fit to the nearest samples' moves and factors."""
    n, terms, d = samples.points.shape
    origins, periods = samples.points[:, 0], kernel.scales(d)[1]
    moves = wrapped(samples.points - origins[:, None], periods)
    table = np.concatenate([moves, samples.factors], axis=2).reshape(n, -1)
    ranks = np.arange(1, min(n, 3 * (d + 1)) + 1)
    _, near = KDTree(kernel.embed(origins)).query(kernel.embed(states), ranks)
    offsets = wrapped(origins[near] - states[:, None], periods) / kernel.scales(d)[0]
    centre = offsets.mean(axis=1, keepdims=True)
    weights = 1 / len(ranks) - centre @ np.linalg.pinv(offsets - centre, rtol=1e-3)
    rows = (weights @ table[near]).reshape(len(states), terms, -1)
    return Functionals(states[:, None] + rows[:, :, :d], rows[:, :, d:])
