"""Saving and loading. The oracle is the policy in memory."""

import zipfile

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kernelrl as krl


@pytest.fixture(scope="module")
def policies():
    data, kernel = krl.collect("CartPole-v1", steps=300), krl.kernels.Matern52(0.5)
    return {
        "train": krl.train("Pendulum-v1", 300),
        "fit": krl.fit(data),
        "KBRL": krl.KBRL(kernel).fit(data).policy_,
        "KBSF": krl.KBSF(20, kernel, neighbors=(4, 3)).fit(data).policy_,
    }


@pytest.mark.parametrize("name", ["train", "fit", "KBRL", "KBSF"])
def test_save_then_load_changes_nothing(policies, name, tmp_path):
    policy = policies[name]
    policy.save(tmp_path / "p.krl")
    loaded = krl.load(tmp_path / "p.krl")
    states = np.random.default_rng(0).normal(size=(50, len(policy.names)))
    for method in "__call__", "value", "q_values", "support":
        assert_array_equal(getattr(loaded, method)(states), getattr(policy, method)(states))
        assert_allclose(getattr(loaded, method)(states[0]), getattr(policy, method)(states)[0])
    assert loaded.info == policy.info
    assert_allclose(policy.q_values(states).max(axis=1), policy.value(states))
    assert_array_equal(policy.support([policy.evidence.states[0], states[0] + 1e6]), [1, 0])


def members(policy, path):
    policy.save(path, force=True)
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def write(path, contents):
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in contents.items():
            archive.writestr(name, content)


def test_damage_is_named(policies, tmp_path):
    path = tmp_path / "p.krl"
    contents = members(policies["KBSF"], path)
    whole = path.read_bytes()
    middle = whole.index(contents["policy.scores.0.table.npy"]) + 200
    for damaged in (
        b"",
        b"a,b\n1,2",
        whole[:-100],
        whole[:middle] + b"12345678" + whole[middle + 8 :],
    ):
        path.write_bytes(damaged)
        with pytest.raises(krl.InputError, match=r"p\.krl is damaged"):
            krl.load(path)
    write(path, contents | {"header.json": '{"version": 99}'})
    with pytest.raises(krl.InputError, match="version 99"):
        krl.load(path)
