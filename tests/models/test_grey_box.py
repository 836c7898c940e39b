"""Grey-box identification, on logs that SciPy or a closed form made."""

import json
import zipfile
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import signal, stats
from scipy.integrate import odeint
from typer.testing import CliRunner

import kernelrl as krl
from kernelrl.cli import app
from kernelrl.models.grey_box.loops import Noise, smoother_sums
from kernelrl.models.state_space.records import Records

STEP, NOISE = 0.1, 0.01
TRUTH = {"k": 4.0, "c": 0.6, "b": 1.5}
SPRING = signal.StateSpace([[0, 1], [-4, -0.6]], [[0], [1.5]], [[1, 0]], [[0]]).to_discrete(STEP)


def spring(rate="b*u - k*x - c*v", control=(-3, 3), sample_time=STEP, signals=None, **ranges):
    return krl.System(
        {"x": {"range": [-3, 3], "rate": "v"}, "v": {"range": [-6, 6], "rate": rate}},
        {"u": control},
        "(x - 0.5)**2",
        sample_time=sample_time,
        signals=signals,
        unknowns={
            name: {"range": ends}
            for name, ends in ({"k": [1, 20], "c": [0, 5], "b": [0.1, 10]} | ranges).items()
        },
        sensors={"x": {"noise": NOISE}},
    )


def spring_log(seed=0, rows=600, cubic=0.0, delay=0):
    rng = np.random.default_rng(seed)
    u, states = np.repeat(rng.uniform(-3, 3, rows), 15)[:rows], [np.array([0.3, 0.0])]

    def rates(z, _, push):
        return z[1], 1.5 * push - 4 * z[0] - 0.6 * z[1] - cubic * z[0] ** 3

    for t in range(rows - 1):
        states.append(odeint(rates, states[-1], [0, STEP], (u[max(0, t - delay)],))[1])
    return {"x": np.array(states)[:, 0] + NOISE * rng.normal(size=rows), "u": u}


def identify(log, system, **options):
    return krl.identify(log, system=system, verbose=False, **options)


def assert_found(model, truth=TRUTH):
    for name, value in truth.items():
        found = model.info["unknowns"][name]
        assert abs(found["value"] - value) < 4 * found["error"] < 0.05 * abs(value)
        assert found["range"][0] < value < found["range"][1]


@pytest.fixture(scope="module")
def model():
    return identify(spring_log(), spring())


@pytest.fixture(scope="module")
def corrected():
    return identify(spring_log(cubic=2.0), spring())


def test_right_equations_give_the_unknowns_and_no_correction(model):
    assert_found(model)
    assert model.info["corrections"] == model.info["problems"] == []
    assert np.diff(model.system.equations.unknown_ranges).max() < 0.5


def test_the_step_response_is_scipys(model):
    assert_allclose(model.step_response(40)[:, 0], signal.dstep(SPRING, n=40)[1][0], atol=2e-3)


def test_the_deviance_is_that_of_a_joint_gaussian(model):
    records = Records(*(spring_log(1, 30)[name][:, None] for name in "xu"), np.array([0, 30]))
    point = model.lead.structure.position(np.array(list(TRUTH.values())))
    first, process = np.r_[0.2, 0.3, np.zeros(5)], np.r_[1e-3, 2e-3, np.zeros(5)]
    noise = Noise(first, process, np.array([1e-2]))
    fit = replace(model.lead.fit(records), point=point, noise=noise)
    start = (fit.guesses + fit.local * fit.spans)[0]
    mean = signal.dlsim(SPRING, records.inputs, x0=start)[1][:, 0]
    seen = [np.linalg.matrix_power(SPRING.A, t)[0] for t in range(30)]
    effects = np.array([[seen[t - s] * (s <= t) for s in range(30)] for t in range(30)])
    shocks = effects * np.sqrt(np.vstack([first[:2], np.tile(process[:2], (29, 1))]))
    covariance = np.einsum("tsi,rsi->tr", shocks, shocks) + 1e-2 * np.eye(30)
    density = stats.multivariate_normal(mean, covariance).logpdf(records.readings[:, 0])
    assert_allclose(fit.misfit + 30 * np.log(2 * np.pi), -2 * density, atol=0.01)  # Runge-Kutta's

    sums = [Noise(*map(np.zeros_like, noise)) for _ in range(2)]
    smoother_sums(fit.track, records.starts, *sums)
    for part, name in enumerate(Noise._fields):
        nudged = noise._replace(**{name: noise[part] + 1e-8 * (np.arange(len(noise[part])) == 0)})
        slope = (replace(fit, noise=nudged).misfit - fit.misfit) / 1e-8
        assert_allclose(sums[1][part][0] - sums[0][part][0], slope, rtol=1e-3)


