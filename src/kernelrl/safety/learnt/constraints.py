"""Constraints in the language of system files, over the names of an observation."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.errors import InputError
from kernelrl.models.symbolic.definition import MAX_BARRIERS, MAX_STATES
from kernelrl.models.symbolic.entries import Scope
from kernelrl.models.symbolic.native import Native, compile_terms
from kernelrl.models.symbolic.parsing import barriers_of
from kernelrl.models.symbolic.program import Program
from kernelrl.models.symbolic.terms import Term, variables

__all__ = ["Constraints"]


@dataclass(frozen=True, eq=False)
class Constraints:
    """Barriers, each at least 0 where the constraints hold, and the constraint that gave each."""

    program: Program
    labels: tuple[str, ...]

    @classmethod
    def parse(cls, entries: Any, names: Sequence[str]) -> Self:
        """Read a list of constraints such as ["core <= 100"], or one alone."""
        if len(names) > MAX_STATES:
            raise InputError(
                f"With constraints the state may have at most {MAX_STATES} numbers, not "
                f"{len(names)}. Keep the columns that matter."
            )
        x, entries = variables(names), [entries] if isinstance(entries, str) else entries
        try:
            barriers, labels = barriers_of(Scope(x, [], [], timed=False), entries)
        except InputError as error:
            if "the name" not in str(error):
                raise
            raise InputError(f"{error} Constraints may use {', '.join(names)}.") from None
        if not barriers:
            raise InputError('constraints must hold an inequality, as in ["x <= 1"].')
        return cls(Program.of(x, barriers), tuple(labels))

    def terms(self, readings: Sequence[Term]) -> list[Term]:
        """Return the barriers with these terms in the place of the names."""
        return self.program(*readings)

    @cached_property
    def native(self) -> Native:
        x = variables(self.program.inputs)
        return compile_terms(x, self.terms(x))

    def __call__(self, states: Floats) -> Floats:
        """Return the barriers at states, which may have a history. An undefined one is -inf."""
        values = self.native(states[:, : self.program.inputs])
        return np.where(np.isnan(values), -np.inf, values)

    def hold(self, states: Floats) -> Array:
        """Return whether each of the states keeps them all."""
        return self(states).min(axis=1) >= 0

    def broken(self, states: Floats) -> list[str]:
        """Return the constraints that any of these states breaks."""
        failing = (self(states) < 0).any(axis=0)
        return list(dict.fromkeys(np.compress(failing, self.labels).tolist()))

    def to_json(self) -> dict[str, Any]:
        return {"barriers": asdict(self.program), "labels": list(self.labels)}

    @classmethod
    def from_json(cls, saved: Mapping[str, Any], dimensions: int) -> Self:
        """Undo `to_json`. Anything inconsistent raises ValueError."""
        program = Program.from_json(saved["barriers"], dimensions)
        if not 0 < len(program.outputs) == len(saved["labels"]) <= MAX_BARRIERS:
            raise ValueError("the constraints do not fit their labels")
        return cls(program, tuple(map(str, saved["labels"])))
