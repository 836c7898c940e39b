"""The agent that `train` and `fit` return if they are given constraints."""

from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from kernelrl.agents.policy import Policy
from kernelrl.checks import Array, Floats
from kernelrl.errors import InputError
from kernelrl.laws.kernel_law import KernelLaw
from kernelrl.laws.step import Step
from kernelrl.safety.learnt.actions import as_numbers, from_numbers
from kernelrl.safety.learnt.shield import Shield

if TYPE_CHECKING:
    from kernelrl.export.interface import Interface, Module

__all__ = ["ShieldedPolicy"]


@dataclass(eq=False, repr=False, kw_only=True)
class ShieldedPolicy(Policy):
    """A learnt law behind a safety filter on a learnt model; see docs/safe-learning.md.

    Its scores, values and explanations are those of the law, which asks the filter for an action.
    """

    shield: Shield

    @classmethod
    def behind(cls, shield: Shield, law: KernelLaw) -> Self:
        """Return the agent that follows a law as far as a filter allows."""
        return cls(shield=shield, **_parts(law))

    @property
    def constraints(self) -> list[str]:
        return list(dict.fromkeys(self.shield.constraints.labels))

    @property
    def unfiltered(self) -> Policy:
        """The law alone, which need not keep the constraints."""
        return Policy(**_parts(self))

    def update(self, reading: Floats, memory: Floats, applied: Array | None) -> tuple[Step, Floats]:
        step, memory = super().update(reading, memory, applied)
        return self._filtered(reading, np.asarray(step.control)), memory

    def filter(self, states: Any, actions: Any) -> Step:
        """Return the nearest action to your own that the filter allows, for one state or many."""
        reading, actions = self._read(states), self._read_action(actions)
        if actions.size != np.prod((*reading.shape[:-1], *self.action_set.shape)):
            raise InputError(
                f"Each state needs an action of shape {self.action_set.shape}, but the states have "
                f"shape {reading.shape} and the actions {actions.shape}."
            )
        return self._filtered(reading, actions)

    def stored(self) -> tuple[dict[str, Any], dict[str, Array]]:
        (header, arrays), (shield, tables) = self.unfiltered.stored(), self.shield.stored()
        return header | {"shield": shield}, arrays | tables

    @classmethod
    def restore(cls, header: dict[str, Any], arrays: dict[str, Array]) -> Self:
        law = Policy.restore(header, arrays)
        shield = Shield.restore(header["shield"], arrays, len(law.names), law.action_set)
        return cls.behind(shield, law)

    def to_c(self, interface: "Interface") -> "Module":
        from kernelrl.export.shields import shielded_module

        return shielded_module(self.unfiltered, self.shield, interface)

    def _filtered(self, reading: Floats, actions: Array) -> Step:
        states, action_set = np.atleast_2d(reading), self.action_set
        nominals = as_numbers(action_set, actions.reshape(len(states), *action_set.shape))
        decided = self.shield(states, nominals)
        controls = from_numbers(action_set, decided.actions)
        if reading.ndim > 1:
            return Step(controls, np.where(decided.ok, "ok", "infeasible"), decided.margins)
        control = controls[0] if action_set.shape else controls.item()
        return Step(control, "ok" if decided.ok[0] else "infeasible", float(decided.margins[0]))


def _parts(law: KernelLaw) -> dict[str, Any]:
    return {field.name: getattr(law, field.name) for field in fields(KernelLaw)}
