"""Learn a policy from a log alone."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
from numpy.typing import ArrayLike

from kernelrl.agents.agent import Agent
from kernelrl.agents.policy import Policy
from kernelrl.api.constrained import constraints_for, shielded, suits_a_shield
from kernelrl.api.methods import as_method
from kernelrl.checks import Floats, as_count, as_discount, as_rows
from kernelrl.compute.threads import serial_blas
from kernelrl.data.logs.options import LogOptions, Names, pairs
from kernelrl.data.transitions import Transitions
from kernelrl.errors import InputError, warn_of
from kernelrl.laws.kernel_law import KernelLaw
from kernelrl.laws.pid import PidLaw
from kernelrl.safety.learnt.actions import tabulated
from kernelrl.safety.learnt.constraints import Constraints
from kernelrl.safety.learnt.verdict import tally
from kernelrl.solvers.offline.examination import Examination, examine, plan_on_states
from kernelrl.solvers.offline.objective import with_setpoints_as_signals, with_tracking
from kernelrl.solvers.offline.verdict import WORSE, verdict_on_states
from kernelrl.streaming.log import Log
from kernelrl.streaming.summaries import Progress, monotone, portion

if TYPE_CHECKING:
    from kernelrl.solvers.offline.memory import Remembering

__all__ = ["WORSE", "fit"]

_REPRESENTATIVES, _MOST_REPRESENTATIVES = 5000, 50_000


def fit(
    data: Any,
    discount: float = 0.99,
    seed: int = 0,
    *,
    track: Names | Mapping[str, str] = None,
    method: str | None = None,
    constraints: Sequence[str] | None = None,
    representatives: ArrayLike | int = _REPRESENTATIVES,
    scheduler: Any = None,
    chunk_rows: int | None = None,
    verbose: bool = True,
    progress: Progress | None = None,
    **options: Unpack[LogOptions],
) -> Policy:
    """Return a policy that departs from the log only where the log gives evidence for better.

    `policy.info` holds the verdict: its `problems`, whether it `imitates` the log or
    `improves_on_log`, and its `estimate`. Where the rows are not a full state, or there are
    set-points to track, the policy may have memory: run it with `loop = policy.start()`.

    Args:
        data: `Transitions`, a log from `open_log`, or anything that `read_transitions` takes.
        track: sensors to hold at set-points, in place of any reward. Each adds the signal
            NAME_setpoint, unless a mapping names a signal of the log for it.
        method: "kbrl" or "kbsf", for that algorithm in place of the default learner.
        constraints: limits on the states, such as ["core <= 100"], which a safety filter keeps.
        representatives: the states (m, d), or how many, around which a log of more than 100,000
            transitions is summed up. A shorter log needs none. Unless they are given, "kbsf"
            chooses its own.
        scheduler, chunk_rows, verbose, options: how to read a log, as for `open_log`.
        progress: is given the fraction done.
    """
    discount, seed = as_discount(discount), as_count(seed, "seed", 0)
    method, chosen = as_method(method, "fit"), _as_representatives(representatives)
    if track and method:
        raise InputError("track needs the default learner, which has a model. Leave out method.")
    if isinstance(data, Transitions) and not options and scheduler is chunk_rows is None:
        log = Log.in_memory(data)
    else:
        from kernelrl.streaming.opening import open_log

        opened = 0.0 if isinstance(data, Log) else 0.3
        how: dict[str, Any] = {"scheduler": scheduler, "chunk_rows": chunk_rows, "verbose": verbose}
        log = open_log(data, progress=portion(progress, 0, opened), **how, **options)
        progress = portion(progress, opened, 1)
    if track:
        from kernelrl.models.state_space.identification import check_size

        log = Log.in_memory(with_tracking(log.episodes(), track))
        check_size(with_setpoints_as_signals(log.head))
    log.head.require_rewards()
    if not isinstance(chosen, int):
        chosen = as_rows(chosen, "representatives", log.head.with_signals_as_states().shape[1])
    limits = constraints_for(log.head, constraints)
    with serial_blas():
        found = examine(log, discount, seed)
        if limits and (method or not found.may_need_memory):
            tabulated(found.evaluator.action_set)  # It refuses what the filter cannot take.
        if method is None:
            policy = _by_default(found, limits, bool(track), seed, chosen, progress)
        else:
            policy = _by_method(method, found, limits, seed, chosen, progress)
    if track:
        policy.info["track"] = pairs(track)
    if (aside := policy.info["set_aside"])["transitions"]:
        count, examples = aside["transitions"], "".join(f"; {text}" for text in aside["examples"])
        warnings.warn(
            f"Transitions set aside for a wild reading: {count:,}{examples}.", stacklevel=2
        )
    warn_of(policy.info["problems"])
    return policy


def _by_default(
    found: Examination,
    limits: Constraints | None,
    tracks: bool,
    seed: int,
    representatives: int | Floats,
    progress: Progress | None,
) -> Any:
    """Return a policy with memory if that clearly wins, and otherwise one without."""
    forward = monotone(progress)
    planned = cache(partial(plan_on_states, found, seed, representatives, forward))
    known: list[str] = []
    if found.may_need_memory and not (limits and suits_a_shield(found, seed)):
        from kernelrl.solvers.offline.memory import Chooser

        chooser = Chooser(found, limits, tracks, lambda: planned()[0], seed)
        if chosen := chooser.choose(forward):
            return _with_memory(chosen, found, limits)
        known = chooser.problems
    (law, imitates), aside = planned()
    info = verdict_on_states(found, law, seed, imitates, known)
    info["set_aside"]["transitions"] = aside
    return _without_memory(law, info, found, limits, seed)


def _by_method(
    method: str,
    found: Examination,
    limits: Constraints | None,
    seed: int,
    representatives: int | Floats,
    progress: Progress | None,
) -> Policy:
    from kernelrl.api.fit_methods import fit_by  # it imports scikit-learn

    given = None if np.array_equal(representatives, _REPRESENTATIVES) else representatives
    return _without_memory(*fit_by(method, found, seed, given, progress), found, limits, seed)


def _without_memory(
    law: KernelLaw, info: dict[str, Any], found: Examination, limits: Constraints | None, seed: int
) -> Policy:
    layout, fingerprints = found.sample.reading.get("observations"), found.log.fingerprints()
    policy = Policy.of(replace(law, info=info, layout=layout, fingerprints=fingerprints))
    return shielded(policy, found.episodes, limits, seed) if limits else policy


def _with_memory(chosen: "Remembering", found: Examination, limits: Constraints | None) -> Agent:
    from kernelrl.agents.fitted import Origin, PidPolicy, PredictivePolicy

    (law, action_set, info), data = chosen, found.episodes
    origin = Origin(action_set, found.evaluator.discount, found.log.fingerprints())
    if isinstance(law, PidLaw):
        return PidPolicy(law, data.names, data.action_names, info, origin)
    law.info |= info | ({"safety": tally(limits, data)} if limits else {})
    return PredictivePolicy(law, origin)


def _as_representatives(value: Any) -> int | Floats:
    chosen = (as_count if np.ndim(value) == 0 else as_rows)(value, "representatives")
    if (chosen if isinstance(chosen, int) else len(chosen)) > _MOST_REPRESENTATIVES:
        raise InputError(
            f"representatives may be at most {_MOST_REPRESENTATIVES:,}; 5,000 is ample."
        )
    return chosen
