"""The finite list of actions that KBRL and KBSF need, for any kind of action.

Actions that are a list stay as they are. Others are grouped by k-means, each sample counts for its
nearest level, and the policy interpolates between the best levels.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.compute.neighbors import Neighbors
from kernelrl.compute.placement import k_means
from kernelrl.laws.actions import ActionSet

__all__ = ["Levels", "Spacing"]

_MOST_COMBINATIONS = 64  # of discrete components


class Spacing(NamedTuple):
    """How continuous actions become levels.

    Attributes:
        levels: for each component.
        reach: how much further from the mean action a level is than its group, whose mean is short
            of the limits, where the best actions often are.
        softness: the temperature of the choice between levels, against the third best's loss.
    """

    levels: int
    reach: float
    softness: float


@dataclass(frozen=True, eq=False)
class Levels:
    """`means` (L, k) are the groups' mean scores, and `scores` the actions that stand for them."""

    action_set: ActionSet
    means: Floats
    scores: Floats
    softness: float = 0.0

    @classmethod
    def of(cls, action_set: ActionSet, actions: Array, spacing: Spacing) -> Self:
        """Return the levels for these actions that were taken."""
        if action_set.is_list:
            return cls(action_set, np.eye(action_set.width), np.eye(action_set.width))
        taken, ranged = action_set.encode(actions), action_set.ranged
        count = spacing.levels * len(action_set.components) if ranged.any() else _MOST_COMBINATIONS
        means = k_means(taken, min(count, len(taken)), np.random.default_rng(0))
        middle = taken.mean(axis=0)
        far = np.clip(middle + spacing.reach * (means - middle), taken.min(0), taken.max(0))
        return cls(
            action_set, means, action_set.picked(np.where(ranged, far, means)), spacing.softness
        )

    def labels(self, actions: Array) -> Array:
        """Return the level that each action counts for."""
        return self._nearest(self.action_set.encode(actions), self.means)

    def best(self, q_values: Floats) -> Floats:
        """Return the scores of the best actions, from the levels' values (n, L).

        Where those lie on a parabola, their softmax's mean is about its top.
        """
        gaps = q_values.max(axis=1, keepdims=True) - q_values
        third = np.sort(gaps, axis=1)[:, :3][:, -1:]
        weights = np.exp(-gaps / (self.softness * third + 1e-12 * gaps.max() + 1e-300))
        return weights @ self.scores / weights.sum(axis=1, keepdims=True)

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
