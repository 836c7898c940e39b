"""Plots against time and effort: learning curves, scores and trajectories."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from kernelrl.checks import Floats
from kernelrl.errors import InputError
from kernelrl.laws.explanation import shown
from kernelrl.reporting.coordinates import thinned
from kernelrl.reporting.planes import Run
from kernelrl.reporting.style import BLUE, FORBIDDEN, GREY, INK, PALETTE, broken, key, label, plain
from kernelrl.reporting.subject import Subject

__all__ = [
    "calibration",
    "estimate",
    "has_history",
    "learning_curve",
    "returns",
    "series",
    "trajectories",
]

_MOST_DOTS = 1500


def has_history(subject: Subject) -> bool:
    """Whether there is a learning curve to draw."""
    return bool(subject.source.info.get("stages" if subject.system else "episodes"))


def learning_curve(subject: Subject, ax: Axes) -> None:
    """Draw a policy's training episodes, or the cost after each stage of a controller's solve."""
    if not has_history(subject):
        raise InputError(
            "There is no learning curve: only solve and whole episodes of train give one."
        )
    if subject.system:
        _stages(subject.source.info["stages"], subject.source.info.get("method"), ax)
        return
    steps, totals = np.array(subject.source.info["episodes"], float).T
    shown_steps, shown_totals = thinned(steps, _MOST_DOTS), thinned(totals, _MOST_DOTS)
    window = max(len(steps) // 12, 3)
    (dots,) = ax.plot(shown_steps, shown_totals, "o", color=BLUE, ms=3.5, mew=0, alpha=0.6)
    entries = {"episode": dots}
    if len(steps) > window:
        means = np.convolve(totals, np.ones(window) / window, "valid")
        (entries[f"mean of the last {window}"],) = ax.plot(steps[window - 1 :], means, color=INK)
    ax.set_xlim(left=0)
    label(ax, "steps of training", "return")
    key(ax, entries)


def returns(groups: Mapping[str, Any], ax: Axes, mark: float | None = None) -> None:
    """Draw each `Evaluation` as a row of dots, with its mean and interval."""
    rng, entries = np.random.default_rng(0), {}
    for row, (name, scores) in enumerate(groups.items()):
        totals, colour = scores.returns[:_MOST_DOTS], GREY if row else BLUE
        heights = rng.uniform(-0.25, 0.25, len(totals)) - row
        (entries[name],) = ax.plot(totals, heights, "o", color=colour, ms=4, mew=0, alpha=0.6)
        _interval(ax, scores.mean, scores.interval, -row - 0.4)
    if mark is not None:
        entries["pass mark"] = ax.axvline(mark, color=PALETTE[2], ls="--", lw=1.2)
    label(ax, "return of an episode")
    ax.set(yticks=[], ylim=(0.35 - len(groups), 0.45))
    key(ax, entries)


def estimate(result: Any, ax: Axes) -> None:
    """Draw an `Estimate` against the log's own value."""
    entries = {"the log": ax.axvline(result.logged_value, color=GREY, ls="--")}
    if result.interval is not None:
        entries["the policy, with its 90% interval"] = _interval(
            ax, result.value, result.interval, 0
        )
    ax.margins(x=0.15)
    label(ax, f"value at discount {result.discount:g}")
    ax.set_yticks([])
    key(ax, entries)


def calibration(expected: Floats, incurred: Floats, ax: Axes) -> None:
    """Draw what each run cost against what the cost-to-go foretold of it."""
    (dots,) = ax.plot(expected, incurred, "o", color=BLUE, ms=4, mew=0, alpha=0.7)
    middle = float(np.median(expected))
    line = ax.axline((middle, middle), slope=1, color=GREY, lw=0.9, zorder=0)
    label(ax, "expected cost", "cost of the run")
    key(ax, {"run": dots, "as expected": line})


def series(subject: Subject) -> list[str]:
    """Return the names of what `trajectories` can draw: coordinates, outputs and barriers."""
    names = [c.name for c in subject.coordinates] + [o.name for o in subject.outputs]
    return names + list(dict.fromkeys(subject.system.constraints if subject.system else ()))


