"""iLQR's backward pass, without the limits.

It turns the quadratic model of the cost into ½|y|² plus a constant, where each control is

    δu_j = offset_j + gains_j · (δz, δu_1, ..., δu_{j-1}) + root_j · y_j.

A stage's Hessian is Simpson's rule on Sᵀ CᵀC S, where CᵀC is the convexified Hessian of the cost
rate (of the Hamiltonian, if `exact`) half-way through it and S the sensitivity of the motion.
"""

import numpy as np

from kernelrl.compute.routines import routine
from kernelrl.models.symbolic.native import call
from kernelrl.solvers.predictive.records import Tables, Work
from kernelrl.solvers.predictive.stages import fill_lanes, is_free

__all__ = ["backward_pass"]

_FAR_CURVATURE = 0.02  # of the regulator's, which stands in for the kernel value function's


@routine
def backward_pass(t: Tables, w: Work) -> None:
    """Write `gains`, `offsets` and `roots` for the linearised plan."""
    m, size, H, P, PF = len(w.after), len(t.span), w.hessian, w.value, w.projected
    carried = size - m
    _terminal_model(t, w)
    _evaluate_curvatures(t, w)
    for k in range(w.count - 1, -1, -1):
        F, length = w.jacobians[k], w.grid[k + 1] - w.grid[k]
        for c in range(size):
            for i in range(carried):
                total = 0.0
                for r in range(carried):
                    total += P[i, r] * F[r, c]
                PF[c, i] = total
        for c in range(size + 1):
            row = PF[c] if c < size else P[carried]
            for j in range(min(c + 1, size)):
                total = 0.0 if c < size else w.gradients[k, j]
                for r in range(carried):
                    total += row[r] * F[r, j]
                H[c, j] = total
        weight = length * np.exp(-t.discount * w.grid[k]) if t.discount else 1.0 * length
        _add_stage_cost(t, w, k, weight * t.sample_time)
        for j in range(m - 1, -1, -1):
            v = carried + j
            least = w.damping * t.cost_scale * weight / t.span[v] ** 2
            inverse = 1 / (abs(H[v, v]) + least) if is_free(t, w, k, j) else 0.0
            w.roots[k, j], w.offsets[k, j] = np.sqrt(inverse), -inverse * H[size, v]
            for i in range(v):
                w.gains[k, j, i] = gain = -inverse * H[v, i]
                H[size, i] += gain * H[size, v]
                for c in range(i + 1):
                    H[i, c] += gain * H[v, c]
        for i in range(carried):
            P[carried, i] = H[size, i]
            for c in range(i + 1):
                P[i, c] = P[c, i] = H[i, c]


@routine
def _terminal_model(t: Tables, w: Work) -> None:
    """Start the recursion. The first lane still holds the end of the plan."""
    P, carried = w.value, len(t.terminal)
    weight = np.exp(-t.discount * w.grid[w.count]) * w.going[0]
    share = 0.0 if w.ending else max(w.nearness, _FAR_CURVATURE) if len(t.values) else 1.0
    for i in range(carried):
        P[carried, i] = w.gradients[w.count, i]
        for j in range(carried):
            P[i, j] = weight * share * t.terminal[i, j]
    if w.ending and len(t.final_rows):
        call(t.final_curvature, w.lanes, 0, w.results, 0, 1)
        for first in range(len(t.final_rows)):
            for second in range(len(t.final_rows)):
                if t.final_rows[first] == t.final_rows[second]:
                    product = weight * w.results[first, 0] * w.results[second, 0]
                    P[t.final_columns[first], t.final_columns[second]] += product


@routine
def _evaluate_curvatures(t: Tables, w: Work) -> None:
    """Leave each stage's factor in a lane of `results`."""
    n, m, carried = len(w.x), len(w.after), len(t.terminal)
    fill_lanes(t, w, w.samples + t.least_delay, w.count)
    for i in range(carried):
        w.adjoint[w.count % 2, i] = w.gradients[w.count, i]
    for k in range(w.count - 1, -1, -1):
        later, costate = w.adjoint[(k + 1) % 2], w.adjoint[k % 2]
        for i in range(carried * t.exact):
            costate[i] = w.gradients[k, i]
            for r in range(carried):
                costate[i] += w.jacobians[k, r, i] * later[r]
        w.origin[k] += (w.grid[k] + w.grid[k + 1]) / 2
        for i in range(n):
            w.x[i, k] = w.middles[k, i]
            w.lane_costates[i, k] = (costate[i] + later[i]) / 2 if t.exact else 0.0
        for j in range(m):
            w.before[j, k] = w.after[j, k] = w.plan[k, carried + j]
    call(t.curvature, w.lanes, 0, w.results, 0, w.count)


@routine
def _add_stage_cost(t: Tables, w: Work, k: int, duration: float) -> None:
    n, m, size, entries = len(w.x), len(w.after), len(t.span), len(t.factor_rows)
    H, row = w.hessian, w.adjoint[0]
    sample = 1 / (w.grid[k + 1] - w.grid[k])
    early = sample * t.discrete  # a discrete system pays at the start of each sample
    mean, square = (1 - early) / 2, (1 - early) * (2 - early) / 6
    middle, end = 4 * (mean - square), 2 * square - mean
    for point in range(3):
        weight = duration * (middle if point == 1 else end if point else 1 - middle - end)
        slopes = w.jacobians[k] if point == 2 else w.midway[k]
        progress = sample + (1 - sample) * point / 2
        for c in range(size):
            row[c] = 0.0
        for entry in range(entries if weight > 0 else 0):
            v, factor = t.factor_columns[entry], w.results[entry, k]
            if v >= n:
                j = v - n if v < n + m else v - n - m
                share = progress if t.ramps[j] else 1.0
                if v < size - m:  # the previous control
                    share = progress - sample if t.ramps[j] else 1 - sample
                row[n + j] += factor * (1 - share)
                row[size - m + j] += factor * share
            elif point:
                for c in range(size):
                    row[c] += factor * slopes[v, c]
            else:
                row[v] += factor
            if entry + 1 == entries or t.factor_rows[entry + 1] != t.factor_rows[entry]:
                for i in range(size - 1, -1, -1):
                    scaled = weight * row[i]
                    for c in range(i + 1 if scaled != 0 else 0):
                        H[i, c] += scaled * row[c]
                    row[i] = 0.0
