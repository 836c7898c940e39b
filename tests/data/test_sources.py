"""Every kind of source, written by another library, gives the log that it was made from."""

import gzip
import json
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

import kernelrl as krl

WRITERS = {
    "log.csv": lambda frame, path: frame.to_csv(path),
    "log.tsv": lambda frame, path: frame.to_csv(path, sep="\t", index=False),
    "log.txt": lambda frame, path: frame.to_csv(path, sep=" ", index=False, na_rep="nan"),
    "log.csv.gz": lambda frame, path: frame.to_csv(path, index=False),
    "it's [1].CSV": lambda frame, path: frame.to_csv(path, sep=";", decimal=","),
    "log.parquet": lambda frame, path: frame.to_parquet(path),
    "log.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "log.json": lambda frame, path: frame.to_json(path, orient="records"),
    "log.xlsx": lambda frame, path: frame.to_excel(path, index=False, startrow=2, startcol=1),
    "log.npz": lambda frame, path: np.savez(path, **frame.astype(float)),
}
IN_MEMORY = {
    "pandas": lambda frame: frame,
    "nullable": lambda frame: frame.convert_dtypes(),
    "text": lambda frame: frame.astype(str),
    "indexed": lambda frame: frame.set_index("episode"),
    "polars": pl.from_pandas,
    "lazy": lambda frame: pl.from_pandas(frame).lazy(),
    "arrow": pa.Table.from_pandas,
    "lists": lambda frame: frame.to_dict("list"),
    "records": lambda frame: frame.to_dict("records"),
    "structured": lambda frame: frame.to_records(),
}


def with_vectors(frame, cell):
    vectors = {
        name: [cell(v) for v in frame[[f"{stem}_0", f"{stem}_1"]].to_numpy()]
        for name, stem in [("obs", "obs"), ("new_obs", "next_obs")]
    }
    return frame.filter(regex="^(?!.*obs)").assign(**vectors)


@pytest.mark.parametrize("layout", ["full", "closed"])
@pytest.mark.parametrize("name", WRITERS)
def test_files(read, log, tmp_path, name, layout):
    WRITERS[name](getattr(log, layout), tmp_path / name)
    log.check(read(tmp_path / name))


@pytest.mark.parametrize("layout", ["full", "closed"])
@pytest.mark.parametrize("kind", IN_MEMORY)
def test_frames(read, log, kind, layout):
    log.check(read(IN_MEMORY[kind](getattr(log, layout))))


@pytest.mark.parametrize(
    "cell",
    [
        np.ndarray.tolist,
        str,
        repr,
        list,
        tuple,
        lambda v: tuple(v.tolist()),
        lambda v: f"array([{v[0]},\n {v[1]}], dtype=float32)",
        lambda v: f"{v[0]} {v[1]}",
        lambda v: f"[[{v[0]}], [{v[1]}]]",
        lambda v: f"[{v[0]}; {v[1]}]".replace(".", ","),
    ],
)
def test_vectors_in_text_cells(read, log, tmp_path, cell):
    with_vectors(log.full, cell).to_csv(tmp_path / "log.csv")
    log.check(read(tmp_path / "log.csv"))


def test_vectors_in_typed_cells(read, log, tmp_path):
    frame = with_vectors(log.full, np.array)
    frame.to_parquet(tmp_path / "log.parquet")
    for source in (frame, pl.from_pandas(frame), tmp_path / "log.parquet"):
        log.check(read(source))
    assert_array_equal(read(frame, state="obs[1]", next_state="").states[:2, 0], log.full.obs_1[:2])


def test_nested_json(read, log, write):
    frame = with_vectors(log.full, lambda v: {"x": v[0], "v": v[1]})
    data = read(write(frame.to_json(orient="records", lines=True), "log.jsonl"))
    log.check(data)
    assert data.names == ("obs.x", "obs.v")


def test_json_batches(read, log, write):
    frame = with_vectors(log.full, np.ndarray.tolist).rename(columns={"reward": "rewards"})
    lines = [{"type": "SampleBatch", **part.to_dict("list")} for part in (frame[:8], frame[8:])]
    log.check(read(write("\n".join(map(json.dumps, lines)), "log.json")))


def test_json_fractions_after_many_whole_numbers(read, write):
    lines = ['{"state": 1, "action": 0, "reward": 1}'] * 25_000
    lines += ['{"state": 1, "action": 0, "reward": 0.5}'] * 2
    assert read(write("\n".join(lines), "log.jsonl")).rewards[-1] == 0.5


def test_json_names_that_differ_in_case_and_dates_with_the_month_first(read, write):
    times = ["01/02/2024 23:58", "01/02/2024 23:59", "01/03/2024 00:00", "01/03/2024 00:01"]
    rows = [{"t": 0, "T": 20 + i, "time": t, "action": 0, "reward": 1} for i, t in enumerate(times)]
    data = read(write("\n".join(map(json.dumps, rows)), "log.jsonl"), state="T_1", time="time")
    assert data.next_states.ravel().tolist() == [21, 22, 23]


def test_d3rlpy_arrays_among_others(read, log, tmp_path):
    steps = log.steps
    np.savez(
        tmp_path / "log.npz",
        observations=steps[["obs_0", "obs_1"]],
        actions=steps[["action"]],
        rewards=steps[["reward"]],
        terminals=steps.terminated * 1.0,
        timeouts=steps.truncated,
        episode_returns=np.ones(4),
        infos=np.array([{}] * 3),
    )
    log.check_steps(read(tmp_path / "log.npz"))
    with pytest.raises(krl.InputError, match="Pickled objects are never loaded"):
        read(tmp_path / "log.npz", state="infos")


