"""`identify` on simulated plants. The oracle is each plant's own difference equation."""

import json
import zipfile

import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from numpy.testing import assert_allclose, assert_array_equal
from scipy.signal import lfilter
from typer.testing import CliRunner

import kernelrl as krl
from kernelrl.cli import app
from kernelrl.models.state_space import identification
from kernelrl.models.state_space.records import Records
from kernelrl.models.state_space.validation import period_of
from kernelrl.models.symbolic.program import Program


def steps(rows, seed, columns=1):
    levels = np.random.default_rng(seed).uniform(-1, 1, (rows // 10 + 1, columns))
    return np.repeat(levels, 10, axis=0)[:rows]


def lag(u, delay=3):
    """A gain of 2, with a pole at 0.9."""
    return lfilter([0] * (delay + 1) + [0.2], [1, -0.9], u, axis=0)


def noisy(y, size=0.02):
    return y + size * np.random.default_rng(9).normal(size=y.shape)


def log(u, y):
    return krl.Transitions(y[:-1], u[:-1], None, y[1:])


def rms(errors):
    return np.sqrt(np.mean(errors**2))


def closed_loop(pole, gain, delay, setpoints, gains):
    """Run y' = pole y + gain (u + load) under PI, with a drifting load that is not logged."""
    rng, y, load, total = np.random.default_rng(0), 0.0, 0.0, 0.0
    table = {"y": [], "u": [0.0] * delay, "target": setpoints}
    for target in setpoints:
        table["y"].append(y + 0.01 * rng.normal())
        total += target - table["y"][-1]
        table["u"].append(gains[0] * (target - table["y"][-1]) + gains[1] * total)
        load = 0.998 * load + 0.01 * rng.normal()
        y = pole * y + gain * (table["u"][-1 - delay] + load)
    table["u"] = table["u"][delay:]
    return krl.read_transitions(table, state="y", action="u", signal="target", verbose=False)


@pytest.fixture(scope="module")
def valve():
    """The lag behind a valve that saturates, in awkward units."""
    u = steps(400, 0)
    return krl.identify(log(1e-6 * u, 1e6 + 1e3 * noisy(lag(u.clip(-0.4, 0.6)))))


def test_a_linear_plant_gets_its_order_dead_time_and_gain_and_no_kernel():
    u = steps(400, 1)
    model = krl.identify(log(u, noisy(lag(u))))
    assert (model.info["order"], model.info["rank"], model.info["delays"]) == (1, 0, {"action": 3})
    assert not model.info["closed_loop"]
    gains = np.array([each.step_response(200)[-1].item() for each in model.draws(16)])
    assert 0 < gains.std() < 0.02
    assert abs(model.step_response(200)[-1].item() - 2) < 4 * gains.std()


def test_a_saturation_is_learnt_and_stays_tame_far_from_the_data(valve):
    u = steps(300, 2)
    y = 1e6 + 1e3 * lag(u.clip(-0.4, 0.6))
    assert rms(valve.predict(y[:10], 1e-6 * u) - y) < 20  # the sensor's noise
    assert rms(valve.linear.predict(y[:10], 1e-6 * u) - y) > 100
    errors = valve.info["held_out"]
    assert errors["model"]["state"] < errors["linear"]["state"] / 3
    assert np.abs(valve.predict(y[:10], 1e-4 * u) - 1e6).max() < 1e3 * 2 * 100  # an open valve


@pytest.mark.parametrize(
    ("pole", "gain", "delay", "gains"),
    [(0.9, 0.2, 8, (0.15, 0.01)), (1.0, 0.05, 2, (1.5, 0.02)), (1.05, 0.1, 0, (3.0, 0.1))],
    ids=["dead time", "integrator", "unstable"],
)
def test_a_closed_loop_with_an_unlogged_load_gives_the_plant(pole, gain, delay, gains):
    setpoints = np.repeat(np.random.default_rng(3).uniform(-1, 1, 15), 100)
    model = krl.identify(closed_loop(pole, gain, delay, setpoints, gains))
    assert (model.info["setpoints"], model.info["delays"]) == (["target"], {"u": delay})
    true, found = (
        lfilter([0] * (delay + 1) + [gain], [1, -pole], np.ones(30)),
        model.step_response(30),
    )
    assert_allclose(found[:, 0, 0], true, atol=0.05 * true[-1])
    assert not found[..., 1].any()


def servo(seed):
    """Position a mass against dry and viscous friction, under PD with a dither."""
    rng, x, v, rows = np.random.default_rng(seed), 0.0, 0.0, []
    targets = np.cumsum(np.repeat(rng.uniform(-1, 1, 12), 100))
    for target, dither in zip(targets, np.repeat(rng.normal(size=300), 4), strict=True):
        u = 0.5 * (target - x) - 6 * v + 0.2 * dither
        rows.append((u, x + 0.005 * rng.normal()))
        v += (u - v - 0.2 * np.tanh(v / 0.05)) / 40
        x += v
    return np.hsplit(np.array(rows), 2)


def test_an_integrator_runs_far_from_20_readings_and_is_tested_so(tmp_path):
    u, y = servo(0)
    y[10::37] = np.nan
    table = {"y": y[:, 0], "u": u[:, 0]}
    krl.identify(table, state="y", action="u", verbose=False).save(tmp_path / "servo.krl")
    model, (u, y) = krl.load(tmp_path / "servo.krl"), servo(1)
    assert model.info["criterion"] == "multiple shooting"
    error, linear = (rms(each.predict(y[:20], u) - y) for each in (model, model.linear))
    assert error < 0.03 * np.ptp(y) < linear
    errors = model.info["held_out"]
    assert errors["horizon"] == 1200 - 20
    assert error < 10 * errors["model"]["y"]  # New records' errors differ tenfold among themselves.
    assert errors["model"]["y"] < errors["linear"]["y"] / 10


def test_a_motion_that_repeats_is_held_out_in_every_period():
    motion = steps(300, 0)
    repeated, varied = (
        Records(u, u, np.array([0, 1200])) for u in (np.tile(motion, (4, 1)), steps(1200, 0))
    )
    assert (period_of(repeated), period_of(varied)) == (300, 1200)


def test_a_step_at_the_first_row_does_not_turn_a_dead_time_into_states():
    u = 2 + steps(400, 0)
    model = krl.identify(log(u, noisy(lfilter([0] * 5 + [0.5], [1, -0.5], u, axis=0), 0.002)))
    assert (model.info["delays"], model.info["order"]) == ({"action": 4}, 1)
    assert not model.info["problems"]


def test_an_on_off_loop_is_closed_and_its_load_is_not_taken_for_the_plant():
    rng, x, load, u, y = np.random.default_rng(0), 0.0, 0.0, [0.0] * 4, []
    for _ in range(800):
        y.append(x + 0.003 * rng.normal())
        u.append(1.0 if y[-1] < 0.45 else 0.0 if y[-1] > 0.55 else u[-1])
        load = 0.99 * load + 0.01 * rng.normal()
        x += 0.03 * (u[-5] + load - x)
    model = krl.identify(log(np.array(u[4:]), np.array(y)))
    assert model.info["closed_loop"] and model.info["delays"] == {"action": 4}
    assert_allclose(model.step_response(36)[-1], 1 - 0.97**31, rtol=0.1)


def test_two_inputs_and_a_signal_with_gaps_holes_and_wild_readings():
    def plant(u):
        return np.hstack(
            [lag(u[:, :1], 1) + lag(u[:, 2:3], 0), lag(u[:, 1:2], 6) - lag(u[:, :1], 1)]
        )

    u, rng = steps(700, 4, 4), np.random.default_rng(5)
    y = np.where(rng.random((700, 2)) < 0.05, np.nan, noisy(plant(u)))
    y[100, 0], y[200, 1] = -9999, 4
    table = dict(
        zip(
            ["a", "b", "load", "price", "y", "z", "time"], [*u.T, *y.T, np.arange(700)], strict=True
        )
    )
    table = {name: np.delete(column, np.s_[300:350]) for name, column in table.items()}
    model = krl.identify(table, state="y,z", action="a,b", signal="load,price", verbose=False)
    assert model.info["records"] == 2
    assert model.info["delays"] == {"a": 1, "b": 6, "load": 0}
    u = steps(200, 6, 4)
    assert rms(model.predict(plant(u)[:20], u)[20:] - plant(u)[20:]) < 0.02


def test_a_long_log_is_searched_in_part_and_fitted_whole(monkeypatch):
    monkeypatch.setattr(identification, "_SEARCHED", (400, 400))
    u = steps(6000, 7)
    model = krl.identify(log(u, noisy(lag(u), 0.1)))
    assert (len(model.records), model.info["rows"]) == (400, 6000)
    assert abs(model.step_response(200)[-1].item() - 2) < 0.02  # three standard errors


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda u: log(0 * u, noisy(0 * u)), "never moves"),
        (lambda u: log(np.hstack([u, 2 * u]), noisy(lag(u))), "moves together"),
        (lambda u: closed_loop(0.9, 0.2, 1, np.zeros(len(u)), (1, 0.05)), "from its controller"),
        (lambda u: log(u, noisy(0 * u)), "further"),
    ],
)
def test_a_log_that_cannot_show_the_plant_says_what_would(make, words):
    with pytest.warns(krl.ProblemWarning, match=words):
        model = krl.identify(make(steps(400, 8)))
    assert "random steps" in model.info["problems"][0]


