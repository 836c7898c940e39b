"""The model that `identify` returns."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike

from kernelrl.checks import Array, Floats, as_count, as_floats, as_rows, by_name
from kernelrl.errors import InputError
from kernelrl.models.state_space.base import IdentifiedModel
from kernelrl.models.state_space.columns import Columns
from kernelrl.models.state_space.estimation import Predictor, together
from kernelrl.models.state_space.records import Records
from kernelrl.models.state_space.validation import HeldOut

if TYPE_CHECKING:
    from kernelrl.models.state_space.environment import Process
    from kernelrl.models.symbolic.definition import Equations

__all__ = ["StateSpaceModel"]

_GROUPS = ("members", "lead", "baseline", "linear_member", "plausible")


@dataclass(frozen=True, eq=False, repr=False)
class StateSpaceModel(IdentifiedModel):
    """A stochastic state-space model of a plant.

    Attributes:
        members: the predictors whose runs `predict` averages.
        lead: the one behind `equations`, `residuals` and the environment.
        baseline: the best linear one.
        linear_member: the one with which `linear` predicts. It differs if the plant integrates.
    """

    columns: Columns
    members: list[Predictor]
    lead: Predictor
    baseline: Predictor
    linear_member: Predictor
    plausible: list[Predictor]
    records: Records
    held_out: HeldOut
    info: dict[str, Any] = field(default_factory=dict)

    def __repr__(self) -> str:
        inputs, sensors = ", ".join(self.columns.input_names), ", ".join(self.names)
        return f"<StateSpaceModel of order {self.lead.model.order}: from {inputs} to {sensors}>"

    @property
    def linear(self) -> Self:
        """The best linear model of the same log."""
        return replace(self, members=[self.linear_member], lead=self.baseline)

    @property
    def gain(self) -> Floats:
        """The filter's gain for `equations`: x' = rates(x, u) + gain @ next residual."""
        from kernelrl.models.state_space.equations import innovation_gain

        return innovation_gain(self.lead, self.columns)

    def predict(self, readings: ArrayLike, inputs: ArrayLike) -> Floats:
        """Return the sensors (n, p) at the rows of `inputs`, running free after the readings end.

        Args:
            readings: (k, p), the sensors at the first k <= n rows, with NaN where one is missing.
                At those rows the result is the prediction from one row earlier.
            inputs: (n, m), the actions and then the signals. A row's input moves the next row.
        """
        record = self.columns.standardised(self.record(readings, inputs))
        runs = [member.run(record).predictions for member in self.members]
        return self.columns.sensors.outward(together(runs))

    def residuals(self, records: Records | None = None) -> Floats:
        """Return the one-step errors (rows, p), by default along its own records."""
        rows = self.columns.standardised(records or self.records)
        return (rows.readings - self.lead.run(rows).predictions) * self.columns.sensors.spread

    def step_response(self, steps: int) -> Floats:
        """Return the change of each sensor for a unit step in each input, (steps, p, m).

        The step is at row 0, and small, from the log's mean input and state.
        """
        change, columns = self.lead.step_response(as_count(steps, "steps")), self.columns
        response = np.zeros((*change.shape[:2], len(columns.input_names)))
        response[..., columns.used] = change
        return response * columns.sensors.spread[:, None] / columns.inputs.spread

    def equations(self) -> "Equations":
        """Return the model as discrete-time equations with a sample time of 1 and no cost."""
        from kernelrl.models.state_space.equations import as_equations
        from kernelrl.models.symbolic.definition import MAX_STATES

        equations = as_equations(self.lead, self.columns)
        if len(equations.x) > MAX_STATES:
            raise InputError(
                f"With its loads, its sensors and its signals' dead times, the model has "
                f"{len(equations.x)} states, and equations may have {MAX_STATES}. Name fewer "
                "sensors or signals, or resample the log."
            )
        return equations

    def stored(self) -> tuple[dict[str, Any], dict[str, Array]]:
        groups = self.members, [self.lead], [self.baseline], [self.linear_member], self.plausible
        header: dict[str, Any] = {"info": self.info, "columns": self.columns.to_json()}
        for name, group in zip(_GROUPS, groups, strict=True):
            header[name] = [predictor.to_json() for predictor in group]
        arrays = {name: getattr(self.records, name) for name in ("readings", "inputs", "starts")}
        return header, arrays | self.held_out._asdict()

    @classmethod
    def restore(cls, header: dict[str, Any], arrays: dict[str, Array]) -> Self:
        """Undo `save`. Anything inconsistent raises ValueError."""
        columns, rows = Columns.from_json(header["columns"]), len(arrays["inputs"])
        p, m = len(columns.names), len(columns.input_names)
        members, [lead], [baseline], [straight], plausible = (
            [Predictor.from_json(saved, p, len(columns.used)) for saved in header[name]]
            for name in _GROUPS
        )
        readings, starts = arrays["readings"].astype(float), arrays["starts"].astype(int).ravel()
        inputs = as_floats(arrays["inputs"], "inputs").reshape(rows, m)
        records = Records(readings.reshape(rows, p), inputs, starts)
        inside = starts[0] == 0 < records.lengths.min() and starts[-1] == rows
        inside &= not np.isinf(readings).any()
        if not (members and plausible and inside and isinstance(header["info"]["problems"], list)):
            raise ValueError("the model's parts do not fit together")
        held_out = HeldOut.restore(arrays, records)
        predictors = members, lead, baseline, straight, plausible
        return cls(columns, *predictors, records, held_out, header["info"])

    def _drawn(self, draw: Predictor) -> Self:
        return replace(self, members=[draw], lead=draw)

    def _process(self) -> "Process":
        from kernelrl.models.state_space.environment import InnovationForm

        return InnovationForm(self.lead, self.columns)

    def record(self, readings: Any, inputs: Any) -> Records:
        """Return the arguments of `predict` as one record, once they have been checked."""
        names = self.columns.input_names
        given = as_rows(by_name(inputs, names), f"inputs ({', '.join(names)})", len(names))
        try:
            seen = np.array(by_name(readings, self.names), dtype=float)
        except (TypeError, ValueError) as error:
            raise InputError(f"readings must be a rectangular array of numbers: {error}") from None
        p = len(self.names)
        seen = seen.reshape(-1, p) if seen.ndim < 2 and (p == 1 or seen.size in (0, p)) else seen
        if seen.shape[1:] != (p,) or len(seen) > len(given) or np.isinf(seen).any():
            raise InputError(
                f"readings must be finite or NaN, with the columns {list(self.names)} and no more "
                f"rows than the {len(given):,} of inputs. Its shape is {seen.shape}."
            )
        padded = np.vstack([seen, np.full((len(given) - len(seen), p), np.nan)])
        return Records(padded, given, np.array([0, len(given)])).unwrapped(self.columns.periods)
