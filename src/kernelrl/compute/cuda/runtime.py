"""Compile and launch GPU kernels, and move arrays to the GPU."""

import math
import threading
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import numba.cuda
import numpy as np

from kernelrl.checks import Array
from kernelrl.compute.caching import keyed
from kernelrl.compute.jit import Loop, variants
from kernelrl.compute.points import Points
from kernelrl.compute.threads import over_rows

__all__ = [
    "BUSY",
    "SIMULATED",
    "THREADS",
    "OnDevice",
    "add_slices",
    "cuda",
    "device_function",
    "distance",
    "full",
    "kernel",
    "kernels",
    "launch",
    "upload",
    "upload_points",
    "upload_rows",
]

cuda: Any = numba.cuda
OnDevice = Any
# numba-cuda 0.30 looks this alias up when it first compiles, and NumPy 2.5 has removed it.
vars(np).setdefault("row_stack", np.vstack)

SIMULATED = bool(numba.config.ENABLE_CUDASIM)  # type: ignore[attr-defined]
# The simulator runs a Python thread for each GPU thread. Its sizes are small enough for that, and
# for tiny inputs to span several blocks, slices and transfers.
#: Threads in a block.
THREADS = 4 if SIMULATED else 256
#: Threads that keep a large GPU evenly loaded. Jobs with fewer rows also split their inner loop.
BUSY = 16 if SIMULATED else 2**20
_STAGING_BYTES = 1024 if SIMULATED else 2**26

_staging_lock = threading.Lock()
_launch_lock = threading.Lock()  # numba-cuda fails if two threads load one kernel at once


def kernel(function: Loop) -> Any:
    """Compile a kernel when it is first launched, and cache it on disk."""
    try:
        loop = cuda.jit(cache=True)(function)
    except RuntimeError:  # Numba found no folder that it may write to.
        return cuda.jit(function)
    if not SIMULATED:
        loop._cache = keyed(type(loop._cache), loop)
    return loop


def device_function(function: Loop) -> Any:
    """Let kernels inline a function."""
    return function if SIMULATED else cuda.jit(device=True, forceinline=True)(function)


def kernels(build: Callable[..., Loop]) -> Callable[..., Any]:
    """Turn `build(*constants) -> function` into one kernel for each set of constants.

    With its sizes constant, a kernel's small arrays stay in registers.
    """
    return variants(build, kernel)


def launch(function: Any, shape: int | tuple[int, ...], *arguments: Any) -> None:
    """Start a thread for each index in `shape`, and a few more along its first axis."""
    first, *others = (shape,) if isinstance(shape, int) else shape
    with _launch_lock, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*Grid size")  # small jobs cannot fill a GPU
        # Kernels have a stream of their own, so that staged uploads run beside them.
        function[(-(-first // THREADS), *others), THREADS, _stream(_device())](*arguments)


def full(shape: tuple[int, ...], value: float, dtype: Any = np.float64) -> OnDevice:
    """Return a device array of one value."""
    flat = cuda.device_array(math.prod(shape), dtype)
    launch(_fill, flat.size, flat, dtype(value))
    return flat.reshape(shape)


def add_slices(parts: OnDevice, shape: tuple[int, ...]) -> OnDevice:
    """Return the sum of the arrays of this shape that lie end to end, always in the same order."""
    out = cuda.device_array(math.prod(shape))
    launch(_add_slices, out.size, parts, out)
    return out.reshape(shape)


def upload(array: Array) -> OnDevice:
    """Return a copy on the device. It travels flat: numba-cuda walks a single column in Python."""
    return cuda.to_device(array.ravel()).reshape(array.shape)


def upload_points(points: Points) -> OnDevice:
    """Return `points.array()` on the device."""
    return _upload(points.shape, np.float64, points.fill)


def upload_rows(values: Array, rows: Array) -> OnDevice:
    """Return values[rows] on the device, for flat values."""

    def fill(first: int, out: Array) -> None:
        def take(start: int, stop: int) -> None:
            values.take(rows[first + start : first + stop], out=out[start:stop], mode="clip")

        over_rows(take, len(out), 0.2)

    return _upload(rows.shape, values.dtype, fill)


@device_function
def distance(point: Any, others: OnDevice, j: int, d: int) -> float:
    """Return the squared distance to others[j], rounded step for step as on the CPU."""
    squared = 0.0
    for k in range(d):
        gap = others[j, k] - point[k]
        squared += gap * gap
    return squared


def _upload(shape: tuple[int, ...], dtype: Any, fill: Callable[[int, Array], None]) -> OnDevice:
    """Let all cores fill one page-locked buffer while the other is on its way."""
    out, width = cuda.device_array(math.prod(shape), dtype), math.prod(shape[1:])
    step = _STAGING_BYTES // (width * np.dtype(dtype).itemsize)
    with _staging_lock:
        stages = _stages(_device())
        for turn, first in enumerate(range(0, shape[0], step)):
            (raw, stream), count = stages[turn % 2], min(step, shape[0] - first)
            staged = raw.view(dtype)[: count * width]
            stream.synchronize()
            fill(first, staged.reshape(count, *shape[1:]))
            out[first * width : (first + count) * width].copy_to_device(staged, stream)
        for _, stream in stages:
            stream.synchronize()
    return out.reshape(shape)


def _device() -> int:
    return 0 if SIMULATED else int(cuda.get_current_device().id)


@cache
def _stream(device: int) -> Any:
    return cuda.stream()


@cache
def _stages(device: int) -> list[tuple[Array, Any]]:
    return [(cuda.pinned_array(_STAGING_BYTES, np.uint8), cuda.stream()) for _ in range(2)]


@kernel
def _fill(out: OnDevice, value: float) -> None:
    i = cuda.grid(1)
    if i < len(out):
        out[i] = value


@kernel
def _add_slices(parts: OnDevice, out: OnDevice) -> None:
    i = cuda.grid(1)
    if i < len(out):
        total = 0.0
        for j in range(i, len(parts), len(out)):
            total += parts[j]
        out[i] = total
