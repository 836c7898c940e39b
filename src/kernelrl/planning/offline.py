"""Plan from a log, where a mistake cannot be found out by trying it.

Plans are made on cautious models. The best one replaces an imitation of the log only if it clearly
wins under far more caution too, and by more than it risks in actions that the log never took.
"""

import warnings
from collections.abc import Callable
from functools import partial

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.data.episodes import logged_value
from kernelrl.data.transitions import Transitions
from kernelrl.planning.choices import expected
from kernelrl.planning.delays import DELAY_ADVICE, shows_delay
from kernelrl.planning.effort import Effort
from kernelrl.planning.expansion import Expansion, draw
from kernelrl.planning.model import Caution, Model
from kernelrl.planning.simulation import Assessment, Batch, Simulation
from kernelrl.planning.study import Study
from kernelrl.planning.tables import Table
from kernelrl.policy.actions import ActionSet
from kernelrl.policy.policy import Policy

__all__ = ["CAUTION", "cautious_policy"]

# When a log always does the same in the same state, a small doubt is all that shows that the
# effect of doing otherwise is unknown. So no doubt is harmless here.
CAUTION = Caution(0.02, harmless_doubt=1e-14)
_STERN = CAUTION._replace(slope=0.2)
_LEAST_GAIN = 0.01  # of a typical reward, each step: a plan can find that much in a model's errors
_RARE = 0.02
_COMPOUNDING = 5.0  # a few wrong steps can spoil a whole episode
_MARGIN = 2.0  # standard errors


def cautious_policy(
    data: Transitions,
    action_set: ActionSet,
    discount: float,
    rng: np.random.Generator,
    progress: Callable[[float], None] | None = None,
    learn: Callable[..., list[Model]] | None = None,
    weights: Floats | None = None,
) -> tuple[Callable[..., Policy], bool]:
    """Return a maker of the policy, and whether that is more than an imitation of the log.

    `learn` and `weights` are for data that are a sample of a longer log.
    """
    if table := Table.of(data, action_set, discount, weights):
        scores = table.cautious()
        return partial(table.policy, scores), table.improves(scores)
    report = progress or (lambda _: None)
    study = Study(data, action_set, discount, CAUTION, Effort.for_log(len(data)), rng, learn=learn)
    report(0.3)
    imitation = study.simulation.assess(study.imitation())
    if shows_delay(data, action_set, rng.spawn(1)[0]):
        warnings.warn(f"The policy only imitates the log: {DELAY_ADVICE}", stacklevel=4)
        return partial(study.policy, imitation.actor), False
    starts = study.proposals([imitation])[:2]
    report(0.5)
    best = study.improved(starts)
    judge = study.simulation.with_caution(_STERN)
    lead, error = judge.assess(best.actor).lead(judge.assess(imitation.actor))
    # What the log never did may undo all that its behaviour achieves over doing nothing.
    at_stake = abs(imitation.score - study.simulation.assess(study.simulation.idle).score)
    risk = min(_COMPOUNDING * _unprecedented(study.simulation, best, imitation.actor), 1) * at_stake
    least = _LEAST_GAIN / (1 - discount)
    worth_it = best.score > imitation.score + max(risk, least)
    improved = lead > _MARGIN * error and (worth_it or _mends(study, best.actor, imitation.actor))
    return partial(study.policy, (best if improved else imitation).actor), improved


def _mends(study: Study, plan: Expansion, imitation: Expansion) -> bool:
    """Return whether a plan mostly wins back what the imitation loses against the log itself."""
    simulation = study.simulation.with_caution(Caution(0.0))
    starts, horizon = np.split(simulation.trials, 2)[0], simulation.horizon
    returns = [
        Batch(simulation, starts, seed=0).finish(a, horizon).mean() for a in (plan, imitation)
    ]
    planned, copied = study.frame.values(np.array(returns), simulation.discount)
    logged = logged_value(study.data, simulation.discount)
    return bool(logged - copied > 2 * abs(planned - logged))


def _unprecedented(simulation: Simulation, plan: Assessment, imitation: Expansion) -> float:
    """Return the share of a plan's actions that the log would hardly ever take in that state."""
    action_set, samples, rng = simulation.action_set, simulation.samples, simulation.rng

    def surprises(points: Array, actions: Array) -> Array:
        usual = expected(imitation(points).T, action_set.table).T
        distances = np.abs(np.clip(usual, -1, 1) - actions)
        return np.where(action_set.ranged, distances, (usual < _RARE) * actions)

    logged = samples[draw(np.arange(len(samples)), 4000, rng)]
    scatter = np.quantile(surprises(logged.points, logged.actions), 1 - _RARE, axis=0)
    limits = np.where(action_set.ranged, scatter + 0.05, 0.5)
    points = draw(plan.visited, 2000, rng, plan.chances)
    return float(
        (surprises(points, action_set.picked(plan.actor(points))) > limits).any(axis=1).mean()
    )
