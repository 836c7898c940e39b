"""Fixtures for tests that need a process of their own, or read many logs."""

import gc
import os
import subprocess
import sys
from functools import cache
from textwrap import dedent

import duckdb
import pytest

gc.set_threshold(100_000, 50, 100)  # Compiling makes many objects, which are slow to search.

_PRELUDE = """
import resource, time
import numpy as np
import kernelrl as krl

resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))

def refused(call, *words):
    for attempt in range(2):  # The first also pays for imports and compiling.
        started = time.process_time()
        try:
            call()
        except krl.InputError as error:
            message = str(error)
        else:
            raise AssertionError(f"Not refused: {words}")
    assert time.process_time() - started < 1, f"Slow to say: {message}"
    assert all(word in message for word in words), message
"""


@cache
def _database(*settings, connect=duckdb.connect):
    return connect(config=dict(settings))


@pytest.fixture
def one_database(monkeypatch):
    """Connect to a database that is already open. Starting one is much of a small log's time."""
    monkeypatch.setattr(duckdb, "connect", lambda config: _database(*config.items()).cursor())


@pytest.fixture
def capped(tmp_path):
    """Run code in a process that may allocate 1 GiB, in `tmp_path`, and return what it prints.

    The code has `np`, `krl` and `refused(call, *words)`, which checks that `call()` raises an
    `InputError` with all those words, within a second of CPU time.
    """
    if sys.platform != "linux":
        pytest.skip("Only Linux enforces a cap on memory.")

    def run(code):
        threads = {"OPENBLAS_NUM_THREADS": "1", "NUMBA_NUM_THREADS": "1"}  # Each reserves memory.
        line = [sys.executable, "-c", _PRELUDE + dedent(code)]
        done = subprocess.run(
            line, capture_output=True, text=True, cwd=tmp_path, env=os.environ | threads
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run
