"""The equilibria that a controller makes for, one for each value of what no control can change.

A set-point or a load that is written as a constant state, or a total that the dynamics conserve, is
an invariant θ = W x. The best equilibrium (x*, u*) and its cost rate l* then depend on θ. They are
found at scattered values of θ, and expanded about the nearest, as in gain scheduling.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.compute.neighbors import Neighbors
from kernelrl.compute.placement import even_points
from kernelrl.models.symbolic.calculus import jacobian
from kernelrl.models.symbolic.equilibria import settle
from kernelrl.models.symbolic.native import compile_terms
from kernelrl.models.symbolic.system import System
from kernelrl.solvers.optimal_control.cost import quadratic_cost
from kernelrl.solvers.optimal_control.equilibrium import states_that_matter
from kernelrl.solvers.optimal_control.laws import FARTHEST, embed

__all__ = ["Schedule"]

_POINTS, _MOST_POINTS = 64, 256  # for each invariant, and in all
_EXACT = 1e-9
_ACTIVE = 1e-6  # a limit this near, as a share of the ranges, holds the equilibrium back


@dataclass(frozen=True, eq=False)
class Schedule:
    """n equilibria, the cheapest last. Without invariants there is one, and q is 0.

    Attributes:
        invariants: W (q, d), orthonormal in units of the ranges.
        points: rows (x*, u*), (n, d + m).
        tangents: their derivatives in θ, (n, d + m, q), in units of the ranges.
    """

    system: System
    invariants: Floats
    points: Floats
    tangents: Floats

    @classmethod
    def about(cls, system: System, equilibrium: Floats) -> Self:
        """Return the schedule of a system whose cheapest equilibrium is this row (x, u)."""
        invariants = _invariants(system)
        if not len(invariants):
            return cls(system, invariants, equilibrium[None], np.zeros((1, len(equilibrium), 0)))
        points = np.vstack([_equilibria(system, invariants, equilibrium), equilibrium])
        return cls(system, invariants, points, _tangents(system, invariants, points))

    def allows(self, point: Floats) -> bool:
        """Return whether an equilibrium may lie at this row (x, u)."""
        system, d = self.system, len(self.system.low)
        low, high = _bounds(system, len(self.invariants)).T
        point = np.r_[system.wrap(point[:d]), point[d:]]
        return bool(((low <= point) & (point <= high)).all() and system.allows(point[:d]))

    def only(self, chosen: Array) -> Self:
        """Return the schedule of some of the equilibria."""
        return replace(self, points=self.points[chosen], tangents=self.tangents[chosen])

    def nearest(self, states: Floats) -> Array:
        """Return the index of the equilibrium whose invariants are nearest to each state's."""
        if len(self.points) == 1:
            return np.zeros(len(states), int)
        return self._index.query(self._embedded(states), 1)[1][:, 0]

    def at(self, states: Floats) -> Floats:
        """Return the equilibrium (x*, u*) that belongs to each state."""
        index, offsets = self._located(states)
        shifts = (self.tangents[index] @ offsets[:, :, None])[:, :, 0]
        return self.points[index] + shifts * np.diff(self.system.equations.ranges)[:, 0]

    def steady_rates(self, states: Floats) -> Floats:
        """Return l* at each state's invariants: the steady-state cost rate."""
        (index, offsets), (values, slopes, curvatures) = self._located(states), self._expansions
        halfway = slopes[index] + (curvatures[index] @ offsets[:, :, None])[:, :, 0] / 2
        return values[index] + (halfway * offsets).sum(axis=1)

    def steady_rate_derivatives(self, states: Floats) -> tuple[Floats, Floats]:
        """Return the gradients (n, d) and Hessians (n, d, d) of `steady_rates`."""
        (index, offsets), (_, slopes, curvatures) = self._located(states), self._expansions
        W = self.invariants / self.system.span
        gradients = slopes[index] + (curvatures[index] @ offsets[:, :, None])[:, :, 0]
        return gradients @ W, W.T @ curvatures[index] @ W

    @cached_property
    def _expansions(self) -> tuple[Floats, Floats, Floats]:
        d, T = len(self.system.low), self.tangents
        gradients, hessians = quadratic_cost(self.system, self.points)
        values = self.system.cost(self.points[:, :d], self.points[:, d:])
        return values, (gradients[:, None] @ T)[:, 0], T.mT @ hessians @ T

    @cached_property
    def _index(self) -> Neighbors:
        return Neighbors(self._embedded(self.points[:, : len(self.system.low)]))

    def _embedded(self, states: Floats) -> Floats:
        W, span = self.invariants, self.system.span
        return embed(self.system, self._bounded(states) / span @ W.T @ W * span)

    def _located(self, states: Floats) -> tuple[Array, Floats]:
        index = self.nearest(states)
        gaps = self.system.difference(self._bounded(states), self.points[index, : states.shape[1]])
        return index, gaps / self.system.span @ self.invariants.T

    def _bounded(self, states: Floats) -> Floats:
        low, far = self.system.low, FARTHEST * self.system.span
        return np.nan_to_num(states).clip(low - far, low + far)


