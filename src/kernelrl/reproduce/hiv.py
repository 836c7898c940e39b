"""HIV treatment: sparse KBSF on a growing batch, alone and as a vote."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from kernelrl.agents.policy import Policy
from kernelrl.checks import Array, Floats
from kernelrl.data.transitions import Transitions
from kernelrl.envs.protocols import PROTOCOLS
from kernelrl.kernels import Exponential
from kernelrl.reproduce.experiment import (
    Curve,
    Experiment,
    Point,
    Readings,
    outcome,
    timed,
    trained,
)
from kernelrl.reproduce.sampling import Sampler, shares
from kernelrl.smoothing.kbsf import KBSF

__all__ = ["HIV", "vote"]

_TASK = "kernelrl/HIV-v0"
_ROUNDS, _EPISODE, _EPSILON = 10, 200, 0.15
_SAMPLES_PER_REPRESENTATIVE = 6
_VOTERS = 30
_VOTE = f"KBSF, a vote of {_VOTERS}"

_LEARNING = Curve("KBSF as it learns", "samples", "discounted return")


def _paper(samples: int, seed: int) -> Readings:
    """Each round treats more patients, at first at random, and then fits all samples afresh."""
    sampler = Sampler(_TASK, max(1, samples // (_ROUNDS * _EPISODE)), seed)
    parts, policy, spent = [], None, 0.0
    for size in shares(samples, _ROUNDS):
        part, acting = timed(sampler.take, size, policy, _EPSILON)
        parts.append(part)
        data = Transitions.concatenate(parts)
        policy, fitting = timed(_policy, data, seed)
        spent += acting + fitting
        result = outcome("KBSF", policy, _TASK, seed, spent)
        yield Point(_LEARNING, "KBSF", len(data), result.score)
    yield result
    voters, fitting = timed(lambda: [_policy(data, seed + i) for i in range(_VOTERS)])
    yield outcome(_VOTE, partial(vote, voters), _TASK, seed, spent + fitting)


def _policy(data: Transitions, seed: int) -> Policy:
    model = KBSF(
        max(1, len(data) // _SAMPLES_PER_REPRESENTATIVE),
        Exponential(1.0),
        discount=PROTOCOLS[_TASK].discount,
        neighbors=(2, 3),
        placement="random",
        tol=1e-5,
        seed=seed,
    )
    return model.fit(data).policy_


def vote(policies: Sequence[Callable[[Floats], Array]], states: Floats) -> Array:
    """Return the action index that most policies choose in each state, or the least of a tie."""
    ballots = np.column_stack([policy(states) for policy in policies])
    return np.array([np.bincount(row).argmax() for row in ballots])


HIV = Experiment(
    task=_TASK,
    paper=_paper,
    defaults=partial(trained, _TASK),
    published={"KBSF": 4.5e8, _VOTE: 8.6e8, "fitted Q iteration": 6.8e8},
    notes=(
        "The rounds, the exploration and the kernel's settings are ours. The voters differ in "
        "their representatives, and share the samples that the single learner gathered.",
    ),
)
