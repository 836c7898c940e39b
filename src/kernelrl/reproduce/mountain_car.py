"""The mountain car: continuous-time methods against discrete-time ones as the interval grows.

The estimators' settings are Table I.1 of Ohnishi et al.'s supplement, but for the filters' eps
and passes. One pass over an update's samples leaves a filter far from its fixed point, and a fixed
step leaves it at the mercy of the last few. As an adaptive filter is never reset, each update goes
on from the last one's value function.
"""

from functools import cache, partial
from itertools import product
from typing import Any

import numpy as np

from kernelrl.api.solve import solve
from kernelrl.checks import Floats
from kernelrl.envs.protocols import as_task, score
from kernelrl.kernels import Gaussian
from kernelrl.models.symbolic.system import System
from kernelrl.reproduce.experiment import (
    SECONDS,
    Curve,
    Experiment,
    Outcome,
    Point,
    Readings,
    timed,
)
from kernelrl.rkhs.estimator import ValueEstimator
from kernelrl.rkhs.iteration import PolicyIteration
from kernelrl.rkhs.methods import CTGP, CTKF, DTKF, GPTD
from kernelrl.safety.filter import SafetyFilter

__all__ = ["MOUNTAIN_CAR", "car_system", "drive"]

_TASK = "kernelrl/ContinuousTimeMountainCar-v0"
_INTERVALS, _UPDATES, _PASSES = (1, 5, 20), 2, 1000
_DURATION, _USUAL_DURATION = 300, 100  # of an episode, in seconds
_UNSAFE = "episodes past the barrier"
_SUFFIX = {False: "", True: ", barrier"}

_FIRST = Curve("After one update", "interval in seconds", "cost")
_LAST = Curve(f"After {_UPDATES} updates", "interval in seconds", "cost")


@cache
def car_system(barrier: bool) -> System:
    """Return the task's equations in the unit box of its observations, without the left wall."""
    p, v = "(1.8*x - 1.2)", "(0.14*y - 0.07)"
    return System(
        states={
            "x": {"range": [0, 1], "rate": f"{v} / 1.8"},
            "y": {"range": [0, 1], "rate": f"(0.0015*u - 0.0025*cos(3*{p})) / 0.14"},
        },
        controls={"u": [-1, 1]},
        cost="1 + 0.001*u**2 / 2",
        goal=f"{p} >= 0.45",
        constraints=[f"{v} >= -0.05"] if barrier else [],
        sample_time=1,
    )


def drive(policy: Any, seed: int) -> tuple[float, float]:
    """Return a policy's mean cost in the task's test, and the share of episodes past the barrier.

    The test drops episodes as they end, so its steps tell which episode each state belongs to.
    """
    task, crossed = as_task(_TASK)[0], []

    def watched(states: Floats) -> Any:
        crossed.append(task.barrier(states) < 0)
        return policy(states)

    result = score(watched, task, seed=seed + 1)
    unsafe = np.zeros(len(result.steps), bool)
    for step, past in enumerate(crossed):
        unsafe[result.steps > step] |= past
    return result.mean, unsafe.mean()


def _evaluators(interval: float) -> dict[str, ValueEstimator]:
    kernel = Gaussian(0.2)
    return {
        "CTGP": CTGP(kernel, noise=0.1, coherence=0.7),
        "CTKF": CTKF(kernel, step=1.8, coherence=0.7, eps=0.01, passes=_PASSES, anneal=True),
        "GPTD": GPTD(kernel, noise=0.1 * interval**2, coherence=0.7),
        "DTKF": DTKF(kernel, step=0.4, coherence=0.7, passes=_PASSES, anneal=True),
    }


def _timid(states: Floats) -> Floats:
    """The first policy: push along the velocity, with 0.3 of the force."""
    return np.where(states[:, 1] < 0.5, -0.3, 0.3)


def _at_rest(count: int, rng: np.random.Generator) -> Floats:
    return np.column_stack([rng.uniform(0.1, 0.85, count), np.full(count, 0.5)])


def _paper(samples: int, seed: int) -> Readings:
    """A longer interval gets more episodes, so that all have about as many observations."""
    cost, unsafe = drive(_timid, seed)
    yield Outcome("first policy", cost, {_UNSAFE: unsafe})
    guards = {barrier: SafetyFilter(car_system(barrier)) for barrier in _SUFFIX}
    for (barrier, guard), interval in product(guards.items(), _INTERVALS):
        starts = partial(_at_rest, max(1, samples * interval // _USUAL_DURATION))
        for name, evaluator in _evaluators(interval).items():
            search = PolicyIteration(evaluator, interval=interval, barrier=guard, seed=seed)
            search.set_params(duration=_DURATION, iterations=_UPDATES, tol=0)
            search.set_params(warm_start=isinstance(evaluator, CTKF | DTKF))
            _, seconds = timed(search.fit, guard.system, _timid, starts)
            method, (cost, unsafe) = name + _SUFFIX[barrier], drive(search.policy_, seed)
            yield Point(_FIRST, method, interval, drive(search.policies_[1], seed)[0])
            yield Point(_LAST, method, interval, cost)
            if interval == _INTERVALS[0]:
                yield Outcome(method, cost, {_UNSAFE: unsafe, SECONDS: seconds})


def _defaults(samples: int, seed: int) -> Readings:
    for barrier, suffix in _SUFFIX.items():
        controller, seconds = timed(solve, car_system(barrier), seed=seed)
        cost, unsafe = drive(controller, seed)
        yield Outcome("krl.solve" + suffix, cost, {_UNSAFE: unsafe, SECONDS: seconds})


MOUNTAIN_CAR = Experiment(
    task=_TASK,
    paper=_paper,
    defaults=_defaults,
    notes=(
        "Only the estimators' settings are the paper's. The costs, the barrier, the first policy "
        f"and the sizes are ours, as are the filters' {_PASSES} passes with a falling step. No "
        "published figure is quoted.",
        f"Lower is better, and about {_DURATION} means that the goal was never reached. The first "
        f"table is after {_UPDATES} updates at an interval of 1 s. Samples count for each update.",
        "Every method has the model, and krl.solve needs no samples.",
    ),
)
