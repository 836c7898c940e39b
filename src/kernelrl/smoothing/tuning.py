"""Choose the settings of KBRL and KBSF from the samples alone.

The widths that predict Bellman targets best on held-out samples are a good start, but they do not
give the best policy. So each candidate's KBSF policy is also run on a regression model of the
samples, and a pattern search follows those returns. They also give the shaping potential.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.data.transitions import Transitions
from kernelrl.kernels import Gaussian
from kernelrl.models.regression.actors import as_actor
from kernelrl.models.regression.ensemble import Assessment
from kernelrl.models.regression.samples import at_most
from kernelrl.smoothing.kbrl import KBRL
from kernelrl.smoothing.kbsf import KBSF
from kernelrl.smoothing.levels import Levels, Spacing
from kernelrl.smoothing.settings import Settings
from kernelrl.smoothing.shaping import Potential
from kernelrl.solvers.policy_search.effort import Effort
from kernelrl.solvers.policy_search.planner import Planner

__all__ = ["best_kbrl", "judging_effort", "tune"]

_MOST_ROWS, _HELD_OUT, _RETURNS = 16_000, 1500, 6000
_SAMPLES_PER_REPRESENTATIVE, _REPRESENTATIVES = 20, (64, 500)
_BLUR, _BLURS = 0.5, (0.15, 1.5)
_WIDTHS = 1e-3, 6.0  # their limits, in standard deviations
_SPACINGS = Spacing(5, 1.3, 0.3), Spacing(3, 1.5, 0.0), Spacing(9, 1.15, 0.3), Spacing(5, 1.0, 0.3)
_WIDE = 2.0  # times Scott's rule, for a second start: a choice needs less detail than a value
_KBRL_WIDTHS = 1.0, 1.6, 2.5
_PLAIN_STEPS, _SHAPED_STEPS = 2, 3  # of cross-validation, each on the last one's targets
_FACTORS = 1.7, 1.3, 1.3  # by which a width moves, in each sweep of the search


class _Trial(NamedTuple):
    """`targets` are the samples' Bellman targets, in shaped rewards."""

    settings: Settings
    targets: Floats
    assessment: Assessment


#: Maps the best trial so far to other settings, or to None if there are none that way.
_Move = Callable[[_Trial], Settings | None]


def judging_effort(samples: int) -> Effort:
    """Return the sizes of a planner whose one model is to judge many candidates."""
    return Effort.for_log(min(samples, _MOST_ROWS))._replace(members=1)


def tune(
    planner: Planner,
    moves: int,
    seed: int,
    earlier: Settings | None = None,
    progress: Callable[[float], None] = lambda _: None,
) -> Settings:
    """Return the best settings for the planner's data, after up to `moves` moves of the search."""
    search = _Search(planner, seed)
    wide = replace(search.first, widths=_WIDE * search.first.widths)
    trials = [search.run(search.first), search.run(wide)]
    if earlier is not None and (earlier.potential.periods == planner.data.periods).all():
        count = search.first.representatives
        trials.append(search.run(replace(earlier, representatives=count)))
    for steps, shaping in (_PLAIN_STEPS, False), (_SHAPED_STEPS, True):
        trial = trials[0]
        for _ in range(steps):
            trials.append(trial := search.run(search.validated(trial, shaping)))
    best = search.climb(max(trials, key=lambda trial: trial.assessment.score), moves, progress)
    return replace(best.settings, returns=search.returns(best))


def best_kbrl(planner: Planner, settings: Settings, data: Transitions) -> tuple[Settings, KBRL]:
    """Fit KBRL with KBSF's settings. It lacks the second smoothing, so try it wider as well."""
    prepared, fits = settings.prepared(data), []
    for factor in _KBRL_WIDTHS:
        wider = replace(settings, widths=factor * settings.widths)
        estimator = wider.kbrl().fit(prepared)
        fits.append((_assess(planner, wider, estimator, data).score, wider, estimator))
        if len(fits) > 1 and fits[-1][0] <= fits[-2][0]:
            break
    return max(fits, key=lambda fit: fit[0])[1:]


def _assess(
    planner: Planner, settings: Settings, estimator: KBRL | KBSF, data: Transitions
) -> Assessment:
    actor = as_actor(settings.interpolant(estimator, data), planner.whitening)
    return planner.ensemble.assess(actor)


