"""How much work a plan gets. Most of it grows with the square root of the number of samples."""

from typing import NamedTuple

import numpy as np

from kernelrl.compute.simd import LANES32

__all__ = ["Effort"]

_HASTY_SAMPLES = 3000
_SAMPLES_PER_ITERATION = 3000
_SMALL_LOG = 25_000
_SAMPLES_TO_DEEPEN = 12_000  # under discrete actions, whose plans need less precision
_DESCENTS, _ASCENTS, _LATE = 18, 4, 1.5  # the first two are times the root of the samples
_WIDTH = 64


class Effort(NamedTuple):
    """The sizes of one plan.

    Attributes:
        members: models, which share the trajectories.
        states: at which an iteration compares actions.
        centres: of the actor.
        trials: from the episodes' starts, by which actors are judged; as many start elsewhere.
        look: how far a trial runs, in units of 1 / (1 - discount).
        search: multiplies the work of the search for a linear policy.
        iterations: of policy iteration.
        anchors: states at which the policy's values are worked out.
        draws: from each member's posterior, which stand in for it; or 0.
        width, descents: of a network for the dynamics, and its steps of descent; or 0.
        ascents: steps of gradient ascent on a network actor.
    """

    members: int
    states: int
    centres: int
    trials: int
    look: float
    search: float
    iterations: int
    anchors: int = 1024
    draws: int = 0
    width: int = 0
    descents: int = 0
    ascents: int = 0

    @classmethod
    def for_round(
        cls, samples: int, late: bool, first: bool, smooth: bool, factor: float
    ) -> "Effort":
        """Return the effort for a round of `train`. Early plans only steer the next steps.

        `smooth` says that the actions are continuous, and `factor` is the user's `effort`.
        """
        iterations = int(np.clip(samples / _SAMPLES_PER_ITERATION, 6, 16))
        if late or first:  # from 12 to 52, since more data allow a finer policy
            iterations = 4 * iterations - 12
        effort = cls._of(samples, members=2 if late else 1, least_states=512, iterations=iterations)
        work = factor * samples**0.5 * (_LATE if late else 1)
        effort = effort._replace(
            states=_packs(factor * effort.states, 256, 16_384),
            search=effort.search * factor**0.5,
            width=_WIDTH,
            descents=int(_DESCENTS * work + 1) * (smooth or samples >= _SAMPLES_TO_DEEPEN),
            ascents=int(_ASCENTS * work) * smooth,
        )
        if late or samples >= _HASTY_SAMPLES:
            return effort
        return effort._replace(trials=LANES32, look=1.3, search=0.6, iterations=3, anchors=192)

    @classmethod
    def for_log(cls, samples: int) -> "Effort":
        """Return the effort for `fit`. A small log affords more states for each sample."""
        states = 512 if samples > _SMALL_LOG else _packs(40 * samples**0.5, 512, 4096)
        return cls._of(samples, 2, states, 12)._replace(draws=2)

    @classmethod
    def _of(cls, samples: int, members: int, least_states: int, iterations: int) -> "Effort":
        root = samples**0.5
        states = _packs(16 * root, least_states, 6144)
        return cls(
            members=members,
            states=states,
            centres=int(np.clip(root, 48, 256)),
            trials=_packs(2 * root, 128, 768),
            look=np.inf,
            search=max(1.0, states / 2000),
            iterations=iterations,
        )


def _packs(count: float, least: int, most: int) -> int:
    """Return a count within these limits that fills whole packs of trajectories."""
    return int(np.clip(count, least, most)) // LANES32 * LANES32
