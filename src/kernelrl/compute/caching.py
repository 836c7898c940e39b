"""Numba's disk cache, keyed on all that went into a loop."""

import re
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import llvmlite
import numpy as np

from kernelrl.compute.dependencies import digest

__all__ = ["keyed"]

_KEPT_FILES = 64  # of one loop: an index and the code, for each version and signature


def keyed(kind: type, loop: Any) -> Any:
    """Return a cache of Numba's class `kind` for a compiled loop, on the CPU or the GPU."""
    return _subclass(kind)(loop)


@cache
def _subclass(kind: type) -> type:
    return type(kind.__name__, (_Keyed, kind), {})


class _Keyed:
    """Names its files by their digest, so that no index can ever lead to another version's code.

    Numba calls it under its compiler's lock. A full disk only means that nothing is saved.
    """

    _cache_file: Any
    _cache_path: str
    _impl: Any

    def __init__(self, loop: Any) -> None:
        super().__init__(loop.py_func)  # type: ignore[call-arg]
        self._loop, self._stamp = loop, self._cache_file._source_stamp
        # Numba also keys on a pickle of the closure, which varies from run to run. This has none.
        self._py_func = keyed
        # Without the line's number, and without the digest in the name of a user's formula.
        self._family = re.sub(r"_[0-9a-f]{16}\w*", "", self._impl.filename_base.rpartition("-")[0])

    def load_overload(self, signature: Any, context: Any) -> Any:
        self._select(signature)
        return super().load_overload(signature, context)  # type: ignore[misc]

    def save_overload(self, signature: Any, result: Any) -> None:
        self._select(signature)
        with suppress(OSError):
            super().save_overload(signature, result)  # type: ignore[misc]
            files = Path(self._cache_path).glob(f"{self._family}-*.nb[ic]")
            for old in sorted(files, key=lambda file: -file.stat().st_mtime)[_KEPT_FILES:]:
                old.unlink()

    def _select(self, signature: Any) -> None:
        base = self._impl.filename_base
        version = digest(self._version, base, _described(getattr(signature, "args", signature)))
        name = f"{self._family}-{version}"
        self._cache_file = type(self._cache_file)(self._cache_path, name, self._stamp)

    @cached_property
    def _version(self) -> str:
        """Found at the first call, when the loop's module has defined all its globals."""
        return digest(self._loop, self._stamp, _foundations())


def _described(types: Any) -> list[Any]:
    """Describe arguments' types, with the fields of named tuples, which Numba's names leave out."""
    return [
        (str(kind), getattr(kind, "instance_class", None), _described(getattr(kind, "types", ())))
        for kind in types
    ]


@cache
def _foundations() -> str:
    """Cover what loops use without naming it: packs' arithmetic, and the options of `scalar`."""
    sources = [Path(__file__).with_name(name).read_bytes() for name in ("simd.py", "jit.py")]
    return digest(sources, np.__version__, llvmlite.__version__)
