"""The safety filter at run time: the nearest control after which some backup keeps the limits.

For each state:

1. If the nominal control, within its limits, has a full grade under any backup, it stands.
2. Otherwise, for each backup, linearise the barriers in the control, solve the quadratic program
   for the nearest control that clears them, judge that, and add its linearisation if it fails.
3. If none has a full grade, do the same from each backup's own control, and search the line from
   that control to the nominal one.
4. If the best control shows no violation, but no rollout ends or only a reserve's does, leave it
   to a backup.

Otherwise the answer has the highest grade of all that were judged, and is the nearest among those.
So it is never called safe on the strength of a linearisation, and never does worse than a backup.

Far outside the ranges, a rollout that breaks a limit and never settles may be chaotic, so that
rounding would pick the control. Such a lost state gets the control of the nearest state that is
within a quarter of their width of the ranges.
"""

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.compute.jit import compiled, scalar
from kernelrl.safety.judging import (
    ENDLESS,
    FULL,
    SIZE,
    TINY,
    Tables,
    Work,
    add_cuts,
    add_limits,
    grade,
    judge,
    own_control,
    probe,
    workspace,
)
from kernelrl.safety.qp import nearest_point
from kernelrl.systems.native import WIDTH

__all__ = ["correct", "correct_many", "correct_one", "feasible_widths"]

_CUTS, _SECTIONS = 6, 4
_SAME = 1e-9  # of a control's range

#: The nominal control, the shape of distances from it, and the best control so far, followed by
#: its margin, grade and squared distance.
Search = tuple[Floats, Floats, Floats]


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
    rows, vectors = np.empty((2 * m + _CUTS * count, m + 3)), np.empty((3, m))
    wanted, u, z = vectors[0], vectors[1], vectors[2]
    for i in range(start, stop):
        nominal, shape, best = nominals[i], shapes[i if len(shapes) > 1 else 0], out[i]
        search = nominal, shape, best
        for j in range(d):
            for lane in range(WIDTH):
                work[0][j, lane] = states[i, j]
        _solve(limits, search, rows, add_limits(limits, nominal, shape, rows), z, wanted)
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
            _search(tables, work, search, rows, wanted, z, u)
            best[m], best[m + 1] = margin, -1.0
        else:
            best[m + 1] = -np.inf
            _search(tables, work, search, rows, wanted, z, u)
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
    """Do as `correct` does for these vectors of WIDTH rows, but take step 1 a vector at a time."""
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
            _solve(limits, search, rows, add_limits(limits, search[0], search[1], rows), z, wanted)
            for j in range(d + m):
                work[0][j, lane] = states[i, j] if j < d else wanted[j - d]
            out[i, m + 1] = -np.inf
        for b in range(len(code)):
            if left > 1:
                judge(tables, b, work)
                for lane in range(lanes):
                    i = first + lane
                    search = nominals[i], shapes[i if len(shapes) > 1 else 0], out[i]
                    if waiting[lane] and _consider(barriers, work, lane, search, z) == FULL:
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
    pushes: Floats,
    region: Floats,
    shapes: Floats,
    state: Floats,
    nominal: Floats,
    control: Floats,
) -> tuple[float, int]:
    """Fill `control`; return the margin and 1 if it is safe, 0 if not, or -1 for bad input."""
    m, d = len(control), pushes.shape[1]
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
    tables = code, barriers, limits, pushes, region
    correct(np.int64(0), np.int64(1), tables, states, nominals, shapes, out)
    for j in range(m):
        control[j] = out[0, j]
    return out[0, m], 1 if out[0, m + 1] >= 0 else 0


@compiled
def feasible_widths(start: int, stop: int, tables: Tables, states: Floats, out: Floats) -> None:
    """Fill out[i, b] with the width of backup b's rows.

    They are its barriers, linearised at its own control and with each control at either limit.
    """
    code, barriers, limits, pushes, _ = tables
    m, work = limits.shape[1], workspace(tables)
    rows, shape = np.empty((2 * m + (2 * m + 1) * barriers.shape[1], m + 3)), np.zeros((m, m))
    z, origin, u = np.empty(m), np.empty(m), np.empty(m)
    for j in range(m):
        shape[j, j] = (limits[1, j] - limits[0, j]) / 2
    for i in range(start, stop):
        for j in range(pushes.shape[1]):
            for lane in range(WIDTH):
                work[0][j, lane] = states[i, j]
        for b in range(len(code)):
            own_control(tables, b, work, origin)
            used = add_limits(limits, origin, shape, rows)
            for side in range(-1, 2 * m):
                for j in range(m):
                    u[j] = limits[side % 2, j] if side // 2 == j else origin[j]
                probe(tables, b, u, work)
                used = add_cuts(tables, work, origin, shape, rows, used, side < 0)
            for row in range(used):
                rows[row, m] -= rows[row, m + 1]  # the edge of safety, without the clearance
                rows[row, m + 1] = 1.0
            out[i, b] = -nearest_point(rows, used, -1.0, z)


@compiled
def _search(
    tables: Tables, work: Work, search: Search, rows: Floats, wanted: Floats, z: Floats, u: Floats
) -> None:
    """Take steps 1 to 4 from the state in the inputs. `wanted` is within the limits."""
    code, best, m = tables[0], search[2], len(u)
    for b in range(len(code)):
        probe(tables, b, wanted, work)
        if _consider(tables[1], work, np.int64(0), search, z) == FULL:
            return
    for b in range(len(code) - 1, -1, -1):
        if b < len(code) - 1:
            probe(tables, b, wanted, work)
        _cut(tables, b, work, search, rows, z, u)
    if best[m + 1] < FULL:
        for b in range(len(code)):
            own_control(tables, b, work, u)
            probe(tables, b, u, work)
            _cut(tables, b, work, search, rows, z, u)
            _section(tables, b, work, search, wanted, z, u)
    if best[m + 1] == FULL / 2 or (best[m + 1] == -FULL and code[0, 4] != ENDLESS):
        _fall_back(tables, work, search, z, u)


