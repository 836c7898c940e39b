"""Run a controller on a system, with its noise, and score it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from kernelrl.archive import PathLike
from kernelrl.checks import Array, Floats, as_count, as_floats, as_queries
from kernelrl.errors import InputError
from kernelrl.models.symbolic.plant import Plant
from kernelrl.models.symbolic.soundness import undefined_at
from kernelrl.models.symbolic.system import System, as_system

__all__ = ["Simulation", "divergences", "mean_rates", "simulate"]

MAX_NUMBERS = 2**27  # in the recorded states and controls
_PARTS = 8  # of a run, over which its cost rate is averaged
_DIVERGED = 1e9  # ranges away


@dataclass(frozen=True)
class Simulation:
    """n runs of T samples.

    Attributes:
        times: (T + 1,).
        states: (n, T + 1, d), periodic ones within their ranges. A run stands still at the goal.
        controls: (n, T, m), as applied, so within the limits.
        costs: each run's discounted cost; infinite if it diverged.
        violations: how far each run went beyond any constraint, at any integration step, or 0.
        infeasible: for how many samples of each run the controller reported "infeasible".
        reached: whether each run came to the goal.
    """

    times: Floats
    states: Floats
    controls: Floats
    costs: Floats
    violations: Floats
    infeasible: Array
    reached: Array

    @property
    def cost(self) -> float:
        """The mean discounted cost."""
        return float(self.costs.mean())

    @property
    def violation(self) -> float:
        """The worst violation of any run."""
        return float(self.violations.max())

    def followed_by(self, sequel: "Simulation", discount_rate: float) -> "Simulation":
        """Return these runs, continued by those that start where they end."""
        weight = max(math.exp(-discount_rate * self.times[-1]), 1e-300)
        return Simulation(
            np.r_[self.times, self.times[-1] + sequel.times[1:]],
            np.concatenate([self.states, sequel.states[:, 1:]], axis=1),
            np.concatenate([self.controls, sequel.controls], axis=1),
            self.costs + weight * sequel.costs,
            np.maximum(self.violations, sequel.violations),
            self.infeasible + sequel.infeasible,
            sequel.reached,
        )

    def __repr__(self) -> str:
        figures = f"cost={self.cost:.6g}, violation={self.violation:.3g}"
        return f"Simulation(runs={len(self.costs)}, {figures})"


def simulate(
    system: System | PathLike,
    controller: Any,
    starts: ArrayLike,
    duration: float = 10.0,
    *,
    seed: int = 0,
    noise: bool = True,
    batched: bool = False,
    steps: int | None = None,
) -> Simulation:
    """Run a controller from each start, holding each control for the system's sample time.

    Args:
        controller: a `Controller`, or a function from a state to a control or to a filter's `Step`.
        starts: one state (d,) or many (n, d).
        noise: False leaves the system's noise out.
        batched: the function takes all runs' states (n, d) at once, which is much faster.
        steps: Runge-Kutta steps in each sample; by default 2, or more if the system needs them.
    """
    system = as_system(system)
    x = system.wrap(as_queries(starts, len(system.low), "starts")[0])
    (n, d), m, length = x.shape, len(system.control_low), _samples(system, duration, len(x))
    decide = _decider(system, controller, batched)
    plant = Plant(system, None if steps is None else as_count(steps, "steps"))
    rng = np.random.default_rng(as_count(seed, "seed", 0)) if noise and system.noisy else None
    states, controls = np.empty((n, length + 1, d)), np.empty((n, length, m))
    costs, infeasible, lowest = np.zeros(n), np.zeros(n, int), system.barriers(x)
    times = system.sample_time * np.arange(length + 1, dtype=np.float64)
    far = np.abs(x).max(axis=0) + _DIVERGED * system.span
    for k, weight in enumerate(np.exp(-system.discount_rate * times[:-1])):
        states[:, k] = x
        wanted, failed = decide(x.copy())
        controls[:, k] = wanted.clip(system.control_low, system.control_high)
        infeasible += failed & ~system.at_goal(x) if system.has_goal else failed
        moved, paid, dips = plant(x, controls[:, k], rng)
        sound = (np.abs(moved) < far).all(axis=1) & np.isfinite(paid)
        costs[sound] += weight * paid[sound]
        costs[~sound] = np.inf
        x, lowest = system.wrap(np.where(sound[:, None], moved, x)), np.minimum(lowest, dips)
    states[:, length] = x
    violations = np.nan_to_num(-lowest, nan=np.inf, posinf=np.inf).max(axis=1, initial=0.0)
    return Simulation(times, states, controls, costs, violations, infeasible, system.at_goal(x))


def divergences(system: System, runs: Simulation) -> list[str]:
    """Return a sentence on the runs whose cost is infinite, with its cause if known; or none."""
    lost = np.isinf(runs.costs)
    if not lost.any():
        return []
    cause = undefined_at(system, runs.states[lost, -1])
    cause = f": {cause}" if cause else f", as from {system.describe(runs.states[lost][0, 0])}"
    return [f"{lost.sum()} of {len(lost)} runs diverged{cause}."]


def mean_rates(system: System, runs: Simulation, part: int = -1) -> Floats:
    """Return each run's mean cost rate in one of its eighths, or 0 if it has ended."""
    n, samples, m = runs.controls.shape
    chosen = np.array_split(np.arange(samples).repeat(1 + _PARTS // samples), _PARTS)[part]
    states, controls = runs.states[:, chosen], runs.controls[:, chosen]
    rates = system.cost(states.reshape(n * len(chosen), -1), controls.reshape(-1, m))
    return np.where(runs.reached | np.isinf(runs.costs), 0.0, rates.reshape(n, -1).mean(axis=1))


def _samples(system: System, duration: float, runs: int) -> int:
    seconds = as_floats(duration, "duration")
    if seconds.ndim or seconds <= 0 or not runs:
        raise InputError(f"A simulation needs a start and a duration above 0, not {duration!r}.")
    samples = float(seconds) / system.sample_time
    if runs * samples * len(system.equations.ranges) > MAX_NUMBERS:
        raise InputError(
            f"{runs} runs of {samples:.3g} samples would record more than {MAX_NUMBERS:,} numbers. "
            "Use fewer starts at a time, or a shorter duration."
        )
    return max(math.ceil(samples - 1e-6), 1)


def _decider(
    system: System, controller: Any, batched: bool
) -> Callable[[Floats], tuple[Floats, Any]]:
    """Return a function from states to their controls, and to which of them are infeasible."""
    own = getattr(controller, "system", None)
    if isinstance(own, System) and hasattr(controller, "step"):
        if (own.state_names, own.control_names) != (system.state_names, system.control_names):
            raise InputError(f"The controller is for {own!r}, but the system is {system!r}.")
        loop = controller.start() if hasattr(controller, "start") else controller
        controller, batched = loop.step, True
    if not callable(controller):
        raise InputError(f"controller must be a Controller or a function, not {controller!r}.")
    m = len(system.control_low)

    def decide(states: Floats) -> tuple[Floats, Any]:
        answers = [controller(states)] if batched else [controller(state) for state in states]
        controls = as_floats([getattr(a, "control", a) for a in answers], "the controller's answer")
        if controls.size != len(states) * m:
            raise InputError(f"The controller must give {m} control(s) for each state.")
        statuses = np.ravel([getattr(answer, "status", "ok") for answer in answers])
        return controls.reshape(-1, m), statuses != "ok"

    return decide
