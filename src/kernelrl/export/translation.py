"""Translate the loops that Numba compiles into C, so that their algorithms are written only once.

The loops must be plain: numbers, whole or partial indexing, tuples, records, `range` loops,
branches, calls of other such loops, and `np.empty` or `np.zeros` of shapes that follow from the
arguments' shapes. Anything else raises NotImplementedError. Arrays go on the stack. A function that
returns a tuple is inlined, and may return only at its end.
"""

import ast
import builtins
import inspect
import math
import re
from collections import ChainMap, Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

from kernelrl.export.evaluation import evaluate, library
from kernelrl.export.operands import (
    Fresh,
    Scalar,
    Struct,
    View,
    as_scalar,
    binary,
    is_constant,
    symbol,
)
from kernelrl.export.source import Source, block, unique

__all__ = ["Translator"]

_INDIRECT = re.compile(r"\[|->|\w\(")  # reads memory or calls a function


class Translator:
    """Defines loops in a source. `substitutes` maps functions to what is called in their place."""

    def __init__(self, source: Source, substitutes: Mapping[Any, Callable[..., Any]]) -> None:
        self.source, self.substitutes = source, {**library(source), **substitutes}

    def call(self, loop: Any, *arguments: Any) -> Scalar:
        """Define a loop for these constants, and views and scalars like these; return its call."""
        tree, function = _parsed(loop), _Function(self)
        passed: list[tuple[str, str, str]] = []

        def parameter(stem: str, value: Any) -> Any:
            if isinstance(value, tuple):
                return _like(value, [parameter(f"{stem}{i}", x) for i, x in enumerate(value)])
            if isinstance(value, Struct):
                if value.parameter:
                    passed.append((function.name(value.parameter[0]), *value.parameter[::-1]))
                return value
            if is_constant(value) or (
                isinstance(value, View) and value.shared and not value.offset
            ):
                return value
            name = function.name(stem)
            if isinstance(value, View):
                passed.append((name, value.pointer(name), value.code))
                return replace(value, base=name, offset=0, shared=False)
            passed.append((name, f"{value.element} {name}", value.code))
            return Scalar(name, value.element)

        names = [argument.arg for argument in tree.args.args]
        given = [parameter(*pair) for pair in zip(names, arguments, strict=True)]
        body = function.text(_Frame(function, loop, given).lines(tree.body))
        used = [entry for entry in passed if re.search(rf"\b{entry[0]}\b", body)]
        summary = (ast.get_docstring(tree) or "").partition("\n")[0]
        head = f"static {function.result} $name({', '.join(e[1] for e in used) or 'void'})"
        text = f"/* {summary} */\n" * (bool(summary) and summary.isascii()) + f"{head}\n{body}"
        name = self.source.function(f"do_{tree.name.lstrip('_')}", text)
        return Scalar(f"{name}({', '.join(entry[2] for entry in used)})", function.result)


class _Function:
    """The variables and the result type of one C function."""

    def __init__(self, translator: Translator) -> None:
        self.translator, self.result = translator, "void"
        self.declarations: dict[str, str] = {}

    def name(self, stem: str) -> str:
        name = unique(stem, self.declarations)
        self.declarations[name] = ""
        return name

    def declare(self, stem: str, like: Scalar | View | Fresh) -> Any:
        name = self.name(stem)
        if isinstance(like, Fresh):
            self.declarations[name] = (
                f"{like.element} {name}[{math.prod(like.shape) or 1}] = {{0}};"
            )
            return View(name, like.element, like.shape)
        if isinstance(like, View):
            self.declarations[name] = f"{like.pointer(name)} = 0;"
            return replace(like, base=name, offset=0, shared=False)
        self.declarations[name] = f"{like.element} {name} = 0;"
        return Scalar(name, like.element)

    def text(self, lines: list[str]) -> str:
        """Return the body, with the declarations that it needs, and no warning of the unread."""
        body = "\n".join(lines)
        uses = Counter(re.findall(r"\w+", body))
        stores = Counter(re.findall(r"^ *(\w+)(?:\[.*\])? [-+*/]?= ", body, re.MULTILINE))
        declared = {name: line for name, line in self.declarations.items() if line and uses[name]}
        unread = [f"(void){name};" for name in declared if uses[name] == stores[name]]
        return f"{{\n{block([*declared.values(), *unread, *lines])}\n}}"


