"""How far KBSF can be from KBRL: the supplement to Barreto, Precup and Pineau (NIPS 2012).

KBRL's MDP lives on the samples' end states, with transitions P^a and rewards r^a. KBSF replaces
them by D K^a and D rbar^a, where D spreads each end state over the m representatives with kbar, and
K^a spreads each representative over the samples of action a with k. Norms are sup norms.

Two departures keep the statements true. Lemma 1 uses the global d*, since the printed one, action
a's own, covers only that action's rows. Terminated samples lead to one absorbing state of zero
reward, which equation 8 counts in its reward ranges and norms.

Distances are those that a kernel is radial in. With one width they are Euclidean. With several,
each dimension is divided by its width over the widths' geometric mean.
"""

import math
from dataclasses import dataclass, field
from numbers import Real

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import brentq
from scipy.spatial.distance import cdist
from sklearn.base import clone

from kernelrl.checks import Array, Floats, as_floats, as_rows
from kernelrl.compute.jit import vectorised
from kernelrl.compute.sums import kernel_matrix
from kernelrl.compute.threads import over_rows
from kernelrl.data.transitions import Transitions, as_transitions
from kernelrl.errors import InputError
from kernelrl.kernels import Kernel
from kernelrl.smoothing.base import as_kernel, by_action
from kernelrl.smoothing.kbrl import KBRL
from kernelrl.smoothing.kbsf import KBSF

__all__ = ["ErrorBounds", "Lemma", "alpha_radius", "beta_dissimilarity", "error_bounds"]

MAX_SAMPLES = 20_000
MAX_PAIRS = 10**7  # samples times representatives
_BLOCK = 256  # rows of P that are held at once


def alpha_radius(kernel: Kernel, state: ArrayLike, other: ArrayLike, alpha: float) -> float:
    """Return the distance at which the kernel is `alpha` times k(state, other): Definition 1."""
    pair = _as_pair(state, other)
    unit = _unit(as_kernel(kernel, "kernel"), pair.shape[1])
    widths = _widths_apart(kernel, pair[:1], pair[1:]).item()
    return unit * _radius(kernel, widths, math.log(_as_alpha(alpha)))


def beta_dissimilarity(
    kernel: Kernel, samples: ArrayLike, state: ArrayLike, other: ArrayLike, beta: float = math.inf
) -> float:
    """Return the L1 distance between two states' weights on `samples` (n, d): Definition 2.

    It lies in [0, 2], and is 0 by definition when the states are more than `beta` apart.
    """
    pair = _as_pair(state, other)
    if not (isinstance(beta, Real) and beta > 0):
        raise InputError(f"beta must be a positive distance, not {beta!r}.")
    unit = _unit(as_kernel(kernel, "kernel"), pair.shape[1])
    weights = _weights(kernel, pair, as_rows(samples, "samples", pair.shape[1]))
    near = unit * _widths_apart(kernel, pair[:1], pair[1:]).item() <= beta
    return float(np.abs(weights[0] - weights[1]).sum()) if near else 0.0


@dataclass(frozen=True)
class Lemma:
    """Lemma 1 for one action: |P - D K| <= `bound` = (near + alpha worst) / (1 + alpha).

    `radius` is the alpha / (m - 1)-radius of kbar at d*. `near` is the largest dissimilarity of an
    end state and a representative within that radius, and `worst` the largest of any.
    """

    alpha: float
    radius: float
    near: float
    worst: float
    bound: float


@dataclass(frozen=True, eq=False)
class _Staircase:
    """One action's largest dissimilarity within a distance. Lengths are in kbar's widths."""

    kernel: Kernel
    unit: float
    reach: float  # d*
    rivals: int  # the lemma's t
    distances: Floats
    levels: Floats

    def lemma(self, alpha: float) -> Lemma:
        radius = _radius(self.kernel, self.reach, math.log(alpha) - math.log(self.rivals))
        near = float(self.levels[np.searchsorted(self.distances, radius, "right") - 1])
        worst = float(self.levels[-1])
        return Lemma(alpha, self.unit * radius, near, worst, (near + alpha * worst) / (1 + alpha))

    def best(self) -> Lemma:
        """Between steps the bound falls with alpha, so the best radius stops just short of one."""
        radii = np.maximum(self.distances * (1 - 1e-9), self.reach)
        falls = np.array([_log_kernel(self.kernel, radius) for radius in radii])
        alphas = self.rivals * np.exp(falls - _log_kernel(self.kernel, self.reach))
        alphas = alphas.clip(1e-300, 1.0)
        below = np.concatenate([[0.0], self.levels[:-1]])
        bounds = np.where(alphas < 1, (below + alphas * self.levels[-1]) / (1 + alphas), np.inf)
        candidates = self.lemma(1.0), self.lemma(float(alphas[bounds.argmin()]))
        return min(candidates, key=lambda lemma: lemma.bound)


