"""The plants of examples/systems/plants, written again by hand for tracking.py.

Formulas take x (states), u (controls), s (signals) and p (unknowns) as sequences of NumPy arrays or
of CasADi's symbols. Nothing here uses kernelrl.
"""

import numpy as np
from numpy import arctan, cos, exp, log, log10, sin, sqrt, tan


class Plant:
    """Times other than `dt` are in samples. A set-point is held for `length` of them."""

    signals, unknowns = {}, {}  # ranges by name
    noise = ()  # of each sensor; the sensors read the states numbered in `sensed`
    sensed = ()
    slew, delay, values, dwell = np.inf, 0, (), 0
    timed = False  # whether the task ends after `length`
    rubbing = None  # the state that dry friction acts on, and the friction's deceleration
    steps, coarse_steps = 8, 1  # in a sample, of the simulator and of the optimisers

    def __init__(self):
        self.name = type(self).__name__.lower().replace("fourtanks", "four_tanks")
        self.low, self.high = np.transpose(np.array(self.controls, float))

    def margins(self, x):
        return []

    def errors(self, x, s):
        """Return each tracking error as a share of its set-point's range."""
        return []

    def final_cost(self, x):
        return 0


class Batch(Plant):
    dt, length, timed, controls, scale = 0.01, 100, True, [(0, 5)], (1, 1)

    def start(self, s, p):
        return [1, 0], [0]

    def rates(self, x, u, s, p):
        return [-(u[0] + u[0] ** 2 / 2) * x[0], u[0] * x[0]]

    def cost(self, x, u, before, s):
        return 0 * x[0]

    def final_cost(self, x):
        return -x[1]


class FourTanks(Plant):
    dt, length, controls, slew, delay, scale = 2, 150, [(0, 10)] * 2, 0.5, 1, (10, 10, 3, 3)
    signals, unknowns = {"r1": (11, 14), "r2": (11, 14)}, {"k1": (2.9, 3.8), "k2": (2.9, 3.8)}
    sensed, noise = (0, 1), (0.03, 0.03)

    def start(self, s, p):
        left, right = 0.071 * sqrt(1962 * s[0]), 0.057 * sqrt(1962 * s[1])
        a, b = (0.6 * left - 0.4 * right) / 0.3, (0.7 * right - 0.3 * left) / 0.3
        upper = (0.4 * b / 0.071) ** 2 / 1962, (0.3 * a / 0.057) ** 2 / 1962
        return [*s, *upper], [a / p[0], b / p[1]]

    def rates(self, x, u, s, p):
        out = [
            a * sqrt(1962 * np.fmax(h, 1e-6)) for a, h in zip([0.071, 0.057] * 2, x, strict=True)
        ]
        a, b = p[0] * u[0], p[1] * u[1]
        lower = (out[2] - out[0] + 0.7 * a) / 28, (out[3] - out[1] + 0.6 * b) / 32
        return [*lower, (0.4 * b - out[2]) / 28, (0.3 * a - out[3]) / 32]

    def cost(self, x, u, before, s):
        return (x[0] - s[0]) ** 2 + (x[1] - s[1]) ** 2

    def margins(self, x):
        return [19 - x[0], 19 - x[1], 5 - x[2], 5 - x[3]]

    def errors(self, x, s):
        return [(x[0] - s[0]) / 3, (x[1] - s[1]) / 3]


class Lane(Plant):
    dt, length, controls, slew, scale = 0.05, 80, [(-0.5, 0.5)], 1, (1, 0.3)
    signals, steps = {"curvature": (-0.04, 0.04)}, 4

    def start(self, s, p):
        return [0, 0], [arctan(2.7 * s[0])]

    def rates(self, x, u, s, p):
        return [8 * sin(x[1]), 8 * tan(u[0]) / 2.7 - 8 * s[0] * cos(x[1]) / (1 - s[0] * x[0])]

    def cost(self, x, u, before, s):
        return x[0] ** 2 + x[1] ** 2 + 0.5 * (u[0] - arctan(2.7 * s[0])) ** 2

    def margins(self, x):
        return [1.5 - x[0], 1.5 + x[0]]

    def errors(self, x, s):
        return [x[0] / 3]


