"""Measure exported C: its time a call, its agreement with Python, and its true size.

    python benchmarks/export.py [policies] [controllers] [shrinking]        # needs cc and size

Times are the best of five passes over states from closed-loop runs, at -O2. Sizes for Cortex-M4 and
M0 are shown if arm-none-eabi-gcc is installed. The targets: a CartPole policy of at most 32 KB
scores at least 475 and takes under 5 microseconds a call, and no size is above the stated one.
"""

import ctypes
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import kernelrl as krl

SYSTEMS = Path(__file__).parents[1] / "examples" / "systems"
STRICT = "-std=c99 -Wall -Wextra -Werror"
ARM = "arm-none-eabi-gcc -mthumb -Os -mcpu=cortex-"
COMPILERS = {"Host": "cc -O2"}
if shutil.which("arm-none-eabi-gcc"):
    COMPILERS |= {"M4": f"{ARM}m4 -mfloat-abi=hard", "M0": f"{ARM}m0"}
SIZES = " | ".join(["Stated bytes", *COMPILERS, "Stack"])
STATES = 10_000
BATCH = """
#include "p.h"
void batch(long n, const {0} *states, {0} *actions)
{{
    for (long i = 0; i < n; i++) p_act(states + i * P_STATES, actions + i * P_ACTIONS);
}}
"""


class Compiled:
    """An export in a shared library, as a function from states to actions."""

    def __init__(self, agent, root, **options):
        folder = Path(tempfile.mkdtemp(dir=root))
        self.written = agent.export(folder / "p.c", **options)
        self.dtype = np.float32 if self.written.precision == "single" else np.float64
        (folder / "batch.c").write_text(
            BATCH.format("float" if self.dtype is np.float32 else "double")
        )
        self.run(f"cc -O2 {STRICT} -shared -fPIC p.c batch.c -lm -o p.so")
        self.batch = ctypes.CDLL(str(folder / "p.so")).batch
        self.width = len(
            agent.system.control_names if hasattr(agent, "system") else agent.action_names
        )

    def __call__(self, states):
        states = np.ascontiguousarray(np.atleast_2d(states), self.dtype)
        actions = np.empty((len(states), self.width), self.dtype)
        self.batch(ctypes.c_long(len(states)), *map(np.ctypeslib.as_ctypes, (states, actions)))
        return actions

    def run(self, command):
        return subprocess.check_output(command.split(), cwd=self.written.source.parent, text=True)

    def sizes(self):
        """Return the stated size and each compiler's, and the most that all frames add up to."""
        sizes, stacks = [self.written.bytes], []
        for compiler in COMPILERS.values():
            self.run(f"{compiler} {STRICT} -fstack-usage -c p.c")
            sizes.append(int(self.run("size p.o").splitlines()[1].split()[3]))
            frames = self.written.source.with_suffix(".su").read_text().splitlines()
            stacks.append(sum(int(frame.split("\t")[1]) for frame in frames))
        assert max(sizes) == sizes[0], sizes
        return " | ".join(f"{size:,}" for size in [*sizes, max(stacks)])


def microseconds(function, states):
    times = []
    for _ in range(5):
        start = time.thread_time()
        function(states)
        times.append(time.thread_time() - start)
    return 1e6 * min(times) / len(states)


def timings(compiled, act, states):
    """Return C's time a call, and Python's when it is given one state at a time."""
    python = microseconds(lambda some: [act(state) for state in some], states[:300])
    return f"{microseconds(compiled, states):.2f} µs | {python:.0f} µs"


