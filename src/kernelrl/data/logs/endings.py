"""Evaluate a layout's expressions, and find where and why each episode ends."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from kernelrl.checks import Array
from kernelrl.data.logs.layout import Formula, Layout
from kernelrl.data.logs.options import FLAGS, option
from kernelrl.data.logs.rows import Field
from kernelrl.data.logs.sequence import Chain, ahead, behind, count_along, first_rows
from kernelrl.expressions import NUMPY

__all__ = ["Endings", "evaluate", "find_endings", "next_values"]


def _unknown_spreads(name: str) -> Callable[..., Any]:
    """Wrap a truth operation so that NaN gives NaN, unless the other side settles the result."""
    settled = {"logical_or": 1.0, "logical_and": 0.0}.get(name)

    def call(*sides: Any) -> Any:
        result = NUMPY[name](*sides)
        for side in sides:
            result = np.where(side != side, np.nan, result)
        for side in sides if settled is not None else ():
            result = np.where((side == side) & ((side != 0) == settled), settled, result)
        return result

    return call


_TRUTHS = ("less", "greater", "equal", "not_equal", "logical")
_OPERATIONS = NUMPY | {name: _unknown_spreads(name) for name in NUMPY if name.startswith(_TRUTHS)}


def next_values(chain: Chain, layout: Layout, field: Field, linked: Array) -> Array:
    """Return a field's values after each row's action, NaN where the log does not hold them."""
    columns = dict(zip(layout.state.values(), layout.next_state, strict=False))
    if field in columns:
        return chain.rows[columns[field]]
    return np.where(linked, ahead(chain.rows[field], np.nan), np.nan)


def evaluate(formula: Formula, chain: Chain, layout: Layout, linked: Array) -> Array:
    """Return the formula's value in every row, NaN where it is unknown."""
    now = {name: chain.rows[field] for name, field in formula.now.items()}
    later = {name: next_values(chain, layout, f, linked) for name, f in formula.later.items()}
    values = formula.expression.evaluate(now, later, _OPERATIONS)
    return np.broadcast_to(np.asarray(values, dtype=np.float64), len(chain.rows))


@dataclass(frozen=True)
class Endings:
    """Masks over a chain's rows. `linked` and `episode` say how row i + 1 stands to row i."""

    closing: Array  # It holds only the state that the row before led to.
    terminated: Array
    truncated: Array
    left_out: Array  # It comes after its id's termination.
    linked: Array  # The next row holds the next reading.
    episode: Array  # The next row is of the same episode.
    time_limit: int


def find_endings(chain: Chain, layout: Layout) -> Endings:
    """Apply the flags to the chain, and report those that cannot be read."""
    rows, formulas = chain.rows, layout.formulas
    has_ids = bool(layout.marks["episode"])
    on_arrival = bool(layout.options.get("reward_shift")) and not layout.next_state
    values: dict[str, Array] = {}

    def flag(role: str, linked: Array) -> Array:
        if role not in formulas:
            return np.zeros(len(rows), dtype=bool)
        values[role] = evaluate(formulas[role], chain, layout, linked)
        return values[role] == 1

    run = chain.run & ~ahead(flag("start", chain.linked))
    blank = rows.missing(layout.action.values())
    closing = blank | flag("closing", chain.linked)
    truncated, done = flag("truncated", chain.linked), flag("done", chain.linked)
    arriving = [r for r in FLAGS[:3] if on_arrival and r in formulas and not formulas[r].later]
    for role in arriving:
        closing |= flag(role, chain.linked)
    if not on_arrival:
        flagged = "terminated" in formulas and formulas["terminated"].bare
        stops = truncated | done | (flagged and flag("terminated", chain.linked))
        closing |= _reset_rows(stops, run, closing, chain, layout)
    closes = run & chain.linked & ahead(closing) & ~closing
    linked = run & chain.linked & ~closing & (~(truncated | done) | closes)
    terminated = flag("terminated", linked)

    def of_step(role: str, marked: Array) -> Array:
        """Give a flag that stands in a closing row to the step that led there."""
        moves = role in arriving or (role in formulas and formulas[role].bare)
        return (marked & ~closing) | (closes & ahead(marked) & moves)

    terminated, truncated = of_step("terminated", terminated), of_step("truncated", truncated)
    done = of_step("done", done)
    ended = terminated | truncated | done
    episode = run & ~closing & (~ended | closes)
    limit = 0
    if "terminated" in formulas or "truncated" in formulas:
        terminated |= done & ~truncated & ("terminated" not in formulas)
    else:
        limit, late = _time_outs(done, closing, run if has_ids else episode, chain, layout)
        terminated = done & ~late
    left_out = _after_termination(terminated, run, chain, layout)
    if not has_ids and not ("terminated" in formulas and formulas["terminated"].later):
        linked &= ~terminated | closes
    if "terminated" in formulas and "truncated" not in formulas:
        _note_possible_time_outs(terminated & ~left_out, closing, episode, chain, layout)
    _check_flags(values, ~closing & ~left_out, chain, layout)
    _check_closing(blank & ~left_out, run & chain.linked, ended, chain, layout)
    truncated = ended & ~terminated
    return Endings(closing, terminated, truncated, left_out, linked, episode, limit)


