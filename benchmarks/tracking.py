"""`solve` on the plants of examples/systems/plants, scored by a simulator that it does not share.

    python benchmarks/tracking.py [PART...] [PLANT...] [--short] [--cold] [--seed N] [--runs N]

exact   With exact sensors and known unknowns: the cost from each change of set-point, above IPOPT's
        optimum or a grid's. The target is 3%, and 1% for the batch.
robust  1,000 runs with the unknowns anywhere in their ranges, and noise. The targets: no limit is
        broken, the offset is under 0.5% of the set-point's range, and the cost within 25%.
        The reactor's cost prices its controls, so even its optimum has an offset, of about 1%.
speed   A step from Python, beside CasADi's compiled fatrop at the shortest horizon that comes
        within 1%. The target is 5 times faster, in the median and at worst. fatrop is given the
        true state, and only its solver is timed. Each step's time is the least of five replays.
export  The C file's size (at most 64 KB), and its loop's cost against Python's (within 0.1%).

Every part prints the solve's CPU seconds (at most 10), so run it with NUMBA_NUM_THREADS=1. It needs
`pip install casadi`, cc and size. Optima and fatrop's code are cached in the temporary folder.
"""

import argparse
import ctypes
import subprocess
import tempfile
import time
import tomllib
import warnings
from functools import cache
from pathlib import Path

import numpy as np
from tracking_optimum import Fatrop, optimum, remembered
from tracking_plants import PLANTS
from tracking_runs import Cases, known_values, run

import kernelrl as krl

SYSTEMS = Path(__file__).parents[1] / "examples" / "systems" / "plants"
HORIZONS = 2, 3, 4, 6, 8, 10, 13, 16, 20, 25, 32, 40, 50, 64, 80, 100
REPLAYS = 5
SLIGHT = 0.02  # an optimum below this share of the largest is too small for a ratio of its own


@cache
def solved(plant, exact, seed):
    """Return the controller and its solve's seconds. With `exact`, it is told everything."""
    if exact and not (plant.unknowns or plant.sensed):
        return solved(plant, False, seed)
    tables = tomllib.loads((SYSTEMS / f"{plant.name}.toml").read_text())
    if exact:
        tables |= {"unknowns": {}, "sensors": {}}
        tables["parameters"] = known_values(plant) | tables.get("parameters", {})
    clock = time.process_time()
    controller = krl.solve(krl.System(**tables), seed=seed)
    seconds = time.process_time() - clock
    for problem in controller.info["problems"]:
        print(f"{plant.name:12}problem: {problem}")
    return controller, seconds


def decider(controller):
    loop = controller.start()

    def decide(readings, applied):
        step = loop.step(readings, applied)
        return step.control, np.asarray(step.status) != "ok"

    return decide


def excess(plant, stretches, cases, count):
    """Return how far the first runs' costs are above the optima, in total and at worst."""
    pairs = [(s, i) for s in stretches[0 if plant.timed else 1 :] for i in range(count)]
    costs = np.array([stretch.cost[i] for stretch, i in pairs])
    optima = np.array([optimum(plant, stretch, cases.unknowns, i) for stretch, i in pairs])
    if not (found := np.isfinite(optima)).all():
        print(f"{plant.name:12}IPOPT failed from {(~found).sum()} of {len(found)} states")
    gaps, sizes = (costs - optima)[found], np.abs(optima[found])
    large = sizes >= SLIGHT * sizes.max(initial=0)
    return gaps.sum() / sizes.sum(), (gaps[large] / sizes[large]).max(initial=-np.inf)


def conduct(stretches):
    """Return the numbers of runs that broke a limit, were overruled and were flagged, as text."""
    margin = np.min([stretch.margin for stretch in stretches], axis=0)
    overruled, flagged = (
        np.count_nonzero(sum(getattr(stretch, name) for stretch in stretches))
        for name in ("overruled", "flagged")
    )
    broken = f"{(margin < -1e-9).sum()} of {len(margin)} broke (least margin {margin.min():.2g})"
    return f"{broken}, {overruled} overruled, {flagged} flagged"


def exact(plant, options):
    controller, seconds = solved(plant, True, options.seed)
    count = 1 if plant.timed else 2 if options.short else 8
    cases = Cases.drawn(plant, count, options.seed, known=True)
    stretches = run(plant, decider(controller), cases, True, options.cold)
    total, worst = excess(plant, stretches, cases, count)
    return seconds, f"cost {total:+.2%}, worst {worst:+.2%}; {conduct(stretches)}"


def robust(plant, options):
    controller, seconds = solved(plant, False, options.seed)
    count = 1 if plant.timed else options.runs or (24 if options.short else 1000)
    cases = Cases.drawn(plant, count, 1000 + options.seed)
    stretches = run(plant, decider(controller), cases, False, options.cold, options.seed)
    total, worst = excess(plant, stretches, cases, min(count, 2 if options.short else 16))
    offsets = np.abs([stretch.offset for stretch in stretches[1:]] or [0.0])
    offset = f"offset {np.median(offsets):.3%}, worst {offsets.max():.3%}"
    return seconds, f"cost {total:+.2%}, worst {worst:+.2%}; {offset}; {conduct(stretches)}"


def replayed(start, calls):
    """Return each call's least time in microseconds. `start` returns a fresh function to call."""
    times = np.empty((REPLAYS, len(calls)))
    for row in times:
        function = start()
        for k, arguments in enumerate(calls):
            clock = time.perf_counter()
            function(**arguments)
            row[k] = time.perf_counter() - clock
    return 1e6 * times.min(axis=0)


