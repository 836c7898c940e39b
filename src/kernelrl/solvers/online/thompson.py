"""Thompson sampling among the last few plans by real episodes, since a model may flatter any."""

from collections.abc import Sequence

import numpy as np

from kernelrl.checks import Floats
from kernelrl.laws.smoother import Smoother

__all__ = ["LEAST_EPISODES", "ThompsonSampling"]

LEAST_EPISODES = 24
_FIRST_TURNS = 3
_MARGIN = 1.0  # standard errors


class ThompsonSampling:
    """Acts for `count` copies of a task, as `Behaviour` does, with one policy for each episode.

    After a few turns each, policies are drawn by their chance of being best (Thompson 1933).
    """

    def __init__(self, policies: Sequence[Smoother], count: int, rng: np.random.Generator) -> None:
        self._policies, self._rng = policies, rng
        self._returns: list[list[float]] = [[] for _ in policies]
        self._playing = np.zeros(count, int)
        self._totals = np.full(count, np.nan)  # The episodes under way do not count.

    def __call__(self, states: Floats) -> Floats:
        if len(states) == 1:
            return self._policies[self._playing[0]](states)
        scores = np.array([policy(states) for policy in self._policies])
        return scores[self._playing, np.arange(len(states))]

    def notice(self, rewards: Floats, ended: Sequence[int]) -> None:
        """Take in what a step paid each copy, and which copies' episodes it ended."""
        self._totals += np.ravel(rewards)
        for copy in ended:
            if not np.isnan(self._totals[copy]):
                self._returns[self._playing[copy]].append(self._totals[copy])
            self._playing[copy], self._totals[copy] = self._next(), 0.0

    def winner(self) -> Smoother:
        """Return the first policy, unless another's episodes clearly paid more."""
        if min(map(len, self._returns)) < _FIRST_TURNS:
            return self._policies[0]
        means, errors = self._standings()
        leads = means - means[0] - _MARGIN * np.hypot(errors, errors[0])
        return self._policies[int(leads.argmax()) if leads.max() > 0 else 0]

    def _next(self) -> int:
        counts = np.array([len(returns) for returns in self._returns])
        if counts.min() < _FIRST_TURNS:
            return int(self._rng.choice(np.flatnonzero(counts < _FIRST_TURNS)))
        return int(self._rng.normal(*self._standings()).argmax())

    def _standings(self) -> tuple[Floats, Floats]:
        """Return the mean returns and their standard errors, with no variance under the median."""
        means, variances, counts = np.transpose(
            [(np.mean(each), np.var(each, ddof=1), len(each)) for each in self._returns]
        )
        return means, np.sqrt(np.maximum(variances, np.median(variances)) / counts)
