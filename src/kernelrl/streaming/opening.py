"""`open_log`: read a log whole if it is short, and otherwise stream it."""

import sys
from collections.abc import Mapping
from functools import cache, partial
from itertools import accumulate
from pathlib import Path
from typing import Any, Unpack

from kernelrl.checks import as_count
from kernelrl.data.logs.options import LogOptions
from kernelrl.data.logs.reading import first_layout, open_tables, read_transitions
from kernelrl.data.logs.sources import expand
from kernelrl.data.logs.summary import describe
from kernelrl.data.transitions import Transitions
from kernelrl.errors import InputError
from kernelrl.streaming.log import Log
from kernelrl.streaming.shards import Shards
from kernelrl.streaming.streamed import Stream
from kernelrl.streaming.summaries import Progress, portion

__all__ = ["open_log"]

_WHOLE_CELLS = 2**24  # a log with no more is read whole


def open_log(
    source: Any,
    *,
    scheduler: Any = None,
    chunk_rows: int | None = None,
    like: Mapping[str, Any] | None = None,
    verbose: bool = True,
    progress: Progress | None = None,
    **options: Unpack[LogOptions],
) -> Log:
    """Check and count a log of any length. Files too long to hold are streamed.

    Args:
        source: `Transitions`, or anything that `read_transitions` takes.
        scheduler: a Dask scheduler's address, or a client, whose workers then read the files.
        chunk_rows: how many rows to read at a time. By default a log of up to about a million
            rows is read whole, and a longer one in chunks of up to 131,072.
        like, verbose, options: as for `read_transitions`.
    """
    chunk_rows = None if chunk_rows is None else as_count(chunk_rows, "chunk_rows")
    if isinstance(source, Log | Transitions):
        _refuse_reading(source, scheduler=scheduler, chunk_rows=chunk_rows, like=like, **options)
        return source if isinstance(source, Log) else Log.in_memory(source)
    items = expand(source)
    read = partial(read_transitions, items, like=like, **options)
    if not all(isinstance(item, Path) and item.is_file() for item in items):
        _refuse_reading(source, scheduler=scheduler)
        return Log.in_memory(read(verbose=verbose))
    first = next(open_tables(items, like, options))
    layout, given = first_layout(first, like, options)
    fields = layout.fields()
    room = chunk_rows or _WHOLE_CELLS // len(fields)
    lengths = (table.length(fields[0].column) for table in open_tables(items, like, options))
    if scheduler is None and all(total <= room for total in accumulate(lengths)):
        return Log.in_memory(read(verbose=verbose))
    paths = tuple(item if scheduler is None else item.absolute() for item in items)
    shards = Shards(paths, tuple(path.stat().st_size for path in paths), given, layout)
    stream = Stream(shards, chunk_rows, scheduler)
    survey, tally = stream.survey(portion(progress, 0, 1))
    head = stream.head(first, survey, tally, strict=options.get("forbid") is not None)
    if verbose:
        print(describe(head), file=sys.stderr)
    return Log(head, lambda: survey, cache(partial(read, verbose=False)), stream)


def _refuse_reading(source: Any, **options: Any) -> None:
    if given := [name for name, value in options.items() if value is not None]:
        raise InputError(
            f"{given[0]}= says how to read files, but a {type(source).__name__} was given. Pass "
            "the log's paths, or leave the option out."
        )
