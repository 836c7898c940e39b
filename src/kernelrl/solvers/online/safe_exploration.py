"""Keep `train` within its constraints, behind a filter that is learnt again as the samples grow.

With a baseline, the first steps are the baseline's, and then those with small probes, which show
the model what an action does. From then on the learner's action is taken as far as the filter
allows. Where the filter vouches for nothing the baseline acts, unless an earlier step of the
episode relied on a stronger backup, which then has to finish what it promised.

Without a baseline the first steps are the learner's random ones, and the best backup stands in.
"""

from collections.abc import Callable

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.compute.threads import serial_blas
from kernelrl.data.transitions import Transitions
from kernelrl.laws.actions import ActionSet
from kernelrl.safety.learnt.actions import codes_of, tabulated
from kernelrl.safety.learnt.constraints import Constraints
from kernelrl.safety.learnt.design import Design, design

__all__ = ["SafeExploration"]

_WATCHING, _PROBING = 30, 90  # samples of the baseline alone, and then with probes
_PROBE = 0.05  # of an action's range
_PROBE_RATE, _TRIES = 0.15, 4  # for a list: the chance of a probe, and how many each action needs
_ROOMY = 0.5  # of the median margin: nearer to a limit there are no probes
_GROWTH, _URGENT_GROWTH = 1.15, 1.02  # of the samples, between two filters
_SURPRISING = 4.5  # deviations
_REMEMBERED = 2000  # of the baseline's actions


class SafeExploration:
    """Filters the actions of `count` copies of a task. Actions are rows of numbers.

    Attributes:
        latest: the filter, once there is one.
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
        self.constraints, self.action_set, self.actions = (
            constraints,
            action_set,
            tabulated(action_set),
        )
        self.latest: Design | None = None
        self.led = np.ones(count, bool)
        self.corrected = self.uncertified = 0
        self._experience, self._rng = experience, rng
        self._relying = np.zeros(count, bool)
        self._trusted: list[tuple[Floats, Floats]] = []
        self._tries = np.zeros(len(self.actions.choices), int)
        self._learnt_at, self._alarmed = 0, False

    def __call__(
        self, states: Floats, wanted: Floats, trusted: Floats | None, fresh: Array, samples: int
    ) -> Floats:
        """Return the actions to take. `trusted` are the baseline's; `fresh` copies just started."""
        self.led[fresh], self._relying[fresh] = True, False
        if trusted is None:
            self.led[:] = False
            first = 2 * (states.shape[1] + self.actions.codes.shape[1]) + 4
        else:
            self._trusted.append((states.copy(), trusted))
            first = _WATCHING + _PROBING
        growth = _URGENT_GROWTH if self._alarmed else _GROWTH
        if samples >= max(first, growth * self._learnt_at + 1):
            self.learn(samples)
        if self.latest is None:
            if trusted is None:
                return wanted
            return self._noted(self._probing(states, trusted) if samples >= _WATCHING else trusted)
        decided = self.latest.shield(states, wanted)
        taken = decided.actions
        self.corrected += int((taken != wanted).any(axis=1).sum())
        self.uncertified += int((~decided.ok).sum())
        if trusted is None:
            self._alarmed |= not decided.ok.all()
            return np.where(decided.ok[:, None], taken, self._shaken(taken))
        own = decided.backups < len(self.latest.shield.tables.gains) - 1
        self._relying = decided.clear | (self._relying & (decided.ok | own))
        self._alarmed |= (self._relying & ~decided.ok).any()
        self.led &= ~self._relying
        if not self._relying.all():
            taken = np.where(self._relying[:, None], taken, self._probing(states, trusted))
        return self._noted(self._first_tries(states, taken))

    def notice(self, state: Floats, action: Floats, after: Floats) -> None:
        """Have the filter learnt again soon if a step surprised its model."""
        if self.latest and not self._alarmed:
            inputs = np.append(state, codes_of(self.actions, action[None]))[None]
            self._alarmed = self.latest.dynamics.surprise(inputs, after[None]) > _SURPRISING

    def learn(self, samples: int) -> Design:
        """Return the filter for this many samples, which is learnt unless it is the latest."""
        if self.latest is None or samples > self._learnt_at:
            trusted = None
            if self._trusted:
                states, actions = map(np.vstack, zip(*self._trusted, strict=True))
                every = len(states) // _REMEMBERED + 1
                trusted = states[::every], actions[::every]
                self._trusted = [trusted]
            with serial_blas():
                task = self._experience(), self.action_set, self.constraints
                self.latest = design(*task, self._rng, trusted, self.latest)
            self._learnt_at, self._alarmed = samples, False
        return self.latest

    def _probing(self, states: Floats, actions: Floats) -> Floats:
        """Shake the actions of the copies that are about as far from the limits as is usual."""
        if len(self._tries) and self._rng.random() > _PROBE_RATE:
            return actions
        usual = np.median(self.constraints(np.vstack([seen for seen, _ in self._trusted])), axis=0)
        roomy = (self.constraints(states) >= np.maximum(_ROOMY * usual, 0)).all(axis=1)
        shaken = self._rarest(actions) if len(self._tries) else self._shaken(actions)
        return np.where(roomy[:, None], shaken, actions)

    def _shaken(self, actions: Floats) -> Floats:
        if len(self._tries):
            return self._rarest(actions) if self._rng.random() < _PROBE_RATE else actions
        low, high, step = self.actions.limits
        shifts = self._rng.uniform(-1, 1, actions.shape) * np.maximum(
            _PROBE * (high - low), 0.6 * step
        )
        whole = np.round(shifts / np.where(step > 0, step, 1)) * step
        return np.clip(actions + np.where(step > 0, whole, shifts), low, high)

    def _rarest(self, actions: Floats) -> Floats:
        chosen = np.argmin(self._tries + self._rng.random((len(actions), len(self._tries))), axis=1)
        return self.actions.choices[chosen]

    def _first_tries(self, states: Floats, taken: Floats) -> Floats:
        """Try a listed action that is still unknown, since no filter would ever allow it."""
        if self._tries.min(initial=_TRIES) >= _TRIES:
            return taken
        return np.where(self.led[:, None], taken, self._probing(states, taken))

    def _noted(self, taken: Floats) -> Floats:
        self._tries += (taken[:, None] == self.actions.choices).all(axis=2).sum(axis=0)
        return taken
