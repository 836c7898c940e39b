"""Process loops under a sluggish PI controller, and the PI that is best on each true plant.

A plant runs many scenarios side by side. Each has set-point steps, sensor noise, and a slow load at
the actuator that is not logged. Actions are percentages. A step costs the squared error of the
true next output, plus `move` times the squared change of the action.
"""

from functools import cache

import numpy as np

import kernelrl as krl

ROWS = 3000


class Loop:
    """Subclasses supply `advance(u)`, which takes (n, m) inputs and returns (n, p) outputs."""

    loops, delay, hold = 1, 0, 150  # `hold` is the mean number of steps between set-points
    setpoints, noise, load, move = (35, 65), 0.1, 1.5, 0.02
    dither, resolution = 0.0, 1e-4  # of the logged actions, and of the readings
    sign = 1  # of the gain
    resting = 50.0  # the output under a steady action of 50

    def __init__(self, n, gain=1.0):
        self.gain, self.pipe = gain, [np.full((n, self.loops), 50.0)] * self.delay
        self.y = np.full((n, self.loops), self.resting)
        self.a, self.b, self.c = np.zeros((3, n, self.loops))  # hidden, and 0 at rest

    def step(self, u, load):
        self.pipe = [*self.pipe, u]
        self.y = self.advance(50 + self.gain * (self.pipe.pop(0) - 50) + load)
        return self.y


class DeadTime(Loop):
    """A heat exchanger: two lags behind 12 samples of dead time."""

    delay = 12

    def advance(self, u):
        self.a += 0.25 * (u - 50 - self.a)
        return self.y + 0.06 * (50 + 0.9 * self.a - self.y)


class Valve(Loop):
    """An equal-percentage valve, whose gain varies by a factor of 2.5 over the set-points."""

    delay, setpoints, resting, dither = 3, (20, 50), 30.0, 0.3

    def advance(self, u):
        self.a += 0.3 * (30 * 20 ** ((u - 50) / 100) - 30 - self.a)
        return self.y + 0.08 * (30 + self.a - self.y)


class Column(Loop):
    """Two coupled loops, as at the top and the bottom of a distillation column."""

    loops, delay, setpoints, load = 2, 2, (44, 56), 1.0

    def advance(self, u):
        self.a += [0.07, 0.06] * ((u - 50) * [1.0, 1.2] - self.a)
        self.b += [0.05, 0.09] * ((u - 50)[:, ::-1] * [0.7, 0.5] - self.b)
        return 50 + self.a + self.b


class Inverse(Loop):
    """Its output first goes the wrong way."""

    def advance(self, u):
        self.a += 0.05 * (2.0 * (u - 50) - self.a)
        self.b += 0.2 * (1.0 * (u - 50) - self.b)
        return 50 + self.a - self.b


class Resonant(Loop):
    """A mode with a period of 25 samples and a damping ratio of 0.1."""

    delay = 1

    def advance(self, u):
        self.a += 0.0625 * (u - self.y) - 0.05 * self.a
        return self.y + self.a


class Level(Loop):
    """A tank with a pumped outflow, which integrates."""

    delay, setpoints, dither = 5, (42, 58), 0.3

    def advance(self, u):
        self.a += 0.3 * (u - 50 - self.a)
        return np.clip(self.y + 0.03 * self.a, 0, 100)


class Friction(Loop):
    """The speed of a drive that turns both ways, against dry and viscous friction."""

    delay, setpoints, resting = 2, (-20, 20), 0.0

    def advance(self, u):
        self.a += 0.4 * (u - 50 - self.a)
        return self.y + 0.06 * (self.a - self.y - 5 * np.tanh(self.y / 1.5))


class Tanks(Loop):
    """Two tanks in cascade that drain by gravity. Only the lower level is read, and noisily."""

    setpoints, noise, hold = (30, 70), 0.3, 250

    def advance(self, u):
        upper = np.sqrt(np.maximum(1 + self.a / 50, 0))
        self.a += 5 * (u / 50 - upper)
        return np.maximum(self.y + 3 * (upper - np.sqrt(self.y / 50)), 0)


class Oven(Loop):
    """Four equal lags, read in steps of 0.25, and a valve that closes to heat."""

    hold, resting, setpoints, sign, resolution = 200, 180.0, (160, 200), -1, 0.25

    def advance(self, u):
        self.a += 0.15 * (-1.5 * (u - 50) - self.a)
        self.b += 0.15 * (self.a - self.b)
        self.c += 0.15 * (self.b - self.c)
        return self.y + 0.15 * (180 + self.c - self.y)


