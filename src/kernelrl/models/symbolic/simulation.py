"""Run a controller on a system, with its noise, and score it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from kernelrl.archive import PathLike
from kernelrl.checks import Array, Floats, as_count
from kernelrl.models.symbolic.closed_loop import Decide, decider, settling_time
from kernelrl.models.symbolic.native import compile_terms
from kernelrl.models.symbolic.plant import Plant
from kernelrl.models.symbolic.responses import Response, responses
from kernelrl.models.symbolic.rig import Rig
from kernelrl.models.symbolic.scenario import Scenario, scenario
from kernelrl.models.symbolic.soundness import undefined_at
from kernelrl.models.symbolic.system import System, as_system

__all__ = ["Simulation", "divergences", "mean_rates", "run_scenario", "simulate"]

_PARTS = 8  # of a run, over which its cost rate is averaged


@dataclass(frozen=True)
class Simulation:
    """n runs of T samples.

    Attributes:
        times: (T + 1,).
        states: (n, T + 1, d), periodic ones within their ranges. A run stands still at the goal.
        controls: (n, T, m), as they acted on the plant, so within the limits and after any delay.
        costs: each run's discounted cost, with any final cost; infinite if it diverged.
        violations: how far each run went beyond any constraint, at any integration step, or 0.
        reached: whether each run came to the goal.
        signals, unknowns: (n, T, s) and (n, T, k).
        readings: (n, T, p), what the sensors said, or else the states.
        alarms: for each status but "ok", in how many samples of each run the controller gave it.
    """

    system: System = field(repr=False)
    times: Floats
    states: Floats
    controls: Floats
    costs: Floats
    violations: Floats
    reached: Array
    signals: Floats
    unknowns: Floats
    readings: Floats
    alarms: dict[str, Array]

    @property
    def infeasible(self) -> Array:
        """For how many samples of each run the controller reported "infeasible"."""
        return self.alarms.get("infeasible", np.zeros(len(self.costs), int))

    @cached_property
    def responses(self) -> dict[str, Response]:
        """The offset, overshoot and settling time of each output that the cost tracks, by name."""
        return responses(self.system.equations, self.points())

    def points(self, runs: Any = slice(None)) -> Floats:
        """Return the system's `variables` at the start of each sample, (n, T, variables)."""
        controls = self.controls[runs]
        before = np.concatenate([controls[:, :1], controls[:, :-1]], axis=1)
        times = np.broadcast_to(self.times[:-1, None], (*controls.shape[:2], 1))
        given = self.signals[runs], self.unknowns[runs]
        return np.concatenate([self.states[runs, :-1], controls, *given, before, times], axis=2)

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
        traces: dict[str, Any] = {
            name: np.concatenate([getattr(self, name), getattr(sequel, name)], axis=1)
            for name in ("controls", "signals", "unknowns", "readings")
        }
        both = self.alarms.keys() & sequel.alarms.keys()
        summed = {status: self.alarms[status] + sequel.alarms[status] for status in both}
        return replace(
            sequel,
            times=np.r_[self.times, self.times[-1] + sequel.times[1:]],
            states=np.concatenate([self.states, sequel.states[:, 1:]], axis=1),
            costs=self.costs + weight * sequel.costs,
            violations=np.maximum(self.violations, sequel.violations),
            alarms=self.alarms | sequel.alarms | summed,
            **traces,
        )

    def __repr__(self) -> str:
        figures = f"cost={self.cost:.6g}, violation={self.violation:.3g}"
        return f"Simulation(runs={len(self.costs)}, {figures})"


def simulate(
    system: System | PathLike,
    controller: Any,
    starts: ArrayLike | None = None,
    duration: float | None = None,
    *,
    signals: Any = None,
    unknowns: Any = None,
    held: ArrayLike | None = None,
    seed: int = 0,
    noise: bool = True,
    batched: bool = False,
    steps: int | None = None,
    progress: Callable[[float], None] | None = None,
) -> Simulation:
    """Run a controller from each start, through the system's sensors and actuators.

    Args:
        controller: an agent, or a function from a reading to a control or to a filter's `Step`. A
            reading is a vector in the order of `system.reading_names`.
        starts: one state (d,) or many (n, d). By default, at rest at the best equilibrium.
        duration: by default the horizon; 10 for a plain system; or else until the signals' record
            ends or their last step has had time to settle.
        signals: by name, a number, {time: value}, a function of time, or a value for each sample;
            or a table or a CSV file with those columns. Any that are left out stay at mid-range.
            By default, all make steps across their ranges.
        unknowns: their true values, in the same forms; but a flat array has a value for each run.
            By default, at mid-range.
        held: the control before the start, which fills any delay. By default that of the rest, or
            if `starts` are given the first command.
        noise: False leaves out the noise of the states and of the sensors.
        batched: the function takes all runs' readings (n, r) at once, which is much faster.
        steps: Runge-Kutta steps in each sample; by default 2, or more if the system needs them.
        progress: called with the fraction done.
    """
    system = as_system(system)
    given = scenario(system, starts, duration, signals, unknowns, held, settling_time(controller))
    plant = Plant(system, None if steps is None else as_count(steps, "steps"), friction=True)
    rng = np.random.default_rng(as_count(seed, "seed", 0)) if noise else None
    return _run(Rig(plant, given, rng), decider(system, controller, batched), progress)


def run_scenario(
    system: System,
    controller: Any,
    given: Scenario,
    seed: int,
    progress: Callable[[float], None] | None = None,
) -> Simulation:
    """Do what `simulate` does, under conditions that have been checked."""
    rig = Rig(Plant(system, friction=True), given, np.random.default_rng([seed, 1]))
    return _run(rig, decider(system, controller, batched=False), progress)


def _run(rig: Rig, decide: Decide, progress: Callable[[float], None] | None) -> Simulation:
    alarms: dict[str, Array] = {}
    for done in rig.times[1:] / rig.times[-1]:
        commands, statuses = decide(rig.read(), rig.applied)
        for status in set(statuses[statuses != "ok"].tolist()):
            alarms[status] = alarms.get(status, 0) + np.where(rig.reached, 0, statuses == status)
        rig.apply(commands)
        if progress:
            progress(done)
    depths = np.nan_to_num(-rig.lowest, nan=np.inf, posinf=np.inf)
    return Simulation(
        system=rig.system,
        times=rig.times,
        states=rig.states,
        controls=rig.controls,
        costs=rig.costs,
        violations=depths.max(axis=1, initial=0.0),
        reached=rig.reached,
        signals=rig.scenario.signals,
        unknowns=rig.scenario.unknowns,
        readings=rig.readings,
        alarms=alarms,
    )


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
    n, samples, _ = runs.controls.shape
    chosen = np.array_split(np.arange(samples).repeat(1 + _PARTS // samples), _PARTS)[part]
    e, points = system.equations, runs.points()[:, chosen]
    rates = compile_terms(e.variables, [e.cost])(points.reshape(n * len(chosen), -1))
    return np.where(runs.reached | np.isinf(runs.costs), 0.0, rates.reshape(n, -1).mean(axis=1))