def _reset_rows(stops: Array, run: Array, closing: Array, chain: Chain, layout: Layout) -> Array:
    """Mark the steps in which a Gymnasium vector environment only reset itself.

    Each follows an end flag, holds the last state, and has a reward of 0 in a log where that is
    otherwise rare. A log that opens with such a row has its rewards a row late instead.
    """
    reward, none = layout.formulas["reward"], np.zeros(len(run), dtype=bool)
    if not reward.bare or closing.any():
        return none
    idle = chain.rows[next(iter(reward.now.values()))] == 0
    opening, after = ~behind(run), behind(stops & run & chain.linked)
    if (opening | after).sum() < 3 or idle[~opening & ~after].sum() > 0.1 * (
        ~opening & ~after
    ).sum():
        return none
    if idle[opening | after].all() and not layout.next_state:
        chain.notes.append(
            "Every episode opens with a reward of 0. If rewards are logged a row after their "
            f"action, set {option('reward_shift')} to 1."
        )
    if after.sum() < 2 or idle[opening].any() or not idle[after].all() or stops[after].any():
        return none
    if "closing" in layout.given or (stops & run & ~chain.linked).any():
        return none
    chain.notes.append(
        "The row after each end has no reward, and was taken for the step in which a vector "
        f"environment resets itself; an empty {option('closing')} keeps those rows."
    )
    return after


def _time_outs(
    ends: Array, closing: Array, episode: Array, chain: Chain, layout: Layout
) -> tuple[int, Array]:
    """Return the time limit, or 0, and the `ends` that reach it."""
    lengths = count_along(~closing, episode) + 1
    live = ~closing & (count_along(ends, episode) == 0)
    if chain.shuffled:  # An ending may stand anywhere among its episode's rows.
        starts = first_rows(episode)
        shuffled = np.bincount(starts, weights=ends)[starts] == 1
        lengths = np.where(shuffled, np.bincount(starts, weights=~closing)[starts], lengths)
        live |= shuffled & ~closing
    longest = int(lengths[live].max(initial=0))
    several = longest > 1 and np.count_nonzero(ends & live & (lengths == longest)) > 1
    limit = layout.options.get("time_limit", longest if several else 0)
    return limit, ends & (lengths >= limit) & (limit > 0)


def _note_possible_time_outs(
    terminated: Array, closing: Array, episode: Array, chain: Chain, layout: Layout
) -> None:
    limit, late = _time_outs(terminated, closing, episode, chain, layout)
    if limit and layout.formulas["terminated"].bare and 4 * late.sum() >= terminated.sum():
        chain.notes.append(
            f"{late.sum():,} terminations come at the greatest length, {limit:,} steps. If they "
            f"are time-outs, pass that column as {option('done')} instead."
        )


def _after_termination(terminated: Array, run: Array, chain: Chain, layout: Layout) -> Array:
    if not layout.marks["episode"]:
        return np.zeros(len(run), dtype=bool)
    earlier = count_along(terminated, run)
    if chain.shuffled:
        flag = layout.formulas.get("terminated") or layout.formulas.get("done")
        if flag and flag.bare and not (terminated & (earlier > 0)).any():
            return np.zeros(len(run), dtype=bool)  # Shuffled: a later row is not a later step.
    return earlier > 0


def _check_flags(values: dict[str, Array], needed: Array, chain: Chain, layout: Layout) -> None:
    for role, value in values.items():
        formula = layout.formulas[role]
        chain.rows.require(formula.now.values(), needed, f"{role} needs true or false in each row.")
        chain.rows.refuse(
            needed & (value != 0) & (value != 1) & ~(np.isnan(value) & bool(formula.later)),
            f"{role} is {layout.options[role]!r}, which is neither true nor false there. Write a "
            f"condition with {option(role)}.",
        )


def _check_closing(
    blank: Array, goes_on: Array, ended: Array, chain: Chain, layout: Layout
) -> None:
    """Tell rows that close an episode from rows that have lost their action."""
    rows, reward = chain.rows, layout.formulas["reward"]
    closes = ~goes_on | behind(ended)
    if reward.bare and not layout.marks["episode"]:
        closes |= rows.missing(reward.now.values())
    if layout.next_state:
        closes &= rows.missing(layout.next_state)
    remedy = "Only a row that closes an episode may be without an action."
    rows.require(layout.action.values(), blank & ~closes, remedy)
    (column,) = reward.now.values() if reward.bare else (None,)
    if column and column not in layout.state.values() and not layout.options.get("reward_shift"):
        rows.require(
            layout.action.values(),
            blank & (np.nan_to_num(rows[column]) != 0),
            f"The row has a reward; if rewards are logged a row late, set {option('reward_shift')} "
            "to 1.",
        )
