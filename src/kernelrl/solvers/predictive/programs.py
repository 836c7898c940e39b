"""A system's formulas as the four programs that the loops run on the lanes."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from kernelrl.checks import Floats
from kernelrl.models.symbolic.calculus import jacobian
from kernelrl.models.symbolic.definition import Equations
from kernelrl.models.symbolic.program import Program
from kernelrl.models.symbolic.terms import Term, apply, as_term, dot, substitute, variables
from kernelrl.solvers.predictive.integrators import integration_step
from kernelrl.solvers.predictive.settings import Scales, carries_controls
from kernelrl.solvers.predictive.smoothing import smooth_cost, smooth_rates, sticking

__all__ = ["Factor", "Formulas", "features", "ramps", "readings"]


class Factor(NamedTuple):
    """The entries of a matrix C that are not 0, row by row, and the program that computes them."""

    program: Program
    rows: list[int]
    columns: list[int]


def ramps(e: Equations) -> list[bool]:
    """Return, for each control, whether plans move it evenly through a stage."""
    return [used and not a.values for used, a in zip(carries_controls(e), e.actuators, strict=True)]


def readings(e: Equations) -> list[Term]:
    """Return what the sensors read, or the states if there are none."""
    return [sensor.reading for sensor in e.sensors] or e.x


def features(e: Equations) -> list[Term]:
    """Return the states and the signals in units of their ranges, with angles on circles."""
    terms: list[Term] = []
    ranges = np.vstack([e.ranges[: len(e.x)], e.signal_ranges]).tolist()
    for i, (variable, (low, high)) in enumerate(zip([*e.x, *e.signals], ranges, strict=True)):
        place = (variable - low) / (high - low)
        turn = [apply(f, 2 * math.pi * place) / (2 * math.pi) for f in ("cos", "sin")]
        terms += turn if i < len(e.x) and e.periodic[i] else [place]
    return terms


class Formulas:
    """The model with its undeclared loads, in the rows of `Work.lanes`.

    Attributes:
        rows: the variables of each of those fields, in order.
    """

    def __init__(self, e: Equations, loads: Floats, scales: Scales) -> None:
        self.e, n, m = e, len(e.x), len(e.u)
        disturbances = variables(loads.shape[1])
        self.rows = {
            "hidden": [*e.unknowns, *disturbances],
            "x": e.x,
            "paid": variables(1),
            "lowest": variables(len(e.barriers)),
            "clock": variables(1),
            "before": variables(m),
            "after": variables(m),
            "lane_signals": e.signals,
            "lane_costates": variables(n),
            **{name: variables(1) for name in ("origin", "begin", "length", "stride")},
        }
        self._inputs = [variable for row in self.rows.values() for variable in row]
        self._step = self._row("stride") * e.sample_time
        pairs = zip(smooth_rates(e, self._step), loads.tolist(), strict=True)
        held = e.sample_time if e.discrete else 1.0
        self._rates = [rate + held * dot(row, disturbances) for rate, row in pairs]
        self._barriers = [
            h * (1 / size) for h, size in zip(e.barriers, scales.barriers, strict=True)
        ]
        self._cost, self._final = _lured(e, scales.lure), smooth_cost(e, e.final_cost)
        self._stuck = sticking(e, self._step)[0]
        self._advances: dict[bool, Program] = {}
        self._curvatures: dict[bool, Factor] = {}

    def advance(self, stiff: bool) -> Program:
        """Take one integration step: the rows from `x` to `clock` follow from all rows."""
        if stiff not in self._advances:
            self._advances[stiff] = Program.of(self._inputs, self._advanced(stiff))
        return self._advances[stiff]

    def outputs(self, widths: Floats) -> dict[str, list[Term]]:
        """Return what `evaluate` writes at a point, by the fields of `Work.results`."""
        e = self.e
        return {
            "readings": readings(e),
            "barriers": self._barriers,
            "rates": self._changes(),
            "cost": [self._cost[0]],
            "final_cost": [self._final[0]],
            "going": [e.goal[0] < 0 if e.goal else as_term(1)],
            "goal_margin": e.goal or [as_term(1)],
            "stuck": [self._stuck],
            "features": [term * (1 / width) for term, width in zip(features(e), widths)],  # noqa: B905
        }

    def evaluate(self, widths: Floats) -> Program:
        """Return the program of those outputs."""
        terms = [term for group in self.outputs(widths).values() for term in group]
        return Program.of(self._inputs, self._at_rest(terms))

    def curvature(self, exact: bool) -> Factor:
        """Return C, with CᵀC no less than the Hessian of the cost rate or of the Hamiltonian."""
        if exact not in self._curvatures:
            e, (_, surrogate, constants) = self.e, self._cost
            surrogate += dot(self.rows["lane_costates"], self._changes()) if exact else 0
            previous = e.previous if any(carries_controls(e)) else []
            self._curvatures[exact] = self._factor(surrogate, constants, previous)
        return self._curvatures[exact]

    @cached_property
    def final_curvature(self) -> Factor:
        """The same for the final cost."""
        return self._factor(*self._final[1:], [])

    def _row(self, name: str) -> Term:
        return self.rows[name][0]

    def _changes(self) -> list[Term]:
        """Return the rates, also of a discrete system."""
        e = self.e
        pairs = zip(self._rates, e.x, strict=True)
        return [(moved - x) / e.sample_time for moved, x in pairs] if e.discrete else self._rates

    def _time(self, clock: Term) -> Term:
        return (self._row("origin") + clock) * self.e.sample_time

    def _at_rest(self, terms: Sequence[Term]) -> list[Term]:
        """Return terms under the steady controls `after`, at the lanes' clock."""
        e, after = self.e, self.rows["after"]
        given = dict(zip([*e.u, *e.previous], [*after, *after], strict=True))
        return substitute(terms, given | {e.time: self._time(self._row("clock"))})

    def _controls(self) -> dict[Term, Term]:
        """Return the controls, and their previous values, as means over one integration step."""
        e, stride, sample = self.e, self._row("stride"), 1 / self._row("length")
        elapsed = self._row("clock") - self._row("begin")
        share = (_stairs(elapsed + stride) - _stairs(elapsed)) / stride * sample
        given = {}
        for j, ramp in enumerate(ramps(e)):
            before, after = self.rows["before"][j], self.rows["after"][j]
            given[e.u[j]] = before + share * (after - before) if ramp else after
            earlier = given[e.u[j]] - sample * (after - before)
            given[e.previous[j]] = (
                earlier if ramp else apply("where", elapsed < 0.99, before, after)
            )
        return given

    def _advanced(self, stiff: bool) -> list[Term]:
        e, clock, stride = self.e, self._row("clock"), self._row("stride")
        centre = clock if e.discrete else clock + stride / 2
        given = self._controls() | {e.time: self._time(centre)}
        *rates, cost = substitute([*self._rates, self._cost[0]], given)
        if e.discrete:
            moved, paid = rates, cost * e.sample_time
        else:
            moved, [paid] = integration_step(e.x, [*rates, cost], self._step, stiff)
        now = {e.time: self._time(clock)}
        if e.goal:  # Pay up to where the goal is crossed, and then stand still.
            [was] = substitute(e.goal, now)
            [will] = substitute(e.goal, dict(zip(e.x, moved, strict=True)) | now)
            share = apply("where", will >= 0, was / (was - will), 1)
            crossing = {x: x + share * (y - x) for x, y in zip(e.x, moved, strict=True)}
            final = apply("where", will >= 0, substitute(self._final[:1], crossing | now)[0], 0)
            paid = apply("where", was >= 0, 0, share * paid + final)
            moved = [apply("where", was >= 0, x, y) for x, y in zip(e.x, moved, strict=True)]
        paid *= apply("exp", -e.discount_rate * e.sample_time * centre)
        ends = dict(zip(e.x, moved, strict=True)) | {e.time: self._time(clock + stride)}
        pairs = zip(self.rows["lowest"], substitute(self._barriers, ends), strict=True)
        lowest = [apply("min", least, barrier) for least, barrier in pairs]
        return [*moved, self._row("paid") + paid, *lowest, clock + stride]

    def _factor(self, term: Term, constants: dict[Term, Term], previous: list[Term]) -> Factor:
        e, order = self.e, [*self.e.x, *previous, *self.e.u]
        spans = np.diff(e.box)[
            [next(i for i, v in enumerate(e.variables) if v is x) for x in order]
        ]
        hessian = jacobian(jacobian([term], order)[0], order)
        upper = _modified_cholesky(hessian, spans.ravel().tolist())
        entries = {
            (i, j): entry
            for i, row in enumerate(upper)
            for j, entry in enumerate(row)
            if not entry.equals(0)
        }
        terms = self._at_rest(substitute(list(entries.values()), constants))
        rows, columns = [i for i, _ in entries], [j for _, j in entries]
        return Factor(Program.of(self._inputs, terms), rows, columns)


