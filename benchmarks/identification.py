"""Free-run errors of `identify` on hardware records, and on plants whose truth is known.

    python benchmarks/identification.py records FOLDER [NAME ...] [--seeds 0 1 2 3 4]
    python benchmarks/identification.py plants [NAME ...] [--rows 400]
    python benchmarks/identification.py loops [NAME ...]

FOLDER holds the files named in RECORDS. Each model sees only the training part. The first readings
of the test part set its state, and are not scored. `plants` are driven by random steps, and tested
without noise on new ones. `loops` are the closed-loop logs of loops.py, tested on a step of 5% in
each action. Times are the wall's, and in brackets the CPU's, after compiling.
"""

import argparse
import time
import warnings
from pathlib import Path

import loops
import numpy as np
from scipy.io import loadmat
from scipy.optimize import least_squares
from scipy.signal import lfilter

import kernelrl as krl


def tanks(folder):
    table = np.genfromtxt(folder / "cascaded_tanks.csv", delimiter=",", skip_header=1)
    return table[:, [0, 2]], table[:, [1, 3]], 50


def wiener_hammerstein(folder):
    path = folder / "wiener_hammerstein.csv"
    millivolts = 1000 * np.loadtxt(path, delimiter=",", skiprows=1, usecols=(0, 1))
    return millivolts[5200:105_200], millivolts[105_200:184_000], 50


def emps(folder):
    files = (loadmat(folder / f"emps_{part}.mat") for part in ("train", "test"))
    return *(np.hstack([file["vir"], 1000 * file["qm"]]) for file in files), 20


def dryer(folder):
    return *np.array_split(np.loadtxt(folder / "dryer.dat"), 2), 20


def furnace(folder):
    return *np.array_split(np.loadtxt(folder / "gas_furnace.csv", delimiter=",", skiprows=1), 2), 20


def heater(folder):
    path = folder / "tclab_sine_hardware.csv"
    table = np.loadtxt(path, delimiter=",", skiprows=1, usecols=(3, 1))
    return table[:550], table[500:], 50


def short_circuit(folder):
    train, test, first = wiener_hammerstein(folder)
    return train[:400], test[:4000], first


RECORDS = {
    each.__name__: each
    for each in (tanks, wiener_hammerstein, emps, dryer, furnace, heater, short_circuit)
}

#: The next state for a state and an input, with the reading first.
PLANTS = {
    "lags": lambda y, a, u: (0.9 * y + 0.1 * a, 0.7 * a + 0.3 * u),
    "saturation": lambda y, a, u: (0.85 * y + 0.15 * a, 0.5 * a + 0.5 * np.clip(u, -0.5, 0.6)),
    "dead_zone": lambda y, a, u: (0.8 * y + 0.4 * (u - np.clip(u, -0.3, 0.3)), 0),
    "titration": lambda y, a, u: (np.tanh(3 * (0.85 * a + 0.15 * u)), 0.85 * a + 0.15 * u),
    "bilinear": lambda y, a, u: (0.92 * y + 0.08 * (u + 1) * (1 - y), 0),
    "duffing": lambda y, a, u: (y + 0.3 * (v := 0.85 * a + 0.3 * (u - y - 0.8 * y**3)), v),
    "drag": lambda y, a, u: (y + 0.15 * (a - y * abs(y) - 0.1 * y), 0.6 * a + 0.4 * u),
}


def driven(plant, rows, noise, rng):
    """Return a plant's inputs and readings under steps of random size and length."""
    levels = rng.uniform(-1, 1, rows)[np.cumsum(rng.random(rows) < 1 / 8) % rows]
    states = [(0.0, 0.0)]
    for level in levels:
        states.append(plant(*states[-1], level))
    readings = np.array(states)[1:, 0]
    return np.column_stack([levels, readings + noise * readings.std() * rng.normal(size=rows)])


def timed(data, seed):
    wall, cpu = time.perf_counter(), time.process_time()
    model = krl.identify(data, seed)
    return model, (time.perf_counter() - wall, time.process_time() - cpu)


def errors(train, test, first, seed):
    """Return the model's and its linear part's test errors, and the times.

    An input may affect its own row's reading, so each reading is paired with the next row's input.
    """
    model, times = timed(krl.Transitions(train[:-1, 1], train[1:, 0], None, train[1:, 1]), seed)
    inputs = np.append(test[1:, 0], test[-1, 0])
    runs = [each.predict(test[:first, 1], inputs)[:, 0] for each in (model, model.linear)]
    return [rms((run - test[:, 1])[first:]) for run in runs], times


