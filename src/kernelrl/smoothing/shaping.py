"""Potential-based reward shaping (Ng, Harada and Russell, 1999) by a quadratic.

The rewards r + γ Φ(s') - Φ(s) have the same optimal policy as r, and the values V - Φ. Smoothing
blurs values over the kernel's width. With Φ near V there is less to blur, so wider kernels serve,
and they average out more noise.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from kernelrl.checks import Floats
from kernelrl.data.transitions import Transitions
from kernelrl.laws.smoother import Projection, Smoother

__all__ = ["Potential"]

_MOST_QUADRATIC = 16  # dimensions; beyond them the potential is linear


@dataclass(frozen=True, eq=False)
class Potential:
    """Φ = (1, z, z_i z_j for j ≤ i) · weights, where z = (x - offset) / spread.

    x is the state with each angle as a cosine and a sine, as in `Projection`.
    """

    periods: Floats
    offset: Floats
    spread: Floats
    weights: Floats

    @classmethod
    def zero(cls, data: Transitions) -> Self:
        x = Projection.plain(data.periods)(data.states)
        spread = np.where(np.ptp(x, axis=0) > 0, x.std(axis=0), 1.0)
        return cls(data.periods, x.mean(axis=0), spread, np.zeros(_terms(x[:1]).shape[1]))

    def __call__(self, states: Floats) -> Floats:
        return self._features(states) @ self.weights

    def rewards(self, data: Transitions, discount: float) -> Floats:
        """Return the shaped rewards. Φ is 0 after termination."""
        if not self.weights.any():
            return data.rewards
        ahead = np.where(data.terminated, 0.0, self(data.next_states))
        return data.rewards + discount * ahead - self(data.states)

    def fitted(self, states: Floats, values: Floats) -> Self:
        """Return the potential that fits these values best."""
        weights = np.linalg.lstsq(self._features(states), values, rcond=1e-3)[0]
        return replace(self, weights=weights.astype(float))

    def added_to(self, smoother: Smoother, columns: Floats) -> Smoother:
        """Return a kernel's average, with Φ times `columns` added to its outputs."""
        matrix, d = smoother.projection.matrix, len(self.offset)
        centred = Projection(self.periods, self.offset, matrix)
        centres = smoother.centres - (self.offset - smoother.projection.offset) @ matrix
        weights = self.weights * _terms(1 / (matrix.diagonal() * self.spread)[None])[0]
        constant, linear, quadratic = np.split(np.outer(weights, columns), [1, 1 + d])
        terms = {"linear": linear, "quadratic": quadratic if quadratic.any() else None}
        table = smoother.table + constant
        return Smoother(smoother.kernel, centred, centres, table, neighbors=None, **terms)

    def _features(self, states: Floats) -> Floats:
        return _terms((Projection.plain(self.periods)(states) - self.offset) / self.spread)


def _terms(z: Floats) -> Floats:
    i, j = np.tril_indices(z.shape[1] * (z.shape[1] <= _MOST_QUADRATIC))
    return np.column_stack([np.ones(len(z)), z, z[:, i] * z[:, j]])
