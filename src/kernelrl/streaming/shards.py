"""The files of one log, read as blocks of rows."""

from collections.abc import Callable, Generator
from dataclasses import dataclass, replace
from pathlib import Path

import duckdb
import numpy as np

from kernelrl.compute.threads import thread_count
from kernelrl.data.logs.layout import Layout
from kernelrl.data.logs.options import Options
from kernelrl.data.logs.reading import decimal_mark, sources_of
from kernelrl.data.logs.rows import Rows, refusing_totals
from kernelrl.data.logs.sources import open_table
from kernelrl.data.logs.sql import connect
from kernelrl.data.logs.tables import Table
from kernelrl.errors import InputError

__all__ = ["Shards"]

_STRIDE = 2**40  # between the row numbers of successive shards
_TASKS, _MOST_TASK_BYTES = 32, 2**27


@dataclass(frozen=True, eq=False)
class Shards:
    """Paths and how to read them. It holds no open file, so it can be sent to a worker."""

    paths: tuple[Path, ...]
    sizes: tuple[int, ...]
    given: Options
    layout: Layout

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Table:
        """Open a shard again, so that a message can quote it."""
        return self._open(index, connect())

    def sources(self) -> list[Options]:
        """Return the entry of `Transitions.reading` by which a row is found."""
        return sources_of(self.paths, ["row"] * len(self), range(0, len(self) * _STRIDE, _STRIDE))

    def tasks(self) -> list[range]:
        """Group the shards into runs that are worth a task each."""
        least = max(1, min(sum(self.sizes) // _TASKS, _MOST_TASK_BYTES))
        places = (np.cumsum(self.sizes) - self.sizes) // least
        firsts = np.unique(places, return_index=True)[1].tolist()
        return list(map(range, firsts, [*firsts[1:], len(self)]))

    def blocks(
        self, indices: range, size: int, on_bytes: Callable[[float], None] = lambda _: None
    ) -> Generator[Rows, None, None]:
        """Yield these shards' rows in order, and say how many bytes have been read."""
        fields, done = self.layout.fields(), 0
        with connect(threads=thread_count()) as database:
            for index in indices:
                if not (table := self._open(index, database)).is_empty():
                    blocks = table.blocks(
                        fields, decimal_mark(table, self.layout, self.given), size
                    )
                    length = max(1, self.layout.length(table))
                    for rows in refusing_totals(blocks, self.layout.state.values()):
                        yield self._placed(rows, index)
                        on_bytes(done + self.sizes[index] * min(1, int(rows.record[-1]) / length))
                done += self.sizes[index]

    def _open(self, index: int, database: duckdb.DuckDBPyConnection) -> Table:
        if not self.paths[index].is_file():
            raise InputError(
                f"{self.paths[index]} is not there. A log must stay in place during a fit, and "
                "every Dask worker must see it under the same path."
            )
        return open_table(self.paths[index], self.given, database)

    def _placed(self, rows: Rows, index: int) -> Rows:
        table = np.full(len(rows), index, np.int32)
        return replace(rows, row=rows.record + index * _STRIDE, table=table, tables=self)  # type: ignore[arg-type]
