"""Exported controllers against the compiled loops and the machine code that Python runs."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kernelrl as krl
from kernelrl.solvers.optimal_control.laws import LocalLaws

OK, INFEASIBLE, NOT_FINITE = 0, 1, 2
SYSTEMS = Path(__file__).parents[2] / "examples" / "systems"


def made_up(system, count=60, disturbance=None):
    """Return random local models behind the system's real safety filter."""
    rng, (d, m) = np.random.default_rng(0), (len(system.low), len(system.control_low))
    models = [rng.normal(size=(count, *shape)) for shape in ((), (d,), (d, d))]
    controls, gains = system.sample_controls(count), rng.normal(size=(count, m, d))
    laws = LocalLaws(system, system.sample(count), *models, controls, gains)
    return krl.Controller(laws, krl.SafetyFilter(system, disturbance))


@pytest.fixture(scope="module")
def cart():
    """A cart between two walls, whose motor's limit is no float."""
    return krl.System(
        states={"x": {"range": [-1, 1], "rate": "v"}, "v": {"range": [-2, 2], "rate": "u"}},
        controls={"u": [-1.1, 1.1]},
        cost="x**2 + 0.1*v**2 + 0.1*u**2",
        constraints=["-0.9 <= x <= 0.9"],
        sample_time=0.05,
    )


@pytest.mark.parametrize("name", ["obstacle", "pendulum"])
def test_controls_and_statuses_agree(name, tmp_path, run_c, near_and_far):
    controller = made_up(krl.read_system(SYSTEMS / f"{name}.toml"))
    states = near_and_far(controller.system.sample(2000))
    controls, statuses, _ = run_c(controller.export(tmp_path / "c.c"), states)
    step = controller.step(states)
    assert_array_equal(statuses, np.where(step.status == "ok", OK, INFEASIBLE))
    assert_allclose(controls, step.control, rtol=0, atol=1e-6)
    assert len(set(statuses)) == 1 + bool(controller.system.constraints)


def test_hopeless_states_far_away_agree(tmp_path, run_c):
    """There a rollout is chaotic, so the two would differ if rollouts picked the control."""
    controller = made_up(krl.read_system(SYSTEMS / "cartpole.toml"), count=1)
    states = controller.system.sample(120) * np.geomspace(20, 2000, 120)[:, None]
    controls, _, _ = run_c(controller.export(tmp_path / "c.c"), states, flags="-O1")
    assert_allclose(controls, controller.step(states).control, rtol=0, atol=1e-6)


def test_the_filter_alone_agrees_under_a_disturbance(cart, tmp_path, run_c, compiled_size):
    controller = made_up(cart, count=1, disturbance={"v": 0.1})
    rows = np.hstack([cart.sample(2000), 1.5 * cart.sample_controls(2000, seed=1)])
    written = controller.export(tmp_path / "c.c")
    controls, statuses, margins = run_c(written, np.vstack([rows, [0, 0, np.nan]]), "filter")
    step = controller.guard(rows[:, :2], rows[:, 2:])
    assert_array_equal(statuses, [*np.where(step.status == "ok", OK, INFEASIBLE), NOT_FINITE])
    assert_allclose(controls[:-1], step.control, rtol=0, atol=1e-6)
    assert_allclose(margins[:-1], step.margin, rtol=0, atol=1e-6)
    assert np.isnan(controls[-1]).all()
    assert compiled_size(written, "-Os") <= written.bytes


def test_floats_stay_within_the_limits(cart, tmp_path, run_c):
    controller = made_up(cart)
    states = cart.sample(2000).astype(np.float32).astype(float)
    written = controller.export(tmp_path / "c.c", precision="single")
    controls, statuses, _ = run_c(written, np.vstack([states, [np.inf, 0]]), flags="-O1")
    assert_allclose(controls[:-1], controller.step(states).control, rtol=0, atol=1e-4)
    assert 1.0999 < np.abs(controls[:-1]).max() <= 1.1
    assert statuses[-1] == NOT_FINITE


def test_a_shrunk_controller_fits_and_is_still_safe(cart, tmp_path, run_c, compiled_size):
    controller = krl.solve(cart, effort=0.1)
    most = made_up(cart, count=40).export(tmp_path / "c.c").bytes
    written = controller.export(tmp_path / "c.c", max_bytes=most)
    assert compiled_size(written, "-O2") <= written.bytes <= most
    before, after = written.shrinking.centres
    assert before == len(controller.laws) > after == len(written.exported.laws)
    states = cart.sample(300, seed=7)
    starts = states[controller.certifies(states)]
    whole, small = (krl.simulate(cart, c, starts) for c in (controller, written.exported))
    assert small.violation == 0
    lost = small.cost - whole.cost
    assert written.shrinking.value_lost == pytest.approx(lost, abs=0.02 * whole.cost)
    assert lost < 0.05 * whole.cost
    controls, _, _ = run_c(written, states, flags="-O1")
    assert_allclose(controls, written.exported.step(states).control, rtol=0, atol=1e-6)
