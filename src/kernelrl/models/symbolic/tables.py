"""Check the shape of the tables in a system's description, and read their plain entries."""

import math
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kernelrl.errors import InputError, suggestion
from kernelrl.models.symbolic.definition import MAX_DELAY, MAX_DWELL, MAX_VALUES, Actuator
from kernelrl.models.symbolic.entries import Scope

__all__ = ["as_table", "check_keys", "named_tables", "read_actuator", "read_range", "whole_samples"]

_ROUNDING = 1e-3  # of a sample, so that 0.0333333 divides 0.1
_LIST = list | tuple | np.ndarray


def as_table(table: Any, place: str) -> Mapping[str, Any]:
    """Return a mapping unchanged, and refuse anything else."""
    if not isinstance(table, Mapping):
        raise InputError(f"{place} must be a table of names and values, not {table!r}.")
    return table


def check_keys(table: Any, place: str, required: Sequence[str], optional: Sequence[str]) -> None:
    """Refuse a table that has an unknown key or lacks a required one."""
    known = [*required, *optional]
    for key in as_table(table, place):
        if key not in known:
            hint = suggestion(str(key), known) or f" The keys are {', '.join(known)}."
            raise InputError(f"{place}: the key {key!r} is unknown.{hint}")
    for key in required:
        if key not in table:
            raise InputError(f"{place}: the key {key!r} is missing.")


def named_tables(tables: Any, place: str, least: int, most: int) -> dict[str, Any]:
    """Return the tables by name. A bare pair stands for a table that has only a range."""
    tables = as_table({} if tables is None else tables, place)
    if not least <= len(tables) <= most:
        remedy = " Reduce the model, or split it into parts." if tables else ""
        raise InputError(
            f"{place}: there must be between {least} and {most}, not {len(tables)}.{remedy}"
        )
    return {
        str(name): {"range": table} if isinstance(table, _LIST) else table
        for name, table in tables.items()
    }


def read_range(scope: Scope, table: Mapping[str, Any], owner: str) -> list[float]:
    """Return the two ends of a table's `range`."""
    ends, place = table["range"], f"{owner}.range"
    if not _is_list(ends) or len(ends) != 2:
        raise InputError(f"{place} must be a pair such as [-1, 1], not {ends!r}.")
    low, high = (scope.number(end, place) for end in ends)
    if not 0 < high - low < math.inf:
        remedy = "a constant belongs in parameters" if low == high else "put the lower end first"
        raise InputError(f"{place}: [{low:g}, {high:g}] is empty; {remedy}.")
    return [low, high]


def whole_samples(duration: float, place: str, sample_time: float, most: int) -> int:
    """Return a duration in samples, and refuse one that is no whole number of them."""
    samples = _samples(duration, place, sample_time, most)
    if abs(samples - round(samples)) > _ROUNDING * min(samples, 1):
        near = " or ".join(f"{n(samples) * sample_time:.10g}" for n in (math.floor, math.ceil))
        raise InputError(
            f"{place}: {duration:g} is {samples:.6g} samples of {sample_time:g}, but must be a "
            f"whole number of samples. Make it {near}, or change sample_time."
        )
    return round(samples)


def read_actuator(
    scope: Scope, table: Any, owner: str, sample_time: float
) -> tuple[list[float], Actuator]:
    """Return a control's range and its actuator."""
    check_keys(table, owner, [], ["range", "values", "slew", "delay", "dwell"])
    if "range" in table and "values" in table:
        raise InputError(f"{owner}: give either 'range' or 'values', not both.")
    if "range" not in table and "values" not in table:
        raise InputError(f"{owner}: the key 'range' is missing; a switch has 'values' instead.")
    if "dwell" in table and "values" not in table:
        raise InputError(f"{owner}.dwell needs 'values'; 'slew' slows a control with a range.")
    values = _values(scope, table["values"], f"{owner}.values") if "values" in table else ()
    ends = [values[0], values[-1]] if values else read_range(scope, table, owner)
    slew = scope.number(table["slew"], f"{owner}.slew") if "slew" in table else math.inf
    if not slew * sample_time > 0:
        raise InputError(f"{owner}.slew must be above 0, not {slew:g}.")
    if values and slew * sample_time * (1 + 1e-9) < (gap := np.diff(values).max()):
        raise InputError(
            f"{owner}.slew allows a change of {slew * sample_time:g} in a sample, but two "
            f"neighbouring values lie {gap:g} apart. Raise it, or slow the switching by 'dwell'."
        )
    delay, dwell = (scope.number(table.get(key, 0), f"{owner}.{key}") for key in ("delay", "dwell"))
    late = whole_samples(delay, f"{owner}.delay", sample_time, MAX_DELAY)
    held = math.ceil(_samples(dwell, f"{owner}.dwell", sample_time, MAX_DWELL) - _ROUNDING)
    return ends, Actuator(slew, late, values, held)


def _is_list(entry: Any) -> bool:
    return isinstance(entry, _LIST) and getattr(entry, "ndim", 1) > 0


def _samples(duration: float, place: str, sample_time: float, most: int) -> float:
    if duration < 0:
        raise InputError(f"{place} must be at least 0, not {duration:g}.")
    if (samples := duration / sample_time) > most + _ROUNDING:
        raise InputError(
            f"{place}: {duration:g} is {samples:.6g} samples, and there may be at most {most:,}. "
            "Lengthen sample_time."
        )
    return samples


def _values(scope: Scope, entries: Any, place: str) -> tuple[float, ...]:
    if not _is_list(entries) or not 2 <= len(entries) <= MAX_VALUES:
        raise InputError(
            f"{place} must be a list of 2 to {MAX_VALUES} numbers, such as [0, 1], not "
            f"{reprlib.repr(entries)}."
        )
    values = sorted(scope.number(entry, place) for entry in entries)
    if len(set(values)) < len(values) or values[-1] - values[0] == math.inf:
        raise InputError(f"{place} must be different numbers with a finite span, not {entries!r}.")
    return tuple(values)
