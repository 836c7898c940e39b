"""What moved a log's actions: feedback, set-points, or something independent of the plant.

Only the independent part tells how the plant responds. Each test here is a linear regression on the
past, in standardised units.
"""

from itertools import product
from typing import NamedTuple

import numpy as np

from kernelrl.checks import Floats
from kernelrl.models.state_space.columns import Columns
from kernelrl.models.state_space.records import Records
from kernelrl.models.state_space.subspace import history, poles_for, regress, usable

__all__ = ["Excitation", "examine"]

_NONE_LEFT = 0.01  # the share of an action's surprises that feedback may leave unexplained
_COLLINEAR = 0.002  # the share of an action's variance that the other inputs may leave
_LEAST_SPELLS, _AGREEING = 4, 0.6  # pairs of spells that must show a threshold, and their share
_SIGNIFICANT = 30.0  # a deviance that chance does not reach


class Excitation(NamedTuple):
    """The findings. The lists hold positions among the inputs.

    Attributes:
        reaction: the share of the actions' surprises that follow from the readings'. It is 0 if it
            could be chance, and 1 if there is a set-point or an on/off controller.
        feedback: (actions, sensors), the sign with which an action clearly follows a reading, or 0.
        used: the inputs of the plant: every action, and the signals that move a sensor.
        setpoints: the signals that a controller made a sensor follow.
        still, bound, collinear: the actions that never move, that feedback alone explains, and
            that move as one with other inputs.
    """

    reaction: float
    feedback: Floats
    used: list[int]
    setpoints: list[int]
    still: list[int]
    bound: list[int]
    collinear: list[int]

    @property
    def unexcited(self) -> list[int]:
        """The actions whose effect the log cannot show."""
        return sorted({*self.still, *self.bound, *self.collinear})


class _Regressions:
    """Regressions on the recent and the distant past of chosen columns."""

    def __init__(self, records: Records) -> None:
        self.records, self.rows = records, np.flatnonzero(usable(records, 10))

    def past(self, values: Floats, present: bool = False) -> Floats:
        starts, slow = self.records.starts, poles_for(self.records)[:3][-1]
        parts = [history(values, starts, 0.0, 3), history(values, starts, slow or 0.5, 3)]
        return np.column_stack([*parts, values] if present else parts)

    def left(self, targets: Floats, *regressors: Floats) -> Floats:
        together = np.column_stack([*regressors, np.ones(len(targets))])
        return regress(together[self.rows], targets[self.rows]).residuals

    def deviance(self, without: Floats, with_: Floats) -> Floats:
        return len(self.rows) * np.log(_variance(without) / _variance(with_))


def examine(records: Records, columns: Columns) -> Excitation:
    """Examine standardised records."""
    actions, sensors, inputs = len(columns.action_names), columns.sensors, columns.inputs
    tests, y, u = _Regressions(records), records.filled, records.inputs[:, :actions]
    moving = [j for j in range(records.inputs.shape[1]) if np.ptp(records.inputs[:, j]) > 1e-9]
    signals = {j: tests.past(records.inputs[:, [j]], True) for j in moving if j >= actions}
    own, seen = tests.past(u), tests.past(y, present=True)

    def others(*omitted: int) -> list[Floats]:
        return [past for j, past in signals.items() if j not in omitted]

    unexplained, setpoints = tests.left(u, own, seen, *others()), []
    for j in signals:
        effect = tests.deviance(tests.left(u, own, seen, *others(j)), unexplained).max()
        raw = inputs.centre[j] + inputs.spread[j] * records.inputs[:, j]
        alone = effect > -len(tests.rows) * np.log(_NONE_LEFT)
        if effect > _SIGNIFICANT and _is_followed(raw, sensors.outward(y), records, alone):
            setpoints.append(j)
    plant, ignored = [own, tests.past(y)], list(setpoints)
    for j in sorted(signals.keys() - setpoints):
        causes = [tests.past(records.inputs[:, [k]]) for k in signals if k not in {*ignored, j}]
        with_ = tests.left(y, *plant, *causes, tests.past(records.inputs[:, [j]]))
        if tests.deviance(tests.left(y, *plant, *causes), with_).max() < _SIGNIFICANT / 2:
            ignored.append(j)
    used = [*range(actions), *(j for j in signals if j not in ignored)]
    surprises = _variance(tests.left(u, own))
    free = _variance(tests.left(u, own, seen, *others(*ignored)))
    varied = [j for j in moving if j < actions]
    relay = any(_is_relay(u[:, j], reading, records) for j in varied for reading in y.T)
    following = _correlations(tests, u, y, [own, *others()])
    share, chance = float((following**2).sum(axis=0).max()), _SIGNIFICANT / len(tests.rows)
    return Excitation(
        reaction=1.0 if setpoints or relay else share * (share > chance),
        feedback=np.sign(following[0]) * (following[0] ** 2 > chance / 2),
        used=used,
        setpoints=setpoints,
        still=[j for j in range(actions) if j not in moving],
        bound=[j for j in varied if free[j] < _NONE_LEFT * surprises[j]],
        collinear=[j for j in varied if _repeats(tests, j, used)],
    )


