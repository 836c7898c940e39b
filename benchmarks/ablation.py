"""What `train` scores without each of its special rules.

    python benchmarks/ablation.py [RULE ...] [--seeds 3] [--first-seed 0]

Each rule is switched off by a patch, on the tasks that it can affect. Needs what suite.py does.
"""

import argparse
import warnings
from contextlib import ExitStack
from functools import cache
from unittest import mock

import numpy as np
import online
import suite

import kernelrl as krl

RULES = {  # what to replace, and the tasks with their steps
    "thresholds": (
        {"models.regression.thresholds._EXPLAINED": 2.0},
        {"CartPole-v1": 1_000, "MountainCar-v0": 10_000, "InvertedDoublePendulum-v5": 5_000},
    ),
    "endings": (
        {"models.regression.termination._APART": np.inf},
        {"LunarLander-v3": 50_000, "LunarLanderContinuous-v3": 50_000},
    ),
    "runaways": (
        {
            "solvers.policy_search.planner.non_divergent": lambda data: np.arange(len(data)),
            "api.rounds.lowest_decent_reward": lambda data: -np.inf,
        },
        {"Reacher-v5": 5_000, "Pendulum-v1": 1_500, "Reservoir-v0": 10_000},
    ),
}


def score(task, steps, seed):
    if task in suite.TUNED:
        return suite.run(suite.TUNED[task]._replace(steps=steps), seed)[0]
    return online.run(task, steps, seed, None)[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rules", nargs="*")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--first-seed", type=int, default=0)
    options, usual = parser.parse_args(), cache(score)
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    warnings.simplefilter("ignore", krl.ProblemWarning)
    print("| Rule | Task | Steps | With | Without |\n|---|---|--:|---|---|")
    for rule in options.rules or RULES:
        patches, tasks = RULES[rule]
        for task, steps in tasks.items():
            rows = [[usual(task, steps, seed) for seed in seeds]]
            with ExitStack() as stack:
                for name, value in patches.items():
                    stack.enter_context(mock.patch(f"kernelrl.{name}", value))
                rows.append([score(task, steps, seed) for seed in seeds])
            cells = (", ".join(f"{each:.4g}" for each in row) for row in rows)
            print(f"| {rule} | {task} | {steps:,} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
