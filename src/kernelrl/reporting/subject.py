"""A policy or a controller, seen through the few things that plots need of either."""

from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.errors import InputError, suggestion
from kernelrl.loading import load
from kernelrl.policy.policy import Policy

__all__ = ["Coordinate", "Output", "Subject", "as_subject", "position"]

_SAMPLES = 2048
_SAFETY_FIRST = 100.0  # a change of what is certified, against a control's whole range
_FENCE = 2.0  # a map ends this many widths beyond the middle 80% of the data


@dataclass(frozen=True)
class Coordinate:
    """What an axis shows: one column of the state, or the angle of a cosine and a sine column."""

    name: str
    columns: tuple[int, ...]
    low: float
    high: float
    periodic: bool = False

    def read(self, states: Floats) -> Floats:
        first, *sine = states[:, self.columns].T
        values = np.arctan2(sine[0], first) if sine else first
        return self.low + (values - self.low) % (self.high - self.low) if self.periodic else values

    def write(self, states: Floats, values: Any) -> None:
        parts = (np.cos(values), np.sin(values)) if len(self.columns) == 2 else (values,)
        for column, part in zip(self.columns, parts, strict=True):
            states[:, column] = part

    def difference(self, values: Floats, others: Any) -> Floats:
        """Return values - others in units of the range, the short way round if periodic."""
        gaps = (values - others) / (self.high - self.low or 1.0)
        return gaps - np.rint(gaps) if self.periodic else gaps


@dataclass(frozen=True, eq=False)
class Output:
    """One column of the action: its sorted values, which are its limits if it is continuous."""

    name: str
    levels: Array
    continuous: bool

    def numbers(self, values: Array) -> Floats:
        """Return continuous values as they are, and others as their positions among `levels`."""
        if self.continuous:
            return values.astype(float)
        same = values[:, None] == self.levels
        if self.levels.dtype.kind == "f":
            same = np.isclose(values[:, None], self.levels, rtol=1e-6, atol=0)
        return np.where(same.any(axis=1), same.argmax(axis=1), np.nan)

    @property
    def span(self) -> float:
        return float(np.ptp(self.levels) if self.continuous else len(self.levels) - 1) or 1.0


