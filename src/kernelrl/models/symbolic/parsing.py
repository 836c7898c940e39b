"""Reduce the tables that describe a system to its `Equations`."""

import math
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np

from kernelrl.errors import InputError
from kernelrl.models.symbolic import definition
from kernelrl.models.symbolic.calculus import depends
from kernelrl.models.symbolic.definition import Equations, Sensor
from kernelrl.models.symbolic.entries import Scope, margins
from kernelrl.models.symbolic.program import as_text
from kernelrl.models.symbolic.tables import (
    as_table,
    check_keys,
    named_tables,
    read_actuator,
    read_range,
    whole_samples,
)
from kernelrl.models.symbolic.terms import OPERATIONS, Term, as_term, substitute, variables, wrapped

__all__ = ["barriers_of", "define"]

_COUNTS = {
    "states": (1, definition.MAX_STATES),
    "controls": (1, definition.MAX_CONTROLS),
    "signals": (0, definition.MAX_SIGNALS),
    "unknowns": (0, definition.MAX_UNKNOWNS),
}


def define(given: Mapping[str, Any]) -> Equations:
    """Return the equations that the arguments of `System` describe."""
    tables = _declarations(given)
    states, controls = tables["states"], tables["controls"]
    x, u, signals, unknowns = (variables(tables[kind]) for kind in _COUNTS)
    scope = Scope(x, u, [*signals, *unknowns], timed=given["horizon"] is not None)
    for name, entry in tables["parameters"].items():
        scope.names[name] = scope.term(entry, f"parameters.{name}")
    discount_rate, sample_time, horizon = _times(scope, given)
    ranges = {kind: _ranges(scope, tables[kind], kind) for kind in _COUNTS if kind != "controls"}
    read = [read_actuator(scope, t, f"controls.{n}", sample_time) for n, t in controls.items()]
    for name, (_, actuator) in zip(controls, read, strict=True):
        if (actuator.delay + 0.5) * sample_time > horizon:
            raise InputError(f"controls.{name}.delay must be shorter than the horizon.")
    periodic = [_periodic(table, f"states.{name}") for name, table in states.items()]
    rates, noise = _rates(scope, states, given["dynamics"]), _noise(scope, states)
    costs = [scope.term(given["cost"], "cost"), _final_cost(scope, given)]
    barriers, labels = barriers_of(scope, given["constraints"])
    goal = []
    if given["goal"] is not None:
        condition = scope.without_controls(given["goal"], "goal")
        goal.append(reduce(OPERATIONS["min"], margins(condition, "goal")))
    # Formulas such as theta**2 or theta <= 1 speak of the angle within its range.
    ends = ranges["states"].tolist()
    cycles = zip(x, ends, periodic, strict=True)
    angles = {state: wrapped(state, *limits) for state, limits, flag in cycles if flag}
    costs, barriers, goal = (substitute(terms, angles) for terms in (costs, barriers, goal))
    named = {n: scope.names[n] for n in tables["parameters"] if any(depends([scope.names[n]], x))}
    return Equations(
        x=x,
        u=u,
        ranges=np.vstack([ranges["states"], *(limits for limits, _ in read)]),
        periodic=periodic,
        rates=rates,
        noise=noise,
        cost=costs[0],
        barriers=barriers,
        labels=labels,
        goal=goal,
        discount_rate=discount_rate,
        sample_time=sample_time,
        signals=signals,
        signal_ranges=ranges["signals"],
        unknowns=unknowns,
        unknown_ranges=ranges["unknowns"],
        sensors=_sensors(scope, given["sensors"], list(states), list(tables["signals"])),
        actuators=[actuator for _, actuator in read],
        previous=list(scope.previous.values()),
        time=scope.time,
        horizon=horizon,
        final_cost=costs[1],
        outputs=dict(zip(named, substitute(list(named.values()), angles), strict=True)),
    )


