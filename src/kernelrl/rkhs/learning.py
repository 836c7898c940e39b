"""What operators hand to learners, what learners hand back, and checks that both share."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any, Protocol

import numpy as np

from kernelrl.checks import Floats
from kernelrl.errors import InputError
from kernelrl.kernels import Kernel
from kernelrl.rkhs.functionals import Functionals, gram, pieces

__all__ = ["Batch", "Fit", "Learner", "as_number", "check_size"]


@dataclass(frozen=True)
class Batch:
    """Observations functionals[i](V) = targets[i]: first `known` exact ones, then the samples.

    Attributes:
        spreads: None for independent noise. For correlated noise, each sample's noise variance in
            units of the learner's.
        links: with `spreads`, each sample's noise covariance with the sample before it, which for
            the first is the last of the previous batch.
    """

    functionals: Functionals
    targets: Floats
    known: int = 0
    spreads: Floats | None = None
    links: Floats | None = None

    def __len__(self) -> int:
        return len(self.targets)


@dataclass(frozen=True)
class Fit:
    """The estimate V = Σ_i coefficients[i] (basis[i] applied to the kernel's second argument)."""

    kernel: Kernel
    basis: Functionals
    coefficients: Floats

    def means(self, functionals: Functionals) -> Floats:
        """Return the functionals applied to the estimate."""
        means = np.empty(len(functionals))
        for rows in pieces(len(functionals)):
            means[rows] = gram(self.kernel, functionals[rows], self.basis) @ self.coefficients
        return means

    def deviations(self, functionals: Functionals) -> Floats:
        """Return their posterior standard deviations."""
        raise InputError("Only Gaussian processes give a standard deviation; use CTGP or GPTD.")


class Learner(Protocol):
    """A regression method. It holds settings only, and leaves an earlier fit as it was."""

    def learn(self, kernel: Kernel, batch: Batch, previous: Any = None) -> Fit:
        """Return the fit to this batch and to all that `previous` has seen."""
        ...


def as_number(
    value: object, name: str, low: float = 0.0, high: float = math.inf, *, ends: bool = True
) -> float:
    """Return a finite number between `low` and `high`, which count only with `ends`."""
    number = float(value) if isinstance(value, Real) else math.nan
    if not math.isfinite(number) or not (low <= number <= high if ends else low < number < high):
        above, below = ("at least", "at most") if ends else ("above", "below")
        limit = f" and {below} {high:g}" if high < math.inf else ""
        raise InputError(f"{name} must be a number {above} {low:g}{limit}, not {value!r}.")
    return number


def check_size(count: int, limit: int, holder: str, remedy: str) -> None:
    """Refuse more samples than a method's stated limit."""
    if count > limit:
        raise InputError(f"{holder} holds at most {limit:,} samples, not {count:,}. {remedy}")
