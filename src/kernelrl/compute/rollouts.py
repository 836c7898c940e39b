"""Run a policy on a learnt model, for 64 trajectories at a time.

Termination is not sampled: each trajectory carries a weight, the discount so far times the chance
that it is still running. That takes much of the noise out of the returns.
"""

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from kernelrl.checks import Array
from kernelrl.compute.expansions import (
    ONE,
    ZERO,
    ExpansionArrays,
    evaluate,
    largest_exponent,
    room,
    row,
    set_row,
    workspace,
)
from kernelrl.compute.jit import compiled, scalar
from kernelrl.compute.simd import LANES32, exp, greater, lesser, load, splat, total, where_below

__all__ = [
    "NEWTON_STEPS",
    "PROBES",
    "REWARD_PROBES",
    "DelayLine",
    "Limits",
    "ModelArrays",
    "Penalties",
    "Taped",
    "Trajectories",
    "advance",
    "lagged",
]

PROBES, REWARD_PROBES = 4, 3
_NEGLIGIBLE = 1e-3  # mean weight
_STEPS_PER_LOOK = 3  # at the distance from the data, which changes slowly
NEWTON_STEPS = 3
_RANGE_WEIGHT = 10.0  # distance for each standard deviation beyond the range of the data


class DelayLine(NamedTuple):
    """The stages' poles, and rows (d + k, 1, d + 1) that read their first values from (state, 1).

    `models.regression.lags` describes it. A model without memory has no poles.
    """

    poles: Array = np.zeros(0, np.float32)
    resting: Array = np.zeros((0, 1, 1), np.float32)


class Limits(NamedTuple):
    """The lowest and the highest that each output of a model may be, in two rows."""

    increments: Array
    states: Array
    reward: Array
    final_reward: Array
    log_spread: Array


class Penalties(NamedTuple):
    """When a trajectory gets lost, and what it earns then.

    Attributes:
        usual_variance, usual_distance: past these, the odds of getting lost rise by their slopes.
        if_lost: the value of being lost.
        usual_reward_spread, markdown_slope: a reward that is less sure is marked down.
    """

    usual_variance: np.float32
    variance_slope: np.float32
    usual_distance: np.float32
    distance_slope: np.float32
    if_lost: np.float32
    usual_reward_spread: np.float32
    markdown_slope: np.float32


class ModelArrays(NamedTuple):
    """A model of d states and k action scores, in single precision.

    Attributes:
        dynamics: maps (state, action, flips, lags) to the increment (d), the logarithm of the
            noise's size, and `PROBES` outputs whose squares sum to the epistemic variance.
        reward_model: maps (state, action, flips, lags, increment) to the reward, and
            `REWARD_PROBES` outputs whose sizes sum to its posterior spread.
        terminations: for each of one or two `kinds`, maps (next state, action) to the log-odds of
            terminating so if not by an earlier kind, and the reward then.
        thresholds: for each kind, rows (c, 1, d + 1) that also read those log-odds from (state, 1).
        extent: Gaussians that cover the (next state, action) of the samples.
        switching: maps (state, action) to the log-odds that each switch is on next.
        noise: (d + 1, many) residuals, each divided by its predicted size, and last logistic noise.
        switches: (s, 2, d + 1) for each on-off column, the row that reads it from (state, 1), and
            the increment that turns it on.
        bounds: (b, 2, d + 1) for each end of a column's range, the row that reads how far inside
            it a state is; then how a wall pushes it back, and 1 if it is no wall.
        surfaces: (s, d + 1, d + 1) quadratic forms in (state, 1) that vanish at all real states.
        fines: maps the next state to `fined` outputs, whose positive parts come off the reward.
    """

    dynamics: ExpansionArrays
    reward_model: ExpansionArrays
    terminations: tuple[ExpansionArrays, ExpansionArrays]
    thresholds: tuple[Array, Array]
    kinds: int
    extent: ExpansionArrays
    switching: ExpansionArrays
    limits: Limits
    noise: Array
    switches: Array
    bounds: Array
    surfaces: Array
    penalties: Penalties
    delay_line: DelayLine
    fines: ExpansionArrays
    fined: int


