"""Barriers from rollouts: how near a backup policy takes the system to each constraint.

The barrier of a constraint h >= 0 is the least value of h along the backup's rollout, which uses
the plant's own sample time and actuator limits. A rollout from the next state is the tail of the
rollout from this one, so the backup never lowers its barriers. No gain has to be tuned.

A rollout is a record: the state, each h, the least each h has been, the samples for which the
motion has been within the backup's envelope, the samples so far, and whether it has ended.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, cached_property, reduce
from typing import Any

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.safety.backups import Backup, braking_law
from kernelrl.systems.native import Native, compile_terms
from kernelrl.systems.plant import steps_per_sample
from kernelrl.systems.stepping import advance, at
from kernelrl.systems.system import System
from kernelrl.systems.terms import OPERATIONS, Term, apply, as_term, in_order, variables

__all__ = ["LOST", "Rollouts"]

#: The value of a barrier that is not a number, or lower still.
LOST = -1e100
_SAME_LOW = 1e-9  # of a barrier's size
_CORNERS = "abs", "min", "max"


class Rollouts:
    """The programs that start and continue rollouts. Backups keep controls within `limits`.

    `sizes` holds how much each barrier varies over the ranges.
    """

    def __init__(self, system: System, limits: Floats) -> None:
        self.system, self.limits, self.steps = system, limits, steps_per_sample(system)
        self.d, self.count = len(system.low), len(system.constraints)
        self.braking, self.sizes = braking_law(system), _barrier_sizes(system)
        self.law, self.loop = cache(self._law), cache(self._loop)

    @cached_property
    def first(self) -> Native:
        """The program (state, control, disturbance) -> (record after one sample, h before it)."""
        e, push = self.system.equations, variables(self.d)
        x, h, lowest = self._sample(e.barriers, e.u, push)
        # Once a constraint is broken, the sample's first instants would hide the way back.
        broken = [now < -1e-12 * size for now, size in zip(e.barriers, self.sizes, strict=True)]
        lowest = list(map(OPERATIONS["where"], broken, h, lowest))
        return compile_terms([*e.x, *e.u, *push], [*x, *h, *lowest, 0, 0, 0, *e.barriers])

    def _law(self, backup: Backup) -> Native:
        """Return the program state -> the backup's control, within the actuator limits."""
        system = self.system
        limits = np.array([system.control_low, system.control_high])
        return compile_terms(system.equations.x, _limited(backup.law(system, self.braking), limits))

    def _loop(self, backup: Backup, floor: Term | None = None) -> Native:
        """Return the program that runs a record to its end.

        With `floor`, that and the backup's settings are further inputs, and a rollout is dropped
        once a barrier is below the floor.
        """
        x, h, lowest = self.system.equations.x, variables(self.count), variables(self.count)
        calm, samples, ended = variables(3)
        wanted = backup.law(self.system, self.braking)
        u = _limited(wanted, self.limits)
        new_x, new_h, dips = self._sample(h, u, None)
        new_lowest = list(map(OPERATIONS["min"], dips, lowest))
        within = [abs(b - a) <= most for a, b, most in zip(x, new_x, backup.envelope, strict=True)]
        slack = 1e-9 * self.system.control_span
        spare = _all([abs(a - b) <= most for a, b, most in zip(wanted, u, slack, strict=True)])
        steady = _all(within) & apply("where", backup.dwell, 1, spare)
        lows = zip(dips, lowest, _SAME_LOW * self.sizes, strict=True)
        steady &= apply("where", backup.recedes, _all([a >= b - same for a, b, same in lows]), 1)
        new_calm = apply("where", steady, calm + 1, 0)
        # The count passes the horizon only in a rollout that fails.
        stop = (new_calm > backup.dwell) | (samples >= backup.horizon)
        new_samples, inputs = samples + 1, [*x, *h, *lowest, calm, samples, ended]
        if floor is not None:
            dropped = ~_all([value >= floor for value in new_lowest])
            stop, inputs = stop | dropped, [*inputs, floor, *backup.settings()]
        # Steady motion repeats itself, so its tail counts from the lowest value.
        repeats = stop & (backup.dwell > 0)
        new_h = [apply("where", repeats, *pair) for pair in zip(new_lowest, new_h, strict=True)]
        outputs = [*new_x, *new_h, *new_lowest, new_calm, new_samples, stop]
        return compile_terms(inputs, outputs, repeat=True)

    def margins(
        self, backup: Backup, states: Floats, controls: Floats, push: Floats
    ) -> tuple[Floats, Array]:
        """Return the barriers after holding the controls for a sample, and which rollouts end."""
        d, count = self.d, self.count
        record = self.first(states, controls, np.tile(push, (len(states), 1)))
        record = self.loop(backup)(record[:, : d + 2 * count + 3])
        afterwards = record[:, d : d + count] - backup.tail
        return np.minimum(record[:, d + count : -3], afterwards), record[:, -2] <= backup.horizon

    def run(self, backup: Backup, states: Floats, floor: float = 0.0) -> tuple[Floats, ...]:
        """Roll any backup out, without compiling it.

        Return the last states, their barriers, each barrier's least value, and the samples taken.
        """
        h = self.system.barriers(states)
        settings = np.tile([0, 0, 0, floor, *backup.settings()], (len(states), 1))
        record = self._any_loop(states, h, h, settings.astype(float))
        d, count = self.d, self.count
        return record[:, :d], record[:, d : d + count], record[:, d + count : -3], record[:, -2]

    @cached_property
    def _any_loop(self) -> Native:
        def unknown(*shape: int) -> Any:
            return np.array(variables(int(np.prod(shape))), object).reshape(shape)

        d, m = self.d, len(self.system.control_low)
        brakes, dwell, horizon, recedes, floor = variables(5)
        backup = Backup("", brakes, unknown(d), unknown(m), unknown(m, d), unknown(d), np.empty(0))
        return self._loop(replace(backup, dwell=dwell, horizon=horizon, recedes=recedes), floor)

    def _sample(
        self, h: Sequence[Term], u: Sequence[Term], push: Sequence[Term] | None
    ) -> tuple[list[Term], list[Term], list[Term]]:
        """Return the state and barriers one sample on from barriers h, and lower bounds between."""
        system, e = self.system, self.system.equations
        path = [e.x]
        for _ in range(self.steps):
            path.append(advance(system, path[-1], u, e.sample_time / self.steps, push=push)[0])
        known = dict(zip(e.barriers, h, strict=True))

        def values(term: Term) -> list[Term]:
            return [known.get(term, term), *(at(system, [term], x)[0] for x in path[1:])]

        ends = [apply("max", values(barrier)[-1], LOST) for barrier in e.barriers]
        return path[-1], ends, [_lower_bound(barrier, 1, values, False) for barrier in e.barriers]


