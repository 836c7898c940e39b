"""Schedules for controls that take a few values, improved by local search on the model.

A schedule is a few segments, each with a value and the sample at which it begins; the first is
running. It rules for `window` samples, and the look-ahead treats the control as continuous after
that. Every trial keeps the dwell time. Each round tries seven changes beside the schedule itself.
"""

import numpy as np

from kernelrl.compute.records import Vector
from kernelrl.compute.routines import routine
from kernelrl.solvers.predictive.records import Tables, Work
from kernelrl.solvers.predictive.rollouts import adopt, best_guess, copy_plan
from kernelrl.solvers.predictive.stages import FAR, TRIALS, is_free, next_random

__all__ = ["SEGMENTS", "improve_schedules", "round_plan", "shift_schedules", "write_schedules"]

SEGMENTS = 8
_ROUNDED = 32  # the most samples of a window at which rounding may switch


@routine
def shift_schedules(t: Tables, w: Work) -> None:
    """Move the schedules on by a sample, given what was really applied."""
    for j in range(len(w.after)):
        if not t.level_counts[j]:
            continue
        times, levels = w.switch_times[j], w.switch_levels[j]
        level = _nearest_level(t, j, w.sent[0, j])
        if w.samples == 0:
            times[:] = FAR
            times[0], levels[0] = -t.dwell[j], level
        elif level != levels[0]:
            for s in range(SEGMENTS - 1):
                times[s], levels[s] = times[s + 1], levels[s + 1]
            times[0], times[SEGMENTS - 1], levels[0] = 0.0, FAR, level
        for s in range(SEGMENTS):
            times[s] = max(times[s] - 1, -t.dwell[j] - 1.0) if times[s] < t.window else FAR
        _repair(t, w.switch_times[j], w.switch_levels[j], j)


@routine
def write_schedules(t: Tables, w: Work, lane: int) -> None:
    """Make the schedules those of a lane."""
    for j in range(len(w.after)):
        for s in range(SEGMENTS):
            w.trial_times[lane, j, s] = w.switch_times[j, s]
            w.trial_levels[lane, j, s] = w.switch_levels[j, s]
    _write_means(t, w, lane)


