"""Prove that the level sets of a quadratic Lyapunov function are invariant in the sampled loop.

Split the states into z, which the law brings to z*, and y, which rest anywhere or drift. Within a
sample from (y, z), the gap e to the anchor (y, z*) obeys the linear differential inclusion

    e' = A(t) e + B(t) K e(0) + w(t),

where A, B and K lie within interval Jacobians, and w bounds the rate at the anchor, with jumps and
disturbances. Write [[A, B], [0, 0]] Δt = C ± R, and let M be |C| with its diagonal's signs kept.
By the comparison lemma, every transition matrix is within exp(M + R) - exp(M) of exp(C). For the
level r = |T (z - z*)|, where TᵀT solves a Lyapunov equation, that gives

    r⁺ <= ρ r + ε.

If ρ < 1, then r never passes max(r, ε / (1 - ρ)); the S-procedure often gives a lower floor than
that. A resting state moves by a multiple of r in each sample, and so by that over 1 - ρ in all.
"""

from collections.abc import Sequence
from functools import partial
from itertools import islice, product
from typing import NamedTuple

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.models.symbolic.calculus import depends
from kernelrl.safety.backups import Law
from kernelrl.safety.bounds import Bounds
from kernelrl.safety.domains import proved_domain
from kernelrl.safety.terminal import CONFINED, DRIFTING, FAR, RESTING, TerminalSet, everywhere

__all__ = ["level_sets"]

_SIZES = 2.0 ** -np.r_[-1:10:0.25, 10:24]  # of the sets that are tried, as shares of the ranges
_STILL = 1e-12  # of a range in one sample
_ROUNDING = 1e-11  # relative
_HIGHEST_FLOOR = 0.98
_LARGEST_NORM = 1e4


class _Claim(NamedTuple):
    """What is to be proved. The shape T takes gaps as shares of the ranges."""

    law: Law
    kinds: Array
    shape: Floats

    @property
    def axes(self) -> Array:
        """T⁻¹, whose columns span the set of level 1."""
        return np.linalg.pinv(self.shape)


class _Proof(NamedTuple):
    """The outcome for each cell, with lengths as shares of the ranges."""

    holds: Array
    floor: Floats
    reach: Floats
    core: Floats
    controls: Floats


@np.errstate(all="ignore")
def level_sets(
    bounds: Bounds, law: Law, points: Floats, known: Sequence[TerminalSet] = ()
) -> list[TerminalSet]:
    """Return new terminal sets, about the equilibria that Newton's method finds from points."""
    system, found = bounds.system, list[TerminalSet]()
    generators = bounds.disturbance * system.sample_time / system.span
    points = _polished(bounds, law, points)
    points = points[(bounds.barriers(np.array([points, points])) > -FAR).all(axis=1)]
    rates, open_loop, gains = _linearised(bounds, law, points)
    seen = [(np.array(terminal.kinds), terminal.home) for terminal in known]
    for point, rate, J, K in zip(points, rates, open_loop, gains, strict=True):
        d, moving = len(point), bounds.free | ~(np.abs(rate) < _STILL)
        loop = np.abs(J[:, :d] + J[:, d:] @ K) > 1e2 * _STILL
        neutral = ~loop[~moving].any(axis=0) | ~loop.any(axis=1)
        kinds = np.where(moving, DRIFTING, np.where(neutral, RESTING, CONFINED))
        near = (np.abs(system.difference(point, other)) < 1e-3 * system.span for _, other in seen)
        same = zip(seen, near, strict=True)
        if any((kinds == old).all() and close[kinds == CONFINED].all() for (old, _), close in same):
            continue
        seen.append((kinds, point))
        shapes = _lyapunov(J, K, kinds == CONFINED, generators)
        tries = [kinds, np.where(kinds == RESTING, DRIFTING, kinds)][: 1 + (RESTING in kinds)]
        claims = (_Claim(law, *parts) for parts in product(tries, shapes))
        found += islice(filter(None, (_largest(bounds, claim, point) for claim in claims)), 1)
    return found


