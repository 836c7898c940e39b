"""A predictive controller from the equations alone, before any closed-loop run."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from kernelrl.checks import Floats
from kernelrl.models.symbolic.calculus import along, depends
from kernelrl.models.symbolic.system import System
from kernelrl.solvers.predictive.estimation import check_sensors, estimator
from kernelrl.solvers.predictive.grid import ITERATIONS, ROUNDS, Gridder
from kernelrl.solvers.predictive.kernel_value import MOST_DIMENSIONS, with_kernel_value
from kernelrl.solvers.predictive.law import PredictiveLaw
from kernelrl.solvers.predictive.linear import Operating, operating_point, regulator
from kernelrl.solvers.predictive.settings import MOST_STAGES, Scales, Settings, Terminal
from kernelrl.solvers.predictive.smoothing import sampled, spread

__all__ = ["Choice", "Draft"]

_CLEARANCE = 3e-4  # of a barrier's size, for the errors of integration and of linearisation
_BULGE, _MOST_CHECKS = 1e-3, 6  # of a barrier between checks; and checks in a sample, to achieve it
_LURE = 10.0  # cost rates, a whole range away from the goal
_SUSPICIONS = 1.5, 20.0  # for a stable plant, and for one that can run away
_RESPONSES = 2.0  # the length of the first look-ahead, in response times


@dataclass(frozen=True)
class Choice:
    """A look-ahead of `length` samples; see `Tables` and `Gridder.look_ahead` for the rest.

    With `kernel` it ends in the kernel value function.
    """

    length: float
    stages: int = 12
    even: bool = False
    bold: bool = False
    iterations: int = ITERATIONS
    rounds: int = ROUNDS
    exact: bool = False
    explores: bool = False
    kernel: bool = False


@dataclass(frozen=True, eq=False)
class Draft:
    """A first controller, and the means to vary it. `pace` is the samples of a large move."""

    law: PredictiveLaw
    at: Operating
    gridder: Gridder
    pace: float
    choice: Choice

    @classmethod
    def of(cls, system: System, pace: float | None = None) -> "Draft":
        """Return the draft, or refuse sensors that cannot serve the limits."""
        check_sensors(system)
        e, at = system.equations, operating_point(system)
        cost = _cost_scale(system)
        terminal, found = regulator(system, at, cost)
        pace = pace or found
        samples = e.horizon / e.sample_time
        length = samples if samples < np.inf and not at.rests else min(_RESPONSES * pace, samples)
        gridder = Gridder.of(e, terminal.target, length, at.escape_time())
        sizes = _barrier_sizes(system)
        bulges = _bulges(system) / sizes
        checks = math.sqrt(bulges.max(initial=0.0) / _BULGE)  # in a sample
        gridder = replace(gridder, near=min(gridder.near, 1 / np.clip(checks, 1, _MOST_CHECKS)))
        choice = Choice(length)
        look_ahead = gridder.look_ahead(length, choice.stages)
        clearances = _CLEARANCE + np.minimum(bulges / look_ahead.steps[0] ** 2, 2 * _BULGE)
        suspicion = _SUSPICIONS[int(gridder.longest_stage < pace)]
        scales = Scales(cost, sizes, clearances, suspicion, _lure(system, at, terminal, cost))
        settings = Settings(scales, estimator(system, at, pace), terminal, look_ahead)
        return cls(PredictiveLaw(system, settings), at, gridder, pace, choice)

    @property
    def is_tracking(self) -> bool:
        """Whether the cost is flat at the target, so that the dynamics' curvature is slight."""
        e, scale = self.at.equations, self.law.settings.scales.cost
        slopes = self.at.slopes([e.cost], [*e.x, *e.u]) * np.diff(e.ranges).T * e.sample_time
        endless = e.horizon == np.inf and not e.goal
        return self.at.rests and endless and bool(np.abs(slopes).max() < 0.05 * scale)

    @property
    def avoids_goal(self) -> bool:
        """Whether going on earns more than it costs, so that the goal is no aim."""
        e = self.at.equations
        running, final = sampled(e, [e.cost, e.final_cost]).mean(axis=0)
        return bool(running * self.pace * e.sample_time < final or running < 0)

    def allows(self, choice: Choice) -> bool:
        """Tell whether a choice makes sense for this system, and is of a bounded size."""
        e = self.at.equations
        small = len(e.x) + len(e.signals) <= MOST_DIMENSIONS
        smoothable = small and e.horizon == np.inf and not e.discrete
        return choice.stages <= MOST_STAGES // 2 + 8 and (smoothable or not choice.kernel)

    def settings(self, choice: Choice) -> Settings:
        """Return the settings of a choice."""
        work = {name: getattr(choice, name) for name in ("iterations", "exact", "explores")}
        work["rounds"] = choice.rounds * bool(self.law.settings.look_ahead.window)
        settings = self.varied(choice.length, choice.stages, choice.even, choice.bold, **work)
        return replace(settings, terminal=self._kernel_terminal) if choice.kernel else settings

    @cached_property
    def _kernel_terminal(self) -> Terminal:
        return with_kernel_value(self.law.system, self.law.settings)

    def varied(
        self, length: float, stages: int, even: bool = False, bold: bool = False, **changes: Any
    ) -> Settings:
        """Return the settings with another look-ahead."""
        look_ahead = replace(self.gridder.look_ahead(length, stages, even, bold), **changes)
        return replace(self.law.settings, look_ahead=look_ahead)

    def built(self, settings: Settings) -> PredictiveLaw:
        """Return the law for settings that differ from the draft's in no load and no scale."""
        return PredictiveLaw(self.law.system, settings, self.law)


