"""Dry friction: rates that jump where their own state is 0, and so can hold it there.

Runge-Kutta steps across such a jump chatter, and a body that should stick creeps. So a step keeps
the direction in which it began, and a state that crosses 0 stops there. It moves again once the
rate just beside 0 leads away, which is Filippov's solution.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from kernelrl.models.symbolic.calculus import depends
from kernelrl.models.symbolic.definition import Equations
from kernelrl.models.symbolic.intervals import switches
from kernelrl.models.symbolic.native import compile_terms
from kernelrl.models.symbolic.stepping import advance
from kernelrl.models.symbolic.system import System
from kernelrl.models.symbolic.terms import Term, apply, substitute, variables

__all__ = ["advance_with_friction", "sticking_states"]

_HAIR = 1e-100  # a speed that is all but 0, at which the friction has its full size


def sticking_states(e: Equations) -> list[int]:
    """Return the places of the states whose rate drops as they pass 0."""
    if e.discrete:
        return []
    jumping = [i for i, x in enumerate(e.x) if depends(switches([e.rates[i]]), [x])[0]]
    if not jumping:
        return []
    sides = compile_terms(e.variables, [rate for i in jumping for rate in _beside(e, i)])
    above, below = sides(e.draw(32)).reshape(32, -1, 2).T
    drops = (below - above > 1e-9 * (np.abs(above) + np.abs(below) + _HAIR**0.25)).any(axis=1)
    return [i for i, flag in zip(jumping, drops, strict=True) if flag]


def advance_with_friction(
    system: System, duration: float, sticking: Sequence[int], push: Sequence[Term]
) -> tuple[list[Term], Term]:
    """Return what `advance` does for one step, with the `sticking` states held where they stop."""
    e = system.equations
    ways = dict(zip(sticking, variables(len(sticking)), strict=True))  # -1, 0 or 1
    onward = {e.x[i]: way * apply("max", way * e.x[i], _HAIR) for i, way in ways.items()}
    rates = [rate + extra for rate, extra in zip(substitute(e.rates, onward), push, strict=True)]
    rates = [abs(ways[i]) * rate if i in ways else rate for i, rate in enumerate(rates)]
    moved, paid = advance(System.of(replace(e, rates=rates)), e.x, e.u, duration)
    directions = {}
    for i, way in ways.items():
        above, below = (rate + push[i] for rate in _beside(e, i))
        leaving = apply("where", above > 0, 1, -(below < 0))
        directions[way] = apply("where", abs(e.x[i]) > 0, apply("sign", e.x[i]), leaving)
        moved[i] = apply("where", way * moved[i] > 0, moved[i], 0)
    *moved, paid = substitute([*moved, paid], directions)
    return moved, paid


def _beside(e: Equations, i: int) -> list[Term]:
    """Return a state's rate just above 0 and just below."""
    return [substitute([e.rates[i]], {e.x[i]: side})[0] for side in (_HAIR, -_HAIR)]
