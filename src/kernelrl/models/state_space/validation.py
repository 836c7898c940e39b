"""Refits on reweighted rows: without a block to test on it, or at random for the uncertainty."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.compute.threads import parallel_map
from kernelrl.models.state_space.estimation import Predictor, predictor_of, together
from kernelrl.models.state_space.fitting import Fit, Problem
from kernelrl.models.state_space.records import OPENING, Records, Scaling
from kernelrl.models.state_space.stability import poles

__all__ = [
    "HeldOut",
    "block_weights",
    "blurred",
    "bootstrap",
    "held_out_runs",
    "horizon_of",
    "largest_pole",
    "period_of",
    "quarters_of",
    "settles",
]

FOLDS, DRAWS = 4, 16
_CONTEXT = 50  # readings before a free run
_RUNS = 6  # in a fold, at most
_UNLIKE, _ALIKE = 0.4, 0.9  # correlations of the inputs with themselves, within a period and after
_DRIFTING = 100  # rows for which an integrating plant with a load is run free


class HeldOut(NamedTuple):
    """Free runs over rows that the refitted models did not see.

    Attributes:
        spans: (runs, 3): each run's first row, first row without readings, and end.
        predicted, linear: (rows, p), the model's and the linear model's. NaN outside the runs.
    """

    spans: Array
    predicted: Floats
    linear: Floats

    @classmethod
    def restore(cls, arrays: dict[str, Array], records: Records, prefix: str = "") -> "HeldOut":
        """Read the fields from a file's arrays. If they do not fit, raise ValueError."""
        spans, *runs = (arrays[prefix + name] for name in cls._fields)
        spans = spans.astype(int).reshape(-1, 3)
        if not ((spans >= 0) & (spans <= len(records))).all():
            raise ValueError("the model's parts do not fit together")
        return cls(spans, *(run.astype(float).reshape(records.readings.shape) for run in runs))


def largest_pole(fit: Fit) -> float:
    """Return the size of the plant's largest pole."""
    return float(np.abs(poles(fit.model.dynamics, fit.run.mean_kernels, fit.model.order)).max())


def settles(pole: float, records: Records) -> bool:
    """Tell whether a plant with this largest pole forgets its first state well within a record."""
    return bool(pole < 1 - 4 / records.lengths.max())


def horizon_of(pole: float, records: Records) -> int:
    """Return how long a free run can be meaningful: less than a record if its errors grow."""
    if settles(pole, records):
        return int(records.lengths.max())
    return int(np.clip(2 / max(np.log(pole), 1e-9), 2, _DRIFTING))


def period_of(records: Records) -> int:
    """Return the rows after which the inputs repeat, or else the number of rows."""
    inputs, rows = Scaling.of(records.inputs).inward(records.inputs), len(records)
    products = np.fft.irfft(np.abs(np.fft.rfft(inputs, 2 * rows, axis=0)) ** 2, axis=0).sum(axis=1)
    squares, lags = np.cumsum(np.append(0, (inputs**2).sum(axis=1))), np.arange(3 * rows // 4)
    likeness = 2 * products[lags] / (squares[rows - lags] + squares[-1] - squares[lags] + 1e-9)
    possible = (np.minimum.accumulate(likeness) < _UNLIKE) & (lags >= 2 * FOLDS * OPENING)
    first = int(np.argmax(possible & (likeness > _ALIKE)))
    return first + int(likeness[first : 3 * first // 2].argmax()) if first else rows


def quarters_of(records: Records, period: int) -> Array:
    """Return each row's fold. A motion that repeats is held out in every period, or it is seen."""
    return np.arange(len(records)) % period * FOLDS // period


def held_out_runs(problem: Problem, members: list[Fit], linear: Fit) -> HeldOut:
    """Refit the models without each quarter of the rows in turn, and run them free on it."""
    records, pole = problem.records, largest_pole(members[0])
    horizon = horizon_of(pole, records) if members[0].model.filtered else int(records.lengths.max())
    context = _CONTEXT + max(members[0].model.delays)
    period = len(records) if settles(pole, records) else period_of(records)
    folds = np.where(records.past(OPENING), quarters_of(records, period), -1)
    folds[records.ages == 0] = -1
    predicted = np.full((2, *records.readings.shape), np.nan)

    def test(fold: int) -> Array:
        spans = _spans(records, folds == fold, context, horizon)
        others = problem.weighted(folds != fold)
        refits = {fit: _refitted(others, fit, 12) for fit in dict.fromkeys([*members, linear])}
        for first, free, end in spans:
            record = records.free_run(first, free, end)
            runs = {
                fit: each.run(record).predictions[free - first :] for fit, each in refits.items()
            }
            predicted[:, free:end] = together([runs[fit] for fit in members]), runs[linear]
        return spans

    return HeldOut(np.vstack(parallel_map(test, range(FOLDS))), *predicted)


def _spans(records: Records, held: Array, context: int, horizon: int) -> Array:
    edges = np.flatnonzero(np.diff(held, prepend=False, append=False)).reshape(-1, 2)
    spans = [
        (free - min(context, records.ages[free]), free, min(free + horizon, end))
        for first, end in edges
        for free in range(first, end, horizon)
    ]
    return np.array(spans[:: 1 + (len(spans) - 1) // _RUNS] if spans else [], int).reshape(-1, 3)


def _refitted(problem: Problem, fit: Fit, iterations: int) -> Predictor:
    refit = problem.fit(fit.model, iterations, 1e-6)
    return predictor_of(problem, refit if refit.sound else fit)


def bootstrap(problem: Problem, fits: list[Fit], rng: np.random.Generator) -> list[Predictor]:
    """Return plausible models: refits of each in turn, under `block_weights`."""

    def draw(job: tuple[int, np.random.Generator]) -> Predictor:
        weights = block_weights(len(problem.records), problem.correlation, 100, job[1])
        return _refitted(problem.weighted(weights), fits[job[0] % len(fits)], 5)

    return parallel_map(draw, enumerate(rng.spawn(DRAWS)))


def block_weights(rows: int, correlation: float, most: int, rng: np.random.Generator) -> Floats:
    """Draw the Bayesian bootstrap's weights, in at most so many blocks as errors are correlated."""
    blocks = int(np.clip(rows / (8 * correlation), 12, most))
    return rng.gamma(1.0, size=blocks)[np.arange(rows) * blocks // rows]


def blurred(predictor: Predictor, inputs: list[int], rng: np.random.Generator) -> Predictor:
    """Return the predictor with the effect of these inputs scaled by a factor of 1 ± 1."""
    model = predictor.model
    G, P = model.dynamics.matrix.copy(), model.dynamics.projections.copy()
    columns, factors = model.size + np.array(inputs, int), 1 + rng.normal(size=len(inputs))
    G[:, columns] *= factors
    P[:, columns] *= factors
    return replace(predictor, model=model.changed(matrix=G, projections=P))
