"""Evaluate a layout's expressions, and find where and why each episode ends."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce

import numpy as np

from kernelrl.checks import Array
from kernelrl.data.logs.formulas import Formula
from kernelrl.data.logs.layout import Layout
from kernelrl.data.logs.options import option
from kernelrl.data.logs.rows import Field
from kernelrl.data.logs.sequence import Chain, ahead, behind, count_along, first_rows

__all__ = ["Endings", "evaluate", "find_endings", "time_limit"]

_ENDS = ("terminated", "truncated", "done")


def _next_values(chain: Chain, layout: Layout, field: Field, linked: Array) -> Array:
    """Return a field's values after each row's action, NaN where the log does not hold them."""
    columns = dict(zip(layout.state.values(), layout.next_state, strict=False))
    if field in columns:
        return chain.rows[columns[field]]
    return np.where(linked, ahead(chain.rows[field], np.nan), np.nan)


def _previous_values(chain: Chain, field: Field, linked: Array) -> Array:
    """Return a field's values in the row before. Where there are none, a row's own stand in."""
    known = behind(linked & ~chain.rows.missing([field]))
    return chain.rows[field][np.arange(len(known)) - known]


def evaluate(formula: Formula, chain: Chain, layout: Layout, linked: Array) -> Array:
    """Return the formula's value in every row, NaN where it is unknown."""
    now = {name: chain.rows[field] for name, field in formula.now.items()}
    later = {name: _next_values(chain, layout, f, linked) for name, f in formula.later.items()}
    earlier = {name: _previous_values(chain, f, linked) for name, f in formula.earlier.items()}
    return np.broadcast_to(formula.evaluate(now, later, earlier), len(chain.rows))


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
    lengths: Array | None  # Where time-outs are told by length: each row's step, or 0 past the end.
    counted: Array | None  # Where `time_limit` alone ends episodes: steps since the last other end.


class _Flags:
    """Evaluates the flags, and keeps their values until it is known which rows need them."""

    def __init__(self, chain: Chain, layout: Layout) -> None:
        self.chain, self.layout = chain, layout
        self.values: dict[str, Array] = {}
        late = bool(layout.options.get("reward_shift")) and not layout.next_state
        ends = {role: layout.formulas[role] for role in _ENDS if role in layout.formulas}
        self.bare = [role for role, formula in ends.items() if formula.bare]
        #: The flags that stand in the row after their step.
        self.arriving = [role for role, formula in ends.items() if late and not formula.later]

    def __call__(self, role: str, linked: Array | None = None) -> Array:
        if role not in self.layout.formulas:
            return np.zeros(len(self.chain.rows), dtype=bool)
        linked = self.chain.linked if linked is None else linked
        self.values[role] = evaluate(self.layout.formulas[role], self.chain, self.layout, linked)
        return self.values[role] == 1

    def any(self, roles: Iterable[str]) -> Array:
        """Mark the rows in which one of these flags is set."""
        return reduce(np.logical_or, map(self, roles), np.zeros(len(self.chain.rows), dtype=bool))

    def of_steps(self, role: str, linked: Array, closing: Array) -> Array:
        """Return a flag, moved from any closing row to the step that led there."""
        marked, moves = self(role, linked), role in self.bare + self.arriving
        return (marked & ~closing) | (linked & ahead(marked & closing) & moves)

    def check(self, needed: Array) -> None:
        """Report a flag that is missing, or is neither true nor false."""
        rows = self.chain.rows
        for role, value in self.values.items():
            formula = self.layout.formulas[role]
            rows.require(formula.now.values(), needed, f"{role} needs true or false in each row.")
            rows.refuse(
                needed & (value != 0) & (value != 1) & ~(np.isnan(value) & bool(formula.later)),
                f"{role} is {self.layout.options[role]!r}, which is neither true nor false there. "
                f"Write a condition with {option(role)}.",
            )


