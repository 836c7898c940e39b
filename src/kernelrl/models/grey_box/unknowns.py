"""What a log says of each unknown: its value, how sure that is, and the range to design for."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.sparse.csgraph import connected_components

from kernelrl.checks import Array, Floats
from kernelrl.errors import InputError, suggestion
from kernelrl.models.grey_box.correction import ambiguities
from kernelrl.models.grey_box.fitting import Fit
from kernelrl.models.grey_box.search import unfiltered
from kernelrl.models.state_space.marquardt import Normal
from kernelrl.models.symbolic.calculus import depends, jacobian
from kernelrl.models.symbolic.definition import Equations

__all__ = ["Unknowns", "loads_of"]

_SIGMAS = 4.0  # on either side, in a narrowed range
_VAGUE = 0.12  # of a range: a deviation that is not far below a uniform number's, which is 0.29
_MARGIN, _RELATIVE_MARGIN = 0.025, 0.05  # the lesser of these, of the range and the value, is kept
_UNEVEN = 45.0  # χ² among the blocks' own estimates that chance does not reach
_MOST_PIECES = 200


def loads_of(e: Equations, names: str | Sequence[str] | None) -> Array:
    """Mark the unknowns that differ from day to day: those named, or else the additive ones.

    An unknown is additive if it moves some rate or reading by an amount that no state, control or
    signal affects.
    """
    known = [unknown.value for unknown in e.unknowns]
    if names is not None:
        chosen = names.split(",") if isinstance(names, str) else list(map(str, names))
        for name in (name for name in chosen if name.strip() not in ("", *known)):
            raise InputError(
                f"loads: {name!r} is no unknown of the system.{suggestion(name, known)}"
            )
        return np.isin(known, [name.strip() for name in chosen])
    slopes = jacobian([*e.rates, *(sensor.reading for sensor in e.sensors)], e.unknowns)
    moving = [*e.x, *e.u, *e.signals, e.time]

    def additive(j: int) -> bool:
        own = [row[j] for row in slopes if not row[j].equals(0)]
        return any(not any(depends([slope], [*moving, e.unknowns[j]])) for slope in own)

    return np.array([additive(j) for j in range(len(known))], bool)


class Unknowns:
    """The findings, in the coordinates of `Structure`.

    A deviation is the larger of the likelihood's and the block jackknife's. The filter's gains
    depend on the unknowns but are held, which can feign information, so free runs of up to
    `horizon` rows decide what cannot be told apart.
    """

    def __init__(self, fit: Fit, plain: Fit, point: Floats, loads: Array, horizon: int) -> None:
        self.fit, self.point, self.loads, k = fit, point, loads, fit.structure.count
        normal, steps = fit.normal(fit.whole), fit.jackknife[0][:, :k]
        formal = np.sqrt(np.abs(normal.covariance().diagonal()[:k]))
        free = _free_running(fit, horizon)
        self.covariance = _with_weights_held(free.normal(free.whole), k)
        vague = np.sqrt(self.covariance.diagonal()) > _VAGUE
        self.covariance = self.covariance if vague.any() else _with_weights_held(normal, k)
        held = np.sqrt(np.fmax(self.covariance, _with_weights_held(normal, k)).diagonal())
        inflation = np.fmax(1, np.linalg.norm(steps, axis=0) / formal)
        self.deviations = np.fmax(formal * inflation, held).clip(0, 12**-0.5)
        self.vague = np.sqrt(self.covariance.diagonal()) > _VAGUE
        # The controller gets the weights as they are, so their variance does not widen a range.
        self.reach = _SIGMAS * held * inflation
        scores = np.array([block.total[:k, -1] for block in fit.blocks[1:]])
        curvatures = np.array([block.total.diagonal()[:k] for block in fit.blocks[1:]]) + _VAGUE**-2
        self.uneven = ((scores**2 / curvatures).sum(axis=0) > _UNEVEN) & ~loads
        self.swings = scores / curvatures * self.uneven
        self.ambiguities = ambiguities(fit)
        # A correction can do the work of a value beyond the range, so ask the fit without it too.
        self.pressed = _pressed(fit) + _pressed(plain) * (np.abs(plain.point - point[:k]) < 0.1)

    def describe(self, narrow: bool) -> dict[str, dict[str, Any]]:
        """Return each unknown's value, standard error, kind, and range to design for."""
        structure, k = self.fit.structure, self.fit.structure.count
        values, slopes = structure.values(self.point)[:k], structure.slopes(self.point)
        reach = np.fmax(self.reach, np.fmin(_MARGIN, _RELATIVE_MARGIN * np.abs(values) / slopes))
        ends = [
            self.swings.min(axis=0, initial=0) - reach,
            self.swings.max(axis=0, initial=0) + reach,
        ]
        ranges = np.column_stack(
            [structure.values(self._moved(change))[:k] for change in ends]
        ).clip(*structure.system.equations.unknown_ranges.T[..., None])
        kept = self.loads | (not narrow)
        ranges[kept] = structure.system.equations.unknown_ranges[kept]
        wander = self.fit.track.states[:, structure.unknowns].std(axis=0) * self.loads
        errors = np.linalg.norm([self.deviations * slopes, wander, self.ambiguities], axis=0)
        varying = self.uneven & (np.ptp(self.swings, axis=0) > _MARGIN)
        kinds = np.where(self.loads, "load", np.where(varying, "varying", "constant")).tolist()
        return {
            name: {"value": float(v), "error": float(error), "kind": kind, "range": ends.tolist()}
            for name, v, error, kind, ends in zip(
                structure.system.unknown_names, values, errors, kinds, ranges, strict=True
            )
        }

    def notes(self) -> Iterator[str]:
        """Yield a remark on each unknown that a correction mimics."""
        for j in np.flatnonzero(self.ambiguities):
            yield (
                f"A correction acts as {self.fit.structure.system.unknown_names[j]} does, so its "
                "value is the best fit over what the log visited, and may not be the physical one."
            )

    def problems(self) -> Iterator[str]:
        """Yield what is wrong with the unknowns."""
        structure = self.fit.structure
        names, ranges = structure.system.unknown_names, structure.system.equations.unknown_ranges
        for group in self._groups():
            *others, last = (names[j] for j in group)
            if others:
                yield (
                    f"The log cannot tell {', '.join(others)} and {last} apart: a change in one is "
                    "offset by the rest. Make one a parameter, add a sensor, or log wider moves."
                )
            else:
                yield f"The log says little about {last}. Log moves in which it plays a part."
        track = self.fit.track.states[:, structure.unknowns]
        for j, (name, (low, high)) in enumerate(zip(names, ranges.tolist(), strict=True)):
            slack = 0.05 * (high - low)
            beyond = np.abs(track[:, j] - track[:, j].clip(low, high)) > slack
            if beyond.mean() > 0.1:
                seen = np.quantile(track[:, j], [0.02, 0.98])
                yield (
                    f"{name} goes from {seen[0]:.3g} to {seen[1]:.3g} in the log, beyond its range "
                    f"of {low:g} to {high:g}. Widen the range."
                )
            elif self.pressed[j]:
                side, bound = ("upper", high) if self.pressed[j] > 0 else ("lower", low)
                yield (
                    f"{name} sits on the {side} bound of its range, {bound:g}, and the log asks "
                    "for more. Widen the range, or check the equations and the units."
                )

    def _moved(self, change: Floats) -> Floats:
        point = self.point.copy()
        point[: len(change)] = (point[: len(change)] + change).clip(0, 1)
        return point

    def _groups(self) -> list[Array]:
        """Return the vague unknowns, each with those that are strongly correlated with it."""
        if not self.vague.any():
            return []
        deviations = np.sqrt(self.covariance.diagonal())
        linked = np.abs(self.covariance) > 0.5 * np.outer(deviations, deviations)
        labels = connected_components(linked & self.vague[:, None], directed=False)[1]
        return [np.flatnonzero(labels == label) for label in np.unique(labels[self.vague])]


