"""Every kind of source, written by another library, gives the log that it was made from."""

import gzip
import json
import zipfile
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.io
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
    "log.mat": lambda frame, path: scipy.io.savemat(path, dict(frame.astype(float).items())),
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
    data = read(write("\n".join(map(json.dumps, rows)), "log.jsonl"), state="T", time="time")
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
    assert data.locate(8) == "part10.csv, line 2"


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


def test_a_sheet_may_keep_decimal_commas_as_text_beside_whole_numbers(read, tmp_path):
    frame = pd.DataFrame({"state": ["1,5", "2,25", 3], "action": [0, 1, 0]})
    frame.to_excel(tmp_path / "log.xlsx", index=False)
    assert read(tmp_path / "log.xlsx").next_states.tolist() == [[2.25], [3]]


@pytest.mark.parametrize(
    "suffix", ["csv", "parquet", "jsonl", "xlsx", "npz", "mat", "pkl", "csv.gz"]
)
@pytest.mark.parametrize("content", [b"", gzip.compress(b"\xff" * 99, mtime=0)[:-9]])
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


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("name", ["log.parquet", "log.jsonl", "log.json"])
def test_names_that_differ_in_case(read, tmp_path, name, nested):
    rows = [{"t": i, "T": 20 + i, "T_1": 50 + i} for i in range(3)]
    frame = pd.DataFrame({"s": rows} if nested else rows).assign(action=0, reward=1)
    WRITERS[name](frame, tmp_path / name)
    state = [("s." if nested else "") + column for column in ("T", "T_1", "t")]
    assert read(tmp_path / name, state=state).states.tolist() == [[20, 50, 0], [21, 51, 1]]


@pytest.mark.parametrize(
    "label",
    ["08:00", "2024-01-02", "2024-01-02T08:00:00Z", "550E8400-E29B-41D4-A716-446655440000"],
)
def test_json_text_stays_as_written(read, write, label):
    lines = [json.dumps({"state": i, "action": {"at": label}, "reward": 1}) for i in range(3)]
    assert read(write("\n".join(lines), "log.jsonl")).actions.tolist() == [label] * 2


@pytest.mark.parametrize("packed", [False, True])
def test_rllib_records(read, log, write, packed):
    frame = log.full.rename(columns={"episode": "eps_id", "obs_0": "obs", "next_obs_0": "new_obs"})
    frame = frame.rename(columns={"reward": "rewards", "terminated": "terminateds"})
    frame = frame.drop(columns=["obs_1", "next_obs_1"]).assign(agent_id=None)
    batch = frame.to_dict("list") | ({"obs": "BCJNGGhAmQ=="} if packed else {})
    rows = frame.assign(obs="BCJNGGhAmQ==") if packed else frame
    for text in json.dumps(batch), rows.to_json(orient="records", lines=True):
        if packed:
            with pytest.raises(krl.InputError, match="output_compress_columns"):
                read(write(text, "log.json"))
        else:
            data = read(write(text, "log.json"))
            assert_array_equal(data.next_states[:, 0], frame.new_obs)
            assert_array_equal(data.episodes, frame.eps_id)


@pytest.mark.parametrize("added", [3, 5, 8])
@pytest.mark.parametrize("form", ["object", "npz", "dictionaries", "saves memory"])
def test_replay_buffers_give_their_filled_rows_oldest_first(read, tmp_path, added, form):
    size, lean = 5, form == "saves memory"
    now, later, actions = np.zeros((3, size, 2, 1))
    for step in range(added):
        now[step % size], later[step % size] = [[step], [step + 50]], [[step + 1], [step + 51]]
        if lean:
            now[(step + 1) % size] = later[step % size]
    buffer = {"observations": now, "actions": actions, "pos": added % size, "full": added >= size}
    buffer |= {"rewards": now[..., 0] + 1, "dones": np.zeros((size, 2)), "device": object()}
    buffer |= {} if lean else {"next_observations": later}
    if form == "dictionaries":
        buffer |= {"observations": {"x": now}, "next_observations": {"x": later}}
    np.savez(tmp_path / "buffer.npz", **buffer)
    data = read(tmp_path / "buffer.npz" if form == "npz" else SimpleNamespace(**buffer))
    kept = range(max(added - size + lean, 0), added - lean)
    assert [x for x in data.states[:, 0] if x < 50] == list(kept)
    assert_array_equal(data.next_states, data.states + 1)
    assert data.reading["episodes"] == 2


@pytest.mark.parametrize("oned_as", ["row", "column"])
def test_matlab(read, tmp_path, oned_as):
    path, u, y = tmp_path / "rig.mat", np.arange(5.0), np.arange(10.0).reshape(5, 2)
    matrix = np.column_stack([u, y])
    for variables, options in [
        ({"u": u, "y": y, "Ts": 0.1, "note": "dry"}, {"state": "y", "action": "u"}),
        ({"rig": {"u": u, "y": y.T}}, {"state": "rig.y", "action": "rig.u"}),
        ({"s": [{"values": u}, {"values": y}]}, {"state": "s.1.values", "action": "s.0.values"}),
        ({"data": matrix}, {"state": "a,b", "action": "u", "columns": "u,a,b"}),
    ]:
        scipy.io.savemat(path, variables, oned_as=oned_as)
        data = read(path, reward=0, **options)
        assert (data.next_states.tolist(), data.actions.tolist()) == (y[1:].tolist(), [0, 1, 2, 3])
    assert_array_equal(read(matrix, reward=0, **options).next_states, y[1:])
    path.write_bytes(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM" + bytes(400))
    with pytest.raises(krl.InputError, match=r"version 7\.3.*'-v7'"):
        read(path)


def test_a_sheet_without_a_header(read, log, tmp_path):
    log.full.to_excel(tmp_path / "log.xlsx", header=False, index=False)
    log.check(read(tmp_path / "log.xlsx", columns=list(log.full)))


def test_partitioned_parquet(read, log, tmp_path):
    log.closed.to_parquet(tmp_path / "log.parquet", partition_cols=["episode"])
    (tmp_path / "log.parquet" / "_SUCCESS").touch()
    log.check(data := read(tmp_path / "log.parquet"))
    assert data.reading["options"]["episode"] == ["episode"]


@pytest.mark.parametrize("chunk_rows", [None, 20])
def test_a_policy_holds_no_folder(tmp_path, chunk_rows):
    x = np.cumsum(np.random.default_rng(0).normal(size=60)) + 500 * (np.arange(60) > 40)
    frame = pd.DataFrame({"time": np.arange(60.0), "state": x, "action": x > x[0], "reward": -x})
    frame.loc[9, "time"] = np.nan
    for folder in "secret_a", "secret_b":
        (tmp_path / folder).mkdir()
        frame.to_csv(tmp_path / folder / "log.csv", index=False)
    log = krl.open_log(str(tmp_path / "*" / "log.csv"), chunk_rows=chunk_rows, verbose=False)
    krl.KBSF(5, krl.kernels.Gaussian(1.0)).fit(log).policy_.save(tmp_path / "policy.krl")
    with zipfile.ZipFile(tmp_path / "policy.krl") as file:
        text = b"".join(map(file.read, file.namelist()))
    assert b"log.csv (2)" in text
    assert b"first at log.csv, line 11" in text
    assert b"secret" not in text
