"""Find whether the observation leaves something out, and how much history makes up for it.

Lags help to predict any smooth motion that a model fits badly. So they count only if they also beat
a network without lags on its own training steps, which no hidden state would let it fit.
"""

from itertools import permutations
from operator import attrgetter

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.compute.points import wrapped
from kernelrl.data.transitions import Transitions
from kernelrl.laws.actions import ActionSet
from kernelrl.laws.history import History, ages_in
from kernelrl.laws.smoother import Projection
from kernelrl.models.regression.descent import fit_network
from kernelrl.models.regression.relevance import held_out_errors, standardised
from kernelrl.models.regression.samples import at_most

__all__ = ["find_history"]

_LEAST_SAMPLES, _MOST_SAMPLES = 250, 3000
_DEPTHS = (0, 1), (0, 2), (1, 1), (0, 3), (0, 4), (2, 2), (0, 6), (1, 4), (3, 3), (0, 8), (3, 8)
_SETTLING = 3  # steps, before which the lags of readings are made up
_MOST_DIMENSIONS = 32
_NEGLIGIBLE = 0.005  # of a step's variance
_CLEARLY, _NEARLY = 4.0, 1.5  # factors on a squared error
_WIDTH, _STEPS = 64, 500


def find_history(
    data: Transitions, action_set: ActionSet, known: History, rng: np.random.Generator
) -> History:
    """Return the `known` history, unless a longer one clearly predicts better."""
    d, usable = len(data.names), np.flatnonzero(~data.terminated & (ages_in(data) >= _SETTLING))
    longer = [
        history
        for history in (History(max(r, known.readings), max(a, known.actions)) for r, a in _DEPTHS)
        if history != known and history.width(d, action_set) <= _MOST_DIMENSIONS
    ]
    if len(usable) < _LEAST_SAMPLES or not longer:
        return known
    rows, seed = at_most(_MOST_SAMPLES, usable, rng), int(rng.integers(2**31))
    steps = standardised(wrapped(data.next_states - data.states, data.periods)[rows])

    def inputs(history: History) -> Floats:
        """Return the reading and the action, and then the lags."""
        stacked = history.of(data, action_set)[rows]
        parts = (
            Projection.plain(stacked.periods[part])(np.ascontiguousarray(stacked.states[:, part]))
            for part in ([slice(d), slice(d, None)] if history else [slice(d)])
        )
        return standardised(np.hstack([next(parts), action_set.encode(stacked.actions), *parts]))

    def errors(history: History) -> Floats:
        width = d + int(np.count_nonzero(data.periods))
        rng, present = np.random.default_rng(seed), width + action_set.width
        return held_out_errors(inputs(history), steps, width, rng, present) + _NEGLIGIBLE / _CLEARLY

    plain = errors(known)
    if plain.max() < 2 * _NEGLIGIBLE:
        return known
    # Not all lags may fit at once. The most readings show a hidden state, and actions a dead time.
    longest = dict.fromkeys(
        max(longer, key=attrgetter(*order)) for order in permutations(["readings", "actions"])
    )
    best = min(map(errors, longest), key=lambda each: (each / plain).min())
    if not (suspects := plain > _CLEARLY * best).any():
        return known
    points = inputs(known)
    fitted = _typical(fit_network(points, steps, _WIDTH, _STEPS, rng)(points) - steps)
    if not (suspects := suspects & (fitted > _CLEARLY * best)).any():
        return known
    return next(h for h in longer if (errors(h) <= _NEARLY * best)[suspects].all())


def _typical(misses: Array) -> Floats:
    """Return squared errors as `Regression` measures them."""
    return (np.minimum(np.abs(misses), 2.0) ** 1.5).mean(axis=0) ** (2 / 1.5)
