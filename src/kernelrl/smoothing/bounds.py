"""How far KBSF can be from KBRL: the supplement to Barreto, Precup and Pineau (NIPS 2012).

KBRL's MDP lives on the samples' end states, with transitions P^a and rewards r^a. KBSF replaces
them by D K^a and D rbar^a, where D spreads each end state over the m representatives with kbar, and
K^a spreads each representative over the samples of action a with k. Norms are sup norms.

Two departures keep the statements true. Lemma 1 uses the global d*, since the printed one, action
a's own, covers only that action's rows. Terminated samples lead to one absorbing state of zero
reward, which equation 8 counts in its reward ranges and norms.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from sklearn.base import clone

from kernelrl.checks import Array, Floats, as_count
from kernelrl.compute.jit import vectorised
from kernelrl.compute.threads import over_rows
from kernelrl.data.transitions import Transitions, as_transitions
from kernelrl.errors import InputError
from kernelrl.kernels import Kernel
from kernelrl.smoothing.base import by_action
from kernelrl.smoothing.kbrl import KBRL
from kernelrl.smoothing.kbsf import KBSF
from kernelrl.smoothing.lemma import Lemma, Staircase, weight_rows, width_unit, widths_apart

__all__ = ["ErrorBounds", "error_bounds"]

MAX_SAMPLES = 20_000
MAX_PAIRS = 10**7  # samples times representatives
_BLOCK = 256  # rows of P that are held at once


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
    _staircases: tuple[Staircase, ...] = field(repr=False)

    def lemmas_at(self, alpha: float) -> tuple[Lemma, ...]:
        """Return Lemma 1 for each action, at this alpha in (0, 1]."""
        return tuple(staircase.lemma(alpha) for staircase in self._staircases)


def error_bounds(model: KBSF, data: Transitions) -> ErrorBounds:
    """Bound and measure what dense KBSF loses against KBRL on `data`, in O(n² m) time.

    `model` lends its kernels, discount and representatives, and is not changed. It need not be
    fitted, and may have been fitted to other data.
    """
    data = as_transitions(data)
    small = _refitted(model, data)
    kbar, centres = small.basis_.representative_kernel, small.representatives_
    ends, unit = data.next_states[~data.terminated], width_unit(kbar, centres.shape[1])
    D, distances = weight_rows(kbar, ends, centres), widths_apart(kbar, ends, centres)
    reach, order = float(distances.min(axis=1).max()), np.argsort(distances, axis=None)

    staircases, errors, r, rbar = [], [], [], []
    for rows in by_action(data.actions)[1]:
        K = weight_rows(small.kernel, centres, data.states[rows])
        dissimilarities, error, rewards = _compare(small.kernel, data[rows], ends, D, K)
        levels, first = np.unique(np.maximum.accumulate(dissimilarities.flat[order]), True)
        steps = distances.flat[order[first]]
        staircases.append(Staircase(kbar, unit, reach, max(len(centres) - 1, 1), steps, levels))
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
    given: Any = getattr(model, "representatives_", model.representatives)
    count = len(given) if np.ndim(given) else min(as_count(given, "representatives"), len(data))
    _check_size(len(data), count)
    if not hasattr(model, "representatives_"):
        model = clone(model).partial_fit(data, solve=False)
    centres = model.representatives_
    _check_size(len(data), len(centres))  # `grow` may have added some.
    return KBSF(centres, model.kernel, model.representative_kernel, model.discount).fit(data)


def _check_size(samples: int, representatives: int) -> None:
    if samples > MAX_SAMPLES or samples * representatives > MAX_PAIRS:
        raise InputError(
            f"The bounds take at most {MAX_SAMPLES:,} samples, and {MAX_PAIRS:.0e} pairs of a "
            f"sample and a representative. Pass fewer than these {samples:,}, such as data[::10]."
        )


def _compare(
    kernel: Kernel, samples: Transitions, ends: Floats, D: Floats, K: Floats
) -> tuple[Floats, float, Floats]:
    """Return one action's dissimilarities (ends, m), its |P - D K| and its r (ends,)."""
    dissimilarities, errors, rewards = np.empty(D.shape), np.empty(len(D)), np.empty(len(D))
    for start in range(0, len(ends), _BLOCK):
        block = slice(start, start + _BLOCK)
        P = weight_rows(kernel, ends[block], samples.states)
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
