"""The agent that `solve` returns for a system that is not plain; see docs/predictive.md."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from kernelrl.agents.agent import Agent, ControlLoop
from kernelrl.agents.controller import Controller
from kernelrl.agents.plans import Plan
from kernelrl.agents.readings import as_readings
from kernelrl.checks import Array, Floats
from kernelrl.errors import InputError
from kernelrl.laws.step import Step
from kernelrl.models.symbolic.calculus import depends
from kernelrl.models.symbolic.system import System
from kernelrl.solvers.predictive.law import Answers, PredictiveLaw
from kernelrl.solvers.predictive.settings import Settings
from kernelrl.solvers.predictive.step import ALONE, NOT_FINITE, STATUSES, run

if TYPE_CHECKING:
    from kernelrl.export.budget import Budget, Shrinking
    from kernelrl.export.interface import Interface, Module

__all__ = ["PredictiveController", "PredictiveLoop"]

_MANY = np.empty(0)  # stands for a memory that is not one plant's
_STATUSES = np.array(STATUSES)


@Controller.register
class PredictiveController(Agent):
    """An observer, a look-ahead and a safety filter for given equations.

    A reading that is NaN, None or left out of a mapping counts as missing.
    """

    kind = "controller"

    def __init__(self, law: PredictiveLaw) -> None:
        self.law, self.system, self.info = law, law.system, law.info
        self.names = tuple(self.system.reading_names)
        self.action_names = tuple(self.system.control_names)
        self.initial_memory = law.initial_memory

    @property
    def needs_memory(self) -> bool:
        e = self.system.equations
        late = any(a.slew < math.inf or a.delay or a.dwell > 1 for a in e.actuators)
        hidden = bool(e.sensors or e.unknowns)
        return late or hidden or e.horizon < math.inf or any(depends([e.cost], e.previous))

    def start(self) -> "PredictiveLoop":
        return PredictiveLoop(self)

    def update(self, reading: Floats, memory: Floats, applied: Array | None) -> tuple[Step, Floats]:
        rows = np.atleast_2d(reading)
        memories = np.array(np.broadcast_to(memory, (len(rows), memory.shape[-1])), order="C")
        answers = self.law.step(memories, rows, None if applied is None else np.atleast_2d(applied))
        return _as_step(answers, reading.ndim > 1), memories.reshape(*reading.shape[:-1], -1)

    def step(self, states: Any) -> Step:
        if self.needs_memory:
            return super().step(states)
        answers, _, many = self._afresh(states)
        return _as_step(answers, many)

    def certifies(self, readings: Any) -> Any:
        """Return whether a loop that starts with each reading has a plan that keeps the limits."""
        answers, _, many = self._afresh(readings)
        return answers.margins >= 0 if many else bool(answers.margins[0] >= 0)

    def cost_to_go(self, readings: Any) -> Any:
        """Return the cost of the first plan from each reading, with its terminal value."""
        answers, _, many = self._afresh(readings)
        return answers.costs_to_go if many else float(answers.costs_to_go[0])

    def explain(self, reading: Any) -> Plan:
        """Return the plan of a loop that starts with this reading. A running loop has `explain`."""
        answers, memories, _ = self._afresh(reading)
        if len(memories) != 1:
            raise InputError(f"explain takes one reading at a time, not {len(memories)}.")
        return Plan.of(self.law, memories, answers)

    def stored(self) -> tuple[dict[str, Any], dict[str, Array]]:
        header = {"system": self.system.to_json(), "law": "predictive", "info": self.info}
        return header, self.law.settings.arrays()

    @classmethod
    def restore(cls, header: dict[str, Any], arrays: dict[str, Array]) -> Self:
        system = System.from_json(header["system"])
        law = PredictiveLaw(system, Settings.from_arrays(arrays, system.equations))
        law.info |= header["info"]
        return cls(law)

    def to_c(self, interface: "Interface") -> "Module":
        from kernelrl.export.predictive import predictive_module

        return predictive_module(self.law, interface, self.needs_memory)

    def shrunk(self, budget: "Budget", seed: int) -> tuple[Self, "Shrinking"]:
        raise InputError(
            f"This controller takes {budget.size(self):,} bytes, nearly all of them code, so it "
            f"cannot shrink to {budget.most:,}. Raise max_bytes, or simplify the system."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.law,)

    def _read(self, reading: Any) -> Floats:
        return as_readings(reading, self.names)

    def _afresh(self, readings: Any) -> tuple[Answers, Floats, bool]:
        """Return the first answers to complete readings, their memories, and if there are many."""
        given = Agent._read(self, readings)
        memories = self.law.memories(len(np.atleast_2d(given)))
        self.law.part(memories, "effort")[:] = ALONE
        return self.law.step(memories, np.atleast_2d(given)), memories, given.ndim > 1


class PredictiveLoop(ControlLoop):
    """A `ControlLoop` that takes one plant's readings straight to the compiled step."""

    agent: PredictiveController

    def __init__(self, agent: PredictiveController) -> None:
        super().__init__(agent)
        m = len(agent.action_names)
        self._reading, self._out = np.zeros((1, len(agent.names))), np.zeros((1, m + 4))
        self._own = np.full((1, m), np.nan)
        self._single: Floats | None = None  # `memory`, if it is one plant's and has been checked

    def step(self, reading: Any, applied: Any = None) -> Step:
        agent, row = self.agent, self._reading
        if self.memory is not self._single:
            return self._checked_step(reading, applied)
        try:
            if type(reading) is dict:
                row[0] = [reading[name] for name in agent.names]
            elif _is_vector(reading, row.size):
                row[0] = reading
            else:
                return self._checked_step(reading, applied)
        except (KeyError, TypeError, ValueError):
            return self._checked_step(reading, applied)
        given = self._own if applied is None else self._applied(applied, row[0])[None].copy()
        law, out, m = agent.law, self._out, self._own.size
        memory = (agent.initial_memory if self._single is None else self._single).copy()
        status = run(law.tables, law.work, memory[None], row, given, out)
        if status == NOT_FINITE:
            return self._checked_step(reading, applied)
        self.memory = self._single = memory
        return Step(out[0, :m].copy(), STATUSES[status], out.item(m))

    @property
    def estimate(self) -> Mapping[str, Any]:
        """The observer's states and unknowns by name, with an entry for each plant if many."""
        system, memories = self.agent.system, self._memories()
        values = self.agent.law.part(memories, "estimate").T.copy()
        values = values if memories is self.memory else values[:, 0].tolist()
        hidden = dict(zip(system.unknown_names, values, strict=False))
        return dict(zip(system.state_names, values[-len(system.low) :], strict=True)) | hidden

    def explain(self) -> Plan:
        """Return the plan behind the last step of one plant."""
        if len(memories := self._memories()) != 1:
            raise InputError("explain serves a loop around one plant.")
        return Plan.of(self.agent.law, memories, Answers.of(self._out))

    def _memories(self) -> Floats:
        if self.memory is None:
            raise InputError("The loop has had no reading yet.")
        return np.atleast_2d(self.memory)

    def _checked_step(self, reading: Any, applied: Any) -> Step:
        agent = self.agent
        given = agent._read(reading)
        applied = None if applied is None else np.atleast_2d(self._applied(applied, given))
        memory = np.array(agent._recall(self.memory, given), order="C")
        answers = agent.law.step(np.atleast_2d(memory), np.atleast_2d(given), applied)
        self.memory, self._single = memory, memory if given.ndim == 1 else _MANY
        self._out[0] = np.r_[answers.controls[0], [part[0] for part in answers[1:]]]
        return _as_step(answers, given.ndim > 1)


def _is_vector(reading: Any, size: int) -> bool:
    if type(reading) is np.ndarray:
        return reading.shape == (size,)
    return type(reading) in (list, tuple) and len(reading) == size


def _as_step(answers: Answers, many: bool) -> Step:
    if many:
        return Step(answers.controls.copy(), _STATUSES[answers.statuses], answers.margins.copy())
    return Step(
        answers.controls[0].copy(), STATUSES[answers.statuses[0]], float(answers.margins[0])
    )
