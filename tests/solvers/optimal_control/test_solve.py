import json
import pickle
import sys
import tomllib
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import solve_continuous_are

import kernelrl as krl
from kernelrl.archive import read_archive, write_archive
from kernelrl.cli import main
from kernelrl.errors import ProblemWarning
from kernelrl.solvers.optimal_control.problem import Problem

EXAMPLES = Path(__file__).parents[3] / "examples" / "systems"
pytestmark = pytest.mark.filterwarnings("error")


@cache
def solved(name):
    return krl.solve(EXAMPLES / f"{name}.toml")


@pytest.mark.parametrize(
    ("name", "starts", "reference", "excess"),
    [
        # The references are those of benchmarks/references.py: fine grids, and IPOPT.
        ("pendulum", "3.09 0; 2 0; 1 0; -2.5 2; 0.3 0; 3 -4; -1 3; 1.5 1", 4.187, 0.02),
        ("docking", "-4.5 0; -3 1.4; -1 1.2; -2 -1; -0.5 0.9; -0.2 -1.2", 7.718, 0.02),
        ("cartpole", "0 0 3.1 0; .6 0 3 0; -.6 0 2.5 0; 0 1 -2 1; .3 0 .2 0; 0 0 1.5 0", 2.6, 0.05),
    ],
)
def test_examples_come_near_their_references(name, starts, reference, excess):
    controller = solved(name)
    starts = np.array([row.split() for row in starts.split(";")], float)
    run = krl.simulate(controller.system, controller, starts, 10)
    assert run.cost <= (1 + excess) * reference
    assert run.violation == 0
    assert np.abs(run.states[:, -1]).max() < 0.01
    assert controller.cost_to_go(starts).mean() == pytest.approx(run.cost, rel=2 * excess)
    assert controller.info["verdict"] == "good"


@pytest.mark.parametrize(("d", "rate", "limit"), [(2, 0.0, 1e4), (4, 0.2, 100), (7, 0.1, 200)])
def test_unstable_linear_quadratic_problems_meet_riccati(d, rate, limit):
    rng = np.random.default_rng(d)
    A, B = rng.normal(size=(d, d)) / np.sqrt(d), rng.normal(size=(d, 2))
    A += (0.5 - np.linalg.eigvals(A).real.max()) * np.eye(d)
    system = krl.System(
        {f"x{i}": (-1, 1) for i in range(d)},
        {"u": (-limit, limit), "v": (-limit, limit)},
        lambda x, u: x @ x + 0.1 * u @ u,
        dynamics=lambda x, u: A @ x + B @ u,
        sample_time=0.01,
        discount_rate=rate,
    )
    P = solve_continuous_are(A - rate / 2 * np.eye(d), B, np.eye(d), 0.1 * np.eye(2))
    controller, starts = krl.solve(system), system.sample(8)
    optimum = ((starts @ P) * starts).sum(axis=1)
    assert_allclose(krl.simulate(system, controller, starts, 15).costs, optimum, rtol=0.01)
    assert_allclose(controller.cost_to_go(starts), optimum, rtol=0.01)


def test_least_time_to_a_goal_in_closed_form():
    states = {"x": {"range": [-2, 0.5], "rate": "v"}, "v": {"range": [-2, 2], "rate": "u"}}
    system = krl.System(states, {"u": (-1, 1)}, "1", goal="x >= 0", sample_time=0.01)
    controller, (x, v) = krl.solve(system, effort=0.25), np.array([[-1.5, -1, -0.5], [0, 1, -1]])
    run = krl.simulate(system, controller, np.column_stack([x, v]), 4)
    assert_allclose(run.costs, np.sqrt(v**2 - 2 * x) - v, rtol=0.01)
    assert controller.cost_to_go([0.2, 0]) == 0


def test_noise_that_grows_with_the_state():
    """For dx = u dt + x dw / 2 the optimal gain p solves p² = 1 + (1 / 4 - rate) p."""
    states = {"x": {"range": [-2, 2], "rate": "u", "noise": "x / 2"}}
    system = krl.System(
        states, {"u": (-20, 20)}, "x**2 + u**2", sample_time=0.01, discount_rate=0.2
    )
    gain, x = 0.025 + (1 + 0.025**2) ** 0.5, np.array([[0.5], [-1]])
    problem = Problem(krl.SafetyFilter(system), np.random.default_rng(0))
    assert_allclose(problem.regulator(x), -gain * x, rtol=0.01)  # sampling lowers it by 0.5%


