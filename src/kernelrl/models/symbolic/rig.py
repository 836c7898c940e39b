"""A test rig: n simulated plants with their sensors and actuators, and the record of their runs."""

from collections.abc import Callable, Sequence

import numpy as np

from kernelrl.checks import Floats
from kernelrl.models.symbolic.actuation import Actuators
from kernelrl.models.symbolic.native import compile_terms
from kernelrl.models.symbolic.plant import Plant
from kernelrl.models.symbolic.scenario import Scenario
from kernelrl.models.symbolic.terms import Term

__all__ = ["Rig"]

_DIVERGED = 1e9  # ranges away
_ROUNDING = 1e-9  # of a control's range, by which an actuator may differ from its command


class Rig:
    """Call `read` and then `apply` in each sample. Without `rng` there is no noise.

    Attributes:
        applied: the last commands as the actuators accepted them; None if that is as they came.
        reached: which runs have come to the goal, where they stand still.
        lowest: each barrier's least value so far, (n, barriers).
    """

    def __init__(self, plant: Plant, scenario: Scenario, rng: np.random.Generator | None) -> None:
        self.plant, self.scenario, self.rng, self.system = plant, scenario, rng, plant.system
        e, (n, length, _) = self.system.equations, scenario.signals.shape
        self.times = e.sample_time * np.arange(length + 1, dtype=np.float64)
        self.states = np.empty((n, length + 1, len(e.x)))
        self.controls = np.empty((n, length, len(e.u)))
        self.readings = np.empty((n, length, len(e.sensors))) if e.sensors else self.states[:, :-1]
        self.costs, self.reached = np.zeros(n), np.zeros(n, bool)
        self._actuators = Actuators(self.system, scenario.held)
        self.applied = self._actuators.last
        self._weights = np.maximum(np.exp(-e.discount_rate * self.times), 1e-300)
        self._far = np.abs(scenario.starts).max(axis=0) + _DIVERGED * self.system.span
        self._noise = np.array([sensor.noise for sensor in e.sensors])
        self._point = np.zeros((n, len(e.variables)))  # their values now; the rest are views
        ends = np.cumsum([len(e.x), len(e.u), len(e.signals), len(e.unknowns), len(e.previous)])
        views = np.hsplit(self._point, ends)
        self._x, _, self._signals, self._unknowns, self._previous, self._time = views
        self._sensors = self._gauge([sensor.reading for sensor in e.sensors])
        self._goal, self._final_cost = self._gauge(e.goal), self._gauge([e.final_cost])
        self._x[:], self._sample = scenario.starts, 0
        self._begin_sample()
        self.lowest = self._gauge(e.barriers)()

    def read(self) -> Floats:
        """Return what a controller is given now, (n, readings)."""
        if len(self._noise):
            noise = 0.0 if self.rng is None else self.rng.standard_normal(self.readings.shape[::2])
            self.readings[:, self._sample] = self._sensors() + self._noise * noise
        return np.concatenate([self.readings[:, self._sample], self._signals], axis=1)

    def apply(self, commands: Floats) -> None:
        """Run one sample under these commands, (n, m)."""
        system, k, actuators = self.system, self._sample, self._actuators
        accepted = actuators.command(commands)
        overruled = (np.abs(accepted - commands) > _ROUNDING * system.control_span).any()
        self.applied = accepted if overruled else None
        self.controls[:, k], self._previous[:] = actuators.acting(), actuators.acting(earlier=1)
        others = self._point[:, len(system.equations.ranges) :]
        rng = self.rng if system.noisy else None
        moved, paid, dips = self.plant(self._x, self.controls[:, k], rng, others=others)
        sound = (np.abs(moved) < self._far).all(axis=1) & np.isfinite(paid)
        if not sound.all():
            moved[~sound], paid[~sound] = self._x[~sound], np.inf
        if system.has_goal:
            done = self.reached
            moved[done], paid[done], dips[done] = self._x[done], 0.0, np.inf
        self.costs += self._weights[k] * paid
        self._x[:], self.lowest = system.wrap(moved), np.minimum(self.lowest, dips)
        self._sample += 1
        self._begin_sample()

    def _begin_sample(self) -> None:
        """Take up the new signals and unknowns, and end the runs that are over."""
        system, k = self.system, self._sample
        self.states[:, k], self._time[:] = self._x, self.times[k]
        if k < self.controls.shape[1]:
            self._signals[:] = self.scenario.signals[:, k]
            self._unknowns[:] = self.scenario.unknowns[:, k]
        timed_out = self.times[k] > system.horizon - system.sample_time / 2
        if system.has_goal or timed_out:
            arrived = (self._goal() >= 0).any(axis=1)
            if (due := (arrived | timed_out) & ~self.reached).any():
                owed = self._final_cost()[due, 0]
                self.costs[due] += self._weights[k] * np.where(np.isfinite(owed), owed, np.inf)
            self.reached |= arrived

    def _gauge(self, terms: Sequence[Term]) -> Callable[[], Floats]:
        """Return a function that gives the terms' present values."""
        if all(term.equals(0) for term in terms):
            return lambda: np.zeros((len(self._point), len(terms)))
        evaluate = compile_terms(self.system.equations.variables, terms)
        return lambda: evaluate(self._point)