def _variance(residuals: Floats) -> Floats:
    return (residuals**2).mean(axis=0) + 1e-14


def _is_followed(signal: Floats, readings: Floats, records: Records, any_units: bool) -> bool:
    """Return whether some sensor follows the signal, at once or after a lag."""
    for lag in (0, 10, 30, 100):
        earlier = signal[records.earlier(lag), None]
        centred = readings - readings.mean(axis=0)
        spreads = earlier.std() * readings.std(axis=0) + 1e-300
        correlation = np.abs((earlier - earlier.mean()).T @ centred)[0] / len(signal) / spreads
        near = np.abs((readings - earlier).mean(axis=0)) < readings.std(axis=0)
        near &= readings.std(axis=0) > 0.3 * earlier.std()
        if ((near & (correlation > 0.1)) | (any_units & (correlation > 0.7))).any():
            return True
    return False


def _correlations(tests: _Regressions, u: Floats, y: Floats, known: list[Floats]) -> Floats:
    """Return how the actions' surprises follow the readings' by 0 to 2 rows (Granger causality).

    Both are clipped, since the steps of a set-point that was not logged would drown the rest. An
    action that is held is no surprise.
    """
    records, past = tests.records, tests.past(y)
    moved = (u != u[records.earlier(1)])[tests.rows]
    moves = _clipped(np.where(moved, tests.left(u, *known, past[records.earlier(2)]), 0))
    news = _clipped(tests.left(y, *known, past))
    count = len(news)
    return np.array([moves[lag:].T @ news[: count - lag] for lag in range(3)]) / count


def _is_relay(action: Floats, reading: Floats, records: Records) -> bool:
    """Return whether the action leaves some value when the reading first crosses a threshold.

    Two spells at that value then end at the same reading, though their lengths differ. Each is
    compared only with the next, since a set-point that was not logged may move the threshold.
    """
    changes = np.flatnonzero((np.diff(action, prepend=np.nan) != 0) | (records.ages == 0))
    spells = np.column_stack([changes[:-1], changes[1:]])[records.ages[changes[1:]] > 0]
    values, counts = np.unique(action[spells[:, 0]], return_counts=True)
    for value, sign in product(values[np.argsort(-counts)[:2]], (1, -1)):
        own = spells[action[spells[:, 0]] == value]
        before = np.maximum.reduceat(sign * reading, own.ravel())[::2]
        last = sign * reading[own[:, 1]]
        agree = np.maximum(before[1:], before[:-1]) < np.minimum(last[1:], last[:-1])
        agree = agree[np.abs(np.diff(own[:, 1] - own[:, 0])) > 1]
        if agree.sum() >= max(_LEAST_SPELLS, _AGREEING * len(agree)):
            return True
    return False


def _clipped(values: Floats) -> Floats:
    limits = [np.quantile(size[size > 0], 0.9) if size.any() else 0 for size in np.abs(values).T]
    kept = values.clip(-np.array(limits), limits)
    return (kept - kept.mean(axis=0)) / (kept.std(axis=0) + 1e-9)


def _repeats(tests: _Regressions, action: int, used: list[int]) -> bool:
    inputs = tests.records.inputs
    rest = inputs[:, [j for j in used if j != action]]
    return bool(_variance(tests.left(inputs[:, [action]], rest))[0] < _COLLINEAR)
