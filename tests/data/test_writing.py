"""What is written reads back exactly, in Python and through the command line."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from typer.testing import CliRunner

import kernelrl as krl
from kernelrl.cli import app

RNG = np.random.default_rng(0)
KINDS = {
    "plain": {"actions": RNG.integers(-1, 2, 12)},
    "box": {"actions": RNG.normal(size=(12, 1)), "continuous": True, "periods": [None, 360]},
    "several": {"actions": RNG.normal(size=(12, 2)), "action_names": ["steer", "gas, %"]},
    "labels": {
        "actions": ["1", "it's", "A", "a"] * 3,
        "names": ["time", "done"],
        "forbid": {"A": "time > 0"},
    },
    "clashing": {"actions": [0, 1] * 6, "names": ["reward", "Reward"], "periods": [1, 0]},
    "interleaved": {"actions": [0] * 12, "episodes": [5, 3] * 4 + [9, 3] * 2},
}
FIELDS = ["states", "actions", "rewards", "next_states", "terminated", "truncated", "episodes"]


def sample(**fields):
    states = np.random.default_rng(1).normal(size=(14, 2)) * [1e-9, 1e9]
    stride, at = 2 if "episodes" in fields else 1, np.arange(12)
    ends = {"terminated": at == 6, "truncated": at == 10}
    following = states[stride:][:12]
    return krl.Transitions(
        states[:12], rewards=1 / (at + 3), next_states=following, **ends, **fields
    )


@pytest.mark.parametrize("suffix", ["csv", "parquet", "npz"])
@pytest.mark.parametrize("kind", KINDS)
def test_round_trip(read, tmp_path, kind, suffix):
    data = sample(**KINDS[kind])
    krl.write_transitions(data, tmp_path / f"log.{suffix}")
    back = read(tmp_path / f"log.{suffix}")
    for field in [*FIELDS, "periods"]:
        assert_array_equal(getattr(back, field), getattr(data, field), strict=True)
    for field in ("names", "action_names", "continuous", "forbid"):
        assert getattr(back, field) == getattr(data, field)
    assert [path.name for path in tmp_path.iterdir()] == [f"log.{suffix}"]


def test_other_programs_read_it(tmp_path):
    krl.write_transitions(data := sample(**KINDS["plain"]), tmp_path / "log.csv")
    frame = pd.read_csv(tmp_path / "log.csv")
    assert_allclose(frame[["next_state_0", "next_state_1"]], data.next_states, rtol=1e-6)


def test_unknown_suffix(tmp_path):
    with pytest.raises(krl.InputError, match=r"\.csv, \.parquet, \.npz"):
        krl.write_transitions(sample(**KINDS["plain"]), tmp_path / "log.txt")


def test_command_line_options_match_the_keywords():
    from kernelrl.cli.logs import _OPTIONS
    from kernelrl.data.logs.options import LogOptions

    assert list(_OPTIONS) == list(LogOptions.__annotations__)


def test_dry_run(write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("x,v,u\n1,2,on\n2,3,off\n3,4,on\n4,5,on\n")
    options = "fit log.csv --dry-run --state x --state v --action u --reward -x --lags 1".split()  # noqa: SIM905
    assert "Read 2 transitions" in CliRunner().invoke(app, options).stdout
    result = CliRunner().invoke(app, [*options, "--json", "--forbid", "on: max(x, v) > 9"])
    assert json.loads(result.stdout)["reading"]["options"]["forbid"] == [["on", "max(x, v) > 9"]]
    assert not (tmp_path / "policy.krl").exists()


def test_the_log_is_not_overwritten(write):
    path = write("state,action,reward\n1,0,1\n2,1,1\n")
    result = CliRunner().invoke(app, ["fit", str(path.with_name("*.csv")), "-o", str(path)])
    assert "is an input" in str(result.exception)
