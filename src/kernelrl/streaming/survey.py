"""The first pass over a long log: its counts, a pilot sample to learn from, and whole episodes."""

from typing import NamedTuple

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.data.transitions import Transitions
from kernelrl.streaming.sampling import COLUMNS, Sample, hash_actions, hash_rows, ranges

__all__ = ["PILOT", "Pilot", "Survey"]

#: The size of the uniform sample. A log with no more transitions is used whole.
PILOT = 100_000
_STARTS = 1000
_ENDINGS = 6000
_STEPS_BEFORE_ENDING = 3
_ACTIONS = 300


class Pilot(NamedTuple):
    """Transitions in which rare kinds have their own share; only `episodes`' starts are real.

    Counted with `weights`, they terminate as often as the log does.
    """

    data: Transitions
    weights: Floats


class Survey(NamedTuple):
    """A summary. `endings` holds terminal steps with those just before; `actions` one of each."""

    terminated: int
    truncated: int
    uniform: Sample
    starts: Sample
    endings: Sample
    actions: Sample
    episodes: Sample

    @classmethod
    def of(cls, data: Transitions, rows: Array) -> "Survey":
        """Survey these rows. A group goes with its episode's first row, or its terminal one."""
        kinds = hash_actions(data.actions)
        hashes, own = hash_rows(data, kinds), np.zeros(len(data), dtype=bool)
        own[rows] = True
        order = np.argsort(data.episodes, kind="stable")
        labels, own = data.episodes[order], own[order]
        firsts = np.flatnonzero(np.append(True, labels[1:] != labels[:-1]))
        lengths = np.minimum(np.diff(firsts, append=len(data)), PILOT)[own[firsts]]
        lasts = np.flatnonzero(data.terminated[order] & own)
        before = np.minimum(
            lasts - firsts[np.searchsorted(firsts, lasts, "right") - 1], _STEPS_BEFORE_ENDING
        )
        firsts = firsts[own[firsts]]
        return cls(
            len(lasts),
            int(data.truncated[rows].sum()),
            Sample.of(data, hashes, PILOT, rows),
            Sample.of(data, hashes, _STARTS, order[firsts]),
            Sample.of(
                data, hashes, _ENDINGS, order[ranges(lasts - before, before + 1)], before + 1
            ),
            Sample.of(data, hashes, _ACTIONS, rows, keys=kinds[rows]),
            Sample.of(data, hashes, PILOT, order[ranges(firsts, lengths)], lengths),
        )

    @property
    def counts(self) -> dict[str, int]:
        """The entries of `Transitions.reading` that count."""
        return {
            "transitions": self.uniform.total,
            "episodes": self.starts.total,
            "terminated": self.terminated,
            "truncated": self.truncated,
        }

    def pilot(self, like: Transitions) -> Pilot:
        """Return the pilot sample, with the names and rules of `like`."""
        starts, endings, uniform = (s.drawn()[0] for s in (self.starts, self.endings, self.uniform))
        parts = starts, endings, uniform, self.actions.drawn(repeated=False)[0]
        sizes = [len(part["rows"]) for part in parts]
        columns = {name: np.concatenate([part[name] for part in parts]) for name in COLUMNS}
        episodes = np.minimum(np.arange(sum(sizes)), sizes[0] - 1)
        share = endings["terminated"].sum() / self.terminated if self.terminated else 1.0
        going = ~uniform["terminated"]
        others = share * max(self.uniform.total - self.endings.total, 0) / max(going.sum(), 1)
        weights = np.zeros(sizes[0]), np.ones(sizes[1]), going * others, np.zeros(sizes[3])
        return Pilot(like.with_columns(columns | {"episodes": episodes}), np.concatenate(weights))

    def whole_episodes(self, like: Transitions) -> Transitions:
        """Return the sample of episodes, with the names and rules of `like`."""
        columns, episodes = self.episodes.drawn()
        return like.with_columns(columns | {"episodes": episodes})
