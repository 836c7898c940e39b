"""Step 32 draws of the dynamics side by side. This loop is also translated to C.

With z the state and the action, scaled so that the data span [-1, 1], a draw is

    x' = x + W φ(z) + σ(z) ε.

The features φ are, in order: 1; z; products of pairs; rational quadratic kernels; and e (1 + e),
where e is the distance of z beyond the data's box. Products and kernels see z clipped to `REACH`,
and the last factor e to `FAR`, so that far away a draw is linear. Draw 0 is the posterior mean
without noise. All draws take σ and e from it.
"""

from typing import NamedTuple

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.compute.jit import vectorised

__all__ = ["DRAWS", "FAR", "REACH", "Draws", "advance"]

DRAWS = 32
REACH, FAR = 1.5, 10.0


class Draws(NamedTuple):
    """Draws of a model with d states, D inputs and F features.

    Attributes:
        scaling: (4, D) the middle of the data, 1 / their half range, 1 / the kernels' width, and
            an angle's period or 0.
        pairs: (P, 2) the inputs in each product.
        centres: (M, D) of the kernels, in units of their width.
        weights: (d, F, DRAWS).
        log_noise: (d, F + 2) the weights of log σ, and then its least and greatest value.
        noise: (T, d, DRAWS) ε for each step of a rollout.
    """

    scaling: Floats
    pairs: Array
    centres: Floats
    weights: Floats
    log_noise: Floats
    noise: Floats


@vectorised
def advance(draws: Draws, step: int, inputs: Floats, clipped: Floats, features: Floats) -> None:
    """Move the states in the first rows of inputs (D, DRAWS). The last two arguments are work."""
    scaling, pairs, centres, weights, log_noise, noise = draws
    size, lanes = inputs.shape
    beyond, distance = len(features) - 1, 0.0
    for i in range(size):
        middle, scale = scaling[0, i], scaling[1, i]
        for lane in range(lanes):
            z = (inputs[i, lane] - middle) * scale
            features[1 + i, lane] = z
            clipped[i, lane] = min(max(z, -REACH), REACH)
        distance += max(abs(features[1 + i, 0]) - 1.0, 0.0)
    for lane in range(lanes):
        features[0, lane], features[beyond, lane] = 1.0, distance * (1.0 + min(distance, FAR))
    for p in range(len(pairs)):
        first, second, f = pairs[p, 0], pairs[p, 1], 1 + size + p
        for lane in range(lanes):
            features[f, lane] = clipped[first, lane] * clipped[second, lane]
    for c in range(len(centres)):
        f = 1 + size + len(pairs) + c
        for lane in range(lanes):
            features[f, lane] = 8.0
        for i in range(size):
            sharpness, centre = scaling[2, i], centres[c, i]
            if sharpness > 0:
                for lane in range(lanes):
                    features[f, lane] += (clipped[i, lane] * sharpness - centre) ** 2
        for lane in range(lanes):
            features[f, lane] = (8.0 / features[f, lane]) ** 4
    for i in range(len(weights)):
        level = 0.0
        for f in range(beyond + 1):
            level += log_noise[i, f] * features[f, 0]
            for lane in range(lanes):
                inputs[i, lane] += weights[i, f, lane] * features[f, lane]
        spread = np.exp(min(max(level, log_noise[i, beyond + 1]), log_noise[i, beyond + 2]))
        for lane in range(lanes):
            inputs[i, lane] += spread * noise[step, i, lane]
        if scaling[3, i] > 0:  # All draws turn over together, so that their spread keeps its sense.
            turns = np.floor((inputs[i, 0] - scaling[0, i]) / scaling[3, i] + 0.5)
            for lane in range(lanes):
                inputs[i, lane] -= turns * scaling[3, i]
