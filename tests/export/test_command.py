"""`kernelrl export`, from a trained policy to C that balances the pole."""

import ctypes
import json

import numpy as np
import pytest
from typer.testing import CliRunner

import kernelrl as krl
from kernelrl.cli import app


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "pole.krl"
    krl.train("CartPole-v1", steps=4000).save(path)
    return path


def run(*arguments):
    return CliRunner().invoke(app, ["export", *map(str, arguments)], catch_exceptions=False)


def test_a_shrunk_cartpole_policy_balances_from_c(saved, cc):
    small = saved.with_name("small.krl")
    result = json.loads(run(saved, "--max-bytes", "4096B", "--save", small, "--json").stdout)
    assert result["bytes"] <= 4096 and result["shrinking"]["basis"] == "model"
    assert len(krl.load(small).scores[0].centres) == result["shrinking"]["centres"][1]
    cc("-O2 -shared -fPIC", result["output"], "-lm", "-o", saved.with_suffix(".so"))
    act = ctypes.CDLL(str(saved.with_suffix(".so")))[result["function"]]

    def from_c(state):
        action = ctypes.c_double()
        assert act(np.ctypeslib.as_ctypes(state.astype(float)), ctypes.byref(action)) == 0
        return int(action.value)

    assert krl.evaluate(from_c, "CartPole-v1", episodes=10).mean >= 475


def test_sizes_take_units(saved):
    assert "at most" in run(saved, "--max-bytes", "32KB", "--precision", "single").stdout
    assert "const float *state" in saved.with_suffix(".h").read_text()
    with pytest.raises(krl.InputError, match="cannot fit in 1,024"):
        run(saved, "--max-bytes", "1k")
    with pytest.raises(krl.InputError, match="such as 32768"):
        run(saved, "--max-bytes", "small")


def test_the_saved_policy_is_never_overwritten(saved):
    with pytest.raises(krl.InputError, match="is an input"):
        run(saved, "--save", saved)
