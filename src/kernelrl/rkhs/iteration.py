"""Barrier-certified policy iteration (sections C and D of the paper's supplement).

Each round estimates the current policy's value V, and then takes as the next policy (C.2)

    u(x) = argmin u·M u / 2 + (r + g'∇V)·u      over the controls that the safety filter allows.

The paper allows controls by a condition on each barrier's derivative. Here `SafetyFilter` decides,
so the limits also hold between samples and with weak actuators. Safety never depends on V.
"""

import math
import warnings
from collections.abc import Callable
from copy import copy
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, clone
from sklearn.utils.validation import check_is_fitted

from kernelrl.archive import PathLike
from kernelrl.checks import Floats, as_count, as_rows, by_name
from kernelrl.errors import ConvergenceWarning, InputError
from kernelrl.kernels import Gaussian, Kernel
from kernelrl.models.symbolic.equilibria import equilibria
from kernelrl.models.symbolic.plant import Plant
from kernelrl.models.symbolic.system import System, as_plain_system
from kernelrl.rkhs.estimator import Anchors, ValueEstimator
from kernelrl.rkhs.experience import Feedback, advance, as_rates, as_steps, trajectories
from kernelrl.rkhs.greedy import GuardedPolicy, as_guard
from kernelrl.rkhs.learning import as_number, check_size
from kernelrl.rkhs.methods import CTGP
from kernelrl.rkhs.operators import Generator
from kernelrl.safety.filter import SafetyFilter

__all__ = ["PolicyIteration"]

Starts = ArrayLike | Callable[[np.random.Generator], ArrayLike]

MAX_STEPS = 2_000_000  # of the plant, in one round
MAX_SCATTERED = 100_000
_TRAJECTORIES = 10
_DIP = 0.02  # how far values may lie below the value at rest, as a share of their range


@dataclass(repr=False, eq=False)
class PolicyIteration(BaseEstimator):
    """Improve a policy for a `System`. Once fitted, call it like a controller.

    It is a local method: it needs a first policy of finite cost and a smooth value function.
    `solve` needs neither.

    Args:
        evaluator: CTGP, CTKF, GPTD, DTKF or any other `ValueEstimator`. Its discount and its
            kernel's periods are set from the system. None is CTGP, tuned in each round.
        interval: the time between observations, a multiple of the system's sample time (the
            default). Controls are still chosen at every sample time.
        barrier: whether to keep the system's constraints, or the `SafetyFilter` that does.
            Actuator limits always hold.
        samples: how many states to scatter, if `fit` gets no starts and there is no duration.
        duration: None to learn on scattered states, or the length of the trajectories to learn on.
        warm_start: take each round's value as the next one's prior mean, so that what was learnt
            stays where later trajectories do not go.
        iterations: the most rounds.
        tol: stop when a round changes the controls by less than this share of their size. At 0,
            run every round and give no warning.

    Attributes:
        policy_: the last policy, which maps states (n, d) or (d,) to controls. Its `step`
            also returns the filter's status.
        policies_: the first policy, then the one after each round.
        value_: the last evaluator, fitted to the last policy but one.
        changes_, converged_: each round's change in the controls, and whether they fell below
            `tol` with a plausible value.
    """

    evaluator: ValueEstimator | None = None
    _: KW_ONLY
    interval: float | None = None
    barrier: bool | SafetyFilter = True
    samples: int = 1000
    duration: float | None = None
    warm_start: bool = False
    iterations: int = 20
    tol: float = 0.01
    seed: int = 0

    def fit(
        self,
        system: System | PathLike,
        policy: Callable[[Floats], ArrayLike] | None = None,
        starts: Starts | None = None,
        anchors: Anchors | None = None,
    ) -> Self:
        """Iterate from `policy`, a function from states (n, d) to controls (n, m).

        With no policy, start from the controls of least immediate cost. `starts` holds the
        scattered states or the trajectories' first ones, or draws them anew for each round from a
        NumPy generator. By default they are uniform over the states that can be kept safe.
        `anchors` replaces the known values: zero at the goal or, undiscounted, at rest.
        """
        system, tol = as_plain_system(system, type(self).__name__), as_number(self.tol, "tol")
        if policy is not None and not callable(policy):
            raise InputError("policy must be a function, such as lambda states: -states @ K.T.")
        rng = np.random.default_rng(as_count(self.seed, "seed", 0))
        holds = _holds(system, self.interval)
        evaluator = _adapted(self.evaluator, system, holds * system.sample_time)
        guard, plant = as_guard(system, self.barrier), Plant(system)
        if starts is None:
            scattered = self.duration is None
            starts = _scatter(guard, self.samples if scattered else _TRAJECTORIES, rng)
        rest = equilibria(system, system.equations.cost)[: 0 if system.has_goal else None]
        if isinstance(anchors, tuple | list) and len(anchors) == 2:
            anchors = by_name(anchors[0], system.state_names), anchors[1]
        if anchors is None and len(rest) and system.discount_rate == 0:
            anchors = rest[:1, : len(system.low)], 0.0
        policies, changes = [GuardedPolicy(guard, nominal=policy)], []
        for _ in range(as_count(self.iterations, "iterations")):
            drawn = by_name(starts(rng) if callable(starts) else starts, system.state_names)
            first = as_rows(drawn, "starts", len(system.low))
            data = self._experience(evaluator, plant, policies[-1], first, holds)
            data |= {} if anchors is None else {"anchors": anchors}
            prior = policies[-1].value if self.warm_start else None
            value = clone(evaluator).fit(**data, prior=prior)
            policies.append(GuardedPolicy(guard, value=value))
            changes.append(_change(system, *(p(data["states"]) for p in policies[-2:])))
            if changes[-1] < tol:
                break
        self.value_, self.policies_, self.policy_ = value, policies, policies[-1]
        doubt = _doubt(system, value, data["states"], rest)
        if changes[-1] >= tol:
            doubt = f"After {len(changes)} rounds the controls still change by {changes[-1]:.1%}"
        self.changes_, self.converged_ = changes, not doubt
        if doubt and tol:
            advice = "the policy may be poor. Start from a stabilising policy, or use krl.solve."
            warnings.warn(f"{doubt}, so {advice}", ConvergenceWarning, stacklevel=2)
        return self

    def __call__(self, states: ArrayLike) -> Floats:
        """Return the last policy's controls: (n, m), or (m,) for one state."""
        if not hasattr(self, "policy_"):
            check_is_fitted(self)
        return self.policy_(states)

    def _experience(
        self, evaluator: ValueEstimator, plant: Plant, policy: Feedback, first: Floats, holds: int
    ) -> dict[str, Any]:
        """Return the arguments of the evaluator's `fit`."""
        system, continuous = plant.system, isinstance(evaluator.operator, Generator)
        rng = np.random.default_rng([self.seed, 1])  # the same noise in each round
        starts = first[~system.at_goal(first)]
        if len(starts) == 0:
            raise InputError("Every start is at the goal already; give starts outside it.")
        if self.duration is None:
            if not continuous:
                return as_steps(system, advance(plant, policy, starts, holds, rng), False)
            around = system.sample(10_000, rng)
            return as_rates(system, policy, starts, around[system.at_goal(around)])
        duration = as_number(self.duration, "duration", ends=False)
        if len(starts) * duration / system.sample_time > MAX_STEPS:
            raise InputError(
                f"A round may simulate at most {MAX_STEPS:,} sample times in all. Shorten the "
                "duration, or give fewer starts."
            )
        count = max(1, round(duration / (holds * system.sample_time)))
        steps = trajectories(plant, policy, starts, holds, count, rng)
        if continuous:
            ends = steps.next_states
            return as_rates(system, policy, steps.states, ends[system.at_goal(ends)])
        return as_steps(system, steps, system.noisy and "episodes" in evaluator.operator.dynamics)


