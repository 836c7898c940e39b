"""Refine a feedback law by the paper's policy iteration, which takes the noise into account."""

import numpy as np

from kernelrl.checks import Floats
from kernelrl.control.laws import LocalLaws
from kernelrl.control.paths import Policy
from kernelrl.control.problem import Problem

__all__ = ["refined"]

_STATES, _ROUNDS = 600, 3
_NUDGE = 1e-3  # of a range, for central differences


def refined(problem: Problem, policy: Policy) -> LocalLaws:
    """Return the greedy law of the last CTGP, as local models about the states it learnt on."""
    from kernelrl.rkhs.iteration import PolicyIteration

    system, states = problem.system, problem.starts(_STATES)
    iteration = PolicyIteration(barrier=problem.guard, iterations=_ROUNDS, tol=0.0)
    value = iteration.fit(system, policy, states).value_
    if problem.rest is not None:
        states = np.vstack([states, problem.rest[: len(system.low)]])

    def unlimited(x: Floats) -> Floats:
        _, r, M = system.cost_terms(x)
        pull = r + np.einsum("nij,ni->nj", system.control_matrix(x), value.gradient(x))
        ridge = np.diag(1e-5 * problem.cost_scale / system.control_span**2)
        return -np.linalg.solve(M + ridge, pull[:, :, None])[:, :, 0]

    hessians, gains = (
        np.stack(
            [
                (f(states + n) - f(states - n)) / (2 * n.sum())
                for n in np.diag(_NUDGE * system.span)
            ],
            axis=-1,
        )
        for f in (value.gradient, unlimited)
    )
    parts = value.predict(states), value.gradient(states), hessians, unlimited(states), gains
    return LocalLaws(system, states, *parts)
