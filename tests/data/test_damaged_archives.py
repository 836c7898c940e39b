"""A .npz log with a changed byte is refused or read whole. The oracle is the arrays saved."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kernelrl as krl


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_no_changed_byte_changes_the_log(save, tmp_path, one_database):
    rng, path, refused = np.random.default_rng(0), tmp_path / "log.npz", 0
    states, after = rng.normal(size=(2, 6, 2))
    actions, rewards = np.arange(6) % 2, rng.normal(size=6)
    save(path, observations=states, actions=actions, rewards=rewards, next_observations=after)
    whole = path.read_bytes()
    index = whole.index(b"PK\1\2")  # The list of members, which no checksum covers.
    places = [*range(0, index, 7), *range(index, len(whole))]
    for at in places:
        path.write_bytes(whole[:at] + bytes([whole[at] ^ rng.integers(1, 256)]) + whole[at + 1 :])
        try:
            log = krl.read_transitions(path)
        except krl.InputError as error:
            assert path.name in str(error)
            refused += 1
        else:
            assert_array_equal(np.c_[log.states, log.rewards], np.c_[states, rewards])
            assert_array_equal(log.next_states, after)
    assert refused > len(places) / 2


def test_an_archive_that_the_caller_opened_is_read_on_demand(tmp_path):
    path, states = tmp_path / "log.npz", np.random.default_rng(0).normal(size=(6, 2))
    arrays = {"observations": states, "actions": np.arange(6) % 2, "rewards": np.arange(6.0)}
    np.savez(path, **arrays, next_observations=states + 1, infos=np.array([{}] * 6))
    with np.load(path) as archive:
        assert_array_equal(krl.read_transitions(archive).states, states)
    path.write_bytes(path.read_bytes().replace(states[0, 0].tobytes(), b"damaged!"))
    with np.load(path) as archive, pytest.raises(krl.InputError, match="'observations' is damaged"):
        krl.read_transitions(archive)


def test_a_buffer_with_a_damaged_position_does_not_give_its_unfilled_rows(tmp_path):
    path, states = tmp_path / "buffer.npz", np.random.default_rng(0).normal(size=(400, 1, 2))
    arrays = {"observations": states, "next_observations": states / 2, "rewards": states[..., 0]}
    np.savez(path, **arrays, actions=states[..., :1], pos=np.int64(301), full=False)
    assert_array_equal(krl.read_transitions(path).states, states[:301, 0])
    path.write_bytes(path.read_bytes().replace(np.int64(301).tobytes(), b"damaged!"))
    with pytest.raises(krl.InputError, match=r"filled rows.*pos\.npy"):
        krl.read_transitions(path)
