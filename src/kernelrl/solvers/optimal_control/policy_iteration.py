"""Refine a feedback law by the paper's policy iteration, which takes the noise into account."""

import numpy as np

from kernelrl.checks import Floats
from kernelrl.solvers.optimal_control.ilqr import Feedback
from kernelrl.solvers.optimal_control.laws import LocalLaws
from kernelrl.solvers.optimal_control.problem import Problem

__all__ = ["policy_iteration"]

_STATES, _ROUNDS = 600, 3
_NUDGE = 1e-3  # of a range, for central differences


def policy_iteration(problem: Problem, policy: Feedback) -> LocalLaws:
    """Return the greedy law of the last CTGP, as local models about the states it learnt on."""
    from kernelrl.rkhs.iteration import PolicyIteration  # it imports scikit-learn

    system, states = problem.guard.system, problem.starts(_STATES)
    iteration = PolicyIteration(barrier=problem.guard, iterations=_ROUNDS, tol=0.0)
    value = iteration.fit(system, policy, states).value_
    if problem.schedule is not None:
        states = np.vstack([states, problem.schedule.points[-1, : len(system.low)]])

    def unlimited(x: Floats) -> Floats:
        return system.greedy(x, value.gradient(x))[0]

    def slopes(function: Feedback) -> Floats:
        nudges = np.diag(_NUDGE * system.span)
        changes = [(function(states + n) - function(states - n)) / (2 * n.sum()) for n in nudges]
        return np.stack(changes, axis=-1)

    cost_to_go = value.predict(states), value.gradient(states), slopes(value.gradient)
    laws = LocalLaws(system, states, *cost_to_go, unlimited(states), slopes(unlimited))
    return laws.raised(system, *(-amount for amount in problem.base_models(states)))