def _pressed(fit: Fit) -> Floats:
    """Return 1 where the log clearly presses an unknown on its upper bound; -1 on its lower."""
    k = fit.structure.count
    sides = np.isclose(fit.point[:k], 1, 0, 1e-6) - 1.0 * np.isclose(fit.point[:k], 0, 0, 1e-6)
    pull = fit.whole.total[:k, -1] * np.sqrt(
        np.abs(fit.normal(fit.whole).covariance().diagonal()[:k])
    )
    return sides * (sides * pull > _SIGMAS)


def _with_weights_held(normal: Normal, k: int) -> Floats:
    """Return the covariance of the first k parameters, if the others are known."""
    return normal._replace(shared=normal.shared[:k, :k], cross=normal.cross[..., :k]).covariance()


def _free_running(fit: Fit, horizon: int) -> Fit:
    """Return the fit without gains, on pieces that start from the filter's states."""
    if not fit.noise.process.any():
        return fit
    spans, track = fit.records.spans(max(horizon, 3 * fit.structure.order)), fit.track
    spans = spans[:: 1 + (len(spans) - 1) // _MOST_PIECES]
    records, kept = fit.records.select(spans), np.concatenate([np.arange(*span) for span in spans])
    rows = fit.rows._replace(readings=records.readings, inputs=fit.rows.inputs[kept])
    guesses = track.states[spans[:, 0], : fit.structure.order]
    pieces = replace(fit, records=records, rows=rows._replace(starts=records.starts))
    free = unfiltered(
        replace(pieces, guesses=guesses, local=0 * guesses, weights=np.ones(len(kept)))
    )
    noise = free.noise._replace(first=0 * free.noise.first, sensors=fit.usual_variances)
    free = replace(free, noise=noise, weights=np.full(len(kept), len(fit.records) / len(kept)))
    return free if np.isfinite(free.misfit) and np.isfinite(free.whole.total).all() else fit
