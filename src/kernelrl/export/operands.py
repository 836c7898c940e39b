"""The values of a loop that is being translated to C, and arithmetic on them.

A value is a Python constant, a `Scalar`, a `View`, a `Struct` or a tuple of values. Every shape is
known, so whatever depends only on shapes and constants is worked out here and leaves no C behind.
"""

import ast
import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kernelrl.export.source import CArray, literal

__all__ = [
    "Fresh",
    "Scalar",
    "Struct",
    "View",
    "as_scalar",
    "binary",
    "choice",
    "is_constant",
    "symbol",
    "unary",
]

# How tightly C's operators bind.
_CHOICE, _LOGIC, _COMPARISON, _SUM, _PRODUCT, _PREFIX, _ATOM = range(7)
_OPERATORS: dict[type, tuple[str, int, Callable[..., Any]]] = {
    ast.Add: ("+", _SUM, operator.add),
    ast.Sub: ("-", _SUM, operator.sub),
    ast.Mult: ("*", _PRODUCT, operator.mul),
    ast.Div: ("/", _PRODUCT, operator.truediv),
    ast.FloorDiv: ("/", _PRODUCT, operator.floordiv),  # of counts, which are not negative
    ast.Mod: ("%", _PRODUCT, operator.mod),
    ast.Pow: ("", _PRODUCT, operator.pow),
    ast.Lt: ("<", _COMPARISON, operator.lt),
    ast.LtE: ("<=", _COMPARISON, operator.le),
    ast.Gt: (">", _COMPARISON, operator.gt),
    ast.GtE: (">=", _COMPARISON, operator.ge),
    ast.Eq: ("==", _COMPARISON, operator.eq),
    ast.NotEq: ("!=", _COMPARISON, operator.ne),
    ast.And: ("&&", _LOGIC, lambda a, b: a and b),
    ast.Or: ("||", _LOGIC, lambda a, b: a or b),
    ast.BitOr: ("|", _LOGIC, operator.or_),
}


@dataclass(frozen=True)
class Scalar:
    """A C expression of the type "long", which also serves for truth values, or "double"."""

    code: str
    element: str
    level: int = _ATOM

    def at(self, level: int) -> str:
        """Return the code as an operand that must bind at least this tightly."""
        return self.code if self.level >= level else f"({self.code})"


@dataclass(frozen=True)
class View:
    """A contiguous array that starts `offset` entries after the pointer `base`."""

    base: str
    element: str
    shape: tuple[int, ...]
    constant: bool = False
    offset: Any = 0
    shared: bool = False  # a table of the file, which every function can name

    @classmethod
    def of(cls, table: CArray) -> "View":
        return cls(table.name, table.element, table.shape, constant=True, shared=True)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, indices: Any) -> "View | Scalar":
        """Return an entry, or with fewer indices a part."""
        view = self
        for index in indices if isinstance(indices, tuple) else (indices,):
            index = index + len(view) if is_constant(index) and index < 0 else index
            step = binary(ast.Mult, index, math.prod(view.shape[1:]))
            view = replace(view, shape=view.shape[1:], offset=binary(ast.Add, view.offset, step))
        if view.shape:
            return view
        entry = f"{view.base}[{as_scalar(view.offset).code}]"
        wide = "double" if self.element in ("float", "double") else "long"
        narrow = wide != self.element
        return Scalar(f"({wide}){entry}", wide, _PREFIX) if narrow else Scalar(entry, wide)

    @property
    def code(self) -> str:
        """The address of the first entry."""
        offset = as_scalar(self.offset).at(_PRODUCT)
        return self.base if self.offset == 0 else f"{self.base} + {offset}"

    def pointer(self, name: str) -> str:
        """Return the declaration of a pointer to such entries."""
        return f"{'const ' * self.constant}{self.element} *{name}"


@dataclass(frozen=True)
class Fresh:
    """An array that has been asked for and has no name yet."""

    element: str
    shape: tuple[int, ...]


class Struct:
    """A record, whose attributes are values. Functions that use it take the `parameter`, if any."""

    def __init__(self, fields: Mapping[str, Any], parameter: tuple[str, str] | None = None) -> None:
        vars(self).update(fields, parameter=parameter)

    parameter: tuple[str, str] | None  # a name and its declaration


def is_constant(value: Any) -> bool:
    """Return whether this is a number that is known now."""
    return isinstance(value, int | float | np.number | np.bool_)


def as_scalar(value: Any) -> Scalar:
    """Return a scalar unchanged, or a constant as one."""
    if isinstance(value, Scalar):
        return value
    if not is_constant(value):
        raise NotImplementedError(f"{value!r} is not a number")
    level = _PREFIX if value < 0 else _ATOM
    if isinstance(value, float):
        return Scalar(literal(value), "double", level)
    return Scalar(str(int(value)), "long", level)


def unary(kind: type, value: Any) -> Any:
    """Return `-value` or `not value`."""
    if kind not in (ast.USub, ast.Not):
        raise NotImplementedError(f"there is no C for {kind.__name__}")
    negate = kind is ast.USub
    if is_constant(value):
        return -value if negate else not value
    if negate:
        return Scalar(f"-{value.at(_ATOM)}", value.element, _PREFIX)
    return Scalar(f"!{value.at(_ATOM)}", "long", _COMPARISON)


def binary(kind: type, left: Any, right: Any) -> Any:
    """Return the result of one of Python's operators."""
    sign, level, fold = _OPERATORS[kind]
    if is_constant(left) and is_constant(right):
        return fold(left, right)
    if kind in (ast.And, ast.Or) and is_constant(left):
        return fold(left, right)
    for one, other in (left, right), (right, left):
        if type(one) is int and (kind, one) in ((ast.Add, 0), (ast.Mult, 1)):
            return other
    if not sign:
        raise NotImplementedError(f"{kind.__name__} needs constants")
    a, b = as_scalar(left), as_scalar(right)
    if kind in (ast.FloorDiv, ast.Mod) and _wider(a, b) == "double":
        raise NotImplementedError(f"{kind.__name__} needs whole numbers")
    if kind is ast.Div and a.element == b.element == "long":
        a = Scalar(f"(double){a.at(_ATOM)}", "double", _PREFIX)
    element = _wider(a, b) if level >= _SUM else "long"
    least = _SUM if kind is ast.BitOr else level + 1  # compilers warn of subtler nesting
    return Scalar(f"{a.at(level if level >= _SUM else least)} {sign} {b.at(least)}", element, level)


def symbol(kind: type) -> str:
    """Return C's sign for one of Python's operators."""
    return _OPERATORS[kind][0]


def choice(test: Scalar, yes: Any, no: Any) -> Any:
    """Return `yes if test else no`, for numbers, arrays with like rows, or tuples of them."""
    if isinstance(yes, tuple):
        return tuple(choice(test, a, b) for a, b in zip(yes, no, strict=True))
    if isinstance(yes, View):
        if (yes.element, yes.shape[1:]) != (no.element, no.shape[1:]):
            raise NotImplementedError("a choice needs arrays whose rows are alike")
        base = f"({test.at(_LOGIC)} ? {yes.code} : {no.code})"
        return View(base, yes.element, yes.shape, yes.constant or no.constant, Scalar("0", "long"))
    a, b = as_scalar(yes), as_scalar(no)
    return Scalar(f"{test.at(_LOGIC)} ? {a.at(_LOGIC)} : {b.at(_LOGIC)}", _wider(a, b), _CHOICE)


def _wider(a: Scalar, b: Scalar) -> str:
    return "double" if "double" in (a.element, b.element) else "long"
