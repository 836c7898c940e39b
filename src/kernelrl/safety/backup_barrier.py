"""The backup control barrier function: hold a control for one sample, then roll a backup out.

WIDTH controls cost as much to judge as one, so a control comes with the neighbours that give its
barriers' derivatives. These functions serve the loops of `search`.
"""

from typing import NamedTuple

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.compute.jit import compiled, scalar
from kernelrl.models.symbolic.native import WIDTH, call
from kernelrl.safety.rollouts import ARRIVED, CLOCKS, OUTCOME, SAMPLES, STOP

__all__ = [
    "CLEARANCE",
    "ENDS",
    "FULL",
    "HOPELESS",
    "ROOMS",
    "SIZE",
    "TINY",
    "Tables",
    "Work",
    "add_cuts",
    "add_limits",
    "grade",
    "judge",
    "own_control",
    "present",
    "probe",
    "workspace",
]

TINY = 1e-7  # the least clearance, as a share of a barrier's size
FULL = 1e5  # the highest grade; grades are whole, so that rounding errors do not rank controls
HOPELESS = -1e20  # the grade of a violation too deep to measure
SIZE, CLEARANCE, ROOMS = range(3)
FIRST, LOOP, LAW, HORIZON, ENDS = range(5)
_NUDGE = 1e-5  # of a control's range, for finite differences
_SPARE_TIME = 0.1  # the share of its horizon that a backup must have left for a full grade
_FLAT = 1e-9  # a barrier that the controls move by less than this share of its size is constant

#: The states and controls, the rollouts' records, and the margins; each has a column per lane.
Work = tuple[Floats, Floats, Floats]


class Tables(NamedTuple):
    """All that the loops know of a filter. They take it as a plain tuple."""

    code: Array  # for each backup: three programs' addresses, its horizon, and whether it can end
    barriers: Floats  # rows SIZE and CLEARANCE, then from ROOMS on one for each backup
    limits: Floats  # (2, m)
    vertices: Floats  # (scenarios, d): the corners of the disturbance, or one row of zeros
    region: Floats  # (2, d): the states from which rollouts can be trusted to rank lost controls


@scalar
def workspace(tables: Tables) -> Work:
    """Return the memory that the other functions share."""
    count, m, d = tables[1].shape[1], tables[2].shape[1], tables[3].shape[1]
    inputs, record = np.empty((d + m, WIDTH)), np.empty((3 * d + m + 3 * count + CLOCKS + 1, WIDTH))
    return inputs, record, np.empty((count + 1, WIDTH))


@compiled
def judge(tables: Tables, b: int, work: Work) -> None:
    """Fill the margins for the states and controls in the inputs, under the worst disturbance.

    The last row is the time to spare. It is -1 if the time ran out, and from -2 down to -3 if the
    rollout was lost, late or early. The record's rows are the fields of `rollouts.Record`.
    """
    code, barriers, limits, vertices, _ = tables
    inputs, record, margins = work
    count, m, d = barriers.shape[1], limits.shape[1], vertices.shape[1]
    lowest, clocks = 2 * d + m, 2 * d + m + 2 * count
    push, room = clocks + CLOCKS, clocks + CLOCKS + d
    for scenario in range(len(vertices)):
        for j in range(d + m):
            for lane in range(WIDTH):
                record[j, lane] = inputs[j, lane]
        for j in range(d + m, push):
            for lane in range(WIDTH):
                record[j, lane] = 0.0
        for j in range(d + count):
            value = vertices[scenario, j] if j < d else barriers[ROOMS + b, j - d]
            for lane in range(WIDTH):
                record[push + j, lane] = value
        call(code[b, FIRST], record, 0, record, 0, WIDTH)
        for lane in range(WIDTH):
            record[clocks + STOP, lane] = record[clocks + OUTCOME, lane]
            record[room + count, lane] = code[b, HORIZON]
        call(code[b, LOOP], record, 0, record, 0, WIDTH)
        for lane in range(WIDTH):
            used, outcome = record[clocks + SAMPLES, lane], record[clocks + OUTCOME, lane]
            used /= code[b, HORIZON]
            failed = used - 3 if outcome else -1.0
            spare = (1 - used) / _SPARE_TIME if outcome == ARRIVED else failed
            margins[count, lane] = min(margins[count, lane], spare) if scenario else spare
        for j in range(count):
            for lane in range(WIDTH):
                margin = record[lowest + j, lane]
                margins[j, lane] = min(margins[j, lane], margin) if scenario else margin


@scalar
def present(work: Work, m: int, j: int, lane: int) -> float:
    """Return the value of barrier j in the state that was just judged, with m controls."""
    return work[1][2 * len(work[0]) - m + len(work[2]) - 1 + j, lane]


@scalar
def grade(barriers: Floats, margins: Floats, lane: int) -> float:
    """Return FULL if every margin reaches its clearance, and less than 0 if any is negative.

    In between it is the least share of a clearance, and below 0 the worst violation by size. A
    violation that runs away has no worst, and is graded below all others by how soon it is lost.
    """
    count = barriers.shape[1]
    spare, least = margins[count, lane], 1.0
    for j in range(count):
        unit = barriers[CLEARANCE, j] if margins[j, lane] >= 0 else TINY * barriers[SIZE, j]
        least = min(least, margins[j, lane] / unit)
    if spare < -1 and least < 0:
        return -spare * HOPELESS
    return max(np.floor(FULL * min(least, max(spare, -1.0)) + 0.5), HOPELESS)


@scalar
def own_control(tables: Tables, b: int, work: Work, u: Floats) -> None:
    """Fill u with what backup b does at the state in the inputs."""
    call(tables[0][b, LAW], work[0], 0, work[1], 0, WIDTH)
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
    _, barriers, limits, vertices, _ = tables
    inputs, _, margins = work
    m, d = len(origin), vertices.shape[1]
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