def trajectories(subject: Subject, runs: Sequence[Run], index: int, ax: Axes) -> None:
    """Draw one of `series` against time, with what is out of bounds in grey."""
    name, column = series(subject)[index], index - len(subject.coordinates)
    ax.set_prop_cycle(color=PALETTE[:6])
    label(ax, subject.time_name, name if column < len(subject.outputs) else "margin")
    if column < 0:
        _coordinate(subject, runs, index, ax)
    elif column < len(subject.outputs):
        _output(subject, runs, column, ax)
    else:
        own = np.array(subject.system.constraints) == name
        for run in runs:
            ax.plot(run.times, subject.system.barriers(run.states)[:, own].min(axis=1), lw=1.1)
        ax.axhline(0, color=INK, lw=0.7)
        _forbid(ax, lambda margins: margins < 0)
    ax.set_xlim(0, max(run.times[-1] for run in runs))


def _coordinate(subject: Subject, runs: Sequence[Run], index: int, ax: Axes) -> None:
    coordinate, system = subject.coordinates[index], subject.system
    for run in runs:
        ax.plot(*broken([coordinate], run.states, run.times), lw=1.1)
    if system and system.constraints:
        own = subject.own_barriers(index)

        def breaks(values: Floats) -> Any:
            states = np.tile(subject.typical, (len(values), 1))
            coordinate.write(states, values)
            return (system.barriers(states)[:, own] < 0).any(axis=1)

        if own.any():
            ax.update_datalim([(0, coordinate.low), (0, coordinate.high)])
            _forbid(ax, breaks)


def _output(subject: Subject, runs: Sequence[Run], column: int, ax: Axes) -> None:
    output = subject.outputs[column]
    for number, run in enumerate(runs):
        if output.continuous:
            ax.step(run.times[:-1], run.actions[:, column], where="post", lw=0.9)
        else:  # a track for each run, since lines that jump between a few values hide each other
            shift = 0.5 * ((number + 0.5) / len(runs) - 0.5)
            ax.plot(
                (run.times[:-1] + run.times[1:]) / 2, run.actions[:, column] + shift, "|", ms=3.5
            )
    if output.continuous:
        low, high = output.levels[[0, -1]]
        ax.update_datalim([(0, low), (0, high)])
        if subject.system:
            _forbid(ax, lambda values: (values < low) | (values > high))
    else:
        marks = thinned(range(len(output.levels)), 6)
        ax.set_yticks(marks, [plain(shown(output.levels[i]), 22) for i in marks])
        ax.set_ylim(-0.5, len(output.levels) - 0.5)


def _forbid(ax: Axes, breaks: Any) -> None:
    """Shade the heights at which `breaks` is true."""
    ax.margins(y=0.08)
    heights = np.linspace(*ax.get_ylim(), 1000)
    across = ax.get_yaxis_transform()
    ax.fill_betweenx(heights, 0, 1, breaks(heights), color=FORBIDDEN, lw=0, transform=across)
    ax.set_ylim(heights[0], heights[-1])


def _interval(ax: Axes, middle: float, interval: Sequence[float], height: float) -> Any:
    ax.plot(interval, [height, height], "|-", color=INK, lw=1.5, ms=8)
    return ax.plot(middle, height, "D", color=INK, ms=5)[0]


def _stages(costs: Mapping[str, float | None], winner: str | None, ax: Axes) -> None:
    lengths = [cost or 0.0 for cost in costs.values()]
    bars = ax.barh(
        range(len(costs)), lengths, 0.4, color=[BLUE if n == winner else GREY for n in costs]
    )
    label(ax, "mean cost from the solve's own starts")
    for bar, (name, cost) in zip(bars, costs.items(), strict=True):
        text = (
            f"{name}: {'diverges' if cost is None else shown(cost)}{' (kept)' * (name == winner)}"
        )
        ax.text(0.01, bar.get_y() - 0.04, plain(text, 60), transform=ax.get_yaxis_transform())
    ax.set(yticks=[], ylim=(max(len(costs), 2) - 0.5, -0.8))
