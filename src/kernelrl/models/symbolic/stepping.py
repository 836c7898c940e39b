"""Advance a system under a held control, as terms that can be compiled or differentiated."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kernelrl.checks import Floats
from kernelrl.models.symbolic.native import compile_terms
from kernelrl.models.symbolic.system import System
from kernelrl.models.symbolic.terms import Term, apply, as_term, substitute, variables

__all__ = ["advance", "at", "difference", "runge_kutta", "steps_needed", "time_scale"]

MOST_STEPS = 16


def at(
    system: System, terms: Sequence[Term], x: Sequence[Any], u: Sequence[Any] = ()
) -> list[Term]:
    """Return some of the system's terms at another state and control."""
    e = system.equations
    return substitute(terms, dict(zip([*e.x, *e.u], [*x, *u], strict=False)))


def difference(system: System, x: Sequence[Term], other: Sequence[Any]) -> list[Term]:
    """Return x - other, the short way round where a state is periodic."""
    gaps = [a - b for a, b in zip(x, other, strict=True)]
    return [
        gap - period * apply("floor", gap / period + 0.5) if period else gap
        for gap, period in zip(gaps, system.periods.tolist(), strict=True)
    ]


def advance(
    system: System,
    x: Sequence[Term],
    u: Sequence[Term],
    duration: Any,
    steps: int = 1,
    push: Sequence[Any] | None = None,
) -> tuple[list[Term], Term]:
    """Return the state and the discounted cost after some classical Runge-Kutta steps.

    `push` is added to the rates. The other variables stay as they are, and `time` is the start's.
    A discrete system takes one step of its own, whatever the duration.
    """
    e, h = system.equations, as_term(duration) / steps
    added = [*(push or [0] * len(x)), 0]
    if e.discrete:
        *moved, cost = at(system, [*e.rates, e.cost], x, u)
        pushed = [y + e.sample_time * extra for y, extra in zip(moved, added, strict=False)]
        return pushed, e.sample_time * cost

    def slopes(y: list[Term], time: Term) -> list[Term]:
        now = dict(zip([*e.x, *e.u, e.time], [*y[:-1], *u, e.time + time], strict=True))
        *rates, cost = substitute([*e.rates, e.cost], now)
        weighted = cost * apply("exp", -e.discount_rate * time)
        return [rate + extra for rate, extra in zip([*rates, weighted], added, strict=True)]

    y = [*x, as_term(0)]
    for step in range(steps):
        y = runge_kutta(slopes, y, h, step)[0]
    return y[:-1], y[-1]


def runge_kutta(
    slopes: Callable[[list[Term], Term], list[Term]], y: list[Term], h: Term, step: int = 0
) -> tuple[list[Term], list[list[Term]]]:
    """Return y after the classical step of this number, and the slopes of its four stages."""
    k = [slopes(y, step * h)]
    for share in 0.5, 0.5, 1.0:
        ahead = [a + share * h * rate for a, rate in zip(y, k[-1], strict=True)]
        k.append(slopes(ahead, (step + share) * h))
    return [
        a + h * k1 if k1 is k2 is k3 is k4 else a + h / 6 * (k1 + k4 + 2 * (k2 + k3))
        for a, k1, k2, k3, k4 in zip(y, *k, strict=True)
    ], k


def steps_needed(
    system: System, duration: float, tolerance: float, least: int = 1, most: int = MOST_STEPS
) -> int:
    """Return how many Runge-Kutta steps cross `duration` to within this share of the ranges.

    That is `least` times a power of two, judged by halving the step at nine in ten sampled states.
    It is above `most` only if that many are not enough.
    """
    e, [length] = system.equations, variables(1)
    if e.discrete:
        return 1
    step = compile_terms([*e.variables, length], advance(system, e.x, e.u, length)[0])
    starts, controls = system.sample(128), system.sample_controls(128, seed=1)
    others = e.draw(128, seed=2)[:, len(e.ranges) :]

    def ends(steps: int) -> Any:
        states, rest, h = starts, others.copy(), np.full((len(starts), 1), duration / steps)
        for _ in range(steps):
            states = step(states, controls, rest, h)
            rest[:, -1:] += h  # the time
        return states

    steps = least
    while steps <= most:
        with np.errstate(all="ignore"):
            errors = (np.abs(ends(steps) - ends(2 * steps)) / system.span).max(axis=1)
        if (errors <= tolerance).mean() >= 0.9:
            break
        steps *= 2
    return steps


def time_scale(system: System, controls: Floats | None = None) -> tuple[float, float]:
    """Return how long the fastest and the slowest state typically take to cross their ranges.

    `controls` are typical ones; by default they are drawn from their ranges.
    """
    controls = system.sample_controls(512, seed=1) if controls is None else controls
    e, states = system.equations, system.sample(len(controls))
    others = e.draw(len(controls), seed=2)[:, len(e.ranges) :]
    rates = compile_terms(e.variables, e.rates)(states, controls, others)
    speeds = np.abs((rates - states) / e.sample_time if e.discrete else rates)
    typical = np.quantile(speeds, 0.75, axis=0)
    times = system.span[typical > 0] / typical[typical > 0]
    return (times.min(), times.max()) if len(times) else (system.sample_time,) * 2
