"""Files that released versions saved, in a folder for each format version. Never rewrite them.

The oracle is answers.json: what each file's policy or controller answered before it was saved.
"""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import kernelrl as krl
from kernelrl.archive import FORMAT_VERSION

FOLDER = Path(__file__).parent
FILES = sorted(FOLDER.glob("*/*.krl"))


def test_every_format_version_has_files():
    assert {int(path.parent.name) for path in FILES} == set(range(1, FORMAT_VERSION + 1))


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_a_released_file_answers_as_it_did(path, tmp_path):
    answers = json.loads(path.with_name("answers.json").read_text())[path.stem]
    krl.load(path).save(tmp_path / "again.krl")
    for loaded in krl.load(path), krl.load(tmp_path / "again.krl"):
        states = np.array(answers["states"])
        actions = np.asarray(loaded(states))
        if actions.dtype.kind == "U":
            assert actions.tolist() == answers["actions"]
        else:  # Another processor may round differently.
            assert_allclose(actions, answers["actions"], atol=1e-6)
        value = loaded.value if isinstance(loaded, krl.Policy) else loaded.cost_to_go
        assert_allclose(value(states), answers["values"], atol=1e-6)
        assert Path(loaded.export(tmp_path / "again.c").source).stat().st_size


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
