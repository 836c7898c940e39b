"""A log seen episode by episode."""

from collections import Counter, defaultdict

import numpy as np

from kernelrl.checks import Array
from kernelrl.data.transitions import Transitions

__all__ = ["first_rows", "in_sequence", "logged_value", "pieces", "reward_range", "value_range"]

_EXTREMES = 10


def pieces(data: Transitions, least: int) -> list[Array]:
    """Return each episode's rows, with long episodes cut to give at least `least` pieces."""
    order, steps, _ = _in_order(data)
    return np.split(order, np.flatnonzero(steps % max(1, len(data) // least) == 0)[1:])


def first_rows(data: Transitions) -> Array:
    """Return the row at which each episode begins, in order."""
    return np.sort(np.unique(data.episodes, return_index=True)[1])


def in_sequence(data: Transitions, times: Array | None = None) -> Transitions:
    """Return the episodes one after another, by the `times` of their first rows, and step by step.

    Rows may be interleaved, as from several plants at once, or shuffled, as by a replay buffer.
    """
    _, firsts, labels = np.unique(data.episodes, return_index=True, return_inverse=True)
    order = np.lexsort((firsts[labels], (firsts if times is None else times[firsts])[labels]))
    within = np.diff(labels[order]) == 0

    def links(rows: Array) -> int:
        return int((data.next_states[rows[:-1]] == data.states[rows[1:]]).all(axis=1)[within].sum())

    if 2 * links(order) < within.sum():
        episodes = np.split(order, np.flatnonzero(~within) + 1)
        by_row = np.concatenate([rows[np.argsort(data.rows[rows])] for rows in episodes])
        chained = np.concatenate([_chained(data, rows) for rows in episodes])
        order = max(order, by_row, chained, key=links)
    return data if (np.diff(order) > 0).all() else data[order]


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


def _chained(data: Transitions, rows: Array) -> Array:
    """Return an episode's rows so that each begins where the last ended, if they can be so put.

    States may repeat, so this is Hierholzer's search for a path that takes every step once.
    """
    ends = {row: () if data.terminated[row] else tuple(data.next_states[row]) for row in rows}
    leaving = defaultdict(list)
    for row in rows[::-1]:
        leaving[tuple(data.states[row])].append(row)
    starts = Counter(map(tuple, data.states[rows])) - Counter(ends.values())
    if starts.total() > 1:
        return rows
    trail, path = [leaving[next(iter(starts or leaving))].pop()], []
    while trail:
        if onward := leaving[ends[trail[-1]]]:
            trail.append(onward.pop())
        else:
            path.append(trail.pop())
    return np.array(path[::-1]) if len(path) == len(rows) else rows
