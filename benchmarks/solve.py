"""`solve` with its defaults: its cost against references, and its speed beside a regular grid.

    python benchmarks/solve.py quality      # targets: within 2% (cartpole and quadrotor: 5%)
    python benchmarks/solve.py linear       # target: within 1% of Riccati's cost
    python benchmarks/solve.py grid         # target: twice as fast to a cost of 3.0 on cartpole
    python benchmarks/solve.py references   # recomputes REFERENCES; needs `pip install casadi`

Times are CPU seconds, so run it with NUMBA_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1. They leave out
imports and Numba's one-off compiling, but not each system's own.
"""

import sys
import time
import warnings
from pathlib import Path

import numpy as np
from references import TASKS, Grid, optimal_cost
from scipy.linalg import solve_continuous_are

import kernelrl as krl
from kernelrl.models.symbolic import native

SYSTEMS = Path(__file__).parents[1] / "examples" / "systems"
GRIDS = {"pendulum": (301, 11, 0.04), "docking": (301, 11, 0.1), "gusty": (201, 11, 0.04)}
GRIDS["mountain_car"] = 301, 3, 1.0
REFERENCES = {"pendulum": 4.1899, "docking": 7.7163, "gusty": 5.4176, "mountain_car": 59.278}
REFERENCES |= {"cartpole": 2.5659, "levitation": 0.0066796, "obstacle": 8.0575, "quadrotor": 2.7988}
SEEDS = range(3)
TARGET, EFFORTS = 3.0, [0.2]


def timed_solve(system, **options):
    native._cached.cache_clear()  # so that each solve compiles its system anew
    clock = time.process_time()
    return krl.solve(system, **options), time.process_time() - clock


def quality():
    krl.solve(SYSTEMS / "docking.toml")
    print("system         reference   excess for each seed      violation   seconds   verdicts")
    for name, (starts, duration) in TASKS.items():
        system, reference = krl.read_system(SYSTEMS / f"{name}.toml"), REFERENCES[name]
        controllers, seconds = zip(*(timed_solve(system, seed=s) for s in SEEDS), strict=True)
        runs = [krl.simulate(system, c, starts, duration) for c in controllers]
        excesses = "".join(f"{run.cost / reference - 1:+8.2%}" for run in runs)
        figures = f"{max(run.violation for run in runs):13.1e}{np.median(seconds):10.1f}"
        verdicts = " ".join(c.info["verdict"] for c in controllers)
        print(f"{name:14}{reference:10.4g}{excesses}{figures}   {verdicts}", flush=True)


def linear():
    print("states   worst excess of a stable, an unstable and an undiscounted problem   seconds")
    for d in 2, 4, 6, 10:
        results = [
            _linear_case(d, s, *case) for s in SEEDS for case in ((-0.2, 0.1), (1, 0.3), (0.5, 0))
        ]
        excesses, seconds = np.transpose(results)
        print(f"{d:6}{excesses.max():+12.3%}{np.median(seconds):66.1f}", flush=True)


def _linear_case(d, seed, growth, rate):
    """The limits are wide enough that the optimum from these starts never meets them."""
    rng, m = np.random.default_rng([d, seed]), max(1, d // 3)
    A, B = rng.normal(size=(d, d)) / np.sqrt(d), rng.normal(size=(d, m))
    A += (growth - np.linalg.eigvals(A).real.max()) * np.eye(d)
    P = solve_continuous_are(A - rate / 2 * np.eye(d), B, np.eye(d), 0.1 * np.eye(m))
    starts = rng.uniform(-1, 1, (20, d))
    limit = 2 * np.abs(starts @ P @ B / 0.1).max()
    system = krl.System(
        {f"x{i}": (-2, 2) for i in range(d)},
        {f"u{i}": (-limit, limit) for i in range(m)},
        lambda x, u: x @ x + 0.1 * u @ u,
        dynamics=lambda x, u: A @ x + B @ u,
        sample_time=0.01,
        discount_rate=rate,
    )
    controller, seconds = timed_solve(system, seed=seed)
    cost = krl.simulate(system, controller, starts, 60).cost
    return cost / ((starts @ P) * starts).sum(axis=1).mean() - 1, seconds


def grid():
    """Each side is timed at the least setting that reaches the target without a violation.

    Both times cover all construction. Only `solve` builds a safety filter, so that is also timed
    alone, and both controllers are run from random states that the filter certifies.
    """
    system, (starts, duration) = krl.read_system(SYSTEMS / "cartpole.toml"), TASKS["cartpole"]
    krl.solve(SYSTEMS / "docking.toml", effort=0.1)
    native._cached.cache_clear()
    clock = time.process_time()
    guard = krl.SafetyFilter(system)
    print(f"{'the safety filter alone':44}{time.process_time() - clock:6.2f} s")
    others = system.sample(200)
    others = others[guard.certifies(others)]

    def show(label, controller, seconds):
        run = krl.simulate(system, controller, starts, duration, batched=True)
        broken = (krl.simulate(system, controller, others, 3, batched=True).violations > 0).sum()
        figures = f"{seconds:6.2f} s, cost {run.cost:.3f}, violation {run.violation:.2g}"
        print(f"{label:44}{figures}; {broken} of {len(others)} other runs violate", flush=True)
        return run.cost <= TARGET and run.violation == 0

    for effort in EFFORTS:
        for seed in SEEDS:
            show(
                f"solve, effort {effort}, seed {seed}",
                *timed_solve(system, seed=seed, effort=effort),
            )
    for points in range(18, 42):
        reached = False
        for levels, hold in (3, 0.1), (5, 0.1), (5, 0.15):
            clock = time.process_time()
            solution = Grid(system, points, levels, hold, tol=3e-2)
            label = f"grid of {points}^4, {levels} controls held for {hold}"
            reached |= show(label, solution, time.process_time() - clock)
        if reached:
            break


def references():
    """IPOPT starts from runs of several controllers, so that it tries each route that they take."""
    for name, (starts, duration) in TASKS.items():
        system = krl.read_system(SYSTEMS / f"{name}.toml")
        if name in GRIDS:
            solution = Grid(system, *GRIDS[name], tol=1e-4)
            run = krl.simulate(system, solution, starts, duration, batched=True)
            print(f"{name}: {run.cost:.5g} on a grid, violation {run.violation:.2g}", flush=True)
            continue
        runs = [krl.simulate(system, krl.solve(system, seed=s), starts, duration) for s in range(4)]
        guesses = [
            [(np.unwrap(r.states[i], axis=0), r.controls[i]) for r in runs]
            for i in range(len(starts))
        ]
        print(
            f"{name}: {np.mean(optimal_cost(system, guesses, duration)):.5g} by IPOPT", flush=True
        )


if __name__ == "__main__":
    warnings.simplefilter("ignore", krl.ConvergenceWarning)
    for part in sys.argv[1:] or ["quality", "linear", "grid"]:
        {"quality": quality, "linear": linear, "grid": grid, "references": references}[part]()
