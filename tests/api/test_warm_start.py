"""Warm starts, factories, workers and early resets. Oracle: what the environment itself counts."""

import gymnasium as gym
import numpy as np
import pytest

import kernelrl as krl


def pump(x):
    """Push the way that the car moves, which climbs the mountain in about 120 steps."""
    return 2 * int(x[1] >= 0)


@pytest.mark.parametrize("source", ["controller", "file"])
def test_a_warm_start_shows_a_goal_that_so_few_steps_would_not_find(source, tmp_path):
    start = pump
    if source == "file":
        krl.write_transitions(krl.collect("MountainCar-v0", pump, 800), start := tmp_path / "a.csv")
    steps = 1300 if source == "controller" else 500
    policy = krl.train("MountainCar-v0", steps, warm_start=start, effort=0.5)
    assert (policy.info["steps"], len(policy.experience)) == (steps, 1300)
    assert krl.evaluate(policy, "MountainCar-v0", 10).mean > -140


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        (lambda: {"warm_start": krl.collect("CartPole-v1", steps=9)}, "has 2 numbers"),
        (lambda: {"warm_start": krl.collect("MountainCarContinuous-v0", steps=9)}, "not in Disc"),
        (lambda: {"warm_start": [pump, pump]}, "one controller"),
        (lambda: {"warm_start": 3}, "callable"),
        (lambda: {"effort": 17}, "at most 16"),
        (lambda: {"workers": 65}, "from 1 to 64"),
    ],
)
def test_bad_options_are_named(options, phrase):
    with pytest.raises(krl.InputError, match=phrase):
        krl.train("MountainCar-v0", 100, **options())


def test_workers_each_step_a_copy_from_a_factory():
    policy = krl.train(lambda: gym.make("CartPole-v1"), 1001, workers=2)
    assert policy.info["steps"] == len(policy.experience) == 1000
    assert krl.evaluate(policy, "CartPole-v1", 5).mean > 150  # random actions earn 22
    with pytest.raises(krl.InputError, match="function that makes"):
        krl.train(gym.make("CartPole-v1"), 100, workers=2)


class Endless(gym.Env):
    """Each episode has a target of its own, and never ends."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space, resets = gym.spaces.Discrete(2), 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.resets = self.np_random.uniform(-1, 1, 2), self.resets + 1
        return self.x, {}

    def step(self, action):
        self.x = self.x * [0.95, 1] + [0.2 * action - 0.1, 0]
        return self.x, -((self.x[0] - self.x[1]) ** 2), False, False, {}


def test_endless_episodes_are_cut_so_that_many_targets_are_seen():
    policy = krl.train(env := Endless(), 2000, 0.9, effort=0.5)
    assert env.resets > 4
    for target in -0.5, 0.5:
        assert [policy([target + gap, target]) for gap in (-0.3, 0.3)] == [1, 0]
