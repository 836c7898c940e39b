"""Allocate the loops' memory and scratch arrays. records.py explains the sizes' letters."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from kernelrl.checks import Floats
from kernelrl.solvers.predictive.programs import Formulas
from kernelrl.solvers.predictive.records import Tables, Work
from kernelrl.solvers.predictive.stages import FAR, TRIALS
from kernelrl.solvers.predictive.switching import SEGMENTS

__all__ = ["work_of"]

_FIRST_EFFORT = 2  # the first sample may take this many times the usual iterations


def work_of(t: Tables, formulas: Formulas, widths: Floats, lanes: int) -> Work:
    """Return a workspace whose memory is as it must be before the first sample."""
    n, m, b, s = len(t.rest_weights), len(t.delays), len(t.clearances), len(t.signal_ranges)
    e, p, N, v, z = len(t.prior), len(t.sensor_period), len(t.steps), len(t.span), len(t.terminal)
    active, segments = N * m + 2 + (N if b else 0), SEGMENTS if t.window else 0
    kept = _by_name(
        ((), "samples effort told boost slipped strayed damping random"),
        ((e,), "estimate"),
        ((e, e), "covariance"),
        ((p,), "bias"),
        ((p + s,), "ages"),
        ((s,), "signals"),
        ((t.delays.max() + 1, m), "sent"),
        ((n + m,), "target"),
        ((n,), "costate"),
        ((b,), "trust"),
        ((N + 1, v), "plan"),
        ((N, m, v), "gains"),
        ((N + 1,), "planned"),
        ((1 + active,), "last_active"),
        ((m, segments), "switch_times switch_levels"),
    )
    memory = _parts("memory", **kept)
    memory["effort"][...] = _FIRST_EFFORT
    memory["slipped"][...] = FAR
    memory["random"][...], memory["target"][:] = 20240229, t.first_target
    memory["signals"][:], memory["sent"][:] = t.signal_ranges.mean(axis=1), t.first_target[n:]
    inputs = _rows("lanes", formulas.rows, lanes, 0)
    inputs["uncertain"] = inputs["lanes"][:e]
    entries = max(len(t.factor_rows), len(t.final_rows))
    outputs = _rows("results", formulas.outputs(widths), lanes, entries)
    shapes = _by_name(
        ((), "count ending relaxed actives nearness"),
        ((p + s,), "reading"),
        ((m,), "applied command"),
        ((m + 3,), "answer"),
        ((n + m,), "start target_step"),
        ((2 * m + b + 1, n + m + 2), "target_rows"),
        ((lanes,), "nudges ends"),
        ((e,), "kalman_gain correction"),
        ((e, e), "product sigma_points"),
        ((e + m, e), "transition"),
        ((max(e, z),), "sensitivity"),
        ((b,), "early_margins riding prices watched last_exposure last_worst threats leeway"),
        ((b, e), "worst_estimates"),
        ((b, len(t.jumping)), "worst_signals"),
        ((b, m), "escapes"),
        ((N + 1,), "grid"),
        ((N + 1, v), "gradients moves"),
        ((N, 2 * b), "backoffs alerts"),
        ((N, 2 * b, v), "normals"),
        ((N, z, v), "jacobians"),
        ((N, n, v), "midway"),
        ((N, n), "middles"),
        ((N, m), "offsets roots"),
        ((N, 4 * m + 2 * b), "room slack"),
        ((v + 1, v), "hessian"),
        ((z + 1, z), "value"),
        ((v, v), "factor projected"),
        ((2, v), "adjoint"),
        ((N * m,), "whitened"),
        ((active,), "active constants multipliers wanted"),
        ((active, N * m), "rows"),
        ((active, active), "triangle"),
        ((TRIALS,), "merits costs backup_margins"),
        ((N + 1, v, TRIALS), "trials"),
        ((N, TRIALS), "feedback"),
        ((v, TRIALS), "deviations"),
        ((b, TRIALS), "margins"),
        ((TRIALS, m, segments), "trial_times trial_levels"),
    )
    scratch: dict[str, Any] = {
        name: np.zeros(shape, Work.fields[name][0]) for name, shape in shapes.items()
    }
    return Work(**memory, **inputs, **outputs, **scratch)


def _by_name(*groups: tuple[tuple[int, ...], str]) -> dict[str, tuple[int, ...]]:
    return {name: shape for shape, names in groups for name in names.split()}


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
