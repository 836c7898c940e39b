"""Value iteration by kernel-based stochastic factorisation, KBSF (Barreto et al., 2016).

Each pair of a representative state and an action leads to a few next states, with the chances K.
Each of those is shared among its nearest representatives by normalised kernel weights, the
stochastic factor D. Then P = K D is a finite MDP on the representatives, which `solve_mdp` solves.
Its optimum is global, but blurred over the spacing of the representatives.

Samples give K as kernel weights on their start states (`smoothing.KBSF`). A model needs no such
average, since it can be stepped from the representatives themselves (`ValueIteration`).
"""

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.compute.jit import Loop
from kernelrl.compute.mdp import solve_mdp
from kernelrl.compute.neighbors import Neighbors
from kernelrl.compute.sums import normalised_weights
from kernelrl.compute.sweeps import SparseRows
from kernelrl.kernels import Gaussian
from kernelrl.models.interface import Model

__all__ = ["ValueIteration", "transition_matrix"]

_SHARPNESS = 4.0  # the squared distance to the last neighbour, in squared kernel widths


def transition_matrix(chances: Array, kernel: Loop, squared: Floats, nearest: Array) -> SparseRows:
    """Return P = K D, in which a column may occur more than once in a row.

    `chances` (rows, e) is K; mass that is missing from a row is termination. For each of those next
    states, `nearest` (rows * e, k) lists representatives and `squared` their sorted squared
    distances, in the kernel's widths.
    """
    entries = normalised_weights(kernel, squared) * chances.reshape(-1, 1)
    return SparseRows.regular(nearest.reshape(len(chances), -1), entries)


class ValueIteration:
    """KBSF on a model. `q_values` (m, A) is its solution at the m representatives.

    The kernel is a Gaussian over the nearest `neighbors`, whose width follows their distance.
    `tol` and `max_iter` are as in `solve_mdp`.
    """

    def __init__(
        self,
        model: Model,
        representatives: Array,
        actions: Array,
        neighbors: int,
        tol: float,
        max_iter: int,
    ) -> None:
        self.model, self.representatives, self.actions = model, representatives, actions
        self.index, self._neighbors = Neighbors(model.embed(representatives)), neighbors
        mdp = self._mdp(representatives)
        solution = solve_mdp(*mdp, model.discount, tol=tol, max_iter=max_iter, warn=False)
        self.q_values, self.values = solution.q_values, solution.values

    def look_ahead(self, states: Array) -> Floats:
        """Return the action values (n, A) of any states, by one step of the model."""
        transitions, rewards = self._mdp(states)
        return rewards + self.model.discount * (transitions @ self.values).reshape(rewards.shape)

    def _mdp(self, states: Array) -> tuple[SparseRows, Floats]:
        rewards, continuation, next_states = self.model.step(states, self.actions)
        *_, draws, d = next_states.shape
        points = self.model.embed(next_states.reshape(-1, d))
        squared, nearest = self.index.query(points, self._neighbors)
        squared = _SHARPNESS * squared / (squared[:, -1:] + 1e-12)
        chances = np.repeat(continuation.reshape(-1, 1) / draws, draws, axis=1)
        return transition_matrix(chances, Gaussian.formula, squared, nearest), rewards
