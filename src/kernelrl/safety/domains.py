"""Find the box of resting places for which a proof holds, by trying it on a grid of cells."""

from collections.abc import Callable
from itertools import product

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.models.symbolic.system import System
from kernelrl.safety.terminal import FAR, everywhere

__all__ = ["proved_domain"]

_CELLS, _MOST_PER_STATE = 1024, 256
_BEYOND = 0.25  # of the ranges, on each side


def proved_domain(
    system: System, point: Floats, felt: Array, holds: Callable[[Floats], Array]
) -> tuple[Floats, Floats] | None:
    """Return a large box (2, d) in the `felt` states, and cells that cover it and pass the test.

    `holds` tests cells (2, n, d), in which the other states are those of the point. The box has no
    bounds where none are needed, and is otherwise grown from the cell that is nearest to the point.
    """
    d, axes = len(point), np.flatnonzero(felt)
    whole = np.where(felt, everywhere(d), point)[:, None]
    if holds(whole)[0]:
        return everywhere(d), whole
    count = min(int(_CELLS ** (1 / max(len(axes), 1)) + 1e-9), _MOST_PER_STATE)
    if not len(axes) or count < 2:
        return None
    beyond = np.where(system.periods, 0, _BEYOND * system.span)
    edges = np.linspace(system.low - beyond, system.high + beyond, count + 1)
    index = np.array(list(product(range(count), repeat=len(axes))))
    cells = np.tile(point, (2, len(index), 1))
    cells[:, :, axes] = edges[index, axes], edges[index + 1, axes]
    passed = holds(cells)
    if not passed.any():
        return None
    distances = (np.abs(cells.mean(axis=0) - point) / system.span).sum(axis=1)
    block = np.tile(index[np.where(passed, distances, np.inf).argmin()], (2, 1))

    def within(block: Array) -> Array:
        return ((block[0] <= index) & (index <= block[1])).all(axis=1)

    growing = list(product(range(2), range(len(axes))))
    while growing:
        side, axis = growing.pop(0)
        wider = block.copy()
        wider[side, axis] += 2 * side - 1
        if 0 <= wider[side, axis] < count and passed[within(wider)].all():
            block = wider
            growing.append((side, axis))
    domain = everywhere(d)
    domain[:, axes] = edges[block[0], axes], edges[block[1] + 1, axes]
    all_round = (block[1] - block[0] == count - 1) & (system.periods[axes] > 0)
    domain[:, axes[all_round]] = [[-FAR], [FAR]]
    return domain, cells[:, within(block)]
