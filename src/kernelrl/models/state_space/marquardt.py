"""Levenberg-Marquardt for parameters that all records share, plus an initial state for each.

The normal equations are a block arrow. The initial states are eliminated record by record (a Schur
complement), so a step's time is linear in the number of records. The damping is scaled by the
diagonal and follows Nielsen's rule.
"""

from collections.abc import Callable
from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np
from scipy.linalg.lapack import dposv

from kernelrl.checks import Array, Floats

__all__ = ["Grams", "Minimum", "Normal", "minimise"]

_LEAST_DAMPING, _MOST_DAMPING = 1e-13, 1e6


class Trial(Protocol):
    """A point at which the cost is known. An infinite or NaN cost is refused."""

    @property
    def cost(self) -> float:
        """The sum of squares, or anything with the same gradient, such as a deviance."""


T = TypeVar("T", bound=Trial)


class Normal(NamedTuple):
    """JᵀJ and Jᵀe for q shared parameters and n of each of s records; a step δ takes Jδ off e."""

    shared: Floats  # (q, q)
    cross: Floats  # (s, n, q)
    local: Floats  # (s, n, n)
    shared_gradient: Floats  # (q,)
    local_gradient: Floats  # (s, n)
    floor: Floats = np.zeros(1)  # (q,), added to the diagonal that scales the damping

    def step(self, damping: float) -> tuple[Floats, Floats, float]:
        """Return the damped step of both kinds of parameter, and the fall in cost it promises."""
        q, n = len(self.shared), self.local.shape[1]
        local = self.local * (1 + damping * np.eye(n))
        both = np.concatenate([self.cross, self.local_gradient[..., None]], axis=2)
        solved = np.linalg.solve(local, both)
        removed = both.reshape(-1, q + 1).T @ solved.reshape(-1, q + 1)
        reduced, diagonal = self.shared - removed[:q, :q], self.shared.diagonal() + self.floor
        reduced.flat[:: q + 1] += damping * diagonal
        shared = self.shared_gradient - removed[:q, q]
        if q:
            _, shared, failed = dposv(reduced, shared)
            if failed:
                raise np.linalg.LinAlgError
        own = solved[..., q] - solved[..., :q] @ shared
        promise = shared @ (self.shared_gradient + damping * diagonal * shared)
        promise += np.vdot(own, self.local_gradient + damping * self.local.diagonal(0, 1, 2) * own)
        return shared, own, float(promise)

    def covariance(self) -> Array:
        """Return the shared parameters' covariance, if e has unit variance."""
        q, n = len(self.shared), self.local.shape[1]
        solved = np.linalg.solve(self.local * (1 + _LEAST_DAMPING * np.eye(n)), self.cross)
        reduced = (
            self.shared - self.cross.reshape(-1, q).T @ solved.reshape(-1, q) if q else self.shared
        )
        return np.linalg.inv(reduced + _LEAST_DAMPING * np.diag(self.shared.diagonal()))


class Grams(NamedTuple):
    """The Gram matrix of the columns (J, J_local, e), for q shared and n local parameters.

    Attributes:
        total: (q + n + 1, q + n + 1), summed over the records.
        local: (s, n, q + n + 1), each record's own rows of it.
    """

    total: Floats
    local: Floats

    def normal(
        self,
        precision: Floats,
        offset: Floats | float,
        local_precision: Floats,
        local_offset: Floats | float,
    ) -> Normal:
        """Add Gaussian priors with diagonal precisions. An offset is a mean minus the value now."""
        q, n = len(precision), len(local_precision)
        return Normal(
            self.total[:q, :q] + np.diag(precision),
            self.local[..., :q],
            self.local[..., q:-1] + local_precision * np.eye(n),
            self.total[:q, -1] + precision * offset,
            self.local[..., -1] + local_precision * local_offset,
        )

    def squares_after(self, shared: Floats, local: Floats) -> float:
        """Return |e - Jδ|² for a step δ of both kinds of parameter."""
        step = np.concatenate([shared, np.zeros(local.shape[1]), [-1.0]])
        own = np.einsum("si,sij,sj", local, self.local[..., len(shared) : -1], local)
        return float(step @ self.total @ step + 2 * np.vdot(local, self.local @ step) + own)


class Minimum(NamedTuple, Generic[T]):
    """Where `minimise` stopped. `normal` is from its last linearisation, if it could make one."""

    trial: T
    normal: Normal | None
    damping: float
    iterations: int


def minimise(
    evaluate: Callable[[Floats, Floats], T],
    linearise: Callable[[T], Normal],
    shared: Floats,
    local: Floats,
    iterations: int,
    tolerance: float,
    damping: float = 1e-4,
) -> Minimum[T]:
    """Descend until two steps running gain less than `tolerance` each, or none gains anything."""
    trial, normal, slow, done = evaluate(shared, local), None, 0, 0
    while done < iterations and slow < 2 and np.isfinite(trial.cost):
        latest, done, growth = linearise(trial), done + 1, 2.0
        if not (np.isfinite(latest.shared).all() and np.isfinite(latest.local).all()):
            break
        normal, gain = latest, 0.0
        while not gain > 0:
            if damping > _MOST_DAMPING:
                return Minimum(trial, normal, 1e-4, done)
            try:
                step, own, promise = normal.step(damping)
                proposal = evaluate(shared + step, local + own)
                gain = trial.cost - proposal.cost
            except np.linalg.LinAlgError:
                gain = 0.0
            if not gain > 0:
                damping, growth = damping * growth * 2, growth * 2
        factor = max(0.1, 1 - (2 * min(gain / max(promise, 1e-300), 1) - 1) ** 3)
        damping = max(damping * factor, _LEAST_DAMPING)
        trial, shared, local = proposal, shared + step, local + own
        slow = slow + 1 if gain < tolerance and promise < 10 * tolerance else 0
    return Minimum(trial, normal, damping, done)
