"""`train` and `fit` with constraints. The plant counts its breaches; an LP gives its optimum."""

import json
import shutil
import subprocess

import gymnasium as gym
import numpy as np
import pytest
from scipy.optimize import linprog
from typer.testing import CliRunner

import kernelrl as krl
from kernelrl.cli import app

LENGTH = 60
LIMITS = {"names": ["element", "core"], "constraints": ["core <= 100"]}
DRIVER = """
#include <stdio.h>
#include "law.h"

int main(void)
{
    law_memory memory;
    double reading[LAW_STATES], action[1];
    law_start(&memory);
    while (fread(reading, sizeof reading, 1, stdin)) {
        const int status = law_update(&memory, reading, action);
        printf("%.17g %d\\n", action[0], status);
    }
    return law_self_test();
}
"""
pytestmark = pytest.mark.filterwarnings("ignore::kernelrl.errors.ProblemWarning")


class Heater(gym.Env):
    """The core lags behind the element, and the reward is its temperature."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), float)

    def __init__(self, discrete=False, delay=0, start=30.0):
        self.discrete, self.delay, self.start = discrete, delay, start
        self.action_space = gym.spaces.Discrete(3) if discrete else gym.spaces.Box(0, 1, (1,))
        self.outside, self.taken = 0, []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.steps = self.start + self.np_random.uniform(-5, 5, 2), 0
        self.waiting = [0.5] * self.delay
        return self.x, {}

    def step(self, action):
        self.taken.append([0, 1, 0.2][action] if self.discrete else float(action[0]))
        self.waiting.append(self.taken[-1])
        self.x, self.steps = heated(self.x, self.waiting.pop(0)), self.steps + 1
        self.outside += self.x[1] > 100
        return self.x, self.x[1] / 100, False, self.steps == LENGTH, {}


def heated(x, power):
    return x + np.array([0.15 * (20 + 220 * power - x[0]), 0.1 * (x[0] - x[1])])


def careful(_):
    return [0.25]


def cores(powers):
    x = np.array([30.0, 30.0])
    return np.array([(x := heated(x, power))[1] for power in powers])


def gain(policy, env):
    """Return the share of the way from the baseline's return to the best from the mean start."""
    free = cores(np.zeros(LENGTH))
    effects = np.column_stack([cores(pulse) - free for pulse in np.eye(LENGTH)])
    best = free.sum() - linprog(-effects.sum(axis=0), effects, 100 - free, bounds=(0, 1)).fun
    base = cores(np.full(LENGTH, 0.25)).sum()
    return (100 * krl.evaluate(policy, env, 10).mean - base) / (best - base)


def in_c(policy, readings, folder):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    policy.export(folder / "law.c")
    (folder / "main.c").write_text(DRIVER)
    flags = "-std=c99 -pedantic -Wall -Wextra -Werror -fsanitize=address,undefined -DLAW_SELF_TEST"
    subprocess.run(["cc", *flags.split(), "main.c", "law.c", "-lm"], cwd=folder, check=True)
    done = subprocess.run(folder / "a.out", input=readings.tobytes(), capture_output=True)
    assert done.returncode == 0, done.stderr
    return np.array(done.stdout.split(), float).reshape(-1, 2).T


def check_c(policy, folder):
    """Replay a trained episode, and then a reading that is beyond saving."""
    readings, loop = np.vstack([policy.experience.states[-40:], [[230, 99]]]), policy.start()
    steps, (actions, statuses) = list(map(loop.step, readings)), in_c(policy, readings, folder)
    assert np.allclose(actions, np.ravel([step.control for step in steps]), atol=1e-5)
    assert statuses.tolist() == [step.status == "infeasible" for step in steps]
    assert statuses[-1] == 1 > statuses.mean()


@pytest.fixture(scope="module")
def trained():
    env, rounds = Heater(), []
    policy = krl.train(env, 1500, baseline=careful, callback=rounds.append, **LIMITS)
    return policy, env, rounds


def test_with_a_baseline_it_never_breaches_and_leans_on_the_limit(trained):
    (policy, env, rounds), fresh = trained, Heater()
    assert env.outside == policy.info["safety"]["breaches"] == 0
    assert env.taken[:30] == [0.25] * 30
    assert np.array_equal(np.sort(policy.experience.actions[:, 0]), np.sort(env.taken))
    assert gain(policy, fresh) > 0.9
    krl.evaluate(rounds[0].policy, fresh, 3)
    assert fresh.outside == 0
    assert not policy.info["problems"]


def test_it_reports_its_status_and_filters_other_actions(trained):
    policy = trained[0]
    free, late = policy.filter([30, 30], [1]), policy.filter({"element": 200, "core": 98}, [1])
    assert (free.control, free.status, late.control, late.status) == (1, "ok", 0, "infeasible")
    assert late.margin < 0 < free.margin
    with pytest.warns(krl.InfeasibleWarning):
        policy([200, 98])
    with pytest.raises(krl.InputError, match="shape"):
        policy.filter([30, 30], [1, 1])


