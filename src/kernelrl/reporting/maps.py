"""Draw a quantity over a plane: as colours over two coordinates, or as a curve over one."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, ListedColormap
from matplotlib.patheffects import withStroke

from kernelrl.checks import Floats
from kernelrl.errors import InputError
from kernelrl.laws.explanation import THIN_SUPPORT, shown
from kernelrl.reporting.coordinates import thinned
from kernelrl.reporting.planes import Plane, Run
from kernelrl.reporting.style import BLUE, FORBIDDEN, INK, PALETTE, RED, broken, key, label, plain

__all__ = ["action", "feasibility", "overlay", "support", "uncertainty", "value"]

_FILTER_CELLS = 56  # the filter takes far longer over a state than the law does
_MOST_DOTS = 1000
_MOST_INK = 10.0  # the length of the lines on a map, in widths of the map
_SUPPORT_COLOURS = LinearSegmentedColormap.from_list("support", [PALETTE[1], "white", PALETTE[4]])
_FILTER_KEY = {"left alone": "#d9ecf7", "corrected": PALETTE[4], "infeasible": RED}


def value(plane: Plane, ax: Axes) -> None:
    subject = plane.subject
    colours = "viridis_r" if subject.system else "viridis"  # bright is good either way
    _field(plane, ax, subject.values(plane.states), subject.value_name, colours)
    _veil(plane, ax)


def action(plane: Plane, ax: Axes, column: int) -> None:
    output, numbers = plane.subject.outputs[column], plane.actions[:, column]
    if output.continuous:
        low, high = output.levels[[0, -1]]
        _field(
            plane, ax, numbers, output.name, "coolwarm" if low < 0 < high else "cividis", low, high
        )
    else:
        texts = list(map(shown, output.levels))
        if output.levels.dtype.kind != "U" and len(texts) <= 3 and len(plane.axes) == 2:
            texts = [f"{output.name} = {text}" for text in texts]
        _classes(plane, ax, numbers, output.name, texts, PALETTE)
    _veil(plane, ax)


def support(plane: Plane, ax: Axes) -> None:
    _field(plane, ax, plane.support, "support", _SUPPORT_COLOURS, 0.0, 1.0)
    subject = plane.subject
    states = subject.source.laws.centres if subject.system else subject.samples
    x, *y = (axis.read(thinned(states, _MOST_DOTS)) for axis in plane.axes)
    ax.plot(x, y[0] if y else np.zeros_like(x), ".", color=INK, ms=2.5, mew=0)
    _constraints(plane, ax)


def uncertainty(plane: Plane, ax: Axes) -> None:
    spread = _controller(plane).cost_to_go(plane.states, return_std=True)[1]
    _field(plane, ax, spread, "spread of the cost-to-go", "magma_r", 0.0)
    _veil(plane, ax)


def feasibility(plane: Plane, ax: Axes) -> None:
    controller, states = _controller(plane), plane.grid(_FILTER_CELLS)
    system, codes = controller.system, np.full(len(states), 2.0)
    if (allowed := system.allows(states)).any():
        step, nominal = controller.choose(states[allowed]), controller.laws(states[allowed])
        changed = (np.abs(step.control - nominal) > 1e-6 * system.control_span).any(axis=1)
        codes[allowed] = np.where(step.status == "ok", changed, 2)
    _classes(plane, ax, codes, "filter", list(_FILTER_KEY), list(_FILTER_KEY.values()))
    _constraints(plane, ax)


def overlay(plane: Plane, ax: Axes, runs: Sequence[Run]) -> None:
    """Draw each run as a line from a dot, until more would hide the map. A curve gets none."""
    room = _MOST_INK
    edge = [withStroke(linewidth=2.4, foreground=INK, alpha=0.7)]
    for run in runs if len(plane.axes) == 2 else ():
        moves = [
            axis.difference(axis.read(run.states[1:]), axis.read(run.states[:-1]))
            for axis in plane.axes
        ]
        lengths = np.cumsum(np.minimum(np.hypot(*moves), 1))
        x, y = broken(plane.axes, run.states[: np.searchsorted(lengths, _MOST_INK) + 2])
        ax.plot(x, y, color="white", lw=1.3, path_effects=edge, zorder=4)
        ax.plot(x[0], y[0], "o", color="white", mec=INK, ms=4.5, zorder=5)
        if (room := room - lengths[-1]) < 0:
            break


def _controller(plane: Plane) -> Any:
    if plane.subject.system is None:
        raise InputError("This plot is for a Controller. For a policy, plot its support.")
    return plane.subject.source


def _field(
    plane: Plane,
    ax: Axes,
    numbers: Floats,
    name: str,
    colours: Any,
    low: float | None = None,
    high: float | None = None,
) -> None:
    """Unless limits are given, the colours span what is allowed and supported."""
    if len(plane.axes) == 1:
        _curve(plane, ax, numbers, name)
        return
    system, known = plane.subject.system, np.isfinite(numbers)
    trusted = known & (plane.support >= THIN_SUPPORT) & (not system or system.allows(plane.states))
    usual = numbers[trusted if trusted.any() else known]
    least, most = np.quantile(usual, [0.005, 0.995]) if len(usual) else (0.0, 1.0)
    limits = {"vmin": least if low is None else low, "vmax": most if high is None else high}
    bar = _bar(ax, _image(plane, ax, numbers, cmap=colours, **limits), name)
    bar.ax.locator_params(nbins=5)
    bar.formatter.set_powerlimits((-3, 4))
    bar.ax.yaxis.set_offset_position("left")


def _classes(
    plane: Plane, ax: Axes, codes: Floats, name: str, texts: list[str], colours: Sequence[str]
) -> None:
    marks = thinned(range(len(texts)), len(colours))
    if len(plane.axes) == 1:
        _curve(plane, ax, codes, name)
        ax.set_yticks(marks, [plain(texts[i], 22) for i in marks])
        return
    limits = {"vmin": -0.5, "vmax": len(texts) - 0.5}
    if len(texts) <= len(colours):
        _image(plane, ax, codes, cmap=ListedColormap(colours[: len(texts)]), **limits)
        key(ax, dict(zip(texts, colours, strict=False)))
    else:
        bar = _bar(ax, _image(plane, ax, codes, cmap="cividis", **limits), name)
        bar.set_ticks(marks, labels=[plain(texts[i], 7) for i in marks])


def _curve(plane: Plane, ax: Axes, numbers: Floats, name: str) -> None:
    (x,) = plane.ticks(len(numbers))
    ax.plot(x, numbers, color=BLUE)
    ax.set_xlim(x[0], x[-1])
    label(ax, plane.axes[0].name, name)


def _image(plane: Plane, ax: Axes, numbers: Floats, **colours: Any) -> Any:
    cells = round(len(numbers) ** 0.5)
    x, y = plane.ticks(cells)
    edges = [v[end] + sign * (v[1] - v[0]) / 2 for v in (x, y) for end, sign in ((0, -1), (-1, 1))]
    layout: dict[str, Any] = {"origin": "lower", "aspect": "auto", "interpolation": "none"}
    image = ax.imshow(numbers.reshape(cells, cells), extent=(*edges,), **layout, **colours)
    ax.set(xlim=x[[0, -1]], ylim=y[[0, -1]])
    label(ax, plane.axes[0].name, plane.axes[1].name)
    return image


def _bar(ax: Axes, image: Any, name: str) -> Any:
    return ax.figure.colorbar(image, cax=ax.inset_axes((1.03, 0, 0.04, 1)), label=plain(name, 34))


def _veil(plane: Plane, ax: Axes) -> None:
    """Fade what lies far from the data, and cover what breaks a constraint."""
    _cover(plane, ax, plane.support - THIN_SUPPORT, "white", 0.72)
    _constraints(plane, ax)


def _constraints(plane: Plane, ax: Axes) -> None:
    system = plane.subject.system
    if system and system.constraints:
        _cover(plane, ax, system.barriers(plane.states).min(axis=1), FORBIDDEN, 1.0)


def _cover(plane: Plane, ax: Axes, margins: Floats, colour: str, alpha: float) -> None:
    """Paint over the states whose margin is negative."""
    if not (margins < 0).any():
        return
    x, *y = plane.ticks()
    paint: dict[str, Any] = {"alpha": alpha, "zorder": 3}
    if y:
        table = margins.reshape(len(x), -1)
        ax.contourf(x, y[0], table, [2 * margins.min(), 0], colors=[colour], **paint)
    else:
        across = ax.get_xaxis_transform()
        ax.fill_between(x, 0, 1, (margins < 0).tolist(), color=colour, transform=across, **paint)
