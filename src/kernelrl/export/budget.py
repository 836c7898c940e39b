"""What shrinking policies and controllers have in common: the budget, and the account of costs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from kernelrl.checks import Floats
from kernelrl.errors import InputError

__all__ = ["Budget", "Shrinking", "alike", "rounded"]

_ALIKE = 0.02  # of a continuous action's range
_BASES = {
    "runs": "In closed loop it loses {}.",
    "model": "On a model of what it saw in training, it loses {}.",
    "action values": (
        "By the original's action values it loses {}. That leaves out errors which build up over "
        "many steps, so evaluate it before you rely on it."
    ),
}


@dataclass(frozen=True)
class Shrinking:
    """What fitting into `max_bytes` took, and what it cost. docs/export.md says how it is measured.

    Attributes:
        centres: how many there were, and how many are left.
        agreement: the share of typical states in which the action is the same or, if it is
            continuous, within 2% of its range.
        value: the original's mean discounted return; for a controller, minus its cost.
        value_lost: how much of that is lost.
        basis: where those two come from: "runs", "model" or "action values".
    """

    centres: tuple[int, int]
    agreement: float
    value: float
    value_lost: float
    basis: str

    def __str__(self) -> str:
        before, after = self.centres
        fewer = f"{after:,} centres replace {before:,}"
        change = "Rounded its tables" if after == before else fewer
        loss = _BASES[self.basis].format(f"{self.value_lost:.3g} of a value of {self.value:.4g}")
        return f"{change}. The action agrees in {self.agreement:.1%} of typical states.\n{loss}"


@dataclass(frozen=True)
class Budget:
    """The most bytes allowed, and a function from a policy or controller to its bytes."""

    most: int
    size: Callable[[Any], int]

    def allows(self, candidate: Any) -> bool:
        return self.size(candidate) <= self.most

    def largest(self, build: Callable[[int], Any], least: int, most: int) -> int:
        """Return the greatest count in this range for which `build(count)` fits."""
        if (needed := self.size(build(least))) > self.most:
            raise InputError(
                f"Even with {least} centres the export takes {needed:,} bytes, so it cannot fit in "
                f"{self.most:,}. Raise max_bytes."
            )
        while least < most:
            middle = (least + most + 1) // 2
            least, most = (middle, most) if self.allows(build(middle)) else (least, middle - 1)
        return least


def rounded(values: Floats) -> Floats:
    """Round doubles to floats, which take half the room, unless they would overflow."""
    fits = np.abs(values).max(initial=0.0) < np.finfo(np.float32).max
    return np.ascontiguousarray(values.astype(np.float32) if fits else values, dtype=float)


def alike(actions: Floats, others: Floats, spans: Floats) -> float:
    """Return the share of rows that agree, where each column has this range, or 0 if discrete."""
    return float((np.abs(actions - others) <= _ALIKE * spans).all(axis=1).mean())