def test_its_file_and_its_c_keep_the_filter(trained, tmp_path):
    trained[0].save(tmp_path / "policy.krl")
    loaded, states = krl.load(tmp_path / "policy.krl"), trained[0].experience.states[::10]
    for own, other in zip(trained[0].step(states), loaded.step(states), strict=True):
        assert np.array_equal(own, other)
    check_c(loaded, tmp_path)


def test_a_resumed_run_keeps_the_constraints(trained):
    policy = krl.train(env := Heater(), 200, resume=trained[0])
    assert (env.outside, policy.constraints, policy.info["steps"]) == (0, ["core <= 100"], 1700)
    assert policy.info["safety"]["corrected"] >= trained[0].info["safety"]["corrected"]


def test_evaluate_and_the_report_count_the_steps_outside(trained):
    assert krl.evaluate(trained[0], Heater(), 2).steps_outside == 0
    with pytest.warns(krl.InfeasibleWarning):
        scores = krl.evaluate(trained[0], hot := Heater(start=120), 2)
    assert scores.steps_outside == hot.outside > 0
    verdict = krl.report(trained[0], Heater(), episodes=5).verdict
    assert verdict.grade != "poor"  # Unfiltered, random actions would earn more.
    assert "keeps core <= 100" in str(verdict)


def test_without_a_baseline_breaches_are_few_and_counted(tmp_path):
    envs = gym.vector.SyncVectorEnv([lambda: Heater(discrete=True)] * 2)
    policy = krl.train(envs, 900, **LIMITS)
    assert policy.info["safety"]["steps_outside"] == sum(env.outside for env in envs.envs) < 20
    assert gain(policy, fresh := Heater(discrete=True)) > 0.8
    assert fresh.outside == 0
    check_c(policy, tmp_path)


def test_dead_time_gives_the_filter_a_memory(tmp_path):
    policy = krl.train(env := Heater(delay=2), 900, baseline=careful, **LIMITS)
    policy.save(tmp_path / "policy.krl")
    policy = krl.load(tmp_path / "policy.krl")
    assert policy.history.actions >= 2
    assert gain(policy, env) > 0.7
    assert env.outside == 0
    check_c(policy, tmp_path)


@pytest.mark.parametrize(
    ("env", "baseline", "words"),
    [
        (Heater(), lambda _: [0.9], "baseline itself broke core <= 100"),
        (Heater(start=110), careful, "started outside core <= 100"),
    ],
)
def test_what_cannot_be_kept_is_a_problem(env, baseline, words):
    with pytest.warns(krl.ProblemWarning, match=words):
        policy = krl.train(env, 200, baseline=baseline, **LIMITS)
    assert policy.info["safety"]["breaches"] <= 3


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"constraints": ["cor <= 100"]}, "Did you mean 'core'.* may use element, core"),
        ({"constraints": ["core"]}, "must be an inequality"),
        ({"constraints": {"core": 100}}, "must be a list"),
        ({"constraints": None, "baseline": careful}, "needs them"),
        ({"baseline": 0.25}, "must be callable"),
        ({"baseline": lambda _: [0.1, 0.2]}, "baseline failed at step 0.*does not fit"),
        ({"baseline": lambda x: x[5]}, "baseline failed at step 0.*IndexError"),
    ],
)
def test_bad_input_is_refused_before_the_first_step(options, words):
    with pytest.raises(krl.InputError, match=words):
        krl.train(env := Heater(), 100, **LIMITS | options)
    assert not env.taken


def test_fit_keeps_a_limit_that_its_log_never_heard_of(tmp_path):
    rng = np.random.default_rng(0)
    log = krl.collect(Heater(), lambda _: rng.uniform(0, 0.9, 1), 1200)
    krl.write_transitions(log, tmp_path / "log.csv")
    line = ["fit", str(tmp_path / "log.csv"), "-o", str(tmp_path / "policy.krl"), "--json"]
    line += ["--constraint", "state_1 <= 100", "--constraint", "state_0 <= 150"]
    safety = json.loads(CliRunner().invoke(app, line).stdout)["safety"]
    assert safety["steps_outside"] == (log.next_states > [150, 100]).any(axis=1).sum() > 0
    assert gain(krl.load(tmp_path / "policy.krl"), env := Heater()) > 0.5
    assert env.outside == 0


def test_the_command_finds_a_baseline_in_a_module(tmp_path, monkeypatch):
    (tmp_path / "laws.py").write_text("def careful(x):\n    return [0.25]\n")
    monkeypatch.syspath_prepend(tmp_path)
    made = Heater()
    monkeypatch.setitem(
        gym.registry, "Heater-v0", gym.envs.registration.EnvSpec("Heater-v0", lambda: made)
    )
    line = ["train", "Heater-v0", "--steps", "100", "-o", str(tmp_path / "policy.krl"), "--json"]
    line += ["--names", "a,b", "--constraint", "b <= 100", "--baseline", "laws:careful"]
    assert json.loads(CliRunner().invoke(app, line).stdout)["safety"]["constraints"] == ["b <= 100"]
    assert made.taken[:30] == [0.25] * 30
