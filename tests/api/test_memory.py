"""Logs that are not a full state. Oracle: fresh runs of the plants, which are simulated here."""

import ctypes
import json
import shutil
import subprocess

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.signal import lfilter
from typer.testing import CliRunner

import kernelrl as krl
from kernelrl.cli import app
from kernelrl.solvers.offline.reward_recovery import recovered_formula

pytestmark = pytest.mark.filterwarnings("ignore::kernelrl.ProblemWarning")
NOISE, KP, KI = 0.05, 0.4, 0.02
REWARD = "-(next(y) - sp)**2 - 0.02*(u - previous(u))**2"


def run(control, targets, gain=1.0, load=0.0, seed=0):
    """Return the columns of a lag behind four rows of dead time, with a load that wanders."""
    rng, y, pipe, rows = np.random.default_rng(seed), 50.0, [50.0] * 4, []
    for target in targets:
        seen = y + rng.normal(0, NOISE)
        pipe.append(control([seen, target]))
        rows.append((seen, pipe[-1], target))
        load += rng.normal(0, 0.02)
        y += 0.1 * (50 + gain * (pipe.pop(0) - 50) + load - y)
    return dict(zip(("y", "u", "sp"), np.transpose(rows), strict=True))


def pi(kp=KP, ki=KI):
    total = 50.0

    def control(reading):
        nonlocal total
        total += ki * (reading[1] - reading[0])
        return total + kp * (reading[1] - reading[0])

    return control


def steps(seed, count=8):
    return np.random.default_rng(seed).uniform(45, 55, count).repeat(100)


def read(columns, **options):
    roles = {"state": "y", "action": "u", "signal": "sp", "reward": REWARD, "verbose": False}
    return krl.read_transitions(columns, **roles | {"limits": {"u": (0, 100)}} | options)


def reward(control, seed=1):
    return read(run(control, steps(seed), seed=seed)).rewards.mean()


@pytest.fixture(scope="module")
def data():
    return read(run(pi(), steps(0)))


@pytest.fixture(scope="module")
def policy(data):
    return krl.fit(data)


@pytest.fixture(scope="module")
def copy():
    """A constant set-point shows nothing of the plant."""
    return krl.fit(read(run(pi(), np.full(500, 50.0))))


def test_a_sluggish_pi_s_log_gives_a_controller_that_beats_every_pi(policy):
    gains = [(kp, kp / time) for kp in (0.8, 1.2, 1.6) for time in (10, 16, 25)]
    assert policy.names == ("y", "sp") and policy.info["improves_on_log"]
    assert reward(policy.start()) > max(reward(pi(*each)) for each in gains)
    with pytest.raises(krl.InputError, match=r"start\(\)"):
        policy([50, 50])


@pytest.mark.parametrize("gain", [0.8, 1.2])
def test_a_set_point_never_logged_is_held_without_offset(policy, gain):
    columns = run(policy.start(), np.full(400, 75.0), gain, load=-5)
    assert abs(columns["y"][-100:].mean() - 75) < NOISE
    assert columns["y"][-100:].std() < 3 * NOISE  # The load wanders, and the readings are noisy.


def test_the_estimate_holds_what_the_policy_earns_on_the_log_s_own_day(policy, data):
    estimate = krl.estimate(policy, data)
    assert policy.info["estimate"]["interval"] == list(estimate.interval) and estimate.in_sample
    assert_allclose(estimate.logged_value, data.rewards.mean() / 0.01)
    # The same set-points, loads and noise leave only the model's error, and the first rows.
    assert_allclose(estimate.value, reward(policy.start(), seed=0) / 0.01, rtol=0.2)


def test_a_limit_is_kept_short_of_the_set_point(data):
    policy = krl.fit(data, constraints=["y <= 54"])
    readings = run(policy.start(), np.tile([46.0, 58.0], 4).repeat(150))["y"]
    assert readings[-50:].mean() > 53 and readings.max() < 54


def test_a_pi_is_copied_as_one_and_the_problem_names_a_test_signal(copy):
    assert copy.info["imitates"] and copy.info["estimate"]["value"] is None
    assert "random steps" in copy.info["problems"][0]
    ours, theirs = (run(control, steps(1))["u"] for control in (copy.start(), pi()))
    assert_allclose(ours[100:], theirs[100:], atol=0.05)  # Its first integral is the log's mean.


def test_the_copy_does_not_wind_up_or_bump(copy):
    loop = copy.start()
    assert_allclose(loop.step([50, 50], applied=20).control, 20)
    assert_allclose(loop.step([50, 50], applied=70).control, 70)
    assert [loop([0, 60]) for _ in range(300)][-1] == 100
    assert loop([61, 60]) < 100 - 60 * KP


