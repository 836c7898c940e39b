"""Set-points that are states, and a verdict that does not share the solve's mistakes."""

import json
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

import kernelrl as krl
from kernelrl.cli import main
from kernelrl.errors import ProblemWarning
from kernelrl.solvers.optimal_control import problem, schedule

pytestmark = pytest.mark.filterwarnings("error")


def system(cost, controls, sample_time=0.01, **states):
    task = {key: states.pop(key) for key in ("discount_rate", "constraints") if key in states}
    tables = {name: {"range": ends, "rate": rate} for name, (*ends, rate) in states.items()}
    return krl.System(tables, controls, cost, sample_time=sample_time, **task)


def follower(rate=0.0):
    states = {"x": (-2, 2, "u - x"), "r": (-1, 2, "0")}
    return system("(x - r)**2 + u**2", {"u": (-9, 9)}, discount_rate=rate, **states)


def test_each_set_point_has_its_own_rest():
    """It rests at x = u = r/2, for r²/2. With y = x - r/2, the rest costs (√2 - 1) y² - r y."""
    controller, states = krl.solve(follower(), effort=0.1), follower().sample(20)
    y, r = states[:, 0] - states[:, 1] / 2, states[:, 1]
    exact = (2**0.5 - 1) * y**2 - r * y
    assert_allclose(controller.cost_to_go(states), exact, atol=0.02)  # sampling adds about 0.01
    run = krl.simulate(follower(), controller, states, 10)
    assert_allclose(run.states[:, -1, 0], r / 2, atol=1e-3)
    assert_allclose(run.costs - 10 * r**2 / 2, exact, atol=0.02)
    assert controller.info["cost"] == pytest.approx(controller.info["expected_cost"], abs=0.01)
    assert 0.3 < controller.info["resting_rate"] < 0.7  # the mean of r²/2 is 0.5


def test_a_discounted_set_point_meets_riccati():
    from scipy.linalg import solve_continuous_are

    A, Q = np.diag([-1.0, 0]) - 0.15 * np.eye(2), np.array([[1, -1], [-1, 1]])
    P = solve_continuous_are(A, [[1], [0]], Q, [[1]])
    controller, states = krl.solve(follower(0.3), effort=0.1), follower().sample(20)
    assert_allclose(controller.cost_to_go(states), ((states @ P) * states).sum(axis=1), rtol=0.01)
    assert_allclose(controller(states)[:, 0], -states @ P[0], atol=0.02)


def test_a_conserved_total_is_shared_out():
    """The total a + 2 b stays. With e = a - 2 b and e' = -2 u, the cost-to-go is e²/2."""
    tanks = system("(a - 2*b)**2 + u**2", {"u": (-20, 20)}, a=(0, 3, "-u"), b=(0, 3, "u/2"))
    controller, states = krl.solve(tanks, effort=0.1), tanks.sample(20)
    assert_allclose(controller.cost_to_go(states), (states @ [1, -2]) ** 2 / 2, 0.01, 1e-3)


def test_a_reactor_tracks_while_it_rests_on_a_limit(recwarn):  # this effort leaves a gap
    """The Klatt-Engell reactor. The price of its controls is too small to move Cb by 0.01."""
    k1, k3 = "1.287e12*exp(-9758.3/(Tr+273.15))", "9.043e9*exp(-8560/(Tr+273.15))"
    heat = f"({k1}*(4.2*Ca - 11*Cb) - {k3}*Ca**2*41.85)/-2.812 + F*(130-Tr) + 30.8*(Tk-Tr)"
    reactor = system(
        "(Cb-r)**2 + 1e-5*(F-20)**2 + 1e-10*(Q+2000)**2",
        {"F": (5, 100), "Q": (-8500, 0)},
        0.005,
        Ca=(0.1, 2, f"F*(5.1-Ca) - {k1}*Ca - {k3}*Ca**2"),
        Cb=(0.1, 2, f"-F*Cb + {k1}*(Ca - Cb)"),
        Tr=(100, 142, heat),
        Tk=(100, 142, "Q/10 + 86.7*(Tr-Tk)"),
        r=(0.5, 1, "0"),
        constraints=["Tr <= 140"],
    )
    targets = np.array([0.55, 0.63, 0.75, 0.9])
    starts = [[0.8, 0.5, 134, 130, r] for r in targets]
    run = krl.simulate(reactor, krl.solve(reactor, effort=0.25), starts, 2)
    assert_allclose(run.states[:, -1, 1], targets, atol=0.01)
    assert run.violation == 0


