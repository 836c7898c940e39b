"""Which of a log's columns are a system's sensors, controls and signals, and its time step."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from kernelrl.checks import Floats, as_positive
from kernelrl.data.columns import as_names
from kernelrl.data.logs.names import find, listed
from kernelrl.data.logs.options import option
from kernelrl.data.transitions import Transitions
from kernelrl.errors import InputError, suggestion
from kernelrl.models.grey_box.loops import Rows
from kernelrl.models.state_space.records import Records
from kernelrl.models.symbolic.calculus import depends
from kernelrl.models.symbolic.definition import MAX_DELAY, Equations
from kernelrl.models.symbolic.terms import Term

__all__ = ["Wiring", "measurable", "roles_for", "time_step_of"]

_UNITS = 1, 60, 3600, 86400, 1e3, 1e6, 1 / 60  # of a clock, in one unit of a file's time
_SAME, _NEAR = 0.02, 20.0


def measurable(e: Equations) -> dict[str, Term]:
    """Return what a log's column may read: a sensor, or else a state."""
    sensors = {sensor.name: sensor.reading for sensor in e.sensors}
    return sensors | {x.value: x for x in e.x if x.value not in sensors}


def roles_for(e: Equations, columns: Sequence[str]) -> dict[str, list[str]]:
    """Return the log options that pick out of a table the columns which a system names."""

    def among(names: Any) -> list[str]:
        exact = [name for name in names if name in columns]
        free = [column for column in columns if column not in taken]
        return exact + [c for name in names if name not in exact and (c := find(name, free))]

    taken = {*measurable(e), *(variable.value for variable in e.variables)}
    sensors = among([sensor.name for sensor in e.sensors])
    return {
        "state": sensors or among([x.value for x in e.x]),
        "action": among([u.value for u in e.u]),
        "signal": among([signal.value for signal in e.signals]),
    }


def time_step_of(data: Transitions, sample_time: float, given: Any) -> tuple[float, list[str]]:
    """Return the time between rows in the system's unit, and a note if that took a guess."""
    if given is not None:
        return as_positive(given, "time_step"), []
    taken = f"Its rows are taken to be {{:g}} apart; {option('time_step')} says otherwise."
    if (step := data.reading.get("time_step")) is None:
        return sample_time, [f"The log has no clock. {taken.format(sample_time)}"]
    if abs(step / sample_time - 1) < _SAME:
        return sample_time, []
    said = f"The log's clock steps by {step:g}, and sample_time is {sample_time:g}."
    if any(abs(step / unit / sample_time - 1) < _SAME for unit in _UNITS):
        return sample_time, [f"{said} That looks like another unit. {taken.format(sample_time)}"]
    if not 1 / _NEAR <= step / sample_time <= _NEAR:
        raise InputError(
            f"{said} Give the time between rows, in the system's unit, as {option('time_step')}."
        )
    return step, [f"{said} {taken.format(step)}"]


