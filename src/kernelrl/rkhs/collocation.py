"""Solve a Bellman equation U V = R that a model gives at any state, by one of the learners.

Each sampled equation is divided by its prior deviation, as a change of the clock's speed would do.
That leaves the solution as it is, and frees the learners' settings from the problem's units.

One width seldom serves both the bowl of a value function and its ridges. So kernels come in turn,
the widest first, and each learns what those before it left of the costs (multilevel collocation).
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from kernelrl.checks import Floats
from kernelrl.errors import InputError
from kernelrl.kernels import Kernel
from kernelrl.rkhs.functionals import Functionals, Representers, gram_diagonal
from kernelrl.rkhs.learning import Batch, Learner

__all__ = ["Multilevel", "collocate"]

_SLOWEST = 0.1  # of the usual deviation: near an equilibrium an equation says next to nothing


@dataclass(frozen=True)
class Multilevel:
    """A sum of functions, one for each kernel."""

    levels: tuple[Representers, ...]

    def values(self, states: Floats) -> Floats:
        return np.sum([level.values(states) for level in self.levels], axis=0)

    def gradients(self, states: Floats) -> Floats:
        return np.sum([level.gradients(states) for level in self.levels], axis=0)


def collocate(kernels: Iterable[Kernel], learner: Learner, batch: Batch) -> Iterator[Multilevel]:
    """Yield the estimate of the function that meets the batch's equations, after each kernel."""
    equations, left, estimate = batch.functionals, batch.targets, Multilevel(())
    for kernel in kernels:
        deviations = np.sqrt(gram_diagonal(kernel, equations))
        scales = deviations + _SLOWEST * deviations[batch.known :].mean() + 1e-100
        scales[: batch.known] = 1.0
        scaled = Functionals(equations.points, equations.factors / scales[:, None, None])
        fit = learner.learn(kernel, Batch(scaled, left / scales, batch.known))
        if not np.isfinite(fit.coefficients).all():
            raise InputError("The value function overflowed. Rescale the costs or the dynamics.")
        estimate = Multilevel((*estimate.levels, Representers(kernel, fit.basis, fit.coefficients)))
        yield estimate
        left = left - fit.means(equations)
