"""`fit` on 100,000 random steps, beside fitted Q iteration with scikit-learn's ExtraTrees.

    python benchmarks/fitted_q.py [--logs FOLDER]

The peer follows Ernst et al. 2005: 50 trees on all cores, refitted to (state, action) in each
iteration. It gets 50 iterations, half the horizon of discount 0.99, and leaves of at least 5
samples. It runs on the first seed only. MountainCar's steps start from uniform states. With --logs,
three public logs in that folder are fitted instead; docs/logs.md names their sources.
"""

import argparse
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from sklearn.ensemble import ExtraTreesRegressor

import kernelrl as krl

SEEDS, STEPS = range(10, 15), 100_000
FALLEN = "abs(next(state_angle_position)) > 12*pi/180 or abs(next(state_x_position)) > 2.4"
LOGS = {
    "rllib_cartpole.jsonl": ("CartPole-v1", {}),
    "bonsai_cartpole.csv": ("CartPole-v1", {"reward": "1", "terminated": FALLEN}),
    "coach_acrobot.csv": ("Acrobot-v1", {"terminated": "reward == 0"}),
}


def random_log(task, seed):
    if task != "MountainCar-v0":
        return krl.collect(task, steps=STEPS, seed=seed)
    rng, env = np.random.default_rng(seed), gym.make(task).unwrapped
    states = rng.uniform(env.low, [env.goal_position, env.max_speed], (STEPS, 2))
    actions, outcomes = rng.integers(3, size=STEPS), []
    for env.state, action in zip(states, actions, strict=True):
        outcomes.append(env.step(action)[:3])
    ends, rewards, terminated = zip(*outcomes, strict=True)
    return krl.Transitions(states, actions, rewards, ends, terminated)


def extra_trees(data, seed):
    actions = np.unique(data.actions)
    trees = ExtraTreesRegressor(50, min_samples_leaf=5, n_jobs=-1, random_state=seed)

    def q_values(states):
        pairs = [np.column_stack([states, np.full(len(states), action)]) for action in actions]
        return trees.predict(np.vstack(pairs)).reshape(len(actions), -1).T

    inputs, ahead = np.column_stack([data.states, data.actions]), 0.0
    for _ in range(50):
        trees.fit(inputs, data.rewards + 0.99 * ahead * ~data.terminated)
        ahead = q_values(data.next_states).max(axis=1)
    trees.n_jobs = 1
    return lambda states: actions[q_values(states).argmax(axis=1)]


def mean_return(act, task, seed):
    envs = gym.make_vec(task, 100, vectorization_mode="sync")
    states, running, total = envs.reset(seed=10**6 + 1000 * seed)[0], np.ones(100, dtype=bool), 0.0
    while running.any():
        states, rewards, terminated, truncated, _ = envs.step(act(states))
        total += rewards @ running
        running &= ~(terminated | truncated)
    return total / 100


def timed(learn, data, task, seed):
    started = time.perf_counter()
    act = learn(data, seed=seed)
    return time.perf_counter() - started, mean_return(act, task, seed)


def ours(name, task, logs):
    seconds, scores = np.transpose([timed(krl.fit, logs(s), task, s) for s in SEEDS])
    print(
        f"| {name} | {', '.join(f'{s:.1f}' for s in scores)} | {np.median(seconds):.1f} |", end=""
    )
    return np.median(seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logs", type=Path)
    folder = parser.parse_args().logs
    krl.fit(krl.collect("CartPole-v1", steps=1000))  # compile
    for name, (task, options) in LOGS.items() if folder else ():
        data = krl.read_transitions(folder / name, verbose=False, **options)
        ours(name, task, lambda _, data=data: data)
        print(flush=True)
    for task in () if folder else ("CartPole-v1", "MountainCar-v0", "Acrobot-v1"):
        fast = ours(task, task, lambda seed, task=task: random_log(task, seed))
        slow, score = timed(extra_trees, random_log(task, SEEDS[0]), task, SEEDS[0])
        print(f" {score:.1f} | {slow:.0f} | {slow / fast:.0f} |", flush=True)


if __name__ == "__main__":
    main()
