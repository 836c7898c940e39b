"""A fitted model as a predictor: its noise, and its state after some readings."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from kernelrl.checks import Array, Floats, as_floats
from kernelrl.models.state_space.fitting import Fit, Problem, run_along
from kernelrl.models.state_space.loops import Dynamics, Run
from kernelrl.models.state_space.records import BLOCKS, OPENING, Records
from kernelrl.models.state_space.stability import mean_jacobian, poles
from kernelrl.models.state_space.structure import Candidate
from kernelrl.models.state_space.subspace import MAX_DELAY

__all__ = ["Predictor", "carried", "predictor_of", "restart_excess", "together"]

_NUDGE, _MOST_STEPS = 1e-6, 20
_SETTLED = 200  # readings after which the first state no longer matters


def predictor_of(problem: Problem, fit: Fit) -> "Predictor":
    """Return a fit as a predictor. A free-running one gets a first-order model of its errors."""
    model, errors = fit.model, np.where(problem.scored, fit.errors, 0)
    states = fit.run.regressors[:, : model.size]
    if not model.filtered:
        before = errors[problem.records.earlier(1)] * (problem.records.ages > 0)[:, None]
        both = problem.scored & (before != 0)
        sizes = np.sqrt((both * errors**2).sum(axis=0) * (both * before**2).sum(axis=0) + 1e-300)
        pole = ((errors * before).sum(axis=0) / sizes).clip(0, 1)
        model, loads = model.with_drifts(0.0), model.size + np.arange(len(pole))
        model.dynamics.matrix[loads, loads], model.dynamics.gain[loads] = pole, np.diag(pole)
        states = np.column_stack([states, pole * before])
        errors = np.where(both | ~both.any(axis=0), errors - pole * before, 0)
    G, loads = model.dynamics.matrix.copy(), np.arange(model.order, model.size)
    G[loads, loads] = G[loads, loads].clip(-1, 1)
    model = replace(model.changed(matrix=G), initial=np.zeros((1, model.size)))
    inputs = fit.run.regressors[:, fit.model.size :][:, : len(model.delays) + 1]
    typical: Array = np.linalg.lstsq(inputs, states, rcond=1e-6)[0]
    left = states - inputs @ typical
    # Another record may start unlike any row of these.
    scatter = np.linalg.cholesky(left.T @ left / len(left) + np.diag(0.01 * states.var(0) + 1e-14))
    return Predictor(model, _covariance(errors), typical, scatter, fit.run.mean_kernels)


def _covariance(errors: Floats) -> Floats:
    """Return the covariance of errors that are 0 where missing."""
    counts = np.maximum(1, (errors != 0).sum(axis=0))
    covariance = errors.T @ errors / np.sqrt(np.outer(counts, counts))
    return covariance + np.diag(1e-9 * covariance.diagonal() + 1e-14)


def together(runs: list[Floats]) -> Floats:
    """Average predictions. Of three or more, the highest and the lowest are left out."""
    return np.sort(runs, axis=0)[1:-1].mean(axis=0) if len(runs) > 2 else np.mean(runs, axis=0)


@dataclass(frozen=True, eq=False)
class Predictor:
    """A filtered model, in standardised units.

    Attributes:
        noise: (p, p), the covariance of the errors e.
        typical, scatter: (m + 1, n) and (n, n). Along the records, the state is about
            (u, 1) @ typical + scatter @ a standard normal vector.
        kernels: each step's mean kernel value along the records.
    """

    model: Candidate
    noise: Floats
    typical: Floats
    scatter: Floats
    kernels: Floats

    def to_json(self) -> dict[str, Any]:
        """Return plain data."""
        arrays = self.model.dynamics._asdict() | vars(self)
        del arrays["model"]
        return {"delays": list(self.model.delays)} | {k: a.tolist() for k, a in arrays.items()}

    @classmethod
    def from_json(cls, saved: dict[str, Any], p: int, m: int) -> Self:
        """Undo `to_json`, for p sensors and m inputs. Anything inconsistent raises ValueError."""
        bounds, delays = np.array(saved["bounds"], int).ravel(), tuple(map(int, saved["delays"]))
        n, r, h = len(saved["gain"]), len(bounds) - 1, bounds[-1]

        def part(name: str, *shape: int) -> Floats:
            return as_floats(saved[name], name).reshape(shape)

        ordered = bounds[0] == 0 and (np.diff(bounds) > 0).all() and len(delays) == m
        if not (ordered and p < n and 0 <= min(delays) <= max(delays) <= MAX_DELAY):
            raise ValueError("a predictor's parts do not fit together")
        G, K = part("matrix", n + p, n + m + 1 + r), part("gain", n, p)
        steps = part("weights", h), part("centres", h), part("sharpness", h)
        dynamics = Dynamics(G, K, part("projections", r, n + m), *steps, bounds)
        model = Candidate(dynamics, delays, np.zeros((1, n)), np.ones(n), p, filtered=True)
        np.linalg.cholesky(noise := part("noise", p, p))
        first_state = part("typical", m + 1, n), part("scatter", n, n)
        return cls(model, noise, *first_state, part("kernels", h))

    def poles(self) -> Array:
        """Return the poles of the plant's mean linearisation."""
        return poles(self.model.dynamics, self.kernels, self.model.order)

    def step_response(self, steps: int) -> Floats:
        """Return the mean linearisation's response to a unit step at row 0, (steps, p, m)."""
        J = mean_jacobian(self.model.dynamics, self.kernels)
        n, m = self.model.size, len(self.model.delays)
        moved, response = np.zeros((len(J), m)), np.zeros((steps + 1 + MAX_DELAY, len(J) - n, m))
        with np.errstate(all="ignore"):
            for t in range(steps):
                moved = J[:, :n] @ moved[:n] + J[:, n:]
                response[t + 1 + np.array(self.model.delays), :, np.arange(m)] = moved[n:].T
        return response[:steps]

    def run(self, records: Records) -> Run:
        """Run along records from their likeliest first states; freely where none is read."""
        inputs = records.delayed(self.model.delays)
        first = self._first_states(records, inputs)
        return run_along(self.model.dynamics, inputs, records.readings, records.starts, first)

    @np.errstate(all="ignore")
    def _first_states(self, records: Records, inputs: Floats) -> Floats:
        """Return the likeliest first states, by Gauss-Newton steps, for all records at once."""
        known = ~np.isnan(records.readings) & (records.ages < _SETTLED)[:, None]
        guessed = records.ages <= max(self.model.delays)  # the inputs behind these rows
        others = np.add.reduceat(known.any(axis=1) & ~guessed, records.starts[:-1])
        trust = np.where(guessed & np.repeat(others > 3 * self.model.size, records.lengths), 0.1, 1)
        count, n = len(records.lengths), self.model.size
        ages = np.arange(1 + records.ages[known.any(axis=1)].max(initial=0))
        rows = records.starts[:-1, None] + np.minimum(ages, records.lengths[:, None] - 1)
        weights = (known * trust[:, None])[rows] * (ages < records.lengths[:, None])[..., None]
        weights /= np.sqrt(self.noise.diagonal())
        typical = inputs[rows[:, 0]] @ self.typical[:-1] + self.typical[-1]
        # Each record runs n + 1 times, for finite differences.
        copies, nudges = np.tile(rows.ravel(), n + 1), _NUDGE * np.eye(n + 1, n, -1)[:, None]
        given = inputs[copies], records.readings[copies], np.arange(0, len(copies) + 1, len(ages))

        def errors(points: Floats) -> Floats:
            states = typical + (points + nudges) @ self.scatter.T
            run = run_along(self.model.dynamics, *given, states.reshape(-1, n))
            misses = (given[1] - run.predictions).reshape(n + 1, *weights.shape)
            scaled = np.where(weights > 0, weights * misses, 0).reshape(n + 1, count, -1)
            with_prior = np.concatenate([scaled, points + nudges], axis=2)
            return np.nan_to_num(with_prior, nan=1e50).clip(-1e50, 1e50)

        points, length = np.zeros((count, n)), np.ones((count, 1))
        now = errors(points)
        for _ in range(_MOST_STEPS):
            slopes = np.moveaxis(now[1:] - now[0], 0, 2) / _NUDGE
            step = -length * (np.linalg.pinv(slopes) @ now[0, ..., None])[..., 0]
            new, cost = errors(points + step), (now[0] ** 2).sum(axis=1)
            gain = cost - (new[0] ** 2).sum(axis=1)
            better = gain[:, None] > 0
            points, now = points + better * step, np.where(better, new, now)
            length = np.where(better, np.minimum(1, 2 * length), length / 4)
            if (np.abs(gain) < 0.01 + 1e-3 * cost).all():
                break
        return typical + points @ self.scatter.T


