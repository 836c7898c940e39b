"""Try a new system's formulas, to refuse early what would fail later."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from kernelrl.checks import Floats
from kernelrl.errors import InputError
from kernelrl.expressions import NUMPY
from kernelrl.models.symbolic.calculus import depends, jacobian
from kernelrl.models.symbolic.definition import Equations
from kernelrl.models.symbolic.native import compile_terms
from kernelrl.models.symbolic.program import as_text
from kernelrl.models.symbolic.terms import Term, apply, as_term, in_order

__all__ = ["check_soundness", "undefined_at"]

_CHECKED_STATES = 512
_SEARCHES, _NEWTON_STEPS = 64, 120  # for the zeros of each denominator
_ROUNDING = 4 * np.finfo(float).eps
_REMEDY = "Narrow the ranges, or guard the formula with max() or where()."

Draft = Any  # a `System`, whose constructor calls on this module


def check_soundness(system: Draft) -> None:
    """Refuse a model that is undefined or not periodic where it will be used."""
    e, rng = system.equations, np.random.default_rng(0)
    formulas, physical = _formulas(e), len(e.rates) * (1 + len(e.noise[0]))
    evaluate = compile_terms(e.variables, [term for _, term in formulas])
    points = e.draw(_CHECKED_STATES, rng)
    values = evaluate(points)
    for i, j in np.argwhere(~np.isfinite(values))[:1]:
        place, term = formulas[j]
        raise InputError(f"{place} is not a finite number at {_at(e, term, points[i])}. {_REMEDY}")
    for fault in _singularities(e.with_floored_roots(), points, rng):
        raise InputError(f"{fault}. {_REMEDY}")
    for k in np.flatnonzero(system.periods):
        turned = evaluate(points + system.periods[k] * np.eye(points.shape[1])[k])[:, :physical]
        change = np.abs(turned - values[:, :physical]).max(axis=0)
        for j in np.flatnonzero(~(change <= 1e-2 * np.abs(turned).max(axis=0)))[:1]:
            raise InputError(
                f"{formulas[j][0]} does not repeat over the range of {system.state_names[k]}, "
                'which is periodic. Make that range one whole period, such as ["-pi", "pi"].'
            )
    if e.barriers:
        barriers = compile_terms(e.variables, e.barriers)
        if not any((barriers(e.draw(n)) >= 0).all(axis=1).any() for n in (len(points), 2**18)):
            raise InputError("constraints: no state within the ranges meets them all.")


def undefined_at(system: Draft, states: Floats) -> str | None:
    """Name a formula that is undefined at one of these states, with all else at mid-range."""
    points = np.tile(system.equations.box.mean(axis=1), (len(states), 1))
    points[:, : states.shape[1]] = states
    return _fault(system.equations, points, {}, np.ones((2, len(states)), bool))


def _formulas(e: Equations) -> list[tuple[str, Term]]:
    """Return each formula with its place in a system file. Those of the dynamics come first."""
    formulas = [(f"states.{x.value}.rate", rate) for x, rate in zip(e.x, e.rates, strict=True)]
    for x, row in zip(e.x, e.noise, strict=True):
        formulas += [(f"states.{x.value}.noise", term) for term in row]
    formulas += [(f"sensors.{sensor.name}.reading", sensor.reading) for sensor in e.sensors]
    formulas += [("cost", e.cost), ("final_cost", e.final_cost), *(("goal", g) for g in e.goal)]
    return formulas + [(f"constraint {c!r}", h) for c, h in zip(e.labels, e.barriers, strict=True)]


def _at(e: Equations, term: Term, point: Floats) -> str:
    """Return the values at a point of the variables that a term uses."""
    used = zip(e.variables, point, depends([term], e.variables), strict=True)
    return ", ".join(f"{x.value} = {value:.4g}" for x, value, named in used if named)


def _singularities(e: Equations, points: Floats, rng: np.random.Generator) -> Iterator[str]:
    """Yield faults that samples miss: on the ranges' faces, and where a denominator is 0.

    A point that a constraint forbids does not count, and at the goal only the final cost does.
    """
    faces = np.choose(rng.integers(3, size=points.shape), [*e.box.T, points])
    searches: list[tuple[Floats, dict[Term, float]]] = [(faces, {})]
    poles: dict[Term, dict[Term, float]] = {}  # what vanishes, and the values that follow from it
    for term in in_order([term for _, term in _formulas(e)]):
        if term.operation in ("divide", "log", "power"):
            vanishing = term.arguments[term.operation == "divide"]
            poles.setdefault(vanishing, {})[vanishing] = 0.0
        elif term.operation == "tan":
            poles.setdefault(apply("cos", *term.arguments), {})[term] = np.inf
    for vanishing, known in poles.items():
        if vanishing.operation != "number":
            searches.append((_zeros(e, vanishing, points[:_SEARCHES]), known))
    limits = compile_terms(e.variables, [*e.barriers, *(e.goal or [as_term(-1)])])
    for found, known in searches:
        if len(found):
            margins = limits(found)
            allowed, ended = ~(margins[:, :-1] < 0).any(axis=1), margins[:, -1] >= 0
            last = ended | (found[:, -1] == e.horizon)
            yield from filter(None, [_fault(e, found, known, [allowed & ~ended, allowed & last])])


@np.errstate(all="ignore")
def _zeros(e: Equations, term: Term, points: Floats) -> Floats:
    """Return points within the ranges at which a term is 0 but for rounding, by Newton's method.

    A control that takes only certain values keeps the one that it has.
    """
    (low, high), order = e.box.T, e.variables
    pairs = zip(e.u, e.previous, e.actuators, strict=True)
    switched = {variable for *both, actuator in pairs if actuator.values for variable in both}
    span = (high - low) * [variable not in switched for variable in order]
    expand = compile_terms(order, [term, *jacobian([term], order)[0]])
    for _ in range(_NEWTON_STEPS):
        value, slopes = np.hsplit(expand(points), [1])
        slopes = slopes * span
        move = np.nan_to_num(value * slopes / (slopes**2).sum(axis=1, keepdims=True), posinf=0)
        points = (points - span * move.clip(-1, 1)).clip(low, high)
        points = np.where(np.abs(points) < 1e-13 * span, 0.0, points)
    points = points.clip(low, high)
    value, slopes = np.hsplit(expand(points), [1])
    return points[np.abs(value[:, 0]) <= _ROUNDING * np.nansum(np.abs(slopes * points), axis=1)]


@np.errstate(all="ignore")
def _fault(e: Equations, points: Floats, known: Mapping[Term, float], counted: Any) -> str | None:
    """Name the part at which a formula stops being finite, taking some terms' values as `known`.

    `counted` marks the points that count on the way, and those that count for the final cost.
    """
    formulas = _formulas(e)
    values: dict[Term, Any] = dict(zip(e.variables, points.T, strict=True)) | dict(known)
    for term in in_order([term for _, term in formulas]):
        if term not in values:
            given = [np.asarray(values[argument], float) for argument in term.arguments]
            values[term] = NUMPY[term.operation](*given) if given else term.value

    def broken(term: Term) -> Any:
        return np.broadcast_to(~np.isfinite(values[term]), len(points))

    for place, part in formulas:
        for i in np.flatnonzero(broken(part) & counted[int(place == "final_cost")])[:1]:
            while below := [argument for argument in part.arguments if broken(argument)[i]]:
                part = below[0]
            cause = part.arguments[-1] if part.operation == "divide" else part
            where = _at(e, cause, points[i])
            return f"{place}: {as_text(part).replace(' / ', '/')} is undefined at {where}"
    return None
