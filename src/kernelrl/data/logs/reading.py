"""`read_transitions`: from a log as someone keeps it to `Transitions`."""

import json
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate, chain
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from kernelrl.data.logs import meaning
from kernelrl.data.logs.historian import Tags, as_tags
from kernelrl.data.logs.layout import Layout, decide
from kernelrl.data.logs.names import key, listed, locate
from kernelrl.data.logs.options import STORED, LogOptions, Options, normalise
from kernelrl.data.logs.rows import Rows, refusing_totals
from kernelrl.data.logs.sources import expand, open_table
from kernelrl.data.logs.sql import connect
from kernelrl.data.logs.steps import to_transitions
from kernelrl.data.logs.summary import describe, summarise
from kernelrl.data.logs.tables import Table
from kernelrl.data.transitions import Transitions
from kernelrl.errors import InputError

__all__ = ["decimal_mark", "first_layout", "open_tables", "read_tables", "read_transitions"]
__all__ += ["sources_of"]

MAX_CELLS = 10**9


def read_transitions(
    source: Any,
    *,
    like: Mapping[str, Any] | None = None,
    verbose: bool = True,
    **options: Unpack[LogOptions],
) -> Transitions:
    """Read a log that has one row for each step or each transition.

    A row holds the state before its action, and the reward that this action earned. Roles that are
    not named are recognised by their usual names; "" says that the log has no such column. The
    result's `reading` records what was decided, and `locate(i)` finds a transition in the log.

    Args:
        source: a text, Parquet, JSON, Excel, .mat or .npz file; a folder or a glob; a data frame; a
            dictionary of arrays; a replay buffer; a Minari or d3rlpy dataset; or a list of these.
        like: the `reading` of an earlier log, whose options serve where none are given.
        verbose: print the reading and the first transitions on standard error.
        state, action: columns, whose cells may hold vectors. The action may be text.
        signal: columns that are known at run time but not moved by the actions, such as set-points.
        limits: a mapping from an action to the actuator's range, where the log did not span it.
        next_state: columns that match `state`. Without them it is the episode's next row.
        reward: a column or an expression, in which next(x) is x after the action, and
            previous(x) is x in the row before. Only `identify`, and `fit` with `track`, need none.
        terminated: true where the row's action ended the task.
        truncated: true where the recording stopped though the task would have gone on.
        done: true for either. Several at the same greatest length are time-outs.
        start: true in an episode's first row.
        closing: true in a row that holds only a last state. A blank action says the same.
        episode: the columns of an episode's id. Its rows after a termination are left out.
        stream: columns that tell apart machines which each run one episode after another.
        step, time: a counter and a clock. No transition spans a gap or a restart in either.
        max_gap: the longest step, in the clock's units or seconds; by default 1.5 usual steps.
        resample: the step, in those units, at which to take each column's latest reading.
        time_limit: the length at which an episode times out; 0 for none.
        reward_shift: 1 if rewards and end flags stand in the row after their action.
        names: what to call the state's numbers, in expressions too.
        periodic: angles, as names (in radians) or a mapping to periods.
        lags: how many earlier readings join the state; a mapping chooses columns.
        forbid: a mapping from an action to the condition on the state that forbids it.
        continuous: whether actions between the logged ones are possible.
        vector_action: give a single action as an array of one number, as Gymnasium's Box wants.
        labels: take the actions as text, exactly as they are written.
        columns: names for the columns of a file that has no header, or of a matrix.
        decimal, encoding, sheet: "." or ","; any of Python's codecs; a workbook's sheet.
    """
    return read_tables(list(open_tables(source, like, options)), like, options, verbose)


def read_tables(
    tables: Sequence[Table],
    like: Mapping[str, Any] | None,
    options: Mapping[str, Any],
    verbose: bool,
) -> Transitions:
    """Read all of the tables that `open_tables` gave."""
    layout, given = first_layout(first := tables[0], like, options)
    if isinstance(first, Tags):
        tables = [first.aligned(layout)]
    if (cells := layout.width * sum(map(layout.length, tables))) > MAX_CELLS:
        raise InputError(
            f"The log has about {cells:.1e} values, and at most {MAX_CELLS:.0e} are read into "
            "memory. Pass its path to kernelrl.fit or kernelrl.open_log, which stream it."
        )
    rows, sources = _read(tables, layout, given)
    data, account = to_transitions(rows, layout)
    data.reading = {"sources": sources, "observations": tables[0].observations}
    data.periods = meaning.periods(data, layout)
    data.forbid, rule_notes = meaning.rules(data, layout, strict=options.get("forbid") is not None)
    skipped = dict.fromkeys(note for table in tables for note in table.notes)
    notes = [*skipped, *account.notes, *rule_notes, *meaning.jump_notes(data, layout)]
    data.reading |= summarise(data, layout, replace(account, notes=notes), first.columns)
    if verbose:
        print(describe(data), file=sys.stderr)
    return data


