"""Puddle world, as in Barreto, Precup and Pineau, JMLR 17(67), 2016."""

import math

import numpy as np
from gymnasium.spaces import Discrete
from numpy.random import Generator

from kernelrl.checks import Array, Floats
from kernelrl.compute.jit import compiled, scalar
from kernelrl.envs.task import Task

__all__ = ["PuddleWorld"]

_MOVES = 0.05 * np.array([[0.0, 1.0], [0.0, -1.0], [-1.0, 0.0], [1.0, 0.0]])
_NOISE = 0.01
_RADIUS = 0.1
_GOAL = 1.9


class PuddleWorld(Task):
    """Cross the unit square to the corner x + y > 1.9, which pays 5, around two puddles.

    The actions move up, down, left and right. A step that ends in a puddle pays -10 times its
    depth. Training episodes start anywhere outside the goal.
    """

    def __init__(self, *, render_mode: str | None = None) -> None:
        super().__init__([0.0, 0.0], [1.0, 1.0], Discrete(len(_MOVES)))

    def draw_starts(self, count: int, rng: Generator) -> Floats:
        starts = rng.random((count, 2))
        while (in_goal := starts.sum(axis=1) > _GOAL).any():
            starts[in_goal] = rng.random((in_goal.sum(), 2))
        return starts

    def simulate(
        self, states: Floats, actions: Floats, rng: Generator, rewards: Floats, ended: Array
    ) -> None:
        _simulate(states, actions, rng.standard_normal(states.shape), rewards, ended)


@scalar
def _depth(x: float, y: float) -> float:
    """Return the depth in the deeper puddle. Each surrounds a segment parallel to an axis."""
    to_horizontal = math.hypot(x - min(max(x, 0.1), 0.45), y - 0.75)
    to_vertical = math.hypot(x - 0.45, y - min(max(y, 0.4), 0.8))
    return max(_RADIUS - min(to_horizontal, to_vertical), 0.0)


@compiled
def _simulate(
    states: Floats, actions: Floats, noise: Floats, rewards: Floats, ended: Array
) -> None:
    for i in range(len(states)):
        for axis in range(2):
            moved = states[i, axis] + _MOVES[int(actions[i, 0]), axis] + _NOISE * noise[i, axis]
            states[i, axis] = min(max(moved, 0.0), 1.0)
        x, y = states[i, 0], states[i, 1]
        ended[i] = x + y > _GOAL
        rewards[i] = 5.0 if ended[i] else 0.0 - 10.0 * _depth(x, y)
