"""How signals and unknowns move in a simulation, from whatever the user gives.

A profile is a number; steps, as {time: value} or as text such as "0.6,0.9@5"; a function of time;
or an array. Its value is taken at the start of each sample and held, as a control's is.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kernelrl.checks import Floats, as_floats
from kernelrl.errors import InputError, suggestion

__all__ = ["Profile", "Steps", "read_profiles", "sampled"]

_ROUNDING = 1e-6  # of a sample


@dataclass(frozen=True)
class Steps:
    """From each of the ascending `times` on, a value for all runs or for each: (1 or n, steps)."""

    times: Floats
    values: Floats
    #: Whether it is a record, which ends with its last row. Other steps get time to settle.
    recorded: bool = False


Profile = Steps | Callable[[float], Any]


def read_profiles(
    given: Any, names: Sequence[str], kind: str, sample_time: float
) -> dict[str, Profile]:
    """Return the profiles, by name, of those "signals" or "unknowns" that the user has given.

    A flat array has a value for each sample if it is a signal's, and for each run if it is an
    unknown's. One with two axes has a row for each run and a column for each sample.
    """
    if given is None:
        return {}
    if isinstance(given, str | os.PathLike):
        from kernelrl.data.logs.schedules import read_schedule  # it imports DuckDB

        given = read_schedule(given)
    if callable(given) and names:
        return {name: _component(given, names, name, kind) for name in names}
    if not hasattr(given, "keys"):
        given = _columns(given, names, kind)
    entries = {str(name): given[name] for name in given.keys()}  # noqa: SIM118  A table's columns.
    clock = entries.pop("time") if "time" in entries and "time" not in names else None
    for name in entries:
        if name not in names:
            hint = suggestion(name, names) or f" Its {kind} are {list(names)}."
            raise InputError(f"{kind}: the system has none named {name!r}.{hint}")
    return {
        name: _profile(entry, f"{kind}[{name!r}]", sample_time, clock, kind == "unknowns")
        for name, entry in entries.items()
    }


def sampled(profile: Profile, place: str, times: Floats, sample_time: float) -> Floats:
    """Return the values at these times, (1 or n, times)."""
    if isinstance(profile, Steps):
        latest = np.searchsorted(profile.times, times + _ROUNDING * sample_time, side="right") - 1
        return profile.values[:, latest]
    values = as_floats([profile(float(time)) for time in times], f"What {place} returns")
    return values.reshape(len(times), -1).T


def _columns(given: Any, names: Sequence[str], kind: str) -> dict[str, Any]:
    """Split an array whose last axis runs over the names. With one name, that axis is optional."""
    table = as_floats(given, kind)
    if len(names) == 1 and table.shape[-1:] != (1,):
        return {names[0]: table}
    if table.shape[-1:] != (len(names),):
        raise InputError(
            f"{kind} must be a mapping of names to values, or an array with a column for each of "
            f"{list(names)}, but its shape is {table.shape}."
        )
    return {name: table[..., j] for j, name in enumerate(names)}


def _component(function: Callable[[float], Any], names: Sequence[str], name: str, kind: str) -> Any:
    def component(time: float) -> Any:
        answer = function(time)
        if not isinstance(answer, Mapping):
            return _columns(answer, names, f"What {kind} returns")[name]
        if name not in answer:
            raise InputError(f"{kind}: the function's answer at time {time:g} lacks {name!r}.")
        return answer[name]

    return component


def _profile(entry: Any, place: str, sample_time: float, clock: Any, by_run: bool) -> Profile:
    if callable(entry) or isinstance(entry, Steps):
        return entry
    if isinstance(entry, str):
        entry = _from_text(entry, place)
    elif isinstance(entry, list) and entry and all(isinstance(pair, tuple) for pair in entry):
        if {len(pair) for pair in entry} != {2}:
            raise InputError(f"{place}: each step must be a pair (time, value).")
        return _steps([time for time, _ in entry], [value for _, value in entry], place)
    if isinstance(entry, Mapping):
        times = as_floats(list(entry), f"The times of {place}")
        return _steps(
            np.sort(times), as_floats(list(entry.values()), place)[times.argsort()], place
        )
    values = as_floats(entry, place)
    if values.ndim > 2 or not values.size:
        raise InputError(f"{place} must have one or two axes and some values, not {values.shape}.")
    if clock is not None and values.ndim:
        steps = _steps(clock, values.T, place)
        return Steps(steps.times, steps.values, recorded=len(steps.times) > 1)
    values = values[:, None] if by_run and values.ndim == 1 else np.atleast_2d(values)
    count = values.shape[1]
    return Steps(sample_time * np.arange(count, dtype=float), values, recorded=count > 1)


def _steps(times: Any, values: Any, place: str) -> Steps:
    times, values = as_floats(times, f"The times of {place}"), as_floats(values, place)
    if times.ndim != 1 or not len(times) or len(times) != len(values):
        raise InputError(f"{place} needs as many times as values, and at least one.")
    if times[0] > 0:
        raise InputError(f"{place} needs a value at time 0, but its first is at {times[0]:g}.")
    if (np.diff(times) <= 0).any():
        raise InputError(f"The times of {place} must increase.")
    return Steps(times, values.reshape(len(times), -1).T)


def _from_text(text: str, place: str) -> dict[float, float]:
    parts = [part.partition("@") for part in text.split(",")]
    try:
        steps = {float(time if at else 0): float(value) for value, at, time in parts}
    except ValueError:
        steps = {}
    if len(steps) != len(parts):
        raise InputError(
            f"{place} must be a first value and then steps at different times, as in "
            f"0.6,0.9@5,0.7@10, not {text!r}."
        )
    return steps