class Trajectories(NamedTuple):
    """Blocks of 64 trajectories, with one pack for each quantity.

    Attributes:
        earned, weight, lost: the return so far, the weight, and the weight that got lost.
        held, holds: the scores (k) of an action that overrides the actor's, and for how many steps.
        barred: 1 for each forbidden action (k).
        gains: none, or a linear policy (k, d + 1) that is added to the shared actor.
        seeds: blocks with one seed meet the same noise and the same model.
        lags: the stages of the model's delay line.
        nudges: for each of the first steps, what is added to the actor's action (k).
        replayed: for each of the first steps, what is added to the actor's scores (k), and the
            residuals of the increment (d) and the reward, which replace the model's noise.
        tape: for each of the first steps, room for the `Taped` numbers and the reward's inputs.
    """

    states: Array
    earned: Array
    weight: Array
    lost: Array
    held: Array
    holds: Array
    barred: Array
    gains: Array
    seeds: Array
    lags: Array
    nudges: Array
    replayed: Array
    tape: Array


class Taped(IntEnum):
    """The rows of a step's record. The inputs of the reward's model follow them."""

    WEIGHT = 0
    REWARD = 1
    ODDS = 2
    ENDS = 3
    FINAL = 4
    INPUTS = 5


@compiled
def advance(
    start: int,
    stop: int,
    model: ModelArrays,
    member: tuple[int, int],
    actor: ExpansionArrays,
    spans: Array,
    discount: float,
    trajectories: Trajectories,
    steps: tuple[int, int],
) -> None:
    """Take a range of steps in place, in the blocks whose seed is member[0] modulo member[1]."""
    dynamics, reward_model, extent, switching = (
        model.dynamics,
        model.reward_model,
        model.extent,
        model.switching,
    )
    terminations, limits, penalties, delay_line = (
        model.terminations,
        model.limits,
        model.penalties,
        model.delay_line,
    )
    noise, switches = model.noise, model.switches
    d, k = len(noise) - 1, spans[-1, 1]
    first_lag, lag_count = d + k + len(switches), len(delay_line.poles) * (d + k)
    first_increment = first_lag + lag_count
    x, out = workspace(first_increment + d), workspace(d + k + PROBES + 8 + model.fined)
    work = workspace(
        max(
            room(dynamics),
            room(reward_model),
            room(terminations[0]),
            room(terminations[1]),
            room(extent),
            room(switching),
            room(actor),
            room(model.fines),
        )
    )
    for block in range(start, stop):
        seed = trajectories.seeds[block]
        if seed % member[1] != member[0]:
            continue
        state, earned = trajectories.states[block], row(trajectories.earned, block)
        weight, lost = row(trajectories.weight, block), row(trajectories.lost, block)
        distant = splat(ZERO)
        for i in range(d):
            set_row(x, i, row(state, i))
        held, barred = trajectories.held[block], trajectories.barred[block]
        gains, lags = trajectories.gains[block], trajectories.lags[block]
        holds = row(trajectories.holds, block)
        nudges, tape = trajectories.nudges[block], trajectories.tape[block]
        replayed = trajectories.replayed[block]
        for j in range(lag_count):
            first = row(lags, j) if steps[0] else _level(delay_line.resting, j % (d + k), x)
            set_row(x, first_lag + j, first)
        for step in range(steps[0], steps[1]):
            if total(weight) < _NEGLIGIBLE * LANES32:
                break
            evaluate(actor, x, work, out)
            _override(out, held, holds - step, barred, gains, x, d)
            for j in range(k if step < len(nudges) else 0):
                set_row(out, j, lesser(greater(row(out, j), -1.0), 1.0) + row(nudges, step * k + j))
            replays, first_residual = step < len(replayed), step * (k + d + 1) + k
            for j in range(k if replays else 0):
                set_row(out, j, row(out, j) + row(replayed, first_residual - k + j))
            _choose(out, spans, x, d)

            draw = seed + step * 7919
            if len(switches):
                evaluate(switching, x, work, out)
                for s in range(len(switches)):
                    on = where_below(_noise(noise, d, draw + 97 * s), row(out, s), ONE, ZERO)
                    set_row(x, d + k + s, on - _level(switches, s, x))

            evaluate(dynamics, x, work, out)
            spread = _within(row(out, d), limits.log_spread, 0)
            variance = splat(ZERO)
            for j in range(d + 1, d + 1 + PROBES):
                variance += row(out, j) * row(out, j)
            spread = exp(spread)
            for i in range(d):
                set_row(x, first_increment + i, _within(row(out, i), limits.increments, i))
            evaluate(reward_model, x, work, out)
            reward_spread = splat(ZERO)
            for j in range(1, 1 + REWARD_PROBES):
                reward_spread += greater(row(out, j), 0.0 - row(out, j))
            markdown = penalties.markdown_slope * greater(
                reward_spread - penalties.usual_reward_spread, ZERO
            )
            if replays:
                markdown -= row(replayed, first_residual + d)
            reward = _within(row(out, 0) - markdown, limits.reward, 0)
            record = step * tape.shape[1] // LANES32
            for i in range(first_increment + d if step < len(tape) else 0):
                set_row(tape, record + Taped.INPUTS + i, row(x, i))
            for j in range(lag_count - 1, -1, -1):
                newer = row(x, first_lag + j - d - k if j >= d + k else j)
                pole = delay_line.poles[j // (d + k)]
                set_row(x, first_lag + j, lagged(pole, row(x, first_lag + j), newer))
            for i in range(d):
                moved = row(x, i) + row(x, first_increment + i)
                if replays:
                    moved += row(replayed, first_residual + i)
                else:
                    moved += spread * _noise(noise, i, draw)
                set_row(x, i, _within(moved, limits.states, i))
            _settle_switches(switches, x)
            outside = _meet_bounds(model.bounds, x)
            _return_to_surfaces(model.surfaces, x, work)

            if model.fined:
                evaluate(model.fines, x, work, out)
                for j in range(model.fined):
                    reward -= greater(row(out, j), ZERO)
            ends = final = splat(ZERO)
            for kind in range(model.kinds):
                evaluate(terminations[kind], x, work, out)
                chance = (1.0 - ends) * _chance(row(out, 0), model.thresholds[kind], x)
                ends, final = (
                    ends + chance,
                    final + chance * _within(row(out, 1), limits.final_reward, 0),
                )
            if (step - steps[0]) % _STEPS_PER_LOOK == 0:
                distant = 0.0 - largest_exponent(extent, x, work)
            distance = _RANGE_WEIGHT * outside + distant
            odds = _excess(variance, penalties.usual_variance) * penalties.variance_slope
            odds += _excess(distance, penalties.usual_distance) * penalties.distance_slope

            if step < len(tape):
                set_row(tape, record + Taped.WEIGHT, weight)
                set_row(tape, record + Taped.REWARD, reward)
                set_row(tape, record + Taped.ODDS, odds)
                set_row(tape, record + Taped.ENDS, ends)
                set_row(tape, record + Taped.FINAL, final)
            kept = weight / (1.0 + odds)
            lost += weight - kept
            earned += (weight - kept) * penalties.if_lost + kept * ((1.0 - ends) * reward + final)
            weight = kept * (1.0 - ends) * discount
            weight = where_below(weight, 1e-12, ZERO, weight)
        for i in range(d):
            set_row(state, i, row(x, i))
        for j in range(lag_count):
            set_row(lags, j, row(x, first_lag + j))
        set_row(trajectories.earned, block, earned)
        set_row(trajectories.weight, block, weight)
        set_row(trajectories.lost, block, lost)


@scalar
def lagged(pole: Any, stage: Any, newer: Any) -> Any:
    """Return the next value of a delay line's stage, given the stage before it."""
    return newer + (stage - newer) * pole


@scalar
def _excess(pack: Any, usual: np.float32) -> Any:
    return lesser(greater(pack - usual, ZERO), 1e12)


@scalar
def _within(pack: Any, limits: Array, column: int) -> Any:
    return lesser(greater(pack, limits[0, column]), limits[1, column])


@scalar
def _chance(log_odds: Any, thresholds: Array, x: Array) -> Any:
    for c in range(len(thresholds)):
        log_odds = greater(_level(thresholds, c, x), log_odds)
    return 1.0 / (1.0 + exp(0.0 - lesser(greater(log_odds, -30.0), 30.0)))


@scalar
def _override(
    scores: Array, held: Array, holding: Any, barred: Array, gains: Array, x: Array, d: int
) -> None:
    for j in range(len(held) // LANES32):
        score = row(scores, j)
        if len(gains):
            score += row(gains, j * (d + 1) + d)
            for i in range(d):
                score += row(gains, j * (d + 1) + i) * row(x, i)
        score = where_below(ZERO, holding, row(held, j), score)
        set_row(scores, j, score - 1e30 * row(barred, j))


@scalar
def _choose(scores: Array, spans: Array, x: Array, d: int) -> None:
    """Write the actions that the scores pick to x, from row d on."""
    for component in range(len(spans)):
        first, stop, continuous = spans[component, 0], spans[component, 1], spans[component, 2]
        best, free = row(scores, first), splat(ONE)
        for j in range(first + 1, stop):
            best = greater(row(scores, j), best)
        for j in range(first, stop):
            chosen = where_below(row(scores, j), best, ZERO, free)
            set_row(x, d + j, lesser(greater(best, -1.0), 1.0) if continuous else chosen)
            free -= chosen


@scalar
def _noise(noise: Array, i: int, draw: int) -> Any:
    return load(noise, i * noise.shape[1] + draw % (noise.shape[1] - LANES32))


@scalar
def _level(readers: Array, which: int, x: Array) -> Any:
    """Return readers[which, 0] @ (state, 1), for a switch, a bound or a threshold."""
    level = splat(readers[which, 0, -1])
    for i in range(readers.shape[2] - 1):
        level += row(x, i) * readers[which, 0, i]
    return level


@scalar
def _settle_switches(switches: Array, x: Array) -> None:
    d = switches.shape[2] - 1
    for s in range(len(switches)):
        level = _level(switches, s, x)
        change = where_below(0.5, level, ONE, ZERO) - level
        for i in range(d):
            set_row(x, i, row(x, i) + change * switches[s, 1, i])


@scalar
def _meet_bounds(bounds: Array, x: Array) -> Any:
    """Stop at walls, and return how far the state is past the other bounds."""
    d, outside = bounds.shape[2] - 1, splat(ZERO)
    for b in range(len(bounds)):
        excess = greater(0.0 - _level(bounds, b, x), ZERO)
        outside += excess * bounds[b, 1, d]
        for i in range(0 if bounds[b, 1, d] else d):
            set_row(x, i, row(x, i) + excess * bounds[b, 1, i])
    return outside


@scalar
def _return_to_surfaces(surfaces: Array, x: Array, work: Array) -> None:
    """Take damped Newton steps towards g = 0, for each g(x) = (x, 1)' surface (x, 1) in turn."""
    d = surfaces.shape[1] - 1
    for turn in range(NEWTON_STEPS * len(surfaces)):
        s = turn % len(surfaces)
        value, slope = splat(surfaces[s, d, d]), splat(np.float32(1e-6))
        for i in range(d):
            half = splat(surfaces[s, i, d])
            for j in range(d):
                half += row(x, j) * surfaces[s, i, j]
            value += row(x, i) * (half + surfaces[s, i, d])
            slope += half * half
            set_row(work, i, half)
        step = value / (2.0 * slope + 0.5 * greater(value, 0.0 - value))
        for i in range(d):
            set_row(x, i, row(x, i) - step * row(work, i))
