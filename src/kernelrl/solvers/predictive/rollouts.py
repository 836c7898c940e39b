"""Run plans on the model under their feedback: one with its derivatives, or eight side by side."""

import math

import numpy as np

from kernelrl.compute.routines import inlined, routine
from kernelrl.models.symbolic.native import call
from kernelrl.solvers.predictive.records import Tables, Work
from kernelrl.solvers.predictive.stages import (
    FAR,
    NUDGE,
    TRIALS,
    begin_stage,
    fill_lanes,
    hold,
    integrate,
    is_free,
    nudge,
    stage_steps,
    wrapped,
)

__all__ = ["BREACH", "adopt", "best_guess", "best_trial", "copy_plan", "linearise"]

#: The price of a whole barrier's breach that nothing later can mend, in costs of the look-ahead.
BREACH = 100.0
_MENDABLE = 0.02  # of a barrier: a breach far ahead, which the linearised plan avoids
_COMMITTED = 8  # samples ahead that count as near if controls cannot jump
_ASTRAY = 3.0  # ranges
_TIE = 1e-10  # of a merit: a later lane must win by more than rounding


@routine
def copy_plan(w: Work, count: int) -> None:
    """Make the plan, under its feedback, the trial of the first lanes."""
    for k in range(w.count):
        for i in range(w.plan.shape[1]):
            for c in range(count):
                w.trials[k, i, c] = w.plan[k, i]
        for c in range(count):
            w.feedback[k, c] = 1.0


@routine
def adopt(w: Work, lane: int) -> None:
    """Make a lane's trial the plan."""
    for k in range(w.count + 1):
        for i in range(w.plan.shape[1]):
            w.plan[k, i] = w.trials[k, i, lane]


