"""The compiled loops: a model's run along records, and its forward sensitivities.

With v = (x, u, 1, f), where u is the delayed input, one row of the model is

    (x', ŷ) = G v,        e = y - ŷ,        x ← x' + K e.

A missing reading has e = 0, so K = 0 or no readings at all give a free run. Each f_k is a ridge
function of z = P_k (x, u): a sum of steps w σ(s (z - c)), with σ(t) = t / √(1 + t²). Its slope is
thus an expansion in the rational quadratic kernel (1 + t²)^(-3/2), and fades far from the steps.
"""

import math
from typing import NamedTuple

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.compute.jit import compiled, vectorised
from kernelrl.compute.simd import LANES, load, splat, store

__all__ = ["Dynamics", "Run", "laguerre", "sensitivities", "simulate"]

_TINY = 1e-100  # What dies away stops here, short of the slow subnormal numbers.


class Dynamics(NamedTuple):
    """A model with n states, m inputs, p sensors, r ridge functions and h steps in all of them."""

    matrix: Array  # G, (n + p, n + m + 1 + r)
    gain: Array  # K, (n, p)
    projections: Array  # P, (r, n + m)
    weights: Array  # w, (h,)
    centres: Array  # c, (h,)
    sharpness: Array  # log s, (h,)
    bounds: Array  # (r + 1,): function k has the steps from bounds[k] to bounds[k + 1]


class Run(NamedTuple):
    """What a model did in each row, and on average."""

    regressors: Floats  # v, which begins with the state
    predictions: Floats  # ŷ
    kernels: Floats  # (records, h): the mean of s (1 + t²)^(-3/2), which is a step's slope over w

    @property
    def mean_kernels(self) -> Floats:
        """The mean of `kernels` over the records."""
        return self.kernels.sum(axis=0) / len(self.kernels)


@vectorised
def simulate(
    model: Dynamics, inputs: Floats, readings: Floats, starts: Array, initial: Floats, run: Run
) -> None:
    """Fill `run`. Record i has the rows from starts[i] to starts[i + 1], from initial[i]."""
    G, K, P, weights, centres, sharpness, bounds = model
    v, predictions, kernels = run
    (n, p), m = K.shape, inputs.shape[1]
    scales, state = np.exp(sharpness), np.empty(n + p)
    for record in range(len(starts) - 1):
        for i in range(n):
            state[i] = initial[record, i]
        sums = kernels[record]
        for t in range(starts[record], starts[record + 1]):
            for i in range(n):
                v[t, i] = state[i]
            for j in range(m):
                v[t, n + j] = inputs[t, j]
            v[t, n + m] = 1.0
            for k in range(len(P)):
                z = value = 0.0
                for j in range(n + m):
                    z += P[k, j] * v[t, j]
                for j in range(np.uint64(bounds[k]), np.uint64(bounds[k + 1])):
                    a = scales[j] * (z - centres[j])
                    root = 1.0 / math.sqrt(1.0 + a * a)
                    value += weights[j] * a * root
                    sums[j] += root * root * root
                v[t, n + m + 1 + k] = value
            for i in range(n + p):
                value = _TINY
                for j in range(G.shape[1]):
                    value += G[i, j] * v[t, j]
                state[i] = value
            for o in range(p):
                predictions[t, o] = state[n + o]
                error = readings[t, o] - state[n + o]
                if not math.isnan(readings[t, o]):
                    for i in range(n):
                        state[i] += K[i, o] * error
        for j in range(len(sums)):
            sums[j] *= scales[j] / (starts[record + 1] - starts[record])


