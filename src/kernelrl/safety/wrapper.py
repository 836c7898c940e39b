"""Put a safety filter between any agent and a Gymnasium environment."""

import math
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from kernelrl.archive import PathLike
from kernelrl.errors import InputError
from kernelrl.models.symbolic.system import System
from kernelrl.safety.filter import SafetyFilter

__all__ = ["SafetyWrapper"]


class SafetyWrapper(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Replaces each action by the nearest safe one.

    `info["safety"]` holds the `control` that was applied, the filter's `status` and `margin`, and
    whether it `intervened`. The constraints hold as far as the system describes the environment.

    Args:
        guard: a `SafetyFilter`, or a system for which to build one.
        state: maps an observation to the system's state; by default they are the same.
    """

    def __init__(
        self,
        env: gym.Env,
        guard: SafetyFilter | System | PathLike,
        state: Callable[[Any], ArrayLike] | None = None,
    ) -> None:
        self.guard = guard if isinstance(guard, SafetyFilter) else SafetyFilter(guard)
        gym.utils.RecordConstructorArgs.__init__(self, guard=self.guard, state=state)
        gym.Wrapper.__init__(self, env)
        _check(env, self.guard.system, state is None)
        self._to_state = state or np.ravel
        self._state: Any = None

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        self._state = np.array(self._to_state(observation), float)
        return observation, info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        if self._state is None:
            raise gym.error.ResetNeeded("Call reset() before step().")
        nominal, space = np.ravel(action), self.action_space
        step = self.guard(self._state, nominal)
        control = step.control.astype(space.dtype).reshape(space.shape or ())
        observation, reward, terminated, truncated, info = self.env.step(control)
        self._state = np.array(self._to_state(observation), float)
        safety = step._asdict() | {"intervened": bool((step.control != nominal).any())}
        return observation, reward, terminated, truncated, {**info, "safety": safety}


def _check(env: gym.Env, system: System, observes_state: bool) -> None:
    """Refuse an environment in which the filter's controls would not do what it expects."""
    space, names = env.action_space, system.control_names
    if (
        not isinstance(space, gym.spaces.Box)
        or space.low.size != len(names)
        or space.dtype.kind != "f"
    ):
        raise InputError(f"The actions must be a Box of numbers for {names}, not {space}.")
    rounding = 1e-6 * system.control_span
    beyond = np.maximum(
        space.low.ravel() - system.control_low, system.control_high - space.high.ravel()
    )
    if (beyond > rounding).any():
        raise InputError(f"The system's control ranges must lie within the actions, {space}.")
    shape = env.observation_space.shape
    if observes_state and (shape is None or math.prod(shape) != len(system.state_names)):
        raise InputError(
            f"The observations, {env.observation_space}, are not the states {system.state_names}. "
            "Pass state=, a function from an observation to the state."
        )
    if not math.isclose(dt := getattr(env.unwrapped, "dt", system.sample_time), system.sample_time):
        raise InputError(
            f"The environment steps by dt = {dt:g}; make that the system's sample_time."
        )
