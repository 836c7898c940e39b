"""Choose the settings of KBRL and KBSF from the samples alone.

The widths that predict Bellman targets best on held-out samples are a good start, but they do not
give the best policy. So each candidate's KBSF policy is also run on a regression model of the
samples, and a pattern search follows those returns. The model only judges: no policy uses it.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.data.transitions import Transitions
from kernelrl.kernels import Gaussian
from kernelrl.models.regression.actors import as_actor
from kernelrl.models.regression.ensemble import Assessment
from kernelrl.models.regression.samples import at_most
from kernelrl.smoothing.levels import Levels
from kernelrl.smoothing.settings import Settings
from kernelrl.smoothing.shaping import Potential
from kernelrl.solvers.policy_search.planner import Planner

__all__ = ["tune"]

_MOST_ROWS = 30_000
_SAMPLES_PER_REPRESENTATIVE, _REPRESENTATIVES = 20, (64, 500)
_BLUR, _BLURS = 0.5, (0.15, 1.5)
_LEVELS, _REACHES = (5, 3, 9), (1.3, 1.0, 2.0)  # for one component; the first are tried first
_PLAIN_STEPS, _SHAPED_STEPS = 2, 5
_HELD_OUT, _WIDEST = 1500, 6.0  # samples; and standard deviations
_FACTORS = 1.7, 1.3  # by which a width moves, in the first sweep and in later ones
_CLEAR = 1.0  # standard errors of a gain


class _Trial(NamedTuple):
    """`values` are the shaped ones at the samples' starts, and `targets` their Bellman targets."""

    settings: Settings
    values: Floats
    targets: Floats
    assessment: Assessment


def tune(
    planner: Planner,
    moves: int,
    seed: int,
    *,
    earlier: Settings | None = None,
    representatives: int | Floats | None = None,
    progress: Callable[[float], None] = lambda _: None,
) -> Settings:
    """Return the best settings for the planner's data, after up to `moves` moves of the search."""
    search = _Search(planner, seed)
    start = search.first
    if earlier is not None and (earlier.potential.periods == start.potential.periods).all():
        kept = {"widths": earlier.widths, "blur": earlier.blur, "potential": earlier.potential}
        trials = [search.run(start), search.run(replace(start, **kept))]  # type: ignore[arg-type]
    else:
        trials = [search.run(start)]
    for steps, shaping in (_PLAIN_STEPS, False), (_SHAPED_STEPS, True):
        trial = trials[0]
        for _ in range(steps):
            trials.append(trial := search.run(search.validated(trial, shaping)))
    best = max(trials, key=lambda trial: trial.assessment.score)
    best = search.climb(best, moves, progress)
    if representatives is not None:
        return replace(best.settings, representatives=representatives)
    return best.settings


