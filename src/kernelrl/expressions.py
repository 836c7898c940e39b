"""The expression language of system files and of the options that describe a log.

Text is parsed by Python's `ast`, checked against a whitelist and turned into a tree of named
operations. Nothing is ever executed: `Expression.evaluate` walks the tree with a table of
functions, so the same tree can yield arrays, symbols or C.
"""

import ast
import keyword
import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise
from typing import Any

import numpy as np

from kernelrl.errors import InputError, suggestion

__all__ = ["CONSTANTS", "FUNCTIONS", "NUMPY", "Expression", "Node", "check_length"]

MAX_LENGTH = 20_000
MAX_DEPTH = 200

CONSTANTS = {"pi": math.pi, "true": 1.0, "false": 0.0}

_ONE_ARGUMENT = "sin cos tan asin acos atan sinh cosh tanh exp log log10 sqrt abs sign floor ceil"
#: What users may call, with the number of arguments. `min` and `max` also take more.
FUNCTIONS = dict.fromkeys(_ONE_ARGUMENT.split(), 1) | {
    **dict.fromkeys(["atan2", "hypot", "min", "max"], 2),
    **dict.fromkeys(["clip", "where"], 3),
}
_OPERATORS: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "subtract",
    ast.Mult: "multiply",
    ast.Div: "divide",
    ast.Pow: "power",
    ast.Mod: "mod",
    ast.USub: "negative",
    ast.UAdd: "positive",
    ast.Not: "logical_not",
    ast.And: "logical_and",
    ast.Or: "logical_or",
    ast.Lt: "less",
    ast.LtE: "less_equal",
    ast.Gt: "greater",
    ast.GtE: "greater_equal",
    ast.Eq: "equal",
    ast.NotEq: "not_equal",
}
_TOKEN = re.compile(r"""'[^']*'|"[^"]*"|`(?P<quoted>[^`]+)`|(?P<word>\b[^\W\d]\w*)|\s""")
_SHIFTS = ("next", "previous")
_SYNTAX = {"and", "or", "not", "if", "else", "for", "in", "is", "True", "False"}
_RESERVED = set(keyword.kwlist) - _SYNTAX
_INSTEAD: dict[type, str] = {ast.BitXor: "**", ast.BitAnd: "and", ast.BitOr: "or"}


