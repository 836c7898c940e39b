"""Search for the nearest control after which some backup keeps the limits.

1. If the nominal control, within its limits, has a full grade under any backup, it stands.
2. Otherwise, for each backup, linearise the barriers in the control, solve the quadratic program
   for the nearest control that clears them, judge that, and add its linearisation if it fails.
3. If none has a full grade, do the same from each backup's own control, and search the line from
   that control to the nominal one.
4. If the best is in doubt, take a backup's own control. From a state that was certified a sample
   ago, that is safe whatever the bounds now say.

Otherwise the answer has the highest grade of all that were judged, and is the nearest among those.
So it is never called safe on the strength of a linearisation, and never does worse than a backup.
"""

import numpy as np

from kernelrl.checks import Floats
from kernelrl.compute.jit import compiled, scalar
from kernelrl.models.symbolic.native import WIDTH
from kernelrl.safety.backup_barrier import (
    ENDS,
    FULL,
    HOPELESS,
    TINY,
    Tables,
    Work,
    add_cuts,
    grade,
    judge,
    own_control,
    present,
    probe,
)
from kernelrl.safety.qp import nearest_point

__all__ = ["CUTS", "Search", "consider", "nearest_control", "search_controls"]

CUTS, _SECTIONS = 6, 4
_SLACK = 0.02  # of a barrier's size: a violation that may be no more than slack in the bounds
_SAME = 1e-9  # of a control's range

#: The nominal control, the shape of distances from it, and the best control so far, followed by
#: its margin, grade and squared distance.
Search = tuple[Floats, Floats, Floats]


@compiled
def search_controls(
    tables: Tables, work: Work, search: Search, rows: Floats, wanted: Floats, z: Floats, u: Floats
) -> None:
    """Take steps 1 to 4 from the state in the inputs. `wanted` is within the limits."""
    code, best, m = tables[0], search[2], len(u)
    for b in range(len(code)):
        probe(tables, b, wanted, work)
        if consider(tables[1], work, np.int64(0), search, z) == FULL:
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
    if best[m + 1] <= (0 if code[0, ENDS] else HOPELESS):
        _fall_back(tables, work, search, z, u)


@compiled
def nearest_control(
    limits: Floats, search: Search, rows: Floats, used: int, z: Floats, u: Floats
) -> bool:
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


@scalar
def _swap_softness(rows: Floats, used: int, m: int) -> None:
    for i in range(used):
        rows[i, m + 1], rows[i, m + 2] = rows[i, m + 2], rows[i, m + 1]


@compiled
def consider(barriers: Floats, work: Work, lane: int, search: Search, z: Floats) -> float:
    """Keep the control just judged in this lane if it is the best so far. Return its grade."""
    (inputs, _, margins), (nominal, shape, best) = work, search
    m, count = len(z), barriers.shape[1]
    d, mark, distance = len(inputs) - m, grade(barriers, margins, lane), 0.0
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
    for cut in range(CUTS):
        used = add_cuts(tables, work, search[0], search[1], rows, used, cut == 0)
        if not nearest_control(tables[2], search, rows, used, z, u):
            break
        probe(tables, b, u, work)
        if consider(tables[1], work, np.int64(0), search, z) == FULL:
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
            if consider(tables[1], work, lane, search, z) == FULL:
                last = lane
        if last < 0:
            break
        near += last * step


@scalar
def _fall_back(tables: Tables, work: Work, search: Search, z: Floats, u: Floats) -> None:
    """Take step 4: the best of the backups' own controls, if it ties or falls short by little.

    Where rollouts tie, the nominal control would go on to where nothing is known. Where they fall
    short by little, the control with the tightest bounds need not be the safest.
    """
    best, m, top, chosen = search[2], len(u), -np.inf, 0
    for b in range(len(tables[0])):
        own_control(tables, b, work, u)
        probe(tables, b, u, work)
        mark = grade(tables[1], work[2], 0)
        if mark > top:
            top, chosen = mark, b
    own_control(tables, chosen, work, u)
    probe(tables, chosen, u, work)
    slack = best[m + 1] < 0 and top >= -FULL * _SLACK / TINY and work[2][len(work[2]) - 1, 0] >= 0
    for j in range(tables[1].shape[1]):
        slack = slack and present(work, m, j, 0) >= 0
    if top == best[m + 1] or slack:
        best[m + 1] = -np.inf
        consider(tables[1], work, np.int64(0), search, z)
