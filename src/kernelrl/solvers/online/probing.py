"""Small departures from a trusted action, which show a model what the actions do."""

from collections import deque

import numpy as np

from kernelrl.checks import Floats
from kernelrl.safety.learnt.constraints import Constraints
from kernelrl.safety.learnt.rollouts import Actions

__all__ = ["Probes"]

_SIZE = 0.05  # of an action's range
_RATE, _TRIES = 0.1, 4  # for a list: the chance of a probe, and how many each action needs
_ROOMY = 0.5  # of the median margin of late: nearer to a limit there are no probes
_LATELY = 200  # steps


class Probes:
    """Actions are rows of numbers. One from a list is swapped for the least tried, for one step."""

    def __init__(
        self, actions: Actions, constraints: Constraints, rng: np.random.Generator
    ) -> None:
        self._actions, self._constraints, self._rng = actions, constraints, rng
        self._tries = np.zeros(len(actions.choices), int)
        self._seen: deque[Floats] = deque(maxlen=_LATELY)

    @property
    def untried(self) -> bool:
        """Whether some listed action has hardly been taken."""
        return bool((self._tries < _TRIES).any())

    def see(self, readings: Floats) -> None:
        self._seen.append(readings)

    def count(self, taken: Floats) -> None:
        if self.untried:
            self._tries += (taken[:, None] == self._actions.choices).all(axis=2).sum(axis=0)

    def allowed(self, actions: Floats) -> Floats:
        """Return the actions within their ranges."""
        return actions if len(self._tries) else actions.clip(*self._actions.limits[:2])

    def probed(self, states: Floats, actions: Floats) -> Floats:
        """Shake the actions in those states that are about as far from the limits as is usual."""
        usual = np.median(self._constraints(np.vstack(self._seen)), axis=0)
        roomy = (self._constraints(states) - np.maximum(_ROOMY * usual, 0)).min(axis=1) >= 0
        return np.where(roomy[:, None], self.shaken(actions), actions)

    def shaken(self, actions: Floats, least: Floats | float = 0.0) -> Floats:
        """Return the actions with probes, whose reach in a range is at least `least`."""
        rng, (low, high, step) = self._rng, self._actions.limits
        if len(self._tries):
            rarest = np.argmin(self._tries + rng.random((len(actions), len(self._tries))), axis=1)
            swapped = rng.random((len(actions), 1)) < _RATE
            return np.where(swapped, self._actions.choices[rarest], actions)
        reach = np.maximum(np.maximum(_SIZE * (high - low), least), 0.6 * step)
        shifts = rng.uniform(-1, 1, actions.shape) * reach
        whole = np.round(shifts / np.where(step > 0, step, 1)) * step
        return self.allowed(actions + np.where(step > 0, whole, shifts))