def test_a_missing_term_is_learnt_and_fades_away_from_the_log(corrected):
    assert {(c["rate"], *c["of"]) for c in corrected.info["corrections"]} == {("v", "x")}
    runs = krl.evaluate(corrected, spring_log(1, cubic=2.0))
    assert runs.errors["x"] < 3 * NOISE < runs.linear["x"] / 3
    ours, theirs = (system.fixed(corrected.unknowns) for system in (corrected.system, spring()))
    x = np.linspace(-1, 1, 9)
    assert_allclose(
        ours.rates(np.c_[x, 0 * x], np.zeros((9, 1)))[:, 1], -4 * x - 2 * x**3, atol=0.05
    )
    assert_allclose(ours.rates([12, 0], [0]), theirs.rates([12, 0], [0]), atol=1e-6)
    stiffness = corrected.info["unknowns"]["k"]  # It shares the work, and must own up to that.
    assert abs(stiffness["value"] - 4) < 3 * stiffness["error"]


def test_an_unstable_plant_in_closed_loop_with_a_load_that_moves():
    rng, x, rows = np.random.default_rng(0), 0.0, []
    loads, targets = (np.repeat(rng.uniform(-0.5, 0.5, 40), hold) for hold in (300, 40))
    for load, target in zip(loads, targets[:1200], strict=False):
        y = x + NOISE * rng.normal()
        rows.append((y, 2 * (target - y)))
        x = np.exp(0.08) * x + np.expm1(0.08) / 0.8 * (1.5 * rows[-1][1] + load)
    system = krl.System(
        {"x": {"range": [-2, 2], "rate": "a*x + b*u + load"}},
        {"u": [-4, 4]},
        "x**2",
        sample_time=STEP,
        unknowns={"a": {"range": [-3, 3]}, "b": {"range": [0.5, 5]}, "load": {"range": [-1, 1]}},
        sensors={"gauge": {"reading": "x", "noise": NOISE}},
    )
    model = identify(dict(zip(["gauge", "u"], np.transpose(rows), strict=True)), system)
    assert_allclose([model.unknowns["a"], model.unknowns["b"]], [0.8, 1.5], rtol=0.06)
    assert model.info["unknowns"]["load"]["range"] == [-1, 1]
    assert_allclose(model.lead.noise.sensors**0.5, NOISE, rtol=0.15)
    assert model.info["corrections"] == []


