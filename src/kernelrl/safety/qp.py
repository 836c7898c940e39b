"""The exact quadratic program behind the safety filter.

    minimise |z|²   subject to   a_i · z >= b_i - t s_i   for each row i,

for the least relaxation t, not below a given one, that leaves any z. Rows with s_i = 0 are hard.
The method is the dual active-set method of Goldfarb and Idnani (1983). Where that proves the rows
contradictory, the proof also says how far t must rise, so the same loop solves the linear program
in t. Memory is fixed, and the number of steps is bounded.
"""

import numpy as np

from kernelrl.checks import Floats
from kernelrl.compute.jit import compiled, scalar

__all__ = ["nearest_point"]

_ROUNDING = 1e-12
_DEPENDENT = 1e-16  # squared sine of the angle below which a row lies in the others' span
_MOST_STEPS = 500


@compiled
def nearest_point(rows: Floats, count: int, least: float, z: Floats) -> float:
    """Fill z and return t, for the first `count` rows (a, b, s). Each a has length 1 or 0."""
    m = len(z)
    active = np.empty(m, np.int64)
    work = np.empty((2 * m + 3, m))  # an orthonormal basis, its triangle, and three vectors
    across, shares, multipliers = 2 * m, 2 * m + 1, 2 * m + 2
    t, held, new, weight = least, 0, -1, 0.0
    z[:] = 0.0
    for _ in range(_MOST_STEPS):
        if new < 0:
            new, weight = _most_violated(rows, count, t, z), 0.0
            if new < 0:
                break
        length = _split(rows, active, held, new, work)
        miss = _miss(rows, new, t, z)
        step, leaving = miss / length if held < m and length > _DEPENDENT else np.inf, -1
        for k in range(held):
            share = work[shares, k]
            if share > _ROUNDING and work[multipliers, k] < step * share:
                step, leaving = work[multipliers, k] / share, k
        if step == np.inf:
            give = rows[new, m + 1]
            for k in range(held):
                give -= work[shares, k] * rows[active[k], m + 1]
            if give <= 0:
                return np.inf
            t, held, new = t + miss / give, 0, -1
            z[:] = 0.0
            continue
        weight += step
        for j in range(m):
            z[j] += step * work[across, j]
        for k in range(held):
            work[multipliers, k] -= step * work[shares, k]
        if leaving < 0:
            active[held], work[multipliers, held] = new, weight
            held, new = held + 1, -1
        else:
            held -= 1
            active[leaving], work[multipliers, leaving] = active[held], work[multipliers, held]
    return t


@scalar
def _miss(rows: Floats, i: int, t: float, z: Floats) -> float:
    m = len(z)
    miss = rows[i, m] - t * rows[i, m + 1]
    for j in range(m):
        miss -= rows[i, j] * z[j]
    return miss


@scalar
def _most_violated(rows: Floats, count: int, t: float, z: Floats) -> int:
    worst, largest = -1, 0.0
    for i in range(count):
        size = 1 + abs(rows[i, len(z)]) + abs(t * rows[i, len(z) + 1])
        miss = _miss(rows, i, t, z) - _ROUNDING * size
        if miss > largest:
            worst, largest = i, miss
    return worst


@scalar
def _split(rows: Floats, active: Floats, held: int, new: int, work: Floats) -> float:
    """Write row `new` as shares of the active rows plus a part across them; return that's square.

    This is Gram-Schmidt: work[k] is the k-th basis vector, work[m + k] the k-th active row in that
    basis, work[2m] the part across and work[2m + 1] the shares.
    """
    m, length = work.shape[1], 0.0
    for k in range(held + 1):
        row, vector, parts = (active[k], k, m + k) if k < held else (new, 2 * m, 2 * m + 1)
        for j in range(m):
            work[vector, j] = rows[row, j]
        for earlier in range(k):
            part = 0.0
            for j in range(m):
                part += work[earlier, j] * work[vector, j]
            for j in range(m):
                work[vector, j] -= part * work[earlier, j]
            work[parts, earlier] = part
        length = 0.0
        for j in range(m):
            length += work[vector, j] ** 2
        if k < held:
            work[parts, k] = np.sqrt(length)
            for j in range(m):
                work[vector, j] /= work[parts, k]
    for k in range(held - 1, -1, -1):
        for later in range(k + 1, held):
            work[2 * m + 1, k] -= work[m + later, k] * work[2 * m + 1, later]
        work[2 * m + 1, k] /= work[m + k, k]
    return length
