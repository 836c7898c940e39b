"""Lay out a report: the verdict first, then what it rests on."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np
from matplotlib.axes import Axes

from kernelrl.laws.actions import MAX_LISTED
from kernelrl.laws.explanation import shown
from kernelrl.reporting import curves, maps
from kernelrl.reporting.markup import document, figure, table, tag
from kernelrl.reporting.planes import Plane, Run, telling_planes
from kernelrl.reporting.subject import Subject
from kernelrl.reporting.verdict import Findings, Judgement, between

__all__ = ["answer_grid", "page", "verdict_section"]

_MAP, _CHART, _STRIP = 3.3, 2.5, 2.0  # heights in inches
_MOST_OUTPUTS = 4
_MOST_MAPS = 12
_MOST_STRIPS = 24


def page(subject: Subject, findings: Findings, title: str) -> str:
    header = tag("header", tag("h1", title), tag("p", _origin(subject)))
    sections = (
        _scores(subject, findings),
        _maps(subject, findings),
        _trajectories(subject, findings),
        _decision(subject, findings.runs),
        _ranges(subject),
    )
    filled = [tag("section", *parts) for parts in map(list, sections) if parts]
    return document(title, [header, verdict_section(findings.verdict), *filled])


def _origin(subject: Subject) -> str:
    info = subject.source.info
    if subject.system:
        return f"A controller from equations, with a sample time of {subject.system.sample_time:g}."
    how = f"made by {info['method']}" if "method" in info else "of unknown origin"
    if "steps" in info:
        how = (
            f"trained for {shown(float(info['steps']))} steps of {info.get('env') or 'a simulator'}"
        )
    elif "transitions" in info:
        logs = list(_logs(subject).values())
        where = f" in {logs[0]}{' and other files' * (len(logs) > 1)}" if logs else ""
        how = f"fitted to {shown(float(info['transitions']))} logged transitions{where}"
    stopped = " Its training was interrupted." * bool(info.get("interrupted"))
    return f"A policy {how}, at discount {subject.source.discount:g}.{stopped}"


def _logs(subject: Subject) -> dict[str, str]:
    """Return each log's name without its folders, which policies of format 1 still hold."""
    reading = subject.source.info.get("reading") or {}
    paths = {source["name"]: Path(source["name"]) for source in reading.get("sources", [])}
    depth = 1 if len({path.name for path in paths.values()}) == len(paths) else 2
    return {name: "/".join(path.parts[-depth:]) for name, path in paths.items()}


def verdict_section(verdict: Judgement, brief: bool = False) -> Element:
    """Return the grade and the headline and, unless `brief`, the answers."""
    parts = [tag("p", verdict.grade.capitalize(), kind="grade"), tag("h2", verdict.headline)]
    parts += [] if brief else [answer_grid(verdict)]
    return tag("section", *parts, kind=f"verdict {verdict.grade}")


def answer_grid(verdict: Judgement) -> Element:
    answers = [
        tag("div", tag("h3", question), *(tag("p", line) for line in lines))
        for question, lines in verdict.answers().items()
    ]
    return tag("div", *answers, kind="grid")


def _scores(subject: Subject, findings: Findings) -> Iterator[Element]:
    plots = [figure(title, draw, _CHART) for title, draw in findings.scores.items()]
    if curves.has_history(subject):
        title, note = "Learning curve", "Training explores, so the policy may score higher."
        if subject.system:
            title, note = "Stages of the solve", "Each stage is tried from the same starts."
        plots.append(figure(title, partial(curves.learning_curve, subject), _CHART, note))
    if plots:
        yield tag("h2", "Performance")
        yield tag("div", *plots, kind="grid")


