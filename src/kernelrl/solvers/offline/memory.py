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
from kernelrl.laws.kernel_law import KernelLaw
from kernelrl.laws.pid import PidLaw
from kernelrl.models.state_space.identification import identify_model
from kernelrl.models.state_space.model import StateSpaceModel
from kernelrl.models.symbolic.definition import (
    MAX_CONTROLS,
    MAX_STATES,
    MAX_VALUES,
    Equations,
)
from kernelrl.safety.learnt.constraints import Constraints
from kernelrl.solvers.offline.counterfactual import Counterfactual, Outcome
from kernelrl.solvers.offline.estimate import Estimate
from kernelrl.solvers.offline.examination import Examination
from kernelrl.solvers.offline.objective import recovered_formula
from kernelrl.solvers.offline.pid_cloning import clone_pid
from kernelrl.solvers.offline.replay import Control
from kernelrl.solvers.offline.robust_control import control_of, robust_law
from kernelrl.solvers.offline.safe_improvement import Choice
from kernelrl.solvers.offline.task import levels_of, setpoints, task_of
from kernelrl.solvers.offline.verdict import shortfall, verdict
from kernelrl.solvers.predictive.law import PredictiveLaw
from kernelrl.streaming.summaries import Progress, portion

__all__ = ["Remembering", "estimate_with_memory", "law_with_memory", "obstacle_to_a_model"]

_MOST_ROWS = 20_000  # the latest of a longer log
_LEAST_LEAD, _MOST_LOSSES = 0.02, 0.15  # over the log, and the share of draws that may show less
_WORTH_MEMORY = 0.1  # the lead over a policy without it
_MODEL_KEYS = "order", "delays", "rank", "noise", "held_out", "uncertainty", "response_time"


class Remembering(NamedTuple):
    """A law with memory, the actions that it takes, and its `info`."""

    law: PidLaw | PredictiveLaw
    action_set: ActionSet
    info: dict[str, Any]


class _Plant(NamedTuple):
    """An identified model, its reward, and the task that those make."""

    model: StateSpaceModel
    formula: str
    task: Equations


