"""The colours and the text handling that all plots share."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from kernelrl.checks import Floats
from kernelrl.reporting.coordinates import Coordinate

__all__ = ["BLUE", "FORBIDDEN", "GREY", "INK", "PALETTE", "RED", "broken", "key", "label", "plain"]

# Okabe and Ito's colours, which stay apart for colour-blind readers.
PALETTE = "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#f0e442", "#444444"
BLUE, RED, INK, GREY, FORBIDDEN = PALETTE[0], PALETTE[5], "#1b2430", "#8a94a0", "#c4c9d0"
_KEY_LETTERS, _KEY_HANDLE = 56, 4  # the widths of a legend and of one handle, in letters


def plain(text: str, most: int = 40) -> str:
    """Return text that Matplotlib prints as it stands: no mathematics, no control characters."""
    text = "".join(letter if letter.isprintable() else " " for letter in text)
    if len(text) > most:
        text = f"{text[: most // 2]}…{text[len(text) - (most - 1) // 2 :]}"
    return text.replace("$", r"\$")


def label(ax: Axes, x: str, y: str | None = None) -> None:
    """Name the axes, and keep their ticks few and short."""
    ax.set_xlabel(plain(x))
    if y is not None:
        ax.set_ylabel(plain(y, 34))
    ax.locator_params(nbins=5)
    ax.ticklabel_format(scilimits=(-3, 5))


def key(ax: Axes, entries: Mapping[str, Any]) -> None:
    """Put a legend above the axes. An entry is an artist, or the colour of a patch."""
    handles = [Patch(color=e) if isinstance(e, str) else e for e in entries.values()]
    columns, most = len(entries), _KEY_LETTERS
    if sum(len(text) + _KEY_HANDLE for text in entries) > _KEY_LETTERS:
        columns = -(-columns // 2)
        most = _KEY_LETTERS // columns - _KEY_HANDLE
    ax.legend(
        handles,
        [plain(text, most) for text in entries],
        loc="lower left",
        bbox_to_anchor=(0, 1),
        ncols=columns,
        frameon=False,
        fontsize="small",
        borderaxespad=0.2,
        borderpad=0.1,
        labelspacing=0.2,
        handlelength=1.1,
        handletextpad=0.4,
        columnspacing=1.1,
    )


def broken(coordinates: list[Coordinate], states: Floats, *others: Floats) -> Floats:
    """Return rows of `others` and of the coordinates, with NaN wherever an angle wraps round."""
    rows = np.array([*others, *(coordinate.read(states) for coordinate in coordinates)])
    wraps = np.zeros(len(states) - 1, bool)
    for coordinate, values in zip(coordinates, rows[len(others) :], strict=True):
        if coordinate.periodic:
            wraps |= np.abs(np.diff(values)) > (coordinate.high - coordinate.low) / 2
    return np.insert(rows, np.flatnonzero(wraps) + 1, np.nan, axis=1)
