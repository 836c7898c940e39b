"""Flatten structured observations in an order that is saved with the policy.

A layout is plain JSON: {"shape": [...]} for numbers, {"classes": n, "start": s} for a discrete
value, which becomes one-hot, and {"parts": [[key, layout], ...]} for a dictionary or a tuple. The
discrete values of a table stay the integers that they are, with the shape [].
"""

import math
from typing import Any

import numpy as np

from kernelrl.checks import Floats, as_floats
from kernelrl.errors import InputError

__all__ = ["Layout", "flatten", "is_tabular", "layout_of", "names_in"]

Layout = dict[str, Any]
_IMAGE_SIZE = 64
_MOST_CLASSES = 10_000
_MOST_ONE_HOT = 64


def layout_of(space: Any) -> Layout:
    """Describe a Gymnasium observation space, or say why it is not a vector of numbers."""
    return _layout(space, is_tabular(space))


def is_tabular(space: Any) -> bool:
    """Tell whether a space holds only discrete values, and too many classes for a column each."""
    return _MOST_ONE_HOT < _classes(space) < math.inf


def _classes(space: Any) -> float:
    from gymnasium import spaces

    match space:
        case spaces.Dict():
            return sum(map(_classes, space.values()))
        case spaces.Tuple():
            return sum(map(_classes, space))
    return int(space.n) if isinstance(space, spaces.Discrete) else math.inf


def _layout(space: Any, tabular: bool) -> Layout:
    from gymnasium import spaces

    match space:
        case spaces.Dict():
            return {"parts": [[key, _layout(part, tabular)] for key, part in space.items()]}
        case spaces.Tuple():
            return {"parts": [[i, _layout(part, tabular)] for i, part in enumerate(space)]}
        case spaces.Discrete() if space.n > _MOST_CLASSES:
            raise InputError(
                f"An observation has {space.n:,} classes, and the limit is {_MOST_CLASSES:,}. Wrap "
                "the environment so that it returns features, such as a row and a column."
            )
        case spaces.Discrete():
            return (
                {"shape": []} if tabular else {"classes": int(space.n), "start": int(space.start)}
            )
        case spaces.Box() | spaces.MultiDiscrete() | spaces.MultiBinary():
            shape = list(space.shape)
            if len(shape) > 1 and (math.prod(shape) > _IMAGE_SIZE or space.dtype == np.uint8):
                raise InputError(
                    f"The observation is an image of shape {space.shape}, and kernelrl needs a "
                    "short vector of numbers. Wrap the environment so that it returns features."
                )
            return {"shape": shape}
    raise InputError(f"Observations of type {type(space).__name__} cannot be made into a vector.")


def names_in(layout: Layout, stem: str = "") -> list[str]:
    """Return a name for each flattened column."""
    if "parts" in layout:
        prefix = f"{stem}_" if stem else "" if isinstance(layout["parts"][0][0], str) else "state_"
        return [name for key, part in layout["parts"] for name in names_in(part, f"{prefix}{key}")]
    count = layout.get("classes") or math.prod(layout["shape"])
    stem = stem or "state"
    return [stem] if count == 1 else [f"{stem}_{i}" for i in range(count)]


def flatten(layout: Layout, observation: Any) -> tuple[Floats, bool]:
    """Return one observation or a batch as a new (n, d) array, and whether it was just one."""
    if "parts" in layout:
        try:
            parts = [flatten(part, observation[key]) for key, part in layout["parts"]]
        except (KeyError, IndexError, TypeError):
            keys = [key for key, _ in layout["parts"]]
            raise InputError(f"An observation must have the parts {keys}.") from None
        return np.hstack([rows for rows, _ in parts]), parts[0][1]
    values = as_floats(observation, "The observation")
    if "classes" in layout:
        classes = layout["start"] + np.arange(layout["classes"])
        return (values.reshape(-1, 1) == classes).astype(float), values.ndim == 0
    shape = tuple(layout["shape"])
    if shape not in (values.shape, values.shape[1:]):
        raise InputError(f"An observation has shape {values.shape}, but its space says {shape}.")
    return values.reshape(-1, math.prod(shape)).copy(), values.shape == shape
