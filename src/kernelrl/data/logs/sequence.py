"""Put rows in the order in which they happened, and find which follow on from each other."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from kernelrl.checks import Array
from kernelrl.data.logs.cells import factorise
from kernelrl.data.logs.clocks import EVEN, GAP, pace, times_of
from kernelrl.data.logs.layout import Layout
from kernelrl.data.logs.options import option
from kernelrl.data.logs.rows import Field, Rows

__all__ = ["Chain", "ahead", "arrange", "behind", "count_along", "first_rows"]

_MAX_STREAMS = 256


@dataclass
class Chain:
    """Rows in order. Each mask says at i how row i + 1 stands to row i, and ends in False.

    `run`: the same id and recording. `linked`: also no gap, so it holds the next reading.
    """

    rows: Rows
    run: Array
    linked: Array
    gaps: int = 0
    sorted: bool = False  # By a clock, so the order is no longer the log's.
    shuffled: bool = False  # The rows hold their next states, and mostly do not follow on.
    notes: list[str] = field(default_factory=list)


def ahead(values: Array, fill: object = False) -> Array:
    """Return each row's value in the row after it."""
    return np.concatenate([values[1:], np.array([fill], dtype=values.dtype)])


def behind(values: Array, fill: object = False) -> Array:
    """Return each row's value in the row before it."""
    return np.concatenate([np.array([fill], dtype=values.dtype), values[:-1]])


def first_rows(linked: Array) -> Array:
    """Return for each row the first row of its unbroken stretch."""
    return np.maximum.accumulate(np.where(behind(linked), 0, np.arange(len(linked))))


def count_along(marked: Array, linked: Array) -> Array:
    """Count the marked rows before each row, within its unbroken stretch."""
    before = np.cumsum(marked) - marked
    return before - before[first_rows(linked)]


def arrange(rows: Rows, layout: Layout) -> Chain:
    """Group the rows by id, sort them by time if they need it, and link them."""
    group = _groups(rows, layout)
    if (np.diff(group) < 0).any():
        order = np.argsort(group, kind="stable")
        rows, group = rows.take(order), group[order]
    same = ahead(group, -1) == group
    chain = Chain(rows, same.copy(), same.copy())
    timed = [_follow_clock(chain, layout, role) for role in ("step", "time") if layout.marks[role]]
    rows = chain.rows
    seam = ahead(rows.table, 0) != rows.table
    if layout.next_state:
        continued, state = _continued(rows, layout, 1), layout.state.values()
        seam &= ~continued
        shuffled = bool(2 * (continued & chain.run).sum() < chain.run.sum())
        chain.shuffled = layout.settle("shuffled", shuffled)
        if not layout.marks["episode"] and not chain.shuffled:
            chain.run &= continued | rows.holed(layout.next_state) | ahead(rows.holed(state))
        chain.linked &= continued
    elif any(timed):
        seam &= ~chain.linked
    elif layout.marks["episode"]:
        # Shards cut one episode in two; separate recordings start their ids afresh.
        ends = np.zeros(len(rows.tables), dtype=np.int64)
        np.maximum.at(ends, rows.table, rows.record)
        cut = (rows.record == ends[rows.table]) & (ahead(rows.record, 1) == 0)
        seam &= ~(cut & ~np.isin(group, group[_has_first_id(rows, layout)][:1]))
    chain.run &= ~seam
    chain.linked &= chain.run
    if not layout.next_state:
        _hold_slow_columns(chain, layout)
    return chain


def _hold_slow_columns(chain: Chain, layout: Layout) -> None:
    """Let each reading of a column that is logged only every few rows stand until the next."""
    columns = layout.state | layout.signals | layout.action
    if "slow" not in layout.findings:
        # A blank action in every second row may close an episode of one step.
        paces = {n: _slow_pace(chain, f, 2 + (n in layout.action)) for n, f in columns.items()}
        layout.findings["slow"] = {name: found for name, found in paces.items() if found}
    for name, (_, longest) in layout.findings["slow"].items():
        rows, column, index = chain.rows, columns[name], np.arange(len(chain.rows))
        latest = first_rows(chain.linked & ahead(rows.missing([column]) & ~rows.short))
        held = rows[column][np.where(index - latest < longest, latest, index)]
        chain.rows = replace(rows, values={**rows.values, column: held})


def _slow_pace(chain: Chain, column: Field, least: int) -> tuple[int, int] | None:
    """Return the usual rows between readings and the longest hold, if nearly all are `least`."""
    if not (blank := chain.rows.missing([column])).any():
        return None
    at = np.flatnonzero(~blank)
    pauses = np.diff(at)[np.diff(first_rows(chain.linked)[at]) == 0]
    if len(pauses) < 3 or (pauses >= least).mean() < 0.9:
        return None
    usual, even = pace(pauses)
    return int(usual), int(GAP * (usual if even.mean() >= EVEN else pauses.max()))


def _has_first_id(rows: Rows, layout: Layout) -> Array:
    fields = layout.marks["stream"] + layout.marks["episode"]
    first = layout.settle("first id", {mark: rows[mark][0] for mark in fields})
    return np.logical_and.reduce([rows[mark] == label for mark, label in first.items()])


