"""Oracles: Gymnasium's checker, SciPy's integrators and rotations, and conservation of energy."""

import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from numpy.testing import assert_allclose
from scipy.integrate import solve_ivp
from scipy.linalg import expm
from scipy.spatial.transform import Rotation

import kernelrl as krl

IDS = list(krl.envs.PROTOCOLS)
MASSES, LENGTHS = np.array([0.1, 0.01, 0.05]), np.array([0.5, 0.05, 0.25])
POLES = ["OnePole", "TwoPoles", "ThreePoles"]


def started(name, state=None, **options):
    env = gym.make(f"kernelrl/{name}-v0", **options)
    env.reset(seed=0, options=None if state is None else {"state": state})
    return env


def integrate(rates, state, duration, **options):
    return solve_ivp(rates, (0, duration), state, rtol=1e-10, atol=1e-12, **options).y[:, -1]


@pytest.mark.filterwarnings("error", "ignore:.*symmetric and normalized")  # torque is ±6
@pytest.mark.parametrize("name", IDS)
def test_gymnasium_contract(name):
    env = gym.make(name)
    check_env(env.unwrapped)
    env.action_space.seed(0)
    env.reset(seed=0)
    for _ in range(600):
        observation, _, terminated, truncated, _ = env.step(env.action_space.sample())
        assert observation in env.observation_space
        if terminated or truncated:
            env.reset()
    assert_allclose(env.reset(options={"state": observation})[0], observation)