def test_the_equations_are_the_model(valve):
    one, u = valve.draws(1)[0], 1e-6 * steps(300, 9)
    equations, expected = one.equations(), one.predict([1e6], u)
    krl.System.of(equations)
    step, x = Program.of(equations.x + equations.u, equations.rates), np.zeros(len(equations.x))
    for command in u[: -1 - equations.actuators[0].delay, 0]:
        x = [term.value for term in step(*x, command)]
    assert equations.sensors[0].reading is equations.x[-1]
    assert_allclose(x[-1], expected[-1, 0], rtol=0, atol=0.1)  # The first states have died away.


@pytest.mark.filterwarnings("ignore:.*Box")
def test_the_environment_settles_where_the_plant_does(valve):
    check_env(valve.env("-abs(next(state))"), skip_render_check=True)
    env = valve.env(lambda before, action, after: after[0], steps=100, noise=False)
    env.reset(seed=0)
    *_, (reading, reward, _, truncated, _) = [env.step(np.array([0.9e-6])) for _ in range(100)]
    assert truncated
    assert_allclose([reading[0], reward], 1e6 + 1e3 * 2 * 0.6, atol=40)


def test_a_saved_model_predicts_the_same_and_damage_is_refused(valve, tmp_path):
    valve.save(tmp_path / "model.krl")
    loaded, u = krl.load(tmp_path / "model.krl"), 1e-6 * steps(50, 10)
    assert_array_equal(loaded.predict([1e6], u), valve.predict([1e6], u))
    assert loaded.info == json.loads(json.dumps(valve.info))
    with zipfile.ZipFile(tmp_path / "model.krl") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    [name] = [name for name in members if name.endswith(".json")]
    for key, value in ("bounds", [0, 99]), ("delays", [-1]), ("gain", [[1.0]]), ("noise", [[-1]]):
        header = json.loads(members[name])
        header["lead"][0][key] = value
        with zipfile.ZipFile(tmp_path / "damaged.krl", "w") as archive:
            for member, content in (members | {name: json.dumps(header)}).items():
                archive.writestr(member, content)
        with pytest.raises(krl.InputError, match="damaged"):
            krl.load(tmp_path / "damaged.krl")


