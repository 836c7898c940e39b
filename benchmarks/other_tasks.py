"""Tasks by other people as Gymnasium environments, for suite.py. Needs dm_control and mujoco."""

import gymnasium as gym
import numpy as np


class ControlSuite(gym.Env):
    """A task of the DeepMind Control Suite, such as "finger-spin". An action lasts two frames."""

    def __init__(self, name):
        from dm_control import suite

        self.env = suite.load(*name.split("-"))
        actions, parts = self.env.action_spec(), self.env.observation_spec().values()
        size = sum(int(np.prod(part.shape)) for part in parts)
        self.action_space = gym.spaces.Box(actions.minimum, actions.maximum, dtype=np.float64)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (size,), np.float64)

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.env.task.random.seed(seed % 2**32)
        return self._flat(self.env.reset()), {}

    def step(self, action):
        first, second = self.env.step(action), self.env.step(action)
        return self._flat(second), float(first.reward + second.reward), False, second.last(), {}

    @staticmethod
    def _flat(step):
        return np.concatenate([np.ravel(part) for part in step.observation.values()])


def seeing(name, columns):
    """Return a task that shows only some columns of its observation."""
    env = gym.make(name)
    space = gym.spaces.Box(-np.inf, np.inf, (len(columns),), np.float64)
    return gym.wrappers.TransformObservation(env, lambda x: x[columns].astype(float), space)


class Noisy(gym.ObservationWrapper):
    """Adds Gaussian noise whose standard deviation is a share of each bound."""

    def __init__(self, name, share):
        super().__init__(gym.make(name))
        self.sizes = share * self.env.observation_space.high
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, self.sizes.shape, np.float64)

    def observation(self, observation):
        return observation + self.np_random.normal(0, self.sizes)


class Delayed(gym.Wrapper):
    """An action takes effect so many steps late."""

    def __init__(self, name, steps):
        super().__init__(gym.make(name))
        self.steps = steps

    def reset(self, **options):
        space = self.action_space
        self.queue = [np.zeros(space.shape, space.dtype)] * self.steps
        return self.env.reset(**options)

    def step(self, action):
        self.queue.append(np.array(action))
        return self.env.step(self.queue.pop(0))


def winding_pendulum():
    """Return Gymnasium's pendulum, showing its angle, which winds without limit, and its speed."""
    env = gym.make("Pendulum-v1")
    space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float64)
    return gym.wrappers.TransformObservation(env, lambda _: np.array(env.unwrapped.state), space)


class EndsAtTheLimit(gym.Wrapper):
    """Reports the time limit as a termination."""

    def __init__(self, name):
        super().__init__(gym.make(name))

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward, terminated or truncated, False, info
