"""Run an experiment by its name."""

from collections.abc import Callable
from itertools import product
from typing import Literal

import numpy as np

from kernelrl.checks import as_count
from kernelrl.errors import InputError, suggestion
from kernelrl.reproduce.catalogue import EXPERIMENTS, Size
from kernelrl.reproduce.experiment import Outcome, Point
from kernelrl.reproduce.helicopter import HELICOPTER
from kernelrl.reproduce.hiv import HIV
from kernelrl.reproduce.mountain_car import MOUNTAIN_CAR
from kernelrl.reproduce.pendulum import PENDULUM
from kernelrl.reproduce.poles import ONE_POLE, THREE_POLES, TWO_POLES
from kernelrl.reproduce.puddle import PUDDLE_WORLD
from kernelrl.reproduce.results import Reproduction

__all__ = ["PROCEDURES", "run"]

#: How each of the catalogue's experiments is run.
PROCEDURES = {
    "puddle-world": PUDDLE_WORLD,
    "one-pole": ONE_POLE,
    "two-poles": TWO_POLES,
    "three-poles": THREE_POLES,
    "hiv": HIV,
    "helicopter": HELICOPTER,
    "mountain-car": MOUNTAIN_CAR,
    "pendulum": PENDULUM,
}
MIN_SAMPLES = 100
MAX_GROWTH = 2  # times an experiment's full size


def run(
    name: str,
    *,
    samples: int | None = None,
    runs: int | None = None,
    full: bool = False,
    only: Literal["paper", "defaults"] | None = None,
    seed: int = 0,
    progress: Callable[[float], None] | None = None,
) -> Reproduction:
    """Run a paper's protocol with its algorithm, and then with our defaults.

    Args:
        name: a key of `EXPERIMENTS`.
        samples, runs: in place of the experiment's default size, or with `full` of the paper's.
        only: run just the paper's algorithm or just our defaults.
        seed: a run's result depends on this and on its own number, not on `runs` or `only`.
        progress: is given the fraction done.
    """
    if name not in EXPERIMENTS:
        raise InputError(
            f"There is no experiment {name!r}.{suggestion(str(name), EXPERIMENTS)} The experiments "
            f"are {', '.join(EXPERIMENTS)}."
        )
    entry, experiment, seed = EXPERIMENTS[name], PROCEDURES[name], as_count(seed, "seed", 0)
    parts = {"paper": experiment.paper, "defaults": experiment.defaults}
    if only not in (None, *parts):
        raise InputError(f"only must be 'paper' or 'defaults', not {only!r}.")
    usual = entry.full if full else entry.default
    size = Size(
        as_count(usual.samples if samples is None else samples, "samples", MIN_SAMPLES),
        as_count(usual.runs if runs is None else runs, "runs"),
    )
    if size.samples > (most := MAX_GROWTH * entry.full.samples):
        raise InputError(
            f"{name} takes at most {most:,} samples, not {size.samples:,}. For more, call the "
            "learners yourself, and score them with krl.envs.score."
        )
    seeds = np.random.SeedSequence(seed).generate_state(size.runs).tolist()
    jobs = list(product([parts[only]] if only else parts.values(), seeds))
    readings: list[Outcome | Point] = []
    for done, (part, own_seed) in enumerate(jobs, 1):
        readings += part(size.samples, own_seed)
        if progress:
            progress(done / len(jobs))
    return Reproduction.of(name, experiment, size, seed, readings)
