"""One sample of the predictive controller: observe, find the target, look ahead, and answer.

Each iteration is a step of sequential quadratic programming in single shooting. Its line search
runs the model in eight lanes, one of which is the plan as it was. So that plan, the last sample's,
is the backup: a new one replaces it only if its cost and its breaches together are less.
"""

import math

import numpy as np

from kernelrl.checks import Floats
from kernelrl.compute.routines import entry, routine
from kernelrl.solvers.predictive.active_set import solve_program
from kernelrl.solvers.predictive.backup import filter_command
from kernelrl.solvers.predictive.observer import has_left, observe
from kernelrl.solvers.predictive.records import Tables, Work
from kernelrl.solvers.predictive.riccati import backward_pass
from kernelrl.solvers.predictive.rollouts import adopt, best_trial, linearise
from kernelrl.solvers.predictive.stages import FAR, TRIALS
from kernelrl.solvers.predictive.switching import improve_schedules, round_plan, shift_schedules
from kernelrl.solvers.predictive.target import track_target
from kernelrl.solvers.predictive.tightening import compensate_delay, tighten
from kernelrl.solvers.predictive.warm_start import (
    lay_grid,
    pin_controls,
    rest_plan,
    shift_plan,
    try_guesses,
)

__all__ = ["ALONE", "INFEASIBLE", "NOT_FINITE", "STATUSES", "TARGET_STEPS", "run", "update"]

#: What `update` returns, by number. C has the same numbers.
STATUSES = "ok", "infeasible", "not finite", "", "missing", "lost", "outside", "ended"
OK, INFEASIBLE, NOT_FINITE, _, MISSING, LOST, OUTSIDE, ENDED = range(len(STATUSES))
TARGET_STEPS = 8
#: The first sample's effort where no later sample will improve on it.
ALONE = 8

_JUMP = 0.02  # of a signal's range, or of a control's
_SURPRISE = 0.01  # of a range: how far the motion may be from its linear forecast
_LEAST_PRICE = 0.1  # like BREACH, where the multipliers set the price
_LEAST_DAMPING, _FIRST_DAMPING, _MOST_DAMPING = 1e-6, 1e-4, 1e3
_SHORTER = 0.42  # each lane's step, as a share of the last one's


@entry
def run(t: Tables, w: Work, memory: Floats, reading: Floats, applied: Floats, out: Floats) -> int:
    """Update each plant's memory, and write its answer and status. Return the last status."""
    status = 0
    for plant in range(len(memory)):
        for i in range(len(w.reading)):
            w.reading[i] = reading[plant, i]
        for i in range(len(w.applied)):
            w.applied[i] = applied[plant, i]
        for i in range(len(w.memory)):
            w.memory[i] = memory[plant, i]
        out[plant, len(w.answer)] = status = update(t, w)
        for i in range(len(w.memory)):
            memory[plant, i] = w.memory[i]
        for i in range(len(w.answer)):
            out[plant, i] = w.answer[i]
    return status


@routine
def update(t: Tables, w: Work) -> int:
    """Turn the reading into the answer, and return the status."""
    sensors, jumped = len(w.bias), False
    for i in range(len(w.reading)):
        if abs(w.reading[i]) == np.inf:
            return NOT_FINITE
    for j in range(len(w.applied)):
        if abs(w.applied[j]) == np.inf:
            return NOT_FINITE
    for i in range(len(w.signals)):
        span = t.signal_ranges[i, 1] - t.signal_ranges[i, 0]
        jumped = jumped or abs(w.reading[sensors + i] - w.signals[i]) > _JUMP * span
    observe(t, w)
    lay_grid(t, w)
    if t.window:
        shift_schedules(t, w)
    lane = _look_ahead(t, w, jumped)
    for k in range(len(w.planned)):
        w.planned[k] = w.grid[k]
    _read_command(t, w)
    safe = _write_margin(t, w, lane)
    for j in range(len(w.command)):
        for i in range(len(w.sent) - 1, 0, -1):
            w.sent[i, j] = w.sent[i - 1, j]
        w.sent[0, j] = w.answer[j] = w.command[j]
    for i in range(len(w.memory)):  # whatever a model could not compute starts again from 0
        w.memory[i] = w.memory[i] if math.isfinite(w.memory[i]) else 0.0
    w.samples = w.samples + 1
    oldest = 0.0
    for i in range(len(w.ages)):
        oldest = max(oldest, w.ages[i])
    if oldest > t.bridge:
        return LOST
    if not safe:
        return INFEASIBLE
    if oldest > 0:
        return MISSING
    if has_left(t, w):
        return OUTSIDE
    return ENDED if 0 < t.horizon < w.samples else OK


