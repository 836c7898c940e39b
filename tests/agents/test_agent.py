"""One contract for every agent, with and without memory.

The agents with memory average their readings before they act. The oracle for them is that
recursion, written out here and fed to the released agent that they extend.
"""

import ctypes
import json
import shutil
import subprocess
from dataclasses import fields, replace
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from typer.testing import CliRunner

import kernelrl as krl
from kernelrl.archive import read_archive
from kernelrl.cli import app

RELEASED = Path(__file__).parents[1] / "released" / "1"
FIRST = np.array([-0.5, 0.25])
READINGS = np.random.default_rng(0).uniform(-0.4, 0.4, (40, 2))
LENGTH = 6  # of the shortest episode


class Averaging:
    """An observer: estimate <- (estimate + reading + applied) / 2."""

    initial_memory = FIRST

    def update(self, reading, memory, applied):
        estimate = (memory + reading + (0 if applied is None else applied)) / 2
        return super().update(estimate, memory, None)[0], estimate

    def to_c(self, interface):
        average = "memory->values[k] = (memory->values[k] + reading[k]) / 2;"
        act = f"return {interface.prefix}_act(memory->values, action);"
        update = f"for (int k = 0; k < 2; k++) {average}", act
        return replace(super().to_c(interface), update=update)


class AveragingPolicy(Averaging, krl.Policy):
    pass


class AveragingController(Averaging, krl.Controller):
    pass


def averaged(readings):
    estimates = [FIRST]
    for reading in readings:
        estimates.append((estimates[-1] + reading) / 2)
    return np.array(estimates[1:])


class Wander(gym.Env):
    """Random readings, whatever the action. The reward is the action."""

    observation_space = gym.spaces.Box(-1, 1, (2,), float)

    def __init__(self, kind="controller", length=LENGTH):
        box = gym.spaces.Box(-1, 1, (1,), float)
        self.action_space, self.length = gym.spaces.Discrete(9) if kind == "policy" else box, length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = self.length
        return self.np_random.uniform(-0.4, 0.4, 2), {}

    def step(self, action):
        self.left -= 1
        return self.np_random.uniform(-0.4, 0.4, 2), float(np.sum(action)), False, not self.left, {}


@pytest.fixture(scope="module")
def controller():
    return krl.load(RELEASED / "controller.krl")


@pytest.fixture(scope="module", params=["policy", "controller"])
def plain(request, controller):
    if request.param == "controller":
        return controller
    picks = (READINGS[:, 0] > 0).astype(int), np.arange(len(READINGS)) % 2
    data = krl.Transitions(READINGS, picks[1], np.equal(*picks) * 1.0, READINGS[::-1])
    return krl.KBRL(krl.kernels.Gaussian(0.1), discount=0.5).fit(data).policy_


@pytest.fixture(scope="module")
def remembering(plain):
    kind = AveragingPolicy if plain.kind == "policy" else AveragingController
    agent = kind(**{field.name: getattr(plain, field.name) for field in fields(plain)})
    assert not np.allclose(plain(averaged(READINGS)), plain(READINGS))  # so that memory shows
    return agent


def test_a_loop_without_memory_acts_as_the_agent_does(plain):
    loop, reading = plain.start(), READINGS[0]
    assert isinstance(plain, krl.Agent) and plain.info["problems"] == []
    backwards = dict(zip(plain.names[::-1], reading[::-1], strict=True))
    step = loop.step(backwards, applied={plain.action_names[0]: 1})
    for action in loop(reading), loop(list(reading)), step.control, plain.predict(reading)[0]:
        assert_array_equal(action, plain(reading))
    assert step.status == "ok" and step.margin > 0
    assert plain.predict(READINGS)[1] is None


def test_a_loop_warns_of_an_infeasible_state_and_step_does_not(controller):
    assert controller.start().step([0.9, 1.0]).status == "infeasible"
    with pytest.warns(krl.InfeasibleWarning) as caught:
        controller.start()([0.9, 1.0])
    assert caught[0].filename == __file__


def test_each_loop_has_a_memory_of_its_own(plain, remembering):
    one, other = remembering.start(), remembering.start()
    actions = [(one(reading), other(-reading)) for reading in READINGS]
    for got, readings in zip(zip(*actions, strict=True), (READINGS, -READINGS), strict=True):
        assert_allclose(got, plain(averaged(readings)), atol=1e-9)


def test_a_loop_is_told_what_was_applied(remembering):
    loop = remembering.start()
    loop.step(READINGS[0], applied={remembering.action_names[0]: 0.5})
    assert_allclose(loop.memory, (FIRST + READINGS[0] + 0.5) / 2)


@pytest.mark.parametrize(
    ("reading", "applied", "word"),
    [
        ([np.nan, 0], None, "NaN"),
        ([0, 0, 0], None, "shape"),
        ({"other": 1}, None, "lacks"),
        (READINGS[:3], None, "memory"),
        ([0, 0], [0, 0], "applied"),
        ([0, 0], np.inf, "applied"),
        ([0, 0], "open", "applied"),
        ([0, 0], {"other": 1}, "applied"),
    ],
)
def test_a_refused_reading_leaves_the_memory(remembering, reading, applied, word):
    loop = remembering.start()
    loop(READINGS[0])
    with pytest.raises(krl.InputError, match=word):
        loop.step(reading, applied)
    assert_allclose(loop.memory, averaged(READINGS)[0])


