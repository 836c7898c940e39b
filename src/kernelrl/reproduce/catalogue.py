"""The experiments' names and sizes, which can be listed without importing any learner."""

from typing import NamedTuple

__all__ = ["EXPERIMENTS", "Entry", "Size"]


class Size(NamedTuple):
    """The samples of one run, and the number of runs."""

    samples: int
    runs: int


class Entry(NamedTuple):
    """An experiment's title, the size that is run unless another is asked for, and the paper's."""

    title: str
    default: Size
    full: Size


EXPERIMENTS = {
    "puddle-world": Entry("Puddle world", Size(8000, 5), Size(8000, 50)),
    "one-pole": Entry("One pole", Size(50_000, 5), Size(50_000, 50)),
    "two-poles": Entry("Two poles", Size(1_000_000, 3), Size(1_000_000, 50)),
    "three-poles": Entry("Three poles", Size(100_000, 3), Size(10_000_000, 50)),
    "hiv": Entry("HIV treatment", Size(60_000, 3), Size(60_000, 50)),
    "helicopter": Entry("Helicopter hovering", Size(50_000, 3), Size(10_000_000, 50)),
    "mountain-car": Entry("Mountain car in continuous time", Size(2000, 5), Size(2000, 50)),
    "pendulum": Entry("Pendulum in continuous time", Size(1000, 5), Size(1000, 50)),
}
