"""Turn rows into transitions, and account for every row that does not become one."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from kernelrl.checks import Array
from kernelrl.data.logs.cells import factorise
from kernelrl.data.logs.endings import Endings, evaluate, find_endings
from kernelrl.data.logs.layout import Layout
from kernelrl.data.logs.names import find
from kernelrl.data.logs.options import option
from kernelrl.data.logs.rows import Field, Rows
from kernelrl.data.logs.sequence import Chain, ahead, arrange, behind, count_along, first_rows
from kernelrl.data.transitions import Holes, Transitions
from kernelrl.errors import InputError

__all__ = ["Account", "pair", "to_transitions"]


@dataclass(frozen=True)
class Account:
    """How many rows gave no transition, by cause, and what else a user should know."""

    unused: dict[str, int]
    gaps: int
    time_limit: int
    notes: list[str]


def to_transitions(rows: Rows, layout: Layout) -> tuple[Transitions, Account]:
    """Order the rows, find the episodes and pair the rows. At least one transition must result."""
    chain = arrange(rows, layout)
    data, account = pair(chain, find_endings(chain, layout), layout)
    if data is None:
        if account.unused["closing"] == len(rows):
            rows.require(layout.action.values(), rows.missing(layout.action.values()))
        causes = [f"{cause.replace('_', ' ')}: {n:,}" for cause, n in account.unused.items() if n]
        raise InputError(
            f"{chain.rows.place(0)}: no transition is left of {len(rows):,} row(s) "
            f"({', '.join(causes)}). An episode needs two whole rows in a row, or next-state "
            f"columns. Columns that are read at different times need {option('resample')}."
        )
    return data, account


def pair(chain: Chain, ends: Endings, layout: Layout) -> tuple[Transitions | None, Account]:
    """Pair each action with what came of it. A terminal row with no next state keeps its own."""
    rows = chain.rows
    acting = ~ends.closing & ~ends.left_out
    rows.refuse(rows.short & acting, "there are fewer fields than the header has; is it cut off?")
    resets = _same_step_resets(chain, ends, acting, layout)
    follows = _has_next_state(chain, ends, layout) & ~resets
    history = max((lag for _, lag in layout.lags.values()), default=0)
    early = count_along(np.ones(len(rows), dtype=bool), ends.linked & ends.episode) < history
    complete = acting & (follows | ends.terminated) & _has_next_row(chain, ends, follows, layout)
    lost = complete & ~early & _lacks_a_reading(chain, follows, layout)
    keep = complete & ~early & ~lost
    unused = {
        "closing": ends.closing,
        "after_termination": ends.left_out & ~ends.closing,
        "no_next_state": acting & ~complete & ~resets,
        "reset": acting & ~complete & resets,
        "missing_reading": lost,
        "before_lags": complete & early,
    }
    counts = {cause: int(rows.owned(marked).sum()) for cause, marked in unused.items()}
    account = Account(counts, chain.gaps, ends.time_limit, chain.notes)
    _check_cells(chain, ends, keep, follows, layout)
    rewards = _rewards(chain, ends, keep, layout)
    if not keep.any():
        return None, account
    at, episodes, last = _in_order(chain, ends, keep, lost, layout)
    as_logged = bool(layout.next_state) and "truncated" in layout.formulas
    states, next_states = _states(chain, at, follows[at], layout)
    actions, onward = _actions(rows, at, layout), at + ends.linked[at]
    signals, next_signals = (_table(rows, layout.signals.values(), i) for i in (at, onward))
    next_signals = np.where(np.isfinite(next_signals), next_signals, signals)
    if rows.span is not None:  # A fault in the context stops the window that owns it.
        rewards = rewards.copy()
        for array in states, next_states, rewards, actions, signals, next_signals:
            if array.dtype.kind == "f":
                array[~np.isfinite(array)] = 0.0
    data = Transitions(
        states,
        actions,
        rewards[at] if layout.options["reward"] else None,
        next_states,
        ends.terminated[at],
        ends.truncated[at] | (last & (ahead(resets | lost)[at] | (not as_logged))),
        episodes,
        names=[*layout.state, *layout.lags],
        action_names=list(layout.action),
        continuous=layout.options.get("continuous"),
        signals=signals,
        next_signals=next_signals,
        signal_names=list(layout.signals),
        limits=_limits(layout),
        reward_formula=layout.reward_formula,
        rows=rows.row[at],
    )
    if lost.any() and rows.span is None and not layout.lags and actions.dtype.kind != "U":
        data.holes = _holes(
            chain, ends.linked & ends.episode, np.flatnonzero(lost), follows, layout
        )
    return data, account


def _table(rows: Rows, fields: Iterable[Field], at: Array) -> Array:
    return np.reshape([rows[field][at] for field in fields], (-1, len(at))).T


def _limits(layout: Layout) -> dict[str, list[float]]:
    limits = layout.options.get("limits", {})
    return {find(name, list(layout.action)) or name: ends for name, ends in limits.items()}


def _holes(chain: Chain, linked: Array, at: Array, follows: Array, layout: Layout) -> Holes:
    rows, inputs = chain.rows, [*layout.action.values(), *layout.signals.values()]
    before = behind(np.where(linked, rows.row, -1), -1)
    after = np.where(linked, ahead(rows.row, -1), -1)
    states = _states(chain, at, follows[at], layout)
    return Holes(rows.row[at], before[at], after[at], *states, _table(rows, inputs, at))


def _has_next_state(chain: Chain, ends: Endings, layout: Layout) -> Array:
    """Mark the rows whose next state is in the log. After a termination it is often left as NaN."""
    rows = chain.rows
    fields = layout.next_state or layout.state.values()
    holed = rows.holed(fields)
    if layout.next_state:
        return ~(holed & ends.terminated) & ~(rows.missing(fields) & ~ends.episode)
    return ends.linked & ~(ends.terminated & ahead(holed))


def _same_step_resets(chain: Chain, ends: Endings, acting: Array, layout: Layout) -> Array:
    """Mark the last steps whose logged next state is already the next episode's first.

    A process that was only cut into episodes runs on as well, but does not leap as it does so.
    """
    rows, last, flagged = chain.rows, acting & ~ends.episode, ends.terminated | ends.truncated
    none, opens, state = np.zeros(len(rows), dtype=bool), last.copy(), layout.state.values()
    stated = any(f.later for role, f in layout.formulas.items() if role != "reward")
    if not layout.next_state or stated or layout.findings.get("same step") is False:
        return none
    pairs = [(rows[a], rows[b]) for a, b in zip(state, layout.next_state, strict=True)]
    at, first = np.flatnonzero(last), np.flatnonzero(~behind(ends.episode))
    opens[at] = np.all([np.isin(later[at], now[first]) for now, later in pairs], axis=0)

    def moves(marked: Array) -> Array:
        some = np.flatnonzero(marked)[:20_000]
        with np.errstate(invalid="ignore"):
            sizes = np.abs([later[some] - now[some] for now, later in pairs])
        return sizes.sum(axis=1, where=np.isfinite(sizes)) / max(len(some), 1)

    within, least = acting & ends.episode, max((last & flagged).sum(), len(at) - 1, 1) / 2
    found = opens.sum() >= least and within.any() and (moves(opens) > 2 * moves(within)).any()
    return opens | (last & flagged) if layout.settle("same step", bool(found)) else none


def _lacks_a_reading(chain: Chain, follows: Array, layout: Layout) -> Array:
    """Mark the steps that need a sensor's reading, now, after or as a lag, where it is blank."""
    rows, reward = chain.rows, layout.formulas["reward"]
    holed = rows.holed(layout.state.values())
    lost = holed | (
        follows & (rows.holed(layout.next_state) if layout.next_state else ahead(holed))
    )
    lost |= rows.holed(layout.signals.values())
    if not layout.logs_rewards:
        now = rows.holed(reward.now.values())
        lost |= rows.holed(layout.action.values())
        lost |= ahead(now) if layout.options.get("reward_shift") else now
        lost |= ahead(rows.holed(set(reward.later.values()) - set(layout.state.values())))
    for field, lag in layout.lags.values():
        lost |= (blank := rows.missing([field])) | np.roll(blank, lag)
    return lost


