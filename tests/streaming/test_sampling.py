"""Samples do not depend on the chunks, and keep the log's proportions."""

from functools import reduce

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import kernelrl as krl
from kernelrl.streaming.log import Log
from kernelrl.streaming.sampling import Sample, hash_actions, hash_rows


def sample(data, budget, chunks):
    hashes = hash_rows(data, hash_actions(data.actions))
    return reduce(Sample.merge, (Sample.of(data, hashes, budget, rows) for rows in chunks))


def test_a_sample_is_the_least_hashes_however_it_is_merged(fleet):
    data = fleet.data[:5000]
    least = np.argsort(hash_rows(data, hash_actions(data.actions)))[:300]
    chunks = np.array_split(np.random.default_rng(0).permutation(len(data)), 23)
    assert_array_equal(sample(data, 300, chunks).drawn()[0]["states"], data.states[least])
    assert abs(least.mean() / len(data) - 0.5) < 0.06  # 3.5 standard errors of a uniform draw


def test_repeated_rows_keep_their_proportions():
    ends = np.repeat([0.0, 1.0, 2.0], [9000, 990, 10])
    data = krl.Transitions(0 * ends, 0 * ends, 0 * ends, ends)
    drawn = sample(data, 1000, np.array_split(np.arange(len(data)), 7)).drawn()[0]
    assert np.bincount(drawn["next_states"][:, 0].astype(int)).tolist() == [900, 99, 1]


def test_the_pilot_holds_what_is_rare_and_weighs_it_back(fleet):
    data = fleet.data[np.arange(len(fleet.data))]
    data.actions[77] = 5
    pilot, weights = Log.in_memory(data).pilot()
    assert len(pilot) < 0.75 * len(data)
    assert np.unique(pilot.actions).tolist() == [-1, 0, 1, 5]
    assert (pilot.terminated & (weights > 0)).sum() == data.terminated.sum()
    assert_allclose(np.average(pilot.terminated, weights=weights), data.terminated.mean())
    starts = pilot.rows[np.unique(pilot.episodes, return_index=True)[1]]
    assert (fleet.frame.step[starts] == 0).all()


def test_sampled_episodes_are_whole_and_the_same_when_streamed(fleet):
    streamed = krl.open_log(fleet.glob, chunk_rows=9000, verbose=False).episodes()
    assert_array_equal(streamed.states, Log.in_memory(fleet.data).episodes().states)
    assert set(np.bincount(streamed.episodes)) == {49, 50}
    same = np.diff(streamed.episodes) == 0
    assert_array_equal(streamed.states[1:][same], streamed.next_states[:-1][same])
