"""Wild readings. Oracle: the rows at which they were planted."""

import numpy as np
import pytest

import kernelrl as krl
from kernelrl.data.outliers import find_outliers

RNG = np.random.default_rng(0)
CALM = 60 + RNG.normal(size=1001)


def planted(values, rows, value):
    values = values.copy()
    values[rows] = value
    return values


def found(readings, actions=CALM[1:], rewards=CALM[1:]):
    return find_outliers(krl.Transitions(readings[:-1], actions, rewards, readings[1:]))


@pytest.mark.parametrize(
    ("rows", "value"),
    [
        ([400], -9999),
        ([400], 0),
        ([5, 900], [32767, -999.9]),
        (range(300, 450), 65535),
        ([7], 3e38),
    ],
)
@pytest.mark.parametrize("readings", [CALM, CALM.round()], ids=["fine", "coarse"])
def test_the_steps_into_and_out_of_a_wild_reading_are_found(readings, rows, value):
    assert set(found(planted(readings, rows, value)).rows) == {*rows, *(row - 1 for row in rows)}


REAL = {
    "a breakdown": planted(CALM, range(500, 520), 0),
    "a switch of 16 bits": planted(0 * CALM, range(0, 1000, 5), 65535),
    "a rare flag": planted(0 * CALM, [10, 500], 1),
    "rain": RNG.exponential(size=1001) ** 3 * (RNG.random(1001) < 0.1),
    "a runaway": 1.02 ** np.arange(1001),
    "settling": 0.3 ** (np.arange(1001) % 250),
    "a count that passes 999": np.arange(1001.0),
}


@pytest.mark.parametrize("values", REAL.values(), ids=REAL)
def test_real_extremes_stay(values):
    assert not len(found(values, values[1:], values[1:]).rows)


def test_a_lone_windfall_is_wild():
    assert found(CALM, rewards=planted(CALM[1:], [3], 1e6)).rows.tolist() == [3]


def test_a_rare_loss_stays_unless_it_is_a_code():
    assert not len(found(CALM, rewards=planted(CALM[1:], [3], -1e5)).rows)
    outliers = found(CALM, rewards=planted(CALM[1:], [3], -9999))
    assert (outliers.examples, outliers.losses) == (["reward is -9999 at row 3"], True)