def test_episode_objects(read, log):
    episodes = [
        SimpleNamespace(
            observations=part[["obs_0", "obs_1"]].to_numpy(),
            actions=part[["action"]].to_numpy(),
            rewards=part[["reward"]].to_numpy(),
            terminated=part.terminated.any(),
        )
        for _, part in log.steps.groupby("episode")
    ]
    log.check_steps(read(SimpleNamespace(episodes=episodes)))


def test_one_more_observation_than_actions(read):
    arrays = {"observations": [0.0, 1, 3], "actions": [0, 1], "rewards": [5, 6]}
    assert_array_equal(read(arrays).next_states[:, 0], [1, 3])
    with pytest.raises(krl.InputError, match="observations has 3, actions has 2, rewards has 3"):
        read(arrays | {"rewards": [5, 6, 7]})


def test_buffers_of_several_environments(read):
    states = np.arange(4.0)[:, None, None] + [[0], [100]]
    data = read({"observations": states, "actions": np.ones((4, 2, 1)), "rewards": np.ones((4, 2))})
    assert_array_equal(data.next_states[:, 0], [1, 2, 3, 101, 102, 103])


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("task", ["CartPole-v1", "Pendulum-v1", "structured"])
def test_minari(read, tmp_path, monkeypatch, task):
    import minari
    from minari.data_collector import EpisodeBuffer

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env = gym.make(task.replace("structured", "CartPole-v1"), max_episode_steps=12)
    env.action_space.seed(0)
    space, buffers, steps = env.observation_space, [], []
    for seed in range(3):
        states, own = [env.reset(seed=seed)[0]], []
        while not (own and any(own[-1][2:])):
            state, *outcome = env.step(action := env.action_space.sample())[:4]
            steps.append((states[-1], action, outcome[0], state, outcome[1]))
            states.append(state)
            own.append((action, *outcome))
        seen, columns = np.array(states), map(list, zip(*own, strict=True))
        if task == "structured":
            box = gym.spaces.Box(-9, 9, (2,))
            space, seen = (
                gym.spaces.Dict(cart=box, pole=box),
                {"cart": seen[:, :2], "pole": seen[:, 2:]},
            )
        fields = dict(
            zip(["actions", "rewards", "terminations", "truncations"], columns, strict=True)
        )
        buffers.append(EpisodeBuffer(id=seed, observations=seen, infos={}, **fields))
    dataset = minari.create_dataset_from_buffers(
        "own/log-v0", buffers, observation_space=space, action_space=env.action_space
    )
    for source in (dataset, "own/log-v0", tmp_path / "own" / "log-v0"):
        data = read(source)
        found = data.states, data.actions, data.rewards, data.next_states, data.terminated
        for column, expected in zip(found, zip(*steps, strict=True), strict=True):
            assert_array_equal(column, expected)
    assert (data.names[0] == "cart_0") == (task == "structured")


def test_shards_that_cut_episodes(read, log, tmp_path):
    for number, part in [(2, log.closed[:9]), (10, log.closed[9:15]), (11, log.closed[15:])]:
        part.to_csv(tmp_path / f"part{number}.csv", index=False)
    for source in (tmp_path, str(tmp_path / "part*.csv")):
        log.check(data := read(source))
    assert data.locate(8) == f"{tmp_path / 'part10.csv'}, line 2"


@pytest.mark.parametrize("ids", [{}, {"episode": 0}, {"time": [0, 1]}])
def test_separate_recordings_are_not_joined(read, ids):
    runs = [pd.DataFrame({"state": s, "action": 0, "reward": 1, **ids}) for s in ([1, 2], [7, 8])]
    assert_array_equal(read(runs).next_states[:, 0], [2, 8])


def test_files_with_other_columns_are_refused(read, log):
    with pytest.raises(krl.InputError, match="do not both have terminated"):
        read([log.full.drop(columns="terminated"), log.full])


def test_sheets(read, log, tmp_path):
    with pd.ExcelWriter(tmp_path / "log.xlsx") as book:
        log.steps.to_excel(book, sheet_name="Monday")
        log.full.to_excel(book, sheet_name="Tuesday")
    with pytest.raises(krl.InputError, match=r"Monday, Tuesday.*--sheet"):
        read(tmp_path / "log.xlsx")
    log.check(data := read(tmp_path / "log.xlsx", sheet="tuesday"))
    assert data.rows[0] == 2


@pytest.mark.parametrize("suffix", ["csv", "parquet", "jsonl", "xlsx", "npz", "pkl", "csv.gz"])
@pytest.mark.parametrize("content", [b"", gzip.compress(b"\xff" * 99)[:-9]])
def test_damaged_files_are_named(read, tmp_path, suffix, content):
    (path := tmp_path / f"bad.{suffix}").write_bytes(content)
    with pytest.raises(krl.InputError, match=f"bad.{suffix}"):
        read(path)


def test_empty_and_oversized_arrays(read, log):
    with pytest.raises(krl.InputError, match="is empty"):
        read(log.full[:0])
    for shape in [(2, 84, 84), (2, 8, 8, 3)]:
        with pytest.raises(krl.InputError, match="image"):
            read({"obs": np.zeros(shape), "action": [0, 1], "reward": [0, 1]})


def test_times_in_the_index(read):
    times = pd.to_datetime([0, 1, 2, 3, 9], unit="s")
    frame = pd.DataFrame({"state": range(5), "action": 0, "reward": 1}, index=times)
    assert read(frame).reading["gaps"] == 1


def test_missing_file(read, write):
    with pytest.raises(krl.InputError, match=r"Did you mean 'log\.csv'"):
        read(write("").with_name("lag.csv"))
