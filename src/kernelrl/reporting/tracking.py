"""Judge a loop with set-points, sensors or unknowns by step tests, and lay out its page."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np
from matplotlib.axes import Axes

from kernelrl.api.evaluate import evaluate
from kernelrl.laws.explanation import shown
from kernelrl.models.symbolic.simulation import Simulation, divergences
from kernelrl.models.symbolic.system import System
from kernelrl.models.symbolic.trials import FIXED_RUNS
from kernelrl.reporting.markup import WIDE, document, figure, table, tag
from kernelrl.reporting.page import answer_grid, verdict_section
from kernelrl.reporting.traces import Trace, draw, traces
from kernelrl.reporting.verdict import (
    FAILURES,
    ROUNDING,
    RUNS,
    Grade,
    Judgement,
    between,
    run_figures,
)

__all__ = ["judge_loop", "loop_page"]

_OFFSET = 0.02  # of the set-point's range; a larger one is remarked on
_TALL, _LOW = 2.6, 2.0  # heights in inches
_MOST_TRACES, _MOST_ROWS = 24, 24
_ALARMS = {
    "infeasible": "The filter was not sure to keep the constraints",
    "outside": "The controller found that the plant had left what its file declares",
    "lost": "Readings were missing for too long",
}


def judge_loop(
    agent: Any,
    system: System,
    count: int | None,
    seed: int,
    conditions: Mapping[str, Any],
    progress: Callable[[float], None] | None,
) -> tuple[Judgement, Simulation]:
    """Return the verdict and the runs behind it. `conditions` are arguments of `evaluate`."""
    runs = evaluate(agent, system, count or RUNS, seed, progress=progress, **conditions)
    made_for = getattr(agent, "system", None)
    own = made_for is not None and made_for.to_json() == system.to_json()
    verdict = _graded(runs, own)
    if np.isfinite(runs.cost):
        spent = f"Its mean cost over {shown(runs.times[-1])} time units is {shown(runs.cost)}."
        verdict.how_good = [*map(str, runs.responses.values()), spent, *verdict.how_good]
    verdict.how_sure = list(_confidence(runs, own, conditions))
    verdict.cautions = list(_cautions(runs, made_for or system))
    return verdict, runs


def _graded(runs: Simulation, own: bool) -> Judgement:
    system, count = runs.system, len(runs.costs)
    figures = run_figures(runs)
    broke, excused = figures["violating_runs"], FAILURES * count
    missed = int((~runs.reached).sum()) * (system.has_goal and system.horizon == np.inf)
    problems = divergences(system, runs)
    slips: list[str] = []
    if broke:
        text = f"{broke} of {count} runs broke a constraint, by up to {shown(runs.violation)}."
        (problems if broke > excused * system.noisy else slips).append(text)
    if missed:
        slips.append(f"{missed} of {count} runs did not reach the goal in time.")
    responses = {} if problems or system.horizon < np.inf or system.has_goal else runs.responses
    for name, response in responses.items():
        transients = response.transients
        restless = sum(np.isinf(transient.settling_time) for transient in transients)
        off = sum(abs(transient.offset) > _OFFSET * response.span for transient in transients)
        if restless > FAILURES * len(transients):
            slips.append(f"{name} did not settle in {restless} of {len(transients)} transients.")
        if off > FAILURES * len(transients):
            slips.append(f"{name} stayed up to {shown(response.offset)} from its set-point.")
    kept = " and kept the constraints" * bool(system.constraints)
    feats = {
        "reached the goal": system.has_goal and runs.reached.all(),
        "ran to its horizon": runs.times[-1] > system.horizon - system.sample_time / 2,
        "settled at its set-points": any(response.transients for response in responses.values()),
    }
    did = next((text for text, true in feats.items() if true), "stayed bounded")
    clean = f"It {did}{kept} in {count} simulated run{'s' * (count > 1)}."
    grade: Grade = "poor" if problems else "fair" if slips else "good" if own else "unrated"
    figures["responses"] = {name: each.figures() for name, each in runs.responses.items()}
    headline = " ".join(problems or slips or [clean])
    return Judgement(grade, headline, slips if problems else [], figures=figures, problems=problems)


def _confidence(runs: Simulation, own: bool, conditions: Mapping[str, Any]) -> Iterator[str]:
    e = runs.system.equations
    if e.signals:
        given = conditions.get("signals") is not None
        yield f"The signals {'were as given' if given else 'made steps across their ranges'}."
    if e.unknowns and (runs.unknowns[:, 0] != runs.unknowns[0, 0]).any():
        yield "Each run had its own values of the unknowns, which the controller was not told."
    if conditions.get("starts") is None and (not e.signals or e.goal or e.horizon < np.inf):
        yield "The runs began in random states within the ranges."
    if not own:
        yield "This system is not the one that it was made for, so its guarantee does not apply."
    if e.discrete:
        yield "The runs were made on its identified model, with that model's noise, not on a plant."
    else:
        yield "All of this holds for the equations. Nothing here was measured on a plant."


def _cautions(runs: Simulation, made_for: System) -> Iterator[str]:
    for status, text in _ALARMS.items():
        if count := np.count_nonzero(runs.alarms.get(status, 0)):
            yield f"{text} at some point in {count} of the runs."
    e = made_for.equations
    ranges = zip([*e.signals, *e.unknowns], [*e.signal_ranges, *e.unknown_ranges], strict=True)
    texts = [f"{variable.value} from {between(ends)}" for variable, ends in ranges]
    listed = f" ({', '.join(texts)})" if 0 < len(texts) <= 4 else ""
    yield f"Outside the ranges that it was made for{listed}."


def loop_page(verdict: Judgement, runs: Simulation, title: str) -> str:
    """Return a page that opens with the grade and the time traces."""
    header = tag("header", tag("h1", title), tag("p", _origin(runs.system)))
    sections = (
        _traces("Time traces", runs, _first_runs(runs)),
        _responses(runs),
        [tag("h2", "The verdict"), answer_grid(verdict)],
        _traces("The worst run", runs, _worst_run(runs)),
        _declared(runs.system),
    )
    filled = [tag("section", *parts) for parts in map(list, sections) if parts]
    return document(title, [header, verdict_section(verdict, brief=True), *filled])


def _origin(system: System) -> str:
    if system.equations.discrete:
        return "Simulated on a model that was identified from a log. Time is in the log's steps."
    return f"Simulated on equations, with a sample time of {system.sample_time:g}."


def _first_runs(runs: Simulation) -> dict[str, int]:
    """Return the first few runs that differ, under captions that say how."""
    unknowns, chosen = runs.unknowns[:FIXED_RUNS, 0], {}
    for i, values in enumerate(unknowns):
        if not any(np.array_equal(runs.states[i], runs.states[j]) for j in range(i)):
            varied = np.flatnonzero(np.ptp(unknowns, axis=0))
            names = runs.system.unknown_names
            caption = f"{names[varied[0]]} = {values[varied[0]]:.3g}" if len(varied) else ""
            if len(varied) > 1:
                caption = ("unknowns mid-range", "low", "high")[i]
            chosen[caption or f"run {i + 1}"] = i
    return chosen


def _worst_run(runs: Simulation) -> dict[str, int]:
    """Return the run that did worst, if it diverged or broke a limit and has not been shown."""
    worst = int(np.lexsort([runs.violations, np.isinf(runs.costs)])[-1])
    faulty = runs.violations[worst] > ROUNDING or np.isinf(runs.costs[worst])
    return {f"run {worst + 1}": worst} if faulty and worst >= FIXED_RUNS else {}


def _traces(heading: str, runs: Simulation, chosen: Mapping[str, int]) -> Iterator[Element]:
    if not chosen:
        return
    found, main, others = traces(runs), [], []
    for trace in found[:_MOST_TRACES]:
        title = f"Margin of {trace.name}" if trace.role == "margin" else trace.name
        plot = partial(_draw, trace, runs, chosen)
        if trace.role in ("output", "control"):
            main.append(
                figure(title + " (control)" * (trace.role == "control"), plot, _TALL, "", WIDE)
            )
        else:
            others.append(figure(title, plot, _LOW))
    notes = {
        "Grey is beyond a limit.": True,
        "Lines are true values, without the sensors' noise.": runs.system.sensor_names,
        f"Only the first {_MOST_TRACES} quantities are drawn.": len(found) > _MOST_TRACES,
    }
    yield tag("h2", heading)
    yield tag("p", " ".join(text for text, applies in notes.items() if applies))
    yield tag("div", *main, kind="grid wide")
    yield tag("div", *others, kind="grid")


def _draw(trace: Trace, runs: Simulation, chosen: Mapping[str, int], ax: Axes) -> None:
    draw(trace, runs, chosen, ax)
    ax.set_ylabel("")  # the caption says it


def _responses(runs: Simulation) -> Iterator[Element]:
    head = ["output", "from time", "step", "offset", "overshoot", "settling time", "peak error"]
    first, worst = [head], [["output", *head[3:]]]
    for name, response in runs.responses.items():
        for t in (transient for transient in response.transients if transient.run == 0):
            figures = _cells(t.offset, t.overshoot, t.settling_time, t.peak, response.span)
            first.append([name, shown(t.start), f"{t.step:+.3g}" if t.step else "none", *figures])
        if response.transients:
            peak = max(transient.peak for transient in response.transients)
            most = response.offset, response.overshoot, response.settling_time, peak
            worst.append([name, *_cells(*most, response.span)])
    if len(worst) > 1:
        tables = [table(first[: _MOST_ROWS + 1], "Each step of the first run")]
        tables.append(table(worst, f"The worst in all {len(runs.costs)} runs"))
        yield tag("h2", "Offset, overshoot and settling time")
        yield tag(
            "p",
            "The offset is the mean error in the last fifth of the time between steps, with its "
            "share of the set-point's range. An output has settled once it stays within 2% of the "
            "step of its final value, or within a slight lasting ripple.",
        )
        yield tag("div", *tables[: 1 + (len(runs.costs) > 1)], kind="tables")


def _cells(offset: float, overshoot: float, settling: float, peak: float, span: float) -> list[str]:
    return [
        f"{shown(float(f'{offset:.2g}'))} ({abs(offset) / span:.2%})",
        "–" if np.isnan(overshoot) else f"{overshoot:.1%}",
        "never" if np.isinf(settling) else f"{settling:.4g}",
        f"{peak:.3g}",
    ]


def _declared(system: System) -> Iterator[Element]:
    e, tables = system.equations, []
    groups = {
        "States": ([] if e.discrete else e.x, e.ranges),
        "Signals": (e.signals, e.signal_ranges),
        "Unknowns": (e.unknowns, e.unknown_ranges),
    }
    for caption, (variables, ranges) in groups.items():
        if rows := [[v.value, between(ends)] for v, ends in zip(variables, ranges, strict=False)]:
            tables.append(table([["name", "range"], *rows], caption))
    if rows := [[sensor.name, shown(sensor.noise)] for sensor in e.sensors]:
        tables.append(table([["name", "noise"], *rows], "Sensors"))
    rows = [["name", "values", "slew", "delay", "dwell"]]
    for control, ends, kind in zip(e.u, e.ranges[len(e.x) :], e.actuators, strict=True):
        times = kind.slew, kind.delay * e.sample_time, kind.dwell * e.sample_time
        values = ", ".join(map(shown, kind.values)) or between(ends)
        rows.append([control.value, values, *(shown(t) if 0 < t < np.inf else "–" for t in times)])
    yield tag("h2", "What the system declares")
    yield tag("div", *tables, table(rows, "Controls"), kind="tables")