@dataclass(frozen=True, eq=False)
class ErrorBounds:
    """The bounds on KBSF's distance from KBRL, beside the true errors.

    Attributes:
        actions: the actions, sorted, in the order of `lemmas` and `transition_errors`.
        d_star: the largest distance from an end state to its nearest representative.
        lemmas: Lemma 1 for each action, at its best alpha.
        transition_errors: the true |P^a - D K^a|.
        reward_error: the true max_a |r^a - D rbar^a|.
        blur: max_i (1 - max_j D_ij), which is 0 when each end state has one representative.
        terms: equation 8's three terms, from the rewards, the blur and the transitions.
        value_bound: equation 8, their sum.
        lemma_value_bound: equation 8 with Lemma 1 and equation 9 in place of the true errors.
        value_error: the true |v - max_a D Qbar| on the end states, where v is KBRL's value.
    """

    actions: Array
    d_star: float
    lemmas: tuple[Lemma, ...]
    transition_errors: Floats
    reward_error: float
    blur: float
    terms: tuple[float, float, float]
    value_bound: float
    lemma_value_bound: float
    value_error: float
    _staircases: tuple[_Staircase, ...] = field(repr=False)

    def lemmas_at(self, alpha: float) -> tuple[Lemma, ...]:
        """Return Lemma 1 for each action, at this alpha in (0, 1]."""
        return tuple(staircase.lemma(_as_alpha(alpha)) for staircase in self._staircases)


def error_bounds(model: KBSF, data: Transitions) -> ErrorBounds:
    """Bound and measure what dense KBSF loses against KBRL on `data`, in O(n² m) time.

    `model` lends its kernels, discount and representatives, and is not changed. It need not be
    fitted, and may have been fitted to other data.
    """
    data = as_transitions(data)
    small = _refitted(model, data)
    kbar, centres = small.basis_.representative_kernel, small.representatives_
    ends, unit = data.next_states[~data.terminated], _unit(kbar, centres.shape[1])
    D, distances = _weights(kbar, ends, centres), _widths_apart(kbar, ends, centres)
    reach, order = float(distances.min(axis=1).max()), np.argsort(distances, axis=None)

    staircases, errors, r, rbar = [], [], [], []
    for rows in by_action(data.actions)[1]:
        K = _weights(small.kernel, centres, data.states[rows])
        dissimilarities, error, rewards = _compare(small.kernel, data[rows], ends, D, K)
        levels, first = np.unique(np.maximum.accumulate(dissimilarities.flat[order]), True)
        steps = distances.flat[order[first]]
        staircases.append(_Staircase(kbar, unit, reach, max(len(centres) - 1, 1), steps, levels))
        errors.append(error)
        r.append(rewards)
        rbar.append(K @ data.rewards[rows])

    absorbing = [0.0] if data.terminated.any() else []
    span, span_bar = (float(np.ptp(np.append(rewards, absorbing))) for rewards in (r, rbar))
    blur, horizon = float(1 - D.max(axis=1).min()), 1 / (1 - small.discount)

    def equation_8(reward_error: float, transition_error: float) -> tuple[float, float, float]:
        from_transitions = span * small.discount / 2 * transition_error
        return horizon * reward_error, horizon**2 * span_bar * blur, horizon**2 * from_transitions

    lemmas = tuple(staircase.best() for staircase in staircases)
    at_most = max(lemma.bound for lemma in lemmas)
    reward_error = float(np.abs(r - np.array(rbar) @ D.T).max())
    terms = equation_8(reward_error, max(errors))
    values = KBRL(small.kernel, small.discount).fit(data).values_[~data.terminated]
    return ErrorBounds(
        actions=small.actions_,
        d_star=unit * reach,
        lemmas=lemmas,
        transition_errors=np.array(errors),
        reward_error=reward_error,
        blur=blur,
        terms=terms,
        value_bound=sum(terms),
        lemma_value_bound=sum(equation_8(at_most * float(np.abs(data.rewards).max()), at_most)),
        value_error=float(np.abs(values - (D @ small.q_).max(axis=1)).max()),
        _staircases=tuple(staircases),
    )


