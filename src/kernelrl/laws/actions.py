"""The actions that a policy may take, and the scores by which it picks one.

An action has one or more components. A discrete component has one score for each of its values
and takes the value with the highest; a continuous one has a single score, which spans its range
from -1 to 1. Models see an action in the same form: one-hot, or scaled.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.errors import InputError

__all__ = ["ActionSet", "Component"]

MAX_SCORES = 256
MAX_LISTED = 20_000
_MOST_CLASSES = 12  # a logged number with more values than this is treated as continuous


@dataclass(frozen=True, eq=False)
class Component:
    """The values (L,) or (L, k) of one component, in order.

    A continuous component takes anything between its first and last value, rounded if they are
    integers. Its other values only mark where action values are reported.
    """

    values: Array
    continuous: bool = False

    @classmethod
    def between(cls, low: Any, high: Any, marks: int, whole: bool = False) -> "Component":
        if low == high:
            return cls(np.array([low], dtype=int if whole else float))
        grid = np.linspace(float(low), float(high), marks)
        return cls(np.unique(np.round(grid).astype(int)) if whole else grid, continuous=True)

    @property
    def width(self) -> int:
        return 1 if self.continuous else len(self.values)

    def encode(self, values: Array) -> Floats:
        """Return the scores (n, width) that stand for these values."""
        if self.continuous:
            low, high = self.values[0], self.values[-1]
            return (2.0 * (values.reshape(-1, 1) - low) / (high - low) - 1).astype(float)
        mine = self.values.reshape(1, len(self.values), -1)
        return (values.reshape(len(values), 1, -1) == mine).all(axis=2).astype(float)

    def decode(self, scores: Floats) -> Array:
        """Return the values that these scores (n, width) pick."""
        if not self.continuous:
            return self.values[scores.argmax(axis=1)]
        low, high = float(self.values[0]), float(self.values[-1])
        values = scores[:, 0] * ((high - low) / 2) + (high + low) / 2
        values = np.minimum(np.maximum(values, low), high)
        return np.floor(values + 0.5).astype(int) if self.values.dtype.kind == "i" else values


@dataclass(frozen=True, eq=False)
class ActionSet:
    """Components, and the shape and type of one action made from them."""

    components: tuple[Component, ...]
    shape: tuple[int, ...]
    dtype: str

    def __post_init__(self) -> None:
        if sum(c.values[0].size for c in self.components) != np.prod(self.shape):
            raise InputError("The components of an action do not fit its shape.")

    @classmethod
    def listing(cls, values: Array) -> "ActionSet":
        """Return the set of exactly these actions, one for each row."""
        return cls((Component(values),), values.shape[1:], values.dtype.str)

    @classmethod
    def from_log(cls, actions: Array, continuous: bool | None = None) -> "ActionSet":
        """Return the logged actions if they are few, or else each column's values or range."""
        columns = actions.reshape(len(actions), -1).T
        levels = [np.unique(column) for column in columns]
        whole = actions.dtype.kind == "i"

        def is_range(values: Array) -> bool:
            repeats = whole or len(actions) >= 2 * len(values) or len(values) <= 2
            many = len(values) > _MOST_CLASSES or not repeats
            return actions.dtype.kind != "U" and (many if continuous is None else continuous)

        if not any(map(is_range, levels)):
            distinct = levels[0] if actions.ndim == 1 else np.unique(actions, axis=0)
            if actions.ndim == 1 or len(distinct) <= 2 * _MOST_CLASSES:
                return cls.listing(distinct)
        marks = cls.marks(len(columns))
        components = tuple(
            Component.between(v[0], v[-1], marks, whole) if is_range(v) else Component(v)
            for v in levels
        )
        return cls(components, actions.shape[1:], actions.dtype.str)

    @classmethod
    def from_space(cls, space: Any) -> "ActionSet":
        """Return the actions of a Gymnasium space."""
        from gymnasium import spaces

        match space:
            case spaces.Discrete():
                _check_width(space.n, MAX_LISTED)
                return cls.listing(space.start + np.arange(space.n, dtype=np.int64))
            case spaces.MultiDiscrete():
                _check_width(space.nvec.sum(), MAX_LISTED)
                pairs = zip(space.start.flat, space.nvec.flat, strict=True)
                components = [Component(int(start) + np.arange(n)) for start, n in pairs]
            case spaces.MultiBinary():
                components = [Component(np.arange(2))] * int(np.prod(space.shape))
            case spaces.Box() if space.is_bounded():
                marks, whole = cls.marks(space.low.size), space.dtype.kind != "f"
                pairs = zip(space.low.flat, space.high.flat, strict=True)
                components = [Component.between(low, high, marks, whole) for low, high in pairs]
            case _:
                raise InputError(
                    f"The action space {space} is not supported. It must be Discrete, "
                    "MultiDiscrete, MultiBinary, or a Box with finite bounds."
                )
        return cls(tuple(components), space.shape, space.dtype.str)

    @staticmethod
    def marks(components: int) -> int:
        """Return at how many values each continuous component reports action values."""
        return {1: 9, 2: 5}.get(components, 3)

    @cached_property
    def spans(self) -> tuple[slice, ...]:
        """Where each component's scores lie among all the scores."""
        stops = list(accumulate(component.width for component in self.components))
        return tuple(map(slice, [0, *stops], stops))

    @cached_property
    def table(self) -> Array:
        """A row (first score, stop, continuous) for each component."""
        pairs = zip(self.spans, self.components, strict=True)
        return np.array([(span.start, span.stop, c.continuous) for span, c in pairs])

    @cached_property
    def ranged(self) -> Array:
        """Which scores belong to continuous components."""
        return np.repeat(
            [c.continuous for c in self.components], [c.width for c in self.components]
        )

    @property
    def width(self) -> int:
        return self.spans[-1].stop

    @property
    def is_list(self) -> bool:
        """Whether there is one score for each whole action."""
        return len(self.components) == 1 and not self.components[0].continuous

    def check_size(self) -> None:
        """Refuse more choices than a model can tell apart."""
        _check_width(self.width, MAX_SCORES)

    def encode(self, actions: Array) -> Floats:
        """Return the scores (n, width) that stand for the user's actions."""
        if len(self.components) == 1:
            return self.components[0].encode(actions)
        columns = actions.reshape(len(actions), -1).T
        return np.hstack([c.encode(v) for c, v in zip(self.components, columns, strict=True)])

    def decode(self, scores: Floats) -> Array:
        """Return the user's actions that these scores (n, width) pick."""
        parts = [c.decode(scores[:, s]) for c, s in zip(self.components, self.spans, strict=True)]
        joined = parts[0] if len(parts) == 1 else np.column_stack(parts)
        return joined.astype(self.dtype, copy=False).reshape(len(scores), *self.shape)

    def picked(self, scores: Array) -> Array:
        """Return the scores that stand for the actions which these scores pick."""
        picked = np.clip(scores, -1, 1)
        for first, stop, continuous in self.table:
            if not continuous:
                picked[:, first:stop] = np.eye(stop - first)[scores[:, first:stop].argmax(axis=1)]
        return picked

    def random(self, count: int, rng: np.random.Generator) -> Floats:
        """Return the scores of uniformly random actions."""
        return rng.uniform(-1, 1, (count, self.width))

    def combinations(self) -> Array:
        """Return every combination (A, components) of the positions of the components' values."""
        sizes = [len(component.values) for component in self.components]
        if np.prod(sizes, dtype=float) > MAX_LISTED:
            raise InputError(f"There are more than {MAX_LISTED:,} actions, too many to list.")
        return np.indices(sizes).reshape(len(sizes), -1).T

    def listed(self) -> Array:
        """Return the actions of `combinations`, in the user's values."""
        pairs = zip(self.components, self.combinations().T, strict=True)
        joined = np.column_stack([component.values[picks] for component, picks in pairs])
        return joined.astype(self.dtype).reshape(-1, *self.shape)


def _check_width(width: Any, most: int) -> None:
    if width > most:
        raise InputError(
            f"The actions have {width} separate values, and the limit is {most}. Split them "
            "into components (MultiDiscrete, or several columns), or treat ordered ones as "
            "continuous."
        )
