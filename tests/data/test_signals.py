"""Signals, limits, previous(), logs without a reward, and records with holes."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kernelrl as krl
from kernelrl.data.records import records_of

LOG = {"Temp": [1, 2, 4, 7, 11], "valve": [5.5, 7.5, 6.5, 6.5, 0], "Temp SP": [3, 3, 9, 9, 8]}
ROLES = {"state": "temp", "action": "valve", "signal": "temp_sp", "verbose": False}
REWARD = "-(next(TEMP) - temp_sp)**2 - (valve - previous(valve))**2"


def test_signals_and_previous_match_a_sum_by_hand():
    data = krl.read_transitions(LOG, reward=REWARD, limits="Valve=0:100", **ROLES)
    assert data.rewards.tolist() == [-1, -1 - 4, -4 - 1, -4]
    assert (data.names, data.signal_names) == (("temp",), ("temp_sp",))
    assert data.signals.T.tolist() == [[3, 3, 9, 9]]
    assert data.reward_formula == REWARD.replace("TEMP", "temp")
    assert data[1:].limits == {"valve": (0, 100)}
    seen = data.with_signals_as_states()
    assert seen.names == ("temp", "temp_sp")
    assert seen.next_states.tolist() == [[2, 3], [4, 9], [7, 9], [11, 8]]


def test_a_reward_of_columns_that_a_policy_lacks_is_not_known():
    data = krl.read_transitions(LOG, reward=REWARD, **ROLES | {"signal": None})
    assert data.reward_formula is None
    assert "signal=" in " ".join(data.reading["notes"])


def test_signals_and_limits_survive_writing(tmp_path):
    data = krl.read_transitions(LOG, limits={"valve": (0, 100)}, **ROLES)
    krl.write_transitions(data, tmp_path / "log.csv")
    again = krl.read_transitions(tmp_path / "log.csv", verbose=False)
    assert_array_equal(again.signals, data.signals)
    assert (again.limits, again.rewarded) == (data.limits, False)
    with pytest.raises(krl.InputError, match=r"log\.csv: no column .* reward.*--track temp"):
        krl.fit(again)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"signal": "valve"}, "'valve' is a signal, and also"),
        ({"signal": "temp_pv"}, "signal names 'temp_pv', but there is no such column"),
        ({"limits": {"temp": (0, 1)}}, "not among the actions"),
        ({"limits": {"valve": (1, 0)}}, "must be low and high"),
        ({"limits": {"valve": (0, np.inf)}}, "limits of valve"),
        ({"limits": "valve=100"}, "valve=0:100"),
        ({"reward": "previous(valve + 1)"}, r"previous\(\) takes one name"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(krl.InputError, match=message):
        krl.read_transitions(LOG, **ROLES | options)


def test_a_record_runs_on_through_missing_and_wild_readings_but_not_through_a_gap():
    time = np.delete(np.arange(101.0), 70)
    temp, valve, aim = np.sin(time), np.cos(time), time // 10
    temp[[10, 11, 12, 14, 40]] = np.nan
    log = {"time": time, "temp": temp.copy(), "valve": valve, "temp_sp": aim.copy()}
    log["temp"][50], log["temp_sp"][25], temp[50] = -9999, np.nan, np.nan
    first, second = records_of(krl.read_transitions(log, **ROLES))
    assert_array_equal(first.readings[:, 0], temp[:70])
    assert_array_equal(first.inputs[:-1], np.column_stack([valve, aim])[:69])
    assert_array_equal(second.readings[:, 0], temp[70:])


def every(rows, values):
    return np.where(np.arange(len(values)) % rows, np.nan, values)


@pytest.mark.parametrize("rows", [2, 5])
def test_a_slow_sensor_is_held_in_the_transitions_and_blank_in_the_record(rows):
    temp, valve = every(rows, np.sin(np.arange(61.0)).round()), np.cos(np.arange(61.0))
    data = krl.read_transitions({"temp": temp, "valve": valve, "temp_sp": 0 * valve}, **ROLES)
    assert data.reading["slow"] == {"temp": rows}
    assert_array_equal(data.states[:, 0], temp[:60:rows].repeat(rows))
    assert_array_equal(records_of(data)[0].readings[:, 0], temp)  # with the equal readings too


def test_a_slow_column_is_held_neither_through_an_outage_nor_across_a_gap():
    index = np.arange(60.0)
    log = {"time": index + 9 * (index > 41), "temp": every(5, index), "valve": every(3, index)}
    log["temp"][[15, 20]] = np.nan
    data = krl.read_transitions(log | {"temp_sp": every(10, index)}, **ROLES)
    assert data.rows.tolist() == [*range(16), *range(25, 41), *range(50, 59)]
    assert_array_equal(data.actions, data.rows // 3 * 3)
    assert_array_equal(data.signals[:, 0], data.rows // 10 * 10)


def test_episodes_of_one_step_are_not_taken_for_a_slow_action():
    log = {"temp": np.arange(20), "valve": every(2, np.ones(20)), "temp_sp": np.ones(20)}
    assert krl.read_transitions(log, **ROLES).rows.tolist() == list(range(0, 20, 2))
