"""Closed-loop runs of candidate controllers, on the system's own equations."""

import math
from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace
from typing import Any, Self

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.laws.step import Step
from kernelrl.models.symbolic.plant import Plant
from kernelrl.models.symbolic.rig import Rig
from kernelrl.models.symbolic.scenario import Scenario, settling_guess
from kernelrl.models.symbolic.schedules import Steps
from kernelrl.models.symbolic.system import System
from kernelrl.models.symbolic.terms import Term, apply, as_term, substitute
from kernelrl.models.symbolic.trials import trials
from kernelrl.solvers.predictive.draft import Draft
from kernelrl.solvers.predictive.integrators import integration_step
from kernelrl.solvers.predictive.law import PredictiveLaw
from kernelrl.solvers.predictive.smoothing import sampled, smooth_rates
from kernelrl.solvers.predictive.step import STATUSES

__all__ = ["Bench", "Runs", "coarsened"]

_RESPONSES, _MOST_RESPONSES, _LEAST_SAMPLES, _MOST_SAMPLES = 4, 6, 60, 800  # to settle in
_MOST_EXPLICIT_STEPS, _IMPLICIT_STEPS = 16, 4  # of the simulated plant in a sample


@dataclass(frozen=True, eq=False)
class Runs:
    """How some runs went. `rig` has their traces, and `statuses` (n, T) the controller's."""

    rig: Rig
    statuses: Array
    early: Array  # which runs broke a limit while the observer was still starting

    @property
    def costs(self) -> Floats:
        return self.rig.costs

    @property
    def depths(self) -> Floats:
        """How far each run went beyond each barrier, or 0."""
        return np.nan_to_num(-self.rig.lowest, nan=np.inf, posinf=np.inf).clip(0)


