"""Paired selection among policies by real episodes, since a model flatters those made on it.

In each turn, every policy plays from the same seed. A few starts say little of the others, so the
model serves as a control variate. With G a real return from x, and Ĝ the model's for that policy,

    estimate = G + c (E Ĝ - Ĝ(x))

where c falls from 1 to 0 as the model's error on these episodes grows.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.compute.simd import LANES32
from kernelrl.laws.smoother import Smoother
from kernelrl.models.regression.actors import as_actor
from kernelrl.models.regression.ensemble import Rollouts
from kernelrl.solvers.policy_search.planner import Planner

__all__ = ["Play", "Standings", "contest"]

#: Runs a policy from a seed for at most so many steps. Returns each copy's start and return.
Play = Callable[[Smoother, int, int], tuple[Floats, Floats]]

_MARGIN, _HOPELESS = 1.0, 2.5  # standard errors: to replace the first policy, and to drop out
_FIRST_TURNS, _ROLLOUTS = 3, 2 * LANES32
_TOLERATED = 0.15  # an error of the model, in typical rewards a step


class Standings(NamedTuple):
    """The winner's place, and whether each policy fell short of the model's promise."""

    winner: int
    disappointing: Array


def contest(
    policies: Sequence[Smoother], play: Play, length: int, room: Callable[[], int], planner: Planner
) -> Standings:
    """Play turns while `room` has the steps. The first policy wins unless one clearly beats it."""
    starts, returns, left = _turns(policies, play, length, room, planner.ensemble.rng)
    whitening, data = planner.whitening, planner.data
    tolerance, estimates, errors = _TOLERATED * whitening.reward_unit * length, [], []
    for policy, firsts, earned in zip(policies, starts, returns, strict=True):
        usual, expected = _expected(policy, firsts, length, planner)
        errors.append((expected - earned).mean())
        estimates.append(earned + (usual - expected) / (1 + (errors[-1] / tolerance) ** 2))
    leads = _leads(np.array([estimates[i] for i in left]), 0, _MARGIN)
    if len(returns[0]) == 1 and not data.terminated.all():
        # One turn shows no spread. It is that of independent rewards, unless the model did better.
        spread = data.rewards[~data.terminated].std() * length**0.5
        leads[1:] -= np.minimum(spread, np.hypot(errors[0], errors[1:]))
    return Standings(left[int(leads.argmax())], np.array(errors) > tolerance)


def _turns(
    policies: Sequence[Smoother],
    play: Play,
    length: int,
    room: Callable[[], int],
    rng: np.random.Generator,
) -> tuple[list[Floats], list[Floats], list[int]]:
    """Return each policy's starts and returns, and the places of those that did not drop out."""
    played: list[list[tuple[Floats, Floats]]] = [[] for _ in policies]
    left = list(range(len(policies)))
    while True:
        seed, before = int(rng.integers(2**31)), room()
        turn = [play(policies[i], seed, min(length, room())) for i in left]
        if played[0] and not room():  # Its last episodes were cut short.
            break
        for i, result in zip(left, turn, strict=True):
            played[i].append(result)
        if len(played[left[0]]) >= _FIRST_TURNS:
            table = np.array([np.concatenate([earned for _, earned in played[i]]) for i in left])
            hopes = _leads(table, int(table.mean(axis=1).argmax()), -_HOPELESS)
            left = [i for i, hope in zip(left, hopes, strict=True) if hope >= 0]
            if len(left) == 1:
                break
        if room() <= (before - room()) * len(left) / len(turn):
            break
    starts, returns = (
        [np.concatenate([each[j] for each in own]) for own in played] for j in (0, 1)
    )
    return starts, returns, left


def _leads(returns: Floats, reference: int, margin: float) -> Floats:
    """Return each row's mean lead over one of them, less so many standard errors."""
    gaps = returns - returns[reference]
    return gaps.mean(axis=1) - margin * gaps.std(axis=1) / max(gaps.shape[1] - 1, 1) ** 0.5


def _expected(
    policy: Smoother, starts: Floats, length: int, planner: Planner
) -> tuple[float, Floats]:
    """Return the model's mean return over the episodes' starts, and from each of these."""
    ensemble, whitening = planner.ensemble.undiscounted(), planner.whitening
    usual, repeats = ensemble.trials[:LANES32], 1 + _ROLLOUTS // len(starts)
    points = np.vstack([usual, np.tile(whitening.projection(starts), (repeats, 1))])
    earned = Rollouts(ensemble, points, seed=0).run(as_actor(policy, whitening), length).earned[0]
    returns = earned.astype(float) * whitening.reward_unit + length * whitening.reward_offset
    return returns[:LANES32].mean(), returns[LANES32:].reshape(repeats, -1).mean(axis=0)
