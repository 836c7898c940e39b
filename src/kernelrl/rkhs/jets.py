"""Apply second-order differential operators to a radial kernel, on vector registers.

A jet (x, c, b, C) is the functional f -> c f(x) + b·∇f(x) + tr(C ∇²f(x)), with C symmetric. Its
row in a table is x, c, then b if its order is at least 1, then tr C and C if it is 2. Points are
already embedded, so the kernel depends on z = x - y through q = |z|² alone.

Let ψ_n = (2 d/dq)^n k. For a jet (x, c, b, C) on the first argument and (y, e, g, D) on the second,
put u = b·z + tr C, v = tr D - g·z, s = z'Cz and t = z'Dz. Together they turn the kernel into

    ψ_0 c e + ψ_1 (c v + e u - b·g) + ψ_2 (c t + e s + u v + 2 (b'Dz - g'Cz + tr CD))
            + ψ_3 (u t + v s + 4 z'CDz) + ψ_4 s t.

This is section F of the paper's supplement for any radial kernel and full matrices.
"""

from typing import Any

import numpy as np

from kernelrl.checks import Floats
from kernelrl.compute.jit import Loop, compiled, scalar, specialised
from kernelrl.compute.simd import LANES, exp, load, packed, splat, store, total
from kernelrl.compute.threads import over_rows
from kernelrl.kernels import Kernel

__all__ = ["jet_matrix", "jet_sums"]

_ROWS = 8  # that share a block of jets; more would scatter the writes


