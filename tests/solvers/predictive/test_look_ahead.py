"""The look-ahead against closed forms, SciPy's optimisers and enumeration."""

from itertools import groupby, product
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import solve_discrete_are
from scipy.optimize import LinearConstraint, minimize

import kernelrl as krl
from kernelrl.agents.predictive import PredictiveController
from kernelrl.models.symbolic.definition import Equations
from kernelrl.models.symbolic.native import compile_terms
from kernelrl.models.symbolic.terms import as_term, variables
from kernelrl.solvers.predictive.draft import Draft
from kernelrl.solvers.predictive.integrators import integration_step

PLANTS = Path(__file__).parents[3] / "examples" / "systems" / "plants"
CART = {"x": {"range": [-2, 2], "rate": "v"}, "v": {"range": [-2, 2], "rate": "u"}}


def cart(x, u):
    return [x[1], u[0]]


def test_a_discrete_linear_system_gets_the_riccati_gain():
    A, B = np.array([[0.9, 0.3], [0.0, 0.8]]), np.array([[0.0], [0.5]])
    (x, y), [u] = variables("xy"), variables("u")
    equations = Equations(
        *([x, y], [u], np.array([[-5.0, 5]] * 3), [False] * 2),
        *([0.9 * x + 0.3 * y, 0.8 * y + 0.5 * u], [[], []], x * x + y * y + u * u),
        *([], [], [], 0.0, 1.0),
        discrete=True,
    )
    draft = Draft.of(krl.System.of(equations))
    controller = PredictiveController(draft.built(draft.varied(20, 20)))  # a stage for each sample
    P = solve_discrete_are(A, B, np.eye(2), np.eye(1))
    gain = -np.linalg.solve(1 + B.T @ P @ B, B.T @ P @ A)
    states = np.array([[1.0, 0.0], [-0.5, 1.5]])
    assert_allclose(controller(states), states @ gain.T, atol=1e-4)  # finite differences
    assert_allclose(controller.cost_to_go(states), (states @ P * states).sum(axis=1), rtol=1e-4)


def test_the_cost_under_a_slew_and_a_speed_limit_is_that_of_the_quadratic_program(drafted, drive):
    controller = drafted(
        CART,
        {"u": {"range": [-1, 1], "slew": 2}},
        "(x - r)**2 + 0.01*u**2",
        sample_time=0.1,
        signals={"r": [-1, 1]},
        constraints=["abs(v) <= 0.6"],
    )
    fine = np.kron(np.eye(60), np.ones((5, 1)))  # from the commands to each step's control
    speed = 0.02 * np.cumsum(fine, axis=0)
    place = 0.02 * np.cumsum(speed - 0.01 * fine, axis=0)

    def cost(u):
        return 0.02 * ((place @ u - 2) ** 2).sum() + 0.001 * u @ u

    limits = [
        LinearConstraint(speed[4::5], -0.6, 0.6),
        LinearConstraint(np.eye(60) - np.eye(60, k=-1), -0.2, 0.2),
    ]
    best = minimize(cost, np.zeros(60), bounds=[(-1, 1)] * 60, constraints=limits, method="SLSQP")
    states, commands, statuses = drive(controller, cart, [-1, 0], lambda x, k: [*x, 1], 60, [0.0])
    assert cost(commands[:, 0]) == pytest.approx(best.fun, rel=0.01)
    assert np.abs(states[:, 1]).max() <= 0.6 and set(statuses) == {"ok"}
    assert np.abs(np.diff(commands[:, 0], prepend=0)).max() <= 0.2 + 1e-12


def test_the_batch_reaches_its_published_yield(drive):
    controller = krl.solve(PLANTS / "batch.toml")

    def rates(x, u):
        return [-(u[0] + u[0] ** 2 / 2) * x[0], u[0] * x[0]]

    states, _, statuses = drive(controller, rates, [1, 0], lambda x, k: x, 101, [0.0])
    assert states[499, 1] == pytest.approx(0.5735, rel=0.002)
    assert statuses == ["ok"] * 100 + ["ended"] and controller.info["verdict"] == "good"


