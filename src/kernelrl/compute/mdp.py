"""Solve a finite Markov decision process to a stated error bound.

Notation: S states, A actions, rewards r (S, A), discount γ < 1, and a matrix P with one row for
each pair (s, a), at s * A + a. Rows are non-negative and sum to at most 1; missing mass is
termination. A reward of -inf marks an action that is not available. The Bellman operator

    (T v)[s] = max_a r[s, a] + γ Σ_j P[s * A + a, j] v[j]

is a γ-contraction, so |T v - v*| <= γ / (1 - γ) |T v - v| in the sup norm, whatever produced v.
That bound is the stopping rule. Between backups the greedy policy is evaluated: by a few sweeps
while it still changes, and by a Krylov solve once it has all but settled.
"""

import warnings
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.errors import ConvergenceWarning

__all__ = ["Matrix", "Solution", "solve_mdp"]

_SWEEPS = 12
_SETTLED = 0.01  # the share of states whose action may still change before a Krylov solve
_KRYLOV_STEPS = 100


class Matrix(Protocol):
    """A NumPy array, `SparseRows`, or anything else that can pick rows and multiply a vector."""

    def __getitem__(self, rows: Array, /) -> Any: ...
    def __matmul__(self, values: Floats, /) -> Any: ...


@dataclass(frozen=True)
class Solution:
    """Action values (S, A) that are within `bound` of the optimal ones."""

    q_values: Floats
    bound: float
    converged: bool
    iterations: int

    @property
    def values(self) -> Floats:
        return self.q_values.max(axis=1)


def solve_mdp(
    transitions: Matrix,
    rewards: Floats,
    discount: float,
    *,
    tol: float = 1e-10,
    max_iter: int = 2000,
    start: Floats | None = None,
    warn: bool = True,
) -> Solution:
    """Return the optimal action values, to within `tol` times the largest value's size.

    `start` is a guess at the state values. If `max_iter` backups do not reach the bound, the
    result says so, and with `warn` so does a `ConvergenceWarning`.
    """
    states, actions = rewards.shape
    first_rows = np.arange(states) * actions
    values = np.zeros(states) if start is None else start
    rows = np.full(states, -1)
    for iteration in range(1, max_iter + 1):  # noqa: B007
        q_values = rewards + discount * (transitions @ values).reshape(states, actions)
        previous, rows = rows, first_rows + q_values.argmax(axis=1)
        improved = q_values.ravel()[rows]
        residual = float(np.abs(improved - values).max())
        bound = residual * discount / (1 - discount)
        size = float(np.abs(improved).max())
        converged = bound <= tol * size
        if converged or residual <= 4 * np.spacing(size):
            break
        changed = improved - q_values.ravel()[previous] > 1e-3 * residual
        chain, pay = transitions[rows], rewards.ravel()[rows]
        values = improved
        if changed.mean() <= _SETTLED:
            values = _krylov(chain, pay, discount, values, 1e-3 * residual)
        for _ in range(_SWEEPS):
            values = pay + discount * (chain @ values)
    if warn and not converged:
        warnings.warn(
            f"After {iteration} backups the values are within {bound:.1e}, not {tol * size:.1e}, "
            "of the optimum. Raise max_iter or tol, or lower the discount.",
            ConvergenceWarning,
            stacklevel=2,
        )
    return Solution(q_values, bound, converged, iteration)


def _krylov(chain: Matrix, pay: Floats, discount: float, guess: Floats, target: float) -> Floats:
    """Improve a guess at (I - γ P)^-1 pay by BiCGSTAB, or keep it if that does not help."""
    from scipy.sparse.linalg import LinearOperator, bicgstab

    system = LinearOperator((len(pay),) * 2, lambda v: v - discount * (chain @ v), dtype=float)
    error = pay - system @ guess
    unit = np.abs(error).max()
    if unit <= target:
        return guess
    with np.errstate(all="ignore"):
        step, _ = bicgstab(system, error / unit, rtol=target / unit, maxiter=_KRYLOV_STEPS)
        helped = np.abs(error / unit - system @ step).max() < 1
    return guess + unit * step if helped else guess
