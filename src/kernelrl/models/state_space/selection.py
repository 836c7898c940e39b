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
from kernelrl.models.state_space.fitting import Fit, Problem
from kernelrl.models.state_space.records import Records
from kernelrl.models.state_space.search import Search
from kernelrl.models.state_space.structure import Candidate, Prior
from kernelrl.models.state_space.subspace import dead_times

__all__ = ["Selection", "select"]

_MOST_MEMBERS = 8
_QUIET = 2 * np.log(0.08)  # the free-run loss below which no load can have biased a fit by much
_CLEARLY = 2 * np.log(2)
TRACK = None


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
    records: Records, feedback: bool, rng: np.random.Generator, progress: Callable[[float], None]
) -> Selection:
    """Search standardised records, for a time in proportion to their rows."""
    guesses = [dead_times(records, 1), dead_times(records, 2), (0,) * records.inputs.shape[1]]
    scored = records.past(max(map(max, guesses)) + 1).astype(float)
    budget = 2.0 + 7e-4 * len(records)
    searches = [
        Search(Problem(records, scored), filtered, own)
        for filtered, own in zip((True, False), rng.spawn(2), strict=True)
    ]
    filtering, running = searches
    filtered, free = parallel_map(lambda search: search.linear(guesses), searches)
    progress(0.2)
    margin = _CLEARLY if feedback else 0.0

    def free_runs_win(filtered: Fit, free: Fit, allowance: float) -> bool:
        better = free.held_out + margin - allowance < _free_run_loss(running.problem, filtered)
        return better and (free.held_out < _QUIET or not feedback)

    both = free_runs_win(filtered[0], free[0], allowance=0.5)
    fits = _explored(filtering, filtered[:2], budget / (4 if both else 1))
    progress(0.4 if both else 0.9)
    if both or free_runs_win(fits[0], free[0], allowance=0.5):
        bases = free[:3] + [running.polished(fits[0].model.unfiltered())]
        rivals = _explored(running, bases, budget)
        Search.LOG(
            "choice", _free_run_loss(running.problem, fits[0]), rivals[0].loss, rivals[0].held_out
        )
        if free_runs_win(fits[0], rivals[0], allowance=0.0) if TRACK is None else TRACK:
            return Selection(
                _committee(running, rivals), (fits if feedback else rivals)[0], free[0]
            )
    best = filtering.tamed(fits[0])
    return Selection([best], best, filtering.tamed(filtered[0]) if best.model.rank else best)


def _explored(search: Search, bases: list[Fit], budget: float) -> list[Fit]:
    """Grow each base for a while, and then the best two further. Return all the fits, best first."""
    fits: list[Fit] = []
    for _ in range(2):
        share = budget / 2 / len(bases)
        pairs = [(search.branch(), base, share) for base in bases if np.isfinite(base.loss)]
        paths = parallel_map(lambda job: job[0].grown(*job[1:]), pairs)
        fits = search.ranked([*fits, *bases, *(fit for path in paths for fit in path)])
        if not fits[0].model.rank:
            break
        bases = search.ranked([search.ranked(path)[0] for path in paths])[:2]
    return fits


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
    limit = search.merit(best) + 0.5 * search.problem.evidence * (best.held_out - best.loss)
    return [fit for fit in fits if search.merit(fit) <= limit][:_MOST_MEMBERS]