def transfer_function_error(train, test, first):
    """Return the test error of SciPy's best output-error model, of order 1 to 3, by the BIC."""
    centre, fits = train.mean(axis=0), []

    def runs(theta, order, delay, u):
        denominator = np.append(1, theta[:order])
        forced = lfilter(np.append(np.zeros(delay), theta[order:-1]), denominator, u) + theta[-1]
        pulses = np.eye(len(u), order)
        return forced, lfilter([1], denominator, pulses, axis=0)

    def misses(theta, order, delay, table, rows):
        u, y = (table - centre).T
        forced, free = (np.nan_to_num(a).clip(-1e9, 1e9) for a in runs(theta, order, delay, u))
        return forced + free @ np.linalg.lstsq(free[:rows], (y - forced)[:rows])[0] - y

    for order in 1, 2, 3:
        for delay in 0, 1, 2, 4, 8:
            start = np.append(np.poly([0.7] * order)[1:], [0.01] * (order + 1) + [0])
            fit = least_squares(misses, start, args=(order, delay, train, None), max_nfev=60)
            fits.append((100 * np.log(fit.cost) + 10 * order, order, delay, fit.x))
    _, order, delay, theta = min(fits, key=lambda fit: fit[0])
    return rms(misses(theta, order, delay, test, first)[first:])


def rms(values):
    return float(np.sqrt(np.mean(values**2)))


def row(name, results, *others):
    found, times = (np.array(each) for each in zip(*results, strict=True))
    cells = [", ".join(f"{error:.3g}" for error in found[:, 0]), f"{np.median(found[:, 1]):.3g}"]
    wall, cpu = np.median(times, axis=0)
    print("|", " | ".join([name, *cells, *others, f"{wall:.1f} ({cpu:.1f})"]), "|", flush=True)


def step_errors(kind, seed):
    """Return the relative errors of the model's and the linear model's step responses."""
    model, times = timed(loops.log_of(kind, seed), seed)
    steps = np.repeat(50 + 5 * np.eye(kind.loops)[:, None], 60, axis=1)
    steps[:, :20] = 50

    def true(actions):
        plant = kind(1)
        return np.array([plant.y[0], *(plant.step(u[None], 0)[0] for u in actions[:-1])])

    rest = true(np.full_like(steps[0], 50))

    def error(each):
        def run(actions):
            return each.predict(rest[:20], np.hstack([actions, rest]))

        still = run(np.full_like(steps[0], 50))
        changes = np.array([[run(u) - still, true(u) - rest] for u in steps])
        return rms(changes[:, 0] - changes[:, 1]) / rms(changes[:, 1])

    return [error(model), error(model.linear)], times


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("suite", choices=["records", "plants", "loops"])
    parser.add_argument("names", nargs="*")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    parser.add_argument("--rows", type=int, default=400)
    options = parser.parse_args()
    warnings.simplefilter("ignore", krl.ProblemWarning)
    errors(*[driven(PLANTS["lags"], 100, 0.1, np.random.default_rng(0))] * 2, 20, 0)
    print("| Name | Error for each seed | Linear | SciPy's linear | Seconds |")
    if options.suite == "records":
        folder, *names = options.names
        for name in names or RECORDS:
            parts = RECORDS[name](Path(folder))
            peer = f"{transfer_function_error(*parts):.3g}" if len(parts[0]) < 5000 else ""
            row(name, [errors(*parts, seed) for seed in options.seeds], peer)
    elif options.suite == "plants":
        for name in options.names or PLANTS:
            results, peers = [], []
            for seed in options.seeds:
                rng = np.random.default_rng(seed)
                train = driven(PLANTS[name], options.rows, 0.05, rng)
                test = driven(PLANTS[name], 2000, 0, rng)
                train[:, 1], test[:, 1] = (part[:, 1] / test[:, 1].std() for part in (train, test))
                results.append(errors(train, test, 20, seed))
                peers.append(transfer_function_error(train, test, 20))
            row(name, results, f"{np.median(peers):.3g}")
    else:
        for name in options.names or loops.KINDS:
            row(name, [step_errors(loops.KINDS[name], seed) for seed in options.seeds], "")


if __name__ == "__main__":
    main()
