"""The features that `draws` describes, and the choice of the kernels' widths by the evidence."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.spatial.distance import cdist

from kernelrl.checks import Array, Floats
from kernelrl.compute.placement import k_centres
from kernelrl.models.posterior.draws import FAR, REACH
from kernelrl.models.posterior.evidence import Prior, regress

__all__ = ["Basis", "best_basis"]

# The least prior amplitudes of the linear part, the products, the kernels, and of what sets in
# beyond the data, in root-mean-square increments. So data that look linear never prove it.
_FLOORS = np.array([10.0, 0.03, 0.03, 0.1])
_SHARPNESSES = np.array([0.0, 0.6, 1.2, 2.4, 4.8])
_CENTRES, _MOST_PAIRS, _PILOT = 32, 45, 500
_CLEAR_GAIN = 5.0  # in log evidence, for kernels to be worth their time


@dataclass(frozen=True, eq=False)
class Basis:
    """`levels` index each input's sharpness; the rest is as in `Draws`."""

    middle: Floats
    scale: Floats
    pairs: Array
    levels: Array
    centres: Floats

    @classmethod
    def polynomial(cls, inputs: Floats, states: int) -> Self:
        """Return a basis without kernels. An input with two values is an on-off flag."""
        low, high, size = inputs.min(axis=0), inputs.max(axis=0), inputs.shape[1]
        middle = (low + high) / 2
        half = np.maximum((high - low) / 2, 1e-3 * np.abs(middle))
        flags = ((inputs == low) | (inputs == high)).all(axis=0)
        pairs = np.column_stack(np.triu_indices(size))
        pairs = pairs[~flags[pairs].all(axis=1)]
        if len(pairs) > _MOST_PAIRS:
            pairs = pairs[(pairs[:, 0] == pairs[:, 1]) & (pairs[:, 0] < states)]
        scale = 1 / np.where(half > 0, half, 1.0)
        return cls(middle, scale, pairs, np.zeros(size, int), np.zeros((0, size)))

    def with_kernels(self, inputs: Floats, levels: Array) -> Self:
        """Return it with kernels of these sharpnesses, whose centres cover the inputs."""
        points = (inputs - self.middle) * self.scale * _SHARPNESSES[levels]
        count = min(_CENTRES, int(10 ** np.count_nonzero(levels)))
        return replace(self, levels=levels, centres=points[k_centres(points, count)])

    @property
    def scaling(self) -> Floats:
        return np.array([self.middle, self.scale, _SHARPNESSES[self.levels]])

    @property
    def prior(self) -> Prior:
        sizes = 1 + len(self.middle), len(self.pairs), len(self.centres), 1
        return Prior(np.repeat(np.arange(len(sizes)), sizes), _FLOORS)

    def features(self, inputs: Floats) -> Floats:
        z = (inputs - self.middle) * self.scale
        clipped, beyond = z.clip(-REACH, REACH), np.maximum(np.abs(z) - 1, 0).sum(axis=1)
        beyond *= 1 + np.minimum(beyond, FAR)
        products = clipped[:, self.pairs[:, 0]] * clipped[:, self.pairs[:, 1]]
        kernels = self._kernels(clipped * _SHARPNESSES[self.levels])
        return np.column_stack([np.ones(len(z)), z, products, kernels, beyond])

    def whitening(self) -> Floats:
        """Return the map from independent weights to the features', by Nyström's method."""
        block = self.prior.groups == 2
        values, vectors = np.linalg.eigh(self._kernels(self.centres))
        matrix = np.eye(len(block))
        matrix[np.ix_(block, block)] = vectors / np.sqrt(values + 1e-5)
        return matrix

    def _kernels(self, points: Floats) -> Floats:
        return np.square(np.square(8 / (8 + cdist(points, self.centres, "sqeuclidean"))))


def best_basis(
    inputs: Floats, targets: Floats, earlier: Basis | None, rng: np.random.Generator
) -> Basis:
    """Search the kernels' sharpness along each input: once from an earlier basis, or thrice."""
    plain = Basis.polynomial(inputs, targets.shape[1])
    if len(inputs) > _PILOT:  # The rare states at the edge of the data are those that matter.
        edge = k_centres((inputs - plain.middle) * plain.scale, _PILOT // 4)
        rows = np.union1d(edge, rng.choice(len(inputs), _PILOT - len(edge), replace=False))
        inputs, targets = inputs[rows], targets[rows]

    def judged(basis: Basis) -> tuple[float, Basis]:
        features = basis.features(inputs) @ basis.whitening()
        return regress(features, targets, basis.prior).evidence, basis

    levels = earlier.levels if earlier and earlier.levels.any() else np.full(inputs.shape[1], 2)
    score, best = judged(plain.with_kernels(inputs, levels))
    for _ in range(1 if earlier else 3):
        for i in rng.permutation(len(levels))[:8]:
            for level in {0, best.levels[i] - 1, best.levels[i] + 1} - {best.levels[i]}:
                levels = np.where(np.arange(len(levels)) == i, level, best.levels)
                if 0 <= level < len(_SHARPNESSES) and levels.any():
                    trial = judged(plain.with_kernels(inputs, levels))
                    score, best = trial if trial[0] > score else (score, best)
    return best if score > judged(plain)[0] + _CLEAR_GAIN else plain
