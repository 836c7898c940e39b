"""Puddle world: KBSF against KBRL as the representatives grow, and iKBSF against batch."""

from functools import partial
from itertools import accumulate, product

import numpy as np

from kernelrl.envs.protocols import score
from kernelrl.kernels import Exponential
from kernelrl.reproduce.experiment import (
    Curve,
    Experiment,
    Point,
    Readings,
    fitted,
    outcome,
    timed,
)
from kernelrl.reproduce.sampling import random_steps, shares
from kernelrl.smoothing.kbrl import KBRL
from kernelrl.smoothing.kbsf import KBSF

__all__ = ["PUDDLE_WORLD"]

_TASK = "kernelrl/PuddleWorld-v0"
_KERNEL = Exponential(0.01)
_COUNTS, _PUBLISHED_COUNT = (10, 30, 50, 100, 150), 100
_GRID = np.array(list(product(np.linspace(0.05, 0.95, 10), repeat=2)))
_CHUNKS = 8

_GROWING = Curve("KBSF against KBRL", "representatives", "discounted return")
_STREAMING = Curve("iKBSF against batch", "samples", "discounted return")


def _paper(samples: int, seed: int) -> Readings:
    yield from _against_kbrl(samples, seed)
    yield from _against_batch(samples, seed)


def _against_kbrl(samples: int, seed: int) -> Readings:
    data = random_steps(_TASK, samples, seed)
    model, seconds = timed(KBRL(_KERNEL, tol=1e-4).fit, data)
    exact = outcome("KBRL", model.policy_, _TASK, seed, seconds)
    for count in _COUNTS:
        full, seconds = timed(KBSF(count, _KERNEL, act="samples", seed=seed).fit, data)
        result = outcome("KBSF", full.policy_, _TASK, seed, seconds)
        if count == _PUBLISHED_COUNT:
            yield result
        small = KBSF(full.representatives_, _KERNEL).fit(data)
        yield Point(_GROWING, "KBSF", count, result.score)
        yield Point(_GROWING, "KBSF, samples dropped", count, _return(small, seed))
        yield Point(_GROWING, "KBRL", count, exact.score)
    yield exact


def _against_batch(samples: int, seed: int) -> Readings:
    """iKBSF forgets each chunk, while batch KBSF starts afresh from all the samples so far."""
    data, stream = random_steps(_TASK, samples, seed), KBSF(_GRID, _KERNEL)
    sizes = shares(samples, _CHUNKS)
    for size, end in zip(sizes, accumulate(sizes), strict=True):
        stream.partial_fit(data[end - size : end])
        batch = KBSF(_GRID, _KERNEL).fit(data[:end])
        yield Point(_STREAMING, "iKBSF", end, _return(stream, seed))
        yield Point(_STREAMING, "batch KBSF", end, _return(batch, seed))


def _return(model: KBSF, seed: int) -> float:
    return score(model.policy_, _TASK, seed=seed + 1).mean


PUDDLE_WORLD = Experiment(
    task=_TASK,
    paper=_paper,
    defaults=partial(fitted, _TASK),
    published={"KBSF": 2.98, "KBRL": 3.01},
    notes=(
        "The training starts and the widths are ours, so compare KBSF with KBRL, not with the "
        "published level.",
        "KBSF acts through the samples, as KBRL does. Where they are dropped, as in iKBSF against "
        "batch, it acts from its representatives alone.",
    ),
)
