"""A small log whose transitions are known by construction: the oracle of these tests."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import kernelrl as krl

LENGTHS, TERMINATES = (6, 3, 6, 4), (False, True, False, True)


@pytest.fixture
def read(one_database):
    return partial(krl.read_transitions, verbose=False)


@pytest.fixture
def write(tmp_path):
    def write(text, name="log.csv", encoding="utf-8"):
        path = tmp_path / name
        path.write_bytes(text.encode(encoding))
        return path

    return write


@pytest.fixture
def log():
    """Four episodes as one row a transition (`full`), and as steps with closing rows (`closed`)."""
    rng = np.random.default_rng(0)
    full, closed = [], []
    for episode, (length, terminates) in enumerate(zip(LENGTHS, TERMINATES, strict=True)):
        states = rng.normal(size=(length + 1, 2)).round(5)
        for t in range(length):
            end = t == length - 1
            row = {"episode": episode, "obs_0": states[t, 0], "obs_1": states[t, 1]}
            row |= {"action": int(rng.integers(-1, 2)), "reward": round(rng.uniform(1, 2), 4)}
            row |= {"terminated": end and terminates, "truncated": end and not terminates}
            closed.append(row)
            full.append(row | {"next_obs_0": states[t + 1, 0], "next_obs_1": states[t + 1, 1]})
        closed.append({"episode": episode, "obs_0": states[-1, 0], "obs_1": states[-1, 1]})
    table = pd.DataFrame(full)

    def check(data, rows=table):
        assert_array_equal(data.states, rows[["obs_0", "obs_1"]])
        assert_array_equal(data.actions, rows.action)
        assert_array_equal(data.rewards, rows.reward)
        assert_array_equal(data.next_states, rows[["next_obs_0", "next_obs_1"]])
        assert_array_equal(data.terminated, rows.terminated)
        assert_array_equal(data.truncated, rows.truncated)
        assert_array_equal(pd.factorize(data.episodes)[0], pd.factorize(rows.episode)[0])

    # Without closing rows a time-out's last step is lost, and a terminal step keeps its own state.
    bare = table.copy()
    bare.loc[bare.terminated, ["next_obs_0", "next_obs_1"]] = bare[["obs_0", "obs_1"]].to_numpy()[
        bare.terminated
    ]
    bare["truncated"] = table.truncated.shift(-1, fill_value=False)
    return SimpleNamespace(
        full=table.copy(),
        closed=pd.DataFrame(closed),
        steps=table.drop(columns=["next_obs_0", "next_obs_1"]),
        check=check,
        check_steps=partial(check, rows=bare[~table.truncated]),
    )
