"""An identified model as discrete-time `Equations`, in the log's own units."""

import numpy as np

from kernelrl.checks import Floats
from kernelrl.models.state_space.columns import Columns
from kernelrl.models.state_space.estimation import Predictor
from kernelrl.models.state_space.loops import Dynamics
from kernelrl.models.symbolic.definition import Actuator, Equations, Sensor
from kernelrl.models.symbolic.terms import Term, as_term, dot, variables

__all__ = ["as_equations", "innovation_gain"]

_ROOM = 5.0  # standard deviations in a hidden state's range
_SENSED = 0.3  # of the prediction error's standard deviation, which is put down to the sensor


def as_equations(predictor: Predictor, columns: Columns) -> Equations:
    """Return the model with a zero cost and a sample time of 1.

    The states are the plant's, the loads, the value of each sensor, and the delay lines of the
    signals. The noise is that of the innovation form, so a Kalman filter refinds the fitted gain.
    """
    model, count = predictor.model, len(columns.action_names)
    hidden = variables(f"state_{i}" for i in range(model.order))
    hidden += variables(f"{name}_load" for name in columns.names[: model.drifts])
    values, given = variables(columns.names), variables(columns.input_names)
    delays, lines, moved, inputs = dict(zip(columns.used, model.delays, strict=True)), [], [], []
    for j, delay in delays.items():
        line = variables(f"{given[j].value}_{k + 1}_ago" for k in range(delay * (j >= count)))
        lines += [(variable, j) for variable in line]
        moved += [given[j], *line][:-1]
        inputs.append(([given[j], *line][-1] - columns.inputs.centre[j]) / columns.inputs.spread[j])
    results = _row(model.dynamics, [*hidden, *inputs])
    centre, spread = columns.sensors
    outputs = [c + s * y for c, s, y in zip(centre, spread, results[model.size :], strict=True)]
    noise = innovation_gain(predictor, columns) * spread @ np.linalg.cholesky(predictor.noise)
    sensed = _SENSED * spread * np.sqrt(predictor.noise.diagonal())
    reach = _ROOM * np.sqrt(
        (predictor.scatter**2).sum(1) + (predictor.typical[:-1] ** 2).sum(0) + 1e-4
    )
    middle, ranges = predictor.typical[-1], columns.input_ranges
    boxes = [np.column_stack([middle - reach, middle + reach]), columns.sensor_ranges]
    return Equations(
        x=[*hidden, *values, *(variable for variable, _ in lines)],
        u=given[:count],
        ranges=np.vstack([*boxes, ranges[[j for _, j in lines]], ranges[:count]]),
        periodic=[False] * len(noise),
        rates=[*results[: model.size], *outputs, *moved],
        noise=[list(map(as_term, row)) for row in noise],
        cost=as_term(0),
        barriers=[],
        labels=[],
        goal=[],
        discount_rate=0.0,
        sample_time=1.0,
        signals=given[count:],
        signal_ranges=ranges[count:],
        sensors=[Sensor(y.value, y, float(size)) for y, size in zip(values, sensed, strict=True)],
        actuators=[Actuator(delay=delays[j]) for j in range(count)],
        discrete=True,
    )


def innovation_gain(predictor: Predictor, columns: Columns) -> Floats:
    """Return what the states of `as_equations` gain from each sensor's prediction error."""
    model, spread = predictor.model, columns.sensors.spread
    lines = sum(model.delays[len(columns.action_names) :])
    return np.vstack([model.dynamics.gain / spread, np.eye(len(spread) + lines, len(spread))])


def _row(dynamics: Dynamics, arguments: list[Term]) -> list[Term]:
    """Return (x', ŷ) as terms in (x, u)."""
    ridges = []
    for k, direction in enumerate(dynamics.projections):
        z, steps = dot(direction, arguments), slice(*dynamics.bounds[k : k + 2])
        pairs = zip(dynamics.centres[steps], np.exp(dynamics.sharpness[steps]), strict=True)
        scaled = [(z - centre) * sharpness for centre, sharpness in pairs]
        ridges.append(dot(dynamics.weights[steps], [t / (1 + t * t) ** 0.5 for t in scaled]))
    return [dot(row, [*arguments, 1, *ridges]) for row in dynamics.matrix]
