"""Find the columns that are angles, whether they wrap or wind without limit.

A column that fills a turn is tried as an angle: do its cosine and sine predict the steps and the
reward on held-out runs? If it jumps by the turn, doing no harm to a quick kernel fit is enough. If
it winds, they must also beat the column itself under a network.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from kernelrl.checks import Floats
from kernelrl.compute.points import wrapped
from kernelrl.data.transitions import Transitions
from kernelrl.laws.actions import ActionSet
from kernelrl.laws.smoother import Projection
from kernelrl.models.regression.descent import fit_network
from kernelrl.models.regression.relevance import held_out_errors, standardised
from kernelrl.models.regression.samples import at_most

__all__ = ["find_periods"]

_WINDING = 360.0, 2 * np.pi
_TURNS = (*_WINDING, 2.0, 1.0)
_FILLED = 0.9  # of a turn
_LONGEST_STEP = 0.3  # of a turn
_SMOOTH = 0.3  # the least correlation of one step with the next
_LEAST_SAMPLES, _MOST_SAMPLES = 200, 3000
_CLEARLY, _HARMFUL = 2.0, 4.0  # factors on a squared error
_WIDTH, _STEPS = 32, 400
_NEGLIGIBLE = 1e-3  # of a variance


class _Regression(NamedTuple):
    """Each column's step and the reward, as outcomes of a state of d numbers and the action."""

    inputs: Floats
    outcomes: Floats
    d: int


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
        both = [_regression(some, action_set, each, tried) for each in (periods, tried)]
        if _ratios(_kernel_errors, both, seed).max() > _HARMFUL:
            continue
        if not (wraps or found[j] == turn):
            ratios = _ratios(_network_errors, both, seed)
            if ratios.min() > 1 / _CLEARLY or ratios.max() > _CLEARLY or ratios.prod() > 1:
                continue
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


def _regression(
    data: Transitions, action_set: ActionSet, periods: Floats, wrapping: Floats
) -> _Regression:
    points = standardised(Projection.plain(periods)(data.states))
    steps = wrapped(data.next_states - data.states, wrapping)
    inputs = np.hstack([points, action_set.encode(data.actions)])
    return _Regression(inputs, standardised(np.column_stack([steps, data.rewards])), len(points.T))


def _ratios(errors: Callable[..., Floats], both: list[_Regression], seed: int) -> Floats:
    """Return each outcome's squared error with the angle, against that without."""
    plain, periodic = (errors(each, np.random.default_rng(seed)) + _NEGLIGIBLE for each in both)
    return periodic / plain


def _kernel_errors(regression: _Regression, rng: np.random.Generator) -> Floats:
    return held_out_errors(*regression, rng)


def _network_errors(regression: _Regression, rng: np.random.Generator) -> Floats:
    """Hold out four long stretches, since it is on another turn that an angle helps."""
    inputs, outcomes, _ = regression
    held = np.arange(len(inputs)) * 16 // len(inputs) % 4 == 1
    network = fit_network(inputs[~held], outcomes[~held], _WIDTH, _STEPS, rng)
    return np.abs(network(inputs[held]) - outcomes[held]).mean(axis=0) ** 2
