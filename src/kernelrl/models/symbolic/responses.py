"""Offset, overshoot and settling time of the outputs that a cost tracks."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from kernelrl.checks import Floats
from kernelrl.models.symbolic.definition import Equations
from kernelrl.models.symbolic.native import compile_terms
from kernelrl.models.symbolic.tracking import Tracked, principal

__all__ = ["Response", "Transient", "responses"]

_SHORTEST = 10  # samples in a stretch that is judged
_TAIL = 0.2  # the share of a stretch in which it counts as steady
_BAND = 0.02  # for settling, as a share of the step
_RIPPLE, _SWITCHED_RIPPLE = 0.05, 0.2  # the most that may last, as shares of the span
_LEAST_DISTANCE = 0.05  # of the span; a nearer start, or one that strays first, makes no step


class Transient(NamedTuple):
    """One output over one stretch in which signals and unknowns stand still.

    Attributes:
        start: the time at which the stretch begins.
        step: how far the set-point moved then, or at first how far away it lay; or 0.
        offset: the mean of output - set-point over the stretch's last fifth.
        overshoot: how far the output passed the set-point, as a share of the step; or NaN.
        settling_time: from when it stays near its final value: within 2% of the step (or of the
            span), or within a lasting ripple of up to 5% of the span (20% if a control switches).
            Infinite if it never does.
        peak: the largest error.
    """

    run: int
    start: float
    step: float
    offset: float
    overshoot: float
    settling_time: float
    peak: float


@dataclass(frozen=True, repr=False)
class Response:
    """How one output followed its set-point.

    Attributes:
        outputs, setpoints: (n, T), at the start of each sample.
        span: how far the set-point may move or, if it is fixed, the output.
        transients: none if the set-point never stands still.
    """

    name: str
    outputs: Floats
    setpoints: Floats
    span: float
    rms_error: float
    transients: list[Transient]

    @property
    def offset(self) -> float:
        """The largest offset of any transient, without its sign; NaN if there is none."""
        return self._worst("offset")

    @property
    def overshoot(self) -> float:
        """The largest overshoot, as a share of its step."""
        return self._worst("overshoot")

    @property
    def settling_time(self) -> float:
        """The longest settling time."""
        return self._worst("settling_time")

    def figures(self) -> dict[str, Any]:
        """Return the worst figures as plain JSON, with null for one that is not finite."""
        names = "offset", "overshoot", "settling_time", "rms_error", "span"
        numbers = {name: float(getattr(self, name)) for name in names}
        return {name: number if np.isfinite(number) else None for name, number in numbers.items()}

    def __repr__(self) -> str:
        if not self.transients:
            return f"{self.name} follows its set-point with an RMS error of {self.rms_error:.3g}."
        offset = float(f"{self.offset:.2g}")
        parts = [f"an offset of {offset:g} ({self.offset / self.span:.2%} of the range)"]
        if np.isfinite(self.overshoot):
            parts.append(f"an overshoot of {self.overshoot:.1%}")
        if np.isfinite(self.settling_time):
            last = f"a settling time of {self.settling_time:.4g}"
            return f"At worst, {self.name} has {', '.join(parts)} and {last}."
        late = sum(np.isinf(transient.settling_time) for transient in self.transients)
        return (
            f"At worst, {self.name} has {' and '.join(parts)}. It did not settle in {late} of "
            f"{len(self.transients)} transients."
        )

    def _worst(self, name: str) -> float:
        values = [abs(getattr(transient, name)) for transient in self.transients]
        return max((value for value in values if not np.isnan(value)), default=np.nan)


def responses(e: Equations, points: Floats) -> dict[str, Response]:
    """Return those of the `principal` outputs, by name.

    `points` (n, T, variables) has the values of the system's variables in each sample.
    """
    first = len(e.ranges)
    given = points[:, :, first : first + len(e.signals) + len(e.unknowns)]
    found: dict[str, Response] = {}
    for item in principal(e):
        evaluate = compile_terms(e.variables, [item.output, item.setpoint])
        outputs, setpoints = evaluate(points.reshape(-1, points.shape[2])).T.reshape(
            2, *points.shape[:2]
        )
        errors = _short_way(outputs - setpoints, item.period)
        transients = [
            _transient(e, item, run, start, errors[run, start:stop], setpoints[run])
            for run in range(len(points))
            for start, stop in _stretches(given[run], setpoints[run])
        ]
        rms = float(np.sqrt(np.mean(errors**2)))
        response = Response(item.name, outputs, setpoints, item.span or 1.0, rms, transients)
        found.setdefault(item.name, response)
    return found


def _short_way(gaps: Any, period: float) -> Any:
    return gaps - period * np.rint(gaps / period) if period else gaps


def _stretches(given: Floats, setpoints: Floats) -> list[tuple[int, int]]:
    """Cut a run at the steps of its set-point, and of those inputs that seldom move."""
    changes = np.diff(given, axis=0) != 0
    seldom = changes.sum(axis=0) * _SHORTEST <= len(given)
    cuts = changes[:, seldom].any(axis=1) | (np.diff(setpoints) != 0)
    edges = [0, *(np.flatnonzero(cuts) + 1).tolist(), len(given)]
    return [(start, stop) for start, stop in pairwise(edges) if stop - start >= _SHORTEST]


def _ripple(e: Equations, wander: Floats, span: float) -> float:
    """Return a band for what lasts. Noise and switching need half a stretch to show their size."""
    switched = any(actuator.values for actuator in e.actuators)
    lasting = wander[-round(_TAIL * len(wander)) :].max()
    if switched or e.noise[0] or any(sensor.noise for sensor in e.sensors):
        lasting = min(wander[len(wander) // 2 :].max(), 3 * lasting)  # beyond that it is a trend
    return min(1.5 * lasting, span * (_SWITCHED_RIPPLE if switched else _RIPPLE))


def _transient(
    e: Equations, item: Tracked, run: int, start: int, errors: Floats, setpoints: Floats
) -> Transient:
    peak = float(np.abs(errors).max())
    if start:
        step = float(_short_way(setpoints[start] - setpoints[start - 1], item.period))
        step *= bool(setpoints[start - 1] == setpoints[max(start - 2, 0)])  # a ramp's end is none
    else:
        step = -float(errors[0])
        step *= abs(step) >= max(_LEAST_DISTANCE * item.span, peak / 2)
    if item.period:
        errors = np.unwrap(errors[::-1], period=item.period)[::-1]
    steady = len(errors) - round(_TAIL * len(errors))
    offset = float(errors[steady:].mean())
    size, wander = abs(step) or item.span, np.abs(errors - offset)
    band = max(_BAND * size, _ripple(e, wander, item.span))
    last = np.flatnonzero(~(wander <= band)).max(initial=-1)
    settling = np.inf if last >= steady else float(last + 1) * e.sample_time
    overshoot = max(float((errors / step).max()), 0.0) if step else np.nan
    return Transient(run, start * e.sample_time, step, offset, overshoot, settling, peak)
