"""What every stage of `solve` needs to know of a system: its scales, equilibrium and starts."""

from copy import copy
from dataclasses import replace
from typing import Self

import numpy as np

from kernelrl.checks import Floats
from kernelrl.models.symbolic.stepping import time_scale
from kernelrl.models.symbolic.system import System
from kernelrl.models.symbolic.terms import Term, apply, as_term
from kernelrl.safety.backup_barrier import CLEARANCE, SIZE
from kernelrl.safety.filter import SafetyFilter
from kernelrl.safety.selection import allowed_states
from kernelrl.solvers.optimal_control.equilibrium import GOAL_BACK_OFF, destination, goal_depths
from kernelrl.solvers.optimal_control.laws import LocalLaws
from kernelrl.solvers.optimal_control.regulator import regulators
from kernelrl.solvers.optimal_control.schedule import Schedule

__all__ = ["Problem"]

_CHEAPEST = 1e-3  # of all controls' weight in the filter's metric
_DEAREST = 200  # a control that costs this many times what the states do is seldom of use


class Problem:
    """A system with its filter. Costs count from the steady state's, so that no offset drowns them.

    Attributes:
        guard: the filter, which shares a correction among the controls by what they cost.
        system: the filter's system, less `steady_rate`.
        steady_rate: the cost rate at the equilibrium of least cost, or 0.
        schedule: the equilibrium for each value of the invariants, such as set-points; or None.
        varying: the schedule again, but None unless there are invariants.
        regulator: the linear-quadratic regulators about those, or None.
        seeks_goal: whether runs must end at the goal. Then there is no equilibrium.
        floor: the regulator's cost-to-go at equilibrium, or 0.
        goal_cost: the cost of ending at the goal, which is what the equilibrium would have earned.
        useful: the range (2, m) of controls worth trying, which is less than very wide limits.
        fastest, slowest: how long the states typically take to cross their ranges.
        rate: the discount rate, or a slight one if it is 0.
        cost_scale: how much the cost rate varies over the ranges.
        ceiling: about the cost-to-go of never getting anywhere.
    """

    def __init__(self, guard: SafetyFilter, rng: np.random.Generator) -> None:
        self.guard, self.rng, e = guard, rng, guard.system.equations
        target, steady_rate, self.seeks_goal = destination(guard.system)
        self.steady_rate = steady_rate
        self.system = system = System.of(replace(e, cost=e.cost - steady_rate))
        states = system.sample(512, rng)
        slight = 1e-4 / max(time_scale(system)[1], 1e3 * system.sample_time)
        self.rate = system.discount_rate or slight
        self.schedule: Schedule | None = None
        self.regulator: LocalLaws | None = None
        if target is not None:
            self.schedule, self.regulator = regulators(Schedule.about(system, target), self.rate)
        self.varying = self.schedule if self.schedule and len(self.schedule.invariants) else None
        self.floor = 0.0 if self.regulator is None else float(self.regulator.values[-1])
        if self.regulator is not None and system.constraints and len(system.control_low) > 1:
            self.guard = guard.weighted(_metric(system, self.regulator))
        self.useful = _useful_controls(system, self.regulator, states)
        controls = self.controls(len(states))
        self.fastest, self.slowest = time_scale(system, controls)
        costs = system.cost(states, controls)
        self.cost_scale = float(np.abs(costs).mean() if system.has_goal else costs.std()) or 1.0
        self.ceiling = 3 * self.cost_scale / max(self.rate, 0.05 / self.slowest)
        self._base = steady_rate / self.rate if system.discount_rate else -self.floor
        earned = -self._base if system.discount_rate else self.ceiling * (steady_rate < 0)
        self.goal_cost = earned * system.has_goal

    def behind(self, guard: SafetyFilter) -> Self:
        """Return the same problem with another filter."""
        other = copy(self)
        other.guard = guard
        return other

    def excess_rates(self, states: Floats) -> Floats:
        """Return how far each state's invariants raise the steady cost above `steady_rate`."""
        return np.zeros(len(states)) if self.varying is None else self.varying.steady_rates(states)

    def base_models(self, states: Floats) -> tuple[Floats, Floats, Floats]:
        """Return what turns costs-to-go into the user's, with its gradients and Hessians.

        Undiscounted, the user's too count from equilibrium.
        """
        if self.varying is None or not self.system.discount_rate:
            return np.full(len(states), self._base), np.zeros(1), np.zeros(1)
        slopes, curvatures = self.varying.steady_rate_derivatives(states)
        values = self._base + self.excess_rates(states) / self.rate
        return values, slopes / self.rate, curvatures / self.rate

    def weight(self, duration: float) -> float:
        """Return the cost of a rate of 1 that lasts this long."""
        return -np.expm1(-self.rate * duration) / self.rate

    def controls(self, count: int) -> Floats:
        """Return random controls from the useful range."""
        low, high = self.useful
        return self.rng.uniform(low, high, (count, len(low)))

    def intrusions(self, barriers: list[Term], back_off: Term | float = 0.0) -> list[Term]:
        """Return how far within the filter's clearance each barrier is, as a share of its size.

        The `back_off`, also such a share, widens the clearance, but keeps well off the equilibrium.
        """
        table = self.guard.tables.barriers
        rooms = table[SIZE]
        if self.schedule is not None:
            equilibria = self.schedule.points[:, : len(self.system.low)]
            rooms = self.system.barriers(equilibria).min(axis=0).clip(0)
        rows = zip(barriers, table[CLEARANCE], table[SIZE], rooms / 4, strict=True)
        return [
            apply("max", as_term(0), (clearance - h) / size + apply("min", back_off, room / size))
            for h, clearance, size, room in rows
        ]

    def starts(self, count: int) -> Floats:
        """Return states within the ranges, certified if enough are, and not yet at the goal.

        In many dimensions nearly all of a box is near its faces, while tasks begin with most states
        near their steady values. So half the draws are pulled that way, each by its own share.
        """
        system, rng = self.system, self.rng
        states = allowed_states(system, 3 * count, rng)
        middle = (system.low + system.high) / 2
        centre = middle if self.schedule is None else self.schedule.at(states)[:, : len(middle)]
        shares = np.minimum(rng.uniform(0, 2, states.shape), 1) ** 2
        shares[::2] = 1.0
        states = system.wrap(centre + shares * system.difference(states, centre))
        for wanted in system.allows, lambda x: ~system.at_goal(x), self.guard.certifies:
            chosen = wanted(states)
            states = states[chosen] if chosen.mean() > 0.02 else states
        return states[:count]

    def aim(self) -> list[Term]:
        """Return the goal's margin, less a little if sought: the quickest plan would only graze."""
        margins = self.system.goal_margins(self.system.sample(2**16))
        depths = np.minimum(0.5 * margins.max(axis=0), 0.05 * margins.std(axis=0)).clip(0)
        pairs = zip(self.system.equations.goal, depths * self.seeks_goal, strict=True)
        return [margin - depth for margin, depth in pairs]

    def goal_intrusions(self) -> list[Term]:
        """Return how far the state is into the back-off around a goal that is avoided."""
        depths = [] if self.seeks_goal else goal_depths(self.system)
        return [apply("clip", depth + GOAL_BACK_OFF, 0, GOAL_BACK_OFF) for depth in depths]


