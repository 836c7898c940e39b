"""Hashes of transitions, by which a policy recognises a log that it was learnt from."""

import numpy as np

from kernelrl.checks import Array
from kernelrl.data.transitions import Transitions

__all__ = ["fingerprints", "overlaps"]

_KEPT, _RUN = 4096, 32
_MULTIPLIER, _SHIFT = np.uint64(0x9E3779B97F4A7C15), np.uint64(29)


def fingerprints(data: Transitions, earlier: Array | None = None) -> Array:
    """Return the hashes of a few thousand rows, spread over these data and any earlier ones.

    Where transitions repeat, as among whole numbers, only a run of them tells one log from another.
    """
    rows = slice(None, None, -(-len(data) // _KEPT))
    hashes = _hashes(data, rows)
    if len(np.unique(hashes)) < 0.98 * len(hashes) and len(data) >= _RUN:
        hashes, counts = np.unique(_runs(_hashes(data, slice(None)))[rows], return_counts=True)
        hashes = hashes[counts == counts.min()]
    return np.unique(hashes if earlier is None else np.append(earlier, hashes))[:_KEPT]


def overlaps(known: Array | None, data: Transitions) -> bool:
    """Return whether any row of the data, or run of rows, has one of the known hashes."""
    hashes = _hashes(data, slice(None))
    return known is not None and bool(np.isin(np.append(hashes, _runs(hashes)), known).any())


def _runs(hashes: Array) -> Array:
    runs = np.zeros(max(len(hashes) - _RUN + 1, 0), np.uint64)
    for first in range(_RUN):
        runs = (runs ^ hashes[first : first + len(runs)]) * _MULTIPLIER
    return runs


def _hashes(data: Transitions, rows: slice) -> Array:
    """Hash the states in single precision, so that a trip through a text file changes nothing."""
    with np.errstate(over="ignore"):
        both = np.hstack([data.states[rows], data.next_states[rows]], dtype=np.float32) + 0
    hashes = np.zeros(len(both), np.uint64)
    for column in both.view(np.uint32).T:
        hashes = (hashes ^ column) * _MULTIPLIER
        hashes ^= hashes >> _SHIFT
    return hashes
