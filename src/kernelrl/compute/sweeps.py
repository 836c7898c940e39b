"""Sparse Bellman sweeps: expected values under chosen rows of a transition matrix."""

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.compute.jit import vectorised
from kernelrl.compute.threads import over_rows

__all__ = ["SparseRows"]


class SparseRows:
    """A matrix in compressed-row form: row i is `weights[starts[i]:starts[i + 1]]` at `columns`."""

    def __init__(self, starts: Array, columns: Array, weights: Floats) -> None:
        # Unsigned indices need no test for a negative sign, which would stop vectorisation.
        self.starts = np.ascontiguousarray(starts, np.uint64)
        self.columns = np.ascontiguousarray(columns, np.uint32).ravel()
        self.weights = np.ascontiguousarray(weights, np.float64).ravel()

    @classmethod
    def regular(cls, columns: Array, weights: Floats) -> "SparseRows":
        """Build from arrays (..., k) with k entries in every row."""
        return cls(np.arange(0, columns.size + 1, columns.shape[-1]), columns, weights)

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, rows: Array) -> "SparseRows":
        """Return a compact copy of these rows."""
        starts = np.zeros(len(rows) + 1, np.uint64)
        np.cumsum(self.starts[rows + 1] - self.starts[rows], out=starts[1:])
        size = int(starts[-1])
        copy = SparseRows(starts, np.empty(size, np.uint32), np.empty(size))
        arguments = self._arrays(), rows, copy._arrays()
        over_rows(_copy_rows, len(rows), size / len(rows), *arguments)
        return copy

    def __matmul__(self, values: Floats) -> Floats:
        out = np.empty(len(self))
        cost = 1.0 + 0.4 * len(self.weights) / len(self)
        over_rows(_multiply_rows, len(self), cost, self._arrays(), values, out)
        return out

    def compressed(self) -> tuple[Floats, Array, Array]:
        """Return (weights, columns, row starts) in types that SciPy takes without a copy."""
        kind = np.int32 if len(self.weights) < 2**31 else np.int64
        return self.weights, self.columns.view(np.int32), self.starts.astype(kind)

    def _arrays(self) -> tuple[Array, Array, Floats]:
        return self.starts, self.columns, self.weights


@vectorised
def _multiply_rows(
    start: int, stop: int, matrix: tuple[Array, ...], values: Floats, out: Floats
) -> None:
    starts, columns, weights = matrix
    for i in range(start, stop):
        expected = 0.0
        for j in range(starts[i], starts[i + 1]):
            expected += weights[j] * values[columns[j]]
        out[i] = expected


@vectorised
def _copy_rows(
    start: int, stop: int, source: tuple[Array, ...], rows: Array, target: tuple[Array, ...]
) -> None:
    for i in range(start, stop):
        taken, put = source[0][rows[i]], target[0][i]
        for j in range(target[0][i + 1] - put):
            target[1][put + j], target[2][put + j] = source[1][taken + j], source[2][taken + j]
