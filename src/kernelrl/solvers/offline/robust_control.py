"""A predictive controller for an identified model, tuned to bear the model's errors.

The optimum for one model leans on whatever that model has wrong. So its move suppression and its
observer are chosen by the mean cost of the log's replays, on draws of the model whose gains and
dead times are off besides.
"""

from dataclasses import replace
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from kernelrl.checks import Floats
from kernelrl.models.state_space.model import StateSpaceModel
from kernelrl.models.symbolic.calculus import depends
from kernelrl.models.symbolic.system import System
from kernelrl.solvers.offline.replay import Control, Replay, Runs, Windows
from kernelrl.solvers.offline.task import Task
from kernelrl.solvers.predictive.draft import Draft
from kernelrl.solvers.predictive.law import PredictiveLaw
from kernelrl.streaming.summaries import Progress

__all__ = ["DRAWS", "control_of", "robust_law", "trials"]

#: How many of a model's draws tune its controller. The others are left to judge it.
DRAWS = 8
_GAINS = np.array([1, 1.25, 1, 0.8, 1, 1.25, 1, 1, 1.25, 1, 1, 1, 0.8, 1, 1.25, 1])
_LATES = np.array([0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 1]) * 0.1  # of the dead time
_PLANTS, _STEPS = len(_GAINS), (150, 500)
_PRICES = 0.0, *(0.003 * 3.0 ** np.arange(9))  # of a move, in costs of the response to it
_SPEEDS = 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0  # a load's drift, in one-step errors a response
_FIRST_LOAD = 10.0  # its deviation at the start, likewise
_CLEARLY, _REFUTED = 0.9, 0.15  # of the linear model's held-out error
_LIKE_COST = 1.5  # times that of the linear model's controller, on that model
_WORTH_IT = 0.01  # the share of the cost for which a setting is made bolder
_LONGEST, _STAGES = 150, 12  # of the look-ahead


class _Setting(NamedTuple):
    """Places in `_PRICES` and `_SPEEDS`, and whether the model's loads on the sensors are kept."""

    price: int
    speed: int
    sensor_loads: int


def control_of(law: PredictiveLaw, count: int) -> Control:
    """Return the law at work on so many plants."""
    memories = law.memories(count)
    return lambda readings, applied: law.step(memories, readings, applied).controls


def robust_law(task: Task, rng: np.random.Generator, progress: Progress) -> PredictiveLaw:
    """Return the controller, on the best linear model unless the nonlinear one earns its place.

    In open loop its free runs on held-out rows must be clearly better. Under feedback those show
    mostly the loads, so its one-step errors have decided. And since it may bend wrongly where the
    log never rested, its controller must still serve the linear plant, unless the log refutes that.
    """
    model, errors = task.model, task.model.info["held_out"]
    replay = trials(task, rng)
    if not model.lead.model.rank:
        return _Tuning(task, replay, progress).law()
    ratios = [errors["model"][y] / (errors["linear"][y] + 1e-300) for y in model.names]
    if max(ratios) < _REFUTED:
        return _Tuning(task, replay, progress).law()
    linear = _Tuning(replace(task, model=model.linear), replay, progress)
    if min(ratios) < _CLEARLY or model.info["closed_loop"]:
        tuning = _Tuning(task, replay, progress)
        if _serves_linear_plant(task, tuning.law(), linear.law(tuning.best)):
            return tuning.law()
    return linear.law()


class _Tuning:
    """The controllers of one task, and the search among them."""

    def __init__(self, task: Task, replay: Replay, progress: Progress) -> None:
        self.task, self.replay, self.progress = task, replay, progress
        self.units = _move_units(task.model, task.formula, replay.logged)
        self._top = replay.logged.rewards(task.formula, task.model).max()
        self._draft, self._cost = cache(self._new_draft), cache(self._new_cost)

    def law(self, setting: _Setting | None = None) -> PredictiveLaw:
        """Return the controller with this setting, or else the best."""
        setting = setting or self.best
        law = _law(self._draft(setting.price), self.task, setting)
        prices = (_PRICES[setting.price] * self.units).tolist()
        law.info["tuning"] = {
            "move_suppression": dict(zip(self.task.model.action_names, prices, strict=True)),
            "observer_speed": _SPEEDS[setting.speed],
            "nonlinear": bool(self.task.model.lead.model.rank),
        }
        return law

    @cached_property
    def best(self) -> _Setting:
        """The setting that a coordinate search ends at. Without a price, moves get a small one."""
        e = self.task.equations
        priced = zip(depends([e.cost], e.previous), e.actuators, strict=True)
        least = int(not all(has_price or actuator.values for has_price, actuator in priced))
        prices, speeds = range(len(_PRICES) - 1, least - 1, -1), range(len(_SPEEDS))
        best = _Setting(price=least, speed=2, sensor_loads=0)
        knobs = {"price": prices, "speed": speeds, "sensor_loads": range(2)}
        for knob in *knobs, "price":
            best = self._turned(best, knob, knobs[knob])
        return best

    def _turned(self, start: _Setting, knob: str, places: range) -> _Setting:
        """Turn a knob the bold way while that clearly pays, or else back while that is free."""
        at = places.index(getattr(start, knob))
        for path, margin in (places[at + 1 :], _WORTH_IT), (places[:at][::-1], 0.0):
            best = start
            for rival in (start._replace(**{knob: place}) for place in path):
                if self._cost(rival) >= self._cost(best) - margin * abs(self._cost(best)):
                    break
                best = rival
            if best != start:
                break
        return best

    def _new_draft(self, price: int) -> Draft:
        e = self.task.equations
        parts = zip(self.units.tolist(), e.u, e.previous, strict=True)
        moves = sum(_PRICES[price] * unit * (u - before) ** 2 for unit, u, before in parts)
        return Draft.of(System.of(replace(e, cost=e.cost + moves)))

    def _new_cost(self, setting: _Setting) -> float:
        self.progress(1 - 0.8 ** self._cost.cache_info().currsize)
        runs = self.replay.run(control_of(self.law(setting), _PLANTS))
        pay = runs.rewards(self.task.formula, self.task.model).mean()
        return float(np.nan_to_num(self._top - pay, nan=np.inf))


