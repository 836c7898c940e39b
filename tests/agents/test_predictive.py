"""A predictive controller as an agent: its calls, its file and its command."""

import json
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from typer.testing import CliRunner

import kernelrl as krl
from kernelrl.archive import write_archive
from kernelrl.cli import app

LANE = Path(__file__).parents[2] / "examples" / "systems" / "plants" / "lane.toml"
READINGS = np.random.default_rng(0).uniform(-1, 1, (6, 2, 3)) * [0.002, 0.002, 0.03]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("lane") / "lane.krl"
    done = CliRunner().invoke(app, ["solve", str(LANE), "-o", str(path), "--effort", "0.25"])
    assert done.exit_code == 0 and "ahead in" in done.output, done.output
    return path


@pytest.fixture(scope="module")
def lane(saved):
    return krl.load(saved)


def actions(agent, readings):
    return np.array(list(map(agent.start(), readings)))


def test_it_is_a_controller_that_names_start(lane):
    assert isinstance(lane, krl.Controller) and lane.kind == "controller"
    assert lane.names == ("offset", "heading", "curvature")
    with pytest.raises(krl.InputError, match=r"start\(\)"):
        lane([0, 0, 0])
    assert_array_equal(lane.certifies([[0, 0, 0], [1.45, 0.5, 0]]), [True, False])
    assert "tightest constraint is 'abs(offset) <= 1.5'" in repr(lane.explain([1, 0.1, 0]))


def test_every_way_of_calling_it_gives_the_same_actions(lane):
    together, state = actions(lane, READINGS), None
    for plant in range(2):
        rows = READINGS[:, plant]
        named = [dict(zip(lane.names, row, strict=True)) for row in rows]
        for readings in rows, rows.tolist(), named:
            assert_array_equal(actions(lane, readings), together[:, plant])
    for rows, expected in zip(READINGS, together, strict=True):
        action, state = lane.predict(rows, state)
        assert_array_equal(action, expected)
    assert_array_equal(actions(pickle.loads(pickle.dumps(lane)), READINGS), together)


@pytest.mark.parametrize(
    ("reading", "message"),
    [
        ([0, np.inf, 0], "infinite"),
        ([0, 0], "shape"),
        ({"ofset": 0, "heading": 0, "curvature": 0}, "offset"),
        (["left", 0, 0], "numbers"),
        (None, "shape"),
    ],
)
def test_a_bad_reading_is_refused_and_leaves_the_memory(lane, reading, message):
    loop = lane.start()
    loop([0.1, 0, 0])
    before = loop.memory.copy()
    with pytest.raises(krl.InputError, match=message):
        loop(reading)
    assert_array_equal(loop.memory, before)


def test_any_memory_gives_an_action_within_the_range(lane):
    for scale in 1e-3, 10, 1e12:
        state = scale * np.random.default_rng(0).normal(size=(2, lane.initial_memory.size))
        step = lane.update(READINGS[0], state, None)[0]
        assert (np.abs(step.control) <= 0.5).all()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("look_ahead.nodes", [0, 5, 3]),
        ("look_ahead.iterations", 10**6),
        ("estimator.prior", [0.0]),
        ("terminal.hessian", np.full((3, 3), np.nan)),
        ("terminal.values", [1.0]),
    ],
)
def test_a_damaged_file_is_refused(saved, lane, tmp_path, name, value):
    header = json.loads(zipfile.ZipFile(saved).read("header.json"))
    write_archive(
        tmp_path / "bad.krl", "controller", header, lane.stored()[1] | {name: np.array(value)}
    )
    with pytest.raises(krl.InputError, match="damaged"):
        krl.load(tmp_path / "bad.krl")