def carried(fit: Fit, source: Records, target: Records, iterations: int) -> Fit:
    """Fit a model further on other records than its own."""
    run = predictor_of(Problem.of(source, fit), fit).run(target)
    first = np.ascontiguousarray(run.regressors[target.starts[:-1], : fit.model.size])
    return Problem.of(target, fit).fit(replace(fit.model, initial=first), iterations)


def restart_excess(problem: Problem, fit: Fit) -> float:
    """Return the share that a free-run fit's mean e² gains when short openings set its state.

    That exposes slow modes that fit a record only from a first state chosen with hindsight.
    """
    records = problem.records
    spans = records.spans(max(4 * OPENING, len(records) // BLOCKS + 1))
    shifted = np.column_stack([spans.sum(axis=1) // 2, spans[:, 1]])
    spans = np.vstack([spans, shifted[np.diff(shifted)[:, 0] > 4 * OPENING]])
    parts, rows = records.select(spans), np.concatenate([np.arange(*span) for span in spans])
    openings = np.where(parts.past(OPENING)[:, None], np.nan, parts.readings)
    run = predictor_of(problem, fit).run(replace(parts, readings=openings))
    late = problem.scored[rows] & parts.past(len(records))[:, None]
    both = parts.readings - run.predictions, fit.errors[rows]
    with np.errstate(all="ignore"):
        restarted, fitted = ((np.where(late, e, 0) ** 2).sum(axis=0) + 1e-12 for e in both)
        ratio = np.exp(np.log(restarted / fitted).mean())
    return max(0.0, float(ratio) - 1) if ratio < np.inf else np.inf
