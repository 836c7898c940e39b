"""Clocks, however they are written, show the same gaps as the minutes that they were made from."""

import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import kernelrl as krl

MINUTES = np.array([0, 1, 2, 3, 4, 6, 7, 8])
STEPS = [(0, 1), (1, 2), (2, 3), (3, 4), (6, 7), (7, 8)]


def walk(states, **columns):
    return pd.DataFrame({"state": states, "action": 0, "reward": 1.0, **columns})


def pairs(data):
    return list(zip(data.states[:, 0], data.next_states[:, 0], strict=True))


def after(start, minutes=MINUTES):
    return pd.Timestamp(start) + pd.to_timedelta(minutes, unit="min")


@pytest.mark.parametrize("start", ["2024-02-01 23:57", "2024-02-01 11:57", "2024-02-01 12:57"])
@pytest.mark.parametrize(
    "form",
    [
        "%Y-%m-%dT%H:%M:%SZ",
        "%Y-%m-%d %I:%M:%S %p",
        "%Y/%m/%d %H:%M:%S,250 +0100",
        "%d/%m/%Y %H:%M",
        "%m/%d/%y %I:%M %p",
        "%d.%m.%Y %H:%M:%S",
        "%d-%b-%y %I:%M:%S %p CST",
        "%B %d, %Y %I:%M%p",
        "%I:%M:%S %p",
        "%H:%M",
    ],
)
def test_written_times(read, start, form):
    frame = walk(MINUTES, timestamp=after(start).strftime(form), episode=0)
    assert pairs(read(frame)) == STEPS
    assert len(read(frame, max_gap=120)) == len(read(frame, time="")) == 7


@pytest.mark.parametrize("suffix", ["", ".csv", ".parquet", ".xlsx"])
@pytest.mark.parametrize("kind", ["naive", "zoned", "duration", "split"])
def test_typed_times(read, tmp_path, suffix, kind):
    times = after("2024-02-01 23:57")
    columns = {
        "naive": {"time": times},
        "zoned": {"time": times.tz_localize("Europe/Berlin")},
        "duration": {"time": times - pd.Timestamp("2024-02-01")},
        "split": {"Date": times.date, "Time": times.time},
    }[kind]
    source = frame = walk(MINUTES, **columns)
    if suffix == ".xlsx":
        import openpyxl

        book = openpyxl.Workbook()
        for row in [list(frame), *frame.itertuples(index=False)]:
            book.active.append([str(v) if getattr(v, "tzinfo", None) else v for v in row])
        book.save(source := tmp_path / "log.xlsx")
    elif suffix:
        getattr(frame, f"to_{suffix[1:]}")(source := tmp_path / f"log{suffix}")
    assert pairs(read(source)) == STEPS
    assert len(read(source, max_gap=120)) == 7


def test_an_unnamed_index_of_durations_in_parquet(read, tmp_path):
    frame = walk(MINUTES).set_axis(pd.to_timedelta(MINUTES, unit="min"))
    frame.to_parquet(tmp_path / "log.parquet")
    assert pairs(read(tmp_path / "log.parquet")) == STEPS


@pytest.mark.parametrize(
    "name",
    ["time (ms)", "time_us", "Time (min)", "millis", "t (s)", "Time [µs]", "ElapsedTime", "t_ms"],
)
def test_names_of_clocks(read, name):
    assert pairs(read(walk(MINUTES, **{name: 10 * MINUTES}))) == STEPS


@pytest.mark.parametrize("time", [None, "Time", ["Date", "Time"]])
def test_a_date_beside_a_time_of_day(read, time):
    times = after("2024-02-03 23:58", [0, 1, 2, 3, 2884, 2885])
    frame = walk(range(6), Date=times.strftime("%d/%m/%Y"), Time=times.strftime("%H:%M:%S"))
    assert pairs(read(frame, time=time)) == [(0, 1), (1, 2), (2, 3), (4, 5)]


@pytest.mark.parametrize(
    "form", ["%d-%b-%y %I:%M:%S %p %Z", "%Y-%m-%d %H:%M %Z", "%d.%m.%Y %H:%M%z"]
)
@pytest.mark.parametrize("start", ["2024-03-10 06:57Z", "2024-11-03 05:57Z"])
def test_a_zone_bridges_a_change_of_daylight_saving(read, form, start):
    times = after(start).tz_convert("America/New_York").strftime(form)
    assert pairs(read(walk(MINUTES, time=times))) == STEPS


def test_an_hour_that_comes_twice_is_not_shuffled(read):
    minutes = np.arange(0, 150, 7)
    times = after("2024-11-03 04:50Z", minutes).tz_convert("America/New_York").tz_localize(None)
    data = read(walk(minutes, time=times, episode=0))
    assert (len(data), set((data.next_states - data.states).flat)) == (len(minutes) - 2, {7})


def test_the_machines_zone_does_not_matter(tmp_path):
    times = after("2024-03-10 01:00", 30 * np.arange(8))  # New York has no 02:30 on that day.
    walk(range(8), time=times).to_csv(tmp_path / "log.csv")
    code = "import kernelrl as k; assert len(k.open_log('log.csv', chunk_rows=2)) == 7"
    zone = os.environ | {"TZ": "America/New_York"}
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=zone, check=True)


def test_restarts_and_uneven_clocks(read):
    data = read(walk([1, 2, 3, 7, 8, 9], t=[0, 1, 2] * 2))
    assert pairs(data) == [(1, 2), (2, 3), (7, 8), (8, 9)]
    uneven = walk(range(6), time=[0, 1, 4, 6, 15, 20])
    assert len(read(uneven)) == 5
    assert len(read(uneven, time="time")) == 3


@pytest.mark.parametrize("cell", ["noon", "11:01:00 or so", "1_2", "31/02/2024 11:01"])
def test_what_is_no_time(read, cell):
    with pytest.raises(krl.InputError, match=f"row 1, column 'at': '{cell}' is not a time"):
        read(walk([1, 2], at=["11:00:00", cell]), time="at")


def test_a_column_that_is_only_named_like_a_clock(read):
    days = after("2024-02-13", 1440 * MINUTES).strftime("%Y-%m-%d")
    assert pairs(read(walk(MINUTES, Tmin=np.sin(MINUTES), Date=days))) == STEPS
    assert len(read(walk(MINUTES).to_dict("list") | {"Ts": 0.1})) == 7