def _has_next_row(chain: Chain, ends: Endings, follows: Array, layout: Layout) -> Array:
    """Mark the rows whose reward can be known. A termination must not be lost for want of it."""
    reward, known = layout.formulas["reward"], np.ones(len(follows), dtype=bool)
    for field in reward.later.values():
        known &= follows if field in layout.state.values() else ends.linked
    if layout.options.get("reward_shift"):
        known &= ends.linked
    chain.rows.refuse(
        ends.terminated & ~ends.left_out & ~known,
        f"the episode ends here, but its reward ({layout.options['reward']}) needs the row after. "
        "Close each episode with a row that holds its last state, or use this row's values.",
    )
    return known


def _check_cells(chain: Chain, ends: Endings, keep: Array, follows: Array, layout: Layout) -> None:
    rows, arrives = chain.rows, behind(keep & ends.linked & follows)
    acting = ~ends.left_out & ~ends.closing
    rows.require(layout.state.values(), acting | arrives, blanks=True)
    rows.require(layout.next_state, keep & follows)
    rows.require(layout.signals.values(), acting, blanks=True)
    remedy = f"Correct it or, if the actions are labels, set {option('labels')}."
    rows.require(layout.action.values(), acting, remedy, blanks=True)
    rows.require(layout.action.values(), keep)
    for formula in layout.formulas.values():
        rows.require([f for f in formula.later.values() if f not in layout.state.values()], arrives)
    for field, lag in layout.lags.values():
        rows.require([field], np.roll(keep, -lag) | keep)


