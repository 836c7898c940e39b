"""Iterative LQR (iLQR): optimise many trajectories at once, each to a local optimum.

A plan is a nominal trajectory of states and controls. Each iteration runs the backward pass of
`passes`, and then its forward pass with a backtracking line search, on a vector of plans at a time.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.compute.jit import compiled
from kernelrl.compute.threads import over_rows
from kernelrl.models.symbolic.native import WIDTH, Native, call
from kernelrl.models.symbolic.stepping import steps_needed
from kernelrl.solvers.optimal_control.passes import Passes, compile_passes
from kernelrl.solvers.optimal_control.problem import Problem
from kernelrl.solvers.optimal_control.terminal import TerminalCost

__all__ = ["ILQR", "Feedback", "Plans"]

Feedback = Callable[[Floats], Floats]

_PENALTIES = 1e2, 1e4  # loose at first, so that a plan can slide along a constraint
_TOLERANCE = 2e-4  # a plan has converged when a step lowers its cost by less than this share
_SMALLEST_SHARE = 2e-3
_ACCURACY, _MOST_STEPS = 3e-4, 4  # of the integration in one step of a plan


@dataclass
class Plans:
    """Rows (x, u) of n plans (n, length, d + m), their last states, costs, and final discounts."""

    rows: Floats
    ends: Floats
    costs: Floats
    discounts: Floats

    @property
    def states(self) -> Floats:
        return self.rows[:, :, : self.ends.shape[1]]

    @property
    def controls(self) -> Floats:
        return self.rows[:, :, self.ends.shape[1] :]

    def __getitem__(self, chosen: Array | slice) -> "Plans":
        return Plans(*(array[chosen] for array in vars(self).values()))

    def __add__(self, other: "Plans") -> "Plans":
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return Plans(*map(np.concatenate, pairs))

    def take(self, other: "Plans", chosen: Array) -> None:
        """Replace the chosen plans by those of `other`."""
        for mine, theirs in zip(vars(self).values(), vars(other).values(), strict=True):
            mine[chosen] = theirs[chosen]


class Quadratics(NamedTuple):
    """The backward pass's models at each step of n plans; every shape starts with (n, length).

    The law is the free one, by which a control would leave its limit.
    """

    controls: Floats
    gains: Floats
    values: Floats
    gradients: Floats
    hessians: Floats  # upper triangles
    finite: Array


@dataclass(eq=False)
class ILQR:
    """Makes and optimises plans of `length` steps, each of which lasts `step`.

    `back_off` tightens the constraints. Copies share `programs`, the passes for each number of
    Runge-Kutta steps: a wider filter changes the clearance too little to compile them again.
    """

    problem: Problem
    terminal: TerminalCost
    step: float
    length: int
    back_off: float = 0.0
    programs: dict[int, Passes] = field(default_factory=dict)

    def __post_init__(self) -> None:
        system = self.problem.system
        self.d, self.m = len(system.low), len(system.control_low)
        self._correction = self.d + 2 * self.m + self.m * self.d  # columns of (x, u, k, K)
        steps = min(steps_needed(system, self.step, _ACCURACY), _MOST_STEPS)
        if steps not in self.programs:
            self.programs[steps] = compile_passes(self.problem, steps)
        self.passes = self.programs[steps]

    def rollout(
        self, starts: Floats, policy: Feedback, detour: Floats | None = None, steps: int = 0
    ) -> Plans:
        """Return the plans of a policy, after holding the `detour` controls for some steps."""
        n, d = starts.shape
        rows = np.empty((n, self.length, d + self.m))
        carried = np.column_stack([starts, np.zeros(n), np.ones(n), np.zeros(n)])
        settings = np.tile([self.step, _PENALTIES[-1], self.back_off], (n, 1))
        nothing = np.zeros((n, self._correction - d - self.m))
        for k in range(self.length):
            states = np.nan_to_num(carried[:, :d])
            controls = detour if detour is not None and k < steps else policy(states)
            out = self.passes.forward(carried, settings, states, controls, nothing)
            carried, rows[:, k] = out[:, : d + 3], out[:, d + 3 :]
        return self._finish(rows, carried)

    def track(self, rows: Floats) -> Plans:
        """Return plans that keep, by feedback, near rows (x, u) that need not fit the steps."""
        n = len(rows)
        corrections = self._corrections(Plans(rows, rows[:, -1, : self.d], np.zeros(n), np.ones(n)))
        out = np.empty_like(rows)
        return self._forward(corrections, out, np.arange(n), np.zeros(n), _PENALTIES[-1])

    def gains(self, plans: Plans) -> Floats:
        """Return K (n, length, m, d), the time-varying LQR gains that hold runs to the plans."""
        columns = self._corrections(plans)[:, :, -self.m * self.d :]
        return columns.reshape(len(columns), self.length, self.m, self.d)

    def optimise(self, plans: Plans, iterations: int) -> Plans:
        """Optimise the plans in place, and return them."""
        n = len(plans.costs)
        corrections = np.zeros((n, self.length, self._correction))
        trial = np.empty_like(plans.rows)
        for penalty in _PENALTIES[0 if self.problem.system.constraints else -1 :]:
            active, shares = np.arange(n), np.ones(n)
            corrections[:, :, : self.d + self.m] = plans.rows
            corrections[:, :, self.d + self.m :] = 0.0
            plans.take(self._forward(corrections, trial, active, shares, penalty), active)
            for _ in range(iterations):
                self._backward(plans, corrections, active, penalty)
                before, waiting = plans.costs.copy(), active
                for _ in range(3):
                    new = self._forward(corrections, trial, waiting, shares, penalty)
                    better = new.costs[waiting] < plans.costs[waiting]
                    plans.take(new, waiting[better])
                    shares[waiting] = np.minimum(shares[waiting] * np.where(better, 2, 0.3), 1)
                    waiting = waiting[~better]
                with np.errstate(invalid="ignore"):
                    gain = before - plans.costs
                size = np.abs(before - self.problem.floor)
                done = (gain > 0) & (gain < _TOLERANCE * shares * size)
                active = active[~done[active] & (shares[active] > _SMALLEST_SHARE)]
                if not len(active):
                    break
        return plans

    def best(self, guesses: Iterable[Plans], iterations: int) -> Plans:
        """Optimise several first guesses from the same starts; return the best plan from each."""
        best, *others = (self.optimise(plans, iterations) for plans in guesses)
        for plans in others:
            best.take(plans, plans.costs < best.costs)
        return best

    def quadratics(self, plans: Plans) -> Quadratics:
        """Return each step's affine law and quadratic cost-to-go."""
        width = len(self.passes.backward.program.outputs) - (self.d + 1) * (self.d + 2) // 2
        out = np.empty((len(plans.costs), self.length, width))
        self._backward(plans, out, np.arange(len(out)), _PENALTIES[-1])
        if (schedule := self.problem.varying) is not None:
            starts, (i, j) = plans.states[:, 0], np.triu_indices(self.d)
            slopes, curvatures = schedule.steady_rate_derivatives(starts)
            steady = np.column_stack([schedule.steady_rates(starts), slopes, curvatures[:, i, j]])
            out[:, :, -steady.shape[1] :] -= self._weights_left()[:, None] * steady[:, None]
        table, d, m = out[:, :, self._correction :], self.d, self.m
        u, K, V, Vx, Vxx = np.split(table, np.cumsum([m, m * d, 1, d]), axis=2)
        with np.errstate(all="ignore"):
            finite = np.isfinite(table.sum(axis=2))
        return Quadratics(u, K.reshape(*finite.shape, m, d), V[:, :, 0], Vx, Vxx, finite)

    def _corrections(self, plans: Plans) -> Floats:
        out = np.empty((len(plans.rows), self.length, self._correction))
        self._backward(plans, out, np.arange(len(out)), _PENALTIES[-1])
        return out

    def _backward(self, plans: Plans, out: Floats, active: Array, penalty: float) -> None:
        carried = self.terminal.quadratic(plans.ends)
        self._scan(self.passes.backward, active, carried, penalty, plans.rows, out, True)

    def _forward(
        self, corrections: Floats, out: Floats, active: Array, shares: Floats, penalty: float
    ) -> Plans:
        n = len(shares)
        carried = np.column_stack([corrections[:, 0, : self.d], np.zeros(n), np.ones(n), shares])
        self._scan(self.passes.forward, active, carried, penalty, corrections, out, False)
        return self._finish(out, carried)

    def _finish(self, rows: Floats, carried: Floats) -> Plans:
        ends, discounts = carried[:, : self.d].copy(), carried[:, self.d + 1].copy()
        with np.errstate(all="ignore"):
            costs = carried[:, self.d] + discounts * self.terminal(ends)
        if self.problem.varying is not None:
            costs -= self.problem.excess_rates(rows[:, 0, : self.d]) * self._weights_left()[0]
        return Plans(rows, ends, np.where(np.isfinite(costs), costs, np.inf), discounts)

    def _weights_left(self) -> Floats:
        """Return the cost of a rate of 1 from each step to the end, as the passes discount it."""
        fall = self.problem.rate * self.step
        onward = (1 + fall * (1 + fall / 2)) ** -np.arange(float(self.length))
        return onward.cumsum()[::-1] * self.step / (1 + fall / 2)

    def _scan(
        self, program: Native, active: Array, carried: Floats, penalty: float, *tables: object
    ) -> None:
        settings = np.array([self.step, penalty, self.back_off])
        cost = self.length * (100 + 0.2 * len(program.program.steps))
        arguments = program.address, len(program.program.outputs), active, carried, settings
        over_rows(_scan, -(-len(active) // WIDTH), cost, *arguments, *tables)


@compiled
def _scan(
    start: int,
    stop: int,
    address: int,
    outputs: int,
    active: Array,
    carried: Floats,
    settings: Floats,
    source: Floats,
    target: Floats,
    reverse: bool,
) -> None:
    """Run a program along the active plans, from `source` to as much of `target` as it has."""
    kept, length = carried.shape[1], source.shape[1]
    first = kept + len(settings)
    given, out = np.empty((first + source.shape[2], WIDTH)), np.empty((outputs, WIDTH))
    for block in range(start * WIDTH, stop * WIDTH, WIDTH):
        lanes = min(WIDTH, len(active) - block)
        for lane in range(WIDTH):
            for j in range(first):
                plan = active[block + min(lane, lanes - 1)]
                given[j, lane] = carried[plan, j] if j < kept else settings[j - kept]
        for step in range(length):
            k = length - 1 - step if reverse else step
            for lane in range(WIDTH):
                row = source[active[block + min(lane, lanes - 1)], k]
                for j in range(len(row)):
                    given[first + j, lane] = row[j]
            call(address, given, 0, out, 0, WIDTH)
            for j in range(kept):
                for lane in range(WIDTH):
                    given[j, lane] = out[j, lane]
            for lane in range(lanes):
                row = target[active[block + lane], k]
                for j in range(len(row)):
                    row[j] = out[kept + j, lane]
        for lane in range(lanes):
            for j in range(kept):
                carried[active[block + lane], j] = given[j, lane]
