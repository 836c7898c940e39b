"""Count the breaches in samples, and find reasons not to trust a filter on a learnt model."""

from typing import Any

from kernelrl.checks import Floats
from kernelrl.data.episodes import first_rows
from kernelrl.data.transitions import Transitions
from kernelrl.laws.kernel_law import KernelLaw
from kernelrl.safety.learnt.actions import as_numbers
from kernelrl.safety.learnt.constraints import Constraints
from kernelrl.safety.learnt.design import Design

__all__ = ["tally", "verdict"]

_CHECKED = 200  # states
_ENOUGH = 0.9  # the share of them that the filter must vouch for


def tally(constraints: Constraints, data: Transitions) -> dict[str, Any]:
    """Count the steps that crossed a limit, those that ended outside, and the starts outside."""
    was, now = ((constraints(s) >= 0).all(axis=1) for s in (data.states, data.next_states))
    return {
        "constraints": list(dict.fromkeys(constraints.labels)),
        "breaches": int((was & ~now).sum()),
        "steps_outside": int((~now).sum()),
        "starts_outside": int((~was[first_rows(data)]).sum()),
    }


def verdict(latest: Design, law: KernelLaw, data: Transitions) -> tuple[dict[str, Any], list[str]]:
    """Return the shares of the starts and the samples that the filter vouches for, and problems."""
    shield, starts = latest.shield, data.states[first_rows(data)]

    def certified(states: Floats) -> float:
        states = states[(shield.constraints(states) >= 0).all(axis=1)]
        if not len(states):
            return 1.0
        states = states[:: len(states) // _CHECKED + 1]
        return float(shield(states, as_numbers(law.action_set, law.choose(states))).ok.mean())

    figures = {"certified_starts": certified(starts), "certified_states": certified(data.states)}
    problems = []
    if outside := shield.constraints.broken(starts):
        count = (shield.constraints(starts) < 0).any(axis=1).sum()
        problems.append(
            f"{count:,} of {len(starts):,} episodes started outside {', '.join(outside)}. From "
            "there the filter can only steer back, with the status 'infeasible'."
        )
    if min(figures.values()) < _ENOUGH:
        problems.append(
            f"The safety filter vouches for only {figures['certified_starts']:.0%} of the starts "
            f"and {figures['certified_states']:.0%} of the states seen within the constraints. It "
            "may need more samples, or the limits may be too tight for the noise and the actuators."
        )
    return figures, problems