class _Frame:
    """The names of one Python function, whose statements become lines of a C function."""

    def __init__(self, function: _Function, loop: Any, arguments: list[Any]) -> None:
        tree, self.function = _parsed(loop), function
        self.locals = {a.arg: value for a, value in zip(tree.args.args, arguments, strict=True)}
        self.names = ChainMap(self.locals, _plain(loop).__globals__, vars(builtins))
        self.stores, self.variables = _stores(tree), set(self.locals)
        self.pending: list[str] = []

    def value(self, node: ast.expr) -> Any:
        return evaluate(node, (self.names, self._call))

    def lines(self, statements: list[ast.stmt]) -> list[str]:
        lines: list[str] = []
        for statement in statements:
            outer, self.pending = self.pending, []
            own = list(self._statement(statement))
            lines, self.pending = [*lines, *self.pending, *own], outer
        return lines

    def _call(self, callee: Any, *arguments: Any) -> Any:
        translator = self.function.translator
        if callee in translator.substitutes:
            return translator.substitutes[callee](*arguments)
        if hasattr(callee, "_fields"):  # a named tuple
            return callee(*arguments)
        match _parsed(callee).body:
            case [*statements, ast.Return(value=ast.expr() as result)] if _is_tuple(result, callee):
                frame = _Frame(self.function, callee, list(arguments))
                self.pending += frame.lines(statements)
                return frame.value(result)
        # Passing constants at run time lets all calls share one definition.
        return translator.call(callee, *(as_scalar(a) if is_constant(a) else a for a in arguments))

    def _statement(self, node: ast.stmt) -> Iterator[str]:
        match node:
            case ast.Expr(value=ast.Constant()):
                pass
            case ast.Expr():
                yield f"{self.value(node.value).code};"
            case ast.Assign():
                for target, given in zip(node.targets, [node.value, *node.targets], strict=False):
                    yield from self._assign(target, self.value(given))
            case ast.AugAssign():
                old, change = self.value(node.target), self.value(node.value)
                new = binary(type(node.op), old, change)
                if new is not old and isinstance(old, Scalar) and self._is_stored(node.target, new):
                    yield f"{old.code} {symbol(type(node.op))}= {as_scalar(change).code};"
                else:
                    yield from self._assign(node.target, new)
            case ast.If():
                yield from self._branch(node)
            case ast.For(iter=ast.Call(func=ast.Name(id="range"), args=bounds), orelse=[]):
                yield from self._loop(node, *map(self.value, bounds))
            case ast.While(orelse=[]):
                test = as_scalar(self.value(node.test))
                yield from (f"while ({test.code}) {{", block(self.lines(node.body)), "}")
            case ast.Break() | ast.Continue() | ast.Return(value=None):
                yield f"{ast.unparse(node)};"
            case ast.Return(value=ast.expr() as result):
                scalar = as_scalar(self.value(result))
                if self.function.result != "double":
                    self.function.result = scalar.element
                yield f"return {scalar.code};"
            case _:
                raise NotImplementedError(f"there is no C for {ast.unparse(node)}")

    def _is_stored(self, target: ast.expr, new: Scalar) -> bool:
        """Return whether a target is a place in C that can hold this value."""
        named = not isinstance(target, ast.Name) or target.id in self.variables
        return named and self.value(target).element == new.element

    def _branch(self, node: ast.If) -> Iterator[str]:
        if is_constant(test := self.value(node.test)):
            yield from self.lines(node.body if test else node.orelse)
            return
        yield from (f"if ({test.code}) {{", block(self.lines(node.body)))
        if node.orelse:
            yield from ("} else {", block(self.lines(node.orelse)))
        yield "}"

    def _loop(self, node: ast.For, *bounds: Any) -> Iterator[str]:
        start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
        if is_constant(start) and is_constant(stop) and not range(start, stop, step):
            return
        if isinstance(stop, Scalar) and (_INDIRECT.search(stop.code) or self._moves(node)):
            stop = yield from self._held(stop)
        assert isinstance(node.target, ast.Name)
        counter = self._variable(node.target.id, as_scalar(start))
        test = binary(ast.Lt if step > 0 else ast.Gt, counter, stop).code
        advance = counter.code + {1: "++", -1: "--"}.get(step, f" += {step}")
        yield f"for ({counter.code} = {as_scalar(start).code}; {test}; {advance}) {{"
        yield from (block(self.lines(node.body)), "}")

    @staticmethod
    def _moves(node: ast.For) -> bool:
        """Return whether a loop assigns to a name in its own range."""
        named = {n.id for n in ast.walk(node.iter) if isinstance(n, ast.Name)}
        return bool(named & _stores(node).keys())

    def _assign(self, target: ast.expr, value: Any) -> Iterator[str]:
        """Assign as Python does: every value is worked out before the first is stored."""
        pairs = []
        written: set[str] = set()  # variables, and "[" for any array
        for leaf, part in _unpacked(target, value):
            if isinstance(part, Scalar) and written & set(re.findall(r"\w+|\[", part.code)):
                part = yield from self._held(part)
            pairs.append((leaf, part))
            old = self.locals.get(leaf.id) if isinstance(leaf, ast.Name) else Scalar("[", "")
            written |= {old.code} if isinstance(old, Scalar) else set()
        for leaf, part in pairs:
            match leaf:
                case ast.Name(id="_"):
                    pass
                case ast.Name():
                    yield from self._bind(leaf.id, part)
                case ast.Subscript(slice=ast.Slice(lower=None, upper=None, step=None)):
                    view, k = self.value(leaf.value), self.function.declare("k", as_scalar(0))
                    size = math.prod(view.shape)
                    entry = f"{replace(view, shape=(size,))[k].code} = {as_scalar(part).code}"
                    yield f"for ({k.code} = 0; {k.code} < {size}; {k.code}++) {entry};"
                case _:
                    yield f"{self.value(leaf).code} = {as_scalar(part).code};"

    def _bind(self, name: str, value: Any) -> Iterator[str]:
        once = self.stores[name] == 1 and name not in self.variables
        if once and (settled := self._settled(name, value)) is not None:
            self.locals[name] = settled
            return
        value = value if isinstance(value, View) else as_scalar(value)
        yield f"{self._variable(name, value).code} = {value.code};"

    def _settled(self, name: str, value: Any) -> Any:
        """Return a value that the name can stand for without a variable, or else None."""
        if isinstance(value, tuple):
            parts = [self._settled(f"{name}{i}", part) for i, part in enumerate(value)]
            return None if any(part is None for part in parts) else _like(value, parts)
        if isinstance(value, Fresh):
            return self.function.declare(name, value)
        fixed = is_constant(value) or (isinstance(value, View) and is_constant(value.offset))
        return value if fixed else None

    def _variable(self, name: str, like: Scalar | View) -> Any:
        if name not in self.variables:
            self.locals[name] = self.function.declare(name, like)
            self.variables.add(name)
        variable = self.locals[name]
        if like.element == "double" != variable.element:
            raise NotImplementedError(f"{name} starts as a whole number and becomes a real one")
        return variable

    def _held(self, value: Scalar) -> Any:
        variable = self.function.declare("held", value)
        yield f"{variable.code} = {value.code};"
        return variable


