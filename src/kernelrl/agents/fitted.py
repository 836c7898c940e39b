"""The policies with memory that `fit` returns: a predictive one, and the copy of a PID."""

from dataclasses import fields
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from kernelrl.agents.agent import Agent
from kernelrl.agents.policy import Policy
from kernelrl.agents.predictive import PredictiveController, PredictiveLoop
from kernelrl.checks import Array, Floats, as_discount, as_floats
from kernelrl.errors import InputError
from kernelrl.laws.actions import ActionSet, Component
from kernelrl.laws.pid import PidLaw
from kernelrl.laws.step import Step
from kernelrl.solvers.predictive.law import PredictiveLaw

if TYPE_CHECKING:
    from kernelrl.export.budget import Budget, Shrinking
    from kernelrl.export.interface import Interface, Module

__all__ = ["FittedAgent", "Origin", "PidPolicy", "PredictivePolicy"]


class Origin(NamedTuple):
    """What a policy keeps of its log: the actions' form, the discount, and some rows' hashes."""

    action_set: ActionSet
    discount: float
    fingerprints: Array


@Policy.register
class FittedAgent(Agent):
    """An agent whose actions have the shape and the type of its log's."""

    kind = "policy"
    action_set: ActionSet
    discount: float
    fingerprints: Array

    @property
    def actions(self) -> Array:
        """The actions that it may take; a grid, if continuous."""
        return self.action_set.listed()

    def _adopt(self, origin: Origin) -> None:
        self.action_set, self.discount, self.fingerprints = origin
        if np.prod(self.action_set.shape) != len(self.action_names):
            raise ValueError("the policy's actions do not fit its law")

    def _as_logged(self, step: Step) -> Step:
        control, shape = step.control, self.action_set.shape
        actions = control.astype(self.action_set.dtype).reshape(control.shape[:-1] + shape)
        return step._replace(control=actions if actions.ndim else actions.item())

    def _stored_origin(self) -> tuple[dict[str, Any], dict[str, Array]]:
        components = self.action_set.components
        header = {
            "shape": list(self.action_set.shape),
            "dtype": self.action_set.dtype,
            "continuous": [component.continuous for component in components],
            "discount": self.discount,
        }
        arrays = {f"actions.{i}": component.values for i, component in enumerate(components)}
        return {"origin": header}, arrays | {"fingerprints": self.fingerprints}


def _restored_origin(header: dict[str, Any], arrays: dict[str, Array]) -> Origin:
    saved = header["origin"]
    flags, dtype = enumerate(saved["continuous"]), np.dtype(saved["dtype"])
    if dtype.kind not in "if":
        raise ValueError("the policy's actions are not numbers")
    components = tuple(Component(arrays[f"actions.{i}"], bool(flag)) for i, flag in flags)
    action_set = ActionSet(components, tuple(map(int, saved["shape"])), dtype.str)
    return Origin(action_set, as_discount(saved["discount"]), arrays["fingerprints"])


class PredictivePolicy(FittedAgent, PredictiveController):
    """An observer and a look-ahead on the model, `system`, that was identified from a log."""

    def __init__(self, law: PredictiveLaw, origin: Origin) -> None:
        super().__init__(law)
        self._adopt(origin)

    def start(self) -> PredictiveLoop:
        return _LoggedLoop(self)

    def update(self, reading: Floats, memory: Floats, applied: Array | None) -> tuple[Step, Floats]:
        step, memory = super().update(reading, memory, applied)
        return self._as_logged(step), memory

    def stored(self) -> tuple[dict[str, Any], dict[str, Array]]:
        (header, arrays), (own, more) = super().stored(), self._stored_origin()
        return header | own, arrays | more

    @classmethod
    def restore(cls, header: dict[str, Any], arrays: dict[str, Array]) -> Self:
        law = PredictiveController.restore(header, arrays).law
        return cls(law, _restored_origin(header, arrays))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.law, Origin(self.action_set, self.discount, self.fingerprints))


class _LoggedLoop(PredictiveLoop):
    agent: PredictivePolicy

    def step(self, reading: Any, applied: Any = None) -> Step:
        return self.agent._as_logged(super().step(reading, applied))


class PidPolicy(FittedAgent):
    """The PID controller that made a log. Its gains are in `law`, and its status is "ok"."""

    def __init__(
        self,
        law: PidLaw,
        names: tuple[str, ...],
        action_names: tuple[str, ...],
        info: dict[str, Any],
        origin: Origin,
    ) -> None:
        if law.proportional.shape != (len(action_names), len(names)):
            raise ValueError("the policy's names do not fit its law")
        self.law, self.names, self.action_names, self.info = law, names, action_names, info
        self.initial_memory = law.initial_memory
        self._adopt(origin)

    def update(self, reading: Floats, memory: Floats, applied: Array | None) -> tuple[Step, Floats]:
        action, memory = self.law.update(reading, memory, applied)
        return self._as_logged(Step(action, "ok", np.inf)), memory

    def stored(self) -> tuple[dict[str, Any], dict[str, Array]]:
        header, arrays = self._stored_origin()
        header |= {"law": "pid", "names": self.names, "action_names": self.action_names}
        return header | {"info": self.info}, arrays | vars(self.law)

    @classmethod
    def restore(cls, header: dict[str, Any], arrays: dict[str, Array]) -> Self:
        law = PidLaw(*(as_floats(arrays[field.name], field.name) for field in fields(PidLaw)))
        names, action_names = (tuple(map(str, header[key])) for key in ("names", "action_names"))
        info = {"problems": []} | header["info"]
        return cls(law, names, action_names, info, _restored_origin(header, arrays))

    def to_c(self, interface: "Interface") -> "Module":
        from kernelrl.export.pid import pid_module

        return pid_module(self.law, self.names, self.action_names, interface)

    def shrunk(self, budget: "Budget", seed: int) -> tuple[Self, "Shrinking"]:
        raise InputError(
            f"This policy is a PID controller of {budget.size(self):,} bytes, and cannot shrink to "
            f"{budget.most:,}. Raise max_bytes."
        )
