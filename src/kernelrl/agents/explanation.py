"""Why a controller acts as it does in one state."""

from dataclasses import dataclass

import numpy as np

from kernelrl.checks import Floats
from kernelrl.laws.explanation import THIN_SUPPORT
from kernelrl.laws.step import Step
from kernelrl.models.symbolic.system import System
from kernelrl.safety.filter import SafetyFilter

__all__ = ["ControlExplanation", "tightest_constraint"]


@dataclass(frozen=True, eq=False, repr=False)
class ControlExplanation:
    """One decision. Print it for the same in words.

    Attributes:
        nominal: what the feedback law asks for, before the filter.
        step: what the filter makes of that.
        constraint: the one that comes nearest to breaking after this control, or None.
    """

    system: System
    state: Floats
    nominal: Floats
    step: Step
    constraint: str | None
    cost_to_go: float
    support: float

    def __repr__(self) -> str:
        control, status, margin = self.step
        far = ": far from where the solve looked" if self.support < THIN_SUPPORT else ""
        lines = [
            f"At {self.system.describe(self.state)} the controller applies {self._named(control)} "
            f"and expects a cost of {self.cost_to_go:.4g}. Its support is {self.support:.2f}{far}."
        ]
        if np.any(np.abs(control - self.nominal) > 1e-9 * self.system.control_span):
            lines.append(f"The safety filter overruled the law's {self._named(self.nominal)}.")
        if status != "ok":
            lines.append("No control is sure to keep the constraints from here.")
            lines.append(f"The one most at risk is {self.constraint!r}.")
        elif self.constraint is not None:
            lines.append(f"The tightest constraint is {self.constraint!r}, by {margin:.3g}.")
        return "\n".join(lines)

    def _named(self, control: Floats) -> str:
        pairs = zip(self.system.control_names, control, strict=True)
        return ", ".join(f"{name} = {value:.4g}" for name, value in pairs)


def tightest_constraint(guard: SafetyFilter, state: Floats, control: Floats) -> str | None:
    """Return the constraint with the least room for its size, under the backup that leaves most."""
    if not guard.backups:
        return None
    rollouts, row = guard.rollouts, (state[None], control[None], np.zeros(len(state)))
    ahead = [rollouts.margins(backup, *row) for backup in guard.backups]
    now = guard.system.barriers(state)
    rooms = [(ended[0], np.minimum(margins[0], now) / rollouts.sizes) for margins, ended in ahead]
    _, best = max(rooms, key=lambda room: (room[0] and room[1].min() >= 0, room[1].min()))
    return guard.system.constraints[int(best.argmin())]
