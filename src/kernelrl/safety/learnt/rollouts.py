"""Roll a backup out on the draws of a learnt model. `judge` is also translated to C.

At each step, with m and s the mean and the deviation of a barrier over the widened draws,

    margin = m - s,        clearance = m - max(2.6 s, the barrier's standoff).

The filter aims at a clearance of at least 0 all along the rollout, and its status is "ok" if the
margin is. The gap between the two is what noise may use up before the next decision.
"""

from typing import NamedTuple

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.compute.jit import compiled, scalar, vectorised
from kernelrl.models.posterior.draws import DRAWS, Draws, advance
from kernelrl.models.symbolic.native import call

__all__ = ["HOPELESS", "OVERTIME", "SIZE", "Actions", "Tables", "Work"]
__all__ += ["begin", "judge", "own_action", "survey", "workspace"]

_SPREADS = 2.6
HOPELESS = -1e30
SIZE, STANDOFF = range(2)  # the rows of `Tables.barriers`
OVERTIME = 5  # times the length of the draws' noise, which repeats: the longest rollout


class Actions(NamedTuple):
    """Ranges, or a list of A whole actions.

    Attributes:
        limits: (3, m) each number's lowest and highest value, and its step or 0.
        choices, codes: (A, m) the list, and (A, k) what the model sees of each.
    """

    limits: Floats
    choices: Floats
    codes: Floats


class Tables(NamedTuple):
    """All that the filter's loops read.

    Attributes:
        address: (1,) of the barriers' machine code.
        barriers: (2, c) each one's typical size, and the least that the filter keeps clear of it.
        gains: (B, m or A, d + 1) the backups: clipped linear laws, or the choices' scores.
        horizons: (B,) the fewest steps for which each is rolled out.
        order: (A, A) for each choice, all of them from the nearest in effect.
    """

    draws: Draws
    actions: Actions
    address: Array
    barriers: Floats
    gains: Floats
    horizons: Array
    order: Array


class Work(NamedTuple):
    """The state (d,) from which rollouts start, and what they fill.

    Attributes:
        inputs, values, outputs: with a column for each draw, the model's inputs, the barriers, and
            the backup's outputs. `clipped` and `features` are the model's own.
        clearances, margins, latest: (c,) each barrier's least of both, and its value in draw 0.
    """

    state: Floats
    inputs: Floats
    values: Floats
    outputs: Floats
    clipped: Floats
    features: Floats
    clearances: Floats
    margins: Floats
    latest: Floats


@scalar
def workspace(tables: Tables) -> Work:
    d, features, _ = tables.draws.weights.shape
    inputs, count = tables.draws.scaling.shape[1], tables.barriers.shape[1]
    return Work(
        np.zeros(d),
        np.zeros((inputs, DRAWS)),
        np.zeros((count, DRAWS)),
        np.zeros((tables.gains.shape[1], DRAWS)),
        np.zeros((inputs, DRAWS)),
        np.zeros((features, DRAWS)),
        np.zeros(count),
        np.zeros(count),
        np.zeros(count),
    )


@compiled
def begin(work: Work) -> None:
    """Put the state in every draw."""
    for i in range(len(work.state)):
        work.inputs[i][:] = work.state[i]


@compiled
def own_action(tables: Tables, backup: int, work: Work, code: Floats) -> None:
    """Write the code of the action that a backup takes in the state."""
    begin(work)
    steer(tables.actions, tables.gains[backup], work.inputs, work.outputs)
    for j in range(len(code)):
        code[j] = work.inputs[len(work.state) + j, 0]


