"""Predictors for a plant that integrates, fitted as `predict` runs them.

An integrator keeps any error in its first state. A fit of one long run chooses that state with
hindsight, and a filter never needs it. So these fits run from many starts to the records' ends
(multiple shooting), and each first state must also explain the readings of its opening.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.compute.threads import parallel_map
from kernelrl.models.state_space.estimation import Predictor, predictor_of, together
from kernelrl.models.state_space.fitting import Problem
from kernelrl.models.state_space.records import OPENING, Records
from kernelrl.models.state_space.validation import FOLDS, HeldOut, period_of, quarters_of

__all__ = ["LongRunners", "long_runners"]

_STARTS = 7  # that are fitted, besides each record's own. As many more only test.
_GOLDEN = (np.sqrt(5) - 1) / 2  # spaces starts so that they miss the period of any test signal
_BETTER = 2 * np.log(1.2)  # the fall in loss that earns a model more parts


class LongRunners(NamedTuple):
    """The predictors to average, the linear one, and their runs on rows that refits did not see."""

    members: list[Predictor]
    linear: Predictor
    held_out: HeldOut


def long_runners(
    records: Records, starts: list[Predictor], rivals: list[Predictor]
) -> LongRunners | None:
    """Refit the most promising of some filtered models, if they then clearly beat the rivals.

    A long run holds too few independent errors to choose a rank, so one of each is averaged.
    """
    shooting = _Shooting(records)
    before = {start: shooting.loss([start]) for start in starts}
    ranked = sorted(starts, key=before.__getitem__)
    noise = np.min([start.noise.diagonal() for start in starts], axis=0)

    def best_of(options: list[Predictor]) -> tuple[Predictor, float]:
        """Refit the first; and the second too, if a poor minimum left the first worse off."""
        losses = {}
        for start in options[:2]:
            shot = shooting.refitted(start, noise, 30)
            losses[shot] = shooting.loss([shot])
            if losses[shot] <= before[start]:
                break
        return min(losses.items(), key=lambda pair: pair[1])

    straight, linear, least = [each for each in ranked if not each.model.rank], None, np.inf
    for order in sorted({each.model.order for each in straight}):
        shot, loss = best_of([each for each in straight if each.model.order == order])
        if loss < least - _BETTER:
            linear, least = shot, loss
        elif linear and order > linear.model.order + len(noise):
            break
    if not linear:
        return None
    ranks = sorted({each.model.rank for each in ranked} - {0})
    shots = parallel_map(best_of, [[s for s in ranked if s.model.rank == rank] for rank in ranks])
    members = [shot for shot, loss in shots if loss < least - _BETTER] or [linear]
    if shooting.loss(members) >= shooting.loss(rivals) - _BETTER:
        return None
    return LongRunners(members, linear, _held_out(records, members, linear, noise))


class _Shooting:
    """Overlapping runs through standardised records."""

    def __init__(self, records: Records) -> None:
        self.records, self.spans = records, _to_the_ends(records, _STARTS)
        self.runs = records.select(self.spans)
        self.tests = records.select(_to_the_ends(records, 2 * _STARTS))

    @np.errstate(all="ignore")
    def loss(self, predictors: list[Predictor]) -> float:
        """Return the log of the mean e² of their averaged free runs."""
        errors = self.tests.readings - _free_runs(predictors, self.tests)
        scored = self.tests.past(OPENING)[:, None] & ~np.isnan(self.tests.readings)
        loss = np.log(_mean_squares(errors, scored)).mean()
        return float(loss) if loss < np.inf else np.inf

    def refitted(self, start: Predictor, noise: Floats, iterations: int) -> Predictor:
        """Refit a plant whose one-step errors have these variances. If that fails, it stays."""
        states = start.run(self.records).regressors[self.spans[:, 0], : start.model.order]
        model = replace(start.model.unfiltered(), initial=np.ascontiguousarray(states))
        waited = max(model.delays)
        plain = Problem(self.runs, self.runs.past(waited + 1).astype(float))
        fit = plain.fit(model, 5)  # As if errors were white, or the prior would undo the start.
        for _ in range(2):
            if not fit.sound:
                break
            plain.correlation = plain.correlation_of(fit)
            # An opening's errors should be as small as the noise, and independent.
            excess = np.exp(np.log(_mean_squares(fit.errors, plain.scored) / noise).mean())
            weight = max(1, plain.correlation * excess)
            pinned = plain.weighted(np.where(self.runs.past(waited + OPENING), 1, weight))
            pinned.correlation *= pinned.evidence / plain.evidence
            fit = pinned.fit(fit.model, iterations // 2)
        return predictor_of(plain, fit) if fit.sound else start


def _held_out(
    records: Records, members: list[Predictor], linear: Predictor, noise: Floats
) -> HeldOut:
    """Cut each quarter of the rows out in turn, refit on the rest, and run through the records.

    An integrator keeps its errors, so the result is one run of each record: a quarter comes from
    the refit that did not see it, and inherits the error with which the one before ended.
    """
    quarters = quarters_of(records, period := period_of(records))
    cuts = np.union1d(records.starts, np.flatnonzero(np.diff(quarters)) + 1)
    pieces, folds = np.column_stack([cuts[:-1], cuts[1:]]), quarters[cuts[:-1]]

    def test(fold: int) -> list[Floats]:
        shooting = _Shooting(records.select(pieces[(folds != fold) & (np.diff(cuts) > 4)]))
        refits = {each: shooting.refitted(each, noise, 10) for each in {*members, linear}}
        groups = [refits[each] for each in members], [refits[linear]]
        return [_free_runs(group, records) for group in groups]

    runs = np.array(parallel_map(test, range(FOLDS)))
    joined = np.empty_like(runs[0])
    kept = np.array([_persistence(each, period // FOLDS) for each in (members[0], linear)])[:, None]
    for (first, end), fold in zip(pieces, folds, strict=True):
        joined[:, first:end] = runs[fold, :, first:end]
        if records.ages[first]:
            joined[:, first:end] += kept * (joined[:, [first - 1]] - runs[fold][:, [first - 1]])
    joined[:, ~records.past(OPENING)] = np.nan
    firsts, openings = records.starts[:-1], np.minimum(OPENING, records.lengths // 4)
    return HeldOut(np.column_stack([firsts, firsts + openings, records.starts[1:]]), *joined)


def _persistence(predictor: Predictor, rows: int) -> Floats:
    """Return the share of an error in each sensor that is left after so many rows."""
    response = predictor.step_response(2 * rows + 1)
    early, late = np.linalg.norm(np.diff(response[::rows], axis=0), axis=2)
    return np.minimum(late / (early + 1e-300), 1)


def _to_the_ends(records: Records, count: int) -> Array:
    """Return pairs (first row, end), from each record's start and from up to `count` other rows."""
    others = (np.arange(1, 1 + count) * _GOLDEN % 1 * len(records)).astype(int)
    firsts = np.union1d(records.starts[:-1], others)
    ends = records.starts[np.searchsorted(records.starts, firsts, side="right")]
    kept = (records.ages[firsts] == 0) | (ends - firsts > 4 * OPENING)
    return np.column_stack([firsts, ends])[kept]


def _free_runs(predictors: list[Predictor], records: Records) -> Floats:
    """Return the averaged predictions that the records' openings alone give."""
    openings = np.where(records.past(OPENING)[:, None], np.nan, records.readings)
    return together([p.run(replace(records, readings=openings)).predictions for p in predictors])


def _mean_squares(errors: Floats, scored: Array) -> Floats:
    return (np.where(scored, errors, 0) ** 2).sum(axis=0) / (scored.sum(axis=0) + 1e-9) + 1e-12
