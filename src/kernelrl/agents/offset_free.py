"""The agent that `solve` returns for a plain system."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from kernelrl.agents.controller import Controller
from kernelrl.agents.readings import as_readings
from kernelrl.checks import Array, Floats
from kernelrl.errors import InputError
from kernelrl.laws.step import Step
from kernelrl.solvers.optimal_control.offsets import CONDITIONS, OffsetObserver

if TYPE_CHECKING:
    from kernelrl.export.interface import Interface, Module

__all__ = ["OffsetFreeController"]

_CONDITIONS = np.array(CONDITIONS)


@dataclass(eq=False, repr=False, kw_only=True)
class OffsetFreeController(Controller):
    """A `Controller` whose loops remove steady offsets and bridge missing readings.

    One state still settles its control, so direct calls and `predict` use no memory.
    """

    observer: OffsetObserver

    def __post_init__(self) -> None:
        super().__post_init__()
        self.initial_memory = self.observer.initial_memory

    @property
    def needs_memory(self) -> bool:
        return False

    def step(self, states: Any) -> Step:
        return self.choose(super()._read(states))

    def predict(self, observation: Any, *_: Any, **__: Any) -> tuple[Array, None]:
        return np.asarray(self(observation)), None

    def update(self, reading: Floats, memory: Floats, applied: Array | None) -> tuple[Step, Floats]:
        rows, memories = np.atleast_2d(reading, memory)
        if np.isnan(rows[memories[:, 0] < 0]).any():
            raise InputError("A loop's first reading must have every state, and no NaN.")
        seen = self.observer(memories, rows, None if applied is None else np.atleast_2d(applied))
        wanted = self.laws(seen.shifted_states) + seen.control_shifts
        wanted = wanted.clip(self.system.control_low, self.system.control_high)
        which = slice(None) if reading.ndim > 1 else 0
        control, status, margin = self.guard(seen.states[which], wanted[which])
        seen.controls[which] = control
        if seen.conditions.any():
            conditions = _CONDITIONS[seen.conditions]
            status = np.where((status == "ok") | (conditions == "lost"), conditions, status)
            status = status if reading.ndim > 1 else str(status[0])
        return Step(control, status, margin), seen.memory[which]

    def stored(self) -> tuple[dict[str, Any], dict[str, Array]]:
        header, arrays = super().stored()
        return header | {"observer": self.observer.to_json()}, arrays

    @classmethod
    def restore(cls, header: dict[str, Any], arrays: dict[str, Array]) -> Self:
        law = Controller.restore(header, arrays)
        observer = OffsetObserver.from_json(header["observer"], law.system)
        return cls(law.laws, law.guard, law.info, observer=observer)

    def to_c(self, interface: "Interface") -> "Module":
        from kernelrl.export.offsets import offset_free_module

        return offset_free_module(self, self.observer, interface)

    def _read(self, reading: Any) -> Floats:
        return as_readings(reading, self.names)
