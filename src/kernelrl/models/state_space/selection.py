"""Choose between fitting with a filter and fitting free runs, and pick the models to keep.

A filter in the fit (the prediction-error method) is unbiased in closed loop, and copes with loads and
unstable plants. A free-run fit (output error) is better where the errors come less from noise than
from what the model cannot express, as on most hardware. Both are tried where either could win.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kernelrl.compute.threads import parallel_map
from kernelrl.models.state_space.fitting import Fit, Problem, correlation_time
from kernelrl.models.state_space.records import Records
from kernelrl.models.state_space.search import Search
from kernelrl.models.state_space.structure import Candidate, Prior
from kernelrl.models.state_space.subspace import dead_times

__all__ = ["Selection", "select"]

_CHAINS, _ROUNDS, _MOST_MEMBERS = 9, 3, 8
_EXACT = 2 * np.log(0.04)  # the loss of an error of 4% of the spread
_CLEARLY = 2 * np.log(2)


class _Work(NamedTuple):
    """The seconds of one core's work that a search may take."""

    least: float
    a_row: float
    most: float


_WORK = {True: _Work(0.9, 5e-4, 12.0), False: _Work(0.6, 1.5e-3, 45.0)}  # by whether it filters


class Selection(NamedTuple):
    """The models to keep, fitted to the records that were searched.

    Attributes:
        members: those that predict, best first.
        lead: the one to design a controller on.
        linear: the best without ridge functions, fitted as the members were.
    """

    members: list[Fit]
    lead: Fit
    linear: Fit


def select(
    records: Records,
    feedback: bool,
    rows: int,
    rng: np.random.Generator,
    progress: Callable[[float], None],
) -> Selection:
    """Search standardised records, for a time in proportion to the `rows` that they stand for.

    With no rows, only linear models are tried.
    """
    guesses = [dead_times(records, 1), dead_times(records, 2), (0,) * records.inputs.shape[1]]
    scored = records.past(max(map(max, guesses)) + 1).astype(float)
    filtering, running = (
        Search(Problem(records.jittered if filtered else records, scored), filtered, own)
        for filtered, own in zip((True, False), rng.spawn(2), strict=True)
    )
    filtered, free = parallel_map(lambda search: search.linear(guesses), (filtering, running))
    progress(0.2)

    def advantage(rival: Fit, fit: Fit) -> float:
        """Return by how much a free-run fit's held-out loss is below a filtered fit's free run."""
        return _free_run_loss(running.problem, fit) - rival.held_out

    def grown(search: Search, bases: list[Fit]) -> list[Fit]:
        work = _WORK[search.filtered]
        budget = min(work.least + work.a_row * rows, work.most)
        return _explored(search, bases, budget) if rows else search.distinct(bases)

    fits, rivals, bases = filtered, free, [free[i % min(3, len(free))] for i in range(_CHAINS)]
    if feedback:
        fits = grown(filtering, filtered[:2])
        progress(0.5)
        # Only a free run with almost no error is sure not to have taken a load for the plant.
        polished = running.polished(fits[0].model.unfiltered())
        if polished.loss < min(_EXACT, _free_run_loss(running.problem, fits[0]) - _CLEARLY):
            rivals = grown(running, [polished, *bases])
    else:
        if advantage(free[0], filtered[0]) > -_CLEARLY:
            rivals = grown(running, bases)
        progress(0.8)
        if advantage(rivals[0], filtered[0]) < _CLEARLY:
            fits = grown(filtering, filtered[:2])
    best = filtering.tamed(fits[0])
    gained = advantage(rivals[0], best)
    Search.LOG("choice", gained)
    if gained > feedback * _CLEARLY and (rivals[0].held_out < _EXACT or not feedback):
        return Selection(_committee(running, rivals), best if feedback else rivals[0], free[0])
    return Selection([best], best, filtering.tamed(filtered[0]) if best.model.rank else best)


def _explored(search: Search, bases: list[Fit], budget: float) -> list[Fit]:
    """Grow a chain of models from each base, and halve the chains twice on the way.

    Return the best two fits of each chain, in the order of merit.
    """
    chains = [[base] for base in bases if np.isfinite(base.loss)]
    running = chains
    for _ in range(_ROUNDS if chains else 0):
        jobs = [(search.branch(), chain[0], budget / _ROUNDS / len(running)) for chain in running]
        for chain, path in zip(
            running, parallel_map(lambda job: job[0].grown(*job[1:]), jobs), strict=True
        ):
            chain += path
        fits = search.ranked(fit for chain in chains for fit in chain)
        for chain in chains:
            chain[:] = search.distinct(chain)[:2]
        if not fits[0].model.rank:
            break
        running = sorted(chains, key=lambda chain: search.merit(chain[0]))[
            : max(2, len(running) // 2)
        ]
    return search.distinct([bases[0], *(fit for chain in chains for fit in chain)])


def _free_run_loss(problem: Problem, fit: Fit) -> float:
    """Return the loss of a filtered model's plant when it runs free, from its best first states."""
    plant: Candidate = replace(fit.model.unfiltered(), stable=False)
    mean, spread = plant.prior()
    return problem.fit(plant, 5, prior=Prior(mean, 0 * spread)).loss


def _committee(search: Search, fits: list[Fit]) -> list[Fit]:
    """Return the fits that cross-validation cannot tell from the best.

    Its own error is taken to grow with the gap between the held-out and the fitted loss.
    """
    best = fits[0]
    independent = len(best.errors) / correlation_time(best.errors)
    doubt = max(0.5 * (best.held_out - best.loss), 3 / np.sqrt(independent))
    limit = search.merit(best) + search.problem.evidence * doubt
    return [fit for fit in fits if search.merit(fit) <= limit][:_MOST_MEMBERS]
