"""Safe policy improvement: plan from a log, where a mistake cannot be found out by trying it.

A plan is made on pessimistic models, and judged on others. It replaces a clone of the log's own
behaviour only if it wins on nearly all of those, or if the clone itself falls short of the log.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from kernelrl.checks import Floats
from kernelrl.data.transitions import Transitions
from kernelrl.laws.kernel_law import KernelLaw
from kernelrl.models.regression.actors import as_scores
from kernelrl.models.regression.expansion import Expansion
from kernelrl.models.table import TableModel
from kernelrl.solvers.offline.behaviour_cloning import EXACT, clone, unexplained
from kernelrl.solvers.offline.off_policy_evaluation import MEMBERS, PESSIMISM, Evaluator, Trial
from kernelrl.solvers.policy_search.anchors import anchoring
from kernelrl.solvers.policy_search.effort import Effort
from kernelrl.solvers.policy_search.evolution import linear_actor
from kernelrl.solvers.policy_search.planner import Learn, Planner
from kernelrl.solvers.tabular import TablePlanner

__all__ = ["Choice", "cautious_policy"]

_MOST_LOSSES = 0.1  # the share of the models on which a plan may lose
_FAIR = 0.5  # the share of the actions' variance that a fair clone may miss
_SHORTFALL, _POOR = 0.1, 0.5  # of the log's value; a poor law is nothing to keep to


class Choice(NamedTuple):
    """A policy, and whether it is a clone of the log's behaviour."""

    policy: KernelLaw
    imitates: bool


def cautious_policy(
    data: Transitions,
    evaluator: Evaluator,
    logged: float,
    rng: np.random.Generator,
    progress: Callable[[float], None],
    learn: Learn | None = None,
    weights: Floats | None = None,
) -> Choice:
    """Return the best policy that the log gives evidence for. `logged` is the log's own value.

    `learn` and `weights` are for data that are a sample of a longer log.
    """
    action_set, discount, diagnosis = evaluator.action_set, evaluator.discount, evaluator.diagnosis
    if evaluator.table:
        table = TablePlanner(TableModel(data, action_set, discount, weights))
        planned, copied = table.policy(table.cautious()), table.policy(table.commonest())
        imitates = (
            evaluator.evaluate(planned, True).floor <= evaluator.evaluate(copied, False).floor
        )
        return Choice(copied if imitates else planned, imitates)
    effort = Effort.for_log(len(data))
    how: dict[str, Any] = {"learn": learn, "weights": weights, "depth": diagnosis.depth}
    planner = Planner(data, action_set, discount, PESSIMISM, effort, rng, **how)
    progress(0.3)
    copy = clone(planner.ensemble, effort.centres)

    @cache
    def judge(actor: Expansion) -> Trial:
        return evaluator.trial(as_scores(actor, planner.whitening), planner.forbid)

    if not (diagnosis.unexcited or diagnosis.confounded or diagnosis.surging):
        plans = _plans(planner, copy, judge, evaluator.diverges, logged, progress)
        if plan := _winner(planner, plans, copy, judge, evaluator, logged):
            return Choice(planner.policy(plan), False)
    return Choice(planner.policy(copy), True)


def _plans(
    planner: Planner,
    copy: Expansion,
    judge: Callable[[Expansion], Trial],
    diverges: bool,
    logged: float,
    progress: Callable[[float], None],
) -> list[Expansion]:
    """Return the best linear actor, and the best of any kind."""
    ensemble, effort = planner.ensemble, planner.effort
    if diverges:  # No good policy goes where such a log went; those costs would dominate.
        ensemble.trials = np.tile(np.split(ensemble.trials, 2)[0], (2, 1))
    linear = linear_actor(ensemble, effort.centres, effort.search)
    laws = [ensemble.assess(actor) for actor in (copy, linear)]
    law = max(laws, key=lambda assessment: assessment.score)
    running = ensemble.samples.rewards[~ensemble.samples.terminated]
    # In a race to a goal, no step pays more than a lost one, so the beyond is nothing to fear.
    feared = (running > ensemble.models[0].worst_reward).any()
    if feared and judge(law.actor).value > logged - _POOR * abs(logged):
        ensemble.anchored = anchoring(ensemble, law.actor, effort.states // 2)
    starts = planner.proposals(laws, search=False)[:2]
    progress(0.5)
    return [linear, planner.improved(starts).actor]


def _winner(
    planner: Planner,
    plans: list[Expansion],
    copy: Expansion,
    judge: Callable[[Expansion], Trial],
    evaluator: Evaluator,
    logged: float,
) -> Expansion | None:
    """Return the best plan that is to be trusted over the clone, if any is."""
    baseline = judge(copy)
    diagnosis, bar = evaluator.diagnosis, logged - _SHORTFALL * abs(logged)
    misses = unexplained(copy, planner.ensemble.samples, evaluator.action_set).max()
    # A clone of a law without memory has the benefit of the models' disagreement.
    benefit = 0.0 if diagnosis.remembers else baseline.scores.std()
    falls_short = misses > EXACT and baseline.value + benefit < bar
    # The log itself shows what a fair clone earns. Models with lags are the likelier to be wrong.
    fair = misses < _FAIR and not diagnosis.remembers
    if fair and falls_short and diagnosis.depth:
        return None
    # Actions that follow something which the state lacks may be confounded with it.
    confounded = diagnosis.depth and diagnosis.remembers
    # A drift may go on, and take a narrow lead with it.
    least = max(evaluator.resolution, diagnosis.drifts * (logged - bar))
    for plan in sorted(plans, key=lambda actor: -judge(actor).value):
        trial = judge(plan)
        leads = trial.scores - baseline.scores
        gains = leads.reshape(MEMBERS if diagnosis.drifts else 1, -1).mean(axis=1)
        wins = np.quantile(leads, _MOST_LOSSES) > 0 and gains.min() > least
        credible = trial.floor > baseline.floor and not (fair and trial.value < bar)
        if credible and (falls_short or (wins and not confounded)):
            return plan
    return None