def jet_matrix(kernel: Kernel, left: Floats, right: Floats, d: int) -> Floats:
    """Return the matrix (n, m) for sums of jets in d dimensions, (n, S, w) and (m, T, w).

    If the tables are one object, half of the matrix is computed and the rest is copied.
    """
    out = np.empty((len(left), len(right)))
    if out.size:
        blocks = packed(right.reshape(len(right), -1), 0.0)
        tiles, symmetric = -(-len(left) // LANES), right is left
        cost = LANES * left.shape[1] * (0.5 * len(right) + 0.05 * right.size)
        over_rows(_matrix_tiles(*_formulas(kernel)), tiles, cost, left, blocks, d, symmetric, out)
    return out


def jet_sums(kernel: Kernel, points: Floats, blocks: Floats, gradient: bool) -> Floats:
    """Return f = Σ_j (jet j applied to k) at the points: (n, 1), or (n, 1 + d) with ∇f.

    `blocks` is a `packed` table of jets.
    """
    out = np.empty((len(points), 1 + gradient * points.shape[1]))
    cost = 10.0 * len(blocks) + 0.05 * blocks.size
    over_rows(_sum_rows(*_formulas(kernel)), len(points), cost, points, blocks, out)
    return out


def _formulas(kernel: Kernel) -> tuple[Loop, Loop]:
    return type(kernel).formula, type(kernel).derivatives or _no_derivatives


@scalar
def _no_derivatives(q: float) -> tuple[float, float, float, float]:
    """Stands in for a rough kernel's derivatives, which are refused before any loop runs."""
    return np.nan, np.nan, np.nan, np.nan


@scalar
def _gaps(rows: Floats, i: int, blocks: Floats, at: int, d: int, z: Floats) -> Floats:
    """Store z for row i against the jets that start at `at`, and return q."""
    q = splat(0.0)
    for a in range(d):
        gap = rows[i, a] - load(blocks, at + a * LANES)
        store(z, a * LANES, gap)
        q += gap * gap
    return q


@scalar
def _slope_terms(rows: Floats, i: int, blocks: Floats, at: int, d: int, z: Floats) -> Any:
    """Return b·z, -g·z and b·g."""
    u = v = bg = splat(0.0)
    for a in range(d):
        gap, b, g = load(z, a * LANES), rows[i, d + 1 + a], load(blocks, at + (d + 1 + a) * LANES)
        u += b * gap
        v -= g * gap
        bg += b * g
    return u, v, bg


@scalar
def _curvature_terms(rows: Floats, i: int, blocks: Floats, at: int, d: int, z: Floats) -> Any:
    """Return s, t, b'Dz - g'Cz + tr CD, and z'CDz."""
    s = t = mixed = both = splat(0.0)
    for a in range(d):
        Cz = Dz = splat(0.0)
        for k in range(d):
            column = 2 * d + 2 + a * d + k
            gap, C, D = load(z, k * LANES), rows[i, column], load(blocks, at + column * LANES)
            Cz += C * gap
            Dz += D * gap
            mixed += C * D
        gap = load(z, a * LANES)
        s += gap * Cz
        t += gap * Dz
        both += Cz * Dz
        mixed += rows[i, d + 1 + a] * Dz - load(blocks, at + (d + 1 + a) * LANES) * Cz
    return s, t, mixed, both


@specialised
def _matrix_tiles(formula: Loop, derivatives: Loop) -> Loop:
    def loop(
        start: int, stop: int, left: Floats, blocks: Floats, d: int, upper: bool, out: Floats
    ) -> None:
        # Helpers that take arrays must not call each other: Numba would count references here.
        (n, terms, width), m = left.shape, out.shape[1]
        rows, others = left.reshape(n * terms, width), blocks.shape[1] // width
        z = np.empty(d * LANES)
        for first in range(start * LANES, stop * LANES, _ROWS):
            for block in range(first // LANES * upper, len(blocks)):
                for i in range(first, min(first + _ROWS, n)):
                    values = splat(0.0)
                    for row in range(i * terms, (i + 1) * terms):
                        for column in range(block * others, (block + 1) * others):
                            at = column * width * LANES
                            q = _gaps(rows, row, blocks, at, d, z)
                            (factor, exponent), psi = formula(q), derivatives(q)
                            c, e = rows[row, d], load(blocks, at + d * LANES)
                            value = factor * c * e
                            if width > d + 1:
                                u, v, bg = _slope_terms(rows, row, blocks, at, d, z)
                                if width > 2 * d + 1:
                                    s, t, mix, both = _curvature_terms(rows, row, blocks, at, d, z)
                                    u += rows[row, 2 * d + 1]
                                    v += load(blocks, at + (2 * d + 1) * LANES)
                                    value += psi[1] * (c * t + e * s + 2.0 * mix) + psi[3] * s * t
                                    value += psi[2] * (u * t + v * s + 4.0 * both)
                                value += psi[0] * (c * v + e * u - bg) + psi[1] * u * v
                            values += value * exp(exponent)
                    if (block + 1) * LANES <= m:
                        store(out, i * m + block * LANES, values)
                    else:
                        store(z, 0, values)
                        for j in range(block * LANES, m):
                            out[i, j] = z[j - block * LANES]
            if upper and (first + _ROWS) % LANES == 0:
                _mirror(out, first + _ROWS - LANES)

    return loop


@compiled
def _mirror(out: Floats, first: int) -> None:
    """Copy the pack of rows from `first` on to their columns, while they are in the cache."""
    for j in range(first + LANES, len(out)):
        for i in range(LANES):
            out[np.uint64(j), np.uint64(first + i)] = out[np.uint64(first + i), np.uint64(j)]


@scalar
def _one_sided_terms(blocks: Floats, at: int, d: int, z: Floats, Dz: Floats) -> Any:
    """Store Dz for jets that have a D, and return v and t."""
    v = t = splat(0.0)
    for a in range(d):
        v -= load(blocks, at + (d + 1 + a) * LANES) * load(z, a * LANES)
    if blocks.shape[1] > 2 * d + 1:
        v += load(blocks, at + (2 * d + 1) * LANES)
        for a in range(d):
            product = splat(0.0)
            for k in range(d):
                product += load(blocks, at + (2 * d + 2 + a * d + k) * LANES) * load(z, k * LANES)
            store(Dz, a * LANES, product)
            t += product * load(z, a * LANES)
    return v, t


@specialised
def _sum_rows(formula: Loop, derivatives: Loop) -> Loop:
    def loop(start: int, stop: int, points: Floats, blocks: Floats, out: Floats) -> None:
        # f = e ψ_0 + v ψ_1 + t ψ_2, and ∇f = (e ψ_1 + v ψ_2 + t ψ_3) z - ψ_1 g + 2 ψ_2 Dz.
        d, width, slopes = points.shape[1], blocks.shape[1], out.shape[1] - 1
        z, Dz, sums = np.empty(d * LANES), np.zeros(d * LANES), np.empty(d * LANES)
        for i in range(start, stop):
            values = splat(0.0)
            for a in range(slopes):
                store(sums, a * LANES, values)
            for block in range(len(blocks)):
                at = block * width * LANES
                q = _gaps(points, i, blocks, at, d, z)
                (factor, exponent), psi = formula(q), derivatives(q)
                decay, e = exp(exponent), load(blocks, at + d * LANES)
                value, radial = factor * e, psi[0] * e
                if width > d + 1:
                    v, t = _one_sided_terms(blocks, at, d, z, Dz)
                    value += psi[0] * v + psi[1] * t
                    radial += psi[1] * v + psi[2] * t
                values += decay * value
                for a in range(slopes):
                    slope = radial * load(z, a * LANES)
                    if width > d + 1:
                        slope += 2.0 * psi[1] * load(Dz, a * LANES)
                        slope -= psi[0] * load(blocks, at + (d + 1 + a) * LANES)
                    store(sums, a * LANES, load(sums, a * LANES) + decay * slope)
            out[i, 0] = total(values)
            for a in range(slopes):
                out[i, 1 + a] = total(load(sums, a * LANES))

    return loop
