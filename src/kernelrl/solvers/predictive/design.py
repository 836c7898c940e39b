"""From equations to a predictive controller.

1. A draft follows from the equations: the observer, the regulator and a first look-ahead.
2. Paired closed-loop runs choose the look-ahead's length, its stages and its terminal value.
3. Other runs validate the winner.

A plant whose responses take thousands of samples is tried with a longer sample time.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from kernelrl.compute.threads import serial_blas
from kernelrl.models.symbolic.system import System
from kernelrl.solvers.predictive.draft import Choice, Draft
from kernelrl.solvers.predictive.law import PredictiveLaw
from kernelrl.solvers.predictive.operations import usual_operations
from kernelrl.solvers.predictive.runs import Bench, coarsened
from kernelrl.solvers.predictive.selection import Selection
from kernelrl.solvers.predictive.validation import validate

__all__ = ["design"]

_SLOW, _COARSE_PACE = 250, 60  # samples of a response, above which runs take longer samples
_OPERATIONS = 8e9  # of the runs that choose, at effort 1; validation takes half as many
_CHOOSING, _FEWEST, _MOST_VALIDATING = 8, 4, 48  # runs
_CANDIDATES = 8  # for which the budget should last


@serial_blas()
def design(
    system: System,
    rng: np.random.Generator,
    effort: float = 1.0,
    progress: Callable[[float], None] = lambda _: None,
) -> PredictiveLaw:
    """Return a validated controller for any system. Its `info` says how it did."""
    draft = tried = Draft.of(system)
    slow = draft.pace > _SLOW and not system.equations.discrete
    # The long sample must still resolve the quickest motion that lasts, such as a resonance.
    factor = math.ceil(min(draft.pace / _COARSE_PACE, draft.gridder.far / 8)) if slow else 1
    if factor > 1:
        tried = Draft.of(coarsened(system, factor), draft.pace / factor)
    choice, law, info = _chosen(tried, rng, effort, progress)
    if factor > 1:  # further stages lead up to the long sample
        stages = choice.stages + math.ceil(math.log(factor, 3))
        choice = replace(choice, length=choice.length * factor, stages=stages)
        law = draft.built(draft.settings(choice))
    look, dt = law.settings.look_ahead, system.sample_time
    law.info = info | {
        "method": "look-ahead" + ", kernel value" * choice.kernel,
        "look_ahead": {
            "time": float(look.nodes[-1] * dt),
            "stages": len(look.steps),
            "iterations": look.iterations,
        },
        "bridge": law.settings.estimator.bridge * dt,
        "simulated_sample_time": factor * dt,
    }
    progress(1.0)
    return law


def _chosen(
    draft: Draft, rng: np.random.Generator, effort: float, progress: Callable[[float], None]
) -> tuple[Choice, PredictiveLaw, dict[str, Any]]:
    """Return the choice that runs favour, its law, and what other runs say of it."""
    most, budget = 2 * math.ceil(_MOST_VALIDATING * max(effort, 1) / 2), effort * _OPERATIONS
    bench = Bench.of(draft, most + 2 * _CHOOSING, rng)
    progress(0.1)

    def affordable(law: PredictiveLaw, operations: float, most: int) -> int:
        each = usual_operations(law) * bench.scenario.signals.shape[1]
        return 2 * min(max(int(operations / each), _FEWEST) // 2, most // 2)

    # A step in a set-point meets each switching controller in another phase, which would drown
    # their differences. So those are chosen by the runs whose signals stand still.
    stride = 2 if draft.law.settings.look_ahead.window else 1
    count = affordable(draft.law, budget / _CANDIDATES, _CHOOSING * (1 + (effort > 2)))
    runs = slice(stride - 1, min(stride * count, 2 * _CHOOSING), stride)
    selection = Selection(draft, bench.part(runs), budget, lambda x: progress(0.1 + 0.7 * x))
    selection.search()
    choices = selection.winner, _more_thorough(draft, selection.best)
    law, thorough = (draft.built(draft.settings(choice)) for choice in choices)
    held_out = bench.part(slice(-affordable(law, budget / 3, most), None))
    info = validate(draft, law, thorough, held_out)
    if info["problems"]:  # the winner may have been lucky
        other = validate(draft, thorough, thorough, held_out)
        if len(other["problems"]) < len(info["problems"]):
            return choices[1], thorough, other
    return choices[0], law, info


def _more_thorough(draft: Draft, choice: Choice) -> Choice:
    system = draft.law.system
    length = min(1.5 * choice.length, system.horizon / system.sample_time)
    stages, iterations = max(round(1.5 * choice.stages), 16), 2 * choice.iterations
    return replace(choice, length=length, stages=stages, iterations=iterations)
