"""Learners that correct the estimate once for each sample, in order.

Both give the same result however the samples are split into batches. They treat a known value as
one more sample, and give no uncertainty.
"""

import warnings
from dataclasses import dataclass

import numpy as np

from kernelrl.checks import Array, Floats, as_count
from kernelrl.compute.jit import vectorised
from kernelrl.errors import ConvergenceWarning, InputError
from kernelrl.kernels import Kernel
from kernelrl.rkhs.cholesky import forward
from kernelrl.rkhs.dictionary import admit
from kernelrl.rkhs.functionals import gram, pieces
from kernelrl.rkhs.learning import Batch, Fit, as_number, check_size

__all__ = ["MAX_DESCENT", "GradientDescent", "NormalizedLMS"]

MAX_DESCENT = 100_000
_KEPT_ENTRIES = 10**7  # kernel values that later passes need not compute again


@dataclass(frozen=True)
class NormalizedLMS:
    """Kernel normalised least mean squares on a coherence dictionary.

    With κ the sample's kernel values against the dictionary, after the sample may have joined it,
    c += step · error · κ / (|κ|² + eps). Each batch is gone through `passes` times. A fixed step
    leaves the estimate at the mercy of the last few samples; with `anneal` it falls linearly from
    pass to pass, and the estimate settles at the fit of least normalised squared error.
    """

    step: float = 0.5
    coherence: float = 0.95
    eps: float = 1e-6
    passes: int = 1
    anneal: bool = False

    def learn(self, kernel: Kernel, batch: Batch, previous: Fit | None = None) -> Fit:
        step = as_number(self.step, "step", 0, 2, ends=False)
        eps = as_number(self.eps, "eps")
        old = previous or _nothing(kernel, batch)
        basis, joined = admit(kernel, old.basis, batch, self.coherence)
        coefficients = np.concatenate([old.coefficients, np.zeros(joined.sum())])
        sizes = len(old.basis) + np.cumsum(joined)
        passes = as_count(self.passes, "passes")
        kept: dict[int, Floats] = {}
        for sweep in range(passes):
            gain = step * (1 - sweep / passes) if self.anneal else step
            for rows in pieces(len(batch)):
                if (features := kept.get(rows.start)) is None:
                    features = gram(kernel, batch.functionals[rows], basis)
                    if passes > 1 and rows.stop * len(basis) <= _KEPT_ENTRIES:
                        kept[rows.start] = features
                _project(features, sizes[rows], batch.targets[rows], gain, eps, coefficients)
            sizes[:] = len(basis)
        return Fit(kernel, basis, coefficients)


@dataclass(frozen=True)
class GradientDescent:
    """On-line gradient descent on the squared error (E.13): R -= λ_n (R(x_n) - cost_n) κ(·, x_n).

    The step is λ_n = step / (1 + decay · n), with n counted from 0 over samples and passes. No
    update increases its own sample's error while λ_n κ(x_n, x_n) <= 2. Every sample is kept.
    """

    step: float = 0.5
    decay: float = 0.0
    passes: int = 1

    def learn(self, kernel: Kernel, batch: Batch, previous: Fit | None = None) -> Fit:
        step, decay = as_number(self.step, "step", ends=False), as_number(self.decay, "decay")
        passes = as_count(self.passes, "passes")
        old = previous or _nothing(kernel, batch)
        seen = len(old.basis)
        remedy = "Use DTKF or CTKF, which keep a small dictionary."
        check_size(seen + len(batch), MAX_DESCENT, "Gradient descent", remedy)
        basis = old.basis.followed_by(batch.functionals)
        coefficients = np.concatenate([old.coefficients, np.zeros(len(batch))])
        gain = 0.0
        for sweep in range(passes):
            for rows in pieces(len(batch), 256):
                own = slice(seen + rows.start, seen + rows.stop)
                used = slice(None if sweep else own.stop)
                matrix = gram(kernel, batch.functionals[rows], basis[used])
                errors = batch.targets[rows] - matrix @ coefficients[used]
                n = passes * seen + sweep * len(batch) + np.arange(rows.start, rows.stop)
                steps = step / (1 + decay * n)
                # Each update sees those before it, which is forward substitution.
                updates = matrix[:, own]
                gain = max(gain, (steps * updates.diagonal()).max())
                np.fill_diagonal(updates, 1 / steps)
                coefficients[own] += forward(updates, errors)
        if gain > 2:
            advice = f"Gradient descent overshoots; lower step to {step / gain:.2g}."
            if not np.isfinite(coefficients).all():
                raise InputError(advice)
            warnings.warn(advice, ConvergenceWarning, stacklevel=2)
        return Fit(kernel, basis, coefficients)


def _nothing(kernel: Kernel, batch: Batch) -> Fit:
    return Fit(kernel, batch.functionals[:0], np.zeros(0))


@vectorised
def _project(
    features: Floats, sizes: Array, targets: Floats, step: float, eps: float, coefficients: Floats
) -> None:
    for i in range(len(features)):
        error, norm = targets[i], eps
        for j in range(sizes[i]):
            error -= features[i, j] * coefficients[j]
            norm += features[i, j] ** 2
        if norm > 0:
            gain = step * error / norm
            for j in range(sizes[i]):
                coefficients[j] += gain * features[i, j]
