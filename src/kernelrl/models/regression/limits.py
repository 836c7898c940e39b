"""Known limits on the state, for a plan that will run behind a safety filter.

A step that ends at x is fined Σ_j max(-h_j(x), 0), with each barrier h_j in units of its spread
over the data. The fine is light and begins only at the limit, so a plan goes round what it cannot
pass and leans on the filter elsewhere. The filter makes it harmless to leave the data, so the
distance from them no longer counts against a plan.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.models.regression.expansion import Expansion, draw, products
from kernelrl.models.regression.model import RegressionModel
from kernelrl.models.regression.ridge import least_squares
from kernelrl.models.regression.samples import Whitening

__all__ = ["Barriers", "with_limits"]

#: Maps states (n, d) to values (n, c) that are all at least 0 within the limits.
Barriers = Callable[[Floats], Floats]

_FINE = 2.0  # typical rewards, for each spread beyond a limit
_POINTS, _CENTRES, _SCATTER = 4096, 32, 0.5
_HEADROOM = 0.2  # of the rewards' range, by which a plan may hope for more than was seen
_FURTHEST = 20.0  # spreads


def with_limits(
    model: RegressionModel,
    barriers: Barriers,
    whitening: Whitening,
    points: Array,
    rng: np.random.Generator,
) -> RegressionModel:
    """Return the model with fines, which are fitted to the barriers around the samples' points."""
    d = points.shape[1]
    points = draw(points, _POINTS, rng) + _SCATTER * rng.standard_normal((_POINTS, d))
    values = barriers(whitening.states(points)).clip(-1e100, 1e100)
    spreads = np.median(np.abs(values - np.median(values, axis=0)), axis=0)
    excesses = -np.clip(values / np.where(spreads > 0, spreads, 1.0), -_FURTHEST, _FURTHEST)
    basis = Expansion.over(points, np.eye(d), _CENTRES, rng, overlap=1.5, pairs=products(d, d))
    rewards = model.limits.reward
    return replace(
        model,
        fines=least_squares(basis, points, _FINE * excesses, 1e-5),
        limits=model.limits._replace(reward=rewards + _HEADROOM * (rewards - rewards[::-1])),
        usual_distance=1e9,
    )