def _declarations(given: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    """Return the tables that give names to things, once their keys and names have been checked."""
    tables: dict[str, Mapping[str, Any]] = {
        kind: named_tables(given[kind], kind, *counts) for kind, counts in _COUNTS.items()
    }
    parameters = given["parameters"]
    tables["parameters"] = as_table({} if parameters is None else parameters, "parameters")
    owners: dict[str, str] = {}
    for kind, names in tables.items():
        for name in names:
            if owners.setdefault(name, kind) != kind:
                raise InputError(
                    f"{name!r} names more than one thing: {owners[name]}.{name} and {kind}.{name}."
                )
    rate_key = [] if given["dynamics"] else ["rate"]
    for name, table in tables["states"].items():
        check_keys(table, f"states.{name}", ["range", *rate_key], ["periodic", "noise"])
    for kind in "signals", "unknowns":
        for name, table in tables[kind].items():
            check_keys(table, f"{kind}.{name}", ["range"], [])
    return tables


def _times(scope: Scope, given: Mapping[str, Any]) -> tuple[float, float, float]:
    rate, step = (scope.number(given[key], key) for key in ("discount_rate", "sample_time"))
    if rate < 0:
        raise InputError(f"discount_rate must be at least 0, not {rate:g}.")
    if step <= 0:
        raise InputError(f"sample_time must be above 0, not {step:g}.")
    if given["horizon"] is None:
        return rate, step, math.inf
    horizon = scope.number(given["horizon"], "horizon")
    if horizon <= 0 or not whole_samples(horizon, "horizon", step, definition.MAX_HORIZON):
        raise InputError(f"horizon must be at least one sample_time, not {horizon:g}.")
    return rate, step, horizon


def _ranges(scope: Scope, tables: Mapping[str, Any], kind: str) -> Any:
    ends = [read_range(scope, table, f"{kind}.{name}") for name, table in tables.items()]
    return np.reshape(np.array(ends, float), (-1, 2))


def _periodic(table: Mapping[str, Any], owner: str) -> bool:
    if not isinstance(flag := table.get("periodic", False), bool):
        raise InputError(f"{owner}.periodic must be true or false, not {flag!r}.")
    return flag


def _rates(scope: Scope, states: Mapping[str, Any], dynamics: Any) -> list[Term]:
    if dynamics is None:
        entries = {f"states.{name}.rate": table["rate"] for name, table in states.items()}
    else:
        traced = np.ravel(np.array(scope.trace(dynamics, "dynamics", vectors=True), object))
        if len(traced) != len(states):
            raise InputError(f"dynamics returns {len(traced)} rates for {len(states)} states.")
        entries = {f"dynamics, rate of {n}": rate for n, rate in zip(states, traced, strict=True)}
    return [scope.without_previous(entry, place) for place, entry in entries.items()]


def _noise(scope: Scope, states: Mapping[str, Any]) -> list[list[Term]]:
    """A single coefficient has a Wiener process of its own; lists of them share processes."""
    columns: dict[Any, list[Term]] = {}
    for i, (name, table) in enumerate(states.items()):
        given, place = table.get("noise", 0), f"states.{name}.noise"
        for key, entry in enumerate(given) if isinstance(given, list | tuple) else [(name, given)]:
            term = scope.without_controls(entry, place)
            if not term.equals(0):
                columns.setdefault(key, [as_term(0)] * len(states))[i] = term
    if len(columns) > definition.MAX_PROCESSES:
        raise InputError(
            f"The noise may have at most {definition.MAX_PROCESSES} Wiener processes. A factor of "
            "its covariance needs only one for each state."
        )
    return [[column[i] for column in columns.values()] for i in range(len(states))]


def _final_cost(scope: Scope, given: Mapping[str, Any]) -> Term:
    if given["final_cost"] is None:
        return as_term(0)
    if given["horizon"] is None and given["goal"] is None:
        raise InputError("final_cost is paid at the horizon or the goal, but there is neither.")
    return scope.without_controls(given["final_cost"], "final_cost")


def barriers_of(scope: Scope, constraints: Any) -> tuple[list[Term], list[str]]:
    """Return terms that are at least 0 where the constraints hold, and the constraint of each."""
    if not isinstance(constraints, list | tuple):
        raise InputError(f'constraints must be a list such as ["x <= 1"], not {constraints!r}.')
    barriers, labels = [], []
    for i, entry in enumerate(constraints):
        condition = scope.term(entry, f"constraints[{i}]")
        label = entry if isinstance(entry, str) else as_text(condition)
        place = f"constraints[{i}] ({label!r})"
        found = margins(condition, place)
        barriers += [scope.without_controls(barrier, place) for barrier in found]
        labels += [label] * len(found)
    if len(barriers) > definition.MAX_BARRIERS:
        raise InputError(
            f"constraints: there may be at most {definition.MAX_BARRIERS} inequalities. Leave out "
            "those that others imply, or merge several with min()."
        )
    return barriers, labels


def _sensors(
    scope: Scope, tables: Any, states: Sequence[str], signals: Sequence[str]
) -> list[Sensor]:
    """A sensor that is named after a state reads that state, unless it says otherwise."""
    sensors = []
    for name, table in named_tables(tables, "sensors", 0, definition.MAX_SENSORS).items():
        owner = f"sensors.{name}"
        if name in signals:
            raise InputError(f"{name!r} names more than one reading: signals.{name} and {owner}.")
        if name in states:
            check_keys(table, owner, [], ["reading", "noise"])
        else:
            check_keys(table, owner, ["reading"], ["noise"])
        entry = table["reading"] if "reading" in table else scope.names[name]
        reading = scope.without_controls(entry, f"{owner}.reading")
        if reading.operation == "number":
            raise InputError(f"{owner}.reading is the constant {reading.value:g}; name a state.")
        if (noise := scope.number(table.get("noise", 0), f"{owner}.noise")) < 0:
            raise InputError(f"{owner}.noise must be at least 0, not {noise:g}.")
        sensors.append(Sensor(name, reading, noise))
    return sensors
