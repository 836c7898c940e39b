"""Derivatives of terms, and how a term depends on chosen variables."""

import math
from collections.abc import Callable, Collection, Sequence

from kernelrl.models.symbolic.terms import Term, apply, as_term, in_order

__all__ = ["along", "degree", "depends", "jacobian"]

#: The derivative of y = operation(a) with respect to a.
_SLOPES: dict[str, Callable[[Term, Term], Term]] = {
    "negative": lambda a, y: as_term(-1),
    "abs": lambda a, y: apply("sign", a),
    "sqrt": lambda a, y: 0.5 / apply("max", y, 1e-100),  # so that v * sqrt(v * v) has a slope at 0
    "exp": lambda a, y: y,
    "log": lambda a, y: 1 / a,
    "sin": lambda a, y: apply("cos", a),
    "cos": lambda a, y: -apply("sin", a),
    "tan": lambda a, y: 1 + y * y,
    "asin": lambda a, y: 1 / (1 - a * a) ** 0.5,
    "acos": lambda a, y: -1 / (1 - a * a) ** 0.5,
    "atan": lambda a, y: 1 / (1 + a * a),
    "sinh": lambda a, y: apply("cosh", a),
    "cosh": lambda a, y: apply("sinh", a),
    "tanh": lambda a, y: 1 - y * y,
}


def along(terms: Sequence[Term], inputs: Sequence[Term], rates: Sequence[Term]) -> list[Term]:
    """Return how fast the terms change when the inputs change at these rates (forward mode)."""
    zero = as_term(0)
    change = dict(zip(inputs, rates, strict=True))
    for term in in_order(terms):
        if term not in change:
            below = [change[argument] for argument in term.arguments]
            change[term] = zero if all(d.equals(0) for d in below) else _chain_rule(term, below)
    return [change[term] for term in terms]


def jacobian(terms: Sequence[Term], inputs: Sequence[Term]) -> list[list[Term]]:
    """Return the derivatives, with a row for each term and a column for each input."""
    columns = [along(terms, [variable], [as_term(1)]) for variable in inputs]
    return [[column[i] for column in columns] for i in range(len(terms))]


def _chain_rule(term: Term, changes: list[Term]) -> Term:
    if term.operation in _SLOPES:
        return _SLOPES[term.operation](term.arguments[0], term) * changes[0]
    a, b, da, db = term.arguments[0], term.arguments[-1], changes[0], changes[-1]
    match term.operation:
        case "add" | "subtract":
            return apply(term.operation, da, db)
        case "multiply" if a is b:
            return 2 * (a * da)
        case "multiply":
            return da * b + a * db
        case "divide":
            return (da - term * db) * (1 / b)
        case "power":
            return b * a ** (b - 1) * da + term * apply("log", a) * db
        case "atan2":
            return (b * da - a * db) / (a * a + b * b)
        case "min" | "max":
            return apply("where", a < b if term.operation == "min" else a > b, da, db)
        case "where":
            return apply("where", a, changes[1], changes[2])
    return as_term(0)


def degree(term: Term, inputs: Collection[Term]) -> float:
    """Return the term's degree as a polynomial in the inputs, or infinity if it is not one."""
    found: dict[Term, float] = dict.fromkeys(inputs, 1)
    for part in in_order([term]):
        below = [found[argument] for argument in part.arguments]
        if not any(below):
            found.setdefault(part, 0)
        elif part.operation == "multiply":
            found[part] = sum(below)
        else:
            linear = (
                part.operation in ("add", "subtract", "negative")
                or (part.operation == "divide" and not below[1])
                or (part.operation == "where" and not below[0])
            )
            found[part] = max(below) if linear else math.inf
    return found[term]


def depends(terms: Sequence[Term], inputs: Sequence[Term]) -> list[bool]:
    """Return, for each input, whether any of the terms uses it."""
    used = set(in_order(terms))
    return [variable in used for variable in inputs]
