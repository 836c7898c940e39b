"""A log's reward as a formula: stated by the user, or made for tracking.

A formula is an expression in the names of the sensors, the actions and the signals, as
`Transitions.reward_formula` is.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.data.episodes import in_sequence
from kernelrl.data.logs.names import find, listed, quoted
from kernelrl.data.logs.options import pairs
from kernelrl.data.transitions import Transitions
from kernelrl.errors import InputError, suggestion
from kernelrl.expressions import Expression

__all__ = ["rewards_of", "values_of", "with_setpoints_as_signals", "with_tracking"]

_MOVE_PRICE = 0.05  # Moving an action across its range costs this much of an error of the span.
_RARE, _LEAP = 0.03, 0.1  # of the rows, and of the range


def with_tracking(data: Transitions, track: Any) -> Transitions:
    """Return the log with a reward that holds some sensors at set-points.

    A set-point that is not among the signals is added, and taken to have been the median reading.
    """
    if data.actions.dtype.kind == "U":
        raise InputError("track needs actions that are numbers, but these are text.")
    if data.terminated.any() and not data.terminated.all():  # The new task has no endings.
        data = data[~data.terminated]
    signals, spans, terms = dict(zip(data.signal_names, data.signals.T, strict=True)), [], []
    for given, setpoint in pairs(track).items():
        if (name := find(given, data.names)) is None:
            raise InputError(
                f"track names {given!r}, which is not in the state ({listed(data.names)})."
                f"{suggestion(given, data.names)}"
            )
        readings = data.states[:, data.names.index(name)]
        if setpoint is None:
            signal = f"{name}_setpoint"
            signals.setdefault(signal, np.full(len(data), np.median(readings)))
        elif not (signal := find(str(setpoint).strip(), data.signal_names) or ""):
            raise InputError(f"track: the set-point {setpoint!r} must be named as a signal too.")
        spans.append(_span(readings))
        terms.append(((spans[0] / spans[-1]) ** 2, f"next({quoted(name)}) - {quoted(signal)}"))
    if not 0 < len(terms) <= len(data.action_names):
        raise InputError(
            f"track names {len(terms)} sensor(s), but {len(data.action_names)} action(s) can hold "
            f"from 1 to {len(data.action_names)} at set-points."
        )
    for name, values in zip(data.action_names, _actions(data).T, strict=True):
        span = np.ptp(data.limits[name]) if name in data.limits else _span(values)
        move = f"{quoted(name)} - previous({quoted(name)})"
        terms.append((_MOVE_PRICE * (spans[0] / span) ** 2, move))
    formula = " ".join(f"- {weight:.2g}*({error})**2" for weight, error in terms)
    columns = {"signals": np.column_stack([*signals.values()]), "signal_names": [*signals]}
    result = data.changed(**columns, next_signals=None, reward_formula=formula.replace("- 1*", "-"))
    if holes := result.holes:
        added = np.full((len(holes.rows), len(signals) - len(data.signal_names)), np.nan)
        result.holes = holes._replace(inputs=np.hstack([holes.inputs, added]))
    result = in_sequence(result)
    result.rewards = rewards_of(str(result.reward_formula), values_of(result))
    result.rewarded = True
    return result


def with_setpoints_as_signals(data: Transitions) -> Transitions:
    """Return the log with those of its last states as signals that only ever leap, and rarely.

    That is a set-point which was named as a state. The order of a policy's reading stays the same.
    """
    steered = Expression(data.reward_formula or "0").names("next")
    p = len(data.names)
    while p > 1 and data.names[p - 1] not in steered:
        leaps = np.abs(data.next_states[:, p - 1] - data.states[:, p - 1])
        count, span = np.count_nonzero(leaps), np.ptp(data.states[:, p - 1])
        if count > _RARE * len(data) or leaps.sum() < _LEAP * span * count:
            break
        p -= 1
    if p == len(data.names):
        return data
    result = data.changed(
        states=data.states[:, :p],
        next_states=data.next_states[:, :p],
        names=data.names[:p],
        periods=data.periods[:p],
        signals=np.hstack([data.states[:, p:], data.signals]),
        next_signals=np.hstack([data.next_states[:, p:], data.next_signals]),
        signal_names=data.names[p:] + data.signal_names,
    )
    if holes := data.holes:
        inputs = np.insert(holes.inputs, [len(data.action_names)], holes.states[:, p:], axis=1)
        sensors = {"states": holes.states[:, :p], "next_states": holes.next_states[:, :p]}
        result.holes = holes._replace(inputs=inputs, **sensors)
    return result


def rewards_of(formula: str, values: Sequence[Mapping[str, Floats]]) -> Floats:
    """Return what a formula pays in each row, given `values_of` the rows."""
    now, following, earlier = values
    paid = Expression(formula, "reward").evaluate(now, following, previous_values=earlier)
    return np.array(np.broadcast_arrays(paid, *now.values())[0])


def values_of(data: Transitions) -> tuple[Mapping[str, Floats], ...]:
    """Return each name's values in a row, after its action, and in the row before."""
    names, actions = (*data.names, *data.action_names, *data.signal_names), _actions(data)
    now = np.hstack([data.states, actions, data.signals])
    following = np.hstack([data.next_states, actions, data.next_signals])
    linked = np.append(False, (data.states[1:] == data.next_states[:-1]).all(axis=1))
    earlier = now[np.arange(len(data)) - linked]
    return tuple(dict(zip(names, table.T, strict=True)) for table in (now, following, earlier))


def _actions(data: Transitions) -> Floats:
    return data.actions.reshape(len(data), -1).astype(float)


def _span(values: Array) -> float:
    """Return the range, without the few values that a wild reading may be."""
    return float(np.ptp(np.quantile(values, [0.01, 0.99])) or np.ptp(values) or 1.0)