def _like(original: tuple[Any, ...], parts: list[Any]) -> tuple[Any, ...]:
    """Return the parts as a tuple, which has the original's names if that has any."""
    return getattr(original, "_make", tuple)(parts)


def _is_tuple(node: ast.expr, loop: Any) -> bool:
    made = isinstance(node, ast.Call) and _plain(loop).__globals__.get(ast.unparse(node.func))
    return isinstance(node, ast.Tuple) or hasattr(made, "_fields")


def _unpacked(target: ast.expr, value: Any) -> Iterator[tuple[ast.expr, Any]]:
    if isinstance(target, ast.Tuple):
        for part in zip(target.elts, value, strict=True):
            yield from _unpacked(*part)
    else:
        yield target, value


def _stores(tree: ast.AST) -> Counter[str]:
    names = (node for node in ast.walk(tree) if isinstance(node, ast.Name))
    return Counter(node.id for node in names if isinstance(node.ctx, ast.Store))


def _plain(loop: Any) -> Any:
    return getattr(loop, "py_func", loop)


@cache
def _parsed(loop: Any) -> ast.FunctionDef:
    if not inspect.isfunction(_plain(loop)):
        raise NotImplementedError(f"there is no C for {loop!r}")
    tree = ast.parse(inspect.getsource(_plain(loop))).body[0]
    assert isinstance(tree, ast.FunctionDef)
    return tree
