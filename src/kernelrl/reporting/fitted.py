"""Reports on the policies with memory that `fit` makes. A log or real episodes grade them."""

from collections.abc import Iterator
from functools import partial
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np
from matplotlib.axes import Axes

from kernelrl.checks import Floats
from kernelrl.data.transitions import Transitions
from kernelrl.laws.explanation import shown
from kernelrl.reporting.markup import WIDE, document, figure, table, tag
from kernelrl.reporting.page import verdict_section
from kernelrl.reporting.policies import judge_episodes, judge_estimate
from kernelrl.reporting.style import BLUE, label
from kernelrl.reporting.verdict import Judgement

__all__ = ["evidence_on", "pid_page"]

_MOST_STEPS, _MOST_TRACES = 2000, 12
_HEIGHT = 2.2  # inches


def evidence_on(
    policy: Any, against: Any, episodes: int | None, seed: int
) -> tuple[Judgement, Transitions | None]:
    """Return the verdict of a log, an environment or the saved estimate, and its steps if any."""
    if isinstance(against, Transitions) or (against is None and policy.info.get("estimate")):
        return judge_estimate(policy, against, seed, None)[0], against
    if against is None:
        advice = ["Name an environment or a log to find out."]
        return Judgement("unknown", "This policy has not been tested.", advice), None
    return judge_episodes(policy, against, episodes, seed)[:2]


def pid_page(policy: Any, verdict: Judgement, steps: Transitions | None, title: str) -> str:
    """Return the page of a PID controller: the verdict, its gains, and the first episode."""
    law, rows = policy.law, [["action", "reading", "proportional", "integral", "derivative"]]
    gains = np.stack([law.proportional, law.integral[:, :-1], law.derivative], axis=2)
    for i, j in np.argwhere(gains.any(axis=2)):
        rows.append([policy.action_names[i], policy.names[j], *map(shown, gains[i, j])])
    for name, constant in zip(policy.action_names, law.integral[:, -1], strict=True):
        rows += [[name, "1", "", shown(constant), ""]] * bool(constant)
    origin = "A copy of the PID controller that made its log."
    header = tag("header", tag("h1", title), tag("p", origin))
    listed = tag("div", table(rows, "With time in steps"), kind="tables")
    sections = [tag("section", tag("h2", "Gains"), listed)]
    if steps is not None:
        sections.insert(0, tag("section", *_first_episode(steps)))
    return document(title, [header, verdict_section(verdict), *sections])


def _first_episode(steps: Transitions) -> Iterator[Element]:
    rows = np.flatnonzero(steps.episodes == steps.episodes[0])[:_MOST_STEPS]
    names = [*steps.names, *steps.signal_names, *steps.action_names]
    actions = steps.actions[rows].reshape(len(rows), -1)
    columns = np.hstack([steps.states[rows], steps.signals[rows], actions]).T
    plots = [
        figure(name, partial(_column, values), _HEIGHT, width=WIDE)
        for name, values in list(zip(names, columns, strict=True))[:_MOST_TRACES]
    ]
    yield tag("h2", "Time traces")
    yield tag("p", "These are the first steps of the log or the episodes that it was judged by.")
    yield tag("div", *plots, kind="grid wide")


def _column(values: Floats, ax: Axes) -> None:
    ax.plot(values, color=BLUE, lw=1.0)
    label(ax, "step")
