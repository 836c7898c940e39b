"""Poles side by side on a cart (Gomez, Schmidhuber and Miikkulainen, JMLR 9, 2008).

With masses m, half-lengths l, the cart's mass M, the force F and g = -9.8:

    a_i   = μ_p θ_i' / (m_i l_i) + g sin θ_i
    F_i   = m_i l_i θ_i'² sin θ_i + 0.75 m_i a_i cos θ_i
    x''   = (F - μ_c sgn x' + Σ F_i) / (M + Σ m_i (1 - 0.75 cos² θ_i))
    θ_i'' = -0.75 (x'' cos θ_i + a_i) / l_i
"""

import math

import numpy as np
from gymnasium.spaces import Discrete
from numpy.random import Generator

from kernelrl.checks import Array, Floats
from kernelrl.compute.jit import compiled, scalar
from kernelrl.envs.task import Task
from kernelrl.errors import InputError

__all__ = ["Poles"]

_MASSES = np.array([0.1, 0.01, 0.05])
_HALF_LENGTHS = np.array([0.5, 0.05, 0.25])
_CART_MASS = 1.0
_GRAVITY = -9.8
_CART_FRICTION = 5e-4
_HINGE_FRICTION = 2e-6
_FORCE = 10.0
_SUBSTEP, _SUBSTEPS = 0.01, 2
_TRACK, _FALLEN = 2.4, math.radians(36)
_START_BOX = np.array([1.2, 0.24, *np.radians([18, 75, 18, 150, 18, 75])])


class Poles(Task):
    """Balance one, two or three poles by pushing left (action 0) or right (1) every 0.02 s.

    The state is (x, x', θ_1, θ_1', θ_2, θ_2', ...) in metres, radians and seconds. Passing 2.4 m or
    36 degrees pays -1 and ends the episode. Episodes start uniformly within ±`start_box`.
    """

    interval = _SUBSTEP * _SUBSTEPS

    def __init__(self, poles: int = 1, *, render_mode: str | None = None) -> None:
        if poles not in (1, 2, 3):
            raise InputError(f"poles must be 1, 2 or 3, not {poles!r}.")
        self.poles = int(poles)
        self.start_box = _START_BOX[: 2 + 2 * self.poles].copy()
        high = np.array([2 * _TRACK, 50.0, *[math.pi, 100.0] * self.poles])
        super().__init__(-high, high, Discrete(2))

    def draw_starts(self, count: int, rng: Generator) -> Floats:
        return self.start_box * rng.uniform(-1, 1, (count, len(self.start_box)))

    def simulate(
        self, states: Floats, actions: Floats, rng: Generator, rewards: Floats, ended: Array
    ) -> None:
        _simulate(states, actions, rewards, ended)

    def fallen(self, states: Floats) -> Array:
        """Return in which states (n, d) a pole is past its limit."""
        return np.abs(states[:, 2::2]).max(axis=1) > _FALLEN

    def linearized(self) -> tuple[Floats, Floats]:
        """Return A (d, d) and B (d, 1) of s' = A s + B F about the upright, without friction."""
        masses, lengths = _MASSES[: self.poles], _HALF_LENGTHS[: self.poles]
        d = len(self.start_box)
        angles = np.arange(2, d, 2)
        rates = np.zeros((d, d + 1))  # the last column multiplies the force
        rates[range(0, d, 2), range(1, d, 2)] = 1.0
        rates[1, angles], rates[1, d] = 0.75 * masses * _GRAVITY, 1.0
        rates[1] /= _CART_MASS + 0.25 * masses.sum()
        rates[angles + 1] = np.outer(-0.75 / lengths, rates[1])
        rates[angles + 1, angles] -= 0.75 * _GRAVITY / lengths
        return rates[:, :d], rates[:, d:]


@scalar
def _derivative(state: Floats, force: float, out: Floats) -> None:
    force -= _CART_FRICTION * np.sign(state[1])
    inertia = _CART_MASS
    for pole in range(len(state) // 2 - 1):
        at, mass, length = 2 + 2 * pole, _MASSES[pole], _HALF_LENGTHS[pole]
        sin, cos, rate = math.sin(state[at]), math.cos(state[at]), state[at + 1]
        pull = _HINGE_FRICTION * rate / (mass * length) + _GRAVITY * sin
        force += mass * (length * rate * rate * sin + 0.75 * cos * pull)
        inertia += mass * (1.0 - 0.75 * cos * cos)
        out[at], out[at + 1] = cos, pull  # kept until the cart's acceleration is known
    out[0], out[1] = state[1], force / inertia
    for pole in range(len(state) // 2 - 1):
        at = 2 + 2 * pole
        cos, pull = out[at], out[at + 1]
        out[at], out[at + 1] = state[at + 1], -0.75 * (out[1] * cos + pull) / _HALF_LENGTHS[pole]


@scalar
def _runge_kutta(state: Floats, force: float, work: Floats) -> None:
    probe, slope, total = work[0], work[1], work[2]
    for j in range(len(state)):
        slope[j] = total[j] = 0.0
    for reach, weight in ((0.0, 1.0), (0.5, 2.0), (0.5, 2.0), (1.0, 1.0)):
        for j in range(len(state)):
            probe[j] = state[j] + reach * _SUBSTEP * slope[j]
        _derivative(probe, force, slope)
        for j in range(len(state)):
            total[j] += weight * slope[j]
    for j in range(len(state)):
        state[j] += _SUBSTEP / 6.0 * total[j]


@compiled
def _simulate(states: Floats, actions: Floats, rewards: Floats, ended: Array) -> None:
    work = np.empty((3, states.shape[1]))
    for i in range(len(states)):
        state = states[i]
        for _ in range(_SUBSTEPS):
            _runge_kutta(state, _FORCE if actions[i, 0] else -_FORCE, work)
        ended[i] = abs(state[0]) > _TRACK
        for at in range(2, len(state), 2):
            ended[i] |= abs(state[at]) > _FALLEN
        rewards[i] = -1.0 if ended[i] else 0.0
