"""Find wild readings, such as -9999 from a failed sensor, before they set any scale.

A value is isolated when an empty gap, several times as wide as all the values between it and the
far quartile, parts it from them. An isolated value is wild if it is one of the codes that loggers
write for a fault. A state or an action also is if the gap is enormous, and a state if it is back
within two rows. Anything else may be real: a breakdown, another regime, or a rare large loss.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.data.episodes import in_sequence
from kernelrl.data.transitions import Transitions

__all__ = ["Fence", "Outliers", "cleaned", "find_outliers"]

_GAP = 3.0  # times the distance from its near side to the far quartile
_SPIKE, _ENORMOUS = 3.0, 100.0  # times the range of the values on the near side
_WINDFALL = 1e4  # the same, for one or two rewards far above the others
_LEAST_ROWS = 20
_SURGES, _FELT = 3, 0.25  # different heights, and the share of their steps with an unusual reward
_CODE = re.compile(r"9{3,}\.?9*|3276[78]|6553[56]|214748364[78]|429496729[56]|.*e\+([2-9]\d|\d{3})")


class Outliers(NamedTuple):
    """The rows to set aside, and for each column that has wild values, where the first one is.

    `losses` says that some have nothing wrong but a reward far below the others. `surging`
    names a state whose spikes come at different heights and show in the rewards, as real ones do.
    """

    rows: Array
    examples: list[str]
    losses: bool
    surging: str | None

    def removed_from(self, data: Transitions) -> Transitions:
        """Return the other transitions."""
        return data[np.delete(np.arange(len(data)), self.rows)] if len(self.rows) else data


class Fence(NamedTuple):
    """Bounds far around a clean sample of a long log, by which the rest of it is sifted."""

    low: Floats
    high: Floats

    @classmethod
    def around(cls, sample: Transitions) -> "Fence":
        columns = _columns(sample)
        low, high = columns.min(axis=0), columns.max(axis=0)
        room = np.where(high > low, _SPIKE * (high - low), np.inf)
        return cls(low - room, high + room)

    def holds(self, data: Transitions) -> Array:
        """Return which transitions have no wild reading."""
        columns = _columns(data)
        inside = (self.low <= columns) & (columns <= self.high)
        coded = np.isin(data.rewards, _codes(data.rewards[~inside[:, -1]]))
        return (inside[:, :-1].all(axis=1) & ~coded) | data.terminated


def cleaned(data: Transitions, times: Array | None = None) -> tuple[Transitions, Outliers]:
    """Return the log as `in_sequence` orders it, without its outliers; and those."""
    data = in_sequence(data, times)
    outliers = find_outliers(data)
    return outliers.removed_from(data), outliers


def find_outliers(data: Transitions) -> Outliers:
    """Return the transitions that hold a wild state, action or reward.

    What an ending leaves behind is often a placeholder or a penalty, so it is never wild.
    """
    n, going = len(data), ~data.terminated
    found: list[tuple[str, Floats, Array]] = []
    surging = None
    for name, before, after in zip(data.names, data.states.T, data.next_states.T, strict=True):
        values = np.append(before, np.where(going, after, before))
        wild = _wild(values, _ENORMOUS)
        spikes = np.isin(values, _spikes(values, wild)) & ~wild
        wild |= spikes
        if len(np.unique(values[spikes])) >= _SURGES and _are_felt(spikes, wild, data.rewards):
            surging = name
        found += [(name, before, wild[:n]), (name, after, wild[n:])]
    if data.actions.dtype.kind != "U":
        for name, values in zip(data.action_names, data.actions.reshape(n, -1).T, strict=True):
            found.append((name, values, _wild(values.astype(float), _ENORMOUS)))
    for name, values in zip(data.signal_names, data.signals.T, strict=True):
        found.append((name, values, _wild(values, _ENORMOUS)))
    rewards = np.where(going, data.rewards, np.median(data.rewards))
    aside = np.any([wild for *_, wild in found], axis=0)
    windfalls = _wild(rewards, _WINDFALL) & (rewards > np.median(rewards))
    coded = (_wild(rewards, np.inf) | (windfalls & (windfalls.sum() < _SURGES))) & ~aside
    found.append(("reward", rewards, coded))
    losses = bool((rewards[coded] < np.median(rewards)).any())
    examples: dict[str, str] = {}
    for name, values, wild in found:
        if wild.any():
            row = wild.argmax()
            examples.setdefault(name, f"{name} is {values[row]:g} at {data.locate(row)}")
    return Outliers(np.flatnonzero(aside | coded), list(examples.values()), losses, surging)


def _columns(data: Transitions) -> Floats:
    actions = [] if data.actions.dtype.kind == "U" else [data.actions.reshape(len(data), -1)]
    return np.column_stack([data.states, data.next_states, *actions, data.rewards])


def _wild(values: Floats, enormous: float) -> Array:
    """Return which isolated values are codes, or lie beyond a gap of this relative size."""
    wild = np.zeros(len(values), dtype=bool)
    for beyond, gap in _gaps(values):
        # Beside a single other value, 65535 is more likely "on" than a fault.
        codes = _codes(values[beyond]) if np.ptp(values[~beyond]) else []
        wild |= beyond if enormous < gap < np.inf else np.isin(values, codes)
    return wild


def _codes(values: Floats) -> list[float]:
    return [v for v in np.unique(values)[:100] if _CODE.fullmatch(f"{abs(v):.10g}")]


def _spikes(values: Floats, wild: Array) -> Floats:
    """Return the values beyond any gap that the states cross only for a row or two at a time.

    `values` are a column of the states, followed by that of the next states.
    """
    spikes = [values[:0]]
    for beyond, gap in _gaps(values):
        before, after = np.split(beyond & ~wild, 2)
        stays = before & after
        crossings = min((after & ~before).sum(), (before & ~after).sum())
        if _SPIKE < gap < np.inf and crossings and stays.sum() <= crossings:
            spikes.append(values[beyond])
    return np.concatenate(spikes)


def _are_felt(spikes: Array, wild: Array, rewards: Floats) -> bool:
    """Return whether the steps into and out of spikes often pay what no calm step does."""
    met, calm = rewards[spikes.reshape(2, -1).any(0)], rewards[~wild.reshape(2, -1).any(0)]
    unusual = (met < calm.min(initial=np.inf)) | (met > calm.max(initial=-np.inf))
    return bool(unusual.mean() > _FELT)


def _gaps(values: Floats) -> Iterator[tuple[Array, float]]:
    """Yield each isolating gap: which values lie beyond it, and its relative size.

    That is infinite where too few values on the near side vary to give a scale, as for a column
    that is zero but for some pulses.
    """
    ordered, quartile = np.sort(values), len(values) // 4
    for side in (1, -1) if len(values) >= _LEAST_ROWS else ():
        outward = side * ordered[::side]
        near, far = outward[-quartile - 1 : -1], outward[-quartile:]
        spans = near - outward[quartile]
        for i in np.flatnonzero(far - near > _GAP * spans):
            varying = (outward[: i - quartile] != outward[len(values) // 2]).sum()
            scale = near[i] - outward[len(values) // 200]
            scaled = spans[i] > 0 and varying > quartile - i
            yield side * values >= far[i], (far[i] - near[i]) / scale if scaled else np.inf
