"""An extended Kalman filter along records, its smoother's sums, and its forward sensitivities.

The filter's vector z holds the n states and then constants. Only its first a entries have a
covariance. Sensors correct it one at a time, so a missing reading is simply skipped. The compiled
equations carry a tangent in each lane, and the lanes together give the Jacobians.
"""

from typing import NamedTuple

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.compute.jit import compiled, vectorised
from kernelrl.models.symbolic.native import WIDTH, call

__all__ = ["Code", "Noise", "Rows", "Track", "run_filter", "sensitivities", "smoother_sums"]

_UNSEEN = 0.1  # of the first variance, added in each row whose input is from before the record


class Code(NamedTuple):
    """The addresses of one integration step and of the sensors, and how to use them.

    Both read a table with the rows: x, its tangent, the time, the step's length, the constants,
    their tangent, and the inputs. The step writes the first three; the sensors, y and its tangent.
    """

    step: int
    sensors: int
    steps: int
    length: float
    lag: int  # the longest dead time, in rows


class Rows(NamedTuple):
    """Records end to end, with the inputs that act from each row to the next."""

    readings: Floats
    inputs: Floats
    starts: Array


class Noise(NamedTuple):
    """Variances: of z in a record's first row (a,), added in each row (a,), of readings (p,)."""

    first: Floats
    process: Floats
    sensors: Floats


class Track(NamedTuple):
    """A run. The Jacobians have a column for each of the leading entries of z, or none."""

    states: Floats  # (rows, a), predicted from the row before
    predictions: Floats  # (rows, p)
    innovations: Floats  # (rows, p), 0 where a reading is missing
    variances: Floats  # (rows, p), the innovations'; infinite where a reading is missing
    gains: Floats  # (rows, p, a)
    slopes: Floats  # (rows, p, a): ∂y/∂z
    transitions: Floats  # (rows, n, columns): ∂x'/∂z


