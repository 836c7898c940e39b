"""What an experiment is, what it reports from one run, and the steps that several share."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from kernelrl.api.fit import fit
from kernelrl.api.train import train
from kernelrl.envs.protocols import PROTOCOLS, as_task, score
from kernelrl.reproduce.sampling import random_steps

__all__ = [
    "SECONDS",
    "Curve",
    "Experiment",
    "Outcome",
    "Point",
    "Readings",
    "fitted",
    "outcome",
    "timed",
    "trained",
]

T = TypeVar("T")

SECONDS = "CPU seconds"


class Outcome(NamedTuple):
    """A method's score in one run, and further figures by column name."""

    method: str
    score: float
    details: Mapping[str, float]


class Curve(NamedTuple):
    """A plot of `measure` against `axis`, with a line for each method."""

    title: str
    axis: str
    measure: str


class Point(NamedTuple):
    """One run's value on a method's line."""

    curve: Curve
    method: str
    x: float
    value: float


Readings = Iterator[Outcome | Point]
#: Makes one run from a number of samples and a seed.
Part = Callable[[int, int], Iterable[Outcome | Point]]


@dataclass(frozen=True, kw_only=True)
class Experiment:
    """A protocol. With one seed, `paper` and `defaults` see the same batch of samples.

    Attributes:
        task: the environment's id, which gives the measure.
        published: the paper's scores by method, which may name methods that are not run here.
        notes: where the set-up differs from the paper's.
    """

    task: str
    paper: Part
    defaults: Part
    published: Mapping[str, float] = field(default_factory=dict)
    notes: tuple[str, ...] = ()

    @property
    def measure(self) -> str:
        return PROTOCOLS[self.task].measure


def timed(work: Callable[..., T], *arguments: Any, **options: Any) -> tuple[T, float]:
    """Return a call's result, and the processor time of all its threads."""
    start = time.process_time()
    return work(*arguments, **options), time.process_time() - start


def outcome(method: str, policy: Any, task: str, seed: int, seconds: float | None) -> Outcome:
    """Run the task's test. Its noise comes from another seed than the samples'."""
    result = score(policy, task, seed=seed + 1)
    details = {}
    if result.measure == "success":
        fell = as_task(task)[0].fallen(result.ends).mean()
        details = {"steps balanced": result.steps.mean(), "a pole fell": fell}
    return Outcome(method, result.mean, details | ({} if seconds is None else {SECONDS: seconds}))


def fitted(task: str, samples: int, seed: int) -> Readings:
    """Score `fit` on the random steps that the paper's algorithm gets."""
    data = random_steps(task, samples, seed)
    policy, seconds = timed(fit, data, PROTOCOLS[task].discount, seed)
    yield outcome("krl.fit", policy, task, seed, seconds)


def trained(task: str, samples: int, seed: int) -> Readings:
    """Score `train` with as many steps as the paper's algorithm takes."""
    policy, seconds = timed(train, task, samples, PROTOCOLS[task].discount, seed)
    yield outcome("krl.train", policy, task, seed, seconds)
