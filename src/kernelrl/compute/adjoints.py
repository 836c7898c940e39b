"""The gradient of a return in continuous actions, by backpropagation through taped rollouts.

With q the chance of getting lost, e that of terminating and F what the ending pays,

    V_t = q L + (1 - q) [(1 - e) (r + γ V_{t+1}) + e F]

and the adjoint ∂V_t/∂x_t is carried backwards, 64 trajectories at a time. Walls, switches, the size
of the noise and the distance from the data count as constants. An adjoint's length is capped, since
it grows without limit where a trajectory is chaotic.
"""

import math
from typing import Any

import numpy as np

from kernelrl.checks import Array
from kernelrl.compute.expansions import (
    ONE,
    ZERO,
    ExpansionArrays,
    evaluate,
    features,
    pull_back,
    room,
    row,
    set_row,
    workspace,
)
from kernelrl.compute.jit import compiled, scalar
from kernelrl.compute.rollouts import NEWTON_STEPS, PROBES, ModelArrays, Taped, Trajectories
from kernelrl.compute.simd import LANES32, greater, lesser, splat, total, where_below

__all__ = ["backpropagate"]

_SATURATION = 1.5


@compiled
def backpropagate(
    start: int,
    stop: int,
    model: ModelArrays,
    member: tuple[int, int],
    actor: ExpansionArrays,
    discount: float,
    trajectories: Trajectories,
    beyond: Array,
    longest: float,
    gradients: Array,
) -> None:
    """Write ∂V/∂scores (k) and then V for each taped step, in the blocks of one member.

    `beyond` holds ∂V/∂x (d) and then V at the states where the tape ends.
    """
    dynamics, reward_model, penalties = model.dynamics, model.reward_model, model.penalties
    d, k = len(model.noise) - 1, gradients.shape[2] - 1
    steps, width = trajectories.tape.shape[1], trajectories.tape.shape[2] // LANES32
    inputs = width - Taped.INPUTS
    x, adjoint, ahead = workspace(inputs), workspace(inputs), workspace(inputs)
    outputs = d + k + PROBES + 8 + model.fined
    out, slopes = workspace(outputs), workspace(outputs)
    rooms = room(dynamics), room(reward_model), room(actor), room(model.terminations[0])
    work = workspace(max(max(rooms), room(model.terminations[1]), room(model.fines)))
    for block in range(start, stop):
        if trajectories.seeds[block] % member[1] != member[0]:
            continue
        tape, value = trajectories.tape[block], row(beyond[block], d)
        for i in range(d):
            set_row(ahead, i, row(beyond[block], i))
            set_row(x, i, row(trajectories.states[block], i))
        for step in range(steps - 1, -1, -1):
            record = tape[step]
            weight, reward = row(record, 0 + Taped.WEIGHT), row(record, 0 + Taped.REWARD)
            if total(weight) == 0:
                continue
            ends, final = row(record, 0 + Taped.ENDS), row(record, 0 + Taped.FINAL)
            kept = 1.0 / (1.0 + row(record, 0 + Taped.ODDS))
            going, onward = kept * (1.0 - ends), reward + value * discount
            rest = (1.0 - ends) * onward + final
            value = (1.0 - kept) * penalties.if_lost + kept * rest

            # x still holds the next state, and `ahead` its adjoint.
            for i in range(inputs):
                set_row(ahead, i, row(ahead, i) * going * discount if i < d else splat(ZERO))
            for j in range(k):
                set_row(x, d + j, row(record, Taped.INPUTS + d + j))
            if total(ends) > 1e-3:
                stake = kept * (1.0 - ends) * (final - ends * onward)
                _add_endings(model, x, stake, work, out, slopes, ahead)
            if model.fined:
                evaluate(model.fines, x, work, out)
                slopes[:] = 0
                for j in range(model.fined):
                    reward += greater(row(out, j), ZERO)  # now it is the task's own again
                    set_row(slopes, j, where_below(ZERO, row(out, j), 0.0 - going, ZERO))
                pull_back(model.fines, work, slopes, ahead)
            _along_surfaces(model.surfaces, x, work, ahead)
            for i in range(inputs):
                set_row(x, i, row(record, Taped.INPUTS + i))
                set_row(adjoint, i, row(ahead, i))

            slopes[:] = 0
            low, high = model.limits.reward[0, 0], model.limits.reward[1, 0]
            below_top = where_below(reward, high, going, ZERO)
            set_row(slopes, 0, where_below(low, reward, below_top, ZERO))
            features(reward_model, x, work)
            pull_back(reward_model, work, slopes, adjoint)

            evaluate(dynamics, x, work, out)
            variance = splat(ZERO)
            for j in range(d + 1, d + 1 + PROBES):
                variance += row(out, j) * row(out, j)
            loss = 2.0 * penalties.variance_slope * kept * kept * (penalties.if_lost - rest)
            loss = where_below(penalties.usual_variance, variance, loss, ZERO)
            for j in range(d + 1, d + 1 + PROBES):
                set_row(slopes, j, loss * row(out, j))
            for i in range(d):
                set_row(slopes, i, row(ahead, i) + row(adjoint, inputs - d + i))
            pull_back(dynamics, work, slopes, adjoint)

            evaluate(actor, x, work, out)
            slopes[:] = 0
            _through_clips(out, adjoint, d, slopes, gradients[block, step])
            set_row(gradients[block, step], k, value)
            pull_back(actor, work, slopes, adjoint)

            square = splat(np.float32(1e-20))
            for i in range(d):
                square += row(adjoint, i) * row(adjoint, i)
            scale = lesser(longest / math.sqrt(square), ONE)
            for i in range(d):
                set_row(ahead, i, scale * row(adjoint, i))


