"""Constraint tightening for a controller on an identified model, sized by replays.

Its own filter allows for the observer's error, but takes the model as true. So it is replayed on
the model's draws, under the log's disturbances and with set-points that step far past the limits.
The draws share some of their error, so their gains are off by their own spread besides. Each
barrier then gets a back-off half as large again as its deepest breach.
"""

from dataclasses import replace

import numpy as np

from kernelrl.checks import Floats
from kernelrl.safety.learnt.constraints import Constraints
from kernelrl.solvers.offline.replay import Replay
from kernelrl.solvers.offline.robust_control import control_of, trials
from kernelrl.solvers.offline.task import Task
from kernelrl.solvers.predictive.law import PredictiveLaw

__all__ = ["backed_off"]

_FACTOR = 1.5
_INSIDE = 0.1  # of a barrier's deviation in the log, so that noise alone does not take a run in
_WIDEST = 0.1  # error of a gain
_STEPS = 4  # of the set-points in each replay
_BEYOND = 2.0  # logged ranges in each step


def backed_off(
    law: PredictiveLaw, task: Task, constraints: Constraints, rng: np.random.Generator
) -> tuple[PredictiveLaw, list[str]]:
    """Return the law with back-offs, and a problem if replays still break a constraint.

    No back-off exceeds the deviation of its barrier in the log, lest it leave no room to work in.
    """
    model, settings, replay = task.model, law.settings, _pressing(task, rng)
    signals = model.records.inputs[:, len(model.action_names) :]
    most = constraints(np.hstack([model.records.filled, signals])).std(axis=0)
    room = np.fmin(_FACTOR * _breaches(law, constraints, replay, _INSIDE * most), most)
    clearances = settings.scales.clearances + room / settings.scales.barriers
    scales = replace(settings.scales, clearances=clearances)
    tightened = PredictiveLaw(law.system, replace(settings, scales=scales), law)
    tightened.info = law.info | {"tuning": law.info["tuning"] | {"back_off": room.tolist()}}
    left = _breaches(tightened, constraints, replay, _INSIDE * most)
    broken = dict.fromkeys(np.compress(left > 0, constraints.labels).tolist())
    problem = (
        f"replays on plausible models break {', '.join(broken)} by up to {left.max():.3g}. Tighten "
        "the constraint by that much, or log nearer to it."
    )
    return tightened, [problem] * bool(broken)


def _pressing(task: Task, rng: np.random.Generator) -> Replay:
    """Return replays on the model's draws, with set-points that leave the log."""
    replay, m = trials(task, rng), len(task.model.action_names)
    inputs, start = replay.inputs.copy(), replay.windows.warm_up
    phases = np.arange(len(inputs) - start) * _STEPS // (len(inputs) - start)
    for signal, _ in task.setpoints:
        low, high = task.equations.signal_ranges[signal]
        # From one end of the log to beyond the other: the longest approach overshoots the most.
        rising = rng.permutation(inputs.shape[1]) % 2
        shares = np.resize(
            [1 - rising, np.where(rising, _BEYOND, 1 - _BEYOND)], (_STEPS, len(rising))
        )
        inputs[start:, :, m + signal] = low + (high - low) * shares[phases]
    spread = min(max(task.model.info["uncertainty"][a] for a in task.model.action_names), _WIDEST)
    gains = 1 + spread * np.resize([1, -1, 0], len(replay.gains))
    return replace(replay, inputs=inputs, gains=gains, lates=0 * replay.lates)


def _breaches(
    law: PredictiveLaw, constraints: Constraints, replay: Replay, inside: Floats
) -> Floats:
    """Return how far each barrier falls below 0, once a run has been so far inside them all.

    The first set-point does not count: logged commands are still on their way then.
    """
    runs, m = replay.run(control_of(law, len(replay.gains))), len(replay.model.action_names)
    rows = np.dstack([runs.readings[:-1], runs.inputs[1:, :, m:]])
    rows = rows[len(rows) // _STEPS :]
    margins = constraints(rows.reshape(-1, rows.shape[2])).reshape(*rows.shape[:2], -1)
    entered = np.logical_or.accumulate((margins >= inside).all(axis=2))
    return -margins[entered].min(axis=0, initial=0.0)
