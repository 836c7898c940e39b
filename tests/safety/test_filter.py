import json
import pickle
from functools import cache
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.integrate import solve_ivp

import kernelrl as krl
from kernelrl.models.symbolic.plant import Plant

EXAMPLES = Path(__file__).parents[2] / "examples" / "systems"


def built(states, controls, constraints, sample_time=0.05, **options):
    tables = {name: {"range": ends, "rate": rate} for name, (*ends, rate) in states.items()}
    return krl.System(
        tables, controls, "1", constraints=constraints, sample_time=sample_time, **options
    )


OTHERS = {
    "jerk": lambda: built(
        {"p": (-3, 1, "v"), "v": (-2, 2, "a"), "a": (-2, 2, "j")},
        {"j": (-4, 4)},
        ["p <= 0", "abs(a) <= 1"],
    ),
    "aircraft": lambda: built(
        {"x": (-3, 3, "cos(a)"), "y": (-3, 3, "sin(a)"), "a": (-9, 9, "w")},
        {"w": (-2, 2)},
        ["abs(x) <= 2"],
    ),
    "unstable": lambda: built(
        {"a": (-0.7, 0.7, "w"), "w": (-2, 2, "9.8*sin(a) + u")},
        {"u": (-4, 4)},
        ["abs(a) <= 0.6"],
        0.02,
    ),
    "boat": lambda: built(  # a current carries every circle away
        {"x": (-6, 6, "cos(a)"), "y": (-6, 6, "sin(a) + 0.2"), "a": (-9, 9, "w")},
        {"w": (-1, 1)},
        ["x**2 + y**2 >= 4"],
        0.1,
    ),
    "tank": lambda: built({"h": (0, 1, "q - 0.3*sqrt(h)")}, {"q": (0, 1)}, ["h <= 0.8"], 0.2),
    "corner": lambda: built(
        {"x": (-2, 2, "u"), "y": (-2, 2, "v")}, {"u": (-1, 1), "v": (-1, 1)}, ["x <= 0 or y <= 0"]
    ),
}


@cache
def guard_for(name):
    return krl.SafetyFilter(OTHERS[name]() if name in OTHERS else EXAMPLES / f"{name}.toml")


def reckless(guard, runs, rng):
    """Hold random corners of the control ranges for a long time."""
    system = guard.system
    nominal = np.zeros((runs, len(system.control_low)))

    def drive(states):
        redrawn = (rng.random(nominal.shape) < 0.01) | (nominal == 0)
        corners = np.where(
            rng.random(nominal.shape) < 0.5, system.control_low - 1, system.control_high + 1
        )
        nominal[redrawn] = corners[redrawn]
        return guard(states, nominal)

    return drive


def certified_starts(guard, count):
    states = guard.system.sample(20 * count, seed=11)
    return states[guard.certifies(states)][:count]


@pytest.mark.parametrize(
    "name", ["docking", "cartpole", "obstacle", "levitation", "quadrotor", *OTHERS]
)
def test_certified_starts_stay_safe_between_samples(name):
    guard = guard_for(name)
    system, starts = guard.system, certified_starts(guard, 24)
    drive = reckless(guard, 24, np.random.default_rng(0))
    run = krl.simulate(system, drive, starts, 300 * system.sample_time, batched=True, steps=12)
    assert run.violation <= 1e-9
    assert run.infeasible.sum() == 0
    barriers = system.barriers(run.states.reshape(-1, len(system.low)))
    assert (barriers.min(axis=0) < 0.1 * barriers.std(axis=0)).any()  # the limits were tested


@pytest.mark.parametrize("name", ["obstacle", "quadrotor", "jerk", "boat", "corner"])
def test_every_answer_keeps_its_promise(name):
    """Whatever the state and the wish, "ok" means that a finer plant stays within the limits."""
    guard, rng = guard_for(name), np.random.default_rng(1)
    system, states = guard.system, guard.system.sample(300, rng)
    nominal = system.sample_controls(300, rng) * rng.choice([1, 1, 1e6], (300, 1))
    control, status, margin = guard(states, nominal)
    assert ((system.control_low <= control) & (control <= system.control_high)).all()
    assert_array_equal(status == "ok", margin >= 0)
    ok = status == "ok"
    assert ok[guard.certifies(states)].all()
    after, _, lowest = Plant(system, 16)(states[ok], control[ok])
    assert (lowest.min(axis=1) >= margin[ok] - 1e-9).all()
    assert (guard(after, control[ok]).status == "ok").all()
    for i in range(0, 300, 10):
        assert_array_equal(guard(states[i], nominal[i]).control, control[i])


