"""Train a network by stochastic gradient descent, preconditioned by SOAP (Vyas et al. 2024).

That is Adam in the eigenvectors of G G' and G' G, for each layer's gradients G. The layers are so
small that those cost little, and a thousand steps are enough.
"""

from typing import NamedTuple

import numpy as np

from kernelrl.checks import Array
from kernelrl.compute.expansions import ramp
from kernelrl.compute.jit import vectorised
from kernelrl.laws.network import Network

__all__ = ["Descent", "fit_network", "random_network"]

_FIRST_GAIN = 1.5
_MOMENTUM, _MEMORY, _MEMORY_OF_AXES = 0.9, 0.98, 0.95
_WARM_UP, _STEPS_PER_TURN = 20, 40
_BATCH, _RATE, _DECAY = 256, 0.04, 0.02
_SMALL_MISS = 0.03  # of the targets' spread


class Pass(NamedTuple):
    """A batch on its way forward: each layer's inputs, and the slopes of the ramps."""

    inputs: list[Array]
    slopes: list[Array]
    outputs: Array


class Descent:
    """`steps` steps from a network, whose length falls from `rate` to nothing."""

    def __init__(self, start: Network, steps: float, rate: float, decay: float = 0.0) -> None:
        self._layers = [_Layer(w) for w in (start.first, start.second, start.readout)]
        self._steps, self._rate, self._decay, self._taken = steps, rate, decay, 0

    @property
    def network(self) -> Network:
        return Network(*(layer.weights.astype(float) for layer in self._layers))

    def forward(self, points: Array) -> Pass:
        first, second, readout = (layer.weights for layer in self._layers)
        affine = np.ones((len(points), len(first)), np.float32)
        affine[:, 1:] = points
        inputs, slopes = [affine], []
        for weights, kept in (first, 1), (second, len(first)):
            slopes.append(inputs[-1] @ weights)
            inputs.append(np.empty((len(points), kept + weights.shape[1]), np.float32))
            inputs[-1][:, :kept] = affine[:, :kept]
            _bend(slopes[-1], inputs[-1])
        return Pass(inputs, slopes, inputs[-1] @ readout)

    def step(self, batch: Pass, gradients: Array) -> None:
        """Go down the loss whose gradients in the batch's outputs these are."""
        self._taken = taken = self._taken + 1
        rate = self._rate * min(1, taken / _WARM_UP) * max(1.01 - taken / self._steps, 0.01)
        for layer, inputs, slopes in zip(
            self._layers[::-1], batch.inputs[::-1], [*batch.slopes[::-1], None], strict=True
        ):
            gradient = inputs.T @ gradients
            if slopes is not None:
                gradients = gradients @ layer.weights[-slopes.shape[1] :].T * slopes
            layer.weights -= rate * (layer.direction(gradient, taken) + self._decay * layer.weights)

    def follow(self, other: "Descent", share: float) -> None:
        """Move the weights this share of the way to another's."""
        for layer, leader in zip(self._layers, other._layers, strict=True):
            layer.weights += share * (leader.weights - layer.weights)

    def slopes(self, points: Array) -> tuple[Array, Array]:
        """Return the first output (n,) and its gradient (n, d)."""
        first, second, readout = (layer.weights for layer in self._layers)
        batch, (linear, units) = self.forward(points), np.split(readout[:, 0], [len(first)])
        hidden = (batch.slopes[1] * units) @ second[1:].T * batch.slopes[0]
        return batch.outputs[:, 0], linear[1:] + hidden @ first[1:].T

    def regress(self, points: Array, targets: Array, knee: float = 0.0) -> None:
        """Take a step on the sum of the misses' lengths, which a few wild ones cannot dominate.

        With a `knee`, the loss is instead each output's square up to there, and linear beyond.
        """
        batch = self.forward(points)
        misses = batch.outputs - targets
        squares = misses**2 if knee else np.einsum("nc,nc->n", misses, misses)[:, None]
        self.step(batch, misses / np.sqrt(squares + (knee or _SMALL_MISS) ** 2))


def random_network(inputs: int, width: int, outputs: int, rng: np.random.Generator) -> Network:
    """Return a network of random features, whose outputs are all 0."""
    first, second = (
        _FIRST_GAIN * rng.standard_normal((1 + rows, width)) / (1 + rows) ** 0.5
        for rows in (inputs, width)
    )
    return Network(first, second, np.zeros((1 + inputs + width, outputs)))


def fit_network(
    points: Array,
    targets: Array,
    width: int,
    steps: int,
    rng: np.random.Generator,
    knee: float = 0.0,
) -> Network:
    """Regress targets (n, c) on points (n, d) whose spread is about 1."""
    unit = float(np.sqrt((targets**2).mean())) or 1.0
    start = random_network(points.shape[1], width, targets.shape[1], rng)
    descent, standard = Descent(start, steps, _RATE, _DECAY), (targets / unit).astype(np.float32)
    for rows in rng.integers(len(points), size=(steps, _BATCH)):
        descent.regress(points[rows], standard[rows], knee)
    return descent.network.times(unit)


class _Layer:
    def __init__(self, weights: Array) -> None:
        self.weights = weights.astype(np.float32)
        self._mean, self._square = np.zeros_like(self.weights), np.zeros_like(self.weights)
        self._moments = [np.zeros((size, size), np.float32) for size in weights.shape]

    def direction(self, gradient: Array, taken: int) -> Array:
        if taken % 2 or taken < _WARM_UP:
            for moment, side in zip(self._moments, (gradient, gradient.T), strict=True):
                moment *= _MEMORY_OF_AXES
                moment += side @ side.T
        if taken % _STEPS_PER_TURN == 1 or taken in (5, 15):
            self._axes = [np.linalg.eigh(moment)[1] for moment in self._moments]
        left, right = self._axes
        self._mean += (1 - _MOMENTUM) * (gradient - self._mean)
        self._square += (1 - _MEMORY) * ((left.T @ gradient @ right) ** 2 - self._square)
        sizes = np.sqrt(self._square / (1 - _MEMORY**taken)) + 1e-8
        return left @ (left.T @ self._mean @ right / sizes) @ right.T


@vectorised
def _bend(sums: Array, out: Array) -> None:
    """Write the ramps to the last columns of `out`, and their slopes in place."""
    for n in range(len(sums)):
        given, units = sums[n], out[n, out.shape[1] - sums.shape[1] :]
        for j in range(len(given)):
            units[j], given[j] = ramp(given[j])
