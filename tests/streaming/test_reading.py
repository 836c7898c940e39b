"""A streamed log gives the transitions of `read_transitions`, which reads it whole: the oracle."""

import numpy as np
import pandas as pd
import pytest

import kernelrl as krl
from kernelrl.streaming import passes, streamed

FIELDS = "states", "actions", "rewards", "next_states", "terminated", "truncated"
COUNTS = "rows", "transitions", "episodes", "terminated", "truncated", "unused_rows", "time_limit"


def steps(lengths=(9, 30, 4, 30, 1, 17, 30, 12, 2, 30, 8), limit=30):
    """Return episodes with every kind of column; those shorter than the limit terminate."""
    rng, parts = np.random.default_rng(1), []
    for episode, length in enumerate(lengths):
        x, last = rng.normal(size=length + 1).round(6), np.arange(length) == length - 1
        columns = {"episode": episode, "step": np.arange(length), "obs": x[:-1], "next_obs": x[1:]}
        columns |= {"action": rng.integers(3, size=length), "reward": rng.uniform(1, 2, length)}
        columns |= {"terminated": last & (length < limit), "truncated": last & (length == limit)}
        parts.append(pd.DataFrame(columns | {"done": last}).round(6))
    return pd.concat(parts, ignore_index=True)


def pick(frame, *columns):
    return frame[["obs", "action", "reward", *columns]]


def closed(frame):
    """Add the row that holds each episode's last state."""
    ends = frame[frame.done]
    last = pd.DataFrame({"obs": ends.next_obs, "episode": ends.episode}).set_axis(ends.index + 0.5)
    return pd.concat([frame, last]).sort_index()


def resetting(frame):
    return closed(frame).fillna({"action": 0, "reward": 0, "done": False}).astype({"done": bool})


def interleaved(frame):
    frame = frame.assign(env_id=frame.episode % 3)
    return frame.iloc[np.argsort(frame.groupby("env_id").cumcount(), kind="stable")]


