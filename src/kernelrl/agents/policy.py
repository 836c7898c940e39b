"""The agent that `train` and `fit` return."""

from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from kernelrl.agents.agent import Agent
from kernelrl.checks import Array, Floats, as_count
from kernelrl.errors import InputError
from kernelrl.laws.explanation import Explanation, explain
from kernelrl.laws.files import restore_law, stored_law
from kernelrl.laws.history import History
from kernelrl.laws.kernel_law import KernelLaw
from kernelrl.laws.step import Step

if TYPE_CHECKING:
    from kernelrl.export.budget import Budget, Shrinking
    from kernelrl.export.interface import Interface, Module

__all__ = ["Policy", "RecallingPolicy"]


class Policy(Agent, KernelLaw):
    """A learnt law. It has no safety filter, so its status is "ok" and its margin infinite."""

    kind = "policy"

    @classmethod
    def of(cls, law: KernelLaw) -> Self:
        """Return the agent that follows a law."""
        return cls(**_fields_of(law))

    def update(self, reading: Floats, memory: Floats, applied: Array | None) -> tuple[Step, Floats]:
        return Step(self.choose(reading), "ok", np.inf), memory

    def explain(self, state: Any, top: int = 5) -> Explanation:
        """Return one state's action values, its support, and the `top` rows that weigh most."""
        return explain(self, self._rows(state)[0], top)

    def stored(self) -> tuple[dict[str, Any], dict[str, Array]]:
        return stored_law(self)

    @classmethod
    def restore(cls, header: dict[str, Any], arrays: dict[str, Array]) -> "Policy":
        tree, law = header["policy"], restore_law(header, arrays)
        if "history" not in tree:
            return cls.of(law)
        history = History(*(as_count(tree["history"][f.name], f.name, 0) for f in fields(History)))
        return RecallingPolicy.around(restore_law({"policy": tree["law"]}, arrays), history, law)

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


@dataclass(eq=False, repr=False, kw_only=True)
class RecallingPolicy(Policy):
    """A policy that follows a `law` of the reading and its `history`.

    Its values, support and maps are those of a reading under the histories that usually led to it.
    """

    law: KernelLaw
    history: History

    def __post_init__(self) -> None:
        super().__post_init__()
        d, action_set = len(self.names), self.action_set
        sizes = self.history.width(d, action_set), action_set.table.tolist(), 1
        if (len(self.law.names), self.law.action_set.table.tolist(), len(self.law.scores)) != sizes:
            raise InputError("A policy's history does not fit its law.")
        self.initial_memory = self.history.fresh(d, action_set)

    @classmethod
    def around(cls, law: KernelLaw, history: History, typical: KernelLaw) -> Self:
        """Return the agent of a law of stacked states, with the fields of its `typical_law`."""
        return cls(**_fields_of(typical), law=law, history=history)

    def update(self, reading: Floats, memory: Floats, applied: Array | None) -> tuple[Step, Floats]:
        rows, action_set = np.atleast_2d(reading), self.action_set
        memory = np.atleast_2d(memory)
        if applied is not None:
            memory = self.history.amended(memory, action_set.encode(applied.reshape(len(rows), -1)))
        states = self.history.stacked(rows, memory)
        step = self._decide(states if reading.ndim > 1 else states[0])
        scores = action_set.encode(np.reshape(step.control, (len(rows), -1)))
        memory = self.history.shifted(states, scores)
        return step, memory if reading.ndim > 1 else memory[0]

    def _decide(self, states: Floats) -> Step:
        return Step(self.law.choose(states), "ok", np.inf)

    def to_c(self, interface: "Interface") -> "Module":
        from kernelrl.export.histories import recalling_module

        return recalling_module(self.law, self.history, len(self.names), interface)

    def shrunk(self, budget: "Budget", seed: int) -> tuple[Any, "Shrinking"]:
        from kernelrl.export.shrinking import shrink_policy

        whole = replace(budget, size=lambda law: budget.size(replace(self, law=law)))
        law, shrinking = shrink_policy(self.law, whole, seed)
        return replace(self, law=law), shrinking


def _fields_of(law: KernelLaw) -> dict[str, Any]:
    return {field.name: getattr(law, field.name) for field in fields(KernelLaw)}
