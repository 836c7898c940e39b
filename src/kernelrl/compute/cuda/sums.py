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
    upload,
    upload_points,
)
from kernelrl.compute.jit import Loop
from kernelrl.compute.points import Points
from kernelrl.errors import InputError

__all__ = ["kernel_sums", "largest_exponents", "shifted_sums"]

_LEAST_SLICE = 4 if SIMULATED else 512  # centres, to pay for a block's copy of the table
_MOST_ROWS, _REGISTERS = 8, 72  # points for each thread, and the numbers that they may take
_TILE_NUMBERS = 2048  # with the table, the 48 kB of shared memory that every GPU gives a block
_MOST_DIMENSIONS = 2000
_PRODUCT_ERROR = 1e-12  # the relative error in k that inner products may bring

_UNDERFLOW = -700.0
_STEPS = 256
_COPIES = 2 if SIMULATED else 16  # one in each pair of shared-memory banks, so reads never collide
_TABLE_SIZE = _STEPS * _COPIES
_ROUNDER, _STEP = 1.5 * 2.0**52, math.log(2) / _STEPS
# The high half of -1023 log 2, where the table's power of two has no bits left.
_FLOOR = int(np.float64(-1023 * math.log(2)).view(np.uint64)) >> 32
# The bits of 2^(j / 256), less what adding n << 44 brings below the exponent field.
_POWERS = np.exp2(np.arange(_STEPS) / _STEPS).view(np.uint64)
_POWERS -= np.arange(_STEPS, dtype=np.uint64) << 44


