"""What the axes of a plot can show: the state's coordinates and the action's columns."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np

from kernelrl.checks import Array, Floats

__all__ = ["Coordinate", "Output", "coordinates_of", "thinned"]

_FENCE = 2.0  # a map ends this many widths beyond the middle 80% of the data


@dataclass(frozen=True)
class Coordinate:
    """What an axis shows: one column of the state, or the angle of a cosine and a sine column."""

    name: str
    columns: tuple[int, ...]
    low: float
    high: float
    periodic: bool = False

    def read(self, states: Floats) -> Floats:
        first, *sine = states[:, self.columns].T
        values = np.arctan2(sine[0], first) if sine else first
        return self.low + (values - self.low) % (self.high - self.low) if self.periodic else values

    def write(self, states: Floats, values: Any) -> None:
        parts = (np.cos(values), np.sin(values)) if len(self.columns) == 2 else (values,)
        for column, part in zip(self.columns, parts, strict=True):
            states[:, column] = part

    def difference(self, values: Floats, others: Any) -> Floats:
        """Return values - others in units of the range, the short way round if periodic."""
        gaps = (values - others) / (self.high - self.low or 1.0)
        return gaps - np.rint(gaps) if self.periodic else gaps

    def middle(self, values: Floats) -> float:
        """Return the median or, if periodic, the mean direction."""
        if not self.periodic:
            return float(np.median(values))
        turn = 2 * np.pi / (self.high - self.low)
        return float(np.angle(np.exp(1j * turn * values).sum()) / turn)


@dataclass(frozen=True, eq=False)
class Output:
    """One column of the action: its sorted values, which are its limits if it is continuous."""

    name: str
    levels: Array
    continuous: bool

    def numbers(self, values: Array) -> Floats:
        """Return continuous values as they are, and others as their positions among `levels`."""
        if self.continuous:
            return values.astype(float)
        same = values[:, None] == self.levels
        if self.levels.dtype.kind == "f":
            same = np.isclose(values[:, None], self.levels, rtol=1e-6, atol=0)
        return np.where(same.any(axis=1), same.argmax(axis=1), np.nan)

    @property
    def span(self) -> float:
        return float(np.ptp(self.levels) if self.continuous else len(self.levels) - 1) or 1.0


def coordinates_of(states: Floats, periods: Floats, names: Sequence[str]) -> list[Coordinate]:
    """Join columns that lie on the unit circle, since a grid over both would miss the data."""
    found: dict[int, Coordinate] = {}
    for pair in combinations(range(len(names)), 2):
        circle = np.abs(np.hypot(*states[:, pair].T) - 1).max() < 1e-3
        if circle and len(np.unique(states[:, pair[0]])) > 4 and not found.keys() & pair:
            cos, sin = pair[::-1] if "sin" in names[pair[0]].lower() else pair
            name = f"atan2({names[sin]}, {names[cos]})"
            found |= dict.fromkeys(pair, Coordinate(name, (cos, sin), -np.pi, np.pi, True))
    for i, (name, values, period) in enumerate(zip(names, states.T, periods, strict=True)):
        least, low, high, most = np.quantile(values, [0, 0.1, 0.9, 1])
        reach = _FENCE * (high - low) or np.inf
        low, high = max(least, low - reach), min(most, high + reach)
        if period:
            low = -period / 2 if least < 0 else 0.0
            high = low + period
        found.setdefault(i, Coordinate(name, (i,), float(low), float(high), bool(period)))
    return list(dict.fromkeys(found[i] for i in range(len(names))))


def thinned(rows: Any, most: int) -> Any:
    """Return at most so many of the rows, evenly spaced."""
    return rows[:: -(-len(rows) // most)]
