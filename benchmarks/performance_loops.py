"""Time one step of each kind of agent's loop, in Python and in exported C, for docs/performance.md.

    python benchmarks/performance_loops.py        # needs cc and size

Each agent runs the dryer of performance_plants.py, and its readings are then replayed.
"""

import ctypes
import subprocess
import tempfile
import time
import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np
import performance_plants as dryer

import kernelrl as krl

SAMPLES = 1800
REPLAY = """
#include "p.h"
void replay(long n, const double *readings, double *actions)
{
    p_memory memory;
    p_start(&memory);
    for (long i = 0; i < n; i++) p_update(&memory, readings + i * P_STATES, actions + i);
}
"""


def agents(folder):
    """Yield each kind's name, an agent of it, and the dead time of the plant that it is for."""
    coil = {"range": [15, 110], "rate": "(20 + heat - coil)/8"}
    air = {"range": [15, 80], "rate": "(coil - air)/20"}
    plain = krl.System(
        {"coil": coil, "air": air},
        {"heat": [0, 100]},
        "(air - 60)**2 + 0.01*(heat - 41)**2",
        constraints=["air <= 75"],
        sample_time=1,
    )
    yield "`solve`, plain, with its observer", krl.solve(plain), 0
    yield "`solve`, predictive", dryer.controller(folder), dryer.DELAY
    yield "`fit` with `track`", dryer.track(3000, folder)(), dryer.DELAY
    steady = dryer.log(3000, folder, targets=(55, 55))
    data = krl.read_transitions(steady, reward="-abs(temp - 55)", verbose=False, **dryer.COLUMNS)
    yield "`fit`, the copy of a PID", krl.fit(data), dryer.DELAY
    yield "`train` with constraints", dryer.train_safely(1500, folder)(), 0
    one = gym.spaces.Box(0, 120, (1,), float)
    hidden = gym.wrappers.TransformObservation(dryer.Dryer(), lambda state: state[1:], one)
    hidden = gym.wrappers.TransformReward(hidden, lambda reward: -abs(reward - 0.8))
    yield "`train`, with memory", krl.train(hidden, 1500, names=["air"]), 0


def closed_loop(agent, delay):
    """Return the readings and the actions of a run through steps of the set-point."""
    rng, loop, readings = np.random.default_rng(0), agent.start(), []
    coil, air, pipe = 50.0, 50.0, [30.0] * delay
    for target in np.resize(np.repeat([45.0, 68.0, 55.0], 200), SAMPLES):
        known = {"coil": coil, "air": air, "temp": air + rng.normal(0, 0.1)}
        readings.append([known.get(name, target) for name in agent.names])
        pipe.append(np.ravel(loop.step(readings[-1]).control)[0])
        coil, air = dryer.moved(coil, air, pipe[-1 - delay])
    return np.array(readings), np.array(pipe[delay:])


def microseconds(replay):
    times = []
    for _ in range(5):
        start = time.thread_time()
        replay()
        times.append(time.thread_time() - start)
    return 1e6 * min(times) / SAMPLES


def row(agent, delay, folder):
    readings, expected = closed_loop(agent, delay)
    agent.export(folder / "p.c")
    (folder / "replay.c").write_text(REPLAY)
    build = "cc -O2 -fPIC -c p.c && cc -O2 -shared -fPIC p.o replay.c -lm -o p.so && size p.o"
    size = int(subprocess.check_output(build, shell=True, cwd=folder).splitlines()[1].split()[3])
    library, actions = ctypes.CDLL(str(folder / "p.so")), np.empty(SAMPLES)
    in_c = microseconds(
        lambda: library.replay(ctypes.c_long(SAMPLES), readings.ctypes, actions.ctypes)
    )
    in_python = microseconds(lambda: list(map(agent.start().step, readings)))
    miss = np.abs(actions - expected).max()
    return f"{in_python:.0f} | {in_c:.2g} | {size / 1000:,.0f} | {miss:.0e}"


if __name__ == "__main__":
    warnings.simplefilter("ignore", krl.ProblemWarning)
    print("| Agent | Python, µs | C, µs | Compiled, KB | Largest difference |")
    with tempfile.TemporaryDirectory() as root:
        for name, agent, delay in agents(Path(root)):
            cells = row(agent, delay, Path(tempfile.mkdtemp(dir=root)))
            print(f"| {name} | {cells} |", flush=True)
