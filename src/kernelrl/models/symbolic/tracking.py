"""Read from a cost which quantities it holds at which set-points.

A tracking error is a sum within the cost, such as `level - target`, that uses states but no
control, and on both sides of whose zero the cost rises. That is tested by numbers, so squares,
absolute values, `1 - cos` and dead bands are all found, and prices and one-sided penalties are not.
"""

from collections.abc import Container
from dataclasses import dataclass

import numpy as np

from kernelrl.checks import Floats
from kernelrl.models.symbolic.calculus import depends
from kernelrl.models.symbolic.definition import Equations
from kernelrl.models.symbolic.native import compile_terms
from kernelrl.models.symbolic.program import as_text
from kernelrl.models.symbolic.terms import Term, as_term, in_order, rewrite, variables, wrapped

__all__ = ["Tracked", "principal", "tracked"]

_SUMS = ("add", "subtract", "negative")
_POINTS, _MOST_CANDIDATES = 64, 200


@dataclass(frozen=True, eq=False)
class Tracked:
    """The cost holds `output` at `setpoint`, which uses no state.

    Attributes:
        name: the state, sensor or parameter that `output` is, or else its formula.
        signals: the places, among the system's signals, of those that `setpoint` uses.
        span: how far the set-point may move; if it is fixed, how far the output may.
        period: that of the output if it is an angle, or else 0.
    """

    name: str
    output: Term
    setpoint: Term
    signals: tuple[int, ...]
    span: float
    period: float


def tracked(e: Equations) -> list[Tracked]:
    """Return what the cost tracks: first the set-points that move, then the fixed ones."""
    names = _named_outputs(e)
    points = e.draw(_POINTS)
    found: dict[Term, Tracked] = {}
    for error in _candidates(e, names):
        output, setpoint = _split(e, error, names)
        inside = set(in_order([error])[:-1])
        if not any(known in inside for known in found) and _is_valley(e, error, points):
            signals = tuple(np.flatnonzero(depends([setpoint], e.signals)).tolist())
            name, period = names.get(output, (as_text(output), 0.0))
            span = _span(e, output if setpoint.operation == "number" else setpoint)
            found[error] = Tracked(name, output, setpoint, signals, span, period)
    distinct = {(item.output, item.setpoint): item for item in found.values()}
    return sorted(distinct.values(), key=lambda item: item.setpoint.operation == "number")


def principal(e: Equations) -> list[Tracked]:
    """Return the outputs whose set-points move or, if none does, all that are tracked."""
    items = tracked(e)
    return [item for item in items if item.setpoint.operation != "number"] or items


def _named_outputs(e: Equations) -> dict[Term, tuple[str, float]]:
    """Return the terms that stand for a state, a sensor or a parameter, with names and periods."""
    inputs = [*e.u, *e.signals, *e.previous, e.time]
    names = {y: (name, 0.0) for name, y in e.outputs.items() if not any(depends([y], inputs))}
    names |= {sensor.reading: (sensor.name, 0.0) for sensor in e.sensors}
    for state, (low, high), periodic in zip(e.x, e.ranges.tolist(), e.periodic, strict=False):
        names[state] = state.value, (high - low) * periodic
        if periodic:
            names[wrapped(state, low, high)] = names[state]
    return names


def _candidates(e: Equations, named: Container[Term]) -> list[Term]:
    """Return the whole sums, and named outputs, that something other than a sum is applied to."""
    parts = in_order([e.cost], named)
    moved, stateful = {*e.u, *e.previous}, set(e.x)
    for part in in_order([e.cost]):
        for group in moved, stateful:
            if not group.isdisjoint(part.arguments):
                group.add(part)
    found = [
        argument
        for part in parts
        if part.operation not in _SUMS
        for argument in part.arguments
        if argument in stateful and argument not in moved
        if argument.operation in _SUMS or argument in named
    ]
    return list(dict.fromkeys(found))[:_MOST_CANDIDATES]


def _split(e: Equations, error: Term, named: Container[Term]) -> tuple[Term, Term]:
    """Return (a, b) such that the error is a multiple of a - b, and only a uses the states."""
    addends, waiting = [], [(1.0, error)]
    while waiting:
        factor, term = waiting.pop()
        parts = term.arguments
        numbers = [part for part in parts if part.operation == "number"]
        if term in named:
            addends.append((factor, term))
        elif term.operation in _SUMS and len(addends) + len(waiting) < _MOST_CANDIDATES:
            signs = {"add": (1, 1), "subtract": (1, -1), "negative": (-1,)}[term.operation]
            waiting += [(factor * s, part) for s, part in zip(signs, parts, strict=True)][::-1]
        elif term.operation == "multiply" and numbers:
            waiting.append((factor * numbers[0].value, parts[parts[0] is numbers[0]]))
        else:
            addends.append((factor, term))
    moving = [(factor, term) for factor, term in addends if any(depends([term], e.x))]
    given = [(-factor, term) for factor, term in addends if not any(depends([term], e.x))]
    signals = [factor for factor, term in given if term.operation == "variable"]
    unit = moving[0][0] if len(moving) == 1 or not signals else signals[0]
    return _total(moving, unit), _total(given, unit)


def _total(addends: list[tuple[float, Term]], unit: float) -> Term:
    total = as_term(0)
    for factor, term in addends:
        weight = factor / unit
        total = total + weight * term if weight > 0 else total - -weight * term
    return total


def _is_valley(e: Equations, error: Term, points: Floats) -> bool:
    """Return whether at most points the cost rises when the error leaves 0, on either side."""
    [free] = variables(1)
    evaluate = compile_terms([*e.variables, free], [*rewrite([e.cost], {}, {error: free}), error])
    least, errors = evaluate(points, np.zeros((len(points), 1))).T
    size = np.full((len(points), 1), np.nan_to_num(np.abs(errors)).max())
    return any(
        (np.minimum(*(evaluate(points, s * share * size)[:, 0] for s in (1, -1))) > least).mean()
        > 0.75
        for share in (1.0, 0.2)
    )


def _span(e: Equations, term: Term) -> float:
    """Return a term's range of values, as found at random points and corners."""
    rng, inner = np.random.default_rng(0), e.draw(256)
    corners = np.choose(rng.integers(2, size=inner.shape), list(e.box.T))
    values = compile_terms(e.variables, [term])(np.vstack([inner, corners]))
    return float(np.ptp(values[np.isfinite(values)]))
