"""Environments and agents as other libraries shape them."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal

import kernelrl as krl


class Countdown(gym.Env):
    """Shows how many steps its episode has had, and pays 1 for an action that says the same."""

    observation_space = spaces.Box(0, 9, (1,), float)
    action_space = spaces.Discrete(9)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age, self.life = 0, self.np_random.integers(1, 7)
        return np.zeros(1), {}

    def step(self, action):
        right, self.age = action == self.age, self.age + 1
        return np.full(1, float(self.age)), float(right), self.age == self.life, False, {}


class Blind:
    """Counts steps in its recurrent state, as sb3-contrib's RecurrentPPO keeps its LSTM's."""

    def predict(self, observation, state=None, episode_start=None, deterministic=False):
        assert deterministic and episode_start.shape == (1,)
        count = (np.zeros(1, int) if state is None else state[0]) * ~episode_start
        return count[0], (count + 1,)


def copies(mode):
    return gym.vector.SyncVectorEnv([Countdown] * 3, autoreset_mode=mode) if mode else Countdown()


@pytest.mark.parametrize("mode", [None, *gym.vector.AutoresetMode])
def test_a_recurrent_agent_remembers_within_an_episode_only(mode):
    data = krl.collect(copies(mode), Blind(), steps=60)
    assert_array_equal(data.actions, data.states[:, 0])
    with pytest.warns(UserWarning, match="cut"):
        scores = krl.evaluate(Blind(), copies(mode), 20, max_steps=4)
    assert_array_equal(scores.returns, scores.lengths)


def test_predict_need_not_take_a_state():
    class Plain:
        def predict(self, observation, deterministic):
            return int(observation[0]), None

    assert krl.collect(Countdown(), Plain(), steps=20).rewards.all()


class OldStep(Countdown):
    def step(self, action):
        return np.zeros(1), 0.0, False, {}


class OldReset(Countdown):
    def reset(self):
        return np.zeros(1)


class NoInfo(Countdown):
    def reset(self, **options):
        return np.zeros(1)


class OldGym:
    step = OldStep.step


@pytest.mark.parametrize(
    "make",
    [
        *(OldStep, OldReset, NoInfo, OldGym),
        lambda: gym.wrappers.TimeLimit(OldStep(), 5),
        lambda: gym.vector.SyncVectorEnv([OldStep] * 2),
    ],
)
def test_the_old_api_is_named(make):
    for door in krl.train, krl.collect, lambda env: krl.evaluate(lambda _: 0, env):
        with pytest.raises(krl.InputError, match="old Gym API"):
            door(make())


def test_every_task_takes_a_render_mode():
    names = [name for name in gym.registry if name.startswith("kernelrl/")]
    assert len(names) == 8
    for name in names:
        assert gym.make(name, render_mode=None).render_mode is None


class Matrix(gym.Env):
    """One step, in which each entry of the action should be that of `BEST`."""

    BEST = (1, 0, 1, 1)
    observation_space = spaces.Box(-1, 1, (1,), float)

    def __init__(self, action_space):
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.uniform(-1, 1, 1), {}

    def step(self, action):
        assert self.action_space.contains(action)
        return np.zeros(1), -float(((action.ravel() - self.BEST) ** 2).sum()), True, False, {}


@pytest.mark.parametrize("space", [partial(spaces.Box, -1, 2), spaces.MultiBinary])
def test_a_matrix_of_actions_is_learnt_as_its_entries_in_a_row_are(space, tmp_path):
    def learnt(shape):
        data = krl.collect(Matrix(space(shape)), steps=400)
        assert data.actions.shape == (400, *shape)
        yield from (krl.train(Matrix(space(shape)), 400), krl.fit(data))
        if space is spaces.MultiBinary:
            yield krl.KBRL(krl.kernels.Gaussian()).fit(data).policy_
            yield krl.KBSF(3, krl.kernels.Gaussian()).fit(data).policy_

    for policy, flat in zip(learnt((2, 2)), learnt((4,)), strict=True):
        policy.save(tmp_path / "p.krl")
        loaded = krl.load(tmp_path / "p.krl")
        assert_allclose(loaded([0.0]), flat([0.0]).reshape(2, 2), strict=True)
        scores = krl.evaluate(loaded, Matrix(space((2, 2))), 3)
        assert_allclose(scores.returns, krl.evaluate(flat, Matrix(space((4,))), 3).returns)
        assert loaded.explain([0.0]).action.shape == (2, 2)


def test_taxi_is_learnt_as_a_table(tmp_path):
    """The oracle is backward induction on the task's own transition table."""
    task = gym.make("Taxi-v4").unwrapped
    outcomes = np.array([[task.P[s][a][0] for a in range(6)] for s in range(500)])
    following, rewards, ends = outcomes[..., 1].astype(int), outcomes[..., 2], outcomes[..., 3]
    krl.train("Taxi-v4", 4000).save(tmp_path / "p.krl")
    krl.train("Taxi-v4", 6000, resume=tmp_path / "p.krl").save(tmp_path / "p.krl")
    policy, every = krl.load(tmp_path / "p.krl"), np.arange(500)
    best, ours = np.zeros(500), np.zeros(500)
    for _ in range(200):
        best = (rewards + (1 - ends) * best[following]).max(axis=1)
        ours = (rewards + (1 - ends) * ours[following])[every, policy(every)]
    assert task.initial_state_distrib @ (best - ours) < 0.2
    assert policy.names == ("state",) and policy(328) == policy(every)[328]
    assert policy.explain(328).action == policy(328)
    # State 0 has the passenger at the destination, so no action is ever taken in it.
    assert_allclose(policy.support([0, 1]), [0, 1], atol=1e-9)


def test_a_table_needs_discrete_actions():
    env = gym.make("Taxi-v4")
    env.action_space = spaces.Box(0, 1, (1,))
    with pytest.raises(krl.InputError, match="needs Discrete actions"):
        krl.train(env)