@routine
def _look_ahead(t: Tables, w: Work, jumped: bool) -> int:
    """Improve the plan, and return the lane that holds its costs and margins."""
    cold = w.samples == 0
    effort, w.effort = int(min(max(w.effort, 1.0), ALONE)), 1.0
    if cold:
        w.backoffs[:] = 0.0
    else:
        shift_plan(t, w)
        pin_controls(t, w)
        tighten(t, w, compensate_delay(t, w))
    if t.rests and not w.ending:
        track_target(t, w, effort * TARGET_STEPS)
    if cold:
        _start_afresh(t, w)
    elif jumped or t.explores:
        try_guesses(t, w)
    if t.window:
        if cold or jumped:
            w.relaxed = 1
            _iterate(t, w, t.iterations)
            w.relaxed = 0
            round_plan(t, w)
            pin_controls(t, w)
            _iterate(t, w, 1)
        improve_schedules(t, w, t.rounds * (2 if cold or jumped else 1))
    return _iterate(t, w, effort * t.iterations)


@routine
def _iterate(t: Tables, w: Work, most: int) -> int:
    """Take steps until the plan is good enough, and return the last one's lane."""
    lane = 0
    for iteration in range(most):
        if iteration and len(w.prices):
            tighten(t, w, compensate_delay(t, w))
        if not linearise(t, w):
            if iteration:
                break
            _start_afresh(t, w)
            linearise(t, w)
        backward_pass(t, w)
        w.prices[:] = _LEAST_PRICE * t.cost_scale * t.nodes[len(t.steps)]
        solve_program(t, w)
        lane = _search_line(t, w)
        done = _converged(t, w, lane)
        adopt(w, lane)
        if done:
            break
    return lane


@routine
def _start_afresh(t: Tables, w: Work) -> None:
    """Find the feedback about the target, and then the best of the plain guesses."""
    rest_plan(t, w)
    w.damping = _FIRST_DAMPING
    for i in range(len(w.start)):
        w.start[i] = w.target[i]
    if t.rests and linearise(t, w):
        backward_pass(t, w)
    pin_controls(t, w)
    tighten(t, w, compensate_delay(t, w))
    try_guesses(t, w)


@routine
def _search_line(t: Tables, w: Work) -> int:
    """Try the plan itself in the first lane, the whole step in the next, and then shorter ones."""
    for k in range(w.count):
        for i in range(len(t.span)):
            share, point, move = 1.0, w.plan[k, i], w.moves[k, i]
            w.trials[k, i, 0] = point
            for lane in range(1, TRIALS):
                w.trials[k, i, lane] = point + share * move
                share *= _SHORTER
        for lane in range(TRIALS):
            w.feedback[k, lane] = 1.0
    best = best_trial(t, w)
    # A step that changes nothing is taken, so that a control can cross a dead zone.
    return 1 if best == 0 and w.merits[1] == w.merits[0] < FAR else best


@routine
def _converged(t: Tables, w: Work, lane: int) -> bool:
    """Adapt the damping to the line search, and tell whether another iteration would be wasted."""
    carried, surprise, size, turn = len(t.terminal), 0.0, 0.0, 0.0
    for k in range(w.count + 1):
        for i in range(len(t.span) if k < w.count else carried):
            miss = w.trials[k, i, lane] - w.plan[k, i] - w.moves[k, i]
            surprise = max(surprise, abs(miss) / t.span[i])
            size = max(size, abs(w.moves[k, i]) / t.span[i])
    for v in range(carried, len(t.span)):
        turn = max(turn, abs(w.trials[0, v, lane] - w.plan[0, v]) / t.span[v])
    if lane == 1 or size < _SURPRISE:
        w.damping = max(w.damping / 5, _LEAST_DAMPING)
    elif lane != 2:
        w.damping = min(w.damping * (100.0 if lane == 0 else 3.0 * lane), _MOST_DAMPING)
    breached = False
    for i in range(len(w.prices)):
        breached = breached or (lane > 0 and w.margins[i, lane] < 0)
    return surprise < _SURPRISE and turn < _JUMP and not (breached and size > 1e-4)


@routine
def _read_command(t: Tables, w: Work) -> None:
    """Take each control's first free value from the plan."""
    m, carried = len(w.after), len(t.terminal)
    for j in range(m):
        k, last = 0, w.sent[0, j]
        while w.grid[k] < t.delays[j] - t.least_delay:
            k += 1
        control = w.plan[k, carried + j]
        if t.level_counts[j]:
            control = t.levels[j, int(w.switch_levels[j, 1 if w.switch_times[j, 1] < 1 else 0])]
        else:
            control = control if math.isfinite(control) else last
            control = min(max(control, last - t.slew[j]), last + t.slew[j])
            control = min(max(control, t.control_ranges[j, 0]), t.control_ranges[j, 1])
        w.command[j] = control


@routine
def _write_margin(t: Tables, w: Work, lane: int) -> bool:
    """Filter the command; answer with the least margin, the cost-to-go and the tightest barrier."""
    m, margin, tightest, least = len(w.after), np.inf, -1, np.inf
    sound = w.merits[lane] < FAR
    for i in range(len(w.prices)):
        room = filter_command(t, w, i) if w.threats[i] > 0 else FAR
        room = min(room, w.margins[i, lane], w.early_margins[i]) if sound else -np.inf
        margin = min(margin, room * t.barrier_sizes[i])
        if room < least:
            tightest, least = i, room
    w.answer[m], w.answer[m + 1], w.answer[m + 2] = margin, w.costs[lane], tightest
    return margin >= 0