def _cost_scale(system: System) -> float:
    """Return the size of one sample's cost, with the final cost shared among the samples."""
    e = system.equations
    values = sampled(e, [e.cost, e.final_cost])
    running, final = np.abs(values - np.median(values, axis=0)).mean(axis=0)
    running += abs(values[:, 0].mean()) * (running == 0)
    samples = e.horizon / e.sample_time if e.horizon < np.inf else 100
    return float(running * e.sample_time + final / samples) or 1.0


def _barrier_sizes(system: System) -> Floats:
    """Return how large each barrier gets while all hold; or else how far it varies."""
    e = system.equations
    values, sizes = sampled(e, e.barriers, e.draw(4096)), spread(e, e.barriers)
    allowed = values[(values > 0).all(axis=1)]
    return np.minimum(sizes, np.quantile(allowed, 0.95, axis=0)) if len(allowed) > 8 else sizes


def _lure(system: System, at: Operating, terminal: Terminal, cost: float) -> Floats:
    """Return the root of the regulator's cost-to-go, if only the goal's time tells states apart.

    Its integral is least along nearly the quickest path, and has a slope where that time has none.
    """
    e, n = system.equations, len(system.low)
    blind = e.goal and not any(depends([e.cost], e.x)) and sampled(e, [e.cost]).min() > 0
    if not (blind and at.rests) or system.periods.any() or any(depends(e.goal, e.signals)):
        return np.empty((0, n + 1))
    levels, axes = np.linalg.eigh(terminal.hessian[:n, :n] * np.outer(system.span, system.span))
    root = (axes * np.sqrt(levels.clip(0) / (levels.max() or 1.0))).T / system.span
    return _LURE * cost / e.sample_time * np.c_[root, -root @ terminal.target[:n]]


def _bulges(system: System) -> Floats:
    """Return how far each barrier can dip within a sample of length h: its curvature times h²/8."""
    e = system.equations
    if e.discrete:
        return np.zeros(len(e.barriers))
    curvatures = along(along(e.barriers, e.x, e.rates), e.x, e.rates)
    return np.median(np.abs(sampled(e, curvatures)), axis=0) * e.sample_time**2 / 8
