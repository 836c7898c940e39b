"""Search for the nearest action after which a backup keeps clear. This is also translated to C.

1. If the nominal action is clear under any backup, it stands.
2. From a list, the first that is clear is taken, in the order of nearness, or else the best.
3. From ranges, the clearances are linearised in the action, and a quadratic program proposes the
   nearest action that meets them. That is judged, and linearised in turn if it fails.
4. Failing that, the best of the backups' own actions is taken. If that is clear, it is moved
   towards the nominal one for as far as it stays so. If not, the inputs that make no difference to
   the shortfall get their nominal values; or, if it is infeasible, any extreme that lessens it.

So no action is called safe on the strength of a linearisation.
"""

import numpy as np

from kernelrl.checks import Floats
from kernelrl.compute.jit import compiled
from kernelrl.models.posterior.draws import DRAWS
from kernelrl.models.symbolic.native import call
from kernelrl.safety.learnt.rollouts import (
    CLEARANCE,
    HOPELESS,
    MARGIN,
    SIZE,
    Tables,
    Work,
    begin,
    judge,
    steer,
    workspace,
)
from kernelrl.safety.qp import nearest_point

__all__ = ["FIGURES", "correct"]

#: After the action, a result holds its margin, 1 if its status is ok or else -1, its grade, and
#: the backup that vouches for it.
FIGURES = 4
_CUTS, _HALVINGS = 3, 5
_NUDGE = 1e-2  # of an action's range
_OVERSHOOT = 0.02  # of a shortfall: the quadratic program aims this far beyond 0
_TOLERANCE = 1.03  # times the shortfall of a backup's own action


@compiled
def correct(
    start: int, stop: int, tables: Tables, states: Floats, nominals: Floats, out: Floats
) -> None:
    """Fill each row of `out` with an action and its `FIGURES`."""
    _, actions, address, _, _, _, _ = tables
    _, choices, _ = actions
    work, m = workspace(tables), nominals.shape[1]
    inputs, values, _, _, _, _ = work
    for i in range(start, stop):
        best = out[i]
        best[m + 2] = -np.inf
        if len(choices):
            _search_list(tables, states[i], nominals[i], work, best)
        else:
            _search_ranges(tables, states[i], nominals[i], work, best)
        for j in range(states.shape[1]):
            for lane in range(DRAWS):
                inputs[j, lane] = states[i, j]
        call(address[0], inputs, 0, values, 0, DRAWS)
        for j in range(len(values)):
            best[m] = min(best[m], values[j, 0] if values[j, 0] > HOPELESS else HOPELESS)
        best[m + 1] = 1.0 if best[m] >= 0 else -1.0


@compiled
def _keep(action: Floats, grade: float, backup: int, levels: Floats, best: Floats) -> None:
    """Make the action that was just judged the result."""
    m = len(action)
    for j in range(m):
        best[j] = action[j]
    best[m], best[m + 2], best[m + 3] = np.inf, grade, backup
    for j in range(levels.shape[1]):
        best[m] = min(best[m], levels[MARGIN, j])


@compiled
def _consider(
    tables: Tables, state: Floats, action: Floats, code: Floats, work: Work, best: Floats
) -> bool:
    """Keep an action if some backup gives it the best grade so far. Say if it is clear."""
    _, _, _, _, gains, _, _ = tables
    _, _, _, _, _, levels = work
    for backup in range(len(gains)):
        grade = judge(tables, backup, state, code, best[len(action) + 2], work)
        if grade > best[len(action) + 2]:
            _keep(action, grade, backup, levels, best)
        if grade >= 0:
            return True
    return False


@compiled
def _search_list(tables: Tables, state: Floats, nominal: Floats, work: Work, best: Floats) -> None:
    _, actions, _, _, _, _, order = tables
    _, choices, codes = actions
    wanted, least = 0, np.inf
    for a in range(len(choices)):
        distance = 0.0
        for j in range(len(nominal)):
            distance += abs(choices[a, j] - nominal[j])
        if distance < least:
            wanted, least = a, distance
    for rank in range(len(choices)):
        a = order[wanted, rank]
        if _consider(tables, state, choices[a], codes[a], work, best):
            break


@compiled
def _search_ranges(
    tables: Tables, state: Floats, nominal: Floats, work: Work, best: Floats
) -> None:
    _, actions, _, _, gains, _, _ = tables
    limits, _, _ = actions
    inputs, _, outputs, _, _, levels = work
    m, d = len(nominal), len(state)
    wanted, failed, u = np.empty(m), np.empty(m), np.empty(m)
    for j in range(m):
        wanted[j] = _allowed(limits, j, nominal[j])
    if _consider(tables, state, wanted, wanted, work, best):
        return
    if _cut(tables, state, wanted, work, failed, best):
        return
    best[m + 2], tried = -np.inf, best[m + 3]
    for backup in range(len(gains)):
        begin(state, wanted, inputs)
        steer(actions, gains[backup], inputs, outputs)
        for j in range(m):
            u[j] = inputs[d + j, 0]
        grade = judge(tables, backup, state, u, best[m + 2], work)
        if grade > best[m + 2]:
            _keep(u, grade, backup, levels, best)
        if grade >= 0:
            break
    if best[m + 2] < 0:
        _make_the_best_of(tables, state, wanted, work, u, best)
        return
    if best[m + 3] != tried and _cut(tables, state, wanted, work, failed, best):
        return
    for _ in range(_HALVINGS):
        for j in range(m):
            u[j] = _allowed(limits, j, (best[j] + failed[j]) / 2)
        if not _reaches(tables, state, u, 0.0, work, best):
            for j in range(m):
                failed[j] = u[j]


