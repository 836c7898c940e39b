"""Paired selection: keep the controller that does best in closed loop on the same scenarios."""

from collections.abc import Sequence

import numpy as np

from kernelrl.solvers.optimal_control.filtered import FilteredLaw
from kernelrl.solvers.optimal_control.ilqr import ILQR, Feedback
from kernelrl.solvers.optimal_control.scenarios import Scenarios

__all__ = ["PairedSelection"]

_CALIBRATION = 0.1  # the weight of the error in a controller's cost-to-go, which breaks near ties
_MOST_ERROR = 0.25
_FEWEST = 0.25  # of the usual number of starts, at low effort


class PairedSelection:
    """The comparison so far.

    Attributes:
        winner, method: the best controller so far, and the name under which it was entered.
        gap: the share that it may still lose to the best plans. Under noise they cannot tell.
        costs: each entry's mean cost.
    """

    winner: FilteredLaw

    def __init__(self, ilqr: ILQR, guesses: Sequence[Feedback], effort: float) -> None:
        self.ilqr, self.guesses = ilqr, guesses
        self._scenarios = Scenarios(ilqr, min(max(effort, _FEWEST), 1))
        self.method, self.gap, self._least = "", np.inf, np.inf
        self.costs: dict[str, float] = {}

    def enter(self, method: str, controller: FilteredLaw, favour: float = 0.0) -> None:
        """Run a controller, and keep it if it is the best so far, or within `favour` of that."""
        problem, costs = self.ilqr.problem, self._scenarios.run(controller)
        self.costs[method] = float((costs + problem.base_models(self._scenarios.starts)[0]).mean())
        saved = costs < self._scenarios.lost
        size = np.abs(costs[saved] - problem.floor).sum() / len(costs) + 1e-100
        errors = (controller.cost_to_go(self._scenarios.starts) - costs)[saved]
        handicap = _CALIBRATION * min(_MOST_ERROR, abs(errors.sum()) / len(costs) / size)
        score = costs.mean() + handicap * size
        if not score - favour * size < self._least:
            return
        self.winner, self.method, self._least = controller, method, score
        if not problem.system.noisy:
            self.gap = self._scenarios.gap(costs, [controller.laws, *self.guesses]) + handicap