def _groups(rows: Rows, layout: Layout) -> Array:
    """Number the rows' ids in order of appearance."""
    fields = layout.marks["stream"] + layout.marks["episode"]
    if not fields:
        return np.arange(len(rows)) % layout.settle("turns", _turns(rows, layout))
    group = np.zeros(len(rows), dtype=np.int64)
    acting = ~rows.missing(layout.action.values())
    rows.require(fields, acting, "Every row with an action needs its id.")
    for mark in fields:
        codes, labels = factorise(rows[mark])
        if "" in labels:  # A closing row may hold nothing but the state.
            codes = codes[first_rows(ahead(codes == labels.index("")))]
        group = codes if mark is fields[0] else factorise(group * len(labels) + codes)[0]
    return group


def _continued(rows: Rows, layout: Layout, stride: int) -> Array:
    """Mark the rows whose next state is the state `stride` rows on, to single precision."""
    result = np.arange(len(rows)) < len(rows) - stride
    for now, later in zip(layout.state.values(), layout.next_state, strict=True):
        found, wanted = rows[now][stride:], rows[later][:-stride]
        with np.errstate(invalid="ignore"):
            result[:-stride] &= np.abs(found - wanted) <= 2e-7 * np.abs(wanted)
    return result


def _turns(rows: Rows, layout: Layout) -> int:
    """Return how many environments take turns in a log that has next states but no ids."""
    head = rows.take(np.arange(min(len(rows), 4 * _MAX_STREAMS)))
    for stride in range(1, min(_MAX_STREAMS, len(head) // 2) + 1) if layout.next_state else ():
        if 2 * _continued(head, layout, stride).sum() > len(head) - stride:
            return stride
    return 1


def _follow_clock(chain: Chain, layout: Layout, role: str) -> bool:
    """Break the chain where a clock restarts or pauses. Return whether the clock was used.

    A column that was only recognised by name must prove to be a clock, by ticking evenly.
    """
    clock, rows = layout.marks[role], chain.rows
    name = ",".join(field.column for field in clock)
    limit = layout.options.get("max_gap") if role == "time" or not layout.marks["time"] else None
    stated = role in layout.given or limit is not None
    if stated:
        rows.require(clock, ~rows.missing(layout.action.values()))
    times = times_of(rows, clock)
    order = None if chain.sorted else _by_time(times, chain, layout, role)
    times = times if order is None else times[order]
    steps = np.where(chain.run, ahead(times, np.nan) - times, np.nan)
    usual, regular = pace(steps)
    even = np.count_nonzero(regular)
    restarts = np.count_nonzero((steps < 0) & (ahead(times, np.nan) == np.fmin.reduce(times)))
    ticks = even and even + restarts >= EVEN * np.isfinite(steps).sum()
    usual, ticks, fine = layout.settle(role, (usual, ticks, even > np.count_nonzero(steps == 0)))
    if not stated and not ticks:
        if not layout.next_state:
            chain.notes.append(
                f"{name!r} does not tick evenly, so it was not used to find gaps; "
                f"{option(role)} uses it all the same."
            )
        layout.options.pop(role, None)
        return False
    if order is not None:
        chain.rows, chain.sorted = rows.take(order), True
        chain.notes.append(f"The rows were sorted by {name!r}.")
    if (unknown := np.isnan(times) & ~chain.rows.missing(layout.action.values())).any():
        chain.notes.append(
            f"{name!r} is missing or unreadable in {unknown.sum():,} row(s), first at "
            f"{Path(chain.rows.place(unknown.argmax())).name}; a gap there would not be seen."
        )
    if role == "time" and ticks and fine:
        layout.findings["time step"] = float(usual)
    chain.run &= ~(steps < 0)
    gaps = steps > (GAP * usual if limit is None else limit)
    if role == "step" or fine:  # Else the clock is just coarse.
        gaps |= (steps == 0) & (limit is None)
    if not layout.next_state:
        chain.gaps += int(chain.rows.owned(gaps & chain.linked).sum())
        chain.linked &= ~gaps
    chain.linked &= chain.run
    return True


def _by_time(times: Array, chain: Chain, layout: Layout, role: str) -> Array | None:
    """Return the order that sorts each id's rows, unless the clock only restarts."""
    within = chain.run & (ahead(chain.rows.table, 0) == chain.rows.table)
    steps = (ahead(times, np.nan) - times)[within]
    back = np.count_nonzero(steps < 0)
    rare = 4 * back <= len(steps)
    if not back or (rare and not layout.marks["episode"]):
        return None
    filled = times[first_rows(ahead(np.isnan(times)))]
    order = np.lexsort((filled, first_rows(within)))
    # Sorting would shuffle together two runs over the same times, as when summer time ends.
    crowded = pace(steps)[0] / 2 if rare else 0
    restarts = bool((within & (ahead(times[order], np.nan) - times[order] <= crowded)).any())
    return None if layout.settle(f"{role} restarts", restarts) or restarts else order
