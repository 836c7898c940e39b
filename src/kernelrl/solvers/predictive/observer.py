"""The extended Kalman filter over the states, the unknowns and the undeclared loads.

    ξ ← f(ξ, u),   P ← F P Fᵀ + Q + boost · diag(drift),   and then one scalar update a sensor.

Derivatives are finite differences across the lanes. `boost` rises while the innovations are biased
and falls back to 1 afterwards, so the filter is quiet at rest and quick after a step in a load.
"""

import math

import numpy as np

from kernelrl.compute.routines import routine
from kernelrl.models.symbolic.native import call
from kernelrl.solvers.predictive.records import Tables, Work
from kernelrl.solvers.predictive.stages import fill_lanes, hold, integrate, nudge, wrapped

__all__ = ["FIRST_PASSES", "has_left", "observe"]

#: Linearisations of the sensors about the first reading.
FIRST_PASSES = 8
_SMOOTHING = 0.2  # the newest innovation's weight in `bias`
_ALARM = 14.0  # the squared bias, in its variances, above which the boost rises
_RISE, _FALL = 30.0, 0.8  # of the boost in one sample, at most
_VAGUE = 0.05  # of a range: an estimate less certain than this is kept within it
_UNTOLD = 0.3  # of its range: the deviation of a control that acted before the start
_SLIPPING = 10  # samples in motion, after which a load is no longer mistaken for dry friction
_SURE = 4.0  # standard deviations


@routine
def observe(t: Tables, w: Work) -> None:
    """Take in `reading` and `applied`, and bring the estimate up to this sample."""
    sensors, first = len(w.bias), w.samples == 0
    for i in range(len(w.reading)):
        w.ages[i] = w.ages[i] + 1 if math.isnan(w.reading[i]) else 0.0
    for j in range(len(w.applied)):
        if not math.isnan(w.applied[j]):
            for i in range(len(w.sent) if first else 1):
                w.sent[i, j] = w.applied[j]
    if not first:
        _predict(t, w)
    for i in range(len(w.signals)):
        w.signals[i] = w.reading[sensors + i] if w.ages[sensors + i] == 0 else w.signals[i]
    if first or not _correct(t, w, 1):  # the model may be undefined where the plant has gone
        w.strayed = 0.0 if first else 1.0 * t.bridge
        for i in range(len(w.estimate)):
            w.estimate[i] = t.prior[i]
            for j in range(len(w.estimate)):
                w.covariance[i, j] = t.prior_covariance[i, j]
        _correct(t, w, FIRST_PASSES)
        w.bias[:] = 0.0
        w.boost = 1.0
    w.slipped = 0.0 if w.stuck[0] else w.slipped + 1
    if w.slipped == 1 and not first:  # whatever was learnt of a load at rest may have been friction
        w.boost = t.most_boost
    _confine(t, w)
    _count_strays(t, w)
    if first:
        _assume_rest(t, w)


@routine
def has_left(t: Tables, w: Work) -> bool:
    """Tell whether a signal is outside its range, or an estimate has been for a while."""
    for i in range(len(w.signals)):
        low, high = t.signal_ranges[i, 0], t.signal_ranges[i, 1]
        if max(low - w.signals[i], w.signals[i] - high) > 1e-6 * (high - low):
            return True
    return 2 * w.strayed > t.bridge


@routine
def _count_strays(t: Tables, w: Work) -> None:
    """Count the samples for which some estimate has been surely outside its range."""
    rubbing, outside = w.slipped < _SLIPPING, False
    for i in range(len(w.estimate)):
        low, high = t.estimate_ranges[i, 0], t.estimate_ranges[i, 1]
        beyond = max(low - w.estimate[i], w.estimate[i] - high) - t.tolerances[i]
        beyond -= t.frictions[i] if rubbing else 0.0
        outside = outside or (beyond > 0 and beyond**2 > _SURE**2 * w.covariance[i, i])
    if outside:
        w.strayed = w.strayed + 1
    elif not rubbing:  # at rest, friction may hide what was seen in motion
        w.strayed = 0.0


@routine
def _spread_lanes(t: Tables, w: Work, origin: float, count: int) -> None:
    """Put the estimate in the first lane, and nudge one of its numbers in each of the next."""
    fill_lanes(t, w, origin, count)
    for i in range(len(w.estimate)):
        w.nudges[i] = nudge(w.estimate[i], t.prior[i], t.estimate_spans[i])
        w.uncertain[i, 1 + i] += w.nudges[i]


@routine
def _predict(t: Tables, w: Work) -> None:
    e, m, first_control = len(w.estimate), len(w.applied), len(t.span) - len(w.applied)
    F, P = w.transition, w.covariance  # F is transposed
    untold = m if w.told == 0 and w.samples < len(w.sent) else 0
    _spread_lanes(t, w, w.samples - 1, 1 + e + untold)
    for j in range(m):
        hold(w, j, w.sent[t.delays[j], j], 1 + e + untold)
    for j in range(untold):
        step = nudge(w.after[j, 0], t.middle[first_control + j], t.span[first_control + j])
        w.before[j, 1 + e + j] = w.after[j, 1 + e + j] = w.after[j, 0] + step
        w.nudges[e + j] = step / (_UNTOLD * t.span[first_control + j])
    integrate(t, w, t.sample_steps, 1 + e + untold)
    for i in range(e):
        w.estimate[i] = w.uncertain[i, 0]
        for c in range(e + untold):
            F[c, i] = (w.uncertain[i, 1 + c] - w.uncertain[i, 0]) / w.nudges[c]
    for i in range(e):
        for j in range(e):
            total = 0.0
            for c in range(e):
                total += F[c, i] * P[j, c]
            w.product[i, j] = total
    for i in range(e):
        for j in range(i + 1):
            total = t.noise[i, j] + (w.boost * t.drift[i] if i == j else 0.0)
            for c in range(e):
                total += w.product[i, c] * F[c, j]
            for c in range(untold):
                total += F[e + c, i] * F[e + c, j] if w.samples <= t.delays[c] else 0.0
            P[i, j] = P[j, i] = total


