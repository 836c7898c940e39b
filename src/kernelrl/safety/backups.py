"""Backup policies: simple laws that take a system to a terminal set, and so show a state safe."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from functools import lru_cache, reduce
from itertools import product
from typing import Any, NamedTuple, Self

import numpy as np

from kernelrl.checks import Array, Floats, as_count, as_floats
from kernelrl.compute.lqr import lqr
from kernelrl.models.symbolic.calculus import depends, jacobian
from kernelrl.models.symbolic.equilibria import equilibria, linearise
from kernelrl.models.symbolic.plant import steps_per_sample
from kernelrl.models.symbolic.stepping import difference, time_scale
from kernelrl.models.symbolic.system import System
from kernelrl.models.symbolic.terms import (
    OPERATIONS,
    Term,
    apply,
    as_term,
    dot,
    in_order,
    substitute,
    variables,
)
from kernelrl.safety.momentum import Chart
from kernelrl.safety.terminal import TerminalSet

__all__ = ["MOST_SAMPLES", "Backup", "Law", "regulators", "rest_points", "simple_laws"]

MOST_SAMPLES = 40_000  # in one rollout
_REGULATORS = 12  # for each rest point, with and without a pull towards its position
_HOMES = 3
_BRAKES = {"brake": 1, "brake straight": 2}


@dataclass(frozen=True, eq=False)
class Law:
    """A feedback law, before its controls are limited.

    With `brakes` 0 it is offset + gain (x - home), where x holds centres of mass if it is
    `centred`. With 1 it is `braking_law`, and with 2 the same scaled down to the limits, so that
    it keeps its direction.
    """

    name: str
    home: Array
    offset: Array
    gain: Array
    brakes: Any = 0
    centred: Any = False

    @classmethod
    def unknown(cls, system: System) -> Self:
        """Return a law that has variables for its `settings`."""
        d, m = len(system.low), len(system.control_low)
        home, offset, gain = (np.array(variables(n), object) for n in (d, m, m * d))
        return cls("", home, offset, gain.reshape(m, d), *variables(2))

    def settings(self) -> list[Any]:
        """Return every number that the law depends on, in a flat list."""
        return [*self.home, *self.offset, *self.gain.flat, self.brakes, self.centred]

    def terms(self, system: System, x: list[Term] | None = None) -> list[Term]:
        """Return the controls as terms in the system's states, with the gain acting on x."""
        gap = difference(system, x or system.equations.x, list(self.home))
        linear = [dot(row, gap) + u for u, row in zip(self.offset, self.gain, strict=True)]
        if as_term(self.brakes).equals(0):
            return linear
        braking, idle = braking_law(system), np.clip(0, system.control_low, system.control_high)
        rooms = np.maximum(system.control_high - idle, idle - system.control_low)
        excess = [
            abs(u - c) / (1.001 * room) for u, c, room in zip(braking, idle, rooms, strict=True)
        ]
        divisor = apply("where", self.brakes > 1, reduce(OPERATIONS["max"], excess, as_term(1)), 1)
        braking = [c + (u - c) / divisor for u, c in zip(braking, idle, strict=True)]
        return [apply("where", self.brakes, *pair) for pair in zip(braking, linear, strict=True)]

    @classmethod
    def from_json(cls, saved: Mapping[str, Any], system: System) -> Self:
        """Return the law of a saved backup. Anything that does not fit raises ValueError."""
        d, m = len(system.low), len(system.control_low)
        shapes = {"home": d, "offset": m, "gain": (m, d)}
        arrays = {key: as_floats(saved[key], key).reshape(to) for key, to in shapes.items()}
        brakes, centred = int(saved["brakes"]), bool(saved.get("centred"))
        return cls(str(saved["name"]), **arrays, brakes=brakes, centred=centred)


