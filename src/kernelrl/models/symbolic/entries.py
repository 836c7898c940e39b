"""Turn one entry of a system's description into a term.

An entry is a number, text in the expression language, a SymPy expression, or a Python function,
which is traced with symbols. Every message starts with the entry's place, such as `states.v.rate`.
"""

import inspect
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np

from kernelrl.errors import InputError, suggestion
from kernelrl.expressions import Expression
from kernelrl.models.symbolic.terms import OPERATIONS, Term, apply, as_term, in_order

__all__ = ["Scope", "margins"]

MAX_OPERATIONS = 10_000  # in all of a system's formulas, with equal parts counted once
_SYMPY_NAMES = {"Mul": "multiply", "Pow": "power", "And": "logical_and", "Or": "logical_or"}
_SYMPY_NAMES |= {"LessThan": "less_equal", "StrictLessThan": "less", "ceiling": "ceil"}
_SYMPY_NAMES |= {"GreaterThan": "greater_equal", "StrictGreaterThan": "greater"}


class Scope:
    """The names that entries may use: the states, the controls, and parameters as they come."""

    def __init__(self, states: Sequence[Term], controls: Sequence[Term]) -> None:
        self.vectors = [[variable.value for variable in group] for group in (states, controls)]
        self.names: dict[str, Term] = {
            variable.value: variable for variable in [*states, *controls]
        }
        self._checked: set[Term] = set()

    def term(self, entry: Any, place: str) -> Term:
        """Return an entry as a term."""
        if callable(entry) and not hasattr(entry, "free_symbols"):
            entry = self.trace(entry, place)
        try:
            if isinstance(entry, str):
                term = Expression(entry, place).evaluate(self.names, operations=OPERATIONS)
            elif hasattr(entry, "free_symbols"):
                term = self._from_sympy(entry, place)
            else:
                term = as_term(entry.item() if isinstance(entry, np.ndarray) else entry)
        except InputError:
            raise
        except (TypeError, ValueError, OverflowError) as error:
            raise InputError(f"{place}: {entry!r} is not plain mathematics: {error}.") from None
        new = in_order([term], self._checked)
        if any(part.operation == "number" and not math.isfinite(part.value) for part in new):
            raise InputError(f"{place}: {entry!r} holds a constant that is infinite or undefined.")
        self._checked.update(new)
        if len(self._checked) > MAX_OPERATIONS:
            raise InputError(
                f"{place}: a system's formulas may have at most {MAX_OPERATIONS:,} operations and "
                "numbers in all. Simplify the model, or wrap it as an environment for train."
            )
        return term

    def number(self, entry: Any, place: str) -> float:
        """Return an entry that may use parameters, but no state or control."""
        term = self.term(entry, place)
        if term.operation != "number" or isinstance(entry, bool):
            raise InputError(f"{place} must be a constant number, not {entry!r}.")
        return term.value

    def trace(self, function: Callable[..., Any], place: str, vectors: bool = False) -> Any:
        """Call a function with symbols: those that its arguments name, or else the vectors x, u."""
        failures: list[Exception] = []
        for symbols in self._symbol_tables():
            for arguments in self._argument_lists(function, symbols, vectors):
                try:
                    return function(*arguments)
                except Exception as error:
                    failures.append(error)
        cause = failures[0]
        raise InputError(f"{place}: the function cannot be traced: {cause}.") from cause

    def _symbol_tables(self) -> list[Mapping[str, Any]]:
        """Return our symbols and, if the caller has imported SymPy, its kind too."""
        sympy = sys.modules.get("sympy")
        return [self.names, *([{n: sympy.Symbol(n) for n in self.names}] if sympy else [])]

    def _argument_lists(
        self, function: Callable[..., Any], symbols: Mapping[str, Any], vectors: bool
    ) -> list[list[Any]]:
        parameters = inspect.signature(function).parameters.values()
        wanted = [p.name for p in parameters if p.default is p.empty]
        arrays = [np.array([symbols[name] for name in names], object) for names in self.vectors]
        if vectors or not set(wanted) <= symbols.keys():
            return [arrays[: len(wanted)]]
        return [[symbols[name] for name in wanted], arrays[: len(wanted)]]

    def _from_sympy(self, node: Any, place: str) -> Term:
        if node.is_Symbol:
            if node.name not in self.names:
                hint = suggestion(node.name, self.names)
                raise InputError(f"{place}: the name {node.name!r} is unknown.{hint}")
            return self.names[node.name]
        if node.is_number:
            return as_term(float(node))
        kind = type(node).__name__
        operation = _SYMPY_NAMES.get(kind, kind.lower())
        if operation not in OPERATIONS:
            raise InputError(f"{place}: the function {kind!r} is unknown.")
        arguments = [self._from_sympy(argument, place) for argument in node.args]
        function = OPERATIONS[operation]
        return reduce(function, arguments) if len(arguments) > 1 else function(*arguments)


def margins(condition: Term, place: str, negated: bool = False) -> list[Term]:
    """Return terms that are all at least 0 just where a condition holds, up to its boundary."""
    operation, parts = condition.operation, condition.arguments
    if operation in ("less", "less_equal"):
        return _at_most(*(parts[::-1] if negated else parts))
    if operation == "logical_not":
        return margins(parts[0], place, not negated)
    if operation not in ("logical_and", "logical_or"):
        raise InputError(
            f"{place} must be an inequality in the states, such as 'x <= 1', or several that are "
            "joined by 'and' or 'or'."
        )
    sides = [margins(part, place, negated) for part in parts]
    if (operation == "logical_and") != negated:
        return sides[0] + sides[1]
    return [apply("max", *(reduce(OPERATIONS["min"], side) for side in sides))]


def _at_most(small: Term, large: Term) -> list[Term]:
    """Return large - small, with an absolute value split into its two smooth sides."""
    if small.operation == "abs":
        return _at_most(small.arguments[0], large) + _at_most(-small.arguments[0], large)
    return [large - small]
