"""Rules that forbid an action in some states."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.errors import InputError
from kernelrl.expressions import Expression
from kernelrl.laws.actions import ActionSet

__all__ = ["Forbid", "Rules", "positions_of"]

Forbid = tuple[tuple[int, str], ...]


class Rules:
    """Pairs of an action's position and an expression of the state, true where it is forbidden."""

    def __init__(self, pairs: Sequence[tuple[int, str]], names: Sequence[str], count: int) -> None:
        self.names, self.count = names, count
        self.pairs = [(position, Expression(text, "forbid")) for position, text in pairs]

    def mask(self, states: Floats) -> Array:
        """Return which actions (n, A) are forbidden. A rule that comes out as NaN forbids."""
        columns = dict(zip(self.names, states.T, strict=True))
        mask = np.zeros((len(states), self.count), dtype=bool)
        for position, rule in self.pairs:
            mask[:, position] |= np.asarray(rule.evaluate(columns)) != 0
        return mask

    def forbidden(self, states: Floats) -> Array:
        """Return `mask`, and refuse a state in which no action is left."""
        mask = self.mask(states)
        stuck = np.flatnonzero(mask.all(axis=1))
        if len(stuck):
            raise InputError(f"The rules forbid every action in state {states[stuck[0]].tolist()}.")
        return mask


def positions_of(forbid: Mapping[Any, str], action_set: ActionSet) -> Forbid:
    """Turn rules keyed by the user's actions into pairs for `Rules`."""
    if not forbid:
        return ()
    if not action_set.is_list:
        raise InputError("forbid needs discrete actions; pass continuous=False, or drop the rules.")
    known = [tuple(a) if isinstance(a, list) else a for a in action_set.listed().tolist()]
    if unknown := [action for action in forbid if action not in known]:
        raise InputError(f"forbid names the action {unknown[0]!r}, which is not one of {known}.")
    return tuple((known.index(action), text) for action, text in forbid.items())
