"""Keep whichever controller does best in closed-loop runs from one set of starts."""

from collections.abc import Sequence

import numpy as np

from kernelrl.control.filtered import FilteredLaw
from kernelrl.control.paths import Planner, Policy
from kernelrl.control.trial import Trial

__all__ = ["Contest"]

_CANDOUR = 0.1  # the weight of the error in a controller's own cost-to-go, which breaks near ties
_MOST_ERROR = 0.25
_FEWEST = 0.25  # of the usual number of starts, at low effort


class Contest:
    """The comparison so far.

    Attributes:
        winner, method: the best controller so far, and the name under which it was entered.
        gap: the share that it may still lose to the best paths. Under noise they cannot tell.
        costs: each entry's mean cost.
    """

    winner: FilteredLaw

    def __init__(self, planner: Planner, guesses: Sequence[Policy], effort: float) -> None:
        self.planner, self.guesses = planner, guesses
        self._trial = Trial(planner, min(max(effort, _FEWEST), 1))
        self.method, self.gap, self._least = "", np.inf, np.inf
        self.costs: dict[str, float] = {}

    def enter(self, method: str, controller: FilteredLaw, favour: float = 0.0) -> bool:
        """Run a controller, and return whether it is the best so far, or within `favour` of it."""
        problem, costs = self.planner.problem, self._trial.run(controller)
        self.costs[method] = float((costs + problem.base_models(self._trial.starts)[0]).mean())
        saved = costs < self._trial.lost
        size = np.abs(costs[saved] - problem.floor).sum() / len(costs) + 1e-100
        errors = (controller.cost_to_go(self._trial.starts) - costs)[saved]
        handicap = _CANDOUR * min(_MOST_ERROR, abs(errors.sum()) / len(costs) / size)
        score = costs.mean() + handicap * size
        if not score - favour * size < self._least:
            return False
        self.winner, self.method, self._least = controller, method, score
        if not problem.system.noisy:
            self.gap = self._trial.gap(costs, [controller.laws, *self.guesses]) + handicap
        return True
