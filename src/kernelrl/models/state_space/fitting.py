"""Fit a model of given structure to records, by the prediction-error method.

The cost is Σ_sensors (N / τ) log(mean e²) plus the prior's penalty: a deviance in which the noise's
size is profiled out, and τ correlated errors count as one. Without a filter, e is the error
of a free run.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.compute.simd import LANES, aligned
from kernelrl.compute.threads import parallel_map
from kernelrl.models.state_space.loops import Dynamics, Run, sensitivities, simulate
from kernelrl.models.state_space.marquardt import Grams, Normal, minimise
from kernelrl.models.state_space.records import BLOCKS, CHUNK, Piece, Records
from kernelrl.models.state_space.stability import FilterBarrier, Growth
from kernelrl.models.state_space.structure import Candidate, Prior, flatten, unflatten

__all__ = ["Fit", "Problem", "correlation_time", "run_along"]

Guard = Growth | FilterBarrier

_THREADED = 20_000  # rows from which records are shared out among threads
_FLOOR = 1e-10  # the mean square below which no model is better than another
_WORST, _OUTLYING = 30.0, 10.0  # what a block may add, in mean squares and in median blocks
_LEAST_SENSITIVE = 0.01  # of the median, for damping
_AMPLE = 300  # independent errors from which a free run's prior may widen
_FEWEST = 100  # independent errors that any log is taken to hold


def run_along(
    dynamics: Dynamics, inputs: Floats, readings: Floats, starts: Array, initial: Floats
) -> Run:
    """Return a model's run along records whose inputs are delayed already."""
    kernels = np.zeros((len(initial), len(dynamics.weights)))
    run = Run(np.empty((len(inputs), dynamics.matrix.shape[1])), np.empty(readings.shape), kernels)

    def one(i: int) -> None:
        own = run._replace(kernels=kernels[i : i + 1])
        simulate(dynamics, inputs, readings, starts[i : i + 2], initial[i : i + 1], own)

    if len(inputs) < _THREADED or len(initial) > 64:
        simulate(dynamics, inputs, readings, starts, initial, run)
    else:
        parallel_map(one, range(len(initial)))
    return run


