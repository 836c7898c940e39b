"""What the tasks share: one batched simulator behind both `step` and the scoring protocols."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from numpy.random import Generator
from numpy.typing import ArrayLike

from kernelrl.checks import Array, Floats, as_floats
from kernelrl.compute.jit import compiled
from kernelrl.errors import InputError

__all__ = ["Task"]


class Task(gymnasium.Env):
    """A Gymnasium environment whose simulator advances any number of episodes at once.

    The simulator's state is the observation unless a subclass overrides `observe` and `embed`.
    `reset(options={"state": s})` starts from the state whose observation is s. No task is
    drawn: each takes Gymnasium's `render_mode`, of which `gymnasium.make` warns unless it is None.
    """

    observation_space: Box

    def __init__(
        self, low: ArrayLike, high: ArrayLike, actions: Box | Discrete | MultiDiscrete
    ) -> None:
        self.observation_space = Box(np.array(low), np.array(high), dtype=np.float64)
        self.action_space = actions
        self._choices = _choices(actions)
        self._state: Floats | None = None

    def draw_starts(self, count: int, rng: Generator) -> Floats:
        """Return the first observations of `count` training episodes."""
        raise NotImplementedError

    def simulate(
        self, states: Floats, actions: Floats, rng: Generator, rewards: Floats, ended: Array
    ) -> None:
        """Move `states` one step in place, and fill in `rewards` and `ended`."""
        raise NotImplementedError

    def observe(self, states: Floats) -> Floats:
        """Return what the agent sees of the simulator's states, as a new array."""
        return states.copy()

    def embed(self, observations: Floats) -> Floats:
        """Return the simulator's states for episodes that start at `observations`."""
        return observations.copy()

    def begin(self, starts: ArrayLike) -> Floats:
        """Check first observations, (d,) or (n, d), and return the simulator's n states."""
        observations, space = np.atleast_2d(as_floats(starts, "state")), self.observation_space
        if observations.shape[1:] != space.shape or not len(observations):
            raise InputError(
                f"A state of this task has {space.shape[0]} numbers, but the shape given is "
                f"{np.shape(starts)}."
            )
        outside = np.argwhere((observations < space.low) | (observations > space.high))
        if len(outside):
            row, i = outside[0]
            raise InputError(
                f"Entry {i} of the state is {observations[row, i]:g}, outside [{space.low[i]:g}, "
                f"{space.high[i]:g}]. Give the state in the units of the observations."
            )
        return self.embed(observations)

    def advance(self, states: Floats, actions: ArrayLike, rng: Generator) -> tuple[Floats, Array]:
        """Move the simulator's n states one step in place; return rewards and terminations."""
        count = len(states)
        try:
            numbers = np.array(actions, np.float64, order="C").reshape(count, len(self._choices))
        except (TypeError, ValueError):
            numbers = None
        if numbers is None or not _allowed(numbers, self._choices):
            raise InputError(
                f"Expected one action from {self.action_space} for each of {count} state(s), but "
                f"got {actions!r}."
            )
        rewards, ended = np.empty(count), np.zeros(count, np.bool_)
        self.simulate(states, numbers, rng, rewards, ended)
        return rewards, ended

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Floats, dict[str, Any]]:
        super().reset(seed=seed)
        options = options or {}
        if unknown := options.keys() - {"state"}:
            raise InputError(f"The only option of reset is 'state', not {unknown.pop()!r}.")
        start = options["state"] if options else self.draw_starts(1, self.np_random)
        self._state = self.begin(as_floats(start, "state").ravel())
        return self.observe(self._state)[0], {}

    def step(self, action: Any) -> tuple[Floats, float, bool, bool, dict[str, Any]]:
        if self._state is None:
            raise gymnasium.error.ResetNeeded("Call reset before step.")
        rewards, ended = self.advance(self._state, action, self.np_random)
        return self.observe(self._state)[0], rewards.item(), ended.item(), False, {}


def _choices(space: Box | Discrete | MultiDiscrete) -> Array:
    """Return the number of values of each component of an action, or 0 where it is continuous."""
    if isinstance(space, Box):
        return np.zeros(space.shape, np.int64)
    return np.array([space.n] if isinstance(space, Discrete) else space.nvec, np.int64)


@compiled
def _allowed(actions: Floats, choices: Array) -> bool:
    for i in range(len(actions)):
        for j in range(len(choices)):
            value = actions[i, j]
            is_index = 0 <= value < choices[j] and value == np.floor(value)
            if not (is_index if choices[j] else np.isfinite(value)):
                return False
    return True
