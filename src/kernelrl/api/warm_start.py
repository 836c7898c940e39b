"""Let `train` begin from what the user has: logs, and a policy or any other controller."""

from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from kernelrl.api.acting import chooser
from kernelrl.api.loading import load
from kernelrl.api.rounds import Run
from kernelrl.data.episodes import in_sequence
from kernelrl.data.transitions import Transitions
from kernelrl.errors import InputError

__all__ = ["warm_up"]


def warm_up(run: Run, sources: Any) -> None:
    """Give a run each of the sources: `Transitions`, a controller, or the file of either."""
    given = [_opened(s) for s in (sources if isinstance(sources, list | tuple) else [sources])]
    controllers = [source for source in given if not isinstance(source, Transitions)]
    if len(controllers) > 1:
        raise InputError(f"warm_start takes one controller at most, but has {len(controllers)}.")
    for source in given:
        if isinstance(source, Transitions):
            run.learn_from(_as_experience(source.require_rewards().with_signals_as_states(), run))
        else:
            run.follow(chooser(source, run.simulator))


def _opened(source: Any) -> Any:
    if not isinstance(source, str | PathLike):
        return source
    if Path(source).suffix == ".krl":
        return load(source)
    from kernelrl.data.logs.reading import read_transitions

    return read_transitions(source, verbose=False)


def _as_experience(log: Transitions, run: Run) -> Transitions:
    """Return a log as the simulator would have recorded it."""
    names, action_set, log = run.simulator.names, run.action_set, in_sequence(log)
    if len(log.names) != len(names):
        raise InputError(
            f"warm_start: the log's state is {list(log.names)}, but the environment's observation "
            f"has {len(names)} numbers."
        )
    order = list(map(log.names.index, names)) if set(log.names) == set(names) else slice(None)
    fits = log.actions.dtype.kind != "U" and log.actions[0].size == np.prod(action_set.shape)
    if fits:
        actions = log.actions.reshape(len(log), *action_set.shape)
        scores = action_set.encode(actions)
        fits = np.allclose(action_set.picked(scores), scores, atol=1e-3)
    if not fits:
        raise InputError(
            f"warm_start: the log has actions that are not in {run.simulator.action_space}."
        )
    return Transitions(
        *(log.states[:, order], action_set.decode(scores), log.rewards, log.next_states[:, order]),
        *(log.terminated, log.truncated, log.episodes),
        names=names,
        continuous=run.simulator.continuous,
    )
