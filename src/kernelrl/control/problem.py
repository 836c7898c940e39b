"""What every stage of `solve` needs to know of a system: its scales, its rest point and its starts."""

import numpy as np

from kernelrl.checks import Floats
from kernelrl.control.laws import LocalLaws
from kernelrl.safety.filter import SafetyFilter
from kernelrl.safety.judging import CLEARANCE, SIZE
from kernelrl.safety.selection import allowed_states
from kernelrl.systems.calculus import jacobian
from kernelrl.systems.equilibria import equilibria, linearise, riccati
from kernelrl.systems.native import compile_terms
from kernelrl.systems.plant import Plant
from kernelrl.systems.stepping import time_scale
from kernelrl.systems.terms import Term, apply, as_term

__all__ = ["Problem"]


class Problem:
    """A system with its filter.

    Attributes:
        fastest, slowest: how long the states typically take to cross their ranges.
        rate: the discount rate, or a slight one if it is 0.
        cost_scale: how much the cost rate varies over the ranges.
        rest: the allowed rest point (x, u) of least cost, or None.
        regulator: the linear-quadratic regulator about it, or None. A task with a goal has neither.
        floor: the regulator's cost-to-go at rest, or 0.
    """

    def __init__(self, guard: SafetyFilter, rng: np.random.Generator) -> None:
        self.guard, self.system, self.rng = guard, guard.system, rng
        system = self.system
        self.plant = Plant(system)
        self.fastest, self.slowest = time_scale(system)
        self.rate = max(system.discount_rate, 1e-4 / self.slowest)
        costs = system.cost(system.sample(512), system.sample_controls(512, seed=1))
        self.cost_scale = float(np.abs(costs).mean() if system.has_goal else costs.std()) or 1.0
        points = [] if system.has_goal else equilibria(system, system.equations.cost)
        self.rest = points[0] if len(points) else None
        self.regulator = None if self.rest is None else self._regulator(self.rest)
        self.floor = 0.0 if self.regulator is None else float(self.regulator.values[0])

    def intrusions(self, barriers: list[Term]) -> list[Term]:
        """Return how far within the filter's clearance each barrier is, as a share of its size."""
        table = self.guard.tables.barriers
        pairs = zip(barriers, table[CLEARANCE], table[SIZE], strict=True)
        return [apply("max", as_term(0), (clearance - h) / size) for h, clearance, size in pairs]

    def starts(self, count: int) -> Floats:
        """Return states within the ranges, certified if enough are, and not yet at the goal.

        In many dimensions nearly all of a box is near its faces, while tasks begin with most states
        near their resting values. So half the draws are pulled that way, each state by its own share.
        """
        system, rng = self.system, self.rng
        states = allowed_states(system, 3 * count, rng)
        centre = (
            (system.low + system.high) / 2 if self.rest is None else self.rest[: len(system.low)]
        )
        shares = np.minimum(rng.uniform(0, 2, states.shape), 1) ** 2
        shares[::2] = 1.0
        states = system.wrap(centre + shares * system.difference(states, centre))
        for wanted in system.allows, lambda x: ~system.at_goal(x), self.guard.certifies:
            chosen = wanted(states)
            states = states[chosen] if chosen.mean() > 0.02 else states
        return states[:count]

    def _regulator(self, point: Floats) -> LocalLaws | None:
        """Solve the sampled, discounted problem with the dynamics linear and the cost quadratic."""
        system, e = self.system, self.system.equations
        d, z, dt = len(e.x), [*e.x, *e.u], system.sample_time
        [slope] = jacobian([e.cost], z)
        expansion = compile_terms(z, [e.cost, *slope, *np.ravel(np.array(jacobian(slope, z)))])
        values, span = expansion(point[None])[0], np.diff(e.ranges)[:, 0]
        gradient = values[1 : 1 + len(z)] * span
        levels, axes = np.linalg.eigh(
            values[1 + len(z) :].reshape(len(z), -1) * np.outer(span, span)
        )
        hessian = axes * np.maximum(levels, 1e-9 * self.cost_scale) @ axes.T
        step = np.eye(len(z))
        step[:d] = np.hstack(linearise(system, point, self.plant.steps)) * span / span[:d, None]
        middle, discount = (np.eye(len(z)) + step) / 2, np.exp(-self.rate * dt)
        weight = dt * np.sqrt(discount)
        W, w = weight * middle.T @ hessian @ middle, weight * middle.T @ gradient
        A, B = step[:d, :d], step[:d, d:]
        solution = riccati(np.sqrt(discount) * A, np.sqrt(discount) * B, (W + W.T) / 2)
        if solution is None:
            return None
        P, K = solution
        p = np.linalg.solve(np.eye(d) - discount * (A + B @ K).T, w[:d] + K.T @ w[d:])
        pull = w[d:] + discount * B.T @ p
        k = -np.linalg.solve(W[d:, d:] + discount * B.T @ P @ B, pull)
        P, p = P / np.outer(span[:d], span[:d]), p / span[:d]
        shaking = dt * np.sum(system.covariance(point[:d]) * P) / 2
        value = (weight * values[0] + pull @ k / 2 + shaking) / (1 - discount)
        law = point[d:] + k * span[d:], K * span[d:, None] / span[:d]
        return LocalLaws(system, *(np.array([part]) for part in (point[:d], value, p, P, *law)))
