"""What the runs of an experiment measured."""

from dataclasses import dataclass, field

import numpy as np

__all__ = ["Quantity", "Row", "figure_text"]


@dataclass
class Quantity:
    """A measure, with a value from each run."""

    values: list[float] = field(default_factory=list)

    @property
    def mean(self) -> float:
        return float(np.mean(self.values))

    @property
    def error(self) -> float:
        """The standard error of the mean, or 0 after a single run."""
        count = len(self.values)
        return float(np.std(self.values, ddof=1) / np.sqrt(count)) if count > 1 else 0.0

    def __str__(self) -> str:
        varies = len(set(self.values)) > 1
        return figure_text(self.mean) + (f" ± {figure_text(self.error, 2)}" if varies else "")


@dataclass
class Row:
    """A method's score. One that is only published has no values, and details are by column."""

    score: Quantity = field(default_factory=Quantity)
    published: float | None = None
    details: dict[str, Quantity] = field(default_factory=dict)


def figure_text(value: float, digits: int = 3) -> str:
    if abs(value) >= 1e5:
        return f"{value:.{digits - 1}e}".replace("e+0", "e").replace("e+", "e")
    return f"{value:,.0f}" if abs(value) >= 10 ** (digits - 1) else f"{value:.{digits}g}"
