"""The posterior of the chance of a rare, costly ending: Bayesian logistic regression.

A flexible fit would put the whole risk at the few places where an ending happened to be seen, and
a plan would steer around just those. Here the prior's scales are chosen by the marginal likelihood,
so the risk is a broad trend that goes on beyond the data unless the endings show it to be local.
With few endings the posterior is skewed, so it is drawn by elliptical slice sampling around
Laplace's approximation.
"""

from itertools import product
from typing import NamedTuple

import numpy as np
from scipy.linalg import cho_solve, cholesky, solve_triangular
from scipy.special import expit

from kernelrl.checks import Array, Floats
from kernelrl.models.regression.expansion import Expansion

__all__ = ["hazard_posterior"]

# Prior standard deviations of the weights. The inputs have about unit spread.
_LINEAR, _GAUSSIAN, _PRODUCT_SHARE = (1.5, 6.0), (0.3, 2.0, 12.0), 0.15
_INTERCEPT = 30.0
_NEWTON_STEPS = 40
_THINNING = 15


class _Laplace(NamedTuple):
    log_evidence: float
    mode: Floats
    factor: Floats  # upper, of the Hessian
    precisions: Floats


def hazard_posterior(
    basis: Expansion, inputs: Array, ended: Array, mass: Array, draws: int, rng: np.random.Generator
) -> tuple[Floats, Floats]:
    """Return the most probable weights (F,) of the log-odds, and draws (draws, F) less those."""
    features, fits = basis.features(inputs).astype(float), []
    for linear, gaussian in product(_LINEAR, _GAUSSIAN):
        ratio = (gaussian / linear) ** 2
        precisions = basis.penalties(ratio, ratio / _PRODUCT_SHARE**2) / gaussian**2
        precisions[0] = _INTERCEPT**-2
        fits.append(_laplace(features, ended, mass, precisions))
    _, mode, factor, precisions = max(fits, key=lambda fit: fit.log_evidence)
    centre = mode @ features

    def log_ratio(deviation: Floats, odds: Floats) -> float:
        """The posterior against its approximation, as if one more ending had been seen."""
        loss = _loss(mode + deviation, centre + odds, ended, mass, precisions)
        return float(((factor @ deviation) ** 2).sum() / 2 - loss + odds[ended].mean())

    deviation, odds, deviations = 0 * mode, 0 * centre, []
    for _ in range(draws * _THINNING):
        level = log_ratio(deviation, odds) + np.log(rng.random())
        axis = solve_triangular(factor, rng.standard_normal(len(mode)))
        along, angle = axis @ features, rng.uniform(0, 2 * np.pi)
        bracket = [angle - 2 * np.pi, angle]
        while True:
            c, s = np.cos(angle), np.sin(angle)
            if log_ratio(c * deviation + s * axis, c * odds + s * along) >= level:
                break
            bracket[int(angle > 0)] = angle
            angle = rng.uniform(bracket[0], bracket[1])
        deviation, odds = c * deviation + s * axis, c * odds + s * along
        deviations.append(deviation)
    return mode, np.array(deviations[_THINNING - 1 :: _THINNING])


def _loss(weights: Floats, odds: Floats, ended: Array, mass: Array, precisions: Floats) -> float:
    return float(mass @ (np.logaddexp(0, odds) - ended * odds) + precisions @ weights**2 / 2)


def _laplace(features: Floats, ended: Array, mass: Array, precisions: Floats) -> _Laplace:
    def loss(weights: Floats) -> float:
        return _loss(weights, weights @ features, ended, mass, precisions)

    weights = np.zeros(len(features))
    weights[0] = np.log(mass[ended].sum() / mass[~ended].sum())
    least = loss(weights)
    for _ in range(_NEWTON_STEPS):
        chances = expit(weights @ features)
        scaled = features * np.sqrt(mass * chances * (1 - chances))
        factor = cholesky(scaled @ scaled.T + np.diag(precisions))
        descent = features @ (mass * (ended - chances)) - precisions * weights
        step = cho_solve((factor, False), descent)
        if step @ descent < 0.02:
            break
        while (trial := loss(weights + step)) > least:
            step /= 2
        weights, least = weights + step, trial
    occam = np.log(precisions).sum() / 2 - np.log(factor.diagonal()).sum()
    return _Laplace(occam - least, weights, factor, precisions)
