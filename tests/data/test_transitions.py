"""Samples that would be mixed up, or read wrongly, are refused."""

import numpy as np
import pytest

import kernelrl as krl


def samples(actions=(0, 1), names=("x", "v"), **options):
    states = np.eye(2, len(names))
    return krl.Transitions(states, actions, [1, 2], states, names=names, **options)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (samples(names=("v", "x")), "state is"),
        (samples(names=("x",)), "state is"),
        (samples(["0", "1"]), "like '0' do not go with earlier ones like 0"),
        (samples([[0.5], [1.5]]), "do not go with"),
    ],
)
def test_unlike_samples_are_not_put_together(other, message):
    with pytest.raises(krl.InputError, match=message):
        krl.Transitions.concatenate([samples(), other])
    with pytest.raises(krl.InputError, match=message):
        krl.KBSF(2, krl.kernels.Gaussian()).fit(samples()).partial_fit(other)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"names": ("x", "x")}, "must all differ"),
        ({"episodes": [0, np.nan]}, "episodes holds NaN at row 1"),
        ({"forbid": "1: x > 0"}, "maps actions to conditions"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(krl.InputError, match=message):
        samples(**options)


def test_a_tilde_is_the_home_folder(read, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    krl.write_transitions(samples(), "~/log.npz")
    assert (tmp_path / "log.npz").is_file()
    assert read("~/log.npz").rewards.tolist() == [1, 2]
