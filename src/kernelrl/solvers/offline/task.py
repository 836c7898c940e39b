"""An identified model and a reward as the equations of a control task."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from kernelrl.checks import Floats
from kernelrl.expressions import Expression
from kernelrl.laws.actions import ActionSet
from kernelrl.models.state_space.equations import as_equations
from kernelrl.models.state_space.fitting import run_along
from kernelrl.models.state_space.model import StateSpaceModel
from kernelrl.models.symbolic.definition import MAX_STATES, Equations
from kernelrl.models.symbolic.terms import OPERATIONS, Term, as_term, dot, substitute, variables
from kernelrl.models.symbolic.tracking import tracked
from kernelrl.safety.learnt.constraints import Constraints

__all__ = ["Task", "levels_of"]

_SLOWEST_LOAD = 0.9  # a pole. What lasts longer is left to the observer's own loads.
_LONGEST, _MOST_RUNS = 1000, 8  # of the stretches from which the states' spread is taken
_MOST_LAGS = 4  # in place of a long delay line; more would slow the controller for little
_USUAL, _FURTHEST = 5.0, 300.0  # standard deviations in half a state's range


@dataclass(frozen=True, eq=False)
class Task:
    """A model, the formula of its reward, the actions, and any constraints on the readings."""

    model: StateSpaceModel
    formula: str
    actions: ActionSet
    constraints: Constraints | None = None

    @cached_property
    def equations(self) -> Equations:
        """The model's equations with that cost and those limits."""
        e, model, levels = self._plant, self.model, levels_of(self.actions)
        actuators = [
            replace(actuator, values=() if continuous else tuple(values.tolist()))
            for actuator, (values, continuous) in zip(e.actuators, levels, strict=True)
        ]
        limits = np.array([values[[0, -1]] for values, _ in levels])
        halves = self.deviations * _reach(model, limits, len(e.x))
        states = e.ranges[: len(e.x)].mean(axis=1, keepdims=True) + np.outer(halves, [-1, 1])
        signal_ranges, logged = e.signal_ranges.copy(), model.records.inputs[:, len(e.u) :]
        for signal, sensor in self.setpoints:
            met = np.append(logged[:, signal], model.columns.sensor_ranges[sensor])
            signal_ranges[signal] = met.min(), met.max()
        if self.constraints:
            barriers = self.constraints.terms(
                [*(sensor.reading for sensor in e.sensors), *e.signals]
            )
            e = replace(e, barriers=barriers, labels=list(self.constraints.labels))
        ranges = np.vstack([states, limits])
        return replace(e, actuators=actuators, ranges=ranges, signal_ranges=signal_ranges)

    @property
    def deviations(self) -> Floats:
        """Each state's standard deviation in the log, about the middle of its range."""
        e = self._plant
        return np.diff(e.ranges[: len(e.x)])[:, 0] / (2 * _USUAL)

    @property
    def noise(self) -> Floats:
        """The factor (states, sensors) of one step's covariance."""
        return _noise(self._plant)

    @cached_property
    def setpoints(self) -> list[tuple[int, int]]:
        """The places of each signal at which the cost holds a sensor, and of that sensor."""
        e, names = self._plant, self.model.names
        return [
            (item.signals[0], names.index(item.name))
            for item in tracked(e)
            if item.signals and item.setpoint is e.signals[item.signals[0]] and item.name in names
        ]

    @cached_property
    def _plant(self) -> Equations:
        e = _with_fading_loads(as_equations(self.model.lead, self.model.columns), self.model)
        e = _observable_at_once(_with_short_delay_lines(e, self.model), self.model)
        return replace(e, cost=_cost(e, self.model, self.formula))


def levels_of(actions: ActionSet) -> list[tuple[Floats, bool]]:
    """Return the values of each of an action's numbers, and whether those between are allowed."""
    return [
        (np.unique(column).astype(float), component.continuous)
        for component in actions.components
        for column in component.values.reshape(len(component.values), -1).T
    ]


def _reach(model: StateSpaceModel, limits: Floats, count: int) -> Floats:
    """Return how many of its deviations each state can be driven, by one action at its limit.

    A good controller goes far beyond a sluggish one's log, and no estimate leaves its range.
    """
    lead, columns, steps = model.lead, model.columns, model.info["response_time"]
    size, m = lead.model.size, len(limits)
    inputs = np.tile(columns.inputs.centre, (2 * m, 1))
    inputs[np.arange(2 * m), np.arange(m).repeat(2)] = limits.ravel()
    inputs = columns.inputs.inward(inputs)[:, columns.used].repeat(steps, axis=0)
    unread, first = np.full((len(inputs), len(model.names)), np.nan), lead.typical[-1]
    starts = steps * np.arange(2 * m + 1)
    run = run_along(lead.model.dynamics, inputs, unread, starts, np.tile(first, (2 * m, 1)))
    # The plant's states were made white along the log.
    moved = np.nan_to_num(np.abs(run.regressors[:, :size] - first), nan=np.inf).max(axis=0)
    reach = np.full(count, _USUAL)
    reach[:size], reach[size : size + len(model.names)] = moved, moved.max()
    return reach.clip(_USUAL, _FURTHEST)


def _noise(e: Equations) -> Floats:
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


def _with_short_delay_lines(e: Equations, model: StateSpaceModel) -> Equations:
    """Where signals' delay lines have too many states, use fewer lags of the same mean delay."""
    first = model.lead.model.size + len(model.names)
    lengths = [length for length in model.lead.model.delays[len(e.u) :] if length]
    if len(e.x) <= MAX_STATES or first + len(lengths) > MAX_STATES:
        return e
    rates, kept, ends = list(e.rates), list(range(first)), {}
    most = min((MAX_STATES - first) // len(lengths), _MOST_LAGS)
    for length in lengths:
        line = range(first, first + min(length, most))
        for i in line:
            rates[i] = e.x[i] + len(line) / length * (rates[i] - e.x[i])
        first += length
        kept, ends[e.x[first - 1]] = [*kept, *line], e.x[line[-1]]
    return replace(
        e,
        x=[e.x[i] for i in kept],
        rates=substitute([rates[i] for i in kept], ends),
        noise=[e.noise[i] for i in kept],
        periodic=[False] * len(kept),
        ranges=np.vstack([e.ranges[kept], e.ranges[len(e.x) :]]),
    )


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
    x, rates, noise, ranges = list(e.x), list(e.rates), _noise(e), e.ranges.copy()
    x[own] = variables(f"{name}_rest" for name in model.names)
    plant, moved = x[: lead.order], rates[: lead.order]
    rates[own] = [rate - dot(row, moved) for rate, row in zip(rates[own], slopes, strict=True)]
    noise[own] -= slopes @ noise[: lead.order]
    reach = np.maximum(_USUAL * left.std(axis=0), 0.1 * np.diff(ranges[own])[:, 0])
    ranges[own] = left.mean(axis=0)[:, None] + np.outer(reach, [-1, 1])
    sensors = [
        replace(sensor, reading=rest + dot(row, plant))
        for sensor, rest, row in zip(e.sensors, x[own], slopes, strict=True)
    ]
    terms = [list(map(as_term, row)) for row in noise]
    return replace(e, x=x, rates=rates, noise=terms, ranges=ranges, sensors=sensors)
