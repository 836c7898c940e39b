"""Test what a log can show: residual tests for memory and drift, and a test of excitation.

Each test regresses something on more columns than a model of the present step has, and asks how
much more of its variance they explain on held-out runs of rows.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.linalg import cho_factor, cho_solve, eigh

from kernelrl.checks import Array, Floats
from kernelrl.laws.actions import ActionSet
from kernelrl.models.regression.confounding import futile_feedback
from kernelrl.models.regression.expansion import Expansion, products
from kernelrl.models.regression.lags import DEPTHS, ages, with_lags
from kernelrl.models.regression.samples import Samples

__all__ = ["Diagnosis", "at_limits", "diagnose", "held_out_errors"]

_FOLDS, _RUNS, _LONGEST_RUN = 4, 64, 200
_LEAST_ROWS, _MOST_ROWS = 100, 12_000
_ROWS_PER_COLUMN, _MOST_LAGS = 12, 160
_WARM_UP = 3  # steps, before which the lags are mostly guesses
# What earlier rows or the time must explain: of the residuals, and of the increments themselves.
_OF_RESIDUALS, _OF_INCREMENTS = 0.003, 0.005
_TRACE = 0.2
_BY_CHANCE = 8.0  # over the number of rows
_LEAST_EXCITATION = 10.0  # rows' worth of actions that are independent of what went before
_LEAST_NOISE = 1e-3  # of the increments' variance: a model's own error, on a plant without noise
_PERSISTS = 0.02  # of what the state leaves of an action, which earlier rows must explain
_LIMIT_HITS = 3
_CENTRES = 64


class Diagnosis(NamedTuple):
    """What the tests found.

    Attributes:
        depth: the stages of lags that help to predict a step; 0 if the state is enough.
        drifts: the plant changes over the log.
        unexcited: the positions of the action's components whose effect is not identified.
        remembers: the log's own actions depend on earlier rows, as a PI controller's do.
        confounded: the positions of those that seem to offset a load that is not logged.
        surging: a state whose spikes were set aside, though they may be real.
    """

    depth: int = 0
    drifts: bool = False
    unexcited: tuple[int, ...] = ()
    remembers: bool = False
    confounded: tuple[int, ...] = ()
    surging: str | None = None

    def findings(self, action_names: Sequence[str]) -> list[str]:
        """Say why no model of this log can be relied on. Each sentence begins in lower case."""
        names, suspects = (
            " and ".join(action_names[i] for i in each)
            for each in (self.unexcited, self.confounded)
        )
        given = "the state and earlier rows" if self.remembers else "the state"
        found = {
            f"the log does not show the effect of {names}, which follows from {given}. Log again "
            "with a small random signal added to it.": self.unexcited,
            f"the log has feedback on {suspects}, which by the log itself does no good, and the "
            "action also follows something slow that is not in the log. If the operator offset a "
            "hidden load, the log misleads about what the action does. Log the load as a signal, "
            "or add random steps of about a tenth of the range to the action.": self.confounded,
            "earlier rows predict a step better than the state alone does, so the state is "
            "incomplete (a hidden state, dead time or sensor noise). Add what is missing, such as "
            "an earlier reading or the action before.": self.depth,
            "the plant changes over the log. Fit its latest part, or add what changes to the "
            "state.": self.drifts,
            f"the spikes of {self.surging} were set aside, but they show in the rewards and may be "
            "real. If they are faults, remove those rows. If not, the policy knows nothing of "
            "them, and may be much worse than the log.": self.surging,
        }
        return [text for text, failed in found.items() if failed]


def diagnose(
    samples: Samples,
    action_set: ActionSet,
    predict: Callable[[Array, Array], Array],
    rng: np.random.Generator,
    times: Array,
) -> Diagnosis:
    """Test samples that come episode by episode, and were logged in the order of `times`.

    `predict(outcomes, rows)` gives a model's guesses of those rows' increments and rewards.
    """
    age, going = ages(samples), ~samples.terminated
    warm = going & (age >= min(_WARM_UP, max(1, np.median(age))))
    sequential = warm.sum() >= max(_LEAST_ROWS, 0.2 * going.sum())
    rows = np.flatnonzero(warm if sequential else going)
    rows = rows[np.arange(len(rows)) // _LONGEST_RUN % (1 + len(rows) // _MOST_ROWS) == 0]
    if len(rows) < _LEAST_ROWS:
        return Diagnosis()
    width = samples.inputs.shape[1]
    room = min(len(rows) // _ROWS_PER_COLUMN, max(_MOST_LAGS, width)) * sequential
    depths = [0, *(depth for depth in DEPTHS if depth * width <= room)]
    chosen = with_lags(samples, depths[-1])[rows]
    outcomes = np.column_stack([chosen.increments, chosen.rewards])
    residuals = outcomes - predict(outcomes, rows)
    residuals = residuals.clip(*np.quantile(residuals, [0.005, 0.995], axis=0))

    affine = np.column_stack([np.ones(len(rows)), chosen.inputs])
    counts = [1 + width * (1 + depth) for depth in depths]
    history = np.hstack([affine, chosen.lags])
    errors = held_out_errors(history, residuals, counts)
    best = _simplest(errors, len(rows))
    present, past, count = _unexplained_actions(chosen, action_set, depths, rng)
    remembers = bool((present > 2 * past + 0.005).any())
    # Actions with a slow part of their own soak up a slow load, and leave only a trace of it.
    best *= _matters(errors[0], errors[best], outcomes, _TRACE if remembers else 1.0)

    time = np.linspace(-1, 1, len(rows))[times[rows].argsort().argsort(), None]
    columns = np.hstack([history[:, : counts[best]], affine * time, affine * (time**2 - 1 / 3)])
    steady, *trends = held_out_errors(columns, residuals, counts[best] + np.arange(3) * (1 + width))
    drifts = _matters(steady, trends[_simplest(np.array(trends), len(rows))], outcomes)

    d = chosen.increments.shape[1]
    noise = np.trace(errors[best, :d, :d]) / (chosen.increments.var(axis=0).sum() + 1e-30)
    excitation = count * past / np.clip(noise, _LEAST_NOISE, 1)
    unexcited = excitation < _LEAST_EXCITATION
    # A hidden load leaves noise in the steps, and something slow in the actions.
    slow = present > past * (1 + _PERSISTS + _BY_CHANCE / count)
    suspect = ~unexcited & slow & (noise > _LEAST_NOISE)
    if suspect.any():
        futile = futile_feedback(chosen, depths[best], rng) & action_set.ranged
        suspect &= futile[action_set.table[:, 0]]
    return Diagnosis(depths[best], drifts, _positions(unexcited), remembers, _positions(suspect))


def _positions(flags: Array) -> tuple[int, ...]:
    return tuple(np.flatnonzero(flags).tolist())


def held_out_errors(columns: Array, targets: Array, counts: Sequence[int] | Array) -> Floats:
    """Return the cross-validated error covariances (len(counts), c, c) of nested least squares.

    Each fit uses the first `count` of the columns. Neighbouring steps are alike, so the folds are
    made of runs of rows.
    """
    both, p = np.hstack([columns, targets], dtype=float), columns.shape[1]
    fold = np.arange(len(both)) // np.clip(len(both) // _RUNS, 1, _LONGEST_RUN) % _FOLDS
    grams = [part.T @ part for part in (both[fold == i] for i in range(_FOLDS))]
    errors = np.zeros((len(counts), targets.shape[1], targets.shape[1]))
    for held in grams:
        rest = sum(grams) - held
        upper, _ = cho_factor(rest[:p, :p] + 1e-8 * len(both) * np.eye(p))
        for error, q in zip(errors, counts, strict=True):
            miss = np.eye(len(held))[:, p:]
            miss[:q] = -cho_solve((upper[:q, :q], False), rest[:q, p:])
            error += miss.T @ held @ miss
    return errors / len(both)


def at_limits(actions: Array, action_set: ActionSet) -> Array:
    """Return 1 or -1 where a continuous action is at an extreme that it meets often, and else 0."""
    high, low = actions >= actions.max(axis=0) - 1e-4, actions <= actions.min(axis=0) + 1e-4
    high, low = (hits & (hits.sum(axis=0) >= _LIMIT_HITS) for hits in (high, low))
    return action_set.ranged * (1 * high - low)


def _simplest(errors: Floats, rows: int) -> int:
    """Return the position of the first error covariance that is about as small as any."""
    sizes = np.linalg.slogdet(errors + 1e-6 * np.trace(errors[0]) * np.eye(errors.shape[1]))[1]
    return int(np.argmax(sizes <= sizes.min() + 2 / rows))


def _matters(before: Floats, after: Floats, outcomes: Array, scale: float = 1.0) -> bool:
    """Return whether in any direction the error covariance fell by enough to matter."""
    spread = np.cov(outcomes.T)
    spread[-1, -1] = max(spread[-1, -1], 1.0)  # A reward's errors count against a typical reward.
    spread += 1e-6 * np.trace(spread) * np.eye(len(spread))
    share = scale * _OF_RESIDUALS + _BY_CHANCE * scale**0.5 * len(spread) / len(outcomes)
    bars = share * before, scale * _OF_INCREMENTS * spread
    axis = eigh(before - after, sum(bars))[1][:, -1]
    return all(axis @ (before - after - bar) @ axis > 0 for bar in bars)


def _unexplained_actions(
    samples: Samples, action_set: ActionSet, depths: Sequence[int], rng: np.random.Generator
) -> tuple[Floats, Floats, int]:
    """Return the shares of each component's variance that the state, and all the past, leave.

    Also returns from how many rows. Saturated ones are left out: they hide the law.
    """
    free = np.flatnonzero(~at_limits(samples.actions, action_set).any(axis=1))
    samples = samples[free] if len(free) >= _LEAST_ROWS else samples
    points, d = samples.points, samples.increments.shape[1]
    centres = min(_CENTRES, len(samples) // _ROWS_PER_COLUMN)
    basis = Expansion.over(points, np.eye(d), centres, rng, overlap=1.6, pairs=products(d, d))
    features, lags = basis.features(points).T, samples.inputs.shape[1] * np.array(depths)
    errors = np.minimum(
        *(
            held_out_errors(
                np.hstack([f, samples.lags]), samples.actions, f.shape[1] + lags
            ).diagonal(axis1=1, axis2=2)
            for f in (features[:, : 1 + d], features)
        )
    )
    firsts = action_set.table[:, 0]
    errors = np.add.reduceat(errors, firsts, axis=1)
    variances = np.add.reduceat(samples.actions.var(axis=0, dtype=float), firsts)
    shares = np.divide(errors, variances, out=np.ones_like(errors), where=variances > 0)
    return shares[0], shares.min(axis=0), len(samples)
