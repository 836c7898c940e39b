"""`Equations`: a system as terms, which is what solvers read and what is saved."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

import numpy as np

from kernelrl.checks import Floats, as_floats
from kernelrl.models.symbolic.program import Program
from kernelrl.models.symbolic.terms import (
    Term,
    apply,
    as_term,
    in_order,
    rewrite,
    substitute,
    variables,
)

__all__ = ["Actuator", "Equations", "Sensor"]

MAX_STATES, MAX_CONTROLS, MAX_BARRIERS, MAX_PROCESSES = 24, 7, 64, 48
MAX_SIGNALS, MAX_UNKNOWNS, MAX_SENSORS, MAX_VALUES = 16, 12, 32, 16
MAX_DELAY, MAX_DWELL, MAX_HORIZON = 250, 10_000, 100_000  # samples


@dataclass(frozen=True, eq=False)
class Sensor:
    """A measurement: `reading`, plus white Gaussian noise with the standard deviation `noise`."""

    name: str
    reading: Term
    noise: float = 0.0


@dataclass(frozen=True)
class Actuator:
    """How a command becomes the control that acts on the plant.

    Attributes:
        slew: the largest change in a unit of time.
        delay: the samples that pass before a command acts.
        values: in ascending order, all that it can take; or none if it is continuous.
        dwell: the fewest samples between two switches.
    """

    slew: float = math.inf
    delay: int = 0
    values: tuple[float, ...] = ()
    dwell: int = 0


def _no_ranges() -> Floats:
    return np.empty((0, 2))


@dataclass(frozen=True, eq=False)
class Equations:
    """A system as terms in its `variables`; x are the states and u the controls.

    Any term may use the states, the signals, the unknowns and the time. Only the rates and the
    cost use the controls, and only the cost uses `previous`. If the system is `discrete`, `rates`
    are the next states, `noise` is the factor of one step's covariance, and the cost rate is held
    for the sample.
    """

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
    signals: list[Term] = field(default_factory=list)
    signal_ranges: Floats = field(default_factory=_no_ranges)
    unknowns: list[Term] = field(default_factory=list)
    unknown_ranges: Floats = field(default_factory=_no_ranges)
    sensors: list[Sensor] = field(default_factory=list)  # none if every state is read exactly
    actuators: list[Actuator] = field(default_factory=list)  # one a control; ideal if left out
    previous: list[Term] = field(default_factory=list)  # each control's value a sample earlier
    time: Term = field(default_factory=lambda: variables(["time"])[0])
    horizon: float = math.inf
    final_cost: Term = field(default_factory=lambda: as_term(0))
    discrete: bool = False
    outputs: dict[str, Term] = field(default_factory=dict)  # named parts of the cost, for display

    def __post_init__(self) -> None:
        if not self.actuators:
            object.__setattr__(self, "actuators", [Actuator()] * len(self.u))
        if not self.previous:
            object.__setattr__(self, "previous", variables(f"previous({u.value})" for u in self.u))
        if self.outputs:
            parts = set(in_order([self.cost]))
            kept = {name: term for name, term in self.outputs.items() if term in parts}
            object.__setattr__(self, "outputs", kept)

    @property
    def variables(self) -> list[Term]:
        """The states, controls, signals, unknowns, previous controls and time, in that order."""
        return [*self.x, *self.u, *self.signals, *self.unknowns, *self.previous, self.time]

    @property
    def box(self) -> Floats:
        """The range of each of the `variables`. That of the time is [0, 0] without a horizon."""
        times = [[0.0, self.horizon if self.horizon < math.inf else 0.0]]
        controls = self.ranges[len(self.x) :]
        return np.vstack([self.ranges, self.signal_ranges, self.unknown_ranges, controls, times])

    def draw(self, count: int, seed: int | np.random.Generator = 0) -> Floats:
        """Return values of the `variables`, (count, variables), uniform on what each may take."""
        rng, order = np.random.default_rng(seed), self.variables
        points = rng.uniform(self.box[:, 0], self.box[:, 1], (count, len(order)))
        for control, before, actuator in zip(self.u, self.previous, self.actuators, strict=True):
            for column, variable in enumerate(order):
                if actuator.values and (variable is control or variable is before):
                    points[:, column] = rng.choice(actuator.values, count)
        return points

    def with_floored_roots(self) -> Self:
        """Count the root of a negative number as 0: a step may overshoot as a tank runs dry."""
        table = {"sqrt": lambda a: apply("max", 0, a) ** 0.5}
        floored = self._with_groups([rewrite(group, table) for group in self._groups()])
        return replace(floored, barriers=self.barriers, goal=self.goal)

    def substituted(self, replacements: Mapping[Term, Any]) -> Self:
        """Return the equations with some variables replaced in every term."""
        return self._with_groups([substitute(group, replacements) for group in self._groups()])

    def _groups(self) -> list[list[Term]]:
        readings = [sensor.reading for sensor in self.sensors]
        costs = [self.cost, self.final_cost, *self.outputs.values()]
        return [self.rates, costs, self.barriers, self.goal, readings, *self.noise]

    def _with_groups(self, groups: list[list[Term]]) -> Self:
        rates, [cost, final_cost, *outputs], barriers, goal, readings, *noise = groups
        sensors = [replace(s, reading=y) for s, y in zip(self.sensors, readings, strict=True)]
        task: dict[str, Any] = {"cost": cost, "final_cost": final_cost, "goal": goal}
        task["outputs"] = dict(zip(self.outputs, outputs, strict=True))
        return replace(self, rates=rates, noise=noise, barriers=barriers, sensors=sensors, **task)

    def to_json(self) -> dict[str, Any]:
        """Return plain data, with the terms as programs in the `variables`."""
        return {
            "states": [variable.value for variable in self.x],
            "controls": [variable.value for variable in self.u],
            "signals": [variable.value for variable in self.signals],
            "unknowns": [variable.value for variable in self.unknowns],
            "ranges": np.vstack([self.ranges, self.signal_ranges, self.unknown_ranges]).tolist(),
            "periodic": [bool(flag) for flag in self.periodic],
            "labels": self.labels,
            "outputs": list(self.outputs),
            "sensors": [{"name": s.name, "noise": float(s.noise)} for s in self.sensors],
            "actuators": [_actuator_to_json(actuator) for actuator in self.actuators],
            "discount_rate": float(self.discount_rate),
            "sample_time": float(self.sample_time),
            "horizon": _null_if_infinite(self.horizon),
            "discrete": bool(self.discrete),
            "programs": [asdict(Program.of(self.variables, group)) for group in self._groups()],
        }

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> Self:
        """Undo `to_json`, or read the first format. Anything inconsistent raises ValueError."""
        kinds = "states", "controls", "signals", "unknowns"
        x, u, signals, unknowns = (variables(map(str, saved.get(kind, []))) for kind in kinds)
        ends = np.cumsum([len(x) + len(u), len(signals), len(unknowns)])
        ranges = np.split(as_floats(saved["ranges"], "ranges").reshape(ends[-1], 2), ends[:-1])
        zero, sensors = as_term(0), saved.get("sensors", [])
        blank = cls(
            x=x,
            u=u,
            ranges=ranges[0],
            periodic=list(map(bool, saved["periodic"])),
            rates=[],
            noise=[],
            cost=zero,
            barriers=[],
            labels=list(map(str, saved["labels"])),
            goal=[],
            discount_rate=float(saved["discount_rate"]),
            sample_time=float(saved["sample_time"]),
            signals=signals,
            signal_ranges=ranges[1],
            unknowns=unknowns,
            unknown_ranges=ranges[2],
            sensors=[Sensor(str(s["name"]), zero, float(s["noise"])) for s in sensors],
            actuators=list(map(_actuator_from_json, saved.get("actuators", []))),
            horizon=_infinite_if_null(saved.get("horizon")),
            discrete=bool(saved.get("discrete")),
            outputs=dict.fromkeys(map(str, saved.get("outputs", [])), zero),
        )
        first_format = "signals" not in saved
        inputs = [*x, *u] if first_format else blank.variables
        groups = [Program.from_json(given, len(inputs))(*inputs) for given in saved["programs"]]
        if first_format:
            rates, costs, barriers, goal, *noise = groups
            groups = [rates, [*costs, zero], barriers, goal, [], *noise]
        equations = blank._with_groups(groups)
        if not _consistent(equations):
            raise ValueError("the system's parts do not fit together")
        return equations


def _null_if_infinite(number: float) -> float | None:
    return float(number) if number < math.inf else None


def _infinite_if_null(number: Any) -> float:
    return math.inf if number is None else float(number)


def _actuator_to_json(actuator: Actuator) -> dict[str, Any]:
    return {
        "slew": _null_if_infinite(actuator.slew),
        "delay": int(actuator.delay),
        "values": list(map(float, actuator.values)),
        "dwell": int(actuator.dwell),
    }


def _actuator_from_json(saved: Mapping[str, Any]) -> Actuator:
    delay, dwell, values = saved["delay"], saved["dwell"], tuple(map(float, saved["values"]))
    slew, whole = _infinite_if_null(saved["slew"]), type(delay) is type(dwell) is int
    if not (whole and 0 <= delay <= MAX_DELAY and 0 <= dwell <= MAX_DWELL and slew > 0):
        raise ValueError("an actuator's slew, delay or dwell is out of range")
    if len(values) > MAX_VALUES or not (np.diff(as_floats(values, "values")) > 0).all():
        raise ValueError("an actuator's values are too many or out of order")
    return Actuator(slew, delay, values, dwell)


def _consistent(e: Equations) -> bool:
    sizes = [
        0 < len(e.x) == len(e.rates) == len(e.noise) == len(e.periodic) <= MAX_STATES,
        0 < len(e.u) == len(e.actuators) <= MAX_CONTROLS,
        len(e.labels) == len(e.barriers) <= MAX_BARRIERS,
        len(e.signals) <= MAX_SIGNALS and len(e.unknowns) <= MAX_UNKNOWNS,
        len(e.sensors) <= MAX_SENSORS and len(e.goal) < 2 and len(set(map(len, e.noise))) == 1,
    ]
    numbers = [
        (np.diff(e.box[:-1]) > 0).all(),
        0 <= e.discount_rate < math.inf and 0 < e.sample_time < math.inf,
        e.horizon == math.inf or 0 < e.horizon < (MAX_HORIZON + 1) * e.sample_time,
        all(0 <= sensor.noise < math.inf for sensor in e.sensors),
    ]
    return all(sizes) and all(numbers)
