"""One step of validated integration: a box that holds the motion, and bounds on the barriers in it.

If x(0) ∈ X and X + [0, τ] f(B, u) lies inside a box B, then so does x(t) for all t <= τ. That is
the Picard enclosure. It needs no derivative of f, so it holds for friction and other jumps too.
With dh/dt ∈ [a, b] over B, the mean value theorem gives

    h(x(t)) >= max(h(x(0)) + τ min(a, 0),  h(x(τ)) - τ max(b, 0),  inf h(B)).

The end x(τ) comes from a Runge-Kutta step, and has a radius for its error. In a smooth step that
is an embedded estimate. In a `rough` one it is the bound x(τ) ∈ X + τ f(B, u).
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from kernelrl.models.symbolic.calculus import along, degree, depends
from kernelrl.models.symbolic.intervals import (
    HUGE,
    Box,
    Interval,
    by_branch,
    enclose,
    every,
    greatest,
    jumps,
    least,
    switches,
)
from kernelrl.models.symbolic.stepping import at, runge_kutta
from kernelrl.models.symbolic.system import System
from kernelrl.models.symbolic.terms import Term, apply, as_term, dot

__all__ = ["LOST", "Enclosure", "enclosed_step", "lower_bounds"]

#: The value of a barrier that is not a number, or lower still.
LOST = -HUGE
_TOLERANCE = 3e-6  # of one step's estimated error, as a share of the ranges
_FIFTH_STAGE, _GAP = (5 / 32, 7 / 32, 13 / 32, -1 / 32), (2 / 3, -2, -2, -2)
_LEAST_PAD = 1e-12  # of the ranges


class Enclosure(NamedTuple):
    """The result of a step. Nothing in it holds unless it is `valid`."""

    x: list[Term]
    radius: list[Term]  # of the error in x
    ends: list[Term]  # lower bounds on the barriers at the end
    dips: list[Term]  # and all through the step
    rising: list[Term]  # whether each holds, and is sure not to fall
    valid: Term
    smooth: Term  # whether no rate jumps, and the estimated error is within the tolerance
    pace: Term  # the fastest rate found, in ranges per unit of time


def enclosed_step(
    system: System,
    rates: Sequence[Term],
    radius: Sequence[Term],
    duration: Term,
    rough: Any = 0,
    pace: Any = 0,
) -> Enclosure:
    """Step from the box `system.equations.x` ± radius, under rates in which the control is held.

    The box that is tried allows for rates of at least `pace`.
    """
    e, spans = system.equations, system.span.tolist()
    moved, stages = runge_kutta(lambda y, _: at(system, rates, y), e.x, duration)
    errors = _errors(system, rates, stages, duration)
    speeds = [abs(k) / span for k, span in zip(stages[0], spans, strict=True)]
    pad = 2 * duration * greatest(pace, *speeds) + _LEAST_PAD
    starts = list(map(Interval.around, e.x, radius))
    guess = [Interval.around(x, r + pad * s) for x, r, s in zip(e.x, radius, spans, strict=True)]
    wide, valid = _picard(e.x, rates, starts, guess, duration)
    slopes = enclose(rates, wide)
    fastest = greatest(*(k.magnitude / span for k, span in zip(slopes, spans, strict=True)))
    for i, rate in enumerate(rates if switches(rates) else ()):
        slopes[i] = k = _narrowed(rate, e.x[i], radius[i], slopes[i], wide, duration)
        if switches([rate]):
            moved[i] = apply("where", rough, e.x[i] + 0.5 * duration * (k.low + k.high), moved[i])
    box = {x: _swept(a, k, duration) for x, a, k in zip(e.x, starts, slopes, strict=True)}

    accurate = [error <= _TOLERANCE * span for error, span in zip(errors, spans, strict=True)]
    smooth = every([*accurate, ~jumps(switches(rates), wide)])
    radii = []
    for y, start, k, old, error in zip(moved, starts, slopes, radius, errors, strict=True):
        bound = greatest(y - (start.low + duration * k.low), start.high + duration * k.high - y)
        radii.append(apply("where", rough, bound, old + error))
    first = dict(zip(e.x, starts, strict=True))
    last = dict(zip(e.x, map(Interval.around, moved, radii), strict=True))

    def slope(h: Term) -> Interval:
        return enclose(along([h], e.x, rates), box)[0]

    def dip(h: Term) -> Term:
        before, end, (a, b) = enclose([h], first)[0].low, enclose([h], last)[0].low, slope(h)
        sag = least(end - before - duration * least(0, a), duration * b)
        if degree(h, e.x) < np.inf:
            return end - greatest(0, sag)
        plain = enclose([h], box)[0].low
        broken = jumps(switches([h]), box) | (plain < -(HUGE**0.5))  # as at a pole
        return greatest(plain, end - apply("where", broken, HUGE, greatest(0, sag)))

    dips = [greatest(by_branch(h, box, dip), LOST) for h in e.barriers]
    rising = [
        every([slope(h).low >= 0, ~jumps(switches([h]), box), low >= 0])
        for h, low in zip(e.barriers, dips, strict=True)
    ]
    return Enclosure(moved, radii, lower_bounds(system, last), dips, rising, valid, smooth, fastest)


def lower_bounds(system: System, box: Box) -> list[Term]:
    """Return the least that each barrier can be in a box of states."""
    bounds = (
        by_branch(h, box, lambda side: enclose([side], box)[0].low)
        for h in system.equations.barriers
    )
    return [greatest(bound, LOST) for bound in bounds]


def _errors(
    system: System, rates: Sequence[Term], stages: list[list[Term]], duration: Term
) -> list[Term]:
    """Return the gap to an embedded formula of order 3, or 0 for a step that is exact.

    The formula takes a fifth stage at 3/4 of the step. One at its end would be blind to the error
    in x' = g(y), y' = u. A step is exact if the rates are affine, with A⁴ f = 0.
    """
    x, fifth = system.equations.x, list(rates)
    if all(degree(rate, x) <= 1 for rate in rates):
        for _ in range(4):
            fifth = along(fifth, x, rates)
        if all(derivative.equals(0) for derivative in fifth):
            return fifth
    slopes = list(zip(*stages, strict=True))
    ahead = [y + duration * dot(_FIFTH_STAGE, k) for y, k in zip(x, slopes, strict=True)]
    rows = zip(slopes, at(system, rates, ahead), strict=True)
    return [duration * abs(dot(_GAP, [k - last for k in four])) for four, last in rows]


def _narrowed(
    rate: Term, x: Term, radius: Term, slope: Interval, box: Box, duration: Term
) -> Interval:
    """Narrow the speeds of the bounds x ± radius: beyond a level, only the rates there count.

    The levels are the bounds themselves and x. So where friction holds a speed at 0, its bounds
    close in on that.
    """
    low, high = slope
    for offset, room in (radius, as_term(0)), (as_term(0), radius / duration):
        below = enclose([rate], {**box, x: Interval(box[x].low, x - offset)})[0].low
        above = enclose([rate], {**box, x: Interval(x + offset, box[x].high)})[0].high
        low, high = greatest(low, least(room, below)), least(high, greatest(-room, above))
    return Interval(low, high)


def _swept(start: Interval, rate: Interval, duration: Term) -> Interval:
    low, high = least(0, rate.low), greatest(0, rate.high)
    return Interval(start.low + duration * low, start.high + duration * high)


def _picard(
    x: Sequence[Term],
    rates: Sequence[Term],
    starts: Sequence[Interval],
    guess: Sequence[Interval],
    duration: Term,
) -> tuple[Box, Term]:
    """Return a box, and whether it is sure to hold the motion.

    A state whose rate needs only states that have their bounds gets its own from that rate. So a
    chain of integrators needs no guess, and a feedback loop needs only one.
    """
    needs = np.array([depends([rate], x) for rate in rates])
    box: dict[Term, Interval] = {}
    left, guessed = np.ones(len(x), bool), []

    def swept(i: int) -> Interval:
        return _swept(starts[i], enclose([rates[i]], box)[0], duration)

    while left.any():
        ready = np.flatnonzero(left & ~needs[:, left].any(axis=1))
        if len(ready):
            i = int(ready[0])
        else:
            i = int(np.argmax(left * (1 + needs[left].sum(axis=0) + len(x) * needs.diagonal())))
            guessed.append(i)
        box[x[i]], left[i] = swept(i) if len(ready) else guess[i], False
    inside = ((guess[i].low < swept(i).low) & (swept(i).high < guess[i].high) for i in guessed)
    return box, every(inside)
