"""A feedback law behind its safety filter."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from kernelrl.checks import Floats, as_queries, by_name
from kernelrl.laws.step import Step
from kernelrl.safety.filter import SafetyFilter
from kernelrl.solvers.optimal_control.laws import LocalLaws

__all__ = ["FilteredLaw"]


@dataclass(eq=False, repr=False)
class FilteredLaw:
    """What the solver compares. A `Controller` is the agent of one.

    Attributes:
        system: the model that it was made for.
        laws: the feedback law and its cost-to-go.
        guard: the `SafetyFilter` through which every control passes.
        info: how the solve went, as plain JSON; docs/equations.md lists the keys.
    """

    laws: LocalLaws
    guard: SafetyFilter
    info: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.system, self.info = self.guard.system, {"problems": [], **self.info}

    def choose(self, states: Floats) -> Step:
        """Return the step for a checked state (d,), or for states (n, d)."""
        nominal = self.laws(np.atleast_2d(states))
        return self.guard(states, nominal if states.ndim > 1 else nominal[0])

    step = choose  # by which `simulate` runs it

    def cost_to_go(self, states: Any, return_std: bool = False) -> Any:
        """Return the discounted cost that the controller expects from each state.

        `return_std` adds how far the nearby local models disagree on it. That shows where the
        estimate is rough; it is not a confidence interval.
        """
        rows, single = self._rows(states)
        blend = self.laws.blend(rows)
        table = np.array([blend.cost_to_go, blend.spread]) * ~self.system.at_goal(rows)
        value, spread = table[:, 0] if single else table
        return (value, spread) if return_std else value

    def support(self, states: Any) -> Any:
        """Return 0 far from every state that the solve looked at, up to 1 at those states."""
        rows, single = self._rows(states)
        support = np.exp(-0.5 * (self.laws.blend(rows).distance / self.reach) ** 2)
        return support[0] if single else support

    def certifies(self, states: Any) -> Any:
        """Return whether the controller keeps the constraints for ever from each state."""
        rows, single = self._rows(states)
        return self.guard.certifies(rows[0] if single else rows)

    @cached_property
    def reach(self) -> float:
        """The distance at which `support` is 0.61: twice what nine in ten allowed states have."""
        states = self.system.sample(1024)
        distances = self.laws.blend(states).distance
        allowed = self.system.allows(states)
        return 2 * float(np.quantile(distances[allowed] if allowed.any() else distances, 0.9))

    def _rows(self, states: Any) -> tuple[Floats, bool]:
        names = self.system.state_names
        return as_queries(by_name(states, names), len(names))
