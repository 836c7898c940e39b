"""A feedback law and its cost-to-go, as a kernel-weighted blend of local models.

Model i has a centre c, a quadratic cost-to-go and an affine control. With δ = x - c:

    V_i(x) = value + gradient·δ + δ·hessian δ / 2          u_i(x) = control + gain δ

The NEIGHBORS nearest models take part, with the weights (1 / d_i - 1 / R)² of Franke and Little,
where d_i is the distance in units of the ranges and R that of the next model. They make the blend
continuous, and exact at each centre. Where two routes are about as good, as on either side of an
obstacle, their mean would be neither; so each weight is multiplied by
exp(-PREFERENCE s), where s in [-1, 1] is V_i(x)'s rank under those weights. The cost-to-go is
nearly their weighted median: the mean with the weights times (1 - s²)⁸. Near a ridge the Hessians
are huge and hold only in a sliver, so it may leave the span of the models' own values by no more
than the least |V_i(x) - value|. Exact models always meet that bound.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from kernelrl.checks import Array, Floats, as_floats
from kernelrl.compute.jit import compiled, scalar
from kernelrl.compute.neighbors import Neighbors, Tree, search
from kernelrl.compute.threads import over_rows
from kernelrl.models.symbolic.system import System

__all__ = ["NEIGHBORS", "LocalLaws", "LocalModels", "embed"]

NEIGHBORS = 10
NEAREST = 1e-9  # distances are at least this
FARTHEST = 1e6  # in ranges; a state is brought this near before it is looked up
PREFERENCE = 3.0  # of models with a low cost-to-go
TIE = 1e-3  # costs-to-go that differ by this share of their height rank as about equal
_WORSE = 0.05  # of the usual cost-to-go
_JUDGES = 6000  # of more models, a sample stands for each one's 32 neighbours
_PERIOD, _SPAN, _LOW = range(3)  # the rows of a table of ranges


def embed(system: System, states: Floats) -> Floats:
    """Return points whose distances are in units of the ranges; a periodic state is a circle."""
    return _embed(np.array([system.periods, system.span]), np.ascontiguousarray(states))


class LocalModels(NamedTuple):
    """n local models of d states and m controls."""

    centres: Floats  # (n, d)
    values: Floats  # (n,)
    gradients: Floats  # (n, d)
    hessians: Floats  # (n, d, d)
    controls: Floats  # (n, m)
    gains: Floats  # (n, m, d)


class Blend(NamedTuple):
    """What the local models say together at n states."""

    controls: Floats
    cost_to_go: Floats
    spread: Floats  # of their costs-to-go
    distance: Floats  # to the nearest centre


class LocalLaws:
    """The law that blends local models. `parts` are the fields of `LocalModels`."""

    def __init__(self, system: System, *parts: Floats) -> None:
        self._parts = tuple(map(np.ascontiguousarray, parts))  # Numba takes a plain one faster
        self.system, self.parts = system, LocalModels(*self._parts)
        self.centres, self.values, self.gradients, self.hessians, self.controls, self.gains = (
            self.parts
        )
        self._index = Neighbors(embed(system, self.centres))
        self._ranges = np.array([system.periods, system.span, system.low])
        self._least = float(self.values.min())
        self._limits = np.array([system.control_low, system.control_high])

    def __len__(self) -> int:
        return len(self.centres)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.system, *self.parts)

    def __call__(self, states: Floats) -> Floats:
        """Return the controls (n, m), within their limits."""
        return self._table(states)[:, : self.controls.shape[1]]

    def blend(self, states: Floats) -> Blend:
        table, m = self._table(states), self.controls.shape[1]
        return Blend(table[:, :m], table[:, m], table[:, m + 1], table[:, m + 2])

    def _table(self, states: Floats) -> Floats:
        out = np.empty((len(states), self.controls.shape[1] + 3))
        arguments = self._parts, self._index.tree, self._ranges, self._limits, self._least
        states = np.ascontiguousarray(states)
        over_rows(_blend_rows, len(states), 500 * states.shape[1], *arguments, states, out)
        return out

    def pruned(self) -> Self:
        """Return the laws without models that expect clearly more cost than their neighbours have.

        Those come from plans that took a worse route, or that hold only in a sliver of states.
        """
        points, stride = embed(self.system, self.centres), 1 + len(self) // _JUDGES
        others = stride * Neighbors(points[::stride].copy()).query(points, 32 // stride)[1]
        gaps = self.system.difference(self.centres[others], self.centres[:, None])
        rises = ((self.gradients[:, None] + gaps @ self.hessians / 2) * gaps).sum(axis=2)
        excess = np.median(self.values[:, None] + rises - self.values[others], axis=1)
        heights = self.values - self.values.min()
        kept = excess <= _WORSE * (heights + np.median(heights))
        kept[-1] = True
        return type(self)(self.system, *(part[kept] for part in self.parts))

    def raised(self, system: System, values: Floats, gradients: Floats, hessians: Floats) -> Self:
        """Return the laws with these amounts added to the values, gradients and Hessians."""
        raised = self.values + values, self.gradients + gradients, self.hessians + hessians
        return type(self)(system, self.centres, *raised, self.controls, self.gains)

    def arrays(self) -> dict[str, Floats]:
        """Return the models by name."""
        return self.parts._asdict()

    @classmethod
    def from_arrays(cls, system: System, arrays: Mapping[str, Array]) -> Self:
        """Undo `arrays`. Anything that does not fit the system raises ValueError."""
        n, d, m = len(arrays["values"]), len(system.low), len(system.control_low)
        shapes = (n, d), (n,), (n, d), (n, d, d), (n, m), (n, m, d)
        parts = [as_floats(arrays[name], name) for name in LocalModels._fields]
        if n == 0 or tuple(part.shape for part in parts) != shapes:
            raise ValueError("the controller's tables do not fit its system")
        return cls(system, *parts)

    @classmethod
    def joined(cls, system: System, groups: Sequence[LocalModels]) -> Self:
        """Return the laws made of several groups of `parts`."""
        return cls(system, *map(np.concatenate, zip(*groups, strict=True)))


@compiled
def _embed(ranges: Floats, states: Floats) -> Floats:
    """A periodic state's column holds a cosine, and a column after the d others its sine."""
    d = column = states.shape[1]
    for a in range(d):
        column += ranges[_PERIOD, a] > 0
    points, column = np.empty((len(states), column)), d
    for a in range(d):
        for i in range(len(states)):
            share = min(max(states[i, a] / ranges[_SPAN, a], -1e100), 1e100)
            points[i, a] = share
            if ranges[_PERIOD, a]:
                points[i, a] = np.cos(2 * np.pi * share) / (2 * np.pi)
                points[i, column] = np.sin(2 * np.pi * share) / (2 * np.pi)
        column += ranges[_PERIOD, a] > 0
    return points


