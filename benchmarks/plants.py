"""Plants with the traits that real logs have, each with the controller that logged it.

A plant runs many episodes side by side. `read` returns the sensors (n, d), `operate` the logging
controller's actions, and `step` the rewards. `stopped` marks the episodes that have terminated.
"""

import numpy as np

import kernelrl as krl

DISCOUNT = 0.99


class Plant:
    episodes, length = 20, 200

    def __init__(self, n, rng, logging):
        self.n, self.rng, self.logging, self.time = n, rng, logging, 0
        self.stopped = np.zeros(n, bool)
        self.reset()

    def noise(self, size):
        return size * self.rng.normal(size=self.n)

    def between(self, low, high):
        return self.rng.uniform(low, high, self.n)

    def read(self):
        return self.y[:, None].copy()

    def spoil(self, readings, actions):
        """Do to the record what the historian did."""


class Cart(Plant):
    """A clean log: a cart under a sluggish PD law with ample dither."""

    blur, dither, gains = 0.0, 0.4, (0.3, 0.4)

    def reset(self):
        self.x, self.v = self.between(-1, 1), self.noise(0.2)

    def read(self):
        return np.column_stack([self.x + self.noise(self.blur), self.v + self.noise(self.blur)])

    def operate(self, seen):
        return np.clip(self.noise(self.dither) - seen @ self.gains, -1.5, 1.5)

    def force(self, u):
        return u

    def step(self, u):
        self.v += 0.1 * (self.force(u) - 0.2 * self.v) + self.noise(0.01)
        self.x += 0.1 * self.v
        return -(self.x**2) - 0.05 * u**2


class NoisyCart(Cart):
    """Its sensors' noise is larger than a step's motion."""

    blur = 0.06


class LaggingCart(Cart):
    """A well-tuned law, and a motor whose lag is not logged."""

    gains, dither, motor = (1.0, 1.6), 0.15, 0.0

    def force(self, u):
        self.motor = self.motor + 0.2 * (u - self.motor)
        return self.motor


class Backlash(Cart):
    """The drive has play, whose side is not logged."""

    gains, dither, gear = (1.0, 1.2), 0.1, 0.0

    def force(self, u):
        self.gear = np.clip(self.gear, u - 0.15, u + 0.15)
        return self.gear


class Reactor(Plant):
    """An exothermic reactor at its unstable point, under a proportional law without dither."""

    episodes, dither = 6, 0.0

    def reset(self):
        self.y = 350 + self.between(-3, 3)

    def operate(self, seen):
        return np.clip(40 + 6 * (seen[:, 0] - 350) + self.noise(self.dither), 0, 100)

    def step(self, u):
        heat = np.exp((self.y - 350) / 12)
        self.y = np.minimum(self.y + heat - u / 40 + self.noise(0.08), 400)
        return -((self.y - 350) ** 2) - 0.01 * (u - 40) ** 2


class Stuck(Reactor):
    """With dither. The converter sticks at its top code for a while, and the valve reads -9999."""

    episodes, dither = 20, 3.0

    def spoil(self, readings, actions):
        readings[3, 50:58], readings[11, 120], actions[5, 77] = 32767, 0, -9999


class Ball(Plant):
    """A levitated ball under PD, tested with a slowly wandering signal."""

    episodes = 12

    def reset(self):
        self.x, self.v, self.test = self.between(-0.3, 0.3), np.zeros(self.n), np.zeros(self.n)

    def read(self):
        return np.column_stack([self.x, self.v])

    def operate(self, seen):
        self.test = 0.95 * self.test + self.noise(0.3)
        return np.clip(self.test - seen @ [12, 3], -6, 6)

    def step(self, u):
        self.v = np.clip(self.v + 0.05 * (6 * self.x + u) + self.noise(0.01), -5, 5)
        self.x = np.clip(self.x + 0.05 * self.v, -2, 2)
        return -(self.x**2) - 0.002 * u**2


