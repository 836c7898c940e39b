"""One and two poles by KBSF from random steps, and three poles on-line by iKBSF."""

import math
from functools import cache, partial
from typing import Any

import numpy as np

from kernelrl.envs.lqr import tuned_lqr
from kernelrl.envs.protocols import as_task, score
from kernelrl.kernels import Exponential
from kernelrl.reproduce.experiment import (
    Curve,
    Experiment,
    Outcome,
    Point,
    Readings,
    fitted,
    outcome,
    timed,
    trained,
)
from kernelrl.reproduce.sampling import Sampler, random_steps, shares
from kernelrl.smoothing.kbsf import KBSF

__all__ = ["ONE_POLE", "THREE_POLES", "TWO_POLES"]

_ONE, _TWO, _THREE = (f"kernelrl/{name}-v0" for name in ("OnePole", "TwoPoles", "ThreePoles"))

# The paper does not give its scaling of the states. One pole's widths are about a tenth of their
# limits. Two poles' come from a search on other seeds, and the third pole's lie between those.
_WIDTHS = {
    _ONE: np.array([0.24, 0.24, 0.063, 0.26]),
    _TWO: np.array([0.39, 0.27, 0.085, 0.074, 0.024, 0.34]),
    _THREE: np.array([0.39, 0.27, 0.085, 0.074, 0.024, 0.34, 0.06, 0.12]),
}
_END_WIDTHS = {_ONE: 0.1, _TWO: 1.0}  # kbar's, in units of k's

_ROUNDS, _EPSILON, _NEIGHBORS = 10, 0.3, (50, 10)
_FIRST_COUNT, _LAST_COUNT = 1000, 4350
_FAR = -math.log(0.01)  # in widths, where kbar falls to 0.01

_GROWING = Curve("KBSF as the representatives grow", "representatives", "steps balanced")
_LEARNING = Curve("iKBSF as it learns", "samples", "steps balanced")

_GRID_NOTE = (
    "The training starts, the forces and the widths are ours. Not every test start can be saved, "
    "so read success beside the sign of LQR, which knows the model and is tuned on the test."
)
_WIDTH_NOTE = (
    "The row of width 1 has the paper's width on standardised states, and acts through the "
    "samples. Cells are the centres of an even division of the paper's box."
)


def _batch(task: str, counts: tuple[int, ...], samples: int, seed: int) -> Readings:
    """The last of `counts` is the published number of representatives."""
    data, widths = random_steps(task, samples, seed), _WIDTHS[task]
    kernels = Exponential(widths), Exponential(_END_WIDTHS[task] * widths)
    for count in counts:
        model, seconds = timed(KBSF(count, *kernels, tol=1e-6, seed=seed).fit, data)
        result = outcome("KBSF", model.policy_, task, seed, seconds)
        yield Point(_GROWING, "KBSF", count, result.details["steps balanced"])
    yield _with_cells(result, model.policy_, task)
    plain = KBSF(counts[-1], Exponential(data.states.std(axis=0)), act="samples", seed=seed)
    _, seconds = timed(plain.fit, data)
    result = outcome("KBSF, width 1", plain.policy_, task, seed, seconds)
    yield _with_cells(result, plain.policy_, task)
    yield _yardstick(task)


def _with_cells(result: Outcome, policy: Any, task: str) -> Outcome:
    """Add the success from the centres of a grid of cells, as many as the test has starts."""
    env, protocol = as_task(task)
    starts = protocol.starts(env, np.random.default_rng(0))
    values = len(np.unique(starts[:, 0]))
    success = score(policy, task, starts=starts * (values - 1) / values).mean
    return result._replace(details={**result.details, "success from cells": success})


def _online(samples: int, seed: int) -> Readings:
    """The first round is random, and the later ones are ε-greedy."""
    sampler, widths = Sampler.sized_for(_THREE, samples, seed), _WIDTHS[_THREE]
    model = KBSF(
        _FIRST_COUNT,
        Exponential(10 * widths),
        Exponential(2 * widths),
        neighbors=_NEIGHBORS,
        grow=_FAR,
        max_representatives=_LAST_COUNT,
        tol=1e-6,
        seed=seed,
    )
    for taken, seconds in sampler.teach(model, shares(samples, _ROUNDS), [_EPSILON] * _ROUNDS):
        result = outcome("iKBSF", model.policy_, _THREE, seed, seconds)
        yield Point(_LEARNING, "iKBSF", taken, result.details["steps balanced"])
    count = len(model.representatives_)
    yield result._replace(details={**result.details, "representatives": count})
    yield _yardstick(_THREE)


@cache
def _yardstick(task: str) -> Outcome:
    policy = tuned_lqr(task)
    return _with_cells(outcome("sign of LQR", policy, task, 0, None), policy, task)


ONE_POLE = Experiment(
    task=_ONE,
    paper=partial(_batch, _ONE, (10, 30, 50, 70)),
    defaults=partial(fitted, _ONE),
    published={"KBSF": 0.95, "LSPI": 0.60},
    notes=(
        "KBSF holds the pole up, but lets the cart drift off the track. Random steps almost never "
        "reach the track's ends.",
        _GRID_NOTE,
        _WIDTH_NOTE,
    ),
)

TWO_POLES = Experiment(
    task=_TWO,
    paper=partial(_batch, _TWO, (20, 50, 100, 200)),
    defaults=partial(fitted, _TWO),
    published={"KBSF": 0.86, "LSPI": 0.15},
    notes=(
        "No widths that we tried bring KBSF near the published success.",
        _GRID_NOTE,
        "The test starts are the corners of the paper's box. Linearised, no controller saves more "
        "than 62.5% of them.",
        _WIDTH_NOTE,
    ),
)

THREE_POLES = Experiment(
    task=_THREE,
    paper=_online,
    defaults=partial(trained, _THREE),
    published={"iKBSF": 0.82, "fitted Q iteration": 0.65},
    notes=(
        "The published figures are for another task and cannot be compared: the paper's third "
        "pole is a copy of the first, and ours has another length.",
        _GRID_NOTE,
    ),
)
