"""Count the breaches in samples, and find reasons not to trust a filter on a learnt model."""

from typing import Any

import numpy as np

from kernelrl.checks import Floats
from kernelrl.data.episodes import first_rows
from kernelrl.data.transitions import Transitions
from kernelrl.laws.kernel_law import KernelLaw
from kernelrl.safety.learnt.actions import as_numbers
from kernelrl.safety.learnt.constraints import Constraints
from kernelrl.safety.learnt.shield import Shield

__all__ = ["COUNTS", "tally", "verdict"]

#: The figures that add up over resumed runs.
COUNTS = "breaches", "steps_outside", "starts_outside", "corrected", "uncertified"
_CHECKED = 200  # states
_ENOUGH = 0.9  # the share of them that the filter must vouch for


def tally(constraints: Constraints, data: Transitions | None) -> dict[str, Any]:
    """Count the steps that crossed a limit, those that ended outside, and the starts outside."""
    labels = {"constraints": list(dict.fromkeys(constraints.labels))}
    if data is None:
        return labels | dict.fromkeys(COUNTS, 0)
    was, now = constraints.hold(data.states), constraints.hold(data.next_states)
    return labels | {
        "breaches": int((was & ~now).sum()),
        "steps_outside": int((~now).sum()),
        "starts_outside": int((~was[first_rows(data)]).sum()),
    }


def verdict(shield: Shield, law: KernelLaw, data: Transitions) -> tuple[dict[str, Any], list[str]]:
    """Return what the filter makes of the law in the sampled states, and the problems in that."""
    starts, problems = data.states[first_rows(data)], []

    def shares(states: Floats) -> tuple[float, float]:
        """Of the states within the limits: those with the status ok, and with another action."""
        states = states[shield.constraints.hold(states)]
        if not len(states):
            return 1.0, 0.0
        states = np.ascontiguousarray(states[:: len(states) // _CHECKED + 1])
        wanted = as_numbers(law.action_set, law.choose(states))
        decided = shield(states, wanted)
        return float(decided.ok.mean()), float((decided.actions != wanted).any(axis=1).mean())

    (of_starts, _), (of_states, overruled) = shares(starts), shares(data.states)
    if outside := shield.constraints.broken(starts):
        count = (~shield.constraints.hold(starts)).sum()
        problems.append(
            f"{count:,} of {len(starts):,} episodes started outside {', '.join(outside)}. From "
            "there the filter can only steer back, with the status 'infeasible'."
        )
    if min(of_starts, of_states) < _ENOUGH:
        problems.append(
            f"The safety filter vouches for only {of_starts:.0%} of the starts and {of_states:.0%} "
            "of the states seen within the constraints. It may need more samples, or the limits "
            "may be too tight for the noise and the actuators."
        )
    figures = {"certified_starts": of_starts, "certified_states": of_states, "overruled": overruled}
    return figures, problems
