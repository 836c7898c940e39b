"""From a log and a system to a model: wire them up, search, validate, and judge."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from kernelrl.checks import Floats
from kernelrl.compute.threads import parallel_map
from kernelrl.data.transitions import Transitions
from kernelrl.models.grey_box.fitting import Fit
from kernelrl.models.grey_box.model import GreyBoxModel
from kernelrl.models.grey_box.predictor import Predictor
from kernelrl.models.grey_box.search import largest_pole, search
from kernelrl.models.grey_box.structure import Structure
from kernelrl.models.grey_box.unknowns import Unknowns, loads_of
from kernelrl.models.grey_box.verdict import summary
from kernelrl.models.grey_box.wiring import Wiring, time_step_of
from kernelrl.models.state_space.identification import identify_model
from kernelrl.models.state_space.scoring import rms
from kernelrl.models.state_space.validation import (
    DRAWS,
    FOLDS,
    HeldOut,
    block_weights,
    horizon_of,
    period_of,
    quarters_of,
    settles,
)
from kernelrl.models.symbolic.system import System

__all__ = ["identify_system"]

_CLEARLY = 0.05  # the share of the held-out error by which a free-run fit must win


def identify_system(
    data: Transitions,
    system: System,
    loads: str | Sequence[str] | None,
    time_step: float | None,
    rng: np.random.Generator,
    progress: Callable[[float], None],
) -> GreyBoxModel:
    """Return the system as fitted to a log, with its `info`."""
    step, notes = time_step_of(data, system.sample_time, time_step)
    structure = Structure(system, Wiring.of(system.equations, data, step))
    wandering, data = loads_of(system.equations, loads), _with_periods(data, structure)
    linear = identify_model(data, rng, lambda done: progress(0.2 * done), linear=True)
    records, feedback = linear.records, linear.info["closed_loop"]
    found = search(structure, records, wandering, feedback, rng, lambda x: progress(0.2 + 0.7 * x))
    progress(0.9)
    leads = [Predictor.of(each.fit) for each in found]
    horizon = horizon_of(largest_pole(found[0].fit), found[0].fit.records)
    runs = [
        _held_out(a.fit, b, linear.held_out, horizon) for a, b in zip(found, leads, strict=True)
    ]
    losses = [np.log(rms(records.readings - each.predicted) + 1e-300).mean() for each in runs]
    best = int(losses[-1] < losses[0] - _CLEARLY)
    (fit, plain), lead, held_out = found[best], leads[best], runs[best]
    model = GreyBoxModel(lead, linear, _plausible(fit, lead, rng), held_out)
    unknowns = Unknowns(fit, plain, lead.point, wandering, horizon)
    model.info.update(summary(model, fit, unknowns, structure.wiring, notes))
    progress(1.0)
    return model


def _with_periods(data: Transitions, structure: Structure) -> Transitions:
    """Return the log with the periods of the states that it reads directly."""
    periods = dict(zip(structure.system.equations.x, structure.system.periods, strict=True))
    known, data = [periods.get(reading, 0.0) for reading in structure.readings], copy.copy(data)
    data.periods = np.where(known, known, data.periods)
    return data


def _refitted(fit: Fit, lead: Predictor, weights: Floats, mean: Floats | None = None) -> Floats:
    """Return the predictor's point, moved as far as these weights on the rows move the fit's."""
    moved = fit.reweighted(weights).improved(3, mean).point
    point, k = lead.point + moved - fit.point, fit.structure.count
    return np.append(point[:k].clip(0, 1), point[k:])


def _held_out(fit: Fit, lead: Predictor, linear: HeldOut, horizon: int) -> HeldOut:
    """Refit without each quarter of the rows in turn, and run free where the linear model did."""
    records, spans = fit.records, linear.spans.copy()
    spans[:, 2] = np.minimum(spans[:, 2], spans[:, 1] + horizon)
    period = len(records) if settles(largest_pole(fit), records) else period_of(records)
    folds = quarters_of(records, period)
    runs = np.full((2, *records.readings.shape), np.nan)

    def test(fold: int) -> None:
        own, kept = spans[folds[spans[:, 1]] == fold], np.ones(len(records))
        for _, free, end in own:
            kept[free:end] = 0
        refit = replace(lead, point=_refitted(fit, lead, kept))
        for first, free, end in own:
            predicted = refit.run(records.free_run(first, free, end)).predictions[free - first :]
            runs[:, free:end] = np.nan_to_num(predicted, nan=1e150), linear.linear[free:end]

    parallel_map(test, range(FOLDS))
    return HeldOut(spans, *runs)


def _plausible(fit: Fit, lead: Predictor, rng: np.random.Generator) -> Floats:
    """Return refits with random weights on blocks of rows, each under a prior mean that is drawn.

    So what the log leaves open varies from draw to draw, along the ridge on which it fits.
    """
    rows, k = len(fit.records), fit.structure.count

    def draw(own: np.random.Generator) -> Floats:
        weights = block_weights(rows, fit.correlation, 50, own)
        mean = np.append(own.uniform(size=k), own.normal(size=len(fit.point) - k))
        return _refitted(fit, lead, weights, mean)

    return np.array(parallel_map(draw, rng.spawn(DRAWS)))
