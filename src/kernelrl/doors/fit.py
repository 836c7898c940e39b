"""Learn a policy from a log alone."""

from collections.abc import Callable

import numpy as np

from kernelrl.checks import as_count, as_discount
from kernelrl.compute.threads import serial_blas
from kernelrl.data.fingerprints import fingerprints
from kernelrl.data.transitions import Transitions, as_transitions
from kernelrl.planning.offline import cautious_actor
from kernelrl.policy.actions import ActionSet
from kernelrl.policy.policy import Policy

__all__ = ["fit"]


def fit(
    data: Transitions,
    discount: float = 0.99,
    seed: int = 0,
    *,
    progress: Callable[[float], None] | None = None,
) -> Policy:
    """Return a policy that departs from the log only where the log gives evidence for better.

    `policy.info["improves_on_log"]` is false if it only imitates the log. `progress` is given the
    fraction done.
    """
    data, discount, seed = as_transitions(data), as_discount(discount), as_count(seed, "seed", 0)
    action_set = ActionSet.from_log(data.actions, data.continuous)
    with serial_blas():
        rng = np.random.default_rng(seed)
        study, actor, improved = cautious_actor(data, action_set, discount, rng, progress)
        info = {
            "method": "fit",
            "seed": seed,
            "transitions": len(data),
            "improves_on_log": improved,
            "reading": data.reading,
        }
        layout = data.reading.get("observations")
        return study.policy(actor, info=info, layout=layout, fingerprints=fingerprints(data))