def _rewards(chain: Chain, ends: Endings, keep: Array, layout: Layout) -> Array:
    formula, shifted = layout.formulas["reward"], layout.options.get("reward_shift")
    needed = behind(keep) if shifted else keep
    if formula.bare and not shifted:
        remedy = (
            f"If rewards are logged a row after their action, set {option('reward_shift')} to 1."
        )
        opening = needed & ~behind(ends.linked)
        if opening.any() and chain.rows.missing(formula.now.values())[opening].all():
            chain.rows.require(formula.now.values(), opening, remedy)
    chain.rows.require(formula.now.values(), needed)
    rewards = evaluate(formula, chain, layout, ends.linked)
    cause = f"the reward {layout.options['reward']!r} is NaN or infinite."
    chain.rows.refuse(needed & ~np.isfinite(rewards), cause)
    return ahead(rewards, np.nan) if shifted else rewards


def _in_order(
    chain: Chain, ends: Endings, keep: Array, lost: Array, layout: Layout
) -> tuple[Array, ...]:
    """Return the rows that are kept, their episodes, and which is the last of a cut-off episode.

    Rows that hold their next state stay in the log's order; others go episode by episode.
    """
    rows, at = chain.rows, np.flatnonzero(keep)
    same = ends.episode & ends.linked
    if layout.next_state and layout.marks["episode"]:
        same = chain.run if chain.shuffled else ends.episode | (chain.run & ends.terminated)
    starts = first_rows(same & ~lost)[at]
    last = (ahead(starts, -1) != starts) & (count_along(ends.terminated, same)[at] == 0)
    episodes = np.unique(rows.row[starts], return_inverse=True)[1]
    as_logged = layout.next_state and not chain.sorted
    order = np.argsort(rows.row[at] if as_logged else episodes, kind="stable")
    if len(layout.marks["episode"]) == 1:
        codes, ids = factorise(rows[layout.marks["episode"][0]][starts])
        whole = all(re.fullmatch(r"0|-?[1-9]\d{0,17}", i) for i in ids)
        if whole and len(ids) == episodes.max() + 1:  # The log's own numbers can serve.
            episodes = np.array(ids, dtype=np.int64)[codes]
    return at[order], episodes[order], last[order]


def _states(chain: Chain, at: Array, follows: Array, layout: Layout) -> tuple[Array, Array]:
    rows, count = chain.rows, len(layout.state)
    states, next_states = np.empty((2, len(at), count + len(layout.lags)))
    for j, field in enumerate(layout.state.values()):
        states[:, j] = now = rows[field][at]
        later = rows[layout.next_state[j]][at] if layout.next_state else rows[field][at + follows]
        next_states[:, j] = np.where(follows, later, now)
    for j, (field, lag) in enumerate(layout.lags.values(), count):
        states[:, j], next_states[:, j] = rows[field][at - lag], rows[field][at - lag + follows]
    return states, next_states


def _actions(rows: Rows, at: Array, layout: Layout) -> Array:
    fields = list(layout.action.values())
    if fields[0].kind != "label":
        actions = np.column_stack([rows[field][at] for field in fields])
        # d3rlpy keeps even a discrete action in a column of its own.
        ranged = layout.options.get("continuous") or (actions % 1).any()
        boxed = fields[0].width == 1 and ranged
        vector = len(fields) > 1 or layout.options.get("vector_action", boxed)
        return actions if vector else actions[:, 0]
    codes, labels = factorise(rows[fields[0]][at])
    if not layout.options.get("labels"):
        _check_spelling(rows, fields[0], labels, layout.settle("spellings", {}))
    return np.array(labels)[codes]


def _check_spelling(rows: Rows, field: Field, labels: list[str], spellings: dict[str, str]) -> None:
    """Refuse labels that would make a slip into an action of its own."""
    for label in labels:
        plain = unicodedata.normalize("NFKC", label).casefold().rstrip(".")
        if re.fullmatch(r"#[A-Z/0]+[!?]", label):
            cause = "is a spreadsheet's error"
        elif spellings.setdefault(plain, label) != label:
            cause = f"is spelt {spellings[plain]!r} elsewhere"
        else:
            continue
        rows.refuse(
            rows[field] == label,
            f"in column {field.column!r}, {label!r} {cause}. Correct it, or take the labels as "
            f"they are with {option('labels')}.",
        )
