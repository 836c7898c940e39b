"""A fitted system that runs one row at a time, for `ModelEnv`."""

import numpy as np

from kernelrl.checks import Floats
from kernelrl.models.grey_box.predictor import Predictor
from kernelrl.models.state_space.records import Records

__all__ = ["FittedProcess"]


class FittedProcess:
    """The equations with the noise that was fitted: on the states, the loads and the readings."""

    def __init__(self, predictor: Predictor) -> None:
        self._predictor, self.lag = predictor, predictor.structure.wiring.lag

    def reset(self, past: Records) -> None:
        """Take up the state in the last of these rows."""
        track = self._predictor.run(past)
        self._z = track.states[-1] + track.innovations[-1] @ track.gains[-1]
        self._line = past.inputs[np.maximum(0, len(past) - 2 - np.arange(self.lag + 1))][::-1]

    def step(self, inputs: Floats, rng: np.random.Generator | None) -> Floats:
        """Return the next row's readings."""
        wiring, noise = self._predictor.structure.wiring, self._predictor.noise
        self._line = np.vstack([self._line[-1 - self.lag :], inputs])
        for column, slew in zip(wiring.inputs, wiring.slews, strict=False):
            last, reach = self._line[-2, column], slew or np.inf
            self._line[-1, column] = np.clip(inputs[column], last - reach, last + reach)
        acting = wiring.rows(Records(self._line, self._line, np.array([0, len(self._line)]))).inputs
        shock = np.sqrt(noise.process) * rng.normal(size=len(self._z)) if rng else 0.0
        track = self._predictor.coast(self._z + shock, acting[[-1, -1]])
        self._z, reading = track.states[1], track.predictions[1]
        return reading + np.sqrt(noise.sensors) * rng.normal(size=len(reading)) if rng else reading
