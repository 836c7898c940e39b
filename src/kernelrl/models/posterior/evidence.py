"""Bayesian linear regression whose priors and noise are set by the marginal likelihood.

Each output is y = Φ w + ε, with ε ~ N(0, σ²) and independent weights w_f ~ N(0, a_f²). Features
come in groups that share an amplitude a. It is raised from a given floor by the fixed-point updates
of MacKay's evidence framework: a² ← |w|² / γ and σ² ← |y - Φ w|² / (n - γ), where γ counts the
weights that the data determine.
"""

from typing import NamedTuple

import numpy as np

from kernelrl.checks import Array, Floats

__all__ = ["Posterior", "Prior", "regress"]

_UPDATES = 5
_LEAST_VARIANCE = 1e-6  # of targets whose size is 1
_MOST_AMPLITUDE = 30.0


class Prior(NamedTuple):
    """Each feature's group (F,), and each group's least amplitude."""

    groups: Array
    floors: Floats


class Posterior(NamedTuple):
    """For c outputs: the weights' means (c, F) and covariances (c, F, F), γ, and log evidence."""

    means: Floats
    covariances: Floats
    determined: Floats
    evidence: float


def regress(
    features: Floats, targets: Floats, prior: Prior, precisions: Floats | None = None
) -> Posterior:
    """Fit targets (n, c) of about unit size. `precisions` (n, c) are 1 / σ², if that is known."""
    (n, c), known = targets.shape, precisions is not None
    if precisions is None:
        precisions, grams = np.ones((n, c)), (features.T @ features)[None]
    else:
        grams = np.array([features.T @ (features * column[:, None]) for column in precisions.T])
    products = (precisions * targets).T @ features
    members = np.eye(len(prior.floors))[prior.groups]
    amplitudes, variances = np.tile(np.maximum(prior.floors, 0.3), (c, 1)), np.ones(c)
    variances *= 1.0 if known else 0.01
    for update in range(_UPDATES + 1):
        scales = amplitudes[:, prior.groups]
        outer = scales[:, :, None] * scales[:, None]
        system = grams * outer / variances[:, None, None]
        system += np.eye(len(members)) * (1 + 1e-13 * system.max())  # The rest outweighs rounding.
        inverse = np.linalg.inv(system)
        means = np.einsum("cfg,cg->cf", inverse * outer, products) / variances[:, None]
        determined = 1 - np.einsum("cff->cf", inverse)
        squares = (precisions * (targets - features @ means.T) ** 2).sum(axis=0)
        if update < _UPDATES:
            wanted = np.sqrt(means**2 @ members / np.maximum(determined @ members, 1e-3))
            amplitudes = np.clip(wanted, prior.floors, _MOST_AMPLITUDE)
            if not known:
                left = np.maximum(n - determined.sum(axis=1), 1)
                variances = np.maximum(squares / left, _LEAST_VARIANCE)
    misfit = squares / variances + ((means / scales) ** 2).sum(axis=1)
    evidence = -0.5 * (misfit + n * np.log(variances) + np.linalg.slogdet(system)[1]).sum()
    return Posterior(means, inverse * outer, determined.sum(axis=1), float(evidence))
