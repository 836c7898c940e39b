"""Keep a plan to a dependable law beyond the logged states.

A model says nothing there but that a trajectory is lost. An actor that is left free may then push
the state further out, and the first start outside the log's is the end of the plant.
"""

from collections.abc import Callable

import numpy as np

from kernelrl.checks import Array
from kernelrl.compute.neighbors import Neighbors
from kernelrl.models.regression.choices import Examples, expected
from kernelrl.models.regression.ensemble import Ensemble, Rollouts
from kernelrl.models.regression.expansion import Expansion, draw
from kernelrl.models.regression.samples import at_most

__all__ = ["anchoring"]

_INFLATION = 1.5, 4.0
_MOST_LOGGED = 20_000
_NEIGHBOR, _USUAL = 8, 0.98  # The log reaches as far as this share of it is from that neighbour.
_MASS = 0.3  # of an average example


def anchoring(ensemble: Ensemble, law: Expansion, count: int) -> Callable[[Examples], Examples]:
    """Return a function that gives examples the law's choices beyond the data, and adds more."""
    rng, logged = ensemble.rng, ensemble.samples.points
    index = Neighbors(at_most(_MOST_LOGGED, logged, rng).astype(float))
    reach = np.quantile(
        index.query(draw(logged, 500, rng).astype(float), _NEIGHBOR)[0][:, -1], _USUAL
    )

    def is_beyond(points: Array) -> Array:
        return index.query(points.astype(float), 1)[0][:, 0] > reach

    def choices(points: Array) -> Array:
        return expected(law(points).T, ensemble.action_set.table).T

    # A step of the model brings inflated states back within its walls and onto its surfaces.
    inflated = draw(logged, count, rng) * rng.uniform(*_INFLATION, (count, 1))
    near = Rollouts(ensemble, inflated).run(law, 1).states[0]
    near = near[is_beyond(near)]
    ring = np.vstack([near, 2 * near])
    anchors = Examples(ring, choices(ring), np.full(len(ring), _MASS))

    def anchored(examples: Examples) -> Examples:
        beyond, targets = is_beyond(examples.points), examples.targets.copy()
        targets[beyond] = choices(examples.points[beyond])
        return Examples.joined(examples._replace(targets=targets), anchors)

    return anchored
