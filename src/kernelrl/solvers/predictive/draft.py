"""A predictive controller from the equations alone, before any closed-loop run."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from kernelrl.models.symbolic.calculus import along
from kernelrl.models.symbolic.system import System
from kernelrl.solvers.predictive.estimation import check_sensors, estimator
from kernelrl.solvers.predictive.grid import Gridder
from kernelrl.solvers.predictive.kernel_value import MOST_DIMENSIONS, with_kernel_value
from kernelrl.solvers.predictive.law import PredictiveLaw
from kernelrl.solvers.predictive.linear import Operating, operating_point, regulator
from kernelrl.solvers.predictive.settings import MOST_STAGES, Scales, Settings, Terminal
from kernelrl.solvers.predictive.smoothing import sampled, spread

__all__ = ["Choice", "Draft"]

_CLEARANCE = 3e-4  # of a barrier's size, for the errors of integration and of linearisation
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
    iterations: int = 3
    rounds: int = 4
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
        choice = Choice(length)
        look_ahead = gridder.look_ahead(length, choice.stages)
        sizes = spread(e, e.barriers)
        clearances = _CLEARANCE + _bulges(system, e.sample_time / look_ahead.steps[0]) / sizes
        scales = Scales(cost, sizes, clearances, _SUSPICIONS[int(gridder.longest_stage < pace)])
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
        settings = self.varied(choice.length, choice.stages, choice.even, **work)
        return replace(settings, terminal=self._kernel_terminal) if choice.kernel else settings

    @cached_property
    def _kernel_terminal(self) -> Terminal:
        return with_kernel_value(self.law.system, self.law.settings)

    def varied(self, length: float, stages: int, even: bool = False, **changes: Any) -> Settings:
        """Return the settings with another look-ahead."""
        look_ahead = replace(self.gridder.look_ahead(length, stages, even), **changes)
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


def _bulges(system: System, step: float) -> np.ndarray:
    """Return how far each barrier can dip between two checks: its curvature times step²/8."""
    e = system.equations
    if e.discrete:
        return np.zeros(len(e.barriers))
    curvatures = along(along(e.barriers, e.x, e.rates), e.x, e.rates)
    dips = np.quantile(np.abs(sampled(e, curvatures)), 0.5, axis=0) * step**2 / 8
    return np.minimum(dips, 0.01 * spread(e, e.barriers))