def open_tables(
    source: Any, like: Mapping[str, Any] | None, options: Mapping[str, Any]
) -> Iterator[Table]:
    """Open the source's tables one by one, leaving out empty ones unless all are.

    Where no table is a log by itself, or a step is asked for, there is one table of all the tags.
    """
    known, database, items = _given_before(like) | normalise(options), connect(), expand(source)
    opened = (open_table(item, known, database) for item in items)
    rest = (table for table in opened if not table.is_empty())
    first = next(rest, None) or open_table(items[0], known, database)
    given = _remembered(first, like, known) | normalise(options)
    with suppress(InputError):
        if "resample" not in given and first_layout(first, like, options):
            return chain([first], rest)
    return iter(as_tags([first, *rest], known, "resample" in given))


def first_layout(
    table: Table, like: Mapping[str, Any] | None, options: Mapping[str, Any]
) -> tuple[Layout, Options]:
    """Return the layout of a log's first table, and the options from which it follows."""
    remembered = _remembered(table, like, _given_before(like))
    given = _over(_stored(table), _over(remembered, normalise(options)))
    layout = decide(table, given)
    if STORED in table.columns:  # What `write_transitions` wrote reads back as it was.
        layout.findings["same step"] = False
    return layout, given


def _given_before(like: Mapping[str, Any] | None) -> Options:
    if like is not None and not isinstance(like, Mapping):
        raise InputError("like takes an earlier reading: data.reading, or policy.info['reading'].")
    if not like or "options" not in like:  # Transitions from a simulator were not read.
        return {}
    return normalise({name: like["options"].get(name) for name in like["given"]})


def _over(below: Options, above: Options) -> Options:
    """Merge options. What was said of one state or action does not carry over to another."""
    of_action = "continuous", "labels", "vector_action", "limits"
    tied = {"state": ("next_state", "names"), "action": of_action}
    changed = [
        role for role in tied if role in below and above.get(role, below[role]) != below[role]
    ]
    stale = {name for role in changed for name in tied[role]}
    return {name: value for name, value in below.items() if name not in stale} | above


def _stored(table: Table) -> Options:
    """Return the options that the source states itself, as `write_transitions` has its files do."""
    text = "".join(table.sample(STORED)[:1]) if STORED in table.columns else ""
    try:
        stated = json.loads(text) if text.startswith("{") else table.defaults
        return normalise({name: value for name, value in stated.items() if name != "seal"})
    except ValueError as error:
        raise InputError(f"{table.name}: column {STORED!r} is damaged: {error}") from None


def _remembered(table: Table, like: Mapping[str, Any] | None, earlier: Options) -> Options:
    """Return an earlier log's options, unless this one is laid out in another way."""
    if not like or "options" not in like:
        return {}
    roles = {role: like["options"][role] for role in ("state", "action")}
    if all(locate(name, table.columns) for names in roles.values() for name in names):
        return earlier | roles
    return {name: earlier[name] for name in ("lags", "names") if name in earlier}


def _read(tables: Sequence[Table], layout: Layout, given: Options) -> tuple[Rows, list[Options]]:
    """Return the rows of all the tables, and where each table's row numbers start."""
    decimals = [layout.options["decimal"], *(decimal_mark(t, layout, given) for t in tables[1:])]
    parts = [t.read(layout.fields(), mark) for t, mark in zip(tables, decimals, strict=True)]
    if not any(map(len, parts)):
        raise InputError(f"{tables[0].name} is empty: it has no rows.")
    for part in parts:
        list(refusing_totals([part], layout.state.values()))
    offsets = [0, *accumulate(int(part.row.max(initial=0)) + 1 for part in parts[:-1])]
    sources = sources_of([t.name for t in tables], [t.unit for t in tables], offsets)
    if len(parts) == 1:
        return parts[0], sources
    rows, table = Rows.concatenate(parts), np.repeat(range(len(parts)), [*map(len, parts)])
    row = rows.row + np.take(offsets, table)
    return replace(rows, row=row, table=table, tables=tables), sources


def sources_of(paths: Sequence[Any], units: Sequence[str], offsets: Sequence[int]) -> list[Options]:
    """Return a reading's list of files. Policies keep it, so it names no folder."""
    sources, seen = [], Counter[str]()
    for path, unit, offset in zip(paths, units, offsets, strict=True):
        seen[name := Path(path).name] += 1
        name += f" ({seen[name]})" * (seen[name] > 1)
        sources.append({"name": name, "unit": unit, "offset": offset})
    return sources


def decimal_mark(table: Table, first: Layout, given: Options) -> str:
    """Check that a further table has the first one's layout, and return its decimal mark."""
    layout = decide(table, given | {role: first.options[role] for role in ("state", "action")})
    ours, theirs = ({key(f.column): f.column for f in each.fields()} for each in (first, layout))
    if differing := [(ours | theirs)[name] for name in sorted(ours.keys() ^ theirs.keys())]:
        raise InputError(
            f"{table.name} and the first log do not both have {listed(differing)}. Logs that are "
            "read together need the same columns; else join them with Transitions.concatenate."
        )
    return layout.options["decimal"]
