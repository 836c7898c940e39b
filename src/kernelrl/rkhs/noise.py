"""The covariance of the noise on observed costs."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from kernelrl.checks import Array, Floats, as_floats
from kernelrl.errors import InputError
from kernelrl.rkhs.learning import Batch

__all__ = ["Noise", "along_episodes", "as_noise"]


@dataclass(frozen=True)
class Noise:
    """A covariance over a batch's rows, with no noise on its known values.

    Attributes:
        variances: its diagonal.
        links: each sample's covariance with the sample before it.
        matrix: the covariance among the samples, where the user gave one.
    """

    known: int
    variances: Floats
    links: Floats
    matrix: Floats | None = None

    def add_off_diagonal(self, covariance: Floats, rows: Array) -> None:
        """Add all but the variances to the covariance of these rows, which are in order."""
        linked = np.flatnonzero((np.diff(rows) == 1) & (rows[:-1] >= self.known))
        covariance[linked, linked + 1] += self.links[rows[linked + 1]]
        covariance[linked + 1, linked] += self.links[rows[linked + 1]]
        if self.matrix is not None:
            samples = rows[rows >= self.known] - self.known
            part = self.matrix[np.ix_(samples, samples)]
            np.fill_diagonal(part, 0.0)
            covariance[-len(samples) :, -len(samples) :] += part


def as_noise(noise: ArrayLike, batch: Batch, amplitude: float = 1.0) -> Noise:
    """Return the noise in units of `amplitude`, from standard deviations or a covariance matrix."""
    n, given = len(batch) - batch.known, as_floats(noise, "noise")
    if given.shape not in ((), (n,), (n, n)):
        raise InputError(
            f"noise must be a standard deviation, one for each of the {n} samples, or a covariance "
            f"matrix of shape {(n, n)}, but its shape is {given.shape}."
        )
    if given.ndim and batch.links is not None:
        raise InputError("With episodes, noise must be one standard deviation; or leave them out.")
    if ((given.diagonal() if given.ndim == 2 else given) < 0).any():
        raise InputError("noise must not be negative.")
    variances, links = np.zeros((2, len(batch)))
    if given.ndim == 2:
        if np.abs(given - given.T).max() > 1e-8 * given.max():
            raise InputError("A noise matrix must be symmetric: it is the costs' covariance.")
        variances[batch.known :] = given.diagonal() / amplitude**2
        return Noise(batch.known, variances, links, given / amplitude**2)
    variance = (given / amplitude) ** 2
    variances[batch.known :] = variance
    if batch.spreads is not None and batch.links is not None:
        variances[batch.known :] *= batch.spreads
        links[batch.known :] = variance * batch.links
    return Noise(batch.known, variances, links)


def along_episodes(
    episodes: ArrayLike, discounts: Floats, last: tuple[Any, float] | None
) -> tuple[Array, Floats, Floats, tuple[Any, float]]:
    """Return an order that groups the episodes, and the noise H H' along them (H as in E.16).

    That is the model of Engel, Mannor and Meir (ICML 2005): each state's return differs from its
    value by independent noise. The result is the order, a `Batch`'s spreads and links, and the
    episode and discount of the last sample, to pass as `last` with the next batch.
    """
    labels = np.asarray(episodes)
    if labels.shape != discounts.shape:
        raise InputError(
            f"episodes needs one label for each of the {len(discounts)} samples, but its shape is "
            f"{labels.shape}."
        )
    _, firsts, groups = np.unique(labels, return_index=True, return_inverse=True)
    order = np.argsort(firsts[groups], kind="stable")
    labels, discounts = labels[order], discounts[order]
    links = np.zeros(len(labels))
    links[1:] = -discounts[:-1] * (labels[1:] == labels[:-1])
    if last is not None and last[0] == labels[0]:
        links[0] = -last[1]
    return order, 1 + discounts**2, links, (labels[-1], discounts[-1])
