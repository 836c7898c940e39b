"""Everything that KBRL and KBSF leave to their user, and the law that follows from a choice."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.compute.neighbors import Neighbors
from kernelrl.compute.placement import mixed_centres
from kernelrl.data.transitions import Transitions
from kernelrl.kernels import Gaussian
from kernelrl.laws.evidence import Evidence
from kernelrl.laws.kernel_law import KernelLaw
from kernelrl.laws.rules import positions_of
from kernelrl.laws.smoother import Projection, Smoother
from kernelrl.models.regression.samples import at_most
from kernelrl.smoothing.kbrl import KBRL
from kernelrl.smoothing.kbsf import KBSF
from kernelrl.smoothing.levels import Levels
from kernelrl.smoothing.shaping import Potential

__all__ = ["Settings"]

_EVEN = 0.75  # the share of the representatives that cover the states; the rest follow the density
_CANDIDATES = 30_000  # states among which they are placed
_MOST_DENSE, _NEIGHBORS = 1500, (48, 8)  # representatives, and the sparse form beyond
_GROWTH = 2.0  # a state this many spacings from all representatives may become one
_TOLERANCE = 1e-4
_EVIDENCE = 2048  # states


@dataclass(frozen=True, eq=False)
class Settings:
    """One choice. Both kernels are Gaussians of the same shape.

    Attributes:
        widths: of k, for each state dimension.
        blur: the width of kbar, as a share of the spacing of the representatives.
        representatives: their number, or the states themselves.
        returns: states, and what the policy was found to earn from them; or None.
    """

    widths: Floats
    blur: float
    representatives: int | Floats
    levels: Levels
    potential: Potential
    discount: float
    seed: int
    returns: tuple[Floats, Floats] | None = None

    @property
    def kernel(self) -> Gaussian:
        return Gaussian(self.widths, self.potential.periods)

    def prepared(self, data: Transitions) -> Transitions:
        """Return the samples as the estimators take them: levels for actions, shaped rewards."""
        steps = self.levels.labels(data.actions), self.potential.rewards(data, self.discount)
        ends = data.next_states, data.terminated, data.truncated, data.episodes
        forbid = dict(positions_of(data.forbid, self.levels.action_set))
        shared: Any = {"names": data.names, "periods": data.periods, "forbid": forbid}
        return Transitions(data.states, *steps, *ends, **shared)

    def kbrl(self) -> KBRL:
        return KBRL(self.kernel, self.discount, tol=10 * _TOLERANCE)

    def kbsf(self, data: Transitions, growing: bool = False) -> KBSF:
        """Return the estimator with representatives for these data, not yet fitted."""
        states = self.representatives
        if isinstance(states, int):
            ends = np.where(data.terminated[:, None], data.states, data.next_states)
            states = ends[self._cover(ends, states)]
        sparse = len(states) > _MOST_DENSE
        return KBSF(
            states,
            self.kernel,
            self._between(states),
            self.discount,
            _NEIGHBORS if sparse else None,
            additive=sparse,
            grow=_GROWTH / self.blur if growing else None,
            max_representatives=2 * len(states),
            tol=_TOLERANCE,
        )

    def scores(self, estimator: KBRL | KBSF, data: Transitions) -> tuple[Smoother, ...]:
        """Return the action scores of a fitted estimator."""
        if self.levels.action_set.is_list and isinstance(estimator, KBRL):
            return tuple(self._with_potential(part, 1.0) for part in estimator.policy_.scores)
        return (self.interpolant(estimator, data),)

    def interpolant(self, estimator: KBRL | KBSF, data: Transitions) -> Smoother:
        """Return the action scores as one average, over states that cover the data."""
        (states, q_values), listed = self._table(estimator, data), self.levels.action_set.is_list
        table = q_values if listed else self.levels.best(q_values)
        return self._with_potential(Smoother.of(self._between(states), states, table), listed)

    def law(self, estimator: KBRL | KBSF, data: Transitions, **fields: Any) -> KernelLaw:
        """Return the estimator's policy, in the actions and rewards of the data.

        Smoothing and shaping both bias its values. So the quadratic that is added to all of them,
        and which changes no choice, is fitted to the `returns`.
        """
        if self.returns is not None:
            states, earned = self.returns
            missing = earned - estimator.q_values(states).max(axis=1)
            levelled = replace(self, potential=self.potential.fitted(states, missing), returns=None)
            return levelled.law(estimator, data, **fields)
        action_set, critic = self.levels.action_set, None
        if not action_set.is_list:
            states, q_values = self._table(estimator, data)
            critic = Smoother.of(self._between(states), states, self.levels.critique(q_values))
            critic = self._with_potential(critic, np.eye(critic.table.shape[1])[0])
        rows = self._cover(data.states, _EVIDENCE)
        near = Evidence.spaced(data.states[rows], Projection.of(self.kernel, len(self.widths)))
        seen = data.rows[rows], action_set.encode(data.actions[rows]), data.rewards[rows]
        return KernelLaw(
            scores=self.scores(estimator, data),
            critic=critic,
            action_set=action_set,
            evidence=Evidence(data.states[rows], near, *seen),
            discount=self.discount,
            names=data.names,
            action_names=data.action_names,
            forbid=positions_of(data.forbid, action_set),
            **fields,
        )

    def summary(self, estimator: KBRL | KBSF) -> dict[str, Any]:
        """Return what was chosen, for `info["settings"]`."""
        return {
            "widths": self.widths.tolist(),
            "representatives": len(estimator.q_) if isinstance(estimator, KBSF) else None,
            "actions": len(estimator.actions_),
            "shaped": bool(self.potential.weights.any()),
            "error_bound": estimator.bound_,
        }

    def _cover(self, states: Floats, count: int) -> Array:
        rng = np.random.default_rng(self.seed)
        rows = at_most(_CANDIDATES, np.arange(len(states)), rng)
        points, count = self.kernel.embed(states[rows]), min(count, len(rows))
        rows = rows[mixed_centres(points, count, max(int(_EVEN * count), 1), rng)]
        return rows[np.unique(states[rows], axis=0, return_index=True)[1]]

    def _between(self, states: Floats) -> Gaussian:
        """Return kbar, which interpolates between these states."""
        points = np.unique(self.kernel.embed(states), axis=0)
        spacing = np.median(np.sqrt(Neighbors(points).query(points, 2)[0][:, -1])) or 1.0
        return Gaussian(self.blur * spacing * self.widths, self.potential.periods)

    def _table(self, estimator: KBRL | KBSF, data: Transitions) -> tuple[Floats, Floats]:
        """Return states that cover the data, and every level's shaped value there."""
        if isinstance(estimator, KBSF):
            return estimator.representatives_, self._padded(estimator, estimator.q_)
        states = data.states[self._cover(data.states, _EVIDENCE)]
        return states, self._padded(estimator, estimator.q_values(states))

    def _padded(self, estimator: KBRL | KBSF, q_values: Floats) -> Floats:
        """Add a column for each level that no sample took, below all the others."""
        worst = q_values.min(axis=1, keepdims=True) - (np.ptp(q_values) or 1.0)
        table = np.repeat(worst, len(self.levels.scores), axis=1)
        table[:, estimator.actions_] = q_values
        return table

    def _with_potential(self, smoother: Smoother, shares: Floats | float) -> Smoother:
        return self.potential.added_to(smoother, shares * np.ones(smoother.table.shape[1]))