def kernel_sums(
    formula: Loop, points: Points, centres: Points, weights: Floats, normalise: bool
) -> Floats:
    """Return K @ weights for weights (m, c). With `normalise`, each row of K sums to 1."""
    if not len(points.rows):
        return np.empty((0, weights.shape[1]))
    if normalise:
        weights = np.column_stack([weights, np.ones(len(weights))])
    here, there = upload_points(points), upload_points(centres)
    shifts = largest_exponents(formula, here, there) if normalise else None
    out = shifted_sums(formula, here, there, upload(weights), shifts).copy_to_host()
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
    if d > _MOST_DIMENSIONS:
        raise InputError(f"The GPU takes {_MOST_DIMENSIONS:,} dimensions, not {d:,}; use the CPU.")
    columns = min(1 << (c - 1).bit_length(), 16)
    rows = max(1, min(_MOST_ROWS, _REGISTERS // (d + columns + 1)))
    threads, tiles = -(-n // rows), -(-c // columns)
    slices = _slices(threads * tiles, m)
    parts = cuda.device_array(slices * n * c)
    lifted, lowest = _lift(formula, points, centres)
    variant = lifted is not None, shifts is not None, lifted is None or lowest < _UNDERFLOW
    loop = _sum_rows(formula, d, rows, columns, *variant)
    arguments = *(lifted or (points, centres)), weights, full((1,), 0) if shifts is None else shifts
    launch(loop, (threads, slices, tiles), *arguments, upload(_POWERS), parts)
    return add_slices(parts, (n, c))


def _slices(threads: int, centres: int) -> int:
    return max(1, min(BUSY // threads, centres // _LEAST_SLICE))


def _lift(formula: Loop, points: OnDevice, centres: OnDevice) -> tuple[Any, float]:
    """Return the rows (x, |x|²) and (-2 y, |y|²), and a bound on the exponents from below.

    Both are measured from the first centre. Their products give q in d + 1 operations instead of
    2 d, but with an absolute error that grows with |x|² + |y|². The rows are None if that error
    would show in k, as it does at any size where the kernel has a cusp.
    """
    largest = full((1,), 0.0)
    lifted = [cuda.device_array((len(rows), rows.shape[1] + 1)) for rows in (points, centres)]
    for rows, scale, out in zip((points, centres), (1.0, -2.0), lifted, strict=True):
        launch(_lift_rows, len(rows), rows, centres, scale, out, largest)
    widest = 4 * largest.copy_to_host()[0]
    factor, exponent = formula(np.finfo(float).eps * widest)
    accurate = abs(factor * math.exp(exponent) - 1) <= _PRODUCT_ERROR
    return (lifted if accurate else None), formula(widest)[1]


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
def _high(bits: np.uint64) -> np.uint32:
    return np.uint32(bits >> np.uint64(32))


@device_function
def _with_high(bits: np.uint64, high: Any) -> float:
    joined = np.uint64(high) << np.uint64(32) | bits & np.uint64(0xFFFFFFFF)
    return np.uint64(joined).view(np.float64)


@device_function
def _exp(x: float, table: Any, copy: int, clamped: bool) -> float:
    """Return e^x for x <= 0. Unless `clamped`, x must be above `_UNDERFLOW`.

    With x = (n / 256) log 2 + r and n whole, the table gives the power of two and a polynomial e^r.
    """
    if clamped:
        bits = np.float64(x).view(np.uint64)
        x = _with_high(bits, min(_high(bits), np.uint32(_FLOOR)))
    rounded = cuda.fma(x, 1 / _STEP, _ROUNDER)  # now the low bits of this sum are n
    r = cuda.fma(rounded - _ROUNDER, -_STEP, x)
    n = np.float64(rounded).view(np.uint64)
    entry = table[np.uint32((n & np.uint64(_STEPS - 1)) * np.uint64(_COPIES) | np.uint64(copy))]
    power = _with_high(entry, np.uint32(_high(entry) + np.uint32(n << np.uint64(12))))
    return power * cuda.fma(cuda.fma(cuda.fma(1 / 6, r, 0.5 + _STEP**2 / 116), r, 1.0), r, 1.0)


@device_function
def _product(point: Any, others: Any, j: int, d: int) -> float:
    """Return the squared distance between two rows of `_lift`."""
    squared = point[d] + others[j, d]
    for k in range(d):
        squared = cuda.fma(point[k], others[j, k], squared)
    return abs(squared)


@device_function
def _load_tile(
    tile: Any,
    count: int,
    width: int,
    span: int,
    centres: OnDevice,
    weights: OnDevice,
    start: int,
    column: int,
    thread: int,
) -> None:
    for place in range(thread, count * span, THREADS):
        j, k = place // span, place % span
        if k < width:
            tile[j, k] = centres[start + j, k]
        else:
            tile[j, k] = weights[start + j, min(column + k - width, weights.shape[1] - 1)]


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
def _sum_rows(
    formula: Loop, d: int, rows: int, columns: int, lifted: bool, shifted: bool, clamped: bool
) -> Loop:
    width = d + lifted
    span = width + columns
    depth = min(_LEAST_SLICE // 2, _TILE_NUMBERS // span)

    def loop(
        points: OnDevice,
        centres: OnDevice,
        weights: OnDevice,
        shifts: OnDevice,
        powers: OnDevice,
        parts: OnDevice,
    ) -> None:
        table = cuda.shared.array(_TABLE_SIZE, np.uint64)
        tile = cuda.shared.array((depth, span), np.float64)  # centres, with their weights
        for j in range(cuda.threadIdx.x, _TABLE_SIZE, THREADS):
            table[j] = powers[j // _COPIES]
        first, part, column = cuda.grid(1) * rows, cuda.blockIdx.y, cuda.blockIdx.z * columns
        n, (m, c), copy = len(points), weights.shape, cuda.threadIdx.x % _COPIES
        held = cuda.local.array((rows, width), np.float64)
        shift = cuda.local.array(rows, np.float64)
        sums = cuda.local.array((rows, columns), np.float64)
        for i in range(rows):
            shift[i] = shifts[min(first + i, n - 1)] if shifted else 0.0
            for k in range(width):
                held[i, k] = points[min(first + i, n - 1), k]
            for k in range(columns):
                sums[i, k] = 0.0
        stop = m * (part + 1) // cuda.gridDim.y
        for start in range(m * part // cuda.gridDim.y, stop, depth):
            count = min(depth, stop - start)
            cuda.syncthreads()
            _load_tile(tile, count, width, span, centres, weights, start, column, cuda.threadIdx.x)
            cuda.syncthreads()
            for j in range(np.uint32(count if first < n else 0)):
                for i in range(rows):
                    factor, exponent = formula(
                        _product(held[i], tile, j, d) if lifted else distance(held[i], tile, j, d)
                    )
                    value = factor * _exp(exponent - shift[i], table, copy, clamped)
                    for k in range(columns):
                        sums[i, k] = cuda.fma(value, tile[j, width + k], sums[i, k])
        for i in range(rows):
            for k in range(columns):
                if first + i < n and column + k < c:
                    parts[(part * n + first + i) * c + column + k] = sums[i, k]

    return loop
