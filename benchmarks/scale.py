"""Time `fit` on long logs of a noisy six-dimensional task, streamed and on Dask.

    python benchmarks/scale.py 1e6 1e7 1e8     # time, memory and the model's error at each size
    python benchmarks/scale.py --dask 1e8      # two one-thread workers against one
    python benchmarks/scale.py --csv 1e6       # `kernelrl fit`, from one CSV file to a saved policy

Each fit runs in a fresh process, after a small one has compiled the loops. A Parquet log takes
about 26 bytes of disk a row, in the temporary folder or in --folder. The targets are 500,000
transitions a second at 1e8 rows and under 1 GB, with an error that keeps falling; 1.7 times the
speed with two workers; and 15 s and 1 GB for 1e6 rows of CSV.
"""

import argparse
import json
import multiprocessing
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

LENGTH, SHARD, WARM_UP = 200, 500_000, 200_000
STEP, NOISE = 0.1, 0.1
PUSHES = np.array([-1.0, 0.0, 1.0])
REWARD = "-(obs_0**2 + obs_1**2 + obs_2**2)"


def mean_move(states, actions):
    """Three damped pendulums in a row, joined by springs. The action pushes the first."""
    angles, speeds = states[:, :3], states[:, 3:]
    pulls = np.diff(angles, axis=1, prepend=angles[:, :1], append=angles[:, -1:])
    forces = np.diff(pulls, axis=1) - np.sin(angles) - 0.5 * angles - 0.6 * speeds
    forces[:, 0] += PUSHES[actions]
    return STEP * np.hstack([speeds, forces])


def episodes(count, rng, policy=None):
    """Return the states, actions and rewards (count, LENGTH, ...), by default of random actions."""
    states = np.empty((LENGTH, count, 6), np.float32)
    actions = rng.integers(3, size=(LENGTH, count))
    state = rng.normal(0, 0.6, (count, 6))
    for step in range(LENGTH):
        states[step] = state
        if policy is not None:
            actions[step] = policy(state)
        state = state + mean_move(state, actions[step]) + NOISE * rng.standard_normal((count, 6))
    rewards = -(states[..., :3] ** 2).sum(axis=2)
    return states.swapaxes(0, 1), actions.T, rewards.T


