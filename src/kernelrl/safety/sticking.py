"""Prove that dry friction stops a system for good.

Suppose that while the speeds z are within ±δ, each has a rate of at least a towards 0, whatever
the law then asks for. Then each reaches 0 within |z| / a and stays there. The other states must
stand still at z = 0, so they move by at most that time times their fastest rate.
"""

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.models.symbolic.calculus import depends
from kernelrl.models.symbolic.intervals import switches
from kernelrl.safety.backups import Law
from kernelrl.safety.bounds import Bounds
from kernelrl.safety.domains import proved_domain
from kernelrl.safety.terminal import CONFINED, DRIFTING, RESTING, TerminalSet

__all__ = ["sticking_sets"]

_SIZES = 2.0 ** -np.arange(6, 16)  # of δ, as shares of the ranges
_HAIR = 1e-100  # a speed that is all but 0, at which the friction has its full size
_CHATTER = 1 / 16  # of a sample
_SIDES = np.array([-1.0, 1.0])[:, None, None]


@np.errstate(all="ignore")
def sticking_sets(bounds: Bounds, law: Law, points: Floats) -> list[TerminalSet]:
    """Return a terminal set near one of these points, if the states whose rates jump stick at 0."""
    system, x = bounds.system, bounds.system.equations.x
    stuck = np.array([depends(switches([f]), [z])[0] for f, z in zip(bounds.terms, x, strict=True)])
    if not stuck.any():
        return []
    resting = ~stuck & ~bounds.free
    kinds = np.where(stuck, CONFINED, np.where(resting, RESTING, DRIFTING))
    felt = ~stuck & (bounds.feels.any(axis=0) | np.array(depends(law.terms(system), x)))
    if (felt & ~resting).any():
        return []

    def prove(cells: Floats, speeds: Floats) -> tuple[Array, Floats, Floats]:
        """Return where the claim holds, how far each state may go, and the controls."""
        controls = bounds.feedback(law, cells + _SIDES * speeds).controls
        rates = bounds.rates(cells + _SIDES * speeds, controls)
        pad = 2 * system.sample_time * np.abs(rates).max(axis=0) * resting
        region, slowest = cells + _SIDES * (speeds + pad), np.zeros(cells.shape[1])
        fastest = np.abs(bounds.rates(region, controls)).max(axis=0) * resting
        holds = (system.sample_time * fastest <= pad).all(axis=1)
        still = bounds.rates(cells + _SIDES * (pad + _HAIR * stuck), controls)[:, :, resting]
        # Rollouts chatter about 0, and would miss a set that is narrower than that.
        chatter = _CHATTER * system.sample_time * np.abs(rates).max(axis=0)
        holds &= (chatter * stuck <= speeds).all(axis=1)
        holds &= np.abs(still).max(axis=(0, 2), initial=0) < _HAIR**0.5
        for i in np.flatnonzero(stuck):
            for side in range(2):
                half = region.copy()
                half[1 - side, :, i] = _SIDES[side] * _HAIR
                inward = -_SIDES[side, 0] * bounds.rates(half, controls)[side, :, i]
                holds &= inward > 0
                slowest = np.maximum(slowest, speeds[..., i] / inward)
        return holds, speeds + fastest * slowest[:, None], controls

    points = np.where(stuck, 0.0, points)
    tried = np.tile(_SIZES, len(points))[:, None] * system.span * stuck
    holds = prove(np.tile(points.repeat(len(_SIZES), axis=0), (2, 1, 1)), tried)[0]
    if not holds.any():
        return []
    best = int(np.argmax(holds * tried.max(axis=1)))
    point, speeds = points[best // len(_SIZES)], tried[best]
    if (proved := proved_domain(system, point, felt, lambda c: prove(c, speeds)[0])) is None:
        return []
    _, reach, controls = prove(proved[1], speeds)
    controls = np.array([controls[0].min(axis=0), controls[1].max(axis=0)])
    shape = np.diag(np.where(stuck, 1 / speeds, 0))
    arrays = {"home": point, "shape": shape, "reach": reach.max(axis=0), "domain": proved[0]}
    return [TerminalSet.of(kinds, controls, **arrays)]