def find_endings(chain: Chain, layout: Layout) -> Endings:
    """Apply the flags to the chain, and report those that cannot be read."""
    flags, formulas, has_ids = _Flags(chain, layout), layout.formulas, bool(layout.marks["episode"])
    run = chain.run & ~ahead(flags("start"))
    blank = chain.rows.missing(layout.action.values())
    holed = chain.rows.holed(layout.state.values())
    dropout = blank & holed & run & ~behind(flags.any(flags.bare))  # The episode goes on past it.
    blank &= ~dropout
    closing = blank | flags.any(["closing", *flags.arriving])
    closing |= _reset_rows(flags.any(flags.bare), run, closing, chain, layout)

    # Past a row that ends its episode, only a closing row holds the next reading.
    goes_on = run & chain.linked & ~closing
    closes = goes_on & ahead(closing)
    truncated, done = (flags.of_steps(r, chain.linked & ~closing, closing) for r in _ENDS[1:])
    linked = (goes_on & ~truncated & ~done) | closes
    terminated = flags.of_steps("terminated", linked, closing)
    ended = terminated | truncated | done
    episode = (run & ~closing & ~ended) | closes
    if not has_ids and not ("terminated" in formulas and formulas["terminated"].later):
        linked &= ~terminated | closes

    limit, lengths, counted = 0, None, None
    if (every := layout.options.get("time_limit")) and not has_ids and "truncated" not in formulas:
        counted = count_along(~closing, episode) + 1
        if layout.findings.get("in phase"):  # A window on a long log lacks the start of its count.
            counted[first_rows(episode) == 0] += chain.rows.record[0]
        cut = (counted % every == 0) & ~closing
        if not layout.next_state and "terminated" in formulas and formulas["terminated"].later:
            terminated = terminated & (~cut | closes)  # The next row is of another episode.
        ended, linked, episode = ended | cut, linked & (~cut | closes), episode & (~cut | closes)
    if "terminated" not in formulas:
        late = truncated
        if "truncated" not in formulas:
            within = run if has_ids else episode
            limit, late, lengths = _time_outs(done, closing, within, chain, layout)
        terminated = done & ~late
    left_out = _after_termination(terminated, run, chain, layout)
    if "terminated" in flags.bare and "truncated" not in formulas:
        _note_possible_time_outs(terminated & ~left_out, closing, episode, chain, layout)
    flags.check(~closing & ~left_out & ~dropout)
    _check_closing(blank & ~left_out, run & chain.linked, ended, chain, layout)
    truncated = ended & ~terminated
    return Endings(
        closing, terminated, truncated, left_out, linked, episode, limit, lengths, counted
    )


def _reset_rows(stops: Array, run: Array, closing: Array, chain: Chain, layout: Layout) -> Array:
    """Mark the steps in which a Gymnasium vector environment only reset itself.

    Each follows an end flag, holds the last state, and has a reward of 0 in a log where that is
    otherwise rare. A log that opens with such a row has its rewards a row late instead.
    """
    reward, none = layout.formulas["reward"], np.zeros(len(run), dtype=bool)
    if not reward.bare or closing.any() or layout.options.get("reward_shift"):
        return none
    idle = chain.rows[next(iter(reward.now.values()))] == 0
    opening, after = ~behind(run), behind(stops & run & chain.linked)
    if "resets" in layout.findings:
        return after & idle & layout.findings["resets"]
    layout.findings["resets"] = False
    ordinary = ~opening & ~after
    if (opening | after).sum() < 3 or idle[ordinary].sum() > 0.1 * ordinary.sum():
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
    layout.findings["resets"] = True
    chain.notes.append(
        "The row after each end has no reward, and was taken for the step in which a vector "
        f"environment resets itself; an empty {option('closing')} keeps those rows."
    )
    return after


def _time_outs(
    ends: Array, closing: Array, episode: Array, chain: Chain, layout: Layout
) -> tuple[int, Array, Array]:
    """Return the time limit, or 0, the `ends` that reach it, and the lengths so far."""
    lengths = count_along(~closing, episode) + 1
    live = ~closing & (count_along(ends, episode) == 0)
    if chain.shuffled:  # An ending may stand anywhere among its episode's rows.
        starts = first_rows(episode)
        shuffled = np.bincount(starts, weights=ends)[starts] == 1
        lengths = np.where(shuffled, np.bincount(starts, weights=~closing)[starts], lengths)
        live |= shuffled & ~closing
    longest = int(lengths[live].max(initial=0))
    found = time_limit(longest, int(np.count_nonzero(ends & live & (lengths == longest))))
    limit = layout.options.get("time_limit", layout.settle("time_limit", found))
    return limit, ends & (lengths >= limit) & (limit > 0), lengths * live


def time_limit(longest: int, ending_there: int) -> int:
    """Return the greatest length if several episodes are done at it, or else 0."""
    return longest if longest > 1 and ending_there > 1 else 0


def _note_possible_time_outs(
    terminated: Array, closing: Array, episode: Array, chain: Chain, layout: Layout
) -> None:
    limit, late, _ = _time_outs(terminated, closing, episode, chain, layout)
    if late.any() and 4 * late.sum() >= terminated.sum():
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


def _check_closing(
    blank: Array, goes_on: Array, ended: Array, chain: Chain, layout: Layout
) -> None:
    """Tell rows that close an episode from rows that have lost their action."""
    rows, reward = chain.rows, layout.formulas["reward"]
    if not layout.logs_rewards and not layout.next_state:
        return  # In a record of readings either kind of row is the end of a stretch.
    closes = ~goes_on | behind(ended)
    if reward.bare and not layout.marks["episode"]:
        closes |= rows.missing(reward.now.values())
    if layout.next_state:
        closes &= rows.missing(layout.next_state)
    remedy = "Only a row that closes an episode may be without an action."
    rows.require(layout.action.values(), blank & ~closes, remedy)
    if layout.logs_rewards and not layout.options.get("reward_shift"):
        (column,) = reward.now.values()
        rows.require(
            layout.action.values(),
            blank & (np.nan_to_num(rows[column]) != 0),
            f"The row has a reward; if rewards are logged a row late, set {option('reward_shift')} "
            "to 1.",
        )
