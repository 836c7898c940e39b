"""Offset-free control for a feedback law on exact states, by a disturbance observer.

Whatever the equations miss is put down to a shift Δ = (Δx, Δu): the plant at (x, u) is taken to
move as the equations do at (x - Δx, u - Δu). With F one sample's step, the innovation

    e(Δ) = x' - Δx - F(x - Δx, u - Δu)

moves Δ by α G e, and the control is law(x - Δx) + Δu. When the plant rests, e is 0 and x - Δx is
the law's own equilibrium. G shifts the controls first, and the states that cost most last, so those
are left with no offset (Pannocchia and Rawlings 2003). α is a secant step, which keeps the observer
stable where the plant is far from its linearisation. On the declared plant Δ stays 0.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cached_property, partial, reduce
from typing import Any, NamedTuple, Self

import numpy as np

from kernelrl.checks import Array, Floats, as_count, as_floats
from kernelrl.models.symbolic.equilibria import linearise
from kernelrl.models.symbolic.native import Native, compile_terms
from kernelrl.models.symbolic.plant import steps_per_sample
from kernelrl.models.symbolic.stepping import advance, at, difference
from kernelrl.models.symbolic.system import System
from kernelrl.models.symbolic.terms import OPERATIONS, Term, apply, variables
from kernelrl.solvers.optimal_control.cost import quadratic_cost
from kernelrl.solvers.optimal_control.equilibrium import states_that_matter
from kernelrl.solvers.optimal_control.problem import Problem

__all__ = ["CONDITIONS", "Observed", "OffsetObserver"]

#: What the observer says of a sample, by number.
CONDITIONS = "ok", "outside", "missing", "lost"

_PACE, _NOISY_PACE = 0.7, 0.05  # the observer's speed, as a share of the loop's slowest mode
_FASTEST = 0.04  # the share of an innovation that one sample takes in
_FREE_STATE, _FREE_CONTROL = 1e-5, 1e-10  # prices of a shift, beside the dearest state's
_JUMP = 0.1  # of a range: a larger innovation is a reset, and no load
_SLIGHT = 0.05  # of a state's usual speed: a smaller load is not reported
_LEAST_BRIDGE = 10  # samples


class Observed(NamedTuple):
    """One sample's result, with a row for each plant. `controls` is a view into `memory`."""

    memory: Floats
    states: Floats
    controls: Floats
    shifted_states: Floats
    control_shifts: Floats
    conditions: Array


