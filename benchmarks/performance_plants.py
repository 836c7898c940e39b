"""The cases of benchmarks/performance.py for real plants: identifying, tracking and safe learning.

The plant is a dryer: a heater that saturates, two lags and a dead time. Nothing was tuned on it.
"""

from functools import cache, partial

import gymnasium as gym
import numpy as np
from performance_control import uncached

import kernelrl as krl

DELAY = 4
DRYER = f"""
sample_time = 1
cost = "(air - target)**2 + 0.02*(heat - previous(heat))**2"
constraints = ["air <= 75"]
signals.target.range = [40, 70]
unknowns.gain.range = [70, 100]
states.coil = {{ range = [15, 110], rate = "(20 + gain*tanh(heat/80) - coil)/8" }}
states.air = {{ range = [15, 80], rate = "(coil - air)/20" }}
sensors.temp = {{ reading = "air", noise = 0.1 }}
controls.heat = {{ range = [0, 100], delay = {DELAY} }}
"""
COLUMNS = {"state": "temp", "action": "heat"}
OPTIONS = "--state", "temp", "--action", "heat"


def moved(coil, air, heat):
    for _ in range(4):
        coil, air = coil + (20 + 85 * np.tanh(heat / 80) - coil) / 32, air + (coil - air) / 80
    return coil, air


class Dryer(gym.Env):
    """Both temperatures are read, there is no dead time, and hot air pays."""

    observation_space = gym.spaces.Box(0, 120, (2,), float)
    action_space = gym.spaces.Box(0, 100, (1,), float)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.left = self.np_random.uniform(30, 50, 2), 100
        return self.state, {}

    def step(self, action):
        self.state = moved(*self.state, action[0]) + self.np_random.normal(0, 0.05, 2)
        self.left -= 1
        return self.state, self.state[1] / 75, False, not self.left, {}


def system(folder):
    (folder / "dryer.toml").write_text(DRYER)
    return folder / "dryer.toml"


def log(rows, folder, targets=(40, 70)):
    """Write a log under a slow PI controller whose set-point steps, and return its path."""
    rng, lines = np.random.default_rng(0), ["temp,heat"]
    coil, air, total, pipe = 50.0, 50.0, 30.0, [30.0] * DELAY
    for target in rng.uniform(*targets, rows // 150).repeat(150):
        temp = air + rng.normal(0, 0.1)
        total += 0.02 * (target - temp)
        pipe.append(min(max(total + 0.6 * (target - temp), 0), 100))
        lines.append(f"{temp:.2f},{pipe[-1]:.2f}")
        coil, air = moved(coil, air, pipe.pop(0))
    (folder / "dryer.csv").write_text("\n".join(lines))
    return folder / "dryer.csv"


def data(rows, folder):
    return krl.read_transitions(log(rows, folder), verbose=False, **COLUMNS)


def identify(rows, folder):
    return partial(krl.identify, data(rows, folder))


def identify_command(rows, folder):
    return ["identify", log(rows, folder), *OPTIONS, "-o", folder / "m.krl"]


def identify_system(rows, folder):
    return uncached(krl.identify, data(rows, folder), system=krl.read_system(system(folder)))


def predict(rows, folder):
    inputs = np.random.default_rng(1).uniform(20, 60, (rows // 50, 1)).repeat(50, axis=0)
    return partial(identify(1500, folder)().predict, np.full((20, 1), 50.0), inputs)


def track(rows, folder):
    return uncached(krl.fit, data(rows, folder), track="temp")


def track_command(rows, folder):
    return ["fit", log(rows, folder), *OPTIONS, "--track", "temp", "-o", folder / "p.krl"]


def solve(percent, folder):
    return uncached(krl.solve, system(folder), effort=percent / 100)


def solve_command(percent, folder):
    return ["solve", system(folder), "--effort", percent / 100, "-o", folder / "c.krl"]


@cache
def controller(folder):
    return krl.solve(system(folder))


def loop(samples, folder):
    """The loop is given the readings of an earlier run of its own, so that only it is timed."""
    agent = controller(folder)
    steps = {"target": np.resize(np.repeat([45.0, 68.0, 55.0], 200), samples)}
    run = krl.simulate(agent.system, agent, duration=samples, signals=steps)
    readings = np.column_stack([run.readings[0, :samples], steps["target"]])
    return lambda: list(map(agent.start().step, readings))


def evaluate(runs, folder):
    return partial(krl.evaluate, controller(folder), episodes=runs)


def report(runs, folder):
    return partial(krl.report, controller(folder), episodes=runs, output=folder / "r.html")


def train_safely(steps, _):
    safety = {"constraints": ["air <= 75"], "baseline": lambda _: [30.0]}
    return partial(krl.train, Dryer(), steps, names=["coil", "air"], **safety)


def by_method(method, steps, _):
    if method == "ikbsf":
        return partial(krl.train, Dryer(), steps, method=method)
    return partial(krl.fit, krl.collect(Dryer(), steps=steps), method=method)


CASES = [
    ("`identify`", "rows", 3000, identify),
    ("`kernelrl identify`", "rows", 3000, identify_command),
    ("`identify` with a system", "rows", 3000, identify_system),
    ("`model.predict`", "rows", 100_000, predict),
    ("`fit` with `track`", "rows", 3000, track),
    ("`kernelrl fit --track`", "rows", 3000, track_command),
    ("`solve`, predictive", "% effort", 50, solve),
    ("`kernelrl solve`, predictive", "% effort", 50, solve_command),
    ("`loop.step`, predictive", "samples", 3000, loop),
    ("`evaluate`, predictive", "runs", 20, evaluate),
    ("`report`, predictive", "runs", 20, report),
    ("`train` with constraints", "steps", 1500, train_safely),
    ('`train(method="ikbsf")`', "steps", 3000, partial(by_method, "ikbsf")),
    ('`fit(method="kbsf")`', "rows", 5000, partial(by_method, "kbsf")),
    ('`fit(method="kbrl")`', "rows", 5000, partial(by_method, "kbrl")),
]
