"""Place representatives among states, under a kernel's own distance."""

import numpy as np

from kernelrl.checks import Floats
from kernelrl.compute.placement import k_centres, k_means, random_distinct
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
    means, d = k_means(points, count, rng), states.shape[1]
    widths, periods = kernel.scales(d)
    result, angular = means[:, :d] * widths, periods > 0
    turns = np.arctan2(means[:, d:], means[:, :d][:, angular]) / (2 * np.pi)
    result[:, angular] = turns * periods[angular]
    return result
