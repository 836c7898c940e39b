"""Act by sampling look-ahead on the learnt model (predictive sampling, Howell et al. 2022).

A plan is a sequence of nudges to the actor's actions, so it keeps the actor's feedback. It is worth
its return on the model, ending in the actor's value function. Each step shifts the last plan and
refines it among 64 others: smooth random changes of every size and duration.
"""

from collections.abc import Callable

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.compute.simd import LANES32
from kernelrl.laws.smoother import Projection
from kernelrl.models.regression.ensemble import Assessment, Ensemble, Rollouts
from kernelrl.models.regression.expansion import Expansion
from kernelrl.solvers.policy_search.policy_gradient import critic_of

__all__ = ["LookAhead"]

_HORIZON, _LONGEST = 0.4, 50  # the first is of the trials' span
_PROBED, _PROBES = 20, 2  # states, and refinements at each
_SETS = 16  # of random changes
_LEAST_CHANGE = 0.02
_ELITE = np.log(8.5 / np.arange(1, 9))


class LookAhead:
    """Gives scores for the copies of a task, and tells `teach` the states and those."""

    def __init__(
        self,
        ensemble: Ensemble,
        projection: Projection,
        known: Assessment,
        teach: Callable[[Floats, Floats], None],
    ) -> None:
        self._ensemble, self._rng = ensemble.member(0).without_noise(), ensemble.rng
        self._projection, self._known, self._teach = projection, known, teach
        self._critic = Expansion.of(critic_of(known, self._rng))
        self._values = known.values.min(), known.values.max()
        steps = int(np.clip(_HORIZON * ensemble.span, 2, _LONGEST))
        self._changes = _smooth_changes(steps, ensemble.action_set.width, self._rng)
        self._plans: Array  # (copies, steps, k, 1)
        self._prepare(1)

    def __call__(self, states: Floats) -> Floats:
        if len(states) != len(self._plans):
            self._prepare(len(states))
        points = self._projection(states)
        self._plans = np.concatenate([self._plans[:, 1:], 0 * self._plans[:, :1]], axis=1)
        self._refine(points, 1)
        nudged = self._known.actor(points).clip(-1, 1) + self._plans[:, 0, :, 0]
        scores = nudged.clip(-1, 1).astype(float)
        self._teach(states, scores)
        return scores

    def headroom(self) -> float:
        """Return how much more than the actor a plan earns, at states that matter to the actor."""
        self._prepare(_PROBED)
        return float(self._refine(self._ensemble.states_of(self._known, _PROBED), _PROBES).mean())

    def _prepare(self, count: int) -> None:
        self._plans = np.zeros((count, *self._changes.shape[1:3], 1), np.float32)
        starts = np.zeros((count * LANES32, self._ensemble.trials.shape[1]))
        self._rollouts = Rollouts(self._ensemble, starts, nudged=self._changes.shape[1])

    def _refine(self, points: Array, times: int) -> Array:
        """Improve the plan from each point, and return its gain over the actor."""
        rollouts, mean = self._rollouts, self._plans
        starts, copies = np.repeat(points, LANES32, axis=0), np.arange(len(points))[:, None]
        for changes in self._changes[self._rng.integers(_SETS, size=times)]:
            plans = mean + changes
            plans[..., :1], plans[..., 1:2], plans[..., 2:3] = 0, self._plans, mean
            rollouts.restart(starts, plans).run(self._known.actor, len(changes))
            beyond = self._critic(rollouts.states[0])[:, 0].clip(*self._values)
            returns = (rollouts.earned[0] + rollouts.weight[0] * beyond).reshape(-1, LANES32)
            elite = plans[copies, :, :, np.argsort(-returns, kind="stable")[:, : len(_ELITE)]]
            self._plans = elite[:, 0, ..., None]
            mean = np.einsum("e,cetk->ctk", _ELITE / _ELITE.sum(), elite)[..., None]
        return returns.max(axis=1) - returns[:, 0]


def _smooth_changes(steps: int, width: int, rng: np.random.Generator) -> Array:
    """Return sets (sets, steps, width, 64) of filtered noise, in pairs of opposite sign."""
    shape = _SETS, LANES32 // 2, 1, 1
    durations = steps ** rng.uniform(0.2, 1, shape) / 2
    gains = np.exp(-0.5 * (2 * np.pi * np.fft.rfftfreq(4 * steps) * durations) ** 2)
    noise = rng.standard_normal((*shape[:2], width, 4 * steps))
    smooth = np.fft.irfft(np.fft.rfft(noise) * gains)
    smooth *= _LEAST_CHANGE ** rng.random(shape) / np.sqrt((smooth**2).mean((2, 3), keepdims=True))
    half = smooth[..., :steps].transpose(0, 3, 2, 1)
    return np.concatenate([half, -half], axis=-1, dtype=np.float32)
