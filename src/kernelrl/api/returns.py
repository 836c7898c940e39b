"""Judge a policy by real episodes beside those of random actions, for `train` and its report."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import stdtrit

from kernelrl.checks import Floats
from kernelrl.data.transitions import Transitions
from kernelrl.laws.explanation import shown
from kernelrl.laws.kernel_law import KernelLaw

__all__ = [
    "ENOUGH",
    "Promise",
    "episodes_of",
    "is_whole",
    "promise",
    "reward_problems",
    "shortfalls",
    "trial",
    "trial_text",
]

_CONFIDENCE = 0.95  # one-sided
ENOUGH = 3  # episodes, to estimate their spread
_START = 0.1  # of the way from random actions' return to a pass mark
# How much of the policy's look-ahead unfinished episodes must show: a goal may pay only late.
_SIGHT, _SIGHT_OF_ENDS = 0.25, 2
_CLEAR = 1.645  # standard errors


@dataclass(frozen=True)
class Promise:
    """Mean discounted rewards over the steps that were taken, and a margin for the difference."""

    expected: float
    earned: float
    margin: float


def episodes_of(data: Transitions) -> list[Transitions]:
    """Return the whole episodes, and any unfinished one that has outlasted them all.

    To drop that too would favour short episodes. The rows of each episode must be together.
    """
    cuts = np.flatnonzero(np.diff(data.episodes)) + 1
    pieces = [data[rows] for rows in np.split(np.arange(len(data)), cuts)]
    longest = max((len(piece) for piece in pieces if is_whole(piece)), default=0)
    longest = max(longest + 1, *map(len, pieces))
    return [piece for piece in pieces if is_whole(piece) or len(piece) == longest]


def trial(
    policy: KernelLaw, own: list[Transitions], random: list[Transitions], mark: float | None
) -> tuple[dict[str, Any], list[str]]:
    """Return figures that docs/simulators.md lists under "trial", and the problems in them.

    If an episode is unfinished, all are compared over as many steps as it had.
    """
    horizon = min((len(e) for e in own + random if not is_whole(e)), default=None)
    mine, theirs = (np.array([e.rewards[:horizon].sum() for e in group]) for group in (own, random))
    promised = promise(policy.value, policy.discount, [episode[:horizon] for episode in own])
    figures: dict[str, Any] = {
        "return": float(np.mean([episode.rewards.sum() for episode in own])),
        "episodes": len(own),
        "unfinished": sum(not is_whole(episode) for episode in own),
        "horizon": horizon,
        "compared_return": float(mine.mean()),
        "random_return": float(theirs.mean()),
        "random_episodes": len(random),
        "expected": promised.expected,
        "earned": promised.earned,
    }
    ends = any(data.terminated.any() for data in [policy.experience or own[0], *own, *random])
    needed = (_SIGHT_OF_ENDS if ends else _SIGHT) / (1 - policy.discount)
    figures["judged"] = horizon is None or horizon >= needed
    if not figures["judged"]:
        return figures, []
    earned, chance = (
        np.array([_discounted(e.rewards[:horizon], policy.discount) for e in group])
        for group in (own, random)
    )
    problems = shortfalls(mine, theirs, None if horizon else mark, _beats(earned, chance))
    missing = promised.expected - promised.earned
    if missing > max(promised.margin, abs(promised.expected - chance.mean()) / 2):
        problems.append(
            f"The model's promise did not come true: the policy expected {shown(promised.expected)}"
            f" after discounting, and earned {shown(promised.earned)}. The observation may leave "
            "out something that matters, or it may need more steps."
        )
    return figures, problems


def trial_text(figures: dict[str, Any] | None) -> str:
    """Return the returns of a trial in words."""
    if not figures:
        return "It was not tried out."
    opening = "Its" if figures["final"] else "Just before the last plan, its"
    own = (
        f"{opening} mean return was {shown(figures['return'])} in {figures['episodes']} episode(s)"
    )
    own += f", {figures['unfinished']} of them unfinished" * bool(figures["unfinished"])
    random = f"against {shown(figures['random_return'])} for random actions"
    random += ", each held for a random time" * figures["held"]
    if figures["horizon"] is None:
        return f"{own}, {random}."
    brief = " That is too short to judge by." * (not figures["judged"])
    early = shown(figures["compared_return"])
    return f"{own}. Within {figures['horizon']:,} steps it was {early}, {random}.{brief}"


def shortfalls(
    returns: Floats, random: Floats, mark: float | None, sooner: bool = False
) -> list[str]:
    """Say if returns are no better than random actions', or have barely set out for a mark.

    `sooner` says that they are better after discounting, which is what a policy aims at.
    """
    mean, chance = returns.mean(), random.mean()
    figures = f"its mean return is {shown(mean)}, against {shown(chance)}"
    if mark is not None and mean >= mark:
        return []
    if not (_beats(returns, random) or (sooner and mean >= chance - _margin(returns))):
        return [f"The policy is not shown to be better than random actions: {figures}."]
    if mark is not None and mean + _margin(returns) < chance + _START * (mark - chance):
        return [
            f"The policy is far short of the task's pass mark of {mark:g}: {figures} for random "
            "actions."
        ]
    return []


def _beats(returns: Floats, random: Floats) -> bool:
    """Test whether the two could be alike.

    Then either's spread would serve for both, so take the narrower: a few excellent episodes, or a
    few dreadful random ones, hide nothing.
    """
    n, m, chance = len(returns), len(random), random.mean()
    pooled = np.sqrt((n * returns.var() + m * random.var()) / max(n + m - 2, 1))
    spreads = _CLEAR * pooled, _margin(returns) * n**0.5, _margin(random) * m**0.5
    margin = min(spreads) * np.sqrt(1 / n + 1 / m)
    if n < ENOUGH:  # the start may decide much of so few, and costs are skewed
        margin = min(margin, max(np.quantile(random, 0.75) - chance, 0))
    return bool(returns.mean() - chance > margin + 1e-12 * abs(chance))


def promise(
    value: Callable[[Floats], Floats], discount: float, episodes: list[Transitions]
) -> Promise:
    """Compare the rewards with V(s_0) - γ^T V(s_T), which is what the values foretold of T steps.

    Too few episodes to show their spread get their margin from the temporal differences, whose
    discounted sum is the miss, and which are uncorrelated if the values are right.
    """
    earned, misses, squares = np.zeros((3, len(episodes)))
    for i, episode in enumerate(episodes):
        values = value(np.vstack([episode.states, episode.next_states[-1:]]))
        values[-1] *= not episode.terminated[-1]
        differences = episode.rewards + discount * values[1:] - values[:-1]
        earned[i] = _discounted(episode.rewards, discount)
        misses[i] = _discounted(differences, discount)
        squares[i] = _discounted(differences**2, discount**2)
    few = len(episodes) < ENOUGH
    margin = 2 * np.sqrt(squares.sum()) / len(episodes) if few else _margin(misses)
    return Promise(float((earned - misses).mean()), float(earned.mean()), float(margin))


def reward_problems(data: Transitions) -> list[str]:
    """Say if the rewards gave nothing to aim for. An ending is an aim, unless every reward is 0."""
    rewards, remedy = data.rewards, "Take more steps, or reward progress towards the goal."
    if data.terminated.any() and rewards.any():
        return []
    if not np.ptp(rewards):
        return [f"The reward never varied: it was {shown(rewards[0])} at every step. {remedy}"]
    if data.continuous and len(data) > 10 * data.actions[0].size:
        sizes = np.abs(data.actions.reshape(len(data), -1)).astype(float)
        terms = np.column_stack([np.ones(len(data)), sizes, sizes**2])
        weights, noise = np.linalg.lstsq(terms, rewards)[0], 1e-5 * np.ptp(rewards)
        prices = -weights[1:] * terms[:, 1:].max(axis=0)
        if np.abs(rewards - terms @ weights).max() < noise and prices.min() > -noise:
            return [f"The reward never varied, but for a price on the action's size. {remedy}"]
    return []


def is_whole(episode: Transitions) -> bool:
    """Return whether the environment ended an episode."""
    return bool(episode.terminated[-1] or episode.truncated[-1])


def _discounted(values: Floats, discount: float) -> float:
    return float(values @ discount ** np.arange(len(values)))


def _margin(values: Floats) -> float:
    """Return Student's one-sided margin for the mean; infinite for a single value."""
    n = len(values)
    return float(stdtrit(n - 1, _CONFIDENCE) * values.std(ddof=1) / n**0.5) if n > 1 else np.inf
