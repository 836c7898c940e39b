"""The policies that policy iteration passes through, each behind the safety filter."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from kernelrl.checks import Floats, as_floats, as_queries, by_name
from kernelrl.errors import InputError
from kernelrl.laws.step import Step
from kernelrl.models.symbolic.system import System
from kernelrl.rkhs.estimator import ValueEstimator
from kernelrl.safety.filter import SafetyFilter

__all__ = ["GuardedPolicy", "as_guard"]


@dataclass(frozen=True)
class GuardedPolicy:
    """The safe controls nearest to a `nominal` policy's, or else the greedy ones (C.2).

    Greedy controls are best under `value`, or have the least immediate cost if there is none.
    """

    guard: SafetyFilter
    value: ValueEstimator | None = None
    nominal: Callable[[Floats], ArrayLike] | None = None

    def __call__(self, states: ArrayLike) -> Floats:
        """Return the controls: (n, m), or (m,) for one state."""
        return self.step(states).control

    def step(self, states: ArrayLike) -> Step:
        """Return the controls with the filter's status and margin."""
        system = self.guard.system
        rows, single = as_queries(by_name(states, system.state_names), len(system.low))
        rows, pick = system.wrap(rows), 0 if single else slice(None)
        if self.nominal is None:
            gradients = 0 * rows if self.value is None else _gradients(system, self.value, rows)
            return self.guard.greedy(rows[pick], gradients[pick])
        wanted = as_floats(self.nominal(rows), "The first policy's result")
        shape = len(rows), len(system.control_low)
        if shape not in (wanted.shape, (*wanted.shape, 1)):
            raise InputError(
                f"The first policy must map {len(rows)} states, one a row, to controls of shape "
                f"{shape}, not {wanted.shape}."
            )
        return self.guard(rows[pick], wanted.reshape(shape)[pick])


def _gradients(system: System, value: ValueEstimator, states: Floats) -> Floats:
    """Return ∇V, continued linearly along rays from the middle where a state is beyond its range.

    Nothing was learnt there, and the kernel's own extrapolation can destabilise a transient.
    """
    gradients = value.gradient(states)
    offsets = np.where(system.periods > 0, 0.0, states - (system.low + system.high) / 2)
    reach = np.abs(2 * offsets / system.span).max(axis=1, keepdims=True)
    if (out := reach[:, 0] > 1).any():
        middles = states[out] - offsets[out]
        inner, edge = value.gradient(middles), value.gradient(middles + offsets[out] / reach[out])
        gradients[out] = inner + reach[out] * (edge - inner)
    return gradients


def as_guard(system: System, barrier: bool | SafetyFilter) -> SafetyFilter:
    """Return the given filter or the system's own, or without `barrier` one for the actuators."""
    if isinstance(barrier, SafetyFilter):
        if barrier.system.to_json() != system.to_json():
            raise InputError("barrier is the filter of another system; pass True to build one.")
        return barrier
    if not barrier:
        system = System.of(replace(system.equations, barriers=[], labels=[]))
    return SafetyFilter(system)
