"""What is fitted: a system's equations with corrections, wired to a log and compiled."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.linalg import block_diag

from kernelrl.checks import Array, Floats
from kernelrl.models.grey_box.kernel import Kernel, arguments_of
from kernelrl.models.grey_box.loops import Code, Noise, Rows, Track, run_filter
from kernelrl.models.grey_box.wiring import Wiring, measurable
from kernelrl.models.symbolic.calculus import along
from kernelrl.models.symbolic.definition import Equations
from kernelrl.models.symbolic.friction import advance_with_friction, sticking_states
from kernelrl.models.symbolic.native import Native, compile_terms
from kernelrl.models.symbolic.stepping import advance, steps_needed
from kernelrl.models.symbolic.system import System
from kernelrl.models.symbolic.terms import Term, dot, variables

__all__ = ["MOST_STEPS", "Structure"]

MOST_STEPS = 64  # of integration in a row
_FINE_STEPS, _FRICTION_STEPS = 8, 8
_ACCURACY, _ROUGH_ACCURACY = 1e-5, 1e-3  # of one row's integration, as shares of the ranges
_DECADE = 10.0  # a positive range that is wider than this ratio is searched on a log scale


@dataclass(frozen=True, eq=False)
class Structure:
    """The filter's vector is z = (x, disturbances, θ, w), and all but w have a covariance.

    A push is added to each rate. It starts at 0 and may wander, as a load that the file does not
    declare. θ are the unknowns, and w the corrections' weights. A `point` holds θ and w as they
    are fitted: each unknown from 0 to 1 across its range, and w as standard normal numbers.

    Attributes:
        steps: of Runge-Kutta integration from one row to the next.
    """

    system: System
    wiring: Wiring
    kernels: tuple[Kernel, ...] = ()
    steps: int = 1

    @property
    def order(self) -> int:
        """The number of states."""
        return len(self.system.state_names)

    @property
    def count(self) -> int:
        """The number of unknowns."""
        return len(self.system.unknown_names)

    @property
    def unknowns(self) -> slice:
        """Their place in z."""
        return slice(2 * self.order, 2 * self.order + self.count)

    @cached_property
    def basis(self) -> Floats:
        """The matrix that gives w from its part of a point."""
        return block_diag(np.empty((0, 0)), *(kernel.basis for kernel in self.kernels))

    @cached_property
    def _scale(self) -> tuple[Array, Floats, Floats]:
        low, high = self.system.equations.unknown_ranges.T
        logarithmic = (low > 0) & (high > _DECADE * low)
        low, high = (np.where(logarithmic, np.log(np.abs(x) + 1e-300), x) for x in (low, high))
        return logarithmic, low, high - low

    def values(self, point: Floats) -> Floats:
        """Return θ and w in their own units."""
        logarithmic, low, width = self._scale
        unknowns = low + width * point[: self.count]
        unknowns[logarithmic] = np.exp(unknowns[logarithmic])
        return np.append(unknowns, self.basis @ point[self.count :])

    def position(self, unknowns: Floats) -> Floats:
        """Return where values of the unknowns lie in their ranges, from 0 to 1."""
        logarithmic, low, width = self._scale
        scaled = np.where(logarithmic, np.log(unknowns.clip(1e-300)), unknowns)
        return ((scaled - low) / width).clip(0, 1)

    def slopes(self, point: Floats) -> Floats:
        """Return the derivative of each unknown in its own coordinate."""
        logarithmic, _, width = self._scale
        return width * np.where(logarithmic, self.values(point)[: self.count], 1)

    def corrected(self, weights: Sequence[Any]) -> Equations:
        """Return the equations with the corrections, given a number or a term for each weight."""
        e, left = self.system.equations, list(weights)
        rates = list(e.rates)
        for kernel in self.kernels:
            own, left = left[: len(kernel)], left[len(kernel) :]
            rates[kernel.state] += dot(own, kernel.features(arguments_of(e)))
        return replace(e, rates=rates)

    def resolved(self, point: Floats | None = None) -> "Structure":
        """Return it with enough steps for this point, or roughly enough for any unknowns."""
        system, step = self.system, self.wiring.step
        if point is None:
            steps = steps_needed(system, step, _ROUGH_ACCURACY, most=MOST_STEPS // 4)
        else:
            values = self.values(point).tolist()
            known = dict(zip(system.unknown_names, values, strict=False))
            system = System.of(self.corrected(values[self.count :])).fixed(known)
            if (steps := steps_needed(system, step, _ACCURACY, most=_FINE_STEPS)) > _FINE_STEPS:
                steps = steps_needed(
                    system, step, _ROUGH_ACCURACY, _FINE_STEPS // 2, MOST_STEPS // 2
                )
        return replace(self, steps=_FRICTION_STEPS if self._sticking else steps)

    def adjusted(self, **changes: Any) -> "Structure":
        """Return it with changes that need no compiling: of dead times, slews or kernels' sizes."""
        changed = replace(self, **changes)
        vars(changed).update(_natives=self._natives, _sticking=self._sticking)
        return changed

    def run(
        self,
        rows: Rows,
        first: Floats,
        noise: Noise,
        frozen: Track | None = None,
        wide: bool = True,
    ) -> Track:
        """Run the filter from each record's first z, with its own gains or with `frozen` ones.

        Only the latter can do without Jacobians, which takes `wide` = False.
        """
        (count, p), a = rows.readings.shape, self.unknowns.stop
        columns = a if frozen is None else first.shape[1] * wide
        track = Track(
            np.empty((count, a)),
            np.empty((count, p)),
            np.zeros((count, p)),
            frozen.variances if frozen else np.full((count, p), np.inf),
            frozen.gains if frozen else np.zeros((count, p, a)),
            frozen.slopes if frozen and not wide else np.empty((count, p, a)),
            np.empty((count, self.order, columns)),
        )
        step, sensors = self._natives
        length = self.wiring.step / self.steps
        code = Code(step.address, sensors.address, self.steps, length, self.wiring.lag)
        run_filter(code, rows, first, noise, track, frozen is not None)
        return track

    def first(self, states: Floats, point: Floats) -> Floats:
        """Return z for each of these states."""
        constants = np.append(np.zeros(self.order), self.values(point))
        return np.column_stack([states, np.tile(constants, (len(states), 1))])

    @cached_property
    def readings(self) -> list[Term]:
        """What each of the log's columns reads."""
        return [measurable(self.system.equations)[name] for name in self.wiring.sensors]

    @cached_property
    def _sticking(self) -> list[int]:
        return sticking_states(self.system.equations)

    @cached_property
    def _natives(self) -> tuple[Native, Native]:
        disturbances, weights = variables(self.order), variables(len(self.basis))
        e = self.corrected(weights)
        length: Any = variables(1)[0]
        if self._sticking:
            moved = advance_with_friction(System.of(e), length, self._sticking, disturbances)[0]
        else:
            moved = advance(System.of(e), e.x, e.u, length, push=disturbances)[0]
        constants = [*disturbances, *e.unknowns, *weights]
        z, (dx, others) = [*e.x, *constants], map(variables, (len(e.x), len(constants)))
        inputs = [*e.x, *dx, e.time, length, *constants, *others, *e.u, *e.signals]
        return (
            compile_terms(inputs, [*moved, *along(moved, z, dx + others), e.time + length]),
            compile_terms(inputs, [*self.readings, *along(self.readings, z, dx + others)]),
        )
