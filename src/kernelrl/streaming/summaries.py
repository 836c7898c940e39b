"""What a pass over a log computes: summaries of stretches, which merge."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from kernelrl.checks import Array
from kernelrl.compute.threads import serial_blas, thread_count
from kernelrl.data.transitions import Transitions

__all__ = ["Progress", "Summarise", "merge", "monotone", "on_threads", "portion"]

#: Summarises the given rows of some transitions. The others are context, and count elsewhere.
Summarise = Callable[[Transitions, Array], Any]
#: Is given the fraction of the work that is done.
Progress = Callable[[float], None]

_MOST_THREADS = 4  # each holds a stretch; the compiled loops inside use all the cores anyway


def merge(earlier: Any, later: Any) -> Any:
    """Return the summary of two stretches together.

    A summary is None for nothing, an object with a `merge` method, a tuple or a dictionary of
    summaries, or a number or an array, which adds.
    """
    if earlier is None or later is None:
        return later if earlier is None else earlier
    if hasattr(earlier, "merge"):
        return earlier.merge(later)
    if isinstance(earlier, dict):
        return {key: merge(earlier.get(key), later.get(key)) for key in earlier | later}
    if isinstance(earlier, tuple):
        return getattr(earlier, "_make", tuple)(map(merge, earlier, later))
    return earlier + later


def on_threads(function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
    """Yield function(item) in order, while the next few items are fetched and worked on."""
    threads = min(thread_count(), _MOST_THREADS)
    with serial_blas(), ThreadPoolExecutor(threads) as pool:
        waiting: deque[Future[Any]] = deque()
        for item in items:
            waiting.append(pool.submit(function, item))
            if len(waiting) > threads - (threads == 1):
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()


def monotone(progress: Progress | None) -> Progress:
    """Return a progress that never runs back, for stages of which each may be the last."""
    done = 0.0

    def report(fraction: float) -> None:
        nonlocal done
        done = max(done, fraction)
        if progress:
            progress(done)

    return report


def portion(progress: Progress | None, start: float, stop: float) -> Progress:
    """Return the progress of a stage that takes the whole from `start` to `stop`."""
    return lambda fraction: progress(start + fraction * (stop - start)) if progress else None
