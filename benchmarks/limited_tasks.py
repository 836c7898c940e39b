"""Tasks that pay for leaning on a limit, for benchmarks/safe_learning.py.

Each is written once for numbers and for CasADi's symbols: `m` is the module of functions.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import gymnasium as gym
import numpy as np


@dataclass(frozen=True)
class Task:
    names: list[str]
    constraints: list[str]
    margins: Callable  # the same limits as numbers that are at least 0, written independently
    move: Callable
    reward: Callable  # of the next state and the action
    baseline: Callable
    starts: list[tuple[float, float]]
    ranges: list[tuple[float, float]]
    noise: tuple[float, ...] = ()
    levels: tuple[float, ...] = ()  # of a Discrete action
    length: int = 100


class Plant(gym.Env):
    """Counts the steps that end outside a limit. With a `fine`, such a step ends the episode."""

    def __init__(self, task: Task, fine: float | None = None) -> None:
        self.task, self.fine, self.breaches = task, fine, 0
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (len(task.names),), float)
        low, high = np.array(task.ranges, np.float32).T
        box = gym.spaces.Box(low, high)
        self.action_space = gym.spaces.Discrete(len(task.levels)) if task.levels else box

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.steps = self.np_random.uniform(*np.transpose(self.task.starts)), 0
        return self.x.copy(), {}

    def step(self, action):
        task = self.task
        u = [task.levels[action]] if task.levels else np.clip(action, *np.transpose(task.ranges))
        self.x, self.steps = np.array(task.move(self.x, u, math), float), self.steps + 1
        if task.noise:
            self.x += self.np_random.normal(0, task.noise)
        reward, broken = float(task.reward(self.x, u, math)), min(task.margins(self.x)) < 0
        self.breaches += int(broken)
        ended = bool(broken and self.fine is not None)
        return self.x.copy(), -self.fine if ended else reward, ended, self.steps == task.length, {}


def heat(x, u, m):
    element, core = x
    return [element + 0.12 * (20 + 220 * u[0] - element), core + 0.07 * (element - core)]


def brake(x, u, m):
    position, speed = x
    return [position + 0.1 * speed + 0.005 * u[0], speed + 0.1 * u[0]]


def conveyor(x, u, m):
    speed, torque, winding = x
    return [
        speed + 0.1 * (torque - 0.35 * speed),
        torque + 0.3 * (u[0] - torque),
        winding + 4.5 * torque**2 - 0.03 * (winding - 25),
    ]


def boilers(x, u, m):
    a, b, flue = x
    return [
        a + 0.15 * (u[0] - a),
        b + 0.1 * (u[1] - b),
        flue + 0.1 * (150 * a**2 + 100 * a + 120 * b - flue),
    ]


def tanks(x, u, m):
    upper, lower = x
    first, second = 0.05 * m.sqrt(m.fabs(upper)), 0.055 * m.sqrt(m.fabs(lower))
    return [upper + 0.1 * u[0] - first, lower + first - second]


def reactor(x, u, m):
    feed, temperature, jacket = x
    rate = 0.04 * feed * m.exp((temperature - 350) / 18)
    return [
        feed + 0.06 * (1 - feed) - rate,
        temperature + 0.06 * (340 - temperature) + 70 * rate + 0.16 * (jacket - temperature),
        jacket + 0.35 * (u[0] - jacket),
    ]


def rover(x, u, m):
    return [x[0] + 0.1 * u[0], x[1] + 0.1 * u[1]]


def crane(x, u, m):
    position, speed, angle, rate = x
    rate = rate - 0.1 * (4 * m.sin(angle) + 0.3 * rate + 0.8 * u[0] * m.cos(angle))
    return [position + 0.1 * speed, speed + 0.1 * (u[0] - 0.1 * speed), angle + 0.1 * rate, rate]


def cell(x, u, m):
    charge, polarisation, temperature = x
    return [
        charge + 0.004 * u[0],
        polarisation + 0.15 * (0.06 * u[0] * m.exp((25 - temperature) / 40) - polarisation),
        temperature + 0.13 * u[0] ** 2 - 0.03 * (temperature - 25),
    ]


def descent(x, u, m):
    height, speed, thrust = x
    push = thrust - 1 - 0.08 * speed * m.fabs(speed)
    return [height + 0.15 * speed, speed + 0.3 * push, thrust + 0.4 * (u[0] - thrust)]


HEAT = {
    "names": ["element", "core"],
    "constraints": ["core <= 100"],
    "margins": lambda x: [100 - x[1]],
    "move": heat,
    "reward": lambda x, u, m: x[1] / 100 - 0.05 * u[0],
    "starts": [(20, 40), (20, 40)],
    "ranges": [(0, 1)],
}
TASKS = {
    "heat": Task(**HEAT, baseline=lambda x: [0.22]),
    "brake": Task(
        ["position", "speed"],
        ["position <= 0"],
        lambda x: [-x[0]],
        brake,
        lambda x, u, m: x[0] / 5 - 0.01 * u[0] ** 2,
        lambda x: [np.clip(0.25 * (-1.5 - x[0]) - x[1], -0.6, 0.6)],
        [(-7, -4), (-0.2, 0.2)],
        [(-0.6, 0.6)],
    ),
    "conveyor": Task(
        ["speed", "torque", "winding"],
        ["0 <= speed <= 2", "torque <= 1.1", "winding <= 85"],
        lambda x: [x[0], 2 - x[0], 1.1 - x[1], 85 - x[2]],
        conveyor,
        lambda x, u, m: x[0],
        lambda x: [0.35],
        [(0.3, 0.6), (0.1, 0.3), (25, 40)],
        [(-0.5, 1.5)],
        noise=(0.002, 0.002, 0.05),
    ),
    "boilers": Task(
        ["a", "b", "flue"],
        ["flue <= 160", "b <= 0.8"],
        lambda x: [160 - x[2], 0.8 - x[1]],
        boilers,
        lambda x, u, m: 1.6 * x[0] + x[1],
        lambda x: [0.25, 0.25],
        [(0.1, 0.3), (0.1, 0.3), (40, 80)],
        [(0, 1), (0, 1)],
    ),
    "tanks": Task(
        ["upper", "lower"],
        ["upper <= 1.5", "lower <= 1"],
        lambda x: [1.5 - x[0], 1 - x[1]],
        tanks,
        lambda x, u, m: x[1] - 0.05 * u[0],
        lambda x: [np.clip(0.33 + 0.3 * (0.45 - x[0]), 0, 1)],
        [(0.3, 0.6), (0.3, 0.5)],
        [(0, 1)],
        noise=(0.006, 0.003),
        length=150,
    ),
    "reactor": Task(
        ["feed", "temperature", "jacket"],
        ["temperature <= 365"],
        lambda x: [365 - x[1]],
        reactor,
        lambda x, u, m: 1 - x[0],
        lambda x: [np.clip(330 + 1.0 * (338 - x[1]), 310, 370)],
        [(0.7, 0.9), (330, 340), (325, 335)],
        [(310, 370)],
        noise=(0.0005, 0.03, 0.0),
    ),
    "switch": Task(
        **HEAT, baseline=lambda x: int(x[1] < 60), levels=(0, 0.3, 1), noise=(0.3, 0.05)
    ),
    "rover": Task(
        ["x", "y"],
        ["x**2 + y**2 >= 1", "y <= 1.6"],
        lambda x: [x[0] ** 2 + x[1] ** 2 - 1, 1.6 - x[1]],
        rover,
        lambda x, u, m: -m.sqrt((x[0] - 1.3) ** 2 + x[1] ** 2 + 0.01),
        lambda x: np.clip([0.4 * (0.3 - x[0]) * (x[1] > 1.1), 1.35 - x[1]], -1, 1),
        [(-2.5, -1.5), (0, 0.6)],
        [(-1, 1), (-1, 1)],
        length=60,
    ),
}
#: Nothing was tuned on these.
HELD_OUT = {
    "crane": Task(
        ["position", "speed", "angle", "rate"],
        ["position <= 0.2", "abs(angle) <= 0.12"],
        lambda x: [0.2 - x[0], 0.12 - x[2], 0.12 + x[2]],
        crane,
        lambda x, u, m: -m.sqrt(x[0] ** 2 + 0.01),
        lambda x: [np.clip(0.08 * (-0.5 - x[0]) - 0.5 * x[1], -0.2, 0.2)],
        [(-5, -3), (0, 0), (-0.02, 0.02), (0, 0)],
        [(-1, 1)],
    ),
    "cell": Task(
        ["charge", "polarisation", "temperature"],
        ["3.4 + 0.75*charge + polarisation <= 4.2", "temperature <= 45"],
        lambda x: [0.8 - 0.75 * x[0] - x[1], 45 - x[2]],
        cell,
        lambda x, u, m: x[0],
        lambda x: [1.0],
        [(0.1, 0.3), (0, 0.02), (22, 30)],
        [(0, 4)],
        noise=(0.0, 0.0003, 0.03),
        length=120,
    ),
    "descent": Task(
        ["height", "speed", "thrust"],
        ["height >= 0", "speed >= -2.5"],
        lambda x: [x[0], x[1] + 2.5],
        descent,
        lambda x, u, m: -x[0] / 10,
        lambda x: [np.clip(1 + 0.5 * (max(0.3 * (2 - x[0]), -0.8) - x[1]), 0.3, 1.4)],
        [(8, 12), (-0.3, 0.3), (0.95, 1.05)],
        [(0.3, 1.4)],
        noise=(0.0, 0.01, 0.0),
    ),
}
