"""What lies between a controller's command and the control that acts on the plant."""

from collections import deque

import numpy as np

from kernelrl.checks import Floats
from kernelrl.models.symbolic.system import System

__all__ = ["Actuators"]


class Actuators:
    """The actuators of n plants: first the range, slew, values and dwell, and then the delay.

    `held` (n, m) is what they were holding before. Without it, that is the first command.
    """

    def __init__(self, system: System, held: Floats | None = None) -> None:
        self.system, self.kinds = system, system.equations.actuators
        self.steps = system.sample_time * np.array([kind.slew for kind in self.kinds])
        self.slews = bool(np.isfinite(self.steps).any())
        #: The accepted commands, from the one before the oldest that still acts to the newest.
        self.line: deque[Floats] = deque(maxlen=2 + max(kind.delay for kind in self.kinds))
        if held is not None:
            self._fill(self._allowed(held))

    @property
    def last(self) -> Floats | None:
        """The commands that were accepted last, if there were any."""
        return self.line[-1] if self.line else None

    def command(self, wanted: Floats) -> Floats:
        """Take the commands of one sample, and return them as they are accepted."""
        if not self.line:
            self._fill(self._allowed(wanted))
        accepted = self._allowed(wanted, self.line[-1])
        self.line.append(accepted)
        return accepted

    def acting(self, earlier: int = 0) -> Floats:
        """Return the controls that act now, or with `earlier` = 1 those of the sample before."""
        if len(self.line) == 2:
            return self.line[-1 - earlier]
        late = [self.line[-1 - earlier - kind.delay][:, j] for j, kind in enumerate(self.kinds)]
        return np.column_stack(late)

    def _fill(self, held: Floats) -> None:
        self.line.extend([held] * (self.line.maxlen or 0))
        self.waits = np.zeros(held.shape, int)  # samples until each may switch again

    def _allowed(self, wanted: Floats, last: Floats | None = None) -> Floats:
        accepted = np.minimum(np.maximum(wanted, self.system.control_low), self.system.control_high)
        if last is not None and self.slews:
            accepted = accepted.clip(last - self.steps, last + self.steps)
        for j, kind in enumerate(self.kinds):
            if kind.values:
                values = np.array(kind.values)
                gaps = np.abs(values - wanted[:, [j]])
                if last is not None:
                    reach = np.where(self.waits[:, [j]] > 0, 0, self.steps[j] * (1 + 1e-9))
                    gaps[np.abs(values - last[:, [j]]) > reach] = np.inf
                accepted[:, j] = values[gaps.argmin(axis=1)]
                if last is not None:
                    switched = accepted[:, j] != last[:, j]
                    self.waits[:, j] = np.where(switched, kind.dwell, self.waits[:, j]) - 1
        return accepted
