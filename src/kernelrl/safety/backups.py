"""Backup policies: simple laws that bring a system to rest, and so show that a state is safe."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, replace
from functools import reduce
from itertools import product
from typing import Any, Self

import numpy as np

from kernelrl.checks import Array, Floats, as_count, as_floats
from kernelrl.systems.calculus import depends, jacobian
from kernelrl.systems.equilibria import equilibria, linearise, riccati
from kernelrl.systems.stepping import difference, time_scale
from kernelrl.systems.system import System
from kernelrl.systems.terms import OPERATIONS, Term, apply, as_term, dot, substitute

__all__ = ["MOST_SAMPLES", "Backup", "braking_law", "candidates"]

MOST_SAMPLES = 40_000  # in one rollout
_REGULATORS = 12  # for each rest point, with and without a pull towards its position
_HOMES = 3
_BRAKES = {"brake": 1, "brake straight": 2}


@dataclass(frozen=True, eq=False)
class Backup:
    """A law, and the rule that ends its rollouts.

    With `brakes` 0 the law is offset + gain (x - home). With 1 it is `braking_law`, and with 2 the
    same scaled down to the limits, so that it keeps its direction. A rollout ends
    once no state has changed by more than its `envelope` for `dwell` samples in a row. With a
    dwell of 0 the system is at rest, and the law must also be within the limits. A rollout fails
    if that takes more than `horizon` samples. Afterwards barrier j falls by at most `tail[j]` below
    its last value or, in steady motion, its lowest.

    A backup that `recedes` need not settle at all, as when a boat sails away. Its envelope is wide
    open, and its rollouts end once no barrier has reached a new low for `dwell` samples.

    A `reserve` has a wider envelope than another backup. It certifies no start and earns no full
    grade, and catches motion that drifts over that envelope's edge.
    """

    name: str
    brakes: Any
    home: Array
    offset: Array
    gain: Array
    envelope: Array
    tail: Array
    dwell: Any = 0
    horizon: Any = 1
    reserve: bool = False
    recedes: Any = False

    @property
    def ends(self) -> bool:
        """False for the stand-in that looks a fixed time ahead when no true backup was found."""
        return bool((self.envelope >= 0).all())

    def law(self, system: System, braking: list[Term]) -> list[Term]:
        """Return the controls, before they are limited, as terms in the system's states."""
        gap = difference(system, system.equations.x, list(self.home))
        linear = [dot(row, gap) + u for u, row in zip(self.offset, self.gain, strict=True)]
        idle = np.clip(0, system.control_low, system.control_high)
        rooms = np.maximum(system.control_high - idle, idle - system.control_low)
        excess = [
            abs(u - c) / (1.001 * room) for u, c, room in zip(braking, idle, rooms, strict=True)
        ]
        divisor = apply("where", self.brakes > 1, reduce(OPERATIONS["max"], excess, as_term(1)), 1)
        braking = [c + (u - c) / divisor for u, c in zip(braking, idle, strict=True)]
        return [apply("where", self.brakes, *pair) for pair in zip(braking, linear, strict=True)]

    def settings(self) -> list[Any]:
        """Return every number that a rollout depends on, in a flat list."""
        arrays = self.home, self.offset, self.gain.flat, self.envelope
        numbers = self.brakes, self.dwell, self.horizon, self.recedes
        return [*numbers, *(x for array in arrays for x in array)]

    def to_json(self) -> dict[str, Any]:
        """Return the backup as plain data."""
        return {f.name: np.asarray(getattr(self, f.name)).tolist() for f in fields(self)}

    @classmethod
    def from_json(cls, saved: Mapping[str, Any], system: System) -> Self:
        """Undo `to_json`. Anything that does not fit the system raises ValueError."""
        d, m = len(system.low), len(system.control_low)
        shapes = {"home": d, "offset": m, "gain": (m, d), "envelope": d}
        shapes["tail"] = len(system.constraints)
        arrays = {key: as_floats(saved[key], key).reshape(to) for key, to in shapes.items()}
        dwell, horizon = as_count(saved["dwell"], "dwell", 0), as_count(saved["horizon"], "horizon")
        if horizon > MOST_SAMPLES:
            raise ValueError(f"a backup runs for more than {MOST_SAMPLES} samples")
        name, brakes = str(saved["name"]), int(saved["brakes"])
        reserve, recedes = bool(saved["reserve"]), bool(saved["recedes"])
        backup = cls(name, brakes, **arrays, dwell=dwell, horizon=horizon)
        return replace(backup, reserve=reserve, recedes=recedes)


