"""The report of a loop with set-points. The oracle is a first-order plant under a known law."""

import json
import re
from base64 import b64decode
from dataclasses import asdict

import numpy as np
import pytest
from gymnasium.spaces import Box
from numpy.testing import assert_allclose
from typer.testing import CliRunner

import kernelrl as krl
from kernelrl.agents.agent import Agent
from kernelrl.agents.fitted import Origin, PidPolicy
from kernelrl.cli import app
from kernelrl.laws.actions import ActionSet
from kernelrl.laws.pid import PidLaw
from kernelrl.laws.step import Step
from kernelrl.solvers.offline.estimate import Estimate

TANK = """
sample_time = 0.05
cost = "(level - target)**2"
constraints = ["level <= {limit}", "level <= target + 2"]
signals.target.range = [0, 1]
unknowns.load.range = [-{load}, {load}]
states.level = {{ range = [-1, 2], rate = "valve + load - level" }}
sensors."<b>gauge" = {{ reading = "level", noise = 0.001 }}
controls.valve = {{ range = [-9, 9], delay = 0.05 }}
"""
WINDY = """
sample_time = 0.02
cost = "x**2"
signals.wind.range = [-0.1, 0.1]
unknowns.gain.range = [0.9, 1.1]
states.x = { range = [-3, 0.5], rate = "v" }
states.v = { range = [-2, 2], rate = "gain*force + wind" }
controls.force.range = [-1, 1]
"""


class Proportional(Agent):
    """It leaves an offset of load / (1 + gain). Its names are not in the system's order."""

    kind, names, action_names = "controller", ("target", "<b>gauge"), ("valve",)
    stored = restore = to_c = shrunk = None

    def __init__(self, system):
        self.system, self.info = system, {"problems": [], "duration": 4}

    def update(self, reading, memory, applied):
        target, gauge = reading.T
        return Step(target + 3 * (target - gauge), "ok", 0.0), memory


@pytest.fixture
def tank(tmp_path):
    def make(limit=1.5, load=0.01):
        (tmp_path / "tank.toml").write_text(TANK.format(limit=limit, load=load))
        return krl.read_system(tmp_path / "tank.toml")

    return make


def test_the_page_opens_with_traces_and_gives_the_step_figures(tank):
    result = krl.report(Proportional(tank()), signals={"target": "0,1@2"}, unknowns={"load": 0.04})
    figures = result.verdict.figures["responses"]["level"]
    assert result.verdict.grade == "good"
    assert figures["offset"] == pytest.approx(0.01, abs=1e-3)
    assert 0.6 < figures["settling_time"] < np.log(50) / 4  # which the delay quickens
    captions = re.findall("<figcaption>(.*?)<", result.html)
    assert captions == ["level", "valve (control)", "Margin of level &lt;= target + 2"]
    first = b64decode(re.search('base64,(.*?)"', result.html)[1]).decode()
    assert "set-point" in first
    assert result.html.index("Time traces") < result.html.index("overshoot")
    assert "<b>" not in result.html


def test_offsets_breaches_and_other_systems_lower_the_grade(tank):
    loaded = krl.report(Proportional(tank(load=0.4)), episodes=4).verdict
    assert loaded.grade == "fair" and re.search(r"stayed up to 0\.(1|099)", loaded.headline)
    tight = krl.report(Proportional(tank(limit=0.9)), episodes=12)
    assert tight.verdict.grade == "poor" and "broke a constraint" in tight.verdict.problems[0]
    assert "The worst run" in tight.html
    assert krl.report(Proportional(tank()), tank(limit=1.4), episodes=2).verdict.grade == "unrated"


def saved_estimate(value):
    return asdict(Estimate(value, (value - 1, value + 1), 0.0, coverage=1.0, discount=0.9))


def test_a_policy_from_a_log_is_graded_by_its_estimate_and_not_by_its_own_model(tank):
    policy = Proportional(tank())
    policy.kind, policy.info["estimate"] = "policy", saved_estimate(-5)
    result = krl.report(policy, episodes=2)
    assert result.verdict.grade == "poor" and "Time traces" in result.html
    assert result.verdict.figures["on_model"]["violating_runs"] == 0
    assert krl.report(policy, policy.system, episodes=2).verdict.grade == "good"


def test_the_copy_of_a_pid_shows_its_gains():
    gains = [[-1.25]], [[0.0]], [[-0.125, 0.5]], [[0.0, 0.0]], [[-9.0, 9.0]]
    origin = Origin(ActionSet.from_space(Box(-9, 9, (1,))), 0.9, np.zeros(0))
    info = {"problems": [], "estimate": saved_estimate(0)}
    policy = PidPolicy(PidLaw(*map(np.array, gains)), ("level",), ("valve",), info, origin)
    result = krl.report(policy)
    assert result.verdict.grade == "fair"
    assert "<td>valve</td><td>level</td><td>-1.25</td><td>-0.125</td>" in result.html


def test_a_response_is_drawn_against_its_set_point_and_limit(tank, ax):
    system = tank(limit=1.2)
    runs = krl.simulate(system, Proportional(system), signals={"target": "0,1@2"})
    krl.plots.response(runs, "level", ax)
    level, target = (line.get_ydata() for line in ax.lines)
    assert_allclose([level, target], [runs.states[0, :-1, 0], runs.signals[0, :, 0]])
    assert [patch.get_y() for patch in ax.patches] == [pytest.approx(1.2)]
    with pytest.raises(krl.InputError, match="no map over states"):
        krl.plots.value(Proportional(system))


def test_an_agent_is_refused_if_the_system_lacks_one_of_its_readings(tank):
    options = {"dynamics": lambda x, u: u, "signals": {"target": (0, 1)}, "sample_time": 1}
    other = krl.System({"level": (0, 1)}, {"valve": (0, 1)}, "0", **options)
    with pytest.raises(krl.InputError, match=r"gives \['level', 'target'\]"):
        krl.simulate(other, Proportional(tank()), [0], 1)


def test_the_commands_take_schedules(controller, tmp_path, monkeypatch):
    def run(*arguments):
        given = [*arguments[:1], "c.krl", "windy.toml", *arguments[1:], "--json"]
        return json.loads(CliRunner().invoke(app, given, catch_exceptions=False).stdout)

    monkeypatch.chdir(tmp_path)
    controller.save("c.krl")
    (tmp_path / "windy.toml").write_text(WINDY)
    (tmp_path / "wind.csv").write_text("time,wind\n0,0\n1,-0.1\n")
    given = {"signals": {"wind": {0: 0, 1: -0.1}}, "unknowns": {"gain": 0.9}}
    expected = krl.simulate("windy.toml", controller, [-1, 0], 3, **given).cost
    options = "--unknown", "gain=0.9", "--duration", "3"
    for schedule in "wind=0,-0.1@1", "wind.csv":
        result = run("evaluate", "--from", "-1,0", "--signal", schedule, *options)
        assert (result["cost"], result["unknowns"]) == (pytest.approx(expected), {"gain": [0.9]})
    figures = run("report", "--signal", "wind.csv", "--episodes", "2", *options)["figures"]
    assert figures["duration"] == 3 and "offset" in figures["responses"]["x"]
    for mistake, message in [("--signal=wind", "each name once"), ("--reward=x", "read a log")]:
        with pytest.raises(krl.InputError, match=message):
            run("evaluate", mistake)
