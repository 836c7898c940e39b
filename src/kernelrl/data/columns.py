"""Check the columns of which `Transitions` are made."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from kernelrl.checks import Array, Floats, as_floats, as_rows
from kernelrl.errors import InputError, suggestion

__all__ = ["as_actions", "as_flags", "as_labels", "as_limits", "as_names", "as_signals"]
__all__ += ["without_placeholders"]


def without_placeholders(next_states: Any, states: Floats, terminated: Array) -> Any:
    """Put each terminated row's own state where its next state is unknown, in a copy."""
    if not terminated.any() or len(terminated) != len(states):
        return next_states
    try:
        if isinstance(next_states, list | tuple) and any(row is None for row in next_states):
            unknown = np.full(states.shape[1:], np.nan)
            next_states = [unknown if row is None else np.ravel(row) for row in next_states]
        rows = np.asarray(next_states, dtype=float).reshape(len(next_states), -1)
    except (TypeError, ValueError):  # `as_rows` says what is wrong.
        return next_states
    if rows.shape != states.shape or not np.isnan(rows[terminated]).any():
        return next_states
    return np.where((terminated & np.isnan(rows).any(axis=1))[:, None], states, rows)


def as_actions(actions: ArrayLike, continuous: bool | None) -> Array:
    """Keep text as text and whole numbers as integers, and the shape that `env.step` takes."""
    try:
        array = np.asarray(actions)
    except ValueError as error:
        raise InputError(f"actions must have the same shape in every row: {error}") from None
    if array.dtype == object:
        texts = [isinstance(action, str) for action in array.flat]
        if any(texts) and not all(texts):
            raise InputError(f"actions holds text, but row {texts.index(False)} is not text.")
        array = array.astype(str) if any(texts) else as_floats(array.tolist(), "actions")
    if array.dtype.kind in "US":
        if array.ndim == 0 or array.size != len(array):
            raise InputError("Text actions must have one label per row.")
        return array.astype(str).ravel()
    numbers = as_rows(
        array.reshape(len(array), -1) if array.size and array.ndim else array, "actions"
    )
    whole = (numbers == np.round(numbers)).all() and np.abs(numbers).max() < 2**53
    floats = array.dtype.kind == "f"
    if whole and not (continuous and floats):
        # Discrete takes 2, and Box [2.0].
        flat = array.ndim <= 2 and numbers.size == len(numbers) and not floats
        return numbers.astype(np.int64).reshape(-1 if flat else array.shape)
    return numbers.reshape(array.shape)


def as_labels(episodes: ArrayLike) -> Array:
    """Return episodes' labels in a type that sorts."""
    labels = np.ravel(episodes)
    if labels.dtype.kind == "f":
        as_floats(labels, "episodes")
    return labels.astype(str) if labels.dtype == object else labels


def as_flags(flags: ArrayLike | None, name: str, n: int) -> Array:
    if flags is None:
        return np.zeros(n, dtype=bool)
    numbers = as_rows(flags, name, 1)[:, 0]
    other = np.flatnonzero((numbers != 0) & (numbers != 1))
    if len(other):
        raise InputError(
            f"{name} must be true or false, but row {other[0]} is {numbers[other[0]]}."
        )
    return numbers == 1


def as_names(names: Sequence[str] | None, option: str, stem: str, count: int) -> tuple[str, ...]:
    if names is None:
        return (stem,) if count == 1 else tuple(f"{stem}_{i}" for i in range(count))
    result = (names,) if isinstance(names, str) else tuple(map(str, names))
    if len(result) != count:
        raise InputError(f"{option} has {len(result)} entries for {count} columns.")
    if len(set(result)) < count:
        raise InputError(f"{option} must all differ, but they are {list(result)}.")
    return result


def as_signals(signals: ArrayLike | None, name: str, n: int) -> Floats:
    """Return (n, s) numbers, where s may be 0."""
    if signals is None or getattr(signals, "shape", ()) == (n, 0):
        return np.empty((n, 0))
    return as_rows(signals, name)


def as_limits(limits: Any, names: Sequence[str], actions: Array) -> dict[str, tuple[float, float]]:
    """Return the range of each action that has one."""
    if not isinstance(limits, Mapping | None):
        raise InputError(f"limits maps actions to ranges, as in {{'valve': (0, 100)}}: {limits!r}.")
    if limits and actions.dtype.kind == "U":
        raise InputError("limits are for numbers, but the actions are text.")
    result = {}
    for name, ends in (limits or {}).items():
        if name not in names:
            raise InputError(
                f"limits names {name!r}, which is not among the actions {list(names)}."
                f"{suggestion(str(name), names)}"
            )
        ends = as_floats(ends, f"The limits of {name}")
        if ends.shape != (2,) or ends[0] >= ends[1]:
            raise InputError(f"The limits of {name} must be low and high, not {ends.tolist()}.")
        result[name] = float(ends[0]), float(ends[1])
    return result
