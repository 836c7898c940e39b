"""Score either kind of model on a log: by free runs, and by tests of its one-step errors."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from kernelrl.checks import Floats
from kernelrl.data.logs.names import find, listed
from kernelrl.data.transitions import Transitions
from kernelrl.errors import InputError
from kernelrl.models.state_space.records import Records, without_spikes
from kernelrl.models.state_space.validation import HeldOut

__all__ = [
    "Correlation",
    "FreeRuns",
    "correlation",
    "free_runs",
    "records_for",
    "relative_spread",
    "response_time",
    "rms",
]

_CONTEXT = 50  # readings before a free run, besides the dead time
_MOST_RUNS = 400
_SIGMAS = 2.576  # of a band that holds 99%


def rms(errors: Floats) -> Floats:
    """Return each column's root mean square, without the missing rows."""
    counts = np.maximum(1, (~np.isnan(errors)).sum(axis=0))
    return np.sqrt(np.nansum(errors.clip(-1e150, 1e150) ** 2, axis=0) / counts)


def response_time(pole: float, records: Records, responses: int) -> int:
    """Return the rows that a pole takes to settle or to grow, if the records hold so many such."""
    longest = min(records.lengths.max(), max(20, len(records) / responses))
    return int(np.clip(2 / (abs(np.log(pole + 1e-9)) + 1e-9), 5, longest))


def relative_spread(response: Floats, draws: Floats) -> Floats:
    """Return how far step responses (draws, steps, p, m) are from one, as a share of its size."""
    misses = np.nan_to_num(((draws - response) ** 2).sum(axis=(1, 2)), nan=1e300)
    sizes = np.sqrt((response**2).sum(axis=(0, 1)) + 1e-20)
    return np.minimum(np.sqrt(np.quantile(misses, 0.68, axis=0)) / sizes, 1e3)


@dataclass(frozen=True, eq=False, repr=False)
class FreeRuns:
    """A model's free runs along records, beside the best linear model's."""

    names: tuple[str, ...]
    records: Records
    runs: HeldOut

    @property
    def errors(self) -> dict[str, float]:
        """Each sensor's root-mean-square error."""
        return self.by_sensor(rms(self.records.readings - self.runs.predicted))

    @property
    def linear(self) -> dict[str, float]:
        """The same for the linear model."""
        return self.by_sensor(rms(self.records.readings - self.runs.linear))

    @property
    def spread(self) -> dict[str, float]:
        """Each sensor's standard deviation."""
        return self.by_sensor(np.nanstd(self.records.readings, axis=0))

    @property
    def horizon(self) -> int:
        """The rows of the longest run."""
        return int(np.diff(self.runs.spans[:, 1:]).max(initial=0))

    def figures(self) -> dict[str, Any]:
        """Return plain data, in the form of a model's `info["held_out"]`."""
        errors = {"model": self.errors, "linear": self.linear, "spread": self.spread}
        return {**errors, "horizon": self.horizon}

    def __repr__(self) -> str:
        lines = [
            f"{name}: {error:.3g}; the linear model's is {self.linear[name]:.3g}, and the "
            f"readings' standard deviation {self.spread[name]:.3g}."
            for name, error in self.errors.items()
        ]
        head = f"Root-mean-square error of {len(self.runs.spans):,} free run(s)"
        return "\n".join([f"{head}, up to {self.horizon:,} rows long:", *lines])

    def by_sensor(self, values: Floats) -> dict[str, float]:
        """Return a number for each sensor, under its name."""
        return dict(zip(self.names, values.tolist(), strict=True))


def records_for(model: Any, data: Transitions) -> Records:
    """Return a log's records with the model's columns, which are found by name."""

    def places(wanted: tuple[str, ...], given: tuple[str, ...], role: str) -> list[int]:
        matches = [find(name, given) for name in wanted]
        if None in matches:
            raise InputError(
                f"The model needs the {role} {wanted[matches.index(None)]!r}, and the log's are "
                f"{listed(given) or 'none'}. Columns are matched by name."
            )
        return [given.index(str(match)) for match in matches]

    sensors = places(model.names, data.names, "state")
    inputs = places(model.columns.input_names, data.action_names + data.signal_names, "input")
    found = Records.of(data)
    records = Records(found.readings[:, sensors], found.inputs[:, inputs], found.starts)
    return without_spikes(records.unwrapped(model.columns.periods)) if len(found) else records


def free_runs(model: Any, records: Records) -> FreeRuns:
    """Run a model free to the end of each record, after its first rows have set the state.

    A plant that does not settle is run only as far as on its own held-out rows, and then anew.
    """
    context = _CONTEXT + int(max(model.info["delays"].values()))
    horizon = model.info["held_out"]["horizon"]
    horizon = horizon if 0 < 8 * horizon < model.records.lengths.max() else len(records)
    spans = [
        (max(first, free - context), free, min(free + horizon, end))
        for first, end in records.spans(max(1, len(records))).tolist()
        for free in range(first + max(1, min(context, (end - first) // 4)), end, horizon)
    ]
    if not spans:
        raise InputError("The log has no two rows that follow one another.")
    spans = spans[:: 1 + (len(spans) - 1) // _MOST_RUNS]
    runs = np.full((2, *records.readings.shape), np.nan)
    for first, free, end in spans:
        for run, each in zip(runs, (model, model.linear), strict=True):
            predicted = each.predict(records.readings[first:free], records.inputs[first:end])
            run[free:end] = np.nan_to_num(predicted[free - first :], nan=1e150)
    return FreeRuns(model.names, records, HeldOut(np.array(spans), *runs))


class Correlation(NamedTuple):
    """Correlations at lags 1, 2, ..., and the half-width of the band that holds 99% by chance."""

    values: Floats
    band: float

    @property
    def largest(self) -> float:
        """The largest in size."""
        return float(np.abs(self.values).max(initial=0))


def correlation(errors: Floats, earlier: Floats, records: Records, lags: int) -> Correlation:
    """Correlate errors with an earlier series, within records and without missing rows.

    The band allows for both series' own autocorrelation (Bartlett's formula), unless they are one.
    """

    def standard(values: Floats) -> Floats:
        known = values[np.isfinite(values)]
        size = known.std() if len(known) else 0.0
        return np.where(np.isfinite(values), values - known.mean(), 0) / size if size else 0 * ones

    def along(a: Floats, b: Floats) -> Floats:
        sums = [
            (a[k:] * (records.ages[k:] >= k)) @ b[: max(0, len(b) - k)] for k in range(1, lags + 1)
        ]
        return np.array(sums) / count

    ones, count = np.ones(len(errors)), max(1, int(np.isfinite(errors).sum()))
    e, u = standard(errors), standard(earlier)
    overlap = 0.0 if earlier is errors else along(e, e) @ along(u, u)
    return Correlation(along(e, u), _SIGMAS * float(np.sqrt(max(1 + 2 * overlap, 1) / count)))
