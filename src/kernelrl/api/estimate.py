"""Score a policy on a log."""

from collections.abc import Callable
from typing import Any

import numpy as np

from kernelrl.agents.policy import Policy
from kernelrl.checks import as_count
from kernelrl.data.transitions import Transitions, as_transitions
from kernelrl.errors import InputError
from kernelrl.solvers.offline.estimate import Estimate, estimate_value

__all__ = ["estimate"]


def estimate(
    policy: Any,
    data: Transitions,
    seed: int = 0,
    *,
    progress: Callable[[float], None] | None = None,
) -> Estimate:
    """Run the policy on many models that the log allows; docs/logs.md has the assumptions."""
    policy, data = _matching(
        getattr(policy, "policy_", policy), as_transitions(data).require_rewards()
    )
    return estimate_value(policy, data, as_count(seed, "seed", 0), progress)


def _matching(policy: object, data: Transitions) -> tuple[Policy, Transitions]:
    if not isinstance(policy, Policy):
        raise InputError(f"estimate takes a Policy, not {type(policy).__name__}.")
    if policy.initial_memory.size:
        raise InputError("estimate cannot follow a policy's memory. Use evaluate.")
    names = data.names + data.signal_names
    if len(policy.names) != len(names) or (
        set(policy.names) == set(names) and policy.names != names
    ):
        raise InputError(
            f"The policy's state is {list(policy.names)}, but the log's is {list(names)}."
        )
    texts = {np.dtype(policy.action_set.dtype).kind == "U", data.actions.dtype.kind == "U"}
    if data.actions[0].size != np.prod(policy.action_set.shape) or len(texts) > 1:
        raise InputError(
            f"The log's actions, such as {data.actions[0]}, are not of the policy's kind."
        )
    mine, logged = list(policy.action_names), list(data.action_names)
    if mine != logged and set(mine) == set(logged):
        raise InputError(f"The policy's actions are {mine}, but the log's are {logged}.")
    return policy, data
