"""Hovering an XCell Tempest helicopter: the RL competition's model, with RLPy's constants.

Axes point forward, right and down. The simulator's state is the observation, then six hidden gusts
and the number of decisions made.
"""

import math

import numpy as np
from gymnasium.spaces import MultiDiscrete
from numpy.random import Generator

from kernelrl.checks import Array, Floats
from kernelrl.compute.jit import compiled, scalar
from kernelrl.envs.task import Task
from kernelrl.errors import InputError

__all__ = ["Helicopter"]

Vector = tuple[float, float, float]

_LEVELS = np.array([-0.25, -0.05, 0.05, 0.25])
_LINEAR_DRAG = (0.18, 0.43, 0.49)
_ANGULAR_DRAG = (12.78, 10.12, 8.16)
_GAINS = (-33.04, -33.32, 70.54, -42.15)
_SIDE_THRUST = -0.54
_GRAVITY = 9.81
_GUST_MEMORY = 0.8
_GUST_SCALES = (0.1941, 0.2975, 0.6058, 0.1508, 0.2492, 0.0734)
_SUBSTEP, _SUBSTEPS, _DECISIONS = 0.01, 10, 6000

_LIMITS = np.repeat([20.0, 10.0, 4 * math.pi], 3)
_TILT_LIMIT = math.sin(math.radians(30) / 2)  # on the length of the quaternion's vector part
_WORST = float(_LIMITS @ _LIMITS) + _TILT_LIMIT**2
_RATES, _ATTITUDE, _GUSTS, _CLOCK = 6, 9, 12, 18  # where each part of the state begins


class Helicopter(Task):
    """Hold a helicopter at the origin, deciding every 0.1 s.

    The observation is the position, velocity and angular rate in the helicopter's own frame, and
    the vector part of its attitude quaternion. An action picks one of (-0.25, -0.05, 0.05, 0.25)
    for each of roll, pitch, yaw and collective. The reward is minus the squared observation; a
    crash pays the worst such reward for each of the 6,000 decisions that is left.
    """

    def __init__(self, *, render_mode: str | None = None) -> None:
        high = np.concatenate([4 * _LIMITS, np.ones(3)])  # a crash is seen after it happens
        super().__init__(-high, high, MultiDiscrete([len(_LEVELS)] * 4))

    def draw_starts(self, count: int, rng: Generator) -> Floats:
        return np.zeros((count, _GUSTS))

    def observe(self, states: Floats) -> Floats:
        return states[:, :_GUSTS].copy()

    def embed(self, observations: Floats) -> Floats:
        if (np.linalg.norm(observations[:, _ATTITUDE:], axis=1) > 1).any():
            raise InputError(
                "The last three entries of the state are the vector part of a unit quaternion, "
                "so their length must be at most 1."
            )
        return np.hstack([observations, np.zeros((len(observations), _CLOCK + 1 - _GUSTS))])

    def simulate(
        self, states: Floats, actions: Floats, rng: Generator, rewards: Floats, ended: Array
    ) -> None:
        _simulate(states, actions, rng.standard_normal((len(states), 6)), rewards, ended)


@scalar
def _vector(state: Floats, at: int) -> Vector:
    return state[at], state[at + 1], state[at + 2]


@scalar
def _plus(a: Vector, scale: float, b: Vector) -> Vector:
    return a[0] + scale * b[0], a[1] + scale * b[1], a[2] + scale * b[2]


@scalar
def _times(a: Vector, b: Vector) -> Vector:
    return a[0] * b[0], a[1] * b[1], a[2] * b[2]


@scalar
def _dot(a: Vector, b: Vector) -> float:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@scalar
def _cross(a: Vector, b: Vector) -> Vector:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@scalar
def _rotated(v: Vector, w: float, q: Vector) -> Vector:
    """Rotate v by the unit quaternion (w, q). With -w the rotation is the inverse."""
    across = _cross(q, v)
    return _plus(_plus(v, 2.0 * w, across), 2.0, _cross(q, across))


@scalar
def _turned(w: float, q: Vector, rates: Vector) -> tuple[float, Vector]:
    """Return the attitude (w, q) after one substep at the given rates about the body's axes."""
    speed = math.sqrt(_dot(rates, rates))
    if speed == 0.0:
        return w, q
    cos, sin = math.cos(0.5 * _SUBSTEP * speed), math.sin(0.5 * _SUBSTEP * speed) / speed
    vector = _plus(_times(q, (cos, cos, cos)), sin, _plus(_cross(q, rates), w, rates))
    return w * cos - sin * _dot(q, rates), vector


@scalar
def _fly(state: Floats, action: Floats) -> None:
    """Take the Euler substeps of one decision, in the world's frame."""
    rates, q = _vector(state, _RATES), _vector(state, _ATTITUDE)
    w = math.sqrt(max(1.0 - _dot(q, q), 0.0))
    position, velocity = _rotated(_vector(state, 0), w, q), _rotated(_vector(state, 3), w, q)
    sticks = _LEVELS[int(action[0])], _LEVELS[int(action[1])], _LEVELS[int(action[2])]
    thrust = 0.0, _SIDE_THRUST, _GAINS[3] * _LEVELS[int(action[3])]
    push = _plus(_vector(state, _GUSTS), 1.0, thrust)
    torque = _plus(_vector(state, _GUSTS + 3), 1.0, _times(_GAINS[:3], sticks))
    for _ in range(_SUBSTEPS):
        position = _plus(position, _SUBSTEP, velocity)
        force = _plus(push, -1.0, _times(_LINEAR_DRAG, _rotated(velocity, -w, q)))
        velocity = _plus(
            velocity, _SUBSTEP, _plus(_rotated(force, w, q), _GRAVITY, (0.0, 0.0, 1.0))
        )
        w, q = _turned(w, q, rates)
        rates = _plus(rates, _SUBSTEP, _plus(torque, -1.0, _times(_ANGULAR_DRAG, rates)))
    for j, value in enumerate(_rotated(position, -w, q) + _rotated(velocity, -w, q) + rates + q):
        state[j] = value


@compiled
def _simulate(
    states: Floats, actions: Floats, noise: Floats, rewards: Floats, ended: Array
) -> None:
    for i in range(len(states)):
        state = states[i]
        for j in range(6):
            fresh = _GUST_SCALES[j] * noise[i, j]
            state[_GUSTS + j] = _GUST_MEMORY * state[_GUSTS + j] + (1.0 - _GUST_MEMORY) * fresh
        _fly(state, actions[i])
        state[_CLOCK] += 1.0
        q = _vector(state, _ATTITUDE)
        squares = _dot(q, q)
        ended[i] = squares > _TILT_LIMIT**2
        for j in range(_ATTITUDE):
            squares += state[j] ** 2
            ended[i] |= abs(state[j]) > _LIMITS[j]
        rewards[i] = -_WORST * max(_DECISIONS - state[_CLOCK], 1.0) if ended[i] else -squares