class Reactor(Plant):
    dt, length, controls, scale = 0.005, 100, [(5, 100), (-8500, 0)], (1, 1, 100, 100)
    signals, steps, coarse_steps = {"target": (0.5, 1.0)}, 16, 3

    def start(self, s, p):
        return [0.8, 0.5, 134.14, 130], [20, -2000]

    def rates(self, x, u, s, p):
        (a, b, reactor, jacket), (flow, heat) = x, u
        k1, k3 = (
            k * exp(-e / (reactor + 273.15)) for k, e in [(1.287e12, 9758.3), (9.043e9, 8560)]
        )
        exchange = 4032 * 0.215 * (jacket - reactor)
        released = 11 * k1 * b - 4.2 * k1 * a + 41.85 * k3 * a**2 + exchange / 10.01
        return [
            flow * (5.1 - a) - k1 * a - k3 * a**2,
            -flow * b + k1 * (a - b),
            flow * (130 - reactor) + released / (0.9342 * 3.01),
            (heat - exchange) / 10,
        ]

    def cost(self, x, u, before, s):
        return (x[1] - s[0]) ** 2 + 1e-5 * (u[0] - 20) ** 2 + 1e-10 * (u[1] + 2000) ** 2

    def margins(self, x):
        ends = (0.1, 2), (0.1, 2), (50, 140), (50, 140)
        return [
            gap
            for value, (low, high) in zip(x, ends, strict=True)
            for gap in (value - low, high - value)
        ]

    def errors(self, x, s):
        return [(x[1] - s[0]) / 0.5]


class Servo(Plant):
    dt, length, controls, slew, delay, scale = 0.005, 200, [(-12, 12)], 200, 1, (3, 15)
    signals, unknowns = {"target": (-2.8, 2.8)}, {"load": (-15, 15)}
    sensed, noise, rubbing, steps, coarse_steps = (0,), (0.0005,), (1, 20), 16, 2

    def start(self, s, p):
        return [s[0], 0], [0]

    def rates(self, x, u, s, p):
        return [x[1], 20 * u[0] - 5 * x[1] + p[0]]

    def cost(self, x, u, before, s):
        return (x[0] - s[0]) ** 2 + 0.001 * x[1] ** 2

    def margins(self, x):
        return [15 - x[1], 15 + x[1], 3 - x[0], 3 + x[0]]

    def errors(self, x, s):
        return [(x[0] - s[0]) / 5.6]


class Thermostat(Plant):
    dt, length, controls, values, dwell = 1, 300, [(0, 1)], (0, 1), 5
    signals, steps = {"target": (17, 22), "outside": (-5, 15)}, 2
    grid = (15, 24.2, 461), (14, 70, 141)

    def start(self, s, p):
        return [s[0], s[0] + (s[0] - s[1]) / 1.2], [0]

    def rates(self, x, u, s, p):
        return [(s[1] - x[0]) / 120 + (x[1] - x[0]) / 100, (x[0] - x[1]) / 15 + 3 * u[0]]

    def cost(self, x, u, before, s):
        return (x[0] - s[0]) ** 2 + 0.1 * u[0]

    def margins(self, x):
        return [24 - x[0]]

    def errors(self, x, s):
        return [(x[0] - s[0]) / 5]


class Exchanger(Plant):
    dt, length, controls, slew, delay, scale = 1, 250, [(0, 1)], 0.05, 20, (100, 50)
    signals, unknowns = {"target": (50, 80), "inlet": (10, 25)}, {"transfer": (0.85, 1.15)}
    sensed, noise, steps = (1,), (0.1,), 4

    def start(self, s, p):
        wall = s[0] + (s[0] - s[1]) * 40 / 30 / p[0]
        return [wall, s[0]], [log(1 + (wall - 20) / 220 * (exp(2) - 1)) / 2]

    def rates(self, x, u, s, p):
        steam = 20 + 220 * (exp(2 * u[0]) - 1) / (exp(2) - 1)
        return [(steam - x[0]) / 15, (s[1] - x[1]) / 30 + p[0] * (x[0] - x[1]) / 40]

    def cost(self, x, u, before, s):
        return (x[1] - s[0]) ** 2 + 100 * (u[0] - before[0]) ** 2

    def margins(self, x):
        return [88 - x[1]]

    def errors(self, x, s):
        return [(x[1] - s[0]) / 30]


