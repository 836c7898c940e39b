"""A correction of one rate: a weighted sum of Gaussians on a grid over what the log visited."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, Self

import numpy as np

from kernelrl.checks import Floats, as_floats
from kernelrl.models.symbolic.definition import Equations
from kernelrl.models.symbolic.terms import Term

__all__ = ["Kernel", "arguments_of"]

_MOST_CENTRES = 16  # along one axis


def arguments_of(e: Equations) -> list[Term]:
    """Return what a correction may depend on."""
    return [*e.x, *e.u, *e.signals]


@dataclass(frozen=True)
class Kernel:
    """The Gaussians are as wide as their spacing, so the sum fades within three of the grid's edge.

    Attributes:
        state: whose rate is corrected.
        arguments: positions in `arguments_of`.
        ranges: what the log visited. The grid goes a spacing further, or half of one in a plane.
        periods: each argument's period, or 0.
        count: the centres along each argument.
        size: the prior standard deviation of a weight.
        avoided: orthonormal vectors to which the weights are orthogonal.
    """

    state: int
    arguments: tuple[int, ...]
    ranges: tuple[tuple[float, ...], ...]
    periods: tuple[float, ...]
    count: int
    size: float = 1.0
    avoided: tuple[tuple[float, ...], ...] = ()

    def __len__(self) -> int:
        return self.count ** len(self.arguments)

    @property
    def basis(self) -> Floats:
        """The matrix that turns standard normal numbers into weights."""
        avoided = np.reshape(self.avoided, (-1, len(self)))
        return self.size * (np.eye(len(self)) - avoided.T @ avoided)

    def features(self, values: Sequence[Any]) -> list[Any]:
        """Return the Gaussians, given a term or an array for each of `arguments_of`."""
        axes, margin = [], 1 / len(self.arguments)
        for i, (low, high), period in zip(self.arguments, self.ranges, self.periods, strict=True):
            spacing = (high - low) / (self.count - 1 - 2 * margin)
            centres = low + spacing * (np.arange(self.count) - margin)
            gaps = [values[i] - centre for centre in centres.tolist()]
            if period:
                gaps = [np.sin(gap * (math.pi / period)) * (period / math.pi) for gap in gaps]
            axes.append([np.exp(gap * gap * (-0.5 / spacing**2)) for gap in gaps])
        return [math.prod(factors) for factors in product(*axes)]

    def table(self, points: Floats) -> Floats:
        """Return the Gaussians (rows, len(self)) at rows of all the arguments."""
        return np.column_stack(self.features(list(points.T)))

    @classmethod
    def from_json(cls, saved: dict[str, Any], e: Equations) -> Self:
        """Undo `dataclasses.asdict`. Anything inconsistent raises ValueError."""
        arguments, count = tuple(map(int, saved["arguments"])), int(saved["count"])
        ranges = as_floats(saved["ranges"], "ranges").reshape(len(arguments), 2)
        periods = as_floats(saved["periods"], "periods").reshape(len(arguments))
        state, size = int(saved["state"]), float(saved["size"])
        sound = [
            0 <= state < len(e.x) and 3 < count <= _MOST_CENTRES and 0 < size < math.inf,
            0 < len(arguments) <= 2 and (np.diff(ranges) > 0).all(),
            all(0 <= i < len(arguments_of(e)) for i in arguments),
        ]
        if not all(sound):
            raise ValueError("a correction does not fit its system")
        avoided = as_floats(saved["avoided"], "avoided").reshape(-1, count ** len(arguments))
        ends, vectors = (tuple(map(tuple, rows.tolist())) for rows in (ranges, avoided))
        return cls(state, arguments, ends, tuple(periods.tolist()), count, size, vectors)
