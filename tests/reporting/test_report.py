"""Oracles: tasks whose right grade is plain, `evaluate` and `estimate`, and Python's parsers."""

import json
import re
from base64 import b64decode
from dataclasses import asdict, replace
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import gymnasium as gym
import numpy as np
import pytest
from typer.testing import CliRunner

import kernelrl as krl
from kernelrl.cli import app


class Page(HTMLParser):
    """The tags, the text and the text within the images of a page."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.text, self.drawn = [], "", ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        for name, value in attributes:
            assert name != "href" and not name.startswith("on")
            if name == "src":
                picture = b64decode(value.removeprefix("data:image/svg+xml;base64,"), validate=True)
                self.drawn += " ".join(ElementTree.fromstring(picture).itertext())

    def handle_data(self, data):
        self.text += f"{data}\n"


class Walk(gym.Env):
    """The task of the `walk` logs. Going to 0 earns about -3.3, and random actions about -11."""

    observation_space = gym.spaces.Box(-9, 9, (2,), np.float64)

    def __init__(self, mark=None, sign=1):
        self.action_space, self.sign = gym.spaces.Discrete(3, start=-1), sign
        self.spec = gym.envs.registration.EnvSpec("Walk-v0", reward_threshold=mark)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.steps = self.np_random.uniform(-1, 1, 2), 0
        return self.state, {}

    def step(self, action):
        self.state, self.steps = (
            self.state + np.array([0.1 * self.sign * action, 0]),
            self.steps + 1,
        )
        return self.state, -abs(self.state[0]), False, self.steps == 20, {}


@pytest.mark.parametrize(
    ("env", "episodes", "grade"),
    [
        (Walk(mark=-5), 60, "good"),
        (Walk(mark=-1), 60, "fair"),
        (Walk(mark=20), 60, "unrated"),
        (Walk(mark=500), 60, "poor"),
        (Walk(), 100, "unrated"),
        (Walk(sign=-1), 60, "poor"),
        (Walk(mark=-50), 2, "unknown"),
    ],
)
def test_grades_in_an_environment(env, episodes, grade, walk, smoothed):
    policy = smoothed(walk())
    verdict = krl.report(policy, env, episodes=episodes, seed=3).verdict
    assert verdict.grade == grade
    assert verdict.figures["mean"] == krl.evaluate(policy, env, episodes, seed=3).mean
    assert any("far from its data" in line for line in verdict.cautions) == (env.sign < 0)
    assert bool(verdict.problems) == (grade == "poor")


def test_a_trained_policy_is_tried_where_it_was_trained(tmp_path):
    policy = krl.train("Pendulum-v1", steps=800)
    result = krl.report(policy, output=tmp_path / "page.html", episodes=5)
    page = Page((tmp_path / "page.html").read_text("utf-8"))
    assert result.verdict.figures["env"] == "Pendulum-v1"
    assert page.text.index(result.verdict.headline) < page.text.index("Learning curve")
    assert "atan2(state_1, state_0)" in page.drawn
    for env in "Gone-v0", "some_module:Gone-v0":
        policy.info["env"] = env
        verdict = krl.report(policy).verdict
        assert verdict.grade == "unknown" and "some_module" not in str(verdict)


def test_a_log_gives_the_estimate_and_a_saved_one_serves_only_its_own_log(tank, tank_log):
    policy, data = tank
    estimate, verdict = krl.estimate(policy, data), krl.report(policy, data).verdict
    assert (verdict.grade, verdict.figures) == ("good", asdict(estimate))
    logged = estimate.logged_value
    worse = asdict(replace(estimate, value=logged - 2, interval=(logged - 3, logged - 1)))
    saved = replace(policy, info=policy.info | {"estimate": worse})
    assert krl.report(saved).verdict.grade == krl.report(saved, tank_log).verdict.grade == "poor"
    repriced = data[:]
    repriced.rewards = 2 * data.rewards
    assert krl.report(saved, repriced).verdict.grade == "good"


def test_a_problem_of_the_fit_is_shown_whatever_else_is_found(tank, walk, smoothed):
    flaw = {"method": "fit", "problems": ["It hums."]}
    policy, walker = (replace(p, info=p.info | flaw) for p in (tank[0], smoothed(walk())))
    cases = (
        (policy, tank[1], "poor"),
        (policy, tank[1][:50], "unknown"),
        (walker, Walk(-9), "unrated"),
    )
    for subject, against, grade in cases:
        verdict = krl.report(subject, against, episodes=10).verdict
        assert (verdict.grade, verdict.problems) == (grade, ["It hums."])
        assert "It hums." in str(verdict)


def test_a_short_log_cannot_tell(tank):
    verdict = krl.report(tank[0], tank[1][:50]).verdict
    assert verdict.grade == "unknown" and "50 usable transitions" in str(verdict)


def test_a_gap_in_the_data_is_named(walk):
    data = walk(names=["x", "y"], n=2000)
    data = data[(data.states[:, 0] < 0.2) | (data.states[:, 1] > -0.2)]
    verdict = krl.report(krl.KBRL(krl.kernels.Gaussian(0.05), 0.5).fit(data)).verdict
    x, y = re.search(r"x > (\S+) and y < (\S+)\.$", verdict.cautions[-1]).groups()
    assert (float(x), float(y)) == pytest.approx((0.2, -0.2), abs=0.15)  # a cut and a width


def test_user_text_stays_text(walk, smoothed):
    names, labels = ['"><script>alert(1)</script>', "温度 $x^$ &amp;"], ["<b>&", "</td>\x01"]
    policy = smoothed(data := walk(names=names, labels=labels, action_names=["<i>"]))
    page = Page(krl.report(policy, data, title="</title><u>").html)
    assert not {"script", "b", "i", "u"} & set(page.tags)
    assert all(text in page.text for text in [*names, *labels, "</title><u>"])
    assert all(text in page.drawn for text in [*names, labels[0]])


@pytest.mark.parametrize(
    "options",
    [
        {"dimensions": 1},
        {"dimensions": 15, "labels": np.arange(12) / 7},
        {"dimensions": 3, "labels": [(0, 1), (1, 0), (1, 1)], "periods": {1: 2.0}},
        {"labels": ["only"]},
    ],
)
def test_every_shape_of_problem_gives_a_light_page(options, walk, smoothed):
    result = krl.report(smoothed(data := walk(**options)), data)
    assert len(result.html.encode()) < 3e6
    assert all(name in Page(result.html).text for name in [*data.names, *data.action_names])
    assert not re.search(r"\b(nan|inf)\b", Page(result.html).text)


def test_a_controller_is_good_on_its_system_and_poor_under_a_push(controller, docking):
    result = krl.report(controller)
    assert (result.verdict.grade, result.verdict.figures["violating_runs"]) == ("good", 0)
    assert re.search(r"cannot promise.*x > \S+ and v > ", result.verdict.cautions[0])
    assert {"Safety filter", "Uncertainty of the cost-to-go"} <= {
        *Page(result.html).text.split("\n")
    }
    pushed = krl.report(controller, docking(push=0.5)).verdict
    assert pushed.grade == "poor" and "broke a constraint" in pushed.headline
    assert "not the one that it was made for" in str(pushed)


def test_a_controller_shows_the_problems_of_its_solve(controller):
    flawed = krl.Controller(controller.laws, controller.guard, controller.info)
    flawed.info["problems"] = ["It <hums>."]
    result = krl.report(flawed, episodes=4)
    assert (result.verdict.grade, result.verdict.problems) == ("poor", ["It <hums>."])
    assert "It <hums>." in Page(result.html).text


def test_a_released_controller_is_not_called_good():
    path = Path(__file__).parents[1] / "released" / "1" / "controller.krl"
    verdict = krl.report(path, episodes=4).verdict
    assert verdict.grade == "unrated" and "Solve it again" in verdict.headline


def test_a_goal_that_is_avoided_is_not_missed():
    states = {"x": {"range": [-1.1, 1.1], "rate": "x + u"}}
    task = {"goal": "abs(x) >= 1", "sample_time": 0.05, "discount_rate": 1}
    system = krl.System(states, {"u": (-5, 5)}, "x**2 + u**2 - 5", **task)
    assert krl.report(krl.solve(system, effort=0.1), episodes=8).verdict.grade == "good"


def test_runs_that_diverge_are_reported(controller, docking):
    verdict = krl.report(controller, docking(push="9*v"), episodes=8, duration=4).verdict
    assert verdict.grade == "poor" and "runs diverged" in verdict.headline
    assert json.dumps(verdict.figures, allow_nan=False) and verdict.figures["cost"] is None


def test_values_that_the_episodes_belie_are_pointed_out(walk, smoothed):
    data = walk()
    honest = krl.report(smoothed(data), Walk(), episodes=5).verdict
    data.rewards += 1
    flattered = krl.report(smoothed(data), Walk(), episodes=5).verdict
    assert "values are off" in str(flattered) and "values are off" not in str(honest)


def test_the_command_reads_a_log_as_the_policy_did(tank, tank_log, tmp_path):
    tank[0].save(saved := tmp_path / "tank.krl")
    command = ["report", str(saved), str(tank_log), "--json", "-o"]
    printed = json.loads(CliRunner().invoke(app, [*command, str(tmp_path / "tank.html")]).stdout)
    assert printed["grade"] == "good"
    text = Page((tmp_path / "tank.html").read_text("utf-8")).text
    assert printed["headline"] in text
    assert "tank.csv, line" in text and str(tank_log.parent) not in text
    for precious in saved, tank_log:
        assert "is an input" in str(CliRunner().invoke(app, [*command, str(precious)]).exception)


def test_mistakes_are_refused(tank, controller):
    mistakes = {
        "pass it as output": (tank[0], "page.html"),
        "takes 2 state variables": (tank[0], "CartPole-v1"),
        "A Policy, a Controller": (len,),
        "A System or the path": (controller, tank[1]),
    }
    for message, arguments in mistakes.items():
        with pytest.raises(krl.InputError, match=message):
            krl.report(*arguments)
