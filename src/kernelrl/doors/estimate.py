"""Estimate a policy's value from a log alone, or say that the log cannot tell."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import stdtrit

from kernelrl.checks import Array, as_count
from kernelrl.compute.threads import serial_blas
from kernelrl.data.episodes import first_rows, logged_value, pieces
from kernelrl.data.fingerprints import overlaps
from kernelrl.data.transitions import Transitions, as_transitions
from kernelrl.errors import InputError
from kernelrl.planning.appraisal import Appraisal, appraise
from kernelrl.planning.delays import DELAY_ADVICE, shows_delay
from kernelrl.planning.offline import cautious_policy
from kernelrl.planning.runaways import within_reach
from kernelrl.policy.policy import Policy

__all__ = ["Estimate", "estimate"]

_RESAMPLES = 8
_LEAST_TRANSITIONS = 200
_LEAST_COVERAGE, _COVERAGE_AMONG_RUNAWAYS = 0.7, 0.99
_LEAST_ENDINGS = 2  # in each half of a log that has any
_PIECES = 16
_MOST_REFITTED = 40_000
_MODEL_ERROR = 0.01  # of the values' scale: error that all the resamples' models share


@dataclass(frozen=True)
class Estimate:
    """Discounted values from the log's start states.

    Attributes:
        value, interval: the policy's value and its 90% interval, or None if the log cannot
            support an estimate. Then `reason` says why.
        logged_value: the value of what the log did.
        coverage: the share of the policy's behaviour that the log covers, from 0 to 1.
        cross_fitted: the policy was learnt from these rows, so policies fitted in the same way to
            each half of them were scored on the other half.
    """

    value: float | None
    interval: tuple[float, float] | None
    logged_value: float
    coverage: float
    discount: float
    cross_fitted: bool = False
    reason: str | None = None

    def __str__(self) -> str:
        logged = f"The log's own value is {self.logged_value:.4g}, at discount {self.discount}."
        if self.interval is None:
            return f"No estimate of the policy's value: {self.reason}\n{logged}"
        how = ", cross-fitted" if self.cross_fitted else ""
        return (
            f"The policy's value is about {self.value:.4g} (90% interval {self.interval[0]:.4g} "
            f"to {self.interval[1]:.4g}{how}).\n{logged}\n"
            f"The log covers {self.coverage:.0%} of the policy's behaviour."
        )


def estimate(
    policy: Any,
    data: Transitions,
    seed: int = 0,
    *,
    progress: Callable[[float], None] | None = None,
) -> Estimate:
    """Run the policy on models of resampled episodes; docs/logs.md has the assumptions."""
    policy, data = _matching(getattr(policy, "policy_", policy), as_transitions(data))
    rng, report = np.random.default_rng(as_count(seed, "seed", 0)), progress or (lambda _: None)
    logged, seen = logged_value(data, policy.discount), overlaps(policy.fingerprints, data)

    def declined(reason: str, coverage: float = 0.0) -> Estimate:
        return Estimate(None, None, logged, coverage, policy.discount, seen, reason)

    if seen and policy.info.get("method") != "fit":
        return declined("it was learnt from these rows, and cannot be refitted. Use another log.")
    usable = _encodable(policy, data)
    if len(usable) < _LEAST_TRANSITIONS:
        return declined(
            f"the log has {len(usable)} usable transitions; {_LEAST_TRANSITIONS} are needed."
        )
    starts = data.states[first_rows(data)]
    data = data[np.intersect1d(usable, within_reach(data))]
    # What a runaway costs is not in the models, so then next to nothing may be uncovered.
    needed = _LEAST_COVERAGE if len(data) == len(usable) else _COVERAGE_AMONG_RUNAWAYS
    groups = pieces(data, _PIECES)
    groups = [groups[i] for i in rng.permutation(len(groups))]
    folds = [(groups[::2], groups[1::2]), (groups[1::2], groups[::2])] if seen else [(groups, [])]
    endings = [data.terminated[np.concatenate(scored)].sum() for scored, _ in folds]
    if seen and sum(endings) and min(endings) < _LEAST_ENDINGS:
        return declined(
            f"only {sum(endings)} episodes terminate, too few to split. Use another log."
        )
    parts: list[Appraisal] = []
    with serial_blas():
        if shows_delay(data, policy.action_set, rng.spawn(1)[0]):
            return declined(DELAY_ADVICE)
        for scored, fitted in folds:
            candidate = policy
            if fitted:
                candidate = _refitted(policy, data[np.concatenate(fitted)[:_MOST_REFITTED]], rng)
            report((len(parts) + 0.6) / 2)
            parts.append(appraise(candidate, data, scored, starts, _RESAMPLES // len(folds), rng))
    values, floors, lost = map(np.concatenate, zip(*parts, strict=True))
    coverage = float(1 - lost.mean())
    if coverage < needed:
        return declined(f"the log covers only {coverage:.0%} of what the policy does.", coverage)
    value, doubt = float(np.median(values)), float(np.maximum(values - floors, 0).mean())
    scale = np.abs(data.rewards).mean() / (1 - policy.discount)
    spread = stdtrit(len(values) - 1, 0.95) * values.std(ddof=1)
    half = float(np.hypot(spread, _MODEL_ERROR * min(scale, max(abs(value), abs(logged)))))
    interval = value - half - doubt, value + half + doubt / 2
    return Estimate(value, interval, logged, coverage, policy.discount, seen)


def _matching(policy: object, data: Transitions) -> tuple[Policy, Transitions]:
    if not isinstance(policy, Policy):
        raise InputError(f"estimate takes a Policy, not {type(policy).__name__}.")
    if len(policy.names) != len(data.names) or (
        set(policy.names) == set(data.names) and policy.names != data.names
    ):
        raise InputError(
            f"The policy's state is {list(policy.names)}, but the log's is {list(data.names)}."
        )
    texts = {np.dtype(policy.action_set.dtype).kind == "U", data.actions.dtype.kind == "U"}
    if data.actions[0].size != np.prod(policy.action_set.shape) or len(texts) > 1:
        raise InputError(
            f"The log's actions, such as {data.actions[0]}, are not of the policy's kind."
        )
    return policy, data


def _encodable(policy: Policy, data: Transitions) -> Array:
    """Return the rows whose action is one that the policy's scores can stand for."""
    scores, known = policy.action_set.encode(data.actions), np.ones(len(data), dtype=bool)
    for first, stop, continuous in policy.action_set.table:
        known &= bool(continuous) or scores[:, first:stop].any(axis=1)
    return np.flatnonzero(known)


def _refitted(policy: Policy, data: Transitions, rng: np.random.Generator) -> Policy:
    data.forbid = {_key(policy.actions[position]): text for position, text in policy.forbid}
    return cautious_policy(data, policy.action_set, policy.discount, rng)[0]()


def _key(action: Array) -> object:
    return tuple(action.tolist()) if action.ndim else action.item()
