"""Find the columns that are angles, whether they wrap or wind without limit.

A column that fills a turn is tried as an angle: do its cosine and sine predict the steps and the
reward on held-out runs? If it winds, they must do better than the column itself; if it jumps by
the turn, about as well is enough.
"""

from collections.abc import Iterator

import numpy as np

from kernelrl.checks import Floats
from kernelrl.compute.points import wrapped
from kernelrl.data.transitions import Transitions
from kernelrl.laws.actions import ActionSet
from kernelrl.laws.smoother import Projection
from kernelrl.models.regression.relevance import held_out_errors, standardised
from kernelrl.models.regression.samples import at_most

__all__ = ["find_periods"]

_WINDING = 360.0, 2 * np.pi
_TURNS = (*_WINDING, 2.0, 1.0)
_FILLED = 0.9  # of a turn
_LONGEST_STEP = 0.3  # of a turn
_SMOOTH = 0.3  # the least correlation of one step with the next
_LEAST_SAMPLES, _MOST_SAMPLES = 200, 3000
_BETTER, _WORSE = 0.8, 2.0  # factors on a squared error
_NEGLIGIBLE = 1e-3  # of a variance


def find_periods(
    data: Transitions, action_set: ActionSet, found: Floats, rng: np.random.Generator
) -> Floats:
    """Return the data's own periods and any others. Those `found` before need only do no harm."""
    periods, going = data.periods.copy(), np.flatnonzero(~data.terminated)
    if len(going) < _LEAST_SAMPLES:
        return periods
    for j, turn, wraps in _suspects(data[going]):
        if periods[j]:
            continue
        some, seed = data[at_most(_MOST_SAMPLES, going, rng)], int(rng.integers(2**31))
        tried = np.where(np.arange(len(periods)) == j, turn, periods)
        plain, periodic = (_errors(some, action_set, p, tried, seed) for p in (periods, tried))
        ratios = periodic / plain
        helps = wraps or found[j] == turn or np.log(ratios).mean() < np.log(_BETTER)
        if helps and ratios.max() < _WORSE:
            periods = tried
    return periods


def _suspects(data: Transitions) -> Iterator[tuple[int, float, bool]]:
    """Yield the columns that move smoothly around a turn, that turn, and whether they wrap."""
    for j, (values, after) in enumerate(zip(data.states.T, data.next_states.T, strict=True)):
        span, bulk = np.ptp(values), np.ptp(np.quantile(values, [0.05, 0.95]))
        for turn in (turn for turn in _TURNS if span > _FILLED * turn):
            turns = (after - values) / turn
            jumps = np.round(turns)
            wraps = bool(jumps.any() and span <= 1.001 * turn)
            winds = turn in _WINDING and bulk > _FILLED * turn and not jumps.any()
            steps = turns - jumps
            smooth = steps[1:] @ steps[:-1] > _SMOOTH * (steps @ steps)
            if (wraps or winds) and smooth and np.abs(steps).max() < _LONGEST_STEP:
                yield j, turn, wraps


def _errors(
    data: Transitions, action_set: ActionSet, periods: Floats, wrapping: Floats, seed: int
) -> Floats:
    """Return the squared errors in each column's step and in the reward."""
    points = standardised(Projection.plain(periods)(data.states))
    inputs = np.hstack([points, action_set.encode(data.actions)])
    steps = wrapped(data.next_states - data.states, wrapping)
    outcomes, rng = (
        standardised(np.column_stack([steps, data.rewards])),
        np.random.default_rng(seed),
    )
    return held_out_errors(inputs, outcomes, points.shape[1], rng) + _NEGLIGIBLE
