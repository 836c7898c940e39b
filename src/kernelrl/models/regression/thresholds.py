"""Find limits on single columns past which an episode always terminates.

Many tasks end only so. A limit is then known to within the gap between the furthest step that went
on and the nearest that did not, which no smooth classifier matches.
"""

import numpy as np

from kernelrl.checks import Array
from kernelrl.models.regression.samples import Samples

__all__ = ["SHARPNESS", "find_thresholds"]

_LEAST_ENDINGS, _LEAST_FOR_ONE = 10, 2
_EXPLAINED = 0.9  # If limits explain a smaller share of the endings, they are a coincidence.
SHARPNESS = 6.0  # the change in log-odds across the gap
_LEAST_GAP = 0.2  # of a typical last increment, so that a near miss still counts for something


def find_thresholds(
    samples: Samples, points: Array, ended: Array, costly: bool
) -> tuple[Array, Array]:
    """Return the thresholds of `compute.rollouts.ModelArrays`, and which points lie past one.

    `points` are the next states of some of the samples, and `ended` says which terminated. A few
    endings at the edge of the data may be a small goal, but if `costly`, one is taken for a limit.
    """
    going, inward = ~samples.terminated, samples.bounds[:, 0, :-1]
    thresholds, fallen = [], np.zeros(len(points), dtype=bool)
    least, least_for_one = (1, 1) if costly else (_LEAST_ENDINGS, _LEAST_FOR_ONE)
    if going.any() and len(inward) and ended.sum() >= least:
        edges = ((samples.points + samples.increments)[going] @ inward.T).min(axis=0)
        past = (edges - points @ inward.T) * ended[:, None]
        while (counts := (past[~fallen] > 0).sum(axis=0)).max() >= least_for_one:
            best = counts.argmax()
            gap = past[past[:, best] > 0, best].min()
            stride = np.median(np.abs(samples.increments[~going] @ inward[best]))
            slope = SHARPNESS / max(gap, _LEAST_GAP * stride)
            thresholds.append(slope * np.append(-inward[best], edges[best] - gap / 2))
            fallen |= past[:, best] > 0
    if fallen.sum() < _EXPLAINED * ended.sum():
        thresholds, fallen[:] = [], False
    return np.array(thresholds, np.float32).reshape(-1, 1, points.shape[1] + 1), fallen
