"""A fitted model as a predictor: its noise, and its state after some readings."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from kernelrl.checks import Floats, as_floats
from kernelrl.models.state_space.fitting import Fit, Problem, run_along
from kernelrl.models.state_space.loops import Dynamics, Run
from kernelrl.models.state_space.records import Records
from kernelrl.models.state_space.stability import mean_jacobian, poles
from kernelrl.models.state_space.structure import Candidate
from kernelrl.models.state_space.subspace import MAX_DELAY

__all__ = ["Predictor", "predictor_of", "together"]

_SETTLED = 400  # readings after which the first state no longer matters


def predictor_of(problem: Problem, fit: Fit) -> "Predictor":
    """Return a fit as a predictor. A free-running one gets a first-order model of its errors."""
    model, errors = fit.model, np.where(problem.scored, fit.errors, 0)
    states = fit.run.regressors[:, : model.size]
    if not model.filtered:
        before = errors[problem.records.earlier(1)] * (problem.records.ages > 0)[:, None]
        both = problem.scored & (before != 0)
        pole = (
            (errors * before).sum(0)
            / np.sqrt((both * errors**2).sum(0) * (both * before**2).sum(0) + 1e-300)
        ).clip(0, 1)
        model, loads = model.with_drifts(0.0), model.size + np.arange(len(pole))
        model.dynamics.matrix[loads, loads], model.dynamics.gain[loads] = pole, np.diag(pole)
        states = np.column_stack([states, pole * before])
        errors = np.where(both | ~both.any(axis=0), errors - pole * before, 0)
    G, loads = model.dynamics.matrix.copy(), np.arange(model.order, model.size)
    G[loads, loads] = G[loads, loads].clip(-1, 1)
    counts = np.maximum(1, (errors != 0).sum(axis=0))
    noise = errors.T @ errors / np.sqrt(np.outer(counts, counts))
    noise += np.diag(1e-9 * noise.diagonal() + 1e-14)
    inputs = fit.run.regressors[:, fit.model.size :][:, : len(model.delays) + 1]
    typical = np.linalg.lstsq(inputs, states, rcond=1e-6)[0]
    left = states - inputs @ typical
    # Another record may start unlike any row of these.
    covariance = left.T @ left / len(left) + np.diag(0.01 * states.var(axis=0) + 1e-14)
    model = replace(model.changed(matrix=G), initial=np.zeros((1, model.size)))
    return Predictor(model, noise, typical, np.linalg.cholesky(covariance), fit.run.mean_kernels)


def together(runs: list[Floats]) -> Floats:
    """Average several models' predictions. Of three or more, the highest and lowest are left out."""
    return np.sort(runs, axis=0)[1:-1].mean(axis=0) if len(runs) > 2 else np.mean(runs, axis=0)


@dataclass(frozen=True, eq=False)
class Predictor:
    """A filtered model, in standardised units.

    Attributes:
        noise: (p, p), the covariance of the errors e.
        typical: (m + 1, n). The state is typically (u, 1) @ typical, ...
        scatter: (n, n) ... plus `scatter` @ a standard normal vector.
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
        shapes = {"matrix": (n + p, n + m + 1 + r), "gain": (n, p), "projections": (r, n + m)}
        shapes |= {"noise": (p, p), "typical": (m + 1, n), "scatter": (n, n)}
        G, K, P, noise, typical, scatter = (
            as_floats(saved[k], k).reshape(s) for k, s in shapes.items()
        )
        *steps, kernels = (
            as_floats(saved[k], k).reshape(h)
            for k in ("weights", "centres", "sharpness", "kernels")
        )
        ordered = bounds[0] == 0 and (np.diff(bounds) > 0).all() and n > p and len(delays) == m
        if not (ordered and 0 <= min(delays) <= max(delays) <= MAX_DELAY and steps[0].size == h):
            raise ValueError("a predictor's parts do not fit together")
        np.linalg.cholesky(noise)
        dynamics = Dynamics._make([G, K, P, *steps, bounds])
        model = Candidate(dynamics, delays, np.zeros((1, n)), np.ones(n), p, filtered=True)
        return cls(model, noise, typical, scatter, kernels)

    def poles(self) -> Floats:
        """Return the poles of the plant's mean linearisation."""
        return poles(self.model.dynamics, self.kernels, self.model.order)

    def step_response(self, steps: int) -> Floats:
        """Return the mean linearisation's response to a unit step at row 0, (steps, p, m)."""
        J, n, m = (
            mean_jacobian(self.model.dynamics, self.kernels),
            self.model.size,
            len(self.model.delays),
        )
        moved, response = np.zeros((len(J), m)), np.zeros((steps + 1 + MAX_DELAY, len(J) - n, m))
        with np.errstate(all="ignore"):
            for t in range(steps):
                moved = J[:, :n] @ moved[:n] + J[:, n:]
                response[t + 1 + np.array(self.model.delays), :, np.arange(m)] = moved[n:].T
        return response[:steps]

    def dead_times(self) -> list[int]:
        """Return the rows that each input waits, beyond the next one, before a sensor shows it."""
        response = np.abs(np.diff(self.step_response(max(self.model.delays) + 8), axis=0)).max(
            axis=1
        )
        shown = response >= 0.15 * response.max(axis=0)
        return np.maximum(shown.argmax(axis=0), self.model.delays).tolist()

    def errors(self, records: Records) -> Floats:
        """Return the one-step errors along records."""
        each = [records.select(span[None]) for span in records.spans(len(records))]
        return records.readings - np.vstack([self.run(record).predictions for record in each])

    def run(self, record: Records) -> Run:
        """Run along one record from its likeliest first state, and freely where readings are missing."""
        inputs, known = record.delayed(self.model.delays), ~np.isnan(record.readings)
        rows = min(_SETTLED, 1 + np.flatnonzero(known.any(axis=1)).max(initial=0))
        weights = known[:rows] / np.sqrt(self.noise.diagonal())
        if rows > 2 * (late := max(self.model.delays) + 1) + self.model.size:
            weights[:late] *= 0.1  # The inputs behind these rows are a guess.
        start = self._first_state(inputs[:rows], record.readings[:rows], weights)
        return run_along(self.model.dynamics, inputs, record.readings, record.starts, start[None])

    def _first_state(self, inputs: Floats, readings: Floats, weights: Floats) -> Floats:
        from scipy.optimize import least_squares

        typical, starts = np.append(inputs[0], 1) @ self.typical, np.array([0, len(inputs)])

        def errors(point: Floats) -> Floats:
            state = typical + self.scatter @ point
            run = run_along(self.model.dynamics, inputs, readings, starts, state[None])
            scaled = np.nan_to_num(weights * (readings - run.predictions)).clip(-1e12, 1e12)
            return np.append(scaled, point)

        with np.errstate(all="ignore"):
            best = least_squares(errors, np.zeros(len(typical)), method="lm", max_nfev=300)
        return typical + self.scatter @ best.x
