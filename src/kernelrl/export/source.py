"""A C file in the making: its constant tables and functions, and a bound on their compiled size."""

import math
import re
import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from importlib.resources import files
from itertools import count
from string import Template
from typing import Any

import numpy as np

from kernelrl.checks import Array
from kernelrl.errors import InputError

__all__ = [
    "CArray",
    "Source",
    "block",
    "filled",
    "initialiser",
    "literal",
    "quoted",
    "unique",
    "uses_double",
]

_TYPES = {"f8": "double", "f4": "float", "u1": "uint8_t", "u2": "uint16_t", "u4": "uint32_t"}
_PUBLIC_ENDINGS: tuple[str, ...] = (
    "_act",
    "_step",
    "_filter",
    "_memory",
    "_start",
    "_update",
    "_self_test",
)
_PUBLIC_ENDINGS += "_update_applied", "_estimate"
_COMMENT = re.compile(r"/\*.*?\*/", re.DOTALL)
_WORD = re.compile(r"(?<![\w.])[A-Za-z_]\w*")
# tests/export and benchmarks/export.py hold these against what compilers make.
_OPERATION = re.compile(r"[-+*/<>=!?&|]+|\[|\w\(")
_BYTES_PER_OPERATION, _BYTES_PER_FUNCTION, _BYTES_PER_FILE, _ALIGNMENT = 7, 96, 768, 32
_BYTES_PER_ENTRY, _MOST_UNROLLED = 12, 300


def filled(template: str, **values: Any) -> str:
    """Return a file of templates/ with these values in place of its $words."""
    text = (files(__package__) / "templates" / template).read_text()
    return Template(text).safe_substitute(values)


def literal(number: float, single: bool = False) -> str:
    """Return C that reads back as exactly this double, or the nearest float."""
    if not math.isfinite(number):
        return "NAN" if math.isnan(number) else "INFINITY" if number > 0 else "-INFINITY"
    return f"{np.float32(number)!s}f" if single else repr(float(number))


def quoted(text: str) -> str:
    """Return a string literal that may also stand in a comment or a template, whatever the text."""
    risky = rb'[^ -~]|["\\?$]|(?<=\*)/|(?<=/)\*'
    escaped = re.sub(risky, lambda m: b"\\%03o" % m[0][0], text.encode(errors="replace"))
    return f'"{escaped.decode()}"'


def uses_double(text: str) -> bool:
    """Tell whether some C computes in double."""
    return "double" in _WORD.findall(_COMMENT.sub("", text))


def unique(stem: str, taken: Iterable[str]) -> str:
    """Return the stem, with a number after it if it is taken."""
    taken = set(taken)
    names = (f"{stem}_{n}" if n > 1 else stem for n in count(1))
    return next(name for name in names if name not in taken)


def block(lines: Iterable[str]) -> str:
    """Return lines of C, indented by one level."""
    return textwrap.indent("\n".join(lines), "    ")


def initialiser(values: Array) -> str:
    """Return the braces that hold an array's entries, in order."""
    flat = values.ravel()
    if flat.dtype.kind == "f":
        if np.isnan(flat).any():  # Not every compiler takes NAN for a constant.
            raise InputError("A table holds NaN, so it cannot be exported.")
        words = [literal(value, flat.itemsize == 4) for value in flat.tolist()]
    else:
        words = list(map(str, flat.tolist()))
    step = 96 // (max(map(len, words)) + 2)
    rows = (", ".join(words[i : i + step]) + "," for i in range(0, len(words), step))
    return f"{{\n{block(rows)}\n}}"


@dataclass(frozen=True)
class CArray:
    """A flat constant array, which prints as its name."""

    name: str
    element: str
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return self.name


class Source:
    """Definitions in order. Equal ones are shared, and those that nothing uses are left out.

    Attributes:
        single: whether the type `real` is float.
        suffix: what that adds to the names of math.h's functions.
    """

    def __init__(self, single: bool = False) -> None:
        self.single, self.suffix = single, "f" * single
        self._names: dict[Any, str] = {}
        self._unrolled: dict[str, int] = {}
        self._definitions: dict[str, str | Array] = {}

    def table(self, stem: str, values: Array, unrolled: bool = False) -> CArray:
        """Define a table of reals or of counts, in the smallest type that holds them.

        `unrolled` says that a compiler may turn the loops over it into code for each entry.
        """
        stored = self._narrowed(values if values.size else np.zeros(1, values.dtype))  # as C asks
        name = self._define(stem, (stem, stored.dtype.str, stored.tobytes()), stored)
        self._unrolled[name] = unrolled * min(values.size, _MOST_UNROLLED)
        return CArray(name, _TYPES[stored.dtype.str[1:]], values.shape)

    def function(self, stem: str, text: str) -> str:
        """Define a function whose text calls it $name, and return the name that it gets."""
        return self._define(stem, text, text)

    def text(self, public: str) -> str:
        """Return these public functions, after all that they need."""
        parts = [
            part.replace("$name", name).strip() if isinstance(part, str) else _defined(name, part)
            for name, part in self._needed(public)
        ]
        return "\n\n".join([*parts, public.strip()])

    def size(self, public: str) -> int:
        """Return a bound on the bytes that an optimising compiler makes of `text`."""
        parts = [public, *(part for _, part in self._needed(public))]
        functions = [_COMMENT.sub("", part) for part in parts if isinstance(part, str)]
        operations = sum(len(_OPERATION.findall(text.replace("->", "."))) for text in functions)
        code = _BYTES_PER_FUNCTION * len(functions) + _BYTES_PER_OPERATION * operations
        tables = sum(part.nbytes + _ALIGNMENT for part in parts if not isinstance(part, str))
        return _BYTES_PER_FILE + code + _BYTES_PER_ENTRY * sum(self._unrolled.values()) + tables

    def _narrowed(self, values: Array) -> Array:
        if values.dtype.kind != "f":
            return values.astype(np.min_scalar_type(values.max(initial=0)))
        with np.errstate(over="ignore"):
            short = values.astype(np.float32)
        if self.single and not np.isfinite(short).all():
            raise InputError("Some numbers are too large for single precision; export in double.")
        return short if self.single or np.array_equal(short, values) else values.astype(float)

    def _define(self, stem: str, key: Any, definition: str | Array) -> str:
        if key not in self._names:
            stem += "_" * stem.endswith(_PUBLIC_ENDINGS)  # or some file's name would give it too
            self._names[key] = unique(stem, self._definitions)
            self._definitions[self._names[key]] = definition
        return self._names[key]

    def _needed(self, public: str) -> Iterator[tuple[str, str | Array]]:
        words, needed = set(_WORD.findall(_COMMENT.sub("", public))), []
        for name, part in reversed(self._definitions.items()):
            if name in words:
                needed.append((name, part))
                words.update(_WORD.findall(_COMMENT.sub("", part)) if isinstance(part, str) else ())
        return reversed(needed)


def _defined(name: str, values: Array) -> str:
    element, size = _TYPES[values.dtype.str[1:]], " * ".join(map(str, values.shape))
    return f"static const {element} {name}[{size}] = {initialiser(values)};"