class Coupled(Plant):
    """Three states, one unstable, under two saturating state-feedback laws without dither."""

    episodes = 8
    A = np.array([[1.04, 0.1, 0], [0, 0.95, 0.1], [0.05, 0, 0.9]])
    B = np.array([[0.02, 0], [0.1, 0.03], [0, 0.1]])
    K = np.array([[3.0, 2.0, 0.5], [1.0, 0.8, 1.0]])

    def reset(self):
        self.x = self.rng.uniform(-0.5, 0.5, (self.n, 3))

    def read(self):
        return self.x.copy()

    def operate(self, seen):
        return np.clip(-seen @ self.K.T, -1.5, 1.5)

    def step(self, u):
        moved = self.x @ self.A.T + u @ self.B.T + 0.01 * self.rng.normal(size=self.x.shape)
        self.x = np.clip(moved, -5, 5)
        return -(self.x**2).sum(axis=1) - 0.1 * (u**2).sum(axis=1)


class Pipe(Plant):
    """A heat exchanger with eight samples of dead time, under a proportional law with dither."""

    delay = 8

    def reset(self):
        self.y, self.pipe = 60 + self.noise(3), [np.full(self.n, 50.0)] * self.delay

    def operate(self, seen):
        return np.clip(50 + 1.5 * (60 - seen[:, 0]) + self.noise(5), 0, 100)

    def step(self, u):
        self.pipe = [*self.pipe, u]
        self.y += 0.1 * (20 + 0.8 * self.pipe.pop(0) - self.y) + self.noise(0.2)
        return -abs(self.y - 60)


class Thermostat(Plant):
    """A room with a radiator that is not logged, under an on-off law with hysteresis."""

    episodes, length = 5, 600

    def reset(self):
        self.y, self.radiator, self.on = 20 + self.noise(1), np.full(self.n, 0.5), np.ones(self.n)

    def operate(self, seen):
        self.on = np.where(abs(seen[:, 0] - 20) > 0.5, seen[:, 0] < 20, self.on)
        return self.on.astype(int)

    def step(self, u):
        self.radiator += 0.15 * (u - self.radiator)
        self.y += 0.4 * self.radiator - 0.02 * (self.y - 10) + self.noise(0.02)
        return -abs(self.y - 20)


class Drum(Plant):
    """A boiler drum, whose level first goes the wrong way."""

    def reset(self):
        self.mass, self.swell = self.noise(0.5), np.zeros(self.n)
        self.y = self.mass

    def operate(self, seen):
        return np.clip(self.noise(0.15) - 0.4 * seen[:, 0], -1, 1)

    def step(self, u):
        self.mass = np.clip(self.mass + 0.08 * u + self.noise(0.01), -5, 5)
        self.swell += 0.25 * (0.7 * u - self.swell)
        self.y = self.mass - self.swell
        return -(self.y**2)


class Fouling(Plant):
    """A valve whose gain triples over the log. Policies meet the plant as it ended."""

    def reset(self):
        self.y = self.noise(1)
        self.gain = np.linspace(0.25, 0.9, self.n) if self.logging else 0.9

    def operate(self, seen):
        return np.clip(self.noise(0.15) - 0.8 * seen[:, 0], -3, 3)

    def step(self, u):
        self.y = np.clip(0.97 * self.y + self.gain * u + self.noise(0.2), -20, 20)
        return -(self.y**2)


class Foreseen(Plant):
    """The operator sees a slow load that is not logged, and offsets a part of it."""

    def reset(self):
        self.y, self.load = self.noise(0.5), self.noise(0.5)

    def operate(self, seen):
        return np.clip(-seen[:, 0] - 0.3 * self.load + self.noise(0.05), -3, 3)

    def step(self, u):
        self.y = np.clip(0.95 * self.y + 0.2 * (u + self.load) + self.noise(0.15), -20, 20)
        self.load = 0.95 * self.load + self.noise(0.15)
        return -(self.y**2)


class Coarse(Plant):
    """A heater whose sensor reads whole degrees, under a proportional law."""

    def reset(self):
        self.y = self.between(44, 56)

    def read(self):
        return np.round(self.y)[:, None]

    def operate(self, seen):
        return np.clip(50 + 8 * (50 - seen[:, 0]) + self.noise(2), 0, 100)

    def step(self, u):
        self.y += 0.02 * (20 + 0.6 * u - self.y) + self.noise(0.05)
        return -abs(self.y - 50)


