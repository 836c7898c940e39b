"""Is a policy from `fit` ever worse than its log, and does `estimate`'s interval hold the truth?

    python benchmarks/offline.py [TASK ...] [--seed 10] [--sizes 2000 20000 100000]

An expert is trained for each task. The middling log replaces half of its actions by random ones.
"Worse" means by more than 5% of the gap in return between random and expert. The true value is
the mean discounted return of the fitted policy from fresh starts, run for 700 steps without the
environment's time limit; an interval's width is a share of the gap in such values.
"""

import argparse
import warnings

import gymnasium as gym
import numpy as np

import kernelrl as krl

TASKS = {  # steps to train an expert
    "CartPole-v1": 4_000,
    "Acrobot-v1": 20_000,
    "MountainCar-v0": 10_000,
    "Pendulum-v1": 3_000,
    "MountainCarContinuous-v0": 10_000,
    "kernelrl/PuddleWorld-v0": 20_000,
}
RANDOM_SHARES = {"random": 1.0, "middling": 0.5, "expert": 0.0}
DISCOUNT, HORIZON, EPISODES = 0.99, 700, 60


def mixed(expert, share, rng):
    def act(states):
        random = expert.action_set.decode(expert.action_set.random(len(states), rng))
        swapped = (rng.random(len(states)) < share).reshape(-1, *[1] * (random.ndim - 1))
        return np.where(swapped, random, expert(states))

    return act


def truth(task, act, seed):
    """Return the mean return within the time limit, and the mean discounted one without it."""
    envs = gym.make_vec(task, EPISODES, vectorization_mode="sync", max_episode_steps=10**9)
    limit, running, paid = gym.spec(task).max_episode_steps, np.ones(EPISODES, dtype=bool), []
    states = envs.reset(seed=10**6 + 1000 * seed)[0]
    while running.any() and len(paid) < max(HORIZON, limit):
        states, rewards, terminated, _, _ = envs.step(act(states))
        paid.append(rewards @ running / EPISODES)
        running &= ~terminated
    return sum(paid[:limit]), paid @ DISCOUNT ** np.arange(len(paid))


def cases(task, sizes, seed):
    rng, expert = np.random.default_rng(seed), krl.train(task, TASKS[task], seed=seed)
    loggers = {kind: mixed(expert, share, rng) for kind, share in RANDOM_SHARES.items()}
    logged = {kind: truth(task, act, seed) for kind, act in loggers.items()}
    gaps = np.subtract(logged["expert"], logged["random"])
    for kind, act in loggers.items():
        data = krl.collect(task, lambda state, act=act: act(state[None])[0], max(sizes), seed)
        for size in sizes:
            policy = krl.fit(data[:size], DISCOUNT, seed)
            interval = policy.info["estimate"]["interval"]
            score, value = truth(task, policy, seed)
            worse = score < logged[kind][0] - 0.05 * gaps[0]
            said, held, width = "declined", None, None
            if interval:
                low, high = interval
                held, width = low <= value <= high, (high - low) / gaps[1]
                said = f"{low:.3g} to {high:.3g}{'' if held else ' (missed)'}"
            fitted = f"{score:.4g}{' (worse)' if worse else ''}"
            cells = kind, f"{size:,}", f"{logged[kind][0]:.4g}", fitted, f"{value:.3g}", said
            print("|", task.removeprefix("kernelrl/"), "|", " | ".join(cells), "|", flush=True)
            yield worse, held, width


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS))
    parser.add_argument("--seed", type=int, default=10)
    parser.add_argument("--sizes", type=int, nargs="+", default=[2_000, 20_000, 100_000])
    options = parser.parse_args()
    warnings.simplefilter("ignore", krl.ProblemWarning)
    print("| Task | Log | Steps | Log's return | Fitted return | True value | 90% interval |")
    print("|---|---|--:|--:|--:|--:|---|")
    results = [case for task in options.tasks for case in cases(task, options.sizes, options.seed)]
    held, widths = zip(*[case[1:] for case in results if case[2] is not None], strict=True)
    print(
        f"\nOf {len(results)} fits, {sum(case[0] for case in results)} are worse than the log. "
        f"{len(results) - len(held)} estimates decline, {sum(held)} of {len(held)} intervals hold "
        f"the true value, and the median width is {np.median(widths):.0%} of the gap."
    )


if __name__ == "__main__":
    main()