class Backup(NamedTuple):
    """A law, and the terminal sets that end its rollouts.

    A rollout ends in a set once each barrier is sure to stay above its `room`, or above the lowest
    that it has been. It fails if that takes more than `horizon` samples. A backup without terminal
    sets is a stand-in, which looks a fixed time ahead and certifies nothing.
    """

    law: Law
    terminals: tuple[TerminalSet, ...]
    horizon: int
    room: Floats

    def __repr__(self) -> str:
        return f"<Backup: {self.law.name}, for up to {self.horizon} samples>"

    def to_json(self) -> dict[str, Any]:
        """Return the backup as plain data."""
        law = {f.name: np.asarray(getattr(self.law, f.name)).tolist() for f in fields(self.law)}
        terminals = [terminal.to_json() for terminal in self.terminals]
        return {**law, "terminals": terminals, "horizon": self.horizon, "room": self.room.tolist()}

    @classmethod
    def from_json(cls, saved: Mapping[str, Any], system: System) -> Self:
        """Undo `to_json`. Anything that does not fit the system raises ValueError."""
        law, horizon = Law.from_json(saved, system), as_count(saved["horizon"], "horizon")
        if horizon > MOST_SAMPLES:
            raise ValueError(f"a backup runs for more than {MOST_SAMPLES} samples")
        m, d = law.gain.shape
        terminals = tuple(TerminalSet.from_json(terminal, d, m) for terminal in saved["terminals"])
        room = as_floats(saved["room"], "room").reshape(len(system.constraints))
        return cls(law, terminals, horizon, room)


@lru_cache(maxsize=8)
def braking_law(system: System) -> list[Term]:
    """Return the controls that stop the states named in the constraints as fast as possible.

    For such a state y of relative degree r, the law asks (d/dt + k)^(r-1) y' = 0, in the least
    squares sense. For r = 2 the rate k is one per sample, so the limited law brakes fully until
    the last sample, and its barrier is the braking distance. Dry friction is left to help.
    """
    e, (fastest, _) = system.equations, time_scale(system)
    named = np.flatnonzero(depends(e.barriers, e.x))
    chains = {i: system.derivatives(e.x[i]) for i in named}
    misses = []
    for i, chain in chains.items():
        stopped_anyway = any(depends(other[1:-1], [e.x[i]])[0] for other in chains.values())
        if len(chain) > 1 and not (stopped_anyway and len(chain) == 2):
            k = 1 / system.sample_time if len(chain) <= 3 else min(8 / fastest, 0.3 / e.sample_time)
            weights = np.atleast_1d(np.poly([-k] * (len(chain) - 2)))
            misses.append(dot(weights, chain[:0:-1]))
    misses = substitute(misses, dict.fromkeys(filter(_is_sign, in_order(misses)), 0))
    idle = np.clip(0, system.control_low, system.control_high)
    at_idle = substitute(misses, dict(zip(e.u, idle, strict=True)))
    slopes = [
        [a * s for a, s in zip(r, system.control_span, strict=True)] for r in jacobian(misses, e.u)
    ]
    change = _least_squares(slopes, at_idle, len(e.u))
    return [u - step * s for step, u, s in zip(change, idle, system.control_span, strict=True)]


def _is_sign(term: Term) -> bool:
    if term.operation != "subtract" or term.arguments[0].operation != "less":
        return False
    return term is apply("sign", term.arguments[0].arguments[1])


def _least_squares(rows: list[list[Term]], targets: list[Term], m: int) -> list[Term]:
    """Solve the normal equations by Gauss-Jordan elimination, with a trace of a ridge."""
    columns = [[row[j] for row in rows] for j in range(m)]
    table = [[dot(a, b) for b in [*columns, targets]] for a in columns]
    ridge = 1e-12 * sum((table[j][j] for j in range(m)), as_term(1e-200))
    for j in range(m):
        table[j][j] += ridge
    for j in range(m):
        table[j] = [entry / table[j][j] for entry in table[j]]
        for i in set(range(m)) - {j}:
            table[i] = [a - table[i][j] * b for a, b in zip(table[i], table[j], strict=True)]
    return [row[-1] for row in table]


