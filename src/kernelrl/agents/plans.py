"""What a predictive controller means to do, and why."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from kernelrl.checks import Floats
from kernelrl.laws.step import Step
from kernelrl.models.symbolic.system import System
from kernelrl.solvers.predictive.law import Answers, PredictiveLaw
from kernelrl.solvers.predictive.step import STATUSES

__all__ = ["Plan"]

_REMARKS = {
    "infeasible": "No plan is sure to keep the constraints from here.",
    "missing": "A reading is missing, and the model stands in for it.",
    "lost": "A reading has been missing for longer than the model can stand in for it.",
    "outside": "The plant has left what its file declares.",
    "ended": "The horizon has passed.",
}


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """One decision. Print it for the same in words.

    Attributes:
        state, unknowns: the observer's estimates.
        target: the best equilibrium (x, u) for the present signals and estimates, if there is one.
        times: (k + 1,), from now. The first is when the new command begins to act.
        states: (k + 1, d), the forecast for those times.
        controls: (k, m), between them.
        constraint: the one with the least room for its size, or None.
    """

    system: System
    step: Step
    state: Floats
    unknowns: Floats
    target: Floats | None
    times: Floats
    states: Floats
    controls: Floats
    constraint: str | None
    cost_to_go: float

    @classmethod
    def of(cls, law: PredictiveLaw, memories: Floats, answers: Answers) -> Self:
        """Return the plan that the first of these memories holds."""
        system, d, m = law.system, len(law.system.low), len(law.system.control_low)
        estimate, target, nodes, points = (
            law.part(memories, name)[0].copy() for name in ("estimate", "target", "planned", "plan")
        )
        count, tightest = len(np.unique(nodes)), answers.tightest[0]
        status, margin = STATUSES[answers.statuses[0]], float(answers.margins[0])
        return cls(
            system=system,
            step=Step(answers.controls[0].copy(), status, margin),
            state=estimate[-d:],
            unknowns=estimate[: len(system.unknown_names)],
            target=target if law.tables.rests and system.horizon == np.inf else None,
            times=(nodes[:count] + law.tables.least_delay) * system.sample_time,
            states=points[:count, :d],
            controls=points[: count - 1, -m:],
            constraint=system.constraints[tightest] if tightest >= 0 else None,
            cost_to_go=float(answers.costs_to_go[0]),
        )

    def __repr__(self) -> str:
        system, (control, status, margin) = self.system, self.step
        known = _named(
            [*system.state_names, *system.unknown_names], np.r_[self.state, self.unknowns]
        )
        lines = [
            f"At {known} the controller applies {_named(system.control_names, control)} and "
            f"expects a cost of {self.cost_to_go:.4g}.",
            f"In {self.times[-1]:.4g} units of time it plans to be at "
            f"{system.describe(self.states[-1])}.",
        ]
        if self.target is not None:
            names = [*system.state_names, *system.control_names]
            lines.append(f"The best place to rest is {_named(names, self.target)}.")
        if status in _REMARKS:
            lines.append(_REMARKS[status])
        if self.constraint is not None:
            lines.append(f"The tightest constraint is {self.constraint!r}, by {margin:.3g}.")
        return "\n".join(lines)


def _named(names: list[str], values: Floats) -> str:
    return ", ".join(f"{name} = {value:.4g}" for name, value in zip(names, values, strict=True))
