"""The cases of performance.py that start from samples: entry points, estimators, readers and files.

All use one plant, on which nothing was tuned: four leaking tanks in a row, and a pump that is off
or feeds the first or the third.
"""

# ruff: noqa: E501  The table of cases has one a line.

from functools import cache, partial

import gymnasium
import numpy as np

import kernelrl as krl

LENGTH, TANKS, TARGET = 100, 4, 0.5
FEEDS = np.array([[0, 0, 0, 0], [1.0, 0, 0, 0], [0, 0, 1.0, 0]])
ENV = "performance_data:Tanks-v0"


def advance(levels, actions, rng):
    """Return the next levels and the rewards."""
    flows = 0.3 * np.sqrt(levels)
    rates = 0.6 * FEEDS[actions] - np.diff(flows, prepend=0.0)
    after = np.clip(levels + 0.25 * rates + rng.normal(0, 0.005, levels.shape), 0, 2)
    return after, -((after[..., 1::2] - TARGET) ** 2).sum(axis=-1)


class Tanks(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 2, (TANKS,), np.float64)
    action_space = gymnasium.spaces.Discrete(len(FEEDS))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.levels = self.np_random.random(TANKS)
        return self.levels, {}

    def step(self, action):
        self.levels, reward = advance(self.levels, action, self.np_random)
        return self.levels, float(reward), False, False, {}


gymnasium.register("Tanks-v0", Tanks, max_episode_steps=LENGTH)


def log(size, seed=0):
    """Return whole episodes of random actions."""
    rng, count = np.random.default_rng(seed), size // LENGTH
    actions, rewards = rng.integers(len(FEEDS), size=(count, LENGTH)), np.empty((count, LENGTH))
    levels = rng.random((count, LENGTH + 1, TANKS))
    for t in range(LENGTH):
        levels[:, t + 1], rewards[:, t] = advance(levels[:, t], actions[:, t], rng)
    states, ends = levels[:, :-1].reshape(-1, TANKS), levels[:, 1:].reshape(-1, TANKS)
    return krl.Transitions(states, actions.ravel(), rewards.ravel(), ends)


def log_file(size, folder, suffix=".csv", seed=0):
    path = folder / f"log{suffix}"
    krl.write_transitions(log(size, seed), path)
    return path


def steps_file(size, folder, suffix):
    """Write a row for each step, as other programs do: vectors in cells, and no next state."""
    import pandas

    data, path = log(size), folder / f"steps{suffix}"
    columns = {"episode": data.episodes, "action": data.actions, "reward": data.rewards}
    vectors = pandas.DataFrame(columns | {"obs": data.states.tolist()})
    if suffix == ".csv":
        vectors.to_csv(path, index=False)
    elif suffix == ".jsonl":
        vectors.to_json(path, orient="records", lines=True)
    else:
        levels = {f"obs_{j}": level for j, level in enumerate(data.states.T)}
        pandas.DataFrame(columns | levels).to_excel(path, index=False)
    return path


@cache
def policy():
    return krl.fit(log(5000))


def policy_file(folder):
    policy().save(folder / "policy.krl")
    return folder / "policy.krl"


def kbrl(**options):
    return krl.KBRL(krl.kernels.Gaussian(0.1), 0.95, **options)


def kbsf(count, **options):
    return krl.KBSF(count, krl.kernels.Gaussian(0.1), discount=0.95, **options)


additive = partial(kbsf, 2000, neighbors=(8, 6), additive=True)


def fitting(make):
    return lambda size, _: partial(make().fit, log(size))


def predicting(make, samples):
    return lambda size, _: partial(make().fit(log(samples)).predict, log(size, 1).states)


def folding(size, _):
    model, data = additive().fit(log(20_000, 1)), log(size)
    chunks = [data[first : first + 10_000] for first in range(0, size, 10_000)]
    return lambda: [model.partial_fit(chunk, solve=False) for chunk in chunks][-1].solve()


def reading(write, suffix):
    return lambda size, at: partial(krl.read_transitions, write(size, at, suffix), verbose=False)


def writing(suffix):
    return lambda size, at: partial(krl.write_transitions, log(size), at / f"log{suffix}")


def keeper(size):
    """Return a policy that holds all of `size` samples."""
    return kbsf(100, neighbors=(8, 6), act="samples").fit(log(size)).policy_


def loading(size, folder):
    keeper(size).save(folder / "policy.krl")
    return partial(krl.load, folder / "policy.krl")


def export_command(size, folder):
    keeper(size).save(folder / "policy.krl")
    return ["export", folder / "policy.krl"]


def kernel_sum(size, _):
    centres = log(10_000)
    return partial(
        krl.kernels.Gaussian(0.1).apply, log(size).states, centres.states, centres.rewards
    )