@compiled
def _is_lost(tables: Tables, work: Work, search: Search, z: Floats, u: Floats) -> bool:
    """Say if the state is outside the region, and every backup breaks a limit and does not end."""
    code, barriers, _, _, region = tables
    outside = False
    for j in range(region.shape[1]):
        outside |= work[0][j, 0] < region[0, j] or work[0][j, 0] > region[1, j]
    if not outside or code[0, 4] == ENDLESS:
        return False
    search[2][len(u) + 1] = -np.inf
    for b in range(len(code)):
        own_control(tables, b, work, u)
        probe(tables, b, u, work)
        mark = _consider(barriers, work, np.int64(0), search, z)
        if mark >= -FULL or work[2][barriers.shape[1], 0] >= 0:
            return False
    return True


@compiled
def _solve(limits: Floats, search: Search, rows: Floats, used: int, z: Floats, u: Floats) -> bool:
    """Set u to the nearest control that meets the rows, or violates them least. Say if it moved."""
    (nominal, shape, _), m = search, len(u)
    if nearest_point(rows, used, 0.0, z) > 1:
        _swap_softness(rows, used, m)
        nearest_point(rows, used, 0.0, z)
        _swap_softness(rows, used, m)
    moved = False
    for j in range(m):
        value = nominal[j]
        for k in range(j, m):
            value += shape[j, k] * z[k]
        value = min(value, limits[1, j]) if value > limits[0, j] else limits[0, j]
        moved |= abs(value - u[j]) > _SAME * (limits[1, j] - limits[0, j])
        u[j] = value
    return moved


@compiled
def _count_present(barriers: Floats, work: Work, lane: int, best: Floats) -> None:
    """Lower the margin to the barriers' present values, and the grade if one is broken already."""
    record, m, count = work[1], len(best) - 3, barriers.shape[1]
    for j in range(count):
        now = record[len(record) - count + j, lane]
        best[m] = min(best[m], now)
        if not FULL * now >= -0.5 * TINY * barriers[SIZE, j]:
            best[m + 1] = -1.0
    if best[m + 1] >= 0:
        best[m] = max(best[m], 0.0)  # it may be less by a rounding error


@scalar
def _swap_softness(rows: Floats, used: int, m: int) -> None:
    for i in range(used):
        rows[i, m + 1], rows[i, m + 2] = rows[i, m + 2], rows[i, m + 1]


@compiled
def _consider(barriers: Floats, work: Work, lane: int, search: Search, z: Floats) -> float:
    """Keep the control just judged in this lane if it is the best so far. Return its grade."""
    (inputs, _, margins), (nominal, shape, best) = work, search
    m, count = len(z), barriers.shape[1]
    d, mark, distance = (len(inputs) - m) // 2, grade(barriers, margins, lane), 0.0
    for j in range(m - 1, -1, -1):
        z[j] = inputs[d + j, lane] - nominal[j]
        for k in range(j + 1, m):
            z[j] -= shape[j, k] * z[k]
        z[j] /= shape[j, j]
        distance += z[j] ** 2
    if mark > best[m + 1] or (mark == best[m + 1] and distance < best[m + 2]):
        for j in range(m):
            best[j] = inputs[d + j, lane]
        margin = margins[count, lane] if margins[count, lane] < 0 else np.inf
        for j in range(count):
            margin = min(margin, margins[j, lane])
        best[m], best[m + 1], best[m + 2] = margin, mark, distance
    return mark


@compiled
def _cut(
    tables: Tables, b: int, work: Work, search: Search, rows: Floats, z: Floats, u: Floats
) -> None:
    """Take step 2, from the control that has just been probed."""
    used, d = 2 * len(u), tables[3].shape[1]
    for j in range(len(u)):
        u[j] = work[0][d + j, 0]
    for cut in range(_CUTS):
        used = add_cuts(tables, work, search[0], search[1], rows, used, cut == 0)
        if not _solve(tables[2], search, rows, used, z, u):
            break
        probe(tables, b, u, work)
        if _consider(tables[1], work, np.int64(0), search, z) == FULL:
            break


@scalar
def _section(
    tables: Tables, b: int, work: Work, search: Search, wanted: Floats, z: Floats, u: Floats
) -> None:
    """Take step 3: judge WIDTH points of the line, and close in on the last with a full grade."""
    own_control(tables, b, work, u)
    near, step, d = 0.0, 1.0, tables[3].shape[1]
    for _ in range(_SECTIONS):
        step /= WIDTH
        for j in range(len(u)):
            for lane in range(WIDTH):
                work[0][d + j, lane] = u[j] + (near + lane * step) * (wanted[j] - u[j])
        judge(tables, b, work)
        last = -1
        for lane in range(WIDTH):
            if _consider(tables[1], work, lane, search, z) == FULL:
                last = lane
        if last < 0:
            break
        near += last * step


@scalar
def _fall_back(tables: Tables, work: Work, search: Search, z: Floats, u: Floats) -> None:
    """Take step 4: the nominal control would go on to where nothing is known."""
    for b in range(len(tables[0])):
        own_control(tables, b, work, u)
        probe(tables, b, u, work)
        if grade(tables[1], work[2], 0) == search[2][len(u) + 1]:
            search[2][len(u) + 2] = np.inf
            _consider(tables[1], work, np.int64(0), search, z)
            break
