"""Linear functionals of a value function, their Gram matrices, and the functions that they span."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from kernelrl.checks import Array, Floats
from kernelrl.compute.simd import packed
from kernelrl.errors import InputError
from kernelrl.kernels import Kernel
from kernelrl.rkhs.jets import jet_matrix, jet_sums

__all__ = ["Functionals", "Representers", "gram", "gram_diagonal", "pieces"]

_FAR = 1e30  # scaled coordinates stop here, so that their fourth powers stay finite


@dataclass(frozen=True)
class Functionals:
    """n functionals, each a sum of T terms c f(x) + b·∇f(x) + tr(C ∇²f(x)), in the user's units.

    Attributes:
        points: x, of shape (n, T, d).
        factors: c, then b if any term has a derivative, then C if any has a second one. The shape
            is (n, T, 1), (n, T, 1 + d) or (n, T, 1 + d + d²).
        shared, mixing: None, or points (m, d) and weights (n, m) which add
            Σ_j mixing[i, j] f(shared[j]) to functional i.
    """

    points: Floats
    factors: Floats
    shared: Floats | None = None
    mixing: Floats | None = None

    @classmethod
    def values_at(cls, states: Floats) -> Self:
        """Return the functionals f -> f(x), for each row x."""
        return cls(states[:, None], np.ones((len(states), 1, 1)))

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, rows: slice | Array) -> "Functionals":
        mixing = None if self.mixing is None else self.mixing[rows]
        return Functionals(self.points[rows], self.factors[rows], self.shared, mixing)

    def followed_by(self, other: "Functionals") -> "Functionals":
        """Return both lists as one. Where both have shared points, these must be the same."""
        points = _stacked(self.points, other.points)
        factors = _stacked(self.factors, other.factors)
        shared = other.shared if self.shared is None else self.shared
        if shared is None:
            return Functionals(points, factors)
        parts = [np.zeros((len(f), 0)) if f.mixing is None else f.mixing for f in (self, other)]
        return Functionals(points, factors, shared, _stacked(*parts))


class Representers:
    """The function Σ_i coefficients[i] (functional i applied to k(x, ·)), ready to evaluate."""

    def __init__(self, kernel: Kernel, basis: Functionals, coefficients: Floats) -> None:
        self._kernel = kernel
        jets, d = _embedded(kernel, basis, basis.factors.shape[2])
        jets[:, :, d:] *= coefficients[:, None, None]
        table = jets.reshape(-1, jets.shape[2])
        if basis.shared is not None and basis.mixing is not None:
            shared = np.column_stack([_points(kernel, basis.shared), coefficients @ basis.mixing])
            table = _stacked(table, shared)
        self._blocks = packed(table, 0.0)

    def values(self, states: Floats) -> Floats:
        """Return the function at states (n, d)."""
        return jet_sums(self._kernel, _points(self._kernel, states), self._blocks, False)[:, 0]

    def gradients(self, states: Floats) -> Floats:
        """Return its gradients (n, d)."""
        _require_smooth(self._kernel, "a gradient")
        sources, slopes, _ = self._kernel.embed_derivatives(states)
        slopes *= jet_sums(self._kernel, _points(self._kernel, states), self._blocks, True)[:, 1:]
        d = states.shape[1]
        slopes[:, sources[d:]] += slopes[:, d:]
        return np.ascontiguousarray(slopes[:, :d])


def gram(kernel: Kernel, left: Functionals, right: Functionals) -> Floats:
    """Return the kernel with left[i] applied to its first argument and right[j] to its second."""
    columns = max(left.factors.shape[2], right.factors.shape[2])
    jets, d = _embedded(kernel, left, columns)
    others = jets if right is left else _embedded(kernel, right, columns)[0]
    matrix = jet_matrix(kernel, jets, others, d)
    if left.shared is not None and left.mixing is not None:
        matrix += left.mixing @ gram(kernel, Functionals.values_at(left.shared), right)
    if right.shared is not None and right.mixing is not None:
        local = Functionals(left.points, left.factors)
        matrix += gram(kernel, local, Functionals.values_at(right.shared)) @ right.mixing.T
    return matrix


def gram_diagonal(kernel: Kernel, functionals: Functionals) -> Floats:
    """Return the diagonal of the Gram matrix: each functional's prior variance."""
    diagonal = np.empty(len(functionals))
    for rows in pieces(len(functionals), 256):
        part = functionals[rows]
        diagonal[rows] = gram(kernel, part, part).diagonal()
    return np.maximum(diagonal, 0.0)


def pieces(count: int, size: int = 512) -> Iterator[slice]:
    """Yield slices that cover `count` rows, so that matrices against them stay small."""
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


def _require_smooth(kernel: Kernel, purpose: str) -> None:
    if kernel.derivatives is None:
        raise InputError(
            f"{kernel!r} is not smooth enough for {purpose}: it is not differentiable where two "
            "states meet. Use Gaussian or Matern52."
        )


def _points(kernel: Kernel, states: Floats) -> Floats:
    return np.clip(kernel.embed(states), -_FAR, _FAR)


def _embedded(kernel: Kernel, functionals: Functionals, columns: int) -> tuple[Floats, int]:
    """Return a table of jets in the kernel's own coordinates, and how many of those there are.

    The table has the order that `columns` factors imply. By the chain rule, C adds to the slopes
    wherever the embedding bends: Itô's correction on the circle of a periodic dimension.
    """
    n, terms, d = functionals.points.shape
    states = functionals.points.reshape(n * terms, d)
    factors = _widened(functionals.factors, (n, terms, columns)).reshape(n * terms, columns)
    parts = [_points(kernel, states), factors[:, :1]]
    if columns > 1:
        _require_smooth(kernel, "continuous time")
        sources, first, second = kernel.embed_derivatives(states)
        parts.append(first * factors[:, 1 + sources])
        if columns > 1 + d:
            C = factors[:, 1 + d + d * sources[:, None] + sources]
            parts[2] += second * C.diagonal(axis1=1, axis2=2)
            C *= first[:, :, None] * first[:, None, :]
            parts += [C.trace(axis1=1, axis2=2)[:, None], C.reshape(n * terms, len(sources) ** 2)]
    table = np.ascontiguousarray(np.hstack(parts))
    return table.reshape(n, terms, table.shape[1]), parts[0].shape[1]


def _widened(array: Floats, shape: tuple[int, ...]) -> Floats:
    """Return the array with zeros appended along each axis, up to this shape."""
    if array.shape == shape:
        return array
    wide = np.zeros(shape)
    wide[tuple(map(slice, array.shape))] = array
    return wide


def _stacked(*arrays: Floats) -> Floats:
    rest = np.max([array.shape[1:] for array in arrays], axis=0)
    return np.concatenate([_widened(array, (len(array), *rest)) for array in arrays])
