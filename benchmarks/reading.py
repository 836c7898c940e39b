"""Time `read_transitions` on a million rows, beside the time that pandas takes just to parse them.

    python benchmarks/reading.py [ROWS]        # needs pandas and pyarrow

Each reading runs in a fresh process, whose imports are not timed but count towards its peak
memory; the faster of two runs is shown. The targets, for CSV with a row per step, are 2 s
and 600 MB.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

DIMENSIONS, LENGTH, REPEATS = 6, 200, 2
MEASURE = """
import resource, sys, time
{setup}
start, used = time.perf_counter(), time.process_time()
count = len(read(sys.argv[1]))
seconds, used = time.perf_counter() - start, time.process_time() - used
print(count, seconds, used, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
"""
OURS = "from kernelrl import read_transitions\nread = lambda p: read_transitions(p, verbose=False)"


def layouts():
    """Yield a title, a file name, the SQL for its columns, and how pandas reads it."""
    state = [f"sin(0.01 * i + {j})" for j in range(DIMENSIONS)]
    following = [value.replace(" i ", " (i + 1) ") for value in state]
    rest = (
        f"i // {LENGTH} AS episode, i % {LENGTH} AS step, i % 3 AS action, cos(i) AS reward, "
        f"i % {LENGTH} = {LENGTH - 1} AS done"
    )
    steps = ", ".join([rest, *(f"{value} AS obs_{j}" for j, value in enumerate(state))])
    pairs = ", ".join([steps, *(f"{value} AS next_obs_{j}" for j, value in enumerate(following))])
    vectors = f"{rest}, [{', '.join(state)}] AS obs"
    yield "CSV, a row per step", "log.csv", steps, "read_csv(p)"
    yield "CSV, with next states", "log.csv", pairs, "read_csv(p)"
    yield "CSV, vectors in cells", "log.csv", vectors, "read_csv(p)"
    yield "Parquet, with next states", "log.parquet", pairs, "read_parquet(p)"
    yield "JSON Lines", "log.jsonl", vectors, "read_json(p, lines=True)"


def measure(setup, path):
    command = [sys.executable, "-c", MEASURE.format(setup=setup), path]
    count, *figures = subprocess.check_output(command, text=True).split()
    return int(count), *map(float, figures)


def write(columns, rows, path):
    """Write the log in a process of its own: a child's peak memory starts from its parent's."""
    query = f"COPY (SELECT {columns} FROM range({rows}) t(i)) TO '{path}'"
    code = "import duckdb, sys; duckdb.execute(sys.argv[1])"
    subprocess.run([sys.executable, "-c", code, query], check=True, stdout=subprocess.DEVNULL)


def main(rows):
    print("| Log | File | Transitions | kernelrl | pandas, parsing only |\n|---|--:|--:|--:|--:|")
    for title, name, columns, call in layouts():
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / name
            write(columns, rows, path)
            count, *ours = min(measure(OURS, path) for _ in range(REPEATS))
            peer = f"import pandas\nread = lambda p: pandas.{call}"
            _, *theirs = min(measure(peer, path) for _ in range(REPEATS))
            cells = ["{:.2f} s ({:.2f} s of CPU), {:.0f} MB".format(*f) for f in (ours, theirs)]
            size = path.stat().st_size / 2**20
            print(f"| {title} | {size:.0f} MB | {count:,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(int(float(sys.argv[1])) if sys.argv[1:] else 1_000_000)
