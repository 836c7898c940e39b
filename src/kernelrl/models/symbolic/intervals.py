"""Interval arithmetic on terms: bounds on a formula over a box, as terms that can be compiled.

Rounding is to nearest, not outward. A formula that may be undefined or unbounded somewhere in the
box gets the bounds ±HUGE, which stay finite so that a product with 0 is still a number.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial, reduce
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from kernelrl.models.symbolic.terms import (
    OPERATIONS,
    Term,
    apply,
    as_term,
    in_order,
    substitute,
    variables,
)

__all__ = [
    "HUGE",
    "Box",
    "Interval",
    "by_branch",
    "enclose",
    "every",
    "greatest",
    "jumps",
    "least",
    "some",
    "switches",
]

HUGE = 1e100
_SWITCHES = "less", "less_equal", "equal", "floor", "atan2"
_MOST_SPLITS, _MOST_FACTORS = 2, 8


class Interval(NamedTuple):
    """The numbers from `low` to `high`. It is a point if they are the same term."""

    low: Term
    high: Term

    @classmethod
    def around(cls, centre: Any, radius: Any = 0) -> "Interval":
        return cls(as_term(centre) - radius, as_term(centre) + radius)

    @property
    def magnitude(self) -> Term:
        """The largest absolute value."""
        return abs(self.low) if self.low is self.high else greatest(-self.low, self.high)


#: Bounds on some terms, usually variables. Any other variable stands for itself.
Box = Mapping[Term, Interval]


def least(*terms: Any) -> Term:
    """Return the minimum. It is NaN if the last term is."""
    return reduce(OPERATIONS["min"], dict.fromkeys(map(as_term, terms)))


def greatest(*terms: Any) -> Term:
    """Return the maximum. It is NaN if the last term is."""
    return reduce(OPERATIONS["max"], dict.fromkeys(map(as_term, terms)))


def every(conditions: Iterable[Term]) -> Term:
    """Return whether all hold, leaving out those that are known to."""
    return _joined("logical_and", conditions, 1)


def some(conditions: Iterable[Term]) -> Term:
    """Return whether any holds, leaving out those that are known not to."""
    return _joined("logical_or", conditions, 0)


def _joined(operation: str, conditions: Iterable[Term], neutral: int) -> Term:
    unknown = [condition for condition in conditions if not condition.equals(neutral)]
    if any(condition.equals(1 - neutral) for condition in unknown):
        return as_term(1 - neutral)
    return reduce(OPERATIONS[operation], unknown) if unknown else as_term(neutral)


@np.errstate(all="ignore")
def enclose(terms: Sequence[Term], box: Box) -> list[Interval]:
    """Return the natural interval extension: bounds that hold everywhere in the box."""
    found = dict(box)
    for term in in_order(terms, box):
        if term in found:
            continue
        parts = [found[argument] for argument in term.arguments]
        if all(part.low is part.high for part in parts):
            value = apply(term.operation, *(part.low for part in parts)) if parts else term
            found[term] = Interval(value, value)
        elif max((factors := _factors(term, found)).values()) > 1:
            powers = (_whole_power(found[factor], n) for factor, n in factors.items())
            found[term] = reduce(_product, powers)
        else:
            found[term] = _RULES[term.operation](*parts)
    return [found[term] for term in terms]


def switches(terms: Sequence[Term]) -> list[Term]:
    """Return the parts of these terms that can jump. Derivatives do not show that."""
    return [term for term in in_order(terms) if term.operation in _SWITCHES]


def jumps(parts: Sequence[Term], box: Box) -> Term:
    """Return whether any of these `switches` may jump within the box."""
    return some(
        high - low > (6 if part.operation == "atan2" else 0)
        for part, (low, high) in zip(parts, enclose(parts, box), strict=True)
    )


def by_branch(term: Term, box: Box, bound: Callable[[Term], Term]) -> Term:
    """Return a lower `bound` of a term, taken on either side of the place where an angle wraps.

    Taken at once, an angle on both sides of that place would seem to have any value.
    """
    floors = [part for part in switches([term]) if part.operation == "floor"]
    if not 0 < len(floors) <= _MOST_SPLITS:
        return bound(term)
    turns, counts = enclose(floors, box), variables(len(floors))
    branch = bound(substitute([term], dict(zip(floors, counts, strict=True)))[0])
    sides = [substitute([branch], dict(zip(counts, n, strict=True)))[0] for n in product(*turns)]
    once = every(high - low <= 1 for low, high in turns)
    return apply("where", once, least(*sides), enclose([term], box)[0].low)


def _provided(defined: Term, bounds: Interval) -> Interval:
    low, high = bounds
    return Interval(apply("where", defined, low, -HUGE), apply("where", defined, high, HUGE))


def _hull(*values: Term) -> Interval:
    return Interval(least(*values), greatest(*values))


def _rising(operation: str, a: Interval) -> Interval:
    return Interval(apply(operation, a.low), apply(operation, a.high))


def _capped(a: Interval) -> Interval:
    return Interval(*(least(HUGE, greatest(-HUGE, end)) for end in a))


def _absolute(a: Interval) -> Interval:
    return Interval(a.magnitude if a.low is a.high else greatest(0, -a.high, a.low), a.magnitude)


def _product(a: Interval, b: Interval) -> Interval:
    for factor, other in (a, b), (b, a):
        if factor.low is factor.high and factor.low.operation == "number":
            return Interval(
                *(factor.low * end for end in other[:: 1 if factor.low.value > 0 else -1])
            )
    return _hull(*(p * q for p in a for q in b))


def _factors(term: Term, found: Box) -> Counter[Term]:
    """Count a short product's factors, so that `m * v * v` is seen to hold a square."""
    factors, waiting = Counter[Term](), [term]
    while waiting:
        part = waiting.pop()
        varies = part is term or found[part].low is not found[part].high
        if (
            varies
            and part.operation == "multiply"
            and factors.total() + len(waiting) < _MOST_FACTORS
        ):
            waiting += part.arguments
        else:
            factors[part] += 1
    return factors


