"""The Bellman equation of one policy on a system's equations, sampled along its trajectories.

The paper's theorem needs a set of states that the policy never leaves, and its runs give one.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from kernelrl.checks import Floats
from kernelrl.compute.placement import one_per_cell
from kernelrl.kernels import Kernel
from kernelrl.models.symbolic.plant import Plant
from kernelrl.models.symbolic.simulation import Simulation
from kernelrl.rkhs.collocation import collocate
from kernelrl.rkhs.experience import Feedback, advance, as_rates, entrances
from kernelrl.rkhs.functionals import Functionals
from kernelrl.rkhs.learning import Batch, Learner
from kernelrl.rkhs.operators import Generator
from kernelrl.solvers.optimal_control.laws import embed
from kernelrl.solvers.optimal_control.problem import Problem
from kernelrl.solvers.optimal_control.value_function import ValueFunction, prior_applied

__all__ = ["PolicyEvaluation"]

_MOST_VISITS = 60_000
_OFTEN = 0.2  # the share of states drawn by how often they are visited; the rest are spread evenly
_STEADY_VISITS = 4_000
_ASTRAY = 1.0  # ranges beyond the ranges


@dataclass(frozen=True, eq=False)
class PolicyEvaluation:
    """`runs` are the policy's. U is the generator if `continuous`, and else one sample's step."""

    problem: Problem
    policy: Feedback
    runs: Simulation
    continuous: bool
    count: int

    def states(self, count: int) -> Floats:
        """Return about this many states of the runs, and the equilibria."""
        problem, visits = self.problem, self._visits
        often = int(_OFTEN * count)
        spread = one_per_cell(embed(problem.system, visits), np.arange(len(visits)), count - often)
        parts = [visits[spread], visits[-often:]]
        if problem.schedule is not None:
            parts.append(problem.schedule.points[:, : visits.shape[1]])
        return problem.rng.permutation(np.unique(np.vstack(parts), axis=0))

    def values(self, kernels: Iterable[Kernel], learner: Learner) -> Iterator[ValueFunction]:
        """Yield the policy's cost-to-go as this learner finds it, after each kernel in turn."""
        batch, offset = self._batch()
        for correction in collocate(kernels, learner, batch):
            yield ValueFunction(self.problem, correction, offset)

    @cached_property
    def _visits(self) -> Floats:
        """The runs' states in random order, but for those at the goal or far astray."""
        states = self.runs.states.reshape(-1, self.runs.states.shape[2])
        visits = self._usable(states[self.problem.rng.permutation(len(states))[:_MOST_VISITS]])
        return np.vstack([self.runs.states[:, 0], visits])

    def _usable(self, states: Floats) -> Floats:
        system = self.problem.system
        states = system.wrap(states[np.isfinite(states).all(axis=1)])
        near = np.abs(states - states.clip(system.low, system.high)) <= _ASTRAY * system.span
        return states[near.all(axis=1) & ~system.at_goal(states)]

    def _batch(self) -> tuple[Batch, float]:
        """Return the equations U W = R - U V₀, and a constant of V that they leave out."""
        problem, system = self.problem, self.problem.system
        states = self.states(self.count)
        functionals, targets = self._equations(states)
        anchors, values, offset = states[:0], 0.0, 0.0
        if system.has_goal and self.continuous:
            ends = self.runs.states[self.runs.reached, -1]
            anchors, values = entrances(system, self.policy, states, ends), problem.goal_cost
        if system.noisy and not system.has_goal:
            steady = self._steady_residual()
            targets -= steady * functionals.factors[:, :, 0].sum(axis=1)
            offset = steady * bool(system.discount_rate)
        if not (system.discount_rate or problem.seeks_goal) and problem.schedule is not None:
            anchors, values = problem.schedule.points[:, : states.shape[1]], problem.floor
        known = Functionals.values_at(anchors)
        given = values - prior_applied(problem, known) if len(known) else np.empty(0)
        return Batch(known.followed_by(functionals), np.r_[given, targets], len(known)), offset

    def _steady_residual(self) -> float:
        """Return the mean of W once the runs have settled, which may dwarf its variation.

        Under the stationary distribution the mean of U W is that of W times U 1.
        """
        late = self.runs.states[:, self.runs.states.shape[1] // 2 :]
        late = self.problem.rng.permutation(late.reshape(-1, late.shape[2]))[:_STEADY_VISITS]
        if not len(late := self._usable(late)):
            return 0.0
        functionals, targets = self._equations(late)
        return float(targets.sum() / functionals.factors[:, :, 0].sum())

    def _equations(self, states: Floats) -> tuple[Functionals, Floats]:
        functionals, costs = (self._rates if self.continuous else self._steps)(states)
        costs = costs - prior_applied(self.problem, functionals)
        sound = np.isfinite(costs + functionals.factors.sum(axis=(1, 2)))
        return functionals[sound], costs[sound]

    def _rates(self, states: Floats) -> tuple[Functionals, Floats]:
        problem = self.problem
        rates = as_rates(problem.system, self.policy, states, states[:0])
        motion = rates["drift"], rates["covariance"]
        costs = rates["costs"] - problem.excess_rates(states)
        return Generator(problem.rate).functionals(states, *motion), costs

    def _steps(self, states: Floats) -> tuple[Functionals, Floats]:
        """The model gives E V(x⁺) (theorem E.1), by two points for each Wiener process."""
        problem, system = self.problem, self.problem.system
        steps = advance(self._plant, self.policy, states, 1, None)
        ends, discount = steps.next_states[:, None], np.exp(-problem.rate * system.sample_time)
        if system.noisy:
            kicks = system.diffusion(states).mT
            kicks *= np.sqrt(kicks.shape[1] * system.sample_time)
            ends = ends + np.concatenate([kicks, -kicks], axis=1)
        over = system.at_goal(system.wrap(ends.reshape(-1, ends.shape[2]))).reshape(ends.shape[:2])
        factors = np.column_stack([np.ones(len(states)), -discount * ~over / over.shape[1]])
        costs = steps.costs - problem.excess_rates(states) * problem.weight(system.sample_time)
        costs += discount * problem.goal_cost * over.mean(axis=1)
        return Functionals(np.hstack([states[:, None], ends]), factors[:, :, None]), costs

    @cached_property
    def _plant(self) -> Plant:
        return Plant(self.problem.system)
