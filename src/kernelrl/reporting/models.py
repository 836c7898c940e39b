"""Judge an identified model by its free runs and by tests of its residuals."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from kernelrl.api.models import evaluate_model
from kernelrl.laws.explanation import shown
from kernelrl.models.state_space.scoring import Correlation, FreeRuns, correlation
from kernelrl.reporting.verdict import Grade, Judgement, between, share

__all__ = ["ModelTests", "judge_model"]

_CLOSE, _USELESS = 0.3, 0.9  # free-run errors, as shares of a sensor's standard deviation
_WORSE = 3.0  # times the held-out error, from which a new log is another plant's
_BANDS, _SLIGHT = 1.5, 0.15  # a correlation counts beyond both so many bands and this size
_OPENING = 20  # rows in which the filter finds the state
_ROUNDING = 1e-3  # of a sensor's standard deviation: residuals too small to be worth a test


@dataclass(frozen=True, eq=False)
class ModelTests:
    """What a model's report rests on.

    Attributes:
        own: whether the runs are on the held-out rows of the model's own log.
        whiteness: for each sensor, the autocorrelation of its one-step errors.
        independence: for each sensor and input, their correlation with that input's past.
    """

    model: Any
    runs: FreeRuns
    own: bool
    whiteness: dict[str, Correlation]
    independence: dict[tuple[str, str], Correlation]

    @classmethod
    def of(cls, model: Any, log: Any) -> Self:
        """Test a model on a log, or on its own."""
        runs, delay = evaluate_model(model, log), int(max(model.info["delays"].values()))
        records, inputs = runs.records, model.columns.input_names
        errors = np.where(records.past(_OPENING + delay)[:, None], model.residuals(records), np.nan)
        lags = max(1, min(25 + delay, int(records.lengths.max()) // 4))
        series = {
            name: np.ascontiguousarray(column)
            for name, column in zip(model.names, errors.T, strict=True)
            if np.nanmax(np.abs(column), initial=0) > _ROUNDING * runs.spread[name]
        }
        whiteness = {name: correlation(e, e, records, lags) for name, e in series.items()}
        independence = {
            (name, cause): correlation(e, records.inputs[:, inputs.index(cause)], records, lags)
            for name, e in series.items()
            for cause in model.info["uncertainty"]
        }
        return cls(model, runs, log is None, whiteness, independence)


def judge_model(tests: ModelTests) -> Judgement:
    """Return the verdict."""
    runs, info = tests.runs, tests.model.info
    shares = {name: error / (runs.spread[name] or np.inf) for name, error in runs.errors.items()}
    worst = max(shares, key=lambda name: shares[name])
    where = "held-out rows" if tests.own else "this log"
    problems, slips = list(_problems(tests, shares)), list(_failed_tests(tests))
    grade: Grade = "poor" if problems else "fair" if slips or shares[worst] > _CLOSE else "good"
    headline = (
        f"Running free on {where}, it misses {worst} by {shown(runs.errors[worst])}, which is "
        f"{share(min(shares[worst], 99))} of that sensor's standard deviation."
    )
    if not len(runs.runs.spans):
        grade, headline = "unknown", "The log's records are too short to hold any rows out."
    figures = runs.figures() | {
        "autocorrelation": {name: found.largest for name, found in tests.whiteness.items()},
        "cross_correlation": {
            f"{name}, {cause}": found.largest for (name, cause), found in tests.independence.items()
        },
    }
    good = [
        f"{name}: a root-mean-square error of {shown(error)}, against {shown(runs.linear[name])} "
        "for the best linear model."
        for name, error in runs.errors.items()
    ]
    good += slips or ["Its one-step errors show no pattern in time, nor with the inputs."]
    sure, cautions = list(_confidence(tests)), list(_cautions(tests, shares[worst] > _CLOSE))
    verdict = Judgement(grade, headline, good, sure, cautions, figures, problems)
    verdict.adopt(info["problems"], "identify")
    return verdict


def _problems(tests: ModelTests, shares: dict[str, float]) -> Iterator[str]:
    before = tests.model.info["held_out"]["model"]
    for name, error in ({} if tests.own else tests.runs.errors).items():
        if error > _WORSE * before[name] and shares[name] > _CLOSE:
            yield (
                f"It misses {name} by {shown(error)} here, but by {shown(before[name])} on its own "
                "log. The plant has changed, or is run differently. Identify it from both logs."
            )
        elif (
            shares[name] > _USELESS and error > before[name] and not tests.model.info["closed_loop"]
        ):
            yield f"On this log its free runs of {name} are no better than the mean reading."


def _failed_tests(tests: ModelTests) -> Iterator[str]:
    def fails(found: Correlation) -> bool:
        return found.largest > max(_BANDS * found.band, _SLIGHT)

    for name, found in tests.whiteness.items():
        if fails(found):
            yield (
                f"The one-step errors of {name} follow one another (a correlation of "
                f"{found.largest:.2f}), so the model of the noise and the loads is incomplete."
            )
    for (name, cause), found in tests.independence.items():
        if fails(found):
            yield (
                f"The one-step errors of {name} follow {cause} (a correlation of "
                f"{found.largest:.2f}), so it misses part of that response."
            )


def _confidence(tests: ModelTests) -> Iterator[str]:
    runs, info = tests.runs, tests.model.info
    how = "by models refitted without those rows" if tests.own else "each from its first readings"
    yield f"That is from {len(runs.runs.spans):,} run(s) of up to {runs.horizon:,} rows, {how}."
    if tests.own:
        yield "The model's form was chosen on all rows, so a new log is a harder test."
    for name, spread in info["uncertainty"].items():
        yield f"The response to {name} is uncertain by {share(min(spread, 9.99))} of its size."


def _cautions(tests: ModelTests, loose: bool) -> Iterator[str]:
    model, info = tests.model, tests.model.info
    names = model.names + model.columns.input_names
    known = np.hstack([model.records.readings, model.records.inputs])
    low, high = np.nanmin(known, axis=0), np.nanmax(known, axis=0)
    matters = [i for i, name in enumerate(names) if name in (*model.names, *info["uncertainty"])]
    texts = [f"{names[i]} from {between((low[i], high[i]))}" for i in matters]
    listing = f" ({', '.join(texts)})" if len(texts) <= 4 else ""
    yield f"Outside what its log visited{listing}."
    seen, room = (
        np.hstack([tests.runs.records.readings, tests.runs.records.inputs]),
        0.1 * (high - low),
    )
    beyond = ((seen < low - room) | (seen > high + room)).mean(axis=0)
    for i in (i for i in matters if beyond[i] > 0.01):
        yield f"In {share(beyond[i])} of this log's rows {names[i]} is well outside that."
    if loose and info["closed_loop"]:
        yield (
            "A free run cannot know of loads that were not logged. Under feedback they can make it "
            "stray although the response to the actions is right."
        )
    yield from info.get("notes", [])
