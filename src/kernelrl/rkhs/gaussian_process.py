"""Gaussian-process learners: exact, and on-line on a dictionary.

The prior is V ~ GP(0, amplitude² k). With G the Gram matrix of the observed functionals, Σ the
noise covariance over amplitude², and K a query's covariances with them (G.1 to G.5, E.17, E.18):

    mean = K (G + Σ)⁻¹ targets          variance = amplitude² (prior - K (G + Σ)⁻¹ K')

`noise` is a standard deviation, one for each sample of a batch, or a batch's covariance matrix.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg.lapack import dtpqrt

from kernelrl.checks import Floats
from kernelrl.compute.jit import vectorised
from kernelrl.errors import InputError
from kernelrl.kernels import Kernel
from kernelrl.rkhs.cholesky import backward, extended, forward, noise_floor
from kernelrl.rkhs.dictionary import admit
from kernelrl.rkhs.functionals import Functionals, gram, gram_diagonal, pieces
from kernelrl.rkhs.learning import Batch, Fit, as_number, check_size
from kernelrl.rkhs.noise import as_noise

__all__ = ["MAX_EXACT", "ExactGP", "Posterior", "SparseGP"]

MAX_EXACT = 10_000
_DICTIONARY_JITTER = 1e-12  # as a share of each member's prior variance


@dataclass(frozen=True)
class Posterior(Fit):
    """A fit with uncertainty. `lower` is the Cholesky factor of the basis's covariance."""

    lower: Floats
    amplitude: float
    log_likelihood: float

    def deviations(self, functionals: Functionals) -> Floats:
        variances = gram_diagonal(self.kernel, functionals)
        for rows in pieces(len(functionals)):
            cross = gram(self.kernel, functionals[rows], self.basis)
            variances[rows] -= self._explained(forward(self.lower, cross.T))
        return self.amplitude * np.sqrt(np.maximum(variances, 0.0))

    def _explained(self, features: Floats) -> Floats:
        return np.einsum("ij,ij->j", features, features)


@dataclass(frozen=True)
class _ExactPosterior(Posterior):
    targets: Floats


@dataclass(frozen=True)
class _SparsePosterior(Posterior):
    """In coordinates w = lower' coefficients, whose prior is white, the posterior is R w = r.

    Attributes:
        triangle: [[R, r], [0, ρ]], where ρ² is the least sum of squared, whitened errors.
        last: the last whitened sample, with its noise's standard deviation appended.
        log_scale: the log-determinant of the whitening, and the normal density's constants.
    """

    triangle: Floats
    last: Floats
    log_scale: float

    def _explained(self, features: Floats) -> Floats:
        doubt = forward(self.triangle[:-1, :-1].T, features)
        return super()._explained(features) - super()._explained(doubt)


@dataclass(frozen=True)
class ExactGP:
    """The exact posterior, in O(n³) time and O(n²) memory. A later batch extends the factor."""

    noise: ArrayLike = 0.1
    amplitude: float = 1.0

    def learn(
        self, kernel: Kernel, batch: Batch, previous: _ExactPosterior | None = None
    ) -> _ExactPosterior:
        new, amplitude = batch.functionals, as_number(self.amplitude, "amplitude", ends=False)
        old = previous.basis if previous else new[:0]
        remedy = "Pass coherence=0.95 for the sparse one, or use fewer samples."
        check_size(len(old) + len(new), MAX_EXACT, "An exact Gaussian process", remedy)
        noise = as_noise(self.noise, batch, amplitude)
        cross, corner = gram(kernel, old, new), gram(kernel, new, new)
        priors = np.maximum(corner.diagonal(), 0.0)
        np.fill_diagonal(corner, priors + noise_floor(priors, noise.variances))
        noise.add_off_diagonal(corner, np.arange(len(new)))
        cross[-1:, batch.known] += noise.links[batch.known]
        lower = extended(previous.lower if previous else np.empty((0, 0)), cross, corner, priors)
        targets = np.concatenate([previous.targets if previous else [], batch.targets])
        white = forward(lower, targets)
        misfit = float(white @ white) / amplitude**2
        likelihood = -0.5 * misfit - _log_scale(lower.diagonal(), amplitude)
        basis, coefficients = old.followed_by(new), backward(lower, white)
        return _ExactPosterior(kernel, basis, coefficients, lower, amplitude, likelihood, targets)