def _linearised(bounds: Bounds, law: Law, points: Floats) -> tuple[Floats, Floats, Floats]:
    """Return the rates, [A B] and K at some points, in ranges and samples."""
    states = np.array([points, points])
    u = bounds.feedback(law, states)
    f = bounds.expansion((states, u.controls), (states, u.controls))
    scaled = _scaled(bounds, f.residual[0], f.slopes[0], u.slopes[0])
    rates, J, K = (np.nan_to_num(part, nan=0.0).clip(-FAR, FAR) for part in scaled)
    return rates, J, K


def _scaled(bounds: Bounds, rates: Floats, J: Floats, K: Floats) -> tuple[Floats, Floats, Floats]:
    system = bounds.system
    per_sample, spans = system.sample_time / system.span, np.r_[system.span, system.control_span]
    K = K * system.span / system.control_span[:, None]
    return rates * per_sample, J * per_sample[:, None] * spans, K


def _polished(bounds: Bounds, law: Law, points: Floats) -> Floats:
    """Take Newton steps towards rest in the states that some rate or the law depends on."""
    system, d = bounds.system, points.shape[1]
    for _ in range(12):
        rates, J, K = _linearised(bounds, law, points)
        felt = (bounds.feels.any(axis=0) | K.any(axis=(0, 1))) & ~bounds.free
        loop = (J[:, :, :d] + J[:, :, d:] @ K) * felt * felt[:, None]
        loop[np.abs(loop) < 1e2 * _STILL] = 0.0
        step = (np.linalg.pinv(loop, rcond=1e-9) @ rates[:, :, None])[:, :, 0]
        points = points - system.span * step / np.abs(4 * step).max(axis=1, keepdims=True).clip(1)
        if np.abs(step).max() < 1e-14:
            break
    return np.where(np.abs(points) < _STILL * system.span, 0.0, points)


def _lyapunov(J: Floats, K: Floats, confined: Array, generators: Floats) -> list[Floats]:
    """Return matrices T worth trying, each with a longest radius of 1; none if z is not stable.

    One makes the level fall quickly. Under a disturbance, others take the shape of what it can
    reach, and of those the ones that ask least of the controls.
    """
    from scipy.linalg import solve_discrete_lyapunov

    d, z = len(J), np.ix_(confined, confined)
    if not confined.any():
        return [np.zeros((d, d))]
    step = _exponentials(np.vstack([J, np.zeros((len(K), J.shape[1]))])[None])[0][0, :d]
    loop, eye = (step[:, :d] + step[:, d:] @ K)[z], np.eye(confined.sum())
    if not np.isfinite(loop).all() or (slowest := np.abs(np.linalg.eigvals(loop)).max()) > 1 - 1e-9:
        return []

    def reached(share: float, ridge: float) -> Floats:
        W = np.diag(generators[confined] ** 2) + ridge * generators[confined].max() ** 2 * eye
        return solve_discrete_lyapunov(loop / (slowest + share * (1 - slowest)), W / (1 - share))

    def demand(Q: Floats) -> float:
        return (K[:, confined] @ Q @ K[:, confined].T).diagonal().max()

    spreads = [np.linalg.pinv(solve_discrete_lyapunov(loop.T / (0.7 * slowest + 0.3), eye))]
    for ridge in (0.1, 1e-3) if generators[confined].any() else ():
        spreads.insert(0, min((reached(share, ridge) for share in (0.1, 0.3, 0.5)), key=demand))
    shapes = []
    for Q in spreads:
        levels, axes = np.linalg.eigh(Q)
        if levels[0] > 1e-14 * levels[-1] > 0:
            shapes.append(np.zeros((d, d)))
            shapes[-1][z] = (axes * np.sqrt(Q.diagonal().max() / levels)).T
    return shapes


