"""Find a large box that is invariant under a constant control, and within the constraints.

A box is invariant if no rate points outwards just beyond any of its faces (Nagumo's condition).
That needs no equilibrium and no derivative, and does not care how slow the motion is.
"""

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.safety.bounds import Bounds
from kernelrl.safety.terminal import CONFINED, DRIFTING, FAR, TerminalSet, everywhere

__all__ = ["invariant_boxes"]

_STRIDES = 1e-3 * 1.5 ** np.arange(18)  # by which a face gives way, as shares of the ranges
_GROWTHS = 2.0 ** -np.arange(9)
_SKIN = 1e-9  # of the ranges
_SIDES = np.array([-1.0, 1.0])[:, None, None]


@np.errstate(all="ignore")
def invariant_boxes(
    bounds: Bounds, control: Floats, seeds: Floats, states: Floats, room: Floats
) -> list[TerminalSet]:
    """Return a box about one of the seeds that holds many of the states, if there is one.

    All over it, the barriers are at least `room`.
    """
    system, d, used = bounds.system, seeds.shape[1], ~bounds.free
    boxes = np.where(used, [seeds, seeds], everywhere(d)[:, None])
    faces = np.eye(2 * d).reshape(2 * d, 2, d)[np.tile(used, 2)].transpose(1, 0, 2)
    growths = (_SIDES * faces * system.span)[:, :, None] * _GROWTHS[:, None]
    best, most = None, -1
    for _ in range(2 * used.sum() + 2):
        boxes = _closed(bounds, control, boxes, room)
        inside = (boxes[0, :, None] <= states) & (states <= boxes[1, :, None])
        counts = inside.all(axis=2).sum(axis=1)
        if counts.max(initial=-1) <= most:
            break
        best, most = boxes[:, counts.argmax()], counts.max()
        boxes = (best[:, None] + growths.reshape(2, -1, d)).clip(-FAR, FAR)
    if best is None:
        return []
    home = np.where(system.periods, best.mean(axis=0), 0.0).clip(system.low, system.high)
    home *= system.periods > 0
    kinds, controls = np.where(used, CONFINED, DRIFTING), np.array([control, control])
    return [TerminalSet.of(kinds, controls, home=home, core=best - home, domain=best)]


def _closed(bounds: Bounds, control: Floats, boxes: Floats, room: Floats) -> Floats:
    """Move faces outwards until they hold. Return the boxes that get there within the limits."""
    span, moves, done = bounds.system.span, np.zeros(boxes.shape, int), []
    strides = np.append(_STRIDES, np.inf)
    for _ in range(3 * len(strides)):
        allowed = (bounds.barriers(boxes) >= room).all(axis=1)
        boxes, moves = boxes[:, allowed], moves[:, allowed]
        if not allowed.any():
            break
        leaks = _leaks(bounds, control, boxes)
        tight = ~leaks.any(axis=(0, 2))
        done.append(boxes[:, tight])
        boxes = (boxes + _SIDES * np.where(leaks, strides[moves] * span, 0)).clip(-FAR, FAR)
        boxes, moves = boxes[:, ~tight], np.minimum(moves + leaks, len(_STRIDES))[:, ~tight]
        if tight.all():
            break
    return np.concatenate([boxes[:, :0], *done], axis=1)


def _leaks(bounds: Bounds, control: Floats, boxes: Floats) -> Array:
    """Return through which faces (2, n, d) the motion may leave."""
    _, n, d = boxes.shape
    outer, i = boxes + _SIDES * _SKIN * bounds.system.span, np.arange(d)
    skins = np.tile(outer[:, None, :, None], (1, 2, 1, d, 1))  # end, side, box, face, state
    skins[1, 0][:, i, i], skins[0, 1][:, i, i] = boxes
    controls = np.tile(control, (2, 2 * n * d, 1))
    rates = bounds.rates(skins.reshape(2, -1, d), controls).reshape(skins.shape)
    inward = np.array([rates[0, 0][:, i, i] >= 0, rates[1, 1][:, i, i] <= 0])
    return ~inward & (np.abs(boxes) < FAR)
