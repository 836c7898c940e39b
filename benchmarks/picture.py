"""Draw docs/images/overview.png: a pendulum learnt from samples, and a puck solved from equations.

Run it from the repository's root: python benchmarks/picture.py
"""

import io

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

import kernelrl as krl

STEPS = 5000


def main():
    figure = Figure((13, 3.5), layout="constrained")
    left, middle, right = figure.subplots(1, 3, gridspec_kw={"wspace": 0.06})

    policy = krl.train("Pendulum-v1", steps=STEPS)
    episodes = krl.collect("Pendulum-v1", policy, steps=600, seed=1)
    krl.plots.value(policy, left, runs=episodes)
    krl.plots.action(policy, middle, runs=episodes)
    for ax in left, middle:
        ax.set(xlabel="angle from upright", ylabel="angular speed")
    left.set_title(f"A pendulum's value, from {STEPS:,} samples")
    middle.set_title("The torque that swings it up")

    controller = krl.solve("examples/systems/obstacle.toml")
    starts = np.array([[-3.6, y, 0, 0] for y in (-2, -0.9, -0.3, 0.1, 0.9, 2)])
    runs = krl.simulate(controller.system, controller, starts, duration=8)
    krl.plots.value(controller, right, x="x", y="y", runs=runs)
    right.set_title("A safe controller, from equations")
    for ax in left, middle, right:
        ax.images[0].set_interpolation("bilinear")
        ax.set_box_aspect(np.ptp(right.get_ylim()) / np.ptp(right.get_xlim()))  # a round obstacle

    figure.savefig(drawn := io.BytesIO(), dpi=120, bbox_inches="tight")
    picture = Image.open(drawn).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE, kmeans=3)
    picture.save("docs/images/overview.png", optimize=True)


if __name__ == "__main__":
    main()