@compiled
def sensitivities(
    model: Dynamics,
    columns: Dynamics,
    regressors: Floats,
    errors: Floats,
    scales: Floats,
    tangent: Floats,
    jacobian: Floats,
    last: int,
) -> int:
    """Write a row (∂ŷ/∂θ, e) · scale for each reading whose scale is above 0; return how many.

    Args:
        columns: each parameter's column. Fixed parameters have the column `last`, which ends up
            holding the error.
        errors: e, with NaN for a missing reading.
        tangent: (2n + r + p, width), with the width a multiple of a pack's. Its first n rows hold
            ∂x/∂θ, and carry it on to the next call. Those of f, x' and ŷ follow.
    """
    G, K, P, weights, centres, sharpness, bounds = model
    of_matrix, of_gain, of_projections, of_weights, of_centres, of_sharpness, _ = columns
    (n, p), r, width, v = K.shape, len(P), tangent.shape[1], regressors
    ridges, new = P.shape[1] + 1, n + r
    slopes, filled = np.exp(sharpness), 0
    for t in range(len(v)):
        for k in range(r):
            z = slope = 0.0
            for j in range(P.shape[1]):
                z += P[k, j] * v[t, j]
            for lane in range(0, width, LANES):
                store(tangent, (n + k) * width + lane, splat(0.0))
            for j in range(bounds[k], bounds[k + 1]):
                a = slopes[j] * (z - centres[j])
                root = 1.0 / math.sqrt(1.0 + a * a)
                kernel = weights[j] * root * root * root
                slope += kernel * slopes[j]
                tangent[n + k, of_weights[j]] = a * root
                tangent[n + k, of_centres[j]] = -kernel * slopes[j]
                tangent[n + k, of_sharpness[j]] = kernel * a
            for j in range(P.shape[1]):
                tangent[n + k, of_projections[k, j]] = slope * v[t, j]
            for lane in range(0, width, LANES):
                total = splat(0.0)
                for j in range(n):
                    total += P[k, j] * load(tangent, j * width + lane)
                at = (n + k) * width + lane
                store(tangent, at, load(tangent, at) + slope * total)
        for i in range(n + p):
            for lane in range(0, width, LANES):
                total = splat(_TINY)
                for j in range(n):
                    total += G[i, j] * load(tangent, j * width + lane)
                for k in range(r):
                    total += G[i, ridges + k] * load(tangent, (n + k) * width + lane)
                store(tangent, (new + i) * width + lane, total)
            for j in range(G.shape[1]):
                tangent[new + i, of_matrix[i, j]] += v[t, j]
        for o in range(p):
            if not math.isnan(errors[t, o]):
                for i in range(n):
                    tangent[new + i, of_gain[i, o]] += errors[t, o]
            if scales[t, o] > 0:
                for lane in range(0, width, LANES):
                    row = load(tangent, (new + n + o) * width + lane)
                    store(jacobian, filled * width + lane, scales[t, o] * row)
                jacobian[filled, last] = scales[t, o] * errors[t, o]
                filled += 1
        for i in range(n):
            for lane in range(0, width, LANES):
                total = load(tangent, (new + i) * width + lane)
                for o in range(p):
                    if K[i, o] != 0 and not math.isnan(errors[t, o]):
                        total -= K[i, o] * load(tangent, (new + n + o) * width + lane)
                store(tangent, i * width + lane, total)
    return filled


@compiled
def laguerre(values: Floats, starts: Array, pole: float, out: Floats) -> None:
    """Fill out (rows, columns, depth) with a Laguerre filter bank's view of the rows before each.

    The first filter is a lag with unit gain, and each next one adds an all-pass. A pole of 0 gives
    plain lags. Each record begins at rest.
    """
    for record in range(len(starts) - 1):
        for j in range(values.shape[1]):
            for k in range(out.shape[2]):
                out[starts[record], j, k] = values[starts[record], j]
        for t in range(starts[record], starts[record + 1] - 1):
            for j in range(values.shape[1]):
                out[t + 1, j, 0] = pole * out[t, j, 0] + (1 - pole) * values[t, j] + _TINY
                for k in range(1, out.shape[2]):
                    change = out[t, j, k] - out[t + 1, j, k - 1]
                    out[t + 1, j, k] = out[t, j, k - 1] + pole * change
