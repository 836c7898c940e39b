"""Place representatives among states, under a kernel's own distance."""

import numpy as np

from kernelrl.checks import Floats
from kernelrl.compute.placement import k_centres, k_means, random_distinct
from kernelrl.compute.points import from_circles
from kernelrl.errors import InputError
from kernelrl.kernels import Kernel

__all__ = ["choose_representatives"]


def choose_representatives(
    states: Floats, count: int, placement: str, kernel: Kernel, rng: np.random.Generator
) -> Floats:
    """Return `count` different states, or fewer if there are not so many."""
    points = kernel.embed(states)
    if placement == "random":
        return states[random_distinct(points, count, rng)]
    if placement == "k-centres":
        return states[k_centres(points, min(count, len(points)), int(rng.integers(len(points))))]
    if placement != "k-means":
        raise InputError(
            f"placement must be 'k-means', 'k-centres' or 'random', not {placement!r}."
        )
    widths, periods = kernel.scales(states.shape[1])
    return from_circles(k_means(points, count, rng), periods) * np.where(periods > 0, 1.0, widths)