@pytest.mark.parametrize("name", ["policy", "copy"])
def test_it_is_saved_and_exported_whole(name, request, tmp_path):
    agent = request.getfixturevalue(name)
    columns = run(agent.start(), steps(2, 1))
    readings = np.column_stack([columns["y"], columns["sp"]])
    agent.save(tmp_path / "a.krl")
    loop = krl.load(tmp_path / "a.krl").start()
    assert [loop(reading) for reading in readings] == columns["u"].tolist()
    assert krl.load(tmp_path / "a.krl").info == agent.info
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    flags = ["-std=c99", "-Wall", "-Werror", "-shared", "-fPIC", "-DLOOP_SELF_TEST", "-lm"]
    source, library = agent.export(tmp_path / "loop.c").source, tmp_path / "loop.so"
    subprocess.run(["cc", source, *flags, "-o", library], check=True)
    c, memory, action = ctypes.CDLL(library), np.zeros(len(agent.initial_memory)), np.zeros(1)
    c.loop_start(memory.ctypes)
    for reading, expected in zip(readings, columns["u"], strict=True):
        c.loop_update(memory.ctypes, reading.ctypes, action.ctypes)
        assert_allclose(action, expected, atol=1e-2)  # Derivatives are finite differences.
    assert c.loop_self_test() == 0


def test_the_command_tracks_from_a_test_without_set_points_or_rewards(tmp_path):
    inputs = iter(np.random.default_rng(0).integers(30, 70, 20).repeat(20))
    columns = run(lambda _: next(inputs), np.zeros(400))
    log, saved = str(tmp_path / "test.csv"), str(tmp_path / "policy.krl")
    np.savetxt(log, np.column_stack([columns["y"], columns["u"]]), header="y u", comments="")
    command = ["fit", log, "--state", "y", "--action", "u", "-o", saved, "--json"]
    assert "--track y" in str(CliRunner().invoke(app, command).exception)
    result = CliRunner().invoke(app, [*command, "--track", "y"])
    assert result.exit_code == 0 and json.loads(result.stdout)["model"]["delays"] == {"u": 4}
    policy = krl.load(saved)
    assert policy.names == ("y", "y_setpoint")
    assert abs(run(policy.start(), np.full(300, 58.0), 0.85)["y"][-100:].mean() - 58) < NOISE


def test_a_signal_that_acts_long_after_still_gives_a_controller():
    rng = np.random.default_rng(0)
    u, inlet = rng.uniform(0, 1, (2, 50)).repeat(10, axis=1)
    y = lfilter([0, 0.2], [1, -0.8], u + np.append([inlet[0]] * 30, inlet[:-30]))
    table = {"y": y + rng.normal(0, 0.01, 500), "u": u, "inlet": inlet}
    policy = krl.fit(table, state="y", action="u", signal="inlet", track="y", verbose=False)
    loop, y = policy.start(), 0.5
    for _ in range(150):
        y += 0.2 * (loop([y, 0.5, 1.2]) + 0.5 - y)
    assert policy.info["model"]["delays"]["inlet"] == 30 and abs(y - 1.2) < 0.01


def test_a_loop_whose_set_point_was_not_logged_can_be_tracked():
    policy = krl.fit(read(run(pi(), steps(0)), signal=None, reward=None), track="y")
    assert policy.info["problems"] == [] and reward(policy.start()) > 0.5 * reward(pi())


def test_a_set_point_that_is_named_as_a_state_is_tracked_as_a_signal():
    policy = krl.fit(read(run(pi(), steps(0)), state="y,sp", signal=None))
    assert policy.names == ("y", "sp")
    assert abs(run(policy.start(), np.full(200, 70.0))["y"][-100:].mean() - 70) < NOISE


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"track": "yy"}, "not in the state"),
        ({"track": {"y": "aim"}}, "named as a signal"),
        ({"track": "y", "method": "kbsf"}, "Leave out method"),
    ],
)
def test_bad_tracking_is_refused(data, options, message):
    with pytest.raises(krl.InputError, match=message):
        krl.fit(data, **options)


@pytest.mark.parametrize(
    "formula", [REWARD, "-abs(next(y) - 51.5) - 0.1*(u - 40)**2", "-2*abs(y - sp) - 0.3*u"]
)
def test_a_column_of_rewards_gives_its_formula_back(formula):
    columns, other = (run(pi(), steps(seed), seed=seed) for seed in (0, 1))
    found = recovered_formula(read(columns, reward=formula))
    expected, rewards = (read(other, reward=text).rewards for text in (formula, found))
    assert_allclose(rewards, expected, atol=1e-3 * expected.std())  # Weights have five digits.
    assert recovered_formula(read(columns, reward="sin(3*y)")) is None
