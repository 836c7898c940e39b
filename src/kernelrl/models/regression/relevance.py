"""Drop the directions of the state that are pure noise.

A metric can shrink such a direction, but it would still blur the model and the policy. The
suspects are the directions with no linear effect on the next state. They go only if leaving them
out makes no prediction worse, so a random input that matters, such as a price, stays.
"""

from dataclasses import replace

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.data.transitions import Transitions
from kernelrl.models.regression.expansion import Expansion, products
from kernelrl.models.regression.ridge import Regression
from kernelrl.models.regression.samples import Whitening, at_most

__all__ = ["held_out_errors", "standardised", "without_noise"]

_MOST_SAMPLES, _SAMPLES_PER_DIMENSION = 4000, 40
_CENTRES = 96
_TOLERATED = 1.05  # the factor by which a squared error may grow


def without_noise(whitening: Whitening, data: Transitions, rng: np.random.Generator) -> Whitening:
    """Return the whitening, narrowed to the directions that matter."""
    d, ended = len(whitening.inverse), data.terminated
    going = at_most(10 * _MOST_SAMPLES, np.flatnonzero(~ended), rng)
    if len(going) < _SAMPLES_PER_DIMENSION * d or data.forbid or len(whitening.switches):
        return whitening
    samples = whitening.samples(data[going])
    regressors = np.column_stack([samples.inputs, np.ones(len(going))])
    effects = np.linalg.lstsq(regressors, samples.points + samples.increments, rcond=1e-6)[0][:d]
    directions, strengths, _ = np.linalg.svd(effects)
    kept = directions[:, strengths > 3 * (d / len(going)) ** 0.5]
    if kept.shape[1] in (0, d):
        return whitening
    terminations = at_most(_MOST_SAMPLES // 4, np.flatnonzero(ended), rng)
    samples = whitening.samples(data[np.union1d(at_most(_MOST_SAMPLES, going, rng), terminations)])
    increments = samples.increments @ kept * ~samples.terminated[:, None]
    outcomes = standardised(
        np.column_stack([increments, samples.rewards, samples.terminated]), 1e-6
    )
    narrow = np.hstack([samples.points @ kept, samples.actions])
    with_all = held_out_errors(samples.inputs, outcomes, d, rng)
    if (held_out_errors(narrow, outcomes, kept.shape[1], rng) > _TOLERATED * with_all + 1e-4).any():
        return whitening
    switches = np.zeros((0, 2, kept.shape[1] + 1), np.float32)
    projection = whitening.projection.then(kept)
    return replace(
        whitening, projection=projection, inverse=kept.T @ whitening.inverse, switches=switches
    )


def held_out_errors(
    inputs: Array, outcomes: Floats, d: int, rng: np.random.Generator, present: int | None = None
) -> Floats:
    """Return the squared errors of a small fit to standardised outcomes.

    The first d inputs are the state, and those after the first `present` enter only linearly.
    """
    metric = np.eye(inputs.shape[1], present)
    pairs = products(d, metric.shape[1])
    basis = Expansion.over(inputs, metric, _CENTRES, rng, overlap=1.6, pairs=pairs)
    return Regression(basis, inputs, outcomes).ridge().errors


def standardised(values: Array, least: float = 1e-30) -> Floats:
    """Return columns with mean 0 and, unless their spread is near `least`, variance 1."""
    return (values - values.mean(axis=0)) / (values.std(axis=0) + least)
