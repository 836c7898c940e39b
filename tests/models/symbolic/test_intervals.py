"""Interval bounds, against NumPy's values at many points of each box."""

import numpy as np
import pytest

from kernelrl.expressions import NUMPY
from kernelrl.models.symbolic.intervals import HUGE, Interval, by_branch, enclose, jumps, switches
from kernelrl.models.symbolic.native import compile_terms
from kernelrl.models.symbolic.terms import PRIMITIVES, apply, variables

X = variables(3)


def over(build, low, high):
    """Return what `build` makes of a box in X, for each row of its ends."""
    ends = variables(3), variables(3)
    box = dict(zip(X, map(Interval, *ends), strict=True))
    return compile_terms([*ends[0], *ends[1]], build(box))(np.array(low), np.array(high))


@pytest.mark.parametrize("operation", PRIMITIVES)
def test_bounds_hold_and_close_in(operation):
    rng, count = np.random.default_rng(0), PRIMITIVES[operation]
    low = rng.normal(size=(3000, 3)) * rng.choice([0.5, 4], (3000, 1))
    low = np.where(rng.random(low.shape) < 0.2, low.round(), low)  # where truth values change
    width = rng.choice([0, 1e-9, 0.3, 2, 9], (3000, 1)) * rng.random(low.shape)
    term = apply(operation, *X[:count])
    least, most = over(lambda box: enclose([term], box)[0], low, low + width).T
    shares = np.vstack([rng.random((60, 3)), rng.integers(2, size=(30, 3))])
    points = low + shares[:, None] * width
    with np.errstate(all="ignore"):
        values = np.asarray(NUMPY[operation](*points.transpose(2, 0, 1)[:count]), float)
    undefined = ~np.isfinite(values).all(axis=0)
    assert (most[undefined] >= HUGE).all()
    rounding = 1e-12 * (1 + np.abs(values[:, ~undefined]))
    assert (least[~undefined] <= values[:, ~undefined] + rounding).all()
    assert (most[~undefined] >= values[:, ~undefined] - rounding).all()
    narrow = (width.max(axis=1) < 1e-8) & ~undefined
    assert np.median((most - least)[narrow]) < 1e-7


def test_a_square_within_a_product_is_not_negative():
    term = 3 * X[0] * X[1] * X[0] / 2
    bounds = over(lambda box: enclose([term], box)[0], [[-1.0, 1, 0]], [[2.0, 2, 0]])
    assert bounds.tolist() == [[0, 12]]


def test_an_angle_is_bounded_on_each_side_of_its_wrap():
    size = abs(X[0] - 2 * apply("floor", (X[0] + 1) / 2))

    def bounds(box):
        lowest = by_branch(size, box, lambda side: enclose([side], box)[0].low)
        return [lowest, jumps(switches([size]), box)]

    found = over(
        bounds, [[0.9, 0, 0], [0.2, 0, 0], [0.9, 0, 0]], [[1.2, 0, 0], [0.3, 0, 0], [9, 0, 0]]
    )
    assert found == pytest.approx(np.array([[0.8, 1], [0.2, 0], [0, 1]]))
