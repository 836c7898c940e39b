import gymnasium as gym
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from kernelrl.reproduce.sampling import Sampler, random_steps, shares


def test_transitions_are_those_of_the_gymnasium_environment():
    """The poles have no noise, so Gymnasium's own step is the oracle for every row."""
    data, env = Sampler("kernelrl/TwoPoles-v0", 7, 0).take(200), gym.make("kernelrl/TwoPoles-v0")
    assert len(data) == 200 and data.terminated.any()
    for i in range(len(data)):
        env.reset(options={"state": data.states[i]})
        state, reward, terminated, *_ = env.step(data.actions[i])
        assert_allclose(state, data.next_states[i])
        assert (reward, terminated) == (data.rewards[i], data.terminated[i])


def test_episodes_are_unbroken_and_end_at_the_time_limit():
    data = Sampler("kernelrl/HIV-v0", 2, 0).take(500)
    assert np.bincount(data.episodes).tolist() == [200, 200, 50, 50]
    assert np.flatnonzero(data.truncated).tolist() == [199, 399]
    goes_on = data.episodes[1:] == data.episodes[:-1]
    assert_array_equal(data.states[1:][goes_on], data.next_states[:-1][goes_on])


def test_epsilon_is_the_share_of_random_actions():
    """A random action differs from the policy's 3 times in 4; 0.03 is four standard errors."""
    sampler = Sampler("kernelrl/PuddleWorld-v0", 40, 0)
    data = sampler.take(4000, lambda states: np.full(len(states), 2), epsilon=0.4)
    assert np.mean(data.actions != 2) == pytest.approx(0.4 * 3 / 4, abs=0.03)


def test_a_seed_repeats_the_samples():
    first, again, other = (random_steps("kernelrl/Helicopter-v0", 300, seed) for seed in (1, 1, 2))
    assert_array_equal(first.next_states, again.next_states)
    assert not np.array_equal(first.actions, other.actions)


def test_shares_add_up():
    assert shares(103, 4) == [25, 26, 26, 26]
