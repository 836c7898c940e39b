"""Fill the loops' constants for a system and its settings."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from kernelrl.checks import Floats
from kernelrl.models.symbolic.calculus import depends, jacobian
from kernelrl.models.symbolic.native import WIDTH, Native
from kernelrl.models.symbolic.system import System
from kernelrl.solvers.predictive.programs import Formulas, ramps, readings
from kernelrl.solvers.predictive.records import Tables
from kernelrl.solvers.predictive.settings import Settings, carries_controls
from kernelrl.solvers.predictive.smoothing import sampled, spread
from kernelrl.solvers.predictive.stages import FAR, NUDGE, TRIALS

__all__ = ["lane_count", "plant_tables", "tables_of"]

_EXACT = 1e-7  # of its spread: the deviation of a reading that is said to have none
_STATE_TOLERANCE, _UNKNOWN_TOLERANCE = 0.1, 0.02  # shares of the ranges
_LOAD_TOLERANCE, _LARGEST_LOAD = 0.02, 10.0


def plant_tables(system: System, loads: int) -> dict[str, Any]:
    """Return the fields of `Tables` that follow from the system alone."""
    e, n, m = system.equations, len(system.low), len(system.control_low)
    ranges = np.vstack([e.ranges, e.ranges[n:]]) if any(carries_controls(e)) else e.ranges
    levels = np.zeros((m, max(len(a.values) for a in e.actuators)))
    for row, actuator in zip(levels, e.actuators, strict=True):
        row[: len(actuator.values)] = actuator.values
    noise = np.array([sensor.noise for sensor in e.sensors] or [0.0] * n)
    moved = [*e.barriers, *(e.rates[i] for i in np.flatnonzero(system.affecting(e.barriers)))]
    return {
        "discrete": e.discrete,
        "sample_time": e.sample_time,
        "discount": e.discount_rate * e.sample_time,
        "horizon": round(e.horizon / e.sample_time) if e.horizon < math.inf else 0,
        "middle": ranges.mean(axis=1),
        "span": np.diff(ranges).ravel(),
        "period": np.r_[system.periods, np.zeros(len(ranges) - n)],
        "signal_ranges": e.signal_ranges,
        "control_ranges": e.ranges[n:],
        "slew": [FAR if a.values else min(a.slew * e.sample_time, FAR) for a in e.actuators],
        "secants": np.r_[np.ones(n), np.resize(_secants(system), len(ranges) - n)],
        "ramps": ramps(e),
        "delays": [a.delay for a in e.actuators],
        "least_delay": min(a.delay for a in e.actuators),
        "dwell": [a.dwell for a in e.actuators],
        "levels": levels,
        "level_counts": [len(a.values) for a in e.actuators],
        "sensor_variance": np.maximum(noise, _EXACT * spread(e, readings(e))) ** 2,
        "sensor_period": _sensor_periods(system),
        "jumping": np.flatnonzero(depends(moved, e.signals)),
        **_estimate_limits(system, loads),
    }


def lane_count(plant: Mapping[str, Any], settings: Settings) -> int:
    """Return the most lanes that any loop uses, in whole vectors."""
    m, size = len(plant["delays"]), len(settings.estimator.prior)
    doubting = 2 * (len(plant["jumping"]) + m) if len(settings.scales.barriers) else m
    most = max(1 + size + doubting, 1 + len(plant["span"]), len(settings.look_ahead.steps), TRIALS)
    return WIDTH * math.ceil(most / WIDTH)


def tables_of(
    plant: Mapping[str, Any], formulas: Formulas, settings: Settings, code: Mapping[str, Native]
) -> Tables:
    """Return the constants, given `plant_tables` and the compiled programs."""
    scales, estimator = settings.scales, settings.estimator
    terminal, look = settings.terminal, settings.look_ahead
    stage, final = formulas.curvature(look.exact), formulas.final_curvature
    return Tables(
        **plant,
        **{name: native.address for name, native in code.items()},
        barrier_sizes=scales.barriers,
        clearances=scales.clearances,
        suspicion=scales.suspicion,
        cost_scale=scales.cost,
        **{name: value for name, value in vars(estimator).items() if name != "loads"},
        sample_steps=look.steps[0],
        **{name: value for name, value in vars(look).items() if name != "stiff"},
        factor_rows=stage.rows,
        factor_columns=stage.columns,
        final_rows=final.rows,
        final_columns=final.columns,
        rests=terminal.rests,
        first_target=terminal.target,
        rest_weights=terminal.rest_weights,
        costate_bounds=terminal.costate_bounds,
        terminal=terminal.hessian,
        centres=terminal.centres.T,
        values=terminal.values,
        basin=terminal.basin,
    )


def _secants(system: System) -> Floats:
    """A control that has no effect over a part of its range needs differences that span that."""
    e = system.equations
    slopes = sampled(e, [entry for row in jacobian(e.rates, e.u) for entry in row])
    flat = ~slopes.reshape(-1, len(e.x), len(e.u)).any(axis=1)
    shares = flat.mean(axis=0) * ~flat.all(axis=0)
    return np.where(shares > 0, np.minimum(1.5 * shares, 0.5) / NUDGE, 1.0)


def _sensor_periods(system: System) -> Floats:
    """A sensor that is a multiple of an angle, plus anything else, repeats with it."""
    e = system.equations
    slopes = sampled(e, [entry for row in jacobian(readings(e), e.x) for entry in row])
    steady = np.where(np.ptp(slopes, axis=0) == 0, np.abs(slopes[0]), 0.0)
    return (steady.reshape(-1, len(e.x)) * system.periods).max(axis=1)


def _estimate_limits(system: System, loads: int) -> dict[str, Floats]:
    """An unknown may be estimated far beyond its range, to explain a load, but keeps its sign."""
    e, n = system.equations, len(system.low)
    low, high = e.unknown_ranges.T
    reach = _LARGEST_LOAD * (high - low)
    bounds = [np.where(low > 0, low / 4, low - reach), np.where(high < 0, high / 4, high + reach)]
    unit = np.tile([-1.0, 1.0], (loads, 1))
    ranges = np.vstack([e.unknown_ranges, 0 * unit, e.ranges[:n]])
    # An identified model expects loads, and its states have no meaning of their own.
    watched = system.affecting([e.cost, e.final_cost, *e.barriers, *e.goal]) & (not e.discrete)
    tolerances = [
        _UNKNOWN_TOLERANCE * (high - low),
        np.full(loads, FAR if e.discrete else _LOAD_TOLERANCE),
        np.where(watched & (system.periods == 0), _STATE_TOLERANCE * system.span, FAR),
    ]
    return {
        "estimate_ranges": ranges,
        "estimate_bounds": np.vstack(
            [np.transpose(bounds), _LARGEST_LOAD * unit, np.tile([-FAR, FAR], (n, 1))]
        ),
        "estimate_spans": np.r_[high - low, np.full(loads, 2.0), system.span],
        "tolerances": np.concatenate(tolerances),
    }
