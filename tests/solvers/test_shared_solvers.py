"""KBSF on a model of the test's own. The oracles are dense matrices and closed forms."""

import numpy as np
from numpy.testing import assert_allclose

from kernelrl.compute.lqr import finite_horizon_lqr, lqr
from kernelrl.models.interface import Outcomes
from kernelrl.solvers.kbsf import ValueIteration

ACTIONS = np.array([[-0.2], [0.0], [0.2]])


class Drift:
    """x moves by the action and by ±0.05, pays x², and ends with the chance 0.1 where x > 0."""

    discount = 0.8

    def step(self, states, actions):
        ends = states[:, None, None] + actions[:, None] + np.array([[-0.05], [0.05]])
        at_each = np.ones(len(actions))
        return Outcomes(-(states**2) * at_each, (1 - 0.1 * (states > 0)) * at_each, ends)

    def embed(self, states):
        return 3 * states


def test_value_iteration_matches_its_dense_twin():
    rng = np.random.default_rng(0)
    centres, queries = rng.uniform(-1, 1, (40, 1)), rng.uniform(-1, 1, (9, 1))

    def backup(states, values):
        rewards, going, ends = Drift().step(states, ACTIONS)
        squared = (ends - centres[:, 0]) ** 2
        last = np.sort(squared)[..., 2:3]
        D = np.exp(-2 * squared / last) * (squared <= last)
        return rewards + 0.8 * going * (D @ values / D.sum(axis=-1)).mean(axis=-1)

    values = np.zeros(40)
    for _ in range(120):  # 0.8 ** 120 is 2e-12
        values = backup(centres, values).max(axis=1)
    solved = ValueIteration(Drift(), centres, ACTIONS, 3, tol=1e-10, max_iter=500)
    assert_allclose(solved.q_values, backup(centres, values), atol=1e-8)
    assert_allclose(solved.look_ahead(queries), backup(queries, values), atol=1e-8)


def test_both_regulators_give_the_golden_ratio():
    """For x ← x + u at the cost x² + u², P = 1 + P / (1 + P)."""
    step, golden = np.ones((1, 2)), (1 + 5**0.5) / 2
    for found in lqr(step, np.eye(2)), finite_horizon_lqr(step, np.eye(2)[None], 1.0, 50):
        assert_allclose(np.ravel(found), [golden, 1 - golden, 1 + golden], rtol=1e-9)


def test_a_state_that_cannot_be_steered_has_a_regulator_only_for_a_while():
    step = np.array([[2.0, 0.0]])
    assert lqr(step, np.eye(2)) is None
    assert np.isfinite(finite_horizon_lqr(step, np.eye(2)[None], 1.0, 5000).cost_to_go).all()