def correlation_time(errors: Floats) -> float:
    """Return τ = Σ ρ², over the lags at which the errors' autocorrelation ρ is still alive."""
    errors = np.nan_to_num(errors).clip(-1e50, 1e50)
    size = 2 ** int(np.ceil(np.log2(2 * len(errors))))
    spectrum = np.abs(np.fft.rfft(errors, size, axis=0)) ** 2
    covariance = np.fft.irfft(spectrum, axis=0)[: len(errors) // 4 + 2]
    squares = ((covariance[1:] / (covariance[0] + 1e-300)) ** 2).mean(axis=1)
    alive = np.cumprod(squares + np.roll(squares, -1) > 0.005)
    return float(1 + 2 * squares @ alive)


class _Trial(NamedTuple):
    cost: float
    shared: Floats
    initial: Floats
    dynamics: Dynamics
    run: Run
    errors: Floats
    variances: Floats
    active: list[Guard]


@dataclass(frozen=True, eq=False)
class Fit:
    """A fitted model, and how it did.

    Attributes:
        errors: e in every row, with NaN where the reading is missing.
        loss: the log of the mean e², averaged over the sensors.
        freedom: the effective number of parameters, first states included.
        damping: where Levenberg-Marquardt left it.
        penalty: the prior's.
        held_out: the loss under cross-validation, if that has been found.
    """

    model: Candidate
    run: Run
    errors: Floats
    loss: float = np.inf
    freedom: float = 0.0
    damping: float = 1e-4
    penalty: float = 0.0
    held_out: float = np.inf

    @property
    def sound(self) -> bool:
        """Whether the fit got anywhere: a start whose run overflows does not."""
        return bool(self.loss < np.inf)


class Problem:
    """Standardised records, and the weight of each row's errors. At 0 a row is only run through.

    Attributes:
        correlation: τ.
        work: roughly the seconds that the fits so far have taken on one core. Budgets count this
            and not the clock, so that a seed repeats its result.
    """

    def __init__(self, records: Records, weights: Floats, correlation: float = 1.0) -> None:
        self.records, self.weights, self.correlation, self.work = records, weights, correlation, 0.0
        self.roots = np.sqrt(weights)[:, None] * ~np.isnan(records.readings)
        self.scored, self.counts = self.roots > 0, (self.roots**2).sum(axis=0) + 1e-9

    @classmethod
    def of(cls, records: Records, fit: Fit) -> "Problem":
        """Return the problem on which to fit a chosen model further."""
        scored = records.scored(max(fit.model.delays))
        problem = cls(records.jittered if fit.model.filtered else records, scored)
        problem.correlation = problem.correlation_of(fit)
        return problem

    @property
    def evidence(self) -> float:
        """The number of independent errors."""
        return float(self.counts.sum() / self.correlation)

    def weighted(self, factors: Array | float) -> "Problem":
        """Return a new problem, with the weights multiplied."""
        return Problem(self.records, self.weights * factors, self.correlation)

    def correlation_of(self, fit: Fit) -> float:
        """Return τ for a fit's errors."""
        most = max(1.0, self.counts.max() / _FEWEST)
        return min(correlation_time(fit.errors[max(fit.model.delays) + 1 :]), most)

    def run(self, model: Candidate) -> Run:
        """Return a model's run along the records."""
        records = self.records
        inputs = records.delayed(model.delays)
        return run_along(model.dynamics, inputs, records.readings, records.starts, model.initial)

    @np.errstate(all="ignore")
    def fit(
        self, model: Candidate, iterations: int, damping: float = 1e-4, prior: Prior | None = None
    ) -> Fit:
        """Improve a model and its initial states, under its own prior or else this one."""
        goal, tolerance = _Objective(self, model, prior), max(0.03, 1e-4 * self.evidence)
        trial, normal, damping, done = minimise(
            goal.evaluate, goal.linearise, goal.start, model.initial, iterations, tolerance, damping
        )
        self.work += (done + 1) * goal.seconds
        fitted = replace(model, dynamics=trial.dynamics, initial=trial.initial)
        if normal is None or not np.abs(trial.run.regressors).max() < 1e8:
            return Fit(fitted, trial.run, trial.errors)
        freedom = (1 - goal.precision * normal.covariance().diagonal()).clip(0, 1).sum()
        freedom += (1 - goal.local / normal.local.diagonal(0, 1, 2)).sum()
        loss = float(self.counts @ np.log(trial.variances) / self.counts.sum())
        penalty = float(goal.precision @ (trial.shared - goal.mean) ** 2)
        return Fit(fitted, trial.run, trial.errors, loss, float(freedom), damping, penalty)

    @np.errstate(all="ignore")
    def held_out_loss(self, fit: Fit) -> float:
        """Return a fit's loss under block cross-validation.

        Each block is held out in turn, and one Gauss-Newton step stands in for the fit without it.
        So all blocks together take one pass (Wood 2024, neighbourhood cross-validation).
        """
        goal = _Objective(self, fit.model, None)
        blocks = goal.grams(goal.evaluate(goal.start, fit.model.initial), self.records.blocks)
        self.work += 2 * goal.seconds
        whole, rises = Grams._make(map(sum, zip(*blocks, strict=True))), []
        # What a fit that was cut short could still gain is no part of the rise.
        left = (whole.total - blocks[0].total)[: len(goal.free), -1] / BLOCKS
        for block in blocks[1:]:
            block.total[: len(goal.free), -1] -= left
            block.total[-1] = block.total[:, -1]
            others = Grams(whole.total - block.total, whole.local - block.local)
            others.total[:, -1], others.local[..., -1] = -block.total[:, -1], -block.local[..., -1]
            try:
                shared, local, _ = others.normal(goal.precision, 0, goal.local, 0).step(1e-8)
                rises.append(block.squares_after(shared, local) - block.total[-1, -1])
            except np.linalg.LinAlgError:
                rises.append(np.inf)
        # Where the step is long, it overstates the error: hence the cap and the log scale.
        shares = np.nan_to_num(np.array(rises) * len(rises) / whole.total[-1, -1], nan=np.inf)
        worst = min(_WORST, _OUTLYING * np.median(np.abs(shares)))
        return fit.loss + float(np.log1p(shares.clip(0, worst)).mean())


class _Objective:
    """The cost of one structure, as a function of its free parameters and initial states."""

    def __init__(self, problem: Problem, model: Candidate, prior: Prior | None) -> None:
        mean, spread = prior or model.prior(1 if model.filtered else problem.evidence / _AMPLE)
        self.problem, self.model, self.values = problem, model, flatten(model.dynamics)
        self.free = free = np.flatnonzero(spread)
        self.start, self.mean, self.precision = self.values[free], mean[free], spread[free] ** -2
        self.inputs = problem.records.delayed(model.delays)
        self.local = np.repeat([0.1, 10.0], [model.order, model.drifts])
        self.guards: list[Guard] = [FilterBarrier(len(model.initial))] if model.filtered else []
        if model.stable:
            self.guards.append(Growth(model.order, int(problem.records.lengths.max())))
        self.last = len(free) + model.size
        places = np.full(len(self.values), self.last)
        places[free] = np.arange(len(free))
        self.columns = unflatten(places, model.dynamics)

    @property
    def seconds(self) -> float:
        """Roughly what one iteration takes."""
        model, width, (rows, p) = self.model, self.last, self.problem.scored.shape
        row = 40 + 0.07 * (model.size + p) * (model.size + model.rank + p) * (width + 16)
        row += 0.014 * p * width**2 + 7 * len(model.dynamics.weights)
        return 1e-9 * (1.5e5 + 4e4 * len(model.initial) + rows * row)

    def evaluate(self, shared: Floats, initial: Floats) -> _Trial:
        problem, records, vector = self.problem, self.problem.records, self.values.copy()
        vector[self.free] = shared
        dynamics = unflatten(vector, self.model.dynamics)
        run = run_along(dynamics, self.inputs, records.readings, records.starts, initial)
        errors = records.readings - run.predictions
        kept = np.where(problem.scored, errors, 0) * problem.roots
        variances = np.einsum("ij,ij->j", kept, kept) / problem.counts + _FLOOR
        cost = problem.counts @ np.log(variances) / problem.correlation
        cost += self.precision @ (shared - self.mean) ** 2 + (initial**2 @ self.local).sum()
        last, active = run.predictions[records.starts[1:] - 1], list[Guard]()
        cost = cost if np.isfinite(last).all() and np.isfinite(cost) else np.inf
        for guard in self.guards if cost < np.inf else []:
            if penalty := guard.penalty(dynamics, run.mean_kernels):
                cost, active = cost + penalty, [*active, guard]
        return _Trial(cost, shared, initial, dynamics, run, errors, variances, active)

    def linearise(self, trial: _Trial) -> Normal:
        [grams] = self.grams(trial, self.problem.records.whole)
        normal = grams.normal(self.precision, self.mean - trial.shared, self.local, -trial.initial)
        for guard in trial.active:
            for term, gradient in guard.residuals(trial.dynamics, trial.run.mean_kernels):
                normal.shared[:] += np.outer(gradient[self.free], gradient[self.free])
                normal.shared_gradient[:] -= term * gradient[self.free]
        # A parameter that hardly matters yet would otherwise leap, and spoil every step.
        typical = np.median(normal.shared.diagonal() / self.precision) if len(self.free) else 0
        return normal._replace(floor=_LEAST_SENSITIVE * typical * self.precision)

    def grams(self, trial: _Trial, pieces: list[list[Piece]]) -> list[Grams]:
        """Return the Gram matrices of (∂ŷ/∂θ, ∂ŷ/∂x₀, e) for each block, scaled to unit noise."""
        dynamics, regressors, last = trial.dynamics, trial.run.regressors, self.last
        (n, p), width = dynamics.gain.shape, LANES * (last // LANES + 1)
        scales = self.problem.roots / np.sqrt(trial.variances * self.problem.correlation)
        blocks = 1 + max(each[-1].block for each in pieces)
        local = np.zeros((blocks, len(pieces), n, last + 1))

        def add(records: range) -> Floats:
            total, start = np.zeros((blocks, last + 1, last + 1)), np.eye(n, width, last - n)
            tangent = aligned((2 * n + len(dynamics.projections) + p, width))
            jacobian = aligned((min(CHUNK, len(scales)) * p, width))
            for record in records:
                tangent[:n] = start
                for rows, block in pieces[record]:
                    chunk = regressors[rows], trial.errors[rows], scales[rows]
                    count = sensitivities(dynamics, self.columns, *chunk, tangent, jacobian, last)
                    gram = jacobian[:count, : last + 1].T @ jacobian[:count, : last + 1]
                    total[block] += gram
                    local[block, record] += gram[last - n : last]
            return total

        parts = min(len(pieces), 8) if len(scales) >= _THREADED else 1
        shares = [range(i, len(pieces), parts) for i in range(parts)]
        total = np.sum(parallel_map(np.errstate(all="ignore")(add), shares), axis=0)
        return [Grams(*pair) for pair in zip(total, local, strict=True)]