def trials(task: Task, rng: np.random.Generator) -> Replay:
    """Return replays on plants that are off. A set-point that the log never moved takes steps."""
    model, response = task.model, task.model.info["response_time"]
    steps, m = int(np.clip(5 * response, *_STEPS)), len(model.action_names)
    windows = Windows.of(model.records, steps, steps * _PLANTS)
    windows = windows._replace(firsts=np.resize(windows.firsts, _PLANTS))
    replay = Replay.of(model, model.plausible[:DRAWS], windows)
    changes = np.arange(windows.steps + 1) // (2 * response)
    for signal, sensor in task.setpoints:
        if not np.ptp(model.records.inputs[:, m + signal]):
            targets = rng.choice(model.records.filled[:, sensor], (changes[-1] + 1, _PLANTS))
            replay.inputs[windows.warm_up :, :, m + signal] = targets[changes]
    lates = np.rint(_LATES * max(model.lead.model.delays)).astype(int)
    return replace(replay, gains=_GAINS, lates=lates)


def _serves_linear_plant(task: Task, law: PredictiveLaw, own: PredictiveLaw) -> bool:
    """Tell whether a law brings that plant to the same rests as its `own`, at a like cost."""
    model, m = task.model, len(task.model.action_names)
    steps = 2 * int(np.clip(6 * model.info["response_time"], *_STEPS))
    replay = Replay.steady(model, model.baseline, _PLANTS // 2, steps)
    for signal, _ in task.setpoints:
        low, high = task.equations.signal_ranges[signal]
        replay.inputs[:, :, m + signal] = np.linspace(low, high, _PLANTS // 2)
    runs = [replay.run(control_of(each, _PLANTS // 2)) for each in (law, own)]
    gaps = np.abs(runs[0].readings - runs[1].readings)[-steps // 10 :]
    ours, theirs = (each.rewards(task.formula, model) for each in runs)
    alike = theirs.max() - ours.mean() <= _LIKE_COST * (theirs.max() - theirs.mean())
    return bool(alike and (gaps <= list(model.info["noise"].values())).all())


def _move_units(model: StateSpaceModel, formula: str, logged: Runs) -> Floats:
    """Return what the response to a step of each action costs, over the step's square."""
    response = model.step_response(model.info["response_time"])
    peaks = np.take_along_axis(response, np.abs(response).argmax(axis=0)[None], axis=0)[0]
    units, usual = [], logged.rewards(formula, model).mean()
    for peak in peaks.T[: len(model.action_names)]:
        size = 1 / (np.abs(peak / model.columns.sensors.spread).max() + 1e-300)
        moved = (logged._replace(readings=logged.readings + s * size * peak) for s in (-1, 1))
        loss = usual - np.mean([runs.rewards(formula, model) for runs in moved])
        units.append(abs(loss) / size**2)
    return np.nan_to_num(units)


def _law(draft: Draft, task: Task, setting: _Setting) -> PredictiveLaw:
    """Return the draft with an observer for the fitted noise, and with loads of that speed."""
    e, info, lead = task.equations, task.model.info, task.model.lead.model
    response, errors = info["response_time"], np.array([*info["noise"].values()])
    settings = draft.varied(min(2 * draft.pace, 2 * response, _LONGEST), _STAGES)
    step = draft.at.slopes(e.rates, e.x)
    sensing = draft.at.slopes([sensor.reading for sensor in e.sensors], e.x) / errors[:, None]
    loads = pushed = settings.estimator.loads
    effects = np.full(loads.shape[1], 1e-9)
    for _ in range(response):
        effects = np.maximum(effects, np.linalg.norm(sensing @ pushed, axis=0))
        pushed = step @ pushed + loads
    factor = task.noise
    factor[lead.order : lead.size] *= setting.sensor_loads
    factor = np.vstack([np.zeros((len(effects), len(errors))), factor])
    estimator = replace(
        settings.estimator,
        prior=np.append(np.zeros(len(effects)), e.ranges[: len(e.x)].mean(axis=1)),
        prior_covariance=np.diag(np.append(_FIRST_LOAD / effects, task.deviations) ** 2),
        noise=factor @ factor.T,
        drift=np.append(_SPEEDS[setting.speed] / effects, np.zeros(len(e.x))) ** 2 / response,
        most_boost=1.0,
    )
    return draft.built(replace(settings, estimator=estimator))
