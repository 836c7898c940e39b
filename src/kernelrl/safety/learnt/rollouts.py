"""Roll a backup out on the draws of a learnt model. `judge` is also translated to C.

At each step, with m and s the mean and the deviation of a barrier over the widened draws,

    margin = m - s,        clearance = m - max(SPREADS · s, the barrier's standoff).

The filter aims at a clearance of at least 0 all along the rollout, and its status is "ok" if the
margin is. The gap between the two is what noise may use up before the next decision.
"""

from typing import NamedTuple

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.compute.jit import compiled, scalar, vectorised
from kernelrl.models.posterior.draws import DRAWS, Draws, advance
from kernelrl.models.symbolic.native import call

__all__ = [
    "CLEARANCE",
    "HOPELESS",
    "MARGIN",
    "OVERTIME",
    "SIZE",
    "SPREADS",
    "Actions",
    "Tables",
    "Work",
    "begin",
    "judge",
    "steer",
    "survey",
    "workspace",
]

SPREADS = 2.6
HOPELESS = -1e30
SIZE, STANDOFF = range(2)  # the rows of `Tables.barriers`
CLEARANCE, MARGIN, LATEST = range(3)  # the rows of a rollout's levels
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


#: With a column for each draw: the model's inputs, the barriers, the backup's outputs, and the
#: model's two work arrays. Last, each barrier's least clearance and margin, and its latest value.
Work = tuple[Floats, Floats, Floats, Floats, Floats, Floats]


@scalar
def workspace(tables: Tables) -> Work:
    draws, _, _, barriers, gains, _, _ = tables
    scaling, _, _, weights, _, _, _ = draws
    inputs, clipped = np.zeros((scaling.shape[1], DRAWS)), np.zeros((scaling.shape[1], DRAWS))
    values, outputs = np.zeros((barriers.shape[1], DRAWS)), np.zeros((gains.shape[1], DRAWS))
    features, levels = np.zeros((weights.shape[1], DRAWS)), np.zeros((3, barriers.shape[1]))
    return inputs, values, outputs, clipped, features, levels


@compiled
def begin(state: Floats, code: Floats, inputs: Floats) -> None:
    """Put a state and an action's code in every draw."""
    for i in range(len(inputs)):
        value = state[i] if i < len(state) else code[i - len(state)]
        for lane in range(inputs.shape[1]):
            inputs[i, lane] = value


@vectorised
def steer(actions: Actions, gains: Floats, inputs: Floats, outputs: Floats) -> None:
    """Put a backup's action in the last rows of the inputs, for the states in the first."""
    limits, _, codes = actions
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
def judge(
    tables: Tables, backup: int, state: Floats, code: Floats, floor: float, work: Work
) -> float:
    """Take an action, then follow a backup. Fill the levels, and return the grade.

    The grade is 0 if it is clear, and otherwise the sum of the shortfalls, each as a share of its
    barrier's size. The rollout stops once that is below `floor`. It goes on past its horizon for as
    long as a barrier falls fast enough to run out.
    """
    draws, actions, address, barriers, gains, horizons, _ = tables
    inputs, values, outputs, clipped, features, levels = work
    _, _, _, _, _, noise, _ = draws
    law, longest, turn, grade = gains[backup], OVERTIME * len(noise), 0, 0.0
    begin(state, code, inputs)
    levels[:] = np.inf
    for step in range(longest):
        if step > 0:
            steer(actions, law, inputs, outputs)
        advance(draws, turn, inputs, clipped, features)
        call(address[0], inputs, 0, values, 0, DRAWS)
        turn, falling = turn + 1 if turn + 1 < len(noise) else 0, False
        for j in range(len(values)):
            first, total, squares = values[j, 0], 0.0, 0.0
            for lane in range(values.shape[1]):
                total += values[j, lane] - first
                squares += (values[j, lane] - first) ** 2
            mean = first + total / DRAWS
            spread = np.sqrt(max(squares / DRAWS - (total / DRAWS) ** 2, 0.0))
            if not abs(mean) + spread < -HOPELESS:  # undefined, or run away
                mean, spread = HOPELESS, 0.0
            clearance = mean - max(SPREADS * spread, barriers[STANDOFF, j])
            levels[CLEARANCE, j] = min(levels[CLEARANCE, j], clearance)
            levels[MARGIN, j] = min(levels[MARGIN, j], mean - spread)
            grade += min(clearance / barriers[SIZE, j], 0.0)
            falling |= (levels[LATEST, j] - first) * longest > max(clearance, barriers[STANDOFF, j])
            levels[LATEST, j] = first
        if grade < floor or (step + 1 >= horizons[backup] and not falling):
            break
    return grade


@compiled
def survey(tables: Tables, states: Floats, out: Floats) -> None:
    """Fill out (B, T, n) with the least scaled barrier as each backup runs from each state.

    Each state meets one draw. n is a multiple of DRAWS.
    """
    draws, actions, address, barriers, gains, _, _ = tables
    inputs, values, outputs, clipped, features, _ = workspace(tables)
    for backup in range(len(gains)):
        law = gains[backup]
        for first in range(0, len(states), DRAWS):
            for i in range(states.shape[1]):
                for lane in range(DRAWS):
                    inputs[i, lane] = states[first + lane, i]
            for step in range(out.shape[1]):
                steer(actions, law, inputs, outputs)
                advance(draws, step, inputs, clipped, features)
                call(address[0], inputs, 0, values, 0, DRAWS)
                for lane in range(DRAWS):
                    least = np.inf
                    for j in range(len(values)):
                        value = values[j, lane] / barriers[SIZE, j]
                        least = min(least, value if value > HOPELESS else HOPELESS)
                    out[backup, step, first + lane] = least
