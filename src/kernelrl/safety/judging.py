"""Judge controls: hold each for one sample, then roll a backup out from where it leads.

WIDTH controls cost as much to judge as one, so a control comes with the neighbours that give its
barriers' derivatives. These functions serve the loops of `search`.
"""

from typing import NamedTuple

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.compute.jit import compiled, scalar
from kernelrl.systems.native import WIDTH, call

__all__ = [
    "CLEARANCE",
    "ENDLESS",
    "ERROR",
    "FULL",
    "ORDINARY",
    "RESERVE",
    "SIZE",
    "TAILS",
    "TINY",
    "Tables",
    "Work",
    "add_cuts",
    "add_limits",
    "grade",
    "judge",
    "own_control",
    "probe",
    "workspace",
]

TINY = 1e-7  # the least clearance, as a share of a barrier's size
FULL = 1e5  # the highest grade; grades are whole, so that rounding errors do not rank controls
SIZE, CLEARANCE, ERROR, TAILS = range(4)
ENDLESS, ORDINARY, RESERVE = range(3)  # kinds of backup
_NUDGE = 1e-5  # of a control's range, for finite differences
_SPARE_TIME = 0.1  # the share of its horizon that a backup must have left for a full grade
_FLAT = 1e-9  # a barrier that the controls move by less than this share of its size is constant

#: The first step's inputs, the rollouts' records, and the margins; each has a column per lane.
Work = tuple[Floats, Floats, Floats]


class Tables(NamedTuple):
    """All that the loops know of a filter. They take it as a plain tuple."""

    code: Array  # for each backup: addresses of the first step, its loop and law; horizon; kind
    barriers: Floats  # rows SIZE, CLEARANCE and ERROR, then from TAILS on one for each backup
    limits: Floats  # (2, m)
    pushes: Floats  # (scenarios, d): the corners of the disturbance, or one row of zeros
    region: Floats  # (2, d): the states from which rollouts can be trusted to rank lost controls


@scalar
def workspace(tables: Tables) -> Work:
    """Return the memory that the other functions share."""
    count, m, d = tables[1].shape[1], tables[2].shape[1], tables[3].shape[1]
    inputs, record = np.empty((2 * d + m, WIDTH)), np.empty((d + 3 * count + 3, WIDTH))
    return inputs, record, np.empty((count + 1, WIDTH))


@compiled
def judge(tables: Tables, b: int, work: Work) -> None:
    """Fill the margins for the states and controls in the inputs, under the worst disturbance.

    The last row is the time to spare, which is negative if the rollout did not end. A reserve's is
    at most a half.
    """
    code, barriers, limits, pushes, _ = tables
    inputs, record, margins = work
    count, m, d = barriers.shape[1], limits.shape[1], pushes.shape[1]
    for scenario in range(len(pushes)):
        for j in range(d):
            for lane in range(WIDTH):
                inputs[d + m + j, lane] = pushes[scenario, j]
        call(code[b, 0], inputs, 0, record, 0, WIDTH)
        call(code[b, 1], record, 0, record, 0, WIDTH)
        for j in range(count + 1):
            for lane in range(WIDTH):
                if j < count:
                    on_the_way = record[d + count + j, lane] - barriers[ERROR, j]
                    margin = min(on_the_way, record[d + j, lane] - barriers[TAILS + b, j])
                else:
                    margin = (1 - record[d + 2 * count + 1, lane] / code[b, 3]) / _SPARE_TIME
                    margin = min(margin, 0.5) if code[b, 4] == RESERVE else margin
                margins[j, lane] = min(margins[j, lane], margin) if scenario else margin


@scalar
def grade(barriers: Floats, margins: Floats, lane: int) -> float:
    """Return FULL if every margin reaches its clearance, and less than 0 if any is negative.

    In between it is the least share of a clearance, and below 0 the worst violation by size.
    """
    count = barriers.shape[1]
    least = min(margins[count, lane], 1.0) if margins[count, lane] >= 0 else -1.0
    for j in range(count):
        unit = barriers[CLEARANCE, j] if margins[j, lane] >= 0 else TINY * barriers[SIZE, j]
        least = min(least, margins[j, lane] / unit)
    return np.floor(FULL * least + 0.5)


@scalar
def own_control(tables: Tables, b: int, work: Work, u: Floats) -> None:
    """Fill u with what backup b does at the state in the inputs."""
    call(tables[0][b, 2], work[0], 0, work[1], 0, WIDTH)
    for j in range(len(u)):
        u[j] = work[1][j, 0]


@scalar
def probe(tables: Tables, b: int, u: Floats, work: Work) -> None:
    """Judge u in lane 0, and in lane 1 + j with control j nudged towards the middle."""
    limits, inputs, d = tables[2], work[0], tables[3].shape[1]
    for j in range(len(u)):
        for lane in range(WIDTH):
            inputs[d + j, lane] = u[j]
        nudge = _NUDGE * (limits[1, j] - limits[0, j])
        inputs[d + j, 1 + j] += nudge if 2 * u[j] < limits[0, j] + limits[1, j] else -nudge
    judge(tables, b, work)


@compiled
def add_limits(limits: Floats, origin: Floats, shape: Floats, rows: Floats) -> int:
    """Write the actuator limits as hard rows in z, where u = origin + shape z. Return how many."""
    m = len(origin)
    for j in range(m):
        length = 0.0
        for k in range(m):
            length += shape[j, k] ** 2
        for side in range(2):
            factor = (1 - 2 * side) / np.sqrt(length)
            for k in range(m):
                rows[2 * j + side, k] = factor * shape[j, k]
            rows[2 * j + side, m] = factor * (limits[side, j] - origin[j])
            rows[2 * j + side, m + 1] = rows[2 * j + side, m + 2] = 0.0
    return 2 * m


@compiled
def add_cuts(
    tables: Tables, work: Work, origin: Floats, shape: Floats, rows: Floats, used: int, every: bool
) -> int:
    """Append the linearisation of `every` barrier just probed, or of those short of clearance.

    A row has two measures of softness: the margin that it aims at, and the barrier's size.
    """
    _, barriers, limits, pushes, _ = tables
    inputs, _, margins = work
    m, d = len(origin), pushes.shape[1]
    for i in range(barriers.shape[1]):
        if not every and margins[i, 0] >= barriers[CLEARANCE, i]:
            continue
        aim = barriers[CLEARANCE, i] + TINY * barriers[SIZE, i]
        for k in range(m):
            rows[used, k] = 0.0
        rows[used, m], rows[used, m + 1] = aim - margins[i, 0], aim
        rows[used, m + 2], reach, length = barriers[SIZE, i], 0.0, 0.0
        for j in range(m):
            slope = (margins[i, 1 + j] - margins[i, 0]) / (inputs[d + j, 1 + j] - inputs[d + j, 0])
            reach += abs(slope) * (limits[1, j] - limits[0, j])
            rows[used, m] += slope * (inputs[d + j, 0] - origin[j])
            for k in range(m):
                rows[used, k] += slope * shape[j, k]
        if _FLAT < reach / barriers[SIZE, i] < 1 / _FLAT:
            for k in range(m):
                length += rows[used, k] ** 2
            for k in range(m + 3):
                rows[used, k] /= np.sqrt(length)
            used += 1
    return used
