"""Straight-line programs: terms as a flat list of steps that can be saved, compiled or printed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from kernelrl.models.symbolic.terms import PRIMITIVES, Term, apply, as_term, in_order, variables

__all__ = ["Program", "as_text"]

_SYMBOLS = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/", "power": "**"}
_SYMBOLS |= {"less": "<", "less_equal": "<=", "equal": "==", "logical_and": "and"}
_SYMBOLS |= {"logical_or": "or"}
_LONGEST_TEXT = 200


@dataclass(frozen=True)
class Program:
    """Registers 0 to `inputs` - 1 hold the inputs, and each step fills the next register.

    A step is ("number", value) or (primitive, *registers). `outputs` lists the result's registers.
    min(a, b) is `a < b ? a : b` and max(a, b) is `a > b ? a : b`, so each gives b if either is NaN.
    """

    inputs: int
    steps: tuple[tuple[Any, ...], ...]
    outputs: tuple[int, ...]

    @classmethod
    def of(cls, inputs: Sequence[Term], outputs: Sequence[Any]) -> Self:
        """Return the program that computes these terms or numbers from these variables."""
        results = [as_term(output) for output in outputs]
        register = {variable: i for i, variable in enumerate(inputs)}
        steps: list[tuple[Any, ...]] = []
        for term in in_order(results):
            if term.operation != "variable":
                operands = [register[argument] for argument in term.arguments] or [term.value]
                register[term] = len(inputs) + len(steps)
                steps.append((term.operation, *operands))
        return cls(len(inputs), tuple(steps), tuple(register[result] for result in results))

    @classmethod
    def from_json(cls, saved: dict[str, Any], inputs: int) -> Self:
        """Return the program that `dataclasses.asdict` saved, once every step has been checked."""
        for filled, (operation, *operands) in enumerate(saved["steps"], inputs):
            if operation == "number":
                valid = len(operands) == 1 and math.isfinite(operands[0])
            else:
                known = all(type(i) is int and 0 <= i < filled for i in operands)
                valid = known and PRIMITIVES.get(operation) == len(operands)
            if not valid:
                raise ValueError(f"step {filled} of a formula is not valid")
        given = cls(inputs, tuple(map(tuple, saved["steps"])), tuple(saved["outputs"]))
        symbols = variables(inputs)
        return cls.of(symbols, given(*symbols))

    def __call__(self, *inputs: Any) -> list[Term]:
        """Return the outputs as terms in these inputs."""
        registers = [as_term(value) for value in inputs]
        for operation, *operands in self.steps:
            if operation == "number":
                registers.append(as_term(operands[0]))
            else:
                registers.append(apply(operation, *(registers[i] for i in operands)))
        return [registers[i] for i in self.outputs]


def as_text(term: Term) -> str:
    """Return a term as people write it, cut short if it is long."""
    inner: dict[Term, str] = {}
    for part in in_order([term]):
        below = [inner[argument] for argument in part.arguments]
        if not below:
            text = f"{part.value:g}" if part.operation == "number" else part.value
        elif part.operation == "multiply" and part.arguments[0] is part.arguments[1]:
            text = f"{below[0]}**2"
        elif part.operation in ("multiply", "power"):
            text = _SYMBOLS[part.operation].join(below)
        elif part.operation in _SYMBOLS:
            text = f" {_SYMBOLS[part.operation]} ".join(below)
        elif part.operation == "negative":
            text = f"-{below[0]}"
        else:
            text = f"{part.operation}({', '.join(below)})"
        text = text if len(text) <= _LONGEST_TEXT else text[:_LONGEST_TEXT] + "..."
        inner[part] = f"({text})" if part.operation in _SYMBOLS.keys() - {"multiply"} else text
    return text