def _metric(system: System, regulator: LocalLaws) -> Floats:
    """Return the curvature in the controls of one sample's cost and the cost-to-go after it."""
    B, M = system.control_matrix(regulator.centres), system.cost_terms(regulator.centres)[2]
    scales = np.outer(system.control_span, system.control_span)
    curvature = (M + system.sample_time * B.mT @ regulator.hessians @ B).mean(axis=0) * scales
    levels, axes = np.linalg.eigh(curvature / (np.trace(curvature) or 1.0))
    return axes * np.maximum(levels, _CHEAPEST) @ axes.T / scales


def _useful_controls(system: System, regulator: LocalLaws | None, states: Floats) -> Floats:
    """Narrow the limits to what the regulator asks for over the ranges, or else is affordable."""
    limits = np.array([system.control_low, system.control_high])
    if regulator is None:
        return limits
    Q, _, M = system.cost_terms(states)
    dearness = np.diagonal(M, axis1=1, axis2=2).min(axis=0) + 1e-300
    affordable = np.sqrt(_DEAREST * Q.std() + 1e-100) / np.sqrt(np.abs(dearness))
    reach = np.maximum(np.abs(regulator.gains[-1]) @ system.span, affordable)
    idle = regulator.controls[-1]
    return np.clip([idle - reach, idle + reach], *limits)
