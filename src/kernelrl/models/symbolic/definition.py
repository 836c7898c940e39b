"""Check the tables that describe a system, and reduce them to its `Equations`."""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import reduce
from typing import Any, Self

import numpy as np

from kernelrl.checks import Floats, as_floats
from kernelrl.errors import InputError, suggestion
from kernelrl.models.symbolic.calculus import degree
from kernelrl.models.symbolic.entries import Scope, margins
from kernelrl.models.symbolic.program import Program, as_text
from kernelrl.models.symbolic.terms import (
    OPERATIONS,
    Term,
    apply,
    as_term,
    rewrite,
    substitute,
    variables,
)

__all__ = ["Equations", "check_keys", "define"]

MAX_STATES, MAX_CONTROLS, MAX_BARRIERS, MAX_PROCESSES = 24, 7, 64, 48


@dataclass(frozen=True, eq=False)
class Equations:
    """A system as terms in the variables x (states) and u (controls)."""

    x: list[Term]
    u: list[Term]
    ranges: Floats  # (states + controls, 2)
    periodic: list[bool]
    rates: list[Term]
    noise: list[list[Term]]  # a row for each state, a column for each Wiener process
    cost: Term
    barriers: list[Term]  # at least 0 where the constraints hold
    labels: list[str]  # the constraint that each barrier came from
    goal: list[Term]  # none, or one that is at least 0 at the goal
    discount_rate: float
    sample_time: float

    def with_floored_roots(self) -> Self:
        """Count the root of a negative number as 0: a step may overshoot as a tank runs dry."""
        table = {"sqrt": lambda a: apply("max", 0, a) ** 0.5}
        groups = self.rates, [self.cost], *self.noise
        rates, [cost], *noise = (rewrite(group, table) for group in groups)
        return replace(self, rates=rates, cost=cost, noise=noise)

    def to_json(self) -> dict[str, Any]:
        """Return plain data, with the terms as programs in (x, u)."""
        groups = [self.rates, [self.cost], self.barriers, self.goal, *self.noise]
        return {
            "states": [variable.value for variable in self.x],
            "controls": [variable.value for variable in self.u],
            "ranges": self.ranges.tolist(),
            "periodic": self.periodic,
            "labels": self.labels,
            "discount_rate": self.discount_rate,
            "sample_time": self.sample_time,
            "programs": [asdict(Program.of([*self.x, *self.u], group)) for group in groups],
        }

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> Self:
        """Undo `to_json`. Anything inconsistent raises ValueError."""
        x, u = (variables(map(str, saved[key])) for key in ("states", "controls"))
        rates, [cost], barriers, goal, *noise = (
            Program.from_json(program, len(x) + len(u))(*x, *u) for program in saved["programs"]
        )
        ranges = as_floats(saved["ranges"], "ranges").reshape(len(x) + len(u), 2)
        periodic, labels = list(map(bool, saved["periodic"])), list(map(str, saved["labels"]))
        rate, step = float(saved["discount_rate"]), float(saved["sample_time"])
        fits = len(x) == len(rates) == len(noise) == len(periodic) and len(labels) == len(barriers)
        bounded = 0 < len(x) <= MAX_STATES and 0 < len(u) <= MAX_CONTROLS and len(goal) < 2
        ordered = (np.diff(ranges) > 0).all() and 0 <= rate < math.inf and 0 < step < math.inf
        if not (fits and bounded and ordered and len(set(map(len, noise))) == 1):
            raise ValueError("the system's parts do not fit together")
        return cls(x, u, ranges, periodic, rates, noise, cost, barriers, labels, goal, rate, step)


def check_keys(table: Any, place: str, required: Sequence[str], optional: Sequence[str]) -> None:
    """Refuse a table that has an unknown key or lacks a required one."""
    known = [*required, *optional]
    for key in _table(table, place):
        if key not in known:
            hint = suggestion(str(key), known) or f" The keys are {', '.join(known)}."
            raise InputError(f"{place}: the key {key!r} is unknown.{hint}")
    for key in required:
        if key not in table:
            raise InputError(f"{place}: the key {key!r} is missing.")


def define(given: Mapping[str, Any]) -> Equations:
    """Return the equations that the arguments of `System` describe."""
    states = _variables(given["states"], "states", MAX_STATES)
    controls = _variables(given["controls"], "controls", MAX_CONTROLS)
    parameters = _table(given["parameters"], "parameters")
    names = Counter([*states, *controls, *parameters])
    if twice := [name for name, count in names.items() if count > 1]:
        raise InputError(f"{twice[0]!r} names more than one state, control or parameter.")
    rate_key = [] if given["dynamics"] else ["rate"]
    for name, table in states.items():
        check_keys(table, f"states.{name}", ["range", *rate_key], ["periodic", "noise"])
    for name, table in controls.items():
        check_keys(table, f"controls.{name}", ["range"], [])

    x, u = variables(states), variables(controls)
    scope = Scope(x, u)
    for name, entry in parameters.items():
        scope.names[name] = scope.term(entry, f"parameters.{name}")
    ranges = [_range(scope, table, f"states.{name}") for name, table in states.items()]
    ranges += [_range(scope, table, f"controls.{name}") for name, table in controls.items()]
    periodic = [_periodic(table, f"states.{name}") for name, table in states.items()]
    rates, noise = _rates(scope, states, given["dynamics"], u), _noise(scope, states, u)
    cost = _polynomial(scope.term(given["cost"], "cost"), "cost", u, 2)
    barriers, labels = _barriers(scope, given["constraints"], u)
    goal = []
    if given["goal"] is not None:
        condition = _polynomial(scope.term(given["goal"], "goal"), "goal", u, 0)
        goal.append(reduce(OPERATIONS["min"], margins(condition, "goal")))
    rate, step = (scope.number(given[key], key) for key in ("discount_rate", "sample_time"))
    if rate < 0:
        raise InputError(f"discount_rate must be at least 0, not {rate:g}.")
    if step <= 0:
        raise InputError(f"sample_time must be above 0, not {step:g}.")
    # Formulas such as theta**2 or theta <= 1 speak of the angle within its range.
    cycles = [(v, a, b) for v, (a, b), flag in zip(x, ranges, periodic, strict=False) if flag]
    wrapped = {v: v - (b - a) * apply("floor", (v - a) / (b - a)) for v, a, b in cycles}
    [cost], barriers, goal = (substitute(terms, wrapped) for terms in ([cost], barriers, goal))
    parts = rates, noise, cost, barriers, labels, goal
    return Equations(x, u, np.array(ranges), periodic, *parts, rate, step)