def test_a_switched_control_keeps_its_dwell_time_and_finds_the_best_schedule(drafted, drive):
    controller = drafted(
        {"x": {"range": [0, 1], "rate": "(u - x)/6"}},
        {"u": {"values": [0, 1], "dwell": 3}},
        "(x - 0.45)**2",
        sample_time=1,
        horizon=12,
    )

    def cost(schedule):
        x, total = 0.1, 0.0
        for u in np.repeat(schedule, 5):
            x = u + (x - u) * np.exp(-0.2 / 6)
            total += 0.2 * (x - 0.45) ** 2
        return total

    def dwells(schedule):
        runs = [(value, len(list(group))) for value, group in groupby(schedule)]
        return all(length >= 3 for _, length in runs[int(runs[0][0] == 0) : -1])

    best = min(map(cost, filter(dwells, product([0, 1], repeat=12))))
    commands = drive(controller, lambda x, u: (u - x) / 6, [0.1], lambda x, k: x, 12, [0.0])[1][
        :, 0
    ]
    assert set(commands) == {0, 1} and dwells(commands)
    assert cost(commands) == pytest.approx(best, rel=0.02)


def test_the_time_to_a_goal_is_near_that_of_bang_bang_control(drafted, drive):
    goal = "abs(x) <= 0.02 and abs(v) <= 0.05"
    controller = drafted(
        CART, {"u": {"range": [-1, 1], "slew": 40}}, 1, sample_time=0.05, goal=goal
    )
    states = drive(controller, cart, [-1, 0], lambda x, k: x, 60, [0.0])[0]
    arrival = 0.01 * np.flatnonzero((np.abs(states) <= [0.02, 0.05]).all(axis=1))[0]
    assert arrival < 1.15 * 2  # 2 √|x| for the origin itself


def test_a_late_and_slew_limited_pendulum_swings_up(drive):
    system = krl.System(
        {
            "angle": {"range": ["-pi", "pi"], "periodic": True, "rate": "speed"},
            "speed": {"range": [-8, 8], "rate": "9.8*sin(angle) + u"},
        },
        {"u": {"range": [-4, 4], "slew": 40, "delay": 0.1}},
        "2*(1 - cos(angle)) + 0.1*speed**2 + 0.01*u**2",
        sample_time=0.05,
    )
    draft = Draft.of(system)
    choice = type(draft.choice)(draft.choice.length, explores=True, kernel=True)
    controller = PredictiveController(draft.built(draft.settings(choice)))

    def rates(x, u):
        return [x[1], 9.8 * np.sin(x[0]) + u[0]]

    states = drive(controller, rates, [np.pi, 0], lambda x, k: x, 200, [0.0], [2])[0]
    assert np.cos(states[-100:, 0]).min() > 0.9999


def test_the_implicit_step_has_order_three_and_damps_a_stiff_mode():
    [x, h] = variables(2)
    step = compile_terms([x, h], integration_step([x], [-(x**3)], h, stiff=True)[0])
    lengths = np.array([[0.004], [0.002]])
    errors = step(np.ones((2, 1)), lengths) - (1 + 2 * lengths) ** -0.5
    assert np.log2(abs(errors[0, 0] / errors[1, 0])) > 3.8  # one more than the order, for one step
    stiff = compile_terms([x], integration_step([x], [-1e9 * x], as_term(1), stiff=True)[0])
    assert abs(stiff(np.ones((1, 1)))) < 1e-7


def test_a_stiff_plant_acts_like_its_slow_part(drafted):
    parts = {"u": [-1, 1]}, "(x - r)**2 + 0.1*v**2 + 0.1*u**2"
    keys = {"sample_time": 0.05, "signals": {"r": [-1, 1]}}
    lagged = {"v": {"range": [-2, 2], "rate": "i"}, "i": {"range": [-1, 1], "rate": "(u - i)*1e7"}}
    stiff, slow = drafted(CART | lagged, *parts, **keys), drafted(CART, *parts, **keys)
    assert stiff.law.settings.look_ahead.steps.sum() < 100
    assert stiff([0.1, 0, 0, 0]) == pytest.approx(slow([0.1, 0, 0]), rel=0.02)


def test_a_slow_plant_is_tried_with_a_longer_sample_and_keeps_its_own():
    system = krl.System(
        {"x": {"range": [0, 1], "rate": "(u - x)/1e5"}},
        {"u": [0, 1]},
        "(x - r)**2 + (u - r)**2",
        sample_time=1,
        signals={"r": [0.2, 0.8]},
        constraints=["x <= 0.9"],
    )
    controller = krl.solve(system, effort=0.25)
    assert controller.info["simulated_sample_time"] > 100 and not controller.info["problems"]
    gain = np.sqrt(2) - 1  # of the continuous Riccati equation
    assert controller([0.3, 0.5])[0] - 0.5 == pytest.approx(0.2 * gain, rel=0.05)
