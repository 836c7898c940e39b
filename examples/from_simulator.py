"""You have a simulator: keep a tank's level at its set point, with a pump that is slow to respond.

Writes tank.krl, tank.html, tank.c and tank.h to the current folder.
"""

import gymnasium as gym
import numpy as np

import kernelrl as krl


class Tank(gym.Env):
    """The state is the level in metres and the inflow in litres a second."""

    observation_space = gym.spaces.Box(0, np.inf, (2,), np.float64)
    action_space = gym.spaces.Box(0, 40, (1,), np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level, self.inflow = self.np_random.uniform([0.2, 0], [1.8, 30])
        return np.array([self.level, self.inflow]), {}

    def step(self, action):
        demand = 15 * np.sqrt(self.level) * self.np_random.uniform(0.8, 1.2)
        self.level = max(self.level + (self.inflow - demand) / 200, 0.0)
        self.inflow += 0.3 * (action[0] - self.inflow)
        spilt = bool(self.level > 2)
        reward = -abs(self.level - 1.2) - 0.002 * abs(action[0] - self.inflow) - 50 * spilt
        return np.array([self.level, self.inflow]), float(reward), spilt, False, {}


env = gym.wrappers.TimeLimit(Tank(), 100)
policy = krl.train(env, steps=3000, discount=0.95, names=["level", "inflow"])
print("Learnt:       ", krl.evaluate(policy, env))
print("Constant flow:", krl.evaluate(lambda state: [16.4], env))

policy.save("tank.krl")
krl.report(policy, env, "tank.html")
policy.export("tank.c")
