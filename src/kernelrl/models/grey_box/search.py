"""Find the best fit: from several starts, with other dead times, corrected, by either criterion."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.compute.placement import even_points
from kernelrl.compute.threads import parallel_map
from kernelrl.errors import InputError
from kernelrl.models.grey_box.correction import SIGNIFICANT, corrected
from kernelrl.models.grey_box.fitting import Fit
from kernelrl.models.grey_box.loops import Noise
from kernelrl.models.grey_box.structure import Structure
from kernelrl.models.grey_box.wiring import Wiring
from kernelrl.models.state_space.records import Records
from kernelrl.models.symbolic.calculus import depends
from kernelrl.models.symbolic.definition import MAX_DELAY

__all__ = ["Found", "largest_pole", "search", "unfiltered"]

_STARTS, _CONTINUED, _START_ROWS = 16, 3, 1200
_FIRST, _PROCESS, _WANDER = 0.2, 3e-3, 1e-4  # first guesses of deviations, in spans of the ranges
_LEAST = 1e-5  # of a first guess of a deviation


class Found(NamedTuple):
    """A fit, and the one without corrections that it grew from."""

    fit: Fit
    plain: Fit


def search(
    structure: Structure,
    records: Records,
    loads: Array,
    feedback: bool,
    rng: np.random.Generator,
    progress: Callable[[float], None],
) -> list[Found]:
    """Return the best fit with a filter, and then the best without if that could be better.

    `loads` marks the unknowns that may wander.
    """
    rough, sample = structure.resolved(), records.sample(_START_ROWS, 20)
    points = [np.full(rough.count, 0.5)]
    points += list(even_points(_STARTS - 1, rough.count, rng)) if rough.count else []
    starts = parallel_map(lambda point: _begun(rough, sample, point, loads).tuned(2), points)
    point = _best_of(starts).point
    fit = _begun(structure.resolved(point), records, point, loads).tuned(4).converged(12)
    if not np.isfinite(fit.misfit):
        raise InputError(
            "The system's equations overflow or are undefined along this log, for every value of "
            "the unknowns that was tried. Check the columns' units, the time step and the ranges."
        )
    progress(0.3)
    filtered = _grown(fit, structure.wiring)
    progress(0.6)
    # A free run is biased under feedback, and cannot follow a plant that does not settle.
    settles = largest_pole(filtered.plain) < 1 - 4 / records.lengths.max()
    if feedback or not settles or not filtered.fit.restless:
        return [filtered]
    point = _best_of(list(map(unfiltered, starts))).point
    frees = [fit, _begun(structure.resolved(point), records, point, loads)]
    free = min((unfiltered(each).converged(8) for each in frees), key=lambda each: each.deviance)
    if not np.isfinite(free.misfit):
        return [filtered]
    found = _grown(free.recounted(), structure.wiring)
    return [filtered, found._replace(fit=found.fit.recounted())]


def largest_pole(fit: Fit) -> float:
    """Return the spectral radius of the plant's mean linearisation along the log."""
    mean = fit.track.transitions[:, :, : fit.structure.order].mean(axis=0)
    return float(np.abs(np.linalg.eigvals(mean)).max())


def unfiltered(fit: Fit) -> Fit:
    """Return the fit without process noise. Loads may still differ from record to record."""
    loads = np.arange(len(fit.noise.first)) >= fit.structure.unknowns.start
    loads &= len(fit.local) > 1
    noise, floor = (
        Noise(v.first * loads, 0 * v.process, v.sensors) for v in (fit.noise, fit.floor)
    )
    weights = fit.weights * fit.records.past(fit.structure.wiring.lag)
    free = replace(fit, noise=noise, floor=floor, weights=weights)
    with np.errstate(all="ignore"):
        squares = (free.track.innovations**2).sum(0) / np.isfinite(free.track.variances).sum(0)
    return replace(free, noise=noise._replace(sensors=np.fmax(squares, floor.sensors)))


