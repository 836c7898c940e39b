"""All that goes into a function's machine code: the functions it calls and the values it reads.

Numba builds globals, closures and callees into a loop, but its cache watches only the loop's own
file. The walks here follow the live objects, as the compiler does, so they need no source file and
do not see edits to anything that the loop does not use.
"""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from enum import EnumMeta
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

__all__ = ["digest", "snapshot"]

# What these define is known by its name, and changes only with their versions.
_LIBRARIES = {
    "builtins",
    "collections",
    "functools",
    "llvmlite",
    "math",
    "numba",
    "numpy",
    "typing",
}


def digest(*values: Any) -> str:
    """Return 16 hexadecimal digits that change if these values, or anything they use, do."""
    text = "\0".join(_facts(values, (), {}))
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]


def snapshot(value: Any, register: Callable[[Any], Any], tag: str) -> Any:
    """Return a copy of a function, and of those it calls, that holds their present constants.

    Numba compiles a function once in a process, so only a copy can follow a changed constant. Each
    copy is given to `register`, and has `tag` in its name, which keeps their machine code apart.
    """
    copies: dict[Any, Any] = {}

    def copied(value: Any, names: tuple[str, ...]) -> Any:
        value = _plain(value)
        if not isinstance(value, FunctionType | ModuleType) or _is_library(value):
            return value
        key = (value, names) if isinstance(value, ModuleType) else value
        if key in copies:
            return copies[key]
        if isinstance(value, ModuleType):
            copy: Any = copies.setdefault(key, ModuleType(value.__name__))
            scope, source = vars(copy), vars(value)
        else:
            # The copy belongs to this module, since Numba imports a cached function's module.
            scope, source, names = {"__name__": __name__}, value.__globals__, _names(value.__code__)
            cells = tuple(CellType() for _ in value.__closure__ or ())
            copy = copies[key] = FunctionType(
                value.__code__, scope, None, value.__defaults__, cells
            )
            copy.__qualname__ = f"{value.__qualname__}_{tag}_{len(copies)}"
            for cell, original in zip(cells, value.__closure__ or (), strict=True):
                cell.cell_contents = copied(original.cell_contents, names)
            register(copy)
        scope.update({name: copied(source[name], names) for name in names if name in source})
        return copy

    return copied(value, ())


def _facts(value: Any, names: tuple[str, ...], seen: dict[Any, int]) -> Iterator[str]:
    """Describe a value. Of a module or a class, only the attributes in `names` can matter."""
    if (plain := _plain(value)) is not value:
        yield from _facts(getattr(value, "targetoptions", None), (), seen)
        value = plain
    value = getattr(value, "_defn", value) if type(value).__name__ == "_Intrinsic" else value
    if not isinstance(value, FunctionType | ModuleType | type):
        yield from _data(value, names, seen)
        return
    key = value if isinstance(value, FunctionType) else (value, names)
    if _is_library(value):
        yield f"{getattr(value, '__module__', '')}.{value.__name__}"
    elif key in seen:
        yield f"again {seen[key]}"
    else:
        seen[key] = len(seen)
        if isinstance(value, FunctionType):
            names, scope = _names(value.__code__), value.__globals__
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            parts: Any = value.__code__, value.__defaults__, value.__kwdefaults__, cells
        elif isinstance(value, EnumMeta):
            scope, parts = {}, {key: each.value for key, each in value.__members__.items()}  # type: ignore[var-annotated]
        else:
            scope = dict(vars(value))
            parts = [getattr(value, name, None) for name in ("_fields", "_field_defaults")]
        used = {name: scope[name] for name in names if name in scope}
        yield from _facts((parts, used), names, seen)


def _data(value: Any, names: tuple[str, ...], seen: dict[Any, int]) -> Iterator[str]:
    yield type(value).__name__
    if isinstance(value, CodeType):
        yield f"{value.co_code.hex()} {value.co_names} {value.co_varnames} {value.co_argcount}"
        yield from _facts(value.co_consts, names, seen)
    elif isinstance(value, np.ndarray | np.generic):
        yield f"{value.dtype} {value.shape} {value.tobytes().hex()}"
    elif isinstance(value, Mapping | tuple | list):
        yield f"{len(value)} {getattr(value, '_fields', '')}"
        for item in value.items() if isinstance(value, Mapping) else value:
            yield from _facts(item, names, seen)
    elif isinstance(value, set | frozenset):
        yield from sorted(map(repr, value))
    elif isinstance(value, str) or " at 0x" not in repr(value):
        yield repr(value)


def _plain(value: Any) -> Any:
    """Return the Python function behind a compiled one."""
    return value if isinstance(value, ModuleType | type) else getattr(value, "py_func", value)


def _is_library(value: Any) -> bool:
    module = value.__name__ if isinstance(value, ModuleType) else value.__module__
    return str(module).partition(".")[0] in _LIBRARIES


def _names(code: CodeType) -> tuple[str, ...]:
    """Return the globals and attributes that some code names, in its inner functions too."""
    inner = [name for c in code.co_consts if isinstance(c, CodeType) for name in _names(c)]
    return tuple(dict.fromkeys([*code.co_names, *inner]))
