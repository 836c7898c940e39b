"""Find a model's order, dead times and nonlinearity, by a greedy search over structures."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache

import numpy as np

from kernelrl.checks import Floats
from kernelrl.models.state_space.estimation import restart_excess
from kernelrl.models.state_space.fitting import Fit, Problem
from kernelrl.models.state_space.stability import growth
from kernelrl.models.state_space.structure import Candidate
from kernelrl.models.state_space.subspace import MAX_DELAY, Subspace, poles_for, stabilised

__all__ = ["Search"]

MAX_ORDER, MAX_RANK, MAX_STEPS = 10, 6, 64
_MOST_RISE = 6.0
_MARGIN = 4.0
STARTS, RIDGE = 6, 8.0
PENALTY, CHARGE = 2.0, 1.0
LOG = lambda *a: None


class Search:
    """One search on one problem, for filtered models or for free-running ones."""

    LOG = lambda *a: None

    def __init__(self, problem: Problem, filtered: bool, rng: np.random.Generator) -> None:
        self.problem, self.filtered, self.rng = problem, filtered, rng

    def score(self, fit: Fit) -> float:
        """Return an information criterion; less is better."""
        return (
            self.problem.evidence * fit.loss
            + PENALTY * fit.freedom
            + 3 * np.log1p(fit.model.delays).sum()
        )

    def merit(self, fit: Fit) -> float:
        """Return the held-out deviance, with a charge for each parameter; less is better."""
        return (
            self.problem.evidence * fit.held_out
            + CHARGE * fit.freedom
            + 0.1 * fit.penalty
            + RIDGE * fit.model.rank
        )

    def distinct(self, fits: Iterable[Fit]) -> list[Fit]:
        """Return the different fits, best first."""
        return sorted({round(fit.loss, 4): fit for fit in fits}.values(), key=self.merit)

    def ranked(self, fits: Iterable[Fit]) -> list[Fit]:
        """Do the same, after taking τ from the closest fit."""
        fits = list(fits)
        if np.isfinite((closest := min(fits, key=lambda fit: fit.held_out)).loss):
            self.problem.correlation = self.problem.correlation_of(closest)
        return self.distinct(fits)

    def branch(self) -> "Search":
        """Return a search with random numbers and a budget of its own."""
        return Search(self.problem.weighted(1.0), self.filtered, self.rng.spawn(1)[0])

    def validated(self, fit: Fit) -> Fit:
        """Return a fit with its held-out loss, which for a free run includes finding its state."""
        fit = self.problem.validated(fit)
        if not np.isfinite(fit.held_out):
            return fit
        if (
            self.filtered
        ):  # Errors that are nearly white cannot rise by much more than 2 a parameter.
            most = fit.loss + _MOST_RISE * fit.freedom / self.problem.evidence
            return replace(fit, held_out=min(fit.held_out, most))
        excess = restart_excess(self.problem, fit) * np.exp(fit.loss - fit.held_out)
        return replace(fit, held_out=fit.held_out + np.log1p(excess))

    def polished(self, model: Candidate) -> Fit:
        """Fit one start to the end, and validate it."""
        return self.validated(self.problem.fit(model, 30))

    def tamed(self, fit: Fit) -> Fit:
        """Return a stable or integrating plant instead, unless the records call for growth."""
        model, rows = fit.model, self.problem.records.lengths.max()
        if growth(model.dynamics, fit.run.mean_kernels, model.order, rows) < 1:
            return replace(fit, model=replace(model, stable=True))
        rival = self.polished(replace(model, stable=True))
        tame = (
            np.isfinite(rival.loss)
            and growth(rival.model.dynamics, rival.run.mean_kernels, model.order, rows) < 10
        )
        return rival if tame and self.score(rival) < self.score(fit) + 12 else fit

    def race(self, models: Iterable[Candidate], iterations: int = 30) -> Fit:
        """Fit several starts by successive halving, and return the best."""
        fits, length = [self.problem.fit(model, 4) for model in models], 6
        while True:
            fits = sorted(fits, key=self.score)[: -(-len(fits) // 3)]
            length = length if len(fits) > 1 else iterations
            fits = [self.continued(fit, length) for fit in fits]
            if len(fits) == 1:
                return fits[0]

    def continued(self, fit: Fit, iterations: int) -> Fit:
        """Fit further, in the basis for which the prior is meant."""
        if not np.isfinite(fit.loss):
            return fit
        model = fit.model.whitened(fit.run) if fit.model.rank else fit.model
        return self.problem.fit(model, iterations, fit.damping)

    def linear(self, guesses: list[tuple[int, ...]]) -> list[Fit]:
        """Return the best linear model of each order that was worth trying."""
        records, fits = self.problem.records, list[Fit]()

        @cache
        def subspaces(delays: tuple[int, ...]) -> list[Subspace]:
            every = [Subspace(records, delays, pole) for pole in poles_for(records)]
            return sorted(every, key=lambda subspace: subspace.loss)[:2]

        sensors = records.readings.shape[1]
        ranked, previous = fits, list[Fit]()
        for order in range(1, MAX_ORDER + 1):
            latest = []
            for delays in dict.fromkeys([fit.model.delays for fit in previous] + guesses):
                starts = [each.model(order) for each in subspaces(delays)]
                starts = [s.with_drifts(0.01) if self.filtered else stabilised(s) for s in starts]
                starts += [
                    s for fit in previous if fit.model.delays == delays for s in self._longer(fit)
                ]
                latest.append(self.race(starts, 10))
            previous = [self.validated(self._retimed(min(latest, key=self.score)))]
            ranked = self.ranked([*ranked, *previous, self.validated(latest[-1])])
            previous = [fit for fit in previous if np.isfinite(fit.loss)]
            if order >= max(ranked[0].model.order + 2, sensors):
                break
        return ranked

    def grown(self, fit: Fit, budget: float) -> list[Fit]:
        """Add ridge functions, steps and states while they pay, or until the budget is spent.

        Return every fit on the way.
        """
        moves: list[Callable[[Fit], Iterator[Candidate]]] = [self._bent, self._longer, self._finer]
        path, failures, turn = [fit], 0, 0
        while failures < len(moves) + 1 and self.problem.work < budget:
            move, turn, failures = moves[turn % len(moves)], turn + 1, failures + 1
            self.problem.correlation = self.problem.correlation_of(fit)
            if (fit.model.rank or move == self._bent) and (starts := list(move(fit))):
                starts = [starts[i] for i in self.rng.permutation(len(starts))[:STARTS]]
                rival = self.race(starts, 15)
                if self.score(rival) < self.score(fit):
                    rival = (
                        self.continued(rival, 15) if move == self._finer else self._retimed(rival)
                    )
                    rival = self.validated(rival)
                    LOG(move.__name__, self, rival)
                    if self.merit(rival) < self.merit(fit) - _MARGIN:
                        fit, failures = rival, 0
                    path += [rival] * bool(fit.model.rank)
        return path

    def _retimed(self, fit: Fit) -> Fit:
        """Shift each dead time for as long as that helps, in strides that double."""
        longest = min(MAX_DELAY, self.problem.records.lengths.max() // 4)
        tried, moved = {fit.model.delays}, False
        for j in range(len(fit.model.delays) if np.isfinite(fit.loss) else 0):
            unit = 1 + int(self.problem.correlation / 20)
            strides = [-unit, unit]
            while strides:
                stride, delays = strides.pop(), list(fit.model.delays)
                delays[j] = int(np.clip(delays[j] + stride, 0, longest))
                if tuple(delays) not in tried:
                    tried.add(tuple(delays))
                    rival = self.problem.fit(replace(fit.model, delays=tuple(delays)), 4, 1e-6)
                    if self.score(rival) < self.score(fit):
                        fit, strides, moved = rival, [-unit, unit, 2 * stride], True
        return self.continued(fit, 15) if moved or fit.model.rank else fit

    def _mixture(self, model: Candidate) -> Floats:
        """Return a random direction among the plant's states and the inputs."""
        direction = self.rng.normal(size=model.size + len(model.delays))
        direction[model.order : model.size] = 0
        return direction / np.linalg.norm(direction)

    def _longer(self, fit: Fit) -> Iterator[Candidate]:
        if fit.model.order < MAX_ORDER:
            model = fit.model.whitened(fit.run)
            for rows in np.geomspace(1.5, max(3.0, 2 / model.pace[0]), 3):
                yield model.with_state(1 - 1 / min(rows, 300), self._mixture(model))

    def _bent(self, fit: Fit) -> Iterator[Candidate]:
        """Yield new ridge functions: of each input, sensor and state, and of random mixtures."""
        if fit.model.rank >= MAX_RANK or len(fit.model.dynamics.weights) >= MAX_STEPS:
            return
        model = fit.model.whitened(fit.run)
        G, n, size, run = model.dynamics.matrix, model.order, model.size, self.problem.run(model)
        width = size + len(model.delays)
        plant = np.ones(width)
        plant[n:size] = 0
        pace = np.concatenate([model.pace[:n], np.zeros(size - n), np.ones(len(G) - size)])

        def unit(outlet: Floats) -> Floats:
            return outlet * (pace > 0) / (np.linalg.norm(outlet[pace > 0] / pace[pace > 0]) + 1e-12)

        forced = [unit(G[:, j]) for j in range(size, width)]
        pairs = list(zip(np.eye(width)[size:], forced, strict=True))
        pairs += [(G[o, :width] * plant, np.eye(len(G))[o]) for o in range(size, len(G))]
        pairs += [
            (np.eye(width)[i], forced[self.rng.integers(len(forced))]) for i in range(min(n, 3))
        ]
        pairs += [
            (self._mixture(model), unit(pace * self.rng.normal(size=len(G)))) for _ in range(4)
        ]
        for direction, outlet in pairs:
            yield model.with_ridge(direction, outlet, run)

    def _finer(self, fit: Fit) -> Iterator[Candidate]:
        """Yield the model with more steps in one ridge function, for each of them."""
        model = fit.model.whitened(fit.run)
        now, run = model.dynamics, self.problem.run(model)
        for k, direction in enumerate(now.projections):
            count = max(3, (now.bounds[k + 1] - now.bounds[k]) // 2)
            if len(now.weights) + count <= MAX_STEPS:
                z = run.regressors[:, : len(direction)] @ direction
                places = np.quantile(z, (np.arange(count) + self.rng.random(count)) / count)
                yield model.with_steps(k, places, np.full(count, np.log(count / (z.std() + 1e-9))))
