"""You have equations: park a mass just short of a wall, with a weak brake and a speed limit.

Writes docking.krl, docking.html, docking.c and docking.h to the current folder.
"""

from pathlib import Path

import kernelrl as krl

system = krl.read_system(Path(__file__).parent / "systems" / "docking.toml")
controller = krl.solve(system)
runs = krl.simulate(system, controller, [[-4.5, 0], [-3, 1.4]], duration=15)
print("Costs:", runs.cost, " Worst violations:", runs.violation)

# The filter alone also guards any other controller, such as full throttle towards the wall.
step = krl.SafetyFilter(system)([-0.66, 1.18], [1.0])
print("Asked for +1, applied", step.control, step.status)

controller.save("docking.krl")
krl.report(controller, system, "docking.html")
controller.export("docking.c", max_bytes=64_000)
