"""Cut a stream of rows into overlapping windows, each of which can be read on its own.

Every row is owned by one window, which also sees the `halo` rows on either side of it. So long as
no transition depends on a row further away than that, the windows give exactly the transitions of
the whole log. Each window checks that it is so.
"""

import re
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from kernelrl.checks import Array
from kernelrl.data.logs.endings import Endings, find_endings
from kernelrl.data.logs.layout import Layout
from kernelrl.data.logs.rows import Rows
from kernelrl.data.logs.sequence import Chain, ahead, arrange, first_rows
from kernelrl.data.logs.steps import pair
from kernelrl.streaming.summaries import Summarise

__all__ = ["HaloTooNarrow", "OutOfPhase", "Reach", "Slider", "Tally", "in_phase", "read_window"]

_STEPS_SEEN = 4  # besides the lags: closing rows, rewards a row late, the steps before an ending
_MOST_NOTES = 8


class HaloTooNarrow(Exception):
    """Its arguments are how many rows apart two that belong together are, and where."""


class OutOfPhase(Exception):
    """Episodes that only `time_limit` ends do not all start at its multiples."""


def in_phase(chain: Chain, ends: Endings, layout: Layout) -> bool:
    """Tell whether a row's place in its file shows when its episode will time out."""
    if ends.counted is None:
        return True
    return not ((ends.counted - 1 - chain.rows.record) % layout.options["time_limit"]).any()


class Slider:
    """Takes rows in order, and gives windows that own about `size` rows each.

    The first `lead` rows are only context. `held` is what has not been passed by yet.
    """

    def __init__(self, size: int, halo: int, lead: int = 0) -> None:
        self.size, self.halo, self.lead = size, halo, lead
        self.held: list[Rows] = []

    def push(self, rows: Rows) -> Iterator[Rows]:
        self.held.append(rows)
        if sum(map(len, self.held)) >= self.lead + self.size + self.halo:
            yield from self.flush()

    def flush(self, last: bool = False) -> Iterator[Rows]:
        """Give out all the rows that have their halo, which at the log's end is every one."""
        stop = sum(map(len, self.held)) - (0 if last else self.halo)
        if stop > self.lead:
            rows = Rows.concatenate(self.held)
            span = int(rows.row[self.lead]), int(rows.row[stop - 1]) + 1
            self.lead = min(stop, self.halo)
            self.held = [rows.take(np.arange(stop - self.lead, len(rows)))]
            yield replace(rows, span=span)


class Reach(NamedTuple):
    """Distances in rows: what transitions depend on, and what it would take to hold an episode."""

    needed: int
    episodes: int

    @classmethod
    def of(cls, rows: Rows, chain: Chain, ends: Endings, layout: Layout) -> "Reach":
        reordered = chain.rows.row is not rows.row
        at = np.searchsorted(rows.row, chain.rows.row) if reordered else np.arange(len(rows))

        def furthest(others: Array, marked: Array) -> int:
            return int(np.abs(at - others).max(initial=0, where=marked))

        steps = _STEPS_SEEN + max((lag for _, lag in layout.lags.values()), default=0)
        steps += max((hold for _, hold in layout.findings.get("slow", {}).values()), default=0)
        needed = [steps * furthest(ahead(at, 0), ends.linked) if _uses_neighbours(layout) else 0]
        if ends.left_out.any():
            needed.append(furthest(at[first_rows(ahead(ends.left_out))], ends.left_out))
        starts = at[first_rows(chain.run if layout.marks["episode"] else ends.episode)]
        if ends.lengths is not None and layout.options.get("time_limit") != 0:
            needed.append(furthest(starts, (ends.terminated | ends.truncated) & ~ends.left_out))
        if ends.counted is not None and not layout.findings["in phase"]:
            counting = ends.episode | (ahead(ends.counted, 0) > 1)
            needed.append(furthest(at[first_rows(counting)], ~ends.left_out))
        return cls(max(needed), furthest(starts, ~ends.left_out))


def _uses_neighbours(layout: Layout) -> bool:
    later = {field for formula in layout.formulas.values() for field in formula.later.values()}
    beyond = later - set(layout.state.values()) or layout.options.get("reward_shift")
    earlier = any(formula.earlier for formula in layout.formulas.values())
    return bool(not layout.next_state or layout.lags or layout.signals or beyond or earlier)


@dataclass(frozen=True)
class Tally:
    """A summary of how rows were read. `done_there` episodes were done at the `longest` length."""

    transitions: int
    unused: dict[str, int]
    gaps: int
    longest: int
    done_there: int
    notes: list[str]

    def merge(self, other: "Tally") -> "Tally":
        longest = max(self.longest, other.longest)
        # Windows say the same things with other counts and places, so one of each kind is kept.
        kinds = {re.split(r"\d", note)[0]: note for note in reversed(self.notes + other.notes)}
        return Tally(
            self.transitions + other.transitions,
            {cause: count + other.unused[cause] for cause, count in self.unused.items()},
            self.gaps + other.gaps,
            longest,
            sum(tally.done_there for tally in (self, other) if tally.longest == longest),
            list(kinds.values())[::-1][:_MOST_NOTES],
        )


def read_window(rows: Rows, layout: Layout, halo: int, summarise: Summarise) -> tuple[Tally, Any]:
    """Return the tally of the rows that a window owns, and the summary of their transitions."""
    assert rows.span is not None
    layout = replace(layout, options=dict(layout.options), findings=deepcopy(layout.findings))
    chain = arrange(rows, layout)
    ends = find_endings(chain, layout)
    if layout.findings["in phase"] and not in_phase(chain, ends, layout):
        raise OutOfPhase
    if (needed := Reach.of(rows, chain, ends, layout).needed) >= halo:
        raise HaloTooNarrow(needed, rows.place(len(rows) // 2))
    data, account = pair(chain, ends, layout)
    numbers = np.zeros(0) if data is None else data.rows
    own = np.flatnonzero((rows.span[0] <= numbers) & (numbers < rows.span[1]))
    tally = Tally(len(own), account.unused, account.gaps, *_longest(chain, ends), account.notes)
    return tally, summarise(data, own) if data is not None and len(own) else None


def _longest(chain: Chain, ends: Endings) -> tuple[int, int]:
    if ends.lengths is None:
        return 0, 0
    lengths = ends.lengths * chain.rows.owned(ends.lengths > 0)
    done = (ends.terminated | ends.truncated) & (lengths == lengths.max())
    return int(lengths.max()), int(done.sum())
