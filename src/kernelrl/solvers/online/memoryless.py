"""Do without a history where it helps to predict, but not to act."""

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.laws.smoother import Projection, Smoother
from kernelrl.models.regression.ensemble import Assessment, Rollouts
from kernelrl.models.regression.expansion import draw
from kernelrl.solvers.policy_search.planner import Planner
from kernelrl.solvers.policy_search.policy_gradient import IMITATED, imitation

__all__ = ["memoryless"]

_TOLERATED = 0.02  # a loss, in typical values


def memoryless(planner: Planner, best: Assessment, d: int) -> Smoother | None:
    """Return scores of the first d numbers of a state that are nearly as good as an actor's."""
    ensemble, rng = planner.ensemble, np.random.default_rng(0)  # so that asking changes nothing

    def readings(points: Array) -> Floats:
        return np.ascontiguousarray(planner.whitening.states(points)[:, :d])

    visited = draw(best.visited, IMITATED // 2, rng, best.chances)
    points = np.vstack([visited, draw(ensemble.samples.points, IMITATED // 2, rng)])
    projection = Projection.standard(planner.data.periods[:d], readings(points))
    choices = ensemble.action_set.picked(best.actor(points))
    pupil = imitation(projection(readings(points)), choices, rng)
    scores = Smoother.of_network(projection, pupil.network)
    judge = planner.judge(rng)
    with_history, without = (
        Rollouts(judge, judge.trials, seed=0).finish(actor, judge.span)[0]
        for actor in (best.actor, lambda points: scores(readings(points)))
    )
    loss = np.average(with_history - without, weights=ensemble.shares)
    return scores if loss * (1 - ensemble.discount) < _TOLERATED else None
