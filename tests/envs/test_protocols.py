"""Oracles: episodes stepped one at a time through Gymnasium, and reference returns for HIV."""

import gymnasium as gym
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kernelrl as krl
from kernelrl.envs import PROTOCOLS, SignOfLQR, score, tuned_lqr


def always(action):
    return lambda states: np.array([action] * len(states))


def one_episode(env, policy, start, discount, horizon):
    state, total = env.reset(seed=0, options={"state": start})[0], 0.0
    for step in range(horizon):
        state, reward, terminated, *_ = env.step(policy(state[None])[0])
        total += discount**step * reward
        if terminated:
            break
    return total, step + 1, terminated


@pytest.mark.parametrize(("action", "expected"), [(0, 8.447e5), (3, 1.971e6)])
def test_hiv_reference_returns(action, expected):
    found = score(always(action), "kernelrl/HIV-v0", horizon=200).mean
    assert_allclose(found, expected, rtol=5e-4)  # one unit in the fourth figure


def test_lockstep_equals_separate_episodes():
    env = gym.make("kernelrl/TwoPoles-v0")
    policy, starts = SignOfLQR(env), PROTOCOLS[env.spec.id].starts(env.unwrapped, None)
    found = score(policy, env, horizon=60)
    returns, steps, fell = np.transpose([one_episode(env, policy, s, 0.99, 60) for s in starts])
    assert 0 < fell.mean() < 1
    assert_allclose(found.returns, returns)
    assert_array_equal(found.steps, steps)
    assert found.mean == 1 - fell.mean()


@pytest.mark.parametrize("name", PROTOCOLS)
def test_one_episode_has_the_same_noise_as_gymnasium(name):
    env, protocol = gym.make(name), PROTOCOLS[name]
    env.action_space.seed(0)
    policy, start = always(env.action_space.sample()), env.reset(seed=1)[0]
    found = score(policy, name, starts=start, horizon=40)
    expected = one_episode(env, policy, start, protocol.discount, 40)
    assert_allclose([found.returns[0], found.steps[0], found.terminated[0]], expected)


@pytest.mark.parametrize(
    ("name", "count"), [("PuddleWorld", 13), ("OnePole", 81), ("TwoPoles", 64), ("ThreePoles", 256)]
)
def test_number_of_different_starts(name, count):
    env = gym.make(f"kernelrl/{name}-v0")
    assert len(np.unique(PROTOCOLS[env.spec.id].starts(env.unwrapped, None), axis=0)) == count


@pytest.mark.parametrize("interval", [0.01, 0.05])
def test_pendulum_scores_seconds_at_any_interval(interval):
    env = gym.make("kernelrl/ContinuousTimePendulum-v0", interval=interval)
    assert_allclose(score(lambda states: states @ [-30, -6], env).mean, 10)
    assert score(always(0.0), env).mean < 1


def test_pumping_energy_climbs_the_hill_and_resting_does_not():
    name = "kernelrl/ContinuousTimeMountainCar-v0"
    assert score(lambda states: np.sign(states[:, 1] - 0.5), name).terminated.all()
    assert_allclose(score(always(0.0), name).mean, 300)


def test_tuning_finds_the_best_weights_of_a_sample():
    name = "kernelrl/OnePole-v0"
    best = score(tuned_lqr(name), name).mean
    others = [score(SignOfLQR(name, w), name).mean for w in ([1] * 4, [100] * 4, [0.01, 1, 1e4, 1])]
    assert best >= max(others)
    assert best > 0.85


@pytest.mark.parametrize("name", ["OnePole", "TwoPoles", "ThreePoles"])
def test_lqr_balances_from_the_upright(name):
    env = gym.make(f"kernelrl/{name}-v0")
    assert score(SignOfLQR(env), env, starts=np.zeros(env.observation_space.shape)).mean == 1


def test_bad_input_is_refused():
    with pytest.raises(krl.InputError, match="Did you mean 'kernelrl/HIV-v0'"):
        score(always(0), "kernelrl/HIV")
    with pytest.raises(krl.InputError, match="each of 81"):
        score(lambda states: 0, "kernelrl/OnePole-v0")
    with pytest.raises(krl.InputError, match="pole tasks"):
        SignOfLQR("kernelrl/HIV-v0")