def _on_arrays(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make truth values 0.0 and 1.0, so that they add and negate as numbers do."""

    def call(*arguments: Any) -> Any:
        with np.errstate(all="ignore"):
            return np.asarray(function(*arguments), dtype=np.float64)

    return call


#: Every operation, on arrays. A table for another kind of value has the same keys.
NUMPY: dict[str, Callable[..., Any]] = {
    name: _on_arrays(getattr(np, {"min": "minimum", "max": "maximum"}.get(name, name)))
    for name in [*FUNCTIONS, *_OPERATORS.values()]
} | {"number": float, "text": str}


@dataclass(frozen=True)
class Node:
    """An operation on `arguments`, or a leaf with a `value`.

    The leaves are "number", "text", "name", "next" and "previous".
    """

    operation: str
    arguments: tuple["Node", ...] = ()
    value: Any = None

    def walk(self) -> Iterator["Node"]:
        """Yield this node and all below it."""
        yield self
        for argument in self.arguments:
            yield from argument.walk()


def check_length(text: str, place: str) -> None:
    if len(text) > MAX_LENGTH:
        raise InputError(
            f"{place}: an expression may have at most {MAX_LENGTH:,} characters. Give its "
            "parts names, as parameters of a system or columns of a log."
        )


class Expression:
    """A checked expression. `place` says where the text came from, and starts every message.

    A name that is not a Python identifier goes between backticks, as in `` `flow rate` > 2 ``.
    """

    def __init__(self, text: str, place: str = "expression") -> None:
        self.text, self.place = text, place
        check_length(text, place)
        self._quoted: dict[str, str] = {}
        source = _TOKEN.sub(self._for_python, text)
        try:
            tree = ast.parse(source.replace("\n", " ").strip(), mode="eval")
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            raise self.error(f"it cannot be read ({getattr(error, 'msg', error)}).") from None
        self.root = self._convert(tree.body, 0)
        for node in (Node("", (self.root,)), *self.root.walk()):
            kinds = {argument.operation for argument in node.arguments}
            compares = node.operation in ("equal", "not_equal") and kinds & {"name", *_SHIFTS}
            if "text" in kinds and not compares:
                raise self.error("text can only be compared with a column, by == or !=.")

    def names(self, kind: str = "name") -> list[str]:
        """Return the bare names in order of first use, or those inside "next" or "previous"."""
        return list(dict.fromkeys(n.value for n in self.root.walk() if n.operation == kind))

    def evaluate(
        self,
        values: Mapping[str, Any],
        next_values: Mapping[str, Any] | None = None,
        operations: Mapping[str, Callable[..., Any]] = NUMPY,
        previous_values: Mapping[str, Any] | None = None,
    ) -> Any:
        """Return the expression's value. A name in `values` hides a constant of that name."""

        def visit(node: Node) -> Any:
            if node.operation in ("number", "text"):
                return operations[node.operation](node.value)
            if node.operation == "name":
                return look_up(node.value, values)
            if node.operation in _SHIFTS:
                shifted = next_values if node.operation == "next" else previous_values
                if shifted is None:
                    raise self.error(f"{node.operation}() has no meaning here.")
                return look_up(node.value, shifted)
            arguments = list(map(visit, node.arguments))
            try:
                return operations[node.operation](*arguments)
            except TypeError:
                if not any(np.asarray(argument).dtype.kind == "U" for argument in arguments):
                    raise
                raise self.error("text is mixed with numbers.") from None

        def look_up(name: str, known: Mapping[str, Any]) -> Any:
            if name in known:
                return known[name]
            if name in CONSTANTS:
                return operations["number"](CONSTANTS[name])
            raise self.error(f"the name {name!r} is unknown.{suggestion(name, known)}")

        return visit(self.root)

    def error(self, cause: str) -> InputError:
        """Return an error that names the place and quotes the text."""
        shown = self.text if len(self.text) <= 200 else self.text[:200] + "..."
        return InputError(f"{self.place}: in {shown!r}, {cause}")

    def _for_python(self, token: re.Match[str]) -> str:
        """Hide a name that Python would refuse, as `lambda`, or respell, as `µ`."""
        name = token["quoted"] or token["word"]
        if not name or (token["word"] and name.isascii() and name not in _RESERVED):
            return " " if token[0].isspace() else token[0]
        stand_in = f"__quoted_{len(self._quoted)}__"
        self._quoted[stand_in] = name
        return f" {stand_in} "

    def _convert(self, node: ast.AST, depth: int) -> Node:
        if depth > MAX_DEPTH:
            raise self.error(
                f"operations are nested more than {MAX_DEPTH} deep. Group a long sum's terms in "
                "parentheses."
            )

        def below(*nodes: ast.AST) -> tuple[Node, ...]:
            return tuple(self._convert(child, depth + len(nodes)) for child in nodes)

        match node:
            case ast.Constant(value=str(text)):
                return Node("text", value=text)
            case ast.Constant(value=int(number) | float(number)):
                if not abs(number) < 1e308:
                    raise self.error("a number is too large.")
                return Node("number", value=float(number))
            case ast.Name(id=name):
                return Node("name", value=self._quoted.get(name, name))
            case ast.UnaryOp(op=operator, operand=operand):
                return Node(self._operator(operator), below(operand))
            case ast.BinOp(left=left, op=operator, right=right):
                sides = self._convert(left, depth + 1), self._convert(right, depth + 1)
                return Node(self._operator(operator), sides)
            case ast.BoolOp(op=operator, values=operands):
                return _chain(self._operator(operator), below(*operands))
            case ast.Compare(left=left, ops=operators, comparators=others):
                terms = below(left, *others)
                if any(n.operation == "logical_and" for term in terms[1:-1] for n in term.walk()):
                    raise self.error("a chain of comparisons is inside another; write it out.")
                pairs = zip(operators, pairwise(terms), strict=True)
                return _chain("logical_and", tuple(Node(self._operator(o), p) for o, p in pairs))
            case ast.IfExp(test=test, body=body, orelse=otherwise):
                return Node("where", below(test, body, otherwise))
            case ast.Call(func=ast.Name(id=name), args=arguments, keywords=[]):
                return self._call(name, below(*arguments))
        raise self.error(f"this is not plain mathematics: {type(node).__name__} is not allowed.")

    def _operator(self, operator: ast.AST) -> str:
        kind = type(operator)
        if kind not in _OPERATORS:
            remedy = f"; write {_INSTEAD[kind]!r} instead" if kind in _INSTEAD else ""
            raise self.error(f"the operator {kind.__name__} is not allowed{remedy}.")
        return _OPERATORS[kind]

    def _call(self, name: str, arguments: tuple[Node, ...]) -> Node:
        if name in _SHIFTS:
            if [argument.operation for argument in arguments] != ["name"]:
                raise self.error(f"{name}() takes one name.")
            return Node(name, value=arguments[0].value)
        if name not in FUNCTIONS:
            raise self.error(f"the function {name!r} is unknown.{suggestion(name, FUNCTIONS)}")
        if name in ("min", "max") and len(arguments) > 2:
            return _chain(name, arguments)
        if len(arguments) != FUNCTIONS[name]:
            raise self.error(f"{name}() takes {FUNCTIONS[name]} argument(s), not {len(arguments)}.")
        return Node(name, arguments)


def _chain(operation: str, operands: tuple[Node, ...]) -> Node:
    return reduce(lambda left, right: Node(operation, (left, right)), operands)
