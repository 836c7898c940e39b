"""Time to a threshold, beside stable-baselines3 on RL Zoo's tuned settings.

    NUMBA_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 python benchmarks/deep_rl.py [TASK ...]

Both sides get one thread and are timed by the CPU time that they use. A run ends when the
greedy mean of 20 episodes first passes the threshold. Time in the simulator and in those checks is
subtracted; compiling and imports are not timed. The peer is its fastest algorithm on each task. A
run that never passes counts as infinite. Figures are medians of five seeds. It needs sb3-contrib
and gymnasium[box2d].
"""

import contextlib
import sys
import time

import gymnasium as gym
import numpy as np
import torch
from sb3_contrib import ARS, TRPO
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import kernelrl as krl

THRESHOLDS = {
    "CartPole-v1": 475,
    "Acrobot-v1": -100,
    "MountainCar-v0": -110,
    "Pendulum-v1": -200,
    "LunarLander-v3": 200,
}
PPO_PENDULUM = {"gamma": 0.9, "learning_rate": 1e-3, "use_sde": True, "sde_sample_freq": 4}
PPO_LANDER = {"gae_lambda": 0.98, "gamma": 0.999, "n_epochs": 4, "ent_coef": 0.01}
PEERS = {  # algorithm, environments, whether normalised, most steps, settings
    "CartPole-v1": (ARS, 1, False, 50_000, {"n_delta": 2}),
    "Acrobot-v1": (PPO, 16, True, 10**6, {"n_steps": 256, "gae_lambda": 0.94, "n_epochs": 4}),
    "MountainCar-v0": (TRPO, 2, True, 10**5, {"n_steps": 1024, "n_critic_updates": 20}),
    "Pendulum-v1": (PPO, 4, False, 10**5, {"n_steps": 1024, **PPO_PENDULUM}),
    "LunarLander-v3": (PPO, 16, False, 10**6, {"n_steps": 1024, **PPO_LANDER}),
}
BUDGETS = {"LunarLander-v3": 250_000}
SEEDS = range(10, 15)


class Race:
    """A clock that stops for the simulator and for the checks."""

    def __init__(self, task):
        self.task, self.excused, self.steps = task, 0.0, 0
        self.result = np.inf, np.inf
        self.started = time.process_time()

    def env(self):
        race = self

        class Excused(gym.Wrapper):
            def step(self, action):
                race.steps += 1
                return race.excuse(self.env.step, action)

            def reset(self, **options):
                return race.excuse(self.env.reset, **options)

        return Excused(self.excuse(gym.make, self.task))

    def excuse(self, call, *arguments, **options):
        started = time.process_time()
        result = call(*arguments, **options)
        self.excused += time.process_time() - started
        return result

    def goes_on(self, act):
        if self.excuse(self.mean_return, act) >= THRESHOLDS[self.task]:
            now = time.process_time() - self.started - self.excused, self.steps
            self.result = min(self.result, now)
        return self.result[0] == np.inf

    def mean_return(self, act):
        envs = gym.make_vec(self.task, 20, vectorization_mode="sync")
        states, running, total = envs.reset(seed=10**6)[0], np.ones(20, dtype=bool), 0.0
        while running.any():
            states, rewards, terminated, truncated, _ = envs.step(act(states))
            total += rewards @ running
            running &= ~(terminated | truncated)
        return total / 20


def ours(task, seed):
    race = Race(task)
    steps = BUDGETS.get(task, 20_000)
    krl.train(race.env(), steps, seed=seed, callback=lambda round: race.goes_on(round.policy))
    return race.result


def theirs(task, seed):
    algorithm, count, normalised, steps, settings = PEERS[task]
    race = Race(task)
    envs = DummyVecEnv([race.env] * count)
    envs = VecNormalize(envs) if normalised else envs
    model = algorithm(
        "LinearPolicy" if algorithm is ARS else "MlpPolicy", envs, seed=seed, **settings
    )

    def act(states):
        return model.predict(
            envs.normalize_obs(states) if normalised else states, deterministic=True
        )[0]

    class Passed(Exception):
        pass

    class Check(BaseCallback):
        def _on_rollout_start(self):  # that is, after every update
            if race.steps and not race.goes_on(act):
                raise Passed

        def _on_step(self):
            return True

    with contextlib.suppress(Passed):
        model.learn(steps, callback=Check())
    return race.result


def main():
    torch.set_num_threads(1)
    krl.train("CartPole-v1", 1000)
    PPO("MlpPolicy", "CartPole-v1", n_steps=64).learn(64)
    print("| Task | Peer | Its seconds | Its steps | Our seconds | Our steps | Times faster |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for task in sys.argv[1:] or THRESHOLDS:
        runs = np.array([[theirs(task, seed), ours(task, seed)] for seed in SEEDS])
        print(task, runs.round(2).tolist(), file=sys.stderr)
        (slow, many), (fast, few) = np.median(runs, axis=0)
        cells = f"{slow:.2f} | {many:,.0f} | {fast:.2f} | {few:,.0f} | {slow / fast:.1f}"
        print(f"| {task} | {PEERS[task][0].__name__} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
