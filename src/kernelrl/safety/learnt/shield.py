"""The safety filter on a learnt model, as it is run and saved."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from kernelrl.checks import Array, Floats, as_floats
from kernelrl.compute.threads import over_rows
from kernelrl.laws.actions import ActionSet
from kernelrl.models.posterior.draws import DRAWS, Draws
from kernelrl.models.symbolic.program import Program
from kernelrl.safety.learnt.actions import tabulated
from kernelrl.safety.learnt.constraints import Constraints
from kernelrl.safety.learnt.correction import FIGURES, correct
from kernelrl.safety.learnt.rollouts import SIZE, Tables

__all__ = ["Decisions", "Shield"]

_STORED = *Draws._fields, "barriers", "gains", "horizons", "order"
_INDICES = "pairs", "horizons", "order"


class Decisions(NamedTuple):
    """For n states: the actions as numbers (n, m), and figures (n,) of each.

    Attributes:
        margins, ok: as in a `Step`.
        clear: whether the action has all the clearance that the filter aims at.
        backups: which one vouches for it.
    """

    actions: Floats
    margins: Floats
    ok: Array
    clear: Array
    backups: Array


@dataclass(frozen=True, eq=False)
class Shield:
    """A backup filter on the widened posterior draws of a model."""

    constraints: Constraints
    tables: Tables

    def __call__(self, states: Floats, nominals: Floats) -> Decisions:
        """Filter checked states (n, d) and the actions (n, m) that are asked for, as numbers."""
        (n, m), tables = nominals.shape, self.tables
        out = np.empty((n, m + FIGURES))
        cost = 0.5 * tables.draws.weights.size * tables.horizons.sum()
        over_rows(correct, n, cost, tables, np.array(states, order="C"), nominals, out)
        margins, statuses, grades, backups = out[:, m:].T
        return Decisions(out[:, :m], margins, statuses > 0, grades >= 0, backups.astype(int))

    def __reduce__(self) -> tuple[Any, ...]:
        return _readdressed, (self.constraints.program, self.constraints.labels, self.tables)

    def stored(self) -> tuple[dict[str, Any], dict[str, Array]]:
        """Return its part of a file's header, and its arrays."""
        parts = self.tables._asdict() | self.tables.draws._asdict()
        return self.constraints.to_json(), {f"shield.{name}": parts[name] for name in _STORED}

    @classmethod
    def restore(
        cls,
        header: Mapping[str, Any],
        arrays: Mapping[str, Array],
        readings: int,
        d: int,
        action_set: ActionSet,
    ) -> Self:
        """Undo `stored`, for d states of which the first are the readings.

        Every shape and index is checked, since the loops check none.
        """
        constraints, actions = Constraints.from_json(header, readings), tabulated(action_set)
        parts: dict[str, Any] = {}
        for name in _STORED:
            values = as_floats(arrays[f"shield.{name}"], name)
            parts[name] = np.ascontiguousarray(values, np.int64 if name in _INDICES else float)
        choices, size = len(actions.codes), d + actions.codes.shape[1]
        pairs, centres, steps, backups = (
            len(parts[name]) for name in ("pairs", "centres", "noise", "gains")
        )
        features = size + pairs + centres + 2
        shapes = {
            "scaling": (4, size),
            "pairs": (pairs, 2),
            "centres": (centres, size),
            "weights": (d, features, DRAWS),
            "log_noise": (d, features + 2),
            "noise": (steps, d, DRAWS),
            "surfaces": (len(parts["surfaces"]), d + 1, d + 1),
            "barriers": (2, len(constraints.labels)),
            "gains": (backups, choices or size - d, d + 1),
            "horizons": (backups,),
            "order": (choices, choices),
        }
        ranges = {"pairs": (0, size - 1), "horizons": (1, steps), "order": (0, choices - 1)}
        if (
            not backups
            or any(parts[name].shape != shape for name, shape in shapes.items())
            or any((parts[name] != parts[name].clip(*ends)).any() for name, ends in ranges.items())
            or (parts["barriers"][SIZE] <= 0).any()
        ):
            raise ValueError("the parts of the safety filter do not fit together")
        draws = Draws(*(parts.pop(name) for name in Draws._fields))
        address = np.array([constraints.native.address])
        return cls(constraints, Tables(draws, actions, address, **parts))


def _readdressed(program: Program, labels: tuple[str, ...], tables: Tables) -> Shield:
    """The address of machine code means nothing to another process."""
    constraints = Constraints(program, labels)
    return Shield(constraints, tables._replace(address=np.array([constraints.native.address])))
