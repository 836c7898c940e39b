"""Time traces of a closed loop, against its set-points and limits."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from kernelrl.checks import Floats
from kernelrl.models.symbolic.definition import Equations
from kernelrl.models.symbolic.native import compile_terms
from kernelrl.models.symbolic.simulation import Simulation
from kernelrl.models.symbolic.terms import Term, apply
from kernelrl.models.symbolic.tracking import principal
from kernelrl.reporting.style import FORBIDDEN, INK, PALETTE, key, label

__all__ = ["Trace", "draw", "traces"]

_MOST_POINTS = 3000  # in one line
_NEAR = 1.0  # a limit is shown if it lies within this many heights of the lines


@dataclass(frozen=True, eq=False)
class Trace:
    """One quantity to be drawn against time.

    Attributes:
        role: "output" if it is tracked, "control", "state", "input" or "margin".
        limits: what it may not pass below and above; infinite where there is nothing.
        covers: the barriers that those limits show.
    """

    name: str
    role: str
    term: Term
    setpoint: Term | None = None
    limits: tuple[float, float] = (-np.inf, np.inf)
    period: float = 0.0
    covers: tuple[int, ...] = ()


def traces(runs: Simulation) -> list[Trace]:
    """Return all that is worth drawing, the tracked outputs and the controls first."""
    e = runs.system.equations
    found = [_limited(e, t.name, "output", t.output, t.setpoint, t.period) for t in principal(e)]
    for control, (low, high) in zip(e.u, e.ranges[len(e.x) :].tolist(), strict=True):
        found.append(Trace(control.value, "control", control, limits=(low, high)))
    shown = {trace.name for trace in found}
    for name, term, period in _seen(e):
        found += [] if name in shown else [_limited(e, name, "state", term, None, period)]
    drawn = {trace.setpoint for trace in found}
    moving = np.ptp(runs.unknowns, axis=1).any(axis=0)
    inputs = [*e.signals, *(v for v, flag in zip(e.unknowns, moving, strict=True) if flag)]
    found += [Trace(v.value, "input", v) for v in inputs if v not in drawn]
    covered = {j for trace in found for j in trace.covers}
    margins: dict[str, Term] = {}
    for j, (text, barrier) in enumerate(zip(e.labels, e.barriers, strict=True)):
        if j not in covered:
            margins[text] = apply("min", margins[text], barrier) if text in margins else barrier
    return found + [Trace(text, "margin", h, limits=(0.0, np.inf)) for text, h in margins.items()]


def _seen(e: Equations) -> Iterator[tuple[str, Term, float]]:
    """Yield the states; but those of a discrete system are abstract, so there yield the sensors."""
    if e.discrete and e.sensors:
        yield from ((sensor.name, sensor.reading, 0.0) for sensor in e.sensors)
    else:
        for state, ends, periodic in zip(e.x, e.ranges, e.periodic, strict=False):
            yield state.value, state, float(np.ptp(ends)) * periodic


def _limited(
    e: Equations, name: str, role: str, term: Term, setpoint: Term | None, period: float
) -> Trace:
    """Return a trace whose limits are the zeros of the barriers that are affine in it alone."""
    values, *barriers = compile_terms(e.variables, [term, *e.barriers])(e.draw(32)).T
    low, high, covers = -np.inf, np.inf, []
    for j, heights in enumerate(barriers):
        if np.isfinite([values, heights]).all() and values.std() > 0 and heights.std() > 0:
            slope = np.cov(values, heights)[0, 1] / values.var(ddof=1)
            if (heights - slope * values).std() < 1e-9 * heights.std():
                zero = float(values.mean() - heights.mean() / slope)
                low, high = (max(low, zero), high) if slope > 0 else (low, min(high, zero))
                covers.append(j)
    return Trace(name, role, term, setpoint, (low, high), period, tuple(covers))


def draw(trace: Trace, runs: Simulation, chosen: Mapping[str, int], ax: Axes) -> None:
    """Draw the runs that are `chosen` under their captions, with what is out of bounds in grey."""
    e, entries = runs.system.equations, {}
    terms = [trace.term] if trace.setpoint is None else [trace.term, trace.setpoint]
    evaluate, times = compile_terms(e.variables, terms), runs.times[:-1]
    style = "steps-post" if trace.role in ("control", "input") else "default"
    targets: list[Floats] = []
    look: dict[str, Any]
    for order, (caption, run) in enumerate(chosen.items()):
        values, *setpoints = evaluate(runs.points([run])[0]).T
        look = {"color": PALETTE[order % 6], "lw": 1.0 if order else 1.5, "zorder": 3 - order / 10}
        (entries[caption],) = ax.plot(*_line(times, values, trace.period), ds=style, **look)
        targets += [new for new in setpoints if not any((new == old).all() for old in targets)]
    if len(chosen) == 1 or trace.role != "output":
        entries = {}
    for values in targets:
        look = {"color": INK, "lw": 0.9, "ls": "--", "ds": "steps-post", "zorder": 4}
        (entries["set-point"],) = ax.plot(*_line(times, values, trace.period), **look)
    label(ax, "time", "margin" if trace.role == "margin" else trace.name)
    ax.set_xlim(0, runs.times[-1])
    _shade(ax, trace)
    if entries:
        key(ax, entries)


def _line(times: Floats, values: Floats, period: float) -> tuple[Floats, Floats]:
    """Return a line that is thinned to each bin's extremes, and broken where an angle wraps."""
    if (width := 2 * len(values) // _MOST_POINTS) > 1:
        bins = np.pad(values, (0, -len(values) % width), "edge").reshape(-1, width)
        extremes = np.sort([bins.argmin(axis=1), bins.argmax(axis=1)], axis=0)
        kept = (extremes + width * np.arange(len(bins))).T.ravel().clip(0, len(values) - 1)
        times, values = times[kept], values[kept]
    wraps = np.flatnonzero(np.abs(np.diff(values)) > (period or np.inf) / 2) + 1
    return np.insert(times, wraps, np.nan), np.insert(values, wraps, np.nan)


def _shade(ax: Axes, trace: Trace) -> None:
    """Take in the limits that are near, and name at the edge any that is far."""
    bottom, top = ax.dataLim.intervaly
    reach = _NEAR * (top - bottom) if trace.role == "output" else np.inf
    for limit, height, side in zip(trace.limits, (0.02, 0.98), ("bottom", "top"), strict=True):
        if np.isfinite(limit) and bottom - reach <= limit <= top + reach:
            ax.update_datalim([(0, limit)])
        elif np.isfinite(limit):
            text = f"limit: {limit:.4g}"
            ax.text(0.995, height, text, transform=ax.transAxes, ha="right", va=side, size="small")
    ax.margins(y=0.1)
    ax.autoscale_view(scalex=False)
    bottom, top = ax.get_ylim()
    for start, stop in (bottom, trace.limits[0]), (trace.limits[1], top):
        if start < stop:
            ax.axhspan(start, stop, color=FORBIDDEN, lw=0, zorder=0)
    ax.set_ylim(bottom, top)
