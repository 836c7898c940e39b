"""Choose between fitting through a filter and fitting free runs, and pick the models to keep.

A filter in the fit (the prediction-error method) is unbiased in closed loop, and copes with loads
and unstable plants. A free-run fit (output error) is better where the errors come less from noise
than from what the model cannot express, as on most hardware. Each is tried where it could win.
"""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from kernelrl.compute.threads import parallel_map
from kernelrl.errors import InputError
from kernelrl.models.state_space.estimation import Predictor, carried, predictor_of
from kernelrl.models.state_space.fitting import Fit, Problem, correlation_time
from kernelrl.models.state_space.moves import more_ridges, more_steps
from kernelrl.models.state_space.records import Records
from kernelrl.models.state_space.search import Search
from kernelrl.models.state_space.structure import Prior
from kernelrl.models.state_space.subspace import dead_times
from kernelrl.models.state_space.validation import largest_pole, settles

__all__ = ["Selection", "extended", "select"]

_MOST_MEMBERS = 8
_LONG = 200  # rows in a record that can tell an integrator from a lag
# Losses are logs of mean squares, in units of each sensor's variance.
_EXACT, _LOADED, _CLEARLY, _SLIGHTLY = 2 * np.log([0.04, 0.15, 2.0, 1.2])
_STRONG = 0.05  # a reaction that is feedback for certain
_DISAGREE = 0.3  # the relative difference of two step responses that shows a bias


class Selection(NamedTuple):
    """The models to keep.

    Attributes:
        members: those that predict, best first.
        lead: the one to design a controller on.
        linear: the best without ridge functions, fitted as the members were.
        starts: models to refit for long runs, if the plant integrates and has hardly any load.
    """

    members: list[Fit]
    lead: Fit
    linear: Fit
    closed_loop: bool
    starts: list[Predictor]


class _Effort(NamedTuple):
    """Seconds of one core's work: a base and more for each row. And how the chains share them."""

    least: float
    a_row: float
    a_later_row: float  # of a long log, beyond those that were searched
    bases: int
    rounds: tuple[int, ...]  # the chains that run in each round


_FILTERED = _Effort(0.9, 5e-4, 1e-4, 2, (2, 2, 2))
_FREE = _Effort(0.6, 1.5e-3, 6e-4, 3, (9, 4, 2))


class _Track:
    """The search under one criterion. It does each stage when that is first needed."""

    def __init__(self, search: Search, guesses: list[tuple[int, ...]]) -> None:
        self.search = search
        self.effort = effort = _FILTERED if search.filtered else _FREE
        self.budget = effort.least + effort.a_row * len(search.problem.records)
        self.nonlinear: list[Fit] = []  # all that have been grown
        self._linear = cache(lambda: search.linear(guesses, self.budget / 4))

    @property
    def linear(self) -> list[Fit]:
        return self._linear()

    def grown(self, *others: Fit) -> list[Fit]:
        """Grow chains of models from the best linear ones, and drop the worst chains on the way.

        Return the best two fits of each chain, in the order of merit.
        """
        search, rounds = self.search, self.effort.rounds
        # A linear model may need many states to mimic what few do with a nonlinearity.
        close = [fit for fit in self.linear if fit.loss < self.linear[0].loss + _SLIGHTLY / 2]
        simplest = sorted(close, key=lambda fit: fit.model.order)[: int(search.filtered)]
        offered = dict.fromkeys([*others, *self.linear[:1], *simplest, *self.linear[1:]])
        bases = [fit for fit in offered if fit.sound][: self.effort.bases + len(others)]
        chains = [[bases[i % len(bases)]] for i in range(rounds[0])] if bases else []

        def advance(running: list[list[Fit]], count: int) -> bool:
            jobs = [(search.branch(), chain) for chain in running]
            share = self.budget / len(rounds) / count
            parallel_map(lambda job: job[1].extend(job[0].grown(job[1][0], share)), jobs)
            best = search.ranked([*self.linear, *(fit for chain in chains for fit in chain)])[0]
            for chain in chains:
                self.nonlinear += [f for f in chain if f.model.rank and f not in self.nonlinear]
                chain[:] = search.distinct(chain)[:2]
            return best.model.rank > 0

        probes = len(bases) + 1  # These show whether there is any nonlinearity to find.
        if advance(chains[:probes], rounds[0]):
            advance(chains[probes:], rounds[0])
            for count in rounds[1:]:
                advance(sorted(chains, key=lambda chain: search.merit(chain[0]))[:count], count)
        return search.distinct([self.linear[0], *(fit for chain in chains for fit in chain)])


