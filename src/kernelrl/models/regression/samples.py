"""Transitions in the form that models are learnt in: whitened states, and rewards of unit size.

Whitening undoes any linear mixing of the columns. The results are rounded to single precision,
which removes the last trace of the user's units.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.compute.points import from_circles
from kernelrl.compute.rollouts import DelayLine
from kernelrl.data.episodes import first_rows
from kernelrl.data.transitions import Transitions
from kernelrl.errors import InputError
from kernelrl.laws.actions import ActionSet
from kernelrl.laws.smoother import Projection

__all__ = ["Samples", "Whitening", "at_most", "check_dimensions"]

MAX_DIMENSIONS = 64
_PER_ROW = "inputs", "increments", "rewards", "terminated", "lags"
_WALL_HITS = 3
_THINNEST = 3e-7  # a direction with less spread than this, against the widest, is rounding error


def check_dimensions(dimensions: int) -> None:
    if dimensions > MAX_DIMENSIONS:
        raise InputError(
            f"The state has {dimensions} dimensions, and the limit is {MAX_DIMENSIONS}; kernelrl "
            "works best up to about 15. Keep the columns that matter, or use deep RL."
        )


def at_most(count: int, rows: Array, rng: np.random.Generator) -> Array:
    """Return the rows, or if there are more than `count`, that many at random and in order."""
    if len(rows) <= count:
        return rows
    return rows[np.sort(rng.choice(len(rows), count, replace=False))]


@dataclass(frozen=True, eq=False)
class Samples:
    """Whitened states beside action scores (n, d + k), what followed, and where episodes begin.

    `switches` and `bounds` are as in `compute.rollouts.ModelArrays`. `weights` are what each row
    counts for in the chance of terminating, where that is not the same for all. `lags` are the
    stages of the `delay_line` at each row; there may be none.
    """

    inputs: Array
    increments: Array
    rewards: Array
    terminated: Array
    firsts: Array
    switches: Array
    bounds: Array
    lags: Array
    delay_line: DelayLine = field(default_factory=DelayLine)
    weights: Array | None = None

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, rows: Array) -> "Samples":
        """Return these rows, to learn a model from."""
        columns = {name: getattr(self, name)[rows] for name in _PER_ROW}
        weights = None if self.weights is None else self.weights[rows]
        return replace(self, **columns, firsts=np.zeros(1, int), weights=weights)

    def flips(self) -> Array:
        """Return 1 where a switch turned on, -1 where it turned off, and otherwise 0."""
        return np.clip(np.round(self.increments @ self.switches[:, 0, :-1].T), -1, 1)

    def regimes(self) -> Array:
        """Number the steps by which switches were on before and after them."""
        on = self.points @ self.switches[:, 0, :-1].T + self.switches[:, 0, -1] > 0.5
        codes = (on + 2 * np.abs(self.flips())) @ 4.0 ** np.arange(len(self.switches))
        return np.unique(codes, return_inverse=True)[1]

    def regressors(self) -> Array:
        """Return what the dynamics depend on: the inputs, the flips and the lags."""
        return np.hstack([self.inputs, self.flips(), self.lags])

    @property
    def present(self) -> int:
        """How many of the regressors are not lags. Only they enter a model nonlinearly."""
        return self.inputs.shape[1] + len(self.switches)

    @property
    def points(self) -> Array:
        return self.inputs[:, : self.increments.shape[1]]

    @property
    def actions(self) -> Array:
        return self.inputs[:, self.increments.shape[1] :]


@dataclass(frozen=True, eq=False)
class Whitening:
    """The change of coordinates. `inverse` undoes the projection's matrix."""

    projection: Projection
    inverse: Floats
    switches: Array
    action_set: ActionSet
    reward_offset: float
    reward_unit: float

    @classmethod
    def of(cls, data: Transitions, action_set: ActionSet) -> "Whitening":
        check_dimensions(data.states.shape[1])
        action_set.check_size()
        x = Projection.plain(data.periods)(data.states)
        width, offset, varies = x.shape[1], x.mean(axis=0), np.ptp(x, axis=0) > 0
        spread = np.where(varies, x.std(axis=0), 0.0)
        scale = np.divide(1, spread, out=np.zeros(width), where=spread > 0)
        standard = (x - offset) * scale
        values, vectors = np.linalg.eigh(standard.T @ standard / len(x))
        kept = values > _THINNEST**2 * values[-1]
        lengths, vectors = np.sqrt(values[kept]), vectors[:, kept]
        if not kept.any():
            lengths, vectors = np.ones(1), np.zeros((width, 1))
        # Signs from the skew make the axes independent of the columns' order and units.
        along = standard @ vectors
        vectors = vectors * np.where(np.einsum("ni,ni,ni->i", along, along, along) < 0, -1, 1)
        matrix = np.ascontiguousarray(scale[:, None] * vectors / lengths)
        # Where nothing ends, a constant added to every reward changes no choice.
        shifts = not data.terminated.any() and np.ptp(data.rewards) > 0
        reward_offset = float(data.rewards.mean()) if shifts else 0.0
        projection = Projection(data.periods, offset, matrix)
        inverse = (spread[:, None] * vectors * lengths).T
        return cls(
            projection,
            inverse,
            _switches(x, projection, inverse),
            action_set,
            reward_offset,
            float(np.abs(data.rewards - reward_offset).mean()) or 1.0,
        )

    def samples(self, data: Transitions, weights: Array | None = None) -> Samples:
        points = self.projection(data.states)
        inputs = np.hstack([points, self.action_set.encode(data.actions)], dtype=np.float32)
        increments = self.projection(data.next_states) - points
        if data.terminated.all():  # then the next states are of no use, and may be placeholders
            increments[:] = 0.0
        rewards = (data.rewards - self.reward_offset) / self.reward_unit
        firsts = first_rows(data)
        outcomes = increments.astype(np.float32), rewards.astype(np.float32), data.terminated
        bounds = self._bounds(data, points, increments)
        rest = firsts, self.switches, bounds, inputs[:, :0]
        return Samples(inputs, *outcomes, *rest, weights=weights)

    def _bounds(self, data: Transitions, points: Floats, increments: Floats) -> Array:
        """Describe each column's range. An end at which the states pile up is a wall."""
        going, rows = ~data.terminated, []
        free = np.einsum("jd,dj->j", self.projection.matrix, self.inverse) > 0.999
        for j in np.flatnonzero(
            (data.periods == 0) & self.inverse[:, : len(data.periods)].any(axis=0)
        ):
            read = self.inverse[:, j]
            values = np.append(data.states[:, j], data.next_states[:, j])
            unit, stride = np.linalg.norm(read), np.abs(increments[going] @ read).max(initial=0.0)
            for side, end in (1, values.min()), (-1, values.max()):
                wall = free[j] and _piles_up(side * (data.next_states[going, j] - end))
                room = side * (self.projection.offset[j] - end) + (0.0 if wall else stride)
                push = side * unit * self.projection.matrix[j] * wall
                rows.append([np.append(side * read, room) / unit, np.append(push, not wall)])
        return np.array(rows, np.float32).reshape(-1, 2, points.shape[1] + 1)

    def states(self, points: Array) -> Floats:
        """Return the user's states at these points."""
        return from_circles(points @ self.inverse + self.projection.offset, self.projection.periods)

    def values(self, returns: Array, discount: float) -> Floats:
        """Return discounted returns in the user's units."""
        return np.asarray(returns, float) * self.reward_unit + self.reward_offset / (1 - discount)


def _piles_up(distances: Floats) -> bool:
    """Return whether 0 is met again and again, and not just as the tail of a coarse reading."""
    hits = np.count_nonzero(distances == 0)
    if hits < _WALL_HITS:
        return False
    return bool(2 * hits >= (distances == distances[distances > 0].min(initial=np.inf)).sum())


def _switches(x: Floats, projection: Projection, inverse: Floats) -> Array:
    """Describe the columns that take just two values and that no other column repeats."""
    low, high = x.min(axis=0), x.max(axis=0)
    free = np.einsum("jd,dj->j", projection.matrix, inverse) > 0.999
    columns = np.flatnonzero(((x == low) | (x == high)).all(axis=0) & free & (len(x) > 20))
    gaps = (high - low)[columns, None]
    reads = np.column_stack([inverse.T[columns], (projection.offset - low)[columns]]) / gaps
    turns = np.column_stack([projection.matrix[columns] * gaps, np.zeros(len(columns))])
    return np.ascontiguousarray(np.stack([reads, turns], axis=1), np.float32)