@vectorised
def steer(actions: Actions, gains: Floats, inputs: Floats, outputs: Floats) -> None:
    """Put a backup's action in the last rows of the inputs, for the states in the first."""
    limits, codes = actions.limits, actions.codes
    d, lanes = gains.shape[1] - 1, inputs.shape[1]
    for j in range(len(gains)):
        for lane in range(lanes):
            outputs[j, lane] = gains[j, d]
        for i in range(d):
            gain = gains[j, i]
            for lane in range(lanes):
                outputs[j, lane] += gain * inputs[i, lane]
    if len(codes):
        for lane in range(lanes):
            best = 0
            for a in range(1, len(codes)):
                if outputs[a, lane] > outputs[best, lane]:
                    best = a
            for j in range(codes.shape[1]):
                inputs[d + j, lane] = codes[best, j]
    else:
        for j in range(len(gains)):
            low, high, step = limits[0, j], limits[1, j], limits[2, j]
            for lane in range(lanes):
                inputs[d + j, lane] = min(max(outputs[j, lane], low), high)
            if step > 0:
                for lane in range(lanes):
                    steps = np.floor((inputs[d + j, lane] - low) / step + 0.5)
                    inputs[d + j, lane] = low + step * steps


@vectorised
def judge(tables: Tables, backup: int, code: Floats, floor: float, work: Work) -> float:
    """Take an action, then follow a backup. Fill the clearances and margins, and return the grade.

    The grade is 0 if it is clear, and otherwise the sum of the shortfalls, each as a share of its
    barrier's size. The rollout stops once that is below `floor`. It goes on past its horizon for as
    long as a barrier falls fast enough to run out.
    """
    inputs, values, law, turns = (
        work.inputs,
        work.values,
        tables.gains[backup],
        len(tables.draws.noise),
    )
    longest, turn, grade = OVERTIME * turns, 0, 0.0
    begin(work)
    for j in range(len(code)):
        inputs[len(work.state) + j][:] = code[j]
    for j in range(len(values)):
        work.clearances[j], work.margins[j], work.latest[j] = np.inf, np.inf, np.inf
    for step in range(longest):
        if step > 0:
            steer(tables.actions, law, inputs, work.outputs)
        advance(tables.draws, turn, inputs, work.clipped, work.features)
        call(tables.address[0], inputs, 0, values, 0, DRAWS)
        turn, falling = turn + 1 if turn + 1 < turns else 0, False
        for j in range(len(values)):
            first, total, squares = values[j, 0], 0.0, 0.0
            for lane in range(values.shape[1]):
                total += values[j, lane] - first
                squares += (values[j, lane] - first) ** 2
            mean, standoff = first + total / DRAWS, tables.barriers[STANDOFF, j]
            spread = np.sqrt(max(squares / DRAWS - (total / DRAWS) ** 2, 0.0))
            if not abs(mean) + spread < -HOPELESS:  # undefined, or run away
                mean, spread = HOPELESS, 0.0
            clearance = mean - max(_SPREADS * spread, standoff)
            work.clearances[j] = min(work.clearances[j], clearance)
            work.margins[j] = min(work.margins[j], mean - spread)
            grade += min(clearance / tables.barriers[SIZE, j], 0.0)
            falling |= (work.latest[j] - first) * longest > max(clearance, standoff)
            work.latest[j] = first
        if grade < floor or (step + 1 >= tables.horizons[backup] and not falling):
            break
    return grade


@compiled
def survey(tables: Tables, states: Floats, out: Floats) -> None:
    """Fill out (B, T, n) with the least scaled barrier as each backup runs from each state.

    Each state meets one draw. n is a multiple of DRAWS.
    """
    work = workspace(tables)
    inputs, values = work.inputs, work.values
    for backup in range(len(tables.gains)):
        law = tables.gains[backup]
        for first in range(0, len(states), DRAWS):
            for i in range(states.shape[1]):
                for lane in range(DRAWS):
                    inputs[i, lane] = states[first + lane, i]
            for step in range(out.shape[1]):
                steer(tables.actions, law, inputs, work.outputs)
                advance(tables.draws, step, inputs, work.clipped, work.features)
                call(tables.address[0], inputs, 0, values, 0, DRAWS)
                for lane in range(DRAWS):
                    least = np.inf
                    for j in range(len(values)):
                        value = values[j, lane] / tables.barriers[SIZE, j]
                        least = min(least, value if value > HOPELESS else HOPELESS)
                    out[backup, step, first + lane] = least
