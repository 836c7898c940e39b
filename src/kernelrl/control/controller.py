"""The result of `solve`: a feedback law behind its safety filter."""

import warnings
from collections.abc import Mapping
from functools import cached_property
from typing import Any, Self

import numpy as np

from kernelrl.archive import PathLike, write_archive
from kernelrl.checks import Array, Floats, as_queries, by_name
from kernelrl.control.explanation import Explanation, tightest_constraint
from kernelrl.control.laws import COST, DISTANCE, SPREAD, LocalLaws
from kernelrl.errors import InfeasibleWarning, InputError
from kernelrl.safety.filter import SafetyFilter, Step
from kernelrl.systems.system import System

__all__ = ["Controller"]


class Controller:
    """Call it with a state (d,) for the controls (m,), or with states (n, d) for (n, m).

    Attributes:
        system: the model that it was made for.
        laws: the feedback law and its cost-to-go.
        guard: the `SafetyFilter` through which every control passes.
        info: how the solve went, as plain JSON; docs/equations.md lists the keys.
    """

    def __init__(
        self, laws: LocalLaws, guard: SafetyFilter, info: Mapping[str, Any] | None = None
    ) -> None:
        self.system, self.laws, self.guard = guard.system, laws, guard
        self.info: dict[str, Any] = {"problems": [], **(info or {})}

    def __call__(self, states: Any) -> Floats:
        """Return the controls, with an `InfeasibleWarning` if any may not keep the constraints."""
        step = self.step(states)
        if "infeasible" in step.status:  # in the text, or in the array of texts
            warnings.warn(
                "The safety filter found no control that is sure to keep the constraints, and "
                "gave the one that violates them least. controller.step(state) returns the status.",
                InfeasibleWarning,
                stacklevel=2,
            )
        return step.control

    def step(self, states: Any) -> Step:
        """Return the controls with the filter's status and margin."""
        rows, single = self._rows(states)
        nominal = self.laws(rows)
        return self.guard(rows[0], nominal[0]) if single else self.guard(rows, nominal)

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = True,
    ) -> tuple[Floats, None]:
        """Return (controls, None), as stable-baselines3's models do. There is no memory."""
        return self(observation), None

    def cost_to_go(self, states: Any, return_std: bool = False) -> Any:
        """Return the discounted cost that the controller expects from each state.

        `return_std` adds how far the nearby local models disagree on it. That shows where the
        estimate is rough; it is not a confidence interval.
        """
        rows, single = self._rows(states)
        table = self.laws.blend(rows)[:, [COST, SPREAD]] * ~self.system.at_goal(rows)[:, None]
        value, spread = table[0] if single else table.T
        return (value, spread) if return_std else value

    def support(self, states: Any) -> Any:
        """Return 0 far from every state that the solve looked at, up to 1 at those states."""
        rows, single = self._rows(states)
        support = np.exp(-0.5 * (self.laws.blend(rows)[:, DISTANCE] / self.reach) ** 2)
        return support[0] if single else support

    def explain(self, state: Any) -> Explanation:
        """Return what the law asks for in one state, and what the filter makes of it and why."""
        rows, _ = self._rows(state)
        if len(rows) != 1:
            raise InputError(f"explain takes one state at a time, not {len(rows)}.")
        x, nominal = rows[0].copy(), self.laws(rows)[0]
        step = self.guard(x, nominal)
        constraint = tightest_constraint(self.guard, x, step.control)
        figures = float(self.cost_to_go(x)), float(self.support(x))
        return Explanation(self.system, x, nominal, step, constraint, *figures)

    def certifies(self, states: Any) -> Any:
        """Return whether the controller keeps the constraints for ever from each state."""
        rows, single = self._rows(states)
        return self.guard.certifies(rows[0] if single else rows)

    @cached_property
    def reach(self) -> float:
        """The distance at which `support` is 0.61: twice what nine in ten allowed states have."""
        states = self.system.sample(1024)
        distances = self.laws.blend(states)[:, DISTANCE]
        allowed = self.system.allows(states)
        return 2 * float(np.quantile(distances[allowed] if allowed.any() else distances, 0.9))

    def export(
        self,
        path: PathLike,
        *,
        precision: str = "double",
        max_bytes: int | None = None,
        seed: int = 0,
        force: bool = False,
    ) -> Any:
        """Write the law and its safety filter as a C99 file and its header; see docs/export.md.

        `precision` may be "single". With `max_bytes` it shrinks to that compiled size, and the
        `Export` that is returned says at what cost. Files other than an unchanged export are
        replaced only with `force`.
        """
        from kernelrl.export.writing import export

        return export(self, path, precision, max_bytes, seed, force)

    def save(self, path: PathLike, *, force: bool = False) -> None:
        """Write one file of arrays and JSON, atomically. `kernelrl.load` reads it.

        A file other than a saved controller is replaced only with `force`.
        """
        header = {"system": self.system.to_json(), "guard": self.guard.to_json(), "info": self.info}
        write_archive(path, "controller", header, self.laws.arrays(), force)

    @classmethod
    def restore(cls, header: Mapping[str, Any], arrays: Mapping[str, Array]) -> Self:
        """Return the controller that `save` wrote, from what `read_archive` finds."""
        system = System.from_json(header["system"])
        guard = SafetyFilter.from_json(header["guard"], system)
        return cls(LocalLaws.from_arrays(system, arrays), guard, header["info"])

    def __repr__(self) -> str:
        system = self.system
        return f"<Controller: {', '.join(system.state_names)} -> {', '.join(system.control_names)}>"

    def _rows(self, states: Any) -> tuple[Floats, bool]:
        names = self.system.state_names
        return as_queries(by_name(states, names), len(names))
