"""Find a model's order, dead times and nonlinearity, by a greedy search over structures.

Starts for one structure are raced on their fitted loss. Structures are compared on held-out rows.
All scores are deviances, so a difference of a few units is chance.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache

import numpy as np

from kernelrl.models.state_space.estimation import restart_excess
from kernelrl.models.state_space.fitting import Fit, Problem
from kernelrl.models.state_space.loops import Run
from kernelrl.models.state_space.moves import MAX_ORDER, more_ridges, more_states, more_steps
from kernelrl.models.state_space.stability import Growth
from kernelrl.models.state_space.structure import Candidate
from kernelrl.models.state_space.subspace import MAX_DELAY, Subspace, poles_for, stabilised

__all__ = ["Search"]

Move = Callable[[Candidate, Run, np.random.Generator], list[Candidate]]

_MOVES: tuple[Move, ...] = more_ridges, more_states, more_steps
_PARAMETER, _RIDGE, _STEP, _DELAY = (
    2.0,
    4.0,
    1.0,
    3.0,
)  # charges; the last is for log(1 + dead time)
_PRIOR = 0.1  # of the prior's penalty, which marks models that lean on large, cancelling terms
_PERFECT = np.log(1e-8)
_CHANCE, _BEYOND_DOUBT = 4.0, 12.0
# With white errors each parameter raises the held-out deviance by 2 or a little more. Eight blocks
# measure that only roughly, so for a filtered model their figure is kept within these bounds.
_RISE = (2.0, 3.0)


class Search:
    """A search on one problem, for filtered models or for free-running ones."""

    def __init__(self, problem: Problem, filtered: bool, rng: np.random.Generator) -> None:
        self.problem, self.filtered, self.rng = problem, filtered, rng

    def branch(self) -> "Search":
        """Return a search with random numbers and a budget of its own."""
        return Search(self.problem.weighted(1.0), self.filtered, self.rng.spawn(1)[0])

    def merit(self, fit: Fit) -> float:
        """Return the held-out deviance, with charges for complexity; less is better."""
        rise = self.problem.evidence * (fit.held_out - fit.loss) if fit.sound else np.inf
        charges = _RIDGE * fit.model.rank + _STEP * len(fit.model.dynamics.weights)
        return self._score(fit) + rise + charges + _PRIOR * fit.penalty

    def _score(self, fit: Fit) -> float:
        charges = _PARAMETER * fit.freedom + _DELAY * np.log1p(fit.model.delays).sum()
        return float(self.problem.evidence * fit.loss + charges)

    def distinct(self, fits: Iterable[Fit]) -> list[Fit]:
        """Return the different fits in the order of merit."""
        kept: dict[float, Fit] = {}
        for fit in sorted(fits, key=self.merit):
            kept.setdefault(round(fit.loss, 4), fit)
        return list(kept.values())

    def ranked(self, fits: list[Fit]) -> list[Fit]:
        """Do the same, after taking the errors' correlation time from the closest fit."""
        if (closest := min(fits, key=lambda fit: fit.held_out)).sound:
            self.problem.correlation = self.problem.correlation_of(closest)
        return self.distinct(fits)

    def linear(self, guesses: list[tuple[int, ...]], budget: float) -> list[Fit]:
        """Return linear models of rising order, ranked. The last guess of dead times is kept too.

        The order rises until two more states have not helped, or the budget is spent.
        """
        records, fits, last = self.problem.records, list[Fit](), list[Fit]()

        @cache
        def subspaces(delays: tuple[int, ...]) -> list[Subspace]:
            every = [Subspace(records, delays, pole) for pole in poles_for(records)]
            return sorted(every, key=lambda subspace: subspace.loss)[:2]

        def best_for(order: int, delays: tuple[int, ...]) -> Fit:
            starts = [subspace.model(order) for subspace in subspaces(delays)]
            starts = [s.with_drifts(0.01) if self.filtered else stabilised(s) for s in starts]
            for fit in last:
                starts += self._starts(more_states, fit) if fit.model.delays == delays else []
            return self._race(starts, 10)

        for order in range(1, MAX_ORDER + 1):
            options = dict.fromkeys([fit.model.delays for fit in last] + guesses)
            latest = {delays: best_for(order, delays) for delays in options}
            best = self.validated(self._retimed(min(latest.values(), key=self._score)))
            fits = self.ranked([*fits, best, self.validated(latest[guesses[-1]])])
            last = [best] if best.sound else []
            spent = self.problem.work > budget and order > records.readings.shape[1] + 1
            if spent or (fits[0].sound and order >= fits[0].model.order + 2):
                break
        return fits

    def grown(self, fit: Fit, budget: float, moves: tuple[Move, ...] = _MOVES) -> list[Fit]:
        """Add ridge functions, states and steps while they pay and the budget lasts.

        Return the fits on the way. Nothing else is tried until a first ridge function has paid.
        """
        path, failures, turn = [], 0, 0
        while failures <= len(moves) and self.problem.work < budget and fit.loss > _PERFECT:
            move, turn, failures = moves[turn % len(moves)], turn + 1, failures + 1
            self.problem.correlation = self.problem.correlation_of(fit)
            if not (fit.model.rank or move is more_ridges):
                continue
            rival = self._race(starts, 15) if (starts := self._starts(move, fit)) else fit
            if self._score(rival) < self._score(fit):
                rival = self._continued(rival, 30) if move is more_steps else self._retimed(rival)
                rival = self.validated(rival)
                if self.merit(rival) < self.merit(fit) - _CHANCE:
                    fit, failures = rival, 0
                path += [rival] if fit.model.rank else []
        return path

    def validated(self, fit: Fit) -> Fit:
        """Return a fit with its held-out loss, which for a free run includes finding its state."""
        if not fit.sound:
            return fit
        held_out = self.problem.held_out_loss(fit)
        if self.filtered:
            bounds = fit.loss + np.multiply(_RISE, fit.freedom / self.problem.evidence)
            return replace(fit, held_out=np.clip(held_out, *bounds))
        excess = restart_excess(self.problem, fit) * np.exp(fit.loss - held_out)
        return replace(fit, held_out=held_out + np.log1p(excess))

    def polished(self, model: Candidate) -> Fit:
        """Fit one start to the end, and validate it."""
        return self.validated(self.problem.fit(model, 30))

    def tamed(self, fit: Fit) -> Fit:
        """Return a stable or integrating plant instead, unless the records call for growth."""
        rows = self.problem.records.lengths.max()

        def grows(fit: Fit) -> float:
            return Growth(fit.model.order, rows).penalty(fit.model.dynamics, fit.run.mean_kernels)

        held = replace(fit.model, stable=True)
        if grows(fit) < 1:
            return replace(fit, model=held)
        rival = self.polished(held)
        as_good = self._score(rival) < self._score(fit) + _BEYOND_DOUBT
        return rival if as_good and grows(rival) < _BEYOND_DOUBT else fit

    def _starts(self, move: Move, fit: Fit) -> list[Candidate]:
        model = fit.model.whitened(fit.run)
        return move(model, self.problem.run(model), self.rng)

    def _race(self, models: list[Candidate], iterations: int) -> Fit:
        """Fit several starts by successive halving, and the winner for so many more iterations."""
        fits = [self.problem.fit(model, 4) for model in models]
        while len(fits := sorted(fits, key=self._score)[: -(-len(fits) // 3)]) > 1:
            fits = [self._continued(fit, 6) for fit in fits]
        return self._continued(fits[0], iterations)

    def _continued(self, fit: Fit, iterations: int) -> Fit:
        """Fit further, in the basis for which the nonlinearity's prior is meant."""
        if not fit.sound:
            return fit
        model = fit.model.whitened(fit.run) if fit.model.rank else fit.model
        return self.problem.fit(model, iterations, fit.damping)

    def _retimed(self, fit: Fit) -> Fit:
        """Shift each dead time for as long as that helps, in strides that double."""
        longest = min(MAX_DELAY, self.problem.records.lengths.max() // 4)
        unit, first, tried = 1 + int(self.problem.correlation / 20), fit, {fit.model.delays}
        for j in range(len(fit.model.delays) if fit.sound else 0):
            strides = [-unit, unit]
            while strides:
                stride, delays = strides.pop(), list(fit.model.delays)
                delays[j] = int(np.clip(delays[j] + stride, 0, longest))
                if tuple(delays) not in tried:
                    tried.add(tuple(delays))
                    rival = self.problem.fit(replace(fit.model, delays=tuple(delays)), 4, 1e-6)
                    if self._score(rival) < self._score(fit):
                        fit, strides = rival, [-unit, unit, 2 * stride]
        return self._continued(fit, 15) if fit is not first or fit.model.rank else fit
