"""What a report says of a policy's safety filter on a learnt model."""

from kernelrl.agents.shielded import ShieldedPolicy
from kernelrl.reporting.verdict import Judgement, share

__all__ = ["add_safety"]

_MATERIAL = 0.05  # a share of states in which the filter changes the action


def add_safety(verdict: Judgement, policy: ShieldedPolicy) -> None:
    """Add the filter's record. A breach in the fresh episodes makes the grade poor."""
    safety, limits = policy.info["safety"], ", ".join(policy.constraints)
    verdict.figures["safety"] = safety
    verdict.how_sure.append(
        f"A safety filter on a learnt model keeps {limits}. It vouches for "
        f"{share(safety['certified_states'])} of the allowed states that it learnt from, and those "
        f"samples broke the constraints {safety['breaches']:,} time(s)."
    )
    if (outside := verdict.figures.get("steps_outside")) is not None:
        verdict.how_good.append("The random actions passed through the same filter.")
        if outside:
            verdict.how_good.insert(0, verdict.headline)
            verdict.grade = "poor"
            verdict.headline = f"In fresh episodes, {outside:,} step(s) ended outside {limits}."
            verdict.problems.append(verdict.headline)
        else:
            verdict.how_sure.append("No step of the fresh episodes ended outside them.")
    if safety["overruled"] >= _MATERIAL:
        verdict.cautions.append(
            "The maps, the values and any estimate from a log are those of the law before the "
            f"filter, which changes its action in {share(safety['overruled'])} of those states."
        )
