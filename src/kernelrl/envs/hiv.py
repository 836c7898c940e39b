"""Structured treatment interruption for HIV, on the model of Adams et al. (2004)."""

import numpy as np
from gymnasium.spaces import Discrete
from numpy.random import Generator

from kernelrl.checks import Array, Floats
from kernelrl.compute.jit import vectorised
from kernelrl.envs.task import Task

__all__ = ["HIV"]

_EFFICACIES = np.array([[0.0, 0.0], [0.7, 0.0], [0.0, 0.3], [0.7, 0.3]])
_UNHEALTHY = np.array([163573.0, 5.0, 11945.0, 46.0, 63919.0, 24.0])
_SUBSTEP, _SUBSTEPS = 0.001, 5000  # days


class HIV(Task):
    """Every five days give no drug (action 0), the first (1), the second (2) or both (3).

    The observation is log10 of (T1, T2, I1, I2, V, E): two kinds of healthy cell, the same two
    infected, free virus and immune effectors. With efficacies e1 and e2, the reward is
    1000 E - 0.1 V - 20000 e1² - 2000 e2², on the state before the step.
    """

    def __init__(self, *, render_mode: str | None = None) -> None:
        super().__init__(np.full(6, -30.0), [6.0, 3.6, 6.0, 3.6, 7.0, 7.0], Discrete(4))

    def draw_starts(self, count: int, rng: Generator) -> Floats:
        return np.tile(np.log10(_UNHEALTHY), (count, 1))

    def observe(self, states: Floats) -> Floats:
        return np.log10(states)

    def embed(self, observations: Floats) -> Floats:
        return 10.0**observations

    def simulate(
        self, states: Floats, actions: Floats, rng: Generator, rewards: Floats, ended: Array
    ) -> None:
        _simulate(states, actions, rewards)


@vectorised
def _simulate(states: Floats, actions: Floats, rewards: Floats) -> None:
    for i in range(len(states)):
        e1, e2 = _EFFICACIES[int(actions[i, 0])]
        T1, T2, I1, I2, V, E = states[i]
        rewards[i] = 1000.0 * E - 0.1 * V - 20000.0 * e1**2 - 2000.0 * e2**2
        k1, k2, burst = (1.0 - e1) * 8e-7, (1.0 - 0.34 * e1) * 1e-4, 70.0 * (1.0 - e2)
        for _ in range(_SUBSTEPS):
            infected, new1, new2, death = I1 + I2, k1 * V * T1, k2 * V * T2, 0.7 + 1e-5 * E
            growth = 0.3 * infected / (infected + 100.0) - 0.25 * infected / (infected + 500.0)
            T1 += _SUBSTEP * (1e4 - 0.01 * T1 - new1)
            T2 += _SUBSTEP * (31.98 - 0.01 * T2 - new2)
            I1 += _SUBSTEP * (new1 - death * I1)
            I2 += _SUBSTEP * (new2 - death * I2)
            V += _SUBSTEP * (burst * infected - 13.0 * V - new1 - new2)
            E += _SUBSTEP * (1.0 + (growth - 0.1) * E)
        for j, value in enumerate((T1, T2, I1, I2, V, E)):
            states[i, j] = value
