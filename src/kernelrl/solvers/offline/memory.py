"""Choose a law for a log whose rows are not a full state, or that has set-points to track.

There are three candidates: a predictive controller on an identified model, the PID controller
that made the log, and the best policy without memory. The first must beat the log on nearly all
draws of the model, and memory is used only where it clearly wins.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from kernelrl.checks import Floats
from kernelrl.data.records import records_of
from kernelrl.errors import InputError
from kernelrl.laws.actions import ActionSet
from kernelrl.laws.pid import PidLaw
from kernelrl.models.regression.diagnostics import Diagnosis
from kernelrl.safety.learnt.constraints import Constraints
from kernelrl.solvers.offline.back_off import backed_off
from kernelrl.solvers.offline.counterfactual import Counterfactual, Outcome
from kernelrl.solvers.offline.estimate import Estimate
from kernelrl.solvers.offline.examination import Examination
from kernelrl.solvers.offline.feedback import feedback_problems
from kernelrl.solvers.offline.modelling import NoModel, PlantLog
from kernelrl.solvers.offline.pid_cloning import clone_pid
from kernelrl.solvers.offline.replay import Control
from kernelrl.solvers.offline.robust_control import control_of, robust_law
from kernelrl.solvers.offline.safe_improvement import Choice
from kernelrl.solvers.offline.task import Task, levels_of
from kernelrl.solvers.offline.verdict import shortfall, verdict
from kernelrl.solvers.predictive.law import PredictiveLaw
from kernelrl.streaming.summaries import Progress, portion

__all__ = ["Chooser", "Remembering"]

_WORTH_MEMORY = 0.1  # the lead over a policy without it
_DRIFT = 0.2  # the spread among the draws' responses to an action that bears out a test of drift
_MODEL_KEYS = "order", "delays", "rank", "noise", "held_out", "uncertainty", "response_time"


class Remembering(NamedTuple):
    """A law with memory, the actions that it takes, and its `info`."""

    law: PidLaw | PredictiveLaw
    action_set: ActionSet
    info: dict[str, Any]


class Chooser:
    """The choice for one log. `memoryless` gives the rival, and is called only if that matters.

    With `must_track`, there is a law that takes set-points however little the log shows.

    Attributes:
        problems: what is wrong with the model, once `choose` has run.
    """

    def __init__(
        self,
        found: Examination,
        constraints: Constraints | None,
        must_track: bool,
        memoryless: Callable[[], Choice],
        seed: int,
    ) -> None:
        self.found, self.constraints, self.must_track = found, constraints, must_track
        self.memoryless, self.seed = memoryless, seed
        self.log = PlantLog(found.log.episodes(), found.evaluator.action_set)
        self.problems: list[str] = []

    def choose(self, progress: Progress) -> Remembering | None:
        """Return the law, or None if the policy without memory is to be taken."""
        diagnosis, signals = self.found.evaluator.diagnosis, self.found.log.head.signal_names
        if (diagnosis.surging or diagnosis.confounded) and not self.must_track:
            return None
        pid = None
        try:
            self.log.check_form()
            pid = self._logged_pid()
            if not (diagnosis.depth or pid or signals):
                return None
            task = self.log.task(self.constraints, self.seed, portion(progress, 0, 0.5))
        except NoModel as cause:
            if self.must_track:
                raise InputError(f"track needs a model of the plant, but {cause}") from None
            if pid is None or not self.memoryless().imitates:
                return None
            self.problems = [f"the log can only be imitated, since {cause}"]
            return self._result(pid, None, None)
        if not (diagnosis.depth or pid or task.setpoints):
            return None
        return self._on_model(
            task, pid and self._retargeted(pid, task), portion(progress, 0.5, 0.9)
        )

    def _on_model(self, task: Task, pid: PidLaw | None, progress: Progress) -> Remembering | None:
        info, evaluator = task.model.info, self.found.evaluator
        misleading = feedback_problems(task.model, evaluator.diagnosis.remembers and not pid)
        confounded = Diagnosis(confounded=evaluator.diagnosis.confounded)
        misleading = misleading or confounded.findings(task.model.action_names)
        self.problems, doubtful = info["problems"] + misleading, info["unexcited"] or misleading
        if doubtful and (pid or not self.must_track):
            return self._result(pid, task, None) if pid else None
        judge = Counterfactual(task.model, task.formula, evaluator.discount)
        rng, breaches = np.random.default_rng(self.seed), list[str]()
        planned = robust_law(task, rng, progress)
        if self.constraints:
            planned, breaches = backed_off(planned, task, self.constraints, rng)
        law: PidLaw | PredictiveLaw = planned
        outcome = judge.run(partial(control_of, planned))
        # Without memory, a policy could not track new set-points or foresee a limit.
        needed = self.constraints or (self.found.log.head.signal_names and task.setpoints)
        if judge.beats_the_log(outcome) and not doubtful:
            self.problems = []  # What is uncertain in the model is in its draws.
        elif pid:
            law, outcome = pid, judge.run(partial(_control_of_pid, pid))
        elif not self.must_track and (self.problems or not needed):
            return None
        if not needed and not self._is_worth_memory(judge, outcome, imitates=law is pid):
            return None
        # In a short open-loop test, the plant's approach to its operating point looks like drift.
        drifts = evaluator.diagnosis.drifts and info["closed_loop"]
        if drifts and any(info["uncertainty"][name] > _DRIFT for name in task.model.action_names):
            self.problems += Diagnosis(drifts=True).findings(task.model.action_names)
        estimate = None if self.problems else judge.estimate(outcome, self.log.episodes, True)
        self.problems += breaches
        return self._result(law, task, estimate)

    def _is_worth_memory(self, judge: Counterfactual, outcome: Outcome, imitates: bool) -> bool:
        rival, rival_imitates = self.memoryless()
        if imitates and rival_imitates:
            return True
        theirs = judge.run(lambda n: lambda readings, _: rival.choose(readings).reshape(n, -1))
        return bool(judge.lead(outcome, theirs).mean() > _WORTH_MEMORY)

    def _result(
        self, law: PidLaw | PredictiveLaw, task: Task | None, estimate: Estimate | None
    ) -> Remembering:
        problems, discount = self.problems, self.found.evaluator.discount
        estimate = estimate or Estimate.declined(self.log.episodes, discount, problems[0], True)
        if estimate.value is None and not problems:
            problems = [f"the policy could not be checked: {estimate.reason}"]
        imitates = isinstance(law, PidLaw)
        info = verdict(self.found, self.seed, imitates, estimate, problems + shortfall(estimate))
        if task:
            info |= {"reward": task.formula, "model": {k: task.model.info[k] for k in _MODEL_KEYS}}
        return Remembering(law, self.log.actions, info)

    def _logged_pid(self) -> PidLaw | None:
        data, actions = self.log.data, self.log.actions
        if self.constraints or not actions.ranged.all():
            return None
        limits = np.array([values[[0, -1]] for values, _ in levels_of(actions)])
        return clone_pid(records_of(data), limits, len(data.names))

    def _retargeted(self, pid: PidLaw, task: Task) -> PidLaw:
        """Give the law those set-points that never moved in the log, and so did not show in it."""
        data = self.log.episodes
        for signal, sensor in task.setpoints:
            if not np.ptp(logged := data.signals[:, signal]):
                pid = pid.with_setpoint(sensor, len(data.names) + signal, logged[0])
        return pid


def _control_of_pid(pid: PidLaw, count: int) -> Control:
    memory = np.tile(pid.initial_memory, (count, 1))

    def control(readings: Floats, applied: Floats | None) -> Floats:
        actions, memory[:] = pid.update(readings, memory, applied)
        return actions

    return control
