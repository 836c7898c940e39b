"""Score a policy on fresh episodes of a simulator."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import stdtrit

from kernelrl.checks import Array, Floats, as_count
from kernelrl.data.simulator import opened
from kernelrl.errors import InputError

__all__ = ["Evaluation", "evaluate"]


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The undiscounted return and the length of each episode."""

    returns: Floats
    lengths: Array

    @property
    def mean(self) -> float:
        return float(self.returns.mean())

    @property
    def interval(self) -> tuple[float, float]:
        """Student's 90% interval for the mean. One episode gives just its own return."""
        n = len(self.returns)
        half = stdtrit(n - 1, 0.95) * self.returns.std(ddof=1) / n**0.5 if n > 1 else 0.0
        return float(self.mean - half), float(self.mean + half)

    def __repr__(self) -> str:
        low, high = self.interval
        return (
            f"Mean return {self.mean:.5g} over {len(self.returns)} episodes "
            f"(90% interval {low:.5g} to {high:.5g})"
        )


def evaluate(
    policy: Any,
    env: Any,
    episodes: int = 100,
    seed: int = 0,
    *,
    max_steps: int = 10_000,
    progress: Callable[[float], None] | None = None,
) -> Evaluation:
    """Run whole episodes. `env` is an id, an Env or a VectorEnv.

    Each copy of a vectorised environment runs a fixed share of the episodes, since taking the
    first to finish would favour short ones. An episode is cut at `max_steps`, with a warning.
    """
    episodes, max_steps = as_count(episodes, "episodes"), as_count(max_steps, "max_steps")
    with opened(env, as_count(seed, "seed", 0)) as simulator:
        choose, count = simulator.chooser(policy), simulator.count
        wanted = np.bincount(np.arange(episodes) % count, minlength=count)
        results: list[tuple[float, int]] = []
        while len(results) < episodes:
            if simulator.taken > count * (max_steps + 1) * (episodes // count + 1):
                raise InputError(
                    f"Episodes last more than max_steps={max_steps}, and a vectorised environment "
                    "cannot be cut short. Give it a time limit, or raise max_steps."
                )
            simulator.step(choose(), limit=max_steps, record=False)
            for copy, _, total, length in simulator.finished:
                wanted[copy] -= 1
                if wanted[copy] >= 0:
                    results.append((total, length))
            if simulator.finished and progress:
                progress(len(results) / episodes)
            simulator.finished.clear()
    returns, lengths = map(np.array, zip(*results, strict=True))
    if simulator.cut_short:
        warnings.warn(f"Some episodes were cut at max_steps={max_steps}.", stacklevel=2)
    return Evaluation(returns, lengths)