@dataclass(frozen=True, eq=False)
class OffsetObserver:
    """Its memory is the age of the last whole reading (-1 before the first), x, u and Δ.

    Attributes:
        gain: G, (d + m, d), by which a sample takes in this `share` of an innovation.
        tolerances: the load on each state's rate up to which the plant counts as declared, (d,).
        bridge: for how many samples the model stands in for a missing reading.
    """

    system: System
    gain: Floats
    share: float
    tolerances: Floats
    bridge: int

    @classmethod
    def idle(cls, system: System) -> Self:
        """Return the observer of a law with no equilibrium to hold, which only bridges gaps."""
        d, size = len(system.low), len(system.equations.ranges)
        return cls(system, np.zeros((size, d)), 0.0, np.ones(d), _LEAST_BRIDGE)

    @classmethod
    def of(cls, problem: Problem) -> Self:
        """Return the observer for the problem's best equilibrium."""
        system, regulator = problem.guard.system, problem.regulator
        if regulator is None or problem.schedule is None:
            return cls.idle(system)
        point, matter = problem.schedule.points[-1], states_that_matter(system)
        A, B = linearise(system, point, steps_per_sample(system))
        modes = np.linalg.eigvals((A + B @ regulator.gains[-1])[np.ix_(matter, matter)])
        decay = 1 - np.abs(modes)[np.abs(modes) < 1 - 1e-7].max(initial=0.0)
        share = min(decay * (_NOISY_PACE if system.noisy else _PACE), _FASTEST)
        slopes = np.hstack([np.eye(len(A)) - A, -B]) * matter[:, None]
        speeds = np.abs(system.rates(system.sample(512), problem.controls(512))).mean(axis=0)
        jitter = np.sqrt(system.covariance(point[: len(A)]).diagonal() * share / system.sample_time)
        tolerances = problem.guard.disturbance + _SLIGHT * speeds + 4 * jitter + 1e-300
        gain = share * _cheapest_inverse(system, point, slopes)
        return cls(system, gain, share, tolerances, max(math.ceil(1 / decay), _LEAST_BRIDGE))

    @property
    def initial_memory(self) -> Floats:
        return np.r_[-1.0, np.zeros(2 * len(self.gain))]

    def __call__(self, memory: Floats, readings: Floats, applied: Floats | None) -> Observed:
        """Take in readings (n, d), which have NaN where they are missing."""
        d, size = len(self.system.low), len(self.gain)
        if applied is not None:
            memory = np.hstack([memory[:, : 1 + d], applied, memory[:, 1 + size :]])
        present = ~np.isnan(readings)
        out = self.code(memory, np.where(present, readings, 0.0), present)
        memory, shifted, conditions = out[:, : -1 - d], out[:, -1 - d : -1], out[:, -1].astype(int)
        states, controls = memory[:, 1 : 1 + d], memory[:, 1 + d : 1 + size]
        return Observed(memory, states, controls, shifted, memory[:, 1 + size + d :], conditions)

    @cached_property
    def code(self) -> Native:
        """From the memory, a reading and flags of what it has, to the memory, x - Δx and a code."""
        system, d, size = self.system, len(self.system.low), len(self.gain)
        [age], reading, present = variables(1), variables(d), variables(d)
        last, shift = (np.array(variables(size), object) for _ in range(2))
        spans, steps = np.diff(system.equations.ranges)[:, 0], steps_per_sample(system)

        def predicted(shift: Array) -> list[Term]:
            x, u = np.split(last - shift, [d])
            return list(advance(system, list(x), list(u), system.sample_time, steps)[0] + shift[:d])

        expected, whole = predicted(shift), reduce(OPERATIONS["min"], present)
        innovation = np.array(difference(system, reading, expected), object)
        move = self.gain @ innovation
        change = self.gain @ np.array(difference(system, predicted(shift + move), expected), object)
        moved = shift + move * _secant(move / spans, change / spans, self.share)
        plausible = sum((innovation / system.span) ** 2) < _JUMP**2
        learns = apply("equal", age, 0) & whole & plausible & (sum(abs(moved)) < np.inf)
        pairs = zip(moved, shift, spans, strict=True)
        new = [apply("where", learns, apply("clip", a, -span, span), b) for a, b, span in pairs]
        x = [apply("where", *parts) for parts in zip(present, reading, expected, strict=True)]
        shifted = [a - b for a, b in zip([*x, *last[d:]], new, strict=True)]
        rates = partial(at, system, system.equations.rates)
        loads = np.array(rates(shifted[:d], shifted[d:]), object) - rates(x, list(last[d:]))
        outside = reduce(OPERATIONS["max"], abs(loads) / self.tolerances) > 1
        condition = apply("where", whole, outside, 2 + (age >= self.bridge))
        memory = [apply("where", whole, 0, age + 1), *x, *last[d:], *new]
        inputs = [age, *last, *shift, *reading, *present]
        return compile_terms(inputs, [*memory, *shifted[:d], condition])

    def to_json(self) -> dict[str, Any]:
        """Return its numbers as plain data."""
        return {f.name: np.asarray(getattr(self, f.name)).tolist() for f in fields(self)[1:]}

    @classmethod
    def from_json(cls, saved: Mapping[str, Any], system: System) -> Self:
        """Undo `to_json`. Anything that does not fit the system raises ValueError."""
        gain, tolerances = (as_floats(saved[name], name) for name in ("gain", "tolerances"))
        idle = cls.idle(system)
        if (gain.shape, tolerances.shape) != (idle.gain.shape, idle.tolerances.shape):
            raise ValueError("the observer's tables do not fit its system")
        share, bridge = float(saved["share"]), as_count(saved["bridge"], "bridge")
        return cls(system, gain, share, tolerances, bridge)


def _cheapest_inverse(system: System, point: Floats, slopes: Floats) -> Floats:
    """Return the shift that explains an innovation at the least cost in the states."""
    d, spans = len(system.low), np.diff(system.equations.ranges)[:, 0]
    curvature = quadratic_cost(system, point[None])[1][0, :d, :d]
    prices = np.diag(np.where(np.arange(len(spans)) < d, _FREE_STATE, _FREE_CONTROL))
    prices[:d, :d] += curvature / curvature.diagonal().max()
    levels, axes = np.linalg.eigh(prices)
    freedom = spans[:, None] * axes / np.sqrt(levels)
    return freedom @ np.linalg.pinv(slopes @ freedom / system.span[:, None], 1e-12) / system.span


def _secant(move: Array, change: Array, share: float) -> Term:
    """Return α: 1 where a move changes the next by `share` of itself, as it was designed to."""
    aim = move * share
    return 1.1 * (aim @ change) / (change @ change + 0.1 * (aim @ aim) + 1e-300)
