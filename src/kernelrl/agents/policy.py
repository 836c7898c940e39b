"""The agent that `train` and `fit` return."""

from dataclasses import fields
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from kernelrl.agents.agent import Agent
from kernelrl.checks import Array, Floats
from kernelrl.laws.explanation import Explanation, explain
from kernelrl.laws.files import restore_law, stored_law
from kernelrl.laws.kernel_law import KernelLaw
from kernelrl.laws.step import Step

if TYPE_CHECKING:
    from kernelrl.export.budget import Budget, Shrinking
    from kernelrl.export.interface import Interface, Module

__all__ = ["Policy"]


class Policy(Agent, KernelLaw):
    """A learnt law. It has no safety filter, so its status is "ok" and its margin infinite."""

    kind = "policy"

    @classmethod
    def of(cls, law: KernelLaw) -> Self:
        """Return the agent that follows a law."""
        return cls(**{field.name: getattr(law, field.name) for field in fields(law)})

    def update(self, reading: Floats, memory: Floats, applied: Array | None) -> tuple[Step, Floats]:
        return Step(self.choose(reading), "ok", np.inf), memory

    def explain(self, state: Any, top: int = 5) -> Explanation:
        """Return one state's action values, its support, and the `top` rows that weigh most."""
        return explain(self, self._rows(state)[0], top)

    def stored(self) -> tuple[dict[str, Any], dict[str, Array]]:
        return stored_law(self)

    @classmethod
    def restore(cls, header: dict[str, Any], arrays: dict[str, Array]) -> Self:
        return cls.of(restore_law(header, arrays))

    def to_c(self, interface: "Interface") -> "Module":
        from kernelrl.export.policies import policy_module

        return policy_module(self, interface)

    def shrunk(self, budget: "Budget", seed: int) -> tuple[Any, "Shrinking"]:
        from kernelrl.export.shrinking import shrink_policy

        return shrink_policy(self, budget, seed)

    def _read(self, reading: Any) -> Floats:
        rows, single = self._rows(reading)
        return rows[0] if single else rows

    def _read_action(self, action: Any) -> Array:
        text = np.dtype(self.action_set.dtype).kind in "US"
        return np.asarray(action) if text else super()._read_action(action)
