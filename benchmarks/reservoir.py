"""A task that is not mechanics: run a dam for power, against a noisy river and a risk of floods."""

import gymnasium as gym
import numpy as np
from scipy.stats import norm

MEMORY, SHOCK = 0.85, 0.3
MEAN_INFLOW, MOST_RELEASE = 0.04, 0.12


def release(level, wetness, action):
    """Return the next level, as a share of the dam's height, and the day's earnings."""
    there = level + MEAN_INFLOW * np.exp(wetness)
    released = np.minimum(MOST_RELEASE * action, there)
    spilt = np.maximum(there - released - 1, 0)
    power = released / MOST_RELEASE * (0.3 + level)
    return there - released - spilt, np.sqrt(power) - 30 * spilt


class Reservoir(gym.Env):
    """The state is the level and the logarithm of the inflow. The action opens the turbines."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = gym.spaces.Box(0, 1, (1,), np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level, self.wetness = 0.5, 0.0
        return np.array([self.level, self.wetness]), {}

    def step(self, action):
        self.level, reward = release(self.level, self.wetness, action[0])
        self.wetness = MEMORY * self.wetness + SHOCK * self.np_random.normal()
        return np.array([self.level, self.wetness]), float(reward), False, False, {}

    @staticmethod
    def best_return(steps=200):
        """The expected return of the best policy at discount 0.99, by dynamic programming."""
        levels, wetnesses = np.linspace(0, 1, 101), np.linspace(-2.5, 2.5, 41)
        moves = norm.pdf(wetnesses, MEMORY * wetnesses[:, None], SHOCK)
        moves /= moves.sum(axis=1, keepdims=True)
        after, rewards = release(
            *np.meshgrid(levels, wetnesses, np.linspace(0, 1, 41), indexing="ij")
        )
        below = np.minimum((100 * after).astype(int), 99)
        share, columns = 100 * after - below, np.arange(41)[:, None]

        def ahead(values):
            expected = values @ moves.T
            return (1 - share) * expected[below, columns] + share * expected[below + 1, columns]

        values = np.zeros(rewards.shape[:2])
        for _ in range(600):
            q_values = rewards + 0.99 * ahead(values)
            values = q_values.max(axis=2)
        best, values = q_values.argmax(axis=2)[..., None], np.zeros_like(values)
        for _ in range(steps):
            values = np.take_along_axis(rewards + ahead(values), best, 2)[..., 0]
        return values[50, 20]
