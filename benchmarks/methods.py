"""The papers' algorithms beside the defaults, with no setting given: the table of docs/choosing.md.

    python benchmarks/methods.py [TASK ...] [--methods kbsf train ...] [--seeds 2] [--first-seed 20]

`fit` gets 8,000 random steps and `train` takes as many; the cell is the return of fresh episodes.
For `solve` it is the cost above a reference, value iteration on a fine grid. Each cell has the mean
and the worst of the seeds, and a ! for each run that reported a problem. A TASK may be any
Gymnasium id. Times are CPU seconds, so run it with NUMBA_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1.
"""

import argparse
import time
import warnings
from functools import cache

import numpy as np
import online  # noqa: F401  It registers the battery and the reservoir.
from references import TASKS, Grid
from solve import REFERENCES, SYSTEMS

import kernelrl as krl

STEPS, EPISODES = 8000, 100
METHODS = [
    *(("fit", method) for method in (None, "kbrl", "kbsf")),
    *(("train", method) for method in (None, "ikbsf", "ctgp")),
    *(("solve", method) for method in (None, "ctgp", "ctkf", "gptd", "dtkf")),
]
#: For a force on x' = v: v', the ranges of x, v and the force, the cost rate and its discount.
OSCILLATORS = {
    "van_der_pol": ("(1 - x**2)*v - x + force", (3, 3, 1.5), "x**2 + v**2 + 0.1*force**2", 0.1),
    "duffing": ("x - x**3 - 0.1*v + force", (2.5, 4, 3), "x**2 + 0.2*v**2 + 0.5*force**2", 0.2),
}
STARTS = [(2, 0), (-1, 2), (0, -2), (1, 1), (-2, -1), (0.5, 0)]
DEFAULT_TASKS = ["kernelrl/PuddleWorld-v0", "Battery-v0", "Reservoir-v0", "docking", *OSCILLATORS]


@cache
def equations(name):
    """Return a system, its starts, the length of a run and the reference cost."""
    if name in TASKS:
        return krl.read_system(SYSTEMS / f"{name}.toml"), *TASKS[name], REFERENCES[name]
    rate, (x, v, force), cost, discount_rate = OSCILLATORS[name]
    states = {"x": {"range": [-x, x], "rate": "v"}, "v": {"range": [-v, v], "rate": rate}}
    system = krl.System(
        states, {"force": [-force, force]}, cost, sample_time=0.02, discount_rate=discount_rate
    )
    reference = krl.simulate(system, Grid(system, 201, 31, 0.06, 1e-4), STARTS, 15, batched=True)
    return system, STARTS, 15, reference.cost


def timed(entry, *arguments, **options):
    clock = time.process_time()
    return getattr(krl, entry)(*arguments, **options), time.process_time() - clock


def run(entry, method, task, seed):
    """Return the score, the seconds and whether a problem was reported."""
    if entry == "solve":
        system, starts, duration, reference = equations(task)
        agent, seconds = timed(entry, system, seed=seed, method=method)
        runs = krl.simulate(system, agent, starts, duration)
        score = runs.cost / reference - 1 if system.noisy or not runs.violation else np.inf
    else:
        source = [krl.collect(task, steps=STEPS, seed=seed)] if entry == "fit" else [task, STEPS]
        agent, seconds = timed(entry, *source, seed=seed, method=method)
        if task in krl.envs.PROTOCOLS:
            score = krl.envs.score(agent, task, seed=seed + 1).mean
        else:
            score = krl.evaluate(agent, task, EPISODES, seed).mean
    return score, seconds, bool(agent.info["problems"])


def cell(entry, results):
    scores, _, alarms = np.transpose(results)
    if entry == "solve":
        return f"{scores.mean():+.1%} ({scores.max():+.1%})" + "!" * int(alarms.sum())
    return f"{scores.mean():.3g} ({scores.min():.3g})" + "!" * int(alarms.sum())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=DEFAULT_TASKS)
    parser.add_argument("--methods", nargs="+", help="their names; an entry point's is its default")
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--first-seed", type=int, default=20)
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    print("| Call | `method` |", " | ".join(options.tasks), "| Seconds |")
    print("|---|---|" + "--:|" * (len(options.tasks) + 1))
    for entry, method in METHODS:
        tasks = [t for t in options.tasks if (t in TASKS or t in OSCILLATORS) == (entry == "solve")]
        if tasks and (not options.methods or (method or entry) in options.methods):
            results = {task: [run(entry, method, task, seed) for seed in seeds] for task in tasks}
            cells = [cell(entry, results[task]) if task in tasks else "" for task in options.tasks]
            seconds = np.median([row[1] for rows in results.values() for row in rows])
            row = f"`{entry}`", method or "default", *cells, f"{seconds:.1f}"
            print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main()
