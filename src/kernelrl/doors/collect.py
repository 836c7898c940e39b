"""Record transitions from a simulator."""

from collections.abc import Callable
from typing import Any

import numpy as np

from kernelrl.checks import as_count
from kernelrl.data.simulator import opened
from kernelrl.data.transitions import Transitions
from kernelrl.policy.actions import ActionSet

__all__ = ["collect"]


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
        if policy is None:
            action_set, rng = (
                ActionSet.from_space(simulator.action_space),
                np.random.default_rng([seed, 1]),
            )
            choose = lambda: action_set.decode(action_set.random(simulator.count, rng))  # noqa: E731
        else:
            choose = simulator.chooser(policy)
        while simulator.recorded < steps:
            simulator.step(choose())
            if progress and simulator.taken % 256 < simulator.count:
                progress(simulator.recorded / steps)
        return simulator.transitions(steps)