def select(records: Records, reaction: float, linear: bool, rng: np.random.Generator) -> Selection:
    """Search standardised records, for a time in proportion to their rows.

    `reaction` is how strongly the actions react to the readings; see `Excitation`.
    """
    guesses = [dead_times(records, 1), dead_times(records, 2), (0,) * records.inputs.shape[1]]
    scored = records.scored(max(map(max, guesses)))
    filtering, running = (
        _Track(Search(Problem(each, scored), each is not records, own), guesses)
        for each, own in zip((records.jittered, records), rng.spawn(2), strict=True)
    )
    if not (closed := reaction > _STRONG):
        parallel_map(lambda track: track.linear, (filtering, running))
        closed = reaction > 0 and _disagree(filtering, running)

    def advantage(loss: float, fit: Fit) -> float:
        """Return by how much a loss is below that of a filtered fit's free run."""
        return _free_run_loss(running.search.problem, fit) - loss if loss < np.inf else -np.inf

    def integrates(fit: Fit) -> bool:
        return (
            fit.sound and records.lengths.max() >= _LONG and not settles(largest_pole(fit), records)
        )

    fits, rivals = filtering.linear, [] if closed else running.linear
    if closed and not linear:
        fits = filtering.grown()
        if not integrates(fits[0]):
            polished = running.search.polished(fits[0].model.unfiltered())
            if polished.loss < _EXACT and advantage(polished.loss, fits[0]) > _CLEARLY:
                rivals = running.grown(polished)
    elif not linear:
        rivals = running.grown() if advantage(rivals[0].held_out, fits[0]) > -_CLEARLY else rivals
        fits = filtering.grown() if advantage(rivals[0].held_out, fits[0]) < _CLEARLY else fits
    held_out = rivals[0].held_out if rivals else np.inf
    if not (fits[0].sound or held_out < np.inf):
        raise InputError("No model could be fitted. Check that the log's rows are in order.")
    best = filtering.search.tamed(fits[0]) if fits[0].sound else rivals[0]
    gained, starts = advantage(held_out, best), []
    if not linear and integrates(best):
        free = rivals[0] if rivals else running.search.problem.fit(best.model.unfiltered(), 30)
        if free.loss < _EXACT:
            if fits is filtering.linear:
                filtering.grown()
            tried = [*filtering.linear, *filtering.nonlinear]
            starts = [predictor_of(filtering.search.problem, fit) for fit in tried if fit.sound]
    # A free run may take a load for the plant: in closed loop unless it has almost no error, and
    # in open loop if its error is large. Cross-validation sees too few swings of a load to tell.
    margin = _CLEARLY if closed or held_out > _LOADED else 0.0
    if best in rivals or (gained > margin and (held_out < _EXACT or not closed)):
        lead = best if closed or gained < _SLIGHTLY else rivals[0]
        members = _committee(running.search, rivals)
        return Selection(members, lead, running.linear[0], closed, starts)
    baseline = filtering.search.tamed(filtering.linear[0]) if best.model.rank else best
    return Selection([best], best, baseline, closed, starts)


def extended(
    chosen: Selection, searched: Records, whole: Records, rng: np.random.Generator
) -> Selection:
    """Refit what was chosen on a part of a log to all of it, and refine the best nonlinearity."""
    fits = dict.fromkeys([*chosen.members[:3], chosen.lead, chosen.linear])
    refit = {fit: carried(fit, searched, whole, 40) for fit in fits}
    best = refit[chosen.members[0]]
    search = Search(Problem.of(whole, best), best.model.filtered, rng)
    members = search.distinct(search.validated(refit[fit]) for fit in chosen.members[:3])
    if members[0].sound and members[0].model.rank:
        effort = _FILTERED if search.filtered else _FREE
        budget = effort.a_later_row * (len(whole) - len(searched))
        members += search.grown(members[0], budget, (more_steps, more_ridges))
    if not all(fit.sound for fit in (members[0], refit[chosen.lead], refit[chosen.linear])):
        raise InputError(
            "No one model fits every part of this log. Identify its parts one at a time."
        )
    members = _committee(search, search.distinct(members))[: 1 if search.filtered else None]
    lead = members[0] if chosen.lead is chosen.members[0] else refit[chosen.lead]
    return chosen._replace(members=members, lead=lead, linear=refit[chosen.linear])


def _disagree(*tracks: _Track) -> bool:
    """Compare the tracks' linear step responses: feedback biases only a free run's (Hausman)."""
    fits, problem = [track.linear[0] for track in tracks], tracks[0].search.problem
    if not all(fit.sound for fit in fits):
        return True
    steps = max(fits[0].model.delays) + min(50, problem.records.lengths.max() // 4)
    a, b = (predictor_of(problem, fit).step_response(steps) for fit in fits)
    return not np.linalg.norm(a - b) < _DISAGREE * np.linalg.norm(a)


def _free_run_loss(problem: Problem, fit: Fit) -> float:
    """Return the loss of a filtered model's plant when it runs free, from its best first states."""
    plant = replace(fit.model.unfiltered(), stable=False)
    mean, spread = plant.prior()
    return problem.fit(plant, 5, prior=Prior(mean, 0 * spread)).loss


def _committee(search: Search, fits: list[Fit]) -> list[Fit]:
    """Return the fits that cross-validation cannot tell from the best.

    It is less sure the longer the errors are correlated, and the more the best fit overfits.
    """
    best = fits[0]
    memory = correlation_time(best.errors)
    error = max((best.held_out - best.loss) / 2, 3 * np.sqrt((memory - 1) / len(best.errors)))
    limit = search.merit(best) + search.problem.evidence * error
    kept = [fit for fit in fits if search.merit(fit) <= limit]
    return [fit for fit in kept if best.model.rank or not fit.model.rank][:_MOST_MEMBERS]
