"""What a user knows of the states: which are angles, and where an action is forbidden."""

import math
from typing import Any

import numpy as np

from kernelrl.checks import Floats
from kernelrl.data.logs.layout import Layout
from kernelrl.data.logs.names import find, listed, quoted, rename
from kernelrl.data.logs.options import option
from kernelrl.data.transitions import Transitions
from kernelrl.errors import InputError, suggestion
from kernelrl.expressions import Expression

__all__ = ["jump_notes", "periods", "rules"]

_SAMPLE = 20_000


def periods(data: Transitions, layout: Layout) -> Floats:
    """Return each state's period, or 0. An angle's earlier readings are angles too."""
    fields = [*layout.state.values(), *(field for field, _ in layout.lags.values())]
    result = np.zeros(len(fields))
    for name, period in layout.options.get("periodic", {}).items():
        found = find(name, data.names)
        if found is None:
            raise InputError(
                f"periodic names {name!r}, which is not in the state ({listed(data.names)})."
                f"{suggestion(name, data.names)}"
            )
        j = data.names.index(found)
        if period is None and (span := np.ptp(data.states[:, j])) > 2.1 * math.pi:
            raise InputError(
                f"periodic: {name!r} spans {span:.4g}, more than a turn in radians. State its "
                f"period, as in {name}=360 or {name}=2*pi."
            )
        result[[field == fields[j] for field in fields]] = period or 2 * math.pi
    return result


def rules(data: Transitions, layout: Layout, strict: bool) -> tuple[dict[Any, str], list[str]]:
    """Return the checked rules, keyed by the user's own action values, and notes on them.

    Rules that were written for another log are not `strict`: this one may lack some actions.
    """
    result: dict[Any, str] = {}
    if not layout.options.get("forbid"):
        return result, []
    logged = np.unique(data.actions, axis=0)
    choices = [tuple(a) if isinstance(a, list) else a for a in logged.tolist()]
    for text, condition in layout.options["forbid"]:
        action = _logged_action(text, choices)
        if action is None and strict:
            raise InputError(
                f"forbid names the action {text!r}, which the log never takes. Its actions are "
                f"{listed([str(choice) for choice in choices], 12)}."
            )
        if action is None:
            continue
        exact = rename(condition, lambda name: (found := find(name, data.names)) and quoted(found))
        result[action] = f"({result[action]}) or ({exact})" if action in result else exact
    values = dict(zip(data.names, data.states.T, strict=True))
    notes, barred = [], np.zeros(len(data), dtype=np.int64)
    for action, condition in result.items():
        holds = np.broadcast_to(Expression(condition, "forbid").evaluate(values), len(data)) != 0
        taken = (data.actions.reshape(len(data), -1) == action).all(axis=1)
        barred += holds
        notes.append(
            f"Action {action!r} is forbidden where {condition}: in {holds.sum():,} logged states, "
            f"in {(holds & taken).sum():,} of which the log took it."
        )
    if strict and (stuck := barred == len(choices)).any():
        raise InputError(f"forbid leaves no action in the state at {data.locate(stuck.argmax())}.")
    return result, notes


def _logged_action(text: str, choices: list[Any]) -> Any:
    if isinstance(choices[0], str):
        return find(text.strip("'\""), choices)
    parts = [part.strip().lower() for part in text.strip("[]()").split(",")]
    try:
        wanted = [float({"true": "1", "false": "0"}.get(part, part)) for part in parts]
    except ValueError:
        return None
    alike = [choice for choice in choices if np.size(choice) == len(wanted)]
    return next((choice for choice in alike if np.allclose(choice, wanted, 1e-7, 0)), None)


def jump_notes(data: Transitions, layout: Layout) -> list[str]:
    """Point out rare leaps across a state's range: angles that wrap, or resets not marked."""
    notes = []
    for j, name in enumerate(layout.state):
        now, period = data.states[:, j], data.periods[j]
        moves = np.abs(data.next_states[:, j] - now) * ~data.terminated
        if period:
            moves = np.abs(moves - period * np.round(moves / period))
        some = moves[:: max(1, len(moves) // _SAMPLE)]
        if np.count_nonzero(some) < 20:
            continue
        span = np.ptp(now)
        leaps = moves > max(span / 3, 8 * np.quantile(some[some > 0], 0.9))
        if not leaps.any():
            continue
        remedy = f"If the system was reset there, mark that with {option('episode')}."
        if np.median(moves[leaps]) > 0.85 * span and not period:
            remedy = f"If it is an angle that wraps, say so with {option('periodic')}."
        notes.append(
            f"{name!r} leaps across its range {leaps.sum():,} time(s), first after "
            f"{data.locate(leaps.argmax())}. {remedy}"
        )
    return notes[:3]
