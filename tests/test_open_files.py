"""No file stays open behind an error that a caller keeps. The oracle is the system's own list."""

from pathlib import Path

import numpy as np
import pytest

import kernelrl as krl

DESCRIPTORS = Path("/proc/self/fd")
pytestmark = pytest.mark.skipif(not DESCRIPTORS.exists(), reason="Only Linux lists them there.")


def is_open(path):
    return path.resolve() in {descriptor.resolve() for descriptor in DESCRIPTORS.iterdir()}


def test_a_damaged_policy_is_closed(tmp_path):
    path, data = tmp_path / "p.krl", krl.collect("CartPole-v1", steps=300)
    krl.KBRL(krl.kernels.Matern52(0.5)).fit(data).policy_.save(path)
    path.write_bytes(path.read_bytes().replace(b"\x93NUMPY", b"damage"))
    with pytest.raises(krl.InputError) as kept:
        krl.load(path)
    assert not is_open(path)
    assert "damaged" in str(kept.value)


def test_a_refused_log_of_arrays_is_closed(tmp_path):
    np.savez(path := tmp_path / "log.npz", level=np.arange(9.0))
    with pytest.raises(krl.InputError) as kept:
        krl.read_transitions(path)
    assert not is_open(path)
    assert "level" in str(kept.value)
