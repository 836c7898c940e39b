"""An identified model and a reward as the equations of a control task."""

from dataclasses import replace

import numpy as np

from kernelrl.checks import Floats
from kernelrl.expressions import Expression
from kernelrl.laws.actions import ActionSet
from kernelrl.models.state_space.model import StateSpaceModel
from kernelrl.models.symbolic.definition import Equations
from kernelrl.models.symbolic.terms import OPERATIONS, Term, as_term, dot, substitute, variables
from kernelrl.models.symbolic.tracking import tracked
from kernelrl.safety.learnt.constraints import Constraints

__all__ = ["levels_of", "noise_of", "setpoints", "task_of"]

_SLOWEST_LOAD = 0.9  # a pole. What lasts longer is left to the observer's own loads.
_LONGEST, _MOST_RUNS = 1000, 8  # of the stretches from which the states' spread is taken


def task_of(
    model: StateSpaceModel, formula: str, actions: ActionSet, constraints: Constraints | None
) -> Equations:
    """Return the model's equations with the reward as their cost, and with the actions' limits."""
    e = _observable_at_once(_with_fading_loads(model.equations(), model), model)
    levels = levels_of(actions)
    actuators = [
        replace(actuator, values=() if continuous else tuple(values.tolist()))
        for actuator, (values, continuous) in zip(e.actuators, levels, strict=True)
    ]
    ranges = np.vstack([e.ranges[: len(e.x)], [values[[0, -1]] for values, _ in levels]])
    e = replace(e, cost=_cost(e, model, formula), actuators=actuators, ranges=ranges)
    if constraints:
        barriers = constraints.terms([*(sensor.reading for sensor in e.sensors), *e.signals])
        e = replace(e, barriers=barriers, labels=list(constraints.labels))
    signal_ranges, logged = e.signal_ranges.copy(), model.records.inputs[:, len(e.u) :]
    for signal, sensor in setpoints(e):
        met = np.append(logged[:, signal], model.columns.sensor_ranges[sensor])
        signal_ranges[signal] = met.min(), met.max()
    return replace(e, signal_ranges=signal_ranges)


def levels_of(actions: ActionSet) -> list[tuple[Floats, bool]]:
    """Return the values of each of an action's numbers, and whether those between are allowed."""
    return [
        (np.unique(column).astype(float), component.continuous)
        for component in actions.components
        for column in component.values.reshape(len(component.values), -1).T
    ]


def setpoints(e: Equations) -> list[tuple[int, int]]:
    """Return the places of each signal at which the cost holds a sensor, and of that sensor."""
    names = [sensor.name for sensor in e.sensors]
    return [
        (item.signals[0], names.index(item.name))
        for item in tracked(e)
        if item.signals and item.setpoint is e.signals[item.signals[0]] and item.name in names
    ]


def noise_of(e: Equations) -> Floats:
    """Return the factor (states, sensors) of one step's covariance."""
    return np.array([[entry.value for entry in row] for row in e.noise])


def _cost(e: Equations, model: StateSpaceModel, formula: str) -> Term:
    reward, readings = Expression(formula, "reward"), [sensor.reading for sensor in e.sensors]
    inputs = dict(zip(model.columns.input_names, [*e.u, *e.signals], strict=True))
    now = following = before = dict(zip(model.names, readings, strict=True))
    # A cost of the readings at just one time is taken for one of the present readings.
    times = [kind for kind in ("previous", "name", "next") if {*reward.names(kind)} & {*now}]
    if len(times) > 1:
        moved = substitute(readings, dict(zip(e.x, e.rates, strict=True)))
        following = dict(zip(model.names, moved, strict=True))
        now = now if "next" in times else following
    before = before | inputs | dict(zip(model.action_names, e.previous, strict=True))
    return -as_term(reward.evaluate(now | inputs, following | inputs, OPERATIONS, before))


def _with_fading_loads(e: Equations, model: StateSpaceModel) -> Equations:
    lead, rates = model.lead.model, list(e.rates)
    for i in range(lead.order, lead.size):
        rates[i] = min(float(lead.dynamics.matrix[i, i]), _SLOWEST_LOAD) * e.x[i]
    return replace(e, rates=rates)


def _observable_at_once(e: Equations, model: StateSpaceModel) -> Equations:
    """Replace each sensor's state by what the plant's own states leave of it in the log.

    The states are then uncorrelated, as the observer's prior has them, and so the very first
    reading tells where the plant is.
    """
    lead, records = model.lead.model, model.columns.standardised(model.records)
    spans = records.spans(_LONGEST)
    parts = [records.select(span[None]) for span in spans[:: -(-len(spans) // _MOST_RUNS)]]
    states = np.vstack([model.lead.run(part).regressors[1:, : lead.order] for part in parts])
    values = model.columns.sensors.outward(np.vstack([part.filled[:-1] for part in parts]))
    centred = states - states.mean(axis=0)
    slopes = np.linalg.lstsq(centred, values - values.mean(axis=0), 1e-6)[0].T
    left, own = values - states @ slopes.T, slice(lead.size, lead.size + len(slopes))
    x, rates, noise, ranges = list(e.x), list(e.rates), noise_of(e), e.ranges.copy()
    x[own] = variables(f"{name}_rest" for name in model.names)
    plant, moved = x[: lead.order], rates[: lead.order]
    rates[own] = [rate - dot(row, moved) for rate, row in zip(rates[own], slopes, strict=True)]
    noise[own] -= slopes @ noise[: lead.order]
    reach = np.maximum(5 * left.std(axis=0), 0.1 * np.diff(ranges[own])[:, 0])
    ranges[own] = left.mean(axis=0)[:, None] + np.outer(reach, [-1, 1])
    sensors = [
        replace(sensor, reading=rest + dot(row, plant))
        for sensor, rest, row in zip(e.sensors, x[own], slopes, strict=True)
    ]
    terms = [list(map(as_term, row)) for row in noise]
    return replace(e, x=x, rates=rates, noise=terms, ranges=ranges, sensors=sensors)
