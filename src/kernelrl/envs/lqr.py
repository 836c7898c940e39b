"""The yardstick for the pole tasks: push the way that a linear-quadratic regulator would.

No controller can save every test start, so a success rate means little without this one beside it.
"""

from itertools import product

import gymnasium
import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg import expm

from kernelrl.checks import Array, as_floats
from kernelrl.compute.lqr import lqr
from kernelrl.envs.poles import Poles
from kernelrl.envs.protocols import as_task, score
from kernelrl.errors import InputError

__all__ = ["SignOfLQR", "tuned_lqr"]

_WEIGHTS = [0.01, 1.0, 100.0], [0.01, 1.0, 100.0], [1.0, 100.0, 1e4], [0.01, 1.0, 100.0]
_SCREENING_STEPS = 200


class SignOfLQR:
    """The policy that pushes right where the regulator's force, -gain · s, is positive.

    Args:
        env: a pole task, or its id.
        weights: the costs of the squares of x, x', each angle and each angular rate, against a
            cost of 1 for the squared force.
    """

    def __init__(self, env: str | gymnasium.Env, weights: ArrayLike = (1, 1, 1, 1)) -> None:
        task, _ = as_task(env)
        if not isinstance(task, Poles):
            raise InputError(f"The sign of LQR is a policy for the pole tasks, not for {env}.")
        self.weights = as_floats(weights, "weights")
        if self.weights.shape != (4,) or (self.weights <= 0).any():
            raise InputError(f"weights must be four positive numbers, not {weights!r}.")
        rates = np.hstack(task.linearized())
        held = expm(task.interval * np.vstack([rates, np.zeros(rates.shape[1])]))
        costs = [*self.weights[:2], *np.tile(self.weights[2:], task.poles), 1.0]
        if (regulator := lqr(held[:-1], np.diag(costs))) is None:
            raise InputError(f"The Riccati equation has no stable solution for {weights!r}.")
        self.gain = -regulator.gain[0]

    def __call__(self, states: ArrayLike) -> Array:
        """Return an action for each state (n, d), or one action for one state (d,)."""
        return (np.dot(states, self.gain) < 0).astype(np.int64)


def tuned_lqr(env: str | gymnasium.Env) -> SignOfLQR:
    """Return the sign-of-LQR policy that saves the most test starts, among 81 sets of weights.

    The share of starts that survive a few seconds bounds the success rate from above, so only the
    candidates that could still win run the whole test.
    """
    task, _ = as_task(env)
    candidates = [SignOfLQR(task, weights) for weights in product(*_WEIGHTS)]
    ceilings = [score(policy, task, horizon=_SCREENING_STEPS).mean for policy in candidates]
    best, best_rate = candidates[0], -1.0
    for i in np.argsort(np.negative(ceilings), kind="stable"):
        if ceilings[i] <= best_rate:
            break
        if (rate := score(candidates[i], task).mean) > best_rate:
            best, best_rate = candidates[i], rate
    return best
