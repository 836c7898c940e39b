"""Find the few columns on which a narrow peak of the reward depends.

A handful of visits to a peak fit any number of metrics, nearly all of which put the next peak in
the wrong place. But such a reward is usually a test of a few columns, and those can be searched:
every pair, and then one more while it helps, each judged by nearest neighbours from other times.
"""

from itertools import combinations

import numpy as np

from kernelrl.checks import Array
from kernelrl.compute.neighbors import Neighbors
from kernelrl.models.regression.samples import Samples, at_most

__all__ = ["peak_directions"]

_FLAT, _MOSTLY = 0.01, 0.5  # most rewards must be within this share of their range from the least
_ON_PEAK, _OFF_PEAK, _LEAST_ON_PEAK = 400, 800, 8
_STRETCHES, _NEIGHBORS = 24, 3
_MOST_COLUMNS, _MOST_CHOSEN = 24, 5
_BETTER = 0.85  # a factor on the error, for each further column


def peak_directions(samples: Samples, after: Array, rng: np.random.Generator) -> Array | None:
    """Return the rows (c, d) that read those columns from the next points, if there is a peak."""
    rewards, readers = samples.rewards, samples.bounds[::2, 0, :-1]
    on = rewards > rewards.min() + _FLAT * np.ptp(rewards)
    if on.mean() > _MOSTLY or on.sum() < _LEAST_ON_PEAK or not 2 < len(readers) <= _MOST_COLUMNS:
        return None
    rows = np.append(
        at_most(_ON_PEAK, np.flatnonzero(on), rng), at_most(_OFF_PEAK, np.flatnonzero(~on), rng)
    )
    columns, odd = (after[rows] @ readers.T).astype(float), rows * _STRETCHES // len(on) % 2 == 1
    if min(odd.sum(), (~odd).sum()) < _NEIGHBORS:
        return None

    def error(chosen: tuple[int, ...]) -> float:
        total = 0.0
        for known in odd, ~odd:
            points, others = (columns[np.ix_(part, chosen)] for part in (known, ~known))
            nearest = Neighbors(points).query(others, _NEIGHBORS)[1]
            total += ((rewards[rows[known]][nearest].mean(1) - rewards[rows[~known]]) ** 2).sum()
        return total

    every = range(len(readers))
    chosen: tuple[int, ...]
    least, chosen = min((error(pair), pair) for pair in combinations(every, 2))
    while len(chosen) < min(_MOST_CHOSEN, len(readers)):
        less, more = min((error((*chosen, j)), (*chosen, j)) for j in every if j not in chosen)
        if less >= _BETTER * least:
            break
        least, chosen = less, more
    return readers[list(chosen)]