def agreement(compiled, act, states, rng, counted=None):
    """Return how many of these states, a fifth of them moved far away, differ from Python.

    Misses where `counted(states)` is false are given apart.
    """
    far = 6 if compiled.dtype is np.float64 else 1
    reach = np.where(rng.random(STATES) < 0.2, 10 ** rng.uniform(0, far, STATES), 0.1)[:, None]
    states = rng.choice(states, STATES) + reach * states.std(axis=0) * rng.normal(
        size=(STATES, states.shape[1])
    )
    states = states.astype(compiled.dtype)
    misses = np.abs(compiled(states) - act(states).reshape(STATES, -1)).max(axis=1)
    mine = counted(states) if counted else np.ones(STATES, bool)
    apart = f" | {(misses[~mine] > 1e-6).sum()} of {(~mine).sum():,}" if counted else ""
    return f"{(misses[mine] > 1e-6).sum()} ({misses[mine].max():.0e}){apart}"


def score(compiled, env, policy):
    action_set = policy.action_set

    def act(state):
        return compiled(state).astype(action_set.dtype).reshape(action_set.shape)[()]

    return krl.evaluate(act, env, episodes=100, seed=100).mean


def policies(root, rng):
    print(f"| Policy | Return from C | C | Python | Misses | {SIZES} |")
    for env in "CartPole-v1", "Pendulum-v1":
        policy = krl.train(env)
        states = krl.collect(env, policy, steps=STATES, seed=1).states
        for precision in "double", "single":
            compiled = Compiled(policy, root, precision=precision, max_bytes=32 * 1024)
            cells = timings(compiled, policy, states), agreement(compiled, policy, states, rng)
            row = f"{score(compiled, env, policy):.0f} | {' | '.join(cells)} | {compiled.sizes()}"
            print(f"| {env}, {precision} | {row} |", flush=True)


def controllers(root, rng):
    print(f"| Controller | C | Python | C, infeasible | Misses | Infeasible misses | {SIZES} |")
    for name in "pendulum", "obstacle", "cartpole", "quadrotor":
        controller = krl.solve(SYSTEMS / f"{name}.toml")
        system, compiled = controller.system, Compiled(controller, root)
        anywhere = system.sample(2000, seed=1)
        starts = anywhere[controller.certifies(anywhere)][:5]
        runs = krl.simulate(system, controller, starts, 200 * system.sample_time)
        states = rng.permutation(runs.states.reshape(-1, len(system.low)))
        lost = anywhere[controller.step(anywhere).status != "ok"][:50]
        worst = f"{microseconds(compiled, lost):.0f} µs" if len(lost) else "none"
        misses = agreement(
            compiled,
            lambda x, step=controller.step: step(x).control,
            anywhere,
            rng,
            lambda x, step=controller.step: step(x).status == "ok",
        )
        cells = timings(compiled, controller.step, states), worst, misses, compiled.sizes()
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def shrinking(root, _):
    print("| Task | Bytes | Budget | Centres | Agreement | Stated loss | Before | After | Time |")
    env = "kernelrl/PuddleWorld-v0"
    smoothed = krl.KBRL(kernel=krl.kernels.Exponential(0.02), discount=0.99, neighbors=10)
    cases = [("CartPole-v1", krl.train("CartPole-v1"), [4096])]
    cases.append((env, smoothed.fit(krl.collect(env, steps=20_000)).policy_, [16_384, 4096]))
    for env, policy, budgets in cases:
        whole, before = policy.export(root / "p.c"), krl.evaluate(policy, env, seed=100).mean
        for budget in budgets:
            start = time.perf_counter()
            written = policy.export(root / "p.c", max_bytes=budget)
            seconds, cost = time.perf_counter() - start, written.shrinking
            after = krl.evaluate(written.exported, env, seed=100).mean
            old, new = cost.centres
            print(
                f"| {env} | {whole.bytes:,} | {budget:,} | {old:,} to {new} "
                f"| {cost.agreement:.1%} | {cost.value_lost:.2g} of {cost.value:.3g} "
                f"| {before:.3g} | {after:.3g} | {seconds:.1f} s |",
                flush=True,
            )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (policies, controllers, shrinking)}
    with tempfile.TemporaryDirectory() as root:
        for name in sys.argv[1:] or parts:
            parts[name](Path(root), np.random.default_rng(0))
