"""Fill the loops' records for a system and its settings."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from kernelrl.checks import Floats
from kernelrl.models.symbolic.calculus import depends, jacobian
from kernelrl.models.symbolic.native import WIDTH, Native
from kernelrl.models.symbolic.system import System
from kernelrl.solvers.predictive.programs import Formulas, ramps, readings
from kernelrl.solvers.predictive.records import Tables, Work
from kernelrl.solvers.predictive.settings import Settings, carries_controls
from kernelrl.solvers.predictive.smoothing import sampled, spread
from kernelrl.solvers.predictive.stages import FAR, NUDGE, TRIALS
from kernelrl.solvers.predictive.switching import SEGMENTS

__all__ = ["lane_count", "plant_tables", "tables_of", "work_of"]

_FIRST_EFFORT = 2  # the first sample may take this many times the usual iterations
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


def work_of(t: Tables, formulas: Formulas, widths: Floats, lanes: int) -> Work:
    """Return a workspace whose memory is as it must be before the first sample."""
    n, m, b, s = len(t.rest_weights), len(t.delays), len(t.clearances), len(t.signal_ranges)
    e, p, N, v, z = len(t.prior), len(t.sensor_period), len(t.steps), len(t.span), len(t.terminal)
    active, segments = N * m + 2 + (N if b else 0), SEGMENTS if t.window else 0
    memory = _parts(
        "memory",
        **dict.fromkeys(
            ["samples", "effort", "told", "boost", "slipped", "strayed", "damping", "random"], ()
        ),
        **{"estimate": (e,), "covariance": (e, e), "bias": (p,), "ages": (p + s,), "signals": (s,)},
        **{"sent": (t.delays.max() + 1, m), "target": (n + m,), "costate": (n,), "trust": (b,)},
        **{"plan": (N + 1, v), "gains": (N, m, v), "planned": (N + 1,)},
        **{"last_active": (1 + active,)},
        **dict.fromkeys(["switch_times", "switch_levels"], (m, segments)),
    )
    memory["effort"][...] = _FIRST_EFFORT
    memory["slipped"][...] = FAR
    memory["random"][...], memory["target"][:] = 20240229, t.first_target
    memory["signals"][:], memory["sent"][:] = t.signal_ranges.mean(axis=1), t.first_target[n:]
    inputs = _rows("lanes", formulas.rows, lanes, 0)
    inputs["uncertain"] = inputs["lanes"][:e]
    entries = max(len(t.factor_rows), len(t.final_rows))
    outputs = _rows("results", formulas.outputs(widths), lanes, entries)
    shapes = {
        **{"reading": (p + s,), "applied": (m,), "answer": (m + 3,), "start": (n + m,)},
        **dict.fromkeys(["nudges", "ends"], (lanes,)),
        **{"transition": (e + m, e), "product": (e, e), "sensitivity": (max(e, z),)},
        **dict.fromkeys(["kalman_gain", "correction"], (e,)),
        **dict.fromkeys(["early_margins", "riding", "prices", "watched"], (b,)),
        **dict.fromkeys(["last_exposure", "last_worst", "threats", "leeway"], (b,)),
        **{"doubts": (e, e), "worst_estimates": (b, e), "worst_signals": (b, len(t.jumping))},
        **{"escapes": (b, m), "backup_margins": (TRIALS,), "command": (m,)},
        **dict.fromkeys(["backoffs", "alerts"], (N, 2 * b)),
        **{"normals": (N, 2 * b, v), "grid": (N + 1,)},
        **dict.fromkeys(["count", "ending", "relaxed", "actives", "nearness"], ()),
        **{"jacobians": (N, z, v), "midway": (N, n, v), "middles": (N, n)},
        **dict.fromkeys(["gradients", "moves"], (N + 1, v)),
        **dict.fromkeys(["room", "slack"], (N, 4 * m + 2 * b)),
        **{"hessian": (v + 1, v), "value": (z + 1, z), "factor": (v, v), "projected": (v, v)},
        **dict.fromkeys(["offsets", "roots"], (N, m)),
        **{"whitened": (N * m,), "adjoint": (2, v)},
        **{"rows": (active, N * m), "triangle": (active, active)},
        **dict.fromkeys(["active", "constants", "multipliers", "wanted"], (active,)),
        **{"trials": (N + 1, v, TRIALS), "feedback": (N, TRIALS), "deviations": (v, TRIALS)},
        **{"merits": (TRIALS,), "costs": (TRIALS,), "margins": (b, TRIALS)},
        **dict.fromkeys(["trial_times", "trial_levels"], (TRIALS, m, segments)),
        **{"target_rows": (2 * m + b + 1, n + m + 2), "target_step": (n + m,)},
    }
    scratch: dict[str, Any] = {
        name: np.zeros(shape, Work.fields[name][0]) for name, shape in shapes.items()
    }
    return Work(**memory, **inputs, **outputs, **scratch)


def _parts(whole: str, /, **shapes: tuple[int, ...]) -> dict[str, Floats]:
    """Return one flat array, which starts on a cache line, and its parts of these shapes."""
    sizes = [math.prod(shape) for shape in shapes.values()]
    room = np.zeros(sum(sizes) + 8)
    block = room[-room.ctypes.data // 8 % 8 :][: sum(sizes)]
    pieces = zip(shapes.items(), np.split(block, np.cumsum(sizes)[:-1]), strict=True)
    return {whole: block} | {name: piece.reshape(shape) for (name, shape), piece in pieces}


def _rows(whole: str, groups: Mapping[str, Any], lanes: int, least: int) -> dict[str, Floats]:
    """Return a table with a row for each term of each group, and at least `least` in all."""
    shapes = {name: (len(terms), lanes)[-Work.fields[name][1] :] for name, terms in groups.items()}
    spare = max(least - sum(map(len, groups.values())), 0)
    parts = _parts(whole, **shapes, spare=(spare, lanes))
    del parts["spare"]
    return parts | {whole: parts[whole].reshape(-1, lanes)}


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
