"""Least squares on an expansion's features."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from scipy.linalg import cho_factor, cho_solve, solve_triangular

from kernelrl.checks import Array, Floats
from kernelrl.compute.threads import parallel_map
from kernelrl.models.regression.expansion import Expansion

__all__ = ["Regression", "Ridge", "least_squares", "moments", "rough_factor"]

_CHUNK = 1024
_SHARES = 4  # fixed, so that sums do not depend on the number of threads
_PENALTIES = np.logspace(-7, 1, 9)
_LINEAR_PENALTY = 1e-3
_RUN = 50  # neighbouring steps are alike, so they are held out together
_MOST_HELD = 4000
_SLACK = 1.1


def moments(basis: Expansion, points: Array, targets: Array, emphasis: Array) -> Floats:
    """Return Σ emphasis v v' in double precision, where v is a point's features and targets."""

    def share(first: int) -> Floats:
        total = np.zeros((len(basis.weights) + targets.shape[1],) * 2)
        for start in range(first * _CHUNK, len(points), _SHARES * _CHUNK):
            rows = slice(start, start + _CHUNK)
            both = np.vstack([basis.features(points[rows]), targets[rows].T], dtype=float)
            both *= np.sqrt(emphasis[rows])
            total += both @ both.T
        return total

    return np.sum(parallel_map(share, range(min(_SHARES, 1 + len(points) // _CHUNK))), axis=0)


def rough_factor(features: Array, emphasis: Array, penalties: Floats) -> tuple[Floats, bool]:
    """Factorise features @ diag(emphasis) @ features.T + diag(penalties), in single precision."""

    def half(columns: slice) -> Array:
        scaled = features[:, columns] * np.sqrt(emphasis[columns], dtype=np.float32)
        return scaled @ scaled.T

    middle = len(emphasis) // 2
    gram = np.add(*parallel_map(half, [slice(middle), slice(middle, None)]), dtype=float)
    # The relative term must outweigh rounding, which grows where points cluster.
    for jitter in 2e-5, 1e-3:
        with suppress(np.linalg.LinAlgError):
            return cho_factor(
                gram + np.diag(penalties + jitter * gram.diagonal()), check_finite=False
            )
    return cho_factor(gram + np.diag(penalties + 0.1 * gram.diagonal()))


def least_squares(basis: Expansion, points: Array, targets: Array, penalty: float) -> Expansion:
    """Return a quick fit of targets (n, c), with this penalty for each point."""
    features, mean = basis.features(points), targets.mean(axis=0, dtype=float)
    penalties = penalty * len(points) * basis.penalties(1e-2)
    factor = rough_factor(features, np.ones(len(points)), penalties)
    weights = cho_solve(factor, features @ (targets - mean).astype(np.float32), check_finite=False)
    weights[0] += mean
    return basis.with_weights(weights)


class Regression:
    """Samples to fit on one basis, of which some runs are held out to choose the penalties."""

    def __init__(self, basis: Expansion, points: Array, targets: Array) -> None:
        self._basis, self._points, self._targets = basis, points, targets
        n = len(points)
        runs = np.arange(n) // np.clip(n // 40, 1, _RUN)
        self._held = runs % max(5, n // _MOST_HELD) == min(2, n - 1)
        self._moments = self._split_moments(np.ones(n))

    def ridge(self, emphasis: Array | None = None) -> "Ridge":
        """Fit the standardised targets. `emphasis` is what each sample counts for, up to 1."""
        basis, held, (fitting, checking) = self._basis, self._held, self._moments
        if emphasis is None:
            emphasis = np.ones(len(held))
        else:  # Most count in full, so it is quicker to take the rest away.
            fitting, checking = self._moments - self._split_moments(1 - emphasis)
        grid = _PENALTIES * len(held) ** 0.5
        trials = np.hstack(parallel_map(lambda penalty: _solve(basis, fitting, penalty), grid))
        guesses = basis.with_weights(trials)(self._points[held]).reshape(held.sum(), len(grid), -1)
        # One wild extrapolation must not decide the penalty, so misses are capped.
        misses = np.minimum(np.abs(guesses - self._targets[held, None]), 2.0)
        losses = np.average(misses**1.5, axis=0, weights=emphasis[held]) ** (1 / 1.5)
        # The heaviest penalty that does nearly as well as the best extrapolates most calmly.
        good = losses <= _SLACK * losses.min(axis=0) + 1e-6
        best = len(grid) - 1 - good[::-1].argmax(axis=0)
        return Ridge(basis, fitting + checking, grid[best], losses[best, np.arange(len(best))] ** 2)

    def _split_moments(self, emphasis: Array) -> Floats:
        parts = (np.flatnonzero(part * emphasis) for part in (~self._held, self._held))
        return np.array(
            [moments(self._basis, self._points[i], self._targets[i], emphasis[i]) for i in parts]
        )


@dataclass(frozen=True, eq=False)
class Ridge:
    """A ridge regression of standardised targets, with a penalty for each output.

    `errors` are the squares of typical errors on held-out samples, and `products` the `moments`.
    """

    basis: Expansion
    products: Floats
    penalties: Floats
    errors: Floats

    def function(self) -> Expansion:
        """Return the fit to all the samples."""
        penalties, which = np.unique(self.penalties, return_inverse=True)
        solved = parallel_map(lambda p: _solve(self.basis, self.products, p), penalties)
        weights = np.column_stack([solved[i][:, output] for output, i in enumerate(which)])
        return self.basis.with_weights(weights)

    def probes(self, count: int, rng: np.random.Generator) -> Floats:
        """Return weights (F, count) whose squared outputs sum to about the posterior variance."""
        errors = self.errors + 1e-30
        upper, _ = _factor(
            self.basis, self.products, errors.sum() / (errors / self.penalties).sum()
        )
        draws = solve_triangular(
            upper, rng.standard_normal((len(upper), count)), check_finite=False
        )
        return draws * np.sqrt(errors.mean() / count)

    def deviations(self, count: int, errors: Floats, rng: np.random.Generator) -> Floats:
        """Return draws (count, F, c) from the posterior of the weights, less its mean.

        An output's covariance is its entry of `errors` times (Φ'Φ + penalties)⁻¹, so it is wide in
        just the directions that the samples leave open. The draws come in pairs of opposite sign.
        """
        draws = rng.standard_normal((len(self.errors), len(self.basis.weights), count // 2))
        for penalty in np.unique(self.penalties) if count else []:
            upper, _ = _factor(self.basis, self.products, penalty)
            for output in np.flatnonzero(self.penalties == penalty):
                draws[output] = solve_triangular(upper, draws[output], check_finite=False)
        return np.concatenate([draws.T, -draws.T]) * np.sqrt(errors)


def _factor(basis: Expansion, products: Floats, penalty: float) -> tuple[Floats, bool]:
    size = len(basis.weights)
    gram = products[:size, :size].copy()
    gram[np.diag_indices(size)] += (
        penalty * basis.penalties(_LINEAR_PENALTY) + 1e-12 * gram.diagonal()
    )
    return cho_factor(gram.T, overwrite_a=True, check_finite=False)


def _solve(basis: Expansion, products: Floats, penalty: float) -> Floats:
    size = len(basis.weights)
    return cho_solve(_factor(basis, products, penalty), products[:size, size:], check_finite=False)
