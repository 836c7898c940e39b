"""Closed-loop validation of a predictive controller, in runs that had no part in choosing it."""

from typing import Any

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.models.symbolic.scenario import operating_points
from kernelrl.models.symbolic.terms import Term
from kernelrl.models.symbolic.tracking import principal
from kernelrl.solvers.predictive.draft import Draft
from kernelrl.solvers.predictive.law import PredictiveLaw
from kernelrl.solvers.predictive.runs import Bench, Runs
from kernelrl.solvers.predictive.smoothing import sampled
from kernelrl.solvers.predictive.step import INFEASIBLE

__all__ = ["COMPARED", "validate"]

#: The runs in which a more thorough controller is tried too.
COMPARED = 4
_GAP, _ROUGH_GAP = 0.05, 0.25  # the second where noise or switches make runs differ by chance
_FAILURES = 0.1  # the share of runs that may miss the goal or the equilibrium
_UNSETTLED = 0.05  # of the cost's scale, in the cost rate at the end
_OFFSET = 0.02  # of a set-point's range, beyond the offset of the best equilibrium
_SHORT_SIGHTED = 0.02  # a discount over one response at which an offset may be optimal
_TAIL = 0.2  # the share of a response in which a run counts as steady
_IMPROVING = 0.1  # the fall of the excess cost from one such share to the next


def validate(
    draft: Draft, law: PredictiveLaw, thorough: PredictiveLaw, bench: Bench
) -> dict[str, Any]:
    """Return the keys of `info`; docs/predictive.md explains them."""
    system, runs = law.system, bench.run(law)
    # From a random state that the sensors do not show, no controller can be sure at once.
    blind = 0 < len(system.sensor_names) < len(system.low)
    random = np.arange(len(runs.costs)) % 2 >= bool(system.signal_names)
    sure = (runs.statuses[:, 0] != INFEASIBLE) & ~(runs.early & random & blind)
    broken = (runs.depths > 1e-9 * law.settings.scales.barriers) & sure[:, None]
    violating, diverged = broken.any(axis=1).mean(), (np.isinf(runs.costs) & sure).mean()
    alarms = (runs.statuses[sure] == INFEASIBLE).mean() if sure.any() else 1.0
    failing, offsets, moving = _endings(draft, runs, bench, sure)
    compared = bench.part(slice(COMPARED))
    gap = None if law is thorough else _gap(*(compared.run(one).costs for one in (law, thorough)))
    problems = []
    if violating > _FAILURES * system.noisy:
        label = system.constraints[int(broken.sum(axis=0).argmax())]
        problems.append(f"{violating:.1%} of the runs break a constraint, most often {label!r}.")
    if alarms > 0.2:
        problems.append(
            f"In {alarms:.0%} of the samples no control is sure to keep the constraints. Narrow "
            "the ranges of the signals and unknowns, or give the controls more room."
        )
    if diverged:
        problems.append(f"{diverged:.1%} of the runs diverge. Narrow the ranges.")
    if failing > _FAILURES:
        aim = "reach the goal" if system.has_goal else "come to rest where the cost is least"
        problems.append(
            f"{failing:.1%} of the runs do not {aim}. Check that it can be done within the limits."
        )
    problems += [
        f"{name} stays up to {offset:.1%} of its range from its set-point. If that is near a "
        "constraint, noise and jumps of the signals may need that much room."
        for name, offset in offsets.items()
        if offset > _OFFSET
    ]
    rough = system.noisy or system.sensor_names or law.settings.look_ahead.window
    if gap is not None and gap > (_ROUGH_GAP if rough else _GAP):
        problems.append(f"The controller costs {gap:.1%} more than a slower one. Raise effort.")
    worst = float(runs.depths[sure].max(initial=0.0))
    return {
        "verdict": "poor" if problems else "good",
        "problems": problems,
        "cost": None if diverged or not sure.any() else float(runs.costs[sure].mean()),
        "resting_rate": 0.0,
        "gap": gap,
        "offsets": offsets,
        "violation": worst if worst < np.inf else None,
        "violating_runs": float(violating),
        "failing_runs": failing,
        "certified": float(sure.mean()),
        "runs": len(sure),
        "duration": min(bench.settling * (1 + moving) * system.sample_time, system.horizon),
    }


def _gap(costs: Floats, others: Floats) -> float | None:
    if not (sound := np.isfinite(costs)).any():
        return None
    best = np.minimum(costs, others)[sound]
    return float((costs[sound] - best).sum() / max(np.abs(best).sum(), 1e-300))


def _endings(
    draft: Draft, runs: Runs, bench: Bench, sure: Array
) -> tuple[float, dict[str, float], bool]:
    """Return the share of runs that end badly, and each tracked output's needless offset.

    Runs that are still improving are not judged; also return whether there are any.
    """
    system, e, rig, given = draft.law.system, draft.at.equations, runs.rig, bench.scenario
    if system.has_goal and system.horizon == np.inf and not draft.avoids_goal:
        return float((~rig.reached & sure).mean()), {}, False
    if system.has_goal or system.horizon < np.inf or not draft.at.rests:
        return 0.0, {}, False
    last = np.hstack([given.signals[:, -1], given.unknowns[:, -1]])
    states, controls, found = operating_points(system, last)
    judged, tail = found & sure & np.isfinite(runs.costs), max(round(_TAIL * bench.settling), 2)
    if not judged.any():
        return 0.0, {}, False

    def means(terms: list[Term], x: Floats, u: Floats) -> Floats:
        """Average terms over traces (n, T, ·)."""
        others = np.broadcast_to(last[:, None], (*x.shape[:2], last.shape[1]))
        points = np.concatenate([x, u, others, u, np.zeros((*x.shape[:2], 1))], axis=2)[judged]
        values = sampled(e, terms, points.reshape(-1, points.shape[2]))
        return values.reshape(*points.shape[:2], -1).mean(axis=1)

    outputs = [item for item in principal(e) if not item.period]
    terms = [e.cost, *((item.output - item.setpoint) / item.span for item in outputs)]
    earlier, reached = (
        means(terms, rig.states[:, :-1][:, part], rig.controls[:, part])
        for part in (slice(-2 * tail, -tail), slice(-tail, None))
    )
    best = means(terms, states[:, None], controls[:, None])
    excess, scale = reached[:, 0] - best[:, 0], draft.law.settings.scales.cost / e.sample_time
    wavering = system.noisy or draft.law.settings.look_ahead.window > 0
    moving = (earlier[:, 0] - reached[:, 0] > _IMPROVING * excess) & (excess > 1e-4 * scale)
    unsettled = (excess > _UNSETTLED * scale * (1 + 4 * wavering)) & ~moving
    offsets = (np.abs(reached) - np.abs(best))[~unsettled & ~moving, 1:].max(axis=0, initial=0.0)
    drifts = wavering or e.discount_rate * e.sample_time * draft.pace > _SHORT_SIGHTED
    named = (
        {} if drifts else dict(zip((item.name for item in outputs), offsets.tolist(), strict=True))
    )
    return float(unsettled.mean()), named, bool(moving.any())