def _table(table: Any, place: str) -> Mapping[str, Any]:
    if not isinstance(table, Mapping):
        raise InputError(f"{place} must be a table of names and values, not {table!r}.")
    return table


def _variables(tables: Any, place: str, most: int) -> dict[str, Any]:
    """Return the tables by name. A bare pair stands for a table that has only a range."""
    if not 0 < len(_table(tables, place)) <= most:
        remedy = " Reduce the model, or split it into parts." if tables else ""
        raise InputError(f"{place}: there must be between 1 and {most}, not {len(tables)}.{remedy}")
    return {
        str(name): {"range": table} if isinstance(table, list | tuple | np.ndarray) else table
        for name, table in tables.items()
    }


def _range(scope: Scope, table: Mapping[str, Any], owner: str) -> list[float]:
    ends, place = table["range"], f"{owner}.range"
    if not isinstance(ends, list | tuple | np.ndarray) or len(ends) != 2:
        raise InputError(f"{place} must be a pair such as [-1, 1], not {ends!r}.")
    low, high = (scope.number(end, place) for end in ends)
    if not 0 < high - low < math.inf:
        raise InputError(f"{place}: [{low:g}, {high:g}] is empty; put the lower end first.")
    return [low, high]


def _periodic(table: Mapping[str, Any], owner: str) -> bool:
    if not isinstance(flag := table.get("periodic", False), bool):
        raise InputError(f"{owner}.periodic must be true or false, not {flag!r}.")
    return flag


def _rates(scope: Scope, states: Mapping[str, Any], dynamics: Any, u: list[Term]) -> list[Term]:
    if dynamics is None:
        entries = {f"states.{name}.rate": table["rate"] for name, table in states.items()}
    else:
        traced = np.ravel(np.array(scope.trace(dynamics, "dynamics", vectors=True), object))
        if len(traced) != len(states):
            raise InputError(f"dynamics returns {len(traced)} rates for {len(states)} states.")
        entries = {f"dynamics, rate of {n}": rate for n, rate in zip(states, traced, strict=True)}
    return [_polynomial(scope.term(entry, place), place, u, 1) for place, entry in entries.items()]


def _noise(scope: Scope, states: Mapping[str, Any], u: list[Term]) -> list[list[Term]]:
    """A single coefficient has a Wiener process of its own; lists of them share processes."""
    columns: dict[Any, list[Term]] = {}
    for i, (name, table) in enumerate(states.items()):
        given, place = table.get("noise", 0), f"states.{name}.noise"
        for key, entry in enumerate(given) if isinstance(given, list | tuple) else [(name, given)]:
            term = _polynomial(scope.term(entry, place), place, u, 0)
            if not term.equals(0):
                columns.setdefault(key, [as_term(0)] * len(states))[i] = term
    if len(columns) > MAX_PROCESSES:
        raise InputError(
            f"The noise may have at most {MAX_PROCESSES} Wiener processes. A factor of its "
            "covariance needs only one for each state."
        )
    return [[column[i] for column in columns.values()] for i in range(len(states))]


def _barriers(scope: Scope, constraints: Any, u: list[Term]) -> tuple[list[Term], list[str]]:
    if not isinstance(constraints, list | tuple):
        raise InputError(f'constraints must be a list such as ["x <= 1"], not {constraints!r}.')
    barriers, labels = [], []
    for i, entry in enumerate(constraints):
        condition = scope.term(entry, f"constraints[{i}]")
        label = entry if isinstance(entry, str) else as_text(condition)
        place = f"constraints[{i}] ({label!r})"
        found = margins(condition, place)
        barriers += [_polynomial(barrier, place, u, 0) for barrier in found]
        labels += [label] * len(found)
    if len(barriers) > MAX_BARRIERS:
        raise InputError(
            f"constraints: there may be at most {MAX_BARRIERS} inequalities. Leave out those that "
            "others imply, or merge several with min()."
        )
    return barriers, labels


def _polynomial(term: Term, place: str, u: Collection[Term], most: int) -> Term:
    """Return the term if its degree in the controls is at most `most`; else name the culprit."""
    if degree(term, u) <= most:
        return term
    culprit = term
    while culprit.operation in ("add", "subtract", "negative"):
        culprit = next(part for part in culprit.arguments if degree(part, u) > most)
    rule = ["may not use the controls", "must be affine in the controls"]
    rule.append("must be at most quadratic in the controls")
    raise InputError(
        f"{place} {rule[most]}, but it has the term {as_text(culprit)}. Limit a control by its "
        "range; or make it a state, with a new control as its rate."
    )