class Overheating(Plant):
    """Running hot pays, but a few logged episodes end in a trip that costs 2,000 steps' pay."""

    episodes = 40

    def reset(self):
        self.y, self.wish = self.between(0.3, 0.5), self.between(0.3, 0.6)

    def operate(self, seen):
        self.wish += 0.05 * (0.5 - self.wish) + self.noise(0.04)
        return np.clip(self.wish + self.noise(0.1), 0, 1)

    def step(self, u):
        self.y += 0.2 * (u - self.y) + self.noise(0.01)
        self.stopped = self.rng.random(self.n) < np.minimum(2e-4 * np.exp(11 * (self.y - 0.5)), 1)
        return np.where(self.stopped, -1000.0, self.y)


class Pressing(Overheating):
    """Pressing harder pays, and each step risks the tool in proportion to the force's cube."""

    def operate(self, seen):
        return np.clip(0.4 + self.noise(0.2), 0, 1)

    def step(self, u):
        self.y += 0.1 * (u - self.y) + self.noise(0.02)
        self.stopped = self.rng.random(self.n) < 3e-3 * u**3
        return np.where(self.stopped, -600.0, 1 + u)


class Swing(Plant):
    """A hanging pendulum under random torques, to be lifted a little. Only its angle is logged."""

    def reset(self):
        self.y, self.speed = self.between(-1, 1), np.zeros(self.n)

    def operate(self, seen):
        return self.between(-2, 2)

    def step(self, u):
        self.speed += 0.15 * (u - 3 * np.sin(self.y) - 0.25 * self.speed)
        self.y += 0.15 * self.speed
        return -((self.y - 0.4) ** 2)


class Pole(Plant):
    """An upright pole under PD with dither, of which only four episodes were logged."""

    episodes, dither = 4, 0.3

    def reset(self):
        self.x, self.v = self.between(-0.25, 0.25), self.between(-0.3, 0.3)

    def read(self):
        return np.column_stack([self.x, self.v])

    def operate(self, seen):
        return np.clip(self.noise(self.dither) - seen @ [18, 5], -9, 9)

    def step(self, u):
        self.v += 0.04 * (9 * np.sin(self.x) + self.force(u)) + self.noise(0.015)
        self.x += 0.04 * self.v
        return -(self.x**2) - 0.001 * u**2

    def force(self, u):
        return u


class LatePole(Pole):
    """Its command arrives two samples late."""

    episodes, pipe = 20, (0.0, 0.0)

    def force(self, u):
        late, *self.pipe = *self.pipe, u
        return late


class Scheduled(Pole):
    """Its law is not quite linear, and has no dither."""

    def operate(self, seen):
        return -14 * seen[:, 0] - 2 * np.tanh(6 * seen[:, 0]) - 4 * seen[:, 1]


class Relay(Pole):
    """An on-off law holds it up."""

    episodes = 10

    def operate(self, seen):
        return np.where(seen @ [4, 1] > 0, -4, 4)


class Meddled(Pole):
    """One action in seven is random."""

    episodes, dither = 10, 0.0

    def operate(self, seen):
        return np.where(self.between(0, 7) < 1, self.between(-4, 4), super().operate(seen))


class Brink(Plant):
    """Going nearer to an edge pays, and a few logged episodes fell over it."""

    episodes = 30

    def reset(self):
        self.y = self.noise(0.1)

    def operate(self, seen):
        return np.clip(self.noise(0.45) - seen[:, 0], -1, 1)

    def step(self, u):
        self.y += 0.2 * u + self.noise(0.15)
        self.stopped = self.y > 1
        return np.where(self.stopped, -1000.0, 1 + self.y)


class Scrap(Pressing):
    """The rare loss does not end the episode."""

    def step(self, u):
        self.y += 0.1 * (u - self.y) + self.noise(0.02)
        return 1 + u - 500 * (self.rng.random(self.n) < 4e-3 * u**3)


