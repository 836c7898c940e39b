"""One interface to logs in memory, in shards, and on a cluster."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, reduce
from typing import TYPE_CHECKING, Any

import numpy as np

from kernelrl.checks import Array
from kernelrl.data.fingerprints import fingerprints
from kernelrl.data.transitions import Transitions
from kernelrl.streaming.summaries import Progress, Summarise, merge, on_threads, portion
from kernelrl.streaming.survey import PILOT, Pilot, Survey

if TYPE_CHECKING:
    from kernelrl.streaming.streamed import Stream

__all__ = ["Log"]

_SLICE = 2**16


@dataclass(frozen=True, eq=False, repr=False)
class Log:
    """A log that has been checked and counted. `fit` and `KBSF.fit` take it.

    Attributes:
        head: its first transitions or all, with the names, rules and `reading` of the whole.
        survey: returns its counts and samples.
        load: returns all of it, in memory.
        stream: its shards, unless it is in memory.
    """

    head: Transitions
    survey: Callable[[], Survey]
    load: Callable[[], Transitions]
    stream: "Stream | None" = None

    @classmethod
    def in_memory(cls, data: Transitions) -> "Log":
        return cls(data, cache(lambda: Survey.of(data, np.arange(len(data)))), lambda: data)

    def __len__(self) -> int:
        return len(self.head) if self.stream is None else self.reading["transitions"]

    def __repr__(self) -> str:
        return f"<Log: {len(self):,} transitions of {', '.join(self.head.names)}>"

    @property
    def reading(self) -> dict[str, Any]:
        return self.head.reading

    def pilot(self) -> Pilot:
        """Return a sample of about 100,000 transitions, the same however the log is stored."""
        return self.survey().pilot(self.head)

    def episodes(self) -> Transitions:
        """Return whole episodes with about 100,000 steps in all, as `estimate` takes them."""
        return self.load() if len(self) <= PILOT else self.survey().whole_episodes(self.head)

    def fingerprints(self, earlier: Array | None = None) -> Array:
        """Return hashes by which a policy knows this log, or its `episodes`, again."""
        if len(self) > PILOT:
            earlier = fingerprints(self.pilot().data, earlier)
        return fingerprints(self.episodes(), earlier)

    def fold(self, summarise: Summarise, progress: Progress | None = None) -> Any:
        """Call `summarise(data, rows)` on stretches that cover the log, and merge the results."""
        report = portion(progress, 0, 1)
        if self.stream is not None:
            return self.stream.fold(summarise, report)

        def of_slice(start: int) -> Any:
            data = self.head[start : start + _SLICE]
            report(start / len(self))
            return summarise(data, np.arange(len(data)))

        return reduce(merge, on_threads(of_slice, range(0, len(self), _SLICE)))
