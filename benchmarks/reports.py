"""Time `kernelrl report`, from the shell and from Python, and weigh its pages.

Run it from the repository's root: python benchmarks/reports.py
The targets are 5 s and 3 MB. Each report is made once before it is timed, so nothing is compiled.
"""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import kernelrl as krl


def cases(folder):
    """Yield a title, a policy or a controller, and the log to report on, if any."""
    yield "Pendulum-v1, 3 states", krl.train("Pendulum-v1", steps=3000), []
    yield "Acrobot-v1, 6 states", krl.train("Acrobot-v1", steps=4000), []
    for name, seed in ("own.csv", 0), ("other.csv", 1):
        krl.write_transitions(krl.collect("Pendulum-v1", steps=5000, seed=seed), folder / name)
    policy = krl.fit(krl.read_transitions(folder / "own.csv"))
    yield "Another log of 5,000 rows", policy, [folder / "other.csv"]
    yield "Its own log", policy, [folder / "own.csv"]
    yield "docking.toml, 2 states", krl.solve("examples/systems/docking.toml"), []
    yield "quadrotor.toml, 6 states", krl.solve("examples/systems/quadrotor.toml"), []


def timed(function, *arguments, **options):
    """Return the seconds of wall time, and of CPU time in this process and its children."""

    def clocks():
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return time.perf_counter(), time.process_time() + usage.ru_utime + usage.ru_stime

    before = clocks()
    function(*arguments, **options)
    return [after - start for start, after in zip(before, clocks(), strict=True)]


def main():
    print("| Report on | Command, s | its CPU time | `krl.report`, s | its CPU time | MB |")
    print("|---|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as name:
        saved, page = Path(name, "policy.krl"), Path(name, "report.html")
        for title, policy, logs in cases(Path(name)):
            policy.save(saved, force=True)
            krl.report(saved, *logs)
            command = [sys.executable, "-m", "kernelrl", "report", saved, *logs, "-o", page]
            seconds = timed(subprocess.run, command, check=True, capture_output=True)
            seconds += timed(krl.report, saved, *logs)
            cells = [title, *(f"{s:.1f}" for s in seconds), f"{page.stat().st_size / 1e6:.1f}"]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