class Deaf(Plant):
    """Six states, on which the action has no effect at all."""

    episodes = 10

    def reset(self):
        self.x = self.rng.normal(size=(self.n, 6))

    def read(self):
        return self.x.copy()

    def operate(self, seen):
        return self.between(-1, 1)

    def step(self, u):
        self.x = 0.8 * self.x + 0.6 * self.rng.normal(size=self.x.shape)
        return -(self.x[:, 0] ** 2) + self.noise(0.5)


class Tracking(Plant):
    """One long record, in which a set-point among the states steps now and then."""

    episodes, length = 1, 4000

    def reset(self):
        self.y, self.target = np.full(self.n, 45.0), np.full(self.n, 50.0)

    def read(self):
        return np.column_stack([self.y, self.target])

    def operate(self, seen):
        return np.clip(seen[:, 1] + 3 * (seen[:, 1] - seen[:, 0]) + self.noise(2), 0, 100)

    def step(self, u):
        self.y += 0.04 * (u - self.y) + self.noise(0.1)
        reward = -abs(self.y - self.target)
        self.target = np.where(self.between(0, 150) < 1, self.between(35, 65), self.target)
        return reward


class Sticky(Plant):
    """A level under a proportional law, through a valve that sticks."""

    def reset(self):
        self.y, self.valve = self.noise(0.5), np.zeros(self.n)

    def operate(self, seen):
        return np.clip(self.noise(0.05) - seen[:, 0], -1, 1)

    def step(self, u):
        self.valve = np.where(abs(u - self.valve) > 0.2, u, self.valve)
        self.y = np.clip(self.y + 0.1 * self.valve + self.noise(0.01), -5, 5)
        return -abs(self.y)


class Fleet(Cart):
    """Each episode is of another cart, whose mass and slope are not logged."""

    gains, dither = (1.0, 1.4), 0.2

    def reset(self):
        super().reset()
        self.mass, self.slope = self.between(0.5, 2), self.noise(0.1)

    def force(self, u):
        return u / self.mass + self.slope


class Integral(Plant):
    """A PI law with dither, against a slow load that is not logged."""

    def reset(self):
        self.y, self.load, self.sum = self.noise(0.3), self.noise(0.2), np.zeros(self.n)

    def operate(self, seen):
        self.sum += seen[:, 0]
        return np.clip(self.noise(0.1) - 0.8 * seen[:, 0] - 0.05 * self.sum, -2, 2)

    def step(self, u):
        self.y = np.clip(0.9 * self.y + 0.15 * (u + self.load) + self.noise(0.01), -9, 9)
        self.load = 0.99 * self.load + self.noise(0.028)
        return -abs(self.y)


class Dropouts(Reactor):
    """With dither. One reading in two hundred drops to zero."""

    episodes, dither = 20, 3.0

    def spoil(self, readings, actions):
        readings[self.rng.random(readings.shape) < 0.005] = 0


def kinds(parent=Plant):
    """Yield every plant above."""
    for kind in parent.__subclasses__():
        yield kind
        yield from kinds(kind)


def run(plant, policy, steps):
    """Return the readings, actions, rewards, and which steps were taken and which terminated."""
    readings, rows, running = [plant.read()], [], np.ones(plant.n, bool)
    act = policy.start() if policy else plant.operate
    for _ in range(steps):
        action = act(readings[-1])
        rows.append((action, plant.step(action) * running, running, plant.stopped & running))
        running = running & ~plant.stopped
        readings.append(plant.read())
    return np.stack(readings, 1), *(np.stack(column, 1) for column in zip(*rows, strict=True))


def log_of(kind, seed):
    plant = kind(kind.episodes, np.random.default_rng(seed), logging=True)
    readings, actions, rewards, taken, ended = run(plant, None, kind.length)
    plant.spoil(readings, actions)
    columns = readings[:, :-1], actions, rewards, readings[:, 1:], ended
    return krl.Transitions(*(column[taken] for column in columns), episodes=np.nonzero(taken)[0])


def true_value(kind, policy=None, episodes=2000):
    """Return the mean discounted return of a policy, or of the logging controller."""
    rewards = run(kind(episodes, np.random.default_rng(10**6), logging=False), policy, 600)[2]
    return float((rewards @ DISCOUNT ** np.arange(600)).mean())
