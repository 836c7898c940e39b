"""What `train` and `fit` do with `constraints`: guard the steps, shield the policy, and report."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from kernelrl.agents.shielded import ShieldedPolicy, acting_law, behind
from kernelrl.api.acting import chooser
from kernelrl.checks import Array, Floats
from kernelrl.data.simulator import Simulator
from kernelrl.data.transitions import Transitions
from kernelrl.errors import InputError
from kernelrl.laws.actions import ActionSet
from kernelrl.laws.history import History
from kernelrl.laws.kernel_law import KernelLaw
from kernelrl.models.regression.memory import find_history
from kernelrl.safety.learnt.actions import as_numbers
from kernelrl.safety.learnt.constraints import Constraints
from kernelrl.safety.learnt.design import Design, design
from kernelrl.safety.learnt.verdict import COUNTS, tally, verdict
from kernelrl.solvers.offline.examination import Examination
from kernelrl.solvers.online.representation import Representation
from kernelrl.solvers.online.safe_exploration import SafeExploration

__all__ = ["Guard", "constraints_for", "constraints_of_run", "shielded", "suits_a_shield"]


def constraints_of_run(
    simulator: Simulator, constraints: Any, baseline: Any, earlier: KernelLaw | None
) -> Constraints | None:
    """Read the constraints of `train`, if it or the run that it resumes has any."""
    if _given(constraints):
        if simulator.tabular:
            raise InputError("constraints need an observation of numbers, but this one is a label.")
        return Constraints.parse(constraints, simulator.names)
    if isinstance(earlier, ShieldedPolicy):
        return earlier.shield.constraints
    if baseline is not None:
        raise InputError(
            "A baseline is the controller that keeps the constraints while train learns, so it "
            'needs them, as in constraints=["x <= 1"]. To begin from a controller without any, '
            "pass it as warm_start."
        )
    return None


class Guard:
    """Stands between the learner and a simulator, and gives each of its policies a filter.

    `known` holds the transitions from before the run, and `view` the states that it plans on.
    """

    def __init__(
        self,
        simulator: Simulator,
        constraints: Constraints,
        baseline: Any,
        known: list[Transitions],
        view: Representation,
        earlier: KernelLaw | None,
        rng: np.random.Generator,
    ) -> None:
        self.simulator, self.constraints, self._known, self._view = (
            simulator,
            constraints,
            known,
            view,
        )
        task = constraints, ActionSet.from_space(simulator.action_space), simulator.count
        self._exploration = SafeExploration(*task, self._experience, rng)
        self._exploration.remembers = view.remembers
        self._exploration.adopt(view.history)
        self._baseline = None if baseline is None else chooser(baseline, simulator)
        self._before = (earlier.info.get("safety") if earlier else None) or {}
        self._states, self._breached, self._baseline_broke = simulator.states, False, set[str]()
        simulator.watcher = self._watch

    @property
    def ends_episode(self) -> bool:
        """Whether a lone environment has just crossed a limit, and should be reset."""
        return self._breached and self.simulator.count == 1 and self.simulator.lengths[0] > 0

    def __call__(self, actions: Array) -> Array:
        """Return the actions to take in place of the learner's."""
        simulator = self.simulator
        self._states, self._breached = simulator.states.copy(), False
        now = self._states, simulator.lengths
        actions = self._exploration(*now, actions, self._trusted(), self._samples)
        self._view.needed = self._exploration.history
        return actions

    def shielding(self, make: Callable[[], KernelLaw]) -> Callable[[], ShieldedPolicy]:
        """Return what makes a law and puts it behind the filter for the steps so far."""
        exploration, simulator, data = self._exploration, self.simulator, self._experience()
        latest = exploration.filter_for(self._view.history, self._samples)
        own = tally(self.constraints, simulator.transitions() if simulator.recorded else None)
        own |= {"corrected": exploration.corrected, "uncertified": exploration.uncertified}
        figures = own | {key: own[key] + self._before.get(key, 0) for key in COUNTS}
        problems = []
        if self._baseline_broke:
            problems.append(
                f"The baseline itself broke {', '.join(sorted(self._baseline_broke))}, so train "
                "went on without it. Give a more careful one, which leaves room for small probes."
            )
        elif self._baseline and own["breaches"]:
            problems.append(
                f"The constraints were broken {own['breaches']:,} time(s) in spite of the "
                "baseline: the plant did what its model held to be impossible."
            )
        if exploration.history != self._view.history:
            problems.append(
                "The observation leaves out something that matters, which was found too late for "
                "the safety filter to allow for it. Resume the run."
            )
        return lambda: _behind(latest, make(), data, figures, problems)

    @property
    def _samples(self) -> int:
        return self.simulator.recorded + sum(map(len, self._known))

    def _experience(self) -> Transitions:
        own = [self.simulator.transitions()] if self.simulator.recorded else []
        data = Transitions.concatenate([*self._known, *own])
        data.periods = np.maximum(self._view.periods, self._view.declared)
        return data

    def _trusted(self) -> Array | None:
        if self._baseline is None or self._baseline_broke:
            return None
        try:
            return self._baseline()
        except Exception as error:
            cause = error if isinstance(error, InputError) else f"It raised {error!r}."
            step = self.simulator.taken
            raise InputError(f"The baseline failed at step {step}. {cause}") from error

    def _watch(self, state: Floats, _action: Any, after: Floats, _terminated: bool) -> None:
        was, now = self.constraints.hold(np.array([state, after]))
        if was and not now:
            self._breached = True
            if self._exploration.led[(self._states == state).all(axis=1)].all():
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


def suits_a_shield(found: Examination, seed: int) -> bool:
    """Return whether a log has no signals, and no state that is clearly hidden.

    Such a log is better served by this filter than by an identified model's, which does not know
    where its samples end.
    """
    task = found.episodes, found.evaluator.action_set, History(), np.random.default_rng(seed)
    return not (found.log.head.signal_names or find_history(*task))


def shielded(
    law: KernelLaw, data: Transitions, constraints: Constraints, seed: int
) -> ShieldedPolicy:
    """Put a fitted law behind a filter that is learnt from its log's episodes, in order."""
    logged = data.states, as_numbers(law.action_set, data.actions)
    task = data, law.action_set, constraints, np.random.default_rng(seed), logged
    latest = design(*task)
    for _ in range(2):  # The search for backups goes on from the last ones.
        latest = design(*task, latest)
    return _behind(latest, law, data, tally(constraints, data), [])


def _behind(
    latest: Design, law: KernelLaw, data: Transitions, figures: dict[str, Any], problems: list[str]
) -> ShieldedPolicy:
    policy = behind(latest.shield, law)
    acting, history = acting_law(law)
    checked, found = verdict(latest.shield, acting, history.of(data, law.action_set))
    info = {"safety": figures | checked, "problems": [*problems, *found, *law.info["problems"]]}
    return replace(policy, info=law.info | info)


def _given(constraints: Any) -> bool:
    return not (constraints is None or (isinstance(constraints, list | tuple) and not constraints))
