"""Run compiled loops on all cores.

The loops release the GIL and run on an ordinary thread pool. Unlike Numba's threading layers,
that is safe both when several threads call at once and in a child process after a fork.
"""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, TypeVar

import numba

__all__ = ["one_core", "over_rows", "parallel_map", "serial_blas", "thread_count"]

T = TypeVar("T")
R = TypeVar("R")

_NANOSECONDS_PER_PIECE = 100_000  # below this, waking a thread costs more than it saves
_PIECES_PER_THREAD = 8
_BLAS_LIMITS: dict[int, "_BlasLimit"] = {}
_ON_ONE_CORE = ContextVar("on_one_core", default=False)


def thread_count() -> int:
    """Return the cores that this process may use, or NUMBA_NUM_THREADS where that is set."""
    if _ON_ONE_CORE.get():
        return 1
    return int(numba.config.NUMBA_NUM_THREADS)  # type: ignore[attr-defined]


@contextmanager
def one_core() -> Iterator[None]:
    """Keep the calling thread's loops on that thread. Other threads are not affected."""
    token = _ON_ONE_CORE.set(True)
    try:
        yield
    finally:
        _ON_ONE_CORE.reset(token)


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_count(), thread_name_prefix="kernelrl")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


def parallel_map(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Return [function(item) for item in items]. The caller works too, so calls may be nested."""
    waiting = list(enumerate(items))[::-1]
    results: list[Any] = [None] * len(waiting)
    lock = threading.Lock()

    def work() -> None:
        while True:
            with lock:
                if not waiting:
                    return
                position, item = waiting.pop()
            results[position] = function(item)

    helpers = [_pool().submit(work) for _ in range(min(thread_count(), len(waiting)) - 1)]
    try:
        work()
    finally:
        with lock:
            waiting.clear()
        for helper in helpers:
            if not helper.cancel():
                helper.result()
    return results


def over_rows(loop: Callable[..., Any], rows: int, nanoseconds: float, *arguments: Any) -> None:
    """Call `loop(start, stop, *arguments)` on ranges that cover `rows` independent rows.

    `nanoseconds` is roughly what one row costs; small jobs stay on the calling thread.
    """
    worthwhile = int(rows * nanoseconds / _NANOSECONDS_PER_PIECE)
    pieces = min(rows, worthwhile, _PIECES_PER_THREAD * thread_count())
    if pieces < 2:
        loop(0, rows, *arguments)
    else:
        ranges = [(rows * i // pieces, rows * (i + 1) // pieces) for i in range(pieces)]
        parallel_map(lambda piece: loop(*piece, *arguments), ranges)


class _BlasLimit:
    """One limit for all its users. threadpoolctl wants it set and lifted by the same thread."""

    def __init__(self) -> None:
        self.lock, self.keeper, self.users = threading.Lock(), ThreadPoolExecutor(1), 0
        self.limit: Any = None

    def count(self, change: int) -> None:
        with self.lock:
            self.users += change
            if self.users and not self.limit:
                self.limit = self.keeper.submit(_blas().limit, limits=1, user_api="blas").result()
            elif not self.users:
                limit, self.limit = self.limit, None
                self.keeper.submit(limit.restore_original_limits).result()


@contextmanager
def serial_blas() -> Iterator[None]:
    """Keep BLAS on the calling thread: its own threads would spin on the cores that the pool needs.

    It also makes results independent of the thread count. The last user out restores the setting.
    """
    limit = _BLAS_LIMITS.setdefault(os.getpid(), _BlasLimit())  # a fork starts afresh
    limit.count(1)
    try:
        yield
    finally:
        limit.count(-1)


@cache
def _blas() -> Any:
    import scipy.linalg  # noqa: F401  It brings a BLAS of its own, which must be loaded to be seen.
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()