def _best_of(starts: list[Fit]) -> Fit:
    """Give every start a few steps, and the best of them more."""
    fits = sorted(parallel_map(lambda fit: fit.converged(1), starts), key=lambda fit: fit.deviance)
    fits = parallel_map(lambda fit: fit.converged(5), fits[:_CONTINUED])
    return min(fits, key=lambda fit: fit.deviance)


def _grown(fit: Fit, declared: Wiring) -> Found:
    plain = _rewired(fit, declared)
    fit = corrected(plain)
    return Found(fit if fit is plain else _rewired(fit, declared), plain)


def _begun(structure: Structure, records: Records, point: Floats, loads: Array) -> Fit:
    """Return a fit with ample noise, so that its filter follows the log wherever the point is."""
    system, count = structure.system, len(records.lengths)
    e, readings = system.equations, records.filled
    guesses = np.tile((system.low + system.high) / 2, (count, 1))
    for column, reading in zip(readings.T, structure.readings, strict=True):
        for i in (i for i, state in enumerate(e.x) if state is reading):
            guesses[:, i] = column[records.starts[:-1]]
    spreads = readings.std(axis=0) + 1e-9 * np.abs(readings).max(axis=0) + 1e-100
    jitter = np.diff(readings, 2, axis=0).std(axis=0) / 6**0.5 + _LEAST * spreads
    declared = [unknown for unknown, flag in zip(e.unknowns, loads, strict=True) if flag]
    unloaded = [not any(depends([rate], declared)) for rate in e.rates]
    disturbances = _WANDER * system.span / structure.wiring.step * unloaded
    widths = np.diff(e.unknown_ranges)[:, 0] * loads
    first = np.r_[
        _FIRST * system.span, 10 * disturbances * (count > 1), _FIRST * widths * (count > 1)
    ]
    process = np.r_[_PROCESS * system.span, disturbances, _PROCESS * widths]
    tuned = np.arange(len(first)) >= structure.order
    noise = Noise(first**2, process**2, jitter**2)
    floor = Noise(*((_LEAST * part) ** 2 for part in (first * tuned, process, spreads)))
    states = guesses, system.span, np.zeros(guesses.shape)
    rows = structure.wiring.rows(records)
    return Fit(structure, records, rows, point, *states, noise, floor, np.ones(len(records)))


def _rewired(fit: Fit, declared: Wiring) -> Fit:
    """Let the log overrule the file's slew limits and dead times, where it clearly does."""

    def merit(each: Fit) -> float:
        wiring = each.structure.wiring
        pairs = zip(wiring.delays + wiring.slews, declared.delays + declared.slews, strict=True)
        return each.deviance + 2 * SIGNIFICANT * sum(ours != theirs for ours, theirs in pairs)

    def tried(wiring: Wiring) -> Fit:
        if np.array_equal((rows := wiring.rows(fit.records)).inputs, fit.rows.inputs):
            return fit
        return replace(fit, structure=fit.structure.adjusted(wiring=wiring), rows=rows).converged(1)

    for _ in range(12):
        fit = fit.converged(2)
        best = min(
            parallel_map(tried, list(_neighbours(fit.structure.wiring, declared))), key=merit
        )
        if merit(best) > merit(fit) - 2:
            break
        fit = best
    return fit


def _neighbours(wiring: Wiring, declared: Wiring) -> Iterator[Wiring]:
    def changed(values: tuple[float, ...], j: int, value: float) -> tuple[float, ...]:
        return *values[:j], value, *values[j + 1 :]

    for j, delay in enumerate(wiring.delays):
        stride = max(4, round(delay / 4))
        others = {declared.delays[j], *(delay + change for change in (-stride, -1, 1, stride))}
        for other in sorted(each for each in others if 0 <= each <= max(delay, MAX_DELAY)):
            yield replace(wiring, delays=changed(wiring.delays, j, other))
        yield replace(wiring, slews=changed(wiring.slews, j, declared.slews[j] - wiring.slews[j]))
