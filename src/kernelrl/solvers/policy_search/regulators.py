"""Linear-quadratic regulators (LQR) for a linear fit of the samples.

Balancing and hovering need precise gains in many dimensions, which a Riccati equation gives at
once. The right cost is unknown, so several are tried: the reward's own quadratic, the distance
from where episodes start, and a blend, each with three prices on the action.
"""

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.compute.lqr import finite_horizon_lqr
from kernelrl.models.regression.ensemble import Ensemble
from kernelrl.models.regression.samples import at_most

__all__ = ["regulators"]

_PRICES = np.array([0.3, 10.0, 300.0])
_MOST_SWEEPS = 150
_DISCRETE_GAIN = 3.0


def regulators(ensemble: Ensemble) -> Floats:
    """Return linear policies (9, k, d + 1), whose scores are gains @ (point, 1)."""
    samples, spans = ensemble.samples, ensemble.action_set.table
    d, k = samples.increments.shape[1], ensemble.action_set.width
    rows = at_most(5000, np.flatnonzero(~samples.terminated), ensemble.rng)
    if not len(rows):
        return np.zeros((1, k, d + 1))
    rest = np.concatenate([np.full(b - a, 0 if ranged else 1 / (b - a)) for a, b, ranged in spans])
    x = np.column_stack([samples.points[rows], np.ones(len(rows)), samples.actions[rows] - rest])
    step = np.eye(d + 1, d + 1 + k)  # maps (point, 1, action) to the next (point, 1)
    step[:d] += _central_fit(x, samples.increments[rows], x[:, :d]).T
    own = _reward_cost(x[:, : d + 1], samples.rewards[rows])
    away = np.column_stack([np.eye(d), -samples.points[samples.firsts].mean(axis=0)])
    costs = np.stack([own + 1e-3 * away.T @ away, own + 0.1 * away.T @ away, away.T @ away])
    costs, effect = np.repeat(costs, len(_PRICES), axis=0), step[:d, d + 1 :]
    stage = np.zeros((len(costs), d + 1 + k, d + 1 + k))
    stage[:, : d + 1, : d + 1] = costs
    prices = np.tile(_PRICES, 3)[:, None, None] * effect.T @ costs[:, :d, :d] @ effect
    stage[:, d + 1 :, d + 1 :] = prices + (1e-6 * (effect**2).sum() + 1e-12) * np.eye(k)
    horizon = min(ensemble.horizon, _MOST_SWEEPS)
    _, gains, curvature = finite_horizon_lqr(step, stage, ensemble.discount, horizon)
    for first, stop, continuous in spans:
        if not continuous:
            part = slice(first, stop)
            gains[:, part] = _nearest_choice(gains[:, part], curvature[:, part, part], rest[part])
    return np.clip(np.nan_to_num(gains), -1e4, 1e4)


def _central_fit(features: Floats, targets: Array, points: Floats) -> Floats:
    """Least squares that favours the middle of the data, where a regulator spends its time."""
    weights = 1 / (points.shape[1] + (points**2).sum(axis=1, keepdims=True)) ** 2
    weighted = features * (weights / weights.sum())
    gram = weighted.T @ features + 1e-6 * np.eye(features.shape[1])
    return np.linalg.solve(gram, weighted.T @ targets)


def _reward_cost(x: Floats, rewards: Array) -> Floats:
    """Return the convex part of a quadratic form in x = (point, 1) that fits minus the reward."""
    i, j = np.triu_indices(x.shape[1])
    if len(i) > len(x) / 3:
        i, j = i[(i == j) | (j == x.shape[1] - 1)], j[(i == j) | (j == x.shape[1] - 1)]
    form = np.zeros((x.shape[1],) * 2)
    form[i, j] = _central_fit(x[:, i] * x[:, j], -rewards, x[:, :-1]) / 2
    form += form.T.copy()
    values, vectors = np.linalg.eigh(form[:-1, :-1])
    form[:-1, :-1] = (vectors * np.maximum(values, 0)) @ vectors.T
    return form / (np.maximum(values, 0).mean() + 1e-4)


def _nearest_choice(gains: Floats, curvature: Floats, rest: Floats) -> Floats:
    """Score each one-hot action by how near, in cost, it is to the regulator's fractional one."""
    choices = np.eye(len(rest)) - rest
    scores = 2 * choices @ curvature @ gains
    scores[:, :, -1] -= np.einsum("ai,cij,aj->ca", choices, curvature, choices)
    scores -= scores.mean(axis=1, keepdims=True)
    sizes = np.sqrt((scores[:, :, :-1] ** 2).sum(axis=2).mean(axis=1)) + 1e-30
    return scores * (_DISCRETE_GAIN / sizes)[:, None, None]
