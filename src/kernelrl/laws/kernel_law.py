"""A learnt law: a map from states to actions, with its values and its support."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from kernelrl.checks import Array, Floats, as_queries, by_name
from kernelrl.data.spaces import Layout, flatten
from kernelrl.data.transitions import Transitions
from kernelrl.errors import InputError
from kernelrl.laws.actions import ActionSet
from kernelrl.laws.evidence import Evidence
from kernelrl.laws.rules import Forbid, Rules
from kernelrl.laws.smoother import Smoother

__all__ = ["KernelLaw"]


@dataclass(eq=False, repr=False, kw_only=True)
class KernelLaw:
    """Takes the action whose kernel-smoothed score is highest. A `Policy` is the agent of one.

    Attributes:
        scores: smoothers whose outputs, side by side, are the scores of `action_set`.
        critic: gives the value, then for each value of each action component what choosing it
            once adds. None means that the scores are themselves the action values.
        forbid: pairs of an action's position and an expression that is true where it is forbidden.
        layout: how structured observations are flattened, if they are.
        info: how the policy was learnt, as plain JSON.
        fingerprints: hashes of some of the rows that it was learnt from.
        experience: what `train` saw, so that it can resume.
    """

    scores: tuple[Smoother, ...]
    action_set: ActionSet
    evidence: Evidence
    discount: float
    names: tuple[str, ...]
    action_names: tuple[str, ...]
    critic: Smoother | None = None
    forbid: Forbid = ()
    layout: Layout | None = None
    info: dict[str, Any] = field(default_factory=dict)
    fingerprints: Array | None = None
    experience: Transitions | None = None

    def __post_init__(self) -> None:
        self.info.setdefault("problems", [])
        parts: list[Any] = [*self.scores, self.evidence, *filter(None, [self.critic])]
        marks = sum(len(component.values) for component in self.action_set.components)
        if (
            any(len(part.projection.periods) != len(self.names) for part in parts)
            or sum(part.table.shape[1] for part in self.scores) != self.action_set.width
            or not (
                self.critic.table.shape[1] == 1 + marks if self.critic else self.action_set.is_list
            )
        ):
            raise InputError("The parts of a policy do not fit together.")

    def choose(self, states: Floats) -> Any:
        """Return the action for a checked state (d,), or those for states (n, d)."""
        if states.ndim > 1:
            return self.action_set.decode(self.allowed_scores(states))
        actions = self.choose(states[None])
        return actions[0] if self.action_set.shape else actions.item()

    @property
    def actions(self) -> Array:
        """The actions that the columns of `q_values` stand for; a grid, if continuous."""
        return self.action_set.listed()

    def value(self, states: Any) -> Any:
        """Return the discounted return that the policy expects from each state."""
        rows, single = self._rows(states)
        values = self.critic(rows)[:, 0] if self.critic else self.allowed_scores(rows).max(axis=1)
        return values[0] if single else values

    def q_values(self, states: Any) -> Floats:
        """Return the value of taking each of `actions` once and then following the policy.

        No action is shown above the one that the policy takes, and a forbidden one has -inf.
        """
        rows, single = self._rows(states)
        scores = self.allowed_scores(rows)
        q_values = self._criticise(self.critic(rows), scores) if self.critic else scores
        return q_values[0] if single else q_values

    def support(self, states: Any) -> Any:
        """Return 0 far from anything that the policy learnt from, up to 1 at its samples."""
        rows, single = self._rows(states)
        support = self.evidence.support(rows)
        return support[0] if single else support

    def allowed_scores(self, rows: Floats, strict: bool = True) -> Floats:
        """Return the action scores of checked states (n, d), with -inf for forbidden actions.

        If `strict`, a state in which every action is forbidden is an error.
        """
        if len(self.scores) == 1:
            scores = self.scores[0](rows)
        else:
            scores = np.hstack([part(rows) for part in self.scores])
        if self.forbid:
            scores[self.rules.forbidden(rows) if strict else self.rules.mask(rows)] = -np.inf
        return scores

    @cached_property
    def rules(self) -> Rules:
        return Rules(self.forbid, self.names, self.action_set.width)

    def _rows(self, states: Any) -> tuple[Floats, bool]:
        if self.layout and _is_structured(self.layout, states):
            try:
                return flatten(self.layout, states)
            except InputError:  # A mapping may instead give each flat entry by its name.
                if not (isinstance(states, Mapping) and states.keys() >= set(self.names)):
                    raise
        return as_queries(by_name(states, self.names), len(self.names))

    def _criticise(self, critique: Floats, scores: Floats) -> Floats:
        """Add up the components' gains, each measured from the policy's own choice."""
        action_set, first = self.action_set, 1
        q_values = critique[:, :1]
        pairs = zip(
            action_set.components, action_set.spans, action_set.combinations().T, strict=True
        )
        for component, span, picks in pairs:
            gains = critique[:, first : first + len(component.values)]
            first += len(component.values)
            if not component.continuous:
                chosen = scores[:, span].argmax(axis=1)[:, None]
                gains = gains - np.take_along_axis(gains, chosen, axis=1)
                gains = np.minimum(gains, -4 * np.spacing(np.abs(critique[:, :1])))
                gains[np.isinf(scores[:, span])] = -np.inf
                np.put_along_axis(gains, chosen, 0.0, axis=1)
            q_values = q_values + (gains - gains.max(axis=1, keepdims=True))[:, picks]
        return q_values


def _is_structured(layout: Layout, states: Any) -> bool:
    """Tell an environment's own observation from states that are already flat."""
    if "parts" in layout:
        return isinstance(states, Mapping | tuple)
    if "classes" in layout:
        array = np.asarray(states)
        return array.ndim == 0 or (array.ndim == 1 and array.dtype.kind == "i")
    if rank := len(layout["shape"]):
        return list(np.shape(states)[-rank:]) == layout["shape"]
    array = np.asarray(states)  # One float in an array is a flat state, as `explain` passes it.
    return array.ndim <= 1 and (array.shape != (1,) or array.dtype.kind == "i")
