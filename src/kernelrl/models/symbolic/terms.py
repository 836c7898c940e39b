"""Formulas as a graph of primitive operations, in which equal subformulas are one object.

Sharing keeps a Runge-Kutta step and its derivatives linear in the size of the model, where a tree
would grow exponentially. Constants fold as terms are built. Truth values are 0.0 and 1.0.
"""

import math
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from functools import partial
from numbers import Real
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from kernelrl.expressions import NUMPY

__all__ = [
    "OPERATIONS",
    "PRIMITIVES",
    "Term",
    "apply",
    "as_term",
    "dot",
    "in_order",
    "rewrite",
    "substitute",
    "variables",
    "wrapped",
]

_UNARY = "negative abs sqrt floor exp log sin cos tan asin acos atan sinh cosh tanh logical_not"
_BINARY = "add subtract multiply divide power atan2 min max less less_equal equal"
#: The operations that terms and programs are made of, with their numbers of arguments.
PRIMITIVES = {
    **dict.fromkeys(_UNARY.split(), 1),
    **dict.fromkeys([*_BINARY.split(), "logical_and", "logical_or"], 2),
    "where": 3,
}
_NUMPY_NAMES = {
    **{f"arc{name[1:]}": name for name in ("asin", "acos", "atan", "atan2")},
    **{"absolute": "abs", "fabs": "abs", "minimum": "min", "maximum": "max", "remainder": "mod"},
}
_LARGEST_PRODUCT = 16  # whole powers up to this are multiplied out
_known: WeakValueDictionary[tuple[Any, ...], "Term"] = WeakValueDictionary()


def _operator(name: str, reflected: bool = False) -> Callable[..., "Term"]:
    def method(*operands: Any) -> "Term":
        if any(isinstance(operand, np.ndarray) for operand in operands):
            return NotImplemented
        return apply(name, *(operands[::-1] if reflected else operands))

    return method


