"""The width of the set of safe controls, which is the paper's linear program D.2."""

import numpy as np

from kernelrl.checks import Floats
from kernelrl.compute.jit import compiled
from kernelrl.models.symbolic.native import WIDTH
from kernelrl.safety.backup_barrier import (
    Tables,
    add_cuts,
    add_limits,
    own_control,
    probe,
    workspace,
)
from kernelrl.safety.qp import nearest_point

__all__ = ["feasible_widths"]


@compiled
def feasible_widths(start: int, stop: int, tables: Tables, states: Floats, out: Floats) -> None:
    """Fill out[i, b] with the width of backup b's rows.

    They are its barriers, linearised at its own control and with each control at either limit.
    """
    code, barriers, limits, vertices, _ = tables
    m, work = limits.shape[1], workspace(tables)
    rows, shape = np.empty((2 * m + (2 * m + 1) * barriers.shape[1], m + 3)), np.zeros((m, m))
    z, origin, u = np.empty(m), np.empty(m), np.empty(m)
    for j in range(m):
        shape[j, j] = (limits[1, j] - limits[0, j]) / 2
    for i in range(start, stop):
        for j in range(vertices.shape[1]):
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
