"""The last check of a command: can a backup still keep a threatened barrier in the worst case?

The worst case is an error of the estimate together with a jump of the signals right after this
reading. The backup turns each control to its helpful end as fast as it may, from the next sample
on. Eight lanes try commands from the plan's own to the backup's, and the first safe one is sent.
"""

from kernelrl.compute.routines import inlined, routine
from kernelrl.solvers.predictive.records import Tables, Work
from kernelrl.solvers.predictive.stages import (
    FAR,
    TRIALS,
    begin_stage,
    fill_lanes,
    hold,
    integrate,
    stage_steps,
)
from kernelrl.solvers.predictive.tightening import run_delay

__all__ = ["filter_command"]


@routine
def filter_command(t: Tables, w: Work, i: int) -> float:
    """Move `command` as little as barrier i needs, and return that barrier's margin."""
    _run_backup(t, w, i)
    least, chosen = w.backup_margins, 0
    for c in range(1, TRIALS):
        if least[chosen] < t.clearances[i] and least[c] > least[chosen] + 1e-3 * t.clearances[i]:
            chosen = c
    for j in range(len(w.command)):
        w.command[j] = _blended(t, w, i, j, chosen)
    return least[chosen] + w.leeway[i]


@routine
def _run_backup(t: Tables, w: Work, i: int) -> None:
    n, m, carried = len(w.x), len(w.after), len(t.terminal)
    fill_lanes(t, w, w.samples + t.least_delay, TRIALS)
    for c in range(TRIALS):
        for r in range(len(w.estimate)):
            w.uncertain[r, c] = w.worst_estimates[i, r]
        for s in range(len(t.jumping)):
            w.lane_signals[t.jumping[s], c] = w.worst_signals[i, s]
    run_delay(t, w, TRIALS)
    w.backup_margins[:] = FAR
    for j in range(m):
        hold(w, j, w.start[n + j], TRIALS)
    last = FAR
    for k in range(w.count):
        steps, length, turned = stage_steps(t, w, k), w.grid[k + 1] - w.grid[k], True
        for j in range(m):
            since, reach = w.grid[k] - t.delays[j] + t.least_delay, t.slew[j] * length
            turned = turned and since > t.dwell[j]
            for c in range(TRIALS):
                w.before[j, c] = control = w.after[j, c]
                if since == 0:
                    control = _blended(t, w, i, j, c)
                elif since < 0 or w.escapes[i, j] == 0:
                    control = w.plan[k, carried + j]
                elif since >= _wait(t, w, j, control):
                    control = _turned(t, j, control, w.escapes[i, j] * reach)
                w.after[j, c] = control
        begin_stage(w, w.grid[k], length, steps, TRIALS)
        integrate(t, w, steps, TRIALS)
        for c in range(TRIALS):
            w.backup_margins[c] = min(w.backup_margins[c], w.lowest[i, c])
        ended = turned and w.lowest[i, 0] > last and _is_saturated(t, w, i)
        if ended:
            return
        last = w.lowest[i, 0]


@routine
def _blended(t: Tables, w: Work, i: int, j: int, lane: int) -> float:
    """Return a lane's command. A control with values goes all the way or not at all."""
    if w.escapes[i, j] == 0 or lane == 0:
        return w.command[j]
    escape = _turned(t, j, w.sent[0, j], w.escapes[i, j] * t.slew[j])
    if not t.level_counts[j]:
        return w.command[j] + (escape - w.command[j]) * (lane / (TRIALS - 1)) ** 2
    running = t.levels[j, int(w.switch_levels[j, 0])]
    if lane == TRIALS - 1 and w.switch_times[j, 0] + t.dwell[j] <= 0:
        return escape
    return running if (running - w.command[j]) * w.escapes[i, j] > 0 else w.command[j]


@inlined
def _turned(t: Tables, j: int, control: float, change: float) -> float:
    return min(max(control + change, t.control_ranges[j, 0]), t.control_ranges[j, 1])


@inlined
def _wait(t: Tables, w: Work, j: int, control: float) -> float:
    """Return the samples until a control may switch again."""
    if t.level_counts[j] and control == t.levels[j, int(w.switch_levels[j, 0])]:
        return w.switch_times[j, 0] + t.dwell[j]
    return 1.0 * t.dwell[j]


@inlined
def _is_saturated(t: Tables, w: Work, i: int) -> bool:
    for j in range(len(w.after)):
        if _turned(t, j, w.after[j, 0], w.escapes[i, j] * t.slew[j]) != w.after[j, 0]:
            return False
    return True