def _refitted(model: KBSF, data: Transitions) -> KBSF:
    """Return batch KBSF on `data` with the model's representatives, if the theory covers it."""
    if not isinstance(model, KBSF) or model.neighbors is not None:
        raise InputError("The bounds hold for dense KBSF: pass a KBSF with neighbors=None.")
    if data.forbid:
        raise InputError("The bounds need every action allowed in every state: leave out forbid.")
    if data.terminated.all():
        raise InputError("Every sample is terminated, so there is no end state to compare at.")
    centres = getattr(model, "representatives_", None)
    if centres is None and len(data) <= MAX_SAMPLES:
        centres = clone(model).partial_fit(data, solve=False).representatives_
    if centres is None or len(data) > MAX_SAMPLES or len(data) * len(centres) > MAX_PAIRS:
        raise InputError(
            f"The bounds take at most {MAX_SAMPLES:,} samples, and {MAX_PAIRS:.0e} pairs of a "
            f"sample and a representative. Pass fewer than these {len(data):,}, such as data[::10]."
        )
    return KBSF(centres, model.kernel, model.representative_kernel, model.discount).fit(data)


def _compare(
    kernel: Kernel, samples: Transitions, ends: Floats, D: Floats, K: Floats
) -> tuple[Floats, float, Floats]:
    """Return one action's dissimilarities (ends, m), its |P - D K| and its r (ends,)."""
    dissimilarities, errors, rewards = np.empty(D.shape), np.empty(len(D)), np.empty(len(D))
    for start in range(0, len(ends), _BLOCK):
        block = slice(start, start + _BLOCK)
        P = _weights(kernel, ends[block], samples.states)
        over_rows(_l1_distances, len(P), K.size / 8, P, K, dissimilarities[block])
        rewards[block] = P @ samples.rewards
        P -= D[block] @ K
        absorbed = np.abs(P @ samples.terminated)
        errors[block] = np.abs(P) @ ~samples.terminated + absorbed
    return dissimilarities, float(errors.max()), rewards


@vectorised
def _l1_distances(start: int, stop: int, X: Floats, Y: Floats, out: Floats) -> None:
    for i in range(start, stop):
        for j in range(len(Y)):
            total = 0.0
            for k in range(X.shape[1]):
                total += abs(X[i, k] - Y[j, k])
            out[i, j] = total


def _weights(kernel: Kernel, X: Floats, Y: Floats) -> Floats:
    weights = kernel_matrix(type(kernel).formula, kernel.embed(X), kernel.embed(Y), normalise=True)
    return np.ascontiguousarray(weights)


def _widths_apart(kernel: Kernel, X: Floats, Y: Floats) -> Floats:
    return cdist(kernel.embed(X), kernel.embed(Y))


def _unit(kernel: Kernel, dimensions: int) -> float:
    """Return the length of one width."""
    widths = kernel.scales(dimensions)[0]
    return float(widths[0] * np.exp(np.log(widths / widths[0]).mean()))


def _log_kernel(kernel: Kernel, widths: float) -> float:
    factor, exponent = type(kernel).formula(widths * widths)
    return math.log(factor) + exponent


def _radius(kernel: Kernel, widths: float, log_ratio: float) -> float:
    """Return how many widths out the kernel is exp(log_ratio) times its value at `widths`."""
    target = _log_kernel(kernel, widths) + log_ratio
    beyond = widths + 1.0
    while _log_kernel(kernel, beyond) > target:
        beyond *= 2
    return brentq(lambda radius: _log_kernel(kernel, radius) - target, widths, beyond, xtol=1e-15)


def _as_alpha(alpha: float) -> float:
    if not (isinstance(alpha, Real) and 0 < alpha <= 1):
        raise InputError(f"alpha must be above 0 and at most 1, not {alpha!r}.")
    return float(alpha)


def _as_pair(state: ArrayLike, other: ArrayLike) -> Floats:
    first = as_floats(state, "state").reshape(1, -1)
    second = as_rows(as_floats(other, "other").reshape(1, -1), "other", first.shape[1])
    return np.vstack([first, second])
