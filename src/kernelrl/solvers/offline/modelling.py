"""From a log to a control task on its identified model, and the estimate on that model."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from kernelrl.data.outliers import cleaned
from kernelrl.data.transitions import Transitions
from kernelrl.errors import InputError
from kernelrl.laws.actions import ActionSet
from kernelrl.models.state_space.identification import identify_model
from kernelrl.models.symbolic.definition import MAX_CONTROLS, MAX_STATES, MAX_VALUES
from kernelrl.safety.learnt.constraints import Constraints
from kernelrl.solvers.offline.counterfactual import Counterfactual
from kernelrl.solvers.offline.estimate import Estimate
from kernelrl.solvers.offline.feedback import feedback_problems
from kernelrl.solvers.offline.objective import with_setpoints_as_signals
from kernelrl.solvers.offline.replay import Control
from kernelrl.solvers.offline.reward_recovery import recovered_formula
from kernelrl.solvers.offline.task import Task, levels_of
from kernelrl.streaming.summaries import Progress, portion

__all__ = ["NoModel", "PlantLog", "estimate_with_memory"]

_MOST_ROWS = 20_000  # the latest of a longer log


class NoModel(InputError):
    """Why a log gives no model to control through, in a clause that begins in lower case."""


class PlantLog:
    """A log, seen as the sensors, signals and actuators of a plant.

    Attributes:
        data, episodes: its rows; and the same in sequence, without wild readings.
        actions: as given, but continuous ones are not rounded, which would make a loop hunt.
    """

    def __init__(self, data: Transitions, actions: ActionSet) -> None:
        if len(data) > _MOST_ROWS:
            data = data[np.sort(np.argsort(data.rows, kind="stable")[-_MOST_ROWS:])]
        self.data, self.actions = with_setpoints_as_signals(data), actions
        self.episodes = cleaned(self.data)[0]
        if actions.ranged.any():
            floats = tuple(replace(c, values=c.values.astype(float)) for c in actions.components)
            self.actions = ActionSet(floats, actions.shape, np.dtype(float).str)

    def check_form(self) -> None:
        """Raise `NoModel` for a log of a kind that equations and actuators cannot describe."""
        data, reading = self.data, self.data.reading
        if data.actions.dtype.kind == "U":
            raise NoModel("the actions are text.")
        levels = levels_of(self.actions)
        counts = [len(values) for values, continuous in levels if not continuous]
        listed = [len(each.values) for each in self.actions.components if not each.continuous]
        causes = {
            "some episodes terminate.": data.terminated.any(),
            "the log has periodic states.": data.periods.any(),
            "the log has forbidden actions.": data.forbid,
            "the log has lags among its states.": reading.get("options", {}).get("lags"),
            "the observations are structured.": reading.get("observations"),
            f"the log has more than {MAX_CONTROLS} actions.": len(levels) > MAX_CONTROLS,
            "an action never moves.": 1 in counts,
            f"a discrete action has over {MAX_VALUES} values.": max(counts, default=0) > MAX_VALUES,
            "only some combinations of the actions occur.": np.prod(listed) < np.prod(counts),
        }
        if found := [cause for cause, holds in causes.items() if holds]:
            raise NoModel(found[0])

    def task(self, constraints: Constraints | None, seed: int, progress: Progress) -> Task:
        """Identify the plant, or raise `NoModel`."""
        self.check_form()
        if not (formula := self.episodes.reward_formula or recovered_formula(self.episodes)):
            raise NoModel("no simple formula gives the rewards. State the reward as an expression.")
        try:
            model = identify_model(self.data, np.random.default_rng(seed), progress)
        except InputError as error:
            raise NoModel(str(error)[0].lower() + str(error)[1:]) from None
        task = Task(model, formula, self.actions, constraints)
        if (count := len(task.equations.x)) > MAX_STATES:
            raise NoModel(
                f"the model has {count} states, and a controller may have {MAX_STATES}. Name fewer "
                "sensors and signals, or resample the log to longer steps."
            )
        return task


def estimate_with_memory(
    start: Callable[[int], Control],
    log: PlantLog,
    discount: float,
    seed: int,
    in_sample: bool,
    progress: Progress,
) -> Estimate:
    """Return the estimate for the controller that `start` puts to work on so many plants."""
    declined = partial(Estimate.declined, log.episodes, discount, in_sample=in_sample)
    try:
        task = log.task(None, seed, portion(progress, 0, 0.8))
    except NoModel as cause:
        return declined(f"following a memory needs a model of the plant, but {cause}")
    if problems := feedback_problems(task.model, unexplained_memory=False):
        return declined(problems[0])
    judge, info = Counterfactual(task.model, task.formula, discount), task.model.info
    outcome = judge.run(start)
    if info["unexcited"] or (info["problems"] and not judge.beats_the_log(outcome)):
        return declined(info["problems"][0])
    return judge.estimate(outcome, log.episodes, in_sample)
