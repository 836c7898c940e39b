"""Choose a Gaussian process's widths, noise and amplitude by marginal likelihood.

Given the widths and the ratio of noise to amplitude, the best amplitude has a closed form. The
rest is a scan, which makes the result depend little on the first guess, and then a local search.
"""

from copy import copy
from dataclasses import replace
from typing import TypeVar

import numpy as np
from scipy.optimize import minimize

from kernelrl.checks import Array, Floats
from kernelrl.kernels import Kernel
from kernelrl.rkhs.cholesky import factorised, forward, noise_floor
from kernelrl.rkhs.functionals import gram
from kernelrl.rkhs.gaussian_process import ExactGP, SparseGP
from kernelrl.rkhs.learning import Batch
from kernelrl.rkhs.noise import as_noise

__all__ = ["MAX_TUNED", "tuned"]

GP = TypeVar("GP", ExactGP, SparseGP)

#: The likelihood is that of at most this many samples, in runs spread over the batch.
MAX_TUNED = 500
_RUN, _ANCHORS = 10, 100
_WIDTHS = np.log(4.0) * np.arange(-3, 6)  # as multiples of the given ones
_RATIOS = np.log([3e-7, 1e-4, 1e-2, 1])  # of the noise to the costs' prior deviation
_WIDTH_BOUNDS, _RATIO_BOUNDS = (-9.0, 9.0), (_RATIOS[0], np.log(100))


def tuned(kernel: Kernel, learner: GP, batch: Batch, separately: bool) -> tuple[Kernel, GP]:
    """Return the most likely kernel and learner. Widths keep their ratios unless `separately`."""
    evidence = _Evidence(kernel, learner, batch)
    if not evidence.targets.any():
        return kernel, learner
    best = min((np.array([r, w]) for w in _WIDTHS for r in _RATIOS), key=evidence.loss)
    best = _descend(evidence, best)
    if separately and np.size(kernel.width) > 1:
        best = _descend(evidence, np.r_[best[0], np.full(np.size(kernel.width), best[1])])
    _, amplitude, factor = evidence.profile(best)
    noise = evidence.shape * (amplitude * factor) ** (2 if evidence.shape.ndim == 2 else 1)
    return evidence.kernel_at(best), replace(learner, noise=noise[()], amplitude=amplitude)


class _Evidence:
    """The likelihood as a function of logarithms: the noise ratio, then the widths' multiples."""

    def __init__(self, kernel: Kernel, learner: ExactGP | SparseGP, batch: Batch) -> None:
        rows = _subset(batch)
        self.kernel, self.known = kernel, min(batch.known, _ANCHORS)
        self.functionals, self.targets = batch.functionals[rows], batch.targets[rows]
        given = as_noise(learner.noise, batch).variances.any()
        self.shape = np.asarray(learner.noise if given else 1.0, dtype=float)
        noise = as_noise(self.shape, batch)
        self.variances, self.off_diagonal = noise.variances[rows], np.zeros((len(rows), len(rows)))
        noise.add_off_diagonal(self.off_diagonal, rows)
        self.mean_variance = noise.variances[batch.known :].mean()

    def kernel_at(self, logs: Floats) -> Kernel:
        width = np.asarray(self.kernel.width) * np.exp(logs[1:] if len(logs) > 2 else logs[1])
        kernel = copy(self.kernel)
        kernel.width = width.tolist()  # A subclass's constructor may call it something else.
        return kernel

    def profile(self, logs: Floats) -> tuple[float, float, float]:
        """Return the loss, the best amplitude, and the noise over amplitude times its shape."""
        matrix = gram(self.kernel_at(logs), self.functionals, self.functionals)
        priors = np.maximum(matrix.diagonal(), 0.0)
        squared = np.exp(2 * logs[0]) * priors[self.known :].mean() / self.mean_variance
        matrix += squared * self.off_diagonal
        np.fill_diagonal(matrix, priors + noise_floor(priors, squared * self.variances))
        lower = factorised(matrix, priors)
        amplitude = float(np.sqrt(np.mean(forward(lower, self.targets) ** 2)))
        return np.log(amplitude * lower.diagonal()).mean(), amplitude, np.sqrt(squared)

    def loss(self, logs: Floats) -> float:
        """Return minus the log likelihood for each sample, but for a constant."""
        return self.profile(logs)[0]


def _descend(evidence: _Evidence, start: Floats) -> Floats:
    bounds = [_RATIO_BOUNDS] + [_WIDTH_BOUNDS] * (len(start) - 1)
    # Differences are taken over a long step, since the loss is rounded coarsely at low noise.
    options = {"eps": 1e-3, "ftol": 1e-5, "gtol": 1e-4, "maxfun": 30 * len(start), "maxls": 6}
    return minimize(evidence.loss, start, method="L-BFGS-B", bounds=bounds, options=options).x


def _subset(batch: Batch) -> Array:
    anchors = np.linspace(0, batch.known - 1, min(batch.known, _ANCHORS)).astype(int)
    if len(batch) - batch.known <= MAX_TUNED:
        return np.r_[anchors, batch.known : len(batch)]
    run = 1 if batch.links is None else _RUN
    starts = np.linspace(batch.known, len(batch) - run, MAX_TUNED // run).astype(int)
    return np.r_[anchors, (starts[:, None] + np.arange(run)).ravel()]
