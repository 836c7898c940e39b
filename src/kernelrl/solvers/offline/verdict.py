"""What a fitted agent says of itself in `info`."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from kernelrl.laws.kernel_law import KernelLaw
from kernelrl.solvers.offline.estimate import Estimate, estimate_on
from kernelrl.solvers.offline.examination import Examination

__all__ = ["WORSE", "shortfall", "verdict", "verdict_on_states"]

WORSE = 0.15  # of the log's value


def verdict(
    found: Examination, seed: int, imitates: bool, estimate: Estimate, problems: list[str]
) -> dict[str, Any]:
    """Return the `info`. The problems begin in lower case; those of the log itself are added."""
    data, outliers = found.evaluator.data, found.outliers
    if data.rewarded and not np.ptp(data.rewards) and not data.terminated.any():
        aimless = "every step paid the same and none terminated, so nothing shows the aim."
        problems = [aimless, *problems]
    if outliers.losses:
        coded = (
            f"{outliers.examples[-1]}, which looks like a logger's code, so it was set aside. If "
            "that loss is real, the policy does not know of it: give it another value."
        )
        problems = [*problems, coded]
    gains = estimate.value is not None and estimate.value > estimate.logged_value
    return {
        "method": "fit",
        "seed": seed,
        "transitions": len(found.log),
        "problems": [_sentence(problem, data.action_names) for problem in problems],
        "imitates": imitates,
        "improves_on_log": gains and not imitates and not problems,
        "estimate": asdict(estimate) | {"interval": estimate.interval and list(estimate.interval)},
        "set_aside": {"transitions": len(outliers.rows), "examples": outliers.examples},
        "reading": found.sample.reading,
    }


def verdict_on_states(
    found: Examination, policy: KernelLaw, seed: int, imitates: bool, known: Sequence[str] = ()
) -> dict[str, Any]:
    """Return the `info` of a policy without memory, which is judged on the evaluator's models.

    `known` are problems that were found already.
    """
    evaluator, diagnosis = found.evaluator, found.evaluator.diagnosis
    estimate = estimate_on(evaluator, policy, found.episodes, in_sample=True)
    problems = diagnosis.findings(evaluator.data.action_names)
    if estimate.value is None:
        problems = problems or [f"the policy could not be checked: {estimate.reason}"]
        if imitates and diagnosis.remembers:
            problems.append(
                "the logged actions depend on earlier rows, and not as a PID controller's do. The "
                "policy has no memory to imitate that, so it may be much worse than the log."
            )
    problems += [*known, *shortfall(estimate, evaluator.resolution)]
    return verdict(found, seed, imitates, estimate, problems)


def _sentence(problem: str, names: tuple[str, ...]) -> str:
    named = problem.startswith(tuple(f"{name} " for name in names))
    return problem if named else problem[0].upper() + problem[1:]


def shortfall(estimate: Estimate, resolution: float = 0.0) -> list[str]:
    """Return the problem with an estimate that is well below the log's own value, if it is."""
    logged = estimate.logged_value
    if estimate.value is None or estimate.value >= logged - WORSE * abs(logged) - resolution:
        return []
    return [
        f"the policy may be worse than the log: its value is about {estimate.value:.4g}, and "
        f"the log's own is {logged:.4g}. Keep the logged controller, or log more."
    ]
