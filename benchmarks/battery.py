"""A task that is not mechanics: trade with a battery against a noisy daily price."""

import gymnasium as gym
import numpy as np
from scipy.stats import norm

HOURS, POWER, EFFICIENCY, WEAR = 24, 0.25, 0.9, 0.3
MEMORY, SHOCK = 0.8, 0.25


def trade(charge, hour, deviation, action):
    """Return the next charge and the hour's earnings."""
    change = np.clip(charge + POWER * action, 0, 1) - charge
    price = 1 + 0.5 * np.sin(2 * np.pi * hour / HOURS) + deviation
    bought = np.where(change > 0, change / EFFICIENCY, change * EFFICIENCY)
    return charge + change, -price * bought - WEAR * change**2


class Battery(gym.Env):
    """The state is the charge, the hour as a cosine and a sine, and the price's deviation."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (4,), np.float64)
    action_space = gym.spaces.Box(-1, 1, (1,), np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.charge, self.hour, self.deviation = 0.5, self.np_random.integers(HOURS), 0.0
        return self.observe(), {}

    def step(self, action):
        self.charge, reward = trade(self.charge, self.hour, self.deviation, action[0])
        self.hour += 1
        self.deviation = MEMORY * self.deviation + SHOCK * self.np_random.normal()
        return self.observe(), float(reward), False, False, {}

    def observe(self):
        angle = 2 * np.pi * self.hour / HOURS
        return np.array([self.charge, np.cos(angle), np.sin(angle), self.deviation])

    @staticmethod
    def best_return(steps=200):
        """The expected return of the best policy at discount 0.99, by dynamic programming."""
        charges, deviations = np.linspace(0, 1, 17), np.linspace(-2, 2, 81)
        moves = norm.pdf(deviations, MEMORY * deviations[:, None], SHOCK)
        moves /= moves.sum(axis=1, keepdims=True)
        grid = np.meshgrid(
            charges, np.arange(HOURS), deviations, np.linspace(-1, 1, 9), indexing="ij"
        )
        after, rewards = trade(*grid)
        index = np.rint(16 * after).astype(int), (grid[1] + 1) % HOURS, np.arange(81)[:, None]
        values = np.zeros(rewards.shape[:3])
        for _ in range(800):
            q_values = rewards + 0.99 * (values @ moves.T)[index]
            values = q_values.max(axis=3)
        best, values = q_values.argmax(axis=3)[..., None], np.zeros_like(values)
        for _ in range(steps):
            values = np.take_along_axis(rewards + (values @ moves.T)[index], best, 3)[..., 0]
        return values[8, :, 40].mean()