class Subject:
    """The policy's side of the interface.

    Attributes:
        source: the policy or the controller.
        system: a controller's system, or None.
        samples: states like those that it was made from.
    """

    kind, value_name, time_name = "policy", "value", "step"

    def __init__(self, policy: Policy) -> None:
        self.source: Any = policy
        self.system: Any = None
        self.samples = policy.evidence.states
        self.coordinates = _coordinates(policy)
        actions = policy.action_set
        columns = [
            (np.unique(column.astype(actions.dtype)), component.continuous)
            for component in actions.components
            for column in component.values.reshape(len(component.values), -1).T
        ]
        self.outputs = [Output(n, *c) for n, c in zip(policy.action_names, columns, strict=True)]

    def numbers(self, actions: Array) -> Floats:
        """Return the user's actions as a column of numbers for each output."""
        columns = actions.reshape(len(actions), -1).T
        return np.column_stack([o.numbers(c) for o, c in zip(self.outputs, columns, strict=True)])

    def actions(self, states: Floats) -> Floats:
        """Return the actions as `numbers`; NaN where every action is forbidden."""
        scores = self.source.allowed_scores(states, strict=False)
        numbers = self.numbers(self.source.action_set.decode(scores))
        return np.where(np.isinf(scores).all(axis=1, keepdims=True), np.nan, numbers)

    def values(self, states: Floats) -> Floats:
        if self.source.critic:
            return self.source.value(states)
        best = self.source.allowed_scores(states, strict=False).max(axis=1)
        return np.where(np.isinf(best), np.nan, best)

    def own_barriers(self, index: int) -> Array:
        """Return which of the system's barriers depend on this coordinate and on no other."""
        involved = (self.system.barrier_gradients(self.samples) != 0).any(axis=0)
        return involved[:, index] & (involved.sum(axis=1) == 1)

    def table(self, states: Floats) -> Floats:
        """Return the states with a column for each coordinate."""
        return np.column_stack([coordinate.read(states) for coordinate in self.coordinates])

    def states(self, table: Floats) -> Floats:
        """Undo `table`."""
        states = np.empty((len(table), self.samples.shape[1]))
        for coordinate, values in zip(self.coordinates, table.T, strict=True):
            coordinate.write(states, values)
        return states

    def scattered(self, count: int) -> Floats:
        """Return states from all over the ranges, with each flag at one of its own values."""
        rng, ranges = np.random.default_rng(0), [(c.low, c.high) for c in self.coordinates]
        low, high = np.transpose(ranges)
        table = rng.uniform(low, high, (count, len(ranges)))
        return self.states(np.where(self.flags, rng.choice(self.table(self.samples), count), table))

    @cached_property
    def flags(self) -> Array:
        """Which coordinates take at most two values."""
        return np.array([len(np.unique(column)) <= 2 for column in self.table(self.samples).T])

    @cached_property
    def influence(self) -> Floats:
        """How much the decisions change when each coordinate is shuffled among the samples."""
        samples = self.samples[:: -(-len(self.samples) // 256)]
        shuffled, before = np.random.default_rng(0).permutation(samples), self._decisions(samples)
        changes = []
        for coordinate in self.coordinates:
            states = samples.copy()
            coordinate.write(states, coordinate.read(shuffled))
            changes.append(np.nansum(np.abs(self._decisions(states) - before)))
        return np.array(changes)

    @cached_property
    def typical(self) -> Floats:
        """The state at which maps hold what they do not show: the sample nearest the median."""
        pairs = zip(self.coordinates, self.table(self.samples).T, strict=True)
        gaps = [c.difference(values, _middle(c, values)) for c, values in pairs]
        return self.samples[np.square(gaps).sum(axis=0).argmin()]

    def _decisions(self, states: Floats) -> Floats:
        return self.actions(states) / [output.span for output in self.outputs]


class _ControllerSubject(Subject):
    kind, value_name, time_name = "controller", "cost-to-go", "time"

    def __init__(self, controller: Any) -> None:
        from kernelrl.safety.selection import allowed_states

        self.source, self.system = controller, (system := controller.system)
        self.samples = allowed_states(system, _SAMPLES)
        self.coordinates = [
            Coordinate(name, (i,), system.low[i], system.high[i], bool(system.periods[i]))
            for i, name in enumerate(system.state_names)
        ]
        limits = np.column_stack([system.control_low, system.control_high])
        self.outputs = [Output(*o, True) for o in zip(system.control_names, limits, strict=True)]

    def actions(self, states: Floats) -> Floats:
        """Return what the feedback law asks of the filter."""
        return self.source.laws(states)

    def values(self, states: Floats) -> Floats:
        return self.source.cost_to_go(states)

    @cached_property
    def typical(self) -> Floats:
        """The allowed state with the least cost-to-go."""
        states = np.vstack([self.source.laws.centres[::-1], self.samples])
        states = states[self.system.allows(states)]
        return states[self.values(states).argmin()]

    def _decisions(self, states: Floats) -> Floats:
        safety = _SAFETY_FIRST * self.source.certifies(states)
        return np.column_stack([super()._decisions(states), safety])


def as_subject(source: Any) -> Subject:
    """Take a policy, a controller, a fitted KBRL or KBSF, or the path of a saved file."""
    source = load(source) if isinstance(source, str | Path) else getattr(source, "policy_", source)
    if isinstance(source, Policy):
        return Subject(source)
    from kernelrl.control.controller import Controller

    if isinstance(source, Controller):
        return _ControllerSubject(source)
    raise InputError(
        "A Policy, a Controller, a fitted KBRL or KBSF, or the path of a saved file is needed, "
        f"not {type(source).__name__}."
    )


def position(key: str | int, names: list[str]) -> int:
    """Return the position of a name, or check a position."""
    if isinstance(key, str) and key in names:
        return names.index(key)
    if isinstance(key, int | np.integer) and 0 <= key < len(names):
        return int(key)
    raise InputError(f"{key!r} is not one of {names}.{suggestion(str(key), names)}")


def _middle(coordinate: Coordinate, values: Floats) -> float:
    if not coordinate.periodic:
        return float(np.median(values))
    turn = 2 * np.pi / (coordinate.high - coordinate.low)
    return float(np.angle(np.exp(1j * turn * values).sum()) / turn)


def _coordinates(policy: Policy) -> list[Coordinate]:
    """Join columns that lie on the unit circle, since a grid over both would miss the data."""
    states, periods, names = (
        policy.evidence.states,
        policy.evidence.projection.periods,
        policy.names,
    )
    found: dict[int, Coordinate] = {}
    for pair in combinations(range(len(names)), 2):
        circle = np.abs(np.hypot(*states[:, pair].T) - 1).max() < 1e-3
        if circle and len(np.unique(states[:, pair[0]])) > 4 and not found.keys() & pair:
            cos, sin = pair[::-1] if "sin" in names[pair[0]].lower() else pair
            name = f"atan2({names[sin]}, {names[cos]})"
            found |= dict.fromkeys(pair, Coordinate(name, (cos, sin), -np.pi, np.pi, True))
    for i, (name, values, period) in enumerate(zip(names, states.T, periods, strict=True)):
        least, low, high, most = np.quantile(values, [0, 0.1, 0.9, 1])
        reach = _FENCE * (high - low) or np.inf
        low, high = max(least, low - reach), min(most, high + reach)
        if period:
            low = -period / 2 if least < 0 else 0.0
            high = low + period
        found.setdefault(i, Coordinate(name, (i,), float(low), float(high), bool(period)))
    return list(dict.fromkeys(found[i] for i in range(len(names))))
