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
from kernelrl.models.symbolic.terms import OPERATIONS, Term, apply, as_term, in_order, variables

__all__ = ["Scope", "margins"]

MAX_OPERATIONS = 10_000  # in all of a system's formulas, with equal parts counted once
_SYMPY_NAMES = {"Mul": "multiply", "Pow": "power", "And": "logical_and", "Or": "logical_or"}
_SYMPY_NAMES |= {"LessThan": "less_equal", "StrictLessThan": "less", "ceiling": "ceil"}
_SYMPY_NAMES |= {"GreaterThan": "greater_equal", "StrictGreaterThan": "greater"}


class Scope:
    """The names that entries may use: the variables, and parameters as they come.

    `time` is among them if the task is `timed`, unless something else has that name.
    """

    def __init__(
        self, states: Sequence[Term], controls: Sequence[Term], others: Sequence[Term], timed: bool
    ) -> None:
        self.vectors = [[variable.value for variable in group] for group in (states, controls)]
        self.controls, [self.time] = list(controls), variables(["time"])
        earlier = variables(f"previous({name})" for name in self.vectors[1])
        self.previous = dict(zip(self.vectors[1], earlier, strict=True))
        self.names: dict[str, Term] = {"time": self.time} if timed else {}
        self.names |= {variable.value: variable for variable in [*states, *controls, *others]}
        self._checked: set[Term] = set()

    def term(self, entry: Any, place: str) -> Term:
        """Return an entry as a term."""
        if callable(entry) and not hasattr(entry, "free_symbols"):
            entry = self.trace(entry, place)
        try:
            if isinstance(entry, str):
                term = self._from_text(Expression(entry, place))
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

    def without_previous(self, entry: Any, place: str) -> Term:
        """Return an entry that may use anything but the controls' previous values."""
        term = self.term(entry, place)
        if not set(in_order([term])).isdisjoint(self.previous.values()):
            raise InputError(
                f"{place} may not use previous(), which only the cost can. For a dead time, give "
                "the control a delay."
            )
        return term

    def without_controls(self, entry: Any, place: str) -> Term:
        """Return an entry that may use anything but the controls."""
        term = self.without_previous(entry, place)
        for control in filter(set(in_order([term])).__contains__, self.controls):
            raise InputError(
                f"{place} may not use the controls, but it has {control.value}. Limit a control by "
                "its range and slew; or make it a state, with a new control as its rate."
            )
        return term

    def number(self, entry: Any, place: str) -> float:
        """Return an entry that may use parameters, but no variable."""
        term = self.term(entry, place)
        if term.operation != "number" or isinstance(entry, bool):
            raise InputError(f"{place} must be a constant number, not {entry!r}.")
        return term.value

    def trace(self, function: Callable[..., Any], place: str, vectors: bool = False) -> Any:
        """Call a function with the symbols that its arguments name; the first two may be x, u."""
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
        tables: list[Mapping[str, Any]] = [{"previous": self._before, **self.names}]
        if sympy:
            symbols = {name: sympy.Symbol(name) for name in self.names}
            tables.append({"previous": sympy.Function("previous"), **symbols})
        return tables

    def _before(self, control: Term) -> Term:
        if not any(control is known for known in self.controls):
            raise TypeError("previous() takes a control")
        return self.previous[control.value]

    def _argument_lists(
        self, function: Callable[..., Any], symbols: Mapping[str, Any], vectors: bool
    ) -> list[list[Any]]:
        parameters = inspect.signature(function).parameters.values()
        wanted = [p.name for p in parameters if p.default is p.empty]
        arrays = [np.array([symbols[name] for name in names], object) for names in self.vectors]
        positional = [*arrays[: len(wanted)], *(symbols[n] for n in wanted[2:] if n in symbols)]
        if vectors or not set(wanted) <= symbols.keys():
            return [positional]
        return [[symbols[name] for name in wanted], positional]

    def _from_text(self, text: Expression) -> Term:
        if "time" in text.names() and "time" not in self.names:
            raise text.error("the name 'time' is unknown, since the task has no horizon.")
        for name in text.names("previous"):
            if name not in self.previous:
                raise text.error(f"previous() takes a control, which {name!r} is not.")
        return text.evaluate(self.names, operations=OPERATIONS, previous_values=self.previous)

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
        function: Any = self._before if operation == "previous" else OPERATIONS.get(operation)
        if function is None:
            raise InputError(f"{place}: the function {kind!r} is unknown.")
        arguments = [self._from_sympy(argument, place) for argument in node.args]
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
