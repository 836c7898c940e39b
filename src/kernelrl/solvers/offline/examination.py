"""A log made ready for planning: in order, without wild readings, and tested."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.data.episodes import logged_value
from kernelrl.data.outliers import Fence, Outliers, cleaned, find_outliers
from kernelrl.data.transitions import Transitions
from kernelrl.models.regression.correction import corrected_models
from kernelrl.solvers.offline.behaviour_cloning import actions_for
from kernelrl.solvers.offline.objective import with_setpoints_as_signals
from kernelrl.solvers.offline.off_policy_evaluation import Evaluator
from kernelrl.solvers.offline.relabelling import relabelled
from kernelrl.solvers.offline.safe_improvement import Choice, cautious_policy
from kernelrl.streaming.log import Log
from kernelrl.streaming.summaries import Progress, Summarise, portion
from kernelrl.streaming.survey import PILOT

__all__ = ["Examination", "examine", "plan_on_states"]

_SPARED = 0.25  # of a plan's gain over the log
_PLANNING = 5e6  # It takes about as long as a pass over this many transitions.


class Examination(NamedTuple):
    """What `examine` found. In its transitions the signals are among the states.

    Attributes:
        episodes: whole episodes, in order; all of a short log.
        sample, weights: the rows to plan on. They have weights if they stand for a longer log.
        evaluator: the log's diagnosis, and models on which to judge a policy.
    """

    log: Log
    episodes: Transitions
    sample: Transitions
    weights: Floats | None
    outliers: Outliers
    evaluator: Evaluator

    @property
    def may_need_memory(self) -> bool:
        """Whether the state is incomplete, the logged law had memory, or there are signals."""
        diagnosis = self.evaluator.diagnosis
        return bool(diagnosis.depth or diagnosis.remembers or self.log.head.signal_names)


def examine(log: Log, discount: float, seed: int) -> Examination:
    """Clean and test a log, or samples of a long one."""
    long, episodes = len(log) > PILOT, log.episodes()
    # A long log's sample of episodes is shuffled, and drift shows only in order.
    episodes, outliers = cleaned(episodes, episodes.rows if long else None)
    sample = episodes = episodes.with_signals_as_states()
    weights = None
    if long:
        pilot, weights = log.pilot()
        outliers = find_outliers(pilot)
        sample = outliers.removed_from(pilot).with_signals_as_states()
        weights = np.delete(weights, outliers.rows)
    action_set = actions_for(sample)
    evaluator = Evaluator(episodes, action_set, discount, seed, surging=outliers.surging)
    diagnosis = evaluator.diagnosis
    if diagnosis.depth:  # Lags need rows that follow one another.
        sample, weights = episodes, None
    elif long and sample.terminated.any() and not diagnosis.drifts:  # The pilot has more endings.
        evaluator = Evaluator(sample, action_set, discount, seed, weights, diagnosis)
    return Examination(log, episodes, sample, weights, outliers, evaluator)


def plan_on_states(
    found: Examination, seed: int, representatives: int | Floats, progress: Progress | None
) -> tuple[Choice, int]:
    """Return the best policy without memory, and how many transitions were set aside as wild.

    The models of a long log's sample are corrected by a pass over all of it.
    """
    log, evaluator = found.log, found.evaluator
    aside, learn, summed = [len(found.outliers.rows)], None, 0.0
    if found.weights is not None:
        summed, fence = len(log) / (len(log) + _PLANNING), Fence.around(found.sample)

        def fold(summarise: Summarise) -> Any:
            within = partial(_summarise_within, fence, summarise)
            summary, count = log.fold(within, portion(progress, 0, summed))
            aside.append(count)
            return summary

        learn = partial(corrected_models, representatives=representatives, fold=fold)
    logged, rng = logged_value(found.episodes, evaluator.discount), np.random.default_rng(seed)
    planning = portion(progress, summed, 1)
    choice = cautious_policy(found.sample, evaluator, logged, rng, planning, learn, found.weights)
    if not (choice.imitates or evaluator.table):
        choice = _for_any_setpoint(found, choice, logged, rng)
    return choice, max(aside)


def _for_any_setpoint(
    found: Examination, choice: Choice, logged: float, rng: np.random.Generator
) -> Choice:
    """Return a plan for other set-points too, unless it gives up much at the logged ones."""
    evaluator, signals = found.evaluator, with_setpoints_as_signals(found.log.head).signal_names
    if (wider := relabelled(found.episodes, signals, rng)) is None:
        return choice
    rival = cautious_policy(wider, evaluator, logged, rng, lambda _: None)
    theirs, ours = (evaluator.evaluate(each.policy, True).values.mean() for each in (rival, choice))
    return rival if not rival.imitates and theirs > ours - _SPARED * abs(ours - logged) else choice


def _summarise_within(
    fence: Fence, summarise: Summarise, data: Transitions, rows: Array
) -> tuple[Any, int]:
    data = data.with_signals_as_states()
    kept = rows[fence.holds(data)[rows]]
    return summarise(data, kept), len(rows) - len(kept)