@routine
def round_plan(t: Tables, w: Work) -> None:
    """Turn a relaxed plan into schedules whose integrals stay near its own (sum-up rounding)."""
    for j in range(len(w.after)):
        if not t.level_counts[j]:
            continue
        times, levels, dwell = w.switch_times[j], w.switch_levels[j], max(t.dwell[j], 1)
        s, now, given = 0, 0.0, 0.0
        while now < t.window and s + 1 < SEGMENTS:
            wanted = (_integral(t, w, j, now + dwell) - given) / dwell
            level = _nearest_level(t, j, wanted)
            if level != levels[s] and now >= times[s] + dwell:
                s += 1
                times[s], levels[s] = now, level
            now += 1 + t.window // _ROUNDED
            given += (1 + t.window // _ROUNDED) * t.levels[j, int(levels[s])]
        for later in range(s + 1, SEGMENTS):
            times[later] = FAR
        _repair(t, w.switch_times[j], w.switch_levels[j], j)


@routine
def improve_schedules(t: Tables, w: Work, rounds: int) -> int:
    """Keep the best schedules that are found, with their plan. Return the last round's winner."""
    m, best = len(w.after), 0
    for turn in range(rounds):
        copy_plan(w, TRIALS)
        for lane in range(TRIALS):
            write_schedules(t, w, lane)
        for lane in range(1, TRIALS):
            j = int(m * next_random(w))
            while not t.level_counts[j]:
                j = (j + 1) % m
            _vary(t, w, lane, j, turn == 0)
            _write_means(t, w, lane)
        best = best_guess(t, w)
        adopt(w, best)
        for j in range(m):
            for s in range(SEGMENTS):
                w.switch_times[j, s] = w.trial_times[best, j, s]
                w.switch_levels[j, s] = w.trial_levels[best, j, s]
    return best


@routine
def _vary(t: Tables, w: Work, lane: int, j: int, urgent: bool) -> None:
    """Change a lane's schedule at random. An `urgent` change concerns what comes next."""
    times, within = w.trial_times[lane, j], 1
    while within < SEGMENTS - 1 and times[within] < t.window:
        within += 1
    kind, reach = next_random(w), np.floor(np.exp(np.log(t.window + 1.0) * next_random(w) ** 2))
    if kind < 0.6:  # move one switch, a pulse, or all that follow
        first = 1 if urgent else 1 + int(within * next_random(w))
        last = first if kind < 0.2 else first + 1 if kind < 0.4 else SEGMENTS
        move = reach if next_random(w) < 0.5 else -reach
        for s in range(first, min(last + 1, SEGMENTS)):
            times[s] += move
    else:  # give a stretch one value
        begin = max(times[0] + t.dwell[j], 0.0 if urgent else np.floor(t.window * next_random(w)))
        length = max(t.dwell[j], 1) + (
            reach - 1 if kind < 0.85 else np.floor(t.window * next_random(w))
        )
        _overwrite(w, lane, j, begin, begin + length, np.floor(t.level_counts[j] * next_random(w)))
    _repair(t, times, w.trial_levels[lane, j], j)


@routine
def _overwrite(w: Work, lane: int, j: int, begin: float, end: float, level: float) -> None:
    """Make a lane's schedule the present one, but with this level from `begin` to `end`."""
    times, levels, count = w.trial_times[lane, j], w.trial_levels[lane, j], 1
    old, now = 0, w.switch_times[j, 0]
    while count < SEGMENTS and now < FAR:
        later = w.switch_times[j, old + 1] if old + 1 < SEGMENTS else FAR
        now = min(later, begin if now < begin else end if now < end else FAR)
        old += 1 if now == later and later < FAR else 0
        value = level if begin <= now < end else w.switch_levels[j, old]
        if value != levels[count - 1] and now < FAR:
            times[count], levels[count] = now, value
            count += 1
    for s in range(count, SEGMENTS):
        times[s] = FAR


@routine
def _nearest_level(t: Tables, j: int, control: float) -> int:
    level = 0
    for i in range(t.level_counts[j]):
        if abs(t.levels[j, i] - control) < abs(t.levels[j, level] - control):
            level = i
    return level


@routine
def _integral(t: Tables, w: Work, j: int, samples: float) -> float:
    """Return the sum of a control's plan over its first free samples."""
    lag, total = t.delays[j] - t.least_delay, 0.0
    for k in range(w.count):
        overlap = min(w.grid[k + 1] - lag, samples) - max(w.grid[k] - lag, 0)
        total += max(overlap, 0.0) * w.plan[k, len(t.terminal) + j]
    return total


@routine
def _repair(t: Tables, times: Vector, levels: Vector, j: int) -> None:
    """Make each segment differ from the one before, and begin when that has dwelt long enough."""
    for s in range(1, SEGMENTS):
        times[s] = max(min(times[s], 1.0 * t.window), times[s - 1] + max(t.dwell[j], 1), 0.0)
        levels[s] = min(max(levels[s], 0.0), t.level_counts[j] - 1.0)
        if levels[s] == levels[s - 1]:
            levels[s] = levels[s] - 1 if levels[s] > 0 else 1.0


@routine
def _write_means(t: Tables, w: Work, lane: int) -> None:
    """Give each scheduled stage of a lane's trial the mean of its schedule."""
    for j in range(len(w.after)):
        times, lag, s = w.trial_times[lane, j], t.delays[j] - t.least_delay, 0
        for k in range(w.count if t.level_counts[j] else 0):
            if w.grid[k] < lag or is_free(t, w, k, j):
                continue
            now, end, total = 1.0 * (w.grid[k] - lag), 1.0 * (w.grid[k + 1] - lag), 0.0
            while now < end:
                while s + 1 < SEGMENTS and times[s + 1] <= now:
                    s += 1
                until = min(times[s + 1], end) if s + 1 < SEGMENTS else end
                total += (until - now) * t.levels[j, int(w.trial_levels[lane, j, s])]
                now = until
            w.trials[k, len(t.terminal) + j, lane] = total / (w.grid[k + 1] - w.grid[k])
