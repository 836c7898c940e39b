"""Gather a task's transitions from many episodes at once, as the long protocols need."""

import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import gymnasium
import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.data.transitions import Transitions
from kernelrl.envs.protocols import as_task
from kernelrl.laws.actions import ActionSet
from kernelrl.smoothing.kbsf import KBSF

__all__ = ["Sampler", "random_steps", "shares"]

_STEPS_PER_COPY = 2000  # so that few episodes are cut short by the end of the data
_MOST_COPIES = 1000


class Sampler:
    """Runs `copies` training episodes in lockstep. They go on from one `take` to the next."""

    def __init__(self, task: str, copies: int, seed: int) -> None:
        self._task, self._horizon = as_task(task)[0], gymnasium.spec(task).max_episode_steps
        self._actions = ActionSet.from_space(self._task.action_space)
        self._rng = np.random.default_rng(seed)
        self._states = self._fresh(copies)
        self._ages, self._episodes = np.zeros(copies, int), np.arange(copies)

    @classmethod
    def sized_for(cls, task: str, steps: int, seed: int) -> "Sampler":
        """Return a sampler with as many copies as suit this many steps in all."""
        return cls(task, min(1 + steps // _STEPS_PER_COPY, _MOST_COPIES), seed)

    def take(
        self, steps: int, policy: Callable[[Floats], Any] | None = None, epsilon: float = 0.0
    ) -> Transitions:
        """Return exactly `steps` transitions, each episode's together and in order.

        Actions are uniformly random with probability `epsilon`, or always if there is no policy.
        """
        copies = len(self._states)
        parts = [
            self._step(min(copies, steps - taken), policy, epsilon)
            for taken in range(0, steps, copies)
        ]
        columns: list[Any] = [np.concatenate(column) for column in zip(*parts, strict=True)]
        order = np.argsort(columns[-1], kind="stable")
        return Transitions(*(column[order] for column in columns))

    def teach(
        self, model: KBSF, sizes: Iterable[int], epsilons: Iterable[float]
    ) -> Iterator[tuple[int, float]]:
        """Alternate acting and `partial_fit`. Yield the steps and processor time spent so far."""
        policy, taken, seconds = None, 0, 0.0
        for size, epsilon in zip(sizes, epsilons, strict=True):
            start = time.process_time()
            policy = model.partial_fit(self.take(size, policy, epsilon)).policy_
            taken, seconds = taken + size, seconds + time.process_time() - start
            yield taken, seconds

    def _step(
        self, count: int, policy: Callable[[Floats], Any] | None, epsilon: float
    ) -> tuple[Array, ...]:
        """Move the first `count` copies, and return the columns of `Transitions`."""
        states, ages, episodes = self._states[:count], self._ages[:count], self._episodes[:count]
        before = self._task.observe(states)
        actions = self._actions.decode(self._actions.random(count, self._rng))
        if policy and (greedy := self._rng.random(count) >= epsilon).any():
            actions[greedy] = policy(before[greedy])
        rewards, ended = self._task.advance(states, actions, self._rng)
        ages += 1
        cut = ages == self._horizon
        row = before, actions, rewards, self._task.observe(states), ended, cut, episodes.copy()
        if len(over := np.flatnonzero(ended | cut)):
            states[over], ages[over] = self._fresh(len(over)), 0
            episodes[over] = self._episodes.max() + 1 + np.arange(len(over))
        return row

    def _fresh(self, count: int) -> Floats:
        return self._task.begin(self._task.draw_starts(count, self._rng))


def random_steps(task: str, steps: int, seed: int) -> Transitions:
    """Return `steps` transitions under uniformly random actions. A seed repeats them."""
    return Sampler.sized_for(task, steps, seed).take(steps)


def shares(total: int, parts: int) -> list[int]:
    """Split a number of steps into nearly equal parts."""
    return [total * (i + 1) // parts - total * i // parts for i in range(parts)]
