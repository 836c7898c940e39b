"""Fit a structure to records by the prediction-error method, and its noise by maximum likelihood.

The deviance is Σ e²/F + log F over the filter's innovations e and their variances F. Two steps take
turns. With the gains held, Levenberg-Marquardt moves the unknowns, the weights and the first
states. Then each variance is scaled by the ratio of the smoother's sums (Fellner and Schall's
update). Without process noise the gains vanish, and e is the free-run error.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from kernelrl.checks import Floats
from kernelrl.models.grey_box.bounds import within
from kernelrl.models.grey_box.loops import Noise, Rows, Track, sensitivities, smoother_sums
from kernelrl.models.grey_box.structure import Structure
from kernelrl.models.state_space.fitting import correlation_time
from kernelrl.models.state_space.marquardt import Grams, Normal, minimise
from kernelrl.models.state_space.records import Piece, Records

__all__ = ["Fit"]

_UNIFORM = 12.0  # the precision of a number that is uniform from 0 to 1
_FIRST_STATE = 4.0  # the precision of a first state, in its spans
_LARGEST_FACTOR = np.log(100.0)  # of a variance in one update
_FEWEST = 100  # independent errors that any log is taken to hold
_RESTLESS = 1.02  # times a sensor's variance: that of innovations with process noise in them


class _Trial(NamedTuple):
    cost: float
    point: Floats
    local: Floats


@dataclass(frozen=True, eq=False)
class Fit:
    """A structure with values for everything, on given records.

    Attributes:
        rows: the records as the filter takes them.
        guesses, spans, local: each record's first state is its guess plus `local` times `spans`.
        floor: the least that each variance may become. Where that is 0 it is not tuned.
        weights: of each row's errors.
        correlation: how many errors count as one.
        settled: whether the point is to stay, so that only the first states move.
    """

    structure: Structure
    records: Records
    rows: Rows
    point: Floats
    guesses: Floats
    spans: Floats
    local: Floats
    noise: Noise
    floor: Noise
    weights: Floats
    correlation: float = 1.0
    settled: bool = False

    @cached_property
    def track(self) -> Track:
        """The filter's run."""
        return self.structure.run(self.rows, self._first(self.point, self.local), self.noise)

    @cached_property
    def scales(self) -> Floats:
        """What turns the innovations into independent errors of unit variance, (rows, p)."""
        return np.sqrt(self.weights[:, None] / (self.track.variances * self.correlation))

    @cached_property
    def prior(self) -> tuple[Floats, Floats]:
        """The mean and the precision of each entry of the point."""
        if self.settled:
            return self.point, np.full(len(self.point), 1e30)
        unknown = np.arange(len(self.point)) < self.structure.count
        return np.where(unknown, 0.5, 0.0), np.where(unknown, _UNIFORM, 1.0)

    @cached_property
    @np.errstate(all="ignore")
    def misfit(self) -> float:
        """The deviance without the prior's penalty; infinite if the run broke down."""
        track, seen = self.track, ~np.isnan(self.rows.readings)
        each = np.where(seen, track.innovations**2 / track.variances + np.log(track.variances), 0)
        total = self.weights @ each.sum(axis=1) / self.correlation
        return float(total) if np.isfinite(total + track.transitions.sum()) else np.inf

    @property
    def deviance(self) -> float:
        """What the fit lowers."""
        return self.misfit + self._penalty(self.point, self.local, self.prior[0])

    @property
    def restless(self) -> bool:
        """Whether it takes process noise to explain the log."""
        return bool((self.usual_variances > _RESTLESS * self.noise.sensors).any())

    @property
    def usual_variances(self) -> Floats:
        """The median variance of each sensor's innovations."""
        return np.ma.median(np.ma.masked_invalid(self.track.variances), axis=0).filled(np.inf)

    def recounted(self) -> "Fit":
        """Return it with errors counted by their autocorrelation, if its run did not break down."""
        if not np.isfinite(self.misfit):
            return self
        most = max(1.0, len(self.records) / _FEWEST)
        return replace(self, correlation=min(correlation_time(self.track.innovations), most))

    def reweighted(self, factors: Floats) -> "Fit":
        """Return it with each row's weight multiplied, which leaves the filter's run as it is."""
        changed = replace(self, weights=self.weights * factors)
        vars(changed)["track"] = self.track
        return changed

    def converged(self, rounds: int, tolerance: float = 0.3) -> "Fit":
        """Improve the point and the noise in turn, and return the best fit on the way."""
        best = fit = self
        for _ in range(rounds):
            before, fit = fit.deviance, fit.improved(4).tuned(3)
            best = min(best, fit, key=lambda each: each.deviance)
            if (
                not abs(before - fit.deviance)
                > tolerance + 1e-4 * len(fit.weights) / fit.correlation
            ):
                break
        # The fixed point is the estimate, though the deviance may be a trifle lower on the way.
        return fit if fit.deviance < best.deviance + 10 else best

    @np.errstate(all="ignore")
    def improved(self, iterations: int, mean: Floats | None = None) -> "Fit":
        """Move the point and the first states under the present gains. `mean` is the prior's."""
        if not np.isfinite(self.misfit):
            return self
        centre = self.prior[0] if mean is None else mean

        def evaluate(point: Floats, local: Floats) -> _Trial:
            first = self._first(point, local)
            run = self.structure.run(self.rows, first, self.noise, self.track, wide=False)
            errors = run.innovations * self.scales
            return _Trial(
                np.vdot(errors, errors) + self._penalty(point, local, centre), point, local
            )

        def linearise(trial: _Trial) -> Normal:
            [grams] = self._grams(self._jacobian(trial.point, trial.local), self.records.whole)
            normal = self.normal(grams, centre - trial.point, -trial.local)
            return within(normal, trial.point[: self.structure.count])

        trial = minimise(evaluate, linearise, self.point, self.local, iterations, 0.05, 1e-6).trial
        moved = replace(self, point=trial.point, local=trial.local)
        return moved if np.isfinite(moved.misfit) else self

    @np.errstate(all="ignore")
    def tuned(self, iterations: int) -> "Fit":
        """Move the variances towards their likeliest. A step grows while it keeps its direction."""
        fit, floor = self, np.concatenate(self.floor)
        boost, last = np.ones(len(floor)), np.zeros(len(floor))
        cuts = np.cumsum([len(part) for part in self.noise])[:-1]
        for _ in range(iterations if np.isfinite(self.misfit) else 0):
            seen, expected = (Noise(*np.split(np.zeros(len(floor)), cuts)) for _ in range(2))
            smoother_sums(fit.track, fit.rows.starts, seen, expected)
            step = np.log(np.concatenate(seen) / np.concatenate(expected))
            step = np.where(np.isfinite(step) & (floor > 0), step, 0)
            boost, last = np.where(step * last > 0, 3 * boost, 1.0), step
            for attempt in boost * step, step / 2:
                factors = np.exp(attempt.clip(-_LARGEST_FACTOR, _LARGEST_FACTOR))
                variances = np.maximum(np.concatenate(fit.noise) * factors, floor)
                trial = replace(fit, noise=Noise(*np.split(variances, cuts)))
                if trial.misfit < fit.misfit:
                    fit = trial
                    break
                boost, last = np.ones(len(floor)), np.zeros(len(floor))
            else:
                break
        return fit

    @cached_property
    def jacobian(self) -> Floats:
        """(rows, p, columns): scaled derivatives in the point and a first state, then errors."""
        return self._jacobian(self.point, self.local)

    @cached_property
    def blocks(self) -> list[Grams]:
        """The Gram matrices of the records' openings, and then of each block of rows."""
        return self._grams(self.jacobian, self.records.blocks)

    @cached_property
    def whole(self) -> Grams:
        """The Gram matrices of all rows."""
        return Grams(*(np.sum(parts, axis=0) for parts in zip(*self.blocks, strict=True)))

    def normal(self, grams: Grams, offset: Floats | float = 0, local: Floats | float = 0) -> Normal:
        """Return the normal equations with the priors, whose means lie at these offsets."""
        precision = np.full(self.structure.order, _FIRST_STATE)
        return grams.normal(self.prior[1], np.asarray(offset), precision, np.asarray(local))

    @cached_property
    @np.errstate(all="ignore")
    def jackknife(self) -> tuple[Floats, float]:
        """The point's change when each block is left out, and the blocks' predictive deviance.

        That is -2 log p(block | the other rows), summed. It allows for the point's error, so
        a block unlike the rest costs little. One Gauss-Newton step stands in for each refit.
        """
        whole, k, steps, total = self.whole, self.structure.count, [], self.misfit
        try:
            volume = np.linalg.slogdet(self.normal(whole).covariance())[1]
            for block in self.blocks[1:]:
                rest = Grams(whole.total - block.total, whole.local - block.local)
                rest.total[:, -1], rest.local[..., -1] = -block.total[:, -1], -block.local[..., -1]
                normal = self.normal(rest)
                shared, _, rise = within(normal, self.point[:k]).step(1e-12)
                total += rise + np.linalg.slogdet(normal.covariance())[1] - volume
                steps.append(shared)
        except np.linalg.LinAlgError:
            total = np.inf
        return np.reshape(steps, (len(steps), len(self.point))), float(np.fmin(total, np.inf))

    def response(self, state: int, disturbances: Floats) -> Floats:
        """Return the scaled change of the predictions if each column were added to a rate."""
        effect = self.track.transitions[:, :, self.structure.order + state]
        first = np.zeros((self.structure.unknowns.stop, disturbances.shape[1]))
        return self._response(self.track, effect[..., None] * disturbances[:, None], first)

    def _response(self, track: Track, forcing: Floats, first: Floats) -> Floats:
        out = np.empty((*track.predictions.shape, first.shape[1]))
        sensitivities(track, self.rows.starts, first, np.ascontiguousarray(forcing), out)
        out *= self.scales[..., None]
        return out

    def _first(self, point: Floats, local: Floats) -> Floats:
        return self.structure.first(self.guesses + local * self.spans, point)

    def _penalty(self, point: Floats, local: Floats, mean: Floats) -> float:
        return float(self.prior[1] @ (point - mean) ** 2 + _FIRST_STATE * np.vdot(local, local))

    def _jacobian(self, point: Floats, local: Floats) -> Floats:
        structure, q = self.structure, len(point)
        n, k, a = structure.order, structure.count, structure.unknowns.stop
        track = self.track
        if q > k or point is not self.point:
            track = structure.run(self.rows, self._first(point, local), self.noise, track)
        first, forcing = np.zeros((a, q + n + 1)), np.zeros((len(track.states), n, q))
        first[structure.unknowns, :k] = np.diag(structure.slopes(point))
        first[:n, q:-1] = np.diag(self.spans)
        forcing[..., k:] = np.tensordot(track.transitions[..., a:], structure.basis, 1)
        jacobian = self._response(track, forcing, first)
        jacobian[..., -1] = track.innovations * self.scales
        return jacobian

    def _grams(self, jacobian: Floats, pieces: list[list[Piece]]) -> list[Grams]:
        n, width = self.structure.order, jacobian.shape[2]
        count = 1 + max(piece.block for record in pieces for piece in record)
        total, local = np.zeros((count, width, width)), np.zeros((count, len(pieces), n, width))
        for i, record in enumerate(pieces):
            for rows, block in record:
                part = jacobian[rows].reshape(-1, width)
                gram = part.T @ part
                total[block] += gram
                local[block, i] += gram[-n - 1 : -1]
        return [Grams(*pair) for pair in zip(total, local, strict=True)]
