"""The samples that every learner takes."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from kernelrl.checks import Array, Floats, as_floats, as_rows, by_name, column_names, same_length
from kernelrl.data.columns import (
    as_actions,
    as_flags,
    as_labels,
    as_limits,
    as_names,
    as_signals,
    without_placeholders,
)
from kernelrl.errors import InputError

__all__ = ["Holes", "Transitions", "as_periods", "as_transitions"]

_STEP = ("states", "actions", "rewards", "next_states", "terminated", "truncated")
_PER_SAMPLE = (*_STEP, "episodes", "rows", "signals", "next_signals")
_NAMES = ("names", "action_names", "signal_names")
_SHARED = (*_NAMES, "periods", "continuous", "forbid", "limits", "reward_formula", "reading")


class Holes(NamedTuple):
    """The steps of a log that gave no transition, for want of a reading.

    Attributes:
        rows, before, after: the row of each, and of the steps that it follows and leads to, or -1.
        states, next_states, inputs: what is known of them, and NaN for the rest. The inputs are
            the actions and then the signals.
    """

    rows: Array
    before: Array
    after: Array
    states: Floats
    next_states: Floats
    inputs: Floats


class Transitions:
    """Samples (state, action, reward, next state), one row each, in the user's own units.

    Args:
        states, next_states: (n, d) numbers. A terminated row's next state may be NaN or None; its
            own state then stands in.
        actions: (n,) numbers or text, or (n, ...) arrays of numbers.
        rewards: (n,) numbers, or None for a log that has none, as `identify` allows.
        terminated: the task ended, so nothing follows. It wins over `truncated`.
        truncated: the recording ended, but the task would have gone on.
        episodes: a label for each row's episode. Without it, an episode runs for as long as each
            state is the next state of the row before and no flag is set.
        signals: (n, s) numbers that are known at run time but not moved by the actions, such as
            set-points. `next_signals` are by default those of the episode's next row.
        names, action_names, signal_names: what the columns are called.
        periods: the period of each state column that is an angle, as a mapping from names or
            positions, or as a sequence with None or 0 for the other columns.
        continuous: whether actions between the logged ones are possible. None decides from the
            number of different values.
        forbid: for an action, an expression of the state names that is true where it is forbidden.
        limits: for an action's name, the actuator's range (low, high).
        reward_formula: the rewards as an expression of these names, if they are known as one.
        rows: where each sample stands in its source, for explanations; see `locate`.
        reading: how `read_transitions` read the log, as plain data that JSON can hold.
    """

    def __init__(
        self,
        states: ArrayLike,
        actions: ArrayLike,
        rewards: ArrayLike | None,
        next_states: ArrayLike,
        terminated: ArrayLike | None = None,
        truncated: ArrayLike | None = None,
        episodes: ArrayLike | None = None,
        *,
        names: Sequence[str] | None = None,
        action_names: Sequence[str] | None = None,
        signals: ArrayLike | None = None,
        next_signals: ArrayLike | None = None,
        signal_names: Sequence[str] | None = None,
        periods: Mapping[Any, float] | Sequence[float | None] | Floats | None = None,
        continuous: bool | None = None,
        forbid: Mapping[Any, str] | None = None,
        limits: Mapping[str, Sequence[float]] | None = None,
        reward_formula: str | None = None,
        rows: ArrayLike | None = None,
        reading: Mapping[str, Any] | None = None,
    ) -> None:
        if columns := column_names(states):
            names = columns if names is None else names
            next_states = by_name(next_states, columns, others=True)
        self.states = as_rows(states, "states")
        n, d = self.states.shape
        self.actions = as_actions(actions, continuous)
        self.rewarded = rewards is not None
        self.rewards = np.zeros(n) if rewards is None else as_rows(rewards, "rewards", 1)[:, 0]
        self.signals = as_signals(signals, "signals", n)
        self.terminated = as_flags(terminated, "terminated", n)
        next_states = without_placeholders(next_states, self.states, self.terminated)
        self.next_states = as_rows(next_states, "next_states", d)
        self.truncated = as_flags(truncated, "truncated", n)
        self.rows = np.arange(n) if rows is None else np.ravel(rows)
        self.episodes: Array = self.rows if episodes is None else as_labels(episodes)
        same_length(**{field: getattr(self, field) for field in _STEP})
        same_length(states=self.states, rows=self.rows, episodes=self.episodes)
        same_length(states=self.states, signals=self.signals)
        self.truncated &= ~self.terminated
        if episodes is None:
            self.episodes = self._episodes_by_continuity()
        components = self.actions.reshape(n, -1).shape[1]
        self.names = as_names(names, "names", "state", d)
        self.action_names = as_names(action_names, "action_names", "action", components)
        self._name_signals(column_names(signals) or None if signal_names is None else signal_names)
        self.next_signals = self._following_signals(next_signals)
        self.limits = as_limits(limits, self.action_names, self.actions)
        self.reward_formula = reward_formula
        self.holes: Holes | None = None
        self.periods = as_periods(periods, self.names)
        self.continuous = continuous
        if not isinstance(forbid, Mapping | None):
            raise InputError(
                f"forbid maps actions to conditions, as in {{1: 'x > 2'}}: {forbid!r}."
            )
        self.forbid = dict(forbid or {})
        self.reading = dict(reading or {})

    def __len__(self) -> int:
        return len(self.states)

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of samples and of state dimensions."""
        return self.states.shape

    def __getitem__(self, index: Any) -> "Transitions":
        """Return the rows that a slice, a mask or an array of positions selects."""
        if isinstance(index, tuple) and index[-1] is Ellipsis:  # as scikit-learn's splitters ask
            index = index[0]
        rows: Any = index if isinstance(index, slice) else np.atleast_1d(index)
        return self.with_columns({field: getattr(self, field)[rows] for field in _PER_SAMPLE})

    def __repr__(self) -> str:
        return f"<Transitions: {len(self):,} samples of {', '.join(self.names)}>"

    def locate(self, sample: int | np.integer) -> str:
        """Say where a sample was logged, such as "log.csv, line 12"."""
        row = self.rows[sample]
        for source in reversed(self.reading.get("sources", [])):
            if row >= source["offset"]:
                return f"{source['name']}, {source['unit']} {row - source['offset']}"
        return f"row {row}"

    def check_like(self, earlier: "Transitions") -> None:
        """Refuse samples that cannot be put with earlier ones."""
        reordered = self.names != earlier.names and set(self.names) == set(earlier.names)
        if reordered or len(self.names) != len(earlier.names):
            raise InputError(
                f"The state is {list(self.names)} here, but was {list(earlier.names)} before."
            )
        if self.signal_names != earlier.signal_names:
            raise InputError(
                f"The signals are {list(self.signal_names)} here, but were "
                f"{list(earlier.signal_names)} before."
            )
        forms = {(a.shape[1:], a.dtype.kind == "U") for a in (self.actions, earlier.actions)}
        if len(forms) > 1:
            now, before = self.actions[0].tolist(), earlier.actions[0].tolist()
            raise InputError(f"Actions like {now!r} do not go with earlier ones like {before!r}.")

    def with_columns(self, columns: Mapping[str, Any]) -> "Transitions":
        """Return other samples, with the names, periods, rules and reading of these."""
        result = Transitions(**{field: getattr(self, field) for field in _SHARED} | dict(columns))
        result.rewarded, result.holes = self.rewarded, self.holes
        return result

    def changed(self, **arguments: Any) -> "Transitions":
        """Return these samples with some of the constructor's arguments replaced."""
        return self.with_columns({field: getattr(self, field) for field in _PER_SAMPLE} | arguments)

    def with_signals_as_states(self) -> "Transitions":
        """Return the samples as a policy sees them: the state is the sensors, then the signals."""
        if not self.signal_names:
            return self
        result = self.changed(
            states=np.hstack([self.states, self.signals]),
            next_states=np.hstack([self.next_states, self.next_signals]),
            names=self.names + self.signal_names,
            periods=np.append(self.periods, np.zeros(len(self.signal_names))),
            signals=None,
            signal_names=None,
        )
        result.holes = None
        return result

    def require_rewards(self) -> "Transitions":
        """Return these samples, unless their log has no reward."""
        if not self.rewarded:
            source = "".join(f"{each['name']}: " for each in self.reading.get("sources", [])[:1])
            raise InputError(
                f"{source}no column was recognised as the reward. Name it with reward=, as in "
                '--reward COLUMN, or an expression like --reward "-abs(next(x) - 1)". To hold a '
                f"reading at set-points, give fit track=, as in --track {self.names[0]}."
            )
        return self

    @staticmethod
    def concatenate(parts: Sequence["Transitions"]) -> "Transitions":
        """Join parts end to end. Episodes of different parts stay different episodes."""
        if not parts:
            raise InputError("There are no transitions to join.")
        for part in parts:
            as_transitions(part).check_like(parts[0])
        labels = [np.unique(part.episodes, return_inverse=True)[1] for part in parts]
        offsets = np.cumsum([0] + [label.max() + 1 for label in labels[:-1]])
        columns = {field: [getattr(part, field) for part in parts] for field in _PER_SAMPLE}
        columns["episodes"] = [label + at for label, at in zip(labels, offsets, strict=True)]
        joined = parts[0].with_columns(
            {field: np.concatenate(each) for field, each in columns.items()}
        )
        joined.rewarded = all(part.rewarded for part in parts)
        if any(part.reward_formula != joined.reward_formula for part in parts):
            joined.reward_formula = None
        if any(part.holes is not joined.holes for part in parts):
            joined.holes = None
        if any(part.reading != joined.reading for part in parts):
            joined.reading.pop("sources", None)  # Row numbers no longer tell the file.
        return joined

    def _name_signals(self, names: Sequence[str] | None) -> None:
        self.signal_names = as_names(names, "signal_names", "signal", self.signals.shape[1])
        if both := set(self.signal_names) & {*self.names, *self.action_names}:
            raise InputError(f"{min(both)!r} is a signal, and also a state or an action.")

    def _following_signals(self, given: ArrayLike | None) -> Floats:
        if not self.signal_names:
            return self.signals
        if given is not None:
            following = as_rows(given, "next_signals", len(self.signal_names))
            same_length(signals=self.signals, next_signals=following)
            return following
        order, following = np.argsort(self.episodes, kind="stable"), self.signals.copy()
        linked = (self.next_states[order[:-1]] == self.states[order[1:]]).all(axis=1)
        following[order[:-1][linked]] = self.signals[order[1:][linked]]
        return following

    def _episodes_by_continuity(self) -> Array:
        jumps = (self.states[1:] != self.next_states[:-1]).any(axis=1)
        breaks = jumps | self.terminated[:-1] | self.truncated[:-1]
        return np.concatenate([[0], np.cumsum(breaks)])


def as_transitions(data: object) -> Transitions:
    """Return `data` if it is a `Transitions`, and otherwise say how to make one."""
    if not isinstance(data, Transitions):
        raise InputError(
            f"Expected Transitions, not {type(data).__name__}. Build them from arrays with "
            "kernelrl.Transitions, or from a log with kernelrl.read_transitions."
        )
    return data


def as_periods(periods: Any, names: Sequence[str]) -> Floats:
    """Return one period for each named dimension, with 0 where it is not periodic."""
    if periods is None:
        periods = {}
    if isinstance(periods, Mapping):
        unknown = [key for key in periods if key not in names and key not in range(len(names))]
        if unknown:
            raise InputError(f"periods names {unknown[0]!r}, which is not in {list(names)}.")
        periods = [periods.get(name, periods.get(i)) for i, name in enumerate(names)]
    result = as_floats([period or 0.0 for period in np.ravel(periods)], "periods")
    if len(result) != len(names) or (result < 0).any():
        raise InputError(
            f"periods needs one entry for each of {len(names)} dimensions: a positive period, or "
            f"None. It is {result.tolist()}."
        )
    return result
