"""How soon the command line answers, how long the first run compiles, and one call of a policy.

python benchmarks/startup.py
"""

import os
import subprocess
import sys
import tempfile
import time
import timeit

import numpy as np

import kernelrl as krl


def seconds(*arguments, **environment):
    started = time.perf_counter()
    command = [sys.executable, "-m", "kernelrl", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    if done.returncode > 1 or "Traceback" in done.stderr:  # 1 alone is a verdict of problems
        raise RuntimeError(done.stderr)
    return time.perf_counter() - started


with tempfile.TemporaryDirectory() as folder:
    shortest = "train", "CartPole-v1", "--steps", "300", "-o", f"{folder}/p.krl"
    print(f"--help: {np.median([seconds('--help') for _ in range(5)]):.2f} s")
    print(f"A 300-step train, first run ever: {seconds(*shortest, NUMBA_CACHE_DIR=folder):.1f} s")
    later = [seconds(*shortest, NUMBA_CACHE_DIR=folder) for _ in range(5)]
    print(f"The same, later runs: {np.median(later):.2f} s")

for task in "CartPole-v1", "Acrobot-v1", "Pendulum-v1":
    policy = krl.train(task, 10_000)
    state = policy.experience.states[100].astype(np.float32)
    calls = timeit.repeat("policy(state)", number=2000, repeat=5, globals=globals())
    print(f"policy(state) on {task}: {np.median(calls) / 2000 * 1e6:.1f} microseconds")