@dataclass(frozen=True)
class SparseGP:
    """The posterior when each sample is projected on a coherence dictionary of m members.

    A sample costs O(m²) and is then dropped. It is projected on the dictionary as that stands at
    the end of its batch, so larger batches lose a little less. Updates are orthogonal (a
    square-root information filter), which keeps them stable at very low noise.
    """

    noise: ArrayLike = 0.1
    amplitude: float = 1.0
    coherence: float = 0.95

    def learn(
        self, kernel: Kernel, batch: Batch, previous: _SparsePosterior | None = None
    ) -> _SparsePosterior:
        amplitude = as_number(self.amplitude, "amplitude", ends=False)
        noise = as_noise(self.noise, batch, amplitude)
        if noise.matrix is not None:
            raise InputError(
                "A noise matrix needs the exact Gaussian process; leave coherence out."
            )
        basis, lower, triangle, last = self._grown(kernel, batch, previous)
        log_scale = previous.log_scale if previous else 0.0
        for rows in pieces(len(batch), 1024):
            features = forward(lower, gram(kernel, batch.functionals[rows], basis).T).T
            table = np.ascontiguousarray(np.column_stack([features, batch.targets[rows]]))
            scales = noise_floor(np.einsum("ij,ij->i", features, features), noise.variances[rows])
            _whiten(table, scales, noise.links[rows], batch.known - rows.start, last)
            triangle = dtpqrt(0, min(64, len(triangle)), triangle, table)[0]
            log_scale += _log_scale(scales, amplitude)
        coefficients = backward(lower, backward(triangle[:-1, :-1].T, triangle[:-1, -1]))
        likelihood = -0.5 * (triangle[-1, -1] / amplitude) ** 2 - log_scale
        likelihood -= np.log(np.abs(triangle.diagonal()[:-1])).sum()
        return _SparsePosterior(
            kernel, basis, coefficients, lower, amplitude, likelihood, triangle, last, log_scale
        )

    def _grown(
        self, kernel: Kernel, batch: Batch, previous: _SparsePosterior | None
    ) -> tuple[Functionals, Floats, Floats, Floats]:
        """Return the dictionary and its factor, and the triangle and last sample widened to it."""
        old = previous.basis if previous else batch.functionals[:0]
        basis, _ = admit(kernel, old, batch, self.coherence)
        lower = previous.lower if previous else np.empty((0, 0))
        new, m = basis[len(old) :], len(basis)
        if len(new):
            corner = gram(kernel, new, new)
            priors = corner.diagonal().copy()
            np.fill_diagonal(corner, (1 + _DICTIONARY_JITTER) * priors)
            lower = extended(lower, gram(kernel, old, new), corner, priors)
        triangle, last = np.diag(np.r_[np.ones(m), 0.0]), np.r_[np.zeros(m + 1), 1.0]
        if previous:
            kept = np.r_[: len(old), m]
            triangle[np.ix_(kept, kept)] = previous.triangle
            last[np.r_[kept, m + 1]] = previous.last
        return basis, lower, triangle, last


def _log_scale(deviations: Floats, amplitude: float) -> float:
    return float(np.log(np.sqrt(2 * np.pi) * amplitude * deviations).sum())


@vectorised
def _whiten(table: Floats, scales: Floats, links: Floats, known: int, last: Floats) -> None:
    """Solve by the noise's bidiagonal Cholesky factor, whose diagonal replaces the variances."""
    for i in range(len(table)):
        share = links[i] / last[-1]
        scales[i] = np.sqrt(max(scales[i] - share**2, 1e-12 * scales[i]))
        for j in range(table.shape[1]):
            table[i, j] = (table[i, j] - share * last[j]) / scales[i]
        if i >= known:
            for j in range(table.shape[1]):
                last[j] = table[i, j]
            last[-1] = scales[i]
