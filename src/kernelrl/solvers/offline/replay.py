"""Replay a log on models of its plant, with another controller in the loop.

A model in innovation form splits each logged reading into its prediction and an error e, which is
the plant's noise and the change of its loads. Under the logged actions those errors give the log
back exactly. Under another controller they give what that would have done on the same day.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.expressions import Expression
from kernelrl.models.state_space.estimation import Predictor
from kernelrl.models.state_space.fitting import run_along
from kernelrl.models.state_space.model import StateSpaceModel
from kernelrl.models.state_space.records import Records

__all__ = ["Control", "Replay", "Runs", "Windows"]

#: Maps readings (n, d), and the actions (n, m) applied last time or None, to actions (n, m).
Control = Callable[[Floats, Floats | None], Floats]

_MANY_EPISODES = 5
_WARM_UP = 60  # logged rows that a controller watches before it takes over
_FAR = 100.0  # spreads, at which a plant that has run away is held


class Windows(NamedTuple):
    """Stretches of a model's records: each one's first row, and the steps that they all have.

    If `episodic` they begin with their episodes. Otherwise they begin after `warm_up` rows.
    """

    firsts: Array
    warm_up: int
    steps: int
    episodic: bool

    @classmethod
    def of(cls, records: Records, longest: int, rows: int) -> "Windows":
        """Return windows of up to `longest` steps from all over the log, with about `rows`."""
        lengths, starts = records.lengths, records.starts[:-1]
        episodic = len(lengths) >= _MANY_EPISODES
        usual = int(np.median(np.repeat(lengths, lengths)))
        warm_up = 0 if episodic else min(_WARM_UP, usual // 10)
        room = usual - 1 - warm_up
        steps = min(room, longest) if episodic else room // -(-room // longest)
        counts = (lengths - 1 - warm_up) // steps
        each = [start + steps * np.arange(n) for start, n in zip(starts, counts, strict=True)]
        firsts = np.concatenate([rows[:1] for rows in each] if episodic else each)
        kept = np.linspace(0, len(firsts) - 1, min(len(firsts), max(1, rows // steps)))
        return cls(firsts[kept.round().astype(int)], warm_up, steps, episodic)

    @property
    def rows(self) -> Array:
        """The rows of each window, with its warm-up: (warm_up + steps + 1, windows)."""
        return self.firsts + np.arange(self.warm_up + self.steps + 1)[:, None]


class Runs(NamedTuple):
    """Readings (steps + 1, plants, p) and inputs (steps + 1, plants, m + s).

    `inputs[0]` was held before the first reading, and `inputs[t + 1]` answers `readings[t]`.
    """

    readings: Floats
    inputs: Floats

    def rewards(self, formula: str, model: StateSpaceModel) -> Floats:
        """Return what a formula pays at each step, (steps, plants)."""

        def named(readings: Floats, inputs: Floats) -> dict[str, Floats]:
            names = *model.names, *model.columns.input_names
            return dict(zip(names, np.dstack([readings, inputs]).transpose(2, 0, 1), strict=True))

        y, u = self.readings, self.inputs
        earlier = named(np.concatenate([y[:1], y[:-2]]), u[:-1])
        values = Expression(formula, "reward").evaluate(
            named(y[:-1], u[1:]), named(y[1:], u[1:]), previous_values=earlier
        )
        return np.broadcast_to(values, y[1:].shape[:2])


@dataclass(frozen=True, eq=False)
class Replay:
    """Plants side by side: each of some draws of a model, in windows of its log.

    Attributes:
        draws, places: each draw, and the plants that follow it.
        states: each draw's states (its plants, n) when the controller takes over.
        readings, inputs, errors: (rows of a window, plants, columns), as logged; and the errors e.
        gains, lates: by how much each plant's answer to the actions is stronger, and later.
    """

    model: StateSpaceModel
    windows: Windows
    draws: Sequence[Predictor]
    places: list[Array]
    states: list[Floats]
    readings: Floats
    inputs: Floats
    errors: Floats
    gains: Floats
    lates: Array

    @classmethod
    def of(cls, model: StateSpaceModel, draws: Sequence[Predictor], windows: Windows) -> Self:
        """Put the windows to the draws in turn."""
        records, rows, count = model.records, windows.rows, len(windows.firsts)
        standard, errors, states = model.columns.standardised(records), [], []
        for i, first in enumerate(windows.firsts):
            draw, past = draws[i % len(draws)], min(records.ages[first], 2 * _WARM_UP)
            record = standard.select(np.array([[first - past, rows[-1, i] + 1]]))
            run = draw.run(record)
            errors.append(np.nan_to_num(record.readings - run.predictions)[past:])
            states.append(run.regressors[past + windows.warm_up + 1, : draw.model.size])
        places = [np.arange(i, count, len(draws)) for i in range(min(len(draws), count))]
        grouped = [np.array([states[i] for i in place]) for place in places]
        logged = records.filled[rows], records.inputs[rows], np.stack(errors, axis=1)
        exact = np.ones(count), np.zeros(count, int)
        return cls(model, windows, draws, places, grouped, *logged, *exact)

    @classmethod
    def steady(cls, model: StateSpaceModel, draw: Predictor, count: int, steps: int) -> Self:
        """Return plants of one draw that start from the log's mean, and that nothing disturbs."""
        windows, columns = Windows(np.zeros(count, int), 0, steps, True), model.columns
        means = columns.sensors.centre, columns.inputs.centre, np.zeros(len(model.names))
        readings, inputs, errors = (np.tile(mean, (steps + 1, count, 1)) for mean in means)
        plants = [draw], [np.arange(count)], [np.tile(draw.typical[-1], (count, 1))]
        exact = np.ones(count), np.zeros(count, int)
        return cls(model, windows, *plants, readings, inputs, errors, *exact)

    @property
    def logged(self) -> Runs:
        """What the log did."""
        start = self.windows.warm_up
        before = self.inputs[max(start - 1, 0)]
        return Runs(self.readings[start:], np.concatenate([before[None], self.inputs[start:-1]]))

    def run(self, control: Control) -> Runs:
        """Return what a fresh controller does. It first watches the logged one for the warm-up."""
        columns, start = self.model.columns, self.windows.warm_up
        m, states = len(columns.action_names), [state.copy() for state in self.states]
        readings, commands, acting = self.readings.copy(), self.inputs.copy(), self.inputs.copy()
        resting = self.inputs[start, :, :m]
        for t in range(len(readings) - 1):
            applied = commands[t - 1, :, :m] if 0 < t <= start else None
            actions = control(np.hstack([readings[t], commands[t, :, m:]]), applied)
            if t >= start:
                commands[t, :, :m] = actions
                acting[t, :, :m] = resting + self.gains[:, None] * (actions - resting)
                readings[t + 1] = columns.sensors.outward(self._advance(states, acting, t))
        before = commands[max(start - 1, 0)]
        return Runs(readings[start:], np.concatenate([before[None], commands[start:-1]]))

    def _advance(self, states: list[Floats], acting: Floats, t: int) -> Floats:
        """Move the states on, and return the next readings, standardised."""
        columns, result = self.model.columns, self.errors[t + 1].copy()
        used = np.array(columns.used)
        centre, spread = (part[used] for part in columns.inputs)
        for draw, place, state in zip(self.draws, self.places, states, strict=False):
            model, then = draw.model, t - self.lates[place, None] - draw.model.delays
            inputs = (acting[np.maximum(then, 0), place[:, None], used] - centre) / spread
            # Two rows without readings give the prediction, and then the state after it.
            unread = np.full((2 * len(place), result.shape[1]), np.nan)
            starts = 2 * np.arange(len(place) + 1)
            run = run_along(model.dynamics, inputs.repeat(2, axis=0), unread, starts, state)
            moved = run.regressors[1::2, : model.size] + result[place] @ model.dynamics.gain.T
            state[:] = moved.clip(-(_FAR**2), _FAR**2)
            result[place] += run.predictions[::2]
        return result.clip(-_FAR, _FAR)
