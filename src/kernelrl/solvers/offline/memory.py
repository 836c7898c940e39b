"""Choose a law for a log whose rows are not a full state, or that has set-points to track.

There are three candidates: a predictive controller on an identified model, the PID controller
that made the log, and the best policy without memory. The first must beat the log on nearly all
draws of the model, and memory is used only where it clearly wins.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from kernelrl.checks import Floats
from kernelrl.data.outliers import cleaned
from kernelrl.data.records import records_of
from kernelrl.data.transitions import Transitions
from kernelrl.errors import InputError
from kernelrl.laws.actions import ActionSet
from kernelrl.laws.pid import PidLaw
from kernelrl.models.regression.diagnostics import Diagnosis
from kernelrl.models.state_space.identification import identify_model
from kernelrl.models.symbolic.definition import MAX_CONTROLS, MAX_STATES, MAX_VALUES
from kernelrl.safety.learnt.constraints import Constraints
from kernelrl.solvers.offline.counterfactual import Counterfactual, Outcome
from kernelrl.solvers.offline.estimate import Estimate
from kernelrl.solvers.offline.examination import Examination
from kernelrl.solvers.offline.objective import recovered_formula, with_setpoints_as_signals
from kernelrl.solvers.offline.pid_cloning import clone_pid
from kernelrl.solvers.offline.replay import Control
from kernelrl.solvers.offline.robust_control import control_of, robust_law
from kernelrl.solvers.offline.safe_improvement import Choice
from kernelrl.solvers.offline.task import Task, levels_of
from kernelrl.solvers.offline.verdict import shortfall, verdict
from kernelrl.solvers.predictive.law import PredictiveLaw
from kernelrl.streaming.summaries import Progress, portion

__all__ = ["Remembering", "estimate_with_memory", "law_with_memory"]

_MOST_ROWS = 20_000  # the latest of a longer log
_WORTH_MEMORY = 0.1  # the lead over a policy without it
_DRIFT = 0.1  # the spread among the draws' step responses that bears out a test of drift
_MODEL_KEYS = "order", "delays", "rank", "noise", "held_out", "uncertainty", "response_time"


class Remembering(NamedTuple):
    """A law with memory, the actions that it takes, and its `info`."""

    law: PidLaw | PredictiveLaw
    action_set: ActionSet
    info: dict[str, Any]


def law_with_memory(
    found: Examination,
    constraints: Constraints | None,
    must_track: bool,
    memoryless: Callable[[], Choice],
    seed: int,
    progress: Progress,
) -> Remembering | list[str]:
    """Return the law, or else what the model adds to the problems of the `memoryless` policy.

    With `must_track`, a law that takes set-points is returned however little the log shows.
    """
    data, evaluator = _to_identify(found.log.episodes()), found.evaluator
    episodes, actions, pid, task = cleaned(data)[0], _unrounded(evaluator.action_set), None, None
    diagnosis, signalled = evaluator.diagnosis, found.log.head.signal_names
    if diagnosis.surging and not must_track:
        return []
    try:
        _check_form(data, actions)
        pid = None if constraints else _pid(data, actions)
        if not (diagnosis.depth or pid or signalled):
            return []
        task = _task(data, episodes, actions, constraints, seed, portion(progress, 0, 0.5))
    except InputError as error:
        if must_track:
            raise InputError(f"track needs a model of the plant, but {_clause(error)}") from None
        if pid is None or not memoryless().imitates:
            return []
        problems = [f"the log can only be imitated, since {_clause(error)}"]
    law: PidLaw | PredictiveLaw | None = pid
    estimate = None
    if task:
        tracks = signalled and task.setpoints
        if not (diagnosis.depth or pid or tracks):
            return []
        judge = Counterfactual(task.model, task.formula, evaluator.discount)
        pid = pid and _retargeted(pid, data, task.setpoints)
        law, outcome, problems = _best(
            task, judge, pid, must_track, seed, portion(progress, 0.5, 0.9)
        )
        optional = law and outcome and not (tracks or constraints)
        if optional and not _beats(judge, outcome, memoryless(), law is pid):
            return problems
        if law and diagnosis.drifts and max(task.model.info["uncertainty"].values()) > _DRIFT:
            problems += Diagnosis(drifts=True).findings(data.action_names)
        estimate = judge.estimate(outcome, episodes, True) if outcome and not problems else None
    if law is None:
        return problems
    estimate = estimate or Estimate.declined(episodes, evaluator.discount, problems[0], True)
    if estimate.value is None and not problems:
        problems = [f"the policy could not be checked: {estimate.reason}"]
    info = verdict(found, seed, law is pid, estimate, problems + shortfall(estimate))
    if task:
        info |= {"reward": task.formula, "model": {k: task.model.info[k] for k in _MODEL_KEYS}}
    return Remembering(law, actions, info)


def _best(
    task: Task,
    judge: Counterfactual,
    pid: PidLaw | None,
    must_track: bool,
    seed: int,
    progress: Progress,
) -> tuple[PidLaw | PredictiveLaw | None, Outcome | None, list[str]]:
    """Return the law with memory that the model gives evidence for, its outcome, and problems."""
    problems, unexcited = list(task.model.info["problems"]), task.model.info["unexcited"]
    if unexcited and (pid or not must_track):
        return pid, None, problems
    law = robust_law(task, np.random.default_rng(seed), progress)
    outcome = judge.run(partial(control_of, law))
    if judge.beats_the_log(outcome) and not unexcited:
        return law, outcome, []  # What is uncertain in the model is in its draws.
    if pid:
        return pid, judge.run(partial(_pid_control, pid)), problems
    needed = must_track or ((task.constraints or task.setpoints) and not problems)
    return law if needed else None, outcome, problems


def estimate_with_memory(
    start: Callable[[int], Control],
    data: Transitions,
    action_set: ActionSet,
    discount: float,
    seed: int,
    in_sample: bool,
    progress: Progress,
) -> Estimate:
    """Return the estimate for the controller that `start` puts to work on so many plants."""
    data = _to_identify(data)
    episodes = cleaned(data)[0]
    declined = partial(Estimate.declined, episodes, discount, in_sample=in_sample)
    try:
        _check_form(data, action_set)
        task = _task(data, episodes, action_set, None, seed, portion(progress, 0, 0.8))
    except InputError as error:
        return declined(f"following a memory needs a model of the plant, but {_clause(error)}")
    judge, info = Counterfactual(task.model, task.formula, discount), task.model.info
    outcome = judge.run(start)
    if info["unexcited"] or (info["problems"] and not judge.beats_the_log(outcome)):
        return declined(info["problems"][0])
    return judge.estimate(outcome, episodes, in_sample)


def _check_form(data: Transitions, action_set: ActionSet) -> None:
    """Refuse a log whose kind keeps it from being controlled through an identified model."""
    if data.actions.dtype.kind == "U":
        raise InputError("The actions are text.")
    options, levels = data.reading.get("options", {}), levels_of(action_set)
    listed = [component for component in action_set.components if not component.continuous]
    causes = {
        "Some episodes terminate": data.terminated.any(),
        "The log has periodic states": data.periods.any(),
        "The log has forbidden actions": data.forbid,
        "The log has lags among its states": options.get("lags"),
        "The observations are structured": data.reading.get("observations"),
        f"The log has more than {MAX_CONTROLS} actions": len(levels) > MAX_CONTROLS,
        "An action never moves, or only some combinations of actions occur": any(
            not 1 < len(c.values) <= MAX_VALUES
            or len(c.values) < np.prod([len(set(v)) for v in c.values.reshape(len(c.values), -1).T])
            for c in listed
        ),
    }
    for cause in (cause for cause, found in causes.items() if found):
        raise InputError(f"{cause}.")


def _to_identify(data: Transitions) -> Transitions:
    if len(data) > _MOST_ROWS:
        data = data[np.sort(np.argsort(data.rows, kind="stable")[-_MOST_ROWS:])]
    return with_setpoints_as_signals(data)


def _clause(error: InputError) -> str:
    return str(error)[0].lower() + str(error)[1:]


def _unrounded(action_set: ActionSet) -> ActionSet:
    """Let continuous actions leave the whole numbers, since rounding would make a loop hunt."""
    if not action_set.ranged.any():
        return action_set
    components = tuple(replace(c, values=c.values.astype(float)) for c in action_set.components)
    return ActionSet(components, action_set.shape, np.dtype(float).str)


def _task(
    data: Transitions,
    episodes: Transitions,
    actions: ActionSet,
    constraints: Constraints | None,
    seed: int,
    progress: Progress,
) -> Task:
    """Identify the log, of which `episodes` are the clean rows; or say why that cannot serve."""
    if not (formula := episodes.reward_formula or recovered_formula(episodes)):
        raise InputError("No simple formula gives the rewards. State the reward as an expression.")
    model = identify_model(data, np.random.default_rng(seed), progress)
    task = Task(model, formula, actions, constraints)
    if (count := len(task.equations.x)) > MAX_STATES:
        raise InputError(
            f"The model has {count} states, and a controller may have {MAX_STATES}. Name fewer "
            "sensors and signals, or resample the log to longer steps."
        )
    return task


def _pid(data: Transitions, actions: ActionSet) -> PidLaw | None:
    if not actions.ranged.all():
        return None
    limits = np.array([values[[0, -1]] for values, _ in levels_of(actions)])
    return clone_pid(records_of(data), limits, len(data.names))


def _retargeted(pid: PidLaw, data: Transitions, pairs: list[tuple[int, int]]) -> PidLaw:
    """Give the law those set-points that never moved in the log, and so did not show in it."""
    for signal, sensor in pairs:
        if not np.ptp(logged := data.signals[:, signal]):
            pid = pid.with_setpoint(sensor, len(data.names) + signal, logged[0])
    return pid


def _pid_control(pid: PidLaw, count: int) -> Control:
    memory = np.tile(pid.initial_memory, (count, 1))

    def control(readings: Floats, applied: Floats | None) -> Floats:
        actions, memory[:] = pid.update(readings, memory, applied)
        return actions

    return control


def _beats(judge: Counterfactual, outcome: Outcome, rival: Choice, imitates: bool) -> bool:
    """Return whether a law with memory is to be taken over the policy without."""
    if imitates and rival.imitates:
        return True
    law = rival.policy
    theirs = judge.run(lambda n: lambda readings, _: law.choose(readings).reshape(n, -1))
    return bool(judge.lead(outcome, theirs).mean() > _WORTH_MEMORY)
