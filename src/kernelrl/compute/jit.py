"""How loops are compiled: without the GIL, cached on disk, and once for each kernel formula."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import numba
from numba.core import event
from numba.core.caching import FunctionCache
from numba.extending import register_jitable

__all__ = ["Loop", "compiled", "on_compile", "scalar", "specialised", "variant_name", "vectorised"]

Loop = Callable[..., Any]

_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
# Sums may be reordered and fused, which vector instructions need. Infinities keep their meaning.
_REORDER = {"reassoc", "contract", "nsz", "arcp"}


def compiled(function: Loop) -> Loop:
    """Compile a loop with strict floating-point arithmetic."""
    return _cached(numba.njit(**_OPTIONS)(function))


def vectorised(function: Loop) -> Loop:
    """Compile a loop whose sums may be reordered, so that it runs on vector instructions."""
    return _cached(numba.njit(fastmath=_REORDER, **_OPTIONS)(function))


def scalar(function: Loop) -> Loop:
    """Let compiled loops, on the CPU or the GPU, inline a formula. Python can still call it."""
    options = {"forceinline": True, "error_model": "numpy", "fastmath": {"contract"}}
    return register_jitable(**options)(function)


def specialised(build: Callable[[Loop], Loop]) -> Callable[[Loop], Loop]:
    """Turn `build(formula) -> loop` into a function that compiles the loop once per formula."""

    @cache
    def for_formula(formula: Loop) -> Loop:
        loop = build(formula)
        loop.__qualname__ = variant_name(build, formula)
        return vectorised(loop)

    return for_formula


def variant_name(build: Loop, *constants: Any) -> str:
    """Return a name that tells variants apart, as it keys the disk cache and the machine code."""
    parts = (getattr(constant, "__qualname__", str(constant)) for constant in constants)
    return "_".join([build.__name__, *parts]).replace(".", "_")


@contextmanager
def on_compile(notify: Callable[[], None]) -> Iterator[None]:
    """Call `notify` whenever a loop is compiled because the disk cache lacks it."""

    class Listener(event.Listener):
        def on_start(self, event: Any) -> None:
            notify()

        def on_end(self, event: Any) -> None:
            pass

    with event.install_listener("numba:compile", Listener()):
        yield


class _DiskCache(FunctionCache):
    def save_overload(self, signature: Any, result: Any) -> None:
        with suppress(OSError):
            super().save_overload(signature, result)


def _cached(loop: Any) -> Loop:
    """Do what Numba's `cache=True` does, but carry on if the disk is full or read-only."""
    with suppress(RuntimeError):  # Numba found no folder that it may write to.
        loop._cache = _DiskCache(loop.py_func)
    return loop
