"""A first actor, by KBSF value iteration on the learnt model.

That looks at the whole state space at once, so it finds distant goals that local improvement
misses; it blurs, so improvement still follows.
"""

import numpy as np

from kernelrl.checks import Array
from kernelrl.compute.neighbors import Neighbors
from kernelrl.compute.placement import mixed_centres
from kernelrl.models.regression.ensemble import Assessment, Ensemble, LearntSteps, Rollouts, at_each
from kernelrl.models.regression.expansion import Expansion, draw
from kernelrl.solvers.kbsf import ValueIteration
from kernelrl.solvers.policy_search.policy_iteration import examples_from, fit_actor

__all__ = ["kbsf_actor"]

_NEIGHBORS = 6
_MOST_ACTIONS = 16
_MOST_SPREAD = 3000
_HOLDS = 2, 8
_GAPS_PER_HOLD = 2.0


def kbsf_actor(
    ensemble: Ensemble,
    known: Assessment | None,
    count: int,
    centres: int,
    curious: bool = False,
) -> Expansion:
    """Return an actor that imitates the best policy on `count` representatives.

    A `curious` one ignores the task's reward, and is paid for being far from the samples.
    """
    actions = _actions(ensemble)
    points = _representatives(ensemble, known, actions, count)
    distances = Neighbors(points.astype(float)).query(points[:500].astype(float), 4)[0]
    gap = np.median(distances[:, -1]) ** 0.5
    # A step must cross a few gaps, or the smoothing's blur outweighs the action's effect.
    hold = int(np.clip(round(_GAPS_PER_HOLD * gap / ensemble.pace), *_HOLDS))
    model = LearntSteps(ensemble, min(hold, 1 + ensemble.horizon // 20), curious)
    returns = ValueIteration(model, points, actions, _NEIGHBORS, tol=3e-3, max_iter=40).q_values.T
    tried = at_each(points, actions)
    spans = ensemble.action_set.table
    if ensemble.barred is not None:
        returns[(tried * ensemble.barred(points)).any(axis=2)] = np.nan
    elif spans[:, 2].any():  # a mean of good continuous actions need not be good
        returns = np.where(returns == returns.max(axis=0), returns, returns.min(axis=0))
    examples = ensemble.anchored(examples_from(points, tried, returns))
    actor = ensemble.blank(centres, points)
    return fit_actor(actor, spans, examples, 2) if len(examples.mass) else actor


def _actions(ensemble: Ensemble) -> Array:
    """Return the scores of a few actions that span the choices."""
    action_set = ensemble.action_set
    levels = [
        np.array([[-1.0], [0.0], [1.0]]) if continuous else np.eye(stop - first)
        for first, stop, continuous in action_set.table
    ]
    sizes = [len(level) for level in levels]
    if np.prod(sizes, dtype=float) <= _MOST_ACTIONS or action_set.is_list:
        picks = np.indices(sizes).reshape(len(sizes), -1)
    else:
        picks = ensemble.rng.integers(sizes, size=(_MOST_ACTIONS // 2, len(sizes))).T
    return np.hstack([level[pick] for level, pick in zip(levels, picks, strict=True)])


def _representatives(
    ensemble: Ensemble, known: Assessment | None, actions: Array, count: int
) -> Array:
    """Scatter states around the data: some to cover it evenly, the rest as dense as it is."""
    rng, logged = ensemble.rng, ensemble.samples.points
    seeds = draw(logged, 2 * count, rng)
    seeds = np.vstack(
        [ensemble.states_of(known, count) if known else draw(logged, count, rng), seeds]
    )
    rollouts = Rollouts(ensemble, seeds, held=draw(actions, len(seeds), rng)[None], holds=3)
    rollouts.run(ensemble.idle, 3)
    candidates = np.vstack([rollouts.states[rollouts.weight > 0.3], seeds[-count:]])
    return candidates[mixed_centres(candidates, count, min(count // 2, _MOST_SPREAD), rng)]
