"""Dead-time compensation, and the back-offs that make the plan's limits hold for the real plant.

The lanes run the commands that are on their way and then the plan, from now:

- the first from the estimate, which gives the state that the next command will meet;
- one for each column of the covariance's factor, whose differences give a deviation σ(t);
- two for each signal that can break a limit, which jumps to either end of its range;
- two for each control, which turns to either end as fast as it may, a sample after the next command.

A barrier's back-off is the running maximum of  κ σ(t) + jumps(t) - recovery(t),  which is how far
the plant can fall below the plan before the controls have made up for it.
"""

import numpy as np

from kernelrl.compute.records import routine
from kernelrl.models.symbolic.native import call
from kernelrl.solvers.predictive.records import Tables, Work
from kernelrl.solvers.predictive.rollouts import ALERT
from kernelrl.solvers.predictive.stages import (
    FAR,
    begin_stage,
    fill_lanes,
    hold,
    integrate,
    stage_steps,
)

__all__ = ["SIGMAS", "compensate_delay", "tighten"]

#: κ, the standard deviations that plans keep clear.
SIGMAS = 5.0
_NEGLIGIBLE = 1e-5  # of a range: a deviation that gets no lane
_RELIED_ON = 0.7  # of a recovery, since other limits may claim the same controls
_RESERVE = 4e-3  # of a barrier's size at the end of the look-ahead, so that later plans have room
_NOISY_SAMPLES = 2  # of process noise that no command answers, beyond the delay


@routine
def compensate_delay(t: Tables, w: Work) -> int:
    """Write `start` and `early_margins`. Leave the lanes for `tighten`; return their number."""
    n, m, b = len(w.x), len(w.after), len(w.lowest)
    fill_lanes(t, w, w.samples + t.least_delay, w.lanes.shape[1] if b else 1)
    count = 1 + _disturb_lanes(t, w) + 2 * (len(t.jumping) + m) if b else 1
    if b:
        begin_stage(w, -t.least_delay, 1, 1, count)
        call(t.evaluate, w.lanes, 0, w.results, 0, count)
    for i in range(b):
        for c in range(count):
            w.lowest[i, c] = w.barriers[i, c]
        # The plant starts within its limits, however little is known of it.
        room, doubt = max(w.lowest[i, 0], 0.0), _deviation(t, w, i, count)
        w.trust[i] = max(w.trust[i], room / doubt if room < doubt else 1.0)
        w.early_margins[i] = w.lowest[i, 0] - ALERT * min(w.trust[i] * doubt, room)
        w.spreads[i] = 0.0
    for sample in range(t.least_delay):
        for j in range(m):
            hold(w, j, w.sent[t.delays[j] - 1 - sample, j], count)
        begin_stage(w, sample - t.least_delay, 1, t.sample_steps, count)
        integrate(t, w, t.sample_steps, count)
        for i in range(b):
            w.early_margins[i] = min(w.early_margins[i], w.lowest[i, 0])
    for i in range(n):
        w.start[i] = w.x[i, 0]
    for j in range(m):
        w.start[n + j] = w.sent[t.delays[j] - t.least_delay, j]
    return count


@routine
def tighten(t: Tables, w: Work, count: int) -> None:
    """Write the `backoffs` along the plan."""
    n, m, b, carried = len(w.x), len(w.after), len(w.lowest), len(t.terminal)
    growing, turning = b > 0, count - 2 * m
    for j in range(m):
        hold(w, j, w.start[n + j], count)
    for k in range(w.count):
        steps, length = stage_steps(t, w, k), w.grid[k + 1] - w.grid[k]
        for j in range(m if growing else 0):
            for c in range(count):
                w.before[j, c], w.after[j, c] = w.after[j, c], w.plan[k, carried + j]
            if w.grid[k] >= t.delays[j] - t.least_delay + max(t.dwell[j], 1):
                middle, half_span = t.middle[carried + j], t.span[carried + j] / 2
                c, reach = turning + 2 * j, t.slew[j] * length
                w.after[j, c] = max(w.before[j, c] - reach, middle - half_span)
                w.after[j, c + 1] = min(w.before[j, c + 1] + reach, middle + half_span)
        if growing:
            begin_stage(w, w.grid[k], length, steps, count)
        reserve, grew = _RESERVE * w.grid[k] / t.nodes[len(t.steps)], k == 0
        for half in range(2):
            if growing:
                integrate(t, w, (steps + half) // 2, count)
            for i in range(b):
                if growing and w.lowest[i, 0] < FAR:
                    exposure = _exposure(t, w, i, count)
                    if w.spreads[i] < exposure < FAR:
                        w.spreads[i], grew = exposure, grew or half == 1
                w.backoffs[k, half * b + i] = w.spreads[i] + t.clearances[i] + reserve
        growing = growing and grew and 2 * w.grid[k + 1] <= t.nodes[len(t.steps)]


@routine
def _disturb_lanes(t: Tables, w: Work) -> int:
    """Move lanes by the columns of a Cholesky factor, and make signals jump; count the former."""
    e, L, used = len(w.estimate), w.product, 0
    for j in range(e):
        for i in range(j, e):
            total = w.covariance[i, j] + (t.least_delay + _NOISY_SAMPLES) * t.noise[i, j]
            for c in range(used):
                total -= L[i, c] * L[j, c]
            L[i, used] = total
        if L[j, used] > (_NEGLIGIBLE * t.estimate_spans[j]) ** 2:
            root, scale = np.sqrt(L[j, used]), SIGMAS
            for i in range(j, e):
                L[i, used] /= root
                scale = min(scale, 0.5 * t.estimate_spans[i] / (abs(L[i, used]) + 1e-200))
            # Towards the middle of the range, where the model holds.
            scale = scale if w.estimate[j] < t.prior[j] else -scale
            for i in range(j, e):
                w.uncertain[i, 1 + used] += scale * L[i, used]
            used += 1
    for i in range(len(t.jumping)):
        for end in range(2):
            signal = t.jumping[i]
            w.lane_signals[signal, 1 + used + 2 * i + end] = t.signal_ranges[signal, end]
    return used


@routine
def _deviation(t: Tables, w: Work, i: int, count: int) -> float:
    """Return κ σ for a barrier."""
    square = 0.0
    for c in range(1, count - 2 * (len(t.jumping) + len(w.after))):
        square += (w.lowest[i, c] - w.lowest[i, 0]) ** 2
    return np.sqrt(square)


@routine
def _exposure(t: Tables, w: Work, i: int, count: int) -> float:
    lowest, turning = w.lowest[i], count - 2 * len(w.after)
    exposure = w.trust[i] * _deviation(t, w, i, count)
    for c in range(turning - 2 * len(t.jumping), turning, 2):
        exposure += max(lowest[0] - min(lowest[c], lowest[c + 1]), 0.0)
    for c in range(turning, count, 2):
        exposure -= _RELIED_ON * max(max(lowest[c], lowest[c + 1]) - lowest[0], 0.0)
    return exposure
