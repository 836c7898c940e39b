"""The agents that `train` and `fit` return if they are given constraints."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from kernelrl.agents.policy import Policy, RecallingPolicy
from kernelrl.checks import Array, Floats
from kernelrl.data.transitions import Transitions
from kernelrl.errors import InputError
from kernelrl.laws.history import History
from kernelrl.laws.kernel_law import KernelLaw
from kernelrl.laws.step import Step
from kernelrl.safety.learnt.actions import as_numbers, from_numbers
from kernelrl.safety.learnt.shield import Shield

if TYPE_CHECKING:
    from kernelrl.export.interface import Interface, Module

__all__ = ["ShieldedPolicy", "acting_law", "behind"]


@dataclass(eq=False, repr=False, kw_only=True)
class ShieldedPolicy(Policy):
    """A learnt law behind a safety filter on a learnt model; see docs/safe-learning.md.

    Its scores, values and explanations are those of the law, which asks the filter for an action.
    """

    shield: Shield

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.shield.tables.draws.weights) != len(acting_law(self)[0].names):
            raise InputError("A policy's safety filter does not fit its states.")

    @property
    def constraints(self) -> list[str]:
        return list(dict.fromkeys(self.shield.constraints.labels))

    @property
    def unfiltered(self) -> Policy:
        """The law alone, which need not keep the constraints."""
        kind = RecallingPolicy if isinstance(self, RecallingPolicy) else Policy
        return kind(**_parts(self))

    def update(self, reading: Floats, memory: Floats, applied: Array | None) -> tuple[Step, Floats]:
        return self._filtered(reading, np.asarray(self._ask(reading))), memory

    def filter(self, states: Any, actions: Any) -> Step:
        """Return the nearest action to your own that the filter allows, for one state or many."""
        if self.initial_memory.size:
            raise InputError("This filter needs its policy's memory, so it cannot run alone.")
        reading, actions = self._read(states), self._read_action(actions)
        if actions.size != np.prod((*reading.shape[:-1], *self.action_set.shape)):
            raise InputError(
                f"Each state needs an action of shape {self.action_set.shape}, but the states have "
                f"shape {reading.shape} and the actions {actions.shape}."
            )
        return self._filtered(reading, actions)

    def asking(self, law: Callable[[Floats], Any]) -> Self:
        """Return an agent that puts another law of the states behind this filter, to compare."""
        other = copy(self)
        vars(other)["_ask"] = law
        return other

    def steps_outside(self, data: Transitions) -> int:
        """Return how many of these steps ended outside the constraints."""
        named = set(data.names) == set(self.names)
        order = [data.names.index(name) for name in self.names] if named else slice(None)
        return int((~self.shield.constraints.hold(data.next_states[:, order])).sum())

    def stored(self) -> tuple[dict[str, Any], dict[str, Array]]:
        (header, arrays), (shield, tables) = self.unfiltered.stored(), self.shield.stored()
        return header | {"shield": shield}, arrays | tables

    @classmethod
    def restore(cls, header: dict[str, Any], arrays: dict[str, Array]) -> "ShieldedPolicy":
        policy = Policy.restore(header, arrays)
        sizes = len(policy.names), len(acting_law(policy)[0].names)
        return behind(Shield.restore(header["shield"], arrays, *sizes, policy.action_set), policy)

    def to_c(self, interface: "Interface") -> "Module":
        from kernelrl.export.shields import shielded_module

        return shielded_module(*acting_law(self), self.shield, interface)

    def _ask(self, states: Floats) -> Any:
        return acting_law(self)[0].choose(states)

    def _filtered(self, reading: Floats, actions: Array) -> Step:
        states, action_set = np.atleast_2d(reading), self.action_set
        nominals = as_numbers(action_set, actions.reshape(len(states), *action_set.shape))
        decided = self.shield(states, nominals)
        controls = from_numbers(action_set, decided.actions)
        if reading.ndim > 1:
            return Step(controls, np.where(decided.ok, "ok", "infeasible"), decided.margins)
        control = controls[0] if action_set.shape else controls.item()
        return Step(control, "ok" if decided.ok[0] else "infeasible", float(decided.margins[0]))


@dataclass(eq=False, repr=False, kw_only=True)
class _ShieldedRecallingPolicy(ShieldedPolicy, RecallingPolicy):
    """The law and the filter both see the reading with its history."""

    def update(self, reading: Floats, memory: Floats, applied: Array | None) -> tuple[Step, Floats]:
        return RecallingPolicy.update(self, reading, memory, applied)

    def _decide(self, states: Floats) -> Step:
        return self._filtered(states, np.asarray(self._ask(states)))


def behind(shield: Shield, law: KernelLaw) -> ShieldedPolicy:
    """Return the agent that follows a law, or a policy, as far as a filter allows."""
    kind = _ShieldedRecallingPolicy if isinstance(law, RecallingPolicy) else ShieldedPolicy
    return kind(shield=shield, **_parts(law))


def acting_law(policy: KernelLaw) -> tuple[KernelLaw, History]:
    """Return the law that picks a policy's actions, and the history that joins its readings."""
    if isinstance(policy, RecallingPolicy):
        return policy.law, policy.history
    return policy, History()


def _parts(law: KernelLaw) -> dict[str, Any]:
    return {part.name: getattr(law, part.name) for part in fields(law) if part.name != "shield"}
