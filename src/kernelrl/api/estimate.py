"""Score a policy on a log."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from kernelrl.agents.policy import Policy
from kernelrl.checks import as_count
from kernelrl.compute.threads import serial_blas
from kernelrl.data.fingerprints import overlaps
from kernelrl.data.transitions import Transitions, as_transitions
from kernelrl.errors import InputError
from kernelrl.solvers.offline.estimate import Estimate, estimate_value
from kernelrl.solvers.offline.objective import with_tracking
from kernelrl.streaming.summaries import portion

if TYPE_CHECKING:
    from kernelrl.solvers.offline.replay import Control

__all__ = ["estimate"]


def estimate(
    policy: Any,
    data: Transitions,
    seed: int = 0,
    *,
    progress: Callable[[float], None] | None = None,
) -> Estimate:
    """Run the policy on many models that the log allows; docs/logs.md has the assumptions."""
    policy, data = getattr(policy, "policy_", policy), as_transitions(data)
    if not isinstance(policy, Policy):
        raise InputError(f"estimate takes a Policy, not {type(policy).__name__}.")
    if policy.needs_memory and policy.info.get("method") != "fit":
        raise InputError("estimate follows the memory only of a policy from fit. Use evaluate.")
    if track := policy.info.get("track"):
        data = with_tracking(data, track)
    seed = as_count(seed, "seed", 0)
    _check_match(policy, data.require_rewards())
    if not policy.needs_memory:
        return estimate_value(policy, data, seed, progress)
    from kernelrl.solvers.offline.modelling import PlantLog, estimate_with_memory

    def start(count: int) -> "Control":
        loop = policy.start()
        return lambda readings, applied: loop.step(readings, applied).control.reshape(count, -1)

    log, in_sample = PlantLog(data, policy.action_set), overlaps(policy.fingerprints, data)
    with serial_blas():
        shown = portion(progress, 0, 1)
        return estimate_with_memory(start, log, policy.discount, seed, in_sample, shown)


def _check_match(policy: Policy, data: Transitions) -> None:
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
