"""Files that released versions saved, in a folder for each format version. Never rewrite them.

The oracle is answers.json: what each file's agent or model answered before it was saved.
"""

import json
import random
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import kernelrl as krl
from kernelrl.archive import FORMAT_VERSION, read_archive, write_archive

FOLDER = Path(__file__).parent
FILES = sorted(FOLDER.glob("*/*.krl"))
VALUES = [None, -1, 0, 2.5, 10**12, True, "", "x", [], [[1]], {}, "policy.evidence.states"]
ARRAYS = [np.zeros(0), np.ones(3), np.ones((2, 2), int), np.full((4, 4), np.nan), np.array("x")]


def name_of(path):
    return f"{path.parent.name}-{path.stem}"


def recorded(path):
    return json.loads(path.with_name("answers.json").read_text())[path.stem]


def answers(loaded, asked):
    """Put the recorded questions: inputs to a model, readings to a loop, or states to a law."""
    if "inputs" in asked:
        return {"predicted": loaded.predict(asked["readings"], asked["inputs"]).ravel()}
    if "readings" in asked:
        actions, statuses, _ = zip(*map(loaded.start().step, asked["readings"]), strict=True)
        return {"actions": actions, "statuses": statuses}
    value = loaded.value if isinstance(loaded, krl.Policy) else loaded.cost_to_go
    return {"actions": loaded.step(asked["states"]).control, "values": value(asked["states"])}


def test_every_format_version_has_files():
    assert {int(path.parent.name) for path in FILES} == set(range(1, FORMAT_VERSION + 1))


@pytest.mark.parametrize("path", FILES, ids=name_of)
def test_a_released_file_answers_as_it_did(path, tmp_path):
    expected, first = recorded(path), krl.load(path)
    first.save(tmp_path / "again.krl")
    for loaded in first, krl.load(tmp_path / "again.krl"):
        for key, found in answers(loaded, expected).items():
            if np.asarray(found).dtype.kind == "U":
                assert list(found) == expected[key]
            else:  # Another processor may round differently, which finite differences magnify.
                assert_allclose(found, expected[key], atol=1e-4 if "statuses" in expected else 1e-6)
    if isinstance(loaded, krl.Agent):
        assert Path(loaded.export(tmp_path / "again.c").source).stat().st_size


def alter(header, arrays, rng):
    """Replace or remove one entry of the header, or spoil one array."""
    if rng.random() < 0.4:
        array = arrays[name := rng.choice(list(arrays))]
        near = [np.atleast_1d(array)[1:], array.T, array[None], np.zeros_like(array)]
        if array.dtype.kind in "if":
            near += [-array, array + 99, array * np.nan]
        arrays[name] = rng.choice(near + ARRAYS)
        return
    tree, key = header, rng.choice([key for key in header if key not in ("format", "version")])
    while isinstance(tree[key], list | dict) and tree[key] and rng.random() < 0.85:
        tree = tree[key]
        key = rng.choice(list(tree) if isinstance(tree, dict) else range(len(tree)))
    tree[key] = rng.choice(VALUES)
    if rng.random() < 0.15:
        del tree[key]


# A controller of version 1 takes a second to load, as it builds its filter anew.
@pytest.mark.parametrize("path", [p for p in FILES if name_of(p) != "1-controller"], ids=name_of)
def test_an_altered_file_works_or_is_refused(path, tmp_path):
    rng, asked, refusals = random.Random(0), recorded(path), 0
    for _ in range(25):
        header, arrays = read_archive(path, lambda *parts: parts)
        kind = header["kind"]
        alter(header, arrays, rng)
        write_archive(tmp_path / "altered.krl", kind, header, arrays, force=True)
        try:
            answers(loaded := krl.load(tmp_path / "altered.krl"), asked)
            if isinstance(loaded, krl.Policy) and "states" in asked:
                assert len(loaded.q_values(asked["states"])) == len(loaded.support(asked["states"]))
        except krl.InputError as error:
            refusals += "altered.krl is damaged" in str(error)
    assert refusals >= 5


def test_a_released_run_can_be_resumed():
    policy = krl.train("Pendulum-v1", 100, resume=FOLDER / "1" / "trained.krl")
    assert len(policy.experience) == policy.info["steps"] == 400


def test_a_released_verdict_is_migrated(tmp_path):
    policy = krl.load(FOLDER / "1" / "fitted.krl")
    assert policy.info["improves_on_log"] and policy.info["imitates"] is False
    # The command of that release added an estimate, which could be below the log's own value.
    policy.info["estimate"] = {"value": -2.0, "logged_value": -1.0, "cross_fitted": True}
    policy.save(tmp_path / "p.krl")
    info = krl.load(tmp_path / "p.krl").info
    assert info["estimate"] == {"value": -2.0, "logged_value": -1.0, "in_sample": True}
    assert not info["improves_on_log"]
