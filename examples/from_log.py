"""You have a log: a greenhouse whose staff switched the heater and the vent by feel.

The log is made up here, so that the story runs anywhere. Writes greenhouse.csv, greenhouse.krl,
greenhouse.html, greenhouse.c and greenhouse.h to the current folder.
"""

import csv
from pathlib import Path

import numpy as np

import kernelrl as krl

rng = np.random.default_rng(0)
with Path("greenhouse.csv").open("w", newline="") as file:
    log = csv.writer(file)
    log.writerow(["day", "inside", "outside", "setting"])
    for day in range(60):
        inside, outside = rng.uniform(12, 28), rng.uniform(5, 25)
        for _ in range(72):
            felt = inside + rng.normal(0, 5)
            setting = "heat" if felt < 17 else "vent" if felt > 26 else "off"
            log.writerow([day, f"{inside:.2f}", f"{outside:.2f}", setting])
            leak = 0.25 if setting == "vent" else 0.05
            inside += leak * (outside - inside) + 0.3 + (setting == "heat") + rng.normal(0, 0.1)
            outside += 0.02 * (15 - outside) + rng.normal(0, 0.3)

data = krl.read_transitions(
    "greenhouse.csv",
    state=["inside", "outside"],
    action="setting",
    reward="-(next(inside) - 21)**2 - 0.5 * (setting == 'heat')",
    episode="day",
    forbid={"vent": "outside < 8"},
)
policy = krl.fit(data, discount=0.95)
print(policy.info["problems"] or "No problems.")
print(krl.estimate(policy, data))
print(policy.explain([18.0, 10.0]))

policy.save("greenhouse.krl")
krl.report(policy, data, "greenhouse.html")
policy.export("greenhouse.c")
