"""Learn backup policies on the model: linear laws, clipped to the actions, that save most states.

The first candidates are constant actions, regulators about the safest state, a clone of a trusted
controller, and the last backups. An evolution strategy improves them on states at the brink, each
of which meets one widened draw. Up to three are then kept, by the filter's own verdicts.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.compute.jit import compiled
from kernelrl.compute.lqr import finite_horizon_lqr
from kernelrl.models.posterior.draws import DRAWS
from kernelrl.models.posterior.dynamics import Dynamics
from kernelrl.safety.learnt.rollouts import (
    SIZE,
    Actions,
    Tables,
    judge,
    own_action,
    survey,
    workspace,
)

__all__ = ["STATES", "Backups", "clone", "learn_backups"]

STATES = 3 * DRAWS  # that the backups are judged on
_MOST, _OFFSPRING, _PARENTS, _GENERATIONS = 3, 16, 4, 4
_NEAR = 0.1  # of a barrier's size: a margin beyond this counts for little more
_LEAST_GAIN = 0.005  # in the mean worth of a state, for another backup to be kept
_SHORTEST = 4


class Backups(NamedTuple):
    """Gains and horizons as in `Tables`. A trusted controller's clone, if there is one, is last."""

    gains: Floats
    horizons: Array


def clone(actions: Actions, states: Floats, codes: Floats) -> Floats:
    """Return the gains of the law that best copies these actions, given as their codes."""
    middle, spread = states.mean(axis=0), states.std(axis=0) + 1e-12
    points = np.column_stack([(states - middle) / spread, np.ones(len(states))])
    low, high, _ = actions.limits
    listed, targets = len(actions.codes) > 0, codes
    for _ in range(30):  # Where the action is at its limit, the law may ask for more.
        gains = np.linalg.solve(
            points.T @ points + 1e-6 * np.eye(points.shape[1]), points.T @ targets
        )
        asked = points @ gains
        below, above = (codes <= 0, codes >= 1) if listed else (codes <= low, codes >= high)
        targets = np.where((below & (asked < codes)) | (above & (asked > codes)), asked, codes)
    slopes = gains[:-1].T / spread
    gains = np.column_stack([slopes, gains[-1] - slopes @ middle])
    return actions.codes @ gains if listed else gains


def learn_backups(
    tables: Tables,
    dynamics: Dynamics,
    states: Floats,
    safest: Floats,
    trusted: Floats | None,
    rng: np.random.Generator,
) -> Backups:
    """Return backups for `STATES` states. `tables` has the last ones, and the longest noise."""
    search = _Search(tables, dynamics, states)
    first = [*search.constants(), *search.regulators(safest), *tables.gains]
    pool = np.array([*first, *([] if trusted is None else [trusted])])
    worths, saved = search.worths(pool), np.full(len(states), -2.0)
    finalists = list(tables.gains[:_MOST])
    for _ in range(_MOST):
        for generation in range(_GENERATIONS):
            ranks = np.argsort(-np.maximum(worths, saved).mean(axis=1))
            offspring = search.mutated(pool[rng.choice(ranks[:_PARENTS], _OFFSPRING)], rng)
            pool, worths = (
                np.vstack([pool, offspring]),
                np.vstack([worths, search.worths(offspring)]),
            )
            gains = np.maximum(worths, saved).mean(axis=1) - saved.mean()
            if generation and gains.max() < _LEAST_GAIN:
                break
        if gains.max() < _LEAST_GAIN:
            break
        finalists.append(pool[gains.argmax()])
        saved = np.maximum(worths[gains.argmax()], saved)
    return search.chosen(np.array(finalists), trusted)