class _Search:
    def __init__(self, planner: Planner, seed: int) -> None:
        self.planner, self.action_set = planner, planner.whitening.action_set
        rng = np.random.default_rng(seed)
        self.data = data = planner.data[at_most(_MOST_ROWS, np.arange(len(planner.data)), rng)]
        self.order = rng.permutation(len(data))
        self.spread = np.where(np.ptp(data.states, axis=0) > 0, data.states.std(axis=0), 1.0)
        count = int(np.clip(len(data) / _SAMPLES_PER_REPRESENTATIVE, *_REPRESENTATIVES))
        widths = self.spread * len(data) ** (-1 / (len(self.spread) + 4))  # Scott's rule
        self.levels = self._levels(_LEVELS[0], _REACHES[0])
        rest = self.levels, Potential.zero(data), planner.ensemble.discount, seed
        self.first = Settings(widths, _BLUR, count, *rest)

    def run(self, settings: Settings) -> _Trial:
        """Fit KBSF, and run its policy on the model."""
        data, prepared = self.data, settings.prepared(self.data)
        estimator = settings.kbsf(data).fit(prepared)
        [scores], [average] = settings.scores(estimator, data), estimator.policy_.scores
        values, ahead = (average(states).max(axis=1) for states in (data.states, data.next_states))
        targets = prepared.rewards + settings.discount * ahead * ~data.terminated
        assessment = self.planner.ensemble.assess(as_actor(scores, self.planner.whitening))
        return _Trial(settings, values, targets, assessment)

    def validated(self, trial: _Trial, shaping: bool) -> Settings:
        """Return the trial's settings with cross-validated widths, after `shaping` if asked."""
        settings, targets, states = trial.settings, trial.targets, self.data.states
        if shaping:
            settings = self._reshaped(trial)
            targets = targets - settings.potential(states) + trial.settings.potential(states)
        labels = settings.levels.labels(self.data.actions)[self.order]
        held = np.arange(len(labels)) < min(_HELD_OUT, len(labels) // 4)
        folds = [
            (self.order[own & held], self.order[own & ~held])
            for own in labels == np.unique(labels)[:, None]
            if (own & held).any() and (own & ~held).any()
        ]

        def error(widths: Floats) -> float:
            return _held_out_error(Gaussian(widths, self.data.periods), states, targets, folds)

        widths, least = settings.widths, error(settings.widths)
        for direction in self._directions():
            for step in _FACTORS[0] ** direction, _FACTORS[0] ** -direction:
                while self._allows(widths * step) and (new := error(widths * step)) < least:
                    widths, least = widths * step, new
        return replace(settings, widths=widths)

    def climb(self, best: _Trial, moves: int, progress: Callable[[float], None]) -> _Trial:
        """Take each move that clearly raises the return, and repeat it while it does."""
        left = moves
        for factor in *_FACTORS, _FACTORS[-1]:
            for alternatives in self._moves(factor):
                for move in alternatives:
                    origin = best
                    while left and self._differs(settings := move(best), best.settings):
                        trial, left = self.run(settings), left - 1
                        progress(1 - left / moves)
                        gain, error = trial.assessment.lead(best.assessment)
                        if not gain > _CLEAR * error:
                            break
                        best = trial
                    if best is not origin:
                        break
        return best

    def _moves(self, factor: float) -> Iterator[list[Callable[[_Trial], Settings]]]:
        """Yield groups of moves, of which one at most can help."""

        def scaling(name: str, step: Floats | float) -> Callable[[_Trial], Settings]:
            return lambda t: replace(t.settings, **{name: getattr(t.settings, name) * step})

        def choosing(count: int, reach: float) -> Callable[[_Trial], Settings]:
            levels = self._levels(count, reach)
            return lambda trial: replace(trial.settings, levels=levels)

        yield [scaling("blur", 1 / factor), scaling("blur", factor)]
        yield [self._reshaped]
        if self.action_set.ranged.any() and factor == _FACTORS[0]:
            for count, reach in (3, 1.5), (9, 1.15), (5, 1.0):
                yield [choosing(count, reach)]
        for direction in self._directions():
            yield [scaling("widths", factor**-direction), scaling("widths", factor**direction)]

    def _differs(self, new: Settings, old: Settings) -> bool:
        """Whether a move changes anything, and stays within the limits."""
        same = vars(new).items(), vars(old).items()
        changed = any(a is not b for (_, a), (_, b) in zip(*same, strict=True))
        return changed and self._allows(new.widths) and _BLURS[0] < new.blur < _BLURS[1]

    def _directions(self) -> list[Floats]:
        """Return all the widths together, and then each alone."""
        d = len(self.spread)
        return [np.ones(d), *np.eye(d)[np.ptp(self.data.states, axis=0) * (d > 1) > 0]]

    def _allows(self, widths: Floats) -> bool:
        ratios = widths / self.spread
        return bool(ratios.max() < _WIDEST and ratios.min() > 1e-3)

    def _reshaped(self, trial: _Trial) -> Settings:
        potential = trial.settings.potential.raised(self.data.states, trial.values)
        return replace(trial.settings, potential=potential)

    def _levels(self, count: int, reach: float) -> Levels:
        components = len(self.action_set.components)
        return Levels.of(self.action_set, self.data.actions, count * components, reach)


def _held_out_error(
    kernel: Gaussian, states: Floats, targets: Floats, folds: list[tuple[Array, Array]]
) -> float:
    total = 0.0
    for held, kept in folds:
        guesses = kernel.apply(states[held], states[kept], targets[kept], normalize=True)
        total += float(((guesses - targets[held]) ** 2).sum())
    return total
