"""A PID controller with any number of readings and actions.

With r the reading (sensors, then signals) and z the integral, a step is

    z' = z + I (r, 1)          u = clip(z' + P r + D (r - r_before))

While an action is past a limit, its integral does not grow towards it (conditional integration).
An action other than its own that the plant really got shifts the integral by the difference, so
the transfer is bumpless. With none given, the first step takes z = Z (r, 1).
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kernelrl.checks import Array, Floats

__all__ = ["PidLaw"]


@dataclass(frozen=True, eq=False)
class PidLaw:
    """The gains P and D (m, d), I and Z (m, d + 1), and each action's limits (m, 2).

    Its memory is whether it has started, then z, the last action and the last reading.
    """

    proportional: Floats
    derivative: Floats
    integral: Floats
    initial: Floats
    limits: Floats

    def __post_init__(self) -> None:
        m, d = self.proportional.shape
        shapes = [part.shape for part in (self.derivative, self.integral, self.initial)]
        if shapes != [(m, d), (m, d + 1), (m, d + 1)] or self.limits.shape != (m, 2):
            raise ValueError("the gains of a PID controller do not fit together")

    @property
    def initial_memory(self) -> Floats:
        m, d = self.proportional.shape
        return np.zeros(1 + 2 * m + d)

    def with_setpoint(self, sensor: int, signal: int, logged: float) -> "PidLaw":
        """Return the law of that sensor's error from a signal, which so far stood at `logged`.

        It takes the place of a constant set-point, or of another signal.
        """
        proportional, integral = self.proportional.copy(), self.integral.copy()
        initial, holding = self.initial.copy(), integral[:, sensor] != 0
        others = holding[:, None] & (integral[:, :-1] == -integral[:, [sensor]])
        initial[:, -1] += (proportional[:, sensor] + (proportional * others).sum(axis=1)) * logged
        proportional[others], integral[:, :-1][others], integral[holding, -1] = 0, 0, 0
        proportional[:, signal], integral[:, signal] = (
            -proportional[:, sensor],
            -integral[:, sensor],
        )
        return replace(self, proportional=proportional, integral=integral, initial=initial)

    def update(
        self, reading: Floats, memory: Floats, applied: Array | None
    ) -> tuple[Floats, Floats]:
        """Return the action and the next memory, for one plant or with a row for each."""
        given = None if applied is None else applied.T
        action, following = self.formulas(reading.T, memory.T, given)
        return np.array(action).T, np.array(following).T

    def formulas(
        self, reading: Any, memory: Any, applied: Any = None
    ) -> tuple[list[Any], list[Any]]:
        """Do that on sequences of numbers, arrays or terms."""
        m, started = len(self.limits), memory[0] > 0
        integrals, lasts, before = memory[1 : 1 + m], memory[1 + m : 1 + 2 * m], memory[1 + 2 * m :]
        changes = [np.where(started, r - b, 0.0) for r, b in zip(reading, before, strict=True)]
        actions, totals = [], []
        for j, (low, high) in enumerate(self.limits.tolist()):
            direct = _dot(self.proportional[j], reading) + _dot(self.derivative[j], changes)
            growth, first = (
                _dot(gains[j], [*reading, 1.0]) for gains in (self.integral, self.initial)
            )
            total = integrals[j]
            if applied is not None:
                total, first = total + applied[j] - lasts[j], applied[j] - direct
            total = np.where(started, total, first)
            wish = total + growth + direct
            winding = ((wish > high) & (growth > 0)) | ((wish < low) & (growth < 0))
            totals.append(np.where(winding, total, total + growth))
            actions.append(np.clip(wish, low, high))
        return actions, [0.0 * reading[0] + 1.0, *totals, *actions, *reading]


def _dot(gains: Floats, values: Sequence[Any]) -> Any:
    return sum(gain * value for gain, value in zip(gains.tolist(), values, strict=True))
