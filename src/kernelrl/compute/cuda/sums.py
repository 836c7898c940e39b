"""Fused kernel sums on the GPU, in float64.

Each thread keeps a few points and their sums in registers, and all threads of a block read the
same centre at the same time. The float64 units set the pace, so the work is in using few of their
operations for each pair: a table for the exponential, and inner products for the distances where
they are accurate enough.
"""

import math
from typing import Any

import numpy as np

from kernelrl.checks import Floats
from kernelrl.compute.cuda.runtime import (
    BUSY,
    SIMULATED,
    THREADS,
    OnDevice,
    add_slices,
    cuda,
    device_function,
    distance,
    full,
    kernel,
    kernels,
    launch,
)
from kernelrl.compute.jit import Loop

__all__ = ["kernel_sums", "largest_exponents", "shifted_sums"]

_LEAST_SLICE = 4 if SIMULATED else 512  # centres, to pay for a block's copy of the table
_PRODUCT_ERROR = 1e-12  # the relative error in k that inner products may bring

_STEPS = 256
_COPIES = 2 if SIMULATED else 16  # one in each pair of shared-memory banks, so reads never collide
_TABLE_SIZE = _STEPS * _COPIES
_ROUNDER, _STEP = 1.5 * 2.0**52, math.log(2) / _STEPS
_FLOOR = int(np.float64(-690.0).view(np.uint64)) >> 32
# The bits of 2^(j / 256), less what adding n << 44 brings below the exponent field.
_POWERS = np.exp2(np.arange(_STEPS) / _STEPS).view(np.int64) - (np.arange(_STEPS) << 44)


def kernel_sums(
    formula: Loop, points: Floats, centres: Floats, weights: Floats, normalise: bool
) -> Floats:
    """Return K @ weights for weights (m, c). With `normalise`, each row of K sums to 1."""
    if not len(points):
        return np.empty((0, weights.shape[1]))
    if normalise:
        weights = np.column_stack([weights, np.ones(len(weights))])
    here, there = cuda.to_device(points), cuda.to_device(centres)
    shifts = largest_exponents(formula, here, there) if normalise else None
    out = shifted_sums(formula, here, there, cuda.to_device(weights), shifts).copy_to_host()
    return out[:, :-1] / out[:, -1:] if normalise else out


def largest_exponents(formula: Loop, points: OnDevice, centres: OnDevice) -> OnDevice:
    """Return for each point the formula's exponent at the nearest centre."""
    n, d = points.shape
    shifts = full((n,), -np.inf)
    launch(_shift_rows(formula, d), (n, _slices(n, len(centres))), points, centres, shifts)
    return shifts


