"""Draw docs/images/overview.png: the plant of examples/from_log.py, before and after `fit`."""

import contextlib
import io
import runpy
import tempfile
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

ROOT = Path(__file__).parents[1]
ROWS, SECONDS = 750, 2  # drawn, and in each


def main():
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        story = runpy.run_path(str(ROOT / "examples" / "from_log.py"))
    figure = Figure((11, 3.8), layout="constrained")
    above, below = figure.subplots(2, sharex=True, height_ratios=[2, 1])
    minutes = np.arange(ROWS) * SECONDS / 60
    loops = {"the logged PI": story["old_pi"](), "kernelrl": story["policy"].start()}
    for (name, control), colour in zip(loops.items(), ["darkorange", "tab:blue"], strict=True):
        temp, setpoint, valve = np.transpose(list(story["operate"](control, ROWS, seed=1)))
        above.plot(minutes, temp, colour, label=name)
        below.plot(minutes, valve, colour)
    above.step(minutes, setpoint, "k--", where="post", lw=1, label="set-point")
    above.set(ylabel="temperature, °C", xlim=(0, minutes[-1]))
    above.legend(ncols=3, frameon=False, loc="lower center", bbox_to_anchor=(0.5, 1))
    below.set(ylabel="valve, %", xlabel="minutes")

    figure.savefig(drawn := io.BytesIO(), dpi=110)
    picture = Image.open(drawn).convert("RGB").quantize(128, Image.Quantize.MAXCOVERAGE, kmeans=3)
    picture.save(ROOT / "docs" / "images" / "overview.png", optimize=True)


if __name__ == "__main__":
    main()
