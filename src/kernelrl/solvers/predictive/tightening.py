"""Dead-time compensation, and the back-offs that make the plan's limits hold for the real plant.

The lanes run the commands that are on their way and then the plan, from now:

- the first from the estimate, which gives the state that the next command will meet;
- one for each column of the covariance's factor, whose differences give a deviation σ(t);
- two for each signal that can break a limit, which jumps to either end of its range;
- two for each control, which turns to either end as fast as it may after the next command.

The exposure  κ σ(t) + jumps(t) - recovery(t)  is how far below the plan a barrier can fall when
the worst happens and the controls answer at once. The back-off is its running maximum as if at
least half of each control's swing were left, which is what it takes to ride a limit. Where the plan
leaves less, and the exposure comes near the limit, the worst case is noted for `backup.py` to run.
"""

import numpy as np

from kernelrl.compute.routines import routine
from kernelrl.models.symbolic.native import call
from kernelrl.solvers.predictive.records import Tables, Work
from kernelrl.solvers.predictive.stages import (
    FAR,
    begin_stage,
    fill_lanes,
    hold,
    integrate,
    stage_steps,
)

__all__ = ["compensate_delay", "run_delay", "tighten"]

_SIGMAS = 5.0  # κ, the standard deviations that plans keep clear
_BACKED, _ALERT = 0.9, 0.5  # the shares of those that the backup covers, and that margins do
_MOST_BACKOFF = 0.4  # of a barrier's size, for riding it
_NEGLIGIBLE = 1e-5  # of a range: a deviation that gets no lane
_RELIED_ON = 0.7  # of a recovery, in deciding whether to run the backup
_RESERVE = 1e-3  # of a barrier's size at the end of the look-ahead, so that later plans have room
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
        # The plant starts within its limits, however little is known of it, so its errors count in
        # full only once they have shrunk or a response time has passed.
        room, sigma = max(w.lowest[i, 0], 0.0), _deviation(t, w, i, count)
        w.trust[i] = max(w.trust[i], room / (2 * sigma) if room < 2 * sigma else 1.0)
        w.trust[i] = max(w.trust[i], min(w.samples / t.bridge, 1.0))
        w.early_margins[i] = w.lowest[i, 0] - _ALERT * min(w.trust[i] * sigma, room)
    run_delay(t, w, count)
    for i in range(n):
        w.start[i] = w.x[i, 0]
    for j in range(m):
        w.start[n + j] = w.sent[t.delays[j] - t.least_delay, j]
    return count


@routine
def run_delay(t: Tables, w: Work, count: int) -> None:
    """Run the lanes through the least delay, and lower `early_margins` to the first lane's."""
    for sample in range(t.least_delay):
        for j in range(len(w.after)):
            hold(w, j, w.sent[t.delays[j] - 1 - sample, j], count)
        begin_stage(w, sample - t.least_delay, 1, t.sample_steps, count)
        integrate(t, w, t.sample_steps, count)
        for i in range(len(w.lowest)):
            w.early_margins[i] = min(w.early_margins[i], w.lowest[i, 0])


