"""The stages of a look-ahead: one sample long at first, and longer with distance."""

import math
from dataclasses import dataclass

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.models.symbolic.definition import Equations
from kernelrl.models.symbolic.terms import in_order, variables
from kernelrl.solvers.predictive.integrators import integration_step, longest_step
from kernelrl.solvers.predictive.settings import MOST_STAGES, MOST_STEPS, LookAhead

__all__ = ["ITERATIONS", "ROUNDS", "Gridder"]

#: The usual work of a sample: iterations at most, and rounds of the search among schedules.
ITERATIONS, ROUNDS = 3, 4
_NEAR, _FAR = 2e-5, 2e-3  # errors of one integration step, as shares of the ranges
_FEW_STEPS = 48  # in a look-ahead, with which the implicit method is not even tried
_MOST_IMPLICIT_STEPS = 4  # in one sample
_SOON = 8  # samples ahead in which the barriers are checked at every sample
_MOST_STEPS = 512  # in a look-ahead
_DWELLS, _MOST_SCHEDULED = 4, 14  # the length of a schedule in dwell times, and its stages


@dataclass(frozen=True)
class Gridder:
    """Lays out look-aheads for one system. `near` and `far` are its longest steps, in samples."""

    equations: Equations
    stiff: bool
    near: float
    far: float
    explicit_step: float  # what `near` is for the explicit method
    longest_stage: float  # for which an unstable plant can do without feedback

    @classmethod
    def of(cls, e: Equations, rest: Floats, length: float, escape: float) -> "Gridder":
        """Choose the integrator that suits a look-ahead of this length."""
        if e.discrete:
            return cls(e, False, 1.0, 1.0, 1.0, escape)
        near, far = longest_step(e, rest, False, [_NEAR, _FAR])
        near = max(near, min(far, 1 / 4))
        explicit = cls(e, False, near, far, near, escape)
        if explicit.operations(length) <= _FEW_STEPS * explicit.step_operations():
            return explicit
        near, far = longest_step(e, rest, True, [_NEAR, 2 * _FAR])
        implicit = cls(
            e, True, max(near, 1 / _MOST_IMPLICIT_STEPS), max(far, 1 / 2), explicit.near, escape
        )
        # Its step is more code, and less sure, so it has to save half the work.
        return (
            implicit if 2 * implicit.operations(length) < explicit.operations(length) else explicit
        )

    def step_operations(self) -> int:
        """Return the operations of one integration step."""
        e, [h] = self.equations, variables(1)
        return len(in_order(integration_step(e.x, e.rates, h, self.stiff)[0]))

    def operations(self, length: float) -> float:
        """Return those of a typical look-ahead of this length."""
        return self.step_operations() * (16 + 2 / self.near + length / self.far)

    def look_ahead(
        self, length: float, stages: int, even: bool = False, bold: bool = False
    ) -> LookAhead:
        """Return about so many stages over this many samples, beyond the longest delay.

        Their lengths grow geometrically, or if `even` stop growing soon. Schedules of controls with
        values get short stages of their own. An unstable plant's look-ahead ends early if its
        stages would be too long; `bold` allows them three times the length.
        """
        e = self.equations
        lags = sorted({a.delay - min(other.delay for other in e.actuators) for a in e.actuators})
        holds = [max(a.dwell, 1) for a in e.actuators if a.values]
        window = _DWELLS * max(*holds, 2) if holds else 0
        length = min(length, _MOST_STEPS * self.far)
        longest = max(round(self.longest_stage * (3 if bold else 1)), 1)
        nodes = {0, *lags, *(lag + 1 for lag in lags)}
        nodes |= set(range(1, lags[-1], math.ceil(lags[-1] / _MOST_SCHEDULED) or 1))
        if holds:
            piece = max(min(holds) / 2, window / _MOST_SCHEDULED, 1)
            nodes |= {lags[-1] + round(at) for at in np.arange(1, window - piece / 2, piece)}
            nodes |= {lags[-1] + window}
            length, stages = max(length - window, 2 * piece), max(stages // 2, 2)
            rest = _geometric(length, stages, 2 * piece, even, longest)
        else:
            rest = _geometric(max(length - 1, 1), stages - 1, None, even, longest)
        ends = np.array(sorted(nodes | set((max(nodes) + rest).tolist())))[: MOST_STAGES + 1]
        work = {"rounds": ROUNDS * bool(holds), "iterations": ITERATIONS}
        steps = self._steps(ends, lags)
        return LookAhead(ends, steps, self.stiff, window, **work, exact=False, explores=False)

    def _steps(self, nodes: Array, lags: list[int]) -> Array:
        """Return each stage's integration steps. The stages of the next commands get the most."""
        lengths = np.diff(nodes)
        if self.equations.discrete:
            return lengths
        longest = np.where(np.isin(nodes[:-1], lags), min(self.near, self.far), self.far)
        soon = (nodes[1:] <= lags[-1] + _SOON) & bool(self.equations.barriers)
        steps = np.maximum(2 * np.ceil(lengths / longest / 2), soon * lengths)
        return np.minimum(steps, MOST_STEPS).astype(np.int64)


def _geometric(length: float, count: int, first: float | None, even: bool, most: int) -> Array:
    """Return the ends of up to `count` stages, which grow by one factor to at most `most`."""
    powers = np.minimum(np.arange(count), 2 if even else count) + (first is None)
    low, high = 1.0, max(length, 1.0)
    for _ in range(60):
        growth = math.sqrt(low * high)
        lengths = (first or 1.0) * growth ** powers.clip(max=600 / max(math.log(growth), 1e-9))
        lengths = lengths.clip(max=most)
        low, high = (growth, high) if lengths.sum() < length else (low, growth)
    ends = np.unique(np.rint(np.cumsum(lengths)).clip(1, math.ceil(length))).astype(np.int64)
    return np.cumsum(np.sort(np.diff(ends, prepend=0)))
