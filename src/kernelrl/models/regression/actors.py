"""Actors, which score actions at whitened states, and the smoothers that policies save them as."""

import numpy as np
from scipy.linalg import null_space

from kernelrl.checks import Array, Floats
from kernelrl.kernels import Gaussian
from kernelrl.laws.smoother import Projection, Smoother
from kernelrl.models.regression.expansion import Expansion, products
from kernelrl.models.regression.samples import Whitening

__all__ = ["actor_basis", "as_actor", "as_scores"]

_OVERLAP, _FAINT = 0.7, 1e-3
_MOST_QUADRATIC = 16  # dimensions


def actor_basis(
    points: Array,
    metric: Array,
    count: int,
    outputs: int,
    rng: np.random.Generator,
    chances: Array | None = None,
) -> Expansion:
    """Return zero scores on the features that a saved policy can hold."""
    d = points.shape[1]
    pairs = products(d if d <= _MOST_QUADRATIC else 0, d)
    basis = Expansion.over(
        points, metric, count, rng, overlap=_OVERLAP, pairs=pairs, normalised=True, chances=chances
    )
    return basis.with_weights(np.zeros((len(basis.weights), outputs)))


def as_scores(actor: Expansion, whitening: Whitening) -> Smoother:
    """Return an actor as a function of the user's states."""
    if actor.layers:
        return Smoother.of_network(whitening.projection, actor.network)
    own, metric = whitening.projection, actor.metric / actor.widths[0]
    counts = 1, len(metric), len(actor.pairs)
    constant, linear, quadratic, table = np.split(actor.weights.copy("C"), np.cumsum(counts))
    linear, quadratic = _substituted(linear, quadratic, np.linalg.pinv(metric))
    offset = own.offset + actor.offset @ whitening.inverse
    projection = Projection(own.periods, offset, own.matrix @ metric)
    centres = actor.centres / actor.widths[0]
    curvatures = quadratic if len(quadratic) else None
    return Smoother(Gaussian, projection, centres, table + constant, linear, None, curvatures)


def as_actor(scores: Smoother, whitening: Whitening) -> Expansion:
    """Undo `as_scores`, in what may be another whitening."""
    own, theirs, none = whitening.projection, scores.projection, scores.table[:0]
    offset, metric = (theirs.offset - own.offset) @ own.matrix, whitening.inverse @ theirs.matrix
    if scores.network:
        return Expansion.of(scores.network.after(offset, metric))
    assert scores.linear is not None
    linear, quadratic = _substituted(
        scores.linear, none if scores.quadratic is None else scores.quadratic, metric
    )
    # Directions that the scores ignore get a faint length, or `as_scores` would lose weights there.
    unseen = _FAINT * np.linalg.norm(metric, 2) * null_space(metric.T)
    metric = np.hstack([metric, unseen])
    centres = np.pad(scores.centres, [(0, 0), (0, unseen.shape[1])])
    table, odd = scores.table, len(centres) % 2
    if odd:  # The compiled loop takes centres in pairs. This one is too far away to weigh.
        centres, table = np.vstack([centres, centres[:1] + 1e4]), np.vstack([table, table[:1]])
    weights = np.vstack([np.zeros_like(linear[:1]), linear, quadratic, table])
    pairs, widths = products(len(metric) * bool(len(quadratic)), len(metric)), np.ones(len(centres))
    return Expansion(offset, metric, pairs, centres, widths, True, weights)


def _substituted(linear: Floats, quadratic: Floats, matrix: Floats) -> tuple[Floats, Floats]:
    """Given a polynomial's weights in z @ matrix, return those in z. `quadratic` may be empty."""
    if len(quadratic):
        n, d = matrix.shape
        forms = np.zeros((linear.shape[1], d, d))
        forms[:, *np.tril_indices(d)] = quadratic.T
        forms = matrix @ forms @ matrix.T
        forms += np.triu(forms, 1).transpose(0, 2, 1)
        quadratic = np.ascontiguousarray(forms[:, *np.tril_indices(n)].T)
    return matrix @ linear, quadratic
