"""Tags on clocks of their own are joined as pandas' `merge_asof` joins them."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import kernelrl as krl

ROLES = {"state": "temp", "action": "valve", "reward": "-next(temp)"}


def tag(name, seconds, values=None):
    times = pd.Timestamp("2024-02-03 06:00") + pd.to_timedelta(seconds, unit="s")
    values = np.arange(len(times)) + 0.5 if values is None else values
    return pd.DataFrame({"Timestamp": times.as_unit("us"), name: values})


TEMP = tag("temp", 3 + 10 * np.arange(60))
VALVE = tag("valve", np.cumsum(np.random.default_rng(0).integers(1, 40, 25)))
NOISE = tag("unused", 400 + np.arange(50))


def check(data, ticks=TEMP[["Timestamp"]]):
    rows = pd.merge_asof(pd.merge_asof(ticks, TEMP), VALVE).dropna()
    assert_array_equal(data.states[:, 0], rows.temp[:-1])
    assert_array_equal(data.next_states[:, 0], rows.temp[1:])
    assert_array_equal(data.actions, rows.valve[:-1])


def long(*tags):
    return pd.concat([frame.melt("Timestamp", var_name="TagName") for frame in tags])


LAYOUTS = {
    "a file a tag": {"a.csv": TEMP, "b.csv": VALVE, "c.csv": NOISE},
    "named by file": {
        "temp.csv": TEMP.rename(columns={"temp": "Value"}).assign(Quality="Good"),
        "valve.csv": VALVE.rename(columns={"valve": "Value"}).assign(Quality="Good"),
    },
    "overlapping exports": {"a.csv": TEMP[25:], "b.csv": VALVE[::-1], "c.csv": TEMP[:30]},
    "long": {"all.csv": long(TEMP, VALVE, NOISE).sort_values("Timestamp")},
    "long, in no order": {"all.csv": long(TEMP, VALVE).sample(frac=1, random_state=0)},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_joined_at_the_states_times(read, tmp_path, layout):
    for name, frame in LAYOUTS[layout].items():
        frame.to_csv(tmp_path / name, index=False, sep=";", decimal=",")
    check(data := read(tmp_path, **ROLES))
    assert "temp (60 readings every 10), valve (25 readings at no set pace)" in str(data.reading)
    assert tmp_path.name not in str(data.reading)
    check(read(tmp_path, like=data.reading))
    check(krl.open_log(tmp_path, chunk_rows=5, verbose=False, **ROLES).load())


@pytest.mark.parametrize("step", [4, 30, "5*5"])
def test_resampled(read, step):
    ticks = TEMP.Timestamp[TEMP.Timestamp >= VALVE.Timestamp[0]]
    seconds = {"5*5": 25}.get(step, step)
    ticks = pd.date_range(ticks.min(), ticks.max(), freq=f"{seconds}s", unit="us")
    for source in [TEMP, VALVE], TEMP.merge(VALVE, how="outer"):
        check(read(source, resample=step, **ROLES), pd.DataFrame({"Timestamp": ticks}))


def test_jitter_neither_repeats_nor_skips_a_reading(read):
    rng = np.random.default_rng(0)
    tags = [tag(n, 10 * np.arange(200) + rng.uniform(-0.2, 0.2, 200)) for n in ("temp", "valve")]
    data = read(tags, **ROLES)
    assert len(data) == 199
    assert_array_equal(data.actions, data.states[:, 0])


@pytest.mark.parametrize("resample", [None, 10])
@pytest.mark.parametrize("lost", ["temp", "valve"])
def test_no_reading_is_held_through_an_outage(read, lost, resample):
    tags = {name: tag(name, 10 * np.arange(20)) for name in ("temp", "valve")}
    tags[lost] = tags[lost].drop([7, 8, 9])
    tags = {name: frame.rename(columns={"Timestamp": "Date"}) for name, frame in tags.items()}
    data = read(list(tags.values()), resample=resample, **ROLES)
    assert_array_equal(data.actions, data.states[:, 0])
    assert_array_equal(data.next_states, data.states + 1)
    assert len(data) == (15 if lost == "temp" else 16)
    assert len(read(list(tags.values()), resample=resample, max_gap=40, **ROLES)) >= 16


def test_an_outage_of_tags_that_are_logged_on_change(read):
    times = np.cumsum(np.random.default_rng(1).exponential(10, (2, 200)), axis=1)
    times += 5000 * (times > 900)
    data = read([tag("temp", times[0]), tag("valve", times[1])], resample=10, **ROLES)
    assert 150 < len(data) < 230
    assert data.reading["unused_rows"]["missing_reading"] > 490


def test_words_and_failed_readings(read):
    temp = tag("temp", range(6), ["1", "2", "I/O Timeout", "4", "5", "6"])
    data = read(long(temp, tag("valve", [0, 4, 5], ["open", "shut", "open"])), **ROLES, max_gap=9)
    assert (data.states[:, 0].tolist(), data.actions.tolist()) == (
        [1, 4, 5],
        ["open", "open", "shut"],
    )
    with pytest.raises(krl.InputError, match="row 2, column 'temp': 'oops' is not a number"):
        read([temp.replace("I/O Timeout", "oops"), tag("valve", range(6))], **ROLES)


def test_an_hour_that_comes_twice_is_left_out(read):
    seconds = 600 * np.arange(60) - 3600 * (np.arange(60) >= 30)
    data = read([tag("temp", seconds), tag("valve", seconds)], **ROLES)
    assert_array_equal(data.next_states, data.states + 1)
    assert len(data) == 23 + 24  # Rows 0 to 23, and 35 to 59


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ([TEMP, VALVE], {"resample": 1e-6}, r"the limit is 1e\+08.*--resample"),
        ([TEMP, VALVE], {"resample": 0}, "resample must be"),
        ([TEMP, VALVE], {"state": "tmp"}, "Did you mean 'temp'"),
        ([TEMP, tag("valve", [9000, 9010])], {}, "do not overlap"),
        ([TEMP, VALVE[["valve"]]], {}, "no clock to join on"),
        ([TEMP, tag("temp", 4 + 10 * np.arange(60)), VALVE], {}, "several runs"),
        (long(TEMP, TEMP.assign(temp=0), VALVE), {}, "several runs"),
        (TEMP.assign(valve=0, done=0), {"resample": 20}, "flags cannot be resampled"),
        (TEMP.merge(VALVE, how="outer").assign(temp=np.nan), {}, "--resample"),
        ([{"t_ms": [0, 9], "temp": [1, 2]}, {"t_s": [0, 1], "valve": [1, 2]}], {}, "units"),
    ],
)
def test_refusals(read, source, options, message):
    with pytest.raises(krl.InputError, match=message):
        read(source, **ROLES | options)


def test_a_set_point_holds_to_the_end(read):
    data = read([TEMP, VALVE, tag("sp", [0, 100], [5, 7])], **ROLES | {"state": "sp,temp"})
    assert (data.states[[0, -1], 0].tolist(), data.next_states[-1, 1]) == ([5, 7], 59.5)
