"""From a log to a model: prepare the records, search, refit on every row, validate, and judge."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from kernelrl.compute.threads import parallel_map
from kernelrl.data.transitions import Transitions
from kernelrl.errors import InputError
from kernelrl.models.state_space.columns import Columns
from kernelrl.models.state_space.estimation import Predictor, predictor_of
from kernelrl.models.state_space.excitation import examine
from kernelrl.models.state_space.fitting import Fit, Problem, correlation_time
from kernelrl.models.state_space.model import StateSpaceModel
from kernelrl.models.state_space.records import Records, without_spikes
from kernelrl.models.state_space.selection import select
from kernelrl.models.state_space.validation import blurred, bootstrap, held_out_runs, horizon_of
from kernelrl.models.state_space.verdict import summary

__all__ = ["identify_model", "prepared"]

MAX_SENSORS, MAX_INPUTS = 12, 12
FEWEST_ROWS, SHORTEST = 50, 8  # in all, and in a record that counts
_SEARCHED, _MOST_RECORDS = (10_000, 25_000), 200
_LONGEST = 25_000  # rows in one record of the last fit, which threads share out


def prepared(data: Transitions) -> tuple[Records, Columns]:
    """Return a log's records that are long enough to use, without wild readings, and its columns."""
    records = Records.of(data)
    spans = records.spans(len(records))
    spans = spans[np.diff(spans)[:, 0] >= SHORTEST]
    if (rows := int(np.diff(spans).sum())) < FEWEST_ROWS:
        raise InputError(
            f"A model needs at least {FEWEST_ROWS} rows in unbroken stretches of {SHORTEST} or more, "
            f"and this log has {rows}. Check that its rows are in order, and its clock's gaps."
        )
    records = without_spikes(records.select(spans))
    return records, Columns.of(data, records)


def identify_model(
    data: Transitions,
    rng: np.random.Generator,
    progress: Callable[[float], None],
    linear: bool = False,
) -> StateSpaceModel:
    """Return the model of a log, with its `info`. A `linear` one has no ridge functions."""
    everything, columns = prepared(data)
    if len(columns.names) > MAX_SENSORS or len(columns.input_names) > MAX_INPUTS:
        raise InputError(
            f"A model has at most {MAX_SENSORS} sensors and {MAX_INPUTS} inputs, and this log has "
            f"{len(columns.names)} and {len(columns.input_names)}. Name those that matter with "
            "state=, action= and signal=."
        )
    memory = correlation_time(columns.sensors.inward(everything.readings[: _SEARCHED[1]]))
    sample = everything.sample(int(np.clip(500 * memory, *_SEARCHED)), _MOST_RECORDS)
    scalings = columns.sensors, columns.inputs
    found = examine(columns.standardised(sample), len(columns.action_names), *scalings)
    columns = replace(columns, used=tuple(found.used))
    records = columns.standardised(sample)
    chosen = select(
        records,
        found.feedback,
        0 if linear else len(everything),
        rng,
        lambda done: progress(0.8 * done),
    )

    def problem_for(fit: Fit, rows: Records = records) -> Problem:
        correlation = Problem(records, np.ones(len(records))).correlation_of(fit)
        scored = rows.past(max(fit.model.delays) + 1).astype(float)
        return Problem(rows.jittered if fit.model.filtered else rows, scored, correlation)

    whole = columns.standardised(everything.select(everything.spans(_LONGEST)))

    def finished(fit: Fit) -> Predictor:
        searched = predictor_of(problem_for(fit), fit)
        if len(sample) == len(everything):
            return searched
        first = searched.run(whole).regressors[whole.starts[:-1], : fit.model.size]
        problem = problem_for(fit, whole)
        last = problem.fit(replace(fit.model, initial=np.ascontiguousarray(first)), 30)
        return predictor_of(problem, last) if np.isfinite(last.loss) else searched

    fits = list(dict.fromkeys([*chosen.members, chosen.lead, chosen.linear]))
    final = dict(zip(fits, parallel_map(finished, fits), strict=True))
    progress(0.9)
    best = chosen.members[0]
    horizon = horizon_of(best, records)
    runs = held_out_runs(problem_for(best), chosen.members[:3], chosen.linear, horizon)
    parents = chosen.members if chosen.lead is best else [chosen.lead]
    unknown = found.unexcited
    draws = [
        blurred(each, unknown, rng) for each in bootstrap(problem_for(chosen.lead), parents, rng)
    ]
    outward = columns.sensors.outward
    runs = runs._replace(predicted=outward(runs.predicted), linear=outward(runs.linear))
    members = [final[fit] for fit in chosen.members]
    parts = members, final[chosen.lead], final[chosen.linear], draws, sample, runs
    model = StateSpaceModel(columns, *parts)
    model.info.update(summary(model, found, everything, best.model.filtered))
    progress(1.0)
    return model
