"""You have a log: a heat exchanger under a sluggish PI controller, as its historian exported it.

    python examples/from_log.py [LOG.csv]

Without a log of the same columns, one is made up, so that the story runs anywhere. Writes
exchanger.csv, exchanger.krl, exchanger.html, exchanger.c and exchanger.h to the current folder.
"""

import sys
from pathlib import Path

import numpy as np

import kernelrl as krl


def operate(control, rows, seed):
    """Run the real plant: two lags behind a dead time, with noise and a load that nobody logs."""
    rng, pipe, steam, temp, load = np.random.default_rng(seed), [40.0] * 8, 40.0, 60.0, 0.0
    for setpoint in rng.uniform(52, 72, rows // 150).round().repeat(150):
        reading = round(temp + rng.normal(0, 0.1), 1)
        valve = control({"temp": reading, "temp_sp": setpoint})
        yield reading, setpoint, valve
        pipe.append(valve)
        load += rng.normal(-0.003 * load, 0.1)
        steam += 0.25 * (pipe.pop(0) + load - steam)
        temp += 0.06 * (20 + steam - temp)


def old_pi():
    total = 40.0

    def control(reading):
        nonlocal total
        error = reading["temp_sp"] - reading["temp"]
        total += 0.015 * error
        return total + 0.5 * error

    return control


path = Path(sys.argv[1] if sys.argv[1:] and sys.argv[1].endswith(".csv") else "exchanger.csv")
if path.name == "exchanger.csv" and not path.exists():
    lines = ["Time (s);Temp;Temp SP;Valve"]
    for row, (temp, setpoint, valve) in enumerate(operate(old_pi(), 1500, seed=0)):
        lines.append(f"{2 * row};{'Bad' if row % 400 == 99 else temp};{setpoint};{valve:.2f}")
    path.write_text("\n".join(lines).replace(".", ","))

# Say which column is which, and what good control is.
data = krl.read_transitions(
    path,
    state="temp",
    action="valve",
    signal="temp_sp",
    limits={"valve": (0, 100)},
    reward="-(next(temp) - temp_sp)**2 - 0.02*(valve - previous(valve))**2",
)

# One sensor is not a full state, so fit identifies the plant and gives the policy an observer.
policy = krl.fit(data)
print(policy.info["problems"] or "No problems.")
print("Dead time in rows:", policy.info["model"]["delays"])
estimate = policy.info["estimate"]
print(f"Its value is about {estimate['value']:.0f}; the log's is {estimate['logged_value']:.0f}.")

# On another day, each runs the plant.
for name, control in {"the old PI": old_pi(), "the policy": policy.start()}.items():
    temp, setpoint, _ = np.transpose(list(operate(control, 1500, seed=1)))
    print(f"The mean squared error under {name} is {np.mean((temp - setpoint) ** 2):.1f}.")

policy.save("exchanger.krl")
krl.report(policy, output="exchanger.html")
print(policy.export("exchanger.c"))