class Crane(Plant):
    dt, length, controls, slew, scale = 0.05, 200, [(-2, 2)], 8, (2, 1, 0.2, 1)
    signals, unknowns = {"target": (-2, 2)}, {"rope": (0.85, 1.15), "slope": (-0.2, 0.2)}
    sensed, noise = (0, 2), (0.001, 0.001)

    def start(self, s, p):
        return [s[0], 0, 0, 0], [-p[1]]

    def rates(self, x, u, s, p):
        acceleration = u[0] - 0.3 * x[1] + p[1]
        return [x[1], acceleration, x[3], -(9.81 * sin(x[2]) + acceleration * cos(x[2])) / p[0]]

    def cost(self, x, u, before, s):
        return (x[0] + sin(x[2]) - s[0]) ** 2 + 0.1 * x[3] ** 2 + 0.02 * u[0] ** 2

    def margins(self, x):
        return [2.3 - x[0], 2.3 + x[0], 1 - x[1], 1 + x[1], 0.2 - x[2], 0.2 + x[2]]

    def errors(self, x, s):
        return [(x[0] + sin(x[2]) - s[0]) / 4]


class Maglev(Plant):
    dt, length, controls, slew, delay, scale = 0.002, 150, [(0, 2)], 60, 1, (10, 100)
    signals, unknowns = {"target": (8, 12)}, {"mass": (0.9, 1.1)}
    sensed, noise = (0,), (0.005,)

    def start(self, s, p):
        return [s[0], 0], [s[0] / 10 * sqrt(p[0])]

    def rates(self, x, u, s, p):
        return [x[1], 9810 * (1 - (10 * u[0] / x[0]) ** 2 / p[0])]

    def cost(self, x, u, before, s):
        return (x[0] - s[0]) ** 2 + 4e-4 * x[1] ** 2

    def margins(self, x):
        return [x[0] - 6, 14 - x[0]]

    def errors(self, x, s):
        return [(x[0] - s[0]) / 4]


class Neutraliser(Plant):
    dt, length, controls, slew, delay, scale = 0.5, 160, [(0, 1)], 0.1, 3, (5, 7)
    signals, unknowns = {"target": (6.2, 8.4)}, {"acid": (25, 35)}
    sensed, noise = (1,), (0.005,)

    def acidity(self, x):
        return 7 + 1.5 * log10(x[0] + sqrt(x[0] ** 2 + 1))

    def start(self, s, p):
        excess = np.sinh((s[0] - 7) / 1.5 * log(10))
        return [excess, s[0]], [sqrt((p[0] + excess) / 80)]

    def rates(self, x, u, s, p):
        return [(80 * u[0] ** 2 - p[0] - x[0]) / 20, (self.acidity(x) - x[1]) / 3]

    def cost(self, x, u, before, s):
        return (self.acidity(x) - s[0]) ** 2 + 5 * (u[0] - before[0]) ** 2

    def margins(self, x):
        return [self.acidity(x) - 5.5, 9 - self.acidity(x)]

    def errors(self, x, s):
        return [(self.acidity(x) - s[0]) / 2.2]


class Sump(Plant):
    dt, length, controls, values, dwell = 0.25, 160, [(0, 3)], (0, 1, 2, 3), 6
    signals, unknowns = {"target": (1, 3)}, {"inflow": (0.7, 2.3)}
    sensed, noise, steps = (0,), (0.005,), 4
    grid = (0.4, 3.6, 801), (0, 3, 37)

    def start(self, s, p):
        return [s[0], np.round(p[0])], [np.round(p[0])]

    def rates(self, x, u, s, p):
        return [(p[0] - x[1]) / 5, (u[0] - x[1]) / 0.5]

    def cost(self, x, u, before, s):
        return (x[0] - s[0]) ** 2

    def margins(self, x):
        return [x[0] - 0.5, 3.5 - x[0]]

    def errors(self, x, s):
        return [(x[0] - s[0]) / 2]


PLANTS = {plant.name: plant for plant in (kind() for kind in Plant.__subclasses__())}
