"""The quadratic program of one iteration, with all its limits, by a dual active-set method.

After the backward pass it is the least-distance problem

    minimise ½|y|² + Σ s_i² / (2 ε_i)   subject to   a_i · y + d_i + s_i >= 0,

whose dual is non-negative least squares (Lawson and Hanson, 1974) in A Aᵀ + diag(ε). One pass
forward gives every limit's slack, and one pass back gives the row a_i of a limit that becomes
active, so no other row is ever formed. The last sample's active set is the first guess. ε is at the
level of rounding for the actuators; for barriers it lets a hopeless problem have an answer.
"""

import numpy as np

from kernelrl.compute.routines import routine
from kernelrl.solvers.predictive.records import Tables, Work

__all__ = ["CHANGES", "solve_program"]

#: How often limits may be added, for each that can be active at once.
CHANGES = 2
_TOLERANCE = 1e-7  # of a range, or of a barrier's size
_HARD, _SOFT = 1e-11, 1e-8  # the least ε, as shares of |a|²
_STIFFNESS = 1e6  # the cost of a whole barrier's breach, in those of the whole look-ahead


@routine
def solve_program(t: Tables, w: Work) -> None:
    """Write the best `moves` and their `slack`, and raise `prices` to the barriers' multipliers."""
    m, width, b = len(w.after), w.room.shape[1], len(w.prices)
    w.actives = 0
    w.whitened[:] = 0.0
    _forward_pass(t, w)
    for i in range(int(min(max(w.last_active[0], 0.0), len(w.active)))):
        limit = int(w.last_active[1 + i])
        if 0 <= limit < w.count * width and w.room[limit // width, limit % width] < 1e3:
            _activate(t, w, limit)
    for turn in range(CHANGES * len(w.active)):
        if w.actives or turn:
            _settle(w)
            _forward_pass(t, w)
        worst = _most_violated(w)
        if worst < 0 or w.actives == len(w.active):
            break
        _activate(t, w, worst)
    w.last_active[0] = w.actives
    for i in range(w.actives):
        w.last_active[1 + i] = w.active[i]
        barrier = w.active[i] % width - 4 * m
        if b and barrier >= 0:
            w.prices[barrier % b] = max(w.prices[barrier % b], 2 * w.multipliers[i])


@routine
def _forward_pass(t: Tables, w: Work) -> None:
    n, m, size = len(w.x), len(w.after), len(t.span)
    carried = size - m
    for i in range(carried):
        w.moves[0, i] = 0.0
    for k in range(w.count):
        move, room, slack = w.moves[k], w.room[k], w.slack[k]
        for j in range(m):
            total = w.offsets[k, j] + w.roots[k, j] * w.whitened[k * m + j]
            for i in range(carried + j):
                total += w.gains[k, j, i] * move[i]
            move[carried + j] = total
            place, change = total / t.span[carried + j], (total - move[n + j]) / t.span[carried + j]
            slack[2 * j], slack[2 * j + 1] = room[2 * j] + place, room[2 * j + 1] - place
            slack[2 * (m + j)] = room[2 * (m + j)] + change
            slack[2 * (m + j) + 1] = room[2 * (m + j) + 1] - change
        for i in range(carried):
            total = 0.0
            for c in range(size):
                total += w.jacobians[k, i, c] * move[c]
            w.moves[k + 1, i] = total
        for i in range(w.backoffs.shape[1]):
            total = room[4 * m + i] - w.backoffs[k, i]
            for c in range(size):
                total += w.normals[k, i, c] * move[c]
            slack[4 * m + i] = total


@routine
def _most_violated(w: Work) -> int:
    """Barriers get only so many places, so that the actuators' limits always find one."""
    width, worst, least, hard = w.room.shape[1], -1, -_TOLERANCE, 4 * len(w.after)
    places = len(w.room)
    for i in range(w.actives):
        places -= 1 if w.active[i] % width >= hard else 0
    for k in range(w.count):
        for r in range(width if places > 0 else hard):
            if w.slack[k, r] < least:
                new = True
                for i in range(w.actives):
                    new = new and w.active[i] != k * width + r
                if new:
                    worst, least = k * width + r, w.slack[k, r]
    return worst


@routine
def _activate(t: Tables, w: Work, limit: int) -> None:
    """Add a limit with a multiplier of 0, and extend the Cholesky factor by its row."""
    n, m, size, new = len(w.x), len(w.after), len(t.span), w.actives
    stage, r = limit // w.room.shape[1], limit % w.room.shape[1]
    row, L, slope, later, carried = w.rows[new], w.triangle, w.adjoint[0], w.adjoint[1], size - m
    for c in range(size):
        slope[c] = w.normals[stage, r - 4 * m, c] if r >= 4 * m else 0.0
    if r < 4 * m:
        j = r // 2 % m
        slope[carried + j] = (1.0 - 2 * (r % 2)) / t.span[carried + j]
        if r >= 2 * m:
            slope[n + j] = -slope[carried + j]
    for c in range((stage + 1) * m, len(row)):
        row[c] = 0.0
    square, constant = 0.0, w.slack[stage, r]
    for k in range(stage, -1, -1):
        for j in range(m - 1, -1, -1):
            pull = slope[carried + j]
            row[k * m + j] = entry = w.roots[k, j] * pull
            square += entry**2
            constant -= entry * w.whitened[k * m + j]
            for i in range(carried + j):
                slope[i] += pull * w.gains[k, j, i]
        for i in range(carried):
            later[i] = slope[i]
        for c in range(size if k else 0):
            total = 0.0
            for i in range(carried):
                total += later[i] * w.jacobians[k - 1, i, c]
            slope[c] = total
    softness = _HARD * square + 1e-200
    if r >= 4 * m:
        softness = max(_SOFT * square, 1 / (_STIFFNESS * t.cost_scale * t.nodes[len(t.steps)]))
    for i in range(new):
        total = 0.0
        for c in range((stage + 1) * m):
            total += row[c] * w.rows[i, c]
        for c in range(i):
            total -= L[new, c] * L[i, c]
        L[new, i] = total / L[i, i]
        square -= L[new, i] ** 2
    L[new, new] = np.sqrt(max(square, 0.0) + softness)
    w.active[new], w.constants[new], w.multipliers[new] = limit, constant, 0.0
    w.actives = new + 1


@routine
def _settle(w: Work) -> None:
    """Move the multipliers to their best values, and drop each limit whose own reaches 0."""
    L, wanted = w.triangle, w.wanted
    for _ in range(len(w.active) + 1):
        for i in range(w.actives):
            total = -w.constants[i]
            for c in range(i):
                total -= L[i, c] * wanted[c]
            wanted[i] = total / L[i, i]
        share, leaving = 1.0, -1
        for i in range(w.actives - 1, -1, -1):
            wanted[i] = value = wanted[i] / L[i, i]
            for c in range(i):
                wanted[c] -= L[i, c] * value
            held = w.multipliers[i] + 1e-100
            if value < 0 and held < share * (held - value):
                share, leaving = held / (held - value), i
        for i in range(w.actives):
            w.multipliers[i] = max(w.multipliers[i] + share * (wanted[i] - w.multipliers[i]), 0.0)
        if leaving < 0:
            break
        _drop(w, leaving)
    w.whitened[:] = 0.0
    for i in range(w.actives):
        multiplier = w.multipliers[i]
        for c in range(len(w.whitened)):
            w.whitened[c] += multiplier * w.rows[i, c]


@routine
def _drop(w: Work, leaving: int) -> None:
    """Remove a limit, and make the factor triangular again by Givens rotations."""
    L = w.triangle
    w.actives = w.actives - 1
    for i in range(leaving, w.actives):
        w.active[i], w.constants[i] = w.active[i + 1], w.constants[i + 1]
        w.multipliers[i] = w.multipliers[i + 1]
        for c in range(len(w.whitened)):
            w.rows[i, c] = w.rows[i + 1, c]
        for c in range(i + 2):
            L[i, c] = L[i + 1, c]
    for i in range(leaving, w.actives):
        length = np.sqrt(L[i, i] ** 2 + L[i, i + 1] ** 2)
        cosine, sine = L[i, i] / length, L[i, i + 1] / length
        for r in range(i, w.actives):
            left, right = L[r, i], L[r, i + 1]
            L[r, i], L[r, i + 1] = cosine * left + sine * right, cosine * right - sine * left
