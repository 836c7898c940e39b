"""How loops are compiled: without the GIL, cached on disk, and once for each kernel formula."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import numba
from numba.core import event
from numba.core.caching import FunctionCache
from numba.extending import register_jitable

from kernelrl.compute.caching import keyed
from kernelrl.compute.dependencies import digest, snapshot

__all__ = ["Loop", "compiled", "on_compile", "scalar", "specialised", "variants", "vectorised"]

Loop = Callable[..., Any]

_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
# Sums may be reordered and fused, which vector instructions need. Infinities keep their meaning.
_REORDER = {"reassoc", "contract", "nsz", "arcp"}
_SNAPSHOTS: dict[str, Loop] = {}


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


def specialised(build: Callable[..., Loop]) -> Callable[..., Loop]:
    """Turn `build(*formulas) -> loop` into a function that compiles the loop once for each."""
    return variants(build, vectorised)


def variants(build: Callable[..., Loop], compile_: Callable[[Loop], Any]) -> Callable[..., Any]:
    """Compile `build(*constants)` once for each set of formulas and numbers."""

    @cache
    def variant(*constants: Any) -> Any:
        loop = build(*constants)
        # The name keeps the variants' machine code apart.
        parts = (getattr(constant, "__qualname__", str(constant)) for constant in constants)
        loop.__qualname__ = re.sub(r"\W", "_", "_".join([build.__name__, *parts]))
        return compile_(loop)

    return lambda *constants: variant(*map(_current, constants))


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


def _current(constant: Any) -> Any:
    """Return a user's formula as it stands now, since a notebook may have changed what it uses."""
    if not callable(constant) or str(constant.__module__).startswith("kernelrl."):
        return constant
    if (tag := digest(constant)) not in _SNAPSHOTS:
        _SNAPSHOTS[tag] = snapshot(constant, scalar, tag)
    return _SNAPSHOTS[tag]


def _cached(loop: Any) -> Loop:
    """Do what Numba's `cache=True` does, but never load stale code, and do without a disk."""
    with suppress(RuntimeError):  # Numba found no folder that it may write to.
        loop._cache = keyed(FunctionCache, loop)
    return loop
