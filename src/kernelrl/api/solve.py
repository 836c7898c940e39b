"""From equations to a controller."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from kernelrl.agents.controller import Controller
from kernelrl.agents.offset_free import OffsetFreeController
from kernelrl.api.methods import as_method
from kernelrl.api.models import system_to_solve
from kernelrl.checks import as_count, as_effort
from kernelrl.errors import InputError, warn_of
from kernelrl.models.symbolic.system import System, as_plain_system, as_system
from kernelrl.solvers.optimal_control import stages

__all__ = ["solve"]


def solve(
    system: Any,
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
        system: a `System`, a model that `identify` fitted to one, or the path of either.
        effort: scales the numbers of trajectories, local models and representatives. Below 1,
            stages that gain little are left out; the constraints are kept and checked all the same.
        method: "ctgp", "ctkf", "gptd" or "dtkf", for that policy iteration alone.
        disturbance: bounds that the `SafetyFilter` must withstand.
        progress: called with the fraction done.
    """
    system, inherited = system_to_solve(system)
    system, rng = as_system(system), np.random.default_rng(as_count(seed, "seed", 0))
    effort = as_effort(effort)
    if method := as_method(method, "solve"):
        as_plain_system(system, f"method={method!r}, unlike the default,")
    report = progress or (lambda _: None)
    controller: Controller
    if system.plain:
        law, observer = stages.design(system, disturbance, effort, method, rng, report)
        controller = OffsetFreeController(law.laws, law.guard, law.info, observer=observer)
    else:
        controller = _predictive(system, disturbance, effort, rng, report)
    controller.info["seed"] = int(seed)
    controller.info["problems"] += inherited
    warn_of(controller.info["problems"])
    return controller


def _predictive(
    system: System,
    disturbance: Any,
    effort: float,
    rng: np.random.Generator,
    progress: Callable[[float], None],
) -> Any:
    from kernelrl.agents.predictive import PredictiveController
    from kernelrl.solvers.predictive.design import design

    if disturbance is not None and (not isinstance(disturbance, Mapping) or disturbance):
        raise InputError(
            f"disturbance= is not for a system with {', '.join(system.extensions)}. Add the term "
            "to the state's rate instead, and declare it with its range under [unknowns] if it is "
            "slow, under [signals] if it is measured, or as the state's noise."
        )
    return PredictiveController(design(system, rng, effort, progress))
