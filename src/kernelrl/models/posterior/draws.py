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
        surfaces: (S, d + 1, d + 1) quadratic forms in the state's (z, 1) that no step changes, such
            as cos² + sin². The model knows nothing off them, so a draw that left would run wild.
    """

    scaling: Floats
    pairs: Array
    centres: Floats
    weights: Floats
    log_noise: Floats
    noise: Floats
    surfaces: Floats


@vectorised
def advance(draws: Draws, step: int, inputs: Floats, clipped: Floats, features: Floats) -> None:
    """Move the states in the first rows of inputs (D, DRAWS). The last two arguments are work."""
    scaling, pairs, centres, weights, log_noise, noise, surfaces = draws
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
    if len(surfaces):
        _conserve(surfaces, scaling, inputs, clipped, features)
    for i in range(len(weights)):
        if scaling[3, i] > 0:  # All draws turn over together, so that their spread keeps its sense.
            turns = np.floor((inputs[i, 0] - scaling[0, i]) / scaling[3, i] + 0.5)
            for lane in range(lanes):
                inputs[i, lane] -= turns * scaling[3, i]


@vectorised
def _conserve(
    surfaces: Floats, scaling: Floats, inputs: Floats, normals: Floats, features: Floats
) -> None:
    """Take a damped Newton step back to each form's value before the step, at the features' z."""
    d = surfaces.shape[1] - 1
    for s in range(len(surfaces)):
        for lane in range(inputs.shape[1]):
            change, slope = 0.0, 1e-12
            for i in range(d):
                new, old = surfaces[s, i, d], surfaces[s, i, d]
                for j in range(d):
                    new += surfaces[s, i, j] * (inputs[j, lane] - scaling[0, j]) * scaling[1, j]
                    old += surfaces[s, i, j] * features[1 + j, lane]
                moved = (inputs[i, lane] - scaling[0, i]) * scaling[1, i] - features[1 + i, lane]
                change += moved * (new + old)
                normals[i, lane], slope = new, slope + new * new
            step = change / (2.0 * slope + 0.1 * abs(change))
            for i in range(d):
                inputs[i, lane] -= step * normals[i, lane] / scaling[1, i]
