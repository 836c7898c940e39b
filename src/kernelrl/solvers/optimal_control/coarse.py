"""A coarse but global solution, by KBSF value iteration on the equations.

It cannot be trapped in a local optimum, so its trajectories are first guesses for iLQR. Breaking a
constraint is charged, which keeps it away from states that the filter could not save.
"""

from itertools import product

import numpy as np

from kernelrl.checks import Floats
from kernelrl.compute.placement import even_points
from kernelrl.models.interface import Outcomes
from kernelrl.models.symbolic.native import Native, compile_terms
from kernelrl.models.symbolic.stepping import MOST_STEPS, advance, at, steps_needed
from kernelrl.models.symbolic.terms import apply, as_term, dot
from kernelrl.solvers.kbsf import ValueIteration
from kernelrl.solvers.optimal_control.laws import LocalLaws, embed
from kernelrl.solvers.optimal_control.problem import Problem

__all__ = ["CoarseSolution", "SymbolicSteps"]

_PENALTY = 20.0  # cost rates per unit of the cost's scale, for being beyond a constraint or a range
_MOST_ACTIONS = 27
_FEWEST, _FINEST = 256, 2000  # representatives in all, and along one state
_BASIN = 0.15  # the regulator takes over below this share of the usual cost-to-go


class SymbolicSteps:
    """The equations behind the model interface. A step lasts `hold`, and pays for breaches too.

    Noise becomes a pair of next states for each Wiener process, which have its covariance.
    """

    def __init__(self, problem: Problem, hold: float) -> None:
        self.problem, self.hold = problem, hold
        self.discount = np.exp(-max(problem.rate, 0.01 / problem.slowest) * hold)
        self._step = self._compile()

    def step(self, states: Floats, actions: Floats) -> Outcomes:
        problem, system, (n, d) = self.problem, self.problem.system, states.shape
        out = self._step(np.repeat(states, len(actions), axis=0), np.tile(actions, (n, 1)))
        out = out.reshape(n, len(actions), -1)
        costs, going, ends = out[:, :, 0], out[:, :, 1], out[:, :, 2:]  # views
        costs -= problem.excess_rates(states)[:, None] * problem.weight(self.hold)
        failed = ~np.isfinite(out).all(axis=2)
        out[failed] = 0.0
        costs[failed] = _PENALTY * problem.cost_scale * self.hold / (1 - self.discount)
        ends = ends.reshape(*costs.shape, -1, d)
        ends = np.where(system.periods, ends, ends.clip(system.low, system.high))
        return Outcomes(-costs, going, ends)

    def embed(self, states: Floats) -> Floats:
        return embed(self.problem.system, states)

    def _compile(self) -> Native:
        """Return the program (x, u) -> cost, whether the task goes on, and likely end points."""
        problem, system, e = self.problem, self.problem.system, self.problem.system.equations
        steps = min(steps_needed(system, self.hold, 1e-3, least=2), MOST_STEPS // 2)
        aim = problem.aim()
        x, cost, going, h = e.x, as_term(0), as_term(1), self.hold / steps
        for step in range(steps):
            going *= 1 - sum(margin >= 0 for margin in at(system, aim, x))
            x, paid = advance(system, x, e.u, h)
            beyond = sum(problem.intrusions(at(system, e.barriers, x)), as_term(0))
            for y, low, high, period in zip(
                x, system.low, system.high, system.periods, strict=True
            ):
                beyond += 0 if period else 0.1 * abs(y - apply("clip", y, low, high)) / (high - low)
            charge = h * _PENALTY * problem.cost_scale * apply("min", 20 * beyond, 1 + beyond)
            cost += going * np.exp(-e.discount_rate * h * step) * (paid + charge)
        going *= 1 - sum(margin >= 0 for margin in at(system, aim, x))
        cost += (1 - going) * problem.goal_cost * np.sqrt(self.discount)
        processes = len(e.noise[0])
        kicks = np.sqrt(processes * self.hold) * np.vstack([np.eye(processes), -np.eye(processes)])
        middle = [(a + b) / 2 for a, b in zip(e.x, x, strict=True)]
        noise = [at(system, row, middle) for row in e.noise]
        ends = [y + dot(row, kick) for kick in kicks for y, row in zip(x, noise, strict=True)]
        return compile_terms([*e.x, *e.u], [cost, going, *(ends or x)])


class CoarseSolution:
    """KBSF's solution with about `work` next states, of all representatives and controls."""

    def __init__(self, problem: Problem, work: int) -> None:
        self.problem, system = problem, problem.system
        d, actions = len(system.low), _actions(problem)
        outcomes = len(actions) * max(2 * len(system.equations.noise[0]), 1)
        count = min(max(work // outcomes, _FEWEST), _FINEST**d)
        states = system.low + system.span * even_points(count, d, problem.rng)
        # A step must outrun the blur, which is about the spacing of the representatives.
        hold = max(problem.fastest * min(0.75 * count ** (-0.5 / d), 0.25), system.sample_time)
        model = SymbolicSteps(problem, hold)
        self._kbsf = ValueIteration(model, states, actions, d + 2, tol=1e-3, max_iter=200)
        self._costs = -self._kbsf.values
        self._basin = _BASIN * (np.median(self._costs) - self._costs.min())

    def __call__(self, states: Floats) -> Floats:
        """Return the best control by one step's look-ahead, or near the equilibrium the LQR's."""
        kbsf = self._kbsf
        controls, far = np.empty((len(states), kbsf.actions.shape[1])), np.ones(len(states), bool)
        if self.problem.regulator is not None:
            local = self.problem.regulator.blend(states)
            controls[:] = local.controls
            far = ~(local.cost_to_go - self.problem.floor < self._basin)
        if far.any():
            controls[far] = kbsf.actions[kbsf.look_ahead(states[far]).argmax(axis=1)]
        return controls

    def laws(self, most: int) -> LocalLaws:
        """Return the solution as up to `most` local models, fitted by least squares.

        The fit averages out the errors that the scatter of the representatives leaves in each.
        """
        system, kbsf = self.problem.system, self._kbsf
        centres = kbsf.representatives[:most]
        n, d = centres.shape
        columns = kbsf.index.query(embed(system, centres), 6 * d)[1]
        gaps = system.difference(kbsf.representatives[columns], centres[:, None]) / system.span
        design = np.concatenate([np.ones((n, gaps.shape[1], 1)), gaps], axis=2)
        controls = kbsf.actions[kbsf.q_values.argmax(axis=1)]
        targets = np.column_stack([self._costs, controls])[columns]
        fit = np.linalg.solve(design.mT @ design, design.mT @ targets).mT
        levels, slopes = fit[:, :, 0], fit[:, :, 1:] / system.span
        parts = levels[:, 0], slopes[:, 0], np.zeros((n, d, d)), levels[:, 1:], slopes[:, 1:]
        return LocalLaws(system, centres, *parts)


def _actions(problem: Problem) -> Floats:
    """Return a grid of controls that holds the limits and the equilibrium's control."""
    system = problem.system
    low, high = problem.useful
    idle = (
        (low + high) / 2
        if problem.schedule is None
        else problem.schedule.points[-1, len(system.low) :].clip(low, high)
    )
    levels = 3 if len(low) > 1 else 9 if system.noisy else 5  # under noise no plan refines them
    shares = np.array(list(product(np.linspace(-1, 1, levels), repeat=len(low))))
    shares = shares[np.argsort(np.abs(shares).sum(axis=1), kind="stable")[:_MOST_ACTIONS]]
    return np.unique(idle + shares * np.where(shares < 0, idle - low, high - idle), axis=0)
