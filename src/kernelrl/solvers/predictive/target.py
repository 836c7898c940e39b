"""Follow the optimal equilibrium as the signals and the estimates move.

    minimise ℓ(x, u)   subject to   f(x, u) = 0,   h(x) >= back-off,   u within its range.

Each step is a quadratic program on the augmented Lagrangian. The multiplier λ of f is the slope of
the cost-to-go there. Under a discount rate ρ, the condition on x is ℓ_x + λᵀ f_x = ρ λ instead.
"""

import math

import numpy as np

from kernelrl.compute.routines import routine
from kernelrl.models.symbolic.native import call
from kernelrl.safety.qp import nearest_point
from kernelrl.solvers.predictive.records import Tables, Work
from kernelrl.solvers.predictive.stages import fill_lanes, hold, nudge

__all__ = ["track_target"]

_DAMPING = 1e-3  # of the cost's scale, for a step across a whole range
_LONGEST_STEP, _SETTLED, _LEEWAY = 0.3, 1e-2, 0.25  # shares of a range


@routine
def track_target(t: Tables, w: Work, most: int) -> None:
    """Take Newton steps until one is short."""
    n, size, skipped = len(w.x), len(w.target), len(t.span) - len(w.target)
    fill_lanes(t, w, w.samples + t.least_delay + w.grid[w.count], 1 + size)
    for _ in range(most):
        _model(t, w)
        _newton_step(t, w)
        longest, total = 0.0, 0.0
        for i in range(size):
            longest = max(longest, abs(w.target_step[i]))
            total += w.target_step[i]
        if not math.isfinite(total):
            w.costate[:] = 0.0
            for i in range(size):
                w.target[i] = t.first_target[i]
            return
        for r in range(n):
            miss = w.rates[r, 0]
            for i in range(size):
                miss += w.rates[r, 1 + i] * w.target_step[i]
            costate = w.costate[r] + t.rest_weights[r] * miss
            w.costate[r] = min(max(costate, -t.costate_bounds[r]), t.costate_bounds[r])
        for i in range(size):
            v = i if i < n else i + skipped
            moved = w.target[i] + t.span[v] * w.target_step[i] / max(longest / _LONGEST_STEP, 1.0)
            reach = t.span[v] * (0.5 + (_LEEWAY if i < n else 0.0))
            moved = t.middle[v] + min(max(moved - t.middle[v], -reach), reach)
            turns = np.floor((moved - t.middle[v]) / t.span[v] + 0.5)
            w.target[i] = moved - t.period[v] * turns
        if longest < _SETTLED:
            return


@routine
def _model(t: Tables, w: Work) -> None:
    """Write the Hessian and the gradient, and turn the nudged lanes' results into derivatives."""
    n, m, size, H = len(w.x), len(w.after), len(w.target), w.hessian
    skipped, last = len(t.span) - size, len(w.hessian) - 1
    for i in range(n):
        w.lane_costates[i, 0] = w.costate[i] * t.exact
        for c in range(1 + size):
            w.x[i, c] = w.target[i]
        w.nudges[i] = nudge(w.target[i], t.middle[i], t.span[i])
        w.x[i, 1 + i] += w.nudges[i]
    for j in range(m):
        hold(w, j, w.target[n + j], 1 + size)
        v = n + skipped + j
        w.nudges[n + j] = nudge(w.target[n + j], t.middle[v], t.span[v])
        w.before[j, 1 + n + j] = w.after[j, 1 + n + j] = w.target[n + j] + w.nudges[n + j]
    call(t.curvature, w.lanes, 0, w.results, 0, 1)
    w.factor[:] = 0.0
    for entry in range(len(t.factor_rows)):
        v = t.factor_columns[entry]
        column = v if v < n + m else v - m
        w.factor[t.factor_rows[entry], column] += w.results[entry, 0] * t.span[v]
    call(t.evaluate, w.lanes, 0, w.results, 0, 1 + size)
    for i in range(size):
        scale = t.span[i if i < n else i + skipped] / w.nudges[i]
        slope = (w.cost[1 + i] - w.cost[0]) * scale
        if i < n:
            slope -= t.discount / t.sample_time * w.costate[i] * t.span[i]
        for r in range(n):
            w.rates[r, 1 + i] = (w.rates[r, 1 + i] - w.rates[r, 0]) * scale
            slope += (w.costate[r] + t.rest_weights[r] * w.rates[r, 0]) * w.rates[r, 1 + i]
        for r in range(len(w.barriers)):
            w.barriers[r, 1 + i] = (w.barriers[r, 1 + i] - w.barriers[r, 0]) * scale
        w.goal_margin[1 + i] = (w.goal_margin[1 + i] - w.goal_margin[0]) * scale
        H[last, i] = slope
        for j in range(i + 1):
            total = _DAMPING * t.cost_scale / t.sample_time if i == j else 0.0
            for r in range(len(w.factor)):
                total += w.factor[r, i] * w.factor[r, j]
            for r in range(n):
                total += t.rest_weights[r] * w.rates[r, 1 + i] * w.rates[r, 1 + j]
            H[i, j] = total


@routine
def _newton_step(t: Tables, w: Work) -> None:
    """With H = L Lᵀ and z = Lᵀ step + L⁻¹ g, find the shortest z that keeps the limits."""
    n, m, size, L = len(w.x), len(w.after), len(w.target), w.hessian
    last, rows, step = len(w.hessian) - 1, w.target_rows, w.target_step
    for i in range(size + 1):
        r = i if i < size else last
        for j in range(min(i + 1, size)):
            total = L[r, j]
            for c in range(j):
                total -= L[r, c] * L[j, c]
            L[r, j] = np.sqrt(max(total, 1e-14 * L[r, j])) if i == j else total / L[j, j]
    for r in range(len(rows)):
        barrier, control = r - 2 * m, n + r // 2
        if barrier < 0:
            v, sign = len(t.span) - size + control, 1.0 - 2 * (r % 2)
            room = 0.5 + sign * (w.target[control] - t.middle[v]) / t.span[v]
        elif barrier < len(w.barriers):
            room = w.barriers[barrier, 0] - w.backoffs[w.count - 1, barrier]
        else:
            room = w.goal_margin[0]
        length, need = 1e-200, -room
        for i in range(size):
            if barrier < 0:
                total = 1.0 - 2 * (r % 2) if i == control else 0.0
            elif barrier < len(w.barriers):
                total = w.barriers[barrier, 1 + i]
            else:
                total = w.goal_margin[1 + i]
            for c in range(i):
                total -= L[i, c] * rows[r, c]
            rows[r, i] = total / L[i, i]
            length += rows[r, i] ** 2
            need += rows[r, i] * L[last, i]
        rows[r, size], rows[r, size + 1] = need, 0.0 if barrier < 0 else 1.0
        scale = 1 / np.sqrt(length) if length > 1e-100 else 0.0
        for i in range(size + 2):
            rows[r, i] *= scale
    nearest_point(rows, len(rows), 0.0, step)
    for i in range(size - 1, -1, -1):
        total = step[i] - L[last, i]
        for c in range(i + 1, size):
            total -= L[c, i] * step[c]
        step[i] = total / L[i, i]