def simple_laws(system: System, limits: Floats, rests: Floats) -> Iterator[Law]:
    """Yield braking, and constant controls within the limits (2, m), among them the `rests`'."""
    d, m = len(system.low), len(system.control_low)
    home, gain, middle = np.zeros(d), np.zeros((m, d)), limits.mean(axis=0)
    for name in list(_BRAKES)[:m]:
        yield Law(name, home, middle, gain, _BRAKES[name])
    corners = product(*zip(limits[0], middle, limits[1], strict=True)) if m <= 3 else limits
    for control in dict.fromkeys(
        map(tuple, np.clip([0 * middle, *corners, *rests[:, d:]], *limits))
    ):
        yield Law("hold", home, np.array(control), gain)


def rest_points(chart: Chart, sizes: Floats, best: Floats) -> tuple[Floats, bool]:
    """Return a few rows (x, u) at which to rest, and False if only the felt states can.

    `best` holds the rest point of least cost, if there is one, and `sizes` the barriers' sizes.
    The others are far from the constraints and from the controls' limits.
    """
    system, e = chart.system, chart.system.equations
    middle = (system.control_low + system.control_high) / 2
    crowding = sum(apply("exp", -3 * h / size) for h, size in zip(e.barriers, sizes, strict=True))
    effort = [(u - c) / s for u, c, s in zip(e.u, middle, system.control_span, strict=True)]
    objective, (relevant, felt) = crowding + dot(effort, effort), _steered(chart)
    points = np.vstack([best, equilibria(system, objective, relevant)])
    if len(points) or not felt.any():
        return points[: 1 if chart.free.any() else _HOMES], True
    return equilibria(system, objective, felt)[: 2 * _HOMES], False


def _steered(chart: Chart) -> tuple[Array, Array]:
    """Return the states that a regulator should hold, and those of them that their rates feel."""
    system, e = chart.system, chart.system.equations
    driven = np.array([any(depends([rate], e.u)) for rate in e.rates])
    moved = [(system.affecting([x]) & driven).any() for x in e.x]
    relevant = system.affecting(e.barriers) & ~chart.free & moved
    return relevant, relevant & depends([e.rates[i] for i in np.flatnonzero(relevant)], e.x)


def regulators(chart: Chart, points: Floats, at_rest: bool) -> Iterator[Law]:
    """Yield linear-quadratic regulators about the `rest_points`."""
    system, centred, (relevant, felt) = chart.system, bool(chart.free.any()), _steered(chart)
    d, steps = len(system.low), steps_per_sample(system)
    rng = np.random.default_rng(0)
    places = system.sample(16 * _REGULATORS, rng)
    for i, point in enumerate(points):
        # States that the dynamics do not feel can rest anywhere, so vary the way out.
        homes = np.where(felt | (i == 0), point[:d], places)
        homes = np.vstack([homes[system.allows(homes)], point[:d]])
        A, B = linearise(system, point, steps)
        for used, name in (felt, "settle"), (relevant, "return"):
            if used.any() and (at_rest if name == "return" else (felt != relevant).any()):
                for gain in _gains(system, A, B, used, rng):
                    yield Law(name, rng.choice(homes), point[d:], gain, centred=centred)


def _gains(
    system: System, A: Floats, B: Floats, used: Array, rng: np.random.Generator
) -> Iterator[Floats]:
    """Yield gains that stabilise the `used` states, under weights from gentle to harsh."""
    span, control_span = system.span[used], system.control_span
    A, B = A[used][:, used] * span / span[:, None], B[used] * control_span / span[:, None]
    for harshness in np.logspace(0, 3, _REGULATORS):
        weights = harshness * 10 ** rng.uniform(-1, 1, len(span))
        solution = lqr(np.hstack([A, B]), np.diag([*weights, *np.ones(len(control_span))]))
        if solution is not None:
            gain = np.zeros((len(control_span), len(used)))
            gain[:, used] = solution.gain * control_span[:, None] / span
            yield gain