class _Search:
    """Laws are mutated in coordinates where the data and the actions span [-1, 1]."""

    def __init__(self, tables: Tables, dynamics: Dynamics, states: Floats) -> None:
        self.tables, self.dynamics, self.states = tables, dynamics, states
        d, (limits, _, self.codes) = states.shape[1], tables.actions
        self.middle, self.scale = dynamics.basis.middle[:d], dynamics.basis.scale[:d]
        self.centre, self.half = limits[:2].mean(axis=0), (limits[1] - limits[0]) / 2
        if len(self.codes):
            self.centre, self.half = np.zeros(len(self.codes)), np.ones(len(self.codes))
        self.longest = len(tables.draws.noise)
        usual = 2 * tables.horizons.min() if len(tables.horizons) else self.longest
        self.steps = int(np.clip(usual, self.longest // 3, self.longest))

    def constants(self) -> Iterator[Floats]:
        outputs = len(self.half)
        levels = [*np.eye(outputs)]
        if not len(self.codes):
            levels += [*-np.eye(outputs), *np.outer([-1, 0, 1], np.ones(outputs))]
        for level in np.unique(levels, axis=0):
            yield self._raw(np.column_stack([np.zeros((outputs, len(self.middle))), level]))

    def regulators(self, safest: Floats) -> Iterator[Floats]:
        """Yield regulators of the model, linearised at a state and action, about a rest near it."""
        d, scale = len(self.middle), self.dynamics.basis.scale
        nudges = np.diag(0.3 / scale)
        above, below, [drift] = map(
            self.dynamics.increments, (safest + nudges, safest - nudges, safest[None])
        )
        slopes = (above - below).T / 0.6 * scale[:d, None]
        rest = safest - np.linalg.lstsq(slopes, drift * scale[:d], 1e-3)[0] / scale
        prices = [np.diag(np.where(np.arange(len(scale)) < d, 1, p)) for p in (0.01, 0.3, 10)]
        regulator = finite_horizon_lqr(slopes + np.eye(*slopes.shape), np.array(prices), 1.0, 50)
        for gain in regulator.gain * scale[:d] / scale[d:, None]:
            law = np.column_stack([gain, rest[d:] - gain @ rest[:d]])
            if np.isfinite(law).all():
                yield self.codes @ law if len(self.codes) else law

    def mutated(self, laws: Floats, rng: np.random.Generator) -> Floats:
        slopes = laws[..., :-1]
        level = laws[..., -1] + slopes @ self.middle - self.centre
        scaled = np.dstack([slopes / self.scale, level]) / np.maximum(self.half, 1e-300)[:, None]
        sizes = np.sqrt(np.mean(scaled**2, axis=2, keepdims=True)) + 0.3
        steps = np.exp(rng.uniform(-2.5, 0.3, (len(laws), 1, 1)))
        scaled += steps * sizes * rng.normal(size=laws.shape)
        scaled *= np.exp(rng.normal(0, 0.5, (len(laws), 1, 1)))
        return self._raw(scaled * np.minimum(30 / np.abs(scaled).max((1, 2), keepdims=True), 1))

    def worths(self, laws: Floats) -> Floats:
        """Return each law's worth at each state: mostly for its least margin, and its last."""
        margins = self._margins(self.tables, laws, self.steps)
        return _worth(margins.min(axis=1)) + 0.2 * _worth(margins[:, -1] / 3)

    def chosen(self, laws: Floats, trusted: Floats | None) -> Backups:
        """Return the few laws that certify most, and the trusted one."""
        count, laws = len(laws), laws if trusted is None else np.vstack([laws, trusted[None]])
        horizons, grades = self._horizons(laws), np.empty((count, len(self.states)))
        _grade(self.tables._replace(gains=laws, horizons=horizons), self.states, grades)
        worths = _worth(grades) - 0.02 * horizons[:count, None] / self.longest
        kept: list[int] = []
        saved = np.full(len(self.states), -2.0)
        while len(kept) < _MOST:
            gains = np.maximum(worths, saved).mean(axis=1) - saved.mean()
            if gains.max() < _LEAST_GAIN:
                break
            kept.append(int(gains.argmax()))
            saved = np.maximum(worths[kept[-1]], saved)
        kept += range(count, len(laws))
        return Backups(laws[kept], horizons[kept])

    def _horizons(self, laws: Floats) -> Array:
        """Return half as much again as each law takes to come its nearest to a limit, or break it.

        That is read from the longest rollouts of the mean model.
        """
        tables = self.tables._replace(draws=self.dynamics.draws(self.longest, widened=False))
        lowest = np.minimum.accumulate(self._margins(tables, laws, self.longest), axis=1)
        ends = lowest[:, -1:]
        unsettled = (lowest > np.maximum(ends + 0.002, 0)) & (ends < 2 * _NEAR)
        steps = 3 * unsettled.sum(axis=1).max(axis=1) // 2 + _SHORTEST + len(self.middle)
        return np.minimum(steps, self.longest)

    def _margins(self, tables: Tables, laws: Floats, steps: int) -> Floats:
        out = np.empty((len(laws), steps, len(self.states)))
        survey(tables._replace(gains=np.ascontiguousarray(laws)), self.states, out)
        return out

    def _raw(self, scaled: Floats) -> Floats:
        laws = scaled * self.half[:, None] * np.append(self.scale, 1)
        laws[..., -1] += self.centre - laws[..., :-1] @ self.middle
        return laws


def _worth(margins: Floats) -> Floats:
    return margins / (np.abs(margins) + _NEAR)


@compiled
def _grade(tables: Tables, states: Floats, out: Floats) -> None:
    """Fill out (B, n) with the least scaled clearance of each backup's own action at each state."""
    work, code = workspace(tables), np.empty(tables.actions.codes.shape[1])
    for backup in range(len(out)):
        for i in range(len(states)):
            for j in range(states.shape[1]):
                work.state[j] = states[i, j]
            own_action(tables, backup, work, code)
            judge(tables, backup, code, -30.0, work)
            out[backup, i] = np.min(work.clearances / tables.barriers[SIZE])
