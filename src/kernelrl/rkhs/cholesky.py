"""A Cholesky factor that grows with the data, and survives duplicate and clustered points."""

import numpy as np
from scipy.linalg import LinAlgError, cholesky, solve_triangular

from kernelrl.checks import Floats
from kernelrl.errors import InputError

__all__ = ["backward", "extended", "factorised", "forward", "noise_floor"]

_ROUNDING = 1e-13  # the least noise variance, as a share of the prior variance


def noise_floor(priors: Floats, noise: Floats) -> Floats:
    """Return the noise variances, raised to where rounding in the prior variances cannot matter.

    A row with neither carries no information, so any variance serves for it.
    """
    raised = np.maximum(noise, _ROUNDING * priors)
    return np.where(raised > 1e-250, raised, 1.0)


def factorised(matrix: Floats, priors: Floats) -> Floats:
    """Return the lower factor of a symmetric matrix, whose diagonal may be changed.

    Where rounding has made the matrix indefinite, the least tenfold multiple of the noise floor
    that helps is added to its diagonal.
    """
    diagonal = matrix.diagonal().copy()
    if np.isfinite(diagonal).all():
        for jitter in (0.0, *np.geomspace(10 * _ROUNDING, 1e-2, 11)):
            np.fill_diagonal(matrix, diagonal + jitter * priors)
            try:
                return cholesky(matrix.T, lower=True, check_finite=False)
            except LinAlgError:
                continue
    raise InputError(
        "The samples' covariance is not positive definite. Check that a noise matrix is a "
        "covariance, and that the kernel's widths suit the units of the states."
    )


def extended(lower: Floats, cross: Floats, corner: Floats, priors: Floats) -> Floats:
    """Return the factor of [[lower lower', cross], [cross', corner]], overwriting `corner`."""
    old, new = cross.shape
    if old == 0:
        return factorised(corner, priors)
    side = forward(lower, cross)
    corner -= side.T @ side
    grown = np.zeros((old + new, old + new), order="F")
    grown[:old, :old], grown[old:, :old] = lower, side.T
    grown[old:, old:] = factorised(corner, priors)
    return grown


def forward(lower: Floats, values: Floats) -> Floats:
    """Return lower⁻¹ values."""
    return solve_triangular(lower, values, lower=True, check_finite=False) if len(lower) else values


def backward(lower: Floats, values: Floats) -> Floats:
    """Return lower'⁻¹ values."""
    if len(lower) == 0:
        return values
    return solve_triangular(lower, values, lower=True, trans="T", check_finite=False)
