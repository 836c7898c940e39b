"""Learn a policy from a log alone."""

import warnings
from dataclasses import asdict, replace
from functools import partial
from typing import Any, Unpack

import numpy as np
from numpy.typing import ArrayLike

from kernelrl.agents.policy import Policy
from kernelrl.checks import Array, Floats, as_count, as_discount, as_rows
from kernelrl.compute.threads import serial_blas
from kernelrl.data.episodes import in_sequence, logged_value
from kernelrl.data.logs.options import LogOptions
from kernelrl.data.outliers import Fence, Outliers, find_outliers
from kernelrl.data.transitions import Transitions
from kernelrl.errors import InputError, warn_of
from kernelrl.models.regression.correction import corrected_models
from kernelrl.solvers.offline.behaviour_cloning import actions_for
from kernelrl.solvers.offline.estimate import Estimate, estimate_on
from kernelrl.solvers.offline.off_policy_evaluation import Evaluator
from kernelrl.solvers.offline.safe_improvement import cautious_policy
from kernelrl.streaming.log import Log
from kernelrl.streaming.summaries import Progress, Summarise, portion
from kernelrl.streaming.survey import PILOT

__all__ = ["WORSE", "fit"]

_MOST_REPRESENTATIVES = 50_000
WORSE = 0.15  # of the log's value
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

    `policy.info` holds the verdict: its `problems`, whether it `imitates` the log or
    `improves_on_log`, and its `estimate`.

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
    log.head.require_rewards()
    if not isinstance(chosen, int):
        chosen = as_rows(chosen, "representatives", log.head.states.shape[1])
    with serial_blas():
        policy = _learn(log, discount, seed, chosen, progress)
    if (aside := policy.info["set_aside"])["transitions"]:
        count, examples = aside["transitions"], "".join(f"; {text}" for text in aside["examples"])
        warnings.warn(
            f"Transitions set aside for a wild reading: {count:,}{examples}.", stacklevel=2
        )
    warn_of(policy.info["problems"])
    return policy


def _learn(
    log: Log, discount: float, seed: int, representatives: int | Floats, progress: Progress | None
) -> Policy:
    long, episodes = len(log) > PILOT, log.episodes()
    # A long log's sample of episodes is shuffled, and drift shows only in order.
    episodes = in_sequence(episodes, episodes.rows if long else None)
    outliers = find_outliers(episodes)
    data = episodes = outliers.removed_from(episodes)
    counts, weights, learn, summed = [len(outliers.rows)], None, None, 0.0
    if long:
        pilot, weights = log.pilot()
        outliers = find_outliers(pilot)
        data, weights = outliers.removed_from(pilot), np.delete(weights, outliers.rows)
    action_set = actions_for(data)
    evaluator = Evaluator(episodes, action_set, discount, seed, surging=outliers.surging)
    if long and evaluator.diagnosis.depth:  # Lags need rows that follow one another.
        data, weights = episodes, None
    elif long:
        if data.terminated.any() and not evaluator.diagnosis.drifts:  # The pilot has more endings.
            evaluator = Evaluator(data, action_set, discount, seed, weights, evaluator.diagnosis)
        summed = len(log) / (len(log) + _PLANNING)
        fold = partial(_fold_within, log, Fence.around(data), counts, portion(progress, 0, summed))
        learn = partial(corrected_models, representatives=representatives, fold=fold)
    logged, rng = logged_value(episodes, discount), np.random.default_rng(seed)
    planning = portion(progress, summed, 1)
    policy, imitates = cautious_policy(data, evaluator, logged, rng, planning, learn, weights)
    estimate = estimate_on(evaluator, policy, episodes, in_sample=True)
    problems = _problems(estimate, evaluator, imitates, outliers)
    gains = estimate.value is not None and estimate.value > estimate.logged_value
    info = {
        "method": "fit",
        "seed": seed,
        "transitions": len(log),
        "problems": problems,
        "imitates": imitates,
        "improves_on_log": gains and not imitates and not problems,
        "estimate": asdict(estimate) | {"interval": estimate.interval and list(estimate.interval)},
        "set_aside": {"transitions": max(counts), "examples": outliers.examples},
        "reading": data.reading,
    }
    layout = data.reading.get("observations")
    return Policy.of(replace(policy, info=info, layout=layout, fingerprints=log.fingerprints()))


def _fold_within(
    log: Log, fence: Fence, counts: list[int], progress: Progress, summarise: Summarise
) -> Any:
    """Fold the rows within the fence, and append the number of the others to `counts`."""
    summary, count = log.fold(partial(_summarise_within, fence, summarise), progress)
    counts.append(count)
    return summary


def _summarise_within(
    fence: Fence, summarise: Summarise, data: Transitions, rows: Array
) -> tuple[Any, int]:
    kept = rows[fence.holds(data)[rows]]
    return summarise(data, kept), len(rows) - len(kept)


def _problems(
    estimate: Estimate, evaluator: Evaluator, imitates: bool, outliers: Outliers
) -> list[str]:
    data, diagnosis, logged = evaluator.data, evaluator.diagnosis, estimate.logged_value
    problems = diagnosis.findings(data.action_names)
    if estimate.value is None:
        problems = problems or [f"the policy could not be checked: {estimate.reason}"]
        if imitates and diagnosis.remembers:
            problems.append(
                "the logged actions depend on earlier rows, as a PI controller's do. The policy "
                "has no memory to imitate that, so it may be much worse than the log."
            )
    elif estimate.value < logged - WORSE * abs(logged) - evaluator.resolution:
        problems.append(
            f"the policy may be worse than the log: its value is about {estimate.value:.4g}, and "
            f"the log's own is {logged:.4g}. Keep the logged controller, or log more."
        )
    if not np.ptp(data.rewards) and not data.terminated.any():
        problems.insert(
            0, "every step paid the same and none terminated, so nothing shows the aim."
        )
    if outliers.losses:
        problems.append(
            f"{outliers.examples[-1]}, which looks like a logger's code, so it was set aside. If "
            "that loss is real, the policy does not know of it: give it another value."
        )
    return [problem[0].upper() + problem[1:] for problem in problems]


def _as_representatives(value: Any) -> int | Floats:
    chosen = (as_count if np.ndim(value) == 0 else as_rows)(value, "representatives")
    if (chosen if isinstance(chosen, int) else len(chosen)) > _MOST_REPRESENTATIVES:
        raise InputError(
            f"representatives may be at most {_MOST_REPRESENTATIVES:,}; 5,000 is ample."
        )
    return chosen
