"""First guesses from linear regressions: dead times, and a linear model of any order.

The regressors are Laguerre filters of the past, so a few of them remember a slow plant. The model
is the predictor-based subspace estimate (PBSID; Chiuso 2007), which holds in closed loop too.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import cho_factor, cho_solve

from kernelrl.checks import Array, Floats
from kernelrl.compute.lqr import lqr
from kernelrl.models.state_space.loops import laguerre
from kernelrl.models.state_space.records import Records
from kernelrl.models.state_space.structure import Candidate

__all__ = ["Subspace", "dead_times", "history", "poles_for", "regress", "stabilised"]

MAX_DELAY = 100


class Regression(NamedTuple):
    """Least-squares coefficients, and what they leave of the targets."""

    coefficients: Floats
    residuals: Floats


def regress(regressors: Floats, targets: Floats) -> Regression:
    """Solve least squares, with just enough of a ridge for regressors that repeat one another."""
    gram = regressors.T @ regressors
    gram.flat[:: len(gram) + 1] += 1e-12 * gram.diagonal() + 1e-12
    coefficients = cho_solve(cho_factor(gram), regressors.T @ targets)
    return Regression(coefficients, targets - regressors @ coefficients)


def history(values: Floats, starts: Array, pole: float, depth: int) -> Floats:
    """Return (rows, columns · depth) Laguerre filters of the rows before each one."""
    out = np.empty((*values.shape, depth))
    laguerre(np.ascontiguousarray(values), starts, pole, out)
    return out.reshape(len(values), -1)


def poles_for(records: Records) -> list[float]:
    """Return Laguerre poles whose memories span those that the records could show."""
    return [0.0] + [1 - 1 / rows for rows in (3, 10, 30) if 15 * rows <= records.lengths.max()]


def usable(records: Records, lead: int) -> Array:
    """Return the rows that have a reading, past each record's first `lead` or its first quarter."""
    return records.past(lead) & (records.ages > 0) & ~np.isnan(records.readings).all(axis=1)


def dead_times(records: Records, depth: int) -> tuple[int, ...]:
    """Return the dead times at which `depth` filters of each input best predict the readings."""
    y, u, starts = records.filled, records.inputs, records.starts
    longest = int(min(MAX_DELAY, records.lengths.max() // 6))
    rows = np.flatnonzero(usable(records, 3))
    rows = rows[:: 1 + len(rows) // 4000]
    lags = np.arange(longest + 1)
    sources = rows - np.minimum(records.ages[rows], lags[:, None])
    best, least = (0,) * u.shape[1], np.inf
    for pole in poles_for(records):
        own = np.column_stack([history(y, starts, pole, depth + 2), np.ones(len(y))])[rows]
        pasts = np.split(history(u, starts, pole, depth), u.shape[1], axis=1)
        delays, loss = [0] * len(pasts), np.inf
        for j in [*range(len(pasts))] * min(2, len(pasts)):
            others = [past[sources[delays[i]]] for i, past in enumerate(pasts) if i != j]
            losses = _losses(np.column_stack([own, *others]), pasts[j][sources], y[rows])
            delays[j], loss = int(losses.argmin()), losses.min()
        if loss < least:
            best, least = tuple(delays), loss
    return best


def _losses(common: Floats, options: Floats, targets: Floats) -> Floats:
    """Return Σ log(squared error) of regressions on `common` and each of (k, rows, q) options."""
    basis = np.linalg.qr(common)[0]
    left, shared = targets - basis @ (basis.T @ targets), basis.T @ options
    whole = options.mT @ options
    grams = whole * (1 + 1e-10 * np.eye(whole.shape[1])) - shared.mT @ shared
    products = options.mT @ left
    explained = products * np.linalg.solve(grams + 1e-10 * np.eye(whole.shape[1]), products)
    return np.log(np.maximum((left**2).sum(axis=0) - explained.sum(axis=1), 1e-20)).sum(axis=1)


class Subspace:
    """The states of a long autoregression with inputs, in the order of their effect on it."""

    def __init__(self, records: Records, delays: tuple[int, ...], pole: float) -> None:
        self.records, self.delays, self.inputs = records, delays, records.delayed(delays)
        y, columns = records.filled, len(delays) + records.readings.shape[1]
        depth = int(
            np.clip(min(len(y) / (12 * columns), records.lengths.max() / 4, 96 / columns), 2, 12)
        )
        past = history(np.column_stack([self.inputs, y]), records.starts, pole, depth)
        self.rows = np.flatnonzero(usable(records, max(delays) + int(depth / (1 - pole))))
        past -= past[self.rows].mean(axis=0)
        regressors = np.column_stack([past, self.inputs, np.ones(len(y))])[self.rows]
        fitted = regress(regressors, y[self.rows])
        self.loss = float(np.log((fitted.residuals**2).mean(axis=0) + 1e-20).sum())
        # What the past alone goes on to predict, seen through each further all-pass, is a shift.
        effects = fitted.coefficients[: past.shape[1]].T.reshape(-1, columns, depth)
        shifts = [effects @ np.eye(depth, k=-k) for k in range(depth)]
        future = past @ np.reshape(shifts, (-1, past.shape[1])).T
        _, _, directions = np.linalg.svd(np.linalg.qr(future[self.rows], mode="r"))
        self.states = future @ directions.T
        self.states /= self.states[self.rows].std(axis=0) + 1e-12

    def model(self, order: int) -> Candidate:
        """Return the filtered model with the leading states."""
        records, x = self.records, self.states[:, :order]
        order, rows = x.shape[1], self.rows[~np.isin(self.rows + 1, records.starts)]
        regressors = np.column_stack([x, self.inputs, np.ones(len(x))])[rows]
        fitted = regress(regressors, np.column_stack([x[rows + 1], records.filled[rows]]))
        G, noise = fitted.coefficients.T, fitted.residuals.T @ fitted.residuals / len(rows)
        return Candidate.linear(
            G, kalman_gain(G[:, :order], noise), self.delays, x[records.starts[:-1]]
        )


def kalman_gain(step: Floats, noise: Floats) -> Floats:
    """Return the steady gain for (x', y) = step · x + noise of this covariance, or else 0."""
    floor = 1e-3 * noise.diagonal() + 1e-14
    solved = lqr(step.T, noise + np.diag(floor))
    return -solved.gain.T if solved else np.zeros((step.shape[1], len(step) - step.shape[1]))


def stabilised(model: Candidate) -> Candidate:
    """Return the plant alone, with its unstable poles mirrored into the unit circle."""
    plant = model.unfiltered()
    G, n = plant.dynamics.matrix.copy(), plant.order
    poles, modes = np.linalg.eig(G[:n, :n])
    if np.abs(poles).max(initial=0) > 1:
        G[:n, :n] = (
            modes * (poles / np.maximum(1, np.abs(poles)) ** 2) @ np.linalg.pinv(modes)
        ).real
    return plant.changed(matrix=G)