def obstacle_to_a_model(data: Transitions, action_set: ActionSet) -> str | None:
    """Say what in a log keeps it from being controlled through an identified model."""
    if data.actions.dtype.kind == "U":
        return "its actions are text"
    options, levels = data.reading.get("options", {}), levels_of(action_set)
    listed = [component for component in action_set.components if not component.continuous]
    causes = {
        "some of its episodes terminate": data.terminated.any(),
        "it has periodic states": data.periods.any(),
        "it has forbidden actions": data.forbid,
        "it has lags among its states": options.get("lags"),
        "its observations are structured": data.reading.get("observations"),
        f"it has more than {MAX_CONTROLS} actions": len(levels) > MAX_CONTROLS,
        "an action never moves, or only some combinations of actions occur": any(
            not 1 < len(c.values) <= MAX_VALUES
            or len(c.values) < np.prod([len(set(v)) for v in c.values.reshape(len(c.values), -1).T])
            for c in listed
        ),
    }
    return next((cause for cause, found in causes.items() if found), None)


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
    data, evaluator = _latest(found.log.episodes()), found.evaluator
    if obstacle := obstacle_to_a_model(data, evaluator.action_set):
        if must_track:
            raise InputError(
                f"track needs a model of the plant, which this log cannot give: {obstacle}."
            )
        return []
    actions, episodes = _unrounded(evaluator.action_set), cleaned(data)[0]
    pid = None if constraints else _pid(data, actions)
    incomplete = bool(evaluator.diagnosis.depth or pid)
    formula = (incomplete or data.signal_names) and _formula(episodes)
    try:
        plant = formula and _plant(
            data, formula, actions, constraints, seed, portion(progress, 0, 0.5)
        )
    except InputError:
        if must_track:
            raise
        plant = None

    def result(law: Any, estimate: Estimate, problems: list[str]) -> Remembering:
        problems = [*problems, *shortfall(estimate)]
        info = verdict(found, seed, law is pid, estimate, problems)
        if plant:
            info["model"] = {key: plant.model.info[key] for key in _MODEL_KEYS}
            info["reward"] = plant.formula
        return Remembering(law, actions, info)

    def declined(problems: list[str]) -> Estimate:
        return Estimate.declined(episodes, evaluator.discount, problems[0], in_sample=True)

    if not plant:
        if pid is None or not memoryless().imitates:
            return []
        problems = ["no model could be made of the plant and its reward, so the log is imitated."]
        return result(pid, declined(problems), problems)
    pairs, problems = setpoints(plant.task), list(plant.model.info["problems"])
    if not (incomplete or pairs):
        return []
    pid = pid and _retargeted(pid, data, pairs)
    if plant.model.info["unexcited"] and (pid or not must_track):
        return result(pid, declined(problems), problems) if pid else problems
    rng, judge = (
        np.random.default_rng(seed),
        Counterfactual(plant.model, plant.formula, evaluator.discount),
    )
    law: Any = robust_law(plant.task, plant.model, plant.formula, rng, portion(progress, 0.5, 0.9))
    outcome = judge.run(partial(control_of, law))
    wins = np.quantile(judge.lead(outcome, judge.logged), _MOST_LOSSES) > _LEAST_LEAD
    if wins and not plant.model.info["unexcited"]:
        problems = []  # What is uncertain in the model is in its draws.
    elif pid:
        law, outcome = pid, judge.run(partial(_pid_control, pid))
    elif not (must_track or (constraints and not problems)):
        return problems
    if not (pairs or constraints) and not _beats(judge, outcome, memoryless(), law is pid):
        return problems
    estimate = declined(problems) if problems else judge.estimate(outcome, episodes, True)
    return result(law, estimate, problems)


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
    data = _latest(data)
    episodes = cleaned(data)[0]
    declined = partial(Estimate.declined, episodes, discount, in_sample=in_sample)
    if obstacle := obstacle_to_a_model(data, action_set):
        return declined(
            f"memory needs a model of the plant, which this log cannot give: {obstacle}."
        )
    if (formula := _formula(episodes)) is None:
        return declined("no simple formula gives the log's rewards. State the reward as one.")
    try:
        model = identify_model(data, np.random.default_rng(seed), portion(progress, 0, 0.8))
    except InputError as error:
        return declined(str(error))
    judge = Counterfactual(model, formula, discount)
    outcome = judge.run(start)
    wins = np.quantile(judge.lead(outcome, judge.logged), _MOST_LOSSES) > _LEAST_LEAD
    if model.info["unexcited"] or (model.info["problems"] and not wins):
        return declined(model.info["problems"][0])
    return judge.estimate(outcome, episodes, in_sample)


def _latest(data: Transitions) -> Transitions:
    if len(data) <= _MOST_ROWS:
        return data
    return data[np.sort(np.argsort(data.rows, kind="stable")[-_MOST_ROWS:])]


def _formula(episodes: Transitions) -> str | None:
    return episodes.reward_formula or recovered_formula(episodes)


def _unrounded(action_set: ActionSet) -> ActionSet:
    """Let continuous actions leave the whole numbers, since rounding would make a loop hunt."""
    if not action_set.ranged.any():
        return action_set
    components = tuple(replace(c, values=c.values.astype(float)) for c in action_set.components)
    return ActionSet(components, action_set.shape, np.dtype(float).str)


def _plant(
    data: Transitions,
    formula: str,
    actions: ActionSet,
    constraints: Constraints | None,
    seed: int,
    progress: Progress,
) -> _Plant:
    model = identify_model(data, np.random.default_rng(seed), progress)
    task = task_of(model, formula, actions, constraints)
    if len(task.x) > MAX_STATES:
        raise InputError(
            f"The plant's model has {len(task.x)} states, and a controller may have {MAX_STATES}. "
            "Name fewer sensors and signals, or resample the log to longer steps."
        )
    return _Plant(model, formula, task)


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
    law: KernelLaw = rival.policy
    theirs = judge.run(lambda n: lambda readings, _: law.choose(readings).reshape(n, -1))
    return bool(judge.lead(outcome, theirs).mean() > _WORTH_MEMORY)