def paused(frame):
    return frame.assign(time=np.arange(len(frame)) + 5.0 * (np.arange(len(frame)) // 23))


def same_step(frame):
    frame = frame.assign(obs=frame.obs + 100 * frame.episode)
    return frame.assign(next_obs=frame.obs.shift(-1, fill_value=0))


LOG = steps()
FLAGS = "terminated", "truncated"
LAYOUTS = {
    "ids": (pick(LOG, "episode", "step", *FLAGS), {}),
    "ids alone": (pick(LOG, "episode"), {}),
    "next states": (pick(LOG, "next_obs", *FLAGS), {}),
    "time-outs": (pick(LOG, "done", "step"), {}),
    "closing rows": (pick(closed(LOG), "episode", *FLAGS), {"reward": "reward * next(obs)"}),
    "reset rows": (
        pick(resetting(LOG), "done", "next_obs")[["obs", "action", "reward", "done"]],
        {},
    ),
    "interleaved": (pick(interleaved(LOG), "episode", "step", "done"), {"lags": 2}),
    "streams": (pick(interleaved(LOG), "env_id", "done", "next_obs"), {}),
    "left out": (pick(LOG, "episode", "step"), {"terminated": "next(obs) > 1.2"}),
    "gaps": (pick(paused(LOG), "time"), {"lags": {"action": 3}}),
    "slow": (pick(paused(LOG.assign(obs=LOG.obs[::9])), "time"), {}),
    "newest first": (pick(paused(LOG), "time")[::-1], {}),
    "blanks": (pick(LOG.assign(obs=LOG.obs.mask(LOG.index % 13 == 5)), "episode"), {"lags": 1}),
    "same-step resets": (pick(same_step(LOG), "next_obs", *FLAGS), {}),
    "fixed length": (pick(LOG, "terminated"), {"time_limit": 7}),
    "late rewards": (pick(LOG, "episode", "done"), {"reward_shift": 1}),
    "text": (pick(LOG, "episode").replace({"action": {0: "up", 1: "down", 2: "stay"}}), {}),
}


def as_records(data, rows):
    columns = (getattr(data, name)[rows].tolist() for name in FIELDS)
    return list(zip(*columns, strict=True))


def assert_same(source, chunk_rows=11, scheduler=None, **options):
    whole = krl.read_transitions(source, verbose=False, **options)
    log = krl.open_log(source, chunk_rows=chunk_rows, scheduler=scheduler, verbose=False, **options)
    assert log.stream is not None
    assert sorted(log.fold(as_records)) == sorted(as_records(whole, slice(None)))
    assert {n: log.reading[n] for n in COUNTS} == {n: whole.reading[n] for n in COUNTS}
    return log


@pytest.fixture
def without_dask(monkeypatch, one_database):
    """Run the workers' tasks in this process, so that many layouts can meet the seams."""
    monkeypatch.setattr(passes, "on_cluster", lambda _, work, tasks, __: map(work, tasks))


@pytest.fixture
def short_head(monkeypatch):
    """Let the first 40 rows settle the reading, and allow a halo of 64."""
    for name, value in {"_LEAST_CHUNK": 20, "_MOST_CHUNK": 20, "_WIDEST_HALO": 64}.items():
        monkeypatch.setattr(streamed, name, value)


@pytest.mark.parametrize("scheduler", [None, "here"])
@pytest.mark.parametrize("name", LAYOUTS)
def test_episodes_cross_chunks_and_shards(name, scheduler, tmp_path, write_shards, without_dask):
    frame, options = LAYOUTS[name]
    again = frame.assign(obs=frame.obs + 10) if "next_obs" not in frame else frame
    if "episode" in frame:
        again = again.assign(episode=again.episode + 100)
    frame = frame if "time" in frame else pd.concat([frame, again])
    cuts = [20, 20, 23, 130, len(frame) - 2]
    assert_same(write_shards(frame, tmp_path, cuts), scheduler=scheduler, **options)


@pytest.mark.parametrize("suffix", [".csv", ".csv.gz", ".jsonl"])
def test_text_files(suffix, tmp_path, write_shards):
    assert_same(write_shards(LAYOUTS["ids"][0], tmp_path, [50], suffix))


def test_text_that_is_copied_to_be_read(tmp_path):
    text = LAYOUTS["ids"][0].to_string(header=False, index=False)
    (tmp_path / "log.dat").write_text(text, "utf-16")
    assert_same(tmp_path / "log.dat", encoding="utf-16", columns=list(LAYOUTS["ids"][0]))


@pytest.mark.parametrize("ending", [[], [118], [119]])
def test_fixed_lengths_are_counted_past_any_halo(ending, tmp_path, write_shards, short_head):
    frame = pick(LOG).assign(terminated=LOG.index.isin(ending))
    source, halo = write_shards(frame, tmp_path), 11
    if ending == [118]:  # Off the beat, so each row must see where its count began.
        with pytest.raises(krl.InputError, match="chunk_rows"):
            krl.open_log(source, chunk_rows=halo, time_limit=10)
        halo = 150
    assert assert_same(source, halo, time_limit=10).reading["episodes"] == 18


def test_cells_with_line_ends(tmp_path, write_shards):
    frame = LAYOUTS["ids"][0].assign(remark="two\nlines")
    assert_same(write_shards(frame, tmp_path, suffix=".csv"))


def test_separate_recordings_stay_apart(tmp_path, write_shards):
    frame = pick(steps([40, 40, 40]).assign(episode=0), "episode")
    assert len(assert_same(write_shards(frame, tmp_path, [40, 80]))) == 3 * 39


@pytest.mark.parametrize(
    ("lengths", "limit"), [([8, 8, 8, 8, 8, 8, 50, 8], 0), ([3, 5, 7, 9, 11, 13, 40, 6, 40], 40)]
)
def test_later_rows_overturn_the_time_limit(lengths, limit, tmp_path, write_shards, short_head):
    source = write_shards(pick(steps(lengths), "done"), tmp_path)
    assert assert_same(source).reading["time_limit"] == limit


def test_a_step_that_needs_too_many_rows_is_refused(tmp_path, write_shards, short_head):
    source = write_shards(pick(steps([5] * 9 + [90, 5, 90]), "done"), tmp_path)
    with pytest.raises(krl.InputError, match=r"part0.*time_limit.*chunk_rows"):
        krl.open_log(source, chunk_rows=11)
    assert_same(source, time_limit=0)
    assert_same(source, chunk_rows=120)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("0.5,1,oops,6,19", r"part1.csv, line 63, column 'reward': 'oops'"),
        ("0.5,1", r"part1.csv, line 63"),
        ("0.5,1,1,6,19,9", r"part1.csv, line 63: there are more fields"),
    ],
)
def test_a_fault_is_placed_by_its_line(line, message, tmp_path, write_shards, short_head):
    source = write_shards(pick(LOG, "episode", "step"), tmp_path, [50], ".csv")
    lines = (tmp_path / "part1.csv").read_text().splitlines()
    lines[10:10], lines[62] = [""], line
    (tmp_path / "part1.csv").write_text("\n".join(lines))
    with pytest.raises(krl.InputError, match=message):
        krl.open_log(source, chunk_rows=11)


def test_a_slip_in_a_later_shard_is_refused(tmp_path, write_shards, short_head):
    frame = LAYOUTS["text"][0].copy()
    frame.loc[100:, "action"] = frame.action[100:].str.upper()
    with pytest.raises(krl.InputError, match=r"part1.*is spelt"):
        krl.open_log(write_shards(frame, tmp_path, [100]), chunk_rows=11)


def test_a_log_that_changes_between_passes_is_refused(tmp_path, write_shards):
    log = assert_same(write_shards(LAYOUTS["ids"][0], tmp_path, [50]))
    write_shards(LAYOUTS["ids"][0][:90], tmp_path, [50])
    with pytest.raises(krl.InputError, match="changed while"):
        log.fold(as_records)
    (tmp_path / "part1.parquet").unlink()
    with pytest.raises(krl.InputError, match=r"part1.parquet is not there"):
        log.fold(as_records)


def test_progress_rises_to_one(tmp_path, write_shards):
    seen, source = [], write_shards(LAYOUTS["ids"][0], tmp_path, [50])
    krl.open_log(source, chunk_rows=11, progress=seen.append, verbose=False)
    assert len(seen) > 10
    assert seen == sorted(seen)
    assert 0.95 < seen[-1] <= 1


def test_reading_options_need_a_log_to_read():
    data = krl.read_transitions(LOG, verbose=False)
    with pytest.raises(krl.InputError, match="scheduler= says how to read files"):
        krl.fit(data, scheduler="tcp://127.0.0.1:1")
    with pytest.raises(krl.InputError, match="Did you mean 'reward'"):
        krl.fit(LOG, rewards="1")