class _Search:
    def __init__(self, planner: Planner, seed: int) -> None:
        self.planner, self.action_set = planner, planner.whitening.action_set
        rng = np.random.default_rng(seed)
        self.data = data = planner.data[at_most(_MOST_ROWS, np.arange(len(planner.data)), rng)]
        self.order, varies = rng.permutation(len(data)), np.ptp(data.states, axis=0) > 0
        self.spread, d = np.where(varies, data.states.std(axis=0), 1.0), len(varies)
        #: All the widths together, and then each alone.
        self.directions = [np.ones(d), *np.eye(d)[varies & (d > 1)]]
        count = int(np.clip(len(data) / _SAMPLES_PER_REPRESENTATIVE, *_REPRESENTATIVES))
        widths = self.spread * len(data) ** (-1 / (d + 4))  # Scott's rule
        rest = self._levels(_SPACINGS[0]), Potential.zero(data), planner.ensemble.discount, seed
        self.first = Settings(widths, _BLUR, count, *rest)

    def run(self, settings: Settings) -> _Trial:
        """Fit KBSF, and run its policy on the model."""
        data, prepared = self.data, settings.prepared(self.data)
        estimator = settings.kbsf(data).fit(prepared)
        [average] = estimator.policy_.scores
        ahead = average(data.next_states).max(axis=1) * ~data.terminated
        targets = prepared.rewards + settings.discount * ahead
        return _Trial(settings, targets, _assess(self.planner, settings, estimator, data))

    def returns(self, trial: _Trial) -> tuple[Floats, Floats]:
        """Return states of a trial's runs, and what the runs earned from there."""
        runs, whitening = trial.assessment, self.planner.whitening
        rows = at_most(_RETURNS, np.arange(len(runs.values)), np.random.default_rng(0))
        earned = whitening.values(runs.values[rows], trial.settings.discount)
        return whitening.states(runs.visited[rows]), earned

    def validated(self, trial: _Trial, shaping: bool) -> Settings:
        """Return the trial's settings with cross-validated widths, after `shaping` if asked."""
        settings, states = self._reshaped(trial) if shaping else trial.settings, self.data.states
        targets = trial.targets + trial.settings.potential(states) - settings.potential(states)
        labels = settings.levels.labels(self.data.actions)[self.order]
        held = np.arange(len(labels)) < min(_HELD_OUT, len(labels) // 4)
        folds = [
            (self.order[own & held], self.order[own & ~held])
            for own in labels == np.unique(labels)[:, None]
            if (own & held).any() and (own & ~held).any()
        ]
        least = _held_out_error(settings.kernel, states, targets, folds)
        for direction in self.directions:
            for step in _FACTORS[0] ** direction, _FACTORS[0] ** -direction:
                while other := self._widened(settings, step):
                    if not (error := _held_out_error(other.kernel, states, targets, folds)) < least:
                        break
                    settings, least = other, error
        return settings

    def climb(self, best: _Trial, moves: int, progress: Callable[[float], None]) -> _Trial:
        """Take each move that raises the return by a standard error, for as long as it does."""
        left = moves
        for alternatives in self._moves():
            origin = best
            for move in alternatives:
                while left and (settings := move(best)):
                    trial, left = self.run(settings), left - 1
                    progress(1 - left / moves)
                    gain, error = trial.assessment.lead(best.assessment)
                    if not gain > error:
                        break
                    best = trial
                if best is not origin:
                    break
        return best

    def _moves(self) -> Iterator[Sequence[_Move]]:
        """Yield groups of moves, of which one at most can help."""

        def widen(step: Floats) -> _Move:
            return lambda trial: self._widened(trial.settings, step)

        for factor in _FACTORS:
            yield [partial(_blurred, 1 / factor), partial(_blurred, factor)]
            yield [self._reshaped]
            if self.action_set.ranged.any() and factor == _FACTORS[0]:
                yield from ([partial(_with_levels, self._levels(each))] for each in _SPACINGS[1:])
            for direction in self.directions:
                yield [widen(factor**-direction), widen(factor**direction)]

    def _widened(self, settings: Settings, step: Floats) -> Settings | None:
        ratios = settings.widths * step / self.spread
        allowed = ratios.min() > _WIDTHS[0] and ratios[step > 1].max(initial=0) < _WIDTHS[1]
        return replace(settings, widths=settings.widths * step) if allowed else None

    def _reshaped(self, trial: _Trial) -> Settings:
        potential = trial.settings.potential.fitted(*self.returns(trial))
        return replace(trial.settings, potential=potential)

    def _levels(self, spacing: Spacing) -> Levels:
        return Levels.of(self.action_set, self.data.actions, spacing)


def _blurred(factor: float, trial: _Trial) -> Settings | None:
    blur = factor * trial.settings.blur
    return replace(trial.settings, blur=blur) if _BLURS[0] < blur < _BLURS[1] else None


def _with_levels(levels: Levels, trial: _Trial) -> Settings | None:
    return None if levels is trial.settings.levels else replace(trial.settings, levels=levels)


def _held_out_error(
    kernel: Gaussian, states: Floats, targets: Floats, folds: list[tuple[Array, Array]]
) -> float:
    total = 0.0
    for held, kept in folds:
        guesses = kernel.apply(states[held], states[kept], targets[kept], normalize=True)
        total += float(((guesses - targets[held]) ** 2).sum())
    return total
