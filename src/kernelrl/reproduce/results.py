"""The runs of an experiment, gathered by method, as text, plain data or a plot."""

import statistics
import textwrap
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any

from kernelrl.archive import PathLike
from kernelrl.reproduce.catalogue import EXPERIMENTS, Size
from kernelrl.reproduce.experiment import SECONDS, Curve, Experiment, Outcome, Point
from kernelrl.reproduce.scores import Quantity, Row, figure_text

__all__ = ["Reproduction"]

_LINE = 100


@dataclass(repr=False)
class Reproduction:
    """What `run` measured. Print it for the tables.

    Attributes:
        rows: each method's score, in the units of `measure`.
        curves: for each curve and method, the quantity at each value of the curve's axis.
        notes: where the set-up differs from the paper's.
    """

    name: str
    title: str
    measure: str
    samples: int
    runs: int
    seed: int
    notes: list[str]
    rows: dict[str, Row] = field(default_factory=dict)
    curves: dict[Curve, dict[str, dict[float, Quantity]]] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        name: str,
        experiment: Experiment,
        size: Size,
        seed: int,
        readings: Iterable[Outcome | Point],
    ) -> "Reproduction":
        """Gather the readings of all runs."""
        notes, (title, _, full) = list(experiment.notes), EXPERIMENTS[name]
        if experiment.published:
            notes.insert(
                0,
                f"Published figures are means of {full.runs} runs at the full size of "
                f"{full.samples:,} samples, and most are read off plots.",
            )
        result = cls(name, title, experiment.measure, *size, seed, notes)
        for reading in readings:
            result._add(reading)
        for method, value in experiment.published.items():
            result.rows.setdefault(method, Row()).published = value
        return result

    @property
    def heading(self) -> str:
        return f"{self.title}: {self.samples:,} samples, {self.runs} run{'s' * (self.runs > 1)}"

    def plot(self, path: PathLike, *, force: bool = False) -> None:
        """Save the scores beside the published ones, and the curves, as .png, .svg or .pdf.

        A file other than an unchanged plot is replaced only with `force`.
        """
        from kernelrl.reproduce.plots import save_plot

        save_plot(self.heading, self.measure, self.rows, self.curves, path, force)

    def to_json(self) -> dict[str, Any]:
        """Return everything as plain data, with each run's values."""
        facts = "name", "title", "measure", "samples", "runs", "seed", "notes"
        rows = [
            {"method": method, **_plain(row.score), "published": row.published}
            | {"details": {column: quantity.values for column, quantity in row.details.items()}}
            for method, row in self.rows.items()
        ]
        curves = [
            curve._asdict()
            | {"lines": {m: [{"x": x, **_plain(f)} for x, f in at.items()] for m, at in by.items()}}
            for curve, by in self.curves.items()
        ]
        return {fact: getattr(self, fact) for fact in facts} | {"rows": rows, "curves": curves}

    def __str__(self) -> str:
        blocks = [f"{self.heading}. Means ± standard errors.", self._summary()]
        for curve, lines in self.curves.items():
            blocks.append(f"{curve.title}: {curve.measure}, by {curve.axis}")
            blocks.append(_curve_table(lines))
        return "\n\n".join([*blocks, *(textwrap.fill(note, _LINE) for note in self.notes)])

    def __repr__(self) -> str:
        return f"<Reproduction of {self.heading}>"

    def _add(self, reading: Outcome | Point) -> None:
        if isinstance(reading, Point):
            line = self.curves.setdefault(reading.curve, {}).setdefault(reading.method, {})
            line.setdefault(reading.x, Quantity()).values.append(float(reading.value))
            return
        row = self.rows.setdefault(reading.method, Row())
        row.score.values.append(float(reading.score))
        for column, value in reading.details.items():
            row.details.setdefault(column, Quantity()).values.append(float(value))

    def _summary(self) -> str:
        rows = self.rows.values()
        columns = {
            self.measure: [str(row.score) if row.score.values else "not run" for row in rows]
        }
        if any(row.published for row in rows):
            columns["published"] = [
                figure_text(row.published) if row.published else "" for row in rows
            ]
        for name in dict.fromkeys(name for row in rows for name in row.details):
            # The first run may compile, so times are medians.
            typical = statistics.median if name == SECONDS else statistics.mean
            columns[name] = [
                figure_text(typical(row.details[name].values)) if name in row.details else ""
                for row in rows
            ]
        return _markdown(self.rows, columns)


def _curve_table(lines: dict[str, dict[float, Quantity]]) -> str:
    places = next(iter(lines.values()))
    return _markdown(lines, {f"{x:,}": [str(line[x]) for line in lines.values()] for x in places})


def _markdown(methods: Iterable[str], columns: dict[str, list[str]]) -> str:
    """Return a table that lines up in a terminal, and is Markdown too."""
    names = ["method", *methods]
    width = max(map(len, names))
    cells = [[name.ljust(width) for name in names]]
    for head, column in columns.items():
        width = max(map(len, [head, *column, "--:"]))
        cells.append([cell.rjust(width) for cell in (head, *column)])
    rule = ["-" * len(cells[0][0]), *("-" * (len(column[0]) - 1) + ":" for column in cells[1:])]
    head_row, *body = zip(*cells, strict=True)
    return "\n".join(f"| {' | '.join(row)} |" for row in (head_row, rule, *body))


def _plain(quantity: Quantity) -> dict[str, Any]:
    count = len(quantity.values)
    mean, error = quantity.mean if count else None, quantity.error if count > 1 else None
    return {"mean": mean, "error": error, **asdict(quantity)}