@compiled
def _blend_rows(
    start: int,
    stop: int,
    parts: tuple[Floats, ...],
    tree: Tree,
    ranges: Floats,
    limits: Floats,
    least: float,
    states: Floats,
    out: Floats,
) -> None:
    centres, values, gradients, hessians, controls, gains = parts
    d, m, found = states.shape[1], controls.shape[1], min(NEIGHBORS + 1, len(values))
    k, near = max(found - 1, 1), np.empty((stop - start, d))
    for i in range(len(near)):
        for a in range(d):
            low, far = ranges[_LOW, a], FARTHEST * ranges[_SPAN, a]
            near[i, a] = min(max(states[start + i, a], low - far), low + far)
    squared, indices = np.empty((len(near), found)), np.empty((len(near), found), np.int64)
    search(np.int64(0), len(near), tree, _embed(ranges, near), squared, indices)
    gaps, weights, guesses = np.empty((k, d)), np.empty(k), np.empty(k)
    ranks, typical = np.empty(k), np.empty(k)
    for i in range(len(near)):
        row, edge = start + i, 1 / (np.sqrt(squared[i, -1]) * (1 + 1e-9) + 2 * NEAREST)
        tie, lowest, highest, change = 1e-200, np.inf, -np.inf, np.inf
        for j in range(k):
            model = indices[i, j]
            for a in range(d):
                gap = near[i, a] - centres[model, a]
                gaps[j, a] = gap - ranges[_PERIOD, a] * np.floor(gap / ranges[_SPAN, a] + 0.5)
            guesses[j] = values[model]
            for a in range(d):
                slope = gradients[model, a]
                for b in range(d):
                    slope += 0.5 * hessians[model, a, b] * gaps[j, b]
                guesses[j] += slope * gaps[j, a]
            weights[j] = (1 / (np.sqrt(squared[i, j]) + NEAREST) - edge) ** 2
            tie += TIE * weights[j] * (values[model] - least)
            lowest, highest = min(lowest, values[model]), max(highest, values[model])
            change = min(change, abs(guesses[j] - values[model]))
        _rank(weights, guesses, tie, ranks)
        mass = central = value = scatter = 0.0
        for j in range(k):
            typical[j] = weights[j] * (1 - ranks[j] ** 2) ** 8
            weights[j] *= np.exp(-PREFERENCE * ranks[j])
            mass, central = mass + weights[j], central + typical[j]
            value += typical[j] * guesses[j]
        for j in range(k):
            scatter += typical[j] * (guesses[j] - value / central) ** 2
        for c in range(m):
            total = 0.0
            for j in range(k):
                u = controls[indices[i, j], c]
                for a in range(d):
                    u += gains[indices[i, j], c, a] * gaps[j, a]
                total += weights[j] * min(max(u, limits[0, c]), limits[1, c])
            out[row, c] = min(max(total / mass, limits[0, c]), limits[1, c])
        out[row, m] = min(max(value / central, lowest - change), highest + change)
        out[row, m + 1] = np.sqrt(scatter / central)
        out[row, m + 2] = np.sqrt(squared[i, 0])


@scalar
def _rank(weights: Floats, guesses: Floats, tie: float, ranks: Floats) -> None:
    """Fill each guess's weighted rank, from -1 for the least to 1 for the greatest."""
    mass = 0.0
    for j in range(len(weights)):
        mass, ranks[j] = mass + weights[j], 0.0
    for j in range(len(weights)):
        for other in range(j):
            gap = guesses[j] - guesses[other]
            above = gap / (abs(gap) * mass + tie)
            ranks[j] += weights[other] * above
            ranks[other] -= weights[j] * above
