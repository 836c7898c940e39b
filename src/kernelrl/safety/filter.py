"""A safety filter: change a control as little as it takes to keep the constraints for ever."""

import warnings
from collections.abc import Mapping
from copy import copy
from itertools import product
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from kernelrl.archive import PathLike
from kernelrl.checks import Array, Floats, as_floats, as_queries, same_length
from kernelrl.compute.threads import over_rows
from kernelrl.errors import ConvergenceWarning, InputError, suggestion
from kernelrl.safety.allowances import allowances, backup_limits
from kernelrl.safety.backups import Backup
from kernelrl.safety.barriers import Rollouts
from kernelrl.safety.correction import correct_many, correct_one
from kernelrl.safety.judging import (
    CLEARANCE,
    ENDLESS,
    ERROR,
    FULL,
    ORDINARY,
    RESERVE,
    SIZE,
    TAILS,
    TINY,
    Tables,
)
from kernelrl.safety.selection import choose_backups
from kernelrl.safety.widths import feasible_widths
from kernelrl.systems.native import WIDTH
from kernelrl.systems.system import System, as_system

__all__ = ["SafetyFilter", "Step"]

MAX_DISTURBED = 6
_STATUS = "infeasible", "ok"
_DOUBLE = np.dtype(np.float64)


class Step(NamedTuple):
    """What the filter decided. For many states, each field has a row for each.

    Attributes:
        control: within the actuator limits, always.
        status: "ok" if the constraints hold now and can be kept for ever after this control.
            Otherwise "infeasible", and the control is the one that violates them least.
        margin: how near the system comes to a constraint if a backup takes over after this
            control, in that constraint's units. It is negative just when the status is infeasible.
    """

    control: Floats
    status: Any
    margin: Any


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
        system = as_system(system)
        for label, degree in zip(system.constraints, system.relative_degrees, strict=True):
            if degree is None:
                raise InputError(f"No control has any effect on the constraint {label!r}.")
        bounds = _bounds(system, disturbance)
        if not system.constraints:
            self._adopt(system, bounds, np.empty(0), [], np.empty((TAILS, 0)))
            return
        pushes = _corners(bounds)
        rollouts = Rollouts(system, backup_limits(system, pushes))
        backups = choose_backups(rollouts)
        if not backups[0].ends:
            warnings.warn(
                "No backup policy was found that keeps these constraints for ever. The filter "
                "looks a fixed time ahead, certifies no state, and always reports 'infeasible'.",
                ConvergenceWarning,
                stacklevel=2,
            )
        barriers = allowances(rollouts, backups, pushes)
        self._adopt(system, bounds, rollouts.limits, backups, barriers, rollouts)

    def _adopt(
        self,
        system: System,
        bounds: Floats,
        backup_limits: Floats,
        backups: list[Backup],
        barriers: Floats,
        rollouts: Rollouts | None = None,
    ) -> None:
        self.system, self.disturbance, self.backups = system, bounds, backups
        self._backup_limits, code = backup_limits, []
        if backups:
            self.rollouts = rollouts or Rollouts(system, backup_limits)
        for backup in backups:
            kind = RESERVE if backup.reserve else ORDINARY if backup.ends else ENDLESS
            programs = self.rollouts.first, self.rollouts.loop(backup), self.rollouts.law(backup)
            code.append([*(program.address for program in programs), backup.horizon, kind])
        beyond = np.where(system.periods, 1e100, system.span / 4)
        self.tables = Tables(
            np.array(code, np.int64).reshape(-1, 5),
            np.vstack([barriers, *(backup.tail for backup in backups)]),
            np.array([system.control_low, system.control_high]),
            _corners(bounds),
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
        shaken = self.system.noisy or self.disturbance.any()
        least = barriers[ERROR] + (barriers[CLEARANCE] if shaken else rounding)
        for backup in (backup for backup in self.backups if not backup.reserve):
            left = np.flatnonzero(~certified)
            for push in self.tables.pushes:
                controls = self.rollouts.law(backup)(rows[left])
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
        if not len(rows):
            return self
        backups = [*self.backups, *choose_backups(self.rollouts, rows)]
        barriers = allowances(self.rollouts, backups, self.tables.pushes)
        guard = copy(self)
        guard._adopt(
            self.system, self.disturbance, self._backup_limits, backups, barriers, self.rollouts
        )
        return guard

    def to_json(self) -> dict[str, Any]:
        """Return the filter, without its system, as plain data."""
        return {
            "disturbance": self.disturbance.tolist(),
            "backup_limits": self._backup_limits.tolist(),
            "backups": [backup.to_json() for backup in self.backups],
            "barriers": self.tables.barriers[:TAILS].tolist(),
            "metric": None if self.metric is None else self.metric.tolist(),
        }

    @classmethod
    def from_json(cls, saved: Mapping[str, Any], system: System) -> Self:
        """Undo `to_json`. Anything that does not fit the system raises ValueError."""
        backups = [Backup.from_json(backup, system) for backup in saved["backups"]]
        barriers = as_floats(saved["barriers"], "barriers").reshape(TAILS, len(system.constraints))
        limits = as_floats(saved["backup_limits"], "backup_limits")
        limits = limits.reshape(2, len(system.control_low) if backups else 0)
        if bool(backups) != bool(system.constraints) or (barriers[:ERROR] <= 0).any():
            raise ValueError("the safety filter does not fit its system")
        guard = cls.__new__(cls)
        guard._adopt(system, _bounds(system, saved["disturbance"]), limits, backups, barriers)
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


def _corners(bounds: Floats) -> Array:
    return np.array(list(product(*([-b, b] if b else [0.0] for b in bounds))))
