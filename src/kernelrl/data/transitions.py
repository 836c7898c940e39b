"""The samples that every learner takes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from kernelrl.checks import Array, Floats, as_floats, as_rows, by_name, column_names, same_length
from kernelrl.errors import InputError

__all__ = ["Transitions", "as_periods", "as_transitions"]

_STEP = ("states", "actions", "rewards", "next_states", "terminated", "truncated")
_PER_SAMPLE = (*_STEP, "episodes", "rows")
_SHARED = ("names", "action_names", "periods", "continuous", "forbid", "reading")


class Transitions:
    """Samples (state, action, reward, next state), one row each, in the user's own units.

    Args:
        states, next_states: (n, d) numbers. A terminated row's next state may be NaN or None; its
            own state then stands in.
        actions: (n,) numbers or text, or (n, ...) arrays of numbers.
        rewards: (n,) numbers.
        terminated: the task ended, so nothing follows. It wins over `truncated`.
        truncated: the recording ended, but the task would have gone on.
        episodes: a label for each row's episode. Without it, an episode runs for as long as each
            state is the next state of the row before and no flag is set.
        names, action_names: what the columns are called.
        periods: the period of each state column that is an angle, as a mapping from names or
            positions, or as a sequence with None or 0 for the other columns.
        continuous: whether actions between the logged ones are possible. None decides from the
            number of different values.
        forbid: for an action, an expression of the state names that is true where it is forbidden.
        rows: where each sample stands in its source, for explanations; see `locate`.
        reading: how `read_transitions` read the log, as plain data that JSON can hold.
    """

    def __init__(
        self,
        states: ArrayLike,
        actions: ArrayLike,
        rewards: ArrayLike,
        next_states: ArrayLike,
        terminated: ArrayLike | None = None,
        truncated: ArrayLike | None = None,
        episodes: ArrayLike | None = None,
        *,
        names: Sequence[str] | None = None,
        action_names: Sequence[str] | None = None,
        periods: Mapping[Any, float] | Sequence[float | None] | Floats | None = None,
        continuous: bool | None = None,
        forbid: Mapping[Any, str] | None = None,
        rows: ArrayLike | None = None,
        reading: Mapping[str, Any] | None = None,
    ) -> None:
        if columns := column_names(states):
            names = columns if names is None else names
            next_states = by_name(next_states, columns, others=True)
        self.states = as_rows(states, "states")
        n, d = self.states.shape
        self.actions = _as_actions(actions, continuous)
        self.rewards = as_rows(rewards, "rewards", 1)[:, 0]
        self.terminated = _as_flags(terminated, "terminated", n)
        next_states = _without_placeholders(next_states, self.states, self.terminated)
        self.next_states = as_rows(next_states, "next_states", d)
        self.truncated = _as_flags(truncated, "truncated", n)
        self.rows = np.arange(n) if rows is None else np.ravel(rows)
        self.episodes: Array = self.rows if episodes is None else _as_labels(episodes)
        same_length(**{field: getattr(self, field) for field in _STEP})
        same_length(states=self.states, rows=self.rows, episodes=self.episodes)
        self.truncated &= ~self.terminated
        if episodes is None:
            self.episodes = self._episodes_by_continuity()
        components = self.actions.reshape(n, -1).shape[1]
        self.names = _as_names(names, "names", "state", d)
        self.action_names = _as_names(action_names, "action_names", "action", components)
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
        forms = {(a.shape[1:], a.dtype.kind == "U") for a in (self.actions, earlier.actions)}
        if len(forms) > 1:
            now, before = self.actions[0].tolist(), earlier.actions[0].tolist()
            raise InputError(f"Actions like {now!r} do not go with earlier ones like {before!r}.")

    def with_columns(self, columns: Mapping[str, Any]) -> "Transitions":
        """Return other samples, with the names, periods, rules and reading of these."""
        return Transitions(**columns, **{field: getattr(self, field) for field in _SHARED})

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
        if any(part.reading != joined.reading for part in parts):
            joined.reading.pop("sources", None)  # Row numbers no longer tell the file.
        return joined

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


def _without_placeholders(next_states: Any, states: Floats, terminated: Array) -> Any:
    """Put each terminated row's own state where its next state is unknown, in a copy."""
    if not terminated.any() or len(terminated) != len(states):
        return next_states
    try:
        if isinstance(next_states, list | tuple) and any(row is None for row in next_states):
            unknown = np.full(states.shape[1:], np.nan)
            next_states = [unknown if row is None else np.ravel(row) for row in next_states]
        rows = np.asarray(next_states, dtype=float).reshape(len(next_states), -1)
    except (TypeError, ValueError):  # `as_rows` says what is wrong.
        return next_states
    if rows.shape != states.shape or not np.isnan(rows[terminated]).any():
        return next_states
    return np.where((terminated & np.isnan(rows).any(axis=1))[:, None], states, rows)


def _as_actions(actions: ArrayLike, continuous: bool | None) -> Array:
    """Keep text as text and whole numbers as integers, and the shape that `env.step` takes."""
    try:
        array = np.asarray(actions)
    except ValueError as error:
        raise InputError(f"actions must have the same shape in every row: {error}") from None
    if array.dtype == object:
        texts = [isinstance(action, str) for action in array.flat]
        if any(texts) and not all(texts):
            raise InputError(f"actions holds text, but row {texts.index(False)} is not text.")
        array = array.astype(str) if any(texts) else as_floats(array.tolist(), "actions")
    if array.dtype.kind in "US":
        if array.ndim == 0 or array.size != len(array):
            raise InputError("Text actions must have one label per row.")
        return array.astype(str).ravel()
    numbers = as_rows(
        array.reshape(len(array), -1) if array.size and array.ndim else array, "actions"
    )
    whole = (numbers == np.round(numbers)).all() and np.abs(numbers).max() < 2**53
    floats = array.dtype.kind == "f"
    if whole and not (continuous and floats):
        # Discrete takes 2, and Box [2.0].
        flat = array.ndim <= 2 and numbers.size == len(numbers) and not floats
        return numbers.astype(np.int64).reshape(-1 if flat else array.shape)
    return numbers.reshape(array.shape)


def _as_labels(episodes: ArrayLike) -> Array:
    """Return episodes' labels in a type that sorts."""
    labels = np.ravel(episodes)
    if labels.dtype.kind == "f":
        as_floats(labels, "episodes")
    return labels.astype(str) if labels.dtype == object else labels


def _as_flags(flags: ArrayLike | None, name: str, n: int) -> Array:
    if flags is None:
        return np.zeros(n, dtype=bool)
    numbers = as_rows(flags, name, 1)[:, 0]
    other = np.flatnonzero((numbers != 0) & (numbers != 1))
    if len(other):
        raise InputError(
            f"{name} must be true or false, but row {other[0]} is {numbers[other[0]]}."
        )
    return numbers == 1


def _as_names(names: Sequence[str] | None, option: str, stem: str, count: int) -> tuple[str, ...]:
    if names is None:
        return (stem,) if count == 1 else tuple(f"{stem}_{i}" for i in range(count))
    result = (names,) if isinstance(names, str) else tuple(map(str, names))
    if len(result) != count:
        raise InputError(f"{option} has {len(result)} entries for {count} columns.")
    if len(set(result)) < count:
        raise InputError(f"{option} must all differ, but they are {list(result)}.")
    return result
