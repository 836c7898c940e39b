"""Connect any controller to a simulated plant: an agent, a filtered law or a plain function."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kernelrl.checks import Array, Floats, as_floats
from kernelrl.errors import InputError
from kernelrl.models.symbolic.system import System

__all__ = ["Decide", "decider", "settling_time"]

#: From the readings (n, r) and the commands that were accepted last, or None if those were its own,
#: to the new commands (n, m) and their statuses, (n,) or one for all.
Decide = Callable[[Floats, Floats | None], tuple[Floats, Array]]


def decider(system: System, controller: Any, batched: bool) -> Decide:
    """Return the controller as a fresh loop around n plants of this system."""
    own = getattr(controller, "system", None)
    if hasattr(controller, "start") and hasattr(controller, "action_names"):
        return _of_agent(system, controller, own)
    if isinstance(own, System) and hasattr(controller, "step"):
        if (own.reading_names, own.control_names) != (system.reading_names, system.control_names):
            raise InputError(f"The controller is for {own!r}, but the system is {system!r}.")
        controller, batched = controller.step, True
    if not callable(controller):
        raise InputError(f"controller must be an agent or a function, not {controller!r}.")

    def decide(readings: Floats, _: Floats | None) -> tuple[Floats, Array]:
        answers = [controller(readings)] if batched else list(map(controller, readings))
        return _unpacked(answers, len(readings), len(system.control_names))

    return decide


def settling_time(controller: Any) -> float | None:
    """Return how long a controller's solve found that its runs take to settle, if it says."""
    info = getattr(controller, "info", None)
    duration = info.get("duration") if isinstance(info, dict) else None
    return float(duration) if isinstance(duration, int | float) and duration > 0 else None


def _of_agent(system: System, agent: Any, own: Any) -> Decide:
    """Match names. Only an agent that has no system and shares no name goes by the order."""
    columns = _places(agent.names, system.reading_names, own is None)
    outputs = _places(system.control_names, agent.action_names, own is None)
    if columns is None or outputs is None or len(outputs) != len(agent.action_names):
        origin = "" if own is None else f"The controller is for {own!r}. "
        raise InputError(
            f"{origin}It turns {list(agent.names)} into {list(agent.action_names)}, but the "
            f"system gives {system.reading_names} and takes {system.control_names}."
        )
    loop, back = agent.start(), np.argsort(outputs)

    def decide(readings: Floats, applied: Floats | None) -> tuple[Floats, Array]:
        step = loop.step(
            readings.take(columns, axis=1), None if applied is None else applied[:, back]
        )
        controls, statuses = _unpacked([step], len(readings), len(back))
        return controls.take(outputs, axis=1), statuses

    return decide


def _places(wanted: Sequence[str], offered: Sequence[str], by_order: bool) -> list[int] | None:
    if set(wanted) <= set(offered):
        return [list(offered).index(name) for name in wanted]
    if by_order and len(wanted) == len(offered) and set(wanted).isdisjoint(offered):
        return list(range(len(wanted)))
    return None


def _unpacked(answers: list[Any], count: int, width: int) -> tuple[Floats, Array]:
    controls = as_floats([getattr(a, "control", a) for a in answers], "the controller's answer")
    if controls.size != count * width:
        raise InputError(f"The controller must give {width} control(s) for each reading.")
    statuses = np.ravel([getattr(answer, "status", "ok") for answer in answers])
    return controls.reshape(count, width), statuses
