"""Let any kind of policy act in a simulator."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import iterate

from kernelrl.agents.agent import Agent
from kernelrl.api.models import refuse_model
from kernelrl.checks import Array, as_floats
from kernelrl.data.simulator import Simulator
from kernelrl.errors import InputError

__all__ = ["chooser"]


def chooser(policy: Any, simulator: Simulator) -> Callable[[], Array]:
    """Return a function that gives a policy's actions (count, ...) in the present states.

    A policy is an `Agent`, an object with `predict` as in stable-baselines3 or
    scikit-learn, or a function of one observation.
    """
    ask = _asking(getattr(refuse_model(policy), "policy_", policy), simulator)
    return lambda: _as_actions(np.asarray(ask()), simulator.action_space, simulator.count)


def _asking(policy: Any, simulator: Simulator) -> Callable[[], Any]:
    def observations() -> Any:
        if simulator.vectorised:
            return iterate(simulator.env.observation_space, simulator.observation)
        return [simulator.observation]

    if isinstance(policy, Agent):
        return _running(policy, simulator)
    if hasattr(policy, "get_params"):  # scikit-learn
        return lambda: policy.predict(simulator.states)
    if hasattr(policy, "predict"):
        return _predicting(policy.predict, observations, simulator)
    if callable(policy):
        return lambda: [policy(one) for one in observations()]
    raise InputError(
        f"A policy must be callable or have predict(); {policy!r} is neither. "
        "kernelrl.load opens a saved one."
    )


def _running(agent: Agent, simulator: Simulator) -> Callable[[], Array]:
    """Each copy of the task has a memory of its own, which starts afresh with each episode."""
    if len(agent.names) != len(simulator.names):
        raise InputError(
            f"The {agent.kind} takes {len(agent.names)} state variables, but the environment's "
            f"observation has {len(simulator.names)}."
        )
    order: Any = slice(None)
    if agent.names != simulator.names and sorted(agent.names) == sorted(simulator.names):
        order = [simulator.names.index(name) for name in agent.names]  # A Dict sorts its keys.
    memory = None

    def act() -> Array:
        nonlocal memory
        starts = [length == 0 for length in simulator.lengths]
        actions, memory = agent.predict(simulator.states[:, order], memory, starts)
        return actions

    return act


def _predicting(
    predict: Callable[..., Any], observations: Callable[[], Any], simulator: Simulator
) -> Callable[[], list[Any]]:
    """Ask as stable-baselines3 does. Each copy of the task has a recurrent state of its own."""
    takes = inspect.signature(predict).parameters
    takes_all = any(parameter.kind == parameter.VAR_KEYWORD for parameter in takes.values())
    states: list[Any] = [None] * simulator.count

    def act(copy: int, observation: Any) -> Any:
        starts = np.array([simulator.lengths[copy] == 0])
        offered = {"state": states[copy], "episode_start": starts, "deterministic": True}
        if starts[0] and not (takes_all or "episode_start" in takes):
            offered["state"] = None  # Nothing else would tell it to forget.
        answer = predict(observation, **{k: offered[k] for k in offered if takes_all or k in takes})
        if not isinstance(answer, tuple | list) or len(answer) != 2:
            raise InputError(f"predict() must return a pair (action, state), not {answer!r}.")
        action, states[copy] = answer
        return action

    return lambda: [act(*pair) for pair in enumerate(observations())]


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