@routine
def tighten(t: Tables, w: Work, count: int) -> None:
    """Write the `backoffs` that plans keep, and the `alerts` from which margins are measured."""
    n, m, b, carried = len(w.x), len(w.after), len(w.lowest), len(t.terminal)
    turning, reach = count - 2 * m, t.nodes[len(t.steps)]
    for j in range(m):
        hold(w, j, w.start[n + j], count)
    for i in range(b):
        w.riding[i], w.last_exposure[i], w.last_worst[i], w.watched[i] = 0.0, 0.0, FAR, 1
        w.threats[i] = 0.0
    for k in range(w.count):
        steps, length, watching = stage_steps(t, w, k), w.grid[k + 1] - w.grid[k], False
        for i in range(b):
            watching = watching or (w.watched[i] > 0 and 2 * w.grid[k] <= reach)
        for j in range(m if watching else 0):
            for c in range(count):
                w.before[j, c], w.after[j, c] = w.after[j, c], w.plan[k, carried + j]
            if w.grid[k] >= t.delays[j] - t.least_delay + max(t.dwell[j] // 2, 1):
                c, swing = turning + 2 * j, t.slew[j] * length
                w.after[j, c] = max(w.before[j, c] - swing, t.control_ranges[j, 0])
                w.after[j, c + 1] = min(w.before[j, c + 1] + swing, t.control_ranges[j, 1])
        if watching:
            begin_stage(w, w.grid[k], length, steps, count)
        for half in range(2):
            if watching:
                integrate(t, w, (steps + half) // 2, count)
            for i in range(b):
                w.alerts[k, half * b + i] = 0.0
                if watching and w.watched[i] > 0 and w.lowest[i, 0] < FAR:
                    _expose(t, w, k, half, i, count)
                reserve = _RESERVE * w.grid[k] / reach
                w.backoffs[k, half * b + i] = w.riding[i] + t.clearances[i] + reserve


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
            root, scale = np.sqrt(L[j, used]), _SIGMAS
            for i in range(j, e):
                L[i, used] /= root
                scale = min(scale, 0.5 * t.estimate_spans[i] / (abs(L[i, used]) + 1e-200))
            # Towards the middle of the range, where the model holds.
            scale = scale if w.estimate[j] < t.prior[j] else -scale
            for i in range(j, e):
                w.sigma_points[used, i] = scale * L[i, used]
                w.uncertain[i, 1 + used] += scale * L[i, used]
            for i in range(j):
                w.sigma_points[used, i] = 0.0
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
def _expose(t: Tables, w: Work, k: int, half: int, i: int, count: int) -> None:
    """Weigh one barrier at one check, and stop watching it once the backup has turned it round."""
    lowest, turning = w.lowest[i], count - 2 * len(w.after)
    sigma, jumps, recovery, swing = w.trust[i] * _deviation(t, w, i, count), 0.0, 0.0, 0.0
    for c in range(turning - 2 * len(t.jumping), turning, 2):
        jumps += max(lowest[0] - min(lowest[c], lowest[c + 1]), 0.0)
    for c in range(turning, count, 2):
        recovery += max(max(lowest[c], lowest[c + 1]) - lowest[0], 0.0)
        swing += abs(lowest[c] - lowest[c + 1]) / 2
    exposure, riding = sigma + jumps - _RELIED_ON * recovery, sigma + jumps - max(recovery, swing)
    if not abs(exposure) < FAR:
        w.watched[i] = 0
        return
    worst, grew = lowest[0] - exposure, min(riding, _MOST_BACKOFF) > w.riding[i]
    w.riding[i] = min(riding, _MOST_BACKOFF) if grew else w.riding[i]
    # Until the sensors can have shown every state, a margin is the estimate's own.
    starting = w.samples + len(w.bias) <= len(w.x) and len(w.bias) < len(w.x)
    eased = sigma if starting else (1 - _ALERT) * sigma
    w.alerts[k, half * len(w.lowest) + i] = max(min(riding, w.riding[i]) - eased, 0.0)
    threat = w.riding[i] + t.suspicion * exposure - lowest[0]
    if exposure > w.riding[i] + t.clearances[i] and threat > w.threats[i]:
        w.threats[i], w.leeway[i] = threat, FAR if starting else (_BACKED - _ALERT) * sigma
        _note_worst_case(t, w, i, count)
    if half:
        turned = exposure < 0 or (exposure <= w.last_exposure[i] and worst >= w.last_worst[i])
        w.watched[i] = 0 if turned and not grew else 1
        w.last_exposure[i], w.last_worst[i] = exposure, worst


@routine
def _note_worst_case(t: Tables, w: Work, i: int, count: int) -> None:
    """Note the estimate and signals that lower a barrier most, and the controls that raise it."""
    lowest, turning = w.lowest[i], count - 2 * len(w.after)
    jumping, deviation = turning - 2 * len(t.jumping), _deviation(t, w, i, count) + 1e-200
    for r in range(len(w.estimate)):
        error = 0.0
        for c in range(1, jumping):
            error += (lowest[0] - lowest[c]) * w.sigma_points[c - 1, r]
        w.worst_estimates[i, r] = w.estimate[r] + _BACKED * w.trust[i] * error / deviation
    for s in range(len(t.jumping)):
        end = 0 if lowest[jumping + 2 * s] < lowest[jumping + 2 * s + 1] else 1
        w.worst_signals[i, s] = t.signal_ranges[t.jumping[s], end]
    for j in range(len(w.after)):
        gain = lowest[turning + 2 * j + 1] - lowest[turning + 2 * j]
        w.escapes[i, j] = 1.0 if gain > 0 else -1.0 if gain < 0 else 0.0