@dataclass(frozen=True)
class Wiring:
    """How a log drives and observes a system.

    Attributes:
        sensors: for each column of readings, its name in `measurable`.
        inputs: for each control and then each signal, its column of inputs; -1 if there is none.
        step: the time between rows.
        delays: each control's dead time in rows, which need not be whole.
        slews: each control's largest change from one row to the next, or 0 for no limit.
    """

    sensors: tuple[str, ...]
    inputs: tuple[int, ...]
    step: float
    delays: tuple[float, ...]
    slews: tuple[float, ...]

    @classmethod
    def of(cls, e: Equations, data: Transitions, step: float) -> Self:
        """Match the columns by name. Those that were never named are matched in order."""
        readable, controls = list(measurable(e)), [u.value for u in e.u]
        signals = [signal.value for signal in e.signals]
        usual = [sensor.name for sensor in e.sensors] or readable
        sensors = _matched(data.names, "state", usual, readable, "sensor or state")
        actions = _matched(data.action_names, "action", controls, controls, "control")
        logged = _in_order(data.signal_names, "signal", signals)
        needed = depends([*e.rates, *(measurable(e)[name] for name in sensors)], e.signals)
        inputs = [actions.index(name) if name in actions else -1 for name in controls]
        inputs += [
            len(actions) + logged.index(c) if (c := find(s, logged)) else -1 for s in signals
        ]
        wanted = zip(controls + signals, inputs, [True] * len(controls) + needed, strict=True)
        for name in (name for name, column, need in wanted if need and column < 0):
            kind, role = ("control", "action") if name in controls else ("signal", "signal")
            raise InputError(
                f"The system's equations need the {kind} {name!r}, which the log lacks. Give its "
                f"column that name, and list it in {option(role)}."
            )
        delays = (round(kind.delay * e.sample_time / step, 6) for kind in e.actuators)
        slews = (kind.slew * step if kind.slew < math.inf else 0.0 for kind in e.actuators)
        return cls(tuple(sensors), tuple(inputs), step, tuple(delays), tuple(slews))

    @classmethod
    def from_json(cls, saved: dict[str, Any], e: Equations, inputs: int) -> Self:
        """Undo `dataclasses.asdict`. Anything inconsistent raises ValueError."""
        delays, slews = (tuple(map(float, saved[key])) for key in ("delays", "slews"))
        names, columns = tuple(map(str, saved["sensors"])), tuple(map(int, saved["inputs"]))
        sound = [
            set(names) <= set(measurable(e)) and 0 < float(saved["step"]) < math.inf,
            len(columns) == len(e.u + e.signals) and len(delays) == len(slews) == len(e.u),
            all(-1 <= column < inputs for column in columns),
            all(0 <= number < math.inf for number in delays + slews),
            max(delays) <= 1e4 * MAX_DELAY,
        ]
        if not all(sound):
            raise ValueError("the model's columns do not fit its system")
        return cls(names, columns, float(saved["step"]), delays, slews)

    @property
    def lag(self) -> int:
        """The longest dead time, in whole rows."""
        return math.ceil(max(self.delays))

    def rows(self, records: Records) -> Rows:
        """Return records with the controls as they act, and the signals, in the system's order."""
        inputs = np.ascontiguousarray(records.inputs[:, self.inputs] * (np.array(self.inputs) >= 0))
        for j, (delay, slew) in enumerate(zip(self.delays, self.slews, strict=True)):
            commands = _slewed(inputs[:, j], slew, records) if slew else inputs[:, j]
            whole, part = int(delay), delay % 1
            late, later = (commands[records.earlier(whole + extra)] for extra in (0, 1))
            inputs[:, j] = late + part * (later - late)
        return Rows(np.ascontiguousarray(records.readings), inputs, records.starts.astype(np.int64))


def _in_order(names: Sequence[str], stem: str, usual: list[str]) -> list[str]:
    unnamed = tuple(names) == as_names(None, stem, stem, len(usual))
    return usual if unnamed else list(names)


def _matched(
    names: Sequence[str], role: str, usual: list[str], known: list[str], kind: str
) -> list[str]:
    found: list[str] = []
    for name in names if set(names) <= set(known) else _in_order(names, role, usual):
        if (match := find(name, known)) is None or match in found:
            raise InputError(
                f"The log's {role} {name!r} is no {kind} of the system, which has {listed(known)}."
                f"{suggestion(name, known)} Columns are matched by name; {option(role)} picks them."
            )
        found.append(match)
    return found


def _slewed(commands: Floats, slew: float, records: Records) -> Floats:
    if not ((np.abs(np.diff(commands)) > slew) & (records.ages[1:] > 0)).any():
        return commands
    accepted = commands.tolist()
    for t in np.flatnonzero(records.ages).tolist():
        accepted[t] = min(max(accepted[t], accepted[t - 1] - slew), accepted[t - 1] + slew)
    return np.array(accepted)
