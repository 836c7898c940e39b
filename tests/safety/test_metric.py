import pickle

import numpy as np
from numpy.testing import assert_allclose

import kernelrl as krl


def test_a_weighted_filter_shares_a_correction_by_its_metric():
    """At the wall a + b must be 0. The nearest such point to (1, 1) under diag(1, 3) is (-½, ½)."""
    states = {"x": {"range": [-1, 1], "rate": "a + b"}}
    system = krl.System(
        states, {"a": (-2, 2), "b": (-2, 2)}, "x**2", constraints=["x <= 0"], sample_time=0.1
    )
    guard = krl.SafetyFilter(system).weighted(np.diag([1.0, 3.0]))
    for copy in guard, pickle.loads(pickle.dumps(guard)):
        step = copy(np.array([-1e-4]), np.ones(2))
        assert_allclose(step.control, [-0.5, 0.5], atol=0.01)  # the filter keeps a clearance
