"""A predictive controller, compiled and ready to run."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.compute.routines import link
from kernelrl.models.symbolic.native import Native
from kernelrl.models.symbolic.program import Program
from kernelrl.models.symbolic.system import System
from kernelrl.safety.qp import nearest_point
from kernelrl.solvers.predictive.layout import lane_count, plant_tables, tables_of
from kernelrl.solvers.predictive.programs import Formulas
from kernelrl.solvers.predictive.settings import Settings
from kernelrl.solvers.predictive.step import run
from kernelrl.solvers.predictive.workspace import work_of

__all__ = ["Answers", "PredictiveLaw"]


@lru_cache(maxsize=32)
def _compiled(program: Program, lanes: int) -> Native:
    return Native(program, stride=lanes)


def _link() -> None:
    # This one allocates, so it must be compiled before a routine, which may not, asks for it.
    nearest_point(np.zeros((0, 3)), 0, 0.0, np.zeros(1))
    link()


class Answers(NamedTuple):
    """What one sample gives, with a row for each plant.

    Attributes:
        costs_to_go: of the plan, from when the command acts, with its terminal value.
        tightest: the barrier with the least room for its size, or -1.
        statuses: places in `STATUSES`.
    """

    controls: Floats
    margins: Floats
    costs_to_go: Floats
    tightest: Array
    statuses: Array

    @classmethod
    def of(cls, out: Floats) -> "Answers":
        """Return the answers in the rows that `run` writes."""
        return cls(out[:, :-4], out[:, -4], out[:, -3], *out[:, -2:].T.astype(np.int64))


class PredictiveLaw:
    """The loops' records for a system and its settings.

    A law that is `like` another has the same system, loads and scales, and shares its formulas.

    Attributes:
        code: the programs, by their fields in `Tables`.
        initial_memory: (k,).
        info: how it was designed and how it did, as plain JSON.
    """

    def __init__(
        self, system: System, settings: Settings, like: "PredictiveLaw | None" = None
    ) -> None:
        _link()
        self.system, self.settings = system, settings
        self.info: dict[str, Any] = {"problems": []}
        loads, look, widths = (
            settings.estimator.loads,
            settings.look_ahead,
            settings.terminal.widths,
        )
        self.formulas: Formulas = (
            like.formulas if like else Formulas(system.equations, loads, settings.scales)
        )
        self._plant: dict[str, Any] = like._plant if like else plant_tables(system, loads.shape[1])
        programs = {
            "advance": self.formulas.advance(look.stiff),
            "evaluate": self.formulas.evaluate(widths),
            "curvature": self.formulas.curvature(look.exact).program,
            "final_curvature": self.formulas.final_curvature.program,
        }
        lanes = lane_count(self._plant, settings)
        self.code = {name: _compiled(program, lanes) for name, program in programs.items()}
        self.tables = tables_of(self._plant, self.formulas, settings, self.code)
        self.work = work_of(self.tables, self.formulas, widths, lanes)
        self.initial_memory: Floats = self.work.memory.copy()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.system, self.settings), {"info": self.info}

    def memories(self, count: int) -> Floats:
        """Return fresh memories for this many plants."""
        return np.tile(self.initial_memory, (count, 1))

    def place(self, name: str) -> int:
        """Return where a field of `Work` begins in the memory."""
        field = getattr(self.work, name)
        return (field.ctypes.data - self.work.memory.ctypes.data) // 8 if field.size else 0

    def part(self, memories: Floats, name: str) -> Floats:
        """Return that field from each memory (n, k), as a view."""
        field, first = getattr(self.work, name), self.place(name)
        return memories[:, first : first + field.size].reshape(len(memories), *field.shape)

    def step(self, memories: Floats, readings: Floats, applied: Floats | None = None) -> Answers:
        """Answer the readings (n, r), and update the memories (n, k) in place."""
        n, m = len(memories), len(self.system.control_low)
        applied = (
            np.full((n, m), np.nan) if applied is None else np.array(applied, float, order="C")
        )
        readings, out = np.array(readings, float, order="C"), np.empty((n, m + 4))
        shapes = memories.shape, readings.shape, applied.shape
        if shapes != ((n, len(self.initial_memory)), (n, len(self.work.reading)), (n, m)):
            raise ValueError(f"The shapes {shapes} do not fit this controller.")
        run(self.tables, self.work, memories, readings, applied, out)
        return Answers.of(out)
