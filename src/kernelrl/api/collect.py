"""Record transitions from a simulator."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from kernelrl.api.acting import chooser
from kernelrl.checks import Array, as_count
from kernelrl.data.simulator import Simulator, opened
from kernelrl.data.transitions import Transitions
from kernelrl.laws.actions import ActionSet

__all__ = ["collect"]

_DRAWN_AHEAD = 256  # steps


def collect(
    env: Any,
    policy: Any = None,
    steps: int = 10_000,
    seed: int = 0,
    *,
    progress: Callable[[float], None] | None = None,
) -> Transitions:
    """Return exactly `steps` transitions under a policy, or under uniformly random actions.

    `env` is an id, an Env or a VectorEnv. `progress` is given the fraction done.
    """
    steps, seed = as_count(steps, "steps"), as_count(seed, "seed", 0)
    with opened(env, seed) as simulator:
        choose = _at_random(simulator, seed) if policy is None else chooser(policy, simulator)
        while simulator.recorded < steps:
            simulator.step(choose())
            if progress and simulator.taken % 256 < simulator.count:
                progress(simulator.recorded / steps)
        return simulator.transitions(steps)


def _at_random(simulator: Simulator, seed: int) -> Callable[[], Array]:
    action_set, rng = ActionSet.from_space(simulator.action_space), np.random.default_rng([seed, 1])

    def draws() -> Iterator[Array]:
        while True:
            actions = action_set.decode(action_set.random(_DRAWN_AHEAD * simulator.count, rng))
            yield from actions.reshape(_DRAWN_AHEAD, simulator.count, *action_set.shape)

    return draws().__next__