def shifted_sums(
    formula: Loop, points: OnDevice, centres: OnDevice, weights: OnDevice, shifts: OnDevice | None
) -> OnDevice:
    """Return (K / exp(shifts)) @ weights."""
    (n, d), (m, c) = points.shape, weights.shape
    columns = min(1 << (c - 1).bit_length(), 16)
    rows = max(1, min(4, 64 // (d + columns)))
    threads, tiles = -(-n // rows), -(-c // columns)
    parts = cuda.device_array((_slices(threads * tiles, m), n, c))
    lifted = _lift(formula, points, centres)
    loop = _sum_rows(formula, d, rows, columns, lifted is not None, shifts is not None)
    arguments = *(lifted or (points, centres)), weights, full((1,), 0) if shifts is None else shifts
    launch(loop, (threads, len(parts), tiles), *arguments, cuda.to_device(_POWERS), parts)
    return add_slices(parts)


def _slices(threads: int, centres: int) -> int:
    return max(1, min(BUSY // threads, centres // _LEAST_SLICE))


def _lift(formula: Loop, points: OnDevice, centres: OnDevice) -> tuple[OnDevice, OnDevice] | None:
    """Return the rows (x, |x|²) and (-2 y, |y|²), measured from the first centre.

    Their products give q in d + 1 operations instead of 2 d, but with an absolute error that grows
    with |x|² + |y|². Return None if that error would show in k, as it does at any size where the
    kernel has a cusp.
    """
    largest = full((1,), 0.0)
    lifted = [cuda.device_array((len(rows), rows.shape[1] + 1)) for rows in (points, centres)]
    for rows, scale, out in zip((points, centres), (1.0, -2.0), lifted, strict=True):
        launch(_lift_rows, len(rows), rows, centres, scale, out, largest)
    factor, exponent = formula(4 * np.finfo(float).eps * largest.copy_to_host()[0])
    accurate = abs(factor * math.exp(exponent) - 1) <= _PRODUCT_ERROR
    return (lifted[0], lifted[1]) if accurate else None


@kernel
def _lift_rows(
    rows: OnDevice, centres: OnDevice, scale: float, out: OnDevice, largest: OnDevice
) -> None:
    i, d = cuda.grid(1), rows.shape[1]
    if i < len(rows):
        norm = 0.0
        for k in range(d):
            gap = rows[i, k] - centres[0, k]
            out[i, k] = scale * gap
            norm += gap * gap
        out[i, d] = norm
        if norm > largest[0]:
            cuda.atomic.max(largest, 0, norm)


@device_function
def _exp(x: float, table: Any, copy: int) -> float:
    """Return e^x for x <= 0, or 0 near underflow.

    With x = (n / 256) log 2 + r and n whole, the table gives the power of two and a polynomial e^r.
    """
    rounded = cuda.fma(x, 1 / _STEP, _ROUNDER)  # now the low bits of this sum are n
    r = cuda.fma(rounded - _ROUNDER, -_STEP, x)
    n = np.float64(rounded).view(np.int64)
    power = np.int64(table[(n & (_STEPS - 1)) * _COPIES + copy] + (n << 44)).view(np.float64)
    series = cuda.fma(cuda.fma(cuda.fma(1 / 6, r, 0.5 + _STEP**2 / 116), r, 1.0), r, 1.0)
    small = np.uint32(np.float64(x).view(np.uint64) >> np.uint64(32)) > np.uint32(_FLOOR)
    return cuda.selp(small, 0.0, power * series)


@kernels
def _shift_rows(formula: Loop, d: int) -> Loop:
    def loop(points: OnDevice, centres: OnDevice, shifts: OnDevice) -> None:
        i, part, m = cuda.grid(1), cuda.blockIdx.y, len(centres)
        if i < len(points):
            point = cuda.local.array(d, np.float64)
            for k in range(d):
                point[k] = points[i, k]
            nearest = np.inf
            for j in range(m * part // cuda.gridDim.y, m * (part + 1) // cuda.gridDim.y):
                squared = distance(point, centres, j, d)
                nearest = squared if squared < nearest else nearest
            cuda.atomic.max(shifts, i, formula(nearest)[1])

    return loop


@kernels
def _sum_rows(formula: Loop, d: int, rows: int, columns: int, lifted: bool, shifted: bool) -> Loop:
    width = d + lifted

    def loop(
        points: OnDevice,
        centres: OnDevice,
        weights: OnDevice,
        shifts: OnDevice,
        powers: OnDevice,
        parts: OnDevice,
    ) -> None:
        table = cuda.shared.array(_TABLE_SIZE, np.int64)
        for j in range(cuda.threadIdx.x, _TABLE_SIZE, THREADS):
            table[j] = powers[j // _COPIES]
        cuda.syncthreads()
        first, part, column = cuda.grid(1) * rows, cuda.blockIdx.y, cuda.blockIdx.z * columns
        (slices, n, c), m, copy = parts.shape, len(centres), cuda.threadIdx.x % _COPIES
        if first >= n:
            return
        held = cuda.local.array((rows, width), np.float64)
        shift = cuda.local.array(rows, np.float64)
        sums = cuda.local.array((rows, columns), np.float64)
        for i in range(rows):
            shift[i] = shifts[min(first + i, n - 1)] if shifted else 0.0
            for k in range(width):
                held[i, k] = points[min(first + i, n - 1), k]
            for k in range(columns):
                sums[i, k] = 0.0
        for signed in range(m * part // slices, m * (part + 1) // slices):
            j = np.uint64(signed)
            for i in range(rows):
                if lifted:
                    squared = held[i, d] + centres[j, d]
                    for k in range(d):
                        squared = cuda.fma(held[i, k], centres[j, k], squared)
                    squared = abs(squared)
                else:
                    squared = distance(held[i], centres, j, d)
                factor, exponent = formula(squared)
                value = factor * _exp(exponent - shift[i], table, copy)
                for k in range(columns):
                    weight = weights[j, np.uint64(min(column + k, c - 1))]
                    sums[i, k] = cuda.fma(value, weight, sums[i, k])
        for i in range(rows):
            for k in range(columns):
                if first + i < n and column + k < c:
                    parts[part, first + i, column + k] = sums[i, k]

    return loop
