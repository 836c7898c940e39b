"""Map states to points whose squared Euclidean distances are what a kernel's formula takes."""

import math
from typing import NamedTuple

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.compute.jit import compiled
from kernelrl.compute.threads import over_rows

__all__ = ["LARGEST", "Points", "from_circles", "wrapped"]

#: Scaled coordinates stop here, so that squared distances stay finite.
LARGEST = 1e100


class Points(NamedTuple):
    """Some rows of `states`, to be divided by `widths` when and where an engine wants them.

    A dimension with a period becomes a circle: its own column holds the cosine, and a column after
    the d original ones holds the sine.
    """

    states: Floats
    rows: Array
    widths: Floats
    periods: Floats

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), len(self.periods) + int(np.count_nonzero(self.periods))

    def array(self) -> Floats:
        out = np.empty(self.shape)
        self.fill(0, out)
        return out

    def fill(self, first: int, out: Floats) -> None:
        """Write as many points as `out` holds, from this one on."""
        # Understated, since plain copying goes fastest in few, large pieces.
        cost = 0.25 * len(self.widths) + 10.0 * np.count_nonzero(self.periods)
        arguments = self.states, self.rows[first:], self.widths, self.periods, out
        over_rows(_embed_rows, len(out), cost, *arguments)


def from_circles(x: Floats, periods: Floats) -> Floats:
    """Return states (n, d), given rows with each angle as a cosine and, at their end, a sine."""
    states, angular = x[:, : len(periods)].copy(), periods > 0
    turns = np.arctan2(x[:, len(periods) :], states[:, angular]) / (2 * np.pi)
    states[:, angular] = turns * periods[angular]
    return states


def wrapped(differences: Floats, periods: Floats) -> Floats:
    """Return differences of states, the short way round where there is a period."""
    return differences - periods * np.round(differences / np.where(periods > 0, periods, np.inf))


@compiled
def _embed_rows(
    start: int, stop: int, states: Floats, rows: Array, widths: Floats, periods: Floats, out: Floats
) -> None:
    for i in range(start, stop):
        row, extra = np.uint64(rows[i]), len(widths)
        for k in range(len(widths)):
            x = states[row, k] / widths[k]
            if periods[k]:
                angle = states[row, k] % periods[k] * (2 * math.pi / periods[k])
                radius = min(periods[k] / (2 * math.pi * widths[k]), LARGEST)
                x, out[i, extra] = radius * math.cos(angle), radius * math.sin(angle)
                extra += 1
            out[i, k] = min(max(x, -LARGEST), LARGEST)
