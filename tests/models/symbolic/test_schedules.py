"""Simulation with signals, unknowns, sensors and actuators, against closed forms."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kernelrl as krl


def tank(rate="u + load - x", cost="(x - target)**2", control=(-3, 3), **options):
    declared = {"signals": {"target": (0, 1)}, "unknowns": {"load": (-1, 0.5)}, "sample_time": 0.1}
    return krl.System(
        {"x": {"range": [-2, 2], "rate": rate}}, {"u": control}, cost, **declared | options
    )


def idle(reading):
    return 0.0


def playing(commands):
    left = iter(commands)
    return lambda reading: next(left)


@pytest.mark.parametrize(
    "signals",
    [
        {"target": "0.2,0.9@0.3"},
        {"target": {0.3: 0.9, 0: 0.2}},
        {"target": [(0, 0.2), (0.3, 0.9)]},
        {"target": [0.2, 0.2, 0.2, 0.9]},
        {"target": lambda time: 0.9 if time > 0.25 else 0.2},
        {"time": [0, 0.3], "target": [0.2, 0.9]},
        lambda time: {"target": 0.9 if time > 0.25 else 0.2},
        np.array([[0.2], [0.2], [0.2], [0.9], [0.9]]),
        "time, target\n0,0.2\n0.1,\n0.3,0.9\n",
        "target\n0.2\n0.2\n0.2\n0.9\n",
        "\ufefftime;target\r\n0;0,2\r\n\r\n0,3;0,9\r\n",
    ],
)
def test_every_form_of_a_schedule_reaches_the_controller(signals, tmp_path):
    if isinstance(signals, str):
        (tmp_path / "steps.csv").write_text(signals)
        signals = tmp_path / "steps.csv"
    run = krl.simulate(tank(), lambda reading: reading[1], [0], 0.5, signals=signals)
    assert_array_equal(run.controls[0, :, 0], [0.2, 0.2, 0.2, 0.9, 0.9])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"signals": {"traget": 1}}, "Did you mean 'target'"),
        ({"signals": {"target": "1,2"}}, "0.6,0.9@5"),
        ({"signals": {"target": {1: 0.5}}}, "needs a value at time 0"),
        ({"signals": {"target": [1, np.nan]}}, "NaN"),
        ({"signals": {"time": [0, 2, 1], "target": [1, 2, 3]}}, "must increase"),
        ({"signals": "missing.csv"}, "Cannot read"),
        ({"unknowns": {"load": [1, 2, 3]}}, "starts has 2, unknowns\\['load'\\] has 3"),
        ({"held": [1, 2]}, "held must have shape"),
    ],
)
def test_bad_schedules(options, message):
    with pytest.raises(krl.InputError, match=message):
        krl.simulate(tank(), idle, [[0], [1]], 1, **options)


def test_unknowns_differ_by_run_or_step_in_time():
    run = krl.simulate(tank(), idle, [0], 2, unknowns={"load": [-1, 0.5]})
    assert_allclose(run.states[:, -1, 0], np.array([-1, 0.5]) * (1 - np.exp(-2)), rtol=1e-6)
    run = krl.simulate(tank(), idle, [0], 2, unknowns={"load": "0,1@1.5"})
    assert run.states[0, -1, 0] == pytest.approx(1 - np.exp(-0.5), rel=1e-6)


def test_by_default_a_run_starts_at_rest_and_steps_across_the_range():
    run = krl.simulate(tank(), lambda reading: reading[1] + 0.25)
    assert_allclose(run.states[0, :5, 0], 0.2, atol=1e-6)
    assert_allclose([t.step for t in run.responses["x"].transients], [0, 0.6, -0.45], atol=1e-6)
    with pytest.raises(krl.InputError, match="Give starts"):
        krl.simulate(tank("1 + u**2"), idle)


def test_a_command_is_slewed_and_then_delayed():
    system = tank(control={"range": [-3, 3], "slew": 10, "delay": 0.2})
    run = krl.simulate(system, playing([9, 9, 9, 0, 0, 0, 0]), [0], 0.7, held=[0.5])
    assert_allclose(run.controls[0, :, 0], [0.5, 0.5, 1.5, 2.5, 3, 2, 1])
    run = krl.simulate(system, playing([2, 0, 0, 0]), [0], 0.4)
    assert_allclose(run.controls[0, :, 0], [2, 2, 2, 1])


def test_a_switch_takes_the_nearest_value_and_dwells():
    system = tank(control={"values": [0, 1, 3], "dwell": 0.3})
    run = krl.simulate(system, playing([0.2, 0.9, 3, 0, 2.6, 0, 0, 0]), [0], 0.8, held=[0])
    assert_array_equal(run.controls[0, :, 0], [0, 1, 1, 1, 3, 3, 3, 0])


def test_the_cost_sees_the_previous_control():
    system = tank(cost="(u - previous(u))**2")
    assert krl.simulate(system, playing([1, 3, 3]), [0], 0.3, held=[0]).cost == pytest.approx(0.5)


def test_sensors_add_their_own_noise():
    system = tank("0*u", sensors={"gauge": {"reading": "2*x + load", "noise": 0.1}})
    options = {"unknowns": {"load": 0.5}, "batched": True}
    run = krl.simulate(system, lambda readings: readings[:, 0], np.ones((500, 1)), 2, **options)
    assert_allclose([run.readings.mean(), run.readings.std()], [2.5, 0.1], rtol=0.03)  # 4 sigma
    assert_array_equal(run.controls, run.readings)
    calm = krl.simulate(system, lambda readings: readings[:, 0], [1], 1, noise=False, **options)
    assert (calm.readings == 2.5).all()


def test_time_runs_to_the_horizon_where_the_final_cost_is_paid():
    options = {"horizon": 2, "final_cost": "10*x", "constraints": ["x <= 3 - time"]}
    system = tank("time + 0*u", "1", discount_rate=0.5, **options)
    for duration in None, 5:
        run = krl.simulate(system, idle, [0], duration)
        assert_allclose([run.times[-1], run.states[0, -1, 0], run.violation], [2, 2, 1])
        assert run.cost == pytest.approx(2 * (1 - np.exp(-1)) + 20 * np.exp(-1))
    assert krl.simulate(system, idle, [0], 1).cost == pytest.approx(2 * (1 - np.exp(-0.5)))


def test_a_goal_ends_the_run_for_good_and_pays_once():
    system = tank("u", "1", goal="x >= target", final_cost="5")
    run = krl.simulate(system, lambda _: 1, [[0], [1]], 2, signals={"target": "0.49,2@1"})
    assert_allclose(run.costs, [5.5, 5])
    assert_allclose(run.states[:, -1, 0], [0.5, 1])


def test_a_discrete_system_takes_its_own_steps():
    noisy = tank("0.5*x + u", "u", sample_time=2).equations
    system = krl.System.of(replace(noisy, discrete=True, noise=[[noisy.time * 0 + 0.3]]))
    run = krl.simulate(system, lambda _: 1, [0], 6, noise=False)
    assert_allclose([*run.states[0, :, 0], run.cost], [0, 1, 1.5, 1.75, 6])
    run = krl.simulate(system, lambda x: 0 * x[:, 0], np.zeros((10_000, 1)), 2, batched=True)
    assert run.states[:, 1].std() == pytest.approx(0.3, rel=0.03)  # 4 sigma


def test_dry_friction_stops_a_body_and_holds_it():
    states = {
        "x": {"range": [-2, 2], "rate": "v"},
        "v": {"range": [-2, 2], "rate": "u - 2*sign(v)"},
    }
    system = krl.System(states, {"u": (-3, 3)}, "x**2", sample_time=0.1)
    held = krl.simulate(system, lambda _: 1, [[0, 1.01], [0, -1.01]], 5)
    assert_allclose(
        held.states[:, -1, 0], [1.01**2 / 2, -(1.01**2) / 6], atol=3e-4
    )  # one step's way
    assert not held.states[:, 20:, 1].any()
    assert_allclose(krl.simulate(system, lambda _: 3, [0, 0], 1).states[0, -1], [0.5, 1])


def test_step_figures_of_a_second_order_loop():
    """x'' = 0.9 u - x - x', whose damping ratio is 0.5, comes to rest a tenth short."""
    states = {
        "x": {"range": [-2, 2], "rate": "v"},
        "v": {"range": [-2, 2], "rate": "0.9*u - x - v"},
    }
    signals = {"target": (-1, 1)}
    system = krl.System(
        states, {"u": (-2, 2)}, "(x - target)**2", signals=signals, sample_time=0.02
    )
    run = krl.simulate(system, lambda y: y[2], [0, 0], 31, signals={"target": "0,-1@1"})
    times, damped = np.linspace(0, 30, 30_001), 0.75**0.5
    gaps = 0.9 * np.exp(-times / 2) * np.cos(damped * times - np.pi / 6) / damped
    response = run.responses["x"]
    assert response.offset == pytest.approx(0.1, abs=1e-4)
    assert response.overshoot == pytest.approx(0.9 * (1 + np.exp(-np.pi / 3**0.5)) - 1, abs=1e-4)
    assert response.settling_time == pytest.approx(times[np.abs(gaps) > 0.02][-1], abs=0.02)
    swinging = krl.simulate(system, lambda y: y[2] + y[1] / 0.9, [0, 0], 31, signals={"target": 1})
    assert swinging.responses["x"].figures()["settling_time"] is None
    ramp = krl.simulate(system, lambda y: y[2], [0, 0], 5, signals={"target": lambda t: t / 5})
    assert not ramp.responses["x"].transients and "RMS" in str(ramp.responses["x"])


def test_evaluate_draws_what_is_not_given():
    runs = krl.evaluate(lambda y: 3 * (y[1] - y[0]) + y[1], tank(), 40, duration=20)
    loads = runs.unknowns[:, 0, 0]
    assert loads[:3].tolist() == [-0.25, -1, 0.5] and len(set(loads)) > 10
    assert (runs.signals.min(), runs.signals.max()) == (0, 1)
    assert runs.responses["x"].offset == pytest.approx(1 / 4, rel=1e-3)  # load / (1 + gain)
    given = krl.evaluate(idle, tank(), 5, signals={"target": 0.5}, unknowns={"load": 0})
    assert (given.signals == 0.5).all() and not given.unknowns.any()
    each = krl.evaluate(idle, tank(), starts={"x": 0}, signals={"target": [[0], [1]]}, duration=1)
    assert each.signals[:, 0, 0].tolist() == [0, 1]
    with pytest.raises(krl.InputError, match="signals is for runs on a system"):
        krl.evaluate(idle, "CartPole-v1", signals={"target": 1})
