"""A predictive controller for an identified model, tuned to bear the model's errors.

The optimum for one model leans on whatever that model has wrong. So its move suppression and its
observer are chosen by the mean cost of the log's replays, on draws of the model whose gains and
dead times are off besides.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from kernelrl.checks import Floats
from kernelrl.models.state_space.model import StateSpaceModel
from kernelrl.models.symbolic.calculus import depends
from kernelrl.models.symbolic.definition import Equations
from kernelrl.models.symbolic.system import System
from kernelrl.solvers.offline.replay import Control, Replay, Runs, Windows
from kernelrl.solvers.offline.task import noise_of, setpoints
from kernelrl.solvers.predictive.draft import Draft
from kernelrl.solvers.predictive.law import PredictiveLaw

__all__ = ["DRAWS", "control_of", "robust_law"]

#: How many of a model's draws tune its controller. The others are left to judge it.
DRAWS = 8
_GAINS = np.array([1, 1.25, 1, 0.8, 1, 1.25, 1, 1, 1.25, 1, 1, 1, 0.8, 1, 1.25, 1])
_LATES = np.array([0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 1]) * 0.1  # of the dead time
_PLANTS, _STEPS = len(_GAINS), (150, 500)
_PRICES = 0.0, *(0.003 * 3.0 ** np.arange(9))  # of a move, in costs of the response to it
_SPEEDS = 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0  # a load's drift, in one-step errors a response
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
    return lambda readings, applied=None: law.step(memories, readings, applied).controls


def robust_law(
    e: Equations,
    model: StateSpaceModel,
    formula: str,
    rng: np.random.Generator,
    progress: Callable[[float], None],
) -> PredictiveLaw:
    """Return the controller for the equations that `task_of` made of this model and reward."""
    replay = _trials(e, model, rng)
    units, best_pay = (
        _move_units(model, formula, replay.logged),
        replay.logged.rewards(formula, model).max(),
    )

    @cache
    def draft(price: int) -> Draft:
        pairs = zip(units.tolist(), e.u, e.previous, strict=True)
        moves = sum(_PRICES[price] * unit * (u - before) ** 2 for unit, u, before in pairs)
        return Draft.of(System.of(replace(e, cost=e.cost + moves)))

    @cache
    def cost(setting: _Setting) -> float:
        progress(1 - 0.8 ** cost.cache_info().currsize)
        runs = replay.run(control_of(_law(draft(setting.price), model, setting), _PLANTS))
        costs = best_pay - runs.rewards(formula, model)
        return float(np.nan_to_num(costs.mean(), nan=np.inf))

    least = int(not all(depends([e.cost], e.previous)) and not all(a.values for a in e.actuators))
    best = _Setting(least, 2, 0)
    # Each knob turns the bold way while that clearly pays, or else the calm way while it is free.
    knobs = {
        "price": (least, len(_PRICES), 1),
        "speed": (0, len(_SPEEDS), -1),
        "sensor_loads": (0, 2, -1),
    }
    for name in [*knobs, "price"]:
        first, stop, calmer = knobs[name]
        for step in -calmer, calmer:
            start = best
            while first <= (place := getattr(best, name) + step) < stop:
                rival, margin = best._replace(**{name: place}), _WORTH_IT * abs(cost(best))
                if cost(rival) >= cost(best) - (margin if step != calmer else 0.0):
                    break
                best = rival
            if best != start:
                break
    law = _law(draft(best.price), model, best)
    law.info["tuning"] = {
        "move_suppression": dict(
            zip(model.action_names, (_PRICES[best.price] * units).tolist(), strict=True)
        ),
        "observer_speed": _SPEEDS[best.speed],
    }
    return law


def _trials(e: Equations, model: StateSpaceModel, rng: np.random.Generator) -> Replay:
    """Return replays on plants that are off. A set-point that the log never moved takes steps."""
    response = model.info["response_time"]
    steps = int(np.clip(5 * response, *_STEPS))
    windows = Windows.of(model.records, steps, steps * _PLANTS)
    windows = windows._replace(firsts=np.resize(windows.firsts, _PLANTS))
    replay = Replay.of(model, model.plausible[:DRAWS], windows)
    inputs = replay.inputs[windows.warm_up :]
    for signal, sensor in setpoints(e):
        if not np.ptp(model.records.inputs[:, len(e.u) + signal]):
            logged, changes = (
                model.records.filled[:, sensor],
                np.arange(len(inputs)) // (2 * response),
            )
            targets = rng.choice(logged, (changes[-1] + 1, _PLANTS))
            inputs[:, :, len(e.u) + signal] = targets[changes]
    lates = np.rint(_LATES * max(model.lead.model.delays)).astype(int)
    return replace(replay, gains=_GAINS, lates=lates)


def _move_units(model: StateSpaceModel, formula: str, logged: Runs) -> Floats:
    """Return what the response to a step of each action costs, over the step's square."""
    response = model.step_response(model.info["response_time"])
    peaks = np.take_along_axis(response, np.abs(response).argmax(axis=0)[None], axis=0)[0]
    units, usual = [], logged.rewards(formula, model).mean()
    for peak in peaks.T[: len(model.action_names)]:
        size = 1 / (np.abs(peak / model.columns.sensors.spread).max() + 1e-300)
        moved = (logged._replace(readings=logged.readings + s * size * peak) for s in (-1, 1))
        units.append(
            abs(usual - np.mean([runs.rewards(formula, model) for runs in moved])) / size**2
        )
    return np.nan_to_num(units)


def _law(draft: Draft, model: StateSpaceModel, setting: _Setting) -> PredictiveLaw:
    """Return the draft with an observer for the fitted noise, and with loads of that speed."""
    e, response, lead = draft.law.system.equations, model.info["response_time"], model.lead.model
    settings = draft.varied(min(2 * draft.pace, 2 * response, _LONGEST), _STAGES)
    estimator, errors = settings.estimator, np.array([*model.info["noise"].values()])
    step, sensing = (
        draft.at.slopes(e.rates, e.x),
        draft.at.slopes([s.reading for s in e.sensors], e.x),
    )
    pushed, effects = estimator.loads, np.zeros(estimator.loads.shape[1])
    for _ in range(response):
        effects = np.maximum(effects, np.linalg.norm(sensing @ pushed / errors[:, None], axis=0))
        pushed = step @ pushed + estimator.loads
    factor = noise_of(e)
    factor[lead.order : lead.size] *= setting.sensor_loads
    factor = np.vstack([np.zeros((len(effects), len(errors))), factor])
    spans, unit = np.diff(e.ranges[: len(e.x)])[:, 0], 1 / np.maximum(effects, 1e-9)
    estimator = replace(
        estimator,
        prior=np.append(0 * unit, e.ranges[: len(e.x)].mean(axis=1)),
        prior_variance=np.append(10 * unit, spans / 10) ** 2,
        noise=factor @ factor.T,
        drift=np.append(_SPEEDS[setting.speed] * unit, 0 * spans) ** 2 / response,
        most_boost=1.0,
    )
    return draft.built(replace(settings, estimator=estimator))
