"""How `train` does on other people's tasks, with one set of defaults.

    python benchmarks/suite.py [TASK ...] [--set-aside] [--seeds 5] [--first-seed 10]

No default was tuned on the tasks that are set aside, whose targets are this project's own.
A score is the mean return of fresh episodes. The seconds are CPU time without the simulator's.
Needs dm_control, mujoco and gymnasium[box2d].
"""

import argparse
import time
import warnings
from functools import partial
from typing import NamedTuple

import gymnasium as gym
import numpy as np
from other_tasks import ControlSuite, Delayed, EndsAtTheLimit, Noisy, seeing, winding_pendulum

import kernelrl as krl


class Task(NamedTuple):
    make: object
    steps: int
    target: float
    episodes: int = 50
    discount: float = 0.99


def control(name, steps, target):
    return {name: Task(partial(ControlSuite, name), steps, target, episodes=10)}


def gymnasium(name, steps, target, **more):
    return {name: Task(partial(gym.make, name), steps, target, **more)}


TUNED = {
    **gymnasium("Reacher-v5", 5_000, -3.9),
    **control("cartpole-swingup", 2_500, 840),
    **control("pendulum-swingup", 5_000, 780),
    **control("reacher-easy", 5_000, 900),
    **control("ball_in_cup-catch", 12_500, 900),
    **control("finger-spin", 12_500, 800),
    **gymnasium("LunarLander-v3", 50_000, 200),
    **gymnasium("LunarLanderContinuous-v3", 50_000, 200),
    **gymnasium("Hopper-v5", 50_000, 2_000, episodes=10),
    **gymnasium("Swimmer-v5", 50_000, 300, episodes=5, discount=0.999),
    **gymnasium("Taxi-v4", 50_000, 7),
    **gymnasium("HalfCheetah-v5", 20_000, 2_000, episodes=5),
    "CartPole-positions": Task(partial(seeing, "CartPole-v1", [0, 2]), 10_000, 475, episodes=20),
    "Pendulum-noisy": Task(partial(Noisy, "Pendulum-v1", 0.05), 5_000, -200),
    "Pendulum-delayed": Task(partial(Delayed, "Pendulum-v1", 2), 5_000, -250),
    "Pendulum-winding": Task(winding_pendulum, 3_000, -200),
    "Pendulum-ending": Task(partial(EndsAtTheLimit, "Pendulum-v1"), 3_000, -200),
}
SET_ASIDE = {
    **control("cartpole-balance", 2_500, 950),
    **control("cartpole-balance_sparse", 5_000, 950),
    **control("cartpole-swingup_sparse", 12_500, 700),
    **control("point_mass-easy", 12_500, 800),
    **control("reacher-hard", 12_500, 800),
    **control("finger-turn_easy", 12_500, 500),
    **control("acrobot-swingup", 12_500, 150),
    **gymnasium("Pusher-v5", 10_000, -35),
    "Acrobot-positions": Task(partial(seeing, "Acrobot-v1", [0, 1, 2, 3]), 10_000, -100),
    "MountainCar-position": Task(partial(seeing, "MountainCar-v0", [0]), 10_000, -110),
}


class Timed(gym.Wrapper):
    seconds = 0.0

    def step(self, action):
        started = time.process_time()
        result = self.env.step(action)
        self.seconds += time.process_time() - started
        return result


def run(task, seed):
    """Return the policy's score, the seconds that learning took, and the policy."""
    env, started = Timed(task.make()), time.process_time()
    with warnings.catch_warnings(action="ignore", category=krl.ProblemWarning):
        policy = krl.train(env, task.steps, task.discount, seed)
    seconds = time.process_time() - started - env.seconds
    return krl.evaluate(policy, env, task.episodes, seed).mean, seconds, policy


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*")
    parser.add_argument("--set-aside", action="store_true")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--first-seed", type=int, default=10)
    options = parser.parse_args()
    krl.train("Pendulum-v1", 1000)  # compile
    print("| Task | Steps | Target | Scores | Met | Median seconds | With problems |")
    print("|---|--:|--:|---|--:|--:|--:|")
    for name in options.tasks or (SET_ASIDE if options.set_aside else TUNED):
        task = (TUNED | SET_ASIDE)[name]
        seeds = range(options.first_seed, options.first_seed + options.seeds)
        scores, seconds, policies = zip(*(run(task, seed) for seed in seeds), strict=True)
        listed = ", ".join(f"{score:.4g}" for score in scores)
        met = f"{sum(score >= task.target for score in scores)} of {len(scores)}"
        alarms = sum(bool(policy.info["problems"]) for policy in policies)
        cells = name, f"{task.steps:,}", f"{task.target:g}", listed, met
        print("|", " | ".join(cells), f"| {np.median(seconds):.1f} | {alarms} |", flush=True)


if __name__ == "__main__":
    main()
