"""The plant that simulations run: Runge-Kutta steps of the drift, with Euler-Maruyama noise."""

import math
from collections.abc import Callable
from functools import reduce

import numpy as np

from kernelrl.checks import Floats
from kernelrl.errors import InputError
from kernelrl.models.symbolic.friction import advance_with_friction, sticking_states
from kernelrl.models.symbolic.native import compile_terms
from kernelrl.models.symbolic.stepping import MOST_STEPS, advance, steps_needed
from kernelrl.models.symbolic.system import System
from kernelrl.models.symbolic.terms import (
    OPERATIONS,
    Term,
    apply,
    as_term,
    dot,
    substitute,
    variables,
)

__all__ = ["Plant", "steps_per_sample"]

_ACCURACY = 1e-6  # of one sample's integration, as a share of the ranges
_ROUGH_ACCURACY = 1e-3  # what is asked instead of a model whose corners defeat the first
_MOST_SIMULATED = 512  # steps in a sample; a plant can afford more than a solver can
_FRICTION_STEPS = 8  # in a sample, since a body stops only at the end of a step


def steps_per_sample(system: System, most: int = MOST_STEPS) -> int:
    """Return 2, or up to `most` if Runge-Kutta steps of half a sample are too long."""
    for accuracy, limit in (_ACCURACY, MOST_STEPS), (_ROUGH_ACCURACY, most):
        if (steps := steps_needed(system, system.sample_time, accuracy, 2, limit)) <= limit:
            return steps
    raise InputError(
        f"sample_time = {system.sample_time:g} is too long for these dynamics: {most} "
        "integration steps do not follow them. Shorten it, or leave out the fastest states."
    )


class Plant:
    """Advances many states by one sample, in `steps` integration steps.

    The goal `stops` them, and with `friction` a state sticks where dry friction can hold it.
    `method` replaces the integrator: from a step's length to the next state and its cost.
    """

    def __init__(
        self,
        system: System,
        steps: int | None = None,
        stops: bool = True,
        friction: bool = False,
        method: Callable[[float], tuple[list[Term], Term]] | None = None,
    ) -> None:
        e = system.equations
        sticking = sticking_states(e) if friction else []
        steps = steps or max(
            steps_per_sample(system, _MOST_SIMULATED), _FRICTION_STEPS * bool(sticking)
        )
        self.system, self.steps = system, 1 if e.discrete else steps
        h, push, draws = e.sample_time / self.steps, variables(len(e.x)), variables(len(e.noise[0]))
        [cost, weight], lowest = variables(2), variables(len(e.barriers))
        if method is not None:
            moved, paid = method(h)
        elif sticking:
            moved, paid = advance_with_friction(system, h, sticking, push)
        else:
            moved, paid = advance(system, e.x, e.u, h, push=push)
        spread = 1.0 if e.discrete else math.sqrt(h)
        moved = [y + spread * dot(row, draws) for y, row in zip(moved, e.noise, strict=True)]
        over = reduce(
            OPERATIONS["logical_or"], [margin >= 0 for margin in e.goal if stops], as_term(0)
        )
        new = [apply("where", over, old, y) for old, y in zip(e.x, moved, strict=True)]
        later = apply("where", over, e.time, e.time + h)
        barriers = substitute(e.barriers, dict(zip([*e.x, e.time], [*new, later], strict=True)))
        carried = [cost + apply("where", over, 0, weight * paid)]
        carried += [weight * math.exp(-e.discount_rate * h), later]
        carried += map(OPERATIONS["min"], lowest, barriers)
        self._others = e.variables[len(e.ranges) : -1]
        inputs = [*e.x, cost, weight, e.time, *lowest, *e.u, *self._others, *push, *draws]
        self._step, self._draws = compile_terms(inputs, [*new, *carried]), len(draws)

    def __call__(
        self,
        states: Floats,
        controls: Floats,
        rng: np.random.Generator | None = None,
        push: Floats | None = None,
        others: Floats | None = None,
    ) -> tuple[Floats, Floats, Floats]:
        """Return the next states, the discounted costs, and each barrier's least value on the way.

        Without `rng` there is no noise. `push` is added to the rates. `others` are the rest of the
        `Equations.variables`, from the signals to the time; a plain system needs none.
        """
        n, d = states.shape
        others = np.zeros((n, len(self._others) + 1)) if others is None else others
        table = np.full((n, d + 3 + len(self.system.constraints)), np.inf)
        table[:, :d], table[:, d : d + 2], table[:, d + 2] = states, (0.0, 1.0), others[:, -1]
        push, draws = np.zeros((n, d)) if push is None else push, np.zeros((n, self._draws))
        for _ in range(self.steps):
            if rng is not None:
                rng.standard_normal(out=draws)
            table = self._step(table, controls, others[:, :-1], push, draws)
        return table[:, :d], table[:, d], table[:, d + 3 :]
