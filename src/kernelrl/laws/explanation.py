"""Why a policy acts as it does in one state.

A policy's value is a kernel-weighted average, Σ_j w_j v_j, over logged rows or representatives.
An explanation lists the largest terms. For KBRL and KBSF that average is what picks the action.
For `fit` and `train` the action comes from a plan on a model of all the data, and the average is
over the rows that the policy keeps.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kernelrl.checks import Array, Floats, as_count
from kernelrl.compute.points import from_circles
from kernelrl.data.transitions import Transitions
from kernelrl.errors import InputError
from kernelrl.laws.kernel_law import KernelLaw
from kernelrl.laws.smoother import Smoother

__all__ = ["THIN_SUPPORT", "Explanation", "Witness", "explain", "shown"]

THIN_SUPPORT = 0.5  # below this, a state counts as far from the data
_SHOWN_ACTIONS = 9

TextTable = list[list[str]]


@dataclass(frozen=True, eq=False)
class Witness:
    """A logged row or a representative. What the policy does not know of it is None.

    Attributes:
        source: where it stands, such as "log.csv, line 12" or "representative 40".
        weight, value: its share of the average, and the value that it puts in.
    """

    source: str
    weight: float
    value: float
    state: Floats
    action: Any = None
    reward: float | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Explanation:
    """One decision. `q_values` has an entry for each of `actions`. Witnesses go by weight."""

    names: tuple[str, ...]
    state: Floats
    action: Any
    value: float
    support: float
    actions: Array
    q_values: Floats
    witnesses: tuple[Witness, ...]

    def summary(self) -> str:
        """Return the decision in words."""
        state = ", ".join(f"{n} = {shown(x)}" for n, x in zip(self.names, self.state, strict=True))
        far = ": far from the data, so this is a guess" if self.support < THIN_SUPPORT else ""
        return (
            f"At {state} the policy takes {shown(self.action)} and expects a value of "
            f"{shown(self.value)}. Its support is {self.support:.2f}{far}."
        )

    def tables(self) -> tuple[TextTable, TextTable]:
        """Return the best few actions and the witnesses as text, each under a row of headings."""
        choices = [["action", "value", "against the best"]]
        for i in np.argsort(-self.q_values, kind="stable")[:_SHOWN_ACTIONS]:
            q, loss = self.q_values[i], self.q_values[i] - self.q_values.max()
            tied = abs(loss) <= 1e-12 * abs(self.value)
            figures = [shown(q), "0" if tied else f"{loss:.3g}"]
            choices.append(
                [shown(self.actions[i]), *(figures if q > -np.inf else ["forbidden", ""])]
            )
        extras = [e for e in ("action", "reward") if getattr(self.witnesses[0], e) is not None]
        rows = [["source", "weight", *self.names, *extras, "value"]]
        for witness in self.witnesses:
            cells = [*witness.state, *(getattr(witness, extra) for extra in extras), witness.value]
            rows.append([witness.source, f"{witness.weight:.1%}", *map(shown, cells)])
        return choices, rows

    def __repr__(self) -> str:
        return "\n\n".join([self.summary(), *map(_aligned, self.tables())])


def explain(policy: KernelLaw, states: Floats, top: int) -> Explanation:
    """Explain the decision in the one checked state of `states` (1, d)."""
    if len(states) != 1:
        raise InputError(f"explain takes one state at a time, not {len(states)}.")
    state, chosen = states[0], int(policy.allowed_scores(states).argmax())
    by_action = policy.critic is None and len(policy.scores) > 1
    smoother = policy.critic or policy.scores[chosen if by_action else 0]
    values = smoother.table[:, 0 if policy.critic or by_action else chosen]
    (weights,), (centres,) = smoother.weights(states)
    action, witnesses = policy.choose(state), []
    for i in np.argsort(-weights, kind="stable")[: as_count(top, "top")]:
        centre = int(centres[i])
        if by_action:
            facts = _sample(policy, smoother, centre)
        else:
            facts = _anchor(policy, _entry_at(policy, smoother, centre, chosen))
        witness = Witness(weight=float(weights[i]), value=float(values[centre]), **facts)
        witnesses.append(replace(witness, action=action) if by_action else witness)
    value, support = float(policy.value(state)), float(policy.support(state))
    choices = policy.actions, policy.q_values(state)
    return Explanation(policy.names, state, action, value, support, *choices, (*witnesses,))


def shown(value: Any) -> str:
    """Return a number to four digits, text as it is, and a vector in brackets."""
    array = np.asarray(value)
    if array.size > 1:
        return f"[{', '.join(map(shown, array.flat))}]"
    item = array.item()
    if not isinstance(item, float):
        return str(item)
    return f"{item:,.0f}" if 1e3 <= abs(item) < 1e7 else f"{item + 0.0:.4g}"


def _entry_at(policy: KernelLaw, smoother: Smoother, centre: int, chosen: int) -> int:
    """Return the entry of the evidence at a centre. A table has one for each action taken there."""
    evidence = policy.evidence
    gaps = np.abs(smoother.projection(evidence.states) - smoother.centres[centre]).sum(axis=1)
    others = np.zeros(len(gaps)) if evidence.actions is None else 1 - evidence.actions[:, chosen]
    return int(np.lexsort((np.arange(len(gaps)) != centre, others * (not policy.critic), gaps))[0])


def _anchor(policy: KernelLaw, index: int) -> dict[str, Any]:
    """Return what the policy knows of one entry of its evidence."""
    evidence, one = policy.evidence, slice(index, index + 1)
    state = evidence.states[one]
    if evidence.rows is None or evidence.actions is None or evidence.rewards is None:
        return {"source": f"representative {index}", "state": state[0].copy()}
    actions, reading = policy.action_set.decode(evidence.actions[one]), policy.info.get("reading")
    rewards = evidence.rewards[one]
    row = Transitions(state, actions, rewards, state, rows=evidence.rows[one], reading=reading)
    logged = {"action": actions[0], "reward": float(rewards[0])}
    return {"source": row.locate(0), "state": state[0].copy(), **logged}


def _sample(policy: KernelLaw, smoother: Smoother, centre: int) -> dict[str, Any]:
    """Find one of an action's samples among the evidence, or else undo the kernel's scaling."""
    evidence, projection, point = policy.evidence, smoother.projection, smoother.centres[centre]
    if sum(len(part.centres) for part in policy.scores) == len(evidence.states):
        alike = np.flatnonzero((projection(evidence.states) == point).all(axis=1))
        if len(alike) == 1:
            return _anchor(policy, int(alike[0]))
    [state] = from_circles(point[None] / np.diag(projection.matrix), projection.periods)
    return {"source": f"this action's sample {centre}", "state": state}


def _aligned(table: TextTable) -> str:
    first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    lines = ([row[0].ljust(first), *map(str.rjust, row[1:], widths)] for row in table)
    return "\n".join("  ".join(cells).rstrip() for cells in lines)