def _invariants(system: System) -> Floats:
    """Return the constant states, and the sums of others that have no drift whatever the controls.

    With a goal there are none, since the terminal cost there is taken to be one number.
    """
    d, matter = len(system.low), states_that_matter(system)
    rates = system.rates(system.sample(512), system.sample_controls(512, seed=1)) / system.span
    sizes = np.abs(rates).max(axis=0)
    rows, moving = np.eye(d)[matter & (sizes == 0)], matter & (sizes > 0) & (system.periods == 0)
    if moving.any():
        _, levels, axes = np.linalg.svd(rates[:, moving] / sizes[moving], full_matrices=False)
        sums = np.linalg.qr((axes[levels < _EXACT * levels[0]] / sizes[moving]).T)[0].T
        rows = np.vstack([rows, sums @ np.eye(d)[moving]])
    return rows[:0] if system.has_goal else rows


def _bounds(system: System, invariants: int) -> Floats:
    """A corner of the invariants' ranges may well have its equilibrium outside the others'."""
    beyond = np.pad(system.span * (invariants > 0), (0, len(system.control_low)))
    return system.equations.ranges + np.outer(beyond, [-1, 1])


def _equilibria(system: System, invariants: Floats, equilibrium: Floats) -> Floats:
    """Return the best equilibrium at each of some values of the invariants, if there is one."""
    (low, high), (q, d), rng = system.equations.ranges.T, invariants.shape, np.random.default_rng(0)
    count, W = min(q * _POINTS, _MOST_POINTS), np.pad(invariants, ((0, 0), (0, len(low) - d)))
    free, spots = np.eye(len(low)) - W.T @ W, rng.random((count, len(low)))
    used = W.any(axis=0)
    spots[:, used] = even_points(count, used.sum(), rng)
    guesses = (equilibrium - low) / (high - low), np.full(len(low), 0.5), spots
    starts = low + (high - low) * np.vstack([spots + (guess - spots) @ free for guess in guesses])
    cost, matter = system.equations.cost, states_that_matter(system)
    points, values = settle(system, cost, starts, matter, free=free, bounds=_bounds(system, q))
    best = values.reshape(-1, count).round(9).argmin(axis=0) * count + np.arange(count)
    return points[best[np.isfinite(values[best])]]


def _tangents(system: System, invariants: Floats, points: Floats) -> Floats:
    """Return the cheapest moves that change θ, stay at equilibrium, and keep the active limits."""
    e, (n, size), (q, d) = system.equations, points.shape, invariants.shape
    z, span = [*e.x, *e.u], np.diff(e.ranges)[:, 0]
    rates = [rate for rate, kept in zip(e.rates, states_that_matter(system), strict=True) if kept]
    W = np.pad(invariants, ((0, 0), (0, size - d)))
    ends = [z[i] - end for i, pair in enumerate(_bounds(system, q)) for end in pair]
    terms = [*rates, *e.barriers, *ends]
    out = compile_terms(z, [*terms, *(t for row in jacobian(terms, z) for t in row)])(points)
    slopes = np.nan_to_num(out[:, len(terms) :], posinf=0, neginf=0).reshape(n, -1, size) * span
    lengths = np.linalg.norm(slopes, axis=2) + 1e-300
    binding = np.abs(out[:, : len(terms)]) < _ACTIVE * lengths
    binding[:, : len(rates)] = True
    rows = np.concatenate([np.tile(W, (n, 1, 1)), slopes * (binding / lengths)[:, :, None]], axis=1)
    inverse, H = np.linalg.pinv(rows, rcond=1e-8), quadratic_cost(system, points)[1]
    moves, free = inverse[:, :, :q], np.eye(size) - inverse @ rows
    held = (np.eye(size) - free) * np.trace(H, axis1=1, axis2=2)[:, None, None]
    return moves - free @ np.linalg.solve(free @ H @ free + held, free @ H @ moves)