def timing_case(plant):
    """Return one run whose set-points cross most of their ranges, and then come half-way back."""
    cases = Cases.drawn(plant, 1, 0, known=True)
    low, high = np.reshape(list(plant.signals.values()), (-1, 2)).T
    for signals, share in zip(cases.signals, (0.1, 0.9, 0.4), strict=False):
        signals[:, 0] = low + share * (high - low)
    return cases


def shortest_horizon(plant, cases):
    """Return the shortest horizon at which fatrop comes within 1%, or the best, and its gap."""
    gaps = {}
    for horizon in [plant.length] if plant.timed else HORIZONS:
        stretches = run(plant, Fatrop(plant, horizon, cases.unknowns[:, 0]), cases, True)
        if np.isfinite(stretches[-1].cost).all():
            gaps[horizon] = float(np.nan_to_num(excess(plant, stretches, cases, 1)[0], nan=np.inf))
            if gaps[horizon] <= 0.01:
                break
    return min(gaps.items(), key=lambda item: item[1])


def peer_times(plant, cases):
    horizon, gap = remembered(plant, "horizon", lambda: shortest_horizon(plant, cases))
    peer = Fatrop(plant, horizon, cases.unknowns[:, 0], compiled=True)
    run(plant, peer, cases, True)
    return replayed(lambda: peer.solver, peer.calls), f"horizon {horizon} ({gap:+.1%})"


def speed(plant, options):
    (controller, seconds), cases = solved(plant, False, options.seed), timing_case(plant)
    stretches = run(plant, decider(controller), cases, False, cold=True)
    calls = [{"reading": rows[0]} for stretch in stretches for rows in stretch.readings]
    ours = replayed(lambda: controller.start().step, calls)
    text = f"median {np.median(ours):.1f} us, worst {ours.max():.1f} us"
    if plant.values:
        return seconds, f"{text}; fatrop takes no switches"
    theirs, horizon = peer_times(plant, cases)
    ratios = f"{np.median(theirs) / np.median(ours):.1f} and {theirs.max() / ours.max():.1f} times"
    return (
        seconds,
        f"{text}; fatrop {np.median(theirs):.0f}, {theirs.max():.0f} at {horizon}: {ratios}",
    )


def c_decider(source, count, controls):
    """Compile an export named loop.c, and return a decider that keeps a memory for each run."""
    shim, library = source.with_name("shim.c"), source.with_suffix(".so")
    shim.write_text('#include "loop.h"\nint memory_size(void) { return sizeof(loop_memory); }\n')
    subprocess.run(
        ["cc", "-O2", "-shared", "-fPIC", source, shim, "-o", library, "-lm"], check=True
    )
    code = ctypes.CDLL(str(library))
    memories = [ctypes.create_string_buffer(code.memory_size()) for _ in range(count)]
    for memory in memories:
        code.loop_start(memory)

    def decide(readings, _):
        actions = np.zeros((count, controls))
        rows = zip(memories, readings, actions, strict=True)
        return actions, [code.loop_update(m, r.ctypes, a.ctypes) != 0 for m, r, a in rows]

    return decide


def compiled_size(source):
    """Return the bytes of code and data at -O2, as `size` counts them."""
    subprocess.run(["cc", "-O2", "-c", source, "-o", source.with_suffix(".o")], check=True)
    listing = subprocess.run(["size", source.with_suffix(".o")], check=True, capture_output=True)
    return int(listing.stdout.splitlines()[1].split()[3])


def export(plant, options):
    controller, seconds = solved(plant, False, options.seed)
    count = 1 if plant.timed else 4 if options.short else 16
    cases = Cases.drawn(plant, count, 2000 + options.seed)
    with tempfile.TemporaryDirectory() as folder:
        written = controller.export(Path(folder) / "loop.c")
        loops = decider(controller), c_decider(written.source, count, len(plant.low))
        sizes = compiled_size(written.source), written.bytes, written.source.stat().st_size
    python, c = (sum(s.cost for s in run(plant, loop, cases, False, cold=True)) for loop in loops)
    size = "{:.1f} KB compiled ({:.1f} stated), {:.1f} KB of text".format(*np.divide(sizes, 1024))
    return seconds, f"{size}; C's cost {c.sum() / python.sum() - 1:+.4%} from Python's"


PARTS = {part.__name__: part for part in (exact, robust, speed, export)}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*", help=f"parts, and plants among {', '.join(PLANTS)}")
    parser.add_argument("--short", action="store_true", help="few runs")
    parser.add_argument("--cold", action="store_true", help="keep the first control held a secret")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--runs", type=int, help="of the robust part")
    options = parser.parse_args()
    if unknown := set(options.names) - {*PARTS, *PLANTS}:
        parser.error(f"{sorted(unknown)} are neither parts nor plants")
    warnings.simplefilter("ignore", krl.ConvergenceWarning)
    krl.solve(SYSTEMS / "lane.toml", effort=0.2)  # for Numba's one-off compiling
    for part in [name for name in options.names if name in PARTS] or PARTS:
        print(part)
        for name in [name for name in options.names if name in PLANTS] or PLANTS:
            try:
                seconds, text = PARTS[part](PLANTS[name], options)
                print(f"{name:12}{seconds:5.1f} s  {text}", flush=True)
            except krl.InputError as error:
                print(f"{name:12}refused: {error}", flush=True)


if __name__ == "__main__":
    main()
