"""`fit` by KBRL or KBSF. The policy gets the same verdict as the default learner's."""

import warnings
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from kernelrl.checks import Floats
from kernelrl.data.outliers import Fence
from kernelrl.data.transitions import Transitions
from kernelrl.laws.kernel_law import KernelLaw
from kernelrl.models.regression.samples import at_most
from kernelrl.smoothing.kbrl import KBRL
from kernelrl.smoothing.kbsf import KBSF
from kernelrl.smoothing.settings import Settings
from kernelrl.smoothing.tuning import best_kbrl, judging_effort, tune
from kernelrl.solvers.offline.examination import Examination
from kernelrl.solvers.offline.off_policy_evaluation import PESSIMISM
from kernelrl.solvers.offline.verdict import verdict_on_states
from kernelrl.solvers.policy_search.planner import Planner
from kernelrl.streaming.summaries import Progress, portion

__all__ = ["MOST_KBRL_SAMPLES", "fit_by"]

MOST_KBRL_SAMPLES = 20_000
_MOVES = 40


def fit_by(
    method: str,
    found: Examination,
    seed: int,
    representatives: int | Floats | None,
    progress: Progress | None,
) -> tuple[KernelLaw, dict[str, Any]]:
    """Return the law of "kbrl" or "kbsf", and its `info`."""
    evaluator, data, rng = found.evaluator, found.episodes, np.random.default_rng(seed)
    effort = judging_effort(len(data))
    planner = Planner(data, evaluator.action_set, evaluator.discount, PESSIMISM, effort, rng)
    settings = tune(planner, _MOVES, seed, progress=portion(progress, 0.1, 0.7))
    if representatives is not None:
        settings = replace(settings, representatives=representatives)
    estimator: KBRL | KBSF
    if method == "kbrl":
        data = _affordable(planner.data, rng)
        settings, estimator = best_kbrl(planner, settings, data)
    elif found.weights is None:
        estimator = settings.kbsf(planner.data).fit(settings.prepared(planner.data))
    else:
        prepare = partial(_prepared_within, Fence.around(found.sample), settings)
        estimator = settings.kbsf(planner.data).partial_fit(found.log, prepare=prepare)
    law = settings.law(estimator, data)
    info = verdict_on_states(found, law, seed, imitates=False)
    return law, info | {"method": method, "settings": settings.summary(estimator)}


def _affordable(data: Transitions, rng: np.random.Generator) -> Transitions:
    if len(data) > MOST_KBRL_SAMPLES:
        warnings.warn(
            f"KBRL's work grows with the square of the samples, so it takes {MOST_KBRL_SAMPLES:,} "
            "of them, drawn at random. method='kbsf' takes them all.",
            stacklevel=4,
        )
    return data[at_most(MOST_KBRL_SAMPLES, np.arange(len(data)), rng)]


def _prepared_within(fence: Fence, settings: Settings, data: Transitions) -> Transitions:
    """Return a stretch of a long log as KBSF takes it, without its wild readings."""
    data = data.with_signals_as_states()
    return settings.prepared(data[fence.holds(data)])
