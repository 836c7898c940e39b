"""The noisy pendulum: seconds upright after each update by CTGP and by GPTD, from no control.

The estimators' settings are Table I.2 of Ohnishi et al.'s supplement.
"""

import math
from functools import cache, partial
from itertools import product

from kernelrl.api.solve import solve
from kernelrl.envs.protocols import as_task, score
from kernelrl.kernels import Gaussian
from kernelrl.models.symbolic.system import System
from kernelrl.reproduce.experiment import (
    Curve,
    Experiment,
    Point,
    Readings,
    outcome,
    timed,
)
from kernelrl.rkhs.iteration import PolicyIteration
from kernelrl.rkhs.methods import CTGP, GPTD
from kernelrl.safety.filter import SafetyFilter

__all__ = ["PENDULUM", "pendulum_system"]

_TASK = "kernelrl/ContinuousTimePendulum-v0"
_DISCOUNT_RATE, _FALL_COST = 0.01, 300.0
_INTERVALS, _UPDATES, _DURATION = (0.01, 0.1), 5, 0.1
_EVALUATORS = [method(Gaussian(0.2), noise=0.1, coherence=0.95) for method in (CTGP, GPTD)]

_LEARNING = Curve("After each update", "updates", "seconds upright")


@cache
def pendulum_system() -> System:
    """Return the task's equations, with the fall that ends an episode as the goal.

    A system has no terminal cost. But C at the end is worth as much as C at the start and a cost
    rate of -β C until the end, and the first of those changes no decision. C is such that
    β C exceeds the cost rate at full torque: else a value function that sees only a few seconds
    ahead finds it cheaper to let the pendulum fall from 30 degrees than to hold it.
    """
    refund = _DISCOUNT_RATE * _FALL_COST
    return System(
        states={
            "angle": {"range": [-0.8, 0.8], "rate": "rate", "noise": 0.1},
            "rate": {"range": [-4, 4], "rate": "9.8*sin(angle) - 0.01*rate + u", "noise": 0.1},
        },
        controls={"u": [-6, 6]},
        cost=f"angle**2 + 0.1*rate**2 + 0.1*u**2 / 2 - {refund}",
        goal="abs(angle) >= pi/4",
        sample_time=_INTERVALS[0],
        discount_rate=_DISCOUNT_RATE,
    )


def _paper(samples: int, seed: int) -> Readings:
    """A longer interval gets more episodes, so that all have about as many observations."""
    task, guard = as_task(_TASK)[0], SafetyFilter(pendulum_system())
    for interval, evaluator in product(_INTERVALS, _EVALUATORS):
        name = f"{type(evaluator).__name__} at {interval:g} s"
        search = PolicyIteration(evaluator, interval=interval, barrier=guard, seed=seed)
        search.set_params(duration=_DURATION, warm_start=True, iterations=_UPDATES, tol=0)
        starts = partial(task.draw_starts, math.ceil(round(samples * interval / _DURATION, 6)))
        _, seconds = timed(search.fit, guard.system, starts=starts)
        for update, policy in enumerate(search.policies_[:-1]):
            yield Point(_LEARNING, name, update, score(policy, task, seed=seed + 1).mean)
        yield (result := outcome(name, search.policy_, _TASK, seed, seconds))
        yield Point(_LEARNING, name, _UPDATES, result.score)


def _defaults(samples: int, seed: int) -> Readings:
    controller, seconds = timed(solve, pendulum_system(), seed=seed)
    yield outcome("krl.solve", controller, _TASK, seed, seconds)


PENDULUM = Experiment(
    task=_TASK,
    paper=_paper,
    defaults=_defaults,
    notes=(
        "The estimators' settings and the budget of 10 s for each update, at 0.01 s, are the "
        "paper's. The costs, the episodes, the second interval and starting each update from the "
        "last one's value function are ours, and no published figure is quoted.",
        "The best score is 10. Every method has the model. krl.solve needs no samples.",
    ),
)