@routine
def linearise(t: Tables, w: Work) -> bool:
    """Run the plan from `start`, and take each stage's derivatives. Return if all are finite."""
    n, m, b, size = len(w.x), len(w.after), len(w.lowest), len(t.span)
    carried, count, check = size - m, 1 + size, 0.0
    copy_plan(w, 1)
    _place(t, w, count)
    for k in range(w.count):
        _steer(t, w, k, 1)
        _nudge_lanes(t, w, k)
        steps, length = stage_steps(t, w, k), w.grid[k + 1] - w.grid[k]
        begin_stage(w, w.grid[k], length, steps, count)
        for half in range(2):
            integrate(t, w, (steps + half) // 2, count)
            slopes = w.jacobians[k] if half else w.midway[k]
            for i in range(n):
                w.middles[k, i] = w.middles[k, i] if half else w.x[i, 0]
                for c in range(size):
                    slopes[i, c] = (w.x[i, 1 + c] - w.x[i, 0]) * w.nudges[c]
            for i in range(b):
                w.room[k, 4 * m + half * b + i] = w.lowest[i, 0]
                for c in range(size):
                    slope = (w.lowest[i, 1 + c] - w.lowest[i, 0]) * w.nudges[c]
                    w.normals[k, half * b + i, c] = slope
        for i in range(b if k and not t.discrete else 0):
            _allow_for_dips(w, k, i, steps)
        for c in range(size):
            w.gradients[k, c] = (w.paid[1 + c] - w.paid[0]) * w.nudges[c]
            check += w.gradients[k, c]
        for j in range(m):
            control, span = w.after[j, 0], t.span[carried + j]
            place, change = (control - t.middle[carried + j]) / span, control - w.before[j, 0]
            free, reach = is_free(t, w, k, j), t.slew[j] * length
            w.room[k, 2 * j] = 0.5 + place if free else FAR
            w.room[k, 2 * j + 1] = 0.5 - place if free else FAR
            limited = free and t.slew[j] < FAR
            w.room[k, 2 * (m + j)] = _slew_room(reach, change, span, place) if limited else FAR
            room = _slew_room(reach, -change, span, -place)
            w.room[k, 2 * (m + j) + 1] = room if limited else FAR
            w.before[j, 0] = control
            for c in range(size if carried > n else 0):
                w.jacobians[k, n + j, c] = 1.0 if c == carried + j else 0.0
    _record_end(t, w, 1)
    adopt(w, 0)
    _nudge_lanes(t, w, w.count)
    _terminal_values(t, w, count)
    for c in range(carried):
        w.gradients[w.count, c] = (w.ends[1 + c] - w.ends[0]) * w.nudges[c]
        check += w.gradients[w.count, c] + w.plan[w.count, c]
    return math.isfinite(check)


@routine
def best_trial(t: Tables, w: Work) -> int:
    """Run the trials and return the lane of least merit, which is cost plus the price of breaches.

    A breach counts only beyond what the quadratic program could not avoid, a negative `slack`.
    One that is near is dear, since no later sample may be able to mend it.
    """
    m, b = len(w.after), len(w.lowest)
    _place(t, w, TRIALS)
    w.merits[:] = 0.0
    w.costs[:] = 0.0
    w.margins[:] = FAR
    for k in range(w.count):
        _steer(t, w, k, TRIALS)
        steps = stage_steps(t, w, k)
        begin_stage(w, w.grid[k], w.grid[k + 1] - w.grid[k], steps, TRIALS)
        near = k == 0 or (w.grid[k] < _COMMITTED and len(t.terminal) > len(w.x))
        urgent = BREACH * t.cost_scale * t.nodes[len(t.steps)] if near else 0.0
        for half in range(2):
            integrate(t, w, (steps + half) // 2, TRIALS)
            for i in range(b):
                alert, price = w.alerts[k, half * b + i], w.prices[i]
                least = w.backoffs[k, half * b + i] + min(w.slack[k, 4 * m + half * b + i], 0.0)
                for c in range(TRIALS):
                    w.merits[c] += price * max(least - w.lowest[i, c], 0.0)
                    w.merits[c] += urgent * max(least - 0.5 * t.clearances[i] - w.lowest[i, c], 0.0)
                    margin = w.lowest[i, c] - alert
                    mendable = k > 1 and not near and least >= alert and margin > -_MENDABLE
                    w.margins[i, c] = min(w.margins[i, c], max(margin, 0.0) if mendable else margin)
        for c in range(TRIALS):
            w.costs[c] += w.paid[c]
        for j in range(m):
            for c in range(TRIALS):
                w.before[j, c] = w.after[j, c]
    _record_end(t, w, TRIALS)
    _terminal_values(t, w, TRIALS)
    best = 0
    for c in range(TRIALS):
        w.costs[c] += w.ends[c]
        merit = w.merits[c] + w.costs[c]
        for i in range(len(w.x)):
            # A plan that ends far outside the ranges profits from a failure of the integrator.
            beyond = abs(w.x[i, c] - t.middle[i]) - abs(w.start[i] - t.middle[i])
            if t.tolerances[len(w.hidden) + i] < FAR and beyond > _ASTRAY * t.span[i]:
                merit += BREACH * t.cost_scale * t.nodes[len(t.steps)] * beyond / t.span[i]
            merit += 0.0 * beyond  # NaN if the run was lost
        w.merits[c] = merit if math.isfinite(merit) else FAR
        if w.merits[c] < w.merits[best] - _TIE * abs(w.merits[best]):
            best = c
    return best


@routine
def best_guess(t: Tables, w: Work) -> int:
    """Do the same for trials that no quadratic program gave, with every breach at a high price."""
    w.slack[:] = 0.0
    w.prices[:] = BREACH * t.cost_scale * t.nodes[len(t.steps)]
    return best_trial(t, w)


@inlined
def _allow_for_dips(w: Work, k: int, i: int, steps: int) -> None:
    """Raise a stage's back-offs by twice what a barrier's bend lets it dip between two steps."""
    b, middle = len(w.lowest), 4 * len(w.after) + i
    bend = min(
        max(w.room[k - 1, middle + b] - 2 * w.room[k, middle] + w.room[k, middle + b], 0.0),
        _MENDABLE * 8,
    )
    w.backoffs[k, i] += bend / steps**2
    w.backoffs[k, b + i] += bend / steps**2


@inlined
def _slew_room(reach: float, change: float, span: float, place: float) -> float:
    """The range comes first, if a control was applied so far beyond it that the two conflict."""
    return (reach + change) / span if reach + change > -1e-9 * span or place < 0.5 - 1e-9 else FAR


@routine
def _place(t: Tables, w: Work, count: int) -> None:
    n = len(w.x)
    fill_lanes(t, w, w.samples + t.least_delay, count)
    for i in range(n):
        for c in range(count):
            w.x[i, c] = w.start[i]
    for j in range(len(w.after)):
        hold(w, j, w.start[n + j], count)


@routine
def _steer(t: Tables, w: Work, k: int, count: int) -> None:
    """Set each lane's controls by its trial and feedback, and write what came of it over that."""
    n, m, trial, gaps = len(w.x), len(w.after), w.trials[k], w.deviations
    carried, length = len(t.span) - m, w.grid[k + 1] - w.grid[k]
    for i in range(carried):
        now = w.x[i] if i < n else w.before[i - n]
        for c in range(count):
            gaps[i, c] = wrapped(now[c] - trial[i, c], t.period[i])
            trial[i, c] = now[c]
    for j in range(m):
        v, free, reach = carried + j, is_free(t, w, k, j), t.slew[j] * length
        low, high = t.middle[v] - t.span[v] / 2, t.middle[v] + t.span[v] / 2
        for c in range(count):
            control = trial[v, c]
            if free:
                change, saturated = 0.0, min(control - low, high - control) < NUDGE * t.span[v]
                for i in range(0 if saturated else v):
                    change += w.gains[k, j, i] * gaps[i, c]
                control += w.feedback[k, c] * change
                control = min(max(control, w.before[j, c] - reach), w.before[j, c] + reach)
                control = min(max(control, low), high)
            gaps[v, c] = control - trial[v, c]
            trial[v, c] = w.after[j, c] = control


@routine
def _record_end(t: Tables, w: Work, count: int) -> None:
    n, m = len(w.x), len(w.after)
    for i in range(len(t.span)):
        for c in range(count):
            w.trials[w.count, i, c] = w.x[i, c] if i < n else w.after[(i - n) % m, c]


@routine
def _nudge_lanes(t: Tables, w: Work, k: int) -> None:
    """Nudge one number of the first trial's point in each lane. Keep the steps' reciprocals."""
    n, m, size = len(w.x), len(w.after), len(t.span)
    for i in range(size):
        value = w.trials[k, i, 0]
        lanes = w.x[i] if i < n else w.before[i - n] if i < size - m else w.after[i - size + m]
        for c in range(1 + size):
            lanes[c] = value
        step = nudge(value, t.middle[i], t.span[i] * t.secants[i])
        lanes[1 + i] += step
        w.nudges[i] = 1 / step


@routine
def _terminal_values(t: Tables, w: Work, count: int) -> None:
    """Write the final cost, or else the regulator's cost-to-go, blended with the kernel's."""
    n, carried, gaps = len(w.x), len(t.terminal), w.sensitivity
    weight = np.exp(-t.discount * w.grid[w.count])
    call(t.evaluate, w.lanes, 0, w.results, 0, count)
    for c in range(count):
        value, square = 0.0, 0.0
        for i in range(carried * t.rests):
            now = w.x[i, c] if i < n else w.before[i - n, c]
            gaps[i] = wrapped(now - w.target[i], t.period[i])
            pull = 0.5 * t.terminal[i, i] * gaps[i]
            for j in range(i):
                pull += t.terminal[i, j] * gaps[j]
            square += pull * gaps[i]
            value += w.costate[i] * gaps[i] if i < n else 0.0
        nearness = np.exp(-((square / t.basin) ** 2)) if t.rests else 0.0
        value += square
        if len(t.values) and nearness < 1 - 1e-9 and not w.ending:
            far = _kernel_value(t, w, c)
            if t.rests:  # The fit may dip too low beside the target, and plans would end there.
                far = max(far, min(square, t.basin))
            value = nearness * value + (1 - nearness) * far
        w.ends[c] = weight * w.going[c] * (w.final_cost[c] if w.ending else value)
        if c == 0:
            w.nearness = nearness


@routine
def _kernel_value(t: Tables, w: Work, lane: int) -> float:
    """Average the centres' values with the weights (1 + r²/8)⁻⁸, a Gaussian with heavy tails."""
    total, mass = 0.0, 0.0
    for centre in range(len(t.values)):
        square = 0.0
        for i in range(len(t.centres)):
            square += (w.features[i, lane] - t.centres[i, centre]) ** 2
        weight = (8 / (8 + square)) ** 8
        total += weight * t.values[centre]
        mass += weight
    return total / mass