def _barrier_sizes(system: System) -> Floats:
    low, high = np.quantile(system.barriers(system.sample(1024)), [0.05, 0.95], axis=0)
    return np.where(high > low, high - low, 1.0)


def _lower_bound(
    term: Term, sign: float, values: Callable[[Term], list[Term]], piece: bool = True
) -> Term:
    """Bound sign * term from below over a sample, given any term's values at equal steps.

    The parabola through three values a, b, c never falls below the least of its Bézier points a,
    2b - (a + c) / 2 and c. A term with corners is no parabola, so its pieces are bounded instead.
    A whole barrier's first value is left out, since the sample before has counted it.
    """
    operation, parts = term.operation, term.arguments
    if any(part.operation in _CORNERS for part in in_order([term])):
        first, last = parts[0], parts[-1]
        if operation in _CORNERS:
            choose = "max" if (operation == "min") == (sign < 0) else "min"
            other = -sign if operation == "abs" else sign
            return apply(
                choose, _lower_bound(first, sign, values), _lower_bound(last, other, values)
            )
        if operation in ("add", "subtract"):
            other = sign if operation == "add" else -sign
            return _lower_bound(first, sign, values) + _lower_bound(last, other, values)
        if operation == "negative":
            return _lower_bound(first, -sign, values)
        for factor, rest in (first, last), (last, first):
            if operation == "multiply" and factor.operation == "number":
                return _lower_bound(rest, sign * factor.value, values)
    path = [sign * value for value in values(term)]
    arcs = zip(path[:-2:2], path[1::2], path[2::2], strict=True)
    bounds = [apply("min", c, 2 * b - 0.5 * (a + c)) for a, b, c in arcs]
    bounds += path[:1] * piece
    return reduce(OPERATIONS["min"], [apply("max", bound, LOST) for bound in bounds])


def _limited(controls: Sequence[Term], limits: Floats) -> list[Term]:
    return [apply("clip", u, *ends) for u, ends in zip(controls, limits.T, strict=True)]


def _all(conditions: Sequence[Term]) -> Term:
    return reduce(OPERATIONS["logical_and"], conditions) if conditions else as_term(1)
