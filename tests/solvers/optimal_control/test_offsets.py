"""A plain controller's loop on plants that differ from its file, integrated here by SciPy."""

import ctypes
import shutil
import subprocess

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import expm

import kernelrl as krl

STEP = 0.05


@pytest.fixture(scope="module")
def controller():
    states = {
        "x": {"range": [-2, 2], "rate": "v"},
        "v": {"range": [-3, 3], "rate": "u - 0.5*x - v"},
        "target": {"range": [-1, 1], "rate": "0"},
    }
    cost = "(x - target)**2 + 0.1*v**2 + 0.05*(u - 0.5*target)**2"
    return krl.solve(krl.System(states, {"u": (-5, 5)}, cost, sample_time=STEP), effort=0.1)


def run(decide, load=0.0, gain=1.0, slip=0.0, gap=(), samples=500):
    """Return the states and what was decided. The plant is linear, so its step is exact."""
    rates = np.zeros((5, 5))  # x, v, target, u, 1
    rates[0, [1, 4]], rates[1] = (1, slip), (-0.5, -1, 0, gain, load)
    step, state, states, decisions = expm(STEP * rates)[:3], np.array([-0.5, 0, 0.8]), [], []
    for sample in range(samples):
        decisions.append(decide(np.r_[np.nan if sample in gap else state[0], state[1:]]))
        state = step @ np.r_[state, decisions[-1][0], 1]
        states.append(state)
    return np.array(states), decisions


@pytest.mark.parametrize("fault", [{"load": 1.0}, {"gain": 0.6}, {"slip": 0.3}], ids=str)
def test_the_loop_removes_the_offset_that_the_law_leaves(controller, fault):
    assert abs(run(controller.step, **fault)[0][-1, 0] - 0.8) > 0.03
    states, _ = run(controller.start().step, **fault)
    assert abs(states[-1, 0] - 0.8) < 1e-4


def test_a_load_shows_in_the_status(controller):
    assert run(controller.start().step, load=1.0)[1][-1].status == "outside"


def test_on_the_declared_plant_the_loop_is_the_law(controller):
    states, steps = run(controller.start().step)
    assert_allclose(states, run(controller.step)[0], atol=1e-6)  # Runge-Kutta's error
    assert {step.status for step in steps} == {"ok"}


def test_missing_readings_are_bridged_for_a_time(controller):
    states, steps = run(controller.start().step, gap=range(3, 103))
    assert_allclose(states, run(controller.step)[0], atol=1e-6)
    assert [steps[i].status for i in (2, 3, 102, 103)] == ["ok", "missing", "lost", "ok"]
    with pytest.raises(krl.InputError, match="first reading"):
        controller.start().step({"x": 0.0, "target": 0.0})


def test_manual_control_is_not_mistaken_for_a_load(controller):
    loop = controller.start()
    states, _ = run(lambda reading: ([2.0], loop.step(reading, applied=2.0)), samples=100)
    assert_allclose(loop.step(states[-1], applied=2.0).control, controller(states[-1]), atol=1e-5)


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_the_saved_and_the_exported_loop_do_the_same(controller, tmp_path):
    controller.save(tmp_path / "spring.krl")
    written = krl.load(tmp_path / "spring.krl").export(tmp_path / "spring.c")
    flags = "-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC"
    subprocess.run(["cc", *flags, written.source, "-lm", "-o", tmp_path / "spring.so"], check=True)
    library, memory = ctypes.CDLL(tmp_path / "spring.so"), np.zeros(100)
    library.spring_start(memory.ctypes)

    def update(reading):
        action = np.zeros(1)
        return action, library.spring_update(memory.ctypes, reading.ctypes, action.ctypes)

    trouble = {"load": 1.0, "gap": range(200, 300)}
    (found, answers), (expected, steps) = (
        run(f, **trouble) for f in (update, controller.start().step)
    )
    assert_allclose(found, expected, atol=1e-9)
    numbers = {"ok": 0, "missing": 4, "lost": 5, "outside": 6}
    assert [status for _, status in answers] == [numbers[step.status] for step in steps]
