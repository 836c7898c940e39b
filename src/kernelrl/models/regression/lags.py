"""A delay line of earlier states and actions, which makes a model autoregressive (ARX).

With v = (state, action), stage i of the line follows  s_i ← a_i s_i + (1 - a_i) s_{i-1},  where
s_{-1} = v. The first poles a_i are 0, so those stages are exact lags; later ones average over ever
longer times. A few stages thus cover dead time, hidden states, slow loads and sensor noise.
"""

from dataclasses import replace

import numpy as np

from kernelrl.checks import Array
from kernelrl.compute.jit import compiled
from kernelrl.compute.rollouts import DelayLine, lagged
from kernelrl.models.regression.samples import Samples

__all__ = ["DEPTHS", "ages", "with_lags"]

_POLES = np.array([0, 0, 0, 0, 0, 0, 0.3, 0.4, 0.5, 0.6, 0.7, 0.75, 0.8, 0.85, 0.9, 0.95], "f4")
#: The numbers of stages that are worth telling apart.
DEPTHS = 1, 2, 4, 6, 9, 12, len(_POLES)


def ages(samples: Samples) -> Array:
    """Return how many steps lead up to each one without a break."""
    gaps = np.abs(samples.points[1:] - (samples.points + samples.increments)[:-1]).max(axis=1)
    begins = np.append(True, (gaps > 1e-4) | samples.terminated[:-1])
    begins[samples.firsts] = True
    rows = np.arange(len(samples))
    return rows - np.maximum.accumulate(rows * begins)


def with_lags(samples: Samples, depth: int) -> Samples:
    """Return the samples with this many stages.

    Before its first step, a run is taken to have rested in its first state, under the action
    that the log usually takes there.
    """
    if not depth:
        return samples
    affine = np.column_stack([samples.points, np.ones(len(samples))])
    resting = np.linalg.lstsq(affine, samples.inputs, rcond=1e-6)[0]
    lags = np.empty((len(samples), depth, samples.inputs.shape[1]), np.float32)
    _fill(samples.inputs, affine @ resting, ages(samples), _POLES, lags)
    line = DelayLine(_POLES[:depth].copy(), np.ascontiguousarray(resting.T[:, None], np.float32))
    return replace(samples, lags=lags.reshape(len(samples), -1), delay_line=line)


@compiled
def _fill(inputs: Array, resting: Array, ages: Array, poles: Array, lags: Array) -> None:
    for n in range(len(lags)):
        for i in range(lags.shape[1]):
            for j in range(lags.shape[2]):
                if ages[n]:
                    newer = lags[n - 1, i - 1, j] if i else inputs[n - 1, j]
                    lags[n, i, j] = lagged(poles[i], lags[n - 1, i, j], newer)
                else:
                    lags[n, i, j] = resting[n, j]
