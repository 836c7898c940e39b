"""A simulator for tracking.py that shares nothing with kernelrl. Arrays have a column a run."""

from dataclasses import dataclass, field

import numpy as np

CHANGES = 2  # of the set-points in a run, after a first stretch in which the controller settles in


@dataclass
class Cases:
    """The signals (stretches, s, n) and the unknowns (k, n) of n runs."""

    signals: np.ndarray
    unknowns: np.ndarray

    @classmethod
    def drawn(cls, plant, count, seed, known=False):
        """A third of all values lie at an end of their range, and the rest anywhere in it."""
        rng = np.random.default_rng(seed)

        def draw(ranges):
            low, high = np.reshape(list(ranges.values()), (-1, 2)).T[..., None]
            return low + (high - low) * rng.uniform(-0.25, 1.25, (count, len(low))).T.clip(0, 1)

        stretches = 1 if plant.timed else 1 + CHANGES
        signals = np.array([draw(plant.signals) for _ in range(stretches)])
        fixed = np.reshape(list(known_values(plant).values()), (-1, 1)).repeat(count, axis=1)
        return cls(signals, fixed if known else draw(plant.unknowns))


def known_values(plant):
    """Return the unknowns of the runs in which the controller is told them."""
    return {name: 0.3 * low + 0.7 * high for name, (low, high) in plant.unknowns.items()}


@dataclass
class Stretch:
    """What happened under one set-point.

    It began in `state`, with the commands `queued` (the one that acted last, and then those on
    their way), `since` samples after the last switch.
    """

    state: np.ndarray
    queued: np.ndarray
    since: np.ndarray
    signals: np.ndarray
    cost: np.ndarray = 0.0
    margin: np.ndarray = np.inf
    offset: np.ndarray = 0.0  # the mean errors in the last quarter, (errors, n)
    overruled: np.ndarray = 0  # commands that the actuator could not follow
    flagged: np.ndarray = 0  # steps whose status was not "ok"
    readings: list = field(default_factory=list)


def runge_kutta(slopes, y, h):
    k1 = slopes(y)
    k2 = slopes(y + h / 2 * k1)
    k3 = slopes(y + h / 2 * k2)
    return y + h / 6 * (k1 + 2 * k2 + 2 * k3 + slopes(y + h * k3))


def advance(plant, x, u, before, s, p):
    """Return the next state, the sample's cost and the least margin at any step within it.

    Dry friction holds a body at rest for as long as it can, and stops one whose speed crosses 0.
    """
    y, margin = np.vstack([x, np.zeros(x.shape[1])]), np.full(x.shape[1], np.inf)
    drag, free = np.zeros_like(y), np.ones_like(y)

    def slopes(y):
        return free * np.array([*plant.rates(y[:-1], u, s, p), plant.cost(y, u, before, s)]) - drag

    for _ in range(plant.steps):
        if plant.rubbing:
            i, friction = plant.rubbing
            drive = plant.rates(y[:-1], u, s, p)[i]
            way = np.where(y[i] != 0, np.sign(y[i]), np.sign(drive) * (np.abs(drive) > friction))
            drag[i], free[i] = friction * way, way != 0
        y = runge_kutta(slopes, y, plant.dt / plant.steps)
        if plant.rubbing:
            y[i] = np.where(y[i] * way > 0, y[i], 0.0)
        margin = np.min([margin, *plant.margins(y[:-1])], axis=0)
    return y[:-1], y[-1], margin


def actuate(plant, wanted, last, since):
    """Return the command that the actuator accepts."""
    if plant.values:
        values = np.array(plant.values, float)
        nearest = values[np.abs(wanted[..., None] - values).argmin(axis=-1)]
        return np.where(since >= plant.dwell, nearest, last)
    step = plant.slew * plant.dt
    return wanted.clip(last - step, last + step).clip(plant.low[:, None], plant.high[:, None])


@np.errstate(all="ignore")
def run(plant, decide, cases, exact, cold=False, seed=0):
    """Return the stretches of closed-loop runs that start at rest.

    `decide(readings, applied)` has a row for each run, and returns the commands and whether each is
    flagged. It is told the control that was being held at the start, unless the start is `cold`.
    """
    rng, p, n = np.random.default_rng(seed), cases.unknowns, cases.unknowns.shape[1]
    x, held = (np.array([np.full(n, v, float) for v in part]) for part in _start(plant, cases))
    queue, since = [held] * (plant.delay + 1), np.full(held.shape, plant.dwell)
    applied, stretches, tail = None if cold else held.T, [], plant.length // 4
    for s in cases.signals:
        stretches.append(now := Stretch(x, np.array(queue), since, s))
        for k in range(plant.length):
            seen = x
            if plant.sensed and not exact:
                seen = (
                    x[list(plant.sensed)].T + rng.normal(size=(n, len(plant.noise))) * plant.noise
                ).T
            now.readings.append(np.vstack([seen, s]).T.copy())
            wanted, flagged = decide(now.readings[-1], applied)
            wanted, applied = np.reshape(wanted, (n, -1)).T, None
            command = actuate(plant, wanted, queue[-1], since)
            since = np.where(command == queue[-1], since + 1, 1)
            before, *queue = *queue, command
            moved, cost, margin = advance(plant, x, queue[0], before, s, p)
            sound = np.isfinite(moved).all(axis=0) & (np.abs(moved) < 1e9).all(axis=0)
            x, now.cost = np.where(sound, moved, x), now.cost + np.where(sound, cost, np.inf)
            now.margin = np.minimum(now.margin, np.where(sound, margin, -np.inf))
            now.overruled += (1e-6 * (plant.high - plant.low) < np.abs(command - wanted).T).any(
                axis=1
            )
            now.flagged += np.asarray(flagged, int)
            if k >= plant.length - tail:
                now.offset += np.reshape(plant.errors(x, s), (-1, n)) / tail
        now.cost = now.cost + plant.final_cost(x)
    return stretches


def _start(plant, cases):
    return plant.start(cases.signals[0], cases.unknowns)
