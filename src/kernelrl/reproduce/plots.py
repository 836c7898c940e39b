"""Draw a reproduction: the scores beside the published ones, and then each curve."""

from itertools import cycle
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from kernelrl.errors import InputError
from kernelrl.outputs import PathLike, blank_seal, replacing
from kernelrl.reproduce.experiment import Curve
from kernelrl.reproduce.scores import Quantity, Row

__all__ = ["plot_format", "save_plot"]

_FORMATS = ".png", ".svg", ".pdf"
_PANEL = 4.8, 4.0  # inches
_OURS, _OTHERS = "tab:blue", "darkgray"

CurveLines = dict[str, dict[float, Quantity]]


def plot_format(path: PathLike) -> str:
    """Return the image format that a file's name asks for."""
    suffix = Path(path).suffix.lower()
    if suffix not in _FORMATS:
        raise InputError(f"Cannot plot to {path}: the name must end in {', '.join(_FORMATS)}.")
    return suffix[1:]


def save_plot(
    heading: str,
    measure: str,
    rows: dict[str, Row],
    curves: dict[Curve, CurveLines],
    path: PathLike,
    force: bool,
) -> None:
    kind, panels = plot_format(path), 1 + len(curves)
    figure = Figure((panels * _PANEL[0] + 1, _PANEL[1]), layout="constrained")
    figure.suptitle(heading)
    first, *others = figure.subplots(1, panels, squeeze=False)[0]
    _scores(first, measure, rows)
    for axes, (curve, lines) in zip(others, curves.items(), strict=True):
        _curve(axes, curve, lines)
    with replacing(path, "plot", force) as file:
        figure.savefig(file, format=kind, dpi=130, metadata={"Creator": blank_seal("plot")})


def _scores(axes: Any, measure: str, rows: dict[str, Row]) -> None:
    published = {}
    for place, (method, row) in enumerate(rows.items()):
        if row.score.values:
            colour = _OURS if method.startswith("krl.") else _OTHERS
            axes.barh(place, row.score.mean, 0.6, xerr=row.score.error, color=colour)
        if row.published is not None:
            published[place] = row.published
    if published:
        axes.plot(list(published.values()), list(published), "D", c="tab:red", label="published")
        axes.legend(frameon=False, fontsize="small")
    axes.set_yticks(range(len(rows)), list(rows))
    axes.set(xlabel=measure, ylim=(len(rows) - 0.4, -0.6), title="Scores")


def _curve(axes: Any, curve: Curve, lines: CurveLines) -> None:
    """A variant, named "method, variant", is a dashed line in its method's colour."""
    colours: dict[str, str] = {}
    markers = cycle("ox^s")  # so that lines which coincide can both be seen
    for name, line in lines.items():
        method, _, variant = name.partition(", ")
        colour = colours.setdefault(method, f"C{len(colours)}")
        means, errors = zip(*((at.mean, at.error) for at in line.values()), strict=True)
        style = next(markers) + ("--" if variant else "-")
        axes.errorbar(list(line), means, errors, fmt=style, c=colour, mfc="none", label=name)
    axes.set(title=curve.title, xlabel=curve.axis, ylabel=curve.measure)
    axes.legend(frameon=False, fontsize="small", ncols=1 + (len(lines) > 4))