@scalar
def _through_clips(scores: Array, adjoint: Array, d: int, slopes: Array, pushes: Array) -> None:
    """Turn the gradient in the action into one in the scores.

    A clipped score has no slope, but is still pushed inwards, or outwards up to `_SATURATION`.
    """
    for j in range(len(pushes) - 1):
        score, slope = row(scores, j), row(adjoint, d + j)
        outward = where_below(slope, ZERO, 0.0 - score, score)
        set_row(pushes, j, where_below(outward, _SATURATION, slope, ZERO))
        set_row(slopes, j, where_below(score * score, ONE, slope, ZERO))


@scalar
def _add_endings(
    model: ModelArrays, x: Array, stake: Any, work: Array, out: Array, slopes: Array, ahead: Array
) -> None:
    """Add `stake` times the gradient of the highest log-odds of the first kind of ending."""
    function, thresholds = model.terminations[0], model.thresholds[0]
    evaluate(function, x, work, out)
    highest, d = row(out, 0), thresholds.shape[2] - 1
    for c in range(len(thresholds)):
        highest = greater(_level(thresholds[c, 0], x), highest)
    slopes[:] = 0
    set_row(slopes, 0, where_below(row(out, 0), highest, ZERO, stake))
    pull_back(function, work, slopes, ahead)
    for c in range(len(thresholds)):
        slope = where_below(_level(thresholds[c, 0], x), highest, ZERO, stake)
        for i in range(d):
            set_row(ahead, i, row(ahead, i) + slope * thresholds[c, 0, i])


@scalar
def _level(reader: Array, x: Array) -> Any:
    level = splat(reader[-1])
    for i in range(len(reader) - 1):
        level += row(x, i) * reader[i]
    return level


@scalar
def _along_surfaces(surfaces: Array, x: Array, work: Array, adjoint: Array) -> None:
    """Remove the part of an adjoint that is normal to each surface."""
    d = surfaces.shape[1] - 1
    for turn in range(NEWTON_STEPS * len(surfaces) - 1, -1, -1):
        s = turn % len(surfaces)
        across, square = splat(ZERO), splat(np.float32(1e-6))
        for i in range(d):
            normal = _level(surfaces[s, i], x)
            across, square = across + normal * row(adjoint, i), square + normal * normal
            set_row(work, i, normal)
        for i in range(d):
            set_row(adjoint, i, row(adjoint, i) - row(work, i) * across / square)
