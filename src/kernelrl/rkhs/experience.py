"""Samples of a system under a fixed policy, in the form that each operator needs."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.errors import InputError
from kernelrl.models.symbolic.plant import Plant
from kernelrl.models.symbolic.system import System

__all__ = ["Feedback", "Steps", "advance", "as_rates", "as_steps", "entrances", "trajectories"]

#: Maps states (n, d) to controls (n, m).
Feedback = Callable[[Floats], Floats]

_GOAL_ANCHORS = 10  # for each dimension of the goal's boundary
_BISECTIONS = 30


@dataclass(frozen=True)
class Steps:
    """Transitions over one interval, with their discounted costs and, on trajectories, labels."""

    states: Floats
    costs: Floats
    next_states: Floats
    episodes: Array | None = None


def advance(
    plant: Plant, policy: Feedback, states: Floats, holds: int, rng: np.random.Generator | None
) -> Steps:
    """Follow the policy for `holds` sample times, choosing a control at the start of each."""
    system, ends, costs = plant.system, states, np.zeros(len(states))
    for hold in range(holds):
        ends, paid, _ = plant(ends, policy(ends), rng)
        if not np.isfinite(ends).all():
            raise InputError("The system diverges within one interval; shorten the interval.")
        costs += math.exp(-system.discount_rate * system.sample_time * hold) * paid
    return Steps(states, costs, system.wrap(ends))


def trajectories(
    plant: Plant, policy: Feedback, starts: Floats, holds: int, count: int, rng: np.random.Generator
) -> Steps:
    """Return up to `count` steps from each start, one trajectory after another.

    A trajectory ends early at the goal, or where it leaves the ranges of the states.
    """
    system, states, labels = plant.system, starts, np.arange(len(starts))
    parts: list[tuple[Array, ...]] = []
    while len(states) and len(parts) < count:
        step = advance(plant, policy, states, holds, rng)
        parts.append((states, step.costs, step.next_states, labels))
        inside = ((system.low <= step.next_states) & (step.next_states <= system.high)).all(axis=1)
        going = inside & ~system.at_goal(step.next_states)
        states, labels = step.next_states[going], labels[going]
    columns = [np.concatenate(column) for column in zip(*parts, strict=True)]
    order = np.argsort(columns[-1], kind="stable")
    return Steps(*(column[order] for column in columns))


def as_steps(system: System, steps: Steps, correlated: bool) -> dict[str, Any]:
    """Return the arguments of a discrete-time estimator's `fit`."""
    return {
        "states": steps.states,
        "costs": steps.costs,
        "next_states": steps.next_states,
        "terminated": system.at_goal(steps.next_states),
        "episodes": steps.episodes if correlated else None,
    }


def as_rates(system: System, policy: Feedback, states: Floats, goals: Floats) -> dict[str, Any]:
    """Return the arguments of a continuous-time estimator's `fit`. `goals` lie in the goal."""
    controls = policy(states)
    anchors = entrances(system, policy, states, goals)
    return {
        "states": states,
        "costs": system.cost(states, controls),
        "drift": system.rates(states, controls),
        "covariance": system.covariance(states) if system.noisy else None,
        "anchors": (anchors, np.zeros(len(anchors))),
    }


def entrances(system: System, policy: Feedback, states: Floats, goals: Floats) -> Floats:
    """Return points on the goal's boundary where the value falls to zero.

    Elsewhere on the boundary the flow leads away from the goal, and the value jumps.
    """
    if len(goals) == 0:
        return goals
    most = max(2, _GOAL_ANCHORS * (states.shape[1] - 1))
    inside = goals[: 4 * most]
    gaps = system.difference(states[None], inside[:, None])
    nearest = np.linalg.norm(gaps / system.span, axis=2).argmin(axis=1)
    outside = inside + gaps[np.arange(len(inside)), nearest]
    for _ in range(_BISECTIONS):
        middle = (inside + outside) / 2
        reached = system.at_goal(system.wrap(middle))[:, None]
        inside, outside = np.where(reached, middle, inside), np.where(reached, outside, middle)
    inside = system.wrap(inside)
    if not system.noisy:
        ahead = inside + 1e-2 * system.sample_time * system.rates(inside, policy(inside))
        inside = inside[system.at_goal(system.wrap(ahead))]
    return inside[:most]
