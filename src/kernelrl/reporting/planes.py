"""The slice of the state space that a map shows, and the runs that are drawn over it."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from kernelrl.checks import Floats, as_floats
from kernelrl.data.episodes import first_rows
from kernelrl.data.transitions import Transitions
from kernelrl.errors import InputError
from kernelrl.laws.explanation import shown
from kernelrl.reporting.subject import Subject, position

__all__ = ["Plane", "Run", "as_runs", "telling_planes"]

_CELLS = 128
_TIED = 0.9  # the share of a coordinate's variance that others explain if it moves with them
_MOST_RUNS = 6
_MOST_STEPS = 2000


class Run(NamedTuple):
    """Times (T + 1,), states (T + 1, d), and actions (T, outputs) as `Subject.numbers`."""

    times: Floats
    states: Floats
    actions: Floats


class Plane:
    """A grid over one or two coordinates, with the others held at one state.

    In a policy's data some coordinates may be tied to those shown, as an earlier reading is to the
    present one. Holding them would leave the data at once, so they follow by linear regression.
    """

    def __init__(
        self,
        subject: Subject,
        x: str | int | None = None,
        y: str | int | None = None,
        at: Mapping[str, float] | None = None,
    ) -> None:
        self.subject, names = subject, [coordinate.name for coordinate in subject.coordinates]
        given = [position(key, names) for key in (x, y) if key is not None]
        held = {position(key, names): value for key, value in (at or {}).items()}
        if len({*given, *held}) < len(given) + len(held) or len(held) == len(names):
            raise InputError("x, y and at must name different states, and leave one to show.")
        self.shown = given if len(given) == 2 else _completed(subject, given, [*held])
        if x is None and y is not None:
            self.shown.reverse()
        self.axes = [subject.coordinates[i] for i in self.shown]
        self.origin = subject.table(subject.typical[None])[0]
        self.origin[list(held)] = as_floats(list(held.values()), "at")
        self._slopes, shares = _regression(subject, self.shown)
        self.tied = sorted({*np.flatnonzero(shares > _TIED).tolist()} - {*self.shown, *held})

    def ticks(self, cells: int = _CELLS) -> list[Floats]:
        """Return the grid's values along each axis."""
        pads = [0.5 * (axis.low == axis.high) * (abs(axis.low) or 1.0) for axis in self.axes]
        pairs = zip(self.axes, pads, strict=True)
        return [np.linspace(axis.low - pad, axis.high + pad, cells) for axis, pad in pairs]

    def grid(self, cells: int = _CELLS) -> Floats:
        """Return the grid's states, with x changing fastest."""
        points = np.column_stack([values.ravel() for values in np.meshgrid(*self.ticks(cells))])
        table = np.tile(self.origin, (len(points), 1))
        table[:, self.tied] += (points - self.origin[self.shown]) @ self._slopes[:, self.tied]
        table[:, self.shown] = points
        return self.subject.states(table)

    @cached_property
    def states(self) -> Floats:
        return self.grid()

    @cached_property
    def support(self) -> Floats:
        return self.subject.source.support(self.states)

    @cached_property
    def actions(self) -> Floats:
        return self.subject.actions(self.states)

    def describe(self) -> str:
        """Say what becomes of the coordinates that are not shown."""
        coordinates = self.subject.coordinates
        held = [
            f"{c.name} = {shown(value if abs(value) > 1e-4 * (c.high - c.low) else 0.0)}"
            for i, (c, value) in enumerate(zip(coordinates, self.origin, strict=True))
            if i not in [*self.shown, *self.tied]
        ]
        tied = [coordinates[i].name for i in self.tied]
        parts = {"Held at": held, "Moving with the axes, as in the data:": tied}
        return " ".join(f"{start} {', '.join(items)}." for start, items in parts.items() if items)


def telling_planes(subject: Subject, most: int) -> list[Plane]:
    """Return up to `most` planes over the coordinates that matter most to the action."""
    planes = [Plane(subject)]
    while len(planes) < most:
        used = [i for plane in planes for i in [*plane.shown, *plane.tied]]
        if subject.flags[[i for i in range(len(subject.flags)) if i not in used]].all():
            break
        x, y = [used[0], *_completed(subject, [], used)][-2:]
        planes.append(Plane(subject, x, y))
    return planes


def as_runs(subject: Subject, source: Any, most: int = _MOST_RUNS) -> list[Run]:
    """Return the first few episodes of `Transitions`, or runs of a `Simulation`."""
    if source is None:
        return []
    if not isinstance(source, Transitions) and not hasattr(source, "controls"):
        raise InputError(f"runs must be Transitions or a Simulation, not {type(source).__name__}.")
    actions = source.actions[0] if isinstance(source, Transitions) else source.controls[0, 0]
    found = source.states.shape[-1], actions.size
    wanted = subject.samples.shape[1], len(subject.outputs)
    if found != wanted:
        raise InputError(f"The runs have {found} states and actions, but {wanted} are needed.")
    if isinstance(source, Transitions):
        return [_episode(subject, source, first) for first in first_rows(source)[:most]]
    runs = []
    for states, controls in zip(source.states[:most], source.controls, strict=False):
        ended = np.flatnonzero(subject.system.at_goal(states) if subject.system else False)
        stop = max(ended[0], 1) if len(ended) else len(controls)
        runs.append(Run(source.times[: stop + 1], states[: stop + 1], controls[:stop]))
    return runs


def _episode(subject: Subject, data: Transitions, first: int) -> Run:
    rows = np.flatnonzero(data.episodes == data.episodes[first])[:_MOST_STEPS]
    last = (data.states if data.terminated[rows[-1]] else data.next_states)[rows[-1]]
    states = np.vstack([data.states[rows], last])  # after an ending, logs may hold a placeholder
    return Run(np.arange(len(states), dtype=float), states, subject.numbers(data.actions[rows]))


def _completed(subject: Subject, given: list[int], taken: list[int]) -> list[int]:
    """Fill up a pair with the most influential coordinates that are not tied to each other."""
    pair, free = [*given], [i for i in np.argsort(-subject.influence) if i not in given + taken]
    while free and len(pair) < 2:
        shares = _regression(subject, pair)[1]
        best = int(min(free, key=lambda i: (subject.flags[i], shares[i] > _TIED)))
        free.remove(best)
        if not pair or subject.coordinates[best].low < subject.coordinates[best].high:
            pair.append(best)
    return pair if given else sorted(pair)


def _regression(subject: Subject, shown: list[int]) -> tuple[Floats, Floats]:
    """Return each coordinate's slopes on those shown, and the share of variance explained."""
    table = subject.table(subject.samples)
    table = table - table.mean(axis=0)
    scales = np.where(table.std(axis=0) > 0, table.std(axis=0), np.inf)
    standard = table / scales
    slopes = np.linalg.lstsq(standard[:, shown], standard, rcond=1e-6)[0]
    shares = (standard[:, shown] @ slopes).var(axis=0) * ~subject.flags * (subject.system is None)
    return slopes * table.std(axis=0) / scales[shown, None], shares
