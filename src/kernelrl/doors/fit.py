"""Learn a policy from a log alone."""

from functools import partial
from typing import Any, Unpack

import numpy as np
from numpy.typing import ArrayLike

from kernelrl.checks import Floats, as_count, as_discount, as_rows
from kernelrl.compute.threads import serial_blas
from kernelrl.data.logs.options import LogOptions
from kernelrl.data.transitions import Transitions
from kernelrl.errors import InputError
from kernelrl.planning.correction import corrected_models
from kernelrl.planning.offline import cautious_policy
from kernelrl.policy.actions import ActionSet
from kernelrl.policy.policy import Policy
from kernelrl.streaming.log import Log
from kernelrl.streaming.summaries import Progress, portion
from kernelrl.streaming.survey import PILOT

__all__ = ["fit"]

_MOST_REPRESENTATIVES = 50_000
_PLANNING = 5e6  # It takes about as long as a pass over this many transitions.


def fit(
    data: Any,
    discount: float = 0.99,
    seed: int = 0,
    *,
    representatives: ArrayLike | int = 5000,
    scheduler: Any = None,
    chunk_rows: int | None = None,
    verbose: bool = True,
    progress: Progress | None = None,
    **options: Unpack[LogOptions],
) -> Policy:
    """Return a policy that departs from the log only where the log gives evidence for better.

    `policy.info["improves_on_log"]` is false if it only imitates the log.

    Args:
        data: `Transitions`, a log from `open_log`, or anything that `read_transitions` takes.
        representatives: the states (m, d), or how many, around which a log of more than 100,000
            transitions is summed up. A shorter log needs none.
        scheduler, chunk_rows, verbose, options: how to read a log, as for `open_log`.
        progress: is given the fraction done.
    """
    discount, seed = as_discount(discount), as_count(seed, "seed", 0)
    chosen = _as_representatives(representatives)
    if isinstance(data, Transitions) and not options and scheduler is chunk_rows is None:
        log = Log.in_memory(data)
    else:
        from kernelrl.streaming.opening import open_log

        opened = 0.0 if isinstance(data, Log) else 0.3
        how: dict[str, Any] = {"scheduler": scheduler, "chunk_rows": chunk_rows, "verbose": verbose}
        log = open_log(data, progress=portion(progress, 0, opened), **how, **options)
        progress = portion(progress, opened, 1)
    if not isinstance(chosen, int):
        chosen = as_rows(chosen, "representatives", log.head.states.shape[1])
    with serial_blas():
        return _learn(log, discount, seed, chosen, progress)


def _learn(
    log: Log, discount: float, seed: int, representatives: int | Floats, progress: Progress | None
) -> Policy:
    if len(log) <= PILOT:
        data, weights, learn, summed = log.load(), None, None, 0.0
    else:
        (data, weights), summed = log.pilot(), len(log) / (len(log) + _PLANNING)
        fold = partial(log.fold, progress=portion(progress, 0, summed))
        learn = partial(
            corrected_models, weights=weights, representatives=representatives, fold=fold
        )
    action_set, rng = ActionSet.from_log(data.actions, data.continuous), np.random.default_rng(seed)
    planning = portion(progress, summed, 1)
    make, improved = cautious_policy(data, action_set, discount, rng, planning, learn, weights)
    info = {
        "method": "fit",
        "seed": seed,
        "transitions": len(log),
        "improves_on_log": improved,
        "reading": data.reading,
    }
    layout = data.reading.get("observations")
    return make(info=info, layout=layout, fingerprints=log.fingerprints())


def _as_representatives(value: Any) -> int | Floats:
    chosen = (as_count if np.ndim(value) == 0 else as_rows)(value, "representatives")
    if (chosen if isinstance(chosen, int) else len(chosen)) > _MOST_REPRESENTATIVES:
        raise InputError(
            f"representatives may be at most {_MOST_REPRESENTATIVES:,}; 5,000 is ample."
        )
    return chosen
