"""`open_log`: read a log whole if it is short, and otherwise stream it."""

import sys
from collections.abc import Iterable, Mapping
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any, Unpack

from kernelrl.checks import as_count
from kernelrl.data.logs.historian import Tags
from kernelrl.data.logs.layout import Layout
from kernelrl.data.logs.options import LogOptions
from kernelrl.data.logs.reading import first_layout, open_tables, read_tables, read_transitions
from kernelrl.data.logs.sources import expand
from kernelrl.data.logs.summary import describe
from kernelrl.data.logs.tables import Table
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
    if not all(isinstance(item, Path) and item.is_file() for item in items):
        _refuse_reading(source, scheduler=scheduler)
        return Log.in_memory(read_transitions(items, like=like, verbose=verbose, **options))
    others = open_tables(items, like, options)
    first = next(others)
    if isinstance(first, Tags):  # They are joined in memory.
        return Log.in_memory(read_tables([first], like, options, verbose))
    layout, given = first_layout(first, like, options)
    if scheduler is None and (tables := _if_short(chain([first], others), layout, chunk_rows)):
        return Log.in_memory(read_tables(tables, like, options, verbose))
    paths = tuple(item if scheduler is None else item.absolute() for item in items)
    shards = Shards(paths, tuple(path.stat().st_size for path in paths), given, layout)
    stream = Stream(shards, first, chunk_rows, scheduler)
    survey = stream.survey(portion(progress, 0, 1), new_rules=options.get("forbid") is not None)
    if verbose:
        print(describe(stream.head), file=sys.stderr)
    load = cache(partial(read_transitions, paths, like=like, verbose=False, **options))
    return Log(stream.head, lambda: survey, load, stream)


def _if_short(tables: Iterable[Table], layout: Layout, chunk_rows: int | None) -> list[Table]:
    """Return the tables, or none as soon as they prove too long to be read whole."""
    kept, rows = [], 0
    room = chunk_rows or _WHOLE_CELLS // layout.width
    for table in tables:
        kept.append(table)
        if (rows := rows + layout.length(table)) > room:
            return []
    return kept


def _refuse_reading(source: Any, **options: Any) -> None:
    if given := [name for name, value in options.items() if value is not None]:
        raise InputError(
            f"{given[0]}= says how to read files, but a {type(source).__name__} was given. Pass "
            "the log's paths, or leave the option out."
        )
