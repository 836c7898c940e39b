"""Shrink a controller: keep the local models that its runs need most. The filter stays whole."""

from dataclasses import replace

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.compute.neighbors import Neighbors
from kernelrl.compute.placement import k_centres
from kernelrl.export.budget import Budget, Shrinking, alike, rounded
from kernelrl.models.symbolic.simulation import Simulation, simulate
from kernelrl.safety.selection import allowed_states
from kernelrl.solvers.optimal_control.filtered import FilteredLaw
from kernelrl.solvers.optimal_control.laws import LocalLaws, embed

__all__ = ["shrink_controller"]

_RUNS, _MOST_SAMPLES = 48, 2000
_STATES = 4000
_USED = 3  # of the nearest models at each visited state
_CROWDING = 0.5, 0.25, 0.0


def shrink_controller(
    controller: FilteredLaw, budget: Budget, seed: int
) -> tuple[FilteredLaw, Shrinking]:
    """Return a controller within the budget, and what it loses in closed loop from new starts."""
    rng = np.random.default_rng(seed)
    laws = LocalLaws(controller.system, *map(rounded, controller.laws.parts))
    small = replace(controller, laws=laws)
    if not budget.allows(small):
        small = _thinned(small, budget, rng)
    starts = _starts(controller, rng)
    before, after = (_run(c, starts, seed) for c in (controller, small))
    states = _visited(before, rng)
    own, other = (c.choose(states).control for c in (controller, small))
    agreement = alike(own, other, controller.system.control_span)
    counts = len(controller.laws), len(small.laws)
    return small, Shrinking(counts, agreement, -before.cost, after.cost - before.cost, "runs")


def _thinned(whole: FilteredLaw, budget: Budget, rng: np.random.Generator) -> FilteredLaw:
    """Spread models over all states, or over those that runs visit, whichever costs less."""
    points, starts = embed(whole.system, whole.laws.centres), _starts(whole, rng)
    everywhere = _spread(points, np.arange(len(points)), _CROWDING[0])
    count = budget.largest(lambda n: _keeping(whole, everywhere[:n]), 1, len(everywhere))
    visited = embed(whole.system, _visited(_run(whole, starts, 0), rng))
    used = np.union1d(Neighbors(points).query(visited, _USED)[1], len(points) - 1)
    orders = everywhere, *(_spread(points, used, crowding) for crowding in _CROWDING)
    candidates = filter(budget.allows, (_keeping(whole, order[:count]) for order in orders))
    return min(candidates, key=lambda candidate: _run(candidate, starts, 0).cost)


def _spread(points: Floats, among: Array, crowding: float) -> Array:
    """Order models so that any first few are well spread.

    The last model regulates about the rest point. It comes first, and with more `crowding` the
    others gather closer to it.
    """
    gaps = points[among] - points[-1]
    radii = np.linalg.norm(gaps, axis=1, keepdims=True) + 1e-12
    return among[k_centres(gaps / radii**crowding, len(among), len(among) - 1)]


def _keeping(controller: FilteredLaw, kept: Array) -> FilteredLaw:
    laws = LocalLaws(controller.system, *(part[np.sort(kept)] for part in controller.laws.parts))
    return replace(controller, laws=laws, info={**controller.info, "models": len(laws)})


def _starts(controller: FilteredLaw, rng: np.random.Generator) -> Floats:
    """Return allowed states, those that the filter certifies first."""
    states = allowed_states(controller.system, 4 * _RUNS, rng)
    return states[np.argsort(~controller.certifies(states), kind="stable")[:_RUNS]]


def _run(controller: FilteredLaw, starts: Floats, seed: int) -> Simulation:
    system = controller.system
    duration = min(controller.info.get("duration", np.inf), _MOST_SAMPLES * system.sample_time)
    return simulate(system, controller, starts, duration, seed=seed)


def _visited(runs: Simulation, rng: np.random.Generator) -> Floats:
    """Return states along the runs, in proportion to the distance covered there."""
    scaled = runs.states / (runs.states.std(axis=(0, 1)) + 1e-300)
    paces = np.linalg.norm(np.diff(scaled, axis=1), axis=2).ravel()
    paces = np.minimum(paces, np.quantile(paces, 0.99)) + 1e-300
    states = runs.states[:, :-1].reshape(len(paces), -1)
    return rng.choice(states, _STATES, p=paces / paces.sum())
