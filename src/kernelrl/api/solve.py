"""From equations to a controller."""

from collections.abc import Callable, Mapping

import numpy as np
from numpy.typing import ArrayLike

from kernelrl.agents.controller import Controller
from kernelrl.api.methods import as_method
from kernelrl.archive import PathLike
from kernelrl.checks import as_count, as_effort
from kernelrl.errors import warn_of
from kernelrl.models.symbolic.system import System, as_plain_system, as_system
from kernelrl.solvers.optimal_control import stages

__all__ = ["solve"]


def solve(
    system: System | PathLike,
    *,
    seed: int = 0,
    effort: float = 1.0,
    method: str | None = None,
    disturbance: Mapping[str, float] | ArrayLike | None = None,
    progress: Callable[[float], None] | None = None,
) -> Controller:
    """Return a near-optimal controller that keeps the system's constraints.

    If the result is poor, a `ProblemWarning` and `controller.info["problems"]` say why.

    Args:
        system: a `System`, or the path of a system file.
        effort: scales the numbers of trajectories, local models and representatives. Below 1,
            stages that gain little are left out; the constraints are kept and checked all the same.
        method: "ctgp", "ctkf", "gptd" or "dtkf", for that policy iteration alone.
        disturbance: bounds that the `SafetyFilter` must withstand.
        progress: called with the fraction done.
    """
    system, rng = as_system(system), np.random.default_rng(as_count(seed, "seed", 0))
    effort = as_effort(effort)
    if method := as_method(method, "solve"):
        as_plain_system(system, f"method={method!r}, unlike the default,")
    law = stages.design(system, disturbance, effort, method, rng, progress or (lambda _: None))
    controller = Controller(law.laws, law.guard, law.info)
    controller.info["seed"] = int(seed)
    warn_of(controller.info["problems"])
    return controller