def _largest(bounds: Bounds, claim: _Claim, point: Floats) -> TerminalSet | None:
    """Return the largest set that can be proved at the point, spread over its resting places."""
    system, kinds, law = bounds.system, claim.kinds, claim.law
    holds = _prove(bounds, claim, _SIZES, np.tile(point, (2, len(_SIZES), 1))).holds
    if not holds.any():
        return None
    steered = depends(law.terms(system), system.equations.x) if RESTING in kinds else False
    felt = (kinds == RESTING) & (bounds.feels[kinds != DRIFTING].any(axis=0) | steered)
    # A smaller set leaves more of the controls' range for holding still elsewhere.
    size = _SIZES[holds][:20][-1] if felt.any() else _SIZES[holds][0]
    prove = partial(_prove, bounds, claim, np.array([size]))
    if (proved := proved_domain(system, point, felt, lambda cells: prove(cells).holds)) is None:
        return None
    domain, proof = proved[0], prove(proved[1])
    return TerminalSet.of(
        kinds,
        np.array([proof.controls[0].min(axis=0), proof.controls[1].max(axis=0)]),
        home=point,
        shape=claim.shape / (size * system.span),
        reach=proof.reach.max(axis=0) * system.span,
        core=np.outer([-1, 1], proof.core.max(axis=0) * system.span),
        domain=domain,
        floor=proof.floor.max(keepdims=True),
    )


def _prove(bounds: Bounds, claim: _Claim, sizes: Floats, cells: Floats) -> _Proof:
    """Try the sets of these sizes about the anchors in these cells."""
    system, (law, kinds, shape), axes = bounds.system, claim, claim.axes
    n, d, sides = cells.shape[1], len(kinds), np.array([-1.0, 1.0])[:, None, None]
    held, radius = kinds != DRIFTING, _extent(np.tile(np.eye(d), (n, 1, 1)), axes, sizes)
    anchors = np.where(held, cells, everywhere(d)[:, None])
    starts = anchors + sides * radius * system.span
    at_anchor = bounds.feedback(law, anchors)
    u = bounds.feedback(law, anchors, sizes[:, None, None] * system.span[:, None] * axes)
    cancelled = _cancelled(bounds, claim, cells) & at_anchor.analytic[:, None]
    kept = held[:, None] & np.r_[held, np.ones(len(law.offset), bool)]
    moved = pad = np.zeros((n, d))
    for _ in range(4):  # the region must hold the motion within the sample that it implies
        pad = 1.25 * moved
        region = starts + sides * pad * system.span
        f = bounds.expansion((region, u.controls), (anchors, at_anchor.controls))
        w = np.where(cancelled & f.analytic[:, None], 0, np.abs(f.residual).max(axis=0))
        w, J, K = _scaled(bounds, w + bounds.disturbance, f.slopes, u.slopes)
        w, J, K = np.where(held, w, 0), np.where(kept, J, 0), np.where(held, K, 0)
        C, R = np.zeros((2, n, J.shape[-1], J.shape[-1]))
        C[:, :d], R[:, :d] = J.mean(axis=0), (J[1] - J[0]) / 2
        M = np.where(np.eye(C.shape[-1]), C, np.abs(C))
        widest, integral = _exponentials(M + R)
        gain, slack = K.mean(axis=0), (K[1] - K[0]) / 2
        # What the gaps and the controls can be at level 1, and then how fast the states can move.
        unsure = _times(slack, radius)
        inputs = np.hstack([radius, _extent(gain, axes, sizes) + unsure])
        forcing = _extent(_closed(C, gain), axes, sizes) + _times(R[:, :d], inputs)
        forcing += _times(np.abs(C[:, :d, d:]), unsure)
        per_level = _times(integral[:, :d, :d], forcing)
        core = _times(integral[:, :d, :d], w)
        if (enclosed := ((moved := per_level + core) <= pad).all(axis=1)).all():
            break
    step, spread = _exponentials(C)[0], widest - _exponentials(M)[0]
    delta = _times(np.abs(spread[:, :d]), inputs) + _times(np.abs(step[:, :d, d:]), unsure)
    nominal = np.nan_to_num(shape @ _closed(step, gain) @ axes, nan=FAR).clip(-FAR, FAR)
    delta = np.linalg.norm(delta @ np.abs(shape.T), axis=1) / sizes
    rho = np.linalg.norm(nominal, 2, axis=(1, 2)) + delta
    floor, fit = np.full(n, np.inf), enclosed & (rho < 1 - _ROUNDING)
    generators = shape * (core / sizes[:, None])[:, None]
    floor[fit] = _floor(nominal[fit], rho[fit], delta[fit], generators[fit])
    resting = kinds == RESTING
    creep = (core + per_level * floor[:, None])[:, resting]
    holds = (floor < _HIGHEST_FLOOR) & (creep < 1e-3 * _STILL).all(axis=1)
    reach = np.where(resting, per_level / (1 - rho[:, None]), radius + per_level)
    return _Proof(holds, floor, reach, core * ~resting, u.controls)