def _holds(system: System, interval: float | None) -> int:
    """Return the interval in sample times."""
    if interval is None:
        return 1
    holds = as_number(interval, "interval", ends=False) / system.sample_time
    if abs(holds - round(holds)) > 1e-9 * holds or holds > MAX_STEPS:
        raise InputError(
            f"interval must be a whole multiple of the system's sample_time, "
            f"{system.sample_time:g}, and at most {MAX_STEPS:,} times it, not {interval:g}."
        )
    return round(holds)


def _adapted(given: ValueEstimator | None, system: System, interval: float) -> ValueEstimator:
    """Return a copy of the evaluator with the system's discount and periods."""
    if given is not None and not isinstance(given, ValueEstimator):
        raise InputError(f"evaluator must be an estimator such as krl.CTGP(), not {given!r}.")
    evaluator = CTGP(tune="together") if given is None else clone(given)
    kernel = evaluator.kernel or Gaussian((system.span / 4).tolist())
    if isinstance(kernel, Kernel) and system.periods.any():
        kernel = copy(kernel).set_params(periods=system.periods.tolist())
    settings: dict[str, Any] = {"discount": math.exp(-system.discount_rate * interval)}
    if isinstance(evaluator.operator, Generator):
        settings = {"discount_rate": system.discount_rate}
    if "operator" in evaluator.get_params():
        settings = {"operator": replace(evaluator.operator, **settings)}
    return evaluator.set_params(kernel=kernel, **settings)


def _scatter(guard: SafetyFilter, count: int, rng: np.random.Generator) -> Floats:
    """Return up to `count` states short of the goal, drawn uniformly from the safe ones."""
    system, count = guard.system, as_count(count, "samples")
    check_size(count, MAX_SCATTERED, "A round", "Give starts to learn on more.")
    for draws in 2 * count, max(20 * count, 10_000):
        states = system.sample(draws, rng)
        states = states[guard.certifies(states) & ~system.at_goal(states)][:count]
        if len(states) == count:
            break
    if len(states) == 0:
        raise InputError("No sampled state is both safe and short of the goal; give starts.")
    return states


def _change(system: System, old: Floats, new: Floats) -> float:
    sizes = [np.linalg.norm(u / system.control_span) for u in (new - old, new, old)]
    return float(sizes[0] / (max(sizes[1:]) or 1.0))


def _doubt(system: System, value: ValueEstimator, states: Floats, rest: Floats) -> str:
    """Return why the value cannot be that of a good policy, or nothing.

    From a policy of infinite cost the rounds can settle on a false solution of the Bellman
    equation. But where resting costs least of all, the true value is least at rest.
    """
    if len(rest) == 0:
        return ""
    points, controls = np.hsplit(rest, [len(system.low)])
    costs, values = system.cost(states, controls[[0] * len(states)]), value.predict(states)
    best = points[system.cost(points, controls) <= costs.min() + 1e-6 * np.ptp(costs)]
    if len(best) and value.predict(best).min() > values.min() + _DIP * np.ptp(values):
        return f"The value is not least at the best rest point, {system.describe(best[0])}"
    return ""