def test_docking_certifies_just_what_braking_saves():
    guard = guard_for("docking")
    position, speed = (states := guard.system.sample(20_000)).T
    room = np.minimum(0.05 - position - speed.clip(0) ** 2 / 2, 1.5 - np.abs(speed))
    certified = guard.certifies(states)
    assert not certified[room < 0].any()
    assert certified[room > 1e-4].all()  # the last sample of braking loses dt² / 8
    assert guard.certifies([0.05, 0]) is True
    widths = guard.feasible_width(states[:2000])
    assert_array_equal(widths >= 0, certified[:2000])


def test_correction_and_width_at_the_speed_limit_in_closed_form():
    guard = guard_for("docking")
    step = guard(np.array([-4, 1.49]), np.array([1.0]))  # 1.49 + 0.02 u <= 1.5
    assert (step.status, step.control[0]) == ("ok", pytest.approx(0.5, abs=1e-4))
    step = guard([-4, 1], 0.3)
    assert (step.control.tolist(), step.margin) == ([0.3], pytest.approx(0.494))
    assert guard.feasible_width([[-4, 1.49], [-4, 0]]) == pytest.approx([0.75, 1], abs=1e-6)


def test_projection_follows_the_metric_and_greedy_the_cost():
    states = {"x": {"range": [-2, 2], "rate": "u"}, "y": {"range": [-2, 2], "rate": "v"}}
    controls = {"u": (-3, 3), "v": (-3, 3)}
    cost = "u**2 + u*v + 2*v**2 + u"
    guard = krl.SafetyFilter(
        krl.System(states, controls, cost, constraints=["x + y <= 0"], sample_time=0.1)
    )
    M, nominal, normal = np.array([[2.0, 1], [1, 4]]), np.array([1.0, 0.5]), np.ones(2)
    along = np.linalg.solve(M, normal)
    expected = nominal - along * (normal @ nominal) / (normal @ along)
    assert_allclose(guard([0, 0], nominal).control, [0.25, -0.25], atol=1e-4)
    assert_allclose(guard([0, 0], nominal, metric=M).control, expected, atol=1e-4)
    assert_allclose(guard.greedy([0, 0], -M @ nominal - [1, 0]).control, expected, atol=1e-4)


@pytest.mark.parametrize(("state", "control"), [([-0.2, 1.2], -1), ([0.3, 0], -1), ([-2, -1.9], 1)])
def test_infeasible_states_get_the_least_violation(state, control):
    step = guard_for("docking")(state, [-control])
    assert (step.status, step.control[0]) == ("infeasible", pytest.approx(control))
    assert step.margin < 0


def test_one_state_agrees_with_many_and_with_saved_copies():
    guard = guard_for("cartpole")
    states, nominal = guard.system.sample(200), guard.system.sample_controls(200, seed=1)
    many = guard(states, nominal)
    assert {"ok", "infeasible"} == set(many.status)
    saved = krl.SafetyFilter.from_json(json.loads(json.dumps(guard.to_json())), guard.system)
    for copy in saved, pickle.loads(pickle.dumps(guard)):
        steps = [copy(x, u) for x, u in zip(states, nominal, strict=True)]
        assert_array_equal([step.control for step in steps], many.control)
        assert_array_equal([step.status for step in steps], many.status)
    assert_array_equal(many.margin >= 0, many.status == "ok")


def test_holds_against_an_adaptive_integrator():
    guard, x = guard_for("cartpole"), np.array([0.5, 1, 2, 3.0])
    for _ in range(120):
        step = guard(x, np.array([10.0]))
        path = solve_ivp(
            lambda t, x, u: guard.system.rates(x, u), (0, 0.01), x, args=(step.control,), rtol=1e-9
        ).y
        x = path[:, -1]
        assert step.status == "ok"
        assert path[0].max() <= 1.2
    assert x[0] > 1.15


