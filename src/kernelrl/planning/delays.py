"""Notice dead time: an action whose effect shows only after the next step.

The state then lacks something that matters, and a plan on the model would be groundless.
"""

import numpy as np

from kernelrl.data.transitions import Transitions
from kernelrl.planning.expansion import Expansion, draw, products
from kernelrl.planning.regression import least_squares
from kernelrl.planning.samples import Frame
from kernelrl.policy.actions import ActionSet

__all__ = ["DELAY_ADVICE", "shows_delay"]

DELAY_ADVICE = (
    "the action before affects a step more than its own action does, so the state is incomplete. "
    "Add the earlier action to the state."
)
_MOST_SAMPLES, _LEAST_SAMPLES = 8000, 200


def shows_delay(data: Transitions, action_set: ActionSet, rng: np.random.Generator) -> bool:
    """Return whether the last action explains more of a fit's misses than this one moves."""
    data = data[:_MOST_SAMPLES]
    samples = Frame.of(data, action_set).samples(data)
    d, ends = samples.moves.shape[1], samples.points + samples.moves
    follows = (np.abs(samples.points[1:] - ends[:-1]).max(axis=1) < 1e-4) & ~samples.terminated[1:]
    rows = 1 + np.flatnonzero(follows)
    if len(rows) < _LEAST_SAMPLES:
        return False
    causes, k = samples[rows].causes(), samples.actions.shape[1]
    basis = Expansion.over(
        causes, np.eye(causes.shape[1]), 64, rng, overlap=1.6, pairs=products(d, causes.shape[1])
    )
    model = least_squares(basis, causes, samples.moves[rows], 1e-6)
    predicted = model(causes)
    misses, known = samples.moves[rows] - predicted, np.column_stack([causes, np.ones(len(rows))])
    before = samples.actions[rows - 1].astype(float)
    before -= known @ np.linalg.lstsq(known, before, rcond=1e-6)[0]
    before *= before.std(axis=0) > 1e-3  # otherwise the state holds it already
    late = (before @ np.linalg.lstsq(before, misses, rcond=1e-6)[0]).var(axis=0).sum()
    causes[:, d : d + k] = draw(samples.actions, len(rows), rng)
    prompt = (model(causes) - predicted).var(axis=0).sum() / 2
    return bool(late > max(prompt, 0.1 * misses.var(axis=0).sum()))
