"""The coherence rule that keeps on-line learners small (Richard, Bermudez and Honeine, 2009).

A sample joins the dictionary when |κ(x, y)| / √(κ(x, x) κ(y, y)) is at most the threshold for
every member y. A functional of norm zero, as at an undiscounted and noiseless equilibrium, says
nothing about the value function and never joins.
"""

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.compute.jit import compiled
from kernelrl.kernels import Kernel
from kernelrl.rkhs.functionals import Functionals, gram, gram_diagonal, pieces
from kernelrl.rkhs.learning import Batch, as_number, check_size

__all__ = ["MAX_DICTIONARY", "admit"]

MAX_DICTIONARY = 4_000
_NEGLIGIBLE = 1e-200  # a squared norm


def admit(
    kernel: Kernel, members: Functionals, batch: Batch, coherence: float
) -> tuple[Functionals, Array]:
    """Return the grown dictionary, and which rows joined it. Known values always do."""
    threshold = as_number(coherence, "coherence", 0, 1)
    norms = np.sqrt(gram_diagonal(kernel, members))
    joined = np.zeros(len(batch), dtype=bool)
    for rows in pieces(len(batch), 256):
        part = batch.functionals[rows]
        within = gram(kernel, part, part)
        own = np.sqrt(np.maximum(within.diagonal(), 0.0))
        nearest = (np.abs(gram(kernel, part, members)) / norms).max(axis=1, initial=0.0)
        limits = np.where(np.arange(rows.start, rows.stop) < batch.known, 1 - 1e-12, threshold)
        _choose(within, own, nearest, limits, joined[rows])
        if joined[rows].any():
            members = members.followed_by(part[joined[rows]])
            norms = np.concatenate([norms, own[joined[rows]]])
            remedy = "Lower coherence, or widen the kernel."
            check_size(len(members), MAX_DICTIONARY, "A dictionary", remedy)
    return members, joined


@compiled
def _choose(within: Floats, norms: Floats, nearest: Floats, limits: Floats, joined: Array) -> None:
    """Admit rows in order. nearest[i] is the largest |κ(i, y)| / norm(y) over members y."""
    for i in range(len(norms)):
        joined[i] = norms[i] ** 2 > _NEGLIGIBLE and nearest[i] <= limits[i] * norms[i]
        if joined[i]:
            for j in range(i + 1, len(norms)):
                nearest[j] = max(nearest[j], abs(within[i, j]) / norms[i])