def test_an_agent_with_memory_is_not_called_directly(remembering):
    for call in remembering, remembering.step:
        with pytest.raises(krl.InputError, match=r"start\(\)"):
            call(READINGS[0])
    with pytest.raises(krl.InputError):
        krl.estimate(remembering, krl.collect(Wander("policy"), steps=10))


def test_predict_forgets_where_an_episode_starts(plain, remembering):
    state, actions = None, []
    for t, reading in enumerate(READINGS):
        action, state = remembering.predict([reading, reading], state, np.array([t == 0, t == 7]))
        actions.append(action)
    restarted = np.vstack([averaged(READINGS[:7]), averaged(READINGS[7:])])
    assert_allclose(np.array(actions)[:, 0], plain(averaged(READINGS)), atol=1e-9)
    assert_allclose(np.array(actions)[:, 1], plain(restarted), atol=1e-9)


@pytest.mark.parametrize("mode", [None, "NextStep", "SameStep", "Disabled"])
def test_collect_and_evaluate_start_afresh_with_each_episode(plain, remembering, mode):
    def env():
        makers = [lambda n=n: Wander(plain.kind, n) for n in (LENGTH, LENGTH + 3)]
        return gym.vector.SyncVectorEnv(makers, autoreset_mode=mode) if mode else makers[0]()

    data, returns = krl.collect(env(), remembering, steps=60), []
    for episode in np.unique(data.episodes):
        rows = data[data.episodes == episode]
        assert_allclose(rows.actions, plain(averaged(rows.states)), atol=1e-9)
        returns.append(rows.rewards.sum())
    assert_allclose(sorted(krl.evaluate(remembering, env(), 4).returns), sorted(returns[:4]))


def test_a_controller_runs_in_an_environment(controller):
    data = krl.collect(Wander(), controller, steps=LENGTH)
    assert_allclose(data.actions, controller(data.states), atol=1e-9)
    assert krl.evaluate(controller, Wander(), 1).mean == pytest.approx(data.actions.sum())
    with pytest.raises(krl.InputError, match="controller takes 2"):
        krl.evaluate(controller, "CartPole-v1")


def test_a_dict_observation_is_matched_by_name(controller):
    space = gym.spaces.Dict({name: gym.spaces.Box(-1, 1, (1,), float) for name in "xv"})
    env = gym.wrappers.TransformObservation(Wander(), lambda o: {"x": o[:1], "v": o[1:]}, space)
    data = krl.collect(env, controller, steps=LENGTH)
    assert data.names == controller.names[::-1]
    assert_allclose(data.actions, controller(data.states[:, ::-1]), atol=1e-9)


def test_a_structured_observation_may_also_be_given_by_flat_names():
    layout = {"parts": [["pair", {"shape": [2]}]]}
    policy = replace(krl.load(RELEASED / "smoothed.krl"), layout=layout, names=("pair_0", "pair_1"))
    loop = policy.start()
    for a, b in READINGS:
        assert loop({"pair_1": b, "pair_0": a}) == loop({"pair": [a, b]}) == policy([a, b])


def test_the_command_scores_a_controller_in_an_environment(controller):
    name = "MountainCarContinuous-v0"
    words = ["evaluate", str(RELEASED / "controller.krl"), name, "--episodes", "1", "--json"]
    mean = json.loads(CliRunner().invoke(app, words).stdout)["mean"]
    assert mean == pytest.approx(krl.evaluate(lambda x: controller(x), name, 1).mean)


def test_simulate_keeps_a_memory_for_each_run(controller):
    agent = AveragingController(controller.laws, controller.guard)
    runs = krl.simulate(controller.system, agent, READINGS[:3], duration=1)
    for states, controls in zip(runs.states, runs.controls, strict=True):
        assert_allclose(controls, controller(averaged(states[:-1])), atol=1e-9)


def test_an_agent_with_memory_is_saved_and_reported_on(remembering, tmp_path):
    remembering.save(tmp_path / "agent.krl")
    restored = read_archive(tmp_path / "agent.krl", type(remembering).restore)
    assert_array_equal(restored.start()(READINGS), remembering.start()(READINGS))
    env = Wander("policy") if remembering.kind == "policy" else None
    figures = krl.report(remembering, env, episodes=5, duration=1).verdict.figures
    if env:
        assert figures["mean"] == krl.evaluate(remembering, env, 5).mean
    else:
        assert figures["runs"] == 5


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@pytest.mark.parametrize("has_memory", [False, True])
def test_the_loop_in_c_agrees(plain, remembering, has_memory, tmp_path):
    written = (remembering if has_memory else plain).export(tmp_path / "p.c")
    assert written.function == ("p_update" if has_memory else "p_act")
    flags = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC"]
    subprocess.run(["cc", *flags, written.source, "-lm", "-o", tmp_path / "p.so"], check=True)
    library, memory, action = ctypes.CDLL(tmp_path / "p.so"), np.full(2, np.nan), np.empty(1)
    library.p_start(memory.ctypes)
    expected = plain(averaged(READINGS) if has_memory else READINGS)
    for reading, wanted in zip(READINGS, expected, strict=True):
        assert library.p_update(memory.ctypes, reading.ctypes, action.ctypes) == 0
        assert_allclose(action, wanted, atol=1e-6)  # the stated precision of an export


def test_memory_is_never_dropped_from_an_export(controller, tmp_path):
    class Unprintable(krl.Controller):
        initial_memory = FIRST

    with pytest.raises(krl.InputError, match="memory"):
        Unprintable(controller.laws, controller.guard).export(tmp_path / "p.c")
    assert not list(tmp_path.iterdir())
