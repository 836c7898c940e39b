"""Radial kernels with a width for each dimension, and periodic dimensions.

A kernel is a function of the squared scaled distance q = Σ_i ((x_i - y_i) / width_i)². In a
dimension of period P the difference is the chord (P / π) sin(π (x_i - y_i) / P), which keeps the
kernel positive definite where the wrapped difference would not.

To add a kernel, subclass `Kernel` and write its `formula`. If it has four continuous derivatives,
write its `derivatives` too, and it also serves for gradients and for continuous time.
"""

import inspect
import math
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from kernelrl.checks import Array, Floats, as_floats, as_rows, by_name, column_names, same_length
from kernelrl.compute.devices import Device, engine_for
from kernelrl.compute.jit import Loop, scalar
from kernelrl.compute.points import Points
from kernelrl.compute.sums import kernel_matrix
from kernelrl.errors import InputError

__all__ = ["Exponential", "Gaussian", "Kernel", "Matern52"]

MAX_ENTRIES = 10**9  # of a stored matrix


class Kernel:
    """The base of all kernels.

    Args:
        width: a positive number, or one for each dimension.
        periods: None, or for each dimension its period, with None or 0 where it has none.
    """

    #: Maps q to (factor, exponent), with k = factor * exp(exponent) and k = 1 at q = 0. It may use
    #: arithmetic and math.sqrt, and is compiled for numbers, vector registers and the GPU.
    formula: ClassVar[Loop]
    #: Maps q to four factors, with (2 d/dq)^n k = factor_n * exp(exponent) for n = 1 to 4. They
    #: must be finite at q = 0. None for a kernel that is not that smooth.
    derivatives: ClassVar[Loop | None] = None

    def __init__(
        self, width: ArrayLike = 1.0, periods: Sequence[float | None] | Floats | None = None
    ) -> None:
        self.width, self.periods = width, periods
        self.scales(max(np.size(width), np.size(np.array(periods, dtype=object))))

    def __call__(self, X: ArrayLike, Y: ArrayLike | None = None) -> Floats:
        """Return the matrix k(X[i], Y[j]) for X (n, d) and Y (m, d), which defaults to X."""
        points, centres = self._points_of(X, X if Y is None else Y)
        if (entries := len(points.rows) * len(centres.rows)) > MAX_ENTRIES:
            raise InputError(
                f"The matrix would have {entries:.1e} entries, and the limit is {MAX_ENTRIES:.0e}. "
                "apply(X, Y, weights) multiplies by it without storing it."
            )
        return kernel_matrix(type(self).formula, points.array(), centres.array())

    def apply(
        self,
        X: ArrayLike,
        Y: ArrayLike,
        weights: ArrayLike,
        *,
        normalize: bool = False,
        device: Device = "cpu",
    ) -> Floats:
        """Return k(X, Y) @ weights, for weights (m,) or (m, c), without storing the matrix.

        With `normalize` each row of the matrix sums to 1, however far X is from Y. The sums run
        on `device`, "cpu" or "cuda".
        """
        engine = engine_for(device)
        points, centres = self._points_of(X, Y)
        columns = as_rows(weights, "weights")
        same_length(Y=centres.rows, weights=columns)
        sums = engine.kernel_sums(type(self).formula, points, centres, columns, normalize)
        return sums[:, 0] if np.ndim(weights) == 1 else sums

    def scales(self, dimensions: int) -> tuple[Floats, Floats]:
        """Return the widths and the periods (0 for none), one of each for each dimension."""
        widths = as_floats(self.width, "width")
        given = [0.0] * dimensions if self.periods is None else np.ravel(np.array(self.periods))
        periods = as_floats([period or 0.0 for period in given], "periods")
        if (widths <= 0).any() or (periods < 0).any():
            raise InputError(f"Widths and periods must be positive, but the kernel is {self!r}.")
        if widths.shape not in ((), (1,), (dimensions,)) or len(periods) != dimensions:
            raise InputError(
                f"{self!r} does not fit states of {dimensions} dimensions: give one width or one "
                "for each dimension, and a period or None for each."
            )
        return np.broadcast_to(widths, dimensions), periods

    def embed(self, states: Floats) -> Floats:
        """Return points whose squared Euclidean distances are q.

        A periodic dimension becomes a circle: its own column holds the cosine, and a column after
        the d original ones holds the sine.
        """
        return self.points(states).array()

    def points(self, states: Floats, rows: Array | None = None) -> Points:
        """Describe `embed(states[rows])`, for an engine to compute piece by piece."""
        widths, periods = self.scales(states.shape[1])
        rows = np.arange(len(states)) if rows is None else rows
        return Points(np.ascontiguousarray(states, float), rows, widths.copy(), periods)

    def embed_derivatives(self, states: Floats) -> tuple[Array, Floats, Floats]:
        """Return the dimension behind each column of `embed`, and the column's two derivatives."""
        widths, periods = self.scales(states.shape[1])
        angular = np.flatnonzero(periods)
        sources = np.concatenate([np.arange(len(widths)), angular])
        first = np.tile(1 / widths[sources], (len(states), 1))
        second = np.zeros_like(first)
        if len(angular):
            points, rates = self.embed(states), 2 * np.pi / periods[angular]
            cosines, sines = points[:, angular], points[:, len(widths) :]
            first[:, angular], first[:, len(widths) :] = -rates * sines, rates * cosines
            second[:, angular] = -(rates**2) * cosines
            second[:, len(widths) :] = -(rates**2) * sines
        return sources, first, second

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the constructor's arguments, which it must store under their own names."""
        params = {name: getattr(self, name) for name in _arguments(type(self))}
        for name, part in list(params.items()):
            if deep and hasattr(part, "get_params") and not isinstance(part, type):
                params |= {f"{name}__{key}": value for key, value in part.get_params().items()}
        return params

    def set_params(self, **params: Any) -> Self:
        """Change the constructor's arguments, as scikit-learn expects."""
        known = _arguments(type(self))
        if unknown := sorted(key for key in params if key.partition("__")[0] not in known):
            raise InputError(
                f"{type(self).__name__} takes {', '.join(known)}, not {', '.join(unknown)}."
            )
        for key in sorted(params):  # A part is replaced before its own arguments are set.
            name, _, inner = key.partition("__")
            if inner:
                getattr(self, name).set_params(**{inner: params[key]})
            else:
                setattr(self, name, params[key])
        return self

    def __repr__(self) -> str:
        values = {name: getattr(self, name, None) for name in _arguments(type(self))}
        width = [str(values.pop("width"))] if next(iter(values), "") == "width" else []
        others = [f"{name}={value}" for name, value in values.items() if value is not None]
        return f"{type(self).__name__}({', '.join(width + others)})"

    def _points_of(self, X: ArrayLike, Y: ArrayLike) -> tuple[Points, Points]:
        states, centres = as_rows(X, "X"), by_name(Y, column_names(X))
        return self.points(states), self.points(as_rows(centres, "Y", states.shape[1]))


