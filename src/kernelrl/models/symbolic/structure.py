"""What keeps a system from being plain, and how to make one simpler by fixing its inputs."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from kernelrl.checks import as_floats
from kernelrl.errors import InputError, suggestion
from kernelrl.models.symbolic.calculus import degree, depends, jacobian
from kernelrl.models.symbolic.definition import Equations
from kernelrl.models.symbolic.native import compile_terms

__all__ = ["extensions", "is_affine", "with_constants"]

_POINTS = 512  # at which the cost's curvature is checked


def extensions(e: Equations) -> list[str]:
    """Return in words all that a plain system does not have."""
    found = {
        "signals": e.signals,
        "unknowns": e.unknowns,
        "sensors": e.sensors,
        "a slew limit": any(actuator.slew < math.inf for actuator in e.actuators),
        "a delay": any(actuator.delay for actuator in e.actuators),
        "a control with values": any(actuator.values for actuator in e.actuators),
        "a horizon": e.horizon < math.inf,
        "a final cost": not e.final_cost.equals(0),
        "steps in discrete time": e.discrete,
        "a cost on previous()": any(depends([e.cost], e.previous)),
        "rates that are not affine in the controls": not is_affine(e),
        "a cost that is not convex and quadratic in the controls": not _has_convex_cost(e),
    }
    return [name for name, present in found.items() if present]


def is_affine(e: Equations) -> bool:
    """Return whether the rates are affine in the controls."""
    return all(degree(rate, e.u) <= 1 for rate in e.rates)


def with_constants(e: Equations, values: Mapping[str, float]) -> Equations:
    """Return the equations with these values in place of the variables of these names."""
    known = {v.value: v for v in [e.time, *e.previous, *e.signals, *e.unknowns]}
    constants = {}
    for name, value in values.items():
        if name not in known:
            raise InputError(f"{name!r} is no signal or unknown.{suggestion(name, known)}")
        if (number := as_floats(value, name)).ndim:
            raise InputError(f"{name} must be one number, not {value!r}.")
        constants[known[name]] = float(number)
    signals, unknowns = (
        [i for i, variable in enumerate(group) if variable not in constants]
        for group in (e.signals, e.unknowns)
    )
    return replace(
        e.substituted(constants),
        signals=[e.signals[i] for i in signals],
        signal_ranges=e.signal_ranges[signals],
        unknowns=[e.unknowns[i] for i in unknowns],
        unknown_ranges=e.unknown_ranges[unknowns],
    )


def _has_convex_cost(e: Equations) -> bool:
    if degree(e.cost, e.u) > 2:
        return False
    hessian = [term for row in jacobian(jacobian([e.cost], e.u)[0], e.u) for term in row]
    values = compile_terms(e.variables, hessian)(e.draw(_POINTS))
    curvature = np.linalg.eigvalsh(np.nan_to_num(values).reshape(-1, len(e.u), len(e.u)))
    return not (curvature < -1e-9 * np.abs(curvature).max()).any()
