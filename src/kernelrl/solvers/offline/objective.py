"""A log's reward as a formula: stated, made for tracking, or recovered from a column.

A formula is an expression in the names of the sensors, the actions and the signals, as
`Transitions.reward_formula` is.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.data.episodes import in_sequence
from kernelrl.data.logs.names import find, listed, quoted
from kernelrl.data.logs.options import pairs
from kernelrl.data.transitions import Transitions
from kernelrl.errors import InputError, suggestion
from kernelrl.expressions import Expression

__all__ = ["logged_rewards", "recovered_formula", "with_setpoints_as_signals", "with_tracking"]

_MOVE_PRICE = 0.05  # Moving an action across its range costs this much of an error of the span.
_RARE, _LEAP = 0.03, 0.1  # of the rows, and of the range
_MOST_ROWS, _MOST_TERMS = 4000, 12
_WORTH_A_TERM, _EXACT = 0.05, 1e-9  # of what is still unexplained, and of the rewards' variance
_PARSIMONY = 1e-3  # for each number, so that a price is not taken for a square with a far centre
_LEAST_EXPLAINED = 0.9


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
    result.rewards, result.rewarded = logged_rewards(result, str(result.reward_formula)), True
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


def logged_rewards(data: Transitions, formula: str) -> Floats:
    """Return what a formula pays for transitions that are in sequence."""
    now, following, earlier = _values(data)
    values = Expression(formula, "reward").evaluate(now, following, previous_values=earlier)
    return np.array(np.broadcast_to(values, len(data)))


class _Term(NamedTuple):
    """A quantity's square or absolute value, about 0 or a fitted centre; or the quantity itself."""

    text: str
    values: Floats
    power: int
    centred: bool = False
    centre: float = 0.0

    def columns(self) -> list[Floats]:
        if self.power == 2 and self.centred:
            return [self.values**2, self.values]
        return [np.abs(self.values - self.centre) ** self.power if self.power else self.values]


def recovered_formula(data: Transitions) -> str | None:
    """Return a sum of squares, absolute values and prices that gives the rewards, if one does.

    The terms are chosen by forward selection and then backward elimination. Rows are in sequence.
    """
    from scipy.optimize import minimize_scalar

    rows = np.arange(len(data))[:: 1 + len(data) // _MOST_ROWS]
    costs = -data.rewards[rows]
    floor, chosen = _EXACT * costs.var() + 1e-300, list[_Term]()
    offered = [term._replace(values=term.values[rows]) for term in _terms(data)]

    def misses(terms: list[_Term]) -> float:
        weights, mean_square = _regress(terms, costs)
        return (mean_square + floor) * (
            1 + _PARSIMONY * (len(weights) + sum(t.centred for t in terms))
        )

    def centred(others: list[_Term], term: _Term) -> list[_Term]:
        if term.power == 1 and term.centred:
            ends = term.values.min(), term.values.max()
            best = minimize_scalar(
                lambda c: misses([*others, term._replace(centre=c)]),
                bounds=ends,
                options={"xatol": 1e-7 * (ends[1] - ends[0]), "maxiter": 30},
            )
            term = term._replace(centre=float(best.x))
        return [*others, term]

    for _ in range(_MOST_TERMS):
        best = min((centred(chosen, term) for term in offered), key=misses)
        if misses(best) > (1 - _WORTH_A_TERM) * misses(chosen):
            break
        chosen = best
        for _ in chosen:  # Each term in turn is dropped, or centred anew.
            rest, again = chosen[1:], centred(chosen[1:], chosen[0])
            chosen = rest if (1 - _WORTH_A_TERM) * misses(rest) < misses(again) else again
    if not chosen or misses(chosen) > (1 - _LEAST_EXPLAINED) * costs.var():
        return None
    return _written(chosen, _regress(chosen, costs)[0], float(costs.std()))


def _terms(data: Transitions) -> Iterator[_Term]:
    now, following, earlier = _values(data)
    sensors = {quoted(name): now[name] for name in data.names}
    sensors |= {f"next({quoted(name)})": following[name] for name in data.names}
    actions = {quoted(name): now[name] for name in data.action_names}
    signals = {quoted(name): now[name] for name in data.signal_names}
    errors = {f"{a} - {b}": x - y for a, x in sensors.items() for b, y in signals.items()}
    for name in data.action_names:
        errors[f"{quoted(name)} - previous({quoted(name)})"] = now[name] - earlier[name]
    prices = {f"{a}*{b}": x * y for a, x in actions.items() for b, y in signals.items()}
    for text, values in (sensors | actions | errors).items():
        for power in (2, 1) if np.ptp(values) else ():
            yield _Term(text, values, power, centred=text not in errors)
    yield from (_Term(text, values, 0) for text, values in (actions | prices).items())


def _regress(terms: list[_Term], costs: Floats) -> tuple[Floats, float]:
    """Return the constant and the weights of the terms' columns, and the misses' mean square."""
    table = np.array([np.ones(len(costs)), *(c for term in terms for c in term.columns())])
    means = np.append(0, table[1:].mean(axis=1))
    table -= means[:, None]
    scales = np.linalg.norm(table, axis=1) + 1e-300
    table /= scales[:, None]
    weights = np.linalg.lstsq(table @ table.T, table @ costs, 1e-14)[0]
    misses = float(np.mean((costs - weights @ table) ** 2))
    weights /= scales
    weights[0] -= weights @ means
    return weights, misses


def _written(terms: list[_Term], weights: Floats, scale: float) -> str | None:
    """Return the reward's text, or None if a square or an absolute value is a gain."""
    constant, *left = weights.tolist()
    parts = []
    for term in terms:
        weight, centre = left.pop(0), term.centre
        if term.power and weight <= 0:
            return None
        if term.power == 2 and term.centred:
            centre = -left.pop(0) / (2 * weight)
            constant -= weight * centre**2
        shifted = abs(centre) > 1e-5 * float(term.values.std())
        inner = term.text + f" {'+-'[centre > 0]} {abs(centre):.7g}" * shifted
        parts.append(f"{'+-'[weight > 0]} {abs(weight):.5g}*" + _FORMS[term.power].format(inner))
    parts += [f"{'+-'[constant > 0]} {abs(constant):.7g}"] * (abs(constant) > 1e-5 * scale)
    return " ".join(parts).replace(" 1*", " ")


_FORMS = "{}", "abs({})", "({})**2"


def _values(data: Transitions) -> tuple[Mapping[str, Floats], ...]:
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