def _floor(F: Floats, rho: Floats, delta: Floats, generators: Floats) -> Floats:
    """Return a radius from which on every ball is invariant under e⁺ = F e + Σ ±gⱼ + delta |e|.

    The gⱼ are the columns of `generators`. Their sum lies in the ellipsoid W = Σ|gⱼ| Σ gⱼgⱼᵀ/|gⱼ|.
    Radius r will do if r² ((1 - delta)² I - F Fᵀ / α) ⪰ W / (1 - α) for some α between 0 and 1.
    """
    lengths = np.linalg.norm(generators, axis=1, keepdims=True)
    total = lengths.sum(axis=(1, 2))
    floor = total / (1 - rho)
    if floor.max(initial=0) < 1e-3:
        return floor
    squares, turn = np.linalg.eigh(F @ F.mT)
    root = turn.mT @ generators * np.sqrt(total[:, None, None] / (lengths + 1e-300))
    least = ((rho - delta) / (1 - delta)) ** 2
    for share in 1e-3, 0.03, 0.1, 0.3:
        alpha = least + share * (1 - least)
        left = ((1 - delta[:, None]) ** 2 - squares / alpha[:, None]) * (1 - alpha[:, None])
        scaled = np.nan_to_num(root / np.sqrt(left)[:, :, None], nan=FAR).clip(-FAR, FAR)
        floor = np.minimum(floor, np.linalg.norm(scaled, 2, axis=(1, 2)))
    return floor


def _cancelled(bounds: Bounds, claim: _Claim, cells: Floats) -> Array:
    """Return which rates the brake cancels at the anchors, as it is built to, up to rounding.

    Intervals cannot show that two terms cancel. But an analytic function that vanishes at random
    points of a cell vanishes all over it.
    """
    system, law, drifting = bounds.system, claim.law, claim.kinds == DRIFTING
    bounded = np.abs(cells).max(axis=(0, 2))[:, None] < FAR
    found = bounded & ~bounds.feels[:, drifting].any(axis=1) & bool(law.brakes)
    if not found.any() or np.any(depends(law.terms(system), system.equations.x) & drifting):
        return found & False
    for shares in np.random.default_rng(0).random((3, len(drifting))):
        points = cells[0] + shares * (cells[1] - cells[0])
        rates, J, _ = _linearised(bounds, law, points)
        found &= np.abs(rates) <= _ROUNDING * np.abs(J[:, :, len(drifting) :]).sum(axis=2)
    return found


def _closed(matrices: Floats, gains: Floats) -> Floats:
    """Return A + B K, for matrices whose first rows are [A B]."""
    d = gains.shape[-1]
    return matrices[:, :d, :d] + matrices[:, :d, d:] @ gains


def _extent(matrices: Floats, axes: Floats, sizes: Floats) -> Floats:
    """Return the most that each row's product with a point of the ellipsoid can be."""
    return sizes[:, None] * np.linalg.norm(matrices @ axes, axis=2)


def _times(matrices: Floats, vectors: Floats) -> Floats:
    return (matrices @ vectors[:, :, None])[:, :, 0]


def _exponentials(X: Floats) -> tuple[Floats, Floats]:
    """Return exp(X) and the integral of exp(X t) up to 1, by scaling and squaring. Zeros stay."""
    norms, eye = np.abs(X).sum(axis=2).max(axis=1), np.eye(X.shape[-1])
    tame = norms < _LARGEST_NORM
    halvings = int(np.log2(max(norms[tame].max(initial=0), 0.1)) + 4)
    X, integral = np.where(tame[:, None, None], X, np.nan) / 2**halvings, eye
    for k in range(11, 1, -1):
        integral = eye + X @ integral / k
    power = eye + X @ integral
    for _ in range(halvings):
        power, integral = power @ power, (integral + power @ integral) / 2
    return power, integral
