"""Time a step of each task through Gymnasium, and score the yardstick policies."""

import time

import gymnasium as gym
import numpy as np

from kernelrl.envs import PROTOCOLS, score, tuned_lqr

STEPS = 10_000


def microseconds_per_step(env: gym.Env) -> float:
    """Return the best of three runs of random actions, resets included."""
    env.action_space.seed(0)
    actions, times = [env.action_space.sample() for _ in range(STEPS)], []
    env.reset(seed=0)
    for _ in range(3):
        start = time.perf_counter()
        for action in actions:
            if any(env.step(action)[2:4]):
                env.reset()
        times.append(time.perf_counter() - start)
    return min(times) / STEPS * 1e6


def random_score(env: gym.Env) -> float:
    env.action_space.seed(0)
    return score(lambda states: np.array([env.action_space.sample() for _ in states]), env).mean


def main() -> None:
    print(f"{'CartPole-v1':40}{microseconds_per_step(gym.make('CartPole-v1')):6.1f} µs")
    for name, protocol in PROTOCOLS.items():
        env = gym.make(name)
        line = f"{name:40}{microseconds_per_step(env):6.1f} µs  {protocol.measure}: "
        line += f"random {random_score(env):.3g}"
        if protocol.measure == "success":
            line += f", tuned LQR {score(tuned_lqr(env), env).mean:.3f}"
        print(line)


if __name__ == "__main__":
    main()