def _arguments(kind: type) -> list[str]:
    """Return the names that a constructor takes, with those that its **keywords pass to a base."""
    names: list[str] = []
    for base in kind.__mro__:
        if "__init__" in vars(base):
            _, *given = inspect.signature(vars(base)["__init__"]).parameters.values()
            names += [p.name for p in given if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
            if not any(p.kind == p.VAR_KEYWORD for p in given):
                break
    return list(dict.fromkeys(names))


class Gaussian(Kernel):
    """exp(-|x - y|² / (2 width²))."""

    @staticmethod
    @scalar
    def formula(q: float) -> tuple[float, float]:
        return 1.0, -0.5 * q

    @staticmethod
    @scalar
    def derivatives(q: float) -> tuple[float, float, float, float]:
        return -1.0, 1.0, -1.0, 1.0


class Exponential(Kernel):
    """exp(-|x - y| / width)."""

    @staticmethod
    @scalar
    def formula(q: float) -> tuple[float, float]:
        return 1.0, -1.0 * math.sqrt(q)


class Matern52(Kernel):
    """(1 + a + a² / 3) exp(-a), with a = √5 |x - y| / width."""

    @staticmethod
    @scalar
    def formula(q: float) -> tuple[float, float]:
        a = math.sqrt(5.0 * q)
        return 1.0 + a + (5.0 / 3.0) * q, -1.0 * a

    @staticmethod
    @scalar
    def derivatives(q: float) -> tuple[float, float, float, float]:
        a = math.sqrt(5.0 * q)
        r = 1.0 / (a + 1e-30)  # the last two only ever multiply terms that vanish faster
        return (-5 / 3) * (1.0 + a), 25 / 3, (-125 / 3) * r, (625 / 3) * (1.0 + r) * r * r
