"""Tasks that earn, that rest at a price, or that never rest."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import kernelrl as krl

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("reward", [1, 0])
def test_a_fall_is_avoided(reward):
    """For x' = x + u and the cost x² + u², V = p x² with p² = 1 + (2 - rate) p."""
    states = {"x": {"range": [-1.1, 1.1], "rate": "x + u"}}
    cost, p = f"x**2 + u**2 - {reward}", 0.95 + (1 + 0.95**2) ** 0.5
    system = krl.System(
        states, {"u": (-5, 5)}, cost, goal="abs(x) >= 1", sample_time=0.01, discount_rate=0.1
    )
    controller, starts = krl.solve(system, effort=0.1), np.array([[-0.3], [0.1], [0.2]])
    assert not krl.simulate(system, controller, starts).reached.any()
    assert_allclose(controller(starts), -p * starts, rtol=0.02)
    assert_allclose(controller.cost_to_go(starts) + 10 * reward, p * starts[:, 0] ** 2, atol=0.01)


def test_undiscounted_costs_count_from_rest():
    """Holding x = 1 takes u = 1. With y = x - 1 and w = u - 1 the cost is 3 + y² + w² + 2 y'."""
    states = {"x": {"range": [-1, 3], "rate": "u - x"}}
    system = krl.System(states, {"u": (-9, 9)}, "(x - 2)**2 + u**2 + 1", sample_time=0.01)
    y = np.array([-1.5, 0, 1])
    expected = (2**0.5 - 1) * y**2 - 2 * y
    assert_allclose(krl.solve(system, effort=0.1).cost_to_go(1 + y[:, None]), expected, atol=0.02)


def test_a_lander_that_burns_fuel_comes_down_safely():
    """Its mass never rests. Braking from 10 m/s takes 19 m."""
    states = {
        "h": {"range": [0, 100], "rate": "v"},
        "v": {"range": [-15, 5], "rate": "thrust/mass - 1.62"},
        "mass": {"range": [900, 1000], "rate": "-thrust/3000"},
    }
    task = {"goal": "h <= 1 and v >= -2", "constraints": ["h >= 0"], "sample_time": 0.1}
    system = krl.System(states, {"thrust": (0, 4000)}, "thrust/3000", **task)
    guard = krl.SafetyFilter(system)
    assert guard.certifies([[80, -10, 950], [10, -10, 950]]).tolist() == [True, False]
    run = krl.simulate(system, lambda x: guard(x, [0.0]), [80, -10, 950], 20)
    assert run.reached.all() and run.violation == run.infeasible.sum() == 0


def test_a_state_that_costs_nothing_need_not_rest():
    """For v' = u and the cost (v - 1)² + u², the cost-to-go is (v - 1)², however far x has come."""
    states = {"x": {"range": [0, 5], "rate": "v"}, "v": {"range": [-1, 2], "rate": "u"}}
    system = krl.System(states, {"u": (-5, 5)}, "(v - 1)**2 + u**2", sample_time=0.01)
    controller = krl.solve(system, effort=0.1)
    assert_allclose(controller.cost_to_go([[1, 0], [1000, 1.5]]), [1, 0.25], rtol=0.01)


def test_a_cost_with_a_corner_in_closed_form():
    """For x' = u and the cost |x| + u², V'² = 4 |x|, so V = 4 |x|^1.5 / 3."""
    states = {"x": {"range": [-2, 2], "rate": "u"}}
    system = krl.System(states, {"u": (-5, 5)}, "abs(x) + u**2", sample_time=0.02)
    run = krl.simulate(system, krl.solve(system), [[1], [-1.5]], 20)
    assert_allclose(run.costs, 4 / 3 * np.array([1, 1.5]) ** 1.5, rtol=0.02)
