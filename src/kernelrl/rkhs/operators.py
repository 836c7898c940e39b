"""Bellman operators: each says which linear functional of the value function a sample observes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike

from kernelrl.checks import Floats, as_floats, as_rows, same_length
from kernelrl.compute.jit import compiled
from kernelrl.errors import InputError
from kernelrl.kernels import Kernel
from kernelrl.rkhs.cholesky import backward, factorised, forward
from kernelrl.rkhs.functionals import Functionals
from kernelrl.rkhs.learning import as_number, check_size

__all__ = ["MAX_EMBEDDED", "Embedding", "Generator", "MeanEmbedding", "Operator", "SampledStep"]

MAX_EMBEDDED = 4_000


class Operator:
    """The base of operators that are known at each sample from that sample's own dynamics."""

    #: The keywords that describe the dynamics. The first is required.
    dynamics: ClassVar[tuple[str, ...]]
    #: Maps checked states (n, d) and those keywords to n functionals.
    functionals: Callable[..., Functionals]


@dataclass(frozen=True)
class Generator(Operator):
    """U V = β V - h·∇V - tr(A ∇²V) / 2 for dx = h dt + η dw, where A = η η' and β = discount_rate.

    `drift` is h (n, d). `covariance` is A: (n, d, d), one matrix (d, d), or None without noise.
    """

    discount_rate: float = 0.1
    dynamics = ("drift", "covariance")

    def functionals(
        self, states: Floats, drift: ArrayLike, covariance: ArrayLike | None = None
    ) -> Functionals:
        n, d = states.shape
        h = as_rows(drift, "drift", d)
        same_length(states=states, drift=h)
        parts = [np.full((n, 1), as_number(self.discount_rate, "discount_rate")), -h]
        if covariance is not None and (A := _as_covariances(covariance, n, d)).any():
            parts.append(-0.5 * A.reshape(n, d * d))
        return Functionals(states[:, None], np.hstack(parts)[:, None])


@dataclass(frozen=True)
class SampledStep(Operator):
    """U V(x) = V(x) - γ V(x⁺) for one observed successor (remark E.1), where γ = discount.

    `next_states` is x⁺ (n, d). Where `terminated` is true, the successor has no value.
    """

    discount: float = 0.99
    dynamics = ("next_states", "terminated", "episodes")

    def functionals(
        self, states: Floats, next_states: ArrayLike, terminated: ArrayLike | None = None
    ) -> Functionals:
        successors, discounts = _as_steps(states, next_states, terminated, self.discount)
        factors = np.column_stack([np.ones(len(states)), -discounts])
        return Functionals(np.stack([states, successors], axis=1), factors[:, :, None])


@dataclass(frozen=True)
class MeanEmbedding:
    """U V(x) = V(x) - γ Σ_j α_j(x) V(x⁺_j), with weights learnt from all the transitions.

    α(x) = (K + ridge I)⁻¹ k(X, x) is the conditional mean embedding of Grünewälder et al. (ICML
    2012). With `contraction` it is divided by the sum of its absolute values, as they do. That
    makes the backup a contraction, but loses probability wherever some weights are negative, and
    so underestimates the value. By default the regression has an intercept instead, which makes
    the weights sum to 1.
    """

    discount: float = 0.99
    ridge: float = 0.1
    contraction: bool = False
    dynamics: ClassVar[tuple[str, ...]] = ("next_states", "terminated")

    def learn(
        self,
        kernel: Kernel,
        states: Floats,
        next_states: ArrayLike,
        terminated: ArrayLike | None = None,
    ) -> "Embedding":
        """Return the operator that these transitions imply."""
        check_size(len(states), MAX_EMBEDDED, "A mean embedding", "Use GPTD(coherence=0.95).")
        successors, discounts = _as_steps(states, next_states, terminated, self.discount)
        matrix = kernel(states)
        matrix[np.diag_indices_from(matrix)] += as_number(self.ridge, "ridge", ends=False)
        lower = factorised(matrix, np.ones(len(states)))
        return Embedding(kernel, states, successors, discounts, lower, self.contraction)


@dataclass(frozen=True)
class Embedding:
    """A learnt `MeanEmbedding`, which needs no further dynamics at any state."""

    kernel: Kernel
    states: Floats
    successors: Floats
    discounts: Floats
    lower: Floats
    contraction: bool

    def functionals(self, states: Floats) -> Functionals:
        weights = backward(self.lower, forward(self.lower, self.kernel(states, self.states).T)).T
        if self.contraction:
            weights /= np.maximum(np.abs(weights).sum(axis=1, keepdims=True), 1e-300)
        else:
            intercept = backward(self.lower, forward(self.lower, np.ones(len(self.lower))))
            weights += np.outer(1 - weights.sum(axis=1), intercept / intercept.sum())
        here = Functionals.values_at(states)
        return Functionals(here.points, here.factors, self.successors, -self.discounts * weights)


def _as_covariances(covariance: ArrayLike, n: int, d: int) -> Floats:
    A = as_floats(covariance, "covariance")
    if A.shape not in ((n, d, d), (d, d)):
        raise InputError(f"covariance must have shape {(n, d, d)} or {(d, d)}, not {A.shape}.")
    A = A.reshape(-1, d, d)
    if (row := _first_indefinite(A)) >= 0:
        raise InputError(
            f"covariance is not symmetric and positive semidefinite at row {row}. For "
            "dx = h dt + η dw, pass η η' and not η."
        )
    return np.broadcast_to(A, (n, d, d))


@compiled
def _first_indefinite(A: Floats) -> int:
    """Return the first matrix that is not a covariance to five digits, in any units, or -1."""
    L = np.empty(A.shape[1:])
    for row in range(len(A)):
        for i in range(len(L)):
            pivot = (1 + 1e-5) * A[row, i, i] + 1e-300
            for j in range(i):
                rest = A[row, i, j]
                if (rest - A[row, j, i]) ** 2 > 1e-10 * A[row, i, i] * A[row, j, j]:
                    return row
                for k in range(j):
                    rest -= L[i, k] * L[j, k]
                L[i, j] = rest / L[j, j]
                pivot -= L[i, j] ** 2
            if not pivot > 0:
                return row
            L[i, i] = np.sqrt(pivot)
    return -1


def _as_steps(
    states: Floats, next_states: ArrayLike, terminated: ArrayLike | None, discount: float
) -> tuple[Floats, Floats]:
    """Return the successors, and each one's discount: zero after termination."""
    successors = as_rows(next_states, "next_states", states.shape[1]).copy()
    ended = (
        np.zeros((len(states), 1)) if terminated is None else as_rows(terminated, "terminated", 1)
    )
    same_length(states=states, next_states=successors, terminated=ended)
    if not np.isin(ended, (0, 1)).all():
        raise InputError("terminated must be true or false for each sample.")
    return successors, as_number(discount, "discount", 0, 1) * (1 - ended[:, 0])