def test_a_wrong_rest_point_does_not_fool_the_verdict(monkeypatch):
    """The solve is told to rest at x = 0.8, where x = 1 is free, and its own paths agree."""
    monkeypatch.setattr(problem, "destination", lambda _: (np.array([0.8, 0.0]), 0.04, False))
    monkeypatch.setattr(
        "kernelrl.solvers.optimal_control.stages._CLOSE", np.inf
    )  # and to keep its regulator
    monkeypatch.setattr("kernelrl.solvers.optimal_control.stages._FAR", np.inf)
    monkeypatch.setattr(
        "kernelrl.solvers.optimal_control.regulator.quadratic_cost",
        lambda *_: (np.zeros((1, 2)), np.eye(2)[None]),
    )
    with pytest.warns(ProblemWarning):
        info = krl.solve(system("(x - 1)**2 + u**2", {"u": (-1, 1)}, x=(0, 2, "u"))).info
    assert info["verdict"] == "poor" and info["gap"] > 0.2
    assert f"{info['gap']:.1%} more than the best paths" in info["problems"][0]


def test_a_wrong_cost_to_go_is_a_problem(monkeypatch):
    """With one rest point for all set-points the cost-to-go is vast, but not the printed cost."""
    monkeypatch.setattr(schedule, "_invariants", lambda system: np.zeros((0, 2)))
    with pytest.warns(ProblemWarning) as caught:
        info = krl.solve(follower(), effort=0.1).info
    assert any("cost_to_go expects" in str(warning.message) for warning in caught)
    assert info["cost"] < 2 * info["duration"] + 8 < info["expected_cost"]  # r²/2 is at most 2


def test_a_batch_has_one_verdict():
    """Ray's reactor. Its best yield from A = 1 is known to be 0.5735."""
    states = {
        "A": {"range": [0, 1], "rate": "-(u + u**2/2)*A"},
        "u": {"range": [0, 5], "rate": "du"},
        "t": {"range": [0, 1.05], "rate": "1"},
    }
    task = {"goal": "t >= 1", "constraints": ["0 <= u <= 5"], "sample_time": 0.01}
    batch = krl.System(states, {"du": (-50, 50)}, "-u*A + 1e-6*du**2", **task)
    controller = krl.solve(batch, effort=0.25)
    assert controller.info["verdict"] == "good" and 0 <= controller.info["gap"] <= 0.05
    assert krl.simulate(batch, controller, [1, 0.75, 0], 1.1).cost == pytest.approx(-0.5735, 0.05)


def test_evaluate_names_an_undefined_formula(tmp_path, monkeypatch, capsys):
    states = {"v": (1, 10, "push"), "slip": (-1, 1, "-slip/v")}
    car = system("(v - 5)**2 + slip**2 + push**2", {"push": (-20, 20)}, 0.05, **states)
    krl.solve(car, effort=0.1).save(file := tmp_path / "car.krl")
    monkeypatch.setattr(sys, "argv", ["kernelrl", "evaluate", str(file), "--from=0,0.5", "--json"])
    with pytest.raises(SystemExit, match="1"):
        main()
    [sentence] = json.loads(capsys.readouterr().out)["problems"]
    assert "slip/v is undefined at v = 0" in sentence


def test_a_saturating_stock_knows_its_cost():
    """Its regulator is optimal, but blind to the limit. From s = 9, s' = -1 alone costs 64/3."""
    stock = system("(s - 5)**2 + 0.1*p**2", {"p": (0, 4)}, 0.5, s=(0, 10, "p - d"), d=(1, 3, "0"))
    assert krl.solve(stock).cost_to_go([9, 1]) == pytest.approx(64 / 3, rel=0.05)


def test_the_regulator_rests_on_a_corner_of_the_cost():
    """The slope of abs outweighs that of the price, so x = u = r is best."""
    tank = system("abs(x - r) + 0.1*u**2", {"u": (0, 3)}, 0.05, x=(0, 2, "u - x"), r=(1, 1.5, "0"))
    regulator = problem.Problem(krl.SafetyFilter(tank), np.random.default_rng(0)).regulator
    assert_allclose(regulator(np.array([[1.1, 1.1], [1.4, 1.4]])), [[1.1], [1.4]], atol=1e-3)


def test_a_system_may_consist_of_its_set_point():
    still = system("(u - r)**2", {"u": (-1, 2)}, 0.05, r=(0, 1, "0"), discount_rate=1)
    assert krl.solve(still, effort=0.1)([0.3]) == pytest.approx(0.3)
