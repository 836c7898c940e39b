"""The agent: a reading and a memory go in; an action, a status and a memory come out.

A kind of agent supplies `update`, and `initial_memory` if it has any. Running, saving and
exporting are written here, once. The agent never changes as it runs: its memory is an array that a
`ControlLoop`, or the caller of `predict`, holds for each plant.
"""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from kernelrl.archive import PathLike, write_archive
from kernelrl.checks import Array, Floats, as_floats, as_queries, by_name
from kernelrl.errors import InfeasibleWarning, InputError
from kernelrl.laws.step import Step

if TYPE_CHECKING:
    from kernelrl.export.budget import Budget, Shrinking
    from kernelrl.export.interface import Interface, Module
    from kernelrl.export.writing import Export

__all__ = ["Agent", "ControlLoop"]


class Agent(ABC):
    """What `train`, `fit` and `solve` return.

    Attributes:
        kind: what files and reports call it.
        names, action_names: what the numbers of a reading, and of an action, stand for.
        info: how it was made, as plain JSON. `info["problems"]` lists reasons not to trust it.
        initial_memory: (k,), what it knows before the first reading. Empty if it has no memory.
    """

    kind: ClassVar[str]
    names: tuple[str, ...]
    action_names: tuple[str, ...]
    info: dict[str, Any]
    initial_memory: Floats = np.empty(0)

    @property
    def needs_memory(self) -> bool:
        """Whether one reading does not settle its action. If not, `start` may still do better."""
        return bool(self.initial_memory.size)

    @abstractmethod
    def update(self, reading: Floats, memory: Floats, applied: Array | None) -> tuple[Step, Floats]:
        """Return the step and the next memory, and change no argument.

        The arguments are checked. Their shapes are (d,), (k,) and (m,), or a row for each plant.
        `applied` is what the plant got last time, or None if that was the agent's own action.
        An empty memory is always (0,).
        """

    @abstractmethod
    def stored(self) -> tuple[dict[str, Any], dict[str, Array]]:
        """Return the header and the arrays of its file."""

    @classmethod
    @abstractmethod
    def restore(cls, header: dict[str, Any], arrays: dict[str, Array]) -> Self:
        """Undo `stored`."""

    @abstractmethod
    def to_c(self, interface: "Interface") -> "Module":
        """Return its C."""

    @abstractmethod
    def shrunk(self, budget: "Budget", seed: int) -> tuple[Self, "Shrinking"]:
        """Return an agent whose C is within the budget, and what that loses."""

    def start(self) -> "ControlLoop":
        """Return a loop with a fresh memory. Start one for each plant or episode."""
        return ControlLoop(self)

    def __call__(self, states: Any) -> Any:
        """Return the action for a state (d,), or those for states (n, d), if it has no memory.

        An `InfeasibleWarning` says that one of them may not keep the constraints.
        """
        return _action(self.step(states))

    def step(self, states: Any) -> Step:
        """Return the same with its status and margin, and with no warning."""
        if self.needs_memory:
            raise InputError(
                f"This {self.kind} has memory, so one reading does not settle its action. Call "
                f"loop = {self.kind}.start() for each plant or episode, and then loop(reading)."
            )
        reading, memory = self._read(states), self.initial_memory
        return self.update(reading, self._recall(None, reading) if memory.size else memory, None)[0]

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = True,
    ) -> tuple[Array, Floats | None]:
        """Return (actions, state), as stable-baselines3's models do.

        `state` is the memory, to be passed back next time, or None for an agent without any. It
        starts afresh for the observations whose `episode_start` is true.
        """
        if not self.initial_memory.size:
            return np.asarray(_action(self.step(observation))), None
        reading = self._read(observation)
        memory = self._recall(state, reading)
        if episode_start is not None:
            starts = _one_each(np.asarray(episode_start, bool), reading, 1, "episode_start")
            memory = np.where(starts, self.initial_memory, memory)
        step, memory = self.update(reading, memory, None)
        return np.asarray(_action(step)), memory

    def save(self, path: PathLike, *, force: bool = False) -> None:
        """Write one file of arrays and JSON, atomically. `kernelrl.load` reads it.

        A file other than a saved agent of this kind is replaced only with `force`.
        """
        write_archive(path, self.kind, *self.stored(), force)

    def export(
        self,
        path: PathLike,
        *,
        precision: str = "double",
        max_bytes: int | None = None,
        seed: int = 0,
        force: bool = False,
    ) -> "Export":
        """Write it, with any safety filter, as a C99 file and its header; see docs/export.md.

        `precision` may be "single". With `max_bytes` it shrinks to that compiled size, and the
        `Export` that is returned says at what cost. Files other than an unchanged export are
        replaced only with `force`.
        """
        from kernelrl.export.writing import export

        return export(self, path, precision, max_bytes, seed, force)

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {', '.join(self.names)} -> {', '.join(self.action_names)}>"

    def _read(self, reading: Any) -> Floats:
        rows, single = as_queries(by_name(reading, self.names), len(self.names))
        return rows[0] if single else rows

    def _read_action(self, action: Any) -> Array:
        return as_floats(action, "applied")

    def _recall(self, memory: Any, reading: Floats) -> Floats:
        if memory is None:
            return np.tile(self.initial_memory, (*reading.shape[:-1], 1))
        memory = as_floats(memory, "The memory")
        return _one_each(memory, reading, self.initial_memory.size, "The memory")


class ControlLoop:
    """An agent at work on one plant, or on several in lockstep if a reading has a row for each.

    A reading is a mapping, or a vector in the order of `agent.names`. One that is refused leaves
    the memory as it was.
    """

    def __init__(self, agent: Agent) -> None:
        self.agent = agent
        self.memory: Floats | None = None

    def __call__(self, reading: Any) -> Any:
        """Return the action, with an `InfeasibleWarning` if it may not keep the constraints."""
        return _action(self.step(reading))

    def step(self, reading: Any, applied: Any = None) -> Step:
        """Return the action with its status and margin.

        `applied` is what the plant really got last time, if that was not the loop's own action.
        """
        agent = self.agent
        reading = agent._read(reading)
        applied = None if applied is None else self._applied(applied, reading)
        memory = agent.initial_memory
        if memory.size:
            memory = agent._recall(self.memory, reading)
        step, self.memory = agent.update(reading, memory, applied)
        return step

    def _applied(self, applied: Any, reading: Floats) -> Array:
        agent, names = self.agent, self.agent.action_names
        if isinstance(applied, Mapping) and not applied.keys() >= set(names):
            raise InputError(f"applied needs {list(names)}, but has {list(applied)}.")
        return _one_each(
            agent._read_action(by_name(applied, names)), reading, len(names), "applied"
        )


def _one_each(values: Array, reading: Floats, width: int, name: str) -> Array:
    """Return `width` values for the one reading, or a row of them for each."""
    shape = (*reading.shape[:-1], width)
    if values.size != np.prod(shape):
        raise InputError(f"{name} has shape {values.shape}, but this reading needs {shape}.")
    return values.reshape(shape)


def _action(step: Step) -> Any:
    if "infeasible" in step.status:  # in the text, or in the array of texts
        warnings.warn(
            "The safety filter found no control that is sure to keep the constraints, and gave "
            "the one that violates them least. step(state) returns the status.",
            InfeasibleWarning,
            stacklevel=3,
        )
    if "lost" in step.status:
        warnings.warn(
            "A reading has been missing for longer than the model can bridge, so the control may "
            "not keep the constraints. step(reading) returns the status.",
            InfeasibleWarning,
            stacklevel=3,
        )
    return step.control
