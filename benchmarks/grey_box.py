"""Grey-box identification on simulated logs under PID control, and on the cascaded tanks.

    python benchmarks/grey_box.py [--seeds 3] [--control] [--tanks cascaded_tanks.csv] [PLANT...]

The plants are integrated here, by NumPy. `--control` also solves the file and the model, and runs
both controllers on the true plant. The tanks' file is that of Schoukens and Noël's benchmark.
"""

import argparse
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

import kernelrl as krl

FILES = Path(__file__).parents[1] / "examples/systems/plants"
ROWS = 3000


@dataclass(frozen=True)
class Plant:
    """The truth behind a file. `rates` takes the state, the control and an input w that steps."""

    file: str
    rates: Callable
    unknowns: dict
    start: tuple
    sensed: tuple
    targets: tuple
    pid: tuple  # the first control, and the three gains for each sample
    delay: int = 0
    w: tuple = (0, 0)


def exchanger(x, u, inlet, loss=0.0):
    steam = 20 + 220 * (np.exp(2 * u) - 1) / (np.e**2 - 1)
    heating = (inlet - x[1]) / 30 + 1.08 * (x[0] - x[1]) / 40
    return (steam - x[0]) / 15, heating - loss * (x[1] / 70) ** 4


def crane(x, u, _):
    a = u - 0.3 * x[1] + 0.07
    return x[1], a, x[3], -(9.81 * np.sin(x[2]) + a * np.cos(x[2])) / 0.93


def maglev(x, u, _):
    return x[1], 9810 * (1 - (10 * u / x[0]) ** 2 / 1.04)


HEATER = Plant(
    "exchanger", exchanger, {"transfer": 1.08}, (120, 60), (1,), (50, 80), (0.6, 4e-3, 1e-4, 0)
)
HEATER = replace(HEATER, delay=20, w=(10, 25))
PLANTS = {
    "exchanger": HEATER,
    "radiating": replace(HEATER, rates=lambda x, u, w: exchanger(x, u, w, 0.25)),
    "late": replace(HEATER, delay=26),
    "crane": Plant(
        "crane", crane, {"rope": 0.93, "slope": 0.07}, (0,) * 4, (0, 2), (-2, 2), (0, 0.2, 1e-4, 10)
    ),
    "maglev": Plant(
        "maglev", maglev, {"mass": 1.04}, (10, 0), (0,), (9, 11), (1.02, -0.2, -0.003, -2.2), 1
    ),
}


def run(plant, system, seed, loop=None):
    """Return a log under a controller's loop, or else under the plant's PID."""
    rng, h, e = np.random.default_rng(seed), system.sample_time / 4, system.equations
    targets = np.repeat(rng.uniform(*plant.targets, ROWS), 300)[:ROWS]
    ws = np.repeat(rng.uniform(*plant.w, ROWS), 410)[:ROWS]
    x, (integral, kp, ki, kd) = np.array(plant.start, float), plant.pid
    noise, slew = np.array([s.noise for s in e.sensors]), e.actuators[0].slew * system.sample_time
    commands, rows = [integral] * (plant.delay + 1), []
    for target, w in zip(targets, ws, strict=True):
        y = x[list(plant.sensed)] + noise * rng.normal(size=len(noise))
        reading = [*y, target, w][: len(system.reading_names)]
        integral += ki * (target - y[0])
        u = integral + kp * (target - y[0]) - kd * (y[0] - rows[-1][0] if rows else 0)
        u = loop.step(reading, [commands[-1]]).control[0] if loop else u
        u = np.clip(u, commands[-1] - slew, commands[-1] + slew)
        commands.append(float(np.clip(u, system.control_low[0], system.control_high[0])))
        rows.append([*reading, commands[-1]])
        for _ in range(4):
            k = [np.zeros(len(x))]
            for share in 0, 0.5, 0.5, 1:
                k.append(
                    np.array(plant.rates(x + share * h * k[-1], commands[-1 - plant.delay], w))
                )
            x = x + h / 6 * (k[1] + 2 * k[2] + 2 * k[3] + k[4])
    return dict(zip(system.reading_names + system.control_names, np.transpose(rows), strict=True))


def simulated(name, seed, control):
    plant = PLANTS[name]
    system = krl.read_system(FILES / f"{plant.file}.toml")
    log, fresh, started = (
        run(plant, system, seed),
        run(plant, system, 100 + seed),
        time.process_time(),
    )
    model = krl.identify(log, seed, system=system, verbose=False)
    seconds, runs, sensor = (
        time.process_time() - started,
        krl.evaluate(model, fresh),
        model.names[0],
    )
    line = f"{name} {seed}: {seconds:.1f} s, new log {runs.errors[sensor]:.3g}"
    line += f" (linear {runs.linear[sensor]:.3g}), {len(model.info['corrections'])} correction(s)"
    for unknown, found in model.info["unknowns"].items():
        miss = found["value"] - plant.unknowns[unknown]
        line += f", {unknown} off by {miss:.1g} ({miss / found['error']:.1f} standard errors)"
    for title, source in {"file": system, "model": model}.items() if control else ():
        log = run(plant, system, 200 + seed, krl.solve(source).start())
        line += f", solved {title} {np.mean((log[sensor] - log['target']) ** 2):.4g}"
    print(line, *model.info["problems"], flush=True)


def tanks(overflow):
    """Return Torricelli's equations, with or without the overflows at a level of 10."""
    unknowns = {name: {"range": [0.005, 0.5]} for name in ("k1", "k2", "k3", "k4")}
    upper, lower, reading = "k4*u - k1*sqrt(x1)", "k2*sqrt(x1) - k3*sqrt(x2)", "x2"
    if overflow:
        unknowns |= {"spill": {"range": [0, 1]}, "zero": {"range": [-3, 3]}}
        upper += " - max(x1 - 10, 0)"
        lower += " + spill*max(x1 - 10, 0) - max(x2 + zero - 10, 0)"
        reading = "min(x2 + zero, 10)"
    states = {"x1": {"range": [0, 10], "rate": upper}, "x2": {"range": [0, 10], "rate": lower}}
    sensors = {"y": {"reading": reading, "noise": 0.02}}
    return krl.System(states, {"u": [0, 10]}, 0, sample_time=4, unknowns=unknowns, sensors=sensors)


def real(path, overflow, seed):
    """An input moves its own row's reading there, so each reading is paired with the next input."""
    u, new_u, y, new_y = np.genfromtxt(path, delimiter=",", skip_header=1)[:, :4].T
    started = time.process_time()
    model = krl.identify({"y": y[:-1], "u": u[1:]}, seed, system=tanks(overflow), verbose=False)
    seconds = time.process_time() - started
    errors = model.predict(new_y[:50, None], new_u[1:, None])[50:, 0] - new_y[50:-1]
    title = "tanks with overflows" if overflow else "tanks"
    print(f"{title} {seed}: {seconds:.1f} s, test {np.sqrt(np.mean(errors**2)):.3f} V", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plants", nargs="*", metavar="PLANT", help=", ".join(PLANTS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--control", action="store_true")
    parser.add_argument("--tanks", type=Path)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", krl.ProblemWarning)
    for seed in range(arguments.seeds):
        for name in arguments.plants or ([] if arguments.tanks else PLANTS):
            simulated(name, seed, arguments.control)
        for overflow in (False, True) if arguments.tanks else ():
            real(arguments.tanks, overflow, seed)
