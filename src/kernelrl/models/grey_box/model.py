"""The model that `identify` returns for a system."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from kernelrl.checks import Array, Floats, as_count, as_floats
from kernelrl.models.grey_box.predictor import Predictor
from kernelrl.models.grey_box.process import FittedProcess
from kernelrl.models.state_space.base import IdentifiedModel
from kernelrl.models.state_space.model import StateSpaceModel
from kernelrl.models.state_space.records import Records
from kernelrl.models.state_space.validation import HeldOut
from kernelrl.models.symbolic.definition import MAX_DELAY, Equations
from kernelrl.models.symbolic.system import System

__all__ = ["GreyBoxModel"]

_NOISIER = 1.5  # times the declared noise, from which a sensor's noise is taken from the log


@dataclass(frozen=True, eq=False, repr=False)
class GreyBoxModel(IdentifiedModel):
    """A system whose unknowns and missing terms were fitted to a log.

    `info["unknowns"]` has each one's value, standard error, kind and narrowed range.

    Attributes:
        lead: the fitted equations with their filter.
        linear: the best linear model of the same log, which knows nothing of the equations.
        plausible: (draws, parameters), the points behind `draws`.
    """

    has_cost: ClassVar[bool] = True
    lead: Predictor
    linear: StateSpaceModel
    plausible: Floats
    held_out: HeldOut
    info: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        vars(self).update(columns=self.linear.columns, records=self.linear.records)

    def __repr__(self) -> str:
        values = ", ".join(f"{name} = {value:.4g}" for name, value in self.unknowns.items())
        count = len(self.lead.structure.kernels)
        return f"<GreyBoxModel with {values or 'no unknowns'} and {count} correction(s)>"

    @property
    def unknowns(self) -> dict[str, float]:
        """Each unknown's value. That of a load is its mean in the log."""
        structure = self.lead.structure
        values = structure.values(self.lead.point).tolist()
        return dict(zip(structure.system.unknown_names, values, strict=False))

    @cached_property
    def system(self) -> System:
        """What `solve` designs for: the `equations` as a system."""
        return System.of(self.equations())

    def equations(self) -> Equations:
        """Return the file's equations, cost and limits, with what the log has taught.

        That is the corrections, the narrowed ranges, other dead times, and noisier sensors.
        """
        structure, wiring = self.lead.structure, self.lead.structure.wiring
        e = structure.corrected(structure.values(self.lead.point)[structure.count :].tolist())
        found = dict(zip(wiring.sensors, np.sqrt(self.lead.noise.sensors).tolist(), strict=True))
        sensors = [
            replace(s, noise=found[s.name]) if found.get(s.name, 0) > _NOISIER * s.noise else s
            for s in e.sensors
        ]
        actuators = [
            replace(kind, delay=min(round(delay * wiring.step / e.sample_time), MAX_DELAY))
            for kind, delay in zip(e.actuators, wiring.delays, strict=True)
        ]
        ranges = [self.info["unknowns"][name]["range"] for name in structure.system.unknown_names]
        narrowed = as_floats(ranges, "ranges").reshape(structure.count, 2)
        return replace(e, sensors=sensors, actuators=actuators, unknown_ranges=narrowed)

    def predict(self, readings: ArrayLike, inputs: ArrayLike) -> Floats:
        """Return the sensors (n, p) at the rows of `inputs`, as `StateSpaceModel.predict` does."""
        return self.lead.run(self.linear.record(readings, inputs)).predictions

    def residuals(self, records: Records | None = None) -> Floats:
        """Return the one-step prediction errors (rows, p), by default along its own records."""
        rows = records or self.records
        return rows.readings - self.lead.run(rows).predictions

    def step_response(self, steps: int) -> Floats:
        """Return the change of each sensor for a unit step in each input, (steps, p, m).

        It is the slope between steps up and down at row 0, from the log's mean input and state.
        """
        return self.lead.step_response(as_count(steps, "steps"), self.columns.inputs.spread)

    def stored(self) -> tuple[dict[str, Any], dict[str, Array]]:
        linear, arrays = self.linear.stored()
        header = {"info": self.info, "grey_box": self.lead.to_json(), "linear": linear}
        own = {f"grey_box_{name}": array for name, array in self.held_out._asdict().items()}
        return header, arrays | own | {"plausible": self.plausible}

    @classmethod
    def restore(cls, header: dict[str, Any], arrays: dict[str, Array]) -> Self:
        """Undo `save`. Anything inconsistent raises ValueError."""
        linear = StateSpaceModel.restore(header["linear"], arrays)
        sizes = len(linear.names), len(linear.columns.input_names)
        lead = Predictor.from_json(header["grey_box"], *sizes)
        points = as_floats(arrays["plausible"], "plausible")
        held_out = HeldOut.restore(arrays, linear.records, "grey_box_")
        model = cls(lead, linear, points, held_out, header["info"])
        sound = [
            len(points) and points.shape[1:] == lead.point.shape,
            (np.diff(model.equations().unknown_ranges) > 0).all(),
            isinstance(model.info["problems"], list),
        ]
        if not all(sound):
            raise ValueError("the model's parts do not fit together")
        return model

    def _drawn(self, draw: Floats) -> Self:
        return replace(self, lead=replace(self.lead, point=draw))

    def _process(self) -> FittedProcess:
        return FittedProcess(self.lead)
