"""Round the corners of a system's formulas, as far as an integrator and Newton's method need."""

from collections.abc import Sequence

import numpy as np

from kernelrl.checks import Floats
from kernelrl.models.symbolic.calculus import along, depends
from kernelrl.models.symbolic.definition import Equations
from kernelrl.models.symbolic.native import compile_terms
from kernelrl.models.symbolic.terms import (
    OPERATIONS,
    Term,
    apply,
    as_term,
    in_order,
    substitute,
    variables,
)

__all__ = ["sampled", "smooth_cost", "smooth_rates", "spread", "sticking"]

_POINTS = 256
_RAMP = 1.5  # a switch's width, in the distances that its own jump covers in one step
_ROUNDING = 2e-3  # of a kink, as a share of its argument's spread


def sampled(e: Equations, terms: Sequence[Term], points: Floats | None = None) -> Floats:
    """Return the terms (points, terms), by default all over the ranges, with 0 for undefined."""
    points = e.draw(_POINTS) if points is None else points
    values = compile_terms(e.variables, terms)(points) if terms else np.zeros((len(points), 0))
    return np.where(np.isfinite(values), values, 0.0)


def spread(e: Equations, terms: Sequence[Term]) -> Floats:
    """Return how far each term varies over the ranges; if it does not, its size, or else 1."""
    values = sampled(e, terms)
    low, high = np.quantile(values, [0.05, 0.95], axis=0)
    sizes = np.where(high > low, high - low, np.abs(values).max(axis=0))
    return np.where(sizes > 0, sizes, 1.0)


def smooth_rates(e: Equations, step: Term) -> list[Term]:
    """Return the rates with each switch that can stick turned into a ramp that a step resolves.

    Such a switch drives its own argument back to zero, as dry friction does, and an integrator
    would chatter about it. A steep tanh is flattened likewise. A tangent becomes a quotient.
    """
    jumps = {} if e.discrete else _restoring_jumps(e)
    new: dict[Term, Term] = {}
    soft: set[Term] = set()
    for term in in_order(e.rates):
        below = [new[argument] for argument in term.arguments]
        if term in jumps and term.operation == "tanh":
            new[term] = apply("tanh", below[0] / apply("max", 1, _RAMP * jumps[term] * step / 4))
        elif term in jumps:
            width = _RAMP * jumps[term] * step
            new[term] = apply("clip", 0.5 + (below[1] - below[0]) * (1 / width), 0, 1)
            soft.add(term)
        elif term.operation.startswith("logical_") and not soft.isdisjoint(term.arguments):
            a, b = below[0], below[-1]
            forms = {"logical_and": a * b, "logical_or": a + b - a * b, "logical_not": 1 - a}
            new[term] = forms[term.operation]
            soft.add(term)
        elif term.operation == "where" and term.arguments[0] in soft:
            share, yes, no = below
            yes, no = apply("where", share > 0, yes, 0), apply("where", share < 1, no, 0)
            new[term] = share * yes + (1 - share) * no
        else:
            new[term] = _rebuilt(term, below)
    return [new[rate] for rate in e.rates]


def sticking(e: Equations, step: Term) -> tuple[Term, Floats]:
    """Return whether any such switch is on or near its ramp, and how far each rate then jumps."""
    near, sizes = as_term(0), np.zeros(len(e.x))
    for term, jump in ({} if e.discrete else _restoring_jumps(e)).items():
        if term.operation != "tanh":
            near = apply(
                "max", near, abs(term.arguments[1] - term.arguments[0]) < _RAMP * jump * step
            )
            on, off = (substitute(e.rates, {term: value}) for value in (1, 0))
            gaps = sampled(e, [a - b for a, b in zip(on, off, strict=True)])
            sizes = np.maximum(sizes, np.quantile(np.abs(gaps), 0.9, axis=0))
    return near, sizes


def smooth_cost(e: Equations, cost: Term) -> tuple[Term, Term, dict[Term, Term]]:
    """Return a cost with |a| as √(a² + δ²), a surrogate of it, and the surrogate's constants.

    In the surrogate |a| is the parabola (a²/s + s)/2, which touches it from above where s is that
    root. Its curvature makes Newton's method iteratively reweighted least squares.
    """
    moved = [*e.x, *e.u, *e.previous]
    kinks = {
        term: term.arguments[0] - (term.arguments[1] if term.operation != "abs" else 0)
        for term in in_order([cost])
        if term.operation in ("abs", "min", "max") and any(depends([term], moved))
    }
    roundings = dict(zip(kinks, _ROUNDING * spread(e, list(kinks.values())), strict=True))
    smooth: dict[Term, Term] = {}
    surrogate: dict[Term, Term] = {}
    constants: dict[Term, Term] = {}
    for term in in_order([cost]):
        [root] = variables(1)
        for new in smooth, surrogate:
            below = [new[argument] for argument in term.arguments]
            if term not in kinks:
                new[term] = _rebuilt(term, below)
                continue
            a, b = (below[0], -below[0]) if term.operation == "abs" else below
            square = ((a - b) / 2) ** 2 + float(roundings[term]) ** 2
            size = constants.setdefault(root, apply("sqrt", square))
            size = size if new is smooth else (square / root + root) / 2
            new[term] = (a + b) / 2 + (-size if term.operation == "min" else size)
    return smooth[cost], surrogate[cost], constants


def _rebuilt(term: Term, below: list[Term]) -> Term:
    if term.operation == "tan":  # these two run on vector instructions
        return apply("sin", *below) / apply("cos", *below)
    return OPERATIONS[term.operation](*below) if below else term


def _restoring_jumps(e: Equations) -> dict[Term, float]:
    """Return the switches that lower their own arguments' rates on turning on, and by how much."""
    falls: dict[Term, Term] = {}
    for term in in_order(e.rates):
        if term.operation in ("less", "less_equal", "tanh"):
            steep = term.operation == "tanh"
            argument = term.arguments[0] if steep else term.arguments[1] - term.arguments[0]
            off, on = (
                along([argument], e.x, substitute(e.rates, {term: value}))[0]
                for value in (-1 if steep else 0, 1)
            )
            falls[term] = off - on
    sizes = np.quantile(sampled(e, list(falls.values())), 0.9, axis=0)
    return {term: float(size) for term, size in zip(falls, sizes, strict=True) if size > 0}
