"""Optimise many paths at once, each to a local optimum, a vector of paths at a time."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from functools import cache, partial
from typing import Self

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.compute.jit import compiled
from kernelrl.compute.threads import over_rows
from kernelrl.control.passes import compile_passes
from kernelrl.control.problem import Problem
from kernelrl.control.terminal import free_end, terminal_cost
from kernelrl.systems.native import WIDTH, Native, call
from kernelrl.systems.stepping import steps_needed

__all__ = ["Paths", "Planner", "Policy"]

Policy = Callable[[Floats], Floats]

_PENALTIES = 1e2, 1e4  # loose at first, so that a path can slide along a constraint
_BERTH = 0.002  # of a barrier's size; about as far as a fast path sinks into its penalty
_TOLERANCE = 2e-4  # a path has converged when a step lowers its cost by less than this share
_SMALLEST_SHARE = 2e-3
_ACCURACY, _MOST_STEPS = 3e-4, 4  # of the integration in one step of a path


@dataclass
class Paths:
    """Rows (x, u) of n paths (n, length, d + m), their last states, costs, and final discounts."""

    rows: Floats
    ends: Floats
    costs: Floats
    discounts: Floats

    def __getitem__(self, chosen: Array | slice) -> "Paths":
        return Paths(*(array[chosen] for array in vars(self).values()))

    def __add__(self, other: "Paths") -> "Paths":
        return Paths(
            *map(np.concatenate, zip(vars(self).values(), vars(other).values(), strict=True))
        )

    def take(self, other: "Paths", chosen: Array) -> None:
        """Replace the chosen paths by those of `other`."""
        for mine, theirs in zip(vars(self).values(), vars(other).values(), strict=True):
            mine[chosen] = theirs[chosen]


class Planner:
    """Makes and improves paths of `length` steps, each of which lasts `step`."""

    def __init__(self, problem: Problem, step: float, length: int) -> None:
        self.problem, self._compiled = problem, cache(partial(compile_passes, problem))
        self.d, self.m = len(problem.system.low), len(problem.system.control_low)
        self._correction = self.d + 2 * self.m + self.m * self.d  # columns of (x, u, k, K)
        self.berth, self.final = 0.0, terminal_cost(problem)
        self.resize(step, length)

    def wary(self) -> Self:
        """Return a planner that gives constraints a berth, as paths that make a law should.

        Where a law cuts a corner, the filter has to brake hard, which costs more than the berth.
        """
        planner = copy(self)
        planner.berth = _BERTH
        return planner

    def free_ended(self, step: float, length: int) -> Self:
        """Return a planner of another size, whose paths owe nothing to the rest point."""
        planner = copy(self)
        planner.final = free_end(self.problem)
        planner.resize(step, length)
        return planner

    def resize(self, step: float, length: int) -> None:
        """Change the paths' steps. Paths that were made before no longer fit."""
        self.step, self.length = step, length
        steps = steps_needed(self.problem.system, step, _ACCURACY)
        self.passes = self._compiled(min(steps, _MOST_STEPS))

    def follow(
        self, starts: Floats, policy: Policy, detour: Floats | None = None, steps: int = 0
    ) -> Paths:
        """Return the paths of a policy, after holding the `detour` controls for some steps."""
        n, d = starts.shape
        rows = np.empty((n, self.length, d + self.m))
        carried = np.column_stack([starts, np.zeros(n), np.ones(n), np.zeros(n)])
        settings = np.tile([self.step, _PENALTIES[-1], self.berth], (n, 1))
        nothing = np.zeros((n, self._correction - d - self.m))
        for k in range(self.length):
            states = np.nan_to_num(carried[:, :d])
            controls = detour if detour is not None and k < steps else policy(states)
            out = self.passes.forward(carried, settings, states, controls, nothing)
            carried, rows[:, k] = out[:, : d + 3], out[:, d + 3 :]
        return self._finish(rows, carried)

    def track(self, rows: Floats) -> Paths:
        """Return paths that keep, by feedback, near rows (x, u) that need not fit the steps."""
        n = len(rows)
        corrections = self.corrections(Paths(rows, rows[:, -1, : self.d], np.zeros(n), np.ones(n)))
        out = np.empty_like(rows)
        return self._forward(corrections, out, np.arange(n), np.zeros(n), _PENALTIES[-1])

    def corrections(self, paths: Paths) -> Floats:
        """Return each step's (x, u, k, K), where K is the gain that holds a run to the path."""
        out = np.empty((len(paths.rows), self.length, self._correction))
        self._backward(paths, out, np.arange(len(out)), _PENALTIES[-1])
        return out

    def improve(self, paths: Paths, iterations: int) -> Paths:
        """Optimise the paths in place, and return them."""
        n = len(paths.costs)
        corrections = np.zeros((n, self.length, self._correction))
        trial = np.empty_like(paths.rows)
        for penalty in _PENALTIES[0 if self.problem.system.constraints else -1 :]:
            active, shares = np.arange(n), np.ones(n)
            corrections[:, :, : self.d + self.m] = paths.rows
            corrections[:, :, self.d + self.m :] = 0.0
            paths.take(self._forward(corrections, trial, active, shares, penalty), active)
            for _ in range(iterations):
                self._backward(paths, corrections, active, penalty)
                before, waiting = paths.costs.copy(), active
                for _ in range(3):
                    new = self._forward(corrections, trial, waiting, shares, penalty)
                    better = new.costs[waiting] < paths.costs[waiting]
                    paths.take(new, waiting[better])
                    shares[waiting] = np.minimum(shares[waiting] * np.where(better, 2, 0.3), 1)
                    waiting = waiting[~better]
                with np.errstate(invalid="ignore"):
                    gain = before - paths.costs
                done = (gain > 0) & (
                    gain < _TOLERANCE * shares * np.abs(before - self.problem.floor)
                )
                active = active[~done[active] & (shares[active] > _SMALLEST_SHARE)]
                if not len(active):
                    break
        return paths

    def expansions(self, paths: Paths) -> Floats:
        """Return each step's free law (u, K) and cost-to-go (V, Vx, upper triangle of Vxx)."""
        width = len(self.passes.backward.program.outputs) - (self.d + 1) * (self.d + 2) // 2
        out = np.empty((len(paths.costs), self.length, width))
        self._backward(paths, out, np.arange(len(out)), _PENALTIES[-1])
        if (schedule := self.problem.varying) is not None:
            starts, (i, j) = paths.rows[:, 0, : self.d], np.triu_indices(self.d)
            slopes, curvatures = schedule.price_derivatives(starts)
            prices = np.column_stack([schedule.prices(starts), slopes, curvatures[:, i, j]])
            out[:, :, -prices.shape[1] :] -= self._weights_left()[:, None] * prices[:, None]
        return out[:, :, self._correction :]

    def doubts(self, paths: Paths) -> Floats:
        """Return how much of each path's cost is a guess at what follows its end."""
        return np.nan_to_num(paths.discounts * self.final(paths.ends)[:, -1], nan=np.inf)

    def _backward(self, paths: Paths, out: Floats, active: Array, penalty: float) -> None:
        carried = self.final(paths.ends)[:, :-1].copy()
        self._scan(self.passes.backward, active, carried, penalty, paths.rows, out, True)

    def _forward(
        self, corrections: Floats, out: Floats, active: Array, shares: Floats, penalty: float
    ) -> Paths:
        n = len(shares)
        carried = np.column_stack([corrections[:, 0, : self.d], np.zeros(n), np.ones(n), shares])
        self._scan(self.passes.forward, active, carried, penalty, corrections, out, False)
        return self._finish(out, carried)

    def _finish(self, rows: Floats, carried: Floats) -> Paths:
        ends, discounts = carried[:, : self.d].copy(), carried[:, self.d + 1].copy()
        with np.errstate(all="ignore"):
            costs = carried[:, self.d] + discounts * self.final(ends)[:, 0]
        if self.problem.varying is not None:
            costs -= self.problem.surcharges(rows[:, 0, : self.d]) * self._weights_left()[0]
        return Paths(rows, ends, np.where(np.isfinite(costs), costs, np.inf), discounts)

    def _weights_left(self) -> Floats:
        """Return the cost of a rate of 1 from each step to the end, as the passes discount it."""
        fall = self.problem.rate * self.step
        onward = (1 + fall * (1 + fall / 2)) ** -np.arange(float(self.length))
        return onward.cumsum()[::-1] * self.step / (1 + fall / 2)

    def _scan(
        self, program: Native, active: Array, carried: Floats, penalty: float, *tables: object
    ) -> None:
        settings, outputs = np.array([self.step, penalty, self.berth]), len(program.program.outputs)
        cost = self.length * (100 + 0.2 * len(program.program.steps))
        arguments = program.address, outputs, active, carried, settings, *tables
        over_rows(_scan, -(-len(active) // WIDTH), cost, *arguments)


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
    """Run a program along the active paths, from `source` to as much of `target` as it has."""
    kept, length = carried.shape[1], source.shape[1]
    first = kept + len(settings)
    given, out = np.empty((first + source.shape[2], WIDTH)), np.empty((outputs, WIDTH))
    for block in range(start * WIDTH, stop * WIDTH, WIDTH):
        lanes = min(WIDTH, len(active) - block)
        for lane in range(WIDTH):
            for j in range(first):
                path = active[block + min(lane, lanes - 1)]
                given[j, lane] = carried[path, j] if j < kept else settings[j - kept]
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
