"""Helicopter hovering: iKBSF on-line, with 256 actions."""

from functools import partial

import numpy as np

from kernelrl.kernels import Exponential
from kernelrl.reproduce.experiment import Curve, Experiment, Point, Readings, outcome, trained
from kernelrl.reproduce.sampling import Sampler, shares
from kernelrl.smoothing.kbsf import KBSF

__all__ = ["HELICOPTER"]

_TASK = "kernelrl/Helicopter-v0"
_COUNT, _NEIGHBORS = 500, (4, 4)
_POINTS, _STEPS_PER_UPDATE, _LAST_EPSILON = 8, 25_000, 0.03

_LEARNING = Curve("iKBSF as it learns", "samples", "steps aloft")


def _paper(samples: int, seed: int) -> Readings:
    """The first round is random and places the representatives. Then ε falls geometrically."""
    sampler = Sampler.sized_for(_TASK, samples, seed)
    model = KBSF(_COUNT, Exponential(1.0), neighbors=_NEIGHBORS, tol=1e-4, seed=seed)
    stride = max(1, samples // (_POINTS * _STEPS_PER_UPDATE))
    sizes = shares(samples, _POINTS * stride)
    rounds = sampler.teach(model, sizes, np.geomspace(1.0, _LAST_EPSILON, len(sizes)))
    for number, (taken, seconds) in enumerate(rounds, 1):
        if number % stride == 0:
            result = outcome("iKBSF", model.policy_, _TASK, seed, seconds)
            yield Point(_LEARNING, "iKBSF", taken, result.score)
    yield result


HELICOPTER = Experiment(
    task=_TASK,
    paper=_paper,
    defaults=partial(trained, _TASK),
    published={"iKBSF": 98, "SARSA": 43},
    notes=(
        "The paper counts 100,000 episodes, for which our full size of 10,000,000 steps stands.",
        "The representatives, the widths and the exploration are ours. The score is that of the "
        "last greedy policy, which can stay aloft for at most 6,000 steps.",
    ),
)
