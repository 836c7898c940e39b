"""A safety filter: change a control as little as it takes to keep the constraints for ever."""

import warnings
from collections.abc import Mapping
from copy import copy
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from kernelrl.archive import PathLike
from kernelrl.checks import Floats, as_floats, as_queries, same_length
from kernelrl.compute.threads import over_rows
from kernelrl.errors import ConvergenceWarning, InputError, suggestion
from kernelrl.laws.step import Step
from kernelrl.models.symbolic.native import WIDTH
from kernelrl.models.symbolic.system import System, as_plain_system
from kernelrl.safety.backup_barrier import CLEARANCE, FULL, ROOMS, SIZE, TINY, Tables
from kernelrl.safety.backups import Backup, Law
from kernelrl.safety.correction import correct_many, correct_one
from kernelrl.safety.rollouts import BackupRollouts
from kernelrl.safety.selection import Selection, allowed_states
from kernelrl.safety.tightening import backup_limits, tightened
from kernelrl.safety.widths import feasible_widths

__all__ = ["SafetyFilter"]

MAX_DISTURBED = 6
_NEXT_TO_NOTHING = 0.05  # the share of certified states below which the filter warns
_STATUS = "infeasible", "ok"
_DOUBLE = np.dtype(np.float64)


class SafetyFilter:
    """Keeps a system's constraints around any nominal controller; see docs/safety.md.

    Args:
        system: a `System`, or the path of a system file.
        disturbance: bounds on an unknown term in each state's rate, as {name: bound}, as one number
            for each state, or as one number for every state that the controls drive directly.

    Attributes:
        backups: the policies whose rollouts certify states.
        tables: the numbers that the run-time algorithm uses.
        metric: the one that calls use by default, if `weighted` has set one.
    """

    metric: Floats | None = None

    def __init__(
        self, system: System | PathLike, disturbance: Mapping[str, float] | ArrayLike | None = None
    ) -> None:
        system = as_plain_system(system, "SafetyFilter")
        for label, degree in zip(system.constraints, system.relative_degrees, strict=True):
            if degree is None:
                raise InputError(f"No control has any effect on the constraint {label!r}.")
        bounds = _bounds(system, disturbance)
        if not system.constraints:
            self._adopt(system, bounds, [], np.empty((ROOMS, 0)))
            return
        self.rollouts = BackupRollouts(system, backup_limits(system), bounds)
        self._adopt(system, bounds, *tightened(self.rollouts, self._selection.backups()))
        states = allowed_states(system, 256, seed=3)
        share = self.certifies(states).mean() if len(states) else 0.0
        hint = " A smaller disturbance may help." * bool(bounds.any())
        if not self.backups[0].terminals:
            problem = (
                "No backup policy was found that keeps these constraints for ever. The filter "
                "looks a fixed time ahead, certifies no state, and always reports 'infeasible'."
            )
        elif share < _NEXT_TO_NOTHING:
            problem = (
                f"The safety filter certifies only {share:.0%} of the allowed states within the "
                "ranges. From the rest it reports 'infeasible', and may not keep the constraints."
            )
        else:
            return
        warnings.warn(problem + hint, ConvergenceWarning, stacklevel=2)

    @cached_property
    def _selection(self) -> Selection:
        return Selection(self.rollouts)

    def _adopt(
        self, system: System, bounds: Floats, backups: list[Backup], barriers: Floats
    ) -> None:
        self.system, self.disturbance, self.backups = system, bounds, backups
        code = [
            [*(p.address for p in self.rollouts.programs(b)), b.horizon, bool(b.terminals)]
            for b in backups
        ]
        beyond = np.where(system.periods, 1e100, system.span / 4)
        self.tables = Tables(
            np.array(code, np.int64).reshape(-1, 5),
            np.vstack([barriers, *(backup.room for backup in backups)]),
            np.array([system.control_low, system.control_high]),
            self.rollouts.vertices if backups else np.zeros((1, len(bounds))),
            np.array([system.low - beyond, system.high + beyond]),
        )
        self._shapes = np.diag(system.control_span)[None]
        self._fixed, self._controls = (*self.tables, self._shapes), len(system.control_span)
        self._measure_by(self.metric)

    def _measure_by(self, metric: ArrayLike | None) -> None:
        if metric is not None:
            self._shapes = _shapes(metric, 1, self._controls)
            self.metric, self._fixed = as_floats(metric, "metric"), (*self.tables, self._shapes)

    def weighted(self, metric: ArrayLike) -> Self:
        """Return this filter with a default `metric` (m, m), which is saved and exported too."""
        guard = copy(self)
        guard._measure_by(metric)
        return guard

    def __call__(
        self, state: ArrayLike, nominal: ArrayLike, metric: ArrayLike | None = None
    ) -> Step:
        """Return the safe control nearest to `nominal`, for one state (d,) or many (n, d).

        Distance counts each control as a share of its range. With `metric`, a positive definite M
        (m, m) or one for each state, its square is (u - nominal)·M (u - nominal).
        """
        x: Any = state
        u: Any = nominal
        plain = type(x) is type(u) is np.ndarray and x.dtype is u.dtype is _DOUBLE
        if plain and x.ndim == u.ndim == 1 and metric is None:
            control = np.empty(self._controls)
            margin, verdict = correct_one(*self._fixed, x, u, control)
            if verdict >= 0:
                return Step(control, _STATUS[verdict], margin)
        return self._many(state, nominal, metric)

    def greedy(self, states: ArrayLike, gradients: ArrayLike) -> Step:
        """Return the barrier-certified greedy controls (C.2) for a cost-to-go with these gradients.

        They minimise u·M u / 2 + (r + gᵀ∇V)·u among the safe controls.
        """
        return self._many(states, *self.system.greedy(states, gradients))

    def certifies(self, states: ArrayLike) -> Any:
        """Return whether the filter keeps the constraints for ever from each state."""
        rows, single = as_queries(states, len(self.system.low))
        barriers, certified = self.tables.barriers, np.full(len(rows), not self.backups)
        rounding = -0.5 * TINY / FULL * barriers[SIZE]
        least = barriers[CLEARANCE] - TINY * barriers[SIZE] + rounding
        for backup in self.backups:
            left = np.flatnonzero(~certified)
            for push in self.tables.vertices:
                controls = self.rollouts.law(backup.law)(rows[left])
                margins, ended = self.rollouts.margins(backup, rows[left], controls, push)
                left = left[ended & (margins >= least).all(axis=1)]
            certified[left] = True
        certified &= (self.system.barriers(rows) >= rounding).all(axis=1)
        return bool(certified[0]) if single else certified

    def feasible_width(self, states: ArrayLike) -> Any:
        """Return the width (D.2) of the set of safe controls at each state, between -1 and 1.

        It is the radius of the largest ball within the linearised barriers and the limits, with
        each control's range scaled to [-1, 1]. Where the state is not certified it is at most 0.
        """
        rows, single = as_queries(states, len(self.system.low))
        widths = np.ones((len(rows), len(self.backups) or 1))
        over_rows(feasible_widths, len(rows), 5e3, tuple(self.tables), rows, widths)
        width = widths.max(axis=1).clip(-1, 1)
        width = np.where(self.certifies(rows), width.clip(0), np.where(width < 0, width, -1.0))
        return float(width[0]) if single else width

    def extended(self, states: ArrayLike) -> Self:
        """Return a filter with further backups, which certify as many of these states as they can.

        It keeps this one's backups, and takes longer when it has to correct a control.
        """
        rows = as_queries(states, len(self.system.low))[0]
        rows = rows[self.system.allows(rows) & ~self.certifies(rows)]
        return self._with(self._selection.further(rows)) if len(rows) else self

    def _with(self, more: list[Backup]) -> Self:
        if not more:
            return self
        guard, kept = copy(self), [backup for backup in self.backups if backup.terminals]
        guard._adopt(self.system, self.disturbance, *tightened(self.rollouts, [*kept, *more]))
        return guard

    def to_json(self) -> dict[str, Any]:
        """Return the filter, without its system, as plain data."""
        return {
            "disturbance": self.disturbance.tolist(),
            "backups": [backup.to_json() for backup in self.backups],
            "barriers": self.tables.barriers[:ROOMS].tolist(),
            "metric": None if self.metric is None else self.metric.tolist(),
        }

    @classmethod
    def from_json(cls, saved: Mapping[str, Any], system: System) -> Self:
        """Undo `to_json`. Anything that does not fit the system raises ValueError.

        Format version 1 has no terminal sets. Such a filter is built anew, and keeps those of its
        laws that can be proved to save further states.
        """
        if bool(saved["backups"]) != bool(system.constraints):
            raise ValueError("the safety filter does not fit its system")
        bounds = _bounds(system, saved["disturbance"])
        if not all("terminals" in backup for backup in saved["backups"]):
            laws = [Law.from_json(backup, system) for backup in saved["backups"]]
            guard, states = cls(system, bounds), allowed_states(system, 4096)
            return guard._with(guard._selection.further(states[~guard.certifies(states)], laws))
        backups = [Backup.from_json(backup, system) for backup in saved["backups"]]
        barriers = as_floats(saved["barriers"], "barriers")[:ROOMS]
        if barriers.shape != (ROOMS, len(system.constraints)) or (barriers <= 0).any():
            raise ValueError("the safety filter does not fit its system")
        guard = cls.__new__(cls)
        if backups:
            guard.rollouts = BackupRollouts(system, backup_limits(system), bounds)
            if any(backup.law.centred >= len(guard.rollouts.charts) for backup in backups):
                raise ValueError("a backup policy does not fit its system")
        guard._adopt(system, bounds, backups, barriers)
        guard._measure_by(saved.get("metric"))
        return guard

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).from_json, (self.to_json(), self.system)

    def _many(self, states: ArrayLike, nominal: ArrayLike, metric: ArrayLike | None) -> Step:
        rows, single = as_queries(states, len(self.system.low))
        m, nominals = self._controls, as_floats(nominal, "nominal")
        if m == 1 and nominals.shape == (len(rows),):
            nominals = nominals[:, None]
        nominals = as_queries(nominals, m, "nominal")[0]
        same_length(states=rows, nominal=nominals)
        shapes = self._shapes if metric is None else _shapes(metric, len(rows), m)
        out = np.empty((len(rows), m + 3))
        vectors, cost = -(-len(rows) // WIDTH), WIDTH * (5e3 if self.backups else 100)
        over_rows(correct_many, vectors, cost, tuple(self.tables), rows, nominals, shapes, out)
        if single:
            return Step(out[0, :m], _STATUS[int(out[0, m + 1] >= 0)], float(out[0, m]))
        return Step(out[:, :m].copy(), np.take(_STATUS, out[:, m + 1] >= 0), out[:, m].copy())


def _shapes(metric: ArrayLike, n: int, m: int) -> Floats:
    """Return upper triangular T with T Tᵀ = M⁻¹."""
    matrices = as_floats(metric, "metric")
    if matrices.shape not in ((m, m), (n, m, m)):
        raise InputError(f"metric must have shape {m, m} or {n, m, m}, not {matrices.shape}.")
    try:
        roots = np.linalg.cholesky(matrices.reshape(-1, m, m), upper=True)
    except np.linalg.LinAlgError:
        raise InputError("metric must be positive definite.") from None
    return np.triu(np.linalg.inv(roots))


def _bounds(system: System, disturbance: Any) -> Floats:
    names = system.state_names
    if isinstance(disturbance, Mapping):
        for name in disturbance.keys() - set(names):
            raise InputError(f"disturbance: {name!r} is not a state.{suggestion(str(name), names)}")
        disturbance = [disturbance.get(name, 0.0) for name in names]
    bounds = as_floats(0.0 if disturbance is None else disturbance, "disturbance")
    if bounds.ndim == 0:
        bounds = bounds * system.control_matrix(system.sample(16)).any(axis=(0, 2))
    if bounds.shape != (len(names),) or (bounds < 0).any():
        raise InputError(f"disturbance needs a bound of at least 0 for each of {', '.join(names)}.")
    if np.count_nonzero(bounds) > MAX_DISTURBED:
        raise InputError(
            f"disturbance may act on at most {MAX_DISTURBED} states. Keep the largest, and tighten "
            "the constraints for the rest."
        )
    return bounds
