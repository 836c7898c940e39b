"""Build the filter from samples: the model, the standoffs from the limits, the backups."""

from typing import NamedTuple

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.data.episodes import first_rows
from kernelrl.data.transitions import Transitions
from kernelrl.laws.actions import ActionSet
from kernelrl.laws.history import History, ages_in
from kernelrl.models.posterior.dynamics import Dynamics, learn_dynamics
from kernelrl.safety.learnt.actions import as_numbers, codes_of, tabulated
from kernelrl.safety.learnt.backups import STATES, clone, learn_backups
from kernelrl.safety.learnt.constraints import Constraints
from kernelrl.safety.learnt.rollouts import OVERTIME, SIZE, Actions, Tables
from kernelrl.safety.learnt.shield import Shield

__all__ = ["Design", "design"]

_APPROACH = 0.5  # of the samples' least margin: the filter goes no nearer than that
_STANDOFFS = 2e-3, 0.1  # of a barrier's size; between them the least one is (_FEW / samples)^1.5
_FEW = 50
_LONGEST = 100, 400  # steps of a rollout, between which the episodes' length decides
_RUN, _MOST_RUNS = 50, 300
_NO_HISTORY = History()
_PUSH = 12  # steps at most, by which samples are pushed on towards the brink


class Design(NamedTuple):
    """A filter, and the model that it was built on."""

    shield: Shield
    dynamics: Dynamics


def design(
    data: Transitions,
    action_set: ActionSet,
    constraints: Constraints,
    rng: np.random.Generator,
    trusted: tuple[Floats, Floats] | None = None,
    earlier: Design | None = None,
    history: History = _NO_HISTORY,
) -> Design:
    """Learn a filter from rows that are in order within their episodes.

    `trusted` holds readings, and as numbers what a controller that keeps the limits does there.
    """
    settled = ages_in(data) >= max(history.readings, history.actions)
    data = history.of(data, action_set)
    actions, starts = tabulated(action_set), data.states[first_rows(data)]
    longest = int(np.clip(np.unique(data.episodes, return_counts=True)[1].max(), *_LONGEST))
    barriers = _sizes_and_standoffs(constraints(data.next_states))
    usable = settled & ~data.terminated  # What came before an episode's start is not known.
    data = data[usable] if usable.any() else data
    room = (constraints(data.states) / barriers[SIZE]).min(axis=1)
    rows = _thinned(room, rng)
    data, room = data[rows], room[rows]
    inputs = np.hstack([data.states, codes_of(actions, as_numbers(action_set, data.actions))])
    before = earlier.dynamics if earlier else None
    dynamics = learn_dynamics(inputs, data.next_states, data.periods, room, before, rng)

    outputs, d = len(actions.codes) or actions.limits.shape[1], data.states.shape[1]
    last = earlier.shield.tables if earlier else None
    tables = Tables(
        dynamics.draws(longest),
        actions,
        np.array([constraints.native.address]),
        barriers,
        last.gains if last else np.zeros((0, outputs, d + 1)),
        last.horizons if last else np.zeros(0, np.int64),
        _order(dynamics, actions, data.states[rng.integers(len(data), size=32)]),
    )
    states = _brink(dynamics, actions, constraints, data.states, room, rng)
    states[: STATES // 6] = starts[rng.integers(len(starts), size=STATES // 6)]
    safest = inputs[np.argsort(-room)[: len(room) // 5 + 1]].mean(axis=0)
    law = None
    if trusted:
        readings = np.pad(trusted[0], ((0, 0), (0, d - trusted[0].shape[1])))
        law = clone(actions, readings, codes_of(actions, trusted[1]))
    gains, horizons = learn_backups(tables, dynamics, states, safest, law, rng)
    noise = tables.draws.noise[: max(horizons.max(), 2 * longest // OVERTIME)].copy()
    draws = tables.draws._replace(noise=noise)
    tables = tables._replace(draws=draws, gains=gains, horizons=horizons)
    return Design(Shield(constraints, tables), dynamics)


def _sizes_and_standoffs(margins: Floats) -> Floats:
    """Return `Tables.barriers`. The filter nears a limit by halves, and slowly if data are few."""
    margins = np.abs(np.where(np.isfinite(margins), margins, 0.0))
    sizes = np.quantile(margins, 0.9, axis=0)
    sizes = np.where(sizes > 0, sizes, 1.0)
    least = np.clip((_FEW / len(margins)) ** 1.5, *_STANDOFFS)
    return np.array([sizes, np.maximum(_APPROACH * margins.min(axis=0), least * sizes)])


def _thinned(room: Floats, rng: np.random.Generator) -> Array:
    """Return the rows to learn from: of very many, the runs nearest to a limit and some others."""
    runs = np.arange(len(room)) // _RUN
    order = np.argsort(np.minimum.reduceat(room, np.arange(0, len(room), _RUN)))
    rng.shuffle(order[_MOST_RUNS // 2 :])
    return np.flatnonzero(np.isin(runs, order[:_MOST_RUNS]))


def _brink(
    dynamics: Dynamics,
    actions: Actions,
    constraints: Constraints,
    states: Floats,
    room: Floats,
    rng: np.random.Generator,
) -> Floats:
    """Draw samples, mostly near a limit. Push half on with a held action, up to the limits."""
    inside = np.flatnonzero(room >= min(0.0, room.max()))
    ranks = (len(inside) * rng.random(STATES) ** 2).astype(int)
    drawn = states[inside[np.argsort(room[inside])][ranks]]
    if len(actions.codes):
        held = rng.choice(actions.codes, STATES)
    else:
        low, high, _ = actions.limits
        held = np.where(rng.random((STATES, len(low))) < 0.5, low, high)
    steps = rng.integers(-_PUSH, _PUSH, STATES)
    for step in range(_PUSH):
        moved = drawn + dynamics.increments(np.hstack([drawn, held]))
        going = (step < steps) & constraints.hold(moved)
        drawn[going] = moved[going]
    return drawn


def _order(dynamics: Dynamics, actions: Actions, states: Floats) -> Array:
    """Sort a list's actions by how alike they move the plant, since their numbers may be labels."""
    scale, rows = dynamics.basis.scale[: states.shape[1]], (len(states), 1)
    effects = np.zeros((len(actions.codes), states.size))
    for effect, code in zip(effects, actions.codes, strict=True):
        effect[:] = (scale * dynamics.increments(np.hstack([states, np.tile(code, rows)]))).ravel()
    distances = np.linalg.norm(effects[:, None] - effects, axis=2) - np.eye(len(effects))
    return np.argsort(distances, axis=1, kind="stable")