@compiled
def run_filter(
    code: Code, rows: Rows, first: Floats, noise: Noise, track: Track, frozen: bool
) -> None:
    """Fill the track from each record's `first` z. If `frozen`, its gains and slopes are given."""
    (_, n, columns), (_, p, a), size = track.transitions.shape, track.gains.shape, first.shape[1]
    lanes, constants = WIDTH * max(1, -(-columns // WIDTH)), size - n
    table = np.zeros((2 * size + 2 + rows.inputs.shape[1], lanes))
    out, P, moved = np.empty((2 * p, lanes)), np.empty((a, a)), np.empty(a)
    spare = np.empty((n, a))
    tangents = 2 * n + 2 + constants
    table[2 * n + 1] = code.length
    for i in range(n, columns):
        table[tangents + i - n, i] = 1.0
    for record in range(len(first)):
        z, begin = first[record].copy(), rows.starts[record]
        P[:] = 0.0
        for i in range(a):
            P[i, i] = noise.first[i]
        table[2 * n] = 0.0
        _place(z, n, size, table)
        for t in range(begin, rows.starts[record + 1]):
            for j in range(rows.inputs.shape[1]):
                table[2 * size + 2 + j] = rows.inputs[t, j]
            for i in range(n):
                table[n + i] = 0.0
                if i < columns:
                    table[n + i, i] = 1.0
            call(code.sensors, table, 0, out, 0, lanes)
            moved[:] = 0.0
            for j in range(p):
                track.predictions[t, j] = out[j, 0]
                for i in range(min(a, columns)):
                    track.slopes[t, j, i] = out[p + j, i]
                if np.isnan(rows.readings[t, j]):
                    continue
                if not frozen:
                    _measure(P, noise.sensors[j], track, t, j)
                error = rows.readings[t, j] - out[j, 0]
                for i in range(a):
                    error -= track.slopes[t, j, i] * moved[i]
                for i in range(a):
                    moved[i] += track.gains[t, j, i] * error
                track.innovations[t, j] = error
            for i in range(a):
                track.states[t, i] = z[i]
                z[i] += moved[i]
            _place(z, n, a, table)
            for _ in range(code.steps):
                call(code.step, table, 0, table, 0, lanes)
            for i in range(n):
                z[i] = table[i, 0]
                for c in range(columns):
                    track.transitions[t, i, c] = table[n + i, c]
            if not frozen:
                _predict(P, track.transitions[t], spare)
                for i in range(a):
                    unseen = i < n and t - begin < code.lag
                    P[i, i] += noise.process[i] + unseen * _UNSEEN * noise.first[i] / (code.lag + 1)


@compiled
def _place(z: Floats, n: int, count: int, table: Floats) -> None:
    for i in range(count):
        for lane in range(table.shape[1]):
            table[i if i < n else n + 2 + i, lane] = z[i]


@compiled
def _measure(P: Floats, noise: float, track: Track, t: int, j: int) -> None:
    """Write a sensor's gain and variance, and take what it tells from P."""
    a, explained = len(P), 0.0
    for i in range(a):
        total = 0.0
        for k in range(a):
            total += P[i, k] * track.slopes[t, j, k]
        track.gains[t, j, i] = total
        explained += total * track.slopes[t, j, i]
    variance = track.variances[t, j] = noise + max(explained, 0.0)
    for i in range(a):
        track.gains[t, j, i] /= variance
    for i in range(a):
        for k in range(a):
            P[i, k] -= track.gains[t, j, i] * track.gains[t, j, k] * variance


@compiled
def _predict(P: Floats, A: Floats, spare: Floats) -> None:
    """Replace P by Ā P Āᵀ, where Ā is the identity with A as its first rows."""
    n, a = spare.shape
    for i in range(n):
        for c in range(a):
            total = 0.0
            for k in range(a):
                total += A[i, k] * P[c, k]
            spare[i, c] = total
    for i in range(n):
        for c in range(n, a):
            P[i, c] = P[c, i] = spare[i, c]
        for c in range(i + 1):
            total = 0.0
            for k in range(a):
                total += spare[i, k] * A[c, k]
            P[i, c] = P[c, i] = total


@compiled
def smoother_sums(track: Track, starts: Array, seen: Noise, expected: Noise) -> None:
    """Add up the squares of the disturbance smoother's scores, and their expectations.

    The likelihood's slope in a variance is half their difference (Koopman and Shephard 1992).
    """
    (_, p, a), n = track.gains.shape, track.transitions.shape[1]
    r, N, NK, spare = np.empty(a), np.empty((a, a)), np.empty(a), np.empty((a, a))
    for record in range(len(starts) - 1):
        r[:], N[:] = 0.0, 0.0
        for t in range(starts[record + 1] - 1, starts[record] - 1, -1):
            for i in range(a):
                seen.process[i] += r[i] ** 2
                expected.process[i] += N[i, i]
            for i in range(a):
                NK[i] = r[i] * (i >= n)
                for k in range(n):
                    NK[i] += track.transitions[t, k, i] * r[k]
            for i in range(a):
                r[i] = NK[i]
            _pulled_back(N, track.transitions[t], spare)
            _pulled_back(spare, track.transitions[t], N)
            for i in range(a):  # Any asymmetry from rounding would grow as an unstable plant does.
                for k in range(i):
                    N[i, k] = N[k, i]
            for j in range(p - 1, -1, -1):
                D = 1 / track.variances[t, j]
                u = D * track.innovations[t, j]
                for i in range(a):
                    NK[i] = 0.0
                    for k in range(a):
                        NK[i] += N[i, k] * track.gains[t, j, k]
                    u -= track.gains[t, j, i] * r[i]
                    D += track.gains[t, j, i] * NK[i]
                seen.sensors[j] += u * u
                expected.sensors[j] += D
                for i in range(a):
                    C = track.slopes[t, j, i]
                    r[i] += C * u
                    for k in range(a):
                        N[i, k] += (D * C - NK[i]) * track.slopes[t, j, k] - C * NK[k]
        for i in range(a):
            seen.first[i] += r[i] ** 2
            expected.first[i] += N[i, i]


@compiled
def _pulled_back(M: Floats, A: Floats, out: Floats) -> None:
    """Write (M Ā)ᵀ."""
    for i in range(len(M)):
        for c in range(len(M)):
            total = M[i, c] * (c >= len(A))
            for k in range(len(A)):
                total += M[i, k] * A[k, c]
            out[c, i] = total


@vectorised
def sensitivities(track: Track, starts: Array, first: Floats, forcing: Floats, out: Floats) -> None:
    """Write the derivatives of the predictions under fixed gains, (rows, p, columns).

    `first` (a, columns) is that of each record's first z, and `forcing` (rows, n, at most columns)
    is added to that of the states in each row.
    """
    (_, p, a), (_, n, forced), width = track.gains.shape, forcing.shape, first.shape[1]
    following = np.empty((n, width))
    for record in range(len(starts) - 1):
        S = first.copy()
        for t in range(starts[record], starts[record + 1]):
            for j in range(p):
                for c in range(width):
                    out[t, j, c] = 0.0
                for i in range(a):
                    slope = track.slopes[t, j, i]
                    if slope != 0:
                        for c in range(width):
                            out[t, j, c] += slope * S[i, c]
                for i in range(a):
                    gain = track.gains[t, j, i]
                    if gain != 0:
                        for c in range(width):
                            S[i, c] -= gain * out[t, j, c]
            for i in range(n):
                for c in range(width):
                    following[i, c] = forcing[t, i, c] if c < forced else 0.0
                for k in range(a):
                    effect = track.transitions[t, i, k]
                    if effect != 0:
                        for c in range(width):
                            following[i, c] += effect * S[k, c]
            for i in range(n):
                for c in range(width):
                    S[i, c] = following[i, c]
