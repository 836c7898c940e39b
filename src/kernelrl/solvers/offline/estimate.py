"""An off-policy evaluation's value and interval, or why the log cannot give them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from kernelrl.checks import Array
from kernelrl.compute.student import half_width
from kernelrl.compute.threads import serial_blas
from kernelrl.data.episodes import logged_value, value_range
from kernelrl.data.fingerprints import overlaps
from kernelrl.data.outliers import cleaned
from kernelrl.data.transitions import Transitions
from kernelrl.laws.kernel_law import KernelLaw
from kernelrl.solvers.offline.off_policy_evaluation import Evaluator, ValueDraws

__all__ = ["Estimate", "estimate_on", "estimate_value"]

_LEAST_TRANSITIONS, _LEAST_GOALS = 200, 8
_LEAST_COVERAGE, _COVERAGE_IF_DIVERGENT = 0.7, 0.99
_MOST_UNTRIED, _REACH = 0.05, 2.0  # of the logged states, and times the logged actions' range
_MODEL_ERROR = 0.02  # of the values' scale: error that all the models share


@dataclass(frozen=True)
class Estimate:
    """Discounted values from the log's start states.

    Attributes:
        value, interval: the policy's value and its 90% interval, or None if the log cannot
            support an estimate. Then `reason` says why.
        logged_value: the value of what the log did.
        coverage: the share of the policy's behaviour that the log covers, from 0 to 1.
        in_sample: the policy was learnt from these rows.
    """

    value: float | None
    interval: tuple[float, float] | None
    logged_value: float
    coverage: float
    discount: float
    in_sample: bool = False
    reason: str | None = None

    @classmethod
    def declined(
        cls, data: Transitions, discount: float, reason: str, in_sample: bool, coverage: float = 0.0
    ) -> "Estimate":
        """Return what says why a log, which is in sequence, gives no estimate."""
        return cls(None, None, logged_value(data, discount), coverage, discount, in_sample, reason)

    def __post_init__(self) -> None:
        object.__setattr__(self, "interval", self.interval and tuple(self.interval))  # from JSON

    def __str__(self) -> str:
        logged = f"The log's own value is {self.logged_value:.4g}, at discount {self.discount}."
        if self.interval is None:
            return f"No estimate of the policy's value: {self.reason}\n{logged}"
        return (
            f"The policy's value is about {self.value:.4g} (90% interval {self.interval[0]:.4g} "
            f"to {self.interval[1]:z.4g}).\n{logged}\n"
            f"The log covers {self.coverage:.0%} of the policy's behaviour."
        )


def estimate_value(
    policy: KernelLaw, data: Transitions, seed: int, progress: Callable[[float], None] | None = None
) -> Estimate:
    """Return the estimate from a log whose states and actions are of the policy's kind."""
    in_sample = overlaps(policy.fingerprints, data)
    data, outliers = cleaned(data)
    data = data.with_signals_as_states()
    usable, reason = _encodable(policy, data), None
    if in_sample and policy.info.get("method") not in ("fit", "kbrl", "kbsf"):
        reason = "it was learnt from these rows, and may exploit their accidents. Use another log."
    elif len(usable) < _LEAST_TRANSITIONS:
        reason = _too_few(len(usable))
    else:
        reason = _untried(policy, data[usable])
    if reason:
        return Estimate.declined(data, policy.discount, reason, in_sample)
    with serial_blas():
        evaluator = Evaluator(
            data[usable], policy.action_set, policy.discount, seed, surging=outliers.surging
        )
        if progress:
            progress(0.3)
        return estimate_on(evaluator, policy, data, in_sample)


def estimate_on(
    evaluator: Evaluator, policy: KernelLaw, data: Transitions, in_sample: bool
) -> Estimate:
    """Return the estimate from an evaluator of these whole episodes."""
    discount, logged = policy.discount, logged_value(data, policy.discount)

    def declined(reason: str, coverage: float = 0.0) -> Estimate:
        return Estimate.declined(data, discount, reason, in_sample, coverage)

    if len(data) < _LEAST_TRANSITIONS:
        return declined(_too_few(len(data)))
    if findings := evaluator.diagnosis.findings(data.action_names):
        return declined(findings[0])
    if in_sample and (reason := _untried(policy, evaluator.data)):
        return declined(reason)
    seldom = 0 < evaluator.goals < _LEAST_GOALS and not evaluator.table
    if seldom and not evaluator.ends_as_logged(policy):
        return declined(f"too few episodes reach a goal to tell its shape: {evaluator.goals}.")
    drawn = evaluator.evaluate(policy, in_sample)
    coverage = 1 - drawn.lost
    # What divergence costs is not in the models, so then next to nothing may be uncovered.
    if coverage < (_COVERAGE_IF_DIVERGENT if evaluator.diverges else _LEAST_COVERAGE):
        return declined(f"the log covers only {coverage:.0%} of what the policy does.", coverage)
    scale = min(np.abs(evaluator.data.rewards).mean() / (1 - discount), abs(logged))
    low, value, high = np.clip(_interval(drawn, scale), *value_range(data, discount)).tolist()
    return Estimate(value, (low, high), logged, coverage, discount, in_sample)


def _interval(drawn: ValueDraws, scale: float) -> tuple[float, float, float]:
    """Return the value between the ends of its interval.

    The errors of the models and of the sample of starts add in squares. What the uncovered
    behaviour could lose is added to that.
    """
    values, starts = drawn.values, drawn.by_start
    value = float(values.mean())
    at_risk = max(value - drawn.floor, 0.0)
    of_models, of_starts = half_width(values), half_width(starts) / len(starts) ** 0.5
    half = float(np.linalg.norm([of_models, of_starts, _MODEL_ERROR * max(scale, abs(value))]))
    return value - half - at_risk, value, value + half + at_risk / 2


def _too_few(count: int) -> str:
    return f"the log has {count} usable transitions; {_LEAST_TRANSITIONS} are needed."


def _untried(policy: KernelLaw, data: Transitions) -> str | None:
    """Say so if in many of the logged states the policy is far from every logged action.

    A model drops an action that hardly varies, and so cannot tell that it has left the log.
    """
    action_set, states = policy.action_set, data.states[:: 1 + len(data) // 2000]
    logged = action_set.encode(data.actions)
    taken = action_set.encode(action_set.decode(policy.allowed_scores(states, strict=False)))
    beyond = np.abs(taken - taken.clip(logged.min(axis=0), logged.max(axis=0)))
    share = (beyond > _REACH * np.ptp(logged, axis=0) + 1e-6).any(axis=1).mean()
    reason = f"the log never tried what the policy does in {share:.0%} of its states."
    return reason if share > _MOST_UNTRIED else None


def _encodable(policy: KernelLaw, data: Transitions) -> Array:
    """Return the rows whose action is one that the policy's scores can stand for."""
    scores, known = policy.action_set.encode(data.actions), np.ones(len(data), dtype=bool)
    for first, stop, continuous in policy.action_set.table:
        known &= bool(continuous) or scores[:, first:stop].any(axis=1)
    return np.flatnonzero(known)
