"""Hashes of transitions, by which a policy recognises a log that it was learnt from."""

import numpy as np

from kernelrl.checks import Array
from kernelrl.data.transitions import Transitions

__all__ = ["fingerprints", "overlaps"]

_KEPT = 4096
_MULTIPLIER, _SHIFT = np.uint64(0x9E3779B97F4A7C15), np.uint64(29)


def fingerprints(data: Transitions, earlier: Array | None = None) -> Array:
    """Return the hashes of a few thousand rows, spread over these data and any earlier ones."""
    hashes = _hashes(data, slice(None, None, -(-len(data) // _KEPT)))
    return np.unique(hashes if earlier is None else np.append(earlier, hashes))[:_KEPT]


def overlaps(known: Array | None, data: Transitions) -> bool:
    """Return whether any row of the data has one of the known hashes."""
    return known is not None and bool(np.isin(_hashes(data, slice(None)), known).any())


def _hashes(data: Transitions, rows: slice) -> Array:
    """Hash the states in single precision, so that a trip through a text file changes nothing."""
    with np.errstate(over="ignore"):
        both = np.hstack([data.states[rows], data.next_states[rows]], dtype=np.float32) + 0
    hashes = np.zeros(len(both), np.uint64)
    for column in both.view(np.uint32).T:
        hashes = (hashes ^ column) * _MULTIPLIER
        hashes ^= hashes >> _SHIFT
    return hashes
