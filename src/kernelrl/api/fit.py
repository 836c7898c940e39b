"""Learn a policy from a log alone."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Unpack

import numpy as np
from numpy.typing import ArrayLike

from kernelrl.agents.policy import Policy
from kernelrl.api.constrained import constraints_for, shielded
from kernelrl.api.methods import as_method
from kernelrl.checks import Floats, as_count, as_discount, as_rows
from kernelrl.compute.threads import serial_blas
from kernelrl.data.logs.options import LogOptions
from kernelrl.data.transitions import Transitions
from kernelrl.errors import InputError, warn_of
from kernelrl.solvers.offline.examination import Examination, examine, plan_on_states
from kernelrl.solvers.offline.verdict import WORSE, verdict_on_states
from kernelrl.streaming.log import Log
from kernelrl.streaming.summaries import Progress, portion

__all__ = ["WORSE", "fit"]

_REPRESENTATIVES, _MOST_REPRESENTATIVES = 5000, 50_000


def fit(
    data: Any,
    discount: float = 0.99,
    seed: int = 0,
    *,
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
    `improves_on_log`, and its `estimate`.

    Args:
        data: `Transitions`, a log from `open_log`, or anything that `read_transitions` takes.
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
    if isinstance(data, Transitions) and not options and scheduler is chunk_rows is None:
        log = Log.in_memory(data)
    else:
        from kernelrl.streaming.opening import open_log

        opened = 0.0 if isinstance(data, Log) else 0.3
        how: dict[str, Any] = {"scheduler": scheduler, "chunk_rows": chunk_rows, "verbose": verbose}
        log = open_log(data, progress=portion(progress, 0, opened), **how, **options)
        progress = portion(progress, opened, 1)
    log.head.require_rewards()
    if not isinstance(chosen, int):
        chosen = as_rows(chosen, "representatives", log.head.with_signals_as_states().shape[1])
    limits = constraints_for(log.head, constraints)
    with serial_blas():
        found = examine(log, discount, seed)
        policy = _learn(found, method, seed, chosen, progress)
        policy = shielded(policy, found.episodes, limits, seed) if limits else policy
    if (aside := policy.info["set_aside"])["transitions"]:
        count, examples = aside["transitions"], "".join(f"; {text}" for text in aside["examples"])
        warnings.warn(
            f"Transitions set aside for a wild reading: {count:,}{examples}.", stacklevel=2
        )
    warn_of(policy.info["problems"])
    return policy


def _learn(
    found: Examination,
    method: str | None,
    seed: int,
    representatives: int | Floats,
    progress: Progress | None,
) -> Policy:
    if method is None:
        (law, imitates), aside = plan_on_states(found, seed, representatives, progress)
        info = verdict_on_states(found, law, seed, imitates)
        info["set_aside"]["transitions"] = aside
    else:
        from kernelrl.api.fit_methods import fit_by  # it imports scikit-learn

        given = None if np.array_equal(representatives, _REPRESENTATIVES) else representatives
        law, info = fit_by(method, found, seed, given, progress)
    layout, fingerprints = found.sample.reading.get("observations"), found.log.fingerprints()
    return Policy.of(replace(law, info=info, layout=layout, fingerprints=fingerprints))


def _as_representatives(value: Any) -> int | Floats:
    chosen = (as_count if np.ndim(value) == 0 else as_rows)(value, "representatives")
    if (chosen if isinstance(chosen, int) else len(chosen)) > _MOST_REPRESENTATIVES:
        raise InputError(
            f"representatives may be at most {_MOST_REPRESENTATIVES:,}; 5,000 is ample."
        )
    return chosen