class Term:
    """A primitive applied to `arguments`, or a "number" or "variable" with a `value`.

    Terms take Python's operators and NumPy's functions, so plain code can be traced with them.
    """

    __slots__ = ("__weakref__", "arguments", "operation", "value")

    def __init__(self, operation: str, arguments: tuple["Term", ...], value: Any = None) -> None:
        self.operation, self.arguments, self.value = operation, arguments, value

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __pow__, __rpow__ = _operator("power"), _operator("power", True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", True)
    __neg__, __pos__, __abs__ = _operator("negative"), _operator("positive"), _operator("abs")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __and__, __or__ = _operator("logical_and"), _operator("logical_or")
    __invert__ = _operator("logical_not")

    def __bool__(self) -> bool:
        raise TypeError(
            "a symbol is neither true nor false; use np.where, np.minimum, np.maximum, np.clip, "
            "& and | in place of if, min, max, and and or"
        )

    def __float__(self) -> float:
        raise TypeError("a symbol is not a number; use NumPy's functions (np.sin), not math's")

    def __array_ufunc__(self, function: np.ufunc, method: str, *operands: Any, **_: Any) -> Any:
        name = _NUMPY_NAMES.get(function.__name__, function.__name__)
        if method != "__call__" or name not in OPERATIONS:
            return NotImplemented
        return _elementwise(name, operands)

    def __array_function__(self, function: Any, _: Any, operands: Any, options: Any) -> Any:
        if function.__name__ in ("where", "clip") and not options:
            return _elementwise(function.__name__, operands)
        return function.__wrapped__(*operands, **options)

    def __getattr__(self, name: str) -> Callable[..., "Term"]:
        """Serve np.sin and the like on arrays of terms, which call a method of that name."""
        if _NUMPY_NAMES.get(name, name) not in OPERATIONS:
            raise AttributeError(name)
        return partial(apply, _NUMPY_NAMES.get(name, name), self)

    def equals(self, number: float) -> bool:
        """Return whether this term is that constant."""
        return self.operation == "number" and self.value == number


def _elementwise(name: str, operands: Sequence[Any]) -> Any:
    boxed = [np.array(operand, dtype=object) for operand in operands]
    return np.frompyfunc(partial(apply, name), len(boxed), 1)(*boxed)


def as_term(value: Any) -> Term:
    """Return a term unchanged, or a number as a term."""
    if isinstance(value, Term):
        return value
    if not isinstance(value, Real | np.bool_):
        raise TypeError(f"a single number or formula was expected, not {type(value).__name__}")
    return _known.setdefault((float(value).hex(),), Term("number", (), float(value)))


def variables(names: Iterable[str] | int) -> list[Term]:
    """Return new variables with these names, or this many."""
    labels = map(str, range(names)) if isinstance(names, int) else names
    return [Term("variable", (), label) for label in labels]


def apply(operation: str, *operands: Any) -> Term:
    """Return any operation of the expression language, on terms or numbers."""
    arguments = tuple(map(as_term, operands))
    if operation in _COMPOSITES:
        return _COMPOSITES[operation](*arguments)
    if all(argument.operation == "number" for argument in arguments):
        return as_term(float(NUMPY[operation](*(argument.value for argument in arguments))))
    simpler = _simplified(operation, *arguments)
    if simpler is not None:
        return simpler
    return _known.setdefault((operation, *map(id, arguments)), Term(operation, arguments))


def _simplified(operation: str, a: Term, *others: Term) -> Term | None:
    b = others[0] if others else a
    match operation:
        case "add" if a.equals(0) or b.equals(0):
            return b if a.equals(0) else a
        case "subtract" if a.equals(0) or b.equals(0):
            return -b if a.equals(0) else a
        case "subtract" if a is b:
            return as_term(0)
        case "multiply" | "divide" if a.equals(0) or b.equals(1):
            return a
        case "multiply" if a.equals(1) or b.equals(0):
            return b
        case "divide" if b.operation == "number" and b.value != 0:
            return a * (1 / b.value)
        case "negative" if a.operation == "negative":
            return a.arguments[0]
        case "where" if a.operation == "number" or b is others[1]:
            return others[1] if a.equals(0) else b
        case "power" if b.equals(0.5):
            return apply("sqrt", a)
        case "power" if b.operation == "number" and b.value % 1 == 0:
            return _whole_power(a, int(b.value)) if abs(b.value) <= _LARGEST_PRODUCT else None
    return None


def _whole_power(base: Term, exponent: int) -> Term:
    if exponent <= 0:
        return 1 / _whole_power(base, -exponent) if exponent else as_term(1)
    root = _whole_power(base, exponent // 2)
    return root * root * (base if exponent % 2 else 1)


_COMPOSITES: dict[str, Callable[..., Term]] = {
    "positive": lambda a: a,
    "square": lambda a: a * a,
    "greater": lambda a, b: apply("less", b, a),
    "greater_equal": lambda a, b: apply("less_equal", b, a),
    "not_equal": lambda a, b: ~apply("equal", a, b),
    "sign": lambda a: (a > 0) - (a < 0),
    "ceil": lambda a: -apply("floor", -a),
    "mod": lambda a, b: a - b * apply("floor", a / b),
    "log10": lambda a: apply("log", a) / math.log(10),
    "hypot": lambda a, b: apply("sqrt", a * a + b * b),
    "clip": lambda a, low, high: apply("min", apply("max", a, low), high),
}

#: The table with which `Expression.evaluate` builds terms.
OPERATIONS: dict[str, Callable[..., Term]] = {
    name: partial(apply, name) for name in [*PRIMITIVES, *_COMPOSITES]
} | {"number": as_term, "text": as_term}


def dot(left: Iterable[Any], right: Iterable[Any]) -> Term:
    """Return the sum of the products of two equally long lists of terms or numbers."""
    return sum((as_term(a) * b for a, b in zip(left, right, strict=True)), as_term(0))


def wrapped(angle: Term, low: float, high: float) -> Term:
    """Return a periodic term brought into the range that is its period."""
    return angle - (high - low) * apply("floor", (angle - low) / (high - low))


def in_order(terms: Sequence[Term], known: Container[Term] = ()) -> list[Term]:
    """Return these terms and all below them down to `known` ones, each after its arguments."""
    ordered: dict[Term, None] = {}
    waiting = list(terms)[::-1]
    while waiting:
        missing = [a for a in waiting[-1].arguments if a not in ordered and a not in known]
        if missing:
            waiting += missing[::-1]
        else:
            ordered[waiting.pop()] = None
    return list(ordered)


def substitute(terms: Sequence[Term], replacements: Mapping[Term, Any]) -> list[Term]:
    """Return the terms with some variables replaced by terms or numbers."""
    return rewrite(terms, {}, {old: as_term(value) for old, value in replacements.items()})


def rewrite(
    terms: Sequence[Term],
    operations: Mapping[str, Callable[..., Term]],
    replacements: Mapping[Term, Term] = {},
) -> list[Term]:
    """Return the terms rebuilt, with other functions in place of some operations."""
    new, table = dict(replacements), {**OPERATIONS, **operations}
    for term in in_order(terms):
        if term not in new:
            below = [new[argument] for argument in term.arguments]
            new[term] = table[term.operation](*below) if below else term
    return [new[term] for term in terms]
