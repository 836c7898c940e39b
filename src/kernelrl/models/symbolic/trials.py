"""Random scenarios that try a controller over all that its system's file declares."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from kernelrl.checks import Floats
from kernelrl.models.symbolic.closed_loop import decider, settling_time
from kernelrl.models.symbolic.native import compile_terms
from kernelrl.models.symbolic.scenario import (
    Scenario,
    as_runs,
    operating_points,
    scenario,
    settling_guess,
    step_test,
)
from kernelrl.models.symbolic.schedules import Steps, read_profiles
from kernelrl.models.symbolic.system import System

__all__ = ["FIXED_RUNS", "trials"]

#: The first runs share the standard steps, with the unknowns in the middle, all low and all high.
FIXED_RUNS = 3
_CANDIDATES, _MOST_CANDIDATES = 16, 4096  # for each random start
_LEAST_STEP = 0.2  # of a signal's range
_HIDDEN_REACH = 0.25  # of the way from rest to a random state, if the sensors do not show it


def trials(
    system: System,
    controller: Any,
    count: int,
    seed: int,
    starts: ArrayLike | None = None,
    duration: float | None = None,
    signals: Any = None,
    unknowns: Any = None,
) -> Scenario:
    """Return `count` runs, or one for each start, in which all that is not given is drawn.

    A third of the values that are drawn lie at an end of their range. With signals that move, a run
    starts at rest; otherwise from a random allowed state that the controller does not refuse.
    """
    e, rng = system.equations, np.random.default_rng(seed)
    settling = settling_time(controller) or settling_guess(system)
    moving = read_profiles(signals, system.signal_names, "signals", e.sample_time)
    hidden = read_profiles(unknowns, system.unknown_names, "unknowns", e.sample_time)
    rows = [len(p.values) for p in [*moving.values(), *hidden.values()] if isinstance(p, Steps)]
    if starts is not None:
        count = len(starts := as_runs(starts, system.state_names, "starts"))
    count = next((given for given in rows if given > 1), count)
    for name, ends in zip(system.unknown_names, e.unknown_ranges, strict=True):
        values = _drawn(ends, (count, 1), rng)
        values[:FIXED_RUNS, 0] = [ends.mean(), *ends][:count]
        hidden.setdefault(name, Steps(np.zeros(1), values))
    if signals is None and e.signals:
        moving |= _random_steps(system, settling, duration, count, rng)
    placeholder = system.sample(count) if starts is None else starts
    given = scenario(system, placeholder, duration, moving, hidden, None, settling)
    return _with_starts(system, controller, given, rng) if starts is None else given


def _drawn(ends: Floats, shape: tuple[int, int], rng: np.random.Generator) -> Floats:
    return ends[0] + (ends[1] - ends[0]) * rng.uniform(-0.25, 1.25, shape).clip(0, 1)


def _random_steps(
    system: System, settling: float, duration: float | None, count: int, rng: np.random.Generator
) -> dict[str, Steps]:
    """Return the standard steps, with random levels after the first in all but the fixed runs."""
    profiles = step_test(system, settling, duration)
    for (name, steps), ends in zip(profiles.items(), system.equations.signal_ranges, strict=True):
        levels = steps.values[0]
        values = np.tile(levels, (count, 1))
        for k in np.flatnonzero(np.diff(levels)) + 1:
            drawn, before = _drawn(ends, (count, 1), rng), values[:, [k - 1]]
            farthest = np.where(before < ends.mean(), ends[1], ends[0])
            slight = np.abs(drawn - before) < _LEAST_STEP * np.ptp(ends)
            values[:, k:] = np.where(slight, farthest, drawn)
        values[:FIXED_RUNS] = steps.values
        profiles[name] = replace(steps, values=values)
    return profiles


def _with_starts(
    system: System, controller: Any, given: Scenario, rng: np.random.Generator
) -> Scenario:
    first = np.hstack([given.signals[:, 0], given.unknowns[:, 0]])
    if system.horizon < math.inf or system.has_goal:
        return replace(given, starts=_random_starts(system, controller, first, None, rng))
    states, held, found = operating_points(system, first)
    moving = np.diff(given.signals, axis=1).any() or np.diff(given.unknowns, axis=1).any()
    if not (moving and found.all()):
        rests = states if found.all() else None
        drawn = _random_starts(system, controller, first, rests, rng)
        states = np.where(found[:, None] & moving, states, drawn)
    return replace(given, starts=states, held=held if found.any() else None)


def _random_starts(
    system: System, controller: Any, first: Floats, rests: Floats | None, rng: np.random.Generator
) -> Floats:
    """Return the fittest of some candidates for each run. `first` has its signals and unknowns."""
    e, count, d = system.equations, len(first), len(system.low)
    tries = max(min(_CANDIDATES, _MOST_CANDIDATES // count), 4)
    points = np.zeros((count * tries, len(e.variables)))
    points[:, len(e.ranges) :][:, : first.shape[1]] = first.repeat(tries, axis=0)
    limits = compile_terms(e.variables, [*e.barriers, *(-margin for margin in e.goal), 1.0])
    unfit: Any = np.ones(len(points), bool)
    for _ in range(_MOST_CANDIDATES // _CANDIDATES):
        drawn = system.sample(len(points), rng)
        if rests is not None and 0 < len(e.sensors) < d:
            near = rests.repeat(tries, axis=0)
            drawn = system.wrap(near + _HIDDEN_REACH * system.difference(drawn, near))
        points[unfit, :d] = drawn[unfit]
        if not (unfit := ~(limits(points) > 0).all(axis=1)).any():
            break
    refused = np.zeros(len(points), bool)
    if hasattr(controller, "start"):
        shown = [sensor.reading for sensor in e.sensors] or e.x
        readings = compile_terms(e.variables, [*shown, *e.signals])(points)
        refused |= decider(system, controller, True)(readings, None)[1] != "ok"
    best = (2 * unfit + refused).reshape(count, tries).argmin(axis=1)
    return points[best + tries * np.arange(count), :d]
