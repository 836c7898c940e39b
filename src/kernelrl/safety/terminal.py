"""Terminal sets: where a backup's rollout may end, because all that follows has known bounds.

From a state in the set, the motion under the backup stays in a box for ever. `level_sets`, `boxes`
and `sticking` prove that. Here the box is worked out, and the barriers are bounded over it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from itertools import product
from typing import Any, Self

import numpy as np

from kernelrl.checks import Array, Floats, as_floats
from kernelrl.models.symbolic.calculus import degree, jacobian
from kernelrl.models.symbolic.definition import Equations
from kernelrl.models.symbolic.intervals import Box, Interval, enclose, every, greatest, least
from kernelrl.models.symbolic.stepping import difference
from kernelrl.models.symbolic.system import System
from kernelrl.models.symbolic.terms import (
    Term,
    apply,
    as_term,
    dot,
    in_order,
    substitute,
    variables,
)
from kernelrl.safety.enclosure import lower_bounds

__all__ = ["CONFINED", "DRIFTING", "FAR", "RESTING", "TerminalSet", "everywhere"]

#: What stands for no bound on a state.
FAR = 1e30
DRIFTING, CONFINED, RESTING = range(3)
_RIM = 2e-3  # of a range


@dataclass(frozen=True, eq=False)
class TerminalSet:
    """The states of level r = |shape (x - home)| <= 1 that lie within `domain` (2, d).

    With r raised to at least `floor`, each state stays for ever, according to its kind,

    - CONFINED: within home + core ± reach r;
    - RESTING: within reach r of where it is, provided that all of that is in the domain;
    - DRIFTING: on one side of where it is, if its rate keeps its sign; near the centre of a
      steady turn; or else anywhere.

    Meanwhile the controls stay within `controls` (2, m).
    """

    kinds: tuple[int, ...]
    home: Array
    shape: Array
    reach: Array
    core: Array
    domain: Array
    controls: Array
    floor: Array

    @staticmethod
    def shapes(d: int, m: int) -> dict[str, tuple[int, ...]]:
        """Return the shape of each array, for d states and m controls."""
        vectors = {"home": (d,), "shape": (d, d), "reach": (d,)}
        return vectors | {"core": (2, d), "domain": (2, d), "controls": (2, m), "floor": (1,)}

    @classmethod
    def of(cls, kinds: Array, controls: Floats, **given: Any) -> Self:
        """Return a set without bounds on its domain, and with 0 for what else is not given."""
        d, m = len(kinds), controls.shape[1]
        arrays = {name: np.zeros(shape) for name, shape in cls.shapes(d, m).items()}
        arrays |= {"domain": everywhere(d), "controls": controls, **given}
        return cls(tuple(kinds.tolist()), **arrays)

    @classmethod
    def unknown(cls, kinds: tuple[int, ...], m: int) -> Self:
        """Return a set that has variables for its `numbers`."""
        arrays = {
            name: np.array(variables(int(np.prod(shape))), object).reshape(shape)
            for name, shape in cls.shapes(len(kinds), m).items()
        }
        return cls(kinds, **arrays)

    def numbers(self) -> list[Any]:
        """Return the entries of all arrays, in a flat list."""
        return [x for field in fields(self)[1:] for x in getattr(self, field.name).flat]

    def test(
        self, system: System, x: list[Term], disturbance: Floats, fully: Any = 0
    ) -> tuple[Term, list[Term]]:
        """Return whether x is in the set, and if so the least that each barrier will ever be.

        Unless `fully`, the rim of the resting places is left out, as room for integration errors.
        """
        e, gaps = system.equations, difference(system, x, list(self.home))
        square = dot(*[[dot(row, gaps) for row in self.shape]] * 2)
        level = greatest(self.floor[0], square**0.5)
        box = {
            u: Interval(*map(as_term, ends)) for u, ends in zip(e.u, self.controls.T, strict=True)
        }
        inside = [square <= 1]
        for i, kind in enumerate(self.kinds):
            reach, future = self.reach[i] * level, Interval.around(0, FAR)
            if kind == CONFINED:
                low, high = self.home[i] + self.core[:, i]
                future = Interval(low - reach, high + reach)
                inside += _within(Interval.around(self.home[i] + gaps[i]), *self.domain[:, i])
            elif kind == RESTING:
                future = Interval.around(x[i], reach)
                rim = apply("where", fully, 0, _RIM * system.span[i])
                inside += _within(Interval.around(x[i], reach + rim), *self.domain[:, i])
            box[e.x[i]] = future
        drifting = [i for i, kind in enumerate(self.kinds) if kind == DRIFTING]
        divisors = {part.arguments[1] for part in in_order(e.rates) if part.operation == "divide"}
        lowest = dict.fromkeys(drifting, -FAR)
        for i in drifting:
            if e.x[i] in divisors and system.low[i] > 0:  # the equations end where it is 0
                lowest[i], box[e.x[i]] = 1 / FAR, Interval(as_term(1 / FAR), as_term(FAR))
                inside.append(x[i] > lowest[i])
        for _ in drifting[:3]:  # each round starts from bounds that hold, and so ends with such
            rates = enclose([e.rates[i] for i in drifting], box)
            for i, (low, high) in zip(drifting, rates, strict=True):
                box[e.x[i]] = _drift(Interval.around(x[i]), low, high, disturbance[i], lowest[i])
        for i, k in product(drifting, repeat=2):
            if not disturbance[k] and (orbit := _orbit(e, x, box, i, k, disturbance[i])):
                ends = zip((greatest, least), box[e.x[i]], orbit, strict=True)
                box[e.x[i]] = Interval(*(inner(a, b) for inner, a, b in ends))
        return every(inside), lower_bounds(system, box)

    def to_json(self) -> dict[str, Any]:
        """Return the set as plain data."""
        return {f.name: np.asarray(getattr(self, f.name)).tolist() for f in fields(self)}

    @classmethod
    def from_json(cls, saved: Mapping[str, Any], d: int, m: int) -> Self:
        """Undo `to_json`. Anything that does not fit raises ValueError."""
        kinds = tuple(saved["kinds"])
        if len(kinds) != d or not set(kinds) <= {DRIFTING, CONFINED, RESTING}:
            raise ValueError("a terminal set does not fit its system")
        shapes = cls.shapes(d, m).items()
        return cls(kinds, **{key: as_floats(saved[key], key).reshape(to) for key, to in shapes})


def everywhere(d: int) -> Floats:
    """Return the box (2, d) without bounds."""
    return np.outer([-FAR, FAR], np.ones(d))


def _drift(start: Interval, low: Term, high: Term, push: float, lowest: float = -FAR) -> Interval:
    """Return where a state stays whose rate is from low to high, give or take a push."""
    return Interval(
        apply("where", low >= push, start.low, lowest),
        apply("where", high <= -push, start.high, FAR),
    )


def _orbit(e: Equations, x: list[Term], box: Box, i: int, k: int, push: float) -> Interval | None:
    """Bound state i, if its rate is α + β cos θ + γ sin θ for θ = state k, as in a steady turn.

    While β, γ and ω = θ' are constant, x - (β sin θ - γ cos θ) / ω has the rate α, and the state
    is within √(β² + γ²) / |ω| of that centre.
    """
    waves = variables(2)
    names = {apply(name, e.x[k]): wave for name, wave in zip(("cos", "sin"), waves, strict=True)}
    [rate] = substitute([e.rates[i]], names)
    if degree(rate, waves) != 1:
        return None
    parts = [*substitute([rate], dict.fromkeys(waves, 0)), *jacobian([rate], waves)[0], e.rates[k]]
    alpha, *constants = enclose(parts, box)
    beta, gamma, omega = (constant.low for constant in constants)
    steady = every([abs(omega) > 0, *(low >= high for low, high in constants)])
    centre = x[i] - (beta * apply("sin", x[k]) - gamma * apply("cos", x[k])) / omega
    bounds = _drift(Interval.around(centre, apply("hypot", beta, gamma) / abs(omega)), *alpha, push)
    return Interval(
        apply("where", steady, bounds.low, -FAR), apply("where", steady, bounds.high, FAR)
    )


def _within(span: Interval, low: Any, high: Any) -> list[Term]:
    above = [] if as_term(low).equals(-FAR) else [span.low >= low]
    return above + ([] if as_term(high).equals(FAR) else [span.high <= high])
