"""Time every feature at its usual size and at ten times that, for docs/performance.md.

    python benchmarks/performance.py               # every case; rewrites the page's tables
    python benchmarks/performance.py KBSF read     # only the rows with one of these in their name

A case is (name, unit, usual size, prepare). `prepare(size, folder)` does the untimed set-up, and
returns a function to call or the arguments of a `kernelrl` command. Each case has its own process,
and a run in which Numba compiled is repeated. Peak memory comes from /proc, so this needs Linux.
"""

import ctypes
import gc
import multiprocessing
import os
import re
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
# Each has its cases in performance_NAME.py, and a place on the page.
TABLES = "data", "plants", "control"
HEADER = (
    "| Case | Usual size | CPU seconds | Peak MB | At 10× | Peak MB | Growth |\n"
    "|---|--:|--:|--:|--:|--:|--:|"
)
# The peak that a parent is told of its child includes the parent's own, so the child reports it.
COMMAND = """
import atexit, sys
atexit.register(lambda: print(open("/proc/self/status").read(), file=sys.stderr))
from kernelrl.cli import main
main()
"""


class Run(NamedTuple):
    seconds: float
    megabytes: float
    repeat: bool  # it compiled, or was the first call


def cpu_seconds():
    """Return the processor time of this process and its children."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def forget_peak():
    """Hand back the memory that the set-up freed, and start the peak from what is left."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")


def call(function):
    """Return the process's status after a call, and whether anything was compiled."""
    from kernelrl.compute.jit import on_compile

    compiled = []
    with on_compile(lambda: compiled.append(True)):
        function()
    return Path("/proc/self/status").read_text(), bool(compiled)


def command(arguments):
    """Return what `call` does, for a command in a process of its own."""
    line = [sys.executable, "-c", COMMAND, *map(str, arguments)]
    folders = str(Path(__file__).parent), *sys.path  # A command may name the cases' environments.
    cases = {"PYTHONPATH": os.pathsep.join(folders)}
    done = subprocess.run(line, capture_output=True, text=True, env=os.environ | cases)
    if done.returncode > 1 or "Traceback" in done.stderr:  # 1 alone is a verdict of problems
        raise RuntimeError(f"kernelrl {arguments[0]} failed:\n{done.stderr}")
    return done.stderr, "Compiling" in done.stderr


def timed(prepare, size, warm_up=False):
    with tempfile.TemporaryDirectory() as folder:
        job = prepare(size, Path(folder))
        forget_peak()
        before = cpu_seconds()
        status, compiled = call(job) if callable(job) else command(job)
        seconds = cpu_seconds() - before
    peak = int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1024
    return Run(seconds, peak, compiled or (warm_up and callable(job)))


def measure(table, position):
    """Return a case's runs at both sizes. The first call in Python only loads the code."""
    _, _, size, prepare = import_module(f"performance_{table}").CASES[position]
    firsts = ((n, timed(prepare, n, warm_up=n == size)) for n in (size, 10 * size))
    return [timed(prepare, n) if run.repeat else run for n, run in firsts]


def rows(table, words, old):
    """Yield each case's row: measured and printed if the words choose it, or else as it was."""
    for position, (name, unit, size, _) in enumerate(import_module(f"performance_{table}").CASES):
        if words and not any(word in name for word in words):
            yield from (row for row in old if row.startswith(f"| {name} |"))
            continue
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            usual, large = process.submit(measure, table, position).result()
        cells = [f"{run.seconds:.3g} | {run.megabytes:,.0f}" for run in (usual, large)]
        growth = large.seconds / usual.seconds
        print(row := f"| {name} | {size:,} {unit} | {' | '.join(cells)} | {growth:.1f} |")
        yield row


def main(words):
    os.environ |= {"NUMBA_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
    for table in TABLES:
        mark = f"<!-- {table} -->\n"
        before, old, after = PAGE.read_text().split(mark)
        lines = [HEADER, *rows(table, words, old.splitlines())]
        PAGE.write_text(mark.join([before, "\n" + "\n".join(lines) + "\n\n", after]))


if __name__ == "__main__":
    main(sys.argv[1:])
