"""Turn the expressions of a compiled loop into the values of `operands`."""

import ast
import math
from collections.abc import Callable, Mapping
from functools import partial, reduce
from itertools import pairwise
from typing import Any

import numpy as np

from kernelrl.export.operands import Fresh, Scalar, as_scalar, binary, choice, is_constant, unary
from kernelrl.export.source import Source

__all__ = ["Scope", "evaluate", "library"]

_FUNCTIONS = "sqrt", "exp", "log", "floor", "ceil", "sin", "cos", "tanh"

#: The values of names, and what calls a function on values.
Scope = tuple[Mapping[str, Any], Callable[..., Any]]


def evaluate(node: ast.expr, scope: Scope) -> Any:
    """Return the value of an expression. Calls in it must not depend on their order."""
    (names, call), value = scope, partial(evaluate, scope=scope)
    match node:
        case ast.Constant():
            return node.value
        case ast.Name():
            return names[node.id]
        case ast.Attribute():
            return getattr(value(node.value), node.attr)
        case ast.Tuple():
            return tuple(map(value, node.elts))
        case ast.Subscript():
            return value(node.value)[value(node.slice)]
        case ast.UnaryOp():
            return unary(type(node.op), value(node.operand))
        case ast.BinOp(op=ast.Pow()):
            return call(pow, value(node.left), value(node.right))
        case ast.BinOp():
            return binary(type(node.op), value(node.left), value(node.right))
        case ast.BoolOp():
            return reduce(partial(binary, type(node.op)), map(value, node.values))
        case ast.Compare():
            pairs = zip(node.ops, pairwise(map(value, [node.left, *node.comparators])), strict=True)
            return reduce(partial(binary, ast.And), [binary(type(op), *pair) for op, pair in pairs])
        case ast.IfExp():
            if is_constant(test := value(node.test)):
                return value(node.body if test else node.orelse)
            return choice(test, value(node.body), value(node.orelse))
        case ast.Call(keywords=[]):
            return call(value(node.func), *map(value, node.args))
    raise NotImplementedError(f"there is no C for {ast.unparse(node)}")


def library(source: Source) -> dict[Any, Callable[..., Any]]:
    """Return what stands for the functions of Python and NumPy that loops may call."""

    def helper(stem: str, result: str, *operands: Any) -> Scalar:
        scalars = list(map(as_scalar, operands))
        element = "double" if any(s.element == "double" for s in scalars) else "long"
        parameters = ", ".join(f"{element} {name}" for name in "ab"[: len(scalars)])
        text = f"static {element} $name({parameters})\n{{\n    return {result};\n}}"
        return _called(source.function(stem, text), element, *scalars)

    def extreme(function: Any, stem: str, symbol: str, *operands: Any) -> Any:
        if all(map(is_constant, operands)):
            return function(operands)
        return reduce(partial(helper, stem, f"b {symbol} a ? b : a"), operands)

    def power(base: Any, exponent: Any) -> Any:
        if is_constant(base) and is_constant(exponent):
            return base**exponent
        if exponent in (2, 4, 8, 16):
            return helper(
                "square_of", "a * a", power(base, exponent // 2) if exponent > 2 else base
            )
        return _called("pow", "double", base, exponent)

    def absolute(x: Any) -> Scalar:
        real = as_scalar(x).element == "double"
        return _called("fabs", "double", x) if real else helper("size_of", "a < 0 ? -a : a", x)

    def whole(x: Any) -> Any:
        return int(x) if is_constant(x) else _called("(long)", "long", x)

    return {
        **{f: partial(_called, f.__name__, "long") for f in (math.isnan, math.isfinite)},
        int: whole,
        **{getattr(m, f): partial(_called, f, "double") for m in (np, math) for f in _FUNCTIONS},
        **{np.empty: _fresh, np.zeros: _fresh, np.int64: int, np.bool_: bool, len: len},
        min: partial(extreme, min, "lesser_of", "<"),
        max: partial(extreme, max, "greater_of", ">"),
        pow: power,
        abs: absolute,
    }


def _called(function: str, element: str, *operands: Any) -> Scalar:
    return Scalar(f"{function}({', '.join(as_scalar(x).code for x in operands)})", element)


def _fresh(shape: Any, dtype: Any = float) -> Fresh:
    sizes = tuple(map(int, shape if isinstance(shape, tuple) else (shape,)))
    return Fresh("double" if np.dtype(dtype).kind == "f" else "long", sizes)
