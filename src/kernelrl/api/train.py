"""Learn a policy from a simulator."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kernelrl.agents.policy import Policy
from kernelrl.api.constrained import guard_for
from kernelrl.api.loading import load
from kernelrl.api.methods import as_method
from kernelrl.api.rounds import Round, Run
from kernelrl.archive import PathLike
from kernelrl.checks import as_count, as_discount
from kernelrl.data.simulator import opened
from kernelrl.errors import InputError, warn_of

__all__ = ["Round", "train"]


def train(
    env: Any,
    steps: int = 10_000,
    discount: float | None = None,
    seed: int = 0,
    *,
    method: str | None = None,
    names: Sequence[str] | None = None,
    constraints: Sequence[str] | None = None,
    baseline: Any = None,
    callback: Callable[[Round], bool | None] | None = None,
    resume: Policy | PathLike | None = None,
    progress: Callable[[float], None] | None = None,
) -> Policy:
    """Learn a policy in at most `steps` steps of an id, an Env or a VectorEnv.

    Args:
        discount: 0.99, or that of the run which is resumed.
        method: "ikbsf" or "ctgp", for that algorithm in place of the default learner.
        names: what to call the observation's numbers in reports and exported code.
        constraints: limits on those, such as ["core <= 100"], which a safety filter keeps.
        baseline: a careful controller that keeps them, so that learning does from its first step.
        callback: is given a `Round` after each plan. Returning False stops the run.
        resume: a policy from an earlier `train`, or its file; `steps` more are taken.
        progress: is given the fraction of the steps taken.

    The last steps try out the policy. A `ProblemWarning` and `policy.info["problems"]` give
    any reason not to trust it. Ctrl-C returns the policy learnt so far, with a warning. If the
    environment fails, the `SimulatorError` carries that policy.
    """
    steps, seed = as_count(steps, "steps"), as_count(seed, "seed", 0)
    kind, earlier = _kind_of_run(as_method(method, "train")), _resumable(resume)
    discount = as_discount(
        (earlier.discount if earlier else 0.99) if discount is None else discount
    )
    done = earlier.info["steps"] if earlier else 0
    rng = np.random.default_rng([seed, done])
    # The episodes are seeded apart from those of `evaluate`, whose starts must be fresh.
    with opened(env, int(rng.integers(2**31))) as simulator:
        if steps < simulator.count:
            raise InputError(f"{simulator.count} environments need at least as many steps.")
        run = kind(simulator, discount, seed, rng, earlier)
        run.report = lambda: progress and progress(simulator.taken / steps)
        simulator.rename(names or (earlier.names if earlier else simulator.names))
        run.guard = guard_for(simulator, constraints, baseline, earlier, [seed, done, 1])
        policy = run.complete(steps, callback)
    warn_of(policy.info["problems"])
    return policy


def _kind_of_run(method: str | None) -> type[Run]:
    if method is None:
        return Run
    from kernelrl.api.train_methods import RUNS  # it imports scikit-learn

    return RUNS[method]


def _resumable(resume: Policy | PathLike | None) -> Policy | None:
    if resume is None:
        return None
    policy = resume if isinstance(resume, Policy) else load(resume)
    if getattr(policy, "experience", None) is None:
        raise InputError("Only a policy from train can be resumed; this one holds no experience.")
    return policy