def _whole_power(a: Interval, n: int) -> Interval:
    return Interval(*(end**n for end in (a if n % 2 else _absolute(a))))


def _quotient(a: Interval, b: Interval) -> Interval:
    return _provided((b.low > 0) | (b.high < 0), _product(a, Interval(1 / b.high, 1 / b.low)))


def _wave(name: str, slope: str, a: Interval) -> Interval:
    """Use sin(m + t) = sin m cos t + cos m sin t, with 1 - t²/2 <= cos t <= 1 and |sin t| <= t."""
    middle, radius = 0.5 * (a.low + a.high), least(4, 0.5 * (a.high - a.low))
    value, swing = apply(name, middle), abs(apply(slope, middle)) * radius
    low, high = _hull(value, value * (1 - 0.5 * radius * radius))
    wide = radius > 3
    low, high = greatest(-1, low - swing), least(1, high + swing)
    return Interval(apply("where", wide, -1, low), apply("where", wide, 1, high))


def _tangent(a: Interval) -> Interval:
    turns = [apply("floor", end / math.pi + 0.5) for end in a]
    return _provided(apply("equal", *turns), _rising("tan", a))


def _angle(y: Interval, x: Interval) -> Interval:
    low, high = _hull(*(apply("atan2", p, q) for p in y for q in x))
    cut = (x.low <= 0) & (y.low <= 0) & (y.high >= 0)
    return Interval(apply("where", cut, -math.pi, low), apply("where", cut, math.pi, high))


def _truth(a: Interval) -> Interval:
    """Return whether a condition is sure to hold, and whether it may."""
    return Interval((a.low > 0) | (a.high < 0), (a.low < 0) | (a.high > 0))


def _choice(condition: Interval, yes: Interval, no: Interval) -> Interval:
    sure, may = _truth(condition)
    either = least(yes.low, no.low), greatest(yes.high, no.high)
    ends = zip(yes, either, no, strict=True)
    return Interval(*(apply("where", sure, a, apply("where", may, b, c)) for a, b, c in ends))


def _endwise(operation: str, a: Interval, b: Interval) -> Interval:
    return Interval(apply(operation, a.low, b.low), apply(operation, a.high, b.high))


def _crosswise(operation: str, a: Interval, b: Interval) -> Interval:
    return Interval(apply(operation, a.high, b.low), apply(operation, a.low, b.high))


_RULES: dict[str, Callable[..., Interval]] = {
    **{name: partial(_rising, name) for name in ("floor", "atan", "tanh")},
    **{name: partial(_endwise, name) for name in ("add", "min", "max")},
    **{name: partial(_crosswise, name) for name in ("less", "less_equal")},
    "negative": lambda a: Interval(-a.high, -a.low),
    "subtract": lambda a, b: Interval(a.low - b.high, a.high - b.low),
    "multiply": _product,
    "divide": _quotient,
    "abs": _absolute,
    "sqrt": lambda a: _provided(a.low >= 0, _rising("sqrt", a)),
    "log": lambda a: _provided(a.low > 0, _rising("log", a)),
    "exp": lambda a: _rising("exp", Interval(*(least(math.log(HUGE), end) for end in a))),
    "power": lambda a, b: _provided(a.low >= 0, _capped(_hull(*(p**q for p in a for q in b)))),
    "sin": partial(_wave, "sin", "cos"),
    "cos": partial(_wave, "cos", "sin"),
    "tan": _tangent,
    "asin": lambda a: _provided(a.magnitude <= 1, _rising("asin", a)),
    "acos": lambda a: _provided(a.magnitude <= 1, Interval(*_rising("acos", a)[::-1])),
    "atan2": _angle,
    "sinh": lambda a: _capped(_rising("sinh", a)),
    "cosh": lambda a: _capped(_rising("cosh", _absolute(a))),
    "equal": lambda a, b: Interval(
        (a.high <= b.low) & (b.high <= a.low), (a.low <= b.high) & (b.low <= a.high)
    ),
    "logical_not": lambda a: Interval(~_truth(a).high, ~_truth(a).low),
    "logical_and": lambda a, b: _endwise("logical_and", _truth(a), _truth(b)),
    "logical_or": lambda a, b: _endwise("logical_or", _truth(a), _truth(b)),
    "where": _choice,
}
