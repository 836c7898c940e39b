"""The plant that simulations run: Runge-Kutta steps of the drift, with Euler-Maruyama noise."""

import math
from functools import reduce

import numpy as np

from kernelrl.checks import Floats
from kernelrl.errors import InputError
from kernelrl.models.symbolic.native import compile_terms
from kernelrl.models.symbolic.stepping import MOST_STEPS, advance, at, steps_needed
from kernelrl.models.symbolic.system import System
from kernelrl.models.symbolic.terms import OPERATIONS, apply, as_term, dot, variables

__all__ = ["Plant", "steps_per_sample"]

_ACCURACY = 1e-6  # of one sample's integration, as a share of the ranges
_ROUGH_ACCURACY = 1e-3  # what is asked instead of a model whose corners defeat the first


def steps_per_sample(system: System) -> int:
    """Return 2, or more if the system is too fast for Runge-Kutta steps of half a sample."""
    for accuracy in _ACCURACY, _ROUGH_ACCURACY:
        if (steps := steps_needed(system, system.sample_time, accuracy, least=2)) <= MOST_STEPS:
            return steps
    raise InputError(
        f"sample_time = {system.sample_time:g} is too long for these dynamics: {MOST_STEPS} "
        "integration steps do not follow them. Shorten it, or leave out the fastest states."
    )


class Plant:
    """Advances many states by one sample, in `steps` integration steps. The goal `stops` them."""

    def __init__(self, system: System, steps: int | None = None, stops: bool = True) -> None:
        self.system, self.steps = system, steps or steps_per_sample(system)
        e, h = system.equations, system.sample_time / self.steps
        push, draws = variables(len(e.x)), variables(len(e.noise[0]))
        [cost, weight], lowest = variables(2), variables(len(e.barriers))
        moved, paid = advance(system, e.x, e.u, h, push=push)
        moved = [y + math.sqrt(h) * dot(row, draws) for y, row in zip(moved, e.noise, strict=True)]
        over = reduce(
            OPERATIONS["logical_or"], [margin >= 0 for margin in e.goal if stops], as_term(0)
        )
        new = [apply("where", over, old, y) for old, y in zip(e.x, moved, strict=True)]
        carried = [cost + apply("where", over, 0, weight * paid)]
        carried.append(weight * math.exp(-e.discount_rate * h))
        carried += map(OPERATIONS["min"], lowest, at(system, e.barriers, new))
        inputs = [*e.x, cost, weight, *lowest, *e.u, *push, *draws]
        self._step, self._draws = compile_terms(inputs, [*new, *carried]), len(draws)

    def __call__(
        self,
        states: Floats,
        controls: Floats,
        rng: np.random.Generator | None = None,
        push: Floats | None = None,
    ) -> tuple[Floats, Floats, Floats]:
        """Return the next states, the discounted costs, and each barrier's least value on the way.

        Without `rng` there is no noise. `push` is added to the rates.
        """
        n, d = states.shape
        table = np.zeros((n, d + 2 + len(self.system.constraints)))
        table[:, :d], table[:, d + 1], table[:, d + 2 :] = states, 1.0, np.inf
        push, draws = np.zeros((n, d)) if push is None else push, np.zeros((n, self._draws))
        for _ in range(self.steps):
            if rng is not None:
                rng.standard_normal(out=draws)
            table = self._step(table, controls, push, draws)
        return table[:, :d], table[:, d], table[:, d + 2 :]
