"""A first actor from smoothing: solve the model on scattered representatives.

This is KBSF with the model in place of the samples. It looks at the whole state space at once, so
it finds distant goals that local improvement misses; it blurs, so improvement still follows.
"""

import numpy as np

from kernelrl.checks import Array
from kernelrl.compute.neighbors import Neighbors
from kernelrl.compute.placement import k_centres
from kernelrl.compute.sums import normalised_weights
from kernelrl.compute.sweeps import SparseRows
from kernelrl.kernels import Gaussian
from kernelrl.mdp import solve_mdp
from kernelrl.planning.expansion import Expansion, draw
from kernelrl.planning.improvement import examples_from, teach
from kernelrl.planning.samples import at_most
from kernelrl.planning.simulation import Assessment, Batch, Simulation

__all__ = ["smoothed_actor"]

_NEIGHBORS = 6
_MOST_ACTIONS = 16
_MOST_SPREAD, _MOST_LOGGED = 3000, 20_000
_HOLDS = 2, 8
_GAPS_PER_HOLD = 2.0


def smoothed_actor(
    simulation: Simulation,
    known: Assessment | None,
    count: int,
    centres: int,
    curious: bool = False,
) -> Expansion:
    """Return an actor that imitates the best policy on `count` representatives.

    A `curious` one ignores the task's reward, and is paid for being far from the samples.
    """
    actions = _actions(simulation)
    points = _representatives(simulation, known, actions, count)
    index = Neighbors(points.astype(float))
    gap = np.median(index.query(points[:500].astype(float), 4)[0][:, -1]) ** 0.5
    # A step must cross a few gaps, or the smoothing's blur outweighs the action's effect.
    hold = int(np.clip(round(_GAPS_PER_HOLD * gap / simulation.pace), *_HOLDS))
    hold = min(hold, 1 + simulation.horizon // 20)
    tried = np.broadcast_to(actions[:, None], (len(actions), count, actions.shape[1]))
    batch = Batch(simulation, points, held=tried, holds=hold).run(simulation.idle, hold)
    ends = batch.states.transpose(1, 0, 2).reshape(-1, points.shape[1])
    squared, columns = index.query(ends.astype(float), _NEIGHBORS)
    weights = normalised_weights(Gaussian.formula, 4 * squared / (squared[:, -1:] + 1e-12))
    discount = simulation.discount**hold
    weights *= np.minimum(batch.weight.T.reshape(-1, 1) / (discount or 1.0), 1)
    transitions, rewards = SparseRows.regular(columns, weights), batch.earned.T.astype(float)
    if curious:
        logged = Neighbors(
            at_most(_MOST_LOGGED, simulation.samples.points, simulation.rng).astype(float)
        )
        rewards = np.sqrt(logged.query(ends.astype(float), _NEIGHBORS)[0][:, -1]).reshape(count, -1)
    returns = solve_mdp(
        transitions, rewards, discount, tol=3e-3, max_iter=40, warn=False
    ).q_values.T
    spans = simulation.action_set.table
    if simulation.barred is not None:
        returns[(tried * simulation.barred(points)).any(axis=2)] = np.nan
    elif spans[:, 2].any():  # a mean of good continuous actions need not be good
        returns = np.where(returns == returns.max(axis=0), returns, returns.min(axis=0))
    examples = simulation.anchored(examples_from(points, tried, returns))
    actor = simulation.blank(centres, points)
    return teach(actor, spans, examples, 2) if len(examples.mass) else actor


def _actions(simulation: Simulation) -> Array:
    """Return the scores of a few actions that span the choices."""
    action_set = simulation.action_set
    levels = [
        np.array([[-1.0], [0.0], [1.0]]) if continuous else np.eye(stop - first)
        for first, stop, continuous in action_set.table
    ]
    sizes = [len(level) for level in levels]
    if np.prod(sizes, dtype=float) <= _MOST_ACTIONS or action_set.is_list:
        picks = np.indices(sizes).reshape(len(sizes), -1)
    else:
        picks = simulation.rng.integers(sizes, size=(_MOST_ACTIONS // 2, len(sizes))).T
    return np.hstack([level[pick] for level, pick in zip(levels, picks, strict=True)])


def _representatives(
    simulation: Simulation, known: Assessment | None, actions: Array, count: int
) -> Array:
    """Scatter states around the data: some to cover it evenly, the rest as dense as it is."""
    rng, logged = simulation.rng, simulation.samples.points
    seeds = draw(logged, 2 * count, rng)
    seeds = np.vstack(
        [simulation.states_of(known, count) if known else draw(logged, count, rng), seeds]
    )
    batch = Batch(simulation, seeds, held=draw(actions, len(seeds), rng)[None], holds=3)
    batch.run(simulation.idle, 3)
    candidates = np.vstack([batch.states[batch.weight > 0.3], seeds[-count:]])
    spread = candidates[k_centres(candidates.astype(float), min(count // 2, _MOST_SPREAD))]
    return np.vstack([spread, draw(candidates, count - len(spread), rng)])