def braking_law(system: System) -> list[Term]:
    """Return the controls that stop the states named in the constraints as fast as possible.

    For such a state y of relative degree r, the law asks (d/dt + k)^(r-1) y' = 0, in the least
    squares sense. For r = 2 the rate k is one per sample, so the limited law brakes fully until
    the last sample, and its barrier is the braking distance.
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
    idle = np.clip(0, system.control_low, system.control_high)
    at_idle = substitute(misses, dict(zip(e.u, idle, strict=True)))
    slopes = [
        [a * s for a, s in zip(r, system.control_span, strict=True)] for r in jacobian(misses, e.u)
    ]
    change = _least_squares(slopes, at_idle, len(e.u))
    return [u - step * s for step, u, s in zip(change, idle, system.control_span, strict=True)]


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


def candidates(system: System, sizes: Floats, steps: int, best: Floats) -> Iterator[Backup]:
    """Yield laws worth trying: braking, regulators about rest points, and constant controls.

    `best` holds the rest point of least cost, if there is one, and `sizes` the barriers' sizes.
    """
    e, d, m = system.equations, len(system.low), len(system.control_low)
    relevant = system.affecting(e.barriers)
    envelope = np.where(relevant, 1e-6, 1e100) * system.span
    middle = (system.control_low + system.control_high) / 2

    def backup(name: str, home: Floats, offset: Floats, gain: Floats) -> Backup:
        return Backup(
            name, _BRAKES.get(name, 0), home, offset, gain, envelope, np.zeros(len(sizes))
        )

    for name in list(_BRAKES)[:m]:
        yield backup(name, np.zeros(d), middle, np.zeros((m, d)))
    crowding = sum(apply("exp", -3 * h / size) for h, size in zip(e.barriers, sizes, strict=True))
    effort = [(u - c) / s for u, c, s in zip(e.u, middle, system.control_span, strict=True)]
    roomy = equilibria(system, crowding + dot(effort, effort), relevant)
    felt = relevant & depends([e.rates[i] for i in np.flatnonzero(relevant)], e.x)
    rng = np.random.default_rng(0)
    places = system.sample(16 * _REGULATORS, rng)
    for i, point in enumerate([*best, *roomy][:_HOMES]):
        # States that the dynamics do not feel can rest anywhere, so vary the way out.
        homes = np.where(felt | (i == 0), point[:d], places)
        homes = np.vstack([homes[system.allows(homes)], point[:d]])
        A, B = linearise(system, point, steps)
        for used, name in (felt, "settle"), (relevant, "return"):
            if used.any() and (name == "return" or (felt != relevant).any()):
                for gain in _regulators(system, A, B, used, rng):
                    yield backup(name, rng.choice(homes), point[d:], gain)
    if m <= 3:
        for corner in product(*zip(system.control_low, middle, system.control_high, strict=True)):
            yield backup("hold", np.zeros(d), np.array(corner), np.zeros((m, d)))


def _regulators(
    system: System, A: Floats, B: Floats, used: Array, rng: np.random.Generator
) -> Iterator[Floats]:
    """Yield gains that stabilise the `used` states, under weights from gentle to harsh."""
    span, control_span = system.span[used], system.control_span
    A, B = A[used][:, used] * span / span[:, None], B[used] * control_span / span[:, None]
    for harshness in np.logspace(0, 3, _REGULATORS):
        weights = harshness * 10 ** rng.uniform(-1, 1, len(span))
        solution = riccati(A, B, np.diag([*weights, *np.ones(len(control_span))]))
        if solution is not None:
            gain = np.zeros((len(control_span), len(used)))
            gain[:, used] = solution[1] * control_span[:, None] / span
            yield gain