@pytest.mark.parametrize("imports", ["kernelrl, gymnasium", "gymnasium, kernelrl"])
def test_tasks_are_registered_in_either_order_without_numba(imports):
    code = (
        f"import sys, {imports}; gymnasium.spec('kernelrl/HIV-v0'); print('numba' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_command_line_does_not_load_gymnasium():
    code = "import sys, kernelrl.cli; print('gymnasium' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_puddle_moves_noise_and_rewards():
    task, rng = started("PuddleWorld").unwrapped, np.random.default_rng(0)
    for action, move in enumerate([(0, 0.05), (0, -0.05), (-0.05, 0), (0.05, 0)]):
        states = np.full((10_000, 2), 0.5)
        task.advance(states, np.full(10_000, action), rng)
        assert_allclose(states.mean(axis=0) - 0.5, move, atol=4e-4)  # four standard errors
        assert_allclose(states.std(axis=0), 0.01, rtol=0.03)
    states = rng.random((2000, 2))
    rewards, ended = task.advance(states, rng.integers(4, size=2000), rng)
    spines = np.linspace([(0.1, 0.75), (0.45, 0.4)], [(0.45, 0.75), (0.45, 0.8)], 500)
    distances = np.linalg.norm(states[:, None] - spines.reshape(-1, 2), axis=2).min(axis=1)
    assert ended.any()
    assert (ended == (states.sum(axis=1) > 1.9)).all()
    expected = np.where(ended, 5, -10 * np.maximum(0.1 - distances, 0))
    assert_allclose(rewards, expected, atol=5e-3)  # the spines' points are 8e-4 apart


def lagrange(_, state, force):
    """Uniform rods on a cart, from the mass matrix instead of the published elimination."""
    angles, rates = state[2::2], state[3::2]
    m, half = MASSES[: len(angles)], LENGTHS[: len(angles)]
    inertia = np.diag([1 + m.sum(), *(4 / 3 * m * half**2)])
    inertia[0, 1:] = inertia[1:, 0] = m * half * np.cos(angles)
    on_cart = force - 5e-4 * np.sign(state[1]) + m * half * rates**2 @ np.sin(angles)
    on_poles = 9.8 * m * half * np.sin(angles) - 2e-6 * rates
    return np.column_stack([state[1::2], np.linalg.solve(inertia, [on_cart, *on_poles])]).ravel()


@pytest.mark.parametrize("count", [1, 2, 3])
@pytest.mark.parametrize("action", [0, 1])
def test_poles_follow_lagranges_equations(count, action):
    state = np.array([0.3, 0.5, 0.2, -1.0, -0.1, 2.0, 0.3, 0.4])[: 2 + 2 * count]
    found = started(POLES[count - 1], state).step(action)[0]
    expected = integrate(lagrange, state, 0.02, args=(20 * action - 10,))
    assert_allclose(found, expected, atol=5e-5)  # RK4's error on the short pole


def test_pole_linearization_matches_finite_differences():
    A, B = started("ThreePoles").unwrapped.linearized()
    moving = np.eye(8)[1]  # away from the jump in the cart's friction
    nudges = 1e-6 * np.eye(9)
    changes = [lagrange(0, moving + e[:8], e[8]) - lagrange(0, moving, 0) for e in nudges]
    assert_allclose(np.hstack([A, B]), np.transpose(changes) / 1e-6, atol=0.07)  # hinge friction


@pytest.mark.parametrize(
    ("state", "fails"),
    [
        ([2.3, 0, 0.6, 0, 0, 0], False),
        ([2.41, 0, 0, 0, 0, 0], True),
        ([0, 0, 0, 0, -0.63, 0], True),
    ],
)
def test_poles_fail_past_the_limits(state, fails):
    assert started("TwoPoles", state).step(1)[1:3] == (-float(fails), fails)


@pytest.mark.parametrize(
    ("action", "e1", "e2"), [(0, 0, 0), (1, 0.7, 0), (2, 0, 0.3), (3, 0.7, 0.3)]
)
def test_hiv_follows_its_equations(action, e1, e2):
    def rates(_, state):
        T1, T2, I1, I2, V, E = state
        infected, k1, k2 = I1 + I2, (1 - e1) * 8e-7, (1 - 0.34 * e1) * 1e-4
        return [
            1e4 - 0.01 * T1 - k1 * V * T1,
            31.98 - 0.01 * T2 - k2 * V * T2,
            k1 * V * T1 - 0.7 * I1 - 1e-5 * E * I1,
            k2 * V * T2 - 0.7 * I2 - 1e-5 * E * I2,
            70 * (1 - e2) * infected - 13 * V - (k1 * T1 + k2 * T2) * V,
            1 + E * (0.3 * infected / (infected + 100) - 0.25 * infected / (infected + 500) - 0.1),
        ]

    state = np.array([7e5, 300, 400, 60, 2500, 9000])
    observation, reward, *_ = started("HIV", np.log10(state)).step(action)
    assert_allclose(10**observation, integrate(rates, state, 5), rtol=5e-3)  # Euler's error
    assert_allclose(reward, 9e6 - 250 - 20000 * e1**2 - 2000 * e2**2)


def test_helicopter_matches_a_twin_built_on_scipy_rotations():
    start = np.array([1, -2, 0.5, 0.3, 1, -1, 0.2, -0.1, 0.3, 0.02, -0.03, 0.05])
    env, rng, gusts = started("Helicopter", start), np.random.default_rng(0), np.zeros(6)
    attitude = Rotation.from_quat([*start[9:], np.sqrt(1 - start[9:] @ start[9:])])
    position, velocity, rates = attitude.apply(start[:3]), attitude.apply(start[3:6]), start[6:9]
    for action in ([0, 3, 1, 3], [3, 1, 2, 0], [2, 0, 3, 2], [1, 2, 0, 3]):
        controls = np.array([-0.25, -0.05, 0.05, 0.25])[action] * [-33.04, -33.32, 70.54, -42.15]
        fresh = rng.standard_normal(6) * [0.1941, 0.2975, 0.6058, 0.1508, 0.2492, 0.0734]
        gusts = 0.8 * gusts + 0.2 * fresh
        for _ in range(10):
            position = position + 0.01 * velocity
            drag = attitude.inv().apply(velocity) * [0.18, 0.43, 0.49]
            force = np.array([0, -0.54, controls[3]]) + gusts[:3] - drag
            velocity = velocity + 0.01 * (attitude.apply(force) + np.array([0, 0, 9.81]))
            attitude = attitude * Rotation.from_rotvec(0.01 * rates)
            rates = rates + 0.01 * (controls[:3] + gusts[3:] - rates * [12.78, 10.12, 8.16])
        in_body = attitude.inv().apply([position, velocity])
        expected = np.concatenate([*in_body, rates, attitude.as_quat()[:3]])
        observation, reward, terminated, *_ = env.step(action)
        assert_allclose(observation, expected, atol=1e-12)
        assert_allclose(reward, -expected @ expected)
        assert not terminated


def test_helicopter_crash_pays_the_worst_for_every_step_left():
    env, steps, terminated = started("Helicopter"), 0, False
    while not terminated:
        observation, reward, terminated, *_ = env.step([0, 1, 1, 3])
        steps += 1
    assert 30 < np.degrees(2 * np.arcsin(np.linalg.norm(observation[9:]))) < 35
    worst = 3 * (20**2 + 10**2 + (4 * np.pi) ** 2) + np.sin(np.radians(15)) ** 2
    assert_allclose(reward, -worst * (6000 - steps))


@pytest.mark.parametrize("interval", [0.1, 1, 7.5, 20])
def test_mountain_car_conserves_energy_and_charges_for_time(interval):
    def energy(observation):
        p, v = observation * [1.8, 0.14] - [1.2, 0.07]
        return v**2 / 2 + 0.0025 / 3 * np.sin(3 * p) - 0.0015 * p  # under full throttle

    start = np.array([0.4, 0.6])
    observation, reward, *_ = started("ContinuousTimeMountainCar", start, interval=interval).step(3)
    assert abs(observation - start).max() > 1e-4
    assert_allclose(energy(observation), energy(start), atol=1e-11)
    assert_allclose(reward, -interval * 1.0005)


def test_mountain_car_stops_charging_at_the_goal():
    env = started("ContinuousTimeMountainCar", [0.85, 0.8], interval=20)
    task = env.unwrapped
    arrival = solve_ivp(
        lambda _, state: task.drift(state[None], [0.0])[0],
        (0, 20),
        [0.85, 0.8],
        events=lambda _, state: state[0] - 1.65 / 1.8,
        rtol=1e-10,
    ).t_events[0][0]
    _, reward, terminated, *_ = env.step([0.0])
    assert terminated
    assert_allclose(reward, -arrival, atol=1e-3)  # interpolated within a substep
    assert_allclose(task.cost_rate(np.array([[0.5, 0.5], [0.95, 0.5]]), [1, 0]), [1.0005, 0])
    assert_allclose(task.barrier(np.array([[0.5, 1 / 7]])), 0, atol=1e-15)


def test_pendulum_has_the_mean_and_covariance_of_its_sde():
    task, count = started("ContinuousTimePendulum", interval=0.2).unwrapped, 20_000
    states = np.tile([0.05, -0.1], (count, 1))
    assert_allclose(task.drift(states[:1], [0.5]), [[-0.1, 9.8 * np.sin(0.05) + 0.501]])
    task.advance(states, np.full(count, 0.5), np.random.default_rng(0))
    mean = integrate(lambda _, s: [s[1], 9.8 * np.sin(s[0]) - 0.01 * s[1] + 0.5], [0.05, -0.1], 0.2)
    assert_allclose(states.mean(axis=0), mean, atol=2e-3)  # four standard errors
    flows = [expm(t * np.array([[0, 1], [9.8, -0.01]])) for t in np.arange(0.001, 0.2, 0.002)]
    covariance = sum(0.002 * flow @ (0.01 * flow.T) for flow in flows)
    assert_allclose(np.cov(states.T), covariance, rtol=0.1)  # noise enters after each substep


def test_continuous_tasks_truncate_after_their_duration():
    env = started("ContinuousTimeMountainCar", interval=0.1, duration=0.3)
    for _ in range(2):
        assert [env.step([0.0])[3] for _ in range(3)] == [False, False, True]
        env.reset()


@pytest.mark.parametrize(
    ("name", "action"),
    [
        *[("HIV", action) for action in (4, -1, 0.5, "both", None, [0, 1])],
        ("Helicopter", 3),
        ("Helicopter", [0, 0, 0, 4]),
        ("ContinuousTimePendulum", [np.nan]),
    ],
)
def test_bad_actions_are_refused(name, action):
    with pytest.raises(krl.InputError, match="Expected one action"):
        started(name).unwrapped.step(action)


def test_bad_settings_are_refused():
    for name, state, options, message in [
        ("HIV", [163573, 5, 11945, 46, 63919, 24], {}, "units of the observations"),
        ("OnePole", [0, 0], {}, "has 4 numbers"),
        ("Helicopter", np.ones(12), {}, "quaternion"),
        ("ContinuousTimePendulum", None, {"interval": 0}, "interval"),
    ]:
        with pytest.raises(krl.InputError, match=message):
            started(name, state, **options)
    with pytest.raises(krl.InputError, match="'start'"):
        started("OnePole").reset(options={"start": np.zeros(4)})
