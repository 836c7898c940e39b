"""Run tasks on a Dask cluster. Dask itself repeats those that a lost worker took with it."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from kernelrl.compute.threads import one_core
from kernelrl.errors import InputError

__all__ = ["connected", "on_cluster"]

_CONNECTING, _PATIENCE = 10, 60  # seconds: for the scheduler, and for a cluster with no workers
_TASKS_PER_THREAD = 3  # submitted ahead; their results wait on the workers


def connected(scheduler: Any) -> AbstractContextManager[Any]:
    """Return the client of a scheduler's address or of a cluster. A client is left open."""
    try:
        from distributed import Client
    except ImportError:
        raise InputError("A scheduler needs Dask: pip install 'kernelrl[dask]'.") from None
    if isinstance(scheduler, Client):
        return nullcontext(scheduler)
    if not scheduler:  # Dask would start a cluster of its own.
        raise InputError("scheduler is empty; give its address, as in tcp://HOST:8786.")
    try:
        return Client(scheduler, timeout=_CONNECTING, set_as_default=False)
    except (OSError, TypeError, ValueError) as error:
        raise InputError(
            f"No Dask scheduler answers at {scheduler!r} ({error}). Start one with `dask "
            "scheduler`, and give the address that it prints."
        ) from None


def on_cluster(
    scheduler: Any, function: Callable[[Any], Any], items: Sequence[Any], names: Sequence[str]
) -> Iterator[Any]:
    """Yield function(item) in order. `names` say in messages what each item stands for."""
    with connected(scheduler) as client:
        waiting: deque[tuple[Any, str]] = deque()
        try:
            for item, name in zip(items, names, strict=True):
                task = client.submit(_work, function, item, pure=False)
                waiting.append((task, name))
                if len(waiting) > _TASKS_PER_THREAD * max(1, sum(client.nthreads().values())):
                    yield _result(client, *waiting.popleft())
            while waiting:
                yield _result(client, *waiting.popleft())
        finally:
            for task, _ in waiting:
                task.release()


def _work(function: Callable[[Any], Any], item: Any) -> Any:
    try:
        with one_core():  # Dask gives a task one core.
            return function(item)
    except InputError as error:  # Returned, or the worker would log it as a crash.
        return error


def _result(client: Any, task: Any, name: str) -> Any:
    from concurrent.futures import CancelledError

    from distributed import KilledWorker

    while True:
        try:
            result = task.result(timeout=_PATIENCE)
            break
        except TimeoutError:
            if not client.nthreads():
                raise InputError(
                    f"The Dask scheduler has no workers. Start some with `dask worker "
                    f"{client.scheduler.address}`."
                ) from None
        except KilledWorker:
            raise InputError(f"Several workers died in turn while reading {name}.") from None
        except CancelledError:
            raise InputError(f"The Dask scheduler was lost while {name} was read.") from None
    if isinstance(result, InputError):
        raise result
    return result
