"""Hindsight relabelling: the log as it would have paid under other set-points.

A set-point does not move the plant, so a logged step is as true of any other, and the reward's
formula says what it would have paid. That lets a policy without memory learn set-points that the
log never held.
"""

from collections.abc import Sequence

import numpy as np

from kernelrl.checks import Floats
from kernelrl.data.transitions import Transitions
from kernelrl.solvers.offline.objective import rewards_of, values_of

__all__ = ["relabelled"]

_HOLD = 20  # rows under one set-point
_ENOUGH, _WIDE = 5, 0.7  # logged set-points that need no others, and their share of the range


def relabelled(
    data: Transitions, signals: Sequence[str], rng: np.random.Generator
) -> Transitions | None:
    """Return the log with set-points from all over their sensors' ranges, if it lacks those.

    The rows are in sequence, and the `signals` are among their states.
    """
    if not (signals and data.reward_formula) or data.actions.dtype.kind == "U":
        return None
    formula, values, changes = data.reward_formula, values_of(data), dict[str, Floats]()
    logged, (now, following, _) = rewards_of(formula, values), values

    def gains(setpoints: dict[str, Floats]) -> Floats:
        return rewards_of(formula, [{**each, **setpoints} for each in values]) - logged

    def follows(sensor: str, signal: str) -> bool:
        """Tell whether no value of the signal would have paid better than the reading."""
        options = (gains({signal: each[sensor]}) for each in (now, following))
        return any(gain.any() and (gain >= 0).all() for gain in options)

    for signal in signals:
        sensors = [name for name in data.names if name not in signals and follows(name, signal)]
        if len(sensors) == 1:
            low, high = np.quantile(now[sensors[0]], [0.005, 0.995])
            held = np.unique(now[signal])
            if len(held) < _ENOUGH or np.ptp(held) < _WIDE * (high - low):
                drawn = rng.uniform(min(low, held[0]), max(high, held[-1]), len(data))
                changes[signal] = drawn[np.arange(len(data)) // _HOLD]
    if not changes:
        return None
    states, next_states = data.states.copy(), data.next_states.copy()
    for signal, setpoints in changes.items():
        states[:, data.names.index(signal)] = next_states[:, data.names.index(signal)] = setpoints
    return data.changed(
        states=states, next_states=next_states, rewards=data.rewards + gains(changes)
    )
