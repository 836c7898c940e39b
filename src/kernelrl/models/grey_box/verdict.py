"""What a grey-box model's `info` says: its unknowns, corrections, errors and problems."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from kernelrl.models.grey_box.correction import sizes
from kernelrl.models.grey_box.fitting import Fit
from kernelrl.models.grey_box.kernel import arguments_of
from kernelrl.models.grey_box.model import GreyBoxModel
from kernelrl.models.grey_box.search import largest_pole
from kernelrl.models.grey_box.unknowns import Unknowns
from kernelrl.models.grey_box.wiring import Wiring
from kernelrl.models.state_space.scoring import FreeRuns, relative_spread, response_time, rms

__all__ = ["summary"]

_WORSE = 2.0  # times the linear model's error, from which the equations do not fit
_SLIGHT, _SLIGHT_STEP = 0.05, 0.01  # of a sensor's spread: a free run's error, and one step's
_SHARED = "closed_loop", "setpoints"


def summary(
    model: GreyBoxModel, fit: Fit, unknowns: Unknowns, declared: Wiring, notes: list[str]
) -> dict[str, Any]:
    """Return the `info` of a model that came from this fit."""
    structure, readings = fit.structure, model.records.readings
    wiring, names = structure.wiring, [v.value for v in arguments_of(structure.system.equations)]
    runs = FreeRuns(model.names, model.records, model.held_out)
    errors = runs.figures() | {"spread": model.linear.info["held_out"]["spread"]}
    settled = model.records.past(20 + wiring.lag)
    steps = [runs.by_sensor(rms(each.residuals()[settled])) for each in (model, model.linear)]
    misfits = list(_misfits(model, errors, *steps))
    response = wiring.lag + response_time(largest_pole(fit), fit.records, 10)
    return {
        "problems": [*misfits, *unknowns.problems()],
        "notes": [*notes, *_departures(model, declared), *unknowns.notes()],
        "rows": len(readings),
        "records": len(model.records.lengths),
        "missing": int(np.isnan(readings).sum()),
        **{key: model.linear.info[key] for key in _SHARED},
        "time_step": wiring.step,
        "criterion": "prediction error" if fit.noise.process.any() else "free-run error",
        "unknowns": unknowns.describe(narrow=not misfits),
        "corrections": [
            {
                "rate": names[kernel.state],
                "of": dict(
                    zip([names[i] for i in kernel.arguments], map(list, kernel.ranges), strict=True)
                ),
                "size": size,
            }
            for kernel, size in zip(structure.kernels, sizes(fit), strict=True)
        ],
        "order": structure.order,
        "delays": {
            model.action_names[column]: delay
            for column, delay in zip(wiring.inputs, wiring.delays, strict=False)
        },
        "noise": steps[0],
        "held_out": errors,
        "response_time": response,
        "uncertainty": _uncertainty(model, response),
    }


@np.errstate(all="ignore")
def _uncertainty(model: GreyBoxModel, steps: int) -> dict[str, float]:
    """Return how far the draws' step responses are from the model's, over its size."""
    every, spread = [model, *model.draws(len(model.plausible))], model.columns.sensors.spread
    response, *draws = (each.step_response(steps) / spread[:, None] for each in every)
    shares = relative_spread(response, np.array(draws))
    return {
        name: float(shares[j])
        for j, name in enumerate(model.columns.input_names)
        if response[..., j].any() or name in model.action_names
    }


def _misfits(
    model: GreyBoxModel, errors: dict[str, Any], ours: dict[str, float], linear: dict[str, float]
) -> Iterator[str]:
    """Yield a problem for each sensor that a linear model predicts far better."""
    hint = "".join(f" {text}" for text in _outside(model))
    for name, spread in errors["spread"].items():
        tests = [
            ("held-out free runs", errors["model"][name], errors["linear"][name], _SLIGHT),
            ("one-step predictions", ours[name], linear[name], _SLIGHT_STEP),
        ]
        for what, error, yardstick, slight in tests:
            if error > max(_WORSE * yardstick, slight * spread):
                yield (
                    f"The equations do not fit {name}: their {what} are off by {error:.3g}, and a "
                    f"linear model's by {yardstick:.3g}.{hint} Check the signs, the units and the "
                    "time step, or look for a missing state."
                )
                break


def _outside(model: GreyBoxModel) -> Iterator[str]:
    """Yield a sentence for each input that lies far outside its declared range."""
    e, wiring = model.lead.structure.system.equations, model.lead.structure.wiring
    ranges = np.vstack([e.ranges[len(e.x) :], e.signal_ranges])
    for variable, column, (low, high) in zip(e.u + e.signals, wiring.inputs, ranges, strict=True):
        values = model.records.inputs[:, column]
        if column >= 0 and np.abs(values - values.clip(low, high)).max() > high - low:
            yield (
                f"{variable.value} goes from {values.min():.3g} to {values.max():.3g} in the log, "
                f"but its range is {low:g} to {high:g}."
            )


def _departures(model: GreyBoxModel, declared: Wiring) -> Iterator[str]:
    """Yield a note for each thing in which the log overruled the file."""
    system, wiring = model.lead.structure.system, model.lead.structure.wiring
    for j, name in enumerate(system.control_names):
        if wiring.delays[j] != declared.delays[j]:
            found, stated = (each.delays[j] * wiring.step for each in (wiring, declared))
            yield f"In the log {name} has a dead time of {found:g}; the file says {stated:g}."
        if wiring.slews[j] != declared.slews[j]:
            yield f"In the log {name} moves faster than its slew limit allows."
