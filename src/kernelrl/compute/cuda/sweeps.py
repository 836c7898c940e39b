"""Bellman sweeps on the GPU. The matrix stays there, and only value vectors travel."""

from dataclasses import dataclass, replace

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.compute.cuda.runtime import THREADS, OnDevice, cuda, kernel, launch
from kernelrl.compute.sweeps import SparseRows

__all__ = ["DeviceRows"]

_TEAM = min(16, THREADS // 2)  # threads that share a row


@dataclass(frozen=True, eq=False)
class DeviceRows:
    """Chosen rows of a compressed-row matrix. With no `columns`, every row is full."""

    starts: OnDevice
    columns: OnDevice
    weights: OnDevice
    chosen: OnDevice

    @classmethod
    def of(cls, matrix: SparseRows | Floats) -> "DeviceRows":
        if isinstance(matrix, SparseRows):
            arrays = matrix.starts.view(np.int64), matrix.columns, matrix.weights
        else:
            starts = np.arange(0, matrix.size + 1, matrix.shape[1])
            arrays = starts, np.empty(0, np.uint32), matrix.ravel()
        return cls(*(cuda.to_device(array) for array in (*arrays, np.arange(len(matrix)))))

    def __getitem__(self, rows: Array) -> "DeviceRows":
        return replace(self, chosen=cuda.to_device(self.chosen.copy_to_host()[rows]))

    def __matmul__(self, values: Floats) -> Floats:
        out = cuda.device_array(len(self.chosen))
        matrix = self.starts, self.columns, self.weights, self.chosen
        launch(_multiply_rows, len(out) * _TEAM, *matrix, cuda.to_device(values), out)
        return out.copy_to_host()


@kernel
def _multiply_rows(
    starts: OnDevice,
    columns: OnDevice,
    weights: OnDevice,
    chosen: OnDevice,
    values: OnDevice,
    out: OnDevice,
) -> None:
    partial = cuda.shared.array(THREADS, np.float64)
    (i, member), expected = divmod(cuda.grid(1), _TEAM), 0.0
    if i < len(out):
        first = starts[chosen[i]]
        for j in range(member, starts[chosen[i] + 1] - first, _TEAM):
            column = np.int64(columns[first + j]) if len(columns) else j
            expected += weights[first + j] * values[column]
    partial[cuda.threadIdx.x] = expected
    cuda.syncthreads()
    if i < len(out) and member == 0:
        for other in range(1, _TEAM):
            expected += partial[cuda.threadIdx.x + other]
        out[i] = expected
