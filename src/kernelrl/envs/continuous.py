"""The continuous-time tasks of Ohnishi, Yukawa, Johansson and Sugiyama (NeurIPS 2018).

Each is dx = h(x, u) dt + η dw with a cost rate Q(x) + M u² / 2. A step holds the control for
`interval` seconds and pays minus the cost run up, so returns mean the same at every interval.
"""

import math
from numbers import Real
from typing import Any

import numpy as np
from gymnasium.spaces import Box
from numpy.random import Generator
from numpy.typing import ArrayLike

from kernelrl.checks import Array, Floats
from kernelrl.compute.jit import Loop, compiled, scalar
from kernelrl.envs.task import Task
from kernelrl.errors import InputError

__all__ = ["ContinuousTimeTask", "MountainCar", "Pendulum"]

_LEFT, _RIGHT, _TOP_SPEED, _GOAL = -1.2, 0.6, 0.07, 0.45
_CAR_CONTROL_LIMIT, _CAR_CONTROL_COST = 1.0, 0.001
_CAR_LOW, _CAR_SPAN = np.array([_LEFT, -_TOP_SPEED]), np.array([_RIGHT - _LEFT, 2 * _TOP_SPEED])

_TORQUE_LIMIT, _TORQUE_COST, _DIFFUSION = 6.0, 0.1, 0.01
_FALLEN, _FALL_COST = math.radians(45), 100.0


class ContinuousTimeTask(Task):
    """A task with a model, for methods that need the drift and not only samples.

    Attributes:
        interval: the seconds for which a step holds its control.
        horizon: the number of steps after which an episode is truncated.
        control_cost: M.
        covariance: A = η ηᵀ, (2, 2).
    """

    control_cost: float
    covariance: Floats

    def __init__(
        self, low: ArrayLike, high: ArrayLike, limit: float, interval: float, duration: float
    ) -> None:
        super().__init__(low, high, Box(-limit, limit, (1,), np.float64))
        numbers = isinstance(interval, Real) and isinstance(duration, Real)
        if not (numbers and 0 < interval <= duration < math.inf):
            raise InputError(
                f"interval must be a positive number of seconds, at most the duration, but "
                f"interval={interval!r} and duration={duration!r}."
            )
        self.interval, self.horizon = float(interval), _pieces(duration, interval)
        self._steps = 0

    def drift(self, states: Floats, controls: Floats) -> Floats:
        """Return h (n, 2) at observations (n, 2) and controls (n,) or (n, 1)."""
        raise NotImplementedError

    def cost_rate(self, states: Floats, controls: Floats) -> Floats:
        """Return Q + M u² / 2 (n,) at observations (n, 2) and controls (n,) or (n, 1)."""
        raise NotImplementedError

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Floats, dict[str, Any]]:
        self._steps = 0
        return super().reset(seed=seed, options=options)

    def step(self, action: Any) -> tuple[Floats, float, bool, bool, dict[str, Any]]:
        observation, reward, terminated, _, info = super().step(action)
        self._steps += 1
        return observation, reward, terminated, self._steps >= self.horizon, info


class MountainCar(ContinuousTimeTask):
    """p' = v, v' = 0.0015 u - 0.0025 cos 3p, with |u| <= 1, until p >= 0.45. Q is 1 until then.

    The observation is (p, v) scaled from [-1.2, 0.6] × [-0.07, 0.07] to the unit box. The car stops
    at the left wall, and starts at rest with p in [-0.6, -0.4].
    """

    control_cost = _CAR_CONTROL_COST
    covariance = np.zeros((2, 2))

    def __init__(
        self, interval: float = 1.0, duration: float = 300.0, *, render_mode: str | None = None
    ) -> None:
        super().__init__([0.0, 0.0], [1.0, 1.0], _CAR_CONTROL_LIMIT, interval, duration)
        self._substeps = _pieces(self.interval, 0.25)

    def draw_starts(self, count: int, rng: Generator) -> Floats:
        return self.observe(rng.uniform([-0.6, 0.0], [-0.4, 0.0], (count, 2)))

    def observe(self, states: Floats) -> Floats:
        return (states - _CAR_LOW) / _CAR_SPAN

    def embed(self, observations: Floats) -> Floats:
        return _CAR_LOW + _CAR_SPAN * observations

    def drift(self, states: Floats, controls: Floats) -> Floats:
        p, v = self.embed(states).T
        return np.column_stack([v, _car_acceleration(p, v, np.ravel(controls))]) / _CAR_SPAN

    def cost_rate(self, states: Floats, controls: Floats) -> Floats:
        return _car_cost_rate(self.embed(states)[:, 0], np.ravel(controls))

    def barrier(self, states: Floats) -> Floats:
        """Return v + 0.05 at observations (n, 2). A safe controller keeps it non-negative."""
        return self.embed(states)[:, 1] + 0.05

    def simulate(
        self, states: Floats, actions: Floats, rng: Generator, rewards: Floats, ended: Array
    ) -> None:
        _drive(states, actions, self.interval, self._substeps, rewards, ended)


