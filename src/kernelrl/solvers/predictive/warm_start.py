"""First guesses of a plan: the last one moved on by a sample, or the best of some plain ones."""

import numpy as np

from kernelrl.compute.routines import routine
from kernelrl.solvers.predictive.records import Tables, Work
from kernelrl.solvers.predictive.rollouts import adopt, best_guess, copy_plan
from kernelrl.solvers.predictive.stages import TRIALS, is_free, next_random
from kernelrl.solvers.predictive.switching import write_schedules

__all__ = ["lay_grid", "pin_controls", "rest_plan", "shift_plan", "try_guesses"]

_RESTING, _HELD = 2, 3  # lanes. The regulator comes before them, and random swings after.


@routine
def lay_grid(t: Tables, w: Work) -> None:
    """Cut the stages off at the horizon, if that is in view."""
    stages = len(t.steps)
    end = t.nodes[stages]
    left = t.horizon - int(w.samples) - t.least_delay
    w.ending = 1 if t.horizon > 0 and left <= end else 0
    if w.ending:
        end = left
        for j in range(len(t.delays)):
            end = max(end, t.delays[j] - t.least_delay + 1)
    for k in range(stages, -1, -1):
        w.grid[k] = min(t.nodes[k], end)
        w.count = k if t.nodes[k] >= end else w.count


@routine
def shift_plan(t: Tables, w: Work) -> None:
    """Interpolate the last plan a sample later. A control that does not ramp keeps its mean."""
    n, m, carried = len(w.x), len(w.after), len(t.terminal)
    for k in range(w.count + 1):
        length = w.planned[k + 1] - w.planned[k] if k < w.count else 0.0
        share = 1 / length if length > 0 else 0.0
        for i in range(carried if k < w.count else 0):
            w.plan[k, i] += share * (w.plan[k + 1, i] - w.plan[k, i])
        for j in range(m if k else 0):
            v = carried + j
            if t.ramps[j]:
                w.plan[k - 1, v] = w.plan[k, n + j]
            elif k < w.count:
                w.plan[k - 1, v] += (w.plan[k, v] - w.plan[k - 1, v]) / (w.grid[k] - w.grid[k - 1])


@routine
def rest_plan(t: Tables, w: Work) -> None:
    """Plan to stay at the target, without feedback."""
    n, m = len(w.x), len(w.after)
    w.gains[:] = 0.0
    w.last_active[0] = 0.0
    for k in range(len(w.plan)):
        for i in range(len(t.span)):
            w.plan[k, i] = w.target[i if i < n else n + (i - n) % m]


@routine
def pin_controls(t: Tables, w: Work) -> None:
    """Put into the plan the commands that are on their way, and the schedules."""
    carried = len(t.terminal)
    if t.window:
        copy_plan(w, 1)
        write_schedules(t, w, 0)
    for j in range(len(w.after)):
        lag = t.delays[j] - t.least_delay
        for k in range(w.count):
            if w.grid[k] < lag:
                first, total = w.grid[k + 1] - 1 if t.ramps[j] else w.grid[k], 0.0
                for sample in range(first, w.grid[k + 1]):
                    total += w.sent[lag - 1 - sample, j]
                w.plan[k, carried + j] = total / (w.grid[k + 1] - first)
            elif not is_free(t, w, k, j):
                w.plan[k, carried + j] = w.trials[k, carried + j, 0]


@routine
def try_guesses(t: Tables, w: Work) -> int:
    """Replace the plan by a better guess, if there is one, and return its lane.

    The guesses are the regulator about the target, the target's control, the last control, and
    random swings between the ends of the ranges that the regulator finishes.
    """
    n, m, carried = len(w.x), len(w.after), len(t.terminal)
    copy_plan(w, TRIALS)
    for lane in range(1, TRIALS):
        swinging = w.grid[w.count] * next_random(w) if lane > _HELD else 0.0
        for k in range(w.count):
            w.feedback[k, lane] = 0.0 if _RESTING <= lane <= _HELD or w.grid[k] < swinging else 1.0
            for i in range(carried):
                w.trials[k, i, lane] = w.target[i]
        for j in range(m):
            v, phase = carried + j, next_random(w)
            pace = 3 * next_random(w) / w.grid[w.count]
            for k in range(w.count):
                control = w.start[n + j] if lane == _HELD else w.target[n + j]
                if w.grid[k] < swinging:
                    turn = phase + pace * w.grid[k]
                    control = t.middle[v] + t.span[v] * (
                        0.5 if turn - np.floor(turn) < 0.5 else -0.5
                    )
                if is_free(t, w, k, j):
                    w.trials[k, v, lane] = control
    best = best_guess(t, w)
    adopt(w, best)
    return best
