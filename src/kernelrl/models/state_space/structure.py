"""A model's structure, its prior, and the moves that grow it without changing what it predicts."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.models.state_space.loops import Dynamics, Run

__all__ = ["Candidate", "Prior", "flatten", "unflatten"]

_STEPS = 4  # in a new ridge function
_SHARPNESS = 0.3  # the prior's mean of log s
# The prior's standard deviations, for whitened states.
_LINEAR, _PROJECTION, _WEIGHT, _CENTRE, _LOG_SHARPNESS, _POLE = 3.0, 1.0, 0.5, 2.0, 1.0, 0.003
_DRIFT_POLE = 0.998


class Prior(NamedTuple):
    """Each parameter's mean and standard deviation, flattened. The latter is 0 for a fixed one."""

    mean: Floats
    spread: Floats


def flatten(dynamics: Dynamics) -> Array:
    """Return the parameters as one vector."""
    return np.concatenate([part.ravel() for part in dynamics[:-1]])


def unflatten(vector: Array, like: Dynamics) -> Dynamics:
    """Undo `flatten`, with the shapes of `like`."""
    parts, at = [], 0
    for part in like[:-1]:
        parts.append(vector[at : at + part.size].reshape(part.shape))
        at += part.size
    return Dynamics._make([*parts, like.bounds])


