"""How good a policy `train` finds within a budget of steps, with one set of defaults.

    python benchmarks/online.py [ROW ...] [--disguise mixed|noisy] [--seeds 5] [--first-seed 10]

A row is named by its task, or by task:steps. Each score is the mean of 100 fresh episodes, or the
task's own protocol for the papers' tasks. A disguise multiplies the observation by a random, badly
scaled matrix, or adds three dimensions of pure noise, and doubles the steps. LunarLander needs
gymnasium[box2d], and the inverted pendulums need mujoco.
"""

import argparse
import time

import gymnasium as gym
import numpy as np
from battery import Battery
from reservoir import Reservoir

import kernelrl as krl

gym.register("Battery-v0", Battery, max_episode_steps=200)
gym.register("Reservoir-v0", Reservoir, max_episode_steps=200)

ROWS = [  # task, steps, threshold
    ("CartPole-v1", 4_000, 475),
    ("Acrobot-v1", 10_000, -100),
    ("Acrobot-v1", 50_000, -75),
    ("MountainCar-v0", 10_000, -110),
    ("MountainCar-v0", 50_000, -100),
    ("Pendulum-v1", 1_500, -200),
    ("MountainCarContinuous-v0", 10_000, 90),
    ("LunarLander-v3", 250_000, 200),
    ("kernelrl/HIV-v0", 60_000, 2e9),
    ("kernelrl/PuddleWorld-v0", 4_000, 3.0),
    ("kernelrl/TwoPoles-v0", 200_000, 0.95 * 26 / 64),
    ("kernelrl/Helicopter-v0", 20_000, 1_000),
    ("Battery-v0", 10_000, None),  # 95% of the optimum
    # Nothing was tuned on these. MuJoCo's thresholds are Gymnasium's own.
    ("InvertedPendulum-v5", 10_000, 950),
    ("InvertedDoublePendulum-v5", 20_000, 9_100),
    ("Reservoir-v0", 10_000, None),
]


class Disguised(gym.ObservationWrapper):
    def __init__(self, env, kind, seed):
        super().__init__(env)
        self.rng, d = np.random.default_rng(seed), env.observation_space.shape[0]
        self.extra = 3 if kind == "noisy" else 0
        mixing = self.rng.normal(size=(d, d)) * 10 ** self.rng.uniform(-3, 3, d)
        self.matrix = np.eye(d) if self.extra else mixing
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (d + self.extra,), np.float64)

    def observation(self, observation):
        shown = observation @ self.matrix
        noise = self.rng.normal(size=(*shown.shape[:-1], self.extra))
        return np.concatenate([shown, noise], axis=-1)


def run(task, steps, seed, disguise):
    env = Disguised(gym.make(task), disguise, seed) if disguise else gym.make(task)
    protocol = krl.envs.PROTOCOLS.get(task)
    started = time.perf_counter()
    policy = krl.train(env, steps, protocol.discount if protocol else 0.99, seed)
    seconds = time.perf_counter() - started
    alarmed = bool(policy.info["problems"])
    if protocol:
        acts = (lambda states: policy(env.observation(states))) if disguise else policy
        return krl.envs.score(acts, task, seed=seed).mean, seconds, alarmed
    return krl.evaluate(policy, env, 100, seed).mean, seconds, alarmed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*")
    parser.add_argument("--disguise", choices=["mixed", "noisy"])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--first-seed", type=int, default=10)
    parser.add_argument("--steps", type=int, help="in place of each row's own")
    options = parser.parse_args()
    krl.train("CartPole-v1", 1000)  # compile
    print("| Task | Steps | Threshold | Scores | Met | Median seconds | With problems |")
    print("|---|--:|--:|---|--:|--:|--:|")
    for task, steps, threshold in ROWS:
        name = task.removeprefix("kernelrl/").rpartition("-")[0]
        if options.rows and not {name, f"{name}:{steps}"} & set(options.rows):
            continue
        steps = options.steps or steps * (2 if options.disguise else 1)
        threshold = threshold or 0.95 * gym.spec(task).entry_point.best_return()
        seeds = range(options.first_seed, options.first_seed + options.seeds)
        scores, seconds, alarms = np.transpose(
            [run(task, steps, s, options.disguise) for s in seeds]
        )
        listed = ", ".join(f"{score:.4g}" for score in scores)
        met = f"{(scores >= threshold).sum()} of {len(scores)}"
        cells = name, f"{steps:,}", f"{threshold:.4g}", listed, met, f"{np.median(seconds):.1f}"
        print("|", " | ".join(cells), f"| {alarms.sum():.0f} |", flush=True)


if __name__ == "__main__":
    main()
