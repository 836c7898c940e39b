"""Coordinates in which a cart that carries a swinging load is a plain mass.

A pole may swing over its cart for ever, so the cart never rests. Their common centre of mass does,
since only the controls change its momentum, and the cart is always within a known distance of it.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.models.symbolic.calculus import along, depends, jacobian
from kernelrl.models.symbolic.intervals import Interval, enclose, switches
from kernelrl.models.symbolic.native import compile_terms
from kernelrl.models.symbolic.system import System
from kernelrl.models.symbolic.terms import Term, apply, as_term, dot, in_order, substitute
from kernelrl.safety.terminal import FAR

__all__ = ["Chart", "charts"]

_ROUNDING = 1e-12  # of an acceleration


class Chart(NamedTuple):
    """A system in some coordinates."""

    system: System
    coordinates: list[Term]  # as terms in the states
    free: Array  # which are left to swing
    disturbance: Floats  # bounds on what it adds to their rates


def charts(system: System, disturbance: Floats) -> list[Chart]:
    """Return the system in its own states and, if it has any, with centres of mass in their place.

    A centre is p + Σ c sin(a) + Σ c cos(a), for a constrained position p and the angles a in the
    rates, whose second derivative is affine in the controls and does not depend on the states.
    Least squares finds c, and that identity must then hold to rounding at 256 random points.
    """
    e, d = system.equations, len(system.low)
    own = Chart(system, e.x, np.zeros(d, bool), disturbance)
    angles = {part.arguments[0] for part in in_order(e.rates) if part.operation in ("sin", "cos")}
    swung = [a for a, rate in zip(e.x, e.rates, strict=True) if a in angles and rate in e.x]
    waves = [apply(name, a) for a in swung for name in ("sin", "cos")]
    speeds = along(waves, e.x, e.rates)
    swinging = np.array(depends([*waves, *speeds], e.x))
    coordinates, rates, back = list(e.x), list(e.rates), {}
    for i in np.flatnonzero(depends(e.barriers, e.x) & ~swinging) if waves else ():
        j = next((j for j, x in enumerate(e.x) if x is e.rates[i]), None)
        if j is None or swinging[j] or e.periodic[i]:
            continue
        terms = [e.rates[j], *along(speeds, e.x, e.rates), *e.u, as_term(1)]
        if switches(
            [terms[0], *along(terms[:1], e.x, e.rates)]
        ):  # the identity needs analytic formulas
            continue
        values = compile_terms([*e.x, *e.u], terms)(
            system.sample(256), system.sample_controls(256, 1)
        )
        sizes = np.abs(values).max(axis=0) + 1e-300
        values /= sizes
        weights = np.linalg.lstsq(values[:, 1:], -values[:, 0])[0]
        weights[np.abs(weights) < _ROUNDING] = 0.0
        exact = np.abs(values[:, 0] + values[:, 1:] @ weights).max() < _ROUNDING
        arms, forces = np.split(weights * sizes[0] / sizes[1:], [len(waves)])
        if exact and arms.any():
            for k, shift in (i, dot(arms, waves)), (j, dot(arms, speeds)):
                coordinates[k], back[e.x[k]] = e.x[k] + shift, e.x[k] - shift
            rates[j] = -dot(forces, [*e.u, 1])
    if not back:
        return [own]
    rates = [f if x in back else substitute([f], back)[0] for x, f in zip(e.x, rates, strict=True)]
    centred = System.of(replace(e, rates=rates, barriers=substitute(e.barriers, back)))
    free = np.array(depends(list(back.values()), e.x)) & swinging
    anywhere = dict.fromkeys(e.x, Interval.around(0, FAR))
    slopes = [
        [a.magnitude.value for a in enclose(row, anywhere)] for row in jacobian(coordinates, e.x)
    ]
    return [own, Chart(centred, coordinates, free, np.array(slopes) @ disturbance)]
