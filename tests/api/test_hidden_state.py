"""What `train` finds out about an observation. Oracles: plants whose structure is known, and C."""

import ctypes
import shutil
import subprocess
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
from numpy.testing import assert_allclose

import kernelrl as krl
from kernelrl.laws.actions import ActionSet
from kernelrl.laws.history import History
from kernelrl.models.regression.angles import find_periods
from kernelrl.models.regression.memory import find_history
from kernelrl.solvers.online.representation import Representation


def showing(task, show, size):
    env, space = gym.make(task), gym.spaces.Box(-np.inf, np.inf, (size,), np.float64)
    return gym.wrappers.TransformObservation(env, lambda _: show(env.unwrapped.state), space)


def positions():
    return showing("CartPole-v1", lambda state: np.array(state)[::2], 2)


class Late(gym.Env):
    """An integrator whose input acts two steps late."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,), np.float64)
    action_space = gym.spaces.Box(0, 4, (1,), np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.queue, self.time = self.np_random.normal(size=1), [2.0, 2.0], 0
        return self.x, {}

    def step(self, action):
        self.queue.append(action[0])
        self.x, self.time = self.x + 0.3 * (self.queue.pop(0) - 2), self.time + 1
        return self.x, -abs(self.x[0]), False, self.time == 20, {}


@pytest.fixture(scope="module")
def policies():
    return {positions: krl.train(positions, 2000), Late: krl.train(Late, 800, 0.8, effort=0.5)}


def test_hidden_velocities_are_made_up_for(policies):
    policy = policies[positions]
    assert krl.evaluate(policy, positions, 5).mean > 400
    with pytest.raises(krl.InputError, match="start"):
        policy([0.0, 0.0])


def test_dead_time_is_made_up_for(policies):
    """With the two inputs on their way known, the best law is dead-beat."""
    policy, env = policies[Late], Late()
    assert policy.history == History(0, 2)

    def dead_beat(x):
        return np.clip(2 - x / 0.3 - (sum(env.queue) - 4), 0, 4)

    assert krl.evaluate(policy, env, 20).mean > 1.25 * krl.evaluate(dead_beat, env, 20).mean


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@pytest.mark.parametrize("make", [positions, Late])
def test_a_saved_memory_runs_in_c_as_in_python(policies, make, tmp_path):
    policies[make].save(tmp_path / "p.krl")
    written, loop = krl.load(tmp_path / "p.krl").export(tmp_path / "p.c"), policies[make].start()
    flags = ["-std=c99", "-pedantic", "-Wall", "-Werror", "-shared", "-fPIC", "-DP_SELF_TEST"]
    subprocess.run(["cc", *flags, written.source, "-lm", "-o", tmp_path / "p.so"], check=True)
    library = ctypes.CDLL(str(tmp_path / "p.so"))
    memory, action = (ctypes.c_double * 64)(), (ctypes.c_double * 1)()
    library.p_start(memory)
    assert library.p_self_test() == 0
    for reading in krl.collect(make, steps=40).states:
        assert library.p_update(memory, (ctypes.c_double * len(reading))(*reading), action) == 0
        assert_allclose(action[0], np.ravel(loop(reading))[0], atol=1e-9)


def test_a_policy_with_memory_resumes_and_is_told_what_was_applied(policies):
    policy = krl.train(Late, 200, resume=policies[Late], effort=0.5)
    loops = policy.start(), policy.start()
    for loop in loops:
        loop([0.0])
    low, high = (loop.step([0.0], [a]).control for loop, a in zip(loops, [1, 3], strict=True))
    assert high < 2 < low
    with pytest.raises(krl.InputError, match="does not fit"):
        replace(policy, history=History(1, 2))


@pytest.mark.parametrize("task", ["CartPole-v1", "Acrobot-v1", "Pendulum-v1"])
def test_a_complete_state_gets_no_memory_and_no_angle(task):
    data, rng = krl.collect(task, steps=1200), np.random.default_rng(0)
    action_set = ActionSet.from_log(data.actions)
    assert not find_history(data, action_set, History(), rng)
    assert not find_periods(data, action_set, data.periods, rng).any()


def test_hidden_velocities_are_found_where_not_all_lags_fit():
    def angles(state):
        return np.r_[np.cos(state[:2]), np.sin(state[:2])]

    data = krl.collect(showing("Acrobot-v1", angles, 4), steps=1200)
    action_set = ActionSet.from_log(data.actions)
    assert find_history(data, action_set, History(), np.random.default_rng(0)).readings > 0


@pytest.mark.parametrize(
    ("show", "period"),
    [(lambda angle: angle, 2 * np.pi), (lambda angle: np.degrees(angle) % 360, 360)],
)
def test_angles_are_found(show, period):
    env = showing("Pendulum-v1", lambda state: np.array([state[1], show(state[0])]), 2)
    data = krl.collect(env, lambda x: np.sign(x[:1]) + np.sin(99 * x[:1]), steps=1200)
    action_set, rng = ActionSet.from_log(data.actions), np.random.default_rng(0)
    assert find_periods(data, action_set, data.periods, rng).tolist() == [0, period]


def test_angles_can_be_declared():
    env = showing("CartPole-v1", np.array, 4)
    policy = krl.train(env, 300, names=["x", "v", "angle", "spin"], periodic="angle")
    assert policy.value([0, 0, 0.1, 0]) == pytest.approx(policy.value([0, 0, 0.1 + 6 * np.pi, 0]))
    with pytest.raises(krl.InputError, match="heading"):
        krl.train(env, 300, periodic={"heading": 360})


@pytest.mark.parametrize(("clock", "bonus", "limit"), [(0, 0, 20), (1, 0, 0), (0, 500, 0)])
def test_a_time_limit_is_told_from_a_true_ending(clock, bonus, limit):
    log = krl.collect(Late, steps=100)
    times = clock * (np.arange(100) % 20)[:, None]
    states, after = np.hstack([log.states, times]), np.hstack([log.next_states, times + clock])
    data = krl.Transitions(
        states, log.actions, log.rewards + bonus * log.truncated, after, log.truncated
    )
    view = Representation(ActionSet.from_log(log.actions), 2, 1)
    view.find_time_limit(data)
    assert view.time_limit == limit
    assert view.timed(data).truncated.sum() == (5 if limit else 0)


class Seasonal(gym.Env):
    """An integrator beside a sine wave, which only a history predicts and which does not matter."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.phase = self.np_random.uniform(-3, 3, 2)
        return np.array([self.x, np.sin(self.phase)]), {}

    def step(self, action):
        self.x, self.phase = 0.95 * self.x + 0.2 * action - 0.1, self.phase + 0.4
        return np.array([self.x, np.sin(self.phase)]), -abs(self.x), False, False, {}


def test_memory_that_does_not_help_to_act_is_dropped():
    policy = krl.train(gym.wrappers.TimeLimit(Seasonal(), 25), 800, 0.9)
    assert find_history(policy.experience, policy.action_set, History(), np.random.default_rng(0))
    assert policy([[-1, 0], [1, 0]]).tolist() == [1, 0]
