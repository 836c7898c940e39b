"""A policy's actions as the filter's loops take them: numbers in ranges, or a short list."""

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.errors import InputError
from kernelrl.laws.actions import ActionSet, Component
from kernelrl.safety.learnt.rollouts import Actions

__all__ = ["as_numbers", "codes_of", "from_numbers", "tabulated"]

MAX_CHOICES = 32


def tabulated(action_set: ActionSet) -> Actions:
    """Return the actions' table. Text is numbered, as it is in C."""
    count = np.prod([len(component.values) for component in action_set.components], dtype=float)
    if _is_text(action_set) and action_set.shape:
        raise InputError("With constraints, an action that is text must be a single column.")
    if count <= MAX_CHOICES and not action_set.ranged.any():
        listed = action_set.listed()
        choices = as_numbers(action_set, listed)
        return Actions(np.zeros((3, choices.shape[1])), choices, action_set.encode(listed))
    limits = np.array([_range(component) for component in action_set.components])
    none = np.zeros((0, len(limits)))
    return Actions(limits.T.copy(), none, none)


def as_numbers(action_set: ActionSet, actions: Array) -> Floats:
    """Return the user's actions as rows of numbers."""
    if _is_text(action_set):
        actions = action_set.encode(actions).argmax(axis=1)
    return np.array(actions.reshape(len(actions), -1), float, order="C")


def from_numbers(action_set: ActionSet, numbers: Floats) -> Array:
    """Undo `as_numbers`."""
    if _is_text(action_set):
        return action_set.listed()[numbers[:, 0].astype(int)]
    return numbers.reshape(len(numbers), *action_set.shape).astype(action_set.dtype)


def codes_of(actions: Actions, numbers: Floats) -> Floats:
    """Return what the model sees of these actions."""
    if not len(actions.choices):
        return numbers
    return actions.codes[np.abs(numbers[:, None] - actions.choices).sum(axis=2).argmin(axis=1)]


def _range(component: Component) -> tuple[float, float, float]:
    """Return the lowest value, the highest, and the step between values or 0."""
    values = component.values
    if component.continuous:
        return values[0], values[-1], float(values.dtype.kind == "i")
    if values.ndim == 1 and values.dtype.kind in "iuf":
        steps = np.diff(values.astype(float))
        if (steps > 0).all() and np.allclose(steps, steps[:1]):
            return values[0], values[-1], steps[:1].sum()
    raise InputError(
        f"With constraints there may be at most {MAX_CHOICES} different actions, unless each of "
        "their numbers is continuous or has evenly spaced values."
    )


def _is_text(action_set: ActionSet) -> bool:
    return np.dtype(action_set.dtype).kind in "US"
