"""Learn where episodes terminate, and what the last step pays.

Both are functions of the action and of the state that the dynamics predict. Limits and goals are
usually simple shapes in the next state, and a log need not hold the state after a last step.
"""

import numpy as np

from kernelrl.checks import Array
from kernelrl.planning.choices import Examples, fit_choices
from kernelrl.planning.expansion import Expansion
from kernelrl.planning.regression import Ridge
from kernelrl.planning.samples import Samples, at_most

__all__ = ["learn_endings"]

_CENTRES = 64
_MOST_ENDINGS, _MOST_OTHERS = 1500, 3000
_PENALTY = 0.06
_TWO_CLASSES = np.array([[0, 2, 0]])


def learn_endings(
    samples: Samples, dynamics: Expansion, rng: np.random.Generator
) -> tuple[Expansion, Array]:
    """Return the function (log-odds, final reward), and the inputs that it was fitted on."""
    d, terminated = samples.moves.shape[1], samples.terminated
    endings = at_most(_MOST_ENDINGS, np.flatnonzero(terminated), rng)
    # The steps just before an ending say most about where the boundary lies, so all of them count.
    close = np.zeros(len(samples), dtype=bool)
    close[np.maximum(endings[:, None] - np.arange(1, 4), 0)] = True
    others = np.flatnonzero(~terminated & ~close)
    groups = endings, np.flatnonzero(close & ~terminated), at_most(_MOST_OTHERS, others, rng)
    totals, sizes = [terminated.sum(), len(groups[1]), len(others)], list(map(len, groups))
    rows = np.concatenate(groups)
    inputs = samples.inputs[rows]
    inputs[:, :d] += dynamics(inputs)[:, :d]
    metric = np.diag(np.where(np.arange(inputs.shape[1]) < d, 1.0, 0.5))
    basis = Expansion.over(
        inputs, metric, _CENTRES, rng, overlap=1.0, quadratic=d * terminated.any()
    )
    weights = np.zeros((len(basis.weights), 2))
    weights[0, 0] = 30.0 if terminated.all() else -30.0
    if terminated.any() and not terminated.all():
        mass = np.repeat(np.divide(totals, np.maximum(sizes, 1)), sizes)
        examples = Examples(inputs, np.eye(2)[terminated[rows] * 1], mass)
        weights[0, 0] = np.log((~terminated).sum() / terminated.sum())
        start, penalties = basis.with_weights(weights), _PENALTY * basis.penalties(1e-2)
        penalties[0] = 1e-6
        weights = np.diff(fit_choices(start, _TWO_CLASSES, examples, penalties, 12).weights) * [
            1,
            0,
        ]
    if terminated.any():
        weights[:, 1] = _final_rewards(basis, inputs[: len(endings)], samples.rewards[endings])
    return basis.with_weights(weights), inputs


def _final_rewards(basis: Expansion, inputs: Array, rewards: Array) -> Array:
    weights, unit = np.zeros(len(basis.weights)), rewards.std(dtype=float)
    if unit > 0:
        targets = (rewards - rewards.mean(dtype=float))[:, None] / unit
        weights = (
            unit * Ridge.of(basis, inputs, targets, np.ones(len(inputs))).function().weights[:, 0]
        )
    weights[0] += rewards.mean(dtype=float)
    return weights