@routine
def _correct(t: Tables, w: Work, passes: int) -> bool:
    """Update by the sensors that are there; return whether the result is finite.

    Each pass after the first starts again from the prior, linearised at the last one's result.
    """
    e, P, H, K = len(w.estimate), w.covariance, w.sensitivity, w.kalman_gain
    alarm, size = 0.0, 0.0
    for attempt in range(passes):
        _spread_lanes(t, w, w.samples, 1 + e)
        call(t.evaluate, w.lanes, 0, w.results, 0, 1 + e)
        for i in range(e):
            w.correction[i] = t.prior[i] - w.estimate[i] if attempt else 0.0
            for j in range(e if attempt else 0):
                P[i, j] = t.prior_covariance[i, j]
        for r in range(len(w.bias)):
            if w.ages[r] > 0:
                continue
            innovation = wrapped(w.reading[r] - w.readings[r, 0], t.sensor_period[r])
            for i in range(e):
                change = wrapped(w.readings[r, 1 + i] - w.readings[r, 0], t.sensor_period[r])
                H[i] = change / w.nudges[i]
                innovation -= H[i] * w.correction[i]
            variance = t.sensor_variance[r]
            for i in range(e):
                total = 0.0
                for j in range(e):
                    total += P[i, j] * H[j]
                K[i] = total
                variance += H[i] * total
            for i in range(e):
                share = K[i] / variance
                w.correction[i] += share * innovation
                for j in range(i + 1):
                    P[i, j] = P[j, i] = P[i, j] - share * K[j]
            w.bias[r] += _SMOOTHING * (innovation / np.sqrt(variance) - w.bias[r])
            alarm = max(alarm, w.bias[r] ** 2 * (2 - _SMOOTHING) / (_SMOOTHING * _ALARM))
            w.bias[r] = min(max(w.bias[r], -1.0), 1.0)  # so that one shock is soon forgotten
        for i in range(e):
            moved = w.estimate[i] + w.correction[i]
            w.estimate[i] = min(max(moved, t.estimate_bounds[i, 0]), t.estimate_bounds[i, 1])
            size += moved + P[i, i]
    w.boost = min(max(w.boost * (min(alarm**2, _RISE) if alarm > 1 else _FALL), 1.0), t.most_boost)
    return math.isfinite(size)


@routine
def _confine(t: Tables, w: Work) -> None:
    """Keep vague estimates in their ranges, variances bounded, and angles within one turn."""
    P, hidden = w.covariance, len(w.hidden)
    for i in range(len(w.estimate)):
        span = t.estimate_spans[i]
        if P[i, i] > span**2:
            shrink = span / np.sqrt(P[i, i])
            for j in range(len(P)):
                P[i, j] *= shrink
                P[j, i] *= shrink
        if i >= hidden and t.period[i - hidden] > 0:
            turns = span * np.floor((w.estimate[i] - t.middle[i - hidden]) / span + 0.5)
            w.estimate[i] -= turns
            for k in range(len(w.plan)):
                w.plan[k, i - hidden] -= turns
        elif i >= hidden and P[i, i] > (_VAGUE * span) ** 2:
            low, high = t.estimate_ranges[i, 0], t.estimate_ranges[i, 1]
            w.estimate[i] = min(max(w.estimate[i], low), high)


@routine
def _assume_rest(t: Tables, w: Work) -> None:
    """Where no control was given, take the one under which the plant moves least."""
    m, first_control = len(w.applied), len(t.span) - len(w.applied)
    w.told = 1.0
    fill_lanes(t, w, 0.0, 2)
    for j in range(m):
        hold(w, j, w.sent[0, j], 2)
    for turn in range(FIRST_PASSES * m):
        j = turn % m
        if not math.isnan(w.applied[j]):
            continue
        w.told = 0.0
        middle, span = t.middle[first_control + j], t.span[first_control + j]
        step = nudge(w.sent[0, j], middle, span)
        w.before[j, 1] = w.after[j, 1] = w.sent[0, j] + step
        call(t.evaluate, w.lanes, 0, w.results, 0, 2)
        pull, stiffness = 0.0, 1e-200
        for i in range(len(w.x)):
            slope = (w.rates[i, 1] - w.rates[i, 0]) / (step * t.span[i])
            pull += slope * w.rates[i, 0] / t.span[i]
            stiffness += slope**2
        control = w.sent[0, j] - (pull / stiffness if math.isfinite(pull / stiffness) else 0.0)
        control = min(max(control, middle - span / 2), middle + span / 2)
        hold(w, j, control, 2)
        for i in range(len(w.sent)):
            w.sent[i, j] = control
