import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kernelrl as krl
from kernelrl.models.symbolic.equilibria import equilibria


def scalar(rate, noise=0, **options):
    states = {"x": {"range": [-2, 2], "rate": rate, "noise": noise}}
    return krl.System(states, {"u": (-1, 1)}, "x**2", **{"sample_time": 0.05, **options})


def test_decay_and_its_discounted_cost_in_closed_form():
    run = krl.simulate(scalar("u - x", discount_rate=0.5), lambda x: 0.0, [[1.0], [-2.0]], 3)
    assert_allclose(run.states[:, :, 0], np.outer([1, -2], np.exp(-run.times)), rtol=1e-7)
    assert_allclose(run.costs, np.array([1, 4]) * (1 - np.exp(-7.5)) / 2.5, rtol=1e-7)


def test_noise_has_the_ornstein_uhlenbeck_variance_and_follows_the_seed():
    def ends(seed):
        starts = np.zeros((20_000, 1))
        return krl.simulate(
            scalar("u - x", 0.4), np.zeros_like, starts, 3, seed=seed, batched=True
        ).states[:, -1]

    assert ends(0).var() == pytest.approx(0.4**2 / 2, rel=0.06)  # 1% sampling, 2.5% from the steps
    assert_array_equal(ends(1), ends(1))


def test_controls_are_limited_and_violations_and_goals_reported():
    system = scalar("u", constraints=["x <= 0.5"], goal="x >= 0.99")
    run = krl.simulate(system, lambda x: [5.0], [0.0], 2)
    assert run.controls.max() == 1
    assert run.reached.all()
    assert_allclose([run.violation, run.cost], [0.5, 1 / 3])


def test_fast_dynamics_get_more_steps_or_are_refused():
    run = krl.simulate(scalar("u - 150*x"), lambda x: 1.0, [1.0], 1)
    assert run.states[0, -1, 0] == pytest.approx(1 / 150)
    with pytest.raises(krl.InputError, match="too long for these dynamics"):
        krl.simulate(scalar("u - 1e6*x"), lambda x: 1.0, [1.0], 1)


def test_a_run_that_diverges_costs_infinity_and_spares_the_others():
    run = krl.simulate(scalar("x**3 + u"), lambda x: 0.0, [[2.0], [0.0]], 1)
    assert run.costs.tolist() == [np.inf, 0.0]


@pytest.mark.parametrize(
    ("controller", "duration", "message"),
    [
        (lambda x: np.nan, 1, "NaN"),
        (lambda x: [1, 2], 1, "1 control"),
        (np.zeros_like, 0, "duration above 0"),
        (np.zeros_like, 1e12, "fewer starts"),
    ],
)
def test_bad_input(controller, duration, message):
    with pytest.raises(krl.InputError, match=message):
        krl.simulate(scalar("u"), controller, [0.0], duration)


def test_rest_point_of_a_badly_scaled_system(examples):
    system = krl.read_system(examples / "levitation.toml")
    best = equilibria(system, system.equations.cost)[0]
    assert_allclose(best, [4e-4, 0, 9.81e-6 / 1.2e-3], rtol=1e-6, atol=1e-12)
