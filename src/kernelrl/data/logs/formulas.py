"""Expressions over a log's columns, in which a value may be unknown."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from kernelrl.checks import Array
from kernelrl.data.logs.names import quoted, rename
from kernelrl.data.logs.rows import Field
from kernelrl.expressions import NUMPY, Expression, Node

__all__ = ["Formula", "compared_with_text", "refuse_late"]

Values = Mapping[str, Array]


def _unknown_spreads(name: str) -> Callable[..., Any]:
    """Wrap a truth operation so that NaN gives NaN, unless the other side settles the result."""
    settled = {"logical_or": 1.0, "logical_and": 0.0}.get(name)

    def call(*sides: Any) -> Any:
        result = NUMPY[name](*sides)
        for side in sides:
            result = np.where(side != side, np.nan, result)
        for side in sides if settled is not None else ():
            result = np.where((side == side) & ((side != 0) == settled), settled, result)
        return result

    return call


_TRUTHS = ("less", "greater", "equal", "not_equal", "logical")
_OPERATIONS = NUMPY | {name: _unknown_spreads(name) for name in NUMPY if name.startswith(_TRUTHS)}


@dataclass(frozen=True)
class Formula:
    """An expression, with the fields that it reads in its own row, the next and the previous."""

    expression: Expression
    now: dict[str, Field]
    later: dict[str, Field]
    earlier: dict[str, Field]

    @property
    def bare(self) -> bool:
        """Whether it is just a column."""
        return self.expression.root.operation == "name" and bool(self.now)

    @property
    def fields(self) -> list[Field]:
        """All that it reads."""
        return [*self.now.values(), *self.later.values(), *self.earlier.values()]

    def evaluate(self, now: Values, later: Values, earlier: Values) -> Array:
        """Return the values, which are NaN where they depend on one that is NaN."""
        return np.asarray(self.expression.evaluate(now, later, _OPERATIONS, earlier), dtype=float)


def compared_with_text(expression: Expression) -> set[str]:
    """Return the names that hold text, which may only be compared with == or != to a label."""
    compared = [node.arguments for node in expression.root.walk()]
    texts = [pair for pair in compared if any(side.operation == "text" for side in pair)]
    return {side.value for pair in texts for side in pair if side.operation != "text"}


def _alternatives(node: Node) -> list[Node]:
    if node.operation != "logical_or":
        return [node]
    return [part for argument in node.arguments for part in _alternatives(argument)]


def refuse_late(formula: Formula, states: Collection[Field], timely: set[Field]) -> None:
    """Refuse a termination that tests the `states` alone, with nothing of the step itself."""
    state = {name for name, field in formula.now.items() if field in states}
    late: set[str] = set()
    for part in _alternatives(formula.expression.root):
        names = {node.value for node in part.walk() if node.operation == "name"}
        ahead = any(node.operation == "next" for node in part.walk())
        if not ahead and not timely & {formula.now.get(name) for name in names}:
            late |= names & state
    if late:
        fix = rename(formula.expression.text, lambda n: f"next({quoted(n)})" if n in late else None)
        fix = re.sub(r"next\(next\(([^()]*)\)\)", r"next(\1)", fix)
        raise formula.expression.error(
            "bare state columns hold the state before the action, so the episode would end one "
            f'step late. Write "{fix}".'
        )
