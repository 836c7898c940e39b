"""Bounded random samples that do not depend on how a log is cut up, or on its order.

Each transition is hashed, and a sample keeps the groups of transitions with the least hashes.
Identical groups are kept once and counted, so that a common one neither floods nor leaves it.
"""

import zlib
from dataclasses import dataclass

import numpy as np

from kernelrl.checks import Array
from kernelrl.compute.jit import compiled
from kernelrl.data.logs.cells import factorise
from kernelrl.data.transitions import Transitions

__all__ = ["COLUMNS", "Sample", "hash_actions", "hash_rows", "ranges"]

_STEP = "states", "actions", "rewards", "next_states", "terminated", "truncated"
COLUMNS = *_STEP, "rows", "signals", "next_signals"


@compiled
def _mix(hashes: Array, bits: Array) -> None:
    """Stir each row of `bits` into its hash, with the finaliser of SplitMix64."""
    for j in range(bits.shape[1]):
        for i in range(len(bits)):
            h = (hashes[i] ^ bits[i, j]) + np.uint64(0x9E3779B97F4A7C15)
            h = (h ^ (h >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
            h = (h ^ (h >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
            hashes[i] = h ^ (h >> np.uint64(31))


def _hashed(hashes: Array, *columns: Array) -> Array:
    for column in columns:
        numbers = np.add(column.reshape(len(hashes), -1), 0.0, order="C")  # and -0 becomes 0
        _mix(hashes, numbers.view(np.uint64))
    return hashes


def hash_actions(actions: Array) -> Array:
    """Return a hash of each action, which is the same for 1 and 1.0."""
    if actions.dtype.kind == "U":
        codes, labels = factorise(actions)
        actions = np.array([zlib.crc32(label.encode()) for label in labels])[codes]
    return _hashed(np.zeros(len(actions), np.uint64), actions)


def hash_rows(data: Transitions, action_hashes: Array) -> Array:
    """Return a hash of each transition."""
    columns = data.states, data.next_states, data.rewards, data.terminated, data.signals
    return _hashed(action_hashes.copy(), *columns)


def ranges(starts: Array, sizes: Array) -> Array:
    """Return range(start, start + size) for each pair, end to end."""
    return np.repeat(starts - (np.cumsum(sizes) - sizes), sizes) + np.arange(sizes.sum())


@dataclass(frozen=True, eq=False)
class Sample:
    """The groups with the least `keys`, until they fill `budget` rows.

    Of groups that share a key, the one with the least hash stays, and `counts` says how many there
    were. `columns` hold the groups' rows end to end, and `total` counts the rows offered.
    """

    budget: int
    total: int
    keys: Array
    hashes: Array
    counts: Array
    sizes: Array
    columns: dict[str, Array]

    @classmethod
    def of(
        cls,
        data: Transitions,
        hashes: Array,
        budget: int,
        rows: Array,
        sizes: Array | None = None,
        keys: Array | None = None,
    ) -> "Sample":
        """Sample `rows`, singly or in groups of `sizes`. By default a group's key is its hash."""
        sizes = np.ones(len(rows), np.int64) if sizes is None else sizes
        sums = np.add.reduceat(hashes[rows], np.cumsum(sizes) - sizes)
        columns = {name: getattr(data, name) for name in COLUMNS}
        keys, counts = sums if keys is None else keys, np.ones_like(sizes)
        return cls(budget, len(rows), keys, sums, counts, sizes, columns)._least(rows)

    def merge(self, other: "Sample") -> "Sample":
        if self.sizes.sum() >= self.budget:  # Most of the other cannot get in, so is not copied.
            other = other._first(int(np.searchsorted(other.keys, self.keys[-1], "right")))
        keys, hashes, counts, sizes = map(
            np.concatenate, zip(self._groups, other._groups, strict=True)
        )
        columns = {n: np.concatenate([self.columns[n], other.columns[n]]) for n in COLUMNS}
        both = Sample(self.budget, self.total + other.total, keys, hashes, counts, sizes, columns)
        return both._least(np.arange(sizes.sum()))

    def drawn(self, repeated: bool = True) -> tuple[dict[str, Array], Array]:
        """Return the columns, with common groups repeated in proportion, and each row's group."""
        share = min(1.0, self.budget / max(self.total, 1)) * repeated
        repeats = np.maximum(1, np.rint(share * self.counts)).astype(np.int64)
        sizes = np.repeat(self.sizes, repeats)
        rows = ranges(np.repeat(np.cumsum(self.sizes) - self.sizes, repeats), sizes)
        groups = np.repeat(np.arange(len(sizes)), sizes)
        return {name: column[rows] for name, column in self.columns.items()}, groups

    @property
    def _groups(self) -> tuple[Array, ...]:
        return self.keys, self.hashes, self.counts, self.sizes

    def _first(self, count: int) -> "Sample":
        keys, hashes, counts, sizes = (array[:count] for array in self._groups)
        columns = {name: column[: sizes.sum()] for name, column in self.columns.items()}
        return Sample(self.budget, self.total, keys, hashes, counts, sizes, columns)

    def _least(self, rows: Array) -> "Sample":
        """Sort the groups, whose members are these rows of the columns, and keep the first."""
        order = np.argsort(self.hashes)
        order = order[np.argsort(self.keys[order], kind="stable")]
        keys = self.keys[order]
        new = np.flatnonzero(np.append(True, keys[1:] != keys[:-1])[: len(keys)])
        counts, sizes = np.add.reduceat(self.counts[order], new), self.sizes[order[new]]
        room = np.cumsum(sizes) - sizes < self.budget
        kept, counts, sizes = order[new[room]], counts[room], sizes[room]
        rows = rows[ranges((np.cumsum(self.sizes) - self.sizes)[kept], sizes)]
        columns = {name: column.take(rows, axis=0) for name, column in self.columns.items()}
        keys, hashes = self.keys[kept], self.hashes[kept]
        return Sample(self.budget, self.total, keys, hashes, counts, sizes, columns)
