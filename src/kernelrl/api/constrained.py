"""What `train` and `fit` do with `constraints`: guard the steps, shield the policy, and report."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from kernelrl.agents.shielded import ShieldedPolicy
from kernelrl.api.acting import chooser
from kernelrl.checks import Array, Floats
from kernelrl.data.simulator import Simulator
from kernelrl.data.transitions import Transitions
from kernelrl.errors import InputError
from kernelrl.laws.actions import ActionSet
from kernelrl.laws.kernel_law import KernelLaw
from kernelrl.safety.learnt.actions import as_numbers, from_numbers
from kernelrl.safety.learnt.constraints import Constraints
from kernelrl.safety.learnt.design import Design, design
from kernelrl.safety.learnt.verdict import tally, verdict
from kernelrl.solvers.online.safe_exploration import SafeExploration

__all__ = ["Guard", "constraints_for", "guard_for", "shielded"]


def guard_for(
    simulator: Simulator, constraints: Any, baseline: Any, earlier: KernelLaw | None, seed: Any
) -> "Guard | None":
    """Return the guard of a run of `train`, if it or the run that it resumes has constraints."""
    if _given(constraints):
        parsed = Constraints.parse(constraints, simulator.names)
    elif isinstance(earlier, ShieldedPolicy):
        parsed = earlier.shield.constraints
    elif baseline is None:
        return None
    else:
        raise InputError(
            "A baseline is the controller that keeps the constraints while train learns, so it "
            'needs them, as in constraints=["x <= 1"].'
        )
    if simulator.tabular:
        raise InputError("constraints need an observation of numbers, but this one is a label.")
    return Guard(simulator, parsed, baseline, earlier and earlier.experience, seed)


class Guard:
    """Stands between the learner and a simulator, and gives each of its policies a filter."""

    def __init__(
        self,
        simulator: Simulator,
        constraints: Constraints,
        baseline: Any,
        earlier: Transitions | None,
        seed: Any,
    ) -> None:
        self.simulator, self.constraints, self.earlier = simulator, constraints, earlier
        self.action_set = ActionSet.from_space(simulator.action_space)
        self.baseline = None if baseline is None else chooser(baseline, simulator)
        self.exploration = SafeExploration(
            constraints,
            self.action_set,
            simulator.count,
            self._experience,
            np.random.default_rng(seed),
        )
        self._states, self._breached, self._baseline_broke = simulator.states, False, set[str]()
        simulator.watcher = self._watch

    def __call__(self, actions: Array) -> Array:
        """Return the actions to take. After a breach a lone environment is first reset."""
        simulator = self.simulator
        if self._breached and simulator.count == 1 and simulator.lengths[0]:
            simulator.restart()
        self._states, self._breached = simulator.states.copy(), False
        fresh, wanted = np.equal(simulator.lengths, 0), as_numbers(self.action_set, actions)
        taken = self.exploration(self._states, wanted, self._trusted(), fresh, self._samples)
        return from_numbers(self.action_set, taken)

    def shielding(self, make: Callable[[], KernelLaw]) -> Callable[[], ShieldedPolicy]:
        """Return what makes a law and puts it behind the filter for the steps so far."""
        exploration, data = self.exploration, self._experience()
        latest, broke = exploration.learn(self._samples), sorted(self._baseline_broke)
        counts = {"corrected": exploration.corrected, "uncertified": exploration.uncertified}
        trusting = self.baseline is not None

        def shield() -> ShieldedPolicy:
            figures, problems = tally(self.constraints, data) | counts, []
            own = tally(self.constraints, data[len(self.earlier or ()) :]) if trusting else {}
            if broke:
                problems.append(
                    f"The baseline itself broke {', '.join(broke)}, so it is no safe controller to "
                    "learn behind. Give a more careful one, or none."
                )
            elif own.get("breaches"):
                problems.append(
                    f"The constraints were broken {own['breaches']:,} time(s) in spite of the "
                    "baseline, so the plant did what its model held to be impossible."
                )
            return _behind(latest, make(), data, figures, problems)

        return shield

    @property
    def _samples(self) -> int:
        return self.simulator.recorded + len(self.earlier or ())

    def _experience(self) -> Transitions:
        parts = [self.earlier] if self.earlier else []
        parts += [self.simulator.transitions()] if self.simulator.recorded else []
        return Transitions.concatenate(parts)

    def _trusted(self) -> Floats | None:
        if self.baseline is None:
            return None
        try:
            numbers = as_numbers(self.action_set, self.baseline())
        except Exception as error:
            cause = error if isinstance(error, InputError) else f"It raised {error!r}."
            raise InputError(
                f"The baseline failed at step {self.simulator.taken}. {cause}"
            ) from error
        limits, choices, _ = self.exploration.actions
        return numbers if len(choices) else numbers.clip(*limits[:2])

    def _watch(self, state: Floats, action: Any, after: Floats, terminated: bool) -> None:
        if not terminated:
            [number] = as_numbers(self.action_set, np.array([action]))
            self.exploration.notice(state, number, after)
        was, now = (self.constraints(np.array([state, after])) >= 0).all(axis=1)
        if was and not now:
            self._breached = True
            if self.exploration.led[(self._states == state).all(axis=1)].all():
                self._baseline_broke.update(self.constraints.broken(after[None]))


def constraints_for(head: Transitions, constraints: Any) -> Constraints | None:
    """Read the constraints of `fit`, if it has any, over a log's states and then its signals."""
    if not _given(constraints):
        return None
    if head.forbid:
        raise InputError(
            "constraints cannot be combined with forbid, since the filter might need a forbidden "
            "action. State the rule as a constraint on the state, or leave it out."
        )
    return Constraints.parse(constraints, (*head.names, *head.signal_names))


def shielded(
    law: KernelLaw, data: Transitions, constraints: Constraints, seed: int
) -> ShieldedPolicy:
    """Put a fitted law behind a filter that is learnt from its log's episodes, in order."""
    logged, rng = (
        (data.states, as_numbers(law.action_set, data.actions)),
        np.random.default_rng(seed),
    )
    latest = design(data, law.action_set, constraints, rng, logged)
    for _ in range(2):  # The search for backups goes on from the last ones.
        latest = design(data, law.action_set, constraints, rng, logged, latest)
    return _behind(latest, law, data, tally(constraints, data), [])


def _behind(
    latest: Design, law: KernelLaw, data: Transitions, figures: dict[str, Any], problems: list[str]
) -> ShieldedPolicy:
    checked, found = verdict(latest, law, data)
    info = {"safety": figures | checked, "problems": [*problems, *found, *law.info["problems"]]}
    policy = ShieldedPolicy.behind(latest.shield, law)
    return replace(policy, info=law.info | info)


def _given(constraints: Any) -> bool:
    return not (constraints is None or (isinstance(constraints, list | tuple) and not constraints))
