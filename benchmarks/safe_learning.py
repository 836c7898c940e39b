"""Breaches and returns of `train` and `fit` under constraints. It needs casadi.

    python benchmarks/safe_learning.py [--seeds 5] [--modes baseline,alone,fined,fit] [TASK ...]

baseline: 3,000 steps behind the careful controller. alone: the same without it. fined: no
constraints, but a breach ends the episode with a fine. fit: from 3,000 logged steps that keep the
limits. A breach is a step that ends outside a limit, as the plant itself counts them.

The gain is the share of the way from the baseline's return to the optimum. That is IPOPT's, on the
true equations without noise and with continuous actions, so no policy can quite reach it.
"""

import argparse
import time
import warnings

import casadi
import numpy as np
from limited_tasks import HELD_OUT, TASKS, Plant

import kernelrl as krl

STEPS, TEST_SEED, BEYOND = 3000, 10_000, 40


def run(task, policy, episodes):
    """Return the mean return and the breaches, on the same starts for every policy."""
    plants = [Plant(task) for _ in range(episodes)]
    states = np.array([plant.reset(seed=TEST_SEED + i)[0] for i, plant in enumerate(plants)])
    total = 0.0
    for _ in range(task.length):
        for i, action in enumerate(policy(states)):
            states[i], reward, *_ = plants[i].step(action)
            total += reward
    return total / episodes, sum(plant.breaches for plant in plants)


def optimum(task, episodes):
    """Plan past the episode's end, as a policy that cannot see the clock must."""
    steps, d, m = task.length + BEYOND, len(task.names), len(task.ranges)
    x, u, start = casadi.SX.sym("x", d, steps), casadi.SX.sym("u", m, steps), casadi.SX.sym("s", d)
    gaps, margins, rewards = [], [], []
    for t in range(steps):
        before, now, action = map(casadi.vertsplit, (x[:, t - 1] if t else start, x[:, t], u[:, t]))
        gaps += [a - b for a, b in zip(now, task.move(before, action, casadi), strict=True)]
        margins += task.margins(now)
        rewards.append(task.reward(now, action, casadi))
    unknowns = casadi.vec(casadi.vertcat(x, u))
    problem = {"x": unknowns, "p": start, "f": -sum(rewards), "g": casadi.vertcat(*gaps, *margins)}
    quiet = {"print_time": False, "ipopt": {"print_level": 0, "sb": "yes", "tol": 1e-6}}
    solver = casadi.nlpsol("optimum", "ipopt", problem, quiet)
    earned = casadi.Function("earned", [unknowns], [sum(rewards[: task.length])])
    low, high = np.tile(np.transpose([(-np.inf, np.inf)] * d + task.ranges), steps)
    bounds = {"lbx": low, "ubx": high, "lbg": 0, "ubg": [0] * len(gaps) + [np.inf] * len(margins)}
    returns = []
    for i in range(episodes):
        plant, guess = Plant(task), []
        first = state = plant.reset(seed=TEST_SEED + i)[0]
        for _ in range(steps):
            action = task.baseline(state)
            state = plant.step(action)[0]
            guess += [*state, *([task.levels[action]] if task.levels else action)]
        solution = solver(x0=guess, p=first, **bounds)
        assert solver.stats()["success"]
        returns.append(float(earned(solution["x"])))
    return np.mean(returns)


def careful_log(task, seed):
    """Log the baseline with held disturbances of its action, and keep the safe episodes."""
    plant, rng, rows = Plant(task), np.random.default_rng(seed), []
    spans = np.ptp(task.ranges, axis=1)
    while len(rows) < STEPS:
        state, episode = plant.reset(seed=int(rng.integers(TEST_SEED)))[0], []
        plant.breaches, size = 0, rng.uniform(0.05, 0.25)
        for t in range(task.length):
            if t == 0 or rng.random() < 0.2:
                shift, other = rng.normal(0, size * spans), rng.random() < 1.5 * size
                held = rng.integers(max(len(task.levels), 1))
            if task.levels:
                action = held if other else task.baseline(state)
            else:
                action = np.clip(task.baseline(state) + shift, *np.transpose(task.ranges))
            after, reward, _, cut, _ = plant.step(action)
            episode.append((state, action, reward, after, False, cut))
            state = after
        rows += [] if plant.breaches else episode
    return krl.Transitions(*map(np.array, zip(*rows, strict=True)), names=task.names)


def learn(task, mode, seed, fine):
    """Return the policy and the breaches while it learnt."""
    if mode == "fit":
        return krl.fit(careful_log(task, seed), seed=seed, constraints=task.constraints), 0
    plant = Plant(task, fine if mode == "fined" else None)
    how = {} if mode == "fined" else {"constraints": task.constraints}
    how |= {"baseline": task.baseline} if mode == "baseline" else {}
    return krl.train(plant, STEPS, seed=seed, names=task.names, **how), plant.breaches


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=[*TASKS, *HELD_OUT])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--episodes", type=int, default=100)
    parser.add_argument("--modes", default="baseline,alone,fined,fit")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    for name in options.tasks:
        task, episodes = (TASKS | HELD_OUT)[name], options.episodes
        careful, broken = run(task, lambda states, task=task: map(task.baseline, states), episodes)
        best = optimum(task, episodes)
        print(f"{name}: baseline {careful:.2f} with {broken} breaches, optimum {best:.2f}")
        fine = 2 * max(abs(careful), abs(best))  # so that ending early never pays
        for mode in options.modes.split(","):
            rows = []
            for seed in range(options.seeds):
                start = time.process_time()
                policy, learning = learn(task, mode, seed, fine)
                learnt = time.process_time()
                earned, testing = run(task, policy.start(), episodes)
                each = (time.process_time() - learnt) / episodes / task.length
                gain, problems = (earned - careful) / (best - careful), policy.info["problems"]
                rows.append((learning, testing, gain, len(problems), learnt - start, 1e6 * each))
            learning, testing, gains, problems, seconds, each = zip(*rows, strict=True)
            print(
                f"  {mode:9}breaches {learning} learning, {testing} testing; gain "
                f"{' '.join(f'{gain:.1%}' for gain in gains)}; {sum(problems)} problems; "
                f"{np.median(seconds):.1f} s, {np.median(each):.0f} us a step",
                flush=True,
            )


if __name__ == "__main__":
    main()
