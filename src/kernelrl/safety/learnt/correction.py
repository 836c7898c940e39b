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

from typing import NamedTuple

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.compute.jit import compiled
from kernelrl.models.posterior.draws import DRAWS
from kernelrl.models.symbolic.native import call
from kernelrl.safety.learnt.rollouts import (
    HOPELESS,
    SIZE,
    Tables,
    Work,
    begin,
    judge,
    own_action,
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


class Best(NamedTuple):
    """The best action so far (m,), and its figures (1,)."""

    action: Floats
    margin: Floats
    grade: Floats
    backup: Array


@compiled
def correct(
    start: int, stop: int, tables: Tables, states: Floats, nominals: Floats, out: Floats
) -> None:
    """Fill each row of `out` with an action and its `FIGURES`."""
    work, m = workspace(tables), nominals.shape[1]
    best = Best(np.zeros(m), np.zeros(1), np.zeros(1), np.zeros(1, np.int64))
    for i in range(start, stop):
        for j in range(states.shape[1]):
            work.state[j] = states[i, j]
        best.grade[0] = -np.inf
        if len(tables.actions.choices):
            _search_list(tables, nominals[i], work, best)
        else:
            _search_ranges(tables, nominals[i], work, best)
        begin(work)
        call(tables.address[0], work.inputs, 0, work.values, 0, DRAWS)
        margin = best.margin[0]
        for j in range(len(work.values)):
            margin = min(margin, work.values[j, 0] if work.values[j, 0] > HOPELESS else HOPELESS)
        for j in range(m):
            out[i, j] = best.action[j]
        out[i, m], out[i, m + 1] = margin, 1.0 if margin >= 0 else -1.0
        out[i, m + 2], out[i, m + 3] = best.grade[0], best.backup[0]


@compiled
def _try(
    tables: Tables, backup: int, action: Floats, code: Floats, floor: float, work: Work, best: Best
) -> bool:
    """Make an action the best if its grade is above `floor`, or clear. Say if it is clear."""
    grade = judge(tables, backup, code, floor, work)
    if grade > floor or grade >= 0:
        for j in range(len(action)):
            best.action[j] = action[j]
        best.margin[0], best.grade[0], best.backup[0] = np.inf, grade, backup
        for j in range(len(work.margins)):
            best.margin[0] = min(best.margin[0], work.margins[j])
    return grade >= 0


@compiled
def _search_list(tables: Tables, nominal: Floats, work: Work, best: Best) -> None:
    choices, codes = tables.actions.choices, tables.actions.codes
    wanted, least = 0, np.inf
    for a in range(len(choices)):
        distance = 0.0
        for j in range(len(nominal)):
            distance += abs(choices[a, j] - nominal[j])
        if distance < least:
            wanted, least = a, distance
    for rank in range(len(choices)):
        a = tables.order[wanted, rank]
        for backup in range(len(tables.gains)):
            if _try(tables, backup, choices[a], codes[a], best.grade[0], work, best):
                return


@compiled
def _search_ranges(tables: Tables, nominal: Floats, work: Work, best: Best) -> None:
    limits, m = tables.actions.limits, len(nominal)
    wanted, failed, u = np.empty(m), np.empty(m), np.empty(m)
    for j in range(m):
        wanted[j] = _allowed(limits, j, nominal[j])
    for backup in range(len(tables.gains)):
        if _try(tables, backup, wanted, wanted, best.grade[0], work, best):
            return
    if _cut(tables, wanted, failed, work, best):
        return
    best.grade[0], tried = -np.inf, best.backup[0]
    for backup in range(len(tables.gains)):
        own_action(tables, backup, work, u)
        if _try(tables, backup, u, u, best.grade[0], work, best):
            break
    if best.grade[0] < 0:
        _vary_inputs(tables, wanted, u, work, best)
    elif best.backup[0] == tried or not _cut(tables, wanted, failed, work, best):
        for _ in range(_HALVINGS):
            for j in range(m):
                u[j] = _allowed(limits, j, (best.action[j] + failed[j]) / 2)
            if not _try(tables, best.backup[0], u, u, 0.0, work, best):
                for j in range(m):
                    failed[j] = u[j]


@compiled
def _vary_inputs(tables: Tables, wanted: Floats, u: Floats, work: Work, best: Best) -> None:
    """Change one input at a time of a backup's own action, which is not clear."""
    floor = _TOLERANCE * best.grade[0]
    for free in range(len(u)):
        for j in range(len(u)):
            u[j] = best.action[j]
        if best.margin[0] < 0:
            for end in range(2):
                u[free] = tables.actions.limits[end, free]
                _try(tables, best.backup[0], u, u, best.grade[0] / _TOLERANCE, work, best)
        elif len(u) > 1:
            u[free] = wanted[free]
            _try(tables, best.backup[0], u, u, floor, work, best)


@compiled
def _cut(tables: Tables, wanted: Floats, u: Floats, work: Work, best: Best) -> bool:
    """Take step 3 under the best backup, and say if it worked. If not, u is what failed last.

    The unknowns z of the quadratic program are the changes from `wanted`, in units of the ranges.
    """
    limits, m, count, backup = tables.actions.limits, len(u), len(work.margins), best.backup[0]
    rows, z, before = np.zeros((2 * m + _CUTS * count, m + 2)), np.zeros(m), np.empty(count)
    for j in range(m):
        u[j], span = wanted[j], limits[1, j] - limits[0, j]
        rows[2 * j, j], rows[2 * j + 1, j] = 1.0, -1.0
        if span > 0:
            rows[2 * j, m] = (limits[0, j] - u[j]) / span
            rows[2 * j + 1, m] = (u[j] - limits[1, j]) / span
    for cut in range(_CUTS):
        first = 2 * m + cut * count
        judge(tables, backup, u, -np.inf, work)
        for k in range(count):
            before[k] = work.clearances[k]
        for j in range(m):
            held, span = u[j], limits[1, j] - limits[0, j]
            nudge = _NUDGE if held < limits[0, j] + span / 2 else -_NUDGE
            u[j] = held + nudge * span
            judge(tables, backup, u, -np.inf, work)
            u[j] = held
            for k in range(count):
                rows[first + k, j] = (work.clearances[k] - before[k]) / nudge
        for k in range(count):
            shortfall = 1e-6 * tables.barriers[SIZE, k] - before[k]
            _finish_row(rows[first + k], shortfall + _OVERSHOOT * abs(shortfall), z)
        if nearest_point(rows, first + count, 0.0, z) > 0:
            break
        for j in range(m):
            u[j] = _allowed(limits, j, wanted[j] + z[j] * (limits[1, j] - limits[0, j]))
        if _try(tables, backup, u, u, 0.0, work, best):
            return True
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


@compiled
def _allowed(limits: Floats, j: int, value: float) -> float:
    if limits[2, j] > 0:
        value = limits[0, j] + limits[2, j] * np.floor((value - limits[0, j]) / limits[2, j] + 0.5)
    return min(value, limits[1, j]) if value > limits[0, j] else limits[0, j]
