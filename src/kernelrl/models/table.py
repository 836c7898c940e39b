"""A model by counting, where the same few states come again and again.

A smooth model would lead trajectories between such states, to places that do not exist.
"""

from typing import NamedTuple

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.compute.sweeps import SparseRows
from kernelrl.data.transitions import Transitions
from kernelrl.laws.actions import ActionSet
from kernelrl.laws.rules import Rules, positions_of
from kernelrl.laws.smoother import Projection
from kernelrl.models.regression.samples import Whitening

__all__ = ["Counted", "TableModel"]

_MOST_STATES = 1000
# A table needs this many samples for each state: fewer of whole numbers, which have no in-between.
_VISITS, _VISITS_TO_WHOLE_NUMBERS = 50, 10


class Counted(NamedTuple):
    """An empirical MDP; all but the matrix have the shape (S, A). Untried pairs are all zero."""

    counts: Floats
    rewards: Floats
    transitions: SparseRows


class TableModel:
    """The distinct states of a log. `weights` are what each row counts for."""

    labels = False

    def __init__(
        self, data: Transitions, action_set: ActionSet, discount: float, weights: Floats | None
    ) -> None:
        self.data, self.action_set, self.discount = data, action_set, discount
        ends = np.where(data.terminated[:, None], data.states, data.next_states)
        self.states, places = np.unique(np.vstack([data.states, ends]), axis=0, return_inverse=True)
        origins, self.successors = np.split(places.ravel(), 2)
        self.pairs = origins * action_set.width + action_set.encode(data.actions).argmax(axis=1)
        self.weights = np.ones(len(data)) if weights is None else weights
        self.forbid = positions_of(data.forbid, action_set)
        self.barred = Rules(self.forbid, data.names, action_set.width).mask(self.states)
        self.barred &= ~self.barred.all(axis=1, keepdims=True)
        self.projection = Whitening.of(data, action_set).projection
        self.counted = self.count(self.weights)

    @classmethod
    def of(
        cls,
        data: Transitions,
        action_set: ActionSet,
        discount: float,
        weights: Floats | None = None,
    ) -> "TableModel | None":
        """Return the table of the data, or None if their states do not repeat enough."""
        if not action_set.is_list:
            return None
        whole = (data.states[:1000] % 1 == 0).all()
        most = min(len(data) / (_VISITS_TO_WHOLE_NUMBERS if whole else _VISITS), _MOST_STATES)
        for rows in data.states[: 2 * _MOST_STATES], data.states:  # the first is a quick way out
            if len(np.unique(rows, axis=0)) > most:
                return None
        return cls(data, action_set, discount, weights)

    @classmethod
    def of_labels(cls, data: Transitions, action_set: ActionSet, discount: float) -> "TableModel":
        """Return the table of states that are labels: whole numbers with no order among them."""
        table, width = cls(data, action_set, discount, None), len(data.names)
        # So far apart that a label which was never seen has no support from its neighbours.
        table.projection = Projection(np.zeros(width), np.zeros(width), 8.0 * np.eye(width))
        table.labels = True
        return table

    def mean_of(self, outcomes: Array, rows: Array) -> Floats:
        """Return for each of these rows the mean of the outcomes (n, c) of those with its pair."""
        _, pairs, counts = np.unique(self.pairs[rows], return_inverse=True, return_counts=True)
        return np.transpose([np.bincount(pairs, column) / counts for column in outcomes.T])[pairs]

    def sum(self, values: Floats) -> Floats:
        """Return the totals (S, A) of a value for each row."""
        sums: Array = np.bincount(self.pairs, values, self.barred.size)
        return sums.reshape(self.barred.shape)

    def count(self, weights: Floats) -> Counted:
        """Return the MDP of the rows, if each counts for this much."""
        counts, size = self.sum(weights), len(self.states)
        shares = weights / np.maximum(counts.ravel()[self.pairs], 1e-9)
        links, which = np.unique(self.pairs * size + self.successors, return_inverse=True)
        chances: Array = np.bincount(which, shares * ~self.data.terminated)
        starts = np.searchsorted(links // size, np.arange(counts.size + 1))
        transitions = SparseRows(starts, links % size, chances)
        return Counted(counts, self.sum(shares * self.data.rewards), transitions)
