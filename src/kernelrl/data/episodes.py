"""A log seen episode by episode."""

import numpy as np

from kernelrl.checks import Array
from kernelrl.data.transitions import Transitions

__all__ = ["first_rows", "logged_value", "pieces", "reward_range", "value_range"]

_EXTREMES = 10


def pieces(data: Transitions, least: int) -> list[Array]:
    """Return each episode's rows, with long episodes cut to give at least `least` pieces."""
    order, steps, _ = _in_order(data)
    return np.split(order, np.flatnonzero(steps % max(1, len(data) // least) == 0)[1:])


def first_rows(data: Transitions) -> Array:
    """Return the row at which each episode begins, in order."""
    return np.sort(np.unique(data.episodes, return_index=True)[1])


def logged_value(data: Transitions, discount: float) -> float:
    """Return the mean discounted return from the episodes' starts.

    An episode that was cut off is taken to go on as the last quarters of such episodes went, and
    to terminate as often as episodes of that age did.
    """
    order, steps, lengths = _in_order(data)
    rewards, terminated = data.rewards[order], data.terminated[order]
    cut = ~terminated[np.cumsum(lengths) - 1]
    total = rewards @ discount**steps
    if cut.any():
        late = np.repeat(cut, lengths) & (steps >= np.repeat(3 * lengths // 4, lengths))
        old = steps >= int(0.75 * np.median(lengths[cut]))
        ending = terminated[old].mean()
        pay = (1 - ending) * rewards[late].mean() + (rewards * terminated)[old].mean()
        total += (discount ** lengths[cut]).sum() * pay / (1 - discount * (1 - ending))
    return float(total / len(lengths))


def reward_range(rewards: Array) -> tuple[float, float]:
    """Return the least and the most that a step may pay, judging by these rewards.

    A log seldom holds the very extremes, so each goes as far again as it is from the tenth most
    extreme reward, though no further than 0 if no reward does.
    """
    ordered, inward = np.sort(rewards).astype(float), min(_EXTREMES, len(rewards) // 2)
    low, high = 2 * ordered[[0, -1]] - ordered[[inward, -1 - inward]]
    return max(low, 0.0) if ordered[0] >= 0 else low, min(high, 0.0) if ordered[-1] <= 0 else high


def value_range(data: Transitions, discount: float) -> tuple[float, float]:
    """Return the least and the most that an episode can be worth, with rewards like the log's."""
    going, finals = data.rewards[~data.terminated], data.rewards[data.terminated]
    # A return is a weighted mean of the final reward and of the other rewards kept up for ever.
    steady = reward_range(going) if len(going) else ()
    extremes = np.append(np.divide(steady, 1 - discount), [*finals, 0.0])
    return float(extremes.min()), float(extremes.max())


def _in_order(data: Transitions) -> tuple[Array, Array, Array]:
    """Return the rows with each episode's together, each one's step, and the episodes' lengths."""
    order = np.argsort(data.episodes, kind="stable")
    lengths = np.unique(data.episodes, return_counts=True)[1]
    return order, np.arange(len(data)) - np.repeat(np.cumsum(lengths) - lengths, lengths), lengths
