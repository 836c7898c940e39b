"""What a policy was learnt from, as far as it needs to judge and explain a state."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.compute.neighbors import Neighbors
from kernelrl.errors import InputError
from kernelrl.laws.smoother import Projection

__all__ = ["Evidence"]

_SPACING_QUANTILE = 0.9
_WIDTH_IN_SPACINGS = 2.0


@dataclass(frozen=True, eq=False)
class Evidence:
    """Sampled states or representatives, with a projection under which 1 is "nearby".

    Samples also have their `rows` in the source, their `rewards`, and their `actions` as scores.
    """

    states: Floats
    projection: Projection
    rows: Array | None = None
    actions: Floats | None = None
    rewards: Floats | None = None

    def __post_init__(self) -> None:
        lengths = {len(a) for a in (self.rows, self.actions, self.rewards) if a is not None}
        shape = len(self.states), len(self.projection.periods)
        if self.states.shape != shape or not shape[0] or lengths - {shape[0]}:
            raise InputError("The arrays of a policy's evidence do not fit together.")

    @staticmethod
    def spaced(states: Floats, projection: Projection) -> Projection:
        """Rescale a projection so that most of `states` have another well within distance 1."""
        points = np.unique(projection(states), axis=0)
        gaps = np.sqrt(Neighbors(points).query(points, 2)[0][:, -1])
        width = _WIDTH_IN_SPACINGS * np.quantile(gaps, _SPACING_QUANTILE) or 1.0
        return projection.then(np.eye(points.shape[1]) / width)

    def support(self, states: Floats) -> Floats:
        """Return exp(-distance² / 2) to the nearest of the evidence."""
        return np.exp(-0.5 * self._index.query(self.projection(states), 1)[0][:, 0])

    @cached_property
    def _index(self) -> Neighbors:
        return Neighbors(self.projection(self.states))