@pytest.mark.parametrize("bounds", [{"speed": 0.3}, {"speed": 0.1, "position": 0.05}])
def test_disturbance_margin(bounds):
    system, worst = guard_for("docking").system, {}
    robust = krl.SafetyFilter(system, bounds)
    for guard in guard_for("docking"), robust:
        states, plant = certified_starts(robust, 100), Plant(system, 4)
        push, lowest = np.tile(robust.disturbance, (100, 1)), np.inf
        for _ in range(500):
            states, _, dips = plant(states, guard(states, np.ones(100)).control, push=push)
            lowest = min(lowest, dips.min())
        worst[guard is robust] = lowest
    assert worst[False] < -0.01
    assert worst[True] >= 0


def test_more_backups_certify_more():
    guard = guard_for("obstacle")
    states = guard.system.sample(4000)
    before, after = guard.certifies(states), guard.extended(states).certifies(states)
    assert after[before].all()
    assert after.sum() > before.sum()


def test_nothing_is_certified_where_the_limit_must_be_passed():
    with pytest.warns(krl.ConvergenceWarning, match="No backup"):
        guard = krl.SafetyFilter(built({"x": (0, 3, "1 + u")}, {"u": (-0.5, 0.5)}, ["x <= 2"]))
    assert not guard.certifies(guard.system.sample(50)).any()
    step = guard([1.5], [0.5])
    assert (step.control[0], step.status) == (pytest.approx(-0.5), "infeasible")


def test_without_constraints_only_the_actuators_limit():
    guard = guard_for("pendulum")
    assert guard(np.zeros(2), np.array([9.0])) == ([4.0], "ok", np.inf)
    assert guard.certifies([1, 2])


def test_bad_input():
    guard = guard_for("docking")
    for state, nominal in (
        ([np.nan, 0], [0.0]),
        ([0.0, 0], [np.inf]),
        ([0.0], [0.0]),
        ([0.0, 0], [0.0, 0]),
    ):
        with pytest.raises(krl.InputError):
            guard(np.array(state), np.array(nominal))
    with pytest.raises(krl.InputError, match="Did you mean 'speed'"):
        krl.SafetyFilter(guard.system, {"sped": 1})
    with pytest.raises(
        krl.InputError, match="No control has any effect on the constraint 'y <= 1'"
    ):
        krl.SafetyFilter(built({"x": (0, 2, "u"), "y": (0, 2, "-y")}, {"u": (-1, 1)}, ["y <= 1"]))
    assert np.abs(guard([1e300, -1e300], [1e300]).control) <= 1


class Dock(gym.Env):
    dt = 0.02
    action_space = gym.spaces.Box(-1, 1, (1,))
    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = np.array([-3.0, 0.0])
        return self.state, {}

    def step(self, action):
        assert self.action_space.contains(action)
        force = float(action[0])
        self.state = self.state + self.dt * np.array([self.state[1] + force * self.dt / 2, force])
        return self.state, 0.0, False, False, {}


def test_wrapper_keeps_an_agent_off_the_wall():
    env = krl.SafetyWrapper(Dock(), guard_for("docking"))
    env.reset(seed=0)
    states, *_, infos = zip(*(env.step(np.ones(1, np.float32)) for _ in range(400)), strict=True)
    assert 0.049 < np.max(states, axis=0)[0] <= 0.05
    assert [infos[i]["safety"]["intervened"] for i in (0, -1)] == [False, True]
    assert {info["safety"]["status"] for info in infos} == {"ok"}


@pytest.mark.parametrize(
    ("name", "message"), [("CartPole-v1", "must be a Box"), ("Pendulum-v1", "Pass state=")]
)
def test_wrapper_refuses_an_environment_that_does_not_fit(name, message):
    with pytest.raises(krl.InputError, match=message):
        krl.SafetyWrapper(gym.make(name), guard_for("docking"))
