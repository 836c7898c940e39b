"""A log's columns: their names, ranges and units, and the way to and from a model's own units."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from kernelrl.checks import Floats, as_floats
from kernelrl.data.transitions import Transitions
from kernelrl.models.state_space.records import Records, Scaling

__all__ = ["Columns"]


@dataclass(frozen=True, eq=False)
class Columns:
    """The sensors, and the inputs, which are the actions and then the signals.

    Attributes:
        sensor_ranges, input_ranges: (columns, 2), as logged, or an action's `limits`.
        periods: each sensor's period, or 0.
        used: the inputs that reach the plant.
    """

    names: tuple[str, ...]
    action_names: tuple[str, ...]
    signal_names: tuple[str, ...]
    sensors: Scaling
    inputs: Scaling
    sensor_ranges: Floats
    input_ranges: Floats
    periods: Floats
    used: tuple[int, ...]

    @classmethod
    def of(cls, data: Transitions, records: Records) -> Self:
        """Measure a log's records. Every input is used."""
        names = data.names, data.action_names, data.signal_names
        scalings = Scaling.of(records.readings), Scaling.of(records.inputs)
        ranges = _ranges(records.readings, scalings[0]), _ranges(records.inputs, scalings[1])
        for name, limits in data.limits.items():
            ranges[1][data.action_names.index(name)] = limits
        return cls(*names, *scalings, *ranges, data.periods, tuple(range(len(ranges[1]))))

    @property
    def input_names(self) -> tuple[str, ...]:
        """The actions' names and then the signals'."""
        return self.action_names + self.signal_names

    def standardised(self, records: Records) -> Records:
        """Return records as a model takes them."""
        inputs = self.inputs.inward(records.inputs)[:, self.used]
        return Records(
            np.ascontiguousarray(self.sensors.inward(records.readings)), inputs, records.starts
        )

    def to_json(self) -> dict[str, Any]:
        """Return plain data."""
        return {name: np.asarray(value).tolist() for name, value in vars(self).items()}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        """Undo `to_json`. Anything inconsistent raises ValueError."""
        names, actions, signals = (
            tuple(map(str, saved[key])) for key in ("names", "action_names", "signal_names")
        )
        p, m, used = len(names), len(actions + signals), tuple(map(int, saved["used"]))

        def numbers(key: str, *shape: int) -> Floats:
            return as_floats(saved[key], key).reshape(shape)

        sensors, inputs = Scaling(*numbers("sensors", 2, p)), Scaling(*numbers("inputs", 2, m))
        ranges = numbers("sensor_ranges", p, 2), numbers("input_ranges", m, 2)
        ordered = list(used) == sorted({*used, *range(len(actions))} & {*range(m)})
        sizes = np.concatenate([sensors.spread, inputs.spread, np.diff(np.vstack(ranges))[:, 0]])
        if not (p and actions and ordered and (sizes > 0).all()):
            raise ValueError("the model's columns do not fit together")
        return cls(names, actions, signals, sensors, inputs, *ranges, numbers("periods", p), used)


def _ranges(values: Floats, scaling: Scaling) -> Floats:
    low, high = np.nanmin(values, axis=0), np.nanmax(values, axis=0)
    room = np.where(high > low, 0, scaling.spread)
    return np.column_stack([low - room, high + room])
