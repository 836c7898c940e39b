"""A policy or a controller, seen through the few things that plots need of either."""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from kernelrl.agents.agent import Agent
from kernelrl.agents.policy import Policy
from kernelrl.api.loading import load
from kernelrl.checks import Array, Floats
from kernelrl.errors import InputError, suggestion
from kernelrl.reporting.coordinates import Coordinate, Output, coordinates_of, thinned

__all__ = ["Subject", "as_agent", "as_subject", "has_maps", "position"]

_SAMPLES = 2048
_SAFETY_FIRST = 100.0  # a change of what is certified, against a control's whole range


class Subject:
    """The policy's side of the interface.

    Attributes:
        source: the policy or the controller.
        system: a controller's system, or None.
        samples: states like those that it was made from.
    """

    value_name, time_name = "value", "step"

    def __init__(self, policy: Policy) -> None:
        self.source: Any = policy
        self.system: Any = None
        self.samples = policy.evidence.states
        self.coordinates = coordinates_of(
            self.samples, policy.evidence.projection.periods, policy.names
        )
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
        samples = thinned(self.samples, 256)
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
        gaps = [c.difference(values, c.middle(values)) for c, values in pairs]
        return self.samples[np.square(gaps).sum(axis=0).argmin()]

    def _decisions(self, states: Floats) -> Floats:
        return self.actions(states) / [output.span for output in self.outputs]


class _ControllerSubject(Subject):
    value_name, time_name = "cost-to-go", "time"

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


def has_maps(agent: Agent) -> bool:
    """Return whether the action is a function of the state, which maps can show."""
    system = getattr(agent, "system", None)
    return hasattr(agent, "evidence") if system is None else system.plain


def as_subject(source: Any) -> Subject:
    """Return the subject of what `as_agent` takes."""
    agent = as_agent(source)
    if not has_maps(agent):
        raise InputError(
            f"This {agent.kind} acts on what it remembers and is told, so no map over states can "
            "show it. Use report, or plots.response on the result of simulate."
        )
    return Subject(agent) if isinstance(agent, Policy) else _ControllerSubject(agent)


def as_agent(source: Any) -> Any:
    """Take a policy, a controller, a fitted KBRL or KBSF, or the path of a saved file."""
    source = load(source) if isinstance(source, str | Path) else getattr(source, "policy_", source)
    if isinstance(source, Agent):
        return source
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
