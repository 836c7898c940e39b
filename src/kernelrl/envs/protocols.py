"""How each task is scored: its test starts, discount, horizon and measure."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from numpy.typing import ArrayLike

from kernelrl.checks import Array, Floats, as_count
from kernelrl.envs.task import Task
from kernelrl.errors import InputError, suggestion

__all__ = ["PROTOCOLS", "Protocol", "Score", "as_task", "score"]

BatchPolicy = Callable[[Floats], ArrayLike]
Starts = Callable[[Any, np.random.Generator], Floats]


class Protocol(NamedTuple):
    """A task's test. A horizon of None is the task's own, which depends on its interval."""

    measure: str
    discount: float
    horizon: int | None
    starts: Starts


@dataclass(frozen=True)
class Score:
    """The outcome of a test, with one entry an episode in each array.

    Attributes:
        measure: what `scores` holds, in words.
        returns: discounted returns.
        steps: steps taken, counting the one that ended the episode.
        terminated: whether the episode ended before the horizon cut it short.
        ends: the last observations.
    """

    measure: str
    scores: Floats
    returns: Floats
    steps: Array
    terminated: Array
    ends: Floats

    @property
    def mean(self) -> float:
        """The task's score."""
        return float(self.scores.mean())

    def __repr__(self) -> str:
        return f"<Score: {self.measure} {self.mean:.4g}, the mean of {len(self.scores)} episodes>"


def _puddle_starts(task: Task, rng: np.random.Generator) -> Floats:
    """The 13 published starts, eight times each, because the moves are noisy."""
    starts = [*product([0.1, 0.2, 0.3], [0.3, 0.4, 0.5]), *product([0.1, 0.3], [0.9, 1.0])]
    return np.tile(starts, (8, 1))


def _grid(values: int) -> Starts:
    def starts(task: Any, rng: np.random.Generator) -> Floats:
        return np.array(list(product(*np.linspace(-task.start_box, task.start_box, values).T)))

    return starts


def _drawn(episodes: int) -> Starts:
    return lambda task, rng: task.draw_starts(episodes, rng)


PROTOCOLS = {
    "kernelrl/PuddleWorld-v0": Protocol("discounted return", 0.99, 300, _puddle_starts),
    "kernelrl/OnePole-v0": Protocol("success", 0.99, 3000, _grid(3)),
    "kernelrl/TwoPoles-v0": Protocol("success", 0.99, 3000, _grid(2)),
    "kernelrl/ThreePoles-v0": Protocol("success", 0.99, 3000, _grid(2)),
    "kernelrl/HIV-v0": Protocol("discounted return", 0.98, 1000, _drawn(1)),
    "kernelrl/Helicopter-v0": Protocol("steps aloft", 0.99, 6000, _drawn(100)),
    "kernelrl/ContinuousTimeMountainCar-v0": Protocol("cost", 1.0, None, _drawn(100)),
    "kernelrl/ContinuousTimePendulum-v0": Protocol("seconds upright", 1.0, None, _drawn(100)),
}

_MEASURES: dict[str, Callable[[Any, Floats, Array, Array], Array]] = {
    "discounted return": lambda task, returns, steps, ended: returns,
    "cost": lambda task, returns, steps, ended: -returns,
    "success": lambda task, returns, steps, ended: ~ended,
    "steps aloft": lambda task, returns, steps, ended: steps - ended,
    "seconds upright": lambda task, returns, steps, ended: task.interval * (steps - ended),
}


def as_task(env: str | gymnasium.Env) -> tuple[Any, Protocol]:
    """Return the bare task that an id or an environment stands for, and its protocol."""
    name = env if isinstance(env, str) else getattr(getattr(env, "spec", None), "id", str(env))
    if name not in PROTOCOLS:
        raise InputError(
            f"{name!r} has no scoring protocol.{suggestion(name, PROTOCOLS)} The tasks that have "
            f"one are {', '.join(PROTOCOLS)}."
        )
    return (gymnasium.make(env) if isinstance(env, str) else env).unwrapped, PROTOCOLS[name]


def score(
    policy: BatchPolicy,
    env: str | gymnasium.Env,
    *,
    seed: int = 0,
    starts: ArrayLike | None = None,
    horizon: int | None = None,
) -> Score:
    """Run a task's test episodes in lockstep, and return the score that its paper reports.

    Args:
        policy: maps observations (n, d) to n actions. It is called once a step, with the episodes
            that are still running.
        env: an id in `PROTOCOLS`, or an environment made from one. Wrappers take no part.
        seed: for the noise, and for starts that are drawn.
        starts, horizon: first observations (n, d) and most steps, in place of the protocol's.
    """
    task, protocol = as_task(env)
    rng = np.random.default_rng(as_count(seed, "seed", 0))
    states = task.begin(protocol.starts(task, rng) if starts is None else starts)
    if horizon is None:
        horizon = protocol.horizon or task.horizon
    horizon, count = as_count(horizon, "horizon"), len(states)
    returns, steps, terminated = np.zeros(count), np.full(count, horizon), np.zeros(count, bool)
    running, last = np.arange(count), states.copy()
    for step in range(horizon):
        rewards, ended = task.advance(states, policy(task.observe(states)), rng)
        returns[running] += protocol.discount**step * rewards
        last[running] = states
        if ended.any():
            steps[running[ended]], terminated[running[ended]] = step + 1, True
            states, running = states[~ended], running[~ended]
            if not len(running):
                break
    scores = _MEASURES[protocol.measure](task, returns, steps, terminated).astype(float)
    return Score(protocol.measure, scores, returns, steps, terminated, task.observe(last))
