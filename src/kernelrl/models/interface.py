"""What a solver may ask of a model, whether that was learnt from samples or given as equations.

A model steps a whole batch in its own fused loop, so the interface costs one call for each batch.
"""

from typing import NamedTuple, Protocol

from kernelrl.checks import Array, Floats

__all__ = ["Model", "Outcomes"]


class Outcomes(NamedTuple):
    """What follows each of A actions in each of n states.

    Attributes:
        rewards: (n, A), discounted to the start of the step.
        continuation: (n, A), the chance that the episode goes on.
        next_states: (n, A, e, d). The e states are equally likely, and stand for the noise.
    """

    rewards: Floats
    continuation: Array
    next_states: Array


class Model(Protocol):
    """A Markov decision process that can be stepped from any state."""

    @property
    def discount(self) -> float:
        """The discount of one step."""

    def step(self, states: Array, actions: Array) -> Outcomes:
        """Hold each of the actions (A, k) for one step from each of the states (n, d)."""

    def embed(self, states: Array) -> Floats:
        """Return points whose Euclidean distances say how alike the states are."""
