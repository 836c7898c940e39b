"""Learnt features: two layers of ramps, under a linear readout.

With v = (1, x), the features are (v, g) for h = ramp(v @ first) and g = ramp((1, h) @ second).
Gaussians around centres cannot follow a kink, such as a contact, or many directions at once.
"""

from dataclasses import dataclass

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.compute.expansions import ramp
from kernelrl.compute.jit import vectorised
from kernelrl.errors import InputError

__all__ = ["Network"]


@dataclass(frozen=True, eq=False)
class Network:
    """For d inputs and w units, the weights are (1 + d, w), (1 + w, w) and (1 + d + w, outputs).

    The compiled loops take the units in fours.
    """

    first: Array
    second: Array
    readout: Array

    def __post_init__(self) -> None:
        (inputs, width), (rows, _) = self.first.shape, self.readout.shape
        if self.second.shape != (1 + width, width) or rows != inputs + width or width % 4:
            raise InputError("The arrays of a network do not fit together.")

    def __call__(self, points: Floats) -> Floats:
        out = np.empty((len(points), self.readout.shape[1]))
        _outputs(points, self.first, self.second, self.readout, out)
        return out

    def times(self, factor: float) -> "Network":
        return Network(self.first, self.second, factor * self.readout)

    def plus(self, constant: float) -> "Network":
        readout = self.readout.copy()
        readout[0] += constant
        return Network(self.first, self.second, readout)

    def after(self, offset: Floats, matrix: Floats) -> "Network":
        """Return the network whose value at x is this one's at (x - offset) @ matrix."""
        affine = np.block([[1, -offset @ matrix], [np.zeros((len(matrix), 1)), matrix]])
        linear, units = np.split(self.readout, [len(self.first)])
        readout = np.vstack([affine @ linear, units])
        return Network(affine @ self.first, np.array(self.second, float), readout)


@vectorised
def _outputs(points: Floats, first: Floats, second: Floats, readout: Floats, out: Floats) -> None:
    d, width = points.shape[1], first.shape[1]
    hidden, features = np.empty(width), np.empty(d + width)
    for n in range(len(points)):
        features[:d] = points[n]
        _affine(points[n], first, hidden)
        for j in range(width):
            hidden[j] = ramp(hidden[j])[0]
        _affine(hidden, second, features[d:])
        for j in range(d, d + width):
            features[j] = ramp(features[j])[0]
        _affine(features, readout, out[n])


@vectorised
def _affine(inputs: Floats, weights: Floats, out: Floats) -> None:
    for j in range(len(out)):
        out[j] = weights[0, j]
    for i in range(len(inputs)):
        for j in range(len(out)):
            out[j] += inputs[i] * weights[1 + i, j]
