"""The reading that was taken of a log: as plain data, and as text for people."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kernelrl.data.logs.layout import Layout
from kernelrl.data.logs.names import listed
from kernelrl.data.logs.options import FLAGS, STORED, option
from kernelrl.data.logs.steps import Account
from kernelrl.data.transitions import Transitions

__all__ = ["describe", "summarise"]

_PREVIEW = 3
_LIKE_AN_ID = re.compile(r"(?i)^(run|trial|batch|session|patient|subject|unit|game)|(\b|_)id$")
_UNUSED = {
    "closing": "hold only the state that closes an episode",
    "no_next_state": "end an episode or precede a gap, and so have no next state",
    "reset": "hold the next episode's first state as their next state, and are left out",
    "missing_reading": "need a reading that is missing, and are left out",
    "after_termination": "come after their episode terminated, and are left out",
    "before_lags": "come too early in their episode for the lags",
}


def summarise(
    data: Transitions, layout: Layout, account: Account, columns: Sequence[str]
) -> dict[str, Any]:
    """Return the entries of `Transitions.reading`, other than its sources."""
    clocks = [role for role in ("step", "time") if role not in layout.options]
    idle = {field for role in clocks for field in layout.marks[role]}
    used = {field.column for field in layout.fields() if field not in idle} | {STORED}
    notes = list(account.notes)
    if account.gaps:
        notes.append(
            f"The recording has {account.gaps:,} gap(s), which no transition spans; "
            f"{option('max_gap')} sets the longest step."
        )
    if account.time_limit:
        notes.append(
            f"Episodes that are done after {account.time_limit:,} steps are time-outs, not "
            f"endings; {option('time_limit')} sets another limit, or 0 for none."
        )
    if slow := {name: rows for name, (rows, _) in layout.findings.get("slow", {}).items()}:
        notes.append(
            f"Logged less often: {listed([f'{name} every {n} rows' for name, n in slow.items()])}. "
            "The latest value stands in between, where a policy with an observer should be given "
            f"NaN for a sensor. A step is one row; {option('resample')} sets a longer one."
        )
    ignored = [column for column in columns if column not in used]
    marked = layout.next_state or layout.marks["episode"] or layout.marks["stream"]
    if not marked and (ids := [column for column in ignored if _LIKE_AN_ID.search(column)]):
        notes.append(f"If {ids[0]!r} tells episodes apart, pass it as {option('episode')}.")
    seen = {*layout.state.values(), *layout.next_state, *layout.action.values()}
    unseen = set(layout.formulas["reward"].fields) - seen - set(layout.signals.values())
    if unseen and seen & set(layout.formulas["reward"].fields):
        notes.append(
            f"The reward uses {min(unseen).column!r}, which a policy will not see. If that is "
            f"known at run time, as a set-point is, name it with {option('signal')}."
        )
    if data.rewarded and not data.terminated.any() and np.ptp(data.rewards) == 0:
        notes.append(
            "The reward is constant and no episode terminates, so every policy is as good as any "
            f"other. Say where the task ends with {option('terminated')}."
        )
    return {
        "options": layout.options,
        "given": sorted(layout.given),
        "ignored": ignored,
        "rows": len(data) + sum(account.unused.values()),
        "transitions": len(data),
        "episodes": len(np.unique(data.episodes)),
        "terminated": int(data.terminated.sum()),
        "truncated": int(data.truncated.sum()),
        "unused_rows": account.unused,
        "gaps": account.gaps,
        "time_limit": account.time_limit,
        "time_step": layout.findings.get("time step"),
        "slow": slow,
        "notes": notes,
    }


def describe(data: Transitions) -> str:
    """Return the reading and the first transitions of a log that `read_transitions` read."""
    reading = data.reading
    sources = listed([source["name"] for source in reading["sources"]], 3)
    lines = [
        f"Read {reading['transitions']:,} transitions in {reading['episodes']:,} episode(s) from "
        f"{sources}: {reading['terminated']:,} terminated, {reading['truncated']:,} cut off."
    ]
    lines += [f"  {role:<11} {text}" for role, text in _roles(data, reading).items() if text]
    lines += [f"  {n:,} row(s) {_UNUSED[why]}." for why, n in reading["unused_rows"].items() if n]
    lines += [f"  {note}" for note in reading["notes"]]
    lines += ["", *_preview(data, reading["sources"][0]["unit"])]
    return "\n".join("".join(c if c.isprintable() else ascii(c)[1:-1] for c in s) for s in lines)


def _roles(data: Transitions, reading: Mapping[str, Any]) -> dict[str, str]:
    options = reading["options"]
    angles = zip(data.names, data.periods, strict=True)
    different = np.unique(data.actions[:100_000])
    values = listed(
        [f"{a:.6g}" if isinstance(a, float) else str(a) for a in different[:9].tolist()]
    )
    if len(different) > 8:
        text = data.actions.dtype.kind == "U"
        values = (
            f"{values}, ..." if text else f"{data.actions.min():.6g} to {data.actions.max():.6g}"
        )
    return {
        "state": listed([f"{name} (period {p:.6g})" if p else name for name, p in angles]),
        "next state": listed(options["next_state"]) or "the episode's next row",
        "action": f"{listed(data.action_names)}: {values}",
        "signal": listed(data.signal_names),
        "limits": listed([f"{n} {low:g} to {high:g}" for n, (low, high) in data.limits.items()]),
        "reward": options["reward"]
        + (", from the next row" if options.get("reward_shift") else ""),
        **{role: options.get(role, "") for role in FLAGS},
        **{role: listed(options.get(role, [])) for role in ("episode", "stream")},
        **{role: options.get(role, "") for role in ("step", "time")},
        "numbers": "with a decimal comma" if options["decimal"] == "," else "",
        "ignored": listed(reading["ignored"]),
    }


def _preview(data: Transitions, unit: str) -> list[str]:
    def shown(values: Any) -> str:
        items = np.ravel(values).tolist()
        texts = [item if isinstance(item, str) else f"{item:.4g}" for item in items[:8]]
        return " ".join(texts) + (" ..." if len(items) > 8 else "")

    table = [[unit, "state", "action", "reward", "next state", ""]]
    for i in range(min(_PREVIEW, len(data))):
        parts = (data.states[i], data.actions[i], data.rewards[i], data.next_states[i])
        cells = [shown(part) for part in parts]
        cells[2] *= data.rewarded
        end = "terminated" if data.terminated[i] else "cut off" if data.truncated[i] else ""
        table.append([str(data.rows[i]), *cells, end])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