def _stairs(samples: Term) -> Term:
    """Return the integral of a staircase that is 1 in the first sample, 2 in the next, etc."""
    whole = apply("floor", samples)
    return (whole + 1) * (samples - whole / 2)


def _lured(e: Equations, lure: Floats) -> tuple[Term, Term, dict[Term, Term]]:
    """Return `smooth_cost` of the cost plus |lure (x, 1)|, whose root is treated likewise."""
    smooth, surrogate, constants = smooth_cost(e, e.cost)
    if not lure.size:
        return smooth, surrogate, constants
    parts, [root] = [dot(row, [*e.x, 1]) for row in lure.tolist()], variables(1)
    square = dot(parts, parts) + 1e-6 * float(
        np.square(lure[:, :-1] * np.diff(e.ranges).T[:, : len(e.x)]).sum()
    )
    size = apply("sqrt", square)
    return smooth + size, surrogate + square / (2 * root), constants | {root: size}


def _modified_cholesky(matrix: list[list[Term]], spans: list[float]) -> list[list[Term]]:
    """Return the rows of C, where CᵀC is the matrix plus a diagonal (Gill and Murray 1974).

    The diagonal is 0 if the matrix is positive semidefinite. Variables count in their `spans`.
    """
    size = len(matrix)
    left = [
        [a * (s * t) for a, t in zip(row, spans, strict=True)]
        for row, s in zip(matrix, spans, strict=True)
    ]
    largest = as_term(1e-200)
    for entry in {entry: None for i, row in enumerate(left) for entry in row[i:]}:
        largest = largest if entry.equals(0) else apply("max", largest, abs(entry))
    rows = []
    for k, row in enumerate(left):
        pivot = abs(row[k])
        for entry in row[k + 1 :]:
            pivot = pivot if entry.equals(0) else apply("max", pivot, entry * entry / largest)
        if pivot.equals(0):
            rows.append([as_term(0)] * size)
            continue
        root = apply("sqrt", pivot)
        inverse = 1 / apply("max", root, 1e-7 * apply("sqrt", largest))
        scaled = [*[as_term(0)] * k, root, *(entry * inverse for entry in row[k + 1 :])]
        for i in range(k + 1, size):
            left[i] = [a - scaled[i] * b for a, b in zip(left[i], scaled, strict=True)]
        rows.append([entry * (1 / span) for entry, span in zip(scaled, spans, strict=True)])
    return rows
