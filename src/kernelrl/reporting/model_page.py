"""Lay out the report on an identified model."""

from collections.abc import Iterator
from functools import partial
from itertools import islice, product
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np
from matplotlib.axes import Axes

from kernelrl.checks import Array, Floats
from kernelrl.laws.explanation import shown
from kernelrl.models.state_space.scoring import Correlation, FreeRuns
from kernelrl.reporting.markup import WIDE, document, figure, table, tag
from kernelrl.reporting.models import ModelTests
from kernelrl.reporting.page import verdict_section
from kernelrl.reporting.style import BLUE, FORBIDDEN, GREY, INK, PALETTE, key, label
from kernelrl.reporting.verdict import Judgement, between

__all__ = ["model_page"]

_TALL, _LOW = 2.6, 2.0  # heights in inches
_MOST_ROWS, _MOST_PLOTS, _DRAWS = 4000, 16, 16
_LINEAR = PALETTE[1]


def model_page(verdict: Judgement, tests: ModelTests, title: str, seed: int) -> str:
    """Return the whole page."""
    info, model = tests.model.info, tests.model
    what = "A system's equations" if "unknowns" in info else f"A model of order {info['order']}"
    loop = "closed" if info["closed_loop"] else "open"
    origin = f"{what}, fitted by {info['criterion']} to {info['rows']:,} rows in {loop} loop."
    sections = _physics(info), _free_runs(tests), _step_responses(model, seed), _residuals(tests)
    filled = [tag("section", *parts) for parts in map(list, sections) if parts]
    header = tag("header", tag("h1", title), tag("p", origin))
    return document(title, [header, verdict_section(verdict), *filled])


def _physics(info: dict[str, Any]) -> Iterator[Element]:
    unknowns = [
        [name, f"{u['value']:.5g}", f"{u['error']:.2g}", u["kind"], between(u["range"])]
        for name, u in info.get("unknowns", {}).items()
    ]
    corrections = [
        [
            c["rate"],
            ", ".join(f"{n} ({between(ends)})" for n, ends in c["of"].items()),
            shown(c["size"]),
        ]
        for c in info.get("corrections", [])
    ]
    tables = {
        "Unknowns": [["name", "value", "standard error", "kind", "range for solve"], *unknowns],
        "Corrections": [["rate of", "depends on", "typical size"], *corrections],
    }
    if filled := [table(rows, caption) for caption, rows in tables.items() if rows[1:]]:
        yield tag("h2", "What the log says of the equations")
        fading = "A correction fades outside the ranges given."
        yield tag("p", fading if corrections else "No correction of the rates earned its place.")
        yield tag("div", *filled, kind="tables")


def _free_runs(tests: ModelTests) -> Iterator[Element]:
    runs, inputs = tests.runs, tests.model.columns.input_names
    first = int(runs.runs.spans[0, 0]) if len(runs.runs.spans) else 0
    rows = np.arange(first, min(first + _MOST_ROWS, len(runs.records)))
    plots = [
        figure(title, partial(_run, runs, rows, j, misses), _TALL, "", WIDE)
        for j, name in enumerate(runs.names)
        for title, misses in [(name, False), (f"{name}, less the log", True)]
    ]
    plots += [
        figure(f"{name} (input)", partial(_input, runs.records.inputs[:, j], rows), _TALL, "", WIDE)
        for j, name in enumerate(inputs)
        if name in tests.model.info["uncertainty"]
    ]
    yield tag("h2", "Held-out free runs" if tests.own else "Free runs on this log")
    cut = f" Only {len(rows):,} rows are drawn." * (first + len(rows) < len(runs.records))
    yield tag("p", f"A run gets the readings before it, and then only the inputs.{cut}")
    yield tag("div", *plots[:_MOST_PLOTS], kind="grid wide")