def write_shard(path, index, rows):
    import pyarrow as pa
    from pyarrow import csv, parquet

    states, actions, _ = episodes(rows // LENGTH, np.random.default_rng(index))
    steps = np.arange(actions.size)
    columns = {f"obs_{j}": states[..., j].ravel() for j in range(6)}
    columns |= {"action": actions.ravel(), "episode": (index * SHARD + steps) // LENGTH}
    table = pa.table(columns | {"step": steps % LENGTH})
    if path.suffix == ".csv":
        csv.write_csv(table, path)
    else:
        parquet.write_table(table, path, row_group_size=2**16, use_dictionary=["action", "step"])


def in_fresh_processes(function, *arguments, processes=1):
    """Map a function. A child's peak memory starts from its parent's, so this one stays small."""
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        return list(pool.map(function, *arguments))


def write_log(folder, rows):
    """Return the shards of a log. Longer logs reuse those of shorter ones."""
    sizes = [min(SHARD, rows - start) for start in range(0, rows, SHARD)]
    paths = [folder / f"part{i}-{size}.parquet" for i, size in enumerate(sizes)]
    if new := [(path, i, sizes[i]) for i, path in enumerate(paths) if not path.exists()]:
        in_fresh_processes(write_shard, *zip(*new, strict=True), processes=None)
    return paths


def measure(paths, scheduler=None):
    """Fit, and then score the policy and the models that it was planned on."""
    import kernelrl as krl
    from kernelrl.solvers.policy_search.planner import Planner

    # A policy does not keep its models, so the planner is caught as it makes the policy.
    fit, planners, publish = krl.fit, [], Planner.policy
    Planner.policy = lambda planner, *a, **k: planners.append(planner) or publish(planner, *a, **k)
    start = time.perf_counter()
    policy = fit(paths, reward=REWARD, scheduler=scheduler, verbose=False)
    seconds = time.perf_counter() - start
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    rng, whitening = np.random.default_rng(2**31), planners[0].whitening
    states, actions, _ = episodes(200, rng)
    states, actions = states.reshape(-1, 6).astype(float), actions.ravel()
    truth = krl.Transitions(states, actions, 0 * actions, states + mean_move(states, actions))
    samples = whitening.samples(truth)
    models, regressors = planners[0].ensemble.models, samples.regressors()
    draws = [model.dynamics.function(regressors)[:, :6] for model in models]
    # The second half of the draws mirrors the first about their models' means.
    misses = (
        np.mean(np.split(np.array(draws), 2), axis=0) - samples.increments
    ) @ whitening.inverse
    return {
        "transitions": policy.info["transitions"],
        "seconds": seconds,
        "memory": memory,
        "error": float(np.sqrt(np.mean(np.square(misses))) / NOISE),
        "return": float(episodes(2000, rng, policy)[2].sum(axis=1).mean()),
    }


def streamed(folder, sizes):
    print("| Transitions | Time | A second | Peak memory | Model's error | Return |")
    print("|--:|--:|--:|--:|--:|--:|")
    for rows in sizes:
        (run,) = in_fresh_processes(measure, [write_log(folder, rows)])
        print(
            f"| {run['transitions']:,} | {run['seconds']:.1f} s | "
            f"{run['transitions'] / run['seconds']:,.0f} | {run['memory']:.0f} MB | "
            f"{run['error']:.4f} | {run['return']:.1f} |",
            flush=True,
        )


@contextmanager
def cluster(folder, workers):
    """Start `dask scheduler` and one-thread workers on loopback, and yield the address."""
    from distributed import Client

    with tempfile.TemporaryDirectory(dir=folder) as scratch, ExitStack() as running:
        file = Path(scratch) / "scheduler.json"
        shared = ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard"]
        commands = [["scheduler", "--port", "0"]]
        commands += [["worker", "--nthreads", "1", "--local-directory", scratch]] * workers
        for command in commands:
            line = [sys.executable, "-m", "dask", *command, *shared, "--scheduler-file", file]
            process = running.enter_context(subprocess.Popen(line, stderr=subprocess.DEVNULL))
            running.callback(process.terminate)
        with Client(scheduler_file=str(file), timeout=60) as client:
            client.wait_for_workers(workers, timeout=60)
        yield json.loads(file.read_text())["address"]


def distributed(folder, sizes):
    print(
        "| Transitions | One worker | Two workers | Speed-up | Same result |\n|--:|--:|--:|--:|---|"
    )
    for rows in sizes:
        paths, runs = write_log(folder, rows), []
        for workers in (1, 2):
            with cluster(folder, workers) as address:
                in_fresh_processes(measure, [write_log(folder, WARM_UP) + paths[:1]], [address])
                runs += in_fresh_processes(measure, [paths], [address])
        one, two = runs
        same = all(one[name] == two[name] for name in ("error", "return"))
        print(
            f"| {one['transitions']:,} | {one['seconds']:.1f} s | {two['seconds']:.1f} s | "
            f"{one['seconds'] / two['seconds']:.2f} | {'yes' if same else 'no'} |",
            flush=True,
        )


def run_command(path):
    line = ["fit", path, "--reward", REWARD, "-o", path.with_suffix(".krl")]
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "kernelrl", *line], check=True, capture_output=True)
    memory = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024
    return time.perf_counter() - start, memory


def from_csv(folder, sizes):
    print("| Rows | File | Time | Peak memory |\n|--:|--:|--:|--:|")
    for rows in sizes:
        path = folder / "log.csv"
        in_fresh_processes(write_shard, [path], [0], [rows])
        [(seconds, memory)] = in_fresh_processes(run_command, [path])
        size = path.stat().st_size / 2**20
        print(f"| {rows:,} | {size:.0f} MB | {seconds:.1f} s | {memory:.0f} MB |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sizes", nargs="+", type=lambda text: int(float(text)), help="rows")
    parser.add_argument("--folder", help="where to put the temporary logs")
    parser.add_argument("--dask", dest="table", action="store_const", const=distributed)
    parser.add_argument("--csv", dest="table", action="store_const", const=from_csv)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        in_fresh_processes(measure, [write_log(Path(folder), WARM_UP)])
        (arguments.table or streamed)(Path(folder), arguments.sizes)


if __name__ == "__main__":
    main()