@dataclass(frozen=True, eq=False)
class Bench:
    """A simulated plant and the conditions of some runs. `settling` is the samples of a response.

    If the system has signals, every other run starts at rest and follows steps in them. The rest
    start from random states.
    """

    plant: Plant
    scenario: Scenario
    settling: int
    seed: int

    @classmethod
    def of(cls, draft: Draft, count: int, rng: np.random.Generator) -> Self:
        """Return this many runs, an even number, with the unknowns all over their ranges."""
        system, seed = draft.law.system, int(rng.integers(2**31))
        e, dt, settling = system.equations, system.sample_time, _settling(draft)
        duration = min(settling * dt * (2.5 if e.signals else 1.5), e.horizon)
        duration = e.horizon if e.horizon < 4 * _MOST_SAMPLES * dt else duration
        held = {
            name: Steps(np.zeros(1), rng.uniform(ends[0], ends[1], (count // 2, 1)))
            for name, ends in zip(system.signal_names, e.signal_ranges, strict=True)
        }
        draw = partial(trials, system, _as_agent(draft.law), duration=duration)
        if held:
            given = _interleaved(draw(count // 2, seed), draw(count // 2, seed + 1, signals=held))
        else:
            given = draw(count, seed)
        return cls(_plant(draft), _with_hard_starts(draft, given, rng), settling, seed)

    def part(self, runs: slice) -> Self:
        """Return the bench with only some of its runs."""
        arrays: Any = [
            None if array is None else array[runs] for array in vars(self.scenario).values()
        ]
        return replace(self, scenario=Scenario(*arrays))

    @property
    def size(self) -> int:
        """The samples of all runs together."""
        return math.prod(self.scenario.signals.shape[:2])

    @np.errstate(all="ignore")
    def run(self, law: PredictiveLaw) -> Runs:
        """Run a controller. Every one meets the same noise."""
        rig = Rig(self.plant, self.scenario, np.random.default_rng(self.seed))
        count, samples = self.scenario.signals.shape[:2]
        memories, statuses = law.memories(count), np.zeros((count, samples), np.int64)
        for k in range(samples):
            answers = law.step(memories, rig.read(), rig.applied)
            statuses[:, k] = answers.statuses * ~rig.reached
            if k <= self.settling // 8:
                early = rig.lowest.min(axis=1, initial=0.0) < 0
            rig.apply(np.nan_to_num(answers.controls))
        return Runs(rig, statuses, early)


def coarsened(system: System, factor: int) -> System:
    """Return the system with a sample this many times as long, which is quicker to simulate."""
    e, dt = system.equations, system.sample_time * factor
    actuators = [
        replace(a, delay=math.ceil(a.delay / factor), dwell=math.ceil(a.dwell / factor))
        for a in e.actuators
    ]
    # A change over the long sample is that many of the short one's.
    previous = {p: u + (p - u) / factor for p, u in zip(e.previous, e.u, strict=True)}
    horizon = dt * max(round(e.horizon / dt), 1) if e.horizon < math.inf else math.inf
    longer = replace(e, sample_time=dt, actuators=actuators, horizon=horizon)
    return System.of(longer.substituted(previous))


def _interleaved(even: Scenario, odd: Scenario) -> Scenario:
    def mixed(a: Any, b: Any) -> Any:
        return (
            None
            if a is None or b is None
            else np.stack([a, b], 1).reshape(2 * len(a), *a.shape[1:])
        )

    return Scenario(*map(mixed, vars(even).values(), vars(odd).values()))


def _with_hard_starts(draft: Draft, given: Scenario, rng: np.random.Generator) -> Scenario:
    """Let every fourth run start at rest with its angles about half a turn from the target."""
    system = draft.law.system
    if not (system.periods.any() and draft.at.rests) or system.has_goal:
        return given
    points = np.tile(draft.at.point, (len(given.starts), 1))
    turned = points[:, : len(system.low)]
    turned += system.periods * rng.uniform(0.4, 0.6, turned.shape)
    allowed = (sampled(system.equations, system.equations.barriers, points) > 0).all(axis=1)
    chosen = allowed & (np.arange(len(points)) % 4 == 1)
    return replace(given, starts=np.where(chosen[:, None], system.wrap(turned), given.starts))


def _settling(draft: Draft) -> int:
    system = draft.law.system
    guess = settling_guess(system) / system.sample_time
    if draft.at.rests and not (system.periods.any() or system.has_goal):
        guess = min(guess, _MOST_RESPONSES * draft.pace)
    late = max(a.delay + 2 * a.dwell for a in system.equations.actuators)
    return math.ceil(
        min(max(guess, _RESPONSES * draft.pace, _LEAST_SAMPLES) + 3 * late, _MOST_SAMPLES)
    )


def _plant(draft: Draft) -> Plant:
    """Return the simulator of `simulate`, unless stiffness would make that slow."""
    system, e = draft.law.system, draft.law.system.equations
    if not draft.gridder.stiff or 1 / draft.gridder.explicit_step <= _MOST_EXPLICIT_STEPS / 2:
        steps = 2 * math.ceil(1 / draft.gridder.explicit_step)
        return Plant(system, min(max(steps, 4), 4 * _MOST_EXPLICIT_STEPS), friction=True)

    def implicit(h: float) -> tuple[list[Term], Term]:
        rates = substitute([*smooth_rates(e, as_term(h)), e.cost], {e.time: e.time + h / 2})
        moved, [paid] = integration_step(e.x, rates, as_term(h), stiff=True)
        return moved, paid * apply("exp", -e.discount_rate * h / 2)

    return Plant(system, 2 * _IMPLICIT_STEPS, method=implicit)


def _as_agent(law: PredictiveLaw) -> Any:
    """Return what `trials` needs of an agent, to leave out the starts that it refuses."""

    def step(readings: Floats, _: Floats | None) -> Step:
        answers = law.step(law.memories(len(readings)), readings)
        return Step(answers.controls, np.array(STATUSES)[answers.statuses], answers.margins)

    system, loop = law.system, SimpleNamespace(step=step)
    names = {"names": system.reading_names, "action_names": system.control_names}
    return SimpleNamespace(start=lambda: loop, **names)
