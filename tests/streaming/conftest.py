"""Logs in shards, and a Dask cluster of real processes on loopback."""

import subprocess
import sys
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import kernelrl as krl


@pytest.fixture(scope="session")
def write_shards():
    def write(frame, folder, cuts=(), suffix=".parquet"):
        """Write the frame's rows as files that are cut at these rows, and return their glob."""
        for i, (start, stop) in enumerate(zip([0, *cuts], [*cuts, len(frame)], strict=True)):
            part, path = frame[start:stop], folder / f"part{i}{suffix}"
            if suffix == ".jsonl":
                part.to_json(path, orient="records", lines=True, double_precision=15)
            else:
                (part.to_parquet if suffix == ".parquet" else part.to_csv)(path, index=False)
        return str(folder / f"part*{suffix}")

    return write


@pytest.fixture(scope="session")
def fleet(tmp_path_factory, write_shards):
    """A noisy cart that ends by chance, in 150,000 rows whose episodes cross the shards' ends."""
    rng, count, length = np.random.default_rng(0), 3000, 50
    actions, states = rng.integers(-1, 2, (count, length)), np.empty((count, length, 2))
    state = rng.normal(size=(count, 2))
    for step in range(length):
        states[:, step] = state
        state = state + mean_move(state, actions[:, step]) + 0.1 * rng.normal(size=state.shape)
    columns = {"obs_0": states[..., 0], "obs_1": states[..., 1], "action": actions}
    columns |= {"reward": 3 - states[..., 0] ** 2, "terminated": np.zeros((count, length), bool)}
    columns["terminated"][::10, -1] = True
    columns["episode"], columns["step"] = np.indices((count, length))
    frame = pd.DataFrame({name: values.ravel() for name, values in columns.items()})
    cuts = [20_007, 20_010, *range(33_333, len(frame), 25_001)]
    glob = write_shards(frame, tmp_path_factory.mktemp("fleet"), cuts)
    data = krl.read_transitions(frame, verbose=False)
    return SimpleNamespace(glob=glob, frame=frame, data=data, mean_move=mean_move)


def mean_move(states, actions):
    return 0.2 * np.column_stack([states[:, 1], actions - np.sin(states[:, 0]) - states[:, 1]])


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """`dask scheduler` and two `dask worker` processes, with a client."""
    from distributed import Client

    folder = tmp_path_factory.mktemp("dask")
    file = str(folder / "scheduler.json")
    local = ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard"]
    with ExitStack() as running:

        def run(*command):
            line = [sys.executable, "-m", "dask", *command, *local, "--scheduler-file", file]
            process = running.enter_context(subprocess.Popen(line, cwd=folder))
            running.callback(process.kill)
            return process

        run("scheduler", "--port", "0")
        worker = "worker", "--nthreads", "1", "--no-nanny", "--local-directory", str(folder)
        workers = [run(*worker) for _ in range(2)]
        with Client(scheduler_file=file, timeout=120, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=120)
            yield SimpleNamespace(address=client.scheduler.address, client=client, workers=workers)
