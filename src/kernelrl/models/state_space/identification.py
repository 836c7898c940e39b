"""From a log to a model: prepare the records, search, refit on every row, validate, and judge."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from kernelrl.data.transitions import Transitions
from kernelrl.errors import InputError
from kernelrl.models.state_space.columns import Columns
from kernelrl.models.state_space.estimation import carried, predictor_of
from kernelrl.models.state_space.excitation import examine
from kernelrl.models.state_space.fitting import Problem, correlation_time
from kernelrl.models.state_space.model import StateSpaceModel
from kernelrl.models.state_space.records import Records, without_spikes
from kernelrl.models.state_space.scoring import rms
from kernelrl.models.state_space.selection import extended, select
from kernelrl.models.state_space.shooting import long_runners
from kernelrl.models.state_space.validation import HeldOut, blurred, bootstrap, held_out_runs
from kernelrl.models.state_space.verdict import summary

__all__ = ["check_size", "identify_model", "prepared"]

MAX_SENSORS, MAX_INPUTS = 10, 12
FEWEST_ROWS, SHORTEST = 50, 8  # in all, and in a record that counts
_SEARCHED, _MOST_RECORDS = (10_000, 25_000), 200
_WORSE = 1.3  # times the linear model's held-out error, at which a nonlinear one is dropped
_LONGEST = 25_000  # rows in one record of the last fit, which threads share out


def check_size(data: Transitions) -> None:
    """Refuse a log with more columns than a model may have."""
    sensors, inputs = len(data.names), len(data.action_names + data.signal_names)
    if sensors > MAX_SENSORS or inputs > MAX_INPUTS:
        raise InputError(
            f"A model has at most {MAX_SENSORS} sensors and {MAX_INPUTS} inputs, and this log has "
            f"{sensors} and {inputs}. Name those that matter with state=, action= and signal=."
        )


def prepared(data: Transitions) -> tuple[Records, Columns]:
    """Return a log's usable records, without wild readings, and its columns."""
    records = Records.of(data)
    spans = records.spans(len(records))
    spans = spans[np.diff(spans)[:, 0] >= SHORTEST]
    if (rows := int(np.diff(spans).sum())) < FEWEST_ROWS:
        raise InputError(
            f"A model needs at least {FEWEST_ROWS} rows in unbroken runs of {SHORTEST} or more, "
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
    check_size(data)
    everything, columns = prepared(data)
    memory = correlation_time(columns.sensors.inward(everything.readings[: _SEARCHED[1]]))
    sample = everything.sample(int(np.clip(500 * memory, *_SEARCHED)), _MOST_RECORDS)
    found = examine(columns.standardised(sample), columns)
    columns = replace(columns, used=tuple(found.used))
    records = columns.standardised(sample)
    progress(0.05)
    # Without excitation, a nonlinearity could only learn the controller.
    linear |= len(found.still + found.bound) == len(columns.action_names)
    chosen, whole = select(records, found.reaction, linear, rng), records
    if len(sample) < len(everything):
        progress(0.3)
        whole = columns.standardised(everything.select(everything.spans(_LONGEST)))
        chosen = extended(chosen, records, whole, rng)
    progress(0.9)
    final, tested = {}, {}
    for fit in dict.fromkeys([*chosen.members, chosen.lead, chosen.linear]):
        final[fit] = predictor_of(Problem.of(whole, fit), fit)
        tested[fit] = fit if whole is records else carried(fit, whole, records, 1)
    members, straight = [final[fit] for fit in chosen.members], final[chosen.linear]
    if shot := long_runners(records, chosen.starts, members) if chosen.starts else None:
        members, straight, runs = shot
    else:
        best = [tested[fit] for fit in chosen.members[:3]]
        runs = held_out_runs(Problem.of(records, best[0]), best, tested[chosen.linear])
        if best[0].model.rank and _loses_to_linear(runs, records):
            chosen = chosen._replace(members=[chosen.linear], lead=chosen.linear)
            members, runs = [straight], runs._replace(predicted=runs.linear)
    parents = chosen.members if chosen.lead is chosen.members[0] else [chosen.lead]
    outward = columns.sensors.outward
    draws = bootstrap(Problem.of(records, chosen.lead), [tested[fit] for fit in parents], rng)
    model = StateSpaceModel(
        columns=columns,
        members=members,
        lead=final[chosen.lead],
        baseline=final[chosen.linear],
        linear_member=straight,
        plausible=[blurred(draw, found.unexcited, rng) for draw in draws],
        records=sample,
        held_out=runs._replace(predicted=outward(runs.predicted), linear=outward(runs.linear)),
    )
    model.info.update(summary(model, found, chosen, everything))
    if shot:
        model.info["criterion"] = "multiple shooting"
    progress(1.0)
    return model


def _loses_to_linear(runs: HeldOut, records: Records) -> bool:
    model, linear = (rms(records.readings - run) + 1e-9 for run in (runs.predicted, runs.linear))
    return bool(np.log(model / linear).mean() > np.log(_WORSE))
