"""The verdict of `train`. The oracles are tasks whose worth is plain, and their own step counts."""

import json

import gymnasium as gym
import numpy as np
import pytest
from typer.testing import CliRunner

import kernelrl as krl
from kernelrl.api.returns import shortfalls
from kernelrl.cli import app
from kernelrl.errors import ProblemWarning


class Slider(gym.Env):
    """Push x to 0, for 20 steps. After `turn` steps in all, the push works the other way."""

    observation_space, action_space = gym.spaces.Box(-9, 9, (1,), float), gym.spaces.Box(-1, 1)

    def __init__(self, reward=lambda x, u: -abs(x), turn=np.inf):
        self.reward, self.turn, self.taken, self.returns = reward, turn, 0, []

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.paid = self.np_random.uniform(-1, 1, 1), []
        return self.x, {}

    def step(self, action):
        self.taken += 1
        self.x = self.x + (0.2 if self.taken <= self.turn else -0.2) * action
        self.paid.append(float(self.reward(self.x[0], action[0])))
        self.returns += [sum(self.paid)] * (len(self.paid) == 20)
        return self.x, self.paid[-1], False, len(self.paid) == 20, {}


gym.register("Barren-v0", lambda: Slider(lambda x, u: 0))


@pytest.mark.filterwarnings("error")
def test_the_trial_is_the_last_episodes_and_keeps_to_the_budget():
    policy = krl.train(env := Slider(), 1000, 0.9)
    trial = policy.info["trial"]
    assert env.taken == policy.info["steps"] == len(policy.experience) == 1000
    assert trial["return"] == pytest.approx(np.mean(env.returns[-trial["episodes"] :]))
    assert trial["final"] and trial["return"] > -3 > -8 > trial["random_return"]
    assert policy.info["problems"] == [] == krl.report(policy, Slider()).verdict.problems


@pytest.mark.parametrize(
    ("env", "phrases"),
    [
        (Slider(lambda x, u: 2), ["never varied: it was 2"]),
        (Slider(lambda x, u: -0.1 * u**2), ["but for a price on the action"]),
        (Slider(turn=940), ["better than random actions", "promise did not come true"]),
    ],
)
def test_problems_are_warned_of_and_reported(env, phrases):
    with pytest.warns(ProblemWarning) as caught:
        policy = krl.train(env, 1000, 0.9)
    problems = policy.info["problems"]
    assert [str(warning.message) for warning in caught] == problems
    assert all(phrase in text for phrase, text in zip(phrases, problems, strict=True))
    verdict = krl.report(policy).verdict
    assert (verdict.grade, verdict.problems) == ("poor", problems)
    assert all(problem in str(verdict) for problem in problems)


def test_the_command_saves_a_policy_with_problems_and_exits_with_1(tmp_path):
    command = ["train", "Barren-v0", "--steps", "300", "-o", str(file := tmp_path / "p.krl")]
    result = CliRunner().invoke(app, [*command, "--json"])
    assert result.exit_code == 1
    assert json.loads(result.stdout)["problems"] == krl.load(file).info["problems"] != []
    assert "against 0 for random actions" in CliRunner().invoke(app, command).stdout


def test_returns_like_those_of_random_actions_seldom_pass():
    """Two one-sided tests at 95% and a pooled one pass under a tenth of such draws."""
    draws = np.random.default_rng(0).normal(size=(400, 2, 10))
    assert np.mean([not shortfalls(own, random, None) for own, random in draws]) < 0.1


@pytest.mark.parametrize(
    ("own", "random", "mark", "phrase"),
    [
        ([20, 25, 15, 20, 500], [10, 35, 20, 18, 27], 475, None),  # five times random actions
        ([5, 4.9, 5, 4.8], [4, -160], None, None),
        ([40, 45, 43, 44, 43], [10, 35, 20, 18, 27], 475, "far short of the task's pass mark"),
        ([-200] * 3, [-200] * 3, -110, "better than random"),
    ],
)
def test_skewed_returns_are_read_rightly(own, random, mark, phrase):
    found = shortfalls(np.array(own, float), np.array(random, float), mark)
    assert [phrase in text for text in found] == [True] * bool(phrase)
