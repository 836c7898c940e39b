"""The agent that `solve` returns."""

from typing import TYPE_CHECKING, Any, Self

from kernelrl.agents.agent import Agent
from kernelrl.agents.explanation import ControlExplanation, tightest_constraint
from kernelrl.checks import Array, Floats
from kernelrl.errors import InputError
from kernelrl.laws.step import Step
from kernelrl.models.symbolic.system import System
from kernelrl.safety.filter import SafetyFilter
from kernelrl.solvers.optimal_control.filtered import FilteredLaw
from kernelrl.solvers.optimal_control.laws import LocalLaws

if TYPE_CHECKING:
    from kernelrl.export.budget import Budget, Shrinking
    from kernelrl.export.interface import Interface, Module

__all__ = ["Controller"]


class Controller(Agent, FilteredLaw):
    """A feedback law for given equations, behind its safety filter."""

    kind = "controller"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.names = tuple(self.system.state_names)
        self.action_names = tuple(self.system.control_names)

    def update(self, reading: Floats, memory: Floats, applied: Array | None) -> tuple[Step, Floats]:
        return self.choose(reading), memory

    def explain(self, state: Any) -> ControlExplanation:
        """Return what the law asks for in one state, and what the filter makes of it and why."""
        rows, _ = self._rows(state)
        if len(rows) != 1:
            raise InputError(f"explain takes one state at a time, not {len(rows)}.")
        x, nominal = rows[0].copy(), self.laws(rows)[0]
        step = self.guard(x, nominal)
        constraint = tightest_constraint(self.guard, x, step.control)
        figures = float(self.cost_to_go(x)), float(self.support(x))
        return ControlExplanation(self.system, x, nominal, step, constraint, *figures)

    def stored(self) -> tuple[dict[str, Any], dict[str, Array]]:
        header = {"system": self.system.to_json(), "guard": self.guard.to_json(), "info": self.info}
        return header, self.laws.arrays()

    @classmethod
    def restore(cls, header: dict[str, Any], arrays: dict[str, Array]) -> Self:
        system = System.from_json(header["system"])
        guard = SafetyFilter.from_json(header["guard"], system)
        return cls(LocalLaws.from_arrays(system, arrays), guard, header["info"])

    def to_c(self, interface: "Interface") -> "Module":
        from kernelrl.export.controllers import controller_module

        return controller_module(self, interface)

    def shrunk(self, budget: "Budget", seed: int) -> tuple[Any, "Shrinking"]:
        from kernelrl.export.thinning import shrink_controller

        return shrink_controller(self, budget, seed)
