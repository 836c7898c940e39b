"""Untuned controllers, which take a fifth of a second, and a simulator of the tests' own."""

from collections import deque

import numpy as np
import pytest

import kernelrl as krl
from kernelrl.agents.predictive import PredictiveController
from kernelrl.solvers.predictive.draft import Draft


@pytest.fixture(scope="session")
def drafted():
    """Return a function from the arguments of `System` to a controller that no run has tuned."""
    return lambda *parts, **keys: PredictiveController(Draft.of(krl.System(*parts, **keys)).law)


@pytest.fixture(scope="session")
def drive():
    """Return a function that runs a loop on dx = rates(x, u), in five Runge-Kutta steps a sample.

    It returns the states after every step, the commands and the statuses. `read(x, k)` gives the
    reading, and `held` is the command before the start.
    """

    def run(controller, rates, start, read, samples, held, delays=None):
        loop, x, h = controller.start(), np.array(start, float), controller.system.sample_time / 5
        lines = [deque([u] * d) for u, d in zip(held, delays or [0] * len(held), strict=True)]
        states, commands, statuses = [], [], []
        for k in range(samples):
            command, status, _ = loop.step(read(x, k), held if k == 0 else None)
            for line, value in zip(lines, command, strict=True):
                line.append(value)
            u = [line.popleft() for line in lines]
            for _ in range(5):
                a = np.array(rates(x, u))
                b = np.array(rates(x + h / 2 * a, u))
                c = np.array(rates(x + h / 2 * b, u))
                x = x + h / 6 * (a + 2 * b + 2 * c + np.array(rates(x + h * c, u)))
                states.append(x)
            commands.append(command)
            statuses.append(status)
        return np.array(states), np.array(commands), statuses

    return run
