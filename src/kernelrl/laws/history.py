"""A delay line of readings and actions, for tasks whose observation leaves something out.

A stacked state is the reading, the earlier readings and then the earlier actions' scores, the
latest first. Before its first step, an episode is taken to have rested at its first reading, under
the action whose scores are all 0. The memory is 1 if it has started, and then what follows the
reading.
"""

from dataclasses import dataclass, replace

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.data.transitions import Transitions
from kernelrl.kernels import Gaussian
from kernelrl.laws.actions import ActionSet
from kernelrl.laws.evidence import Evidence
from kernelrl.laws.kernel_law import KernelLaw
from kernelrl.laws.smoother import Projection, Smoother

__all__ = ["History", "ages_in", "typical_law"]

_NEIGHBORS, _SHARPNESS = 8, 3.0


@dataclass(frozen=True)
class History:
    """How many earlier readings and actions join a reading. It is false if there are none."""

    readings: int = 0
    actions: int = 0

    def __bool__(self) -> bool:
        return bool(self.readings or self.actions)

    def __or__(self, other: "History") -> "History":
        return History(max(self.readings, other.readings), max(self.actions, other.actions))

    def width(self, d: int, action_set: ActionSet) -> int:
        """Return the length of a stacked state, for readings of d numbers."""
        return d * (1 + self.readings) + action_set.width * self.actions

    def fresh(self, d: int, action_set: ActionSet) -> Floats:
        """Return the memory before the first reading."""
        resting = action_set.picked(np.zeros((1, action_set.width)))[0]
        return np.append(np.zeros(1 + d * self.readings), np.tile(resting, self.actions))

    def stacked(self, readings: Floats, memory: Floats) -> Floats:
        """Return the stacked states of readings (n, d)."""
        earlier, actions = np.split(memory[:, 1:], [readings.shape[1] * self.readings], axis=1)
        earlier = np.where(memory[:, :1] > 0, earlier, np.tile(readings, self.readings))
        return np.hstack([readings, earlier, actions])

    def shifted(self, stacked: Floats, scores: Floats) -> Floats:
        """Return the memory after the actions that these scores (n, k) stand for."""
        first = stacked.shape[1] - scores.shape[1] * self.actions
        readings = stacked[:, : first - first // (1 + self.readings)]
        actions = np.hstack([scores, stacked[:, first:]])[:, : stacked.shape[1] - first]
        return np.hstack([np.ones((len(stacked), 1)), readings, actions])

    def amended(self, memory: Floats, scores: Floats) -> Floats:
        """Return the memory with other scores (n, k) for the latest action."""
        memory, first = memory.copy(), memory.shape[1] - scores.shape[1] * self.actions
        if self.actions:
            memory[:, first : first + scores.shape[1]] = scores
        return memory

    def of(self, data: Transitions, action_set: ActionSet) -> Transitions:
        """Return the same steps between stacked states. An episode's rows must be in order."""
        if not self:
            return data
        rows, ages, scores = np.arange(len(data)), ages_in(data), action_set.encode(data.actions)
        resting = action_set.picked(np.zeros((1, action_set.width)))
        parts = [data.states[rows - np.minimum(lag, ages)] for lag in range(1 + self.readings)]
        names = [f"{n}_lag{lag}" for lag in range(1, 1 + self.readings) for n in data.names]
        for lag in range(1, 1 + self.actions):
            parts.append(np.where(ages[:, None] < lag, resting, scores[np.maximum(rows - lag, 0)]))
            names += [f"score_{j}_lag{lag}" for j in range(action_set.width)]
        states = np.hstack(parts)
        after = self.stacked(data.next_states, self.shifted(states, scores))
        periods = np.tile(data.periods, 1 + self.readings)
        return Transitions(
            *(states, data.actions, data.rewards, after),
            *(data.terminated, data.truncated, data.episodes),
            names=[*data.names, *(f"({name})" for name in names)],
            action_names=data.action_names,
            periods=np.pad(periods, (0, states.shape[1] - len(periods))),
            continuous=data.continuous,
            rows=data.rows,
        )


def ages_in(data: Transitions) -> Array:
    """Return how many steps lead up to each one without a break."""
    jumps = (data.states[1:] != data.next_states[:-1]).any(axis=1)
    begins = np.append(True, jumps | (data.episodes[1:] != data.episodes[:-1]))
    rows = np.arange(len(data))
    return rows - np.maximum.accumulate(rows * begins)


def typical_law(law: KernelLaw, d: int) -> KernelLaw:
    """Return what a law of stacked states does and expects on average at a reading of d numbers."""
    stacked, periods = law.evidence.states, law.evidence.projection.periods[:d]
    readings = np.ascontiguousarray(stacked[:, :d])
    projection = Evidence.spaced(readings, Projection.standard(periods, readings))
    sharper = projection.then(_SHARPNESS * np.eye(len(projection.offset)))
    count = min(_NEIGHBORS, len(readings))

    def averaged(part: Smoother) -> Smoother:
        return Smoother(Gaussian, sharper, sharper(readings), part(stacked), None, count)

    return replace(
        law,
        scores=tuple(map(averaged, law.scores)),
        critic=law.critic and averaged(law.critic),
        evidence=replace(law.evidence, states=readings, projection=projection),
        names=law.names[:d],
        info={},
    )