class Room(Loop):
    """Two lags, with a load that adds to the output at once."""

    delay, load = 4, 2.5

    def step(self, u, load):
        self.y = super().step(u, 0.0) + load
        return self.y

    def advance(self, u):
        self.a += 0.2 * (u - 50 - self.a)
        self.b += 0.04 * (1.3 * self.a - self.b)
        return 50 + self.b


KINDS = {kind.__name__: kind for kind in Loop.__subclasses__()}


def scenarios(kind, count, steps, seed):
    """Return set-points, loads and sensor noise, each (steps, count, loops)."""
    rng, shape = np.random.default_rng(seed), (steps, count, kind.loops)
    changes = rng.random(shape) < 1 / kind.hold
    latest = np.maximum.accumulate(changes * np.arange(steps)[:, None, None], axis=0)
    targets = np.take_along_axis(rng.uniform(*kind.setpoints, shape), latest, axis=0)
    loads = kind.load * rng.normal(size=shape)
    for t in range(1, steps):
        loads[t] = 0.997 * loads[t - 1] + (1 - 0.997**2) ** 0.5 * loads[t]
    return targets, loads, kind.noise * rng.normal(size=shape)


def run(kind, control, targets, loads, noise, gain=1.0):
    """Return the readings, the actions and the true next outputs under control(reading)."""
    plant, rows = kind(targets.shape[1], gain), []
    for target, load, error in zip(targets, loads, noise, strict=True):
        seen = np.round((plant.y + error) / kind.resolution) * kind.resolution
        action = np.clip(np.reshape(control(np.hstack([seen, target])), seen.shape), 0, 100)
        rows.append((seen, action, plant.step(action, load)))
    return map(np.array, zip(*rows, strict=True))


def costs(kind, control, targets, loads, noise, gain=1.0):
    """Return each scenario's mean cost of a step."""
    _, actions, outputs = run(kind, control, targets, loads, noise, gain)
    moves = np.diff(actions, axis=0, prepend=50.0)
    return ((outputs - targets) ** 2 + kind.move * moves**2).sum(axis=2).mean(axis=0)


def pi(kind, proportional, integral, dither=0.0, seed=0):
    """Return a PI controller for each loop, whose integral stops at the limits."""
    total, rng = 50.0, np.random.default_rng(seed)

    def control(reading):
        nonlocal total
        error = kind.sign * (reading[:, kind.loops :] - reading[:, : kind.loops])
        wish = total + (proportional + integral) * error
        total = total + integral * error * ((wish > 0) | (error > 0)) * ((wish < 100) | (error < 0))
        return wish + (dither * rng.normal(size=wish.shape) if dither else 0.0)

    return control


@cache
def tuned(kind):
    """Return the gains (2, loops) that cost least on the true plant, by cross-entropy search."""
    rng, tries, count = np.random.default_rng(0), 100, 8
    trials = [np.tile(each, (1, tries, 1)) for each in scenarios(kind, count, 1200, 0)]
    mean, spread = np.log([[0.5], [0.02]]) + np.zeros(kind.loops), 1.5
    for _ in range(6):
        logs = mean + spread * rng.normal(size=(tries, *mean.shape))
        gains = np.repeat(np.exp(logs), count, axis=0).swapaxes(0, 1)
        scores = costs(kind, pi(kind, *gains), *trials).reshape(tries, count).mean(axis=1)
        best = logs[np.argsort(scores)[:10]]
        mean, spread = best.mean(axis=0), 1.3 * best.std(axis=0)
    return np.exp(best[0])


def sluggish(kind):
    """Return the logging controller's gains, which are 0.4 and 0.3 of the best."""
    return tuned(kind) * [[0.4], [0.3]]


def log_of(kind, seed, rows=ROWS):
    """Return a log with the columns y0, ..., u0, ... and sp0, ..., and the cost as its reward."""
    targets, *others = scenarios(kind, 1, rows + 1, 1000 + seed)
    control = pi(kind, *sluggish(kind), kind.dither, seed)
    readings, actions, _ = run(kind, control, targets, *others)
    tables = {"y": readings, "u": actions, "sp": targets}
    names = {stem: [f"{stem}{i}" for i in range(kind.loops)] for stem in tables}
    terms = [
        f"-(next({y}) - {sp})**2 - {kind.move} * ({u} - previous({u}))**2"
        for y, u, sp in zip(*names.values(), strict=True)
    ]
    return krl.read_transitions(
        {n: tables[stem][:, 0, i] for stem in tables for i, n in enumerate(names[stem])},
        state=names["y"],
        action=names["u"],
        signal=names["sp"],
        limits=dict.fromkeys(names["u"], (0, 100)),
        reward=" ".join(terms),
        verbose=False,
    )