@dataclass(frozen=True, eq=False)
class Candidate:
    """A model in standardised units, with the state at the start of each record.

    Attributes:
        delays: each input's dead time, in rows.
        pace: how far each state typically moves in a row. It sizes the nonlinearity's prior.
        drifts: how many of the last states are unmeasured loads, which no input moves.
        filtered: whether the readings correct the state. Otherwise the gain stays 0.
        stable: whether fits keep the plant from growing.
    """

    dynamics: Dynamics
    delays: tuple[int, ...]
    initial: Floats
    pace: Floats
    drifts: int = 0
    filtered: bool = False
    stable: bool = False

    @classmethod
    def linear(cls, matrix: Floats, gain: Floats, delays: tuple[int, ...], initial: Floats) -> Self:
        """Return a model without ridge functions, which is filtered unless the gain is 0."""
        none, projections = np.zeros(0), np.zeros((0, matrix.shape[1] - 1))
        matrix, gain, initial = (np.array(part, order="C") for part in (matrix, gain, initial))
        dynamics = Dynamics(matrix, gain, projections, none, none, none, np.zeros(1, np.int64))
        return cls(dynamics, delays, initial, np.ones(len(gain)), 0, bool(gain.any()))

    @property
    def size(self) -> int:
        """The number of states, loads included."""
        return len(self.dynamics.gain)

    @property
    def order(self) -> int:
        """The number of the plant's own states."""
        return self.size - self.drifts

    @property
    def rank(self) -> int:
        """The number of ridge functions."""
        return len(self.dynamics.projections)

    @property
    def reach(self) -> Floats:
        """How much a ridge function may typically add to each of (x', ŷ)."""
        return np.append(self.pace, np.ones(self.dynamics.gain.shape[1]))

    def changed(self, **parts: Array) -> Self:
        """Return this model with other parts in its dynamics."""
        ordered = {name: np.ascontiguousarray(part) for name, part in parts.items()}
        return replace(self, dynamics=self.dynamics._replace(**ordered))

    def prior(self, room: float = 1.0) -> Prior:
        """Return a prior that shrinks the ridge functions to 0, and loosely holds the rest.

        For a function that has grown large, it widens to match, by a factor of at most `room`.
        """
        now, n, size = self.dynamics, self.order, self.size
        ridges = size + len(self.delays) + 1
        mean = unflatten(flatten(now), now)
        spread = unflatten(np.full(len(flatten(now)), _LINEAR), now)
        mean.weights[:], mean.centres[:], mean.sharpness[:] = 0, 0, _SHARPNESS
        spread.matrix[:, ridges:] = self.reach[:, None]
        spread.projections[:], spread.weights[:] = _PROJECTION, _WEIGHT
        for first, end in pairwise(now.bounds):
            size_now = np.sqrt(np.mean(now.weights[first:end] ** 2))
            spread.weights[first:end] = max(_WEIGHT, min(size_now, room * _WEIGHT))
        spread.centres[:], spread.sharpness[:] = _CENTRE, _LOG_SHARPNESS
        spread.gain[:] *= self.filtered
        spread.matrix[n:size], spread.matrix[size:, n:size], spread.projections[:, n:size] = 0, 0, 0
        loads = np.arange(n, size)
        mean.matrix[loads, loads], spread.matrix[loads, loads] = _DRIFT_POLE, _POLE
        return Prior(flatten(mean), flatten(spread))

    def unfiltered(self) -> Self:
        """Return the plant alone: no loads, and no correction by the readings."""
        plant = self.without_states(np.arange(self.order, self.size))
        free = plant.changed(gain=np.zeros_like(plant.dynamics.gain))
        return replace(free, drifts=0, filtered=False, stable=True)

    def without_states(self, states: Array) -> Self:
        """Return this model with some states held at 0."""
        G, K, P = self.dynamics[:3]
        G = np.delete(np.delete(G, states, 0), states, 1)
        cut = self.changed(
            matrix=G, gain=np.delete(K, states, 0), projections=np.delete(P, states, 1)
        )
        initial = np.ascontiguousarray(np.delete(self.initial, states, 1))
        return replace(cut, initial=initial, pace=np.delete(self.pace, states))

    def _with_blank_states(self, at: int, count: int) -> Self:
        (G, K, P), where = self.dynamics[:3], [at] * count
        G = np.insert(np.insert(G, where, 0, 0), where, 0, 1)
        new = self.changed(
            matrix=G, gain=np.insert(K, where, 0, 0), projections=np.insert(P, where, 0, 1)
        )
        initial = np.ascontiguousarray(np.insert(self.initial, where, 0, 1))
        return replace(new, initial=initial, pace=np.insert(self.pace, where, 1))

    def with_state(self, pole: float, source: Floats) -> Self:
        """Add a state that lags `source` · (x, u), and so far affects nothing."""
        n = self.order
        new = self._with_blank_states(n, 1)
        row = np.insert((1 - pole) * source, n, pole)
        new.dynamics.matrix[n, : len(row)], new.pace[n] = row, 1 - pole
        return new

    def with_drifts(self, gain: float) -> Self:
        """Add a slow load to each sensor, which takes up this share of the sensor's error."""
        n, p = self.dynamics.gain.shape
        new = self._with_blank_states(n, p)
        new.dynamics.matrix[n:, n : n + p] = np.vstack([_DRIFT_POLE * np.eye(p), np.eye(p)])
        # The filter's steady error under a load has the opposite sign if the plant is unstable.
        G, K = self.dynamics.matrix[:, :n], self.dynamics.gain
        steady = np.eye(p) - G[n:] @ np.linalg.pinv(np.eye(n) - G[:n] + K @ G[n:]) @ K
        left, _, right = np.linalg.svd(steady)
        new.dynamics.gain[n:] = gain * (left @ right).T
        return replace(new, drifts=p, filtered=True)

    def with_ridge(self, direction: Floats, outlet: Floats, run: Run) -> Self:
        """Add a ridge function of `direction` · (x, u) that is so far 0, and feeds (x', ŷ)."""
        G, _, P, weights, centres, sharpness, bounds = self.dynamics
        z = run.regressors[:, : len(direction)] @ direction
        spread = z.std() + 1e-12
        low, high = np.quantile(z / spread, [0.05, 0.95])
        places = np.linspace(low, high, _STEPS)
        return self.changed(
            matrix=np.column_stack([G, outlet]),
            projections=np.vstack([P, direction / spread]),
            weights=np.append(weights, np.zeros(_STEPS)),
            centres=np.append(centres, places),
            sharpness=np.append(sharpness, np.full(_STEPS, _SHARPNESS)),
            bounds=np.append(bounds, bounds[-1] + _STEPS),
        )

    def with_steps(self, ridge: int, places: Floats, sharpness: Floats) -> Self:
        """Give a ridge function more steps, which so far have no weight."""
        now = self.dynamics
        at = [now.bounds[ridge + 1]] * len(places)
        return self.changed(
            weights=np.insert(now.weights, at, 0),
            centres=np.insert(now.centres, at, places),
            sharpness=np.insert(now.sharpness, at, sharpness),
            bounds=now.bounds + len(places) * (np.arange(len(now.bounds)) > ridge),
        )

    def whitened(self, run: Run) -> Self:
        """Return the same model in the basis where the plant's states along a run are white.

        Among such bases it takes the one whose increments are uncorrelated too (slow feature
        analysis). That parts a position from its velocity, however fast the sampling.
        """
        n, size = self.order, self.size
        constant = size + len(self.delays)
        states = run.regressors[:, :n]
        mean = states.mean(axis=0)
        values, vectors = np.linalg.eigh((states - mean).T @ (states - mean) / len(states))
        white = vectors / np.sqrt(np.maximum(values, 1e-14 * values[-1] + 1e-20))
        moves = (run.regressors @ self.dynamics.matrix[:n].T - states) @ white
        values, vectors = np.linalg.eigh(moves.T @ moves / len(moves))
        into = (white @ vectors).T
        back = np.linalg.inv(into)
        G, K, P, initial, pace = (a.copy() for a in (*self.dynamics[:3], self.initial, self.pace))
        centres = self.dynamics.centres - np.repeat(P[:, :n] @ mean, np.diff(self.dynamics.bounds))
        G[:, constant] += G[:, :n] @ mean
        G[:n, constant] -= mean
        G[:n], K[:n] = into @ G[:n], into @ K[:n]
        G[:, :n], P[:, :n] = G[:, :n] @ back, P[:, :n] @ back
        initial[:, :n], pace[:n] = (initial[:, :n] - mean) @ into.T, np.sqrt(np.abs(values) + 1e-12)
        new = self.changed(matrix=G, gain=K, projections=P, centres=centres)
        spreads = (run.regressors[:, :constant] @ self.dynamics.projections.T).std(axis=0)
        return replace(new, initial=initial, pace=pace)._rescaled(spreads + 1e-9)

    def _rescaled(self, spreads: Floats) -> Self:
        """Give each ridge function an argument of unit spread, and an outlet of unit size."""
        G, _, P, weights, centres, sharpness, bounds = self.dynamics
        G, steps, first = G.copy(), np.diff(bounds), G.shape[1] - self.rank
        sizes = np.linalg.norm(G[:, first:] / self.reach[:, None], axis=0) + 1e-9
        G[:, first:] /= sizes
        return self.changed(
            matrix=G,
            projections=P / spreads[:, None],
            weights=weights * np.repeat(sizes, steps),
            centres=centres / np.repeat(spreads, steps),
            sharpness=sharpness + np.repeat(np.log(spreads), steps),
        )
