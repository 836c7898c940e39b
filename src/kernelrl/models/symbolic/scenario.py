"""The conditions of some runs: their starts, signals and unknowns, with defaults for each."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from kernelrl.checks import Array, Floats, as_floats, as_queries, by_name
from kernelrl.errors import InputError
from kernelrl.models.symbolic.equilibria import settle
from kernelrl.models.symbolic.friction import sticking_states
from kernelrl.models.symbolic.native import compile_terms
from kernelrl.models.symbolic.schedules import Profile, Steps, read_profiles, sampled
from kernelrl.models.symbolic.stepping import time_scale
from kernelrl.models.symbolic.system import System
from kernelrl.models.symbolic.terms import as_term, substitute
from kernelrl.models.symbolic.tracking import tracked

__all__ = ["Scenario", "as_runs", "operating_points", "scenario", "settling_guess", "step_test"]

MAX_NUMBERS = 2**27  # in all that the runs record
_PLAIN_DURATION = 10.0
_CROSSINGS, _LEAST_SAMPLES, _MOST_SAMPLES = 6, 50, 2000  # of the time given to a response
_LEAD_IN = 0.5  # the share of that time which passes before the first step
_CLEARANCE = 0.03  # of an operating point from a limit, as a share of the barrier's spread
_GUESSES = 4  # from which each operating point is sought


@dataclass(frozen=True)
class Scenario:
    """n runs of T samples. `held` is the control before the start, if that is known."""

    starts: Floats  # (n, d)
    held: Floats | None  # (n, m)
    signals: Floats  # (n, T, s)
    unknowns: Floats  # (n, T, k)


def scenario(
    system: System,
    starts: ArrayLike | None,
    duration: float | None,
    signals: Any,
    unknowns: Any,
    held: ArrayLike | None,
    settling: float | None,
) -> Scenario:
    """Check and complete the arguments of `simulate`. `settling` is how long a response takes."""
    e, dt = system.equations, system.sample_time
    moving = read_profiles(signals, system.signal_names, "signals", dt)
    hidden = read_profiles(unknowns, system.unknown_names, "unknowns", dt)
    if duration is not None:
        duration = min(_positive(duration), system.horizon)
    elif system.horizon < math.inf:
        duration = system.horizon
    elif system.plain:
        duration = _PLAIN_DURATION
    settling = settling or (settling_guess(system) if duration is None else duration)
    if signals is None:
        moving = dict(step_test(system, settling, duration))
    if duration is None:
        duration = _natural_end([*moving.values(), *hidden.values()], settling, dt)
    rows = {} if starts is None else {"starts": as_runs(starts, system.state_names, "starts")}
    rows |= {} if held is None else {"held": as_runs(held, system.control_names, "held")}
    _check_size(system, 1, duration / dt)
    times = dt * np.arange(max(math.ceil(duration / dt - 1e-6), 1), dtype=np.float64)
    given = {}
    for kind, profiles, ranges, names in [
        ("signals", moving, e.signal_ranges, system.signal_names),
        ("unknowns", hidden, e.unknown_ranges, system.unknown_names),
    ]:
        for name, middle in zip(names, ranges.mean(axis=1), strict=True):
            place, constant = f"{kind}[{name!r}]", Steps(np.zeros(1), np.array([[middle]]))
            given[place] = sampled(profiles.get(name, constant), place, times, dt)
    count = _run_count({**rows, **given})
    _check_size(system, count, len(times))
    table = np.empty((count, len(times), len(given)))
    for j, values in enumerate(given.values()):
        table[:, :, j] = values
    rows = {name: np.broadcast_to(v, (count, v.shape[1])) for name, v in rows.items()}
    if starts is None:
        rows = _at_rest(system, table[:, 0]) | rows
    parts = np.split(table, [len(e.signals)], axis=2)
    return Scenario(system.wrap(rows["starts"]), rows.get("held"), *parts)


def settling_guess(system: System) -> float:
    """Return a time within which a good controller is likely to have settled."""
    dt, actuators = system.sample_time, system.equations.actuators
    travel = max(span / a.slew for span, a in zip(system.control_span, actuators, strict=True))
    late = dt * max(a.delay + a.dwell for a in actuators)
    guess = np.clip(_CROSSINGS * time_scale(system)[1] + travel, _LEAST_SAMPLES * dt, None)
    return float(min(guess, _MOST_SAMPLES * dt) + _CROSSINGS * late)


def step_test(system: System, settling: float, duration: float | None = None) -> dict[str, Steps]:
    """Return steps across the ranges: of the set-points up and then down, and then of the loads.

    They are `settling` apart, or else share the `duration` or the horizon.
    """
    e = system.equations
    if not e.signals:
        return {}
    setpoints = {j for item in tracked(e) for j in item.signals} or set(range(len(e.signals)))
    steps = 2 + (len(setpoints) < len(e.signals))
    length = min(math.inf if duration is None else _positive(duration), system.horizon)
    apart = length / (steps + _LEAD_IN) if length < math.inf else settling
    times = np.r_[0, apart * (_LEAD_IN + np.arange(steps))]
    profiles = {}
    for j, (name, (low, high)) in enumerate(zip(system.signal_names, e.signal_ranges, strict=True)):
        last = 0.5 if j % 2 else 0.35
        shares = [0.2, 0.8, last, last] if j in setpoints else [0.35, 0.35, 0.35, 0.75]
        profiles[name] = Steps(times, low + (high - low) * np.array([shares[: steps + 1]]))
    return profiles


def operating_points(system: System, given: Floats) -> tuple[Floats, Floats, Array]:
    """Return the best equilibria's states and controls, and whether each was found.

    `given` (n, s + k) has the signals and unknowns, which are taken for states that may not move.
    """
    e, (distinct, which) = system.equations, np.unique(given, axis=0, return_inverse=True)
    d, extra = len(e.x), [*e.signals, *e.unknowns]
    stilled = {e.x[i]: e.x[i] * (abs(e.x[i]) > 1e-6 * system.span[i]) for i in sticking_states(e)}
    rates = [f - x * e.discrete for f, x in zip(substitute(e.rates, stilled), e.x, strict=True)]
    ranges = np.vstack([e.ranges[:d], e.signal_ranges, e.unknown_ranges, e.ranges[d:]])
    steady = replace(e, rates=rates).substituted(
        {e.time: 0, **dict(zip(e.previous, e.u, strict=True))}
    )
    sizes = compile_terms(e.variables, [*e.barriers, 0.0])(e.draw(64)).std(axis=0).tolist()
    frozen = replace(
        steady,
        barriers=[h - _CLEARANCE * size for h, size in zip(steady.barriers, sizes, strict=False)],
        x=[*e.x, *extra],
        ranges=ranges,
        periodic=[*e.periodic, *[False] * len(extra)],
        rates=[*steady.rates, *[as_term(0)] * len(extra)],
    )
    movable = np.r_[np.ones(d), np.zeros(len(extra)), np.ones(len(e.u))]
    shares = np.random.default_rng(0).uniform(0.1, 0.9, (_GUESSES, len(ranges)))
    shares[0] = 0.5
    guesses = np.tile(ranges[:, 0] + shares * np.ptp(ranges, axis=1), (len(distinct), 1))
    guesses[:, movable == 0] = distinct.repeat(_GUESSES, axis=0)
    bounds = ranges + np.outer(1 - movable, [-1e6, 1e6]) * np.ptp(ranges, axis=1)[:, None]
    points, values = settle(
        System.of(frozen), frozen.cost, guesses, free=np.diag(movable), bounds=bounds
    )
    best = values.round(9).reshape(-1, _GUESSES).argmin(axis=1) + _GUESSES * np.arange(
        len(distinct)
    )
    states, chosen = points[:, :d], best[which.ravel()]
    states[np.abs(states) < 1e-9 * system.span] = 0.0
    return states[chosen], points[chosen, -len(e.u) :], np.isfinite(values[chosen])


def _at_rest(system: System, given: Floats) -> dict[str, Floats]:
    if system.horizon == math.inf and not system.has_goal:
        states, controls, found = operating_points(system, given)
        if found.all():
            return {"starts": states, "held": controls}
    raise InputError(
        "Give starts: only a task without an end can start at rest, and only if it has an "
        "equilibrium within its limits at the first signals and unknowns."
    )


def _positive(duration: Any) -> float:
    if (length := as_floats(duration, "duration")).ndim or length <= 0:
        raise InputError(f"A simulation needs a duration above 0, not {duration!r}.")
    return float(length)


def as_runs(values: ArrayLike, names: list[str], place: str) -> Floats:
    """Return one row or many, which may be given by name, with a row for each run."""
    rows = as_queries(by_name(values, names), len(names), place)[0]
    if not len(rows):
        raise InputError(f"{place} is empty; a simulation needs at least one run.")
    return rows


def _natural_end(profiles: list[Profile], settling: float, sample_time: float) -> float:
    """Return the end of the shortest record, or else when the last step has settled."""
    steps = [profile for profile in profiles if isinstance(profile, Steps)]
    if records := [profile.times[-1] + sample_time for profile in steps if profile.recorded]:
        return float(min(records))
    return float(max((profile.times[-1] for profile in steps), default=0.0) + settling)


def _run_count(arrays: dict[str, Floats]) -> int:
    counts = {name: len(array) for name, array in arrays.items() if len(array) != 1}
    if len(set(counts.values())) > 1:
        listed = ", ".join(f"{name} has {count}" for name, count in counts.items())
        raise InputError(f"The numbers of runs differ: {listed}.")
    return max(counts.values(), default=1)


def _check_size(system: System, runs: int, samples: float) -> None:
    e = system.equations
    width = len(e.ranges) + (not system.plain) * (len(e.variables) + len(e.sensors))
    if runs * samples * width > MAX_NUMBERS:
        raise InputError(
            f"{runs} runs of {samples:.3g} samples would record more than {MAX_NUMBERS:,} numbers. "
            "Use fewer starts at a time, or a shorter duration."
        )
