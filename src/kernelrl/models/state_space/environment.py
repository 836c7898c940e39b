"""An identified model as a Gymnasium environment."""

from collections.abc import Callable
from typing import Any, Protocol

import gymnasium as gym
import numpy as np

from kernelrl.checks import Floats, as_count, as_floats
from kernelrl.errors import InputError
from kernelrl.expressions import Expression
from kernelrl.models.state_space.columns import Columns
from kernelrl.models.state_space.estimation import Predictor
from kernelrl.models.state_space.fitting import run_along
from kernelrl.models.state_space.records import Records

__all__ = ["InnovationForm", "ModelEnv", "Process", "Reward"]

Reward = str | Callable[[Floats, Floats, Floats], float] | None

_CONTEXT = 50  # logged rows before an episode, which set its state
_TWO_ROWS = np.array([0, 2])


class Process(Protocol):
    """A model that runs one row at a time, in the log's units. `lag` is its longest dead time."""

    lag: int

    def reset(self, past: Records) -> None:
        """Take up the state in the last of these rows."""

    def step(self, inputs: Floats, rng: np.random.Generator | None) -> Floats:
        """Return the next row's readings. Without `rng` there is no noise."""


class InnovationForm:
    """A predictor as a `Process`: drawn prediction errors drive its filter."""

    def __init__(self, predictor: Predictor, columns: Columns) -> None:
        self._predictor, self._columns, self.lag = predictor, columns, max(predictor.model.delays)
        self._factor = np.linalg.cholesky(predictor.noise)

    def reset(self, past: Records) -> None:
        """Take up the state in the last of these rows."""
        unread = np.full((1, len(self._factor)), np.nan)
        longer = np.vstack([past.readings, unread]), np.vstack([past.inputs, past.inputs[-1]])
        rows = Records(*longer, np.array([0, len(past) + 1]))
        run = self._predictor.run(self._columns.standardised(rows))
        self._state = run.regressors[-1, : self._predictor.model.size]
        self._line = past.inputs[np.maximum(0, len(past) - 2 - np.arange(self.lag + 1))]

    def step(self, inputs: Floats, rng: np.random.Generator | None) -> Floats:
        """Return the next row's readings."""
        columns, model, p = self._columns, self._predictor.model, len(self._factor)
        self._line = np.vstack([inputs, self._line[:-1]])
        acting = np.tile(columns.inputs.inward(self._line)[model.delays, columns.used], (2, 1))
        run = run_along(
            model.dynamics, acting, np.full((2, p), np.nan), _TWO_ROWS, self._state[None]
        )
        error = self._factor @ rng.normal(size=p) if rng else np.zeros(p)
        self._state = run.regressors[1, : model.size] + model.dynamics.gain @ error
        return columns.sensors.outward(run.predictions[0] + error)


class ModelEnv(gym.Env[Floats, Floats]):
    """An episode takes over from a random row of the log, and replays the signals from there.

    An observation holds the sensors and then the signals, as in `names`. Actions are clipped to
    their ranges.

    Args:
        reward: an expression of the log's names, with `next` and `previous`; or a function of the
            observation, the action and the next observation; or None for 0.
        steps: after which an episode is truncated.
        noise: whether to draw the sensors' noise and the loads.
    """

    def __init__(
        self,
        process: Process,
        columns: Columns,
        records: Records,
        reward: Reward,
        steps: int,
        noise: bool,
    ) -> None:
        self.names, self.action_names = columns.names + columns.signal_names, columns.action_names
        self._process, self._columns, self._records = process, columns, records
        self._steps, self._reward = as_count(steps, "steps"), reward
        self._formula = Expression(reward, "reward") if isinstance(reward, str) else None
        self._noisy = bool(noise)
        self._limits = columns.input_ranges[: len(self.action_names)].T
        self.action_space = gym.spaces.Box(self._limits[0], self._limits[1], dtype=np.float64)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (len(self.names),), np.float64)
        self._left: int | None = None
        if not (reward is None or self._formula or callable(reward)):
            raise InputError(f"reward must be an expression or a function, not {reward!r}.")
        if self._formula:  # An unknown name is refused now.
            reading, (low, high) = np.ones(len(self.names)), self._limits
            self._paid(reading, low, high, reading)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Floats, dict[str, Any]]:
        """Start an episode."""
        super().reset(seed=seed)
        records, lag = self._records, self._process.lag
        allowed = records.past(_CONTEXT + lag) & ~np.isnan(records.readings).any(axis=1)
        row = int(
            self.np_random.choice(np.flatnonzero(allowed if allowed.any() else records.ages == 0))
        )
        first = row - records.ages[row]
        self._process.reset(records.select(np.array([[max(first, row - _CONTEXT - lag), row + 1]])))
        self._previous = records.inputs[max(first, row - 1), : len(self.action_names)]
        self._row, self._left = row, self._steps
        self._seen = self._observation(records.readings[row])
        return self._seen.copy(), {}

    def step(self, action: Floats) -> tuple[Floats, float, bool, bool, dict[str, Any]]:
        """Hold an action for one row."""
        if self._left is None:
            raise InputError("Call reset before step.")
        if (given := as_floats(action, "action").ravel()).size != len(self.action_names):
            raise InputError(
                f"The action needs {list(self.action_names)}, not {given.size} numbers."
            )
        given, before, previous = given.clip(*self._limits), self._seen, self._previous
        inputs, self._previous = np.append(given, before[len(self._columns.names) :]), given
        reading = self._process.step(inputs, self.np_random if self._noisy else None)
        self._row, self._left = (self._row + 1) % len(self._records), self._left - 1
        self._seen = self._observation(reading)
        reward = self._paid(before, given, previous, self._seen)
        return self._seen.copy(), reward, False, self._left <= 0, {}

    def _observation(self, reading: Floats) -> Floats:
        return np.append(reading, self._records.inputs[self._row, len(self.action_names) :])

    def _paid(self, before: Floats, action: Floats, previous: Floats, after: Floats) -> float:
        if not self._formula:
            return float(self._reward(before, action, after)) if callable(self._reward) else 0.0
        now = dict(zip(self.names + self.action_names, [*before, *action], strict=True))
        following = dict(zip(self.names, after, strict=True))
        earlier = dict(zip(self.action_names, previous, strict=True))
        return float(self._formula.evaluate(now, following, previous_values=earlier))
