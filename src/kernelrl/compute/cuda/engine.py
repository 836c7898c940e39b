"""The GPU's version of `compute.engine.Engine`."""

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.compute.cuda import flows, neighbors, sums
from kernelrl.compute.cuda.runtime import SIMULATED, cuda, upload, upload_points
from kernelrl.compute.cuda.sweeps import DeviceRows
from kernelrl.compute.points import Points

__all__ = ["Cuda"]

_SHARE_OF_MEMORY = 8
_FEW_QUERIES = 8 if SIMULATED else 20_000  # scanning for these takes less than building an index


class Cuda:
    workers = 1
    # Freeing memory waits for all kernels, so the longer jobs put it off until they end.
    kernel_sums = staticmethod(cuda.defer_cleanup()(sums.kernel_sums))
    dense_flows = staticmethod(cuda.defer_cleanup()(flows.dense_flows))
    additive_flows = staticmethod(cuda.defer_cleanup()(flows.additive_flows))
    matrix = staticmethod(DeviceRows.of)

    @property
    def chunk_bytes(self) -> int:
        return int(min(cuda.current_context().get_memory_info().total, 2**36)) // _SHARE_OF_MEMORY

    def nearest(self, points: Points, queries: Floats, k: int) -> tuple[Floats, Array]:
        if len(queries) <= _FEW_QUERIES:
            squared, indices = neighbors.scan(upload_points(points), upload(queries), k)
        else:
            squared, indices, _ = neighbors.search(points.array(), upload(queries), k)
        return squared.copy_to_host(), indices.copy_to_host().astype(np.int64)
