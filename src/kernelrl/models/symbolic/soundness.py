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
from kernelrl.models.symbolic.terms import Term, apply, in_order

__all__ = ["check_soundness", "undefined_at"]

_CHECKED_STATES = 512
_SEARCHES, _NEWTON_STEPS = 64, 120  # for the zeros of each denominator
_ROUNDING = 4 * np.finfo(float).eps
_REMEDY = "Narrow the ranges, or guard the formula with max() or where()."

Draft = Any  # a `System`, whose constructor calls on this module


def check_soundness(system: Draft) -> None:
    """Refuse a model that is undefined, not periodic or not convex where it will be used."""
    e, rng = system.equations, np.random.default_rng(0)
    formulas, physical = _formulas(e), len(e.rates) * (1 + len(e.noise[0]))
    evaluate = compile_terms([*e.x, *e.u], [term for _, term in formulas])
    states = system.sample(_CHECKED_STATES, rng)
    controls = system.sample_controls(_CHECKED_STATES, rng)
    values = evaluate(states, controls)
    for i, j in np.argwhere(~np.isfinite(values))[:1]:
        raise InputError(
            f"{formulas[j][0]} is not a finite number at {system.describe(states[i])}. {_REMEDY}"
        )
    for fault in _singularities(system, states, rng):
        raise InputError(f"{fault}. {_REMEDY}")
    for k in np.flatnonzero(system.periods):
        turned = evaluate(states + np.diag(system.periods)[k], controls)[:, :physical]
        change = np.abs(turned - values[:, :physical]).max(axis=0)
        for j in np.flatnonzero(~(change <= 1e-2 * np.abs(turned).max(axis=0)))[:1]:
            raise InputError(
                f"{formulas[j][0]} does not repeat over the range of {system.state_names[k]}, "
                'which is periodic. Make that range one whole period, such as ["-pi", "pi"].'
            )
    curvature = np.linalg.eigvalsh(system.cost_terms(states)[2])
    if (curvature < -1e-9 * np.abs(curvature).max()).any():
        raise InputError("cost must be convex in the controls; check its quadratic terms' signs.")
    if e.barriers and not (
        system.allows(states).any() or system.allows(system.sample(2**18)).any()
    ):
        raise InputError("constraints: no state within the ranges meets them all.")


def undefined_at(system: Draft, states: Floats) -> str | None:
    """Name a formula that is undefined at one of these states, if any is."""
    return _fault(system.equations, states, {}, np.ones(len(states), bool))


def _formulas(e: Equations) -> list[tuple[str, Term]]:
    """Return each formula with its place in a system file. Those of the dynamics come first."""
    formulas = [(f"states.{x.value}.rate", rate) for x, rate in zip(e.x, e.rates, strict=True)]
    for x, row in zip(e.x, e.noise, strict=True):
        formulas += [(f"states.{x.value}.noise", term) for term in row]
    formulas += [("cost", e.cost), *(("goal", term) for term in e.goal)]
    return formulas + [(f"constraint {c!r}", h) for c, h in zip(e.labels, e.barriers, strict=True)]


def _singularities(system: Draft, states: Floats, rng: np.random.Generator) -> Iterator[str]:
    """Yield faults that samples miss: on the ranges' faces, and where a denominator is 0.

    A state that a constraint forbids, or at which the goal has ended the task, does not count.
    """
    e = system.equations.with_floored_roots()
    side = rng.integers(3, size=states.shape)
    faces = np.choose(side, [system.low, system.high, states])
    searches: list[tuple[Floats, dict[Term, float]]] = [(faces, {})]
    poles: dict[Term, dict[Term, float]] = {}  # what vanishes, and the values that follow from it
    for term in in_order([term for _, term in _formulas(e)]):
        if term.operation in ("divide", "log", "power"):
            vanishing = term.arguments[term.operation == "divide"]
            poles.setdefault(vanishing, {})[vanishing] = 0.0
        elif term.operation == "tan":
            poles.setdefault(apply("cos", *term.arguments), {})[term] = np.inf
    for vanishing, known in poles.items():
        if any(depends([vanishing], e.x)):
            searches.append((_zeros(system, vanishing, states[:_SEARCHES]), known))
    for points, known in searches:
        if len(points):
            reachable = ~(system.barriers(points) < 0).any(axis=1) & ~system.at_goal(points)
            yield from filter(None, [_fault(e, points, known, reachable)])


@np.errstate(all="ignore")
def _zeros(system: Draft, term: Term, states: Floats) -> Floats:
    """Return states within the ranges at which a term is 0 but for rounding, by Newton's method."""
    x = system.equations.x
    expand = compile_terms(x, [term, *jacobian([term], x)[0]])
    for _ in range(_NEWTON_STEPS):
        value, slopes = np.hsplit(expand(states), [1])
        slopes = slopes * system.span
        move = np.nan_to_num(value * slopes / (slopes**2).sum(axis=1, keepdims=True), posinf=0)
        states = (states - system.span * move.clip(-1, 1)).clip(system.low, system.high)
        states = np.where(np.abs(states) < 1e-13 * system.span, 0.0, states)
    states = states.clip(system.low, system.high)
    value, slopes = np.hsplit(expand(states), [1])
    return states[np.abs(value[:, 0]) <= _ROUNDING * np.nansum(np.abs(slopes * states), axis=1)]


@np.errstate(all="ignore")
def _fault(e: Equations, states: Floats, known: Mapping[Term, float], counted: Any) -> str | None:
    """Name the part at which a formula stops being finite, taking some terms' values as `known`."""
    formulas, idle = _formulas(e), e.ranges[len(e.x) :].mean(axis=1)
    values: dict[Term, Any] = dict(zip([*e.x, *e.u], [*states.T, *idle], strict=True)) | dict(known)
    for term in in_order([term for _, term in formulas]):
        if term not in values:
            given = [np.asarray(values[argument], float) for argument in term.arguments]
            values[term] = NUMPY[term.operation](*given) if given else term.value

    def broken(term: Term) -> Any:
        return ~np.isfinite(values[term]) & counted

    for place, part in formulas:
        for i in np.flatnonzero(broken(part))[:1]:
            while below := [argument for argument in part.arguments if broken(argument)[i]]:
                part = below[0]
            cause = part.arguments[-1] if part.operation == "divide" else part
            used = zip(e.x, states[i], depends([cause], e.x), strict=True)
            where = ", ".join(f"{x.value} = {value:.4g}" for x, value, named in used if named)
            return f"{place}: {as_text(part).replace(' / ', '/')} is undefined at {where}"
    return None
