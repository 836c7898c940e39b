"""Score an agent on fresh episodes of a simulator, or on runs of a system."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from kernelrl.api.acting import chooser
from kernelrl.api.models import evaluate_model, is_model
from kernelrl.checks import Array, Floats, as_count
from kernelrl.compute.student import half_width
from kernelrl.data.simulator import Simulator, opened
from kernelrl.errors import InputError

if TYPE_CHECKING:
    from kernelrl.models.symbolic.simulation import Simulation

__all__ = ["EpisodeReturns", "evaluate", "is_system", "run_episodes"]

MAX_RUNS = 10_000
_PLAIN_LENGTH = 3  # how many times its solve's duration a plain controller runs


@dataclass(frozen=True, eq=False)
class EpisodeReturns:
    """The undiscounted return and the length of each episode, and how many `max_steps` cut.

    For a policy with constraints, `steps_outside` counts the steps that ended outside them.
    """

    returns: Floats
    lengths: Array
    cut: int = 0
    steps_outside: int | None = None

    @property
    def mean(self) -> float:
        return float(self.returns.mean())

    @property
    def interval(self) -> tuple[float, float]:
        """Student's 90% interval for the mean. One episode gives just its own return."""
        half = half_width(self.returns) / len(self.returns) ** 0.5
        return float(self.mean - half), float(self.mean + half)

    def __repr__(self) -> str:
        low, high = self.interval
        return (
            f"Mean return {self.mean:.5g} over {len(self.returns)} episodes "
            f"(90% interval {low:.5g} to {high:.5g})"
        ) + (self.steps_outside is not None) * f"; {self.steps_outside} steps broke the constraints"


def evaluate(
    policy: Any,
    env: Any = None,
    episodes: int = 100,
    seed: int = 0,
    *,
    max_steps: int = 10_000,
    starts: ArrayLike | None = None,
    duration: float | None = None,
    signals: Any = None,
    unknowns: Any = None,
    progress: Callable[[float], None] | None = None,
) -> Any:
    """Return the `EpisodeReturns` of whole episodes, or the `Simulation` of runs on a system.

    `env` is an id, an Env or a VectorEnv. Each copy of a vectorised environment runs a fixed share
    of the episodes, since taking the first to finish would favour short ones. An episode is cut at
    `max_steps`, with a warning.

    Or `env` is a `System` or its file, by default a controller's own. Then `starts`, `duration`,
    `signals` and `unknowns` are as for `simulate`, but those left out are drawn for each run.

    A model from `identify` gives its `FreeRuns` on the log `env`, by default its held-out rows.
    """
    if is_model(policy):
        return evaluate_model(policy, env)
    conditions = {"starts": starts, "duration": duration, "signals": signals, "unknowns": unknowns}
    if env is None and (env := getattr(policy, "system", None)) is None:
        raise InputError("Name an environment or a system on which to evaluate the policy.")
    if is_system(env):
        return _on_system(policy, env, episodes, as_count(seed, "seed", 0), conditions, progress)
    for name in (name for name, given in conditions.items() if given is not None):
        raise InputError(f"{name} is for runs on a system, and {env!r} is an environment.")
    result = run_episodes(policy, env, episodes, seed, max_steps, progress)
    if result.cut:
        warnings.warn(f"Some episodes were cut at max_steps={max_steps}.", stacklevel=2)
    return result


def is_system(source: Any) -> bool:
    """Return whether this is a `System` or the path of a system file, and import nothing."""
    if isinstance(source, str | Path):
        return Path(source).suffix.lower() == ".toml"
    return hasattr(source, "equations") and hasattr(source, "reading_names")


def _on_system(
    agent: Any,
    source: Any,
    count: int,
    seed: int,
    conditions: dict[str, Any],
    progress: Callable[[float], None] | None,
) -> "Simulation":
    from kernelrl.models.symbolic.closed_loop import settling_time
    from kernelrl.models.symbolic.simulation import run_scenario
    from kernelrl.models.symbolic.system import as_system
    from kernelrl.models.symbolic.trials import trials
    from kernelrl.safety.selection import allowed_states

    system, count = as_system(source), as_count(count, "episodes")
    if count > MAX_RUNS:
        raise InputError(f"episodes may be at most {MAX_RUNS:,}; repeat with other seeds.")
    own = getattr(agent, "system", None)
    if own is not None and own.plain and system.plain:
        if conditions["starts"] is None and own.state_names == system.state_names:
            states = allowed_states(own, 20 * count, seed)
            unfit = own.at_goal(states) | ~agent.certifies(states)
            conditions["starts"] = states[unfit.argsort(kind="stable")[:count]]
        if conditions["duration"] is None and (settling := settling_time(agent)):
            conditions["duration"] = _PLAIN_LENGTH * settling
    given = trials(system, agent, count, seed, **conditions)
    return run_scenario(system, agent, given, seed, progress)


def run_episodes(
    policy: Any,
    env: Any,
    episodes: int,
    seed: int,
    max_steps: int = 10_000,
    progress: Callable[[float], None] | None = None,
) -> EpisodeReturns:
    """Do what `evaluate` does, without the warning."""
    episodes, max_steps = as_count(episodes, "episodes"), as_count(max_steps, "max_steps")
    results, count_outside = [], getattr(policy, "steps_outside", None)
    with opened(env, as_count(seed, "seed", 0)) as simulator:
        choose = chooser(policy, simulator)
        for result in _episodes(simulator, choose, episodes, max_steps, bool(count_outside)):
            results.append(result)
            if progress:
                progress(len(results) / episodes)
    returns, lengths, cut = map(np.array, zip(*results, strict=True))
    outside = count_outside(simulator.transitions()) if count_outside else None
    return EpisodeReturns(returns, lengths, int(cut.sum()), outside)


def _episodes(
    simulator: Simulator, choose: Callable[[], Array], count: int, max_steps: int, record: bool
) -> Iterator[tuple[float, int, bool]]:
    """Yield each episode's return and length, and whether it was cut.

    Not every vectorised environment can reset one copy. So a copy whose episode was cut is ignored
    until the others are cut or have done their share, and then all are reset.
    """
    owed = Counter(episode % simulator.count for episode in range(count))
    running = set(owed)
    while True:
        simulator.step(choose(), record)
        ended = {copy: (total, length, False) for copy, _, total, length in simulator.finished}
        simulator.finished.clear()
        for copy in sorted(running):
            cut = simulator.lengths[copy] >= max_steps
            if cut or copy in ended:
                yield (simulator.returns[copy], max_steps, True) if cut else ended[copy]
                owed[copy] -= 1
                if cut or not owed[copy]:
                    running.remove(copy)
        if not running:
            if not owed.total():
                return
            simulator.restart()
            running = {copy for copy, left in owed.items() if left}