def test_under_noise_the_controller_keeps_clear_of_a_wall():
    tables = tomllib.loads((EXAMPLES / "docking.toml").read_text())
    tables["states"]["speed"]["noise"] = 0.05
    controller = krl.solve(krl.System(**tables), effort=0.25)
    run = krl.simulate(controller.system, controller, [[-4.5, 0]] * 100, 8, seed=1)
    assert (run.violations > 0).mean() <= 0.02
    assert run.cost == pytest.approx(28.42, rel=0.02)  # the optimum without noise
    assert "policy iteration" in controller.info["stages"]


def test_a_poor_result_says_so():
    states = {"x": {"range": [-1, 1], "rate": "x"}, "y": {"range": [-1, 1], "rate": "u"}}
    system = krl.System(
        states, {"u": (-1, 1)}, "x**2 + y**2 + u**2", sample_time=0.05, discount_rate=0.5
    )
    with pytest.warns(ProblemWarning) as caught:
        info = krl.solve(system, effort=0.1).info
    assert [str(warning.message) for warning in caught] == info["problems"]
    assert caught[0].filename == __file__
    assert (info["verdict"], info["cost"]) == ("poor", None) and "diverge" in info["problems"][0]


def test_a_seed_repeats_and_a_file_restores_the_controller(tmp_path):
    controller = solved("docking")
    controller.save(tmp_path / "c.krl")
    states = 3 * controller.system.sample(200)
    step, value = controller.step(states), controller.cost_to_go(states, return_std=True)
    again = krl.solve(EXAMPLES / "docking.toml")
    for copy in krl.load(tmp_path / "c.krl"), pickle.loads(pickle.dumps(controller)), again:
        assert_array_equal(copy.step(states).control, step.control)
        assert_array_equal(copy.cost_to_go(states, return_std=True), value)
        assert_array_equal(copy.step(states).margin, step.margin)
        assert_array_equal(copy.certifies(states), controller.certifies(states))
        assert_array_equal(copy.support(states), controller.support(states))
        assert copy.info == controller.info


@pytest.mark.parametrize("part", ["gains", "backups", "programs"])
def test_a_damaged_file_is_refused(tmp_path, part):
    solved("docking").save(path := tmp_path / "c.krl")
    header, arrays = read_archive(path, lambda *parts: parts)
    table = {"gains": arrays, "backups": header["guard"], "programs": header["system"]}[part]
    table[part] = table[part][1:]
    write_archive(path, "controller", header, arrays)
    with pytest.raises(krl.InputError, match="damaged"):
        krl.load(path)


def test_using_interface():
    controller = solved("docking")
    assert controller([-2, 0]).shape == (1,)
    assert controller({"speed": 0, "position": -2}) == controller([-2, 0])
    actions, memory = controller.predict(np.array([[-2, 0], [0, 0]]), deterministic=True)
    assert (actions.round(3).tolist(), memory) == ([[1], [0]], None)
    assert controller.support([0, 0]) > 0.99
    assert controller.support([50, 0]) < 1e-6
    assert controller.step([0, 1]).status == "infeasible"
    with pytest.warns(krl.InfeasibleWarning):
        assert controller([0, 1]) == -1
    assert np.isfinite(controller.step([-1e300, 1e300]).control).all()
    with pytest.raises(krl.InputError, match="NaN"):
        controller([np.nan, 0])
    with pytest.raises(krl.InputError, match="The controller is for"):
        krl.simulate(EXAMPLES / "pendulum.toml", controller, [0, 0])


def test_explain_names_the_constraint_that_overrules_the_law():
    controller = solved("docking")
    assert controller.explain([-4, 1.5]).constraint == "speed <= 1.5"
    late = controller.explain({"position": -0.2, "speed": 1})
    assert (late.constraint, late.step.status) == ("position <= 0.05", "infeasible")
    assert late.step.control == -1
    assert "most at risk is 'position <= 0.05'" in str(late)
    assert solved("pendulum").explain([0, 0]).constraint is None


def test_command_line(tmp_path, monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["kernelrl", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    system, file = EXAMPLES / "docking.toml", tmp_path / "c.krl"
    status, out, _ = run("solve", system, "-o", file, "--json")
    assert (status, json.loads(out)["verdict"]) == (0, "good")
    status, out, _ = run("evaluate", file, system, "--from", "-2,0", "--duration", 5, "--json")
    expected = krl.simulate(system, solved("docking"), [-2, 0], 5).cost
    assert (status, json.loads(out)["cost"]) == (0, pytest.approx(expected))
    assert (
        "0 broke a constraint. 7 began in certified states"
        in run("evaluate", file, "--episodes", 7)[1]
    )
    assert run("evaluate", file, "--from", "1")[::2] == (
        2,
        "error: --from takes numbers for position,speed, not '1'.\n",
    )
    assert run("solve", system, "-o", file, "--disturbance", "speed")[0] == 2
    assert run("solve", tmp_path / "none.toml", "-o", file)[0] == 2
