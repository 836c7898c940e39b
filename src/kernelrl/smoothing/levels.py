"""The finite list of actions that KBRL and KBSF need, for any kind of action.

Actions that are a list stay as they are. Others are grouped by k-means, each sample counts for its
nearest level, and the policy interpolates between the levels that are best at nearby states.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.compute.neighbors import Neighbors
from kernelrl.compute.placement import k_means
from kernelrl.laws.actions import ActionSet

__all__ = ["Levels"]

_MOST_COMBINATIONS = 64  # of discrete components


@dataclass(frozen=True, eq=False)
class Levels:
    """`means` (L, k) are the groups' mean scores, and `scores` the actions that stand for them."""

    action_set: ActionSet
    means: Floats
    scores: Floats

    @classmethod
    def of(cls, action_set: ActionSet, actions: Array, count: int, reach: float) -> Self:
        """Return up to `count` levels, `reach` times as far from the mean action as their groups.

        A group's mean is short of the limits, where the best actions often are.
        """
        if action_set.is_list:
            return cls(action_set, np.eye(action_set.width), np.eye(action_set.width))
        taken, ranged = action_set.encode(actions), action_set.ranged
        count = min(count if ranged.any() else _MOST_COMBINATIONS, len(taken))
        means = k_means(taken, count, np.random.default_rng(0))
        middle = taken.mean(axis=0)
        far = (middle + reach * (means - middle)).clip(taken.min(axis=0), taken.max(axis=0))
        return cls(action_set, means, action_set.picked(np.where(ranged, far, means)))

    def labels(self, actions: Array) -> Array:
        """Return the level that each action counts for."""
        return self._nearest(self.action_set.encode(actions), self.means)

    def critique(self, q_values: Floats) -> Floats:
        """Return the columns of a `KernelLaw`'s critic, from the levels' values (n, L).

        A component's value is judged by the level nearest to the best action with that value.
        """
        best, values = self.scores[q_values.argmax(axis=1)], q_values.max(axis=1)
        columns, rows = [values], np.arange(len(values))
        for component, span in zip(self.action_set.components, self.action_set.spans, strict=True):
            for encoded in component.encode(component.values):
                changed = best.copy()
                changed[:, span] = encoded
                columns.append(q_values[rows, self._nearest(changed, self.scores)] - values)
        return np.column_stack(columns)

    @staticmethod
    def _nearest(scores: Floats, among: Floats) -> Array:
        return Neighbors(among).query(scores, 1)[1][:, 0]
