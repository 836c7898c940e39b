"""Bounds on a system and its backup laws over many boxes at once, for the proofs of invariance.

A box is an array (2, n, columns), of lower and then upper ends.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.models.symbolic.calculus import depends, jacobian
from kernelrl.models.symbolic.intervals import Box, Interval, enclose, jumps, switches
from kernelrl.models.symbolic.native import Native, compile_terms
from kernelrl.models.symbolic.terms import Term, as_term, variables
from kernelrl.safety.backups import Law
from kernelrl.safety.enclosure import lower_bounds
from kernelrl.safety.momentum import Chart

__all__ = ["Bounds", "Feedback", "MeanValueForm"]


class MeanValueForm(NamedTuple):
    """The mean value form f(x, u) ∈ residual + slopes ((x, u) - anchor), over a region."""

    residual: Floats  # (2, n, d), without the disturbance; it includes any jump in the region
    slopes: Floats  # (2, n, d, d + m)
    analytic: Array  # whether f has no jump in the region, and no corner in the anchor's box


class Feedback(NamedTuple):
    """Bounds on a law over a box of states."""

    controls: Floats  # (2, n, m)
    slopes: Floats  # (2, n, m, d); NaN where the law may jump
    analytic: Array  # whether it has no corner either


class Bounds:
    """A system's interval extensions. States that cannot affect a constraint count as standing.

    Attributes:
        limits: (2, m), within which the backups keep the controls.
        free: the states that no law tries to hold.
    """

    def __init__(self, chart: Chart, limits: Floats) -> None:
        self.system, self.limits, e = chart.system, limits, chart.system.equations
        self.relevant = chart.system.affecting(e.barriers)
        self.free, self.disturbance = chart.free | ~self.relevant, chart.disturbance * self.relevant
        self.terms = [
            r if used else as_term(0) for r, used in zip(e.rates, self.relevant, strict=True)
        ]
        #: Whether the rate of each row's state depends on each column's.
        self.feels = np.array([depends([rate], e.x) for rate in self.terms])
        self._brakes: dict[int, Native] = {}

    def rates(self, states: Floats, controls: Floats) -> Floats:
        """Return bounds (2, n, d) on the rates, under any disturbance."""
        bounds = _ends(self._rates(*states, *controls))
        return bounds + np.array([-self.disturbance, self.disturbance])[:, None]

    def barriers(self, states: Floats) -> Floats:
        """Return lower bounds (n, barriers)."""
        return self._barriers(*states)

    def expansion(self, region: Sequence[Floats], anchor: Sequence[Floats]) -> MeanValueForm:
        """Expand about any point of an anchor. It and the region are boxes (states, controls)."""
        out = self._expansion(*(end for box in (*region, *anchor) for end in box))
        bounds, d = _ends(out[:, :-3]), len(self.terms)
        slopes = bounds[:, :, d:].reshape(2, len(out), d, -1)
        slopes[:, out[:, -1] != 0] = np.nan
        return MeanValueForm(bounds[:, :, :d], slopes, out[:, -3:].sum(axis=1) == 0)

    def feedback(self, law: Law, states: Floats, axes: Floats | None = None) -> Feedback:
        """Return bounds on a law over boxes, each widened by the ellipsoid with some `axes`."""
        n, (m, d) = states.shape[1], law.gain.shape
        axes = np.zeros((1, d, d)) if axes is None else axes
        extent = np.linalg.norm(axes, axis=2)
        if law.brakes:
            out = self._brake(law)(states[0] - extent, states[1] + extent)
            bounds, broken, cornered = _ends(out[:, :-2]), out[:, -2] != 0, out[:, -1] != 0
            wanted, slopes = bounds[:, :, :m], bounds[:, :, m:].reshape(2, n, m, d)
        else:
            gap = self.system.difference(states.mean(axis=0), law.home)
            radius, periods = (states[1] - states[0]) / 2, self.system.periods
            wraps = (periods > 0) & (np.abs(gap) + radius + extent >= periods / 2)
            gap, radius = np.where(wraps, 0, gap), np.where(wraps, periods / 2, radius)
            middle, spread = law.offset + gap @ law.gain.T, radius @ np.abs(law.gain.T)
            spread = spread + np.linalg.norm(law.gain @ axes, axis=2)
            wanted = np.array([middle - spread, middle + spread])
            slopes = np.broadcast_to(law.gain, (2, n, m, d))
            broken = cornered = (wraps & law.gain.any(axis=0)).any(axis=1)
        low, high = self.limits
        linear = ((low <= wanted[0]) & (wanted[1] <= high))[..., None]
        saturated = ((wanted[1] <= low) | (high <= wanted[0]))[..., None]
        either = np.array([np.minimum(slopes[0], 0), np.maximum(slopes[1], 0)])
        slopes = np.where(linear, slopes, np.where(saturated, 0.0, either))
        slopes[:, broken] = np.nan
        analytic = (linear | saturated).all(axis=(1, 2)) & ~cornered & ~broken
        return Feedback(wanted.clip(low, high), slopes, analytic)

    @cached_property
    def _rates(self) -> Native:
        inputs, box = _box(self.system.equations.x, self.system.equations.u)
        return compile_terms(inputs, _flat(enclose(self.terms, box)))

    @cached_property
    def _barriers(self) -> Native:
        inputs, box = _box(self.system.equations.x)
        return compile_terms(inputs, lower_bounds(self.system, box))

    @cached_property
    def _expansion(self) -> Native:
        e = self.system.equations
        (outer, region), (inner, anchor) = _box(e.x, e.u), _box(e.x, e.u)
        slopes = [entry for row in jacobian(self.terms, [*e.x, *e.u]) for entry in row]
        cuts = [part for part in switches(self.terms) if part.operation == "atan2"]
        steps = [part for part in switches(self.terms) if part not in cuts]
        frozen = {**anchor, **dict(zip(steps, enclose(steps, region), strict=True))}
        bounds = [*enclose(self.terms, frozen), *enclose(slopes, region)]
        flags = jumps(steps, region), jumps(switches(slopes), anchor), jumps(cuts, region)
        return compile_terms([*outer, *inner], [*_flat(bounds), *flags])

    def _brake(self, law: Law) -> Native:
        if law.brakes not in self._brakes:
            x, u = self.system.equations.x, law.terms(self.system)
            (inputs, box), slopes = _box(x), [entry for row in jacobian(u, x) for entry in row]
            flags = jumps(switches(u), box), jumps(switches(slopes), box)
            outputs = [*_flat(enclose([*u, *slopes], box)), *flags]
            self._brakes[law.brakes] = compile_terms(inputs, outputs)
        return self._brakes[law.brakes]


def _box(*groups: Sequence[Term]) -> tuple[list[Term], Box]:
    """Return variables for each group's lower and then upper ends, and the box that they make."""
    inputs: list[Term] = []
    box: dict[Term, Interval] = {}
    for group in groups:
        low, high = variables(len(group)), variables(len(group))
        inputs += [*low, *high]
        box |= zip(group, map(Interval, low, high), strict=True)
    return inputs, box


def _flat(bounds: Sequence[Interval]) -> list[Any]:
    return [end for ends in zip(*bounds, strict=True) for end in ends]


def _ends(rows: Floats) -> Floats:
    return np.array(np.split(rows, 2, axis=1))