def _run(runs: FreeRuns, rows: Array, sensor: int, misses: bool, ax: Axes) -> None:
    readings, entries = runs.records.readings[rows, sensor], {}
    breaks = np.flatnonzero(np.isin(rows, runs.runs.spans[:, 1]))
    if not misses:
        entries["log"] = ax.plot(rows, readings, color=FORBIDDEN, lw=2.2)[0]
    # A run that diverges must not flatten the rest.
    low, high = (
        np.nanmin(runs.records.readings[:, sensor]),
        np.nanmax(runs.records.readings[:, sensor]),
    )
    lines = {"linear": (runs.runs.linear, _LINEAR), "model": (runs.runs.predicted, BLUE)}
    for name, (run, colour) in lines.items():
        values = run[rows, sensor].clip(2 * low - high, 2 * high - low) - (
            readings if misses else 0
        )
        line = (np.insert(each.astype(float), breaks, np.nan) for each in (rows, values))
        entries[name] = ax.plot(*line, color=colour, lw=0.9)[0]
    label(ax, "row")
    key(ax, entries)


def _input(values: Floats, rows: Array, ax: Axes) -> None:
    ax.plot(rows, values[rows], color=INK, lw=0.8, ds="steps-post")
    label(ax, "row")


def _step_responses(model: Any, seed: int) -> Iterator[Element]:
    steps, inputs = 2 * int(model.info["response_time"]), model.columns.input_names
    own, linear = model.step_response(steps), model.linear.step_response(steps)
    draws = np.array([each.step_response(steps) for each in model.draws(_DRAWS, seed)])
    plots = []
    pairs = product(model.info["uncertainty"], enumerate(model.names))
    for cause, (i, name) in islice(pairs, _MOST_PLOTS):
        at = ..., i, inputs.index(cause)
        plots.append(
            figure(f"{cause} to {name}", partial(_step, own[at], linear[at], draws[at]), _TALL)
        )
    yield tag("h2", "Step responses")
    yield tag(
        "p",
        "Each is to a unit step at row 0, about the log's mean. The band holds 80% of the models "
        "that the log makes plausible; it says nothing of what none of them can express.",
    )
    yield tag("div", *plots, kind="grid")


def _step(own: Floats, linear: Floats, draws: Floats, ax: Axes) -> None:
    rows = np.arange(len(own))
    low, high = np.quantile(np.nan_to_num(draws).clip(-1e100, 1e100), [0.1, 0.9], axis=0)
    band = ax.fill_between(rows, low, high, color=BLUE, alpha=0.25, lw=0)
    ax.axhline(0, color=GREY, lw=0.5)
    other, line = ax.plot(linear, color=_LINEAR, lw=1.0)[0], ax.plot(own, color=BLUE, lw=1.5)[0]
    label(ax, "rows")
    key(ax, {"model": line, "plausible": band, "linear": other})


def _residuals(tests: ModelTests) -> Iterator[Element]:
    found = {f"{name} with its own past": each for name, each in tests.whiteness.items()}
    found |= {
        f"{name} with past {cause}": each for (name, cause), each in tests.independence.items()
    }
    if not found:
        return
    order = sorted(found, key=lambda title: -found[title].largest / found[title].band)
    titles = [title for title in found if title in order[:_MOST_PLOTS]]
    noise = ", ".join(
        f"{shown(size)} for {name}" for name, size in tests.model.info["noise"].items()
    )
    yield tag("h2", "Residual tests")
    yield tag(
        "p",
        f"These are correlations of the one-step errors, whose size on its own log is {noise}. If "
        "the model has caught all that can be predicted, 99% of them lie in the grey band."
        + f" Only the worst {_MOST_PLOTS} are drawn."
        * (len(found) > _MOST_PLOTS),
    )
    yield tag("div", *(figure(t, partial(_stems, found[t]), _LOW) for t in titles), kind="grid")


def _stems(found: Correlation, ax: Axes) -> None:
    ax.axhspan(-found.band, found.band, color=FORBIDDEN, alpha=0.6, lw=0)
    ax.vlines(1 + np.arange(len(found.values)), 0, found.values, color=BLUE, lw=1.5)
    reach = max(1.1 * found.largest, 2 * found.band)
    ax.set_ylim(-reach, reach)
    label(ax, "lag in rows")