def test_records_missing_readings_a_faster_clock_and_a_wrong_dead_time():
    log = spring_log(delay=4) | {"time": STEP * np.arange(600), "episode": np.arange(600) // 200}
    log["x"][np.random.default_rng(0).random(600) < 0.2] = np.nan
    model = identify(log, spring(control={"range": [-3, 3], "delay": 0.2}, sample_time=0.2))
    assert_found(model)
    assert model.info["delays"] == {"u": pytest.approx(4)}
    assert model.system.equations.actuators[0].delay == 2


def test_a_gain_that_differs_between_records_keeps_a_range_that_covers_both():
    first, second = spring_log(0, 300), spring_log(1, 300)
    log = {"x": np.r_[first["x"], second["x"]], "u": np.r_[first["u"], second["u"] / 1.2]}
    model = identify(log | {"episode": np.arange(600) // 300}, spring())
    low, high = model.info["unknowns"]["b"]["range"]
    assert 1 < low < 1.5 < 1.2 * 1.5 < high < 2.5


@pytest.mark.parametrize(
    ("system", "words"),
    [
        (spring("(b*u - k*x - c*v)/m", m=[0.5, 2]), "cannot tell k, c, b and m apart"),
        (spring("b*u - k*x - c*v + z*max(x - 5, 0)", z=[0, 1]), "says little about z"),
        (spring(b=[0.1, 1.4]), "b sits on the upper bound"),
    ],
)
def test_what_the_log_cannot_support_is_a_problem(system, words):
    with pytest.warns(krl.ProblemWarning):
        assert any(words in text for text in identify(spring_log(), system).info["problems"])


def test_equations_that_do_not_fit_keep_their_ranges():
    states, unknowns = {"x": {"range": [-3, 3], "rate": "u - k*x"}}, {"k": {"range": [0.1, 10]}}
    system = krl.System(states, {"u": [-3, 3]}, "x**2", sample_time=STEP, unknowns=unknowns)
    with pytest.warns(krl.ProblemWarning, match="do not fit x"):
        assert identify(spring_log(), system).info["unknowns"]["k"]["range"] == [0.1, 10]


def test_bad_input_is_named():
    log, windy = (
        spring_log(rows=60),
        spring("b*u - k*x - c*v + w", signals={"w": {"range": [0, 1]}}),
    )
    for words, given, system, options in [
        ("no column for the system's x", {"position": log["x"], "u": log["u"]}, spring(), {}),
        ("need the signal 'w'", log, windy, {}),
        ("time_step", log | {"time": 77.0 * np.arange(60)}, spring(), {}),
        ("'kk' is no unknown", log, spring(), {"loads": ["kk"]}),
        ("need a system", log, None, {"time_step": 1}),
    ]:
        with pytest.raises(krl.InputError, match=words):
            identify(given, system, **options)


def test_the_environment_follows_the_plant(model):
    env = model.env(noise=False)
    env.reset(seed=0)
    last = [env.step([2.0])[0][0] for _ in range(200)][-1]
    assert_allclose(last, 2 * 1.5 / 4, atol=0.01)


def test_a_saved_model_predicts_alike_and_damage_is_refused(corrected, tmp_path):
    corrected.save(path := tmp_path / "model.krl")
    x, u = (column[:, None] for column in spring_log(2, 80).values())
    assert_array_equal(krl.load(path).predict(x[:20], u), corrected.predict(x[:20], u))
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    [name] = (name for name in parts if name.endswith(".json"))
    for key in json.loads(parts[name])["grey_box"]:
        header = json.loads(parts[name])
        header["grey_box"][key] = [-1]
        with zipfile.ZipFile(path, "w") as archive:
            for member, content in (parts | {name: json.dumps(header)}).items():
                archive.writestr(member, content)
        with pytest.raises(krl.InputError, match="damaged"):
            krl.load(path)


def test_solve_holds_the_true_plant_at_its_target(model, tmp_path):
    model.save(tmp_path / "model.krl")
    loop, z = krl.solve(tmp_path / "model.krl", effort=0.25).start(), np.zeros(2)
    for _ in range(150):
        z = SPRING.A @ z + SPRING.B @ loop.step([z[0]]).control
    assert_allclose(z[0], 0.5, atol=NOISE)
    with pytest.raises(krl.InputError, match="track"):
        krl.solve(model.linear)


def test_the_report_tells_the_same_plant_from_another(model):
    for each in model, model.linear:
        assert krl.report(each, spring_log(3)).verdict.grade == "good"
    page = krl.report(model, spring_log(3, cubic=4.0))
    assert page.verdict.grade == "poor"
    assert page.verdict.figures["autocorrelation"]["x"] > 0.5
    assert all(title in page.html for title in ("Unknowns", "Step responses", "Residual tests"))
    with pytest.raises(krl.InputError, match="tried on a log"):
        krl.report(model, "CartPole-v1")


def test_the_commands_take_a_system_and_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    u = np.repeat(rng.uniform(size=20), 10)
    x = signal.lfilter([0, -np.expm1(-0.2) / 0.2], [1, -np.exp(-0.2)], u) + rng.normal(
        0, NOISE, 200
    )
    np.savetxt("log.csv", np.c_[x, u], delimiter=",", header="X,u", comments="")
    (tmp_path / "lag.toml").write_text(
        'sample_time = 1\ncost = "x**2"\nunknowns.a.range = [0.01, 1]\ncontrols.u.range = [0, 1]\n'
        'states.x = { range = [0, 5], rate = "u - a*x" }'
    )

    def run(line):
        return CliRunner().invoke(app, line.split(), catch_exceptions=False).stdout

    assert "a = 0." in run("identify log.csv --system lag.toml")
    assert_allclose(krl.load("model.krl").unknowns["a"], 0.2, rtol=0.01)
    errors = json.loads(run("evaluate model.krl log.csv --json"))["model"]
    assert_allclose(errors["X"], NOISE, rtol=0.2)
    assert run("report model.krl").startswith("Good.")
    with pytest.raises(krl.InputError, match="kernelrl solve"):
        run("export model.krl")