@compiled
def _make_the_best_of(
    tables: Tables, state: Floats, wanted: Floats, work: Work, u: Floats, best: Floats
) -> None:
    """Change one input at a time of a backup's own action, which is not clear."""
    _, actions, _, _, _, _, _ = tables
    limits, _, _ = actions
    m, floor = len(u), _TOLERANCE * best[len(u) + 2]
    for free in range(m):
        for j in range(m):
            u[j] = best[j]
        if best[m] < 0:
            for end in range(2):
                u[free] = limits[end, free]
                _reaches(tables, state, u, best[m + 2] / _TOLERANCE, work, best)
        elif m > 1:
            u[free] = wanted[free]
            _reaches(tables, state, u, floor, work, best)


@compiled
def _allowed(limits: Floats, j: int, value: float) -> float:
    if limits[2, j] > 0:
        value = limits[0, j] + limits[2, j] * np.floor((value - limits[0, j]) / limits[2, j] + 0.5)
    return min(value, limits[1, j]) if value > limits[0, j] else limits[0, j]


@compiled
def _backup_of(tables: Tables, best: Floats) -> int:
    _, _, _, _, gains, _, _ = tables
    backup = 0
    while backup < len(gains) - 1 and backup < best[len(best) - 1]:
        backup += 1
    return backup


@compiled
def _reaches(
    tables: Tables, state: Floats, action: Floats, floor: float, work: Work, best: Floats
) -> bool:
    """Keep an action if its grade under the result's backup is at least `floor`, and say so."""
    _, _, _, _, _, levels = work
    backup = _backup_of(tables, best)
    grade = judge(tables, backup, state, action, floor, work)
    if grade >= floor:
        _keep(action, grade, backup, levels, best)
    return grade >= floor


@compiled
def _cut(
    tables: Tables, state: Floats, wanted: Floats, work: Work, u: Floats, best: Floats
) -> bool:
    """Take step 3 under the result's backup, and say if it worked. If not, u is what failed last.

    The unknowns z of the quadratic program are the changes from `wanted`, in units of the ranges.
    """
    _, actions, _, barriers, _, _, _ = tables
    limits, _, _ = actions
    _, _, _, _, _, levels = work
    m, count, backup = len(u), barriers.shape[1], _backup_of(tables, best)
    rows, z, before = np.zeros((2 * m + _CUTS * count, m + 2)), np.zeros(m), np.empty(count)
    for j in range(m):
        u[j], span = wanted[j], limits[1, j] - limits[0, j]
        rows[2 * j, j], rows[2 * j + 1, j] = 1.0, -1.0
        if span > 0:
            rows[2 * j, m] = (limits[0, j] - u[j]) / span
            rows[2 * j + 1, m] = (u[j] - limits[1, j]) / span
    for cut in range(_CUTS + 1):
        if judge(tables, backup, state, u, -np.inf, work) >= 0:
            _keep(u, 0.0, backup, levels, best)
            return True
        if cut == _CUTS:
            break
        first = 2 * m + cut * count
        for k in range(count):
            before[k] = levels[CLEARANCE, k]
        for j in range(m):
            held, span = u[j], limits[1, j] - limits[0, j]
            nudge = _NUDGE if held < limits[0, j] + span / 2 else -_NUDGE
            u[j] = held + nudge * span
            judge(tables, backup, state, u, -np.inf, work)
            u[j] = held
            for k in range(count):
                rows[first + k, j] = (levels[CLEARANCE, k] - before[k]) / nudge
        for k in range(count):
            shortfall = 1e-6 * barriers[SIZE, k] - before[k]
            _finish_row(rows[first + k], shortfall + _OVERSHOOT * abs(shortfall), z)
        if nearest_point(rows, first + count, 0.0, z) > 0:
            break
        for j in range(m):
            u[j] = _allowed(limits, j, wanted[j] + z[j] * (limits[1, j] - limits[0, j]))
    return False


@compiled
def _finish_row(row: Floats, rise: float, z: Floats) -> None:
    """Turn a gradient at z into the hard row, of length 1, that asks for this rise."""
    m, length = len(z), 0.0
    row[m] = rise
    for j in range(m):
        row[m] += row[j] * z[j]
        length += row[j] ** 2
    if length > 0:
        for j in range(m + 1):
            row[j] /= np.sqrt(length)
