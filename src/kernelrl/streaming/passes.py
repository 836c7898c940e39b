"""One pass over a log's shards, on this machine's threads or on a Dask cluster's workers."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np

from kernelrl.compute.threads import serial_blas
from kernelrl.data.logs.rows import Rows
from kernelrl.streaming.cluster import on_cluster
from kernelrl.streaming.shards import Shards
from kernelrl.streaming.summaries import Progress, Summarise, merge, on_threads
from kernelrl.streaming.windows import Slider, read_window

__all__ = ["Pass"]


@dataclass(frozen=True, eq=False)
class Pass:
    """Gives the merged results of `read_window`, with windows that own about `size` rows."""

    shards: Shards
    size: int
    halo: int
    summarise: Summarise

    def run(self, scheduler: Any, progress: Progress) -> Any:
        if scheduler is not None:
            return reduce(merge, self._stitched(scheduler, progress), None)
        total, slider = sum(self.shards.sizes), Slider(self.size, self.halo)
        blocks = self._blocks(range(len(self.shards)), lambda done: progress(done / total))
        return reduce(merge, on_threads(self._read, _slide(slider, blocks, last=True)), None)

    def interior(self, indices: range) -> tuple[Rows | None, Any, list[Rows]]:
        """Read some shards without their neighbours, as a worker does.

        Return the first rows, the result for all that lie a halo or more from both ends, and the
        last rows. If no row lies so far in, all of them are returned as the last.
        """
        slider, first, result = Slider(self.size, self.halo, lead=self.halo), None, None
        with serial_blas():
            for window in _slide(slider, self._blocks(indices), last=False):
                if first is None:
                    first = window.take(np.arange(2 * self.halo))
                result = merge(result, self._read(window))
        return first, result, slider.held

    def _stitched(self, scheduler: Any, progress: Progress) -> Iterator[Any]:
        """Yield the workers' results in the log's order, and between them those of the seams."""
        tasks, seam = self.shards.tasks(), Slider(self.size, self.halo)
        names = [str(self.shards.paths[task.start]) for task in tasks]
        results = on_cluster(scheduler, partial(Pass.interior, self), tasks, names)
        for done, (first, result, last) in enumerate(results, 1):
            if first is not None:
                yield from map(self._read, _slide(seam, [first], last=False))
                yield result
                seam = Slider(self.size, self.halo, lead=self.halo)
            for rows in last:
                yield from map(self._read, seam.push(rows))
            progress(done / len(tasks))
        yield from map(self._read, seam.flush(last=True))

    def _blocks(self, indices: range, *on_bytes: Callable[[float], None]) -> Iterator[Rows]:
        return self.shards.blocks(indices, max(1, self.size // 4), *on_bytes)

    def _read(self, window: Rows) -> Any:
        return read_window(window, self.shards.layout, self.halo, self.summarise)


def _slide(slider: Slider, blocks: Iterable[Rows], last: bool) -> Iterator[Rows]:
    for rows in blocks:
        yield from slider.push(rows)
    yield from slider.flush(last)
