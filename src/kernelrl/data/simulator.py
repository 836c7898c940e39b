"""Step any Gymnasium environment, single or vectorised, and keep a record of true transitions."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

import gymnasium
import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.data.spaces import flatten, is_tabular, layout_of, names_in
from kernelrl.data.transitions import Transitions
from kernelrl.errors import InputError

__all__ = ["Simulator", "opened"]

MAX_WORKERS = 64
_ENVIRONMENTS = gymnasium.Env, gymnasium.vector.VectorEnv
_CHUNK = 10_000  # transitions that wait as Python objects before they become arrays
_OLD_API = (
    "The old Gym API, whose step returns four values, is not supported. Subclass gymnasium.Env, "
    "with reset(seed=, options=) returning (observation, info) and step returning (observation, "
    "reward, terminated, truncated, info); or convert it with the package shimmy."
)
# What Python says when a wrapper, or the code here, meets the old API.
_OLD_SIGNS = re.compile(
    r"unpack \(expected 5, got 4\)|reset\(\) got an unexpected keyword argument '(seed|options)'"
)


@contextmanager
def opened(env: Any, seed: int, workers: int = 1) -> Iterator["Simulator"]:
    """Yield a simulator of an id, a factory, an Env or a VectorEnv.

    One made here is closed afterwards. Several `workers` each step a copy in a process of its own.
    """
    if not 1 <= workers <= MAX_WORKERS:
        raise InputError(f"workers must be from 1 to {MAX_WORKERS}, not {workers}.")
    if isinstance(env, _ENVIRONMENTS):
        if workers > 1:
            raise InputError("workers needs an id, or a function that makes the environment.")
        yield Simulator(env, seed)
        return
    made = _made(env)
    if workers > 1:
        made.close()
        if not isinstance(made, gymnasium.Env):
            raise InputError("workers needs a function that makes one Env, not a VectorEnv.")
        copies = [partial(_made, env)] * workers
        made = gymnasium.vector.AsyncVectorEnv(copies, autoreset_mode="SameStep")
    with closing(made):
        yield Simulator(made, seed)


def _made(env: Any) -> Any:
    if isinstance(env, str):
        try:
            return gymnasium.make(env)
        except (gymnasium.error.Error, ImportError, ValueError) as error:
            raise InputError(f"Cannot make the environment {env!r}: {error}") from error
    made = env() if callable(env) else env
    if not isinstance(made, _ENVIRONMENTS):
        old = f" {_OLD_API}" if hasattr(made, "step") else ""
        raise InputError(
            "Expected a Gymnasium id, Env or VectorEnv, or a function that makes one, not "
            f"{type(made).__name__}.{old}"
        )
    return made


class Simulator:
    """`count` copies of a task, stepped together, with resets hidden.

    Attributes:
        observation: what the environment last returned, for policies that want its own form.
        states: (count, d), the flat state from which each copy takes its next step.
        tabular: whether the states are labels, which have no order and no in-between.
        taken: steps asked of the environment so far, those that only reset a copy included.
        recorded: transitions so far.
        rewards: what the last step paid each copy.
        returns, lengths: of each copy's episode so far.
        finished: (copy, step at the end, return, length) of each whole episode, in order.
        watcher: is told each transition's state, action, next state and whether it terminated.
    """

    def __init__(self, env: Any, seed: int) -> None:
        self.env, self.vectorised = env, isinstance(env, gymnasium.vector.VectorEnv)
        self.count: int = env.num_envs if self.vectorised else 1
        self.action_space = env.single_action_space if self.vectorised else env.action_space
        self.continuous = isinstance(self.action_space, gymnasium.spaces.Box)
        observations = env.single_observation_space if self.vectorised else env.observation_space
        self.layout = layout_of(observations)
        self.structure = None if len(self.layout.get("shape", ())) == 1 else self.layout
        self.tabular = is_tabular(observations)
        self.names = tuple(names_in(self.layout))
        self.time_limit: int | None = getattr(env.spec, "max_episode_steps", None)
        self._mode = _autoreset_mode(env) if self.vectorised else None
        self.taken = self.recorded = self._started = 0
        self.finished: list[tuple[int, int, float, int]] = []
        self.watcher: Callable[[Floats, Any, Floats, bool], None] | None = None
        self._record: list[tuple[Any, ...]] = []
        self._chunks: list[list[Array]] = []
        self.restart(seed)

    def rename(self, names: Sequence[str]) -> None:
        if len(names) != len(self.names):
            raise InputError(f"names has {len(names)} entries for {len(self.names)} numbers.")
        self.names = tuple(names)

    def step(self, actions: Array, record: bool = True) -> list[int]:
        """Take actions (count, ...), and return the copies whose episodes ended."""
        before, kept = self.states, actions.copy()  # an environment may change what it is given
        rewards, terminated, truncated, info = self._advance(actions)
        self.rewards, ended = rewards, []
        for copy in range(self.count):
            if self._resetting[copy]:  # this step only reset the copy, and ignored its action
                self._resetting[copy] = False
                continue
            after, reward = self.states[copy], _as_reward(rewards[copy])
            stopped, cut = bool(terminated[copy]), bool(truncated[copy])
            self.returns[copy] += reward
            self.lengths[copy] += 1
            if (stopped or cut) and self._mode == "SameStep":
                after = flatten(self.layout, _final_observation(info, copy))[0][0]
            if record:
                action, episode = kept[copy], self._episodes[copy]
                self._record.append((before[copy], action, reward, after, stopped, cut, episode))
                self.recorded += 1
                if self.watcher:
                    self.watcher(before[copy], action, after, stopped)
            if stopped or cut:
                ended.append(copy)
                self._close_episode(copy)
        if len(self._record) >= _CHUNK:
            self._compact()
        if ended and not self.vectorised:
            self._reset()
        elif ended and self._mode == "Disabled":
            self._reset(options={"reset_mask": np.isin(range(self.count), ended)})
        return ended

    def restart(self, seed: int | None = None) -> None:
        """Reset every copy, and drop the episodes that were under way."""
        self._episodes = list(range(self._started, self._started + self.count))
        self._started += self.count
        self.returns, self.lengths = [0.0] * self.count, [0] * self.count
        self._resetting = [False] * self.count
        self._reset(seed=seed)

    def transitions(self, most: int | None = None) -> Transitions:
        """Return the first `most` transitions, or all, with each episode's rows together."""
        self._compact()
        columns = [np.concatenate(parts)[:most] for parts in zip(*self._chunks, strict=True)]
        order = np.argsort(columns[-1], kind="stable")
        reading = {"observations": self.structure} if self.structure else {}
        shared: Any = {"names": self.names, "continuous": self.continuous, "reading": reading}
        return Transitions(*(column[order] for column in columns), **shared)

    def _advance(self, actions: Array) -> tuple[Any, Any, Any, Any]:
        """Step the environment. Return each copy's reward and two end flags, and the info."""
        self.taken += self.count
        action: Any = actions
        if not self.vectorised:
            action = actions[0] if actions.ndim > 1 or actions.dtype.kind == "f" else actions.item()
        try:
            observation, reward, terminated, truncated, info = self.env.step(action)
        except ValueError as error:
            _refuse_old_api(error)
            raise
        self._see(observation)
        if self.vectorised:
            return reward, terminated, truncated, info
        return [reward], [terminated], [truncated], info

    def _reset(self, **options: Any) -> None:
        try:
            result = self.env.reset(**options)
        except TypeError as error:
            _refuse_old_api(error)
            raise
        paired = isinstance(result, tuple | list) and len(result) == 2
        if not paired or not isinstance(result[1], Mapping | list | None):
            raise InputError(f"The environment's reset returned no info. {_OLD_API}")
        self._see(result[0])

    def _compact(self) -> None:
        if self._record:
            self._chunks.append([np.array(column) for column in zip(*self._record, strict=True)])
            self._record = []

    def _see(self, observation: Any) -> None:
        self.observation = observation
        self.states: Floats = flatten(self.layout, observation)[0]

    def _close_episode(self, copy: int) -> None:
        self.finished.append((copy, self.taken, self.returns[copy], self.lengths[copy]))
        self.returns[copy], self.lengths[copy] = 0.0, 0
        self._episodes[copy], self._started = self._started, self._started + 1
        self._resetting[copy] = self._mode == "NextStep"


def _refuse_old_api(error: Exception) -> None:
    if _OLD_SIGNS.search(str(error)):
        raise InputError(f"{_OLD_API} ({error})") from error


def _autoreset_mode(env: Any) -> str:
    """Read the attribute first: some versions of Gymnasium leave a wrong mode in the metadata."""
    mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    return str(getattr(mode, "value", mode or "NextStep"))


def _final_observation(info: Any, copy: int) -> Any:
    return info[copy]["final_obs"] if isinstance(info, list) else info["final_obs"][copy]


def _as_reward(reward: Any) -> float:
    value = reward if type(reward) is float else np.asarray(reward, dtype=float).item()
    if not abs(value) < np.inf:
        raise InputError(
            f"The environment returned the reward {value}; it must not be NaN or infinite."
        )
    return value
