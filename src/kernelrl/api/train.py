"""Learn a policy from a simulator."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from kernelrl.agents.policy import Policy
from kernelrl.api.constrained import Guard, constraints_of_run
from kernelrl.api.loading import load
from kernelrl.api.methods import as_method
from kernelrl.api.rounds import Round, Run
from kernelrl.api.warm_start import warm_up
from kernelrl.archive import PathLike
from kernelrl.checks import Floats, as_count, as_discount, as_effort
from kernelrl.data.logs.options import normalise
from kernelrl.data.simulator import opened
from kernelrl.data.transitions import as_periods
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
    periodic: str | Sequence[str] | Mapping[Any, float] | None = None,
    warm_start: Any = None,
    effort: float = 1.0,
    workers: int = 1,
    callback: Callable[[Round], bool | None] | None = None,
    resume: Policy | PathLike | None = None,
    progress: Callable[[float], None] | None = None,
) -> Policy:
    """Learn a policy in at most `steps` steps of an id, an Env, a VectorEnv or a factory of one.

    Args:
        discount: 0.99, or that of the run which is resumed.
        method: "ikbsf" or "ctgp", for that algorithm in place of the default learner.
        names: what to call the observation's numbers in reports and exported code.
        constraints: limits on those, such as ["core <= 100"], which a safety filter keeps.
        baseline: a careful controller that keeps them, so that learning does from its first step.
        periodic: the names of angles in radians, or a mapping to their periods. Others are found.
        warm_start: a log to learn from, a controller to begin with, their files, or a list.
        effort: scales the work of each plan, from above 0 to 16.
        workers: processes that each step a copy of a slow environment.
        callback: is given a `Round` after each plan. Returning False stops the run.
        resume: a policy from an earlier `train`, or its file; `steps` more are taken.
        progress: is given the fraction of the steps taken.

    The last steps try out the policy. A `ProblemWarning` and `policy.info["problems"]` give
    any reason not to trust it. Ctrl-C returns the policy learnt so far, with a warning. If the
    environment fails, the `SimulatorError` carries that policy.
    """
    steps, seed = as_count(steps, "steps"), as_count(seed, "seed", 0)
    kind, earlier = _kind_of_run(as_method(method, "train")), _resumable(resume)
    effort, workers = as_effort(effort), as_count(workers, "workers")
    discount = as_discount(
        (earlier.discount if earlier else 0.99) if discount is None else discount
    )
    done = earlier.info["steps"] if earlier else 0
    rng = np.random.default_rng([seed, done])
    # The episodes are seeded apart from those of `evaluate`, whose starts must be fresh.
    with opened(env, int(rng.integers(2**31)), workers) as simulator:
        if steps < simulator.count:
            raise InputError(f"{simulator.count} environments need at least as many steps.")
        run = kind(simulator, discount, seed, rng, earlier, effort)
        run.report = lambda: progress and progress(simulator.taken / steps)
        simulator.rename(names or (earlier.names if earlier else simulator.names))
        run.view.remembers = not method
        if run.view.history and not run.view.remembers:
            raise InputError("A policy with memory cannot be resumed with a method.")
        if limits := constraints_of_run(simulator, constraints, baseline, earlier):
            apart = np.random.default_rng([seed, done, 1])
            run.guard = Guard(simulator, limits, baseline, run.known, run.view, earlier, apart)
            run.learner.barriers = limits
        run.view.declared = _periods(periodic, simulator.names)
        if warm_start is not None:
            warm_up(run, warm_start)
        policy = run.complete(steps, callback)
    warn_of(policy.info["problems"])
    return policy


def _kind_of_run(method: str | None) -> type[Run]:
    if method is None:
        return Run
    from kernelrl.api.train_methods import RUNS  # it imports scikit-learn

    return RUNS[method]


def _periods(periodic: Any, names: Sequence[str]) -> Floats:
    """Read angles as `read_transitions` does; a position may stand for a name."""
    declared = normalise({"periodic": periodic}).get("periodic", {})
    periods = {
        int(key) if key.isdigit() and key not in names else key: period or 2 * np.pi
        for key, period in declared.items()
    }
    return as_periods(periods, names)


def _resumable(resume: Policy | PathLike | None) -> Policy | None:
    if resume is None:
        return None
    policy = resume if isinstance(resume, Policy) else load(resume)
    if getattr(policy, "experience", None) is None:
        raise InputError("Only a policy from train can be resumed; this one holds no experience.")
    return policy