def _maps(subject: Subject, findings: Findings) -> Iterator[Element]:
    yield tag("h2", "What it does, and what it expects")
    drawn = findings.runs and len(subject.coordinates) > 1
    notes = {
        f"Faded parts are far from anything that the {subject.source.kind} was made from.": True,
        "Grey parts break a constraint.": subject.system and subject.system.constraints,
        f"White lines are {findings.runs_are}; each starts at a dot.": drawn,
        "Each map is a slice; lines and dots are projected onto it.": (
            len(subject.coordinates) > 2
        ),
        f"Only the first {_MOST_OUTPUTS} parts of the action are mapped.": (
            len(subject.outputs) > _MOST_OUTPUTS
        ),
    }
    yield tag("p", " ".join(text for text, applies in notes.items() if applies))
    panels = list(_panels(subject))
    for plane in telling_planes(subject, min(2, _MOST_MAPS // len(panels))):
        figures = [
            figure(title, partial(_map, draw, plane, findings.runs * traced), _MAP, note)
            for title, draw, traced, note in panels
        ]
        heading = []
        if held := plane.describe():
            heading = [
                tag("h3", " against ".join(a.name for a in plane.axes[::-1])),
                tag("p", held),
            ]
        yield tag("div", *heading, tag("div", *figures, kind="grid"), kind="slice")


def _panels(subject: Subject) -> Iterator[tuple[str, Callable[..., None], bool, str]]:
    """Yield each map's title, how to draw it, whether runs go on top, and a note."""
    system, curve = subject.system, len(subject.coordinates) == 1
    yield subject.value_name.capitalize(), maps.value, True, "" if curve else "Brighter is better."
    for column, output in enumerate(subject.outputs[:_MOST_OUTPUTS]):
        title = f"{'Control' if system else 'Action'}: {output.name}"
        note = "Before the safety filter." if system and system.constraints else ""
        yield title.removesuffix(": action"), partial(maps.action, column=column), False, note
    dots = "local models" if system else "samples"
    yield "Support", maps.support, False, f"It is 1 near the {dots}, which are the dots."
    if system:
        note = "How far nearby local models disagree. It is not a confidence interval."
        yield "Uncertainty of the cost-to-go", maps.uncertainty, False, note
    if system and system.constraints:
        note = "Where it is infeasible, no control is sure to keep the constraints."
        yield "Safety filter", maps.feasibility, True, note


def _map(draw: Callable[[Plane, Axes], None], plane: Plane, runs: list[Run], ax: Axes) -> None:
    draw(plane, ax)
    maps.overlay(plane, ax, runs)


def _trajectories(subject: Subject, findings: Findings) -> Iterator[Element]:
    if all(len(run.actions) < 2 for run in findings.runs):
        return
    strips = list(_strips(subject))
    bounds = " Grey is beyond a constraint or an actuator's limit." * bool(subject.system)
    left_out = " The first states are left out." * (len(strips) > _MOST_STRIPS)
    yield tag("h2", "Sample trajectories")
    yield tag("p", f"These are {findings.runs_are}. Each has its own colour.{bounds}{left_out}")
    figures = [
        figure(title, partial(_strip, subject, findings.runs, index), _STRIP)
        for index, title in strips[-_MOST_STRIPS:]
    ]
    yield tag("div", *figures, kind="grid")


def _strips(subject: Subject) -> Iterator[tuple[int, str]]:
    """Yield the series to draw, less constants and constraints that a state's own plot shows."""
    system, count = subject.system, len(subject.coordinates)
    shaded = []
    if system and system.constraints:
        alone = np.any([subject.own_barriers(i) for i in range(count)], axis=0)
        shaded = [name for name, only in zip(system.constraints, alone, strict=True) if only]
    for index, name in enumerate(curves.series(subject)):
        if index >= count + len(subject.outputs):
            if name not in shaded:
                yield index, f"Margin of {name}"
        elif index >= count or subject.coordinates[index].low < subject.coordinates[index].high:
            yield index, name


def _strip(subject: Subject, runs: list[Run], index: int, ax: Axes) -> None:
    curves.trajectories(subject, runs, index, ax)
    ax.set_ylabel("")  # the caption says it


def _decision(subject: Subject, runs: list[Run]) -> Iterator[Element]:
    if subject.system:
        return
    policy, state = subject.source, runs[0].states[0] if runs else subject.typical
    listed = np.prod([len(c.values) for c in policy.action_set.components], dtype=float)
    if listed > MAX_LISTED or np.isnan(subject.actions(state[None])).all():
        return
    explanation = policy.explain(state)
    choices, witnesses = explanation.tables()
    for row, (name, short) in product(witnesses[1:], _logs(subject).items()):
        row[0] = row[0].replace(f"{name},", f"{short},")
    tables = table(choices, "The best actions"), table(witnesses, "What weighs most in the values")
    yield tag("h2", "One decision, explained")
    yield tag("p", explanation.summary())
    yield tag("div", *tables, kind="tables")


def _ranges(subject: Subject) -> Iterator[Element]:
    states = [
        [c.name, between((c.low, c.high)) + ", periodic" * c.periodic] for c in subject.coordinates
    ]
    actions = []
    for output in subject.outputs:
        few = not output.continuous and len(output.levels) <= 8
        values = ", ".join(map(shown, output.levels)) if few else between(output.levels[[0, -1]])
        actions.append([output.name, values])
    tables = [
        table([["name", "range"], *states], "States"),
        table([["name", "values"], *actions], "Controls" if subject.system else "Actions"),
    ]
    if not subject.system and (rules := subject.source.forbid):
        rows = [[shown(subject.source.actions[place]), text] for place, text in rules]
        tables.append(table([["action", "is forbidden where"], *rows], "Rules"))
    yield tag("h2", "Ranges")
    yield tag("div", *tables, kind="tables")