def bounding(size, _):
    data = log(size)
    return partial(krl.error_bounds, kbsf(100).fit(data), data)


# fmt: off
CASES = [
    ("`train`", "steps", 4000, lambda n, _: partial(krl.train, ENV, n)),
    ("`kernelrl train`", "steps", 4000, lambda n, at: ["train", ENV, "--steps", n, "-o", at / "p.krl"]),
    ("`fit`", "rows", 10_000, lambda n, _: partial(krl.fit, log(n))),
    ("`fit`, a long Parquet log", "rows", 300_000, lambda n, at: partial(krl.fit, log_file(n, at, ".parquet"), verbose=False)),
    ("`kernelrl fit`", "rows", 10_000, lambda n, at: ["fit", log_file(n, at), "-o", at / "p.krl"]),
    ("`estimate`", "rows", 10_000, lambda n, _: partial(krl.estimate, policy(), log(n, 1))),
    ("`kernelrl evaluate` on a log", "rows", 10_000, lambda n, at: ["evaluate", policy_file(at), log_file(n, at, seed=1)]),
    ("`evaluate`", "episodes", 100, lambda n, _: partial(krl.evaluate, policy(), ENV, n)),
    ("`kernelrl evaluate`", "episodes", 100, lambda n, at: ["evaluate", policy_file(at), ENV, "--episodes", n]),
    ("`collect`", "steps", 10_000, lambda n, _: partial(krl.collect, ENV, steps=n)),
    ("`kernelrl collect`", "steps", 10_000, lambda n, at: ["collect", ENV, "--steps", n, "-o", at / "log.csv"]),
    ("`policy(states)`", "states", 100_000, lambda n, _: partial(policy(), log(n, 1).states)),
    ("`policy.q_values`", "states", 100_000, lambda n, _: partial(policy().q_values, log(n, 1).states)),
    ("`policy.support`", "states", 100_000, lambda n, _: partial(policy().support, log(n, 1).states)),
    ("`Kernel.apply`, 10,000 centres", "points", 10_000, kernel_sum),
    ("`KBRL.fit`, exact", "samples", 1000, fitting(kbrl)),
    ("`KBRL.fit`, 8 neighbours", "samples", 10_000, fitting(partial(kbrl, neighbors=8))),
    ("`KBRL.predict`, 2,000 samples", "states", 100_000, predicting(kbrl, 2000)),
    ("`KBSF.fit`, dense, 300 representatives", "samples", 100_000, fitting(partial(kbsf, 300))),
    ("`KBSF.fit`, sparse, 2,000", "samples", 100_000, fitting(partial(kbsf, 2000, neighbors=(8, 6)))),
    ("`KBSF.fit`, additive, 2,000", "samples", 100_000, fitting(additive)),
    ("`KBSF.partial_fit`, additive, 10,000 a call", "samples", 100_000, folding),
    ("`KBSF.predict`, additive", "states", 100_000, predicting(additive, 20_000)),
    ("`error_bounds`, 100 representatives", "samples", 500, bounding),
    ("`read_transitions`, CSV", "rows", 100_000, reading(log_file, ".csv")),
    ("`read_transitions`, CSV with vectors in cells", "rows", 100_000, reading(steps_file, ".csv")),
    ("`read_transitions`, JSON Lines", "rows", 100_000, reading(steps_file, ".jsonl")),
    ("`read_transitions`, Parquet", "rows", 100_000, reading(log_file, ".parquet")),
    ("`read_transitions`, .npz", "rows", 100_000, reading(log_file, ".npz")),
    ("`read_transitions`, Excel", "rows", 5000, reading(steps_file, ".xlsx")),
    ("`kernelrl fit --dry-run`, CSV", "rows", 100_000, lambda n, at: ["fit", log_file(n, at), "--dry-run"]),
    ("`write_transitions`, CSV", "rows", 100_000, writing(".csv")),
    ("`write_transitions`, Parquet", "rows", 100_000, writing(".parquet")),
    ("`policy.save`", "samples held", 100_000, lambda n, at: partial(keeper(n).save, at / "p.krl")),
    ("`load`, a policy", "samples held", 100_000, loading),
    ("`policy.export`", "samples held", 5000, lambda n, at: partial(keeper(n).export, at / "p.c")),
    ("`kernelrl export`, a policy", "samples held", 5000, export_command),
    ("`report` in an environment", "episodes", 50, lambda n, _: partial(krl.report, policy(), ENV, episodes=n)),
    ("`kernelrl report` on a log", "rows", 10_000, lambda n, at: ["report", policy_file(at), log_file(n, at, seed=1), "-o", at / "r.html"]),
]
# fmt: on
