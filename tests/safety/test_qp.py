"""The filter's quadratic program against DAQP, and its relaxation against HiGHS."""

import daqp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import linprog

from kernelrl.safety.qp import nearest_point


@pytest.mark.parametrize("m", [1, 2, 3, 7])
def test_random_problems(m):
    rng, relaxed = np.random.default_rng(m), 0
    for _ in range(60):
        soft = rng.normal(size=(rng.integers(1, 12), m))
        soft = np.vstack([soft, soft[:1], -soft[:1]])  # parallel rows make it degenerate
        A = np.vstack([np.eye(m), -np.eye(m), soft / np.linalg.norm(soft, axis=1, keepdims=True)])
        middle = rng.normal(size=m)
        b = A @ middle + np.r_[-np.ones(2 * m), rng.normal(-0.7, 1, len(soft))]
        s = np.r_[np.zeros(2 * m), rng.uniform(0.5, 2, len(soft))]
        z = np.empty(m)
        t = nearest_point(np.column_stack([A, b, s]), len(A), 0.0, z)
        least = linprog(np.eye(m + 1)[-1], -np.column_stack([A, s]), -b, bounds=(None, None)).fun
        assert t == pytest.approx(max(least, 0), abs=1e-8)
        assert (A @ z >= b - t * s - 1e-9).all()
        relaxed += t > 0
        if t == 0:
            assert_allclose(z, daqp.solve(np.eye(m), np.zeros(m), -A, -b)[0], atol=1e-6)
    assert 5 < relaxed < 55
