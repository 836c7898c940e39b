"""Keep `train` within its constraints, behind a filter that is learnt again as the samples grow.

With a baseline, the first steps are the baseline's, and then those with small probes, which show
the model what an action does. From then on the learner's action is taken as far as the filter
allows. Where the filter vouches for nothing the baseline acts, unless an earlier step of the
episode relied on a stronger backup, which then has to finish what it promised.

Without a baseline the first steps are the learner's random ones, and the best backup stands in.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import astuple

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.compute.threads import serial_blas
from kernelrl.data.transitions import Transitions
from kernelrl.laws.actions import ActionSet
from kernelrl.laws.history import History
from kernelrl.models.regression.memory import find_history
from kernelrl.safety.learnt.actions import as_numbers, codes_of, from_numbers, tabulated
from kernelrl.safety.learnt.constraints import Constraints
from kernelrl.safety.learnt.design import Design, design
from kernelrl.safety.learnt.shield import Decisions
from kernelrl.solvers.online.probing import Probes
from kernelrl.solvers.online.representation import Representation

__all__ = ["SafeExploration"]

_WATCHING, _PROBING = 30, 240  # samples of the baseline alone, and then with probes
_GROWTH, _URGENT_GROWTH = 1.15, 1.02  # of the samples, between two filters
_HISTORY_GROWTH = 1.5  # and between two searches for hidden state, unless a step surprised
_SURPRISING = 4.5  # deviations of the noise
_REMEMBERED, _RECENT = 2000, 32  # of the baseline's actions, and of the steps


class SafeExploration:
    """Filters the actions of `count` copies of a task.

    Attributes:
        history: what the filter's model needs beside a reading. It grows only if `remembers`.
        led: for each copy, whether the baseline has led all of its episode so far.
        corrected, uncertified: steps that the filter changed, and that it could not vouch for.
    """

    def __init__(
        self,
        constraints: Constraints,
        action_set: ActionSet,
        count: int,
        experience: Callable[[], Transitions],
        rng: np.random.Generator,
    ) -> None:
        self.constraints, self.action_set = constraints, action_set
        self.history, self.remembers, self.led = History(), True, np.ones(count, bool)
        self.corrected = self.uncertified = 0
        self._actions, self._experience, self._rng = tabulated(action_set), experience, rng
        self._view = Representation(action_set, constraints.program.inputs, count)
        self._probes, self._relying = Probes(self._actions, constraints, rng), np.zeros(count, bool)
        self._trusted: list[tuple[Floats, Floats]] = []
        self._recent: deque[tuple[Floats, list[int], Array]] = deque(maxlen=_RECENT)
        self._latest: Design | None = None
        self._untried: Floats | float = 0.0  # the part of each action's range
        self._inputs: Floats | None = None
        self._learnt_at, self._searched_at, self._alarmed = 0, 0, False

    def __call__(
        self,
        readings: Floats,
        lengths: list[int],
        wanted: Array,
        trusted: Array | None,
        samples: int,
    ) -> Array:
        """Return the actions to take, given the learner's and the baseline's.

        `lengths` are those of the copies' episodes, and `samples` that of the experience.
        """
        fresh = np.equal(lengths, 0)
        self.led[fresh], self._relying[fresh] = trusted is not None, False
        self._check_last_step(readings, lengths)
        first = 2 * (readings.shape[1] + self._actions.codes.shape[1]) + 4
        if trusted is not None:
            first, safe = _WATCHING + _PROBING, self._probes.allowed(self._numbers(trusted))
            self._trusted.append((readings, safe))
        self._probes.see(readings)
        growth = _URGENT_GROWTH if self._alarmed else _GROWTH
        if samples >= max(first, growth * self._learnt_at + 1):
            self._learn(samples)
        states, taken = self._view.states(readings, lengths), self._numbers(wanted)
        if trusted is None:
            taken = self._alone(states, taken)
        elif self._latest and samples >= first:
            taken = self._behind(self._latest, states, taken, safe)
        else:
            taken = self._probes.probed(readings, safe) if samples >= _WATCHING else safe
        actions = from_numbers(self.action_set, taken)
        self._probes.count(taken)
        self._view.remember(states, actions)
        self._recent.append((readings, list(lengths), actions.copy()))
        self._inputs = np.hstack([states, codes_of(self._actions, taken)])
        return actions

    def filter_for(self, history: History, samples: int) -> Design:
        """Return a filter from this many samples, for a policy that remembers so much."""
        self.adopt(history | self.history)
        if history != self.history:
            return self._design(self._experience(), history, None)
        if self._latest is None or samples > self._learnt_at:
            self._latest = self._design(self._experience(), history, self._latest)
            self._learnt_at = samples
        return self._latest

    def _alone(self, states: Floats, wanted: Floats) -> Floats:
        if self._latest is None:
            return wanted
        decided = self._decide(self._latest, states, wanted)
        if decided.ok.all():
            untried = self._probes.untried
            return self._probes.probed(states, decided.actions) if untried else decided.actions
        self._alarmed = True
        # Backups keep to the actions that are known, even if those are known to fail.
        probed = self._probes.shaken(decided.actions, self._untried)
        return np.where(decided.ok[:, None], decided.actions, probed)

    def _behind(self, latest: Design, states: Floats, wanted: Floats, safe: Floats) -> Floats:
        decided = self._decide(latest, states, wanted)
        stronger = decided.backups < len(latest.shield.tables.gains) - 1
        self._relying = decided.clear | (self._relying & (decided.ok | stronger))
        self._alarmed |= bool((self._relying & ~decided.ok).any())
        self.led &= ~self._relying
        if self._relying.all() and not self._probes.untried:
            return decided.actions
        # No filter would ever allow a listed action that is still unknown, so that is probed too.
        taken = np.where(self._relying[:, None], decided.actions, safe)
        probing = ~self._relying | (self._probes.untried & decided.clear)
        return np.where(probing[:, None], self._probes.probed(states, taken), taken)

    def _decide(self, latest: Design, states: Floats, wanted: Floats) -> Decisions:
        decided = latest.shield(states, wanted)
        self.corrected += int((decided.actions != wanted).any(axis=1).sum())
        self.uncertified += int((~decided.ok).sum())
        return decided

    def _check_last_step(self, readings: Floats, lengths: list[int]) -> None:
        """Have the filter learnt again soon if a step surprised its model."""
        known = np.greater(lengths, max(astuple(self.history)))
        if self._latest and self._inputs is not None and known.any() and not self._alarmed:
            surprise = self._latest.dynamics.surprise(self._inputs[known], readings[known])
            self._alarmed = surprise > _SURPRISING

    def _learn(self, samples: int) -> None:
        data = self._experience()
        if self.remembers and (self._alarmed or samples >= _HISTORY_GROWTH * self._searched_at):
            with serial_blas():
                self.adopt(find_history(data, self.action_set, self.history, self._rng))
            self._searched_at = samples
        self._latest = self._design(data, self.history, self._latest)
        self._learnt_at, self._alarmed = samples, False

    def adopt(self, history: History) -> None:
        """Fill a longer history from the recent steps. The filter has then to be learnt anew."""
        if history != self.history:
            self.history, self._latest, self._inputs, self._learnt_at = history, None, None, 0
            self._view.adopt(history)
            for readings, lengths, actions in self._recent:
                self._view.remember(self._view.states(readings, lengths), actions)

    def _design(self, data: Transitions, history: History, earlier: Design | None) -> Design:
        tried = np.ptp(self._numbers(data.actions), axis=0)
        self._untried = np.ptp(self._actions.limits[:2], axis=0) - tried
        if self._trusted:
            readings, actions = map(np.vstack, zip(*self._trusted, strict=True))
            every = len(readings) // _REMEMBERED + 1
            self._trusted = [(readings[::every], actions[::every])]
        trusted = self._trusted[0] if self._trusted else None
        with serial_blas():
            task = data, self.action_set, self.constraints
            return design(*task, self._rng, trusted, earlier, history)

    def _numbers(self, actions: Array) -> Floats:
        return as_numbers(self.action_set, actions)