class Pendulum(ContinuousTimeTask):
    """θ'' = 9.8 sin θ - 0.01 θ' + u, with |u| <= 6 and A = 0.01 I. Q is θ² + 0.1 θ'².

    The observation is (θ, θ'). The pendulum starts at rest within 30 degrees of upright. Passing 45
    degrees costs 100, more than staying up ever does, and ends the episode.
    """

    control_cost = _TORQUE_COST
    covariance = _DIFFUSION * np.eye(2)

    def __init__(
        self, interval: float = 0.01, duration: float = 10.0, *, render_mode: str | None = None
    ) -> None:
        super().__init__([-math.pi, -20.0], [math.pi, 20.0], _TORQUE_LIMIT, interval, duration)
        self._substeps = _pieces(self.interval, 0.01)

    def draw_starts(self, count: int, rng: Generator) -> Floats:
        return np.radians(rng.uniform([-30.0, 0.0], [30.0, 0.0], (count, 2)))

    def drift(self, states: Floats, controls: Floats) -> Floats:
        angle, rate = states.T
        return np.column_stack([rate, _pendulum_acceleration(angle, rate, np.ravel(controls))])

    def cost_rate(self, states: Floats, controls: Floats) -> Floats:
        return _pendulum_cost_rate(*states.T, np.ravel(controls))

    def simulate(
        self, states: Floats, actions: Floats, rng: Generator, rewards: Floats, ended: Array
    ) -> None:
        noise = rng.standard_normal((len(states), self._substeps, 2))
        _swing(states, actions, self.interval, noise, rewards, ended)


def _pieces(length: float, longest: float) -> int:
    """Return how many pieces of at most `longest` cover `length`, forgiving rounding."""
    return math.ceil(length / longest * (1 - 1e-12))


@scalar
def _car_acceleration(p: float, v: float, u: float) -> float:
    return 0.0015 * u - 0.0025 * np.cos(3.0 * p)


@scalar
def _car_cost_rate(p: float, u: float) -> float:
    return (p < _GOAL) + 0.5 * _CAR_CONTROL_COST * u * u


@scalar
def _pendulum_acceleration(angle: float, rate: float, u: float) -> float:
    return 9.8 * np.sin(angle) - 0.01 * rate + u


@scalar
def _pendulum_cost_rate(angle: float, rate: float, u: float) -> float:
    return angle * angle + 0.1 * rate * rate + 0.5 * _TORQUE_COST * u * u


@scalar
def _runge_kutta(acceleration: Loop, x: float, v: float, u: float, h: float) -> tuple[float, float]:
    """Advance x' = v, v' = acceleration(x, v, u) by h."""
    a1 = acceleration(x, v, u)
    a2 = acceleration(x + h / 2 * v, v + h / 2 * a1, u)
    a3 = acceleration(x + h / 2 * (v + h / 2 * a1), v + h / 2 * a2, u)
    a4 = acceleration(x + h * (v + h / 2 * a2), v + h * a3, u)
    return x + h * (v + h / 6 * (a1 + a2 + a3)), v + h / 6 * (a1 + 2 * a2 + 2 * a3 + a4)


@compiled
def _drive(
    states: Floats, actions: Floats, interval: float, substeps: int, rewards: Floats, ended: Array
) -> None:
    h = interval / substeps
    for i in range(len(states)):
        p, v, cost = states[i, 0], states[i, 1], 0.0
        u = min(max(actions[i, 0], -_CAR_CONTROL_LIMIT), _CAR_CONTROL_LIMIT)
        for _ in range(substeps):
            if p >= _GOAL:
                break
            before = p
            p, v = _runge_kutta(_car_acceleration, p, v, u, h)
            v = min(max(v, -_TOP_SPEED), _TOP_SPEED)
            if p < _LEFT:
                p, v = _LEFT, 0.0
            before_goal = (_GOAL - before) / (p - before) if p >= _GOAL else 1.0
            cost += h * before_goal * _car_cost_rate(before, u)
        states[i, 0], states[i, 1], rewards[i], ended[i] = p, v, -cost, p >= _GOAL


@compiled
def _swing(
    states: Floats, actions: Floats, interval: float, noise: Floats, rewards: Floats, ended: Array
) -> None:
    h = interval / noise.shape[1]
    spread = math.sqrt(_DIFFUSION * h)
    for i in range(len(states)):
        angle, rate, cost = states[i, 0], states[i, 1], 0.0
        u = min(max(actions[i, 0], -_TORQUE_LIMIT), _TORQUE_LIMIT)
        for k in range(noise.shape[1]):
            cost += h * _pendulum_cost_rate(angle, rate, u)
            angle, rate = _runge_kutta(_pendulum_acceleration, angle, rate, u, h)
            angle, rate = angle + spread * noise[i, k, 0], rate + spread * noise[i, k, 1]
            if abs(angle) > _FALLEN:
                cost, ended[i] = cost + _FALL_COST, True
                break
        states[i, 0], states[i, 1], rewards[i] = angle, rate, -cost
