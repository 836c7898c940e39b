"""Oracle: environments whose every transition is known in closed form."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import kernelrl as krl


class Counter(gym.Env):
    """Counts up in a buffer that it reuses, and ends at `last`."""

    observation_space = spaces.Box(0, 100, (1,), np.float64)
    action_space = spaces.Discrete(3, start=-1)

    def __init__(self, last=3, fault=None):
        self.last, self.fault, self.buffer, self.steps = last, fault, np.zeros(1), 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.buffer = np.zeros(1)
        return self.buffer, {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.steps += 1
        self.buffer += 1
        if self.fault and self.steps > 500:
            return self.fault(self)
        return self.buffer, float(action), bool(self.buffer[0] == self.last), False, {}


def counters(mode):
    return gym.vector.SyncVectorEnv([lambda: Counter(2), lambda: Counter(7)], autoreset_mode=mode)


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_every_recorded_transition_is_a_true_one(mode):
    data = krl.collect(counters(mode) if mode else Counter(), steps=101)
    assert len(data) == 101
    assert_array_equal(data.next_states, data.states + 1)
    assert_array_equal(data.rewards, data.actions)
    assert set(data.actions) == {-1, 0, 1}
    assert set(data.next_states[data.terminated, 0]) == ({2, 7} if mode else {3})
    for episode in np.unique(data.episodes):
        counts = data.states[data.episodes == episode, 0]
        assert_array_equal(counts, np.arange(len(counts)))


@pytest.mark.parametrize("mode", AutoresetMode)
def test_evaluation_does_not_favour_short_episodes(mode):
    result = krl.evaluate(lambda state: 1, counters(mode), episodes=10)
    assert sorted(result.returns) == [2] * 5 + [7] * 5
    assert_allclose(result.interval, stats.t.interval(0.9, 9, 4.5, stats.sem(result.returns)))


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_train_keeps_to_its_steps_and_finds_the_best_action(mode):
    env = counters(mode) if mode else Counter()
    policy = krl.train(env, steps=301)
    assert sum(copy.steps for copy in getattr(env, "envs", [env])) <= 301
    assert policy([0.0]) == 1


def test_an_endless_episode_is_cut_with_a_warning():
    with pytest.warns(UserWarning, match="max_steps=20"):
        assert krl.evaluate(lambda state: 1, Counter(-1), 2, max_steps=20).mean == 20


@pytest.mark.parametrize("mode", AutoresetMode)
def test_endless_copies_of_a_vector_environment_are_cut_and_the_others_are_not(mode):
    copies = [lambda: Counter(-1), lambda: Counter(7), lambda: Counter(20), lambda: Counter(23)]
    env = gym.vector.SyncVectorEnv(copies, autoreset_mode=mode)
    with pytest.warns(UserWarning, match="max_steps=20"):
        result = krl.evaluate(lambda state: 1, env, 13, max_steps=20)
    assert sorted(result.returns) == sorted(result.lengths) == [7] * 3 + [20] * 10
    assert result.cut == 7


def test_a_vector_environment_that_resets_all_its_copies_at_once_is_cut_too():
    env = gym.make_vec("CartPole-v1", 3, vectorization_mode="vector_entry_point")
    with pytest.warns(UserWarning, match="max_steps=6"):  # No pole falls so soon.
        assert krl.evaluate(lambda state: 1, env, 10, max_steps=6).returns.tolist() == [6] * 10


class Nested(gym.Env):
    """Pays for matching a light with the first lever and a position with the second."""

    observation_space = spaces.Dict(
        light=spaces.Discrete(2), arm=spaces.Tuple([spaces.Box(-1, 1, (1,))])
    )
    action_space = spaces.MultiDiscrete([2, 3], start=[0, -1])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.draw(), {}

    def draw(self):
        position = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        self.shown = {"light": int(self.np_random.integers(2)), "arm": (position,)}
        return self.shown

    def step(self, action):
        reward = float(action[0] == self.shown["light"]) + action[1] * self.shown["arm"][0][0]
        return self.draw(), reward, False, self.np_random.random() < 0.1, {}


def test_structured_observations_survive_saving(tmp_path):
    krl.train(Nested(), steps=800, discount=0.5).save(tmp_path / "p.krl")
    policy = krl.load(tmp_path / "p.krl")
    assert policy.names == ("light_0", "light_1", "arm_0")
    assert policy({"light": 1, "arm": ([-0.7],)}).tolist() == [1, -1]
    batch = {"arm": (np.array([[0.8], [-0.8]]),), "light": np.array([0, 1])}
    assert policy.predict(batch)[0].tolist() == [[0, 1], [1, -1]]


def crash(env):
    raise RuntimeError("the cable fell out")


def interrupt(env):
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (crash, "cable fell out"),
        (lambda env: (env.buffer * np.nan, 0.0, False, False, {}), "NaN"),
        (lambda env: (env.buffer, np.inf, False, False, {}), "reward inf"),
    ],
)
def test_a_failing_environment_keeps_what_was_learnt(fault, message):
    with pytest.raises(krl.InputError, match=f"step 501.*{message}") as caught:
        krl.train(Counter(fault=fault), steps=2000)
    assert caught.value.policy([1.0]) == 1


def test_ctrl_c_returns_the_policy_so_far():
    with pytest.warns(UserWarning, match="Interrupted"):
        policy = krl.train(Counter(fault=interrupt), steps=2000)
    assert policy.info["interrupted"]
    assert policy([1.0]) == 1


def altered(**attributes):
    env = Counter()
    vars(env).update(attributes)
    return env


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: krl.train("CartPol-v1"), "CartPol"),
        (
            lambda: krl.train(altered(observation_space=spaces.Box(0, 255, (84, 84, 3), np.uint8))),
            "image",
        ),
        (lambda: krl.train(altered(action_space=spaces.Box(-np.inf, np.inf))), "finite bounds"),
        (lambda: krl.train(altered(action_space=spaces.Discrete(5000))), "limit is 256"),
        (lambda: krl.train(Counter(), steps=0), "steps"),
        (lambda: krl.train(Counter(), discount=1), "discount"),
        (lambda: krl.evaluate(lambda state: 7, Counter()), "does not fit"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(krl.InputError, match=message):
        call()
