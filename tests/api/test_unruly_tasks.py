"""Tasks on which random actions mislead. Oracles: the Riccati equation, geometry, expectations."""

from itertools import accumulate

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import TimeLimit
from scipy.linalg import solve_discrete_are

import kernelrl as krl

A, B = np.array([[1.15, 0.2], [0.0, 1.05]]), np.array([[0.0], [0.2]])


class Unstable(gym.Env):
    """Left alone for an episode, it grows ten thousand times. Its bounds are far too wide."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = gym.spaces.Box(-30, 30, (1,), np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.normal(0, 0.5, 2)
        return self.x, {}

    def step(self, u):
        cost, self.x = self.x @ self.x + 0.1 * u @ u, A @ self.x + B @ u
        return self.x, -cost, False, False, {}


class Unicycle(gym.Env):
    """It pays 1 a step until it is within 0.3 of the origin, at a speed of 0.1 a step at most."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (4,), np.float64)
    action_space = gym.spaces.Box(np.array([0, -0.3]), np.array([0.1, 0.3]), dtype=np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.heading = np.exp(2j * np.pi * self.np_random.random(2)) * [1.3, 1]
        return self.observe(), {}

    def step(self, action):
        self.place += action[0] * self.heading
        self.heading *= np.exp(1j * action[1])
        return self.observe(), -1.0, bool(abs(self.place) < 0.3), False, {}

    def observe(self):
        return np.array([self.place, self.heading]).view(float)


@pytest.mark.parametrize("door", ["train", "fit"])
def test_runaways_do_not_blur_an_unstable_plant(door):
    """Random steps cost 1e9 times the optimum, and their log says little of the rest point."""
    env = TimeLimit(Unstable(), 70)
    policy = krl.train(env, 3000) if door == "train" else krl.fit(krl.collect(env, steps=5000))
    P = solve_discrete_are(A, B, np.eye(2), [[0.1]])
    gain = np.linalg.solve(0.1 + B.T @ P @ B, B.T @ P @ A)
    assert (
        krl.evaluate(policy, env, 30).mean > 1.3 * krl.evaluate(lambda x: -gain @ x, env, 30).mean
    )


def test_a_small_goal_is_steered_to():
    env = TimeLimit(Unicycle(), 100)
    # Turning on the spot and then driving straight takes at most 11 + 10 steps.
    returns = (krl.evaluate(krl.train(env, 6000, seed=seed), env, 50).mean for seed in range(3))
    assert 2 in accumulate(each > -21 for each in returns)  # The median, with no needless run.


def test_a_rare_jump_counts_against_the_action_that_risks_it():
    rng = np.random.default_rng(0)
    states, hurries = rng.uniform(-3, 3, 20_000), rng.integers(2, size=20_000)
    slips = rng.random(20_000) < 0.05  # Hurrying gains 0.1, but loses 0.05 * 4 on average.
    after = 0.8 * states + hurries * (0.1 - 4 * slips) + rng.normal(0, 0.01, 20_000)
    policy = krl.fit(krl.Transitions(states, hurries, states, after), 0.9)
    assert policy(states[:, None]).mean() < 0.1


def test_a_goal_that_was_seldom_reached_gets_no_estimate():
    log = krl.collect("Pendulum-v1", steps=1000)
    ended = np.arange(1000) == 199
    data = krl.Transitions(log.states, log.actions, log.rewards, log.next_states, ended)
    with pytest.warns(krl.ProblemWarning, match="too few episodes reach a goal"):
        assert krl.estimate(krl.fit(data, 0.9), data).value is None


def test_a_goal_that_the_policy_reaches_where_the_log_did_is_no_problem():
    task, log = "kernelrl/PuddleWorld-v0", krl.collect("kernelrl/PuddleWorld-v0", steps=1500)
    policy = krl.fit(log, 0.95)
    assert 0 < log.terminated.sum() < 8 and not policy.info["problems"]
    assert krl.evaluate(policy, task, episodes=10).mean > 4  # The goal pays 5.


def test_an_interruption_before_any_plan_keeps_the_steps():
    def interrupt(done):
        if done > 0.1:
            raise KeyboardInterrupt

    with pytest.warns(UserWarning, match="Interrupted"):
        policy = krl.train("MountainCar-v0", 2000, progress=interrupt)
    assert 200 < len(policy.experience) < 400


def test_a_chance_of_winning_is_valued_at_its_rate():
    rng = np.random.default_rng(0)
    states, ended = rng.normal(size=(2, 3000, 2)), np.ones(3000, bool)
    one, other = (
        krl.Transitions(x, rng.integers(2, size=3000), rng.random(3000) < 0.2, x, ended)
        for x in states
    )
    assert krl.estimate(krl.fit(one), other).value == pytest.approx(0.2, abs=0.04)


def test_a_landing_and_a_crash_may_share_the_ground():
    rng = np.random.default_rng(0)
    states, pushes = rng.uniform([-1, 0], [1, 1], (6000, 2)), rng.choice([-1, 1], 6000)
    after = states + np.column_stack([0.2 * pushes, np.full(6000, -0.1)])
    down = after[:, 1] < 0
    rewards = down * np.where(np.abs(after[:, 0]) < 0.5, 100, -100)
    policy = krl.fit(krl.Transitions(states, pushes, rewards, after, down))
    assert policy.value([0.0, 0.45]) == pytest.approx(100 * 0.99**4, abs=10)


def test_a_few_chance_endings_are_not_taken_for_more():
    rng = np.random.default_rng(0)
    states, ended = rng.normal(size=(2001, 2)), np.arange(2000) % 500 == 499
    data = krl.Transitions(states[:-1], np.zeros(2000), np.ones(2000), states[1:], ended)
    assert np.median(krl.fit(data).value(states)) == pytest.approx(1 / (1 - 0.99 * 0.998), rel=0.1)