def test_bad_input_is_refused(valve):
    u = steps(60, 11)
    for call, words in [
        (lambda: krl.identify(log(u[:30], u[:30])), "at least 50 rows"),
        (lambda: krl.identify(log(u, steps(60, 0, 11))), "at most 10 sensors"),
        (lambda: krl.identify(log(u, u), state="y"), "read already"),
        (lambda: valve.predict(u, u[:5]), "no more rows"),
        (lambda: valve.predict(u, np.hstack([u, u])), "2 columns"),
    ]:
        with pytest.raises(krl.InputError, match=words):
            call()


@pytest.mark.filterwarnings("default::kernelrl.ProblemWarning")
def test_the_command_prints_both_errors_and_fails_on_problems(tmp_path):
    for u, status in (steps(200, 12), 0), (np.zeros((200, 1)), 1):
        path = tmp_path / "log.csv"
        np.savetxt(path, np.hstack([u, noisy(lag(u))]), delimiter=",", header="u,y", comments="")
        line = [
            "identify",
            str(path),
            "--state",
            "y",
            "--action",
            "u",
            "-o",
            str(tmp_path / "m.krl"),
        ]
        result = CliRunner().invoke(app, line)
        assert result.exit_code == status, result.output
        assert "model     linear" in result.output
        assert krl.load(tmp_path / "m.krl").names == ("y",)
