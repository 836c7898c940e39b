"""What a report says in words, and the phrases that all its judges share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import product
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from matplotlib.axes import Axes

from kernelrl.checks import Array, Floats
from kernelrl.laws.explanation import shown
from kernelrl.reporting.planes import Run
from kernelrl.reporting.subject import Subject

if TYPE_CHECKING:
    from kernelrl.models.symbolic.simulation import Simulation

__all__ = [
    "FAILURES",
    "MISJUDGED",
    "ROUNDING",
    "RUNS",
    "Findings",
    "Grade",
    "Judgement",
    "Plots",
    "between",
    "disagree",
    "ranges",
    "region",
    "run_figures",
    "share",
]

Grade = Literal["good", "fair", "poor", "unrated", "unknown"]
Plots = dict[str, Callable[[Axes], None]]  # by title

_CUTS = 16
MISJUDGED = 0.25  # an error in a value, as a share of its size, that deserves a caution
RUNS, ROUNDING = 32, 1e-9  # simulated runs, and the breach of a constraint that counts as none
FAILURES = 0.1  # the share of runs that may miss the goal or, under noise, break a constraint
_PURITY = 0.8  # the share of a named region that must be affected
_REACH = 0.15  # the share of the affected states that it must hold


@dataclass
class Judgement:
    """Sentences under three questions, and the `figures` behind them as plain JSON.

    `problems` has those of the subject's own `info`, and then any that the report found.
    """

    grade: Grade
    headline: str
    how_good: list[str] = field(default_factory=list)
    how_sure: list[str] = field(default_factory=list)
    cautions: list[str] = field(default_factory=list)
    figures: dict[str, Any] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)

    def adopt(self, problems: list[str], method: str) -> None:
        """Take in the problems that `train`, `fit` or `solve` found.

        They make the grade poor, unless real episodes have since passed the task's mark, or the
        log cannot tell how good the policy is. Neither of those would justify it.
        """
        if not problems:
            return
        self.problems = list(dict.fromkeys([*problems, *self.problems]))
        found = f"check at the end of {method} found {'problems' if problems[1:] else 'a problem'}."
        if self.grade == "good" and "pass_mark" in self.figures:
            self.grade, self.headline = "unrated", f"{self.headline} But the {found}"
        elif self.grade != "poor" and not (self.grade == "unknown" and method == "fit"):
            self.how_good.insert(0, self.headline)
            self.grade, self.headline = "poor", f"The {found}"

    def ground_in(self, evidence: "Judgement") -> None:
        """Let a log or real episodes set the grade, unless these runs on a model went badly."""
        if self.grade != "poor":
            self.how_good.insert(0, f"On its own model: {self.headline}")
            self.grade, self.headline = evidence.grade, evidence.headline
        self.how_good = evidence.how_good + self.how_good
        self.how_sure = evidence.how_sure + self.how_sure
        self.figures = {"on_model": self.figures, **evidence.figures}
        self.problems = evidence.problems + self.problems

    def answers(self) -> dict[str, list[str]]:
        """Return the sentences under their headings."""
        problems = [problem for problem in self.problems if problem not in self.headline]
        return ({"Problems": problems} if problems else {}) | {
            "How good": self.how_good,
            "How sure": self.how_sure,
            "Where not to trust it": self.cautions,
        }

    def __str__(self) -> str:
        answers = (f"{title}: {' '.join(lines)}" for title, lines in self.answers().items())
        return "\n".join([f"{self.grade.capitalize()}. {self.headline}", *answers])


@dataclass
class Findings:
    """A verdict with what illustrates it: sample runs, what they are, and a titled score plot."""

    verdict: Judgement
    runs: list[Run] = field(default_factory=list)
    runs_are: str = ""
    scores: Plots = field(default_factory=dict)


def between(interval: Any) -> str:
    return f"{shown(interval[0])} to {shown(interval[1])}"


def disagree(expected: Floats, found: Floats) -> bool:
    """Whether the runs' mean misses its prediction by a large share, and by more than chance."""
    if not np.isfinite(gaps := found - expected).all():
        return False
    size = max(abs(expected.mean()), abs(found.mean()))
    return bool(abs(gaps.mean()) > max(MISJUDGED * size, 2 * gaps.std() / len(gaps) ** 0.5))


def ranges(subject: Subject) -> str:
    """Return the end of a sentence that lists the coordinates' ranges, if they are few."""
    texts = [
        f"{c.name} from {between((c.low, c.high))}" for c in subject.coordinates if not c.periodic
    ]
    return f" ({', '.join(texts)})" if 0 < len(texts) <= 3 else ""


def run_figures(runs: "Simulation") -> dict[str, Any]:
    """Return the figures that every verdict on simulated runs has."""
    return {
        "runs": len(runs.costs),
        "duration": float(runs.times[-1]),
        "cost": runs.cost if np.isfinite(runs.cost) else None,
        "violating_runs": int((runs.violations > ROUNDING).sum()),
        "infeasible_runs": int((runs.infeasible > 0).sum()),
    }


def share(fraction: Any) -> str:
    """Return a percentage that is 0% or 100% only if it is exactly so."""
    if 0 < fraction < 0.01:
        return "under 1%"
    return "over 99%" if 0.99 < fraction < 1 else f"{fraction:.0%}"


def region(subject: Subject, states: Floats, affected: Array) -> str:
    """Return a sentence naming one or two thresholds that mark out affected states, if any do."""
    table, texts, sides = subject.table(states), [""], [np.ones(len(states), bool)]
    for coordinate, values in zip(subject.coordinates, table.T, strict=True):
        if (width := coordinate.high - coordinate.low) > 0:
            inner = np.linspace(coordinate.low, coordinate.high, _CUTS + 1)[1:-1]
            cuts = np.round(inner, 1 - int(np.floor(np.log10(width / 2))))
            for cut, (sign, beyond) in product(cuts, {"<": np.less, ">": np.greater}.items()):
                texts.append(f"{coordinate.name} {sign} {cut + 0.0:.10g}")
                sides.append(beyond(values, cut))
    masks = np.array(sides, np.float32)
    sizes, hits = masks @ masks.T, (masks * affected) @ masks.T
    merits = np.where(hits >= _PURITY * sizes, 3 * hits - 2 * sizes, 0)
    first, second = np.unravel_index(merits.argmax(), merits.shape)
    found = hits[first, second] >= max(_REACH * affected.sum(), 20) and merits.max() > 0
    if not found or affected.mean() > 0.75 * _PURITY:
        return ""
    condition = " and ".join(filter(None, dict.fromkeys([texts[first], texts[second]])))
    return f" That includes most states with {condition}."
