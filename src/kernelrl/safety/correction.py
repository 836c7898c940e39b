"""The safety filter at run time, for one state or many. `search` finds each control.

Far outside the ranges, a rollout that breaks a limit and never settles may be chaotic, so that
rounding would pick the control. Such a lost state gets the control of the nearest state that is
within a quarter of their width of the ranges.
"""

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.compute.jit import compiled
from kernelrl.models.symbolic.native import WIDTH
from kernelrl.safety.backup_barrier import (
    ENDS,
    FULL,
    SIZE,
    TINY,
    Tables,
    Work,
    add_limits,
    judge,
    own_control,
    present,
    probe,
    workspace,
)
from kernelrl.safety.search import CUTS, Search, consider, nearest_control, search_controls

__all__ = ["correct", "correct_many", "correct_one"]


@compiled
def correct(
    start: int,
    stop: int,
    tables: Tables,
    states: Floats,
    nominals: Floats,
    shapes: Floats,
    out: Floats,
) -> None:
    """Fill out[i] with a control, its margin, its grade and its squared distance.

    Distance is |z| for control = nominal + shapes[i] z. The shapes are upper triangular, and a
    single one serves every row. The grade is negative also if a constraint is broken already.
    """
    code, barriers, limits, _, region = tables
    m, count, d = limits.shape[1], barriers.shape[1], states.shape[1]
    work = workspace(tables)
    rows, vectors = np.empty((2 * m + CUTS * count, m + 3)), np.empty((3, m))
    wanted, u, z = vectors[0], vectors[1], vectors[2]
    for i in range(start, stop):
        nominal, shape, best = nominals[i], shapes[i if len(shapes) > 1 else 0], out[i]
        search = nominal, shape, best
        for j in range(d):
            for lane in range(WIDTH):
                work[0][j, lane] = states[i, j]
        nearest_control(limits, search, rows, add_limits(limits, nominal, shape, rows), z, wanted)
        if not len(code):  # there are no constraints
            for j in range(m):
                best[j] = wanted[j]
            best[m], best[m + 1] = np.inf, FULL
        elif _is_lost(tables, work, search, z, u):
            _count_present(barriers, work, np.int64(0), best)
            margin, best[m + 1] = best[m], -np.inf
            for j in range(d):
                for lane in range(WIDTH):
                    work[0][j, lane] = min(max(states[i, j], region[0, j]), region[1, j])
            search_controls(tables, work, search, rows, wanted, z, u)
            best[m], best[m + 1] = margin, -1.0
        else:
            best[m + 1] = -np.inf
            search_controls(tables, work, search, rows, wanted, z, u)
            _count_present(barriers, work, np.int64(0), best)


@compiled
def correct_many(
    start: int,
    stop: int,
    tables: Tables,
    states: Floats,
    nominals: Floats,
    shapes: Floats,
    out: Floats,
) -> None:
    """Do as `correct` does for these vectors of WIDTH rows, but first try the nominals together."""
    code, barriers, limits, _, _ = tables
    m, d, work = limits.shape[1], states.shape[1], workspace(tables)
    rows, z, wanted = np.empty((2 * m, m + 3)), np.empty(m), np.zeros(m)
    waiting = np.empty(WIDTH, np.bool_)
    if not len(code):
        correct(start * WIDTH, min(stop * WIDTH, len(out)), tables, states, nominals, shapes, out)
        return
    for first in range(start * WIDTH, stop * WIDTH, WIDTH):
        lanes = min(WIDTH, len(out) - first)
        waiting[:], left = True, lanes
        for lane in range(WIDTH):
            i = first + min(lane, lanes - 1)
            search = nominals[i], shapes[i if len(shapes) > 1 else 0], out[i]
            nearest_control(
                limits, search, rows, add_limits(limits, search[0], search[1], rows), z, wanted
            )
            for j in range(d + m):
                work[0][j, lane] = states[i, j] if j < d else wanted[j - d]
            out[i, m + 1] = -np.inf
        for b in range(len(code)):
            if left > 1:
                judge(tables, b, work)
                for lane in range(lanes):
                    i = first + lane
                    search = nominals[i], shapes[i if len(shapes) > 1 else 0], out[i]
                    if waiting[lane] and consider(barriers, work, lane, search, z) == FULL:
                        _count_present(barriers, work, lane, out[i])
                        waiting[lane], left = False, left - 1
        for lane in range(lanes):
            if waiting[lane]:
                correct(first + lane, first + lane + 1, tables, states, nominals, shapes, out)


@compiled
def correct_one(
    code: Array,
    barriers: Floats,
    limits: Floats,
    vertices: Floats,
    region: Floats,
    shapes: Floats,
    state: Floats,
    nominal: Floats,
    control: Floats,
) -> tuple[float, int]:
    """Fill `control`; return the margin and 1 if it is safe, 0 if not, or -1 for bad input."""
    m, d = len(control), vertices.shape[1]
    if len(state) != d or len(nominal) != m:
        return 0.0, -1
    states, nominals, out = np.empty((1, d)), np.empty((1, m)), np.empty((1, m + 3))
    zero = 0.0  # unless a number is not finite
    for j in range(d):
        states[0, j], zero = state[j], zero + 0 * state[j]
    for j in range(m):
        nominals[0, j], zero = nominal[j], zero + 0 * nominal[j]
    if zero != 0:
        return 0.0, -1
    tables = code, barriers, limits, vertices, region
    correct(np.int64(0), np.int64(1), tables, states, nominals, shapes, out)
    for j in range(m):
        control[j] = out[0, j]
    return out[0, m], 1 if out[0, m + 1] >= 0 else 0


@compiled
def _is_lost(tables: Tables, work: Work, search: Search, z: Floats, u: Floats) -> bool:
    """Say if the state is outside the region, and every backup breaks a limit and does not end."""
    code, barriers, _, _, region = tables
    outside = False
    for j in range(region.shape[1]):
        outside |= work[0][j, 0] < region[0, j] or work[0][j, 0] > region[1, j]
    if not outside or not code[0, ENDS]:
        return False
    search[2][len(u) + 1] = -np.inf
    for b in range(len(code)):
        own_control(tables, b, work, u)
        probe(tables, b, u, work)
        mark = consider(barriers, work, np.int64(0), search, z)
        if mark >= -FULL or work[2][barriers.shape[1], 0] >= 0:
            return False
    return True


@compiled
def _count_present(barriers: Floats, work: Work, lane: int, best: Floats) -> None:
    """Lower the margin to the barriers' present values, and the grade if one is broken already."""
    m = len(best) - 3
    for j in range(barriers.shape[1]):
        now = present(work, m, j, lane)
        best[m] = min(best[m], now)
        if not FULL * now >= -0.5 * TINY * barriers[SIZE, j]:
            best[m + 1] = -1.0
    if best[m + 1] >= 0:
        best[m] = max(best[m], 0.0)  # it may be less by a rounding error
