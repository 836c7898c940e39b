"""Try a new system's formulas at sampled states, to refuse early what would fail later."""

from typing import TYPE_CHECKING

import numpy as np

from kernelrl.errors import InputError
from kernelrl.systems.native import compile_terms

if TYPE_CHECKING:
    from kernelrl.systems.system import System

__all__ = ["check_soundness"]

_CHECKED_STATES = 512


def check_soundness(system: "System") -> None:
    """Refuse a model that is undefined, not periodic or not convex where it will be used."""
    e, rng = system.equations, np.random.default_rng(0)
    formulas = [(f"states.{n}.rate", t) for n, t in zip(system.state_names, e.rates, strict=True)]
    for name, row in zip(system.state_names, e.noise, strict=True):
        formulas += [(f"states.{name}.noise", term) for term in row]
    physical = len(formulas)
    formulas += [("cost", e.cost), *(("goal", term) for term in e.goal)]
    formulas += [(f"constraint {c!r}", h) for c, h in zip(e.labels, e.barriers, strict=True)]
    evaluate = compile_terms([*e.x, *e.u], [term for _, term in formulas])
    states = system.sample(_CHECKED_STATES, rng)
    controls = system.sample_controls(_CHECKED_STATES, rng)
    values = evaluate(states, controls)
    for i, j in np.argwhere(~np.isfinite(values))[:1]:
        raise InputError(
            f"{formulas[j][0]} is not a finite number at {system.describe(states[i])}. Narrow "
            "the ranges, or guard the formula with max() or where()."
        )
    for k in np.flatnonzero(system.periods):
        turned = evaluate(states + np.diag(system.periods)[k], controls)[:, :physical]
        change = np.abs(turned - values[:, :physical]).max(axis=0)
        for j in np.flatnonzero(~(change <= 1e-2 * np.abs(turned).max(axis=0)))[:1]:
            raise InputError(
                f"{formulas[j][0]} does not repeat over the range of {system.state_names[k]}, "
                'which is periodic. Make that range one whole period, such as ["-pi", "pi"].'
            )
    curvature = np.linalg.eigvalsh(system.cost_terms(states)[2])
    if (curvature < -1e-9 * np.abs(curvature).max()).any():
        raise InputError("cost must be convex in the controls; check its quadratic terms' signs.")
    if e.barriers and not (
        system.allows(states).any() or system.allows(system.sample(2**18)).any()
    ):
        raise InputError("constraints: no state within the ranges meets them all.")
