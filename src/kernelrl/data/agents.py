"""Let any kind of policy act in a simulator."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import iterate

from kernelrl.checks import Array, as_floats
from kernelrl.data.simulator import Simulator
from kernelrl.errors import InputError

__all__ = ["chooser"]


def chooser(policy: Any, simulator: Simulator) -> Callable[[], Array]:
    """Return a function that gives a policy's actions (count, ...) in the present states.

    A policy is one of kernelrl's, an object with `predict` as in stable-baselines3 or
    scikit-learn, or a function of one observation.
    """
    ask = _asking(getattr(policy, "policy_", policy), simulator)
    return lambda: _as_actions(np.asarray(ask()), simulator.action_space, simulator.count)


def _asking(policy: Any, simulator: Simulator) -> Callable[[], Any]:
    def observations() -> Any:
        if simulator.vectorised:
            return iterate(simulator.env.observation_space, simulator.observation)
        return [simulator.observation]

    if hasattr(policy, "support"):  # a Policy or a Controller
        if len(policy.names) != len(simulator.names):
            raise InputError(
                f"The policy takes {len(policy.names)} state variables, but the environment's "
                f"observation has {len(simulator.names)}."
            )
        return lambda: policy(simulator.states)
    if hasattr(policy, "get_params"):  # scikit-learn
        return lambda: policy.predict(simulator.states)
    if hasattr(policy, "predict"):
        return lambda: [policy.predict(one, deterministic=True)[0] for one in observations()]
    if callable(policy):
        return lambda: [policy(one) for one in observations()]
    raise InputError(
        f"A policy must be callable or have predict(); {policy!r} is neither. "
        "kernelrl.load opens a saved one."
    )


def _as_actions(given: Array, space: Any, count: int) -> Array:
    """Return the actions in the space's type. Continuous ones may lie outside it."""
    if given.dtype.kind in "biuf" and given.size == count * math.prod(space.shape):
        numbers = given if given.dtype.kind != "f" else as_floats(given, "The policy's action")
        actions = numbers.astype(space.dtype).reshape(count, *space.shape)
        if space.dtype.kind == "f" or (
            actions.ravel().tolist() == given.ravel().tolist() and _within(space, actions)
        ):
            return actions
    raise InputError(f"The policy's action {given.tolist()[0]!r} does not fit {space}.")


def _within(space: Any, actions: Array) -> bool:
    if isinstance(space, spaces.Discrete):  # Its own test takes longer than a policy does.
        values = actions.tolist()
        return bool(space.start <= min(values) and max(values) < space.start + space.n)
    return all(map(space.contains, actions))
